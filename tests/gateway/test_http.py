"""What passes through the in-process gateway as it is, and what it refuses."""

import json

import anthropic
import anyio
import httpx2
import openai
import pytest

import ebbtide
from ebbtide.gateway import Gateway, gateway
from ebbtide.stores import SqlStore
from support import HANG, MODELS, collected, prose
from support.callers import Caller
from support.fake import FORMATS, FakeProvider, Turn, results, user

pytestmark = pytest.mark.anyio
HOST = "https://provider.invalid"
CHAT, HELLO = f"{HOST}/v1/chat/completions", [user("openai-chat", "Hello")]
BODY = {"model": "gpt-4.1", "messages": HELLO}

FAULTS = [{"messages": given} for given in ([], "Hi", [1], [{"role": "x"}], results("openai-chat", ["abc"]))]
FAULTS += [{"tools": 5}, {"model": ""}, {"max_tokens": "9"}, {"stream_options": 5}]


def through(runtime, handler, **options):
    return Gateway(runtime, **{"window": 8_000} | options).async_client(
        transport=httpx2.MockTransport(handler)
    )


class Held(httpx2.AsyncByteStream):
    """Sends each event only once the caller has had the one before."""

    def __init__(self, events, failure=None):
        self.events, self.failure, self.taken, self.closed = events, failure, anyio.Semaphore(1), False

    async def __aiter__(self):
        for event in self.events:
            await self.taken.acquire()
            yield event[:9]
            yield event[9:]
        if self.failure:
            raise self.failure

    async def aclose(self):
        self.closed = True


def events_for(format):
    provider, paths = FakeProvider(format), {"anthropic": "messages", "openai-chat": "chat/completions"}
    path = (
        "models/gemini-2.5-pro:streamGenerateContent?alt=sse"
        if format == "gemini"
        else paths.get(format, "responses")
    )
    key = {"gemini": "contents", "openai-responses": "input"}.get(format, "messages")
    body = {key: [user(format, "Hello")]} | (
        {} if format == "gemini" else {"model": MODELS[format], "stream": True}
    )
    body |= {"max_tokens": 99} if format == "anthropic" else {}
    text = provider._serve(httpx2.Request("POST", f"{HOST}/v1/{path}", json=body)).content
    return f"{HOST}/v1/{path}", body, [event + b"\r\n\r\n" for event in text.split(b"\n\n")[:-1]]


def answering(upstream):
    return lambda request: httpx2.Response(
        200, stream=upstream, headers={"content-type": "text/event-stream"}
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("format", FORMATS)
async def test_each_event_is_passed_on_at_once(runtime, format):
    url, body, events = events_for(format)
    upstream, received = Held([b": ping\n\n", *events]), []
    with anyio.fail_after(HANG):
        async with through(runtime, answering(upstream)).stream("POST", url, json=body) as response:
            async for chunk in response.aiter_bytes():
                received.append(chunk)
                upstream.taken.release()

    def read(event):
        return event if b"{" not in event else json.loads(event[event.index(b"{") :])

    assert list(map(read, received)) == list(map(read, upstream.events)) and upstream.closed
    assert (await runtime.find())[0].messages == 2


@pytest.mark.parametrize("read", [0, 2])
async def test_a_disconnect_closes_the_upstream_and_a_retry_goes_on_in_the_same_conversation(runtime, read):
    url, body, events = events_for("anthropic")
    body["messages"] += [{"role": "assistant", "content": "Hi"}, user("anthropic", "More")]
    for _ in range(2):
        upstream = Held(events)
        async with through(runtime, answering(upstream)).stream("POST", url, json=body) as response:
            chunks = response.aiter_bytes()
            for _ in range(read):
                await anext(chunks)
                upstream.taken.release()
        assert upstream.closed and [listing.messages for listing in await runtime.find()] == [3]


@pytest.mark.parametrize("failure", [httpx2.ReadTimeout("slow"), httpx2.RemoteProtocolError("cut")])
async def test_a_cut_stream_and_a_timeout_reach_the_caller_as_they_are(runtime, failure):
    url, body, events = events_for("openai-chat")

    def refuse(request):
        raise failure

    for handler in (answering(Held(events[:1], failure)), refuse):
        with pytest.raises(type(failure)):
            await through(runtime, handler).post(url, json=body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 401, 429, 500])
async def test_an_error_passes_with_its_headers_after_one_try(runtime, status, stream):
    tries, headers = [], {"retry-after": "7", "x-should-retry": "true"}
    http = through(
        runtime, lambda request: tries.append(1) or httpx2.Response(status, text="No.", headers=headers)
    )
    response = await http.post(CHAT, json=BODY | {"stream": stream})
    assert (response.status_code, response.text, len(tries)) == (status, "No.", 1)
    assert headers.items() <= response.headers.items()


@pytest.mark.parametrize("format", FORMATS)
async def test_an_error_in_a_later_round_ends_the_stream_in_the_providers_words(runtime, format):
    provider = FakeProvider(format, script=[Turn("Looking.", [("conversation_search", {"query": "a"})])])
    error = {"type": "error", "error": {"type": "overloaded_error", "code": 529, "message": "Overloaded"}}
    http = through(
        runtime,
        lambda request: httpx2.Response(529, json=error) if provider.requests else provider._serve(request),
    )
    with pytest.raises(Exception, match="Overloaded"):
        await Caller(format, provider.client(http), True, [user(format, "Go.")]).ask()


@pytest.mark.parametrize("format", FORMATS)
async def test_a_failing_store_gives_an_error_that_the_sdk_reads(runtime, format, monkeypatch):
    def fail(*arguments):
        raise ebbtide.StoreError("the disk is full")

    provider = FakeProvider(format)
    monkeypatch.setattr(SqlStore, "create", fail)
    with pytest.raises(Exception, match=r"503.*ebbtide: the disk is full"):
        await Caller(
            format, provider.client(through(runtime, provider._serve)), False, [user(format, "Go.")]
        ).ask()


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        (
            "/v1/responses",
            {"model": "gpt-5", "input": "Hi", "previous_response_id": "r1"},
            "previous_response_id",
        ),
        (
            "/v1/responses",
            {"model": "gpt-5", "input": [{"type": "item_reference", "id": "m"}]},
            "item_reference",
        ),
        ("/v1/chat/completions", BODY | {"n": 2}, "several"),
        ("/v1/chat/completions", BODY | {"model": "homegrown"}, "window"),
        ("/v1beta/models/g:generateContent", {"contents": [], "cachedContent": "c"}, "cachedContent"),
        ("/v1/messages/count_tokens", BODY, None),
        ("/v1/embeddings?key=1", {"input": "a"}, None),
    ],
)
async def test_what_cannot_be_managed_passes_through(runtime, path, body, reason):
    seen, content = [], json.dumps(body, indent=1).encode()
    http = through(
        runtime, lambda request: seen.append(request) or httpx2.Response(201, text="As it is."), window=None
    )
    async with collected(runtime, ebbtide.PassedThrough) as events:
        response = await http.post(HOST + path, content=content, headers={"ebbtide-conversation": "c"})
        await anyio.wait_all_tasks_blocked()
    assert (response.status_code, response.text, seen[0].url, seen[0].content) == (
        201,
        "As it is.",
        HOST + path,
        content,
    )
    assert [reason in event.reason for event in events] == [True] * bool(
        reason
    ) and await runtime.find() == []


@pytest.mark.parametrize(
    "body",
    [*(b"", b"{", b"[]", b"\xff", b"[" * 5_000, {"messages": HELLO}), *(BODY | change for change in FAULTS)],
    ids=lambda body: str(body)[-30:],
)
async def test_a_malformed_body_is_refused_and_stores_nothing(runtime, body):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    response = await through(runtime, pytest.fail).post(CHAT, content=content)
    assert response.status_code == 400 and response.json()["error"]["message"].startswith("ebbtide: ")
    assert not any(listing.messages for listing in await runtime.find())


async def test_a_body_past_the_limit_is_refused(runtime, monkeypatch):
    monkeypatch.setattr(gateway, "MAX_BODY_BYTES", 10)
    assert (await through(runtime, pytest.fail).post(CHAT, json=BODY)).status_code == 413


async def test_half_a_surrogate_pair_is_repaired(runtime):
    provider, body = FakeProvider("openai-chat"), json.dumps(BODY).replace("Hello", "\\ud83d")
    assert (await through(runtime, provider._serve).post(CHAT, content=body)).status_code == 200
    assert provider.last["messages"][0]["content"] == "\ufffd"


async def test_claude_on_vertex_keeps_its_model_in_the_url(runtime):
    provider, seen = FakeProvider("anthropic"), []

    def serve(request):
        seen.append(body := json.loads(request.content))
        direct = {key: value for key, value in body.items() if key != "anthropic_version"}
        return httpx2.Response(200, json=provider.respond(direct | {"model": "claude-sonnet-4-5"}))

    client = anthropic.AsyncAnthropicVertex(
        region="global", project_id="p", access_token="t", base_url=HOST, http_client=through(runtime, serve)
    )
    await Caller("anthropic", client, messages=HELLO).ask()
    assert "model" not in seen[0] and "anthropic_version" in seen[0] and "conversation_search" in str(seen[0])


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_sync_client_works_from_another_thread_and_says_so_on_the_loop(runtime):
    provider = FakeProvider("openai-chat", script=lambda params: Turn("From a thread."))
    http = Gateway(runtime, window=8_000).client(transport=provider.transport())
    create = openai.OpenAI(api_key="k", base_url=HOST, http_client=http).chat.completions.create

    def both():
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in create(**BODY, stream=True))
        return streamed, create(**BODY).choices[0].message.content

    assert await anyio.to_thread.run_sync(both) == ("From a thread.", "From a thread.")
    with pytest.raises(openai.InternalServerError, match="another thread"):
        create(**BODY)
    await anyio.to_thread.run_sync(http.close)


async def test_an_async_client_on_another_loop_gets_an_error_and_no_hang(runtime):
    http = through(runtime, pytest.fail)
    response = await anyio.to_thread.run_sync(anyio.run, lambda: http.post(CHAT, json=BODY))
    assert response.status_code == 500 and "another event loop" in response.text


async def sent_for(runtime, path, body, **options):
    seen = []
    await through(runtime, lambda r: seen.append(r) or httpx2.Response(500), **options).post(
        HOST + path, json=body
    )
    return json.loads(seen[0].content)


async def test_what_a_caller_means_by_its_body_is_kept(runtime):
    opening = [
        {"role": "developer", "content": "Be brief."},
        {"role": "system", "name": "example", "content": "A"},
    ]
    messages = [*opening, *HELLO, {"role": "assistant", "content": "{", "prefix": True}]
    body = BODY | {"messages": messages, "extra_body": {"google": {"a": 1}}, "timeout": 5}
    assert await sent_for(runtime, "/v1/chat/completions", body) == body


async def test_a_caller_that_buys_caching_still_gets_it(runtime):
    marked = {"type": "text", "text": prose(2_000), "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    body = {
        "model": "claude-sonnet-4-5",
        "max_tokens": 9,
        "messages": [{"role": "user", "content": [marked]}],
    }
    assert (await sent_for(runtime, "/v1/messages", body))["messages"] == body["messages"]
    sent = await sent_for(runtime, "/api/v1/chat/completions", body, provider="openrouter")
    assert sent["messages"][-1]["content"][-1]["cache_control"]
    explicit = BODY | {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}
    assert (await sent_for(runtime, "/v1/chat/completions", explicit))["prompt_cache_options"] == {
        "ttl": "30m"
    }
