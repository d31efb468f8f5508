"""A streaming chat server. It has no authentication: put yours in front of it.

    uvicorn --app-dir docs/examples server:app
    curl -N localhost:8000/chats/demo/messages -H 'content-type: application/json' -d '{"text": "Hello"}'

STORE is a SQLite path or a postgresql:// URL. MODEL, with OPENAI_API_KEY, selects a real provider.
"""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
import openai
from fake_provider import MODEL, openai_client
from fastapi import Body, FastAPI, HTTPException, Request
from sse import Emit, EventStream

import ebbtide

SYSTEM = "You are a helpful assistant. Answer briefly."
WINDOW = int(os.environ["WINDOW"]) if "WINDOW" in os.environ else None
log = logging.getLogger("uvicorn.error")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with openai_client() as client:

        async def summarize(job: ebbtide.SummaryJob) -> Any:
            return await client.chat.completions.create(**job.params)

        async with ebbtide.Runtime(os.environ.get("STORE", "chats.db"), summarizer=summarize) as runtime:
            yield {"runtime": runtime, "client": client}


app = FastAPI(lifespan=lifespan)


@app.post("/chats/{chat_id}/messages")
async def post_message(
    http: Request,
    chat_id: str,
    text: Annotated[str, Body(embed=True, min_length=1)],
) -> EventStream:
    """Streams `token` events, then `done` or `error`."""
    try:
        chat = await http.state.runtime.conversation(
            chat_id, format="openai-chat", model=MODEL, window=WINDOW, system=SYSTEM
        )
    except ebbtide.LimitExceeded as error:
        raise HTTPException(422, str(error)) from None

    async def produce(emit: Emit) -> None:
        try:
            async with chat.turn():  # a second tab waits here, whichever worker it reached
                await chat.append({"role": "user", "content": text})
                reply = await answer(chat, http.state.client, emit)
        except (ebbtide.Error, openai.APIError) as error:
            log.exception("The turn failed")
            await emit("error", type(error).__name__)
        else:
            await emit("done", {"stop_reason": reply.stop_reason, "usage": msgspec.to_builtins(reply.usage)})

    return EventStream(produce)


async def answer(chat: ebbtide.Conversation, client: openai.AsyncOpenAI, emit: Emit) -> ebbtide.Reply:
    request = await chat.request(stream=True)
    try:
        events = await client.chat.completions.create(**request.params)
    except openai.BadRequestError as error:
        if not await chat.recover(request, error):
            raise
        request = await chat.request(stream=True)
        events = await client.chat.completions.create(**request.params)
    async with chat.stream(request, events) as stream:  # a disconnect keeps the text so far
        async for chunk in stream:
            if chunk.choices and chunk.choices[0].delta.content:
                await emit("token", chunk.choices[0].delta.content)
    return stream.reply


@app.get("/chats/{chat_id}/messages")
async def get_messages(http: Request, chat_id: str) -> list[dict[str, Any]]:
    if not (chat := await http.state.runtime.get(chat_id)):
        raise HTTPException(404, "No such chat")
    return await chat.history()


@app.get("/chats/{chat_id}/events")
async def get_events(http: Request, chat_id: str) -> EventStream:
    """Streams what this worker does for the chat: budget levels, compactions, usage."""

    async def produce(emit: Emit) -> None:
        async with http.state.runtime.subscribe(conversation=chat_id) as events:
            await emit("subscribed", chat_id)
            async for event in events:
                await emit(type(event).__name__, msgspec.to_builtins(event))

    return EventStream(produce)
