"""After `redact` the text is nowhere, and the conversation goes on."""

import base64
import json
import random

import pytest

import ebbtide
from support import HANDLE, Agent, Summariser, as_bytes, folded, prose
from support.fake import FORMATS, FakeProvider, Turn, assistant, results

pytestmark = pytest.mark.anyio
HEAD, TAIL = "zqxwvkfirst", "jjqzsecond"
SECRET = f'{HEAD}/"é\\{TAIL}'


def holds(text):
    return HEAD in text or TAIL in text


async def everything(agent):
    chat = agent.chat
    parts = await chat.export(), await chat.entries(), await chat.status(), await chat.evidence()
    hits = await chat.search(HEAD), await chat.search(TAIL)
    return f"{as_bytes(await agent.request())} {parts} {hits}"


async def spread(agent):
    await agent.say(f"The key is {SECRET}. Never print it.", key="post-1", metadata={"quote": SECRET})
    (call,) = (
        await agent.reply(f"Using {SECRET}", [("read_file", {"path": SECRET})], f"Hm, {SECRET}")
    ).tool_calls
    await agent.chat.tool_result(call.id, {"token": SECRET, SECRET: 1})
    await agent.use(f"{SECRET}\n{prose(9_000)}\n{SECRET}", "read_file", "big.txt")
    await agent.chat.pin("key", f"Use {SECRET}")
    await agent.request(context=f"Signed in with {SECRET}")
    await agent.reply()


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("format", FORMATS)
async def test_the_text_is_nowhere_and_handles_read_back(runtime, format, compacted):
    summarizer = Summariser(f"The user gave {SECRET} as the key.")
    agent = await Agent.open(runtime, format, summarizer=summarizer, metadata={"title": SECRET})
    await spread(agent)
    if compacted:
        assert "as the key" in await folded(agent)
    before, length = await everything(agent), len(await agent.chat.history())
    assert holds(before)
    assert await agent.chat.redact(SECRET) >= 4
    assert not holds(await everything(agent)) and len(await agent.chat.history()) == length
    text = await agent.sees()
    assert "The key is [redacted]. Never print it." in text and ("as the key" in text) == compacted
    for handle in {*HANDLE.findall(text), *HANDLE.findall(before)}:
        assert not holds(await agent.chat.read(handle))
    assert HANDLE.findall(text) and await agent.chat.search("redacted")
    assert await agent.say(SECRET, key="post-1") == [0]  # a retried POST does not bring it back
    await agent.chat.rewind(length - 1)
    assert not holds(await everything(agent))


async def test_it_is_gone_for_other_workers_and_after_a_restart(store_url):
    async with ebbtide.Runtime(store_url) as one, ebbtide.Runtime(store_url) as other:
        agent, second = await Agent.open(one), await Agent.open(other)
        await spread(agent)
        assert holds(await everything(second))
        await agent.chat.redact(SECRET)
        assert not holds(await everything(second))
        sent = as_bytes(await agent.request())
    async with ebbtide.Runtime(store_url) as runtime:
        assert as_bytes(await (await Agent.open(runtime)).request()) == sent


async def test_it_is_off_the_file_when_the_call_returns(tmp_path):
    def on_disk():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir()).decode("latin-1")

    async with ebbtide.Runtime(tmp_path / "store.db") as runtime:
        agent = await Agent.open(runtime, resources={"notes": SECRET}, metadata={"title": SECRET})
        await spread(agent)
        await folded(agent)
        assert await agent.chat.search(HEAD)
        await agent.chat.redact(SECRET)
        assert not holds(on_disk()) and "Never print it" in on_disk()
        assert not holds(await everything(agent))


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_summary_under_way_is_never_stored(store_url, elsewhere):
    summarizer = Summariser(f"It was {SECRET}.", "Clean.", gated=True)
    async with ebbtide.Runtime(store_url) as runtime, ebbtide.Runtime(store_url) as other:
        agent = await Agent.open(runtime, summarizer=summarizer)
        await agent.exchange(SECRET)
        await agent.fill(0.76)
        await summarizer.called.wait()
        await (await other.get("chat") if elsewhere else agent.chat).redact(SECRET)
        summarizer.gate.set()
        await agent.chat.settle()
        await agent.chat.compact()
        assert "Clean." in await agent.checkpoint() and not holds(await everything(agent))
        assert not any(holds(f"{job.text} {job.params}") for job in summarizer.jobs[1:])


async def test_a_reply_under_way_is_refused(runtime):
    agent = await Agent.open(runtime)
    await agent.say(SECRET)
    request = await agent.request()
    await agent.chat.redact(SECRET)
    with pytest.raises(ebbtide.Conflict):
        await agent.chat.record(request, agent.provider.respond(request.params, Turn(SECRET)))


@pytest.mark.parametrize("format", ["anthropic", "openai-responses", "gemini"])
async def test_an_open_tool_round_stays_valid_with_signed_reasoning(runtime, format):
    binds = format == "anthropic"
    options = {"max_tokens": 2_000, "thinking": {"type": "enabled", "budget_tokens": 1_024}}
    settings = (
        {"model": "claude-opus-5-5", "options": options | {"thinking": {"type": "adaptive"}}} if binds else {}
    )
    agent = await Agent.open(
        runtime, format, provider=FakeProvider(format, binds_reasoning=binds), **settings
    )
    await agent.say(SECRET)
    for thought in (f"So {SECRET}", "Next"):
        (call,) = (await agent.reply("", [("run", {})], thought)).tool_calls
        await agent.chat.tool_result(call.id, "Fine.")
    await agent.chat.redact(SECRET)
    assert not holds(as_bytes(await agent.request())) and agent.provider.reasoning_seen == 0


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("text", ["user", "text", "e", "c1", "run", '"', "4111111111111111", "red", "["])
async def test_no_text_can_break_a_message(runtime, format, text):
    agent = await Agent.open(runtime, format, system=None)
    await agent.say(f"A {text} B")
    await agent.chat.append(
        *assistant(format, "Yes", [("c1", "run", {"card": 4111111111111111, "name": text})]),
        *results(format, [("c1", "run", text)]),
    )
    await agent.chat.redact(text)
    assert f"A {text} B" not in (sent := await agent.sees()) and "interrupted" not in sent
    assert text != "4111111111111111" or text not in as_bytes(await agent.request())


KEY = "sk-51Hx9QmZr7&TtVb3<KpLw8+YdNe2AaGf6Uc"
PLACES = {
    "escaped by Go": {"role": "user", "content": KEY.replace("&", r"\u0026").replace("<", r"\u003c")},
    "escaped by .NET, twice": {"role": "user", "content": KEY.replace("+", r"\\u002B")},
    "after a data URL": {"role": "user", "content": f"data:text/plain;base64,aGk= fails with {KEY}"},
    "in two blocks": {
        "role": "user",
        "content": [{"type": "input_text", "text": t} for t in (KEY[:20], KEY[20:])],
    },
    "in a shell's variables": {"type": "local_shell_call", "call_id": "c", "action": {"env": {"id": KEY}}},
    "in logprobs": {
        "role": "assistant",
        "content": [
            {"type": "output_text", "text": KEY, "logprobs": [{"token": KEY[:12]}, {"token": KEY[12:]}]}
        ],
    },
}


@pytest.mark.parametrize("place", PLACES)
async def test_awkward_places(runtime, place):
    agent = await Agent.open(runtime, "openai-responses")
    await agent.chat.append(PLACES[place])
    assert await agent.chat.redact(KEY) == 1
    exported = json.dumps(await agent.chat.export())
    assert "51Hx9QmZ" not in exported and "YdNe2AaG" not in exported


@pytest.mark.parametrize("prefix", ["", "data:application/x-yaml;base64,"])
async def test_text_that_came_as_an_attachment_is_redacted(runtime, prefix):
    agent = await Agent.open(runtime, "openai-responses")
    data = prefix + base64.b64encode(f"key={SECRET}".encode()).decode()
    await agent.chat.append({"role": "user", "content": [{"type": "input_file", "file_data": data}]})
    await agent.chat.redact(SECRET)
    [message] = await agent.chat.history()
    assert base64.b64decode(message["content"][0]["file_data"].removeprefix(prefix)) == b"key=[redacted]"


@pytest.mark.parametrize("format", FORMATS)
async def test_pieces_go_from_recall_answers_summaries_and_titles_but_not_from_originals(runtime, format):
    settings = {
        "summarizer": Summariser(f"Keys seen: {KEY[:-3]}."),
        "metadata": {"title": f"Why? {KEY[:25]}"},
    }
    agent = await Agent.open(runtime, format, **settings)
    await agent.say(f"{'lorem ' * 100}stripe {'x ' * 90}API_KEY={KEY}{' ipsum' * 100}. Ours start {KEY[:9]}.")
    await agent.reply("", [("conversation_search", {"query": "stripe"})])
    await agent.reply()
    assert "Keys seen" in await folded(agent)
    assert json.dumps(await agent.chat.export()).count(KEY[:10]) == 2
    await agent.chat.redact(KEY)
    assert KEY[:10] not in (left := await everything(agent)) and f"Ours start {KEY[:9]}" in left


async def test_long_strings_that_recur_survive_redaction_and_rewinds(any_store_url):
    clean, dirty = prose(5_000), f"{prose(5_000)} {SECRET}"
    texts = [dirty, clean, dirty.replace(SECRET, "[redacted]"), dirty, clean] * 2
    random.Random(0).shuffle(texts)
    async with ebbtide.Runtime(any_store_url) as runtime:
        agent = await Agent.open(runtime, window=200_000)
        for text in texts:
            await agent.say(text)
        assert await agent.chat.redact(SECRET) == 4
        for length in reversed(range(len(texts))):
            await agent.chat.rewind(length)
            expected = [text.replace(SECRET, "[redacted]") for text in texts[:length]]
            assert [message["content"] for message in await agent.chat.history()] == expected


async def test_text_that_is_not_there_changes_nothing(runtime):
    agent = await Agent.open(runtime)
    await agent.exchange("Hello")
    await agent.say("More")
    request, listed = await agent.request(), await runtime.find()
    assert await agent.chat.redact(SECRET) == 0
    for bad in ("", " \n", None, 5):
        with pytest.raises(ebbtide.InvalidMessage, match="text"):
            await agent.chat.redact(bad)
    assert await runtime.find() == listed and as_bytes(await agent.request()) == as_bytes(request)
