"""Plans, outcomes and evidence: what the model is told of the work is true, or is left out."""

import json
import re

import pytest

import ebbtide
from ebbtide.replay import from_json, replay
from support import Agent, folded, prose, section
from support.fake import FORMATS, assistant, results, user

pytestmark = pytest.mark.anyio
ITEMS = [f"Stage {n}: move the {prose(12, n)}" for n in range(1, 11)]
CONFIG = "import os\n\nRETRIES = 1\nTIMEOUT_SECONDS = 30\n"
LONG_CONFIG = CONFIG + "".join(f"SETTING_NUMBER_{n} = 'value {n}'\n" for n in range(30))
PATCH = "*** Begin Patch\n*** Update File: /srv/app/config.py\n@@\n-RETRIES = 1\n+RETRIES = 5\n*** End Patch"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def agent(runtime):
    agent = await Agent.open(runtime, "openai-chat", window=64_000)
    await agent.say("Tidy the service.")
    return agent


async def use(agent, name, arguments, result, **options):
    (call,) = (await agent.reply("", [(name, arguments)])).tool_calls
    await agent.chat.tool_result(call.id, result, **options)


async def work(agent, steps=120):
    for step in range(steps):
        await agent.use(f"name_{step}\n{prose(600, step)}", path=f"job {step}")
    assert (await agent.chat.status()).compactions


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("result", ["Process exited with code 1", "errors.py\nmain.py", prose(300), ""])
async def test_no_outcome_is_stated_that_nobody_gave(runtime, format, result):
    agent = await Agent.open(runtime, format, window=64_000)
    await agent.say("Go.")
    await agent.use(result, path="probe")
    await agent.use("errors.py is missing", path="flagged", is_error=True)
    checkpoint = await folded(agent)
    line = re.search(r"run\(probe\).*", checkpoint)[0]
    assert not re.search(r"-> (ok|error)", line)
    assert len(result) > 100 or result.replace("\n", " ↵ ") in line
    assert 'run(flagged) -> error: "errors.py is missing"' in checkpoint


@pytest.mark.parametrize(
    "arguments",
    [
        {"todos": [{"content": item, "status": "pending", "activeForm": "Moving"} for item in ITEMS]},
        {"explanation": "Why", "plan": [{"step": item, "status": "in_progress"} for item in ITEMS]},
        {"tasks": [{"id": n, "title": item, "done": False} for n, item in enumerate(ITEMS)]},
        {"todos": "\n".join(f"- [ ] {item}" for item in ITEMS)},
        {"plan": "\n".join(ITEMS)},
    ],
)
async def test_the_latest_plan_stays_whole_whatever_its_tool_is_called(agent, arguments):
    await use(agent, "jot", json.loads(json.dumps(arguments).replace("move the", "outdated")), "Noted.")
    await use(agent, "jot", arguments, "Noted.")
    await work(agent)
    checkpoint = await agent.checkpoint()
    assert all(item in checkpoint for item in ITEMS) and "outdated" not in checkpoint


async def test_a_plan_in_a_reply_outlasts_the_replies_after_it(runtime):
    agent, plan = await Agent.open(runtime, window=32_000), "Here is my plan.\n" + "\n".join(ITEMS)
    await agent.exchange("Tidy the service.", plan)
    for stage in range(40):
        await agent.say("Yes, go ahead.")
        await agent.use(prose(1_200, stage), path=f"job {stage}")
        await agent.reply(prose(400, stage))
    assert plan in await agent.checkpoint()


@pytest.mark.parametrize("how", ["result", "file", "beside"])
async def test_a_loaded_skill_stays_and_is_not_the_persons(runtime, how):
    agent, skill = await Agent.open(runtime, window=64_000), f"Always cite sources.\n{prose(400)}"
    await agent.say("Write the report.")
    if how == "beside":
        [call] = (await agent.reply("", [("Skill", {"skill": "reports"})])).tool_calls
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Launching."}
        await agent.chat.append({"role": "user", "content": [result, {"type": "text", "text": skill}]})
    else:
        await agent.use(skill, *(("load_skill", "reports") if how == "result" else ("run", "a/SKILL.md")))
    await work(agent)
    checkpoint = await agent.checkpoint()
    assert section(checkpoint, "loaded-instructions").strip() == skill and checkpoint.count("<user") == 1


async def test_the_latest_failure_and_the_changed_files_outlast_later_calls(agent):
    await use(agent, "write", {"path": "app/config.py", "content": CONFIG}, "Written.")
    await use(agent, "write", {"path": "app/locked.py", "content": CONFIG}, "No access", is_error=True)
    await agent.use(f"{prose(500)}\nFAILED test_pay.py::test_refund\n1 failed, 20 passed", path="pytest")
    await work(agent, 200)
    checkpoint = await agent.checkpoint()
    assert re.search(r"run\(pytest\).*FAILED test_pay.py::test_refund ↵ 1 failed", checkpoint)
    assert section(checkpoint, "changed-files") == "app/config.py"


@pytest.mark.parametrize("text", [CONFIG, LONG_CONFIG], ids=["short", "long"])
@pytest.mark.parametrize("folds_between", [0, 1])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("edit", {"path": "app/config.py", "old_string": "RETRIES = 1", "new_string": "RETRIES = 5"}),
        ("edit", {"file_path": "/srv/app/config.py", "edits": [{"oldText": "S = 1", "newText": "S = 5"}]}),
        ("write", {"path": "./app/config.py", "content": "RETRIES = 5\n"}),
        ("apply_patch", {"input": PATCH}),
        ("shell", {"command": "cd app && sed -i '3s/1/5/' config.py"}),
        ("shell", {"command": "cat > app/config.py <<EOF\nRETRIES = 5\nEOF"}),
        ("shell", {"command": "cd /srv\ncat > app/config.py <<E\nRETRIES = 5\nE", "path": "/srv"}),
        ("shell", {"command": ["sed", "--in-place", "3d", "app/config.py"]}),
        ("shell", {"cmd": "python -c \"open('app/config.py', 'w').write('')\""}),
        ("shell", {"cmd": "git apply <<E\n--- a/app/config.py\n+++ b/app/config.py\n@@\n-RETRIES = 1\nE"}),
        ("change", {"operation": {"path": "app/config.py", "diff": "@@\n-RETRIES = 1\n+RETRIES = 5"}}),
        ("multi", {"replacements": [{"filePath": "app/config.py", "oldString": "= 1", "newString": "= 5"}]}),
        ("swap", {"relative_path": "app/config.py", "find": "R.*1", "replace": "R = 5", "regex": True}),
        ("modifier", {"chemin": "app/config.py", "ancien": "S = 1", "nouveau": "S = 5"}),
    ],
)
async def test_text_that_a_later_call_replaced_is_never_quoted(agent, text, folds_between, name, arguments):
    await agent.use(text, "read_file", "app/config.py")
    await agent.use("app/config.py:3:RETRIES = 1\nlib/other.py:9:LIMIT = 2", "grep", "=")
    for _ in range(folds_between):
        await folded(agent)
        assert "RETRIES = 1" in await agent.sees()
    await use(agent, name, arguments, "Done.")
    for _ in range(2):
        await folded(agent)
        seen = await agent.sees()
        assert "RETRIES = 1" not in seen and "LIMIT = 2" in seen
        assert "RETRIES = 5" in seen or "RETRIES = 5" not in str(arguments)


async def test_an_edit_leaves_the_rest_of_its_file_and_a_failed_edit_leaves_all(agent):
    await agent.use(LONG_CONFIG, "read_file", "config.py")
    await use(agent, "edit", {"path": "config.py", "old": "RETRIES = 1", "new": "RETRIES = 5"}, "Done.")
    failing = {"path": "config.py", "old": "TIMEOUT_SECONDS = 30", "new": "TIMEOUT_SECONDS = 99"}
    await use(agent, "edit", failing, "No access", is_error=True)
    await folded(agent)
    seen = await agent.sees()
    assert "TIMEOUT_SECONDS = 30" in seen and "SETTING_NUMBER_29" in seen and "= 99" not in seen


@pytest.mark.parametrize("path", ["Dockerfile", "docs/my notes.md", ".env", "配置.py"])
async def test_any_name_of_a_file_is_followed(agent, path):
    await agent.use(LONG_CONFIG, "read_file", path)
    await use(agent, "edit", {"path": path, "old": "RETRIES = 1", "new": "RETRIES = 5"}, "Updated errors.py")
    assert section(await folded(agent), "changed-files") == path
    assert "RETRIES = 1" not in await agent.sees()


@pytest.mark.parametrize(
    "result", ["Permission denied", "File has not been read yet", '{"success": false}', "Échec : introuvable"]
)
async def test_a_write_that_its_result_does_not_confirm_is_not_shown_as_done(agent, result):
    await use(agent, "edit", {"path": "config.py", "old": "RETRIES = 1", "new": "RETRIES = 5"}, result)
    checkpoint = await folded(agent)
    assert result.strip("{}").replace('"', "") in checkpoint and "changed-files" not in checkpoint
    assert "RETRIES = 5" not in await agent.sees()


async def test_a_repeat_that_failed_does_not_hide_the_call_that_had_its_effect(agent):
    await agent.use("Paid 40 EUR", "pay", "acme")
    await agent.use("Duplicate", "pay", "acme", is_error=True)
    for _ in range(3):
        await agent.use("Waiting", "poll", "job")
    checkpoint = await folded(agent)
    assert re.search(r'pay\(acme\) -> "Paid 40 EUR".*\npay\(acme\) -> error', checkpoint)
    assert 'poll(job) (x3, the last) -> "Waiting"' in checkpoint


async def test_business_calls_pass_neither_for_the_plan_nor_for_instructions(agent):
    await use(agent, "jot", {"todos": [{"content": ITEMS[0], "status": "pending"}]}, "Noted.")
    await use(agent, "update_tickets", {"tickets": [{"title": "Printer", "status": "open"}]}, "Noted.")
    await use(agent, "subscribe", {"plan": prose(20)}, "Noted.")
    await use(agent, "find_candidates", {"skill": "python"}, prose(200))
    checkpoint = await folded(agent)
    assert (
        ITEMS[0] in checkpoint and "open-plan" not in checkpoint and "loaded-instructions" not in checkpoint
    )


async def test_a_record_replaces_only_itself(agent):
    await agent.use({"id": 7, "name": "Ann Lee", "status": "gold"}, "get_customer", "7")
    await agent.use({"id": 7, "name": "Printer", "status": "open"}, "get_ticket", "7")
    for amount in (40, 55):
        await agent.use({"user_id": "user_1234", "amount": amount}, "pay", f"bill {amount}")
    await agent.use({"status": "shipped", "order_id": "A17"}, "get_order", "A17")
    await agent.use({"status": "cancelled", "order_id": "A17"}, "cancel_order", "A17")
    await folded(agent)
    seen = await agent.sees()
    assert all(
        text in seen for text in ("Ann Lee", "gold", "Printer", "amount: 40", "amount: 55", "cancelled")
    )
    assert "shipped" not in seen


def booking(id, cabin, price):
    legs = [{"flight_number": f"HAT{price + leg}", "price": price + leg} for leg in range(2)]
    return {"reservation_id": id, "cabin": cabin, "flights": legs, "note": prose(40, price)}


async def test_a_records_values_stay_beside_their_labels_as_they_last_stood(agent):
    await agent.use(booking("KC18K6", "economy", 100), "get_reservation", "KC18K6")
    await agent.use([booking("NM1VX1", "economy", 300)], "list_reservations", "sophia")
    await folded(agent)
    await agent.use(booking("KC18K6", "business", 700), "upgrade", "KC18K6")
    await folded(agent)
    seen = await agent.sees()
    assert "reservation_id: KC18K6\ncabin: business\nflights: [{flight_number: HAT700, price: 700}" in seen
    assert "reservation_id: NM1VX1\ncabin: economy\nflights: [{flight_number: HAT300, price: 300}" in seen
    assert "HAT100" not in section(seen, "evidence")


@pytest.mark.parametrize(
    ("result", "is_error", "told"),
    [
        ("Exit code 1\n./pay.go:12:3: undefined: total\n{}", True, "pay.go:12:3: undefined: total"),
        ("Exit code 1\nThe disk is full.\n{}", True, "The disk is full."),
        ("Wall time: 9 s\nProcess running with session ID 77\nOutput:\n{}", False, "session ID 77"),
        ('log("error: %v", err)\n{}', False, None),
    ],
)
async def test_a_long_result_is_listed_by_its_telling_part(agent, result, is_error, told):
    await agent.use(result.format(prose(300)), path="probe", is_error=is_error)
    line = re.search(r"run\(probe\).*", await folded(agent))[0]
    assert told in line if told else "->" not in line


async def test_repeated_lines_do_not_fill_the_evidence(agent):
    await agent.use("Waiting...\n" * 900 + "Ready on port 8123.")
    await folded(agent)
    seen = await agent.sees()
    assert "Ready on port 8123." in seen and seen.count("Waiting...") <= 16


async def test_a_folder_that_many_calls_repeat_is_named_once(agent):
    folder = "/home/someone/projects/billing-service"
    for step in range(12):
        await agent.use(f"in {folder}", "read_file", f"{folder}/part_{step}.py")
    checkpoint = await folded(agent)
    assert f"[path1] is {folder}." in checkpoint
    assert f'read_file([path1]/part_3.py) -> "in {folder}"' in checkpoint


async def economy_run(window, system=""):
    messages = [user("anthropic", "Audit the ledger.")]
    for step in range(150):
        messages += assistant("anthropic", "", [(f"c{step}", "read_file", {"path": f"page_{step}.txt"})])
        messages += results("anthropic", [(f"c{step}", "read_file", prose(1_200, step))])
    recording = from_json({"model": "claude-sonnet-4-5", "system": system or "Audit.", "messages": messages})
    return await replay(recording, window=window, policy=ebbtide.Policy.economy())


async def test_economy_is_sized_by_the_work_and_not_by_the_window_or_the_prompt():
    usual, wide = await economy_run(128_000), await economy_run(1_000_000)
    prompted = await economy_run(128_000, prose(20_000))
    assert usual.compactions > 2 and wide.bill == usual.bill
    assert prompted.compactions == usual.compactions
    assert prompted.peak_tokens == pytest.approx(usual.peak_tokens + 20_000, rel=0.03)
