"""Shows what a compaction keeps of a short coding session. It calls no model."""

import json

import ebbtide

SETTINGS = "\n".join(
    ["import os", "", "RETRIES = 1", "TIMEOUT_SECONDS = 30", ""]
    + [
        f"{name}_URL = os.environ['{name}_URL']"
        for name in ("BILLING", "LEDGER", "MAILER", "REFUNDS", "SEARCH", "STOCK")
    ]
)
TESTS = (
    "tests/test_client.py ... passed\n" * 240
    + "FAILED tests/test_sync.py::test_backoff\n1 failed, 240 passed"
)
PLAN = [
    {"content": "Raise the retries", "status": "completed"},
    {"content": "Add a backoff", "status": "pending"},
]

manager = ebbtide.ContextManager(max_tokens=8_000)


def say(role, text):
    manager.add_message({"role": role, "content": text})


def use(name, result, **arguments):
    id = f"call_{manager.get_token_count()}"
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    manager.add_message(
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id, "content": result},
    )


say("user", "<environment_context>cwd: /srv/shop</environment_context>")
say("user", "The nightly sync gives up too early. Fix it, and never touch payments.")
use("shell", TESTS, command="pytest")
use("read_file", SETTINGS, path="settings.py")
use("edit", "Done.", path="settings.py", old="RETRIES = 1", new="RETRIES = 5")
use("ask_user", "No, the auditors need it.", question="May I drop the sync log?")
say("assistant", "It now tries five times. Shall I add a backoff?")
say("user", "Yes, then run the tests.")
use("todo", "Noted.", todos=PLAN)
use("shell", TESTS, command="pytest")
use("shell", "Installed tenacity 9.1", command="pip install tenacity")
use("shell", "M settings.py", command="git status --short")
use("shell", "line of the sync log\n" * 300, command="tail sync.log")

before = manager.get_token_count()
for message in manager.compress().messages[:2]:
    print(message["content"])
print(f"\n{before:,} tokens became {manager.get_token_count():,}.")
