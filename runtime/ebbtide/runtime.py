"""The runtime: owns the store, the threads and every task."""

import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import TracebackType
from typing import Any, Self

import anyio
import msgspec
from msgspec import structs

from ebbtide_actors.kernel.threads import Workers
from ebbtide_actors.model.errors import Error, StoreError
from ebbtide_actors.model.events import Event
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.ports import Reading, Summarizer
from ebbtide_actors.telemetry.subscription import Subscription
from ebbtide_actors.transcript.actor import Evict

from .conversation.handle import Conversation
from .conversation.stored_settings import Settings, decode_settings
from .formats.normalize import checked_id
from .recall.log_reader import searchable_text
from .stores import open_store
from .supervisor import Host
from .tokens.text import Tokenizer, load_tokenizer

_DEFAULT_POLICY = Policy()


class Runtime:
    """Use with `async with`, once for the life of the server.

    `memory` is about how many bytes of conversations stay loaded. `max_summaries` bounds concurrent
    summariser calls. With `read_only`, the store is never created or written.
    """

    def __init__(
        self,
        store: str | os.PathLike[str],
        *,
        tokenizer: Tokenizer = "o200k_base",
        summarizer: Summarizer | None = None,
        clock: Callable[[], float] = time.time,
        memory: int = 256 * 1024 * 1024,
        max_summaries: int = 4,
        read_only: bool = False,
    ) -> None:
        if max_summaries < 1:
            raise ValueError("max_summaries must be at least 1")
        self._open_store = partial(open_store, store, searchable_text, read_only=read_only, clock=clock)
        self._tokenizer, self._summarizer, self._clock = tokenizer, summarizer, clock
        self._memory, self._max_summaries = memory, max_summaries
        self._running: Host | None = None
        self._exit = AsyncExitStack()

    @property
    def _host(self) -> Host:
        if self._running is None:
            raise Error("the runtime is not running; use it with `async with`")
        self._running.check_caller()
        return self._running

    async def __aenter__(self) -> Self:
        if self._running:
            raise Error("the runtime is already running")
        async with AsyncExitStack() as stack:
            workers, stores = Workers(), list[Any]()
            stack.push_async_callback(_release, workers, stores)
            tokenizer = await workers.bulk.run(load_tokenizer, self._tokenizer)
            # Noted by the thread itself, so that it is closed even if this call is cancelled meanwhile.
            await workers.bulk.run(lambda: stores.append(self._open_store()))
            host = Host(stores[0], workers, tokenizer, self._clock, self._memory, self._max_summaries)
            host.start(await stack.enter_async_context(anyio.create_task_group()))
            stack.push_async_callback(host.stop)
            self._running, self._exit = host, stack.pop_all()
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._running:
            self._running.check_caller()
        self._running = None
        await self._exit.aclose()  # the task group never sees the caller's exception, so never wraps it

    async def conversation(
        self,
        id: str,
        *,
        format: str,
        model: str,
        provider: str | None = None,
        window: int | None = None,
        options: Mapping[str, Any] | None = None,
        system: Any = None,
        tools: Sequence[Any] = (),
        resources: Mapping[str, str] | None = None,
        policy: Policy = _DEFAULT_POLICY,
        summarizer: Summarizer | None = None,
        recall: bool | None = None,
    ) -> Conversation:
        """Opens or creates a conversation; cheap enough for every HTTP request."""
        settings = Settings(
            format=format,
            model=model,
            provider=None if provider is None else str(provider),  # an SDK's base_url is a URL object
            window=window,
            options=options,
            system=system,
            tools=tools,
            resources=resources,
            policy=policy,
            recall=recall,
        )
        chat, setup = await self._handle(checked_id(id, "id"), settings, summarizer)
        await self._host.ask(id, setup, opens=True)
        return chat

    async def _handle(
        self, id: str, given: Settings, summarizer: Summarizer | None
    ) -> tuple[Conversation, Any]:
        host = self._host
        settings, setup = await host.setup(given)
        if summarizer := summarizer or self._summarizer:
            setup = structs.replace(setup, summarizer=summarizer)
        return Conversation(host, id, settings, setup), setup

    async def get(self, id: str) -> Conversation | None:
        """A stored conversation with its last settings and the runtime's summariser, or None."""
        checked_id(id, "id")

        def look(reading: Reading) -> bytes | None:
            head = reading.head(id)
            return reading.document(head.key, "settings") or b"" if head else None

        stored = await self._host.workers.readers.run(self._host.store.read, look)
        if stored is None:
            return None
        try:
            settings = decode_settings(stored)
        except msgspec.DecodeError:
            raise StoreError("the stored settings are damaged") from None
        return (await self._handle(id, settings, None))[0]

    async def conversations(self) -> list[str]:
        return await self._host.workers.readers.run(self._host.store.names)

    async def delete(self, id: str) -> None:
        """Removes everything stored for a conversation. A write through an old handle starts a new one."""
        host = self._host
        await host.workers.bulk.run(host.store.delete, checked_id(id, "id"))
        host.compactor.cancel_summary(id)
        host.transcript.tell(Evict(id))

    @asynccontextmanager
    async def subscribe(
        self, *event_types: type[Event], conversation: str | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """This process's events. A subscriber that falls behind loses the oldest, and gets `Lagged`."""
        if not all(isinstance(kind, type) and issubclass(kind, Event) for kind in event_types):
            raise TypeError("subscribe takes event classes, such as ebbtide.CompactionApplied")
        telemetry, subscription = self._host.telemetry, Subscription(event_types, conversation)
        telemetry.subscribe(subscription)
        try:
            yield subscription
        finally:
            telemetry.unsubscribe(subscription)


async def _release(workers: Workers, stores: list[Any]) -> None:
    def close_stores() -> None:
        for store in stores:
            store.close()

    with anyio.CancelScope(shield=True):
        await workers.aclose(close_stores)
