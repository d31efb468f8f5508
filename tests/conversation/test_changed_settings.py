"""Counts follow the tokenizer in use, and costs the model that was asked."""

import pytest

import ebbtide
from support import Agent, collected, prose
from support.fake import Turn

pytestmark = pytest.mark.anyio
FORMAT = "openai-chat"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def per(characters):
    """Lambdas that have one name and one code object."""
    return lambda text: len(text) // characters


@pytest.mark.parametrize("first", [per(8), "estimate"], ids=["another lambda", "a named one"])
async def test_a_store_reopened_with_another_tokenizer_is_counted_afresh(tmp_path, first):
    async def parts(tokenizer, prepare=False):
        async with ebbtide.Runtime(tmp_path / "db", tokenizer=tokenizer) as runtime:
            agent = await Agent.open(runtime, FORMAT, window=20_000 if prepare else 200_000)
            if prepare:  # no reply is recorded, since its usage would correct the counts
                await agent.chat.pin("rule", prose(300))
                for number in range(30):
                    await agent.say(prose(300, number))
                assert (await agent.chat.compact()).messages_removed
                await agent.say(prose(1_000))
            return (await agent.chat.status()).parts

    await parts(first, prepare=True)
    coarse, fine = await parts(per(4)), await parts(per(1))
    for part in ("pins", "checkpoint", "messages"):
        assert fine[part] == pytest.approx(4 * coarse[part], rel=0.1), part


@pytest.mark.parametrize("way", ["record", "stream"])
async def test_a_reply_is_priced_as_the_model_that_was_asked(runtime, way):
    async def spent(id, asker, recorder):
        asking = await Agent.open(runtime, FORMAT, id=id, model=asker)
        chat = (await Agent.open(runtime, FORMAT, id=id, model=recorder)).chat
        await asking.say(prose(500))
        request = await asking.chat.request(stream=way == "stream")

        async def events():
            for event in asking.provider.events(request.params, Turn("Done.")):
                yield event

        async with collected(runtime, ebbtide.UsageRecorded) as recorded:
            if way == "record":
                await chat.record(request, asking.provider.respond(request.params, Turn("Done.")))
            else:
                async with chat.stream(request, events()) as stream:
                    assert [event async for event in stream]
            await chat.settle()
        return (await chat.status()).cost, recorded[0].cost, recorded[0].model

    mini, large = await spent("a", "gpt-4o-mini", "gpt-4o-mini"), await spent("b", "gpt-4o", "gpt-4o")
    assert 0 < mini[0] < large[0]
    assert await spent("c", "gpt-4o-mini", "gpt-4o") == mini
    assert await spent("d", "gpt-4o", "gpt-4o-mini") == large
