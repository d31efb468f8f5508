"""Credentials go out with the request and are never stored."""

import json

import pytest

import ebbtide
from support import Agent, as_bytes, collected, prose
from support.fake import FORMATS, FakeProvider, Turn, tool

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
SECRET, ROTATED = "s3cr3tOne", "s3cr3tTwo"
HOST = "https://tools.invalid"


def hosted(**fields):
    return R, {"tools": [{"type": "mcp", "server_label": "docs", "server_url": f"{HOST}/mcp", **fields}]}


def server(**fields):
    return A, {"options": {"mcp_servers": [{"type": "url", "name": "docs", "url": f"{HOST}/sse", **fields}]}}


def options(format, **given):
    return format, {"options": given}


def gemini_server(**fields):
    found = {"name": "docs", "streamable_http_transport": {"url": f"{HOST}/mcp", **fields}}
    return G, {"tools": [{"mcp_servers": [found]}]}


PLACES = {
    "tool authorization": hosted(authorization=SECRET),
    "tool headers": hosted(headers={"X-Tenant": SECRET}),
    "tool url password": hosted(server_url=f"https://me:{SECRET}@tools.invalid/mcp"),
    "tool url user": hosted(server_url=f"https://{SECRET}@tools.invalid/mcp"),
    "tool url query": hosted(server_url=f"{HOST}/mcp?profile={SECRET}"),
    "tool url path": hosted(server_url=f"{HOST}/api/mcp/s/{SECRET}/mcp"),
    "tool url fragment": hosted(server_url=f"{HOST}/mcp#{SECRET}"),
    "tool url malformed": hosted(server_url=f"https://me:{SECRET}@[tools.invalid:x/mcp"),
    "gemini tool headers": gemini_server(headers={"X-Tenant": SECRET}),
    "gemini tool url": gemini_server(url=f"{HOST}/{SECRET}"),
    "server token": server(authorization_token=SECRET),
    "server url": server(url=f"{HOST}/sse?k={SECRET}"),
    "azure header": options(C, extra_headers={"Ocp-Apim-Subscription-Key": SECRET}),
    "helicone header": options(A, extra_headers={"Helicone-Auth": f"Bearer {SECRET}"}),
    "unknown header": options(R, extra_headers={"X-Ours": SECRET}),
    "query key": options(C, extra_query={"key": SECRET}),
    "unknown query": options(C, extra_query={"sig": [SECRET]}),
    "aws key": options(C, extra_body={"aws_secret_access_key": SECRET}),
    "aws session": options(C, extra_body={"aws_session_token": SECRET}),
    "nested key": options(C, extra_body={"data_sources": [{"authentication": {"key": SECRET}}]}),
    "plural": options(C, extra_body={"tokens": {"gh": SECRET}}),
    "password": options(C, extra_body={"proxy": {"password": SECRET}}),
    "gemini header": options(G, http_options={"headers": {"x-ours": SECRET}}),
    "gemini base url": options(G, httpOptions={"baseUrl": f"https://me:{SECRET}@gateway.invalid/v1"}),
}
places = pytest.mark.parametrize(("format", "settings"), PLACES.values(), ids=PLACES)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@places
async def test_a_credential_is_sent_and_not_stored(tmp_path, format, settings):
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        agent = await Agent.open(runtime, format, **settings)
        await agent.exchange("Hello.")
        fork = await agent.chat.fork("fork")
        for chat in (agent.chat, fork):
            assert SECRET in as_bytes(await chat.request())
            assert SECRET not in json.dumps(await chat.export())
        written = on_disk(tmp_path)
    assert b"careful engineer" in written, "settings cannot be seen in the file, so this proves nothing"
    assert SECRET.encode() not in written + on_disk(tmp_path)
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        assert SECRET not in as_bytes(await (await runtime.get("chat")).request())


async def test_a_providers_url_is_stored_without_its_credentials(tmp_path):
    url = f"https://me:{SECRET}@gateway.invalid/{SECRET}/v1?key={SECRET}"
    async with ebbtide.Runtime(tmp_path / "db") as runtime:
        chat = await runtime.conversation("chat", format=C, model="gpt-4.1", provider=url)
        await Agent(chat, FakeProvider(C)).exchange("Hello.")
    assert SECRET.lower().encode() not in on_disk(tmp_path).lower()


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        options(A, max_tokens=500, extra_headers={"anthropic-beta": "context-1m-2025-08-07"}),
        options(C, extra_query={"api-version": "2025-04-01"}),
        options(C, max_completion_tokens=500, prompt_cache_key="ours", extra_body={"min_tokens": 5}),
        options(A, max_tokens=2_000, thinking={"type": "enabled", "budget_tokens": 1_024}),
        hosted(server_url=f"{HOST}:8443/api/v1/mcp", require_approval="never"),
        server(),
        options(R, metadata={"issue_key": "A-1"}, prompt={"id": "p", "variables": {"page": f"{HOST}/a/1"}}),
        (R, {"tools": [{"type": "file_search", "filters": {"type": "eq", "key": "tenant", "value": "a"}}]}),
    ],
)
async def test_what_is_harmless_is_stored(runtime, format, settings):
    exported = await (await Agent.open(runtime, format, **settings)).chat.export()
    assert {key: exported[key] for key in settings} == settings


async def test_a_harmless_header_is_stored_beside_one_that_is_not(runtime):
    headers = {"Anthropic-Beta": "one", "X-Ours": SECRET}
    exported = await (await Agent.open(runtime, A, options={"extra_headers": headers})).chat.export()
    assert exported["options"]["extra_headers"] == {"Anthropic-Beta": "one"}


@pytest.mark.parametrize("format", FORMATS)
async def test_a_schema_that_speaks_of_secrets_stays_whole(runtime, format):
    text = {"type": "string", "description": f"Such as {HOST}/docs/login?next=home"}
    properties = {"password": text, "api_key": text, "url": text, "headers": {"type": "object"}}
    schema = {"type": "object", "properties": properties, "required": ["password"]}
    placeholder = json.dumps({"type": "object", "properties": {"path": {"type": "string"}}})
    tools = [json.loads(json.dumps(tool(format, "log_in")).replace(placeholder, json.dumps(schema)))]
    assert "password" in str(tools)
    shape = {
        A: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        C: {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
        R: {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}},
        G: {"response_json_schema": schema},
    }[format]
    exported = await (await Agent.open(runtime, format, tools=tools, options=shape)).chat.export()
    assert (exported["tools"], exported["options"]) == (tools, shape)


@pytest.mark.parametrize(
    "place", ["tool authorization", "tool headers", "tool url query", "server token", "gemini tool headers"]
)
async def test_a_rotated_token_keeps_the_cache_and_the_reasoning(runtime, place):
    format, settings = PLACES[place]
    provider = FakeProvider(format, window=20_000, binds_reasoning=True)
    model = {A: "claude-opus-5-6", R: "gpt-6.2", G: "gemini-4-pro"}[format]
    common = {"model": model, "window": 20_000, "system": prose(5_000)}
    old = await Agent.open(runtime, format, **common, **settings)
    new = await Agent.open(
        runtime, format, **common, **json.loads(json.dumps(settings).replace(SECRET, ROTATED))
    )
    keys = set()
    async with collected(runtime, ebbtide.CacheMissed) as missed:
        for agent, token in ((old, SECRET), (old, SECRET), (new, ROTATED), (new, ROTATED)):
            await agent.say("Go on.")
            request = await agent.chat.request()
            assert token in as_bytes(request)
            keys.add((request.cache.key, request.params.get("prompt_cache_key")))
            # A token is no part of what the model reads, which the fake does not know.
            read = json.loads(as_bytes(request).replace(token, ""))
            await agent.chat.record(request, provider.respond(read, Turn("Yes.", reasoning="Hm.")))
        await new.chat.settle()
    assert (missed, len(keys), provider.reasoning_seen) == ([], 1, 3)


async def test_another_server_is_another_prefix(runtime):
    keys = set()
    for url in (f"{HOST}/mcp", "https://others.invalid/mcp"):
        agent = await Agent.open(runtime, R, **hosted(server_url=url)[1])
        await agent.say("Hello.")
        keys.add((await agent.request()).cache.key)
    assert len(keys) == 2


@pytest.mark.parametrize(
    "store", [f"host=db.invalid password={SECRET}", f"password='{SECRET}' host=db.invalid"]
)
async def test_a_libpq_string_is_not_taken_for_a_file_name(tmp_path, monkeypatch, store):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, ebbtide.StoreError), match="postgresql://") as refused:
        async with ebbtide.Runtime(store):
            pass
    assert SECRET not in str(refused.value)
    assert not list(tmp_path.iterdir())
