"""The documented loop, with the providers' own clients talking to the fake."""

from contextlib import asynccontextmanager

import pytest

from support import Agent, prose
from support.fake import FORMATS, FakeProvider, Turn, user

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
MODELS = {A: "claude-opus-5-6", C: "gpt-5.6", R: "gpt-6.2", G: "gemini-4-pro"}
WAYS = [(f, way) for f in FORMATS for way in ("whole", "stream", "helper") if (f, way) != (G, "helper")]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Google's client runs on nothing else


def endpoint(client, format):
    return {A: lambda: client.messages, C: lambda: client.chat.completions, R: lambda: client.responses}[
        format
    ]()


async def create(client, format, params, stream=False):
    if format == G:
        models = client.models
        return await (models.generate_content_stream if stream else models.generate_content)(**params)
    return await endpoint(client, format).create(**params)


@asynccontextmanager
async def events_of(client, format, params, way):
    if way == "stream":
        yield await create(client, format, params, stream=True)
    else:
        params = {key: value for key, value in params.items() if key != "stream"}
        async with endpoint(client, format).stream(**params) as events:
            yield events


async def ask(chat, client, format, way):
    request = await chat.request(stream=way != "whole")
    if way == "whole":
        return await chat.record(request, await create(client, format, request.params))
    async with (
        events_of(client, format, request.params, way) as events,
        chat.stream(request, events) as stream,
    ):
        assert [event async for event in stream]
    return stream.reply


@pytest.mark.parametrize(("format", "way"), WAYS)
async def test_the_loop_runs_across_compactions(runtime, format, way):
    calls = [[("read_file", {"path": f"{n}.py", "parsed": True}), ("run", {})] for n in range(8)]
    script = [*(Turn("Reading é.", two, "Let me see.") for two in calls), Turn("All fixed.", reasoning="")]
    provider = FakeProvider(format, window=8_000, binds_reasoning=True, script=script)
    chat = (await Agent.open(runtime, format, model=MODELS[format], provider=provider)).chat
    client, made = provider.client(), []
    await chat.append(user(format, "Why does the build fail?"))
    while True:
        reply = await ask(chat, client, format, way)
        assert reply.usage.input_tokens == provider.requests[-1]
        assert reply.usage.output_tokens > 1
        for call in reply.tool_calls:
            made.append((call.name, call.arguments))
            await chat.tool_result(call.id, prose(500, len(made)))
        if reply.done:
            break
        assert reply.text == "Reading é."
    assert reply.text == "All fixed."
    assert made == [call for two in calls for call in two]
    assert (await chat.status()).compactions


@pytest.mark.parametrize("format", FORMATS)
async def test_an_sdks_overflow_exception_is_recovered_from(runtime, format):
    agent = await Agent.open(runtime, format, window=50_000)
    await agent.talk(6, tokens=1_000)
    client = FakeProvider(format, window=6_000).client()
    for _ in range(6):
        request = await agent.chat.request()
        try:
            response = await create(client, format, request.params)
        except Exception as error:
            assert await agent.chat.recover(request, error)
        else:
            break
    assert (await agent.chat.status()).compactions
    assert (await agent.chat.record(request, response)).text == "Done."


async def test_googles_own_objects_serve_as_settings_and_messages(runtime):
    from google.genai import types

    config = types.GenerateContentConfig(max_output_tokens=300, temperature=0)
    declaration = types.FunctionDeclaration(name="run", parameters=types.Schema(type="OBJECT"))
    tools = [types.Tool(function_declarations=[declaration])]
    agent = await Agent.open(runtime, G, model="gemini-3-pro-preview", options=config, tools=tools)
    picture = types.Part.from_bytes(data=b"\xff\xfe\xfd" * 9, mime_type="image/png")
    await agent.chat.append(
        types.UserContent(["What is this?", picture]),
        types.ModelContent([types.Part.from_function_call(name="run", args={})]),
        types.Content(
            role="tool", parts=[types.Part.from_function_response(name="run", response={"a": None})]
        ),
    )
    assert (await ask(agent.chat, agent.provider.client(), G, "whole")).text == "Done."
    assert agent.provider.last["config"]["maxOutputTokens"] == 300
