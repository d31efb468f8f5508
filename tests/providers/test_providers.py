"""The provider table: who is recognised, what each is sent, and how each reports usage."""

import json

import pytest

from ebbtide import Usage
from ebbtide.providers.catalog import UNKNOWN, find_provider, traits_of
from support import Agent, prose
from support.fake import FORMATS, assistant, user

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
CACHE_FIELDS = ("cache_control", "prompt_cache_key", "prompt_cache_breakpoint")


@pytest.mark.parametrize(
    ("name", "url", "model"),
    [
        ("anthropic", "https://api.anthropic.com", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"),
        ("minimax", "https://api.minimax.io/anthropic", "MiniMax-M2"),
        ("openai", "https://api.openai.com/v1/", "o4-mini"),
        ("codex", "https://chatgpt.com/backend-api/codex", None),
        ("deepseek", "api.deepseek.com", "deepseek-chat"),
        ("gemini", "https://generativelanguage.googleapis.com/v1beta/openai/", "models/gemini-2.5-pro"),
        ("kimi", "https://api.moonshot.ai/v1", "kimi-k3"),
        ("unknown", "https://notopenai.com/api.openai.com", "openai/gpt-oss-120b"),
    ],
)
def test_a_provider_is_known_by_name_url_or_model(name, url, model):
    assert find_provider(name.upper(), "gpt-5", False).name == name
    assert find_provider(url, "gpt-5", False).name == name
    assert model is None or find_provider(None, model, False).name == name


@pytest.mark.parametrize(
    ("model", "version", "binds"),
    [
        ("claude-3-5-haiku-20241022", 3.5, False),
        ("claude-sonnet-4-20250514", 4.0, False),
        ("claude-opus-5", 5.0, False),
        ("anthropic/claude-sonnet-5.5", 5.5, True),
        ("claude-fable-5-1", 5.1, True),
        ("gpt-4o-2024-08-06", 4.0, False),
        ("gpt-5-2025-08-07", 5.0, False),
        ("gpt-6.2-astra", 6.2, True),
        ("gemini-2.5-pro-preview-05-06", 2.5, False),
        ("gemini-4-flash", 4.0, True),
    ],
)
def test_a_models_version_is_read_from_its_name(model, version, binds):
    traits = traits_of(UNKNOWN, model)
    assert (traits.version, traits.binds_reasoning) == (version, binds)


async def opened(runtime, format, model, provider=None, window=100_000, **settings):
    chat = await runtime.conversation(
        "chat", format=format, model=model, provider=provider, window=window, **settings
    )
    await chat.append(user(format, "Hi"))
    return chat


@pytest.mark.parametrize(
    ("format", "model", "provider", "mode", "fields"),
    [
        (A, "claude-sonnet-4-5", None, "explicit", CACHE_FIELDS[:1]),
        (A, "claude-sonnet-4-5", "bedrock", "explicit", CACHE_FIELDS[:1]),
        (A, "claude-sonnet-4-5", "http://gateway.invalid", "prefix", ()),
        (A, "MiniMax-M2", None, "explicit", CACHE_FIELDS[:1]),
        (A, "kimi-k3", None, "automatic", ()),
        (C, "MiniMax-M2", None, "automatic", ()),
        (C, "gpt-5", None, "automatic", CACHE_FIELDS[1:2]),
        (C, "gpt-5.6", None, "explicit", CACHE_FIELDS[1:]),
        (R, "gpt-5.6", None, "explicit", CACHE_FIELDS[1:]),
        (R, "gpt-5.6", "codex", "automatic", CACHE_FIELDS[1:2]),
        (C, "gpt-5.6", "http://gateway.invalid", "prefix", ()),
        (C, "deepseek-chat", None, "automatic", ()),
        (C, "kimi-k3", None, "automatic", ()),
        (C, "gemini-2.5-pro", None, "automatic", ()),
        (G, "gemini-2.5-pro", None, "automatic", ()),
        (C, "llama-4", None, "prefix", ()),
    ],
)
async def test_a_provider_gets_only_its_own_cache_fields(runtime, format, model, provider, mode, fields):
    request = await (await opened(runtime, format, model, provider, system=prose(3_000))).request()
    assert request.cache.mode == mode
    assert tuple(field for field in CACHE_FIELDS if field in json.dumps(request.params)) == fields


async def test_codex_gets_a_stream_and_nothing_that_it_rejects(runtime):
    options = {"max_output_tokens": 900, "temperature": 0, "store": True}
    params = (await (await opened(runtime, R, "gpt-5.6", "codex", options=options)).request()).params
    assert params == {
        "model": "gpt-5.6",
        "instructions": "",
        "input": [user(R, "Hi")],
        "stream": True,
        "store": False,
    }


async def test_newer_openai_models_get_the_system_prompt_inside_the_input(runtime):
    params = (await (await opened(runtime, R, "gpt-6.2", system="Be brief.")).request()).params
    assert "instructions" not in params
    assert params["input"][0]["role"] == "developer"


async def test_minimax_never_gets_arguments_that_are_no_json(runtime):
    agent = await Agent.open(runtime, C, model="MiniMax-M2")
    (reply,) = assistant(C, "", [("a", "run", {})])
    reply["tool_calls"][0]["function"]["arguments"] = '{"path": "cut'
    await agent.chat.append(user(C, "Go."), reply)
    assert "invalid_json" in await agent.sees()


@pytest.mark.parametrize(("given", "sent"), [({}, "{}"), ({"arguments": {"a": 1}}, '{"a":1}')])
async def test_arguments_that_are_absent_or_an_object_go_back_as_text(runtime, given, sent):
    agent = await Agent.open(runtime, C)
    call = {"id": "a", "type": "function", "function": {"name": "run", **given}}
    await agent.chat.append(user(C, "Go."), {"role": "assistant", "tool_calls": [call]})
    assert (await agent.chat.pending_calls())[0].arguments == json.loads(sent)
    assert (await agent.request()).params["messages"][2]["tool_calls"][0]["function"]["arguments"] == sent


async def test_qwen_gets_one_system_message(runtime):
    agent = await Agent.open(runtime, C, model="qwen3-32b")
    first, later = ({"role": "system", "content": text} for text in ("Be brief.", "It is noon."))
    await agent.chat.append(first, user(C, "Hi"), later)
    messages = (await agent.request()).params["messages"]
    assert messages[0]["content"] == "You are a careful engineer.\n\nBe brief."
    assert "It is noon." in messages[-1]["content"]


async def test_the_window_comes_from_the_model_less_its_input_cap(runtime):
    assert (await (await opened(runtime, R, "gpt-5", window=None)).status()).budget == 272_000
    with pytest.raises(ValueError, match="pass window="):
        await opened(runtime, R, "home-made", window=None)


CHAT = {"prompt_tokens": 100, "completion_tokens": 7}
DETAILS = {"cached_tokens": 60, "cache_write_tokens": 30}
CLAUDE = {"input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
GEMINI = {"promptTokenCount": 90, "toolUsePromptTokenCount": 10, "cachedContentTokenCount": 60}
USAGES = {
    "anthropic": (A, {"usage": CLAUDE | {"output_tokens": 7}}, 30),
    "openai": (C, {"usage": CHAT | {"prompt_tokens_details": DETAILS}}, 30),
    "responses": (
        R,
        {"usage": {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": DETAILS}},
        30,
    ),
    "deepseek": (C, {"usage": CHAT | {"prompt_cache_hit_tokens": 60, "prompt_cache_miss_tokens": 40}}, 0),
    "kimi": (C, {"usage": CHAT | {"cached_tokens": 60}}, 0),
    "mistral": (C, {"usage": CHAT | {"num_cached_tokens": 60}}, 0),
    "llama.cpp": (C, {"usage": CHAT, "timings": {"cache_n": 60}}, 0),
    "gemini": (G, {"usageMetadata": GEMINI | {"candidatesTokenCount": 3, "thoughtsTokenCount": 4}}, 0),
}


@pytest.mark.parametrize(("format", "fields", "written"), USAGES.values(), ids=USAGES)
async def test_each_providers_usage_becomes_one_usage(runtime, format, fields, written):
    agent = await Agent.open(runtime, format)
    await agent.say("Hi")
    request = await agent.chat.request()
    reply = await agent.chat.record(request, agent.provider.respond(request.params) | fields)
    assert reply.usage == Usage(100, 7, 60, written)
