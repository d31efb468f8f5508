"""Histories that a server would refuse as they are. The fake provider judges every request."""

import json

import pytest

import ebbtide
from support import Agent, prose, shown
from support.fake import FORMATS, FakeProvider, Turn, assistant, messages_of, results, tool, user
from support.pictures import picture, png, showing

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "code_execution", "input": {}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def claude_replies(agent, content, stop="tool_use", **more):
    response = {"content": content, "stop_reason": stop, **more}
    return await agent.chat.record(await agent.request(), response)


def use(id, **more):
    return {"type": "tool_use", "id": id, "name": "run", "input": {}, **more}


@pytest.mark.parametrize("model", ["strict-local", "mistral-large-latest"])
async def test_an_unknown_server_and_mistral_get_roles_in_turn(runtime, model):
    agent = await Agent.open(runtime, C, model=model, resources={"guide": "Be kind."})
    await agent.chat.append({"role": "system", "content": "First."}, *assistant(C, "Welcome."))
    await agent.chat.pin("tone", "Be brief.")
    await agent.say("One.")
    await agent.chat.append({"role": "system", "content": "Later."})
    await agent.use("result")
    await agent.call()
    await agent.say("Two.")
    text = shown(await agent.request(context="Noon."))
    said = ["First.", "Be kind.", "Be brief.", "Welcome.", "One.", "Later.", "result", "Two.", "Noon."]
    assert sorted(said, key=lambda words: text.index(words, text.index("First."))) == said
    await agent.talk(12, 600)
    assert (await agent.chat.status()).compactions


async def test_stated_rules_change_only_what_they_name_and_are_stored(runtime):
    rules = ebbtide.Rules(system_role=False, alternating_roles=False)
    agent = await Agent.open(runtime, C, model="local", rules=rules)
    await agent.exchange("One.")
    await agent.use("result")
    for chat in (agent.chat, await runtime.get("chat")):
        messages = (await chat.request()).params["messages"]
        assert [message["role"] for message in messages[:2]] == ["user", "user"]
        assert "careful engineer" in messages[0]["content"] and len(messages[-1]["tool_call_id"]) == 9


@pytest.mark.parametrize("bad", [{"max_pictures": -1}, {"call_id_pattern": "("}, {"call_id_pattern": "x+"}])
def test_bad_rules_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ebbtide.Rules(**bad)


@pytest.mark.parametrize("format", FORMATS)
async def test_a_stopped_stream_is_followed_by_a_request_for_a_fresh_reply(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    for _ in range(2):
        request = await agent.request(stream=True)
        assert messages_of(request.params)[-1]["role"] == "user"

        async def events(request=request):
            for event in agent.provider.events(request.params, Turn("The tide is going out today.")):
                yield event

        async with agent.chat.stream(request, events()) as stream:
            async for event in stream:
                if "tide" in json.dumps(event):
                    break
        assert stream.reply.ending == "interrupted"
    assert format != R or (await agent.chat.history())[-1]["type"] == "message"


@pytest.mark.parametrize("format", [C, R])
@pytest.mark.parametrize("is_cut", [True, False])
async def test_a_call_with_broken_arguments_is_not_offered_and_goes_back_as_json(runtime, format, is_cut):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    request = await agent.request()
    response = agent.provider.respond(request.params, Turn("", [("run", {"path": "a"}), ("run", {})]))
    if format == C:
        response["choices"][0]["message"]["tool_calls"][1]["function"]["arguments"] = '{"path": "b'
        response["choices"][0] |= {"finish_reason": "length"} if is_cut else {}
    else:
        response["output"][-1]["arguments"] = '{"path": "b'
        response |= {"status": "incomplete"} if is_cut else {}
    reply = await agent.chat.record(request, response)
    assert [call.arguments for call in reply.tool_calls] == [{"path": "a"}]
    assert (reply.ending, await agent.chat.pending_calls()) == (
        "cut" if is_cut else "invalid-call",
        reply.tool_calls,
    )
    await agent.chat.tool_result(reply.tool_calls[0].id, "done")
    text = await agent.sees()
    assert "invalid_json" in text and "was not run" in text


@pytest.mark.parametrize(
    ("stop", "offered", "ending"),
    [("refusal", [], "refused"), ("schema_enforcement_failed", [], "refused"), ("max_tokens", ["a"], "cut")],
)
async def test_calls_that_claude_withdrew_are_never_offered_even_after_a_restart(
    tmp_path, stop, offered, ending
):
    async with ebbtide.Runtime(tmp_path / "chat.db") as runtime:
        agent = await Agent.open(runtime)
        await agent.say("Go.")
        reply = await claude_replies(agent, [use("a"), use("b")], stop)
        assert ([call.id for call in reply.tool_calls], reply.ending, reply.done) == (
            offered,
            ending,
            not offered,
        )
    async with ebbtide.Runtime(tmp_path / "chat.db") as runtime:
        agent = await Agent.open(runtime)
        assert [call.id for call in await agent.chat.pending_calls()] == offered
        assert "was not run" in await agent.sees()


async def test_what_came_before_a_fallback_is_neither_offered_nor_sent_back(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    fallback = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "x"}
    reply = await claude_replies(
        agent, [thinking, {"type": "text", "text": "Well."}, use("a"), fallback, use("b")]
    )
    assert [call.id for call in reply.tool_calls] == ["b"]
    await agent.chat.tool_result("b", "done")
    sent = (await agent.request()).params["messages"][1]["content"]
    assert [block["type"] for block in sent] == ["text", "fallback", "tool_use"]


async def test_running_code_gets_its_container_and_no_text_until_a_person_speaks(runtime):
    agent, caller = await Agent.open(runtime), {"type": "code_execution_20250825", "tool_id": "srv_1"}
    await agent.say("Go.")
    reply = await claude_replies(agent, [SEARCH, use("a", caller=caller)], container={"id": "box_1"})
    assert reply.tool_calls[0].caller == caller
    await agent.chat.tool_result("a", "done")
    request = await agent.request(context="Noon.")
    assert request.params["container"] == "box_1" and "Noon." not in shown(request)
    await agent.say("Stop that.")
    request = await agent.request(context="Noon.")
    assert "container" not in request.params and "srv_1" not in shown(request) and "Noon." in shown(request)


async def test_a_toolsets_name_is_on_the_call_and_on_every_result(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    reply = await claude_replies(agent, [use(id, toolset_name="browser") for id in "ab"])
    assert reply.tool_calls[0].toolset_name == "browser"
    await agent.chat.tool_result("a", "done")
    assert [b["toolset_name"] for b in (await agent.request()).params["messages"][-1]["content"]] == [
        "browser"
    ] * 2


async def test_citations_go_with_their_document(runtime):
    agent = await Agent.open(runtime)
    document = {
        "type": "document",
        "source": {"type": "text", "media_type": "text/plain", "data": prose(3_000)},
    }
    await agent.chat.append({"role": "user", "content": [document]})
    await agent.exchange("Read it.")
    await agent.talk(4)
    await agent.say("Quote it.")
    citation = {"type": "char_location", "cited_text": "river", "document_index": 0}
    await claude_replies(
        agent, [{"type": "text", "text": "It says river.", "citations": [citation]}], "end_turn"
    )
    await agent.say("Thanks.")
    assert "char_location" in await agent.sees()
    await agent.chat.compact()
    text = await agent.sees()
    assert "It says river." in text and "char_location" not in text


@pytest.mark.parametrize(
    ("sides", "notes"), [([8_001], 1), ([2_001, *[50] * 19], 0), ([2_001, *[50] * 20], 1)], ids=str
)
async def test_a_picture_that_claude_refuses_leaves_a_note(runtime, sides, notes):
    agent = await Agent.open(runtime, window=100_000)
    for side in sides:
        await agent.chat.append(showing(A, png(side, 10)))
        await agent.request()
    assert (await agent.sees()).count("too large for this model") == notes


async def test_a_picture_of_too_many_bytes_leaves_a_note_inside_its_result(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    await agent.use([{"type": "text", "text": "The page:"}, picture(A, png(50, 50, 9 << 20))])
    assert "The page:\n[An attachment (image/png) is not shown" in await agent.sees()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("most", [0, 1])
async def test_a_server_that_takes_few_pictures_gets_the_newest(runtime, format, most):
    agent = await Agent.open(runtime, format, rules=ebbtide.Rules(max_pictures=most))
    pictures = [png(10 + n, 10) for n in range(3)]
    for data in pictures:
        await agent.chat.append(showing(format, data))
        await agent.reply()
    text = await agent.sees()
    assert [data in text for data in pictures] == [False, False, bool(most)]
    assert text.count("is not shown") == 3 - most


async def test_another_model_in_the_same_format_gets_none_of_the_first_ones_reasoning(runtime):
    first = await Agent.open(runtime, model="MiniMax-M2")
    await first.say("Go.")
    await first.reply("Done.", reasoning="A secret thought.")
    await first.say("More.")
    assert "secret thought" in await first.sees()
    assert "secret thought" not in await (await Agent.open(runtime)).sees()


@pytest.mark.parametrize("provider", ["groq", "https://api.cerebras.ai/v1"])
async def test_reasoning_content_is_not_sent_where_it_is_refused(runtime, provider):
    chat = await runtime.conversation("chat", format=C, model="qwen3-32b", provider=provider, window=8_000)
    agent = Agent(chat, FakeProvider(C))
    await agent.chat.append(
        user(C, "Go."), assistant(C, "Done.")[0] | {"reasoning_content": "Hm."}, user(C, "More.")
    )
    assert "reasoning_content" not in (await agent.request()).params["messages"][-2]


@pytest.mark.parametrize("format", [A, C, R])
async def test_names_and_ids_that_a_server_refuses_are_rewritten(runtime, format):
    agent, id = await Agent.open(runtime, format), "call:" + "x" * 70
    await agent.chat.append(
        user(format, "Go."),
        *assistant(format, "", [(id, "shell.run", {})]),
        *results(format, [(id, "", "done")]),
    )
    assert (
        "shell_run" in (text := await agent.sees())
        and id not in text
        and "shell.run" in str(await agent.chat.history())
    )


async def test_a_reference_to_a_removed_tool_goes(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    await agent.use([{"type": "tool_reference", "tool_name": "gone"}])
    assert "No longer available: gone" in await agent.sees()


async def test_too_many_calls_become_text_and_too_many_tools_an_error(runtime):
    agent, ids = await Agent.open(runtime, C, window=100_000), [f"c{n}" for n in range(131)]
    await agent.chat.append(user(C, "Go."), *assistant(C, "", [(id, "run", {}) for id in ids]))
    await agent.chat.append(*results(C, [(id, "run", f"result of {id}") for id in ids]))
    assert "result of c130" in await agent.sees()
    tools = [tool(C, f"t{n}") for n in range(128)]
    with pytest.raises(ebbtide.InvalidMessage, match=r"at most 128.*recall=False"):
        await Agent.open(runtime, C, tools=tools)
    await (await Agent.open(runtime, C, window=100_000, tools=tools, recall=False)).request()


@pytest.mark.parametrize(("model", "role"), [("claude-sonnet-5", "user"), ("claude-opus-5-5", "system")])
async def test_claudes_system_entries(runtime, model, role):
    agent, effort = (
        await Agent.open(runtime, model=model),
        {"role": "system", "output_config": {"effort": "low"}},
    )
    await agent.say(prose(2_000))
    await agent.chat.append({"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}, effort)
    messages = (await agent.request()).params["messages"]
    assert messages[1]["role"] == role and (effort in messages) == (role == "system")
    assert "cache_control" in str(messages)


async def test_responses_under_a_claude_name_goes_on_after_a_result(runtime):
    agent = await Agent.open(runtime, R, model="claude-opus-4-8")
    await agent.say("Go.")
    await agent.use("done")
    await agent.chat.append({"role": "developer", "content": "Hurry."})
    assert "Hurry." in await agent.sees()


CALLER = {"type": "program", "caller_id": "prog"}
GROUPS = {
    "program": [
        {"type": "program", "id": "pg_1", "call_id": "prog", "code": "run()", "fingerprint": "f"},
        {"type": "function_call", "call_id": "a", "name": "run", "arguments": "{}", "caller": CALLER},
        {"type": "function_call_output", "call_id": "a", "output": "done", "caller": CALLER},
    ],
    "approval": [
        {"type": "mcp_approval_request", "id": "mcpr_1", "name": "run", "arguments": "{}"},
        {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True},
    ],
    "computer": [
        {"type": "computer_call", "id": "cu_1", "call_id": "a", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "a", "output": {"type": "computer_screenshot"}},
    ],
}


@pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)
async def test_items_that_belong_together_stay_or_go_together(runtime, group):
    agent = await Agent.open(runtime, R, model="gpt-6.2", window=30_000)
    await agent.chat.append(user(R, "Go."), {"type": "reasoning", "id": "rs_1", "summary": []}, *group)
    await agent.chat.pin("tone", "Be brief.")
    assert (await agent.request()).params["input"][-len(group) :] == group
    await agent.talk(30, 1_000)
    assert group[0] not in (await agent.request()).params["input"]


async def test_a_responses_result_repeats_its_caller_and_drops_what_is_output_only(runtime):
    agent, (program, call, _) = await Agent.open(runtime, R), GROUPS["program"]
    await agent.say("Go.")
    output = [program, call | {"namespace": "files", "created_by": "x"}]
    [made] = (
        await agent.chat.record(await agent.request(), {"status": "completed", "output": output})
    ).tool_calls
    assert (made.caller, made.namespace) == (CALLER, "files")
    await agent.chat.tool_result("a", "done")
    assert (await agent.request()).params["input"][-1]["caller"] == CALLER


async def test_geminis_results_and_parts(runtime):
    agent, data = await Agent.open(runtime, G), png(10, 10)
    await agent.say("Go.")
    await agent.use({"schema": {"$ref": "#/a"}})
    await agent.use([{"text": "The page:"}, picture(G, data)])
    await agent.chat.append({"role": "model", "parts": [{"text": "Done."}, {"thoughtSignature": "x"}]})
    await agent.say("More.")
    contents = (await agent.request()).params["contents"]
    assert "#/a" in contents[2]["parts"][0]["functionResponse"]["response"]["output"]
    response = contents[4]["parts"][0]["functionResponse"]
    assert (response["response"], response["parts"]) == ({"output": "The page:"}, [picture(G, data)])


async def test_gemini_through_chat_gets_a_signature_for_an_unsigned_call(runtime):
    agent = await Agent.open(runtime, C, model="gemini-3-flash")
    await agent.chat.append(
        user(C, "Go."), *assistant(C, "", [("a", "run", {})]), *results(C, [("a", "", "done")])
    )
    assert "skip_thought_signature_validator" in await agent.sees()


async def test_a_signed_compaction_block_that_is_not_first_becomes_text(runtime):
    agent = await Agent.open(runtime, model="claude-opus-4-6")
    await agent.say("Go.")
    await claude_replies(
        agent, [{"type": "compaction", "content": "So far.", "signature": "x"}], "compaction"
    )
    assert "So far." in await agent.sees()


async def test_arguments_that_vertex_streams_in_pieces_are_put_together(runtime):
    agent = await Agent.open(runtime, G)
    await agent.say("Go.")
    pieces = [
        {"name": "run", "willContinue": True},
        {
            "partialArgs": [{"jsonPath": "$.path", "stringValue": "a.", "willContinue": True}],
            "willContinue": True,
        },
        {"partialArgs": [{"jsonPath": "$.path", "stringValue": "py"}], "willContinue": True},
        {"partialArgs": [{"jsonPath": "$.at[0].line", "numberValue": 0}], "willContinue": True},
        {},
        {"name": "run", "willContinue": True},
    ]

    async def events():
        for piece in pieces:
            yield {"candidates": [{"content": {"role": "model", "parts": [{"functionCall": piece}]}}]}
        yield {"candidates": [{"finishReason": "MAX_TOKENS"}]}

    async with agent.chat.stream(await agent.request(), events()) as stream:
        async for _ in stream:
            pass
    assert [call.arguments for call in stream.reply.tool_calls] == [{"path": "a.py", "at": [{"line": 0}]}]
