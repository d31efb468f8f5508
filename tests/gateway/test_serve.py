"""`ebbtide serve`, with two workers, between real sockets."""

import asyncio
import gzip

import anyio
import httpx2
import pytest
from aiohttp import web

import ebbtide
from ebbtide.cli import main
from support.fake import FakeProvider, Turn, user
from support.served import PATIENCE, free_port, gateway, upstream
from support.stores.fixtures import location

pytestmark = pytest.mark.anyio
PATH, BODY = "/v1/chat/completions", {"model": "gpt-4.1", "messages": [user("openai-chat", "Hello")]}
CHUNK = b'data: {"choices": [{"index": 0, "delta": {"content": "Hi"}}]}\n\n'


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def served(request, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("gateway"), free_port()
    arguments = folder, f"http://127.0.0.1:{port}/v1", "--window", "8k", "--store"
    with location(request.param, folder) as store, gateway(*arguments, store, workers=2) as (url, _):
        yield url, port, store
    assert "walnut" not in (folder / "gateway.log").read_text()


@pytest.fixture
async def http(served):
    # No connection is reused, so that a conversation's requests reach both workers.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    options = {"limits": limits, "timeout": PATIENCE, "trust_env": False, "params": {"key": "walnut"}}
    async with httpx2.AsyncClient(base_url=served[0], **options) as http:
        yield http


async def begun(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    await response.write(CHUNK)
    return response


async def test_two_hundred_streams_at_once_each_keep_one_conversation(served, http):
    everyone, provider = asyncio.Barrier(200), FakeProvider("openai-chat", script=lambda p: Turn("Noted it."))

    async def handler(request):
        response = await begun(request)
        await everyone.wait()
        await response.write(
            provider._serve(httpx2.Request("POST", str(request.url), content=await request.read())).content
        )
        return response

    async def caller(number):
        messages = []
        for turn in range(2):
            messages.append(user("openai-chat", f"Turn {turn} of caller {number}."))
            body, headers = BODY | {"messages": messages, "stream": True}, {"ebbtide-conversation": "many"}
            response = await http.post(PATH, json=body, headers=headers)
            assert response.text.startswith(CHUNK.decode()) and response.text.endswith("data: [DONE]\n\n")
            messages.append({"role": "assistant", "content": "HiNoted it."})

    async with upstream(served[1], handler), anyio.create_task_group() as tasks:
        for number in range(200):
            tasks.start_soon(caller, number)
    async with ebbtide.Runtime(served[2], read_only=True) as runtime:
        found = await runtime.find(metadata={"ebbtide-conversation": "many"}, limit=500)
    assert [listing.messages for listing in found] == [4] * 200


@pytest.mark.parametrize("answers", [False, True])
async def test_a_disconnect_closes_the_upstream(served, http, answers):
    asked, closed = anyio.Event(), anyio.Event()

    async def handler(request):
        try:
            await begun(request) if answers else asked.set()
            await anyio.sleep_forever()
        finally:
            closed.set()

    async def call():
        async with http.stream("POST", PATH, json=BODY | {"stream": True}) as response:
            assert await anext(response.aiter_bytes()) == CHUNK
        asked.set()

    with anyio.fail_after(PATIENCE):
        async with upstream(served[1], handler):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(call)
                await asked.wait()
                tasks.cancel_scope.cancel()
            await closed.wait()


async def test_a_cut_stream_is_cut_for_the_caller_too(served, http):
    async def handler(request):
        response = await begun(request)
        request.transport.close()
        return response

    async with upstream(served[1], handler):
        with pytest.raises(httpx2.RemoteProtocolError):
            await http.post(PATH, json=BODY | {"stream": True})


@pytest.mark.parametrize("status", [307, 401, 429, 500])
@pytest.mark.parametrize("path", [PATH, "/v1/models", "/models"])
async def test_statuses_headers_and_other_paths_pass_through(served, http, status, path):
    seen, headers = [], {"retry-after": "7", "location": "/v1/elsewhere", "set-cookie": "a=b"}

    async def handler(request):
        seen.append((request.path_qs, request.headers["x-own"], "cookie" in request.headers))
        return web.Response(
            status=status, body=gzip.compress(b"No."), headers=headers | {"content-encoding": "gzip"}
        )

    async with upstream(served[1], handler):
        response = await http.post(path, json=BODY, headers={"x-own": "1"})
    assert (response.status_code, response.text) == (
        status,
        "No.",
    ) and headers.items() <= response.headers.items()
    assert seen == [(f"/v1{path.removeprefix('/v1')}?key=walnut", "1", False)]


async def test_an_upstream_that_is_down_gives_an_error_in_its_shape(http):
    response = await http.post("/v1/messages", json=BODY | {"model": "claude-sonnet-4-5", "max_tokens": 9})
    assert (response.status_code, response.json()["type"]) == (502, "error") and "walnut" not in response.text


@pytest.mark.parametrize(
    ("target", "length", "status"), [(PATH, 1, 400), (PATH, 10**9, 413), ("/v1/%2e%2e/admin", 1, 400)]
)
async def test_a_bad_request_is_refused_before_its_body_has_come(served, target, length, status):
    async with await anyio.connect_tcp("127.0.0.1", httpx2.URL(served[0]).port) as connection:
        await connection.send(
            f"POST {target} HTTP/1.1\r\nhost: a\r\ncontent-length: {length}\r\n\r\n{{".encode()
        )
        assert (await connection.receive()).startswith(b"HTTP/1.1 %d" % status)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--store", "no/such/folder.db"], "cannot open the store"),
        (["--store", ":memory:", "--workers", "2"], "share"),
    ],
)
def test_bad_arguments_give_one_line(arguments, words, capsys):
    assert main(["serve", "--upstream", "http://127.0.0.1:9", *arguments]) == 1
    assert words in capsys.readouterr().err
