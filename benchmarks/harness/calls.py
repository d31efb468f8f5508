"""A whole model call through a real SDK, whose provider answers at once: with ebbtide, and with the peer."""

import json
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from uuid import uuid4

import httpx2

import ebbtide

from .common import Json
from .contenders import open_session
from .wire import Wire, assistant, replies, results, user
from .workload import TASK, TOOL, Turn, count

_answer = ContextVar[bytes]("answer")


def messages_of(format: str, turns: Sequence[Turn]) -> list[Json]:
    steps = (
        (*assistant(format, t.text, [(t.id, TOOL, t.arguments)]), *results(format, [(t.id, TOOL, t.result)]))
        for t in turns
    )
    return [user(format, TASK), *(message for step in steps for message in step)]


def response_to(wire: Wire, turn: Turn, tokens: int) -> Json:
    said = assistant(wire.format, turn.text, [(turn.id, TOOL, turn.arguments)])
    if wire.format == "openai-responses":
        said = [item | {"id": f"item_{uuid4().hex}", "status": "completed"} for item in said]
    usage = replies.usage(wire.format, tokens, 0, {}, max(1, turn.tokens - len(turn.result) // 4))
    return replies.envelope(wire.format, wire.settings()["model"], said, usage, None, uuid4().hex, 0)


def script(wire: Wire, history: Sequence[Turn], turns: Sequence[Turn]) -> list[tuple[Turn, bytes]]:
    """Each turn with the provider's answer, made beforehand so that nobody is charged for it."""
    tokens, steps = sum(turn.tokens for turn in history), []
    for turn in turns:
        steps.append((turn, json.dumps(response_to(wire, turn, tokens)).encode()))
        tokens += turn.tokens
    return steps


def sdk_client(format: str) -> Any:
    def answer(request: httpx2.Request) -> httpx2.Response:
        return httpx2.Response(200, content=_answer.get(), headers={"content-type": "application/json"})

    http, url = (
        httpx2.AsyncClient(transport=httpx2.MockTransport(answer), trust_env=False),
        "http://127.0.0.1:9",
    )
    if format == "gemini":
        from google import genai

        return genai.Client(
            api_key="k", vertexai=False, http_options={"base_url": url, "httpx_async_client": http}
        ).aio
    if format == "anthropic":
        from anthropic import AsyncAnthropic as Client
    else:
        from openai import AsyncOpenAI as Client
    return Client(api_key="k", base_url=url, http_client=http)


class Caller:
    async def call(self, turn: Turn, answer: bytes) -> None:
        """Sends the history, stores the reply, and then stores the result of its call."""
        _answer.set(answer)
        await self._call(turn)

    async def _call(self, turn: Turn) -> None:
        raise NotImplementedError

    async def settle(self) -> None:
        pass

    def close(self) -> None:
        pass


class Ours(Caller):
    def __init__(self, chat: ebbtide.Conversation, client: Any) -> None:
        self._chat, self._client = chat, client

    @classmethod
    async def open(cls, runtime: ebbtide.Runtime, wire: Wire, client: Any, history: list[Json]) -> Caller:
        return cls(await wire.open(runtime, history), client)

    async def _call(self, turn: Turn) -> None:
        [call] = (await self._chat.complete(self._client)).tool_calls
        await self._chat.tool_result(call.id, turn.result)

    async def settle(self) -> None:
        await self._chat.settle()
        assert not (await self._chat.status()).compactions, "the history was meant to stay whole"


class Peer(Caller):
    def __init__(self, session: Any, wire: Wire, client: Any) -> None:
        self._session, self._format, self._client, self.tokens = session, wire.format, client, 0
        settings = wire.settings()
        self._model, self._options = settings["model"], {"tools": settings["tools"], **settings["options"]}

    @classmethod
    async def open(cls, path: Path, wire: Wire, client: Any, history: list[Json]) -> Caller:
        return cls(await open_session(path, history), wire, client)

    async def _call(self, turn: Turn) -> None:
        await self._session.add_items(await self._reply(await self._session.get_items()))
        await self._session.add_items(results(self._format, [(turn.id, TOOL, turn.result)]))
        self.tokens += count(turn.text) + count(json.dumps(turn.arguments)) + count(turn.result)

    async def _reply(self, history: list[Json]) -> list[Json]:
        client, params = self._client, {"model": self._model, **self._options}
        match self._format:
            case "anthropic":
                blocks = (await client.messages.create(messages=history, **params)).content
                return [{"role": "assistant", "content": [block.to_dict() for block in blocks]}]
            case "openai-chat":
                return [
                    (await client.chat.completions.create(messages=history, **params))
                    .choices[0]
                    .message.to_dict()
                ]
            case "openai-responses":
                return [
                    item.to_dict() for item in (await client.responses.create(input=history, **params)).output
                ]
        response = await client.models.generate_content(
            model=self._model, contents=history, config=self._options
        )
        return [response.candidates[0].content.to_json_dict()]

    def close(self) -> None:
        self._session.close()
