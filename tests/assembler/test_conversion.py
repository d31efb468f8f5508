"""A conversation moves between formats, and back."""

import json
import random
from itertools import permutations

import pytest

import ebbtide
from ebbtide.assembler.convert import Converter
from support import HANDLE, MODELS, Agent, Summariser, prose, shown
from support.fake import FORMATS, FakeProvider, assistant, extends, messages_of, results, user
from support.pictures import picture, png, showing

pytestmark = pytest.mark.anyio
every_pair = pytest.mark.parametrize(("first", "second"), list(permutations(FORMATS, 2)))


@every_pair
async def test_text_calls_errors_and_pictures_carry_over_and_reasoning_does_not(tmp_path, first, second):
    photo, screenshot = png(20, 20), png(30, 30)
    async with ebbtide.Runtime(tmp_path / "chat.db") as runtime:
        agent = await Agent.open(runtime, first)
        await agent.chat.append(showing(first, photo), user(first, "Find the otter."))
        reply = await agent.reply(
            "Looking.", [("run", {"path": "a"}), ("run", {"path": "b"})], "A secret thought."
        )
        await agent.chat.tool_result(reply.tool_calls[1].id, "No such file", is_error=True)
        await agent.chat.tool_result(reply.tool_calls[0].id, "A holt.")
        await agent.use("plain" if first == "openai-chat" else [picture(first, screenshot)])
        pending, originals = await agent.call("run", "late"), await agent.chat.history()
    async with ebbtide.Runtime(tmp_path / "chat.db") as runtime:
        other = await Agent.open(runtime, second)
        assert await other.chat.pending_calls() == [pending]
        await other.chat.tool_result(pending.id, "An otter.")
        request = await other.request()
        text = shown(request)
        assert all(words in text for words in ("Find the otter.", "Looking.", "A holt.", "An otter.", photo))
        assert "secret thought" not in text and (first == "openai-chat" or screenshot in text)
        assert any(
            mark in json.dumps(request.params) for mark in ('"is_error": true', "Error: No", '"error": "')
        )
        await other.reply("Found it.", reasoning="Another secret.")
        await other.say("Thanks.")
        history = await other.chat.history()
        FakeProvider(second).check(
            request.params
            | {next(k for k in ("messages", "input", "contents") if k in request.params): history}
        )
        assert await other.chat.sync(history) == []

        back = await Agent.open(runtime, first)
        text = await back.sees()
        assert (
            all(words in text for words in ("Looking.", "An otter.", "Found it."))
            and "Another secret" not in text
        )
        assert (await back.chat.history())[: len(originals)] == originals
        assert {hit.index for hit in await back.chat.search("otter")} >= {1, len(originals)}


@every_pair
async def test_handles_pins_and_summaries_carry_over(runtime, first, second):
    agent = await Agent.open(runtime, first, summarizer=Summariser("They looked for otters."))
    await agent.chat.pin("tone", "Be brief.")
    await agent.say("Go.")
    for step in range(6):
        await agent.use(prose(600, step), path=f"job {step}")
    await agent.chat.compact()
    other = await Agent.open(runtime, second)
    text = await other.sees()
    assert "Be brief." in text and "They looked for otters." in text
    handle = HANDLE.search(text)[0]
    assert await other.chat.read(handle) == await agent.chat.read(handle)


async def test_what_has_no_counterpart_becomes_labelled_text(runtime):
    agent = await Agent.open(runtime, "openai-responses")
    custom = {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "*** Begin"}
    search = {
        "type": "web_search_call",
        "id": "ws_1",
        "action": {"query": "otters"},
        "encrypted_content": "zzzz" * 9,
    }
    file = {"type": "input_file", "file_id": "file_1"}
    await agent.chat.append({"role": "user", "content": [file]}, search, custom)
    await agent.chat.tool_result("a", "Applied.")
    request = await (await Agent.open(runtime)).request()
    text = shown(request)
    assert (
        "another provider's form" in text
        and "otters" in text
        and "zzzz" not in text
        and "is not shown" in text
    )
    assert request.params["messages"][1]["content"][-1]["input"] == {"input": "*** Begin"}


async def test_a_late_result_does_not_answer_a_newer_call_that_has_no_id(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    await agent.chat.defer((old := await agent.call("run", "one")).id)
    gemini = await Agent.open(runtime, "gemini")
    await gemini.request()
    await gemini.chat.append(*assistant("gemini", "", [(None, "run", {"path": "two"})]))
    await gemini.chat.tool_result(old.id, "For the first.")
    assert [call.arguments for call in await gemini.chat.pending_calls()] == [{"path": "two"}]


async def test_an_attached_text_and_a_reply_in_cited_pieces_read_as_they_did(runtime):
    gemini = await Agent.open(runtime, "gemini")
    await gemini.chat.append(
        {"role": "user", "parts": [{"inlineData": {"mimeType": "text/csv", "data": "YSxi"}}]}
    )
    pieces = [{"type": "text", "text": text} for text in ("It is ", "42", ".")]
    await (await Agent.open(runtime)).chat.append({"role": "assistant", "content": pieces})
    text = await (await Agent.open(runtime, "openai-chat")).sees()
    assert "\na,b" in text and "It is 42." in text


async def test_a_reply_is_recorded_in_the_format_of_its_request(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    request, other = await agent.request(), await Agent.open(runtime, "gemini")
    assert (await other.chat.record(request, agent.provider.respond(request.params))).text == "Done."


async def test_a_list_in_the_new_format_can_be_followed_and_edited(runtime):
    agent, format = await Agent.open(runtime), "openai-chat"
    await agent.chat.append(
        user("anthropic", "Go."), *assistant("anthropic", "", [("a", "run", {}), ("b", "run", {})])
    )
    await agent.chat.append(*results("anthropic", [("a", "run", "one"), ("b", "run", "two")]))
    other = await Agent.open(runtime, format)
    listed = [*await other.chat.history(), user(format, "More.")]
    assert await other.chat.sync(listed) == [3]
    listed[3] = listed[3] | {"content": "edited"}
    await other.chat.sync(listed, rewind=True)
    assert await other.chat.history() == listed and "edited" in await other.sees()


async def test_a_message_is_converted_once(runtime, monkeypatch):
    await (await Agent.open(runtime)).talk(10)
    other, converted, convert = await Agent.open(runtime, "gemini"), [], Converter.user
    monkeypatch.setattr(
        Converter, "user", lambda self, entry: converted.append(entry.index) or convert(self, entry)
    )
    await other.talk(5)
    assert converted == list(range(0, 20, 2))


RULES = [None, ebbtide.Rules(alternating_roles=True, one_system_message=True), ebbtide.Rules(max_calls=1)]
RULES += [ebbtide.Rules(max_pictures=0, call_id_pattern="[a-z0-9]{9}"), ebbtide.Rules(system_role=False)]
OTHER_MODELS = {"anthropic": "MiniMax-M2", "openai-chat": "strict-local", "openai-responses": "gpt-6.2"}


def goes_on(earlier, later):
    """As `extends`, but where roles alternate, more user text joins the last message."""
    key = next(key for key in ("messages", "input", "contents") if key in earlier)
    *before, last = messages_of(earlier)
    said = [text for text in json.dumps(last).split('"') if len(text) > 40]
    joined = json.dumps(messages_of(later)[len(before)])
    return extends(earlier, later) or (
        extends(earlier | {key: before}, later) and all(s in joined for s in said)
    )


@pytest.mark.parametrize("seed", range(12))
async def test_formats_and_rules_change_at_random_and_between_changes_requests_extend(runtime, seed):
    chance, agent, last, extended = random.Random(seed), None, None, 0
    for step in range(90):
        if agent is None or chance.random() < 0.12:
            format = chance.choice(FORMATS)
            model = chance.choice([MODELS[format], OTHER_MODELS.get(format, "gemini-3-pro")])
            rules = chance.choice(RULES[:1] if model == "strict-local" else RULES)
            agent, last = await Agent.open(runtime, format, model=model, rules=rules), None
        action, pending = chance.choice("uuprrcccnsk"), await agent.chat.pending_calls()
        for call in pending if chance.random() < 0.85 else ():
            await agent.chat.tool_result(
                call.id, prose(chance.choice([3, 500]), step), is_error=step % 7 == 0
            )
        if action == "u":
            await agent.say(prose(chance.choice([5, 300]), step))
        elif action == "p":
            await agent.chat.append(showing(format, png(1_000, 1_000)))
        elif action == "s" and format != "gemini":
            await agent.chat.append({"role": "system", "content": f"Note {step}."})
            last = None if step == 0 or not last or len(messages_of(last[1])) < 3 else last
        elif action == "k" and chance.random() < 0.3:
            await agent.chat.compact()
        await agent.chat.settle()
        request = await agent.request(context=f"Step {step}." if action == "n" else None)
        compactions = (await agent.chat.status()).compactions
        if last and last[0] == compactions:
            assert goes_on(last[1], request.params), (seed, step)
            extended += 1
        await agent.chat.settle()
        last = (
            (compactions, request.params) if compactions == (await agent.chat.status()).compactions else None
        )
        if action in "rc":
            calls = [("run", {"path": f"{step} {n}"}) for n in range(chance.choice([1, 2]) * (action == "c"))]
            await agent.reply("So." * chance.choice([1, action == "r"]), calls, chance.choice([None, "Hm."]))
    assert extended > 40
