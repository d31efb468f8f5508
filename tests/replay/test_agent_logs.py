import json

import pytest

from ebbtide.replay import BadRecording, load, replay
from support.samples import FORMATS

CLAUDE = "claude-sonnet-4-5"


def lines(*records):
    """Each record is written a second after the one before it."""
    timed = ({"timestamp": f"2026-01-01T00:00:{at:02}.000Z"} | record for at, record in enumerate(records))
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in timed).encode()


def gist(recording):
    """For each message, what its blocks say or which calls they name."""
    keys = ("text", "thinking", "id", "tool_use_id", "call_id")
    return [
        " ".join(next(b[key] for key in keys if key in b) for b in message.get("content") or [message])
        for message in recording.messages
    ]


def notes(recording):
    return " ".join(recording.assumptions)


def text(said):
    return {"type": "text", "text": said}


def use(id):
    return {"type": "tool_use", "id": id, "name": "Read", "input": {"path": "a.py"}}


def user(uuid, parent, content, **more):
    message = {"role": "user", "content": content}
    return {"type": "user", "uuid": uuid, "parentUuid": parent, "message": message, **more}


def result(uuid, parent, id):
    return user(uuid, parent, [{"type": "tool_result", "tool_use_id": id, "content": "done"}])


def reply(uuid, parent, block, id=None, model=CLAUDE, **more):
    message = {"id": id or f"msg_{uuid}", "role": "assistant", "model": model, "content": [block]}
    return {"type": "assistant", "uuid": uuid, "parentUuid": parent, "message": message, **more}


OPENING = (user("a", None, "Hi"), reply("b", "a", text("Hello")))
PARALLEL = (
    {"type": "summary", "summary": "A title", "leafUuid": "elsewhere"},
    user("a", None, "Read both"),
    reply("b", "a", text("Reading"), "msg_1"),
    reply("c", "b", use("one"), "msg_1"),
    result("d", "c", "one"),
    reply("e", "c", use("two"), "msg_1"),
    {"type": "progress", "uuid": "f", "parentUuid": "e"},
    result("g", "e", "two"),
    reply("h", "d", text("Both read")),
)


def test_claude_code_pieces_of_a_reply_are_one_message_that_ends_with_the_last():
    recording = load(lines(*PARALLEL))
    assert gist(recording) == ["Read both", "Reading one two", "one", "two", "Both read"]
    assert [time - recording.times[0] for time in recording.times] == [0, 4, 4, 6, 7]
    assert (recording.format, recording.model) == ("anthropic", CLAUDE)
    assert "Left out" not in notes(recording)


@pytest.mark.anyio
@pytest.mark.parametrize("format", FORMATS)
async def test_a_log_plays_in_any_format(format):
    report = await replay(load(lines(*PARALLEL), format=format), tokenizer="estimate")
    assert (report.format, report.requests) == (format, 2)


def test_claude_code_plays_the_last_branch_of_the_main_agent():
    recording = load(
        lines(
            *OPENING,
            user("c", "b", "Abandoned"),
            reply("d", "c", text("Gone")),
            user("e", "b", "Instead"),
            reply("f", "e", text("API Error"), model="<synthetic>"),
            reply("g", "f", text("Kept")),
            user("s", None, "Search", isSidechain=True),
        )
    )
    assert gist(recording) == ["Hi", "Hello", "Instead", "Kept"]
    assert "sub-agents (1), messages on abandoned branches (2), failed or aborted replies (1)" in notes(
        recording
    )


def test_claude_code_a_sub_agents_own_file_plays():
    assert gist(load(lines(*(record | {"isSidechain": True} for record in OPENING)))) == ["Hi", "Hello"]


@pytest.mark.parametrize("link", ["b", "missing", "e", None])
def test_claude_code_a_summary_plays_only_where_its_history_is_missing(link):
    compacted = (
        {"type": "system", "subtype": "compact_boundary", "uuid": "c", "logicalParentUuid": link}
        | {"parentUuid": None},
        user("d", "c", "Summary", isCompactSummary=True),
        user("e", "d", "Go on"),
    )
    assert gist(load(lines(*OPENING, *compacted))) == ["Hi", "Hello", "Go on"]
    assert gist(load(lines(*compacted))) == ["[From the application:] Summary", "Go on"]


def test_claude_code_repeated_records_play_once():
    assert gist(load(lines(*PARALLEL, *PARALLEL))) == gist(load(lines(*PARALLEL)))


def test_claude_code_queued_and_meta_messages_reach_the_model():
    queued = {"type": "queued_command", "prompt": "Also this"}
    attachment = {"type": "attachment", "uuid": "c", "parentUuid": "b", "attachment": queued}
    recording = load(lines(*OPENING, attachment, user("d", "c", "A skill", isMeta=True)))
    assert gist(recording)[2:] == ["Also this", "[From the application:] A skill"]


@pytest.mark.anyio
@pytest.mark.parametrize(("start", "requests"), [(1, 3), (2, 2), (3, 2), (4, 1), (8, 1)])
async def test_a_log_may_start_anywhere(start, requests):
    recording = load(lines(*PARALLEL[start:], user("i", "h", "Thanks")))
    assert gist(recording)[-2:] == ["Both read", "Thanks"]
    assert ("answer no call" in notes(recording)) == (start == 4)
    assert (await replay(recording, tokenizer="estimate")).requests == requests


def test_a_torn_last_line_is_left_out_even_inside_a_character():
    whole, last = lines(*OPENING), lines(user("c", "b", "你好"))
    for length in range(1, len(last) - 1):
        recording = load(whole + last[:length])
        assert gist(recording) == ["Hi", "Hello"]
        assert "Line 3, the last, is unfinished" in notes(recording)


def test_a_damaged_record_is_named():
    with pytest.raises(BadRecording, match=r"Claude Code log, record 3 .*content\[0\].id is missing"):
        load(lines(*OPENING, reply("c", "b", use(None))))


def codex(kind, **payload):
    return {"type": kind, "payload": payload}


def said(role, words):
    return codex("response_item", type="message", role=role, content=[{"type": "input_text", "text": words}])


CALL = codex("response_item", type="function_call", call_id="one", name="shell", arguments="{}")
OUTPUT = codex("response_item", type="function_call_output", call_id="one", output="done")


def test_codex_plays_its_items_with_its_settings():
    recording = load(
        lines(
            codex("session_meta", base_instructions={"text": "Be brief."}),
            said("user", "Hi"),
            codex("event_msg", type="user_message", message="Hi"),
            codex("turn_context", model="gpt-5-codex"),
            codex("response_item", type="ghost_snapshot", ghost_commit={}),
            CALL,
            OUTPUT,
            codex("event_msg", type="token_count", info={"model_context_window": 272_000}),
            codex("compacted", message="Summary"),
            said("assistant", "Done"),
        )
    )
    assert gist(recording) == ["Hi", "one", "one", "Done"]
    assert (recording.format, recording.model) == ("openai-responses", "gpt-5-codex")
    assert (recording.system, recording.window) == ("Be brief.", 272_000)
    assert recording.times[-1] - recording.times[0] == 8


def test_codex_turns_that_were_rolled_back_are_left_out():
    first = said("user", "Hi"), said("assistant", "Hello")
    undone = said("user", "Oops"), CALL, OUTPUT, said("user", "<turn_aborted></turn_aborted>")
    back = codex("event_msg", type="thread_rolled_back", num_turns=1)
    assert gist(load(lines(*first, *undone, back, said("user", "Again")))) == ["Hi", "Hello", "Again"]


def test_codex_early_logs_have_bare_items():
    items = [record["payload"] for record in (said("user", "Hi"), CALL, OUTPUT)]
    items[-1] = items[-1] | {"output": {"content": "done", "success": True}}
    recording = load(lines({"id": "session", "instructions": None}, {"record_type": "state"}, *items))
    assert (gist(recording), recording.messages[-1]["output"]) == (["Hi", "one", "one"], "done")


def pi(role, content, **more):
    return {"type": "message", "message": {"role": role, "content": content, **more}}


def pi_session(model):
    call = {"type": "toolCall", "id": "one", "name": "read", "arguments": {"path": "a.py"}}
    return lines(
        {"type": "session", "id": "session"},
        pi("user", "Hi"),
        pi("assistant", [text("Cut off")], model=model, stopReason="aborted"),
        pi("assistant", [{"type": "thinking", "thinking": "Hm"}, call], model=model),
        pi("toolResult", [text("No such file")], toolCallId="one", isError=True),
        {"type": "compaction", "summary": "Summary"},
        pi("bashExecution", None, command="ls", output="b.py"),
        pi("bashExecution", None, command="env", output="", excludeFromContext=True),
    )


def test_pi_plays_in_the_format_of_its_model():
    recording = load(pi_session(CLAUDE))
    assert gist(recording) == ["Hi", "Hm one", "one", "[From the application:] Ran `ls`\nb.py"]
    assert recording.messages[2]["content"][0]["is_error"]
    other = load(pi_session("gpt-5"))
    assert (recording.format, other.format) == ("anthropic", "openai-chat")
    assert other.messages[2] == {"role": "tool", "tool_call_id": "one", "content": "Error: No such file"}
    assert "reasoning (1)" in notes(other)


def test_pi_plays_the_last_branch():
    recording = load(
        lines(
            pi("user", "Hi") | {"id": "a", "parentId": None},
            pi("assistant", [text("Hello")], model=CLAUDE) | {"id": "b", "parentId": "a"},
            pi("user", "Abandoned") | {"id": "c", "parentId": "b"},
            {"type": "branch_summary", "summary": "Tried", "id": "d", "parentId": "b"},
            {"type": "label", "id": "e", "parentId": "d"},
        )
    )
    assert gist(recording) == ["Hi", "Hello", "[From the application:] Tried"]
    assert "abandoned branches (1)" in notes(recording)
