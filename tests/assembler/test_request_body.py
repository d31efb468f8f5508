"""`request.body` is what the provider's own SDK would send for `request.params`."""

import json

import pytest

from support import Agent, prose
from support.fake import FORMATS, FakeProvider, Turn, messages_of, tool

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
TRANSPORT = {"extra_headers": {"x-trace": "UNSENT"}, "extra_query": {"trace": "UNSENT"}, "timeout": 30}
EXTRA = {"extra_body": {"vendor": {"top_n": [1, None]}, "service_tier": "auto"}, "service_tier": "default"}
SCHEMA = {"type": "object", "properties": {"snake_case": {"type": "string"}}}
OPTIONS = {
    "anthropic": (A, {"max_tokens": 500, "metadata": {"user_id": "é"}, "tool_choice": {"type": "auto"}}),
    "anthropic transport": (A, {"max_tokens": 500, "betas": ["UNSENT"], **TRANSPORT}),
    "anthropic extra_body": (A, {"max_tokens": 500, **EXTRA}),
    "chat": (C, {"temperature": 0, "stop": ["END"], "seed": None}),
    "chat transport": (C, TRANSPORT),
    "chat extra_body": (C, EXTRA),
    "responses": (R, {"reasoning": {"effort": "low"}, "store": False}),
    "responses transport": (R, TRANSPORT),
    "responses extra_body": (R, EXTRA),
    "gemini": (G, {}),
    "gemini generation": (
        G,
        {
            "max_output_tokens": 500,
            "temperature": 0.5,
            "stop_sequences": ["END"],
            "thinking_config": {"include_thoughts": True},
            "response_mime_type": "application/json",
            "response_json_schema": SCHEMA,
        },
    ),
    "gemini top level": (
        G,
        {
            "tool_config": {"function_calling_config": {"mode": "ANY", "allowed_function_names": ["run"]}},
            "safety_settings": [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_NONE"}],
            "cached_content": "cachedContents/abc",
        },
    ),
    "gemini transport": (
        G,
        {
            "http_options": {"headers": {"x-trace": "UNSENT"}, "timeout": 30_000},
            "automatic_function_calling": {"disable": True},
        },
    ),
    "gemini extra_body": (G, {"http_options": {"extra_body": {"generationConfig": {"seed": 7}}}}),
}
CALLERS_OWN = {"args", "response", "parametersJsonSchema", "responseJsonSchema"}


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Google's client runs on nothing else


class Tapped(FakeProvider):
    def _serve(self, request):
        self.body = json.loads(request.content)
        return super()._serve(request)


async def sent_by_sdk(format, params, stream=False):
    provider = Tapped(format)
    client = provider.client()
    if format == G:
        create = client.models.generate_content_stream if stream else client.models.generate_content
    elif format == A:
        create = (client.beta if "betas" in params else client).messages.create
    else:
        create = (client.chat.completions if format == C else client.responses).create
    response = await create(**params)
    if stream:
        assert [event async for event in response]
    return provider.body


def camel(value):
    """Gemini takes either spelling of its own keys, and its SDK sends a mixture."""
    if isinstance(value, list):
        return [camel(item) for item in value]
    if not isinstance(value, dict):
        return value
    spelt = {key[0] + key.title().replace("_", "")[1:] if "_" in key else key: value[key] for key in value}
    return {key: item if key in CALLERS_OWN else camel(item) for key, item in spelt.items()}


def assert_same(format, request, expected):
    assert type(request.body) is bytes
    body = json.loads(request.body)
    if format == G:
        assert not any("_" in key for key in [*body, *body.get("generationConfig", ())])
        body, expected = camel(body), camel(expected)
        for one in (body, expected):  # neither means anything to the API
            one.get("systemInstruction", {}).pop("role", None)
            one.setdefault("generationConfig", {})
    assert body == expected


async def working(runtime, format, **settings):
    agent = await Agent.open(runtime, format, **settings)
    await agent.say('Say "é", 你好 and \\n\n.')
    reply = await agent.reply("Looking.", [("run", {"file_name": "a.py"})], reasoning="Hm.")
    await agent.chat.tool_result(reply.tool_calls[0].id, {"exit_code": 0})
    return agent


@pytest.mark.parametrize(("format", "options"), OPTIONS.values(), ids=OPTIONS)
async def test_options_go_where_the_sdk_puts_them(runtime, format, options):
    request = await (await working(runtime, format)).chat.request(options=options)
    assert_same(format, request, await sent_by_sdk(format, request.params))
    assert b"UNSENT" not in request.body


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
async def test_the_body_follows_the_view_through_every_change(runtime, format, stream):
    """Cache markers move and old messages go, so a piece that was kept encoded can be out of date."""
    model = {A: "claude-opus-5-6", C: "gpt-5.6", R: "gpt-6.2", G: "gemini-4-pro"}[format]
    agent = await working(runtime, format, model=model, resources={"notes": prose(1_100)})
    changes = [
        lambda: agent.talk(6, tokens=300),
        lambda: agent.use(prose(300)),
        lambda: agent.chat.pin("rule", "Be brief."),
        lambda: agent.chat.request(context="It is noon."),
        agent.chat.compact,
        lambda: agent.chat.rewind(1),
    ]
    for change in changes:
        await change()
        request = await agent.chat.request(stream=stream)
        assert_same(format, request, await sent_by_sdk(format, request.params, stream))


@pytest.mark.parametrize("format", FORMATS)
async def test_a_bare_conversation_has_a_bare_body(runtime, format):
    agent = await Agent.open(runtime, format, system=None, tools=[], options=None)
    await agent.say("Hello.")
    request = await agent.chat.request()
    assert_same(format, request, await sent_by_sdk(format, request.params))


@pytest.mark.parametrize("format", FORMATS)
async def test_neither_an_edit_of_params_nor_a_later_message_reaches_the_body(runtime, format):
    agent = await working(runtime, format, tools=[tool(format, "run")])
    expected, request = (await agent.chat.request()).body, await agent.chat.request()
    await agent.chat.record(request, agent.provider.respond(request.params, Turn("Later.")))
    await agent.request()
    for value in request.params.values():
        if isinstance(value, dict | list):
            value.clear()
    assert request.body == expected


@pytest.mark.parametrize("format", FORMATS)
async def test_a_body_stays_as_it_was_while_later_ones_are_made_in_its_buffer(runtime, format):
    agent, held = await Agent.open(runtime, format, window=50_000), []
    for turn in range(12):
        await agent.exchange(prose(300, turn))
        await agent.say("Go on.")
        request = await agent.request()
        if turn % 3 == 2:
            held.append((request.body, messages_of(request.params)))
        assert messages_of(json.loads(request.body)) == messages_of(request.params)
    assert [messages_of(json.loads(body)) for body, _ in held] == [messages for _, messages in held]
