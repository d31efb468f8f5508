"""The fake judges every other test, so show that each of its rules bites."""

import json
import re
from copy import deepcopy

import pytest

from support.fake import (
    FORMATS,
    STAND_IN_SIGNATURE,
    FakeProvider,
    Rejected,
    Turn,
    assistant,
    extends,
    messages_of,
    results,
    tool,
    user,
)

A, C, R, G = FORMATS
MODELS = {A: "claude-sonnet-4-6", C: "gpt-5.6", R: "gpt-5.6", G: "gemini-2.5-pro"}
HI = user(A, "Hi")
MARK, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
BREAK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "foreign"}
MANUAL = {"thinking": {"type": "enabled", "budget_tokens": 50}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
TURN = Turn("Reading both.", [("read", {"path": "a"}), ("read", {"path": "b"})], reasoning="Two files.")


def ask(format, *messages, **more):
    key = {R: "input", G: "contents"}.get(format, "messages")
    limit = {"max_tokens": 100} if format == A else {}
    return {"model": MODELS[format], key: list(messages), **limit, **more}


def say(role, *blocks):
    return {"role": role, "content": list(blocks)}


def text(words="Hi", **more):
    return {"type": "text", "text": words, **more}


def call(format, *ids):
    return assistant(format, calls=[(id, "read", {}) for id in ids])


def answer(format, *ids):
    return results(format, [(id, "read", "ok") for id in ids])


def step(format, *ids):
    return [user(format, "Hi"), *call(format, *ids), *answer(format, *ids)]


def signed(signature, count):
    messages = step(G, *"ab"[:count])
    for part in messages[1]["parts"]:
        part["thought_signature"] = signature
    return messages


def output(format, response):
    if format == A:
        return [say("assistant", *response["content"])]
    if format == C:
        return [response["choices"][0]["message"]]
    return response["output"] if format == R else [response["candidates"][0]["content"]]


INVALID = [
    *[(f, "at least one", ask(f)) for f in FORMATS],
    *[(f, "Unrecognized", ask(f, user(f, "Hi"), colour=1)) for f in FORMATS],
    *[(f, "not valid JSON", ask(f, user(f, bad))) for f in FORMATS for bad in ("\ud83d", b"Hi")],
    *[(f, "[Rr]ole", ask(f, {**user(f, "Hi"), "role": "robot"})) for f in FORMATS],
    (A, "without `tool_result`", ask(A, HI, *call(A, "a"), HI)),
    (A, "unexpected `tool_use_id`", ask(A, *step(A, "a"), *answer(A, "a"))),
    (A, "come first", ask(A, HI, *call(A, "a"), HI, *answer(A, "a"))),
    (A, "must be unique", ask(A, *step(A, "a"), *step(A, "a"))),
    (A, "match pattern", ask(A, *step(A, "a:1"))),
    (A, "non-empty content", ask(A, say("user"))),
    (A, "must be non-empty", ask(A, user(A, " "))),
    (A, "first message", ask(A, *assistant(A, "Hi"), HI)),
    (A, "prefill", ask(A, HI, *assistant(A, "Hi"))),
    (A, "top-level `system`", ask(A, HI, say("system", text()))),
    (A, "out of place", ask(A, HI, say("system", text()), HI, model="claude-opus-5")),
    (A, "maximum of 4", ask(A, say("user", *[text(cache_control=MARK)] * 4), cache_control=MARK)),
    (A, "must not come after", ask(A, say("user", text(cache_control=MARK), text(cache_control=HOUR)))),
    (A, "conflicts", ask(A, say("user", text(cache_control=HOUR)), cache_control=MARK)),
    (A, "for thinking", ask(A, HI, say("assistant", {**THOUGHT, "cache_control": MARK}, text()), HI)),
    (A, "start with a thinking", ask(A, *step(A, "a"), **MANUAL)),
    (A, "Too much media", ask(A, say("user", *[IMAGE] * 101))),
    (A, "names must be unique", ask(A, HI, tools=[tool(A, "read")] * 2)),
    (C, "did not have response", ask(C, HI, *call(C, "a", "b"), *answer(C, "a"), HI)),
    (C, "must answer", ask(C, HI, *answer(C, "a"))),
    (C, "Duplicate", ask(C, *step(C, "a", "a"))),
    (C, "'content': empty", ask(C, HI, {"role": "assistant", "content": None}, HI)),
    (C, "text only", ask(C, HI, *call(C, "a"), *results(C, [("a", "read", [{"type": "image_url"}])]))),
    (C, "SDK-only", ask(C, HI, {**assistant(C, "Hi")[0], "parsed": None}, HI)),
    (C, "too long", ask(C, HI, prompt_cache_key="k" * 65)),
    (C, "no explicit caching", ask(C, say("user", text(**BREAK)), model="gpt-4o")),
    (C, "passed back", ask(C, *step(C, "a"), model="deepseek-v4-pro", tools=[tool(C, "read")])),
    (C, "at the beginning", ask(C, HI, say("system", text()), model="qwen3")),
    (R, "No tool output", ask(R, HI, *call(R, "a"))),
    (R, "No tool call", ask(R, HI, *answer(R, "a"))),
    (R, "64 characters", ask(R, *step(R, "a" * 65))),
    (R, "following item", ask(R, HI, {"type": "reasoning", "summary": []}, HI)),
    (R, "Invalid part", ask(R, say("user", text()))),
    (R, "prompt_cache_breakpoint", ask(R, HI, say("assistant", text(type="output_text", **BREAK)), HI)),
    (G, "number of function response", ask(G, *step(G, "a", "b")[:2], *answer(G, "a"), *answer(G, "b"))),
    (G, "must come after", ask(G, *step(G, "a")[1:])),
    (G, "not be empty", ask(G, {"role": "user", "parts": []})),
    (G, "ending with a model", ask(G, user(G, "Hi"), *assistant(G, "Hi"))),
    (G, "missing a thought_signature", ask(G, *step(G, "a"), model="gemini-3-pro")),
    (G, "sibling", ask(G, *signed("c2ln", 2), model="gemini-4-pro")),
    (G, "Unrecognized", ask(G, user(G, "Hi"), config={"max_tokens": 1})),
]
VALID = [
    *[(f, ask(f, *step(f, "a", "b"), user(f, "Hi"), user(f, "Hi"))) for f in FORMATS],
    (A, ask(A, say("user", {"type": "novelty"}), say("system", text()), model="claude-opus-5")),
    (A, ask(A, HI, *assistant(A, "Hi"), model="claude-sonnet-4-20250514")),
    (A, ask(A, *step(A, "a"), *assistant(A, "Hi"), HI, **MANUAL)),
    (C, ask(C, *step(C, "a" * 80), extra_body={"colour": 1})),
    (G, ask(G, *step(G, "a"), user(G, "Hi"), model="gemini-3-pro")),
    (G, ask(G, *signed(STAND_IN_SIGNATURE, 1), model="gemini-3-pro")),
]


@pytest.mark.parametrize(("format", "words", "params"), INVALID, ids=[f"{f}-{w}" for f, w, _ in INVALID])
def test_rejects(format, words, params):
    with pytest.raises(Rejected, match=words):
        FakeProvider(format).check(params)


@pytest.mark.parametrize(("format", "params"), VALID)
def test_accepts(format, params):
    assert FakeProvider(format, binds_reasoning=True).check(params) > 0


def test_a_huge_body_is_413():
    with pytest.raises(Rejected) as caught:
        FakeProvider(A).check(ask(A, user(A, "x" * (33 << 20))))
    assert caught.value.status == 413


def test_the_count_is_scaled_and_the_output_is_reserved():
    params = ask(A, say("user", text(), IMAGE))
    assert FakeProvider(A, ratio=2, window=2110).check(params) == 2 * (1 + 1000 + 4)
    with pytest.raises(Rejected, match="exceed context limit"):
        FakeProvider(A, ratio=2, window=2109).check(params)


@pytest.mark.parametrize("format", [A, R, G])
def test_reasoning_is_bound_to_what_precedes_it(format):
    fake, rounds = FakeProvider(format, binds_reasoning=True), []
    for _ in range(3):
        params = ask(format, *(message for round in rounds for message in round), user(format, "Hi"))
        reply = fake.respond(params, Turn("Yes.", reasoning="Hm."))
        rounds.append([user(format, "Hi"), *output(format, reply)])

    def replay(*stripped, first="Hi"):
        bare = [user(format, "Hi"), *assistant(format, "Yes.")]
        messages = [message for i, round in enumerate(rounds) for message in (round, bare)[i in stripped]]
        fake.check(ask(format, user(format, first), *messages[1:], user(format, "Hi")))
        return fake.reasoning_seen

    assert [replay(), replay(0), replay(2), replay(0, 1, 2, first="Edited")] == [3, 2, 2, 0]
    with pytest.raises(Rejected, match="reasoning before it"):
        replay(1)
    with pytest.raises(Rejected, match="different conversation"):
        replay(first="Edited")


def test_an_item_id_needs_its_reasoning():
    _, message = FakeProvider(R).respond(ask(R, HI), Turn("Yes.", reasoning=""))["output"]
    with pytest.raises(Rejected, match="required 'reasoning' item"):
        FakeProvider(R).check(ask(R, HI, message, HI))


@pytest.mark.parametrize(
    ("marker", "pause", "added", "hits"),
    [(MARK, 299, 19, True), (MARK, 301, 1, False), (MARK, 0, 20, False), (HOUR, 3000, 1, True)],
)
def test_markers_look_back_and_expire(marker, pause, added, hits):
    now, long = 0, user(A, "word " * 2000)
    fake = FakeProvider(A, clock=lambda: now)
    written = fake.usage_for(ask(A, long, cache_control=marker))["cache_creation_input_tokens"]
    now = pause
    usage = fake.usage_for(ask(A, long, *[HI] * added, cache_control=marker))
    assert written == fake.requests[0]
    assert usage["cache_read_input_tokens"] == (written if hits else 0)


def test_other_caches_read_the_common_prefix():
    fake, long = FakeProvider(C), user(C, "word " * 2000)
    fake.usage_for(ask(C, long, HI))
    usage = fake.usage_for(ask(C, long, user(C, "Bye")))
    assert usage["prompt_tokens_details"]["cached_tokens"] == fake.check(ask(C, long))


def test_extends_ignores_markers_only():
    earlier = ask(A, say("user", text(cache_control=MARK)))
    assert extends(earlier, ask(A, say("user", text()), HI))
    assert not extends(earlier, ask(A, say("user", {"text": "Hi", "type": "text"})))
    assert not extends(earlier, ask(A, say("user", text()), system="New"))


async def send(client, format, params, stream=False):
    if format == G:
        method = client.models.generate_content_stream if stream else client.models.generate_content
        return await method(**params)
    api = client.messages if format == A else client.responses if format == R else client.chat.completions
    return await api.create(**params, stream=stream)


def dump(value):
    hidden = {"sdk_http_response", "automatic_function_calling_history", "parsed"}
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=hidden)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("format", FORMATS)
async def test_the_sdk_round_trips(format, anyio_backend):
    fake, twin = (FakeProvider(format, window=500, binds_reasoning=True, clock=lambda: 0) for _ in "ab")
    fake.script = lambda params: TURN
    tools = {"tools": [tool(format, "read")]}
    params = ask(format, user(format, "Hi"), **({"config": tools} if format == G else tools))
    async with fake.client() as client:
        response = dump(await send(client, format, params))
        assert response == twin.respond(deepcopy(fake.last), TURN)
        ids = re.findall(r'"(call_\w+_\d)"', json.dumps(response)) or [None, None]
        messages_of(params).extend(output(format, response) + answer(format, *ids))
        events = [dump(event) async for event in await send(client, format, params, stream=True)]
        assert events == twin.events(fake.last, TURN)
        assert fake.reasoning_seen == 1
        with pytest.raises(Exception, match=r"400.*(too long|maximum|exceeds)"):
            await send(client, format, ask(format, user(format, "word " * 500)))
