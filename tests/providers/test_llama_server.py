"""Conversations in front of a real llama-server, through the real SDKs, on real chat templates.

With EBBTIDE_ALL_TEMPLATES=1 they run on every template that was fetched.
"""

import os
from contextlib import asynccontextmanager

import anthropic
import httpx2
import openai
import pytest

import ebbtide
from support import prose
from support.fake import FakeProvider, Turn, tool, user
from support.llama import TEMPLATES, WINDOW, require_server, sdk, serving, write_model
from support.pictures import png, showing

pytestmark = pytest.mark.anyio
QWEN, MISTRAL = "Qwen-Qwen2.5-7B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"
CHOSEN = [QWEN, MISTRAL, "Qwen3.5-4B", "google-gemma-2-2b-it", "google-gemma-4-31B-it"]
CHOSEN += ["mistralai-Ministral-3-14B-Reasoning-2512", "meta-llama-Llama-3.1-8B-Instruct"]
if os.environ.get("EBBTIDE_ALL_TEMPLATES"):
    CHOSEN = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
SAYING = ["The tide", " is going", " out again."]
CALLING = ['<tool_call>\n{"name": "run", "argu', 'ments": {"path": "a.', 'py"}}\n</tool_call>']
every_format = pytest.mark.parametrize("format", ["openai-chat", "openai-responses", "anthropic"])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    require_server()
    return write_model(tmp_path_factory.mktemp("llama") / "talker.gguf", SAYING)


@pytest.fixture(scope="module", params=CHOSEN)
def url(talker, request):
    with serving(talker, request.param) as address:
        yield address


class Local:
    """The documented loop. It counts the refusals that it recovered from."""

    def __init__(self, chat, format, create, stream):
        self.chat, self.format, self.create, self.stream, self.refusals = chat, format, create, stream, []

    async def send(self, stream, **options):
        while True:
            request = await self.chat.request(stream=stream, **options)
            try:
                return request, await self.create(**request.params)
            except (openai.APIStatusError, anthropic.APIStatusError) as error:
                self.refusals.append(str(error))
                if not await self.chat.recover(request, error):
                    raise

    async def reply(self, **options):
        request, response = await self.send(self.stream, **options)
        if not self.stream:
            return await self.chat.record(request, response)
        async with self.chat.stream(request, response) as events:
            async for _ in events:
                pass
        return events.reply

    async def say(self, text):
        await self.chat.append(user(self.format, text))

    async def stop_a_stream(self):
        request, response = await self.send(True)
        async with self.chat.stream(request, response) as events:
            async for event in events:
                if "is going" in str(event):
                    break

    async def call(self, arguments=None):
        """This model makes no calls, so a scripted reply stands in. The server has to take it back."""
        request = await self.chat.request()
        turn = Turn("", [("run", arguments or {"path": "a.py"})])
        response = FakeProvider(self.format, window=1 << 20).respond(request.params, turn)
        response.pop("usage")
        return request, response


@asynccontextmanager
async def local(runtime, format, url, stream=False, **settings):
    chat = await runtime.conversation(
        "chat", format=format, **{"model": "local", "window": WINDOW, "system": "Be brief."} | settings
    )
    client, create = sdk(format, url)
    async with client:
        yield Local(chat, format, create, stream)


def knows_tools(url):
    return httpx2.get(f"{url}/props", trust_env=False).json()["chat_template_caps"]["supports_tool_calls"]


def cut_off(format, response):
    if format == "anthropic":
        return response | {"stop_reason": "max_tokens"}
    if format == "openai-chat":
        response["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = '{"path": "a.'
        response["choices"][0]["finish_reason"] = "length"
        return response
    response["output"][-1]["arguments"] = '{"path": "a.'
    return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}


@every_format
@streamed_or_not
async def test_a_chat_is_never_refused(runtime, url, format, stream):
    async with local(runtime, format, url, stream, resources={"guide": "Tides turn."}) as agent:
        await agent.chat.pin("tone", "Be kind.")
        for turn in range(9):
            await agent.say(f"Question {turn}. {prose(400, turn)}")
            if turn == 2:
                await agent.chat.append({"role": "system", "content": "It is now evening."})
            if turn in (3, 7):
                await agent.stop_a_stream()
            assert (await agent.reply(context=f"Step {turn}.")).usage.input_tokens
            await agent.chat.settle()
        assert (await agent.chat.status()).compactions and not agent.refusals


@every_format
@streamed_or_not
async def test_a_tool_agent_is_not_refused(runtime, url, format, stream):
    async with local(runtime, format, url, stream, tools=[tool(format, "run")]) as agent:
        await agent.say("Run the tests.")
        for step in range(8):
            request, response = await agent.call()
            reply = await agent.chat.record(request, cut_off(format, response) if step == 1 else response)
            assert len(reply.tool_calls) == (step != 1)
            if step not in (1, 2):  # the third is interrupted
                await agent.chat.tool_result(reply.tool_calls[0].id, prose(500, step))
            if step in (2, 5):
                await agent.say("Try the other folder.")
                await agent.chat.pin("folder", f"Number {step}.")
            await agent.send(False, **({"context": "It is noon."} if step % 2 else {}))
            await agent.chat.settle()
        await agent.reply()
        # Nothing tells beforehand that a template has no role for results.
        assert (await agent.chat.status()).compactions and len(agent.refusals) <= (not knows_tools(url))


@every_format
@streamed_or_not
async def test_a_real_overflow_teaches_the_real_window(runtime, url, format, stream):
    async with local(runtime, format, url, stream, window=32_768) as agent:
        for turn in range(8):
            await agent.say(prose(700, turn))
            await agent.reply()
        assert len(agent.refusals) == 1 and (await agent.chat.status()).budget == WINDOW - WINDOW // 8


@every_format
async def test_a_server_behind_a_well_known_name_teaches_its_rules(runtime, talker, format):
    model = "claude-sonnet-4-5" if format == "anthropic" else "gpt-4.1"
    with serving(talker, MISTRAL) as url:
        async with local(runtime, format, url, model=model, tools=[tool(format, "run")]) as agent:
            await agent.say("Run the tests.")
            for _ in range(3):
                [call] = (await agent.chat.record(*await agent.call())).tool_calls
                await agent.chat.tool_result(call.id, "They pass.")
                await agent.say("Again.")
                assert (await agent.reply(context="It is noon.")).text == "".join(SAYING)
            assert 1 <= len(agent.refusals) <= 2


@every_format
@streamed_or_not
async def test_the_servers_own_calls_are_offered_unless_they_were_cut_off(runtime, tmp_path, format, stream):
    require_server()
    limit = {"anthropic": "max_tokens", "openai-chat": "max_tokens"}.get(format, "max_output_tokens")
    with serving(write_model(tmp_path / "caller.gguf", CALLING), QWEN) as url:
        async with local(runtime, format, url, stream, tools=[tool(format, "run")]) as agent:
            await agent.say("Run the tests.")
            assert (await agent.reply(options={limit: 2})).tool_calls == []
            for _ in range(2):
                [call] = (await agent.reply()).tool_calls
                assert call == ebbtide.ToolCall(call.id, "run", {"path": "a.py"})
                await agent.chat.tool_result(call.id, "They pass.")
            assert not agent.refusals


@every_format
async def test_a_picture_and_a_pdf_do_not_jam_a_server_that_takes_only_text(runtime, talker, format):
    pdf = {
        "type": "document",
        "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="},
    }
    claude = await runtime.conversation("chat", format="anthropic", model="claude-sonnet-4-5")
    await claude.append(showing("anthropic", png(10, 10)), {"role": "user", "content": [pdf]})
    with serving(talker, QWEN) as url:
        async with local(runtime, format, url) as agent:
            assert (await agent.reply()).text == "".join(SAYING)
