"""The contract that every wire format keeps."""

import json
from copy import deepcopy

import pytest

import ebbtide
from ebbtide.formats import FORMATS as IMPLEMENTED
from support import Agent, as_bytes, prose, shown
from support.fake import FORMATS, FakeProvider, Turn, assistant, extends, messages_of, results, tool, user

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
every_format = pytest.mark.parametrize("format", FORMATS)
TWO_CALLS = [("read_file", {"path": "a.py"}), ("run", {"path": "b.py"})]


def test_the_contract_covers_every_format():
    assert set(IMPLEMENTED) == set(FORMATS)


@every_format
async def test_a_tool_round_goes_through(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Why does the build fail?")
    reply = await agent.reply("Looking.", TWO_CALLS, reasoning="Two files.")
    assert (reply.text, reply.done) == ("Looking.", False)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == TWO_CALLS
    assert reply.usage.input_tokens == agent.provider.requests[-1]
    assert await agent.chat.pending_calls() == reply.tool_calls

    first, second = reply.tool_calls
    await agent.chat.tool_result(second.id, "it broke", is_error=True)
    await agent.chat.tool_result(first.id, {"lines": 3})
    seen = await agent.sees()
    assert "it broke" in seen
    assert "interrupted" not in seen
    reply = await agent.reply("Fixed.")
    assert (reply.text, reply.tool_calls, reply.done) == ("Fixed.", [], True)


@every_format
async def test_history_and_unknown_fields_pass_through(runtime, format):
    agent = await Agent.open(runtime, format)
    key = "parts" if format == G else "content"
    novel = {"hologram": {"z": 1, "a": 2}} | ({} if format == G else {"type": "hologram"})
    messages = [
        {"role": "user", key: [novel]},
        *assistant(format, "Reading.", [("c1", "run", {"zz": 1, "a": 2})]),
        *results(format, [("c1", "run", "ok")]),
    ]
    await agent.chat.append(*messages)
    assert json.dumps(await agent.chat.history()) == json.dumps(messages)
    sent = messages_of((await agent.chat.request()).params)[-len(messages) :]
    assert json.dumps(novel)[:-1] in json.dumps(sent[0])
    assert sent[1] == messages[1]


@every_format
async def test_an_unanswered_call_is_closed(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    await agent.reply("", TWO_CALLS)
    await agent.say("Never mind.")
    assert (await agent.sees()).count("interrupted") == 2


@every_format
@pytest.mark.parametrize("turn", [Turn(), Turn(reasoning="Hm."), Turn(reasoning="Hm.", stop="length")])
async def test_an_empty_reply_leaves_the_next_request_valid(runtime, format, turn):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    request = await agent.chat.request()
    assert (await agent.chat.record(request, agent.provider.respond(request.params, turn))).text == ""
    await agent.say("Hello?")
    assert "Hello?" in await agent.sees()


@every_format
async def test_reused_call_ids_pair_by_occurrence(tmp_path, format):
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        agent = await Agent.open(runtime, format)
        await agent.say("Go.")
        for paths in ("ab", "c"):
            await agent.chat.append(*assistant(format, "", [("x", "run", {"path": p}) for p in paths]))
            await agent.chat.append(*results(format, [("x", "run", f"about {p}") for p in paths]))
        request = await agent.request()
    messages = [IMPLEMENTED[format].parse(message) for message in messages_of(request.params)]
    paths = {call.id: call.parsed_arguments()["path"] for message in messages for call in message.calls}
    answers = {paths[result.call_id]: result.text for message in messages for result in message.results}
    assert answers == {path: f"about {path}" for path in "abc"}
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        assert as_bytes(await (await runtime.get("chat")).request()) == as_bytes(request)


@every_format
async def test_lone_surrogates_are_repaired_at_any_depth(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("caf\udcc3")
    await agent.chat.append(*assistant(format, "", [("c1", "run", {"deep": [{"\ud99c": "\ud99c"}]})]))
    (call,) = await agent.chat.pending_calls()
    json.dumps(call.arguments, ensure_ascii=False).encode()
    await agent.chat.tool_result("c1", "half \ud83d")
    seen = await agent.sees()
    assert "caf\ufffd" in seen
    assert "half \ufffd" in seen


def vandalise(value):
    for item in list(value.values() if isinstance(value, dict) else value):
        if isinstance(item, dict | list):
            vandalise(item)
    value.clear()


@every_format
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_between_compactions_each_request_extends_the_last(tmp_path, format, anyio_backend):
    provider, last, compactions, breaks = FakeProvider(format, window=8_000), None, 0, 0
    for life in range(4):
        async with ebbtide.Runtime(tmp_path / "db") as runtime:
            agent = await Agent.open(runtime, format, provider=provider, resources={"guide": prose(100)})
            message = user(format, f"Task {life}.")
            await agent.chat.append(message)
            vandalise(message)
            for step in range(12):
                await agent.chat.settle()
                request = await agent.chat.request(context=f"Tick {step}." if step % 4 == 0 else None)
                await agent.chat.settle()
                so_far = request._receipt.sent.compactions
                if last and so_far == compactions:
                    assert extends(last, request.params), (life, step)
                breaks += so_far != compactions
                last, compactions = deepcopy(request.params), so_far
                turn = Turn("", [("run", {"zz": step, "a": life})], "Next.")
                response = provider.respond(request.params, turn)
                (call,) = (await agent.chat.record(request, response)).tool_calls
                if step % 3 == 0:
                    vandalise(request.params)
                    vandalise(response)
                    vandalise(call.arguments)
                    vandalise(await agent.chat.history())
                await agent.chat.tool_result(call.id, prose(300, step))
    assert 1 <= breaks <= 8


MALFORMED = [
    (A, "Hi", ": must be an object"),
    (A, {"content": "Hi"}, ".role"),
    (A, {"role": "user"}, ".content"),
    (A, {"role": "user", "content": [{"type": "text", "text": 5}]}, ".content[0].text"),
    (A, {"role": "user", "content": [{"type": "tool_result"}]}, ".content[0].tool_use_id"),
    (A, {"role": "user", "content": [{"type": "image"}]}, ".content[0].source"),
    (
        A,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "b"}]},
        ".content[0].input",
    ),
    (C, {"role": "robot", "content": "Hi"}, ".role"),
    (C, {"role": "user", "content": []}, ".content"),
    (C, {"role": "tool", "content": "ok"}, ".tool_call_id"),
    (C, {"role": "assistant", "tool_calls": [{"id": "a", "function": {}}]}, ".tool_calls[0].function.name"),
    (R, {"type": "function_call", "name": "a", "arguments": "{}"}, ".call_id"),
    (R, {"type": "function_call", "call_id": "a", "name": "a", "arguments": {}}, ".arguments"),
    (R, {"role": "user", "content": [7]}, ".content[0]"),
    (G, {"role": "assistant", "parts": [{"text": "Hi"}]}, ".role"),
    (G, {"role": "user", "content": "Hi"}, ".parts"),
    (G, {"role": "model", "parts": [{"functionCall": {"args": {}}}]}, ".parts[0].functionCall.name"),
    (G, {"role": "user", "parts": [{"text": float("nan")}]}, ".parts[0].text"),
]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_malformed_message_is_named_and_nothing_is_stored(runtime, anyio_backend):
    for format, message, field in MALFORMED:
        agent = await Agent.open(runtime, format, id=format)
        with pytest.raises(ebbtide.InvalidMessage) as raised:
            await agent.chat.append(user(format, "Fine."), message)
        assert str(raised.value).startswith(f"messages[1]{field}")
        assert await agent.chat.history() == []


def damaged(value):
    """Every copy of `value` in which one field is missing or of another type."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        wrongs = [None, 7, "", [7], {"x": 7}]
        if isinstance(value[key], dict | list):
            wrongs += damaged(value[key])
        for wrong in wrongs:
            copy = value.copy()
            copy[key] = wrong
            yield copy
        if isinstance(value, dict):
            yield {name: item for name, item in value.items() if name != key}


PICTURES = {
    A: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}},
    C: {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo=", "detail": "low"}},
    R: {"type": "input_image", "image_url": "data:image/png;base64,iVBORw0KGgo="},
    G: {"inlineData": {"mimeType": "image/png", "data": "iVBORw0KGgo="}},
}


@every_format
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_damaged_input_is_refused_or_usable_and_never_another_error(runtime, format, anyio_backend):
    agent = await Agent.open(runtime, format)
    chat, refused = agent.chat, 0
    await agent.say("Go.")
    request = await chat.request(stream=True)
    turn = Turn("Hi", TWO_CALLS[:1], "Hm")
    picture = {"role": "user", "parts" if format == G else "content": [PICTURES[format]]}
    said = [picture, *assistant(format, "Hi", [("c", "run", {})]), *results(format, [("c", "run", "ok")])]

    async def record(response):
        await chat.record(await chat.request(), response)

    async def reopen(tools):
        await (await Agent.open(runtime, format, tools=tools)).chat.request()

    cases = [(record, one) for one in damaged(agent.provider.respond(request.params, turn))]
    cases += [(lambda messages: chat.append(*messages), one) for one in damaged(said)]
    cases += [(reopen, one) for one in damaged([tool(format, "run")])]
    for act, given in cases:
        try:
            await act(given)
        except ebbtide.InvalidMessage:
            refused += 1
            assert len(await chat.history()) == 1, given
        else:
            await agent.say("Go on.")
            assert "Go on." in shown(await chat.request()), given
            await chat.rewind(1)
    assert 20 < refused < len(cases)


@pytest.mark.parametrize(("block", "field"), [({}, "type"), ({"type": "text", "text": 7}, "text")])
async def test_a_malformed_system_block_is_named(runtime, block, field):
    with pytest.raises(ebbtide.InvalidMessage, match=rf"system\[0\]\.{field}"):
        await Agent.open(runtime, A, system=[block])


async def test_a_spoken_reply_reads_as_its_transcript_and_goes_back_by_id(runtime):
    agent = await Agent.open(runtime, C)
    await agent.say("Speak.")
    message = {"role": "assistant", "audio": {"id": "audio_1", "data": "AAAA", "transcript": "Hello."}}
    reply = await agent.chat.record(await agent.request(), {"choices": [{"message": message}]})
    await agent.say("Again.")
    assert reply.text == "Hello."
    assert (await agent.request()).params["messages"][-2]["audio"] == {"id": "audio_1"}


@pytest.mark.parametrize(
    ("call", "answer"),
    [
        ({"type": "custom_tool_call", "name": "sql", "input": "1"}, {"call_id": "c", "output": "ok"}),
        ({"type": "local_shell_call", "action": {}}, {"id": "c", "output": "ok"}),
        (
            {"type": "apply_patch_call", "operation": {}},
            {"call_id": "c", "status": "completed", "output": "ok"},
        ),
    ],
)
async def test_each_kind_of_responses_call_gets_its_own_kind_of_output(runtime, call, answer):
    agent = await Agent.open(runtime, R)
    await agent.chat.append(user(R, "Go."), call | {"call_id": "c"})
    await agent.chat.tool_result("c", "ok")
    assert (await agent.request()).params["input"][-1] == {"type": f"{call['type']}_output", **answer}


async def test_options_that_are_none_count_as_absent(runtime):
    agent = await Agent.open(runtime, R, options={"previous_response_id": None})
    await agent.say("Hi")
    assert "previous_response_id" not in (await agent.request()).params
    with pytest.raises(ebbtide.InvalidMessage, match=r"options\.previous_response_id"):
        await Agent.open(runtime, R, options={"previous_response_id": "resp_1"})


async def test_gemini_functions_share_one_tool_and_stay_away_from_built_in_ones(runtime):
    agent = await Agent.open(runtime, G)
    await agent.say("Hi")
    (functions,) = (await agent.request()).params["config"]["tools"]
    assert [one["name"] for one in functions["functionDeclarations"]][:2] == ["read_file", "run"]
    agent = await Agent.open(runtime, G, tools=[{"googleSearch": {}}])
    assert (await agent.request()).params["config"]["tools"] == [{"googleSearch": {}}]


async def test_gemini_takes_results_under_the_tool_role(runtime):
    agent = await Agent.open(runtime, G)
    await agent.say("Go.")
    await agent.call("run")
    await agent.chat.append(results(G, [(None, "run", "ok")])[0] | {"role": "tool"})
    assert messages_of((await agent.request()).params)[-1] == results(G, [(None, "run", "ok")])[0]


async def test_reasoning_is_no_part_of_the_replys_text(runtime):
    agent = await Agent.open(runtime, R)
    await agent.say("Go.")
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}] * 2}
    reply = await agent.chat.record(await agent.request(), {"output": [thought, *assistant(R, "Yes.")]})
    assert reply.text == "Yes."
