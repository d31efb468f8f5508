"""A stand-in for OpenAI's Chat Completions, so that the examples run without a key or a network."""

import json
import os
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
from openai import AsyncOpenAI

MODEL = os.environ.get("MODEL", "gpt-5-mini")


def openai_client() -> AsyncOpenAI:
    """The real SDK client. It talks to a real provider if `MODEL` is set, and else to this file."""
    if "MODEL" in os.environ:
        return AsyncOpenAI()
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(_respond), trust_env=False)
    return AsyncOpenAI(api_key="unused", base_url="http://fake.invalid", http_client=http)


def _respond(request: httpx2.Request) -> httpx2.Response:
    body = json.loads(request.content)
    messages = body["messages"]
    words = str(messages[-1]["content"]).split()
    heard = " ".join(words if body.get("stream") else words[:8])  # a long message makes a long stream
    text = f'This is the fake provider. I was sent {len(messages)} messages, and the last began "{heard}".'
    sent, said = len(request.content) // 4, len(text) // 4
    envelope = {"id": "fake", "created": 0, "model": body["model"]}
    usage = {"prompt_tokens": sent, "completion_tokens": said, "total_tokens": sent + said}
    if body.get("stream"):
        events = _events(envelope, text, usage)
        return httpx2.Response(200, content=events, headers={"content-type": "text/event-stream"})
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return httpx2.Response(
        200, json={**envelope, "object": "chat.completion", "choices": [choice], "usage": usage}
    )


async def _events(envelope: dict[str, Any], text: str, usage: dict[str, int]) -> AsyncIterator[bytes]:
    def chunk(**fields: Any) -> bytes:
        return f"data: {json.dumps({**envelope, 'object': 'chat.completion.chunk', **fields})}\n\n".encode()

    yield chunk(choices=[{"index": 0, "delta": {"role": "assistant"}}])
    for position, word in enumerate(text.split()):
        await anyio.sleep(0.03)
        yield chunk(choices=[{"index": 0, "delta": {"content": f" {word}" if position else word}}])
    yield chunk(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
    yield chunk(choices=[], usage=usage)
    yield b"data: [DONE]\n\n"
