"""ebbtide from code with no event loop: one runtime for the process, on a thread of its own.

    flask --app docs/examples/blocking run
    curl localhost:5000/chats/demo -d text=Hello

`run` serves a Django view or a Celery task just as well.
"""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal
from fake_provider import MODEL, openai_client
from flask import Flask, request

import ebbtide

T = TypeVar("T")

_lock = threading.Lock()
_opened: dict[int, tuple[Any, ...]] = {}  # by process, since a forked worker needs its own


def run(work: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Calls `work(runtime, client, *args)` on the runtime's thread, from any other, and waits for it."""
    with _lock:
        if os.getpid() not in _opened:
            _opened[os.getpid()] = _open()
    portal, runtime, client = _opened[os.getpid()]
    return portal.call(work, runtime, client, *args)


def _open() -> tuple[Any, ...]:
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())
        resources = ebbtide.Runtime(os.environ.get("STORE", "chats.db")), openai_client()
        entered = [stack.enter_context(portal.wrap_async_context_manager(item)) for item in resources]
        owner, close = os.getpid(), stack.pop_all().close
    atexit.register(lambda: os.getpid() == owner and close())
    return portal, *entered


async def answer(runtime: ebbtide.Runtime, client: Any, chat_id: str, text: str) -> str:
    chat = await runtime.conversation(chat_id, format="openai-chat", model=MODEL)
    async with chat.turn():
        await chat.append({"role": "user", "content": text})
        return (await chat.complete(client)).text


app = Flask(__name__)


@app.errorhandler(ebbtide.InvalidMessage)
@app.errorhandler(ebbtide.LimitExceeded)
def refuse(error: Exception) -> tuple[dict[str, str], int]:
    return {"error": str(error)}, 422


@app.post("/chats/<chat_id>")
def post_message(chat_id: str) -> dict[str, str]:
    return {"text": run(answer, chat_id, request.form["text"])}
