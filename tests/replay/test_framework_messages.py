"""The frameworks write the samples, so a change in their files shows here."""

import json
import subprocess
import sys

import pytest
from langchain_core import messages as lc
from langchain_core.load import dumpd
from pydantic_ai import Agent, BinaryContent, ModelRetry
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from ebbtide.formats import FORMATS
from ebbtide.replay import load, replay

CLAUDE = "claude-sonnet-4-5"
pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Pydantic AI needs it


def parsed(recording):
    return [FORMATS[recording.format].parse(message) for message in recording.messages]


@pytest.mark.parametrize(("model", "format"), [(CLAUDE, "anthropic"), ("gpt-4o", "openai-chat")])
async def test_pydantic_ai(model, format):
    replies = iter(
        [
            [ThinkingPart("Hm"), ToolCallPart("weather", '{"city": "Olso"}', "one")],
            [ToolCallPart("weather", {"city": "Oslo"}, "two")],
            [TextPart("Cold")],
        ]
    )

    async def answer(messages, info):
        return ModelResponse(next(replies))

    async def weather(city: str):
        if city != "Oslo":
            raise ModelRetry("No such city")
        return {"degrees": 3}

    stand_in = FunctionModel(answer, model_name=model)
    agent = Agent(stand_in, system_prompt="Be brief.", instructions="Use tools.", tools=[weather])
    run = await agent.run(["Weather here?", BinaryContent(b"\x89PNG", media_type="image/png")])
    recording = load(run.all_messages_json())
    asked, called, retried, _, returned, answered = parsed(recording)
    assert (recording.format, recording.model, recording.system) == (format, model, "Use tools.\n\nBe brief.")
    assert (asked.text, asked.media[0].kind, answered.text) == ("Weather here?", "image", "Cold")
    assert called.calls[0].parsed_arguments() == {"city": "Olso"}
    assert retried.results[0].is_error and returned.results[0].text == '{"degrees":3}'
    assert recording.times[-1] == run.all_messages()[-1].timestamp.timestamp()
    assert (await replay(recording, tokenizer="estimate")).requests == 3


@pytest.mark.parametrize(
    "saved",
    [lc.messages_to_dict, dumpd, lambda messages: {"messages": [m.model_dump() for m in messages]}],
    ids=["messages_to_dict", "dumpd", "state"],
)
async def test_langchain(saved):
    content = [
        {"type": "thinking", "thinking": "Hm", "signature": "s"},
        {"type": "tool_use", "id": "one", "name": "weather", "input": {"city": "Oslo"}},
    ]
    calls = [{"id": "one", "name": "weather", "args": {"city": "Oslo"}}]
    messages = [
        lc.SystemMessage("Be brief."),
        lc.HumanMessage(["Here?", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
        lc.AIMessage(content, tool_calls=calls, response_metadata={"model_name": CLAUDE}),
        lc.ToolMessage("Down", tool_call_id="one", status="error"),
        lc.AIMessageChunk("Unknown"),
    ]
    recording = load(json.dumps(saved(messages)).encode())
    asked, called, returned, answered = parsed(recording)
    assert (recording.format, recording.model, recording.system) == ("anthropic", CLAUDE, "Be brief.")
    assert (asked.text, asked.media[0].kind, answered.text) == ("Here?", "image", "Unknown")
    assert (called.reasoning, [call.id for call in called.calls]) == ("Hm", ["one"])
    assert (returned.results[0].text, returned.results[0].is_error) == ("Down", True)
    assert (await replay(recording, tokenizer="estimate")).requests == 2


def test_the_readers_import_no_framework():
    script = "import sys, ebbtide.replay; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not set(done.stdout.split()) & {"langchain_core", "pydantic_ai"}
