"""A streaming chat server. It believes the X-User header: put your authentication in front of it.

    uvicorn --app-dir docs/examples server:app
    curl -N localhost:8000/chats/demo/messages -H 'content-type: application/json' -d '{"text": "Hello"}'

STORE is a SQLite path or a postgresql:// URL. MODEL, with OPENAI_API_KEY, selects a real provider.
"""

import logging
import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
import openai
from fake_provider import MODEL, openai_client
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from sse import Emit, EventStream

import ebbtide

SYSTEM = "You are a helpful assistant. Answer briefly."
WINDOW = int(os.environ["WINDOW"]) if "WINDOW" in os.environ else None
STORE = os.environ.get("STORE", "chats.db")
RETENTION = float(os.environ["RETENTION"]) if "RETENTION" in os.environ else None
log = logging.getLogger("uvicorn.error")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Any]]:
    async with openai_client() as client:

        async def summarize(job: ebbtide.SummaryJob) -> Any:
            return await client.chat.completions.create(**job.params)

        async with ebbtide.Runtime(STORE, summarizer=summarize, retention=RETENTION) as runtime:
            yield {"runtime": runtime, "client": client}


app = FastAPI(lifespan=lifespan)


User = Annotated[str, Header(alias="x-user", max_length=100)]


def conversation_id(chat_id: str, user: User = "") -> str:
    """Each user has ids of their own, so no route can reach another's chat."""
    return f"{user}/{chat_id}" if user else chat_id


ConversationId = Annotated[str, Depends(conversation_id)]


@app.exception_handler(ebbtide.InvalidMessage)
@app.exception_handler(ebbtide.LimitExceeded)
async def refuse(http: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)


@app.post("/chats/{chat_id}/messages")
async def post_message(
    http: Request, id: ConversationId, text: Annotated[str, Body(embed=True, min_length=1)], user: User = ""
) -> EventStream:
    """Streams `token` events, then `done` or `error`."""
    runtime = http.state.runtime
    title = {} if await runtime.get(id) else {"title": text[:60]}
    chat = await runtime.conversation(
        id, format="openai-chat", model=MODEL, window=WINDOW, system=SYSTEM, metadata={"owner": user, **title}
    )

    async def produce(emit: Emit) -> None:
        try:
            async with chat.turn():  # a second tab waits here, whichever worker it reached
                await chat.append({"role": "user", "content": text})
                async with chat.complete_stream(http.state.client) as stream:  # a disconnect keeps the text
                    async for chunk in stream:
                        if chunk.choices and chunk.choices[0].delta.content:
                            await emit("token", chunk.choices[0].delta.content)
            reply = stream.reply
        except (ebbtide.Error, openai.APIError) as error:
            log.exception("The turn failed")
            await emit("error", type(error).__name__)
        else:
            await emit("done", {"stop_reason": reply.stop_reason, "usage": msgspec.to_builtins(reply.usage)})

    return EventStream(produce)


@app.get("/chats")
async def list_chats(
    http: Request, user: User = "", limit: Annotated[int, Query(ge=1, le=100)] = 20, after: str | None = None
) -> dict[str, Any]:
    """The user's chats, latest first. Pass `next` as `after` for the following page."""
    try:
        last = msgspec.json.decode(urlsafe_b64decode(after), type=ebbtide.Listing) if after else None
    except ValueError:
        raise HTTPException(422, "after must be the `next` of a page") from None
    page = await http.state.runtime.find(metadata={"owner": user}, limit=limit, after=last)
    chats = [
        {"id": item.id.rpartition("/")[2], "title": item.metadata.get("title"), "messages": item.messages}
        for item in page
    ]
    return {
        "chats": chats,
        "next": urlsafe_b64encode(msgspec.json.encode(page[-1])) if len(page) == limit else None,
    }


@app.delete("/chats", status_code=204)
async def delete_chats(http: Request, user: User = "") -> None:
    """Deletes all that the user has."""
    while page := await http.state.runtime.find(metadata={"owner": user}):
        for item in page:
            await http.state.runtime.delete(item.id)


@app.get("/chats/{chat_id}/messages")
async def get_messages(
    http: Request, id: ConversationId, start: int = 0, stop: int | None = None
) -> list[dict[str, Any]]:
    """A slice of the history: `?start=-50` gives the latest 50."""
    if not (chat := await http.state.runtime.get(id)):
        raise HTTPException(404, "No such chat")
    return await chat.history(start, stop)


@app.get("/chats/{chat_id}/events")
async def get_events(http: Request, id: ConversationId) -> EventStream:
    """Streams what this worker does for the chat: budget levels, compactions, usage."""

    async def produce(emit: Emit) -> None:
        async with http.state.runtime.subscribe(conversation=id) as events:
            await emit("subscribed", id)
            async for event in events:
                await emit(type(event).__name__, msgspec.to_builtins(event))

    return EventStream(produce)
