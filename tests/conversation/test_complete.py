"""`complete` and `complete_stream` on the real SDK clients."""

import functools
import json

import anthropic
import httpx2
import openai
import pytest
from google import genai

from support import Agent, prose
from support.fake import FORMATS, FakeProvider, Turn

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Google's SDK runs on no other


async def complete(chat, client, stream, **options):
    if not stream:
        return await chat.complete(client, **options)
    async with chat.complete_stream(client, **options) as events:
        assert all(hasattr(event, "model_dump") for event in [event async for event in events])
    return events.reply


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", FORMATS)
async def test_a_tool_loop_that_overflows_once(runtime, format, stream):
    script = [Turn("Looking.", [("run", {"path": "a"})], "Hm."), Turn("Found it.")]
    provider = FakeProvider(format, window=4_000, script=script)
    agent, client = await Agent.open(runtime, format, window=20_000, provider=provider), provider.client()
    for turn in range(12):
        await agent.say(prose(500, turn))
    reply = await complete(agent.chat, client, stream, context="It is noon.")
    assert (reply.text, reply.done, reply.usage.input_tokens) == ("Looking.", False, provider.requests[-1])
    await agent.chat.tool_result(reply.tool_calls[0].id, "Fine.")
    assert (await complete(agent.chat, client, stream)).text == "Found it."
    assert json.dumps(provider.last).count("It is noon.") == 1 and (await agent.chat.status()).compactions


def recording(provider, seen, change=lambda body: body):
    def serve(request):
        seen.append(request)
        return provider._serve(httpx2.Request("POST", request.url, json=change(json.loads(request.content))))

    return httpx2.AsyncClient(transport=httpx2.MockTransport(serve), trust_env=False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("anthropic", {"extra_headers": {"x-a": "1"}, "extra_query": {"q": "1"}, "extra_body": {"top_k": 1}}),
        ("anthropic", {"betas": ["one", "two"], "timeout": 7}),
        ("anthropic", {"betas": ["one"], "extra_headers": {"x-a": "1"}}),
        ("anthropic", {"user_profile_id": "p1"}),
        ("openai-chat", {"extra_headers": {"x-a": "1"}, "timeout": 7, "temperature": 0}),
        ("openai-responses", {"extra_query": {"q": "1"}, "store": False}),
    ],
)
async def test_the_ready_body_goes_out_as_create_would_send_it(runtime, format, options, stream):
    seen, provider = [], FakeProvider(format)
    kind, keys = (
        (anthropic.AsyncAnthropic, {})
        if format == "anthropic"
        else (openai.AsyncOpenAI, {"admin_api_key": "no"})
    )
    client = kind(
        api_key="k",
        base_url="https://provider.invalid",
        http_client=recording(provider, seen),
        timeout=9,
        **keys,
    )
    agent = await Agent.open(runtime, format)
    await agent.say("Hello")
    face = client.beta if "betas" in options else client
    resource = (
        face.messages
        if format == "anthropic"
        else face.responses
        if "resp" in format
        else face.chat.completions
    )
    await resource.create(**(await agent.chat.request(stream=stream, options=options)).params)
    assert (await complete(agent.chat, client, stream, options=options)).text == "Done."
    theirs, ours = [
        (r.url, json.loads(r.content), r.extensions["timeout"], dict(r.headers) | {"content-length": ""})
        for r in seen
    ]
    assert ours == theirs


def as_direct(body):
    return {"model": "claude-sonnet-4-5"} | {k: v for k, v in body.items() if not k.startswith("anthropic_")}


CLOUDS = {
    "bedrock": lambda **http: anthropic.AsyncAnthropicBedrock(
        aws_access_key="a", aws_secret_key="b", aws_region="us-east-1", **http
    ),
    "vertex": lambda **http: anthropic.AsyncAnthropicVertex(
        region="global", project_id="p", access_token="t", **http
    ),
    "foundry": lambda **http: anthropic.AsyncAnthropicFoundry(api_key="k", **http),
}


@pytest.mark.parametrize("options", [{}, {"betas": ["one"]}])
@pytest.mark.parametrize(
    ("cloud", "path"), [("bedrock", "/invoke"), ("vertex", ":rawPredict"), ("foundry", "/messages")]
)
async def test_claude_on_a_cloud(runtime, cloud, path, options):
    seen, agent = [], await Agent.open(runtime)
    client = CLOUDS[cloud](
        base_url="https://provider.invalid", http_client=recording(agent.provider, seen, as_direct)
    )
    await agent.say("Hello")
    assert (await agent.chat.complete(client, options=options)).text == "Done."
    assert seen[0].url.path.endswith(path)
    betas = json.loads(seen[0].content).get("anthropic_beta") or seen[0].headers.get_list("anthropic-beta")
    assert betas == options.get("betas", [])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("format", ["openai-chat", "openai-responses", "gemini"])
async def test_azure_and_vertex(runtime, format, stream):
    seen, agent = [], await Agent.open(runtime, format)
    http, url = recording(agent.provider, seen), "https://provider.invalid"
    if format == "gemini":
        client = genai.Client(
            vertexai=True, api_key="k", http_options={"base_url": url, "httpx_async_client": http}
        ).aio
    else:
        client = openai.AsyncAzureOpenAI(api_key="k", api_version="v", azure_endpoint=url, http_client=http)
    await agent.say("Hello")
    assert (await complete(agent.chat, client, stream)).text == "Done."
    assert {"openai-chat": "/deployments/gpt-4.1/", "gemini": "/publishers/google/"}.get(
        format, "/openai/"
    ) in str(seen[0].url)


async def test_a_tracer_round_create_sees_the_whole_request(runtime):
    agent, traced = await Agent.open(runtime, "openai-chat"), []
    client = agent.provider.client()
    create = client.chat.completions.create

    @functools.wraps(create)
    def tracing(**params):
        traced.append(params["messages"][-1])
        return create(**params)

    client.chat.completions.create = tracing
    await agent.say("Hello")
    await agent.chat.complete(client, options={"top_k": 3})
    assert traced == [{"role": "user", "content": "Hello"}]


async def test_a_callable_gets_the_params_and_a_refusal_within_a_stream_is_cured(runtime):
    agent, calls = await Agent.open(runtime, "openai-responses", window=20_000), []
    for turn in range(12):
        await agent.say(prose(500, turn))

    async def events(params):
        if len(calls) == 1:
            yield {
                "type": "error",
                "code": "context_length_exceeded",
                "message": "maximum context length is 4000",
            }
        for event in agent.provider.events(params):
            yield event

    async def send(**params):
        calls.append(len(str(params)))
        return events(params)

    async with agent.chat.complete_stream(send) as stream:
        assert "error" not in [event["type"] async for event in stream]
    assert stream.reply.text == "Done." and calls[1] < calls[0]


@pytest.mark.parametrize("stream", [False, True])
async def test_other_errors_pass_through_once_and_store_nothing(runtime, stream):
    seen, agent = [], await Agent.open(runtime)
    transport = httpx2.MockTransport(lambda request: seen.append(request) or httpx2.Response(429, json={}))
    client = anthropic.AsyncAnthropic(
        api_key="k", http_client=httpx2.AsyncClient(transport=transport), max_retries=0
    )
    await agent.say("Hello")
    with pytest.raises(anthropic.RateLimitError):
        await complete(agent.chat, client, stream)
    assert len(seen) == 1 == len(await agent.chat.history())


@pytest.mark.parametrize("stream", [False, True])
async def test_a_sync_or_foreign_client_is_refused_before_anything_changes(runtime, stream):
    def refuse(request):
        raise AssertionError("nothing may be sent")

    http, agent = httpx2.Client(transport=httpx2.MockTransport(refuse)), await Agent.open(runtime)
    blocking = anthropic.Anthropic(api_key="k", http_client=http)
    await agent.say("Hello")
    before = await runtime.find()
    for client, words in (
        (blocking, "block the event loop"),
        (blocking.messages.create, "block the event loop"),
        (genai.Client(api_key="k", vertexai=False, http_options={"httpx_client": http}), r"\.aio"),
        (FakeProvider("openai-chat").client(), "needs anthropic.AsyncAnthropic"),
        (None, "needs anthropic.AsyncAnthropic"),
    ):
        with pytest.raises(TypeError, match=words):
            await complete(agent.chat, client, stream, context="Noon.")
    assert await runtime.find() == before
    with pytest.raises(TypeError, match="must be async"):
        await complete(agent.chat, lambda **params: {}, stream)
