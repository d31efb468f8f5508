"""Streams: passed through at once, recorded at the end, however they end."""

import anyio
import pytest

import ebbtide
from support import Agent
from support.fake import FORMATS, Turn

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
every_format = pytest.mark.parametrize("format", FORMATS)
TURN = Turn("Reading both files now.", [("read_file", {"path": "a"}), ("run", {"path": "b"})], "Two files.")
FAILURE = {"message": "Overloaded", "code": "server_error"}
ERRORS = {
    A: {"type": "error", "error": FAILURE},
    C: {"error": FAILURE},
    R: {"type": "response.failed", "response": {"status": "failed", "error": FAILURE, "output": []}},
    G: {"error": FAILURE},
}


class Upstream:
    """Gives its events, raising those that are exceptions."""

    def __init__(self, events):
        self.left, self.closed = list(events), False

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self.left:
            raise StopAsyncIteration
        if isinstance(event := self.left.pop(0), Exception):
            raise event
        return event

    async def close(self):
        await anyio.lowlevel.checkpoint()
        self.closed = True


async def begin(runtime, format, id="chat"):
    agent = await Agent.open(runtime, format, id=id)
    await agent.say("Go.")
    request = await agent.chat.request(stream=True)
    return agent, request, agent.provider.events(request.params, TURN)


async def drain(agent, request, upstream):
    async with agent.chat.stream(request, upstream) as stream:
        async for _ in stream:
            pass
    return stream


def after_first_words(events):
    return next(n for n, event in enumerate(events, 1) if "Reading" in str(event))


@every_format
async def test_events_pass_one_by_one_and_add_up_to_the_whole_reply(runtime, format):
    agent, request, events = await begin(runtime, format)
    upstream, unseen = Upstream(events), list(events)
    async with agent.chat.stream(request, upstream) as stream:
        async for event in stream:
            assert event is unseen.pop(0)
            assert len(upstream.left) == len(unseen)
    assert upstream.closed

    twin = await Agent.open(runtime, format, id="twin")
    await twin.say("Go.")
    assert stream.reply == await twin.reply(TURN.text, TURN.calls, TURN.reasoning)
    assert await agent.chat.history() == await twin.chat.history()


@every_format
async def test_a_stream_cut_anywhere_keeps_its_text_and_nothing_unfinished(runtime, format):
    agent, request, events = await begin(runtime, format)
    texts = set()
    for length in range(len(events) - (format == C)):  # Chat's usage follows its terminal event
        request = await agent.chat.request(stream=True)
        reply = (await drain(agent, request, Upstream(events[:length]))).reply
        assert (reply.stop_reason, reply.tool_calls) == ("interrupted", [])
        assert TURN.text.startswith(reply.text)
        texts.add(reply.text)
        await agent.say("Go on.")
        seen = await agent.sees()
        assert reply.text in seen
        assert "Two files" not in seen
        await agent.chat.rewind(1)
    assert len(texts) == 4


@every_format
async def test_a_lost_connection_is_raised_and_the_text_is_kept(runtime, format):
    agent, request, events = await begin(runtime, format)
    upstream = Upstream([*events[: after_first_words(events)], ConnectionResetError()])
    with pytest.raises(ConnectionResetError):
        await drain(agent, request, upstream)
    assert upstream.closed
    assert "Reading" in str((await agent.chat.history())[1])


@every_format
async def test_a_cancelled_reader_closes_the_upstream_and_keeps_the_text(runtime, format):
    agent, request, events = await begin(runtime, format)
    upstream = Upstream(events)
    with anyio.CancelScope() as scope:
        async with agent.chat.stream(request, upstream) as stream:
            async for event in stream:
                if "Reading" in str(event):
                    scope.cancel()
                    await anyio.lowlevel.checkpoint()
    assert upstream.closed
    assert (stream.reply.text, stream.reply.stop_reason) == ("Reading ", "interrupted")
    assert len(await agent.chat.history()) == 2


@every_format
async def test_a_providers_error_stores_nothing(runtime, format):
    agent, request, events = await begin(runtime, format)
    start = events[: after_first_words(events)]
    stream = await drain(agent, request, upstream := Upstream([*start, ERRORS[format]]))
    assert upstream.closed
    assert stream.error["error"] == FAILURE
    with pytest.raises(ebbtide.Error, match=r"stream\.error"):
        stream.reply  # noqa: B018
    with pytest.raises(RuntimeError):  # as the SDKs deliver it
        await drain(agent, request, Upstream([*start, RuntimeError("Overloaded")]))
    assert len(await agent.chat.history()) == 1
    assert (await drain(agent, request, Upstream(events))).reply.text == TURN.text


async def test_an_overflow_inside_a_stream_can_be_recovered_from(runtime):
    agent, request, _ = await begin(runtime, R)
    stream = await drain(agent, request, Upstream([{"type": "error", "code": "context_length_exceeded"}]))
    assert await agent.chat.recover(request, stream.error)


@every_format
async def test_what_is_no_event_is_refused(runtime, format):
    agent, request, _ = await begin(runtime, format)
    with pytest.raises(ebbtide.InvalidMessage, match="event"):
        await drain(agent, request, upstream := Upstream(["data: {}"]))
    assert upstream.closed
    assert len(await agent.chat.history()) == 1


async def test_a_call_cut_off_by_the_output_limit_is_not_run(runtime):
    agent, request, events = await begin(runtime, A)
    del events[-4]  # the last piece of the second call's arguments
    events[-2]["delta"]["stop_reason"] = "max_tokens"
    reply = (await drain(agent, request, Upstream(events))).reply
    assert ([call.name for call in reply.tool_calls], reply.stop_reason) == (["read_file"], "max_tokens")


async def test_codex_sends_its_items_only_one_by_one(runtime):
    agent, request, events = await begin(runtime, R)
    events[-1]["response"] = events[-1]["response"] | {"output": []}
    reply = (await drain(agent, request, Upstream(events))).reply
    assert (reply.text, len(reply.tool_calls)) == (TURN.text, 2)


def chunk(delta, **more):
    return {"choices": [{"index": 0, "delta": delta, **more}]}


def piece(arguments, index=0, **named):
    function = {"arguments": arguments} | ({"name": "run"} if named else {})
    return chunk({"tool_calls": [{"index": index, "function": function, **named}]})


@pytest.mark.parametrize(
    "chunks",
    [
        [piece('{"n"', id="a"), piece('{"n"', 1, id="b"), piece(":1}"), piece(":2}", 1)],
        [piece('{"n":1}', id="a"), piece('{"n"', id="b"), piece(":2}")],
        [piece('{"n":1}', None, id=""), piece('{"n":2}', None, id="")],
        [piece('{"n":1}', id=""), piece('{"n":2}', id="")],
        [piece('{"n"', id="a"), piece(":1}", id="a"), piece('{"n":2}', 1, id="b")],
    ],
    ids=["interleaved", "one index", "no index or id", "one index and no id", "repeated labels"],
)
async def test_chat_calls_are_told_apart(runtime, chunks):
    agent, request, _ = await begin(runtime, C)
    reply = (await drain(agent, request, Upstream([*chunks, chunk({}, finish_reason="tool_calls")]))).reply
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        ("run", {"n": 1}),
        ("run", {"n": 2}),
    ]


COUNTS = {"prompt_tokens": 700, "completion_tokens": 9}


@pytest.mark.parametrize(
    "last",
    [
        chunk({}, finish_reason="stop") | {"x_groq": {"usage": COUNTS}},
        chunk({}, finish_reason="stop", usage=COUNTS),
        {"choices": [], "usage": COUNTS},
    ],
    ids=["groq", "kimi", "no finish reason"],
)
async def test_chat_usage_is_found_wherever_it_is_put(runtime, last):
    agent, request, _ = await begin(runtime, C)
    reply = (await drain(agent, request, Upstream([chunk({"content": "Hi"}), last]))).reply
    assert (reply.text, reply.usage) == ("Hi", ebbtide.Usage(700, 9))
    assert reply.stop_reason != "interrupted"


async def test_mistrals_thinking_pieces_become_one_part(runtime):
    agent, request, _ = await begin(runtime, C)
    thoughts = [{"type": "text", "text": text} for text in ("Let ", "me.")]
    chunks = [chunk({"content": [{"type": "thinking", "thinking": [thought]}]}) for thought in thoughts]
    stream = await drain(
        agent, request, Upstream([*chunks, chunk({"content": "Yes."}, finish_reason="stop")])
    )
    assert stream.reply.text == "Yes."
    assert (await agent.chat.history())[1]["content"][0] == {"type": "thinking", "thinking": thoughts}
