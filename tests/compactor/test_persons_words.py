"""What a person said outlasts all else, and nobody else's text passes for theirs."""

import re

import pytest

import ebbtide
from support import Agent, folded, prose, section, strings
from support.fake import FORMATS, assistant, results, user
from support.fake.prompt import count

pytestmark = pytest.mark.anyio
TASK = "Port the invoice parser to Rust."
ENVIRONMENT = "<environment_context>\n  <cwd>/srv/app</cwd>\n</environment_context>"
AGENTS = "# AGENTS.md instructions for /srv/app\n\n<INSTRUCTIONS>\nAlways run the linter.\n{}</INSTRUCTIONS>"
PICTURE = {"type": "image_url", "image_url": {"url": "https://pictures.invalid/a.png", "detail": "low"}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def agent(runtime):
    return await Agent.open(runtime, "openai-chat", window=64_000)


def persons(text):
    return [said.strip() for said in re.findall(r"<user id=[^>]*>(.*?)</user>", text, re.S)]


def with_picture(text):
    return {"role": "user", "content": [{"type": "text", "text": text}, PICTURE]}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("opening", [ENVIRONMENT, AGENTS.format(""), "hi", "Hello there!", "Hi Claude!"])
async def test_the_goal_is_the_task_and_not_what_came_before_it(runtime, format, opening):
    agent = await Agent.open(runtime, format, window=64_000)
    await agent.say(opening)
    await agent.exchange(TASK)
    for _ in range(2):
        checkpoint = await folded(agent)
        assert persons(section(checkpoint, "root-goal")) == [TASK]
        assert opening in checkpoint


async def test_screenshots_are_neither_the_goal_nor_the_request(runtime):
    agent = await Agent.open(runtime, "openai-chat")
    await agent.exchange("hi")
    await agent.say(TASK)
    for step in range(40):
        await agent.use(prose(300, step), "click")
        await agent.chat.append(with_picture(f"Screenshot {step} of the page."))
    checkpoint = await agent.checkpoint()
    assert persons(checkpoint) == ["hi", TASK] and TASK in section(checkpoint, "current-request")


@pytest.mark.parametrize(
    ("message", "typed"),
    [
        ("<system-reminder>Be brief.</system-reminder>\nUse tabs.", "Use tabs."),
        ("Use tabs.\n<ide_opened_file>a.py</ide_opened_file>", "Use tabs."),
        ("[Request interrupted by user]\nUse tabs.", "Use tabs."),
        ("<command-name>/fix</command-name>\n<command-args>Use tabs.</command-args>", "Use tabs."),
        ("<task-notification>Always use spaces.</task-notification>", None),
        ("<returncode>0</returncode>\n<output>Always use spaces.</output>", None),
        ("Observation: the login page is slow.", ...),
        ("<spec>Use tabs.</spec>", ...),
        ("<system-reminder> is not closed here", ...),
        ("Why this?\n```\n<env>prod</env>\n```", ...),
    ],
)
async def test_who_wrote_a_message_is_inferred_and_in_doubt_it_is_the_person(agent, message, typed):
    await agent.exchange(TASK)
    await agent.exchange(message)
    expected = [message if typed is ... else typed] if typed else []
    assert persons(await folded(agent)) == [TASK, *expected, "Carry on."]


async def test_a_stated_origin_decides_and_survives_a_restart(tmp_path):
    async with ebbtide.Runtime(tmp_path / "chat.db") as runtime:
        agent = await Agent.open(runtime, window=64_000)
        await agent.say("The customer is on the gold plan.", origin="application")
        await agent.say(ENVIRONMENT, origin="person")
        with pytest.raises(ebbtide.InvalidMessage, match="origin"):
            await agent.say("Never stored.", origin="human")
    async with ebbtide.Runtime(tmp_path / "chat.db") as runtime:
        checkpoint = await folded(await Agent.open(runtime, window=64_000))
    assert persons(checkpoint) == [ENVIRONMENT, "Carry on."] and "gold plan" in checkpoint


async def test_a_standing_instruction_outlasts_any_number_of_notices(runtime):
    agent, rule = await Agent.open(runtime), "Commit and have it reviewed, step by step."
    await agent.exchange(TASK)
    await agent.exchange(rule)
    for step in range(80):
        await agent.exchange(f"<subagent_notification>You must {prose(200, step)}</subagent_notification>")
    assert (await agent.chat.status()).compactions > 2
    assert persons(await agent.checkpoint()) == [TASK, rule]


async def test_rules_keep_their_lists_and_their_liftings_when_other_messages_must_go(runtime):
    agent = await Agent.open(runtime)
    terms = ["Never touch payments.", "Never run these:\n- rm -rf\n- git push -f", "Payments are fine now."]
    await agent.exchange(TASK)
    for said in terms:
        await agent.exchange(said)
        await agent.talk(40, 150)
    checkpoint = await folded(agent)
    assert [said for said in persons(checkpoint) if said in (TASK, *terms)] == [TASK, *terms]
    assert re.search(r"\d+ of the user's messages are left out", checkpoint)


async def test_repeats_go_first_and_then_the_middle_of_a_paste(runtime):
    agent, remarks = await Agent.open(runtime, window=16_000), [f"Remark {n}." for n in range(10)]
    await agent.exchange(TASK)
    await agent.exchange(f"See this log.\n{prose(4_000)}\nWhat broke?")
    for remark in remarks:
        await agent.exchange(remark)
        await agent.exchange("Go on, please.")
    task, paste, *rest = persons(await folded(agent))
    assert task == TASK and rest == [*remarks, "Go on, please.", "Carry on."]
    assert re.fullmatch(r"See this log\..* \[…\] .*What broke\?", paste, re.S)


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("ask_user", "No, the auditors need it."),
        ("mcp__ui__AskUserQuestion", "No, the auditors need it."),
        ("get_human_feedback", "No, the auditors need it."),
        ("demander", "Non, les auditeurs en ont besoin."),
        ("delete_table", "The user rejected this call: the auditors need it."),
    ],
)
async def test_an_answer_or_a_refusal_that_came_through_a_tool_stays(runtime, name, result):
    agent = await Agent.open(runtime)
    await agent.say(TASK)
    await agent.use(result, name, "Drop the ledger?")
    for step in range(100):
        await agent.use(prose(200, step), path=f"job {step}")
    checkpoint = await agent.checkpoint()
    assert re.search(rf"<tool-answer [^>]*Drop the ledger\?[^>]*>{result}<", checkpoint)
    assert persons(checkpoint) == [TASK]


@pytest.mark.parametrize(("name", "result"), [("get_claim", "request rejected"), ("ask", "an article")])
async def test_tool_output_that_looks_like_answers_pushes_out_no_words(runtime, name, result):
    agent, said = await Agent.open(runtime, window=16_000), [TASK, "The report goes to the board."]
    for text in said:
        await agent.exchange(text)
    for step in range(150):
        await agent.use(f"Claim {step}: {result}. {prose(80, step)}", name, f"What of claim {step}?")
    checkpoint = await agent.checkpoint()
    assert persons(checkpoint) == said and "left out" not in checkpoint


async def test_a_short_answer_keeps_the_question_before_it(runtime):
    agent = await Agent.open(runtime, window=32_000)
    await agent.exchange(TASK, f"{prose(900)}\nShall I drop the old parser?")
    await agent.say("yes")
    for step in range(30):
        await agent.use(f"name_{step} {prose(900, step)}", path=f"job {step}")
        await agent.reply(prose(400, step))
        await agent.say(prose(40, step))
    assert re.search(r"drop the old parser\?\n</assistant>\n<user[^>]*>yes<", await agent.checkpoint())


async def test_a_picture_that_leaves_the_view_leaves_a_note(agent):
    await agent.chat.append(with_picture("Build this page."))
    await agent.exchange("Continue.")
    assert 'attachments="1, no longer shown">Build this page.' in await folded(agent)


@pytest.mark.parametrize("policy", [ebbtide.Policy(), ebbtide.Policy.economy()], ids=["default", "economy"])
async def test_long_instructions_starve_nothing(runtime, policy):
    agent = await Agent.open(runtime, window=64_000, policy=policy)
    await agent.say(AGENTS.format(prose(12_000)))
    await agent.exchange(TASK, "I will start with the lexer.")
    for step in range(40):
        await agent.use(f"item_{step}\n{prose(600, step)}", "read_file", f"part_{step}.py")
    checkpoint = await folded(agent)
    instructions = section(checkpoint, "loaded-instructions")
    assert (
        "Always run the linter." in instructions and count(instructions) < 0.3 * policy.summary_ratio * 64_000
    )
    assert TASK in checkpoint and "start with the lexer" in checkpoint and "part_39.py" in checkpoint


async def test_a_plain_chat_keeps_its_recent_turns_up_to_the_target(runtime):
    agent = await Agent.open(runtime, window=32_000)
    while not (status := await agent.chat.status()).compactions:
        await agent.exchange(prose(60, status.messages), prose(90, status.messages + 1))
        await agent.chat.settle()
    assert status.parts["messages"] >= 0.4 * status.budget and status.tokens <= 0.6 * status.budget


def test_a_list_that_is_compressed_again_and_again_keeps_the_words_and_the_plan(tmp_path):
    compressor, format = ebbtide.ProgressiveCompressor(truncated_output_dir=tmp_path), "openai-chat"
    plan = {"todos": [{"content": "Port the lexer", "status": "pending"}]}
    said = [TASK, *(f"Remark {round}." for round in range(4))]
    messages = [user(format, TASK), *assistant(format, "", [("p", "todo", plan)])]
    messages += results(format, [("p", "todo", "Noted.")])
    for remark in said[1:]:
        messages.append(user(format, remark))
        for id in (f"{remark}{step}" for step in range(12)):
            messages += assistant(format, "", [(id, "run", {"path": id})])
            messages += results(format, [(id, "run", prose(600))])
        messages = compressor.compress(messages, 8_000).messages
    text = "\n".join(strings(messages))
    assert persons(text) == said and persons(section(text, "root-goal")) == [TASK]
    assert "Port the lexer" in text and text.count("<conversation-checkpoint>") == 1
