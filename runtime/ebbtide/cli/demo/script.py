"""The demo's user, tool and model. The model knows only what its request holds."""

import json
import random
import re
from collections.abc import AsyncIterator

import anyio

from ebbtide_actors.model.message import Json

SYSTEM = "You are a careful release engineer."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "run_command",
            "description": "Runs a shell command.",
            "parameters": {"type": "object", "properties": {"command": {"type": "string"}}},
        },
    }
]
_NOTES = "deploy/notes.txt"
_PHRASE = re.compile(r'rollback phrase is "(.+?)"')
_AREAS = ("billing", "ledger", "refunds", "payouts", "invoices", "webhooks")
_SUITES = ("models", "api", "storage", "retries", "limits")
_WORDS = ("amber", "heron", "quiet", "harbour", "copper", "lantern", "willow", "meadow", "salt", "ember")

REQUESTS = (
    f"We release today. Start by looking at {_NOTES}.",
    *(f"Now run the {area} tests, one suite at a time." for area in _AREAS),
)
QUESTION = f"Something broke in production! Which rollback phrase did {_NOTES} give?"


def make_phrase() -> str:
    """New in each run, so that the model can have it only from the conversation."""
    return " ".join(random.sample(_WORDS, 3))


def run_command(command: str, phrase: str) -> str:
    if _NOTES in command:
        steps = [
            f"Step {number}: drain one node, upgrade it and wait until it is healthy." for number in range(12)
        ]
        return "\n".join(("Deploy notes", *steps, f'The rollback phrase is "{phrase}".'))
    suite = command.removeprefix("pytest tests/").removesuffix(".py").replace("/", "_")
    cases = (f"test_{suite}_{number:02} keeps the balance on a retry ... passed" for number in range(70))
    return "\n".join((*cases, "all passed"))


def summary(transcript: str) -> str:
    tested = [area for area in _AREAS if f"tests/{area}/" in transcript]
    return f"The release is today. The deploy notes were read. Suites of {', '.join(tested)} ran and passed."


def _decide(messages: list[Json]) -> tuple[str, tuple[str, Json] | None]:
    """What to say, and which tool to call with what."""
    asked = max(at for at, message in enumerate(messages) if message["role"] == "user")
    request, done = str(messages[asked]["content"]), sum(m["role"] == "tool" for m in messages[asked:])
    if request.endswith(QUESTION):
        seen = "\n".join(str(message.get("content")) for message in messages)
        if phrase := _PHRASE.search(seen):
            return f'The rollback phrase is "{phrase[1]}".', None
        if not done:
            text = "The notes have left my window, so I will search for them."
            return text, ("conversation_search", {"query": "deploy notes"})
        if done == 1 and (handle := re.search(r"trh_\w+", messages[-1]["content"])):
            return f"They are stored as {handle[0]}.", ("tool_result_read", {"handle": handle[0]})
        return "I cannot find it.", None
    if _NOTES in request:
        if done:
            return "I have read the notes. What comes next?", None
        return "I will read the deploy notes first.", ("run_command", {"command": f"cat {_NOTES}"})
    area = next(area for area in _AREAS if area in request)
    if done == len(_SUITES):
        return f"Every {area} suite passes.", None
    text = f"Nothing has failed yet, so I will run the {_SUITES[done]} suite of {area}."
    return text, ("run_command", {"command": f"pytest tests/{area}/{_SUITES[done]}.py"})


async def model(params: Json, call_id: str, pace: float) -> AsyncIterator[Json]:
    """Streams one reply, a word every `pace` seconds."""
    text, call = _decide(params["messages"])
    for word in re.findall(r"\S+\s*", text):
        await anyio.sleep(pace)
        yield _chunk({"role": "assistant", "content": word})
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        yield _chunk({"tool_calls": [{"index": 0, "id": call_id, "type": "function", "function": function}]})
    yield _chunk({}, "tool_calls" if call else "stop")


def _chunk(delta: Json, finish: str | None = None) -> Json:
    return {
        "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
    }
