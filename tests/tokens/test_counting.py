"""Counting: nothing is free, nothing raises, and usage corrects the forecast where it is sane."""

import base64
import inspect
import random

import pytest

import ebbtide
from ebbtide.tokens.text import estimate
from support import Agent, prose
from support.fake import FORMATS, FakeProvider, Turn, tool, user
from support.fake.prompt import count

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
CHINESE = "今天的会议讨论了下个季度的预算，大家同意先修复登录页面的问题，再发布新的版本。"
BASE64 = base64.b64encode(random.Random(0).randbytes(30_000)).decode()
TEXTS = {"prose": inspect.__doc__, "code": inspect.getsource(random), "base64": BASE64, "chinese": CHINESE}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_the_estimate_errs_high_but_not_wildly(text):
    assert count(text) <= estimate(text) <= 2 * count(text)


@pytest.mark.parametrize("tokenizer", ["o200k_base", "estimate"])
async def test_chinese_is_not_undercounted_and_usage_corrects_it(tokenizer):
    async with ebbtide.Runtime(":memory:", tokenizer=tokenizer) as runtime:
        agent = await Agent.open(runtime, C, window=200_000)
        errors = []
        for _ in range(4):
            await agent.say(CHINESE * 256)
            errors.append((await agent.request()).tokens / agent.provider.requests[-1] - 1)
            await agent.reply()
    assert min(errors) > -0.02
    assert abs(errors[-1]) < 0.03


async def test_a_providers_own_ratio_is_learned(runtime):
    agent = await Agent.open(runtime, A, window=100_000, provider=FakeProvider(A, ratio=1.55))
    await agent.talk(4, tokens=1_000)
    await agent.say(prose(5_000))
    assert (await agent.request()).tokens == pytest.approx(agent.provider.requests[-1], rel=0.02)


@pytest.mark.parametrize("format", FORMATS)
async def test_unknown_blocks_and_tools_are_counted(runtime, format):
    agent = await Agent.open(runtime, format, window=200_000, tools=[])
    block = {"hologram": prose(17_000)} | ({} if format == G else {"type": "hologram"})
    await agent.chat.append({"role": "user", "parts" if format == G else "content": [block]})
    assert (await agent.request()).tokens >= 0.98 * agent.provider.requests[-1] > 16_000

    tools = [tool(format, f"tool_{number}") for number in range(50)]
    agent = await Agent.open(runtime, format, id="tools", window=200_000, tools=tools)
    await agent.say("hi")
    assert (await agent.request()).tokens >= 0.8 * agent.provider.requests[-1] > 1_200


async def test_hidden_reasoning_is_counted_from_usage(runtime):
    agent = await Agent.open(runtime, A, model="claude-opus-4-6", window=200_000)
    for turn in range(20):
        await agent.say("Next.")
        request = await agent.chat.request()
        response = agent.provider.respond(request.params, Turn("Yes.", reasoning=""))
        size = agent.provider.requests[-1] + 3_000 * turn
        assert turn < 3 or request.tokens == pytest.approx(size, rel=0.02)
        await agent.chat.record(request, response | {"usage": {"input_tokens": size, "output_tokens": 3_005}})


async def test_spend_is_not_occupancy_and_bad_usage_is_ignored(runtime):
    agent = await Agent.open(runtime, C, window=128_000)
    await agent.say(prose(30_000))
    await agent.talk(5, tokens=10)
    assert (await agent.chat.status()).usage.input_tokens > 150_000
    for usage in (None, {}, {"prompt_tokens": 3}, {"prompt_tokens": 900_000}, {"prompt_tokens": "many"}):
        await agent.say("More.")
        request = await agent.chat.request()
        await agent.chat.record(request, agent.provider.respond(request.params) | {"usage": usage})
        status = await agent.chat.status()
        assert status.tokens == pytest.approx(agent.provider.requests[-1], rel=0.02)
    assert (status.level, status.compactions) == ("ok", 0)


async def test_a_sum_over_the_servers_own_rounds_is_not_the_size_of_the_view(runtime):
    agent = await Agent.open(runtime, A, window=100_000, system=prose(5_000))
    await agent.talk(2)
    await agent.say("Work it out.")
    request = await agent.request()
    content = [
        {"type": "server_tool_use", "id": "s", "name": "code_execution", "input": {}},
        {"type": "code_execution_tool_result", "tool_use_id": "s", "content": {"stdout": "4"}},
    ]
    await agent.chat.record(request, {"content": content, "usage": {"input_tokens": 2 * request.tokens}})
    assert (await agent.chat.status()).tokens < 1.1 * request.tokens


@pytest.mark.parametrize(
    "text", ["<|endoftext|>", "a" * 100_000, "^" * 1_000_000], ids=["special", "one word", "one symbol"]
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_awkward_text_is_counted_like_any_other(runtime, text, anyio_backend):
    agent = await Agent.open(runtime, C, window=2_000_000, tools=[], system=None)
    await agent.chat.append(user(C, text))
    sample = text[:2_000]
    assert (await agent.chat.request()).tokens >= 0.9 * count(sample) * len(text) / len(sample)
