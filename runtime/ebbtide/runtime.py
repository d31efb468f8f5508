"""The runtime: owns the store, the threads and every task."""

import math
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any, Self

import anyio
import msgspec
from anyio.lowlevel import EventLoopToken

from ebbtide_actors.kernel.memory import Memory
from ebbtide_actors.kernel.threads import Workers
from ebbtide_actors.model.errors import Error, InvalidMessage, StoreError
from ebbtide_actors.model.events import Event
from ebbtide_actors.model.metadata import merged, shown
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.setup import Summarizer
from ebbtide_actors.ports import Head, Reading
from ebbtide_actors.telemetry.subscription import Subscription
from ebbtide_actors.transcript.commands import Delete, Open

from .conversation.handle import Conversation
from .conversation.session import Sessions
from .conversation.stored_settings import Settings, decode_settings
from .formats.normalize import checked_id, checked_metadata
from .providers.rules import Rules
from .recall.log_reader import searchable_text
from .stores import open_store
from .stores.catalogue import Listing, Query
from .supervisor import Supervisor
from .tokens.text import Tokenizer, load_tokenizer

_DEFAULT_POLICY = Policy()


class Runtime:
    """Owns the store, the threads and the five actors. Use it with `async with`, once for each process.

    Args:
        store: A SQLite path, ":memory:" or a postgresql:// URL.
        tokenizer: A tiktoken encoding, "estimate", or a callable from text to a count.
        summarizer: An async callable that takes a `SummaryJob`, and returns text or a provider's response.
        clock: Dates messages and pauses, in seconds.
        memory: About how many bytes stay loaded.
        max_summaries: How many summariser calls may run at once.
        read_only: Never creates or writes the store.
        retention: Conversations that nobody has written to for this many seconds are deleted.

    Raises:
        StoreError: On entering, if the store cannot be opened; from any call, if it fails.
        Error: From any call, if the runtime is not running, or belongs to another event loop or process.
        ValueError: `tokenizer`, `max_summaries` or `retention` is not valid.

    Leaving the block, by cancellation too, finishes accepted writes, cancels summaries and joins the threads.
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
        retention: float | None = None,
    ) -> None:
        if max_summaries < 1:
            raise ValueError("max_summaries must be at least 1")
        if retention is not None and (read_only or not _is_seconds(retention) or not retention):
            raise ValueError("retention must be a positive number of seconds, on a runtime that may write")
        self._open_store = partial(open_store, store, searchable_text, read_only=read_only, clock=clock)
        self._tokenizer, self._summarizer, self._clock = tokenizer, summarizer, clock
        self._memory, self._max_summaries, self._retention = memory, max_summaries, retention
        self._running: Sessions | None = None
        self._exit = AsyncExitStack()

    @property
    def _sessions(self) -> Sessions:
        if self._running is None:
            raise Error("the runtime is not running; use it with `async with`")
        self._running.supervisor.check_caller()
        return self._running

    def _token(self) -> EventLoopToken:
        """For a call from another thread."""
        if self._running is None:
            raise Error("the runtime is not running; use it with `async with`")
        return self._running.supervisor.token

    async def __aenter__(self) -> Self:
        if self._running:
            raise Error("the runtime is already running")
        async with AsyncExitStack() as stack:
            workers, opened = Workers(), ExitStack()
            stack.push_async_callback(workers.aclose, opened.close)
            tokenizer = await workers.bulk.run(load_tokenizer, self._tokenizer)
            # Noted by the thread itself, so that it is closed even if this call is cancelled meanwhile.
            store = await workers.bulk.run(lambda: opened.enter_context(closing(self._open_store())))
            memory = Memory(self._memory)
            supervisor = Supervisor(store, workers, self._clock, memory, self._max_summaries, self._retention)
            supervisor.start(await stack.enter_async_context(anyio.create_task_group()))
            stack.push_async_callback(supervisor.stop)
            self._running, self._exit = Sessions(supervisor, memory, tokenizer), stack.pop_all()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._running:
            self._running.supervisor.check_caller()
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
        rules: Rules | None = None,
        metadata: Mapping[str, str | None] | None = None,
    ) -> Conversation:
        """Opens or creates a conversation, and stores these settings. Cheap enough for every HTTP request.

        Args:
            id: Any text of up to 512 characters.
            format: "anthropic", "openai-chat", "openai-responses" or "gemini". It may differ between calls.
            model: The model's name, as the provider takes it.
            provider: A name or a base URL. By default the model's name decides.
            window: The context window in tokens. By default the model's.
            options: The SDK's other arguments. Their output limit is reserved out of the window.
            system: The system prompt, in the provider's own shape.
            tools: Tool definitions, in the provider's own shape.
            resources: Names and texts of documents that stand in every request.
            policy: When to compact, and how much to keep.
            summarizer: Overrides the runtime's.
            recall: Whether the model gets the recall tools. By default it does if it has any tools.
            rules: What the server demands, where ebbtide does not know it.
            metadata: Strings, merged into those that are stored; None removes a key. No model sees them.

        Raises:
            ValueError: A setting is not valid, or the window is unknown.
            WindowTooSmall: The output limit leaves no room for input.
            InvalidMessage: `metadata` holds something other than strings.
            LimitExceeded: `metadata` is too large.

        If cancelled, the conversation may have been created.
        """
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
            rules=rules,
        )
        session = await self._sessions.open(
            checked_id(id, "id"),
            settings,
            checked_metadata(metadata),
            summarizer=summarizer or self._summarizer,
        )
        await session.supervisor.command(Open(session))
        return Conversation(session)

    async def get(self, id: str) -> Conversation | None:
        """A handle on the conversation `id`, or None. It only reads.

        The handle has the last stored settings, which hold no credentials, and the runtime's summariser.

        Raises:
            InvalidMessage: `id` is no string, or is empty.
        """
        checked_id(id, "id")

        def look(reading: Reading) -> tuple[Head, bytes] | None:
            head = reading.head(id)
            return (head, reading.document(head.key, "settings") or b"") if head else None

        supervisor = self._sessions.supervisor
        if not (found := await supervisor.workers.readers.run(supervisor.store.read, look)):
            return None
        try:
            settings = decode_settings(found[1])
        except msgspec.DecodeError:
            raise StoreError("the stored settings are damaged") from None
        return Conversation(
            await self._sessions.open(id, settings, found[0].metadata, summarizer=self._summarizer)
        )

    async def find(
        self,
        prefix: str | None = None,
        metadata: Mapping[str, str] | None = None,
        idle_for: float | None = None,
        limit: int = 100,
        after: Listing | None = None,
    ) -> list[Listing]:
        """The conversations that pass every filter, latest activity first. It loads none of them.

        Args:
            prefix: How their ids start, as plain text.
            metadata: Keys and values that theirs must all hold.
            idle_for: The seconds for which nobody has written to them, at least.
            limit: The size of the page.
            after: The last item of the previous page.

        Raises:
            ValueError: An argument is not valid.
        """
        wanted = checked_metadata(metadata)
        if None in wanted.values():  # dropping the filter would list everybody's conversations
            raise InvalidMessage("metadata: a value to find must be a string, not None")
        if not isinstance(prefix, str | None):
            raise InvalidMessage("prefix: must be a string")
        if type(limit) is not int or not 0 <= limit < 1 << 31:
            raise InvalidMessage("limit: must be a whole number, 0 or more")
        if idle_for is not None and not _is_seconds(idle_for):
            raise InvalidMessage("idle_for: must be a number of seconds, 0 or more")
        if not isinstance(after, Listing | None):
            raise InvalidMessage("after: must be the last item of the previous page")
        query = Query(
            prefix=prefix or "",
            metadata=merged({}, wanted),
            idle_since=None if idle_for is None else self._clock() - idle_for,
            after=(after.updated_at, after.id) if after else None,
            limit=limit,
        )
        supervisor = self._sessions.supervisor
        found = await supervisor.workers.readers.run(supervisor.store.listings, query)
        return [msgspec.structs.replace(listing, metadata=shown(listing.metadata)) for listing in found]

    async def conversations(self) -> list[str]:
        """The id of every stored conversation, sorted. It only reads."""
        supervisor = self._sessions.supervisor
        return await supervisor.workers.readers.run(supervisor.store.names)

    async def delete(self, id: str) -> None:
        """Removes everything stored for the conversation `id`, if there is one.

        Old handles then read an empty conversation, and a write through one starts a new one.
        If cancelled, it may have been done.
        """
        await self._sessions.supervisor.command(Delete(checked_id(id, "id")))

    @asynccontextmanager
    async def subscribe(
        self, *event_types: type[Event], conversation: str | None = None
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """With `async with`: this process's events, until the block or the runtime ends.

        A subscriber that falls behind loses the oldest, and gets `Lagged`. Cancelling it affects nobody else.

        Args:
            event_types: The classes wanted; by default all.
            conversation: An id, to hear of that conversation alone.

        Raises:
            TypeError: One of `event_types` is no event class.
        """
        if not all(isinstance(kind, type) and issubclass(kind, Event) for kind in event_types):
            raise TypeError("subscribe takes event classes, such as ebbtide.CompactionApplied")
        with self._sessions.supervisor.telemetry.subscribed(
            Subscription(event_types, conversation)
        ) as events:
            yield events


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
