"""The handle through which an application uses one conversation."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from ebbtide_actors.compactor.checkpoint import digest, evidence
from ebbtide_actors.compactor.checkpoint.evidence import Evidence
from ebbtide_actors.kernel.leases import TURN
from ebbtide_actors.messages import Compact, CompressionResult
from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Json, Origin, Shown
from ebbtide_actors.model.metadata import merged
from ebbtide_actors.model.origin import checked_origin
from ebbtide_actors.model.view import FRAMING, pin_text
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.commands import Fork

from ..assembler.convert import history_in
from ..formats.normalize import checked_id, checked_metadata, plain
from ..recall.answers import answer
from ..recall.search import Hit
from . import pages
from .append import admit, append, append_result
from .complete import complete, complete_stream
from .pages import Entry
from .recover import recover
from .redact import redact
from .reply import Reply, ToolCall, record, to_tool_call
from .request import Request, assemble, receipt_of, with_options
from .rewind import rewind
from .session import Session
from .status import Status, status_of
from .stream import Stream
from .sync import sync

E = TypeVar("E")


class Conversation:
    """A handle on one conversation, from `Runtime.conversation`, `Runtime.get` or `fork`.

    It holds settings and no state, so any number of handles and tasks may share a conversation.

    Every call raises `StoreError` if the store fails, and `Error` if the runtime is closed or belongs to
    another event loop. A write raises `Conflict` if other workers keep overtaking it. A cancelled read has
    no effect. A cancelled write is done or not done, never half: once accepted, it runs to its end.

    Attributes:
        id: The conversation's id.
    """

    def __init__(self, session: Session) -> None:
        self.id, self._unchecked = session.name, session

    @property
    def _session(self) -> Session:
        self._unchecked.supervisor.check_caller()
        return self._unchecked

    def __repr__(self) -> str:
        setup = self._unchecked.setup
        return f"Conversation({self.id!r}, format={setup.format!r}, model={setup.model!r})"

    async def append(
        self,
        *messages: Any,
        key: str | None = None,
        origin: Origin | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> list[int]:
        """Stores all of the messages or none, and returns their indices.

        Args:
            messages: Dicts or SDK objects, in the conversation's format.
            key: Makes a retry safe: with a key that was used before, nothing is stored and the earlier
                indices are returned.
            origin: Who wrote the text under the user role: "person" or "application". A compaction keeps a
                person's words first. Without it, that is inferred.
            metadata: Strings to keep with each of the messages, for `entries`. No model sees them.

        Raises:
            InvalidMessage: A message or another argument is malformed, or a result answers no call.
            LimitExceeded: A message, the key or the metadata is too large.

        If cancelled, the messages may have been stored; a retry with the same `key` tells.
        """
        session, key = self._session, None if key is None else checked_id(key, "key")
        origin, kept = (
            checked_origin(origin),
            merged({}, checked_metadata(metadata)) if metadata is not None else None,
        )
        written = await append(session, await admit(session, messages), key, origin=origin, metadata=kept)
        return list(written.indices)

    async def tool_result(self, call_id: str, content: Any, *, is_error: bool = False) -> int:
        """Appends the result of one call, and returns its index.

        Args:
            call_id: The `id` of the call. Results may come in any order.
            content: Text, the format's content blocks, or any other JSON value.
            is_error: Tells the model that the call failed.

        Raises:
            InvalidMessage: There is no such call, or `content` is not JSON.
            LimitExceeded: `content` is too large.

        If cancelled, call it again: repeating a result changes nothing.
        """
        return await append_result(self._session, call_id, content, is_error)

    async def sync(self, messages: Sequence[Any], *, rewind: bool = False) -> list[int]:
        """Appends what is new in the caller's own list, and returns those indices.

        Args:
            messages: The whole history.
            rewind: Where the list differs from the log, cut the log there and follow the list.

        Raises:
            Conflict: The list differs from the log, and `rewind` is false.
            InvalidMessage: As for `append`.

        If cancelled, call it again with the same list.
        """
        return await sync(self._session, messages, rewind)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """With `async with`: one holder at a time, across processes. Others queue, with no deadline.

        Raises:
            Error: This task holds the turn already.

        Cancelling the wait or the block gives the turn up.
        """
        async with self._session.supervisor.leases.hold(self.id, TURN):
            yield

    async def complete(
        self, client: Any, *, context: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Reply:
        """One model call: makes the request, sends it, tries again if that can help, and records the reply.

        Args:
            client: An async Anthropic, OpenAI or Gemini client, or an async callable that takes `**params`.
            context: As for `request`.
            options: As for `request`.

        Raises:
            TypeError: `client` is not async, or does not speak this format.

        It raises as `request` and `record` do, and passes on any error of the client's that it cannot cure.
        If cancelled, the reply may have been stored.
        """
        return await complete(self._session, client, context, options)

    def complete_stream(
        self, client: Any, *, context: str | None = None, options: Mapping[str, Any] | None = None
    ) -> AbstractAsyncContextManager[Stream[Any]]:
        """The streamed form of `complete`, with the same `client`, `context` and `options`.

        Use it with `async with`: iterate over the SDK's events, then read `.reply`. It ends as `stream` does.
        """
        return complete_stream(self._session, client, context, options)

    async def request(
        self, *, stream: bool = False, context: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Request:
        """The next request: valid, and under the limit. It never waits for a model.

        Args:
            stream: Adds what a streamed call with usage needs.
            context: Changing text, such as the time. It goes at the tail, and stays in the view.
            options: Override the handle's, for this request.

        Raises:
            WindowTooSmall: Something that compaction may not touch does not fit.
            InvalidMessage: There is nothing to send, not even a system prompt, or an argument is malformed.

        If cancelled, `context` may have been added, open calls closed, and a compaction applied.
        """
        return await assemble(await with_options(self._session, options), stream, context)

    async def record(self, request: Request, response: Any) -> Reply:
        """Stores a reply and its usage, and answers its calls of the recall tools.

        Args:
            request: What `request` gave for this model call.
            response: The provider's response, as a dict or the SDK's object.

        Raises:
            Conflict: Another reply is stored for this point, or the conversation was rewound or deleted.
            InvalidMessage: `response` is malformed, or is an error.

        If cancelled, call it again: repeating it changes nothing.
        """
        wire = receipt_of(request, self._session).session.wire
        return await record(self._session, request, wire.read_response(response))

    def stream(self, request: Request, events: AsyncIterable[E]) -> Stream[E]:
        """The streamed form of `record`. Use it with `async with`: iterate, then read `.reply`.

        Args:
            request: What `request` gave for this model call.
            events: The provider's stream.

        It raises as `record` does. If the block is cancelled, the text so far is stored.
        """
        return Stream(self._unchecked, request, events)

    async def recover(self, request: Request, error: Any) -> bool:
        """True if a retry is worth it: the next request is made smaller, or mended.

        Args:
            request: The request that was refused.
            error: The SDK's exception, an error body, or `stream.error`.

        Raises:
            Conflict: The conversation was deleted since.

        If cancelled, the lesson may have been learned.
        """
        return await recover(self._session, request, error)

    async def pending_calls(self) -> list[ToolCall]:
        """The calls that have no result yet, deferred ones included. It only reads."""
        return [to_tool_call(call) for call in (await self._session.read()).pending_calls() if not call.void]

    async def defer(self, call_id: str) -> None:
        """Has requests show the call `call_id` as not run yet, rather than interrupted.

        Raises:
            InvalidMessage: That call is not pending.

        If cancelled, call it again: repeating it changes nothing.
        """
        await self._session.write(lambda snapshot: changes.defer(snapshot, call_id))

    async def pin(self, key: str, text: str) -> None:
        """Puts `text` in every request, word for word, in place of any pin with the same `key`.

        Raises:
            InvalidMessage: `key` or `text` is no string.
            LimitExceeded: One of them is too large.

        If cancelled, call it again: repeating it changes nothing.
        """
        session, key = self._session, checked_id(key, "key")
        if not isinstance(text, str):
            raise InvalidMessage("text: must be a string")
        text = plain(text, "text")
        pin = Shown(text, await session.count(pin_text(key, text)) + FRAMING)
        await session.write(lambda view: changes.repin(view, session.setup, key, pin))

    async def unpin(self, key: str) -> None:
        """Removes the pin with this `key`, if there is one. If cancelled, call it again."""
        await self._session.write(lambda view: changes.repin(view, self._unchecked.setup, key, None))

    async def history(self, start: int = 0, stop: int | None = None) -> list[Json]:
        """The messages as they came, in order of arrival. Another format's are converted. It only reads.

        `start` and `stop` slice the log as they would a list, so `history(-50)` gives the latest 50.
        """
        return await pages.history(self._session, start, stop)

    async def entries(self, start: int = 0, stop: int | None = None) -> list[Entry]:
        """The originals from `start` to `stop`, as for `history`, with their times and metadata."""
        return await pages.entries(self._session, start, stop)

    async def export(self) -> Json:
        """The history with its times and settings, as `ebbtide replay` reads it. It only reads.

        Raises:
            Conflict: The conversation was rewound or deleted during the read.
        """
        session = self._session
        log = await session.log()
        pairs = await session.in_thread(lambda: list(history_in(session.wire.format, log.entries())))
        stored = msgspec.json.decode(session.setup.settings)
        return {
            **{key: stored[key] for key in ("format", "model", "system", "tools", "resources", "options")},
            "window": session.setup.window,
            "messages": [message for _, message in pairs],
            "times": [entry.stamp.at for entry, _ in pairs],
        }

    async def read(self, handle: str) -> str:
        """The whole text behind `handle`, which starts with `trh_`. It only reads.

        Raises:
            UnknownHandle: It names nothing in this conversation.
        """
        return await self._session.in_thread((await self._session.log()).read, handle)

    async def search(self, query: str, limit: int = 10) -> list[Hit]:
        """The best `limit` messages for `query`, which is plain text, from the whole log.

        Raises:
            TypeError: `query` is no string, or `limit` no whole number.

        It first brings the search index up to date. That goes on if the call is cancelled.
        """
        if not isinstance(query, str) or not isinstance(limit, int):
            raise TypeError("search takes a string and a whole number")
        return await self._session.look_up((await self._session.log()).search, plain(query, "query"), limit)

    async def recall(self, name: str, arguments: Any) -> str:
        """Answers a call of the recall tool `name`. `arguments` is an object, or its JSON text.

        A bad name or bad arguments give an answer that says so, not an exception. It only reads.
        """
        return (await self._session.look_up(answer, await self._session.log(), name, arguments))[0]

    async def evidence(self) -> list[Evidence]:
        """Snippets of the latest reads, newest first. It only reads."""
        snapshot, policy = await self._session.read(), self._unchecked.setup.policy
        return await self._session.in_thread(
            lambda: evidence.collect(digest.decode(snapshot.digest).reads, snapshot.steps, policy)
        )

    async def compact(self, focus: str | None = None) -> CompressionResult:
        """Compacts now. Unlike a request, this waits for the summariser, and goes on without it if it fails.

        Args:
            focus: What the summary should give most room to.

        If cancelled, the compaction goes on in the background.
        """
        demand = Compact(self._session, await self._session.read(), "manual", plain(focus, "focus"))
        return await self._session.supervisor.compactor.ask(demand)

    async def settle(self) -> None:
        """Waits until this conversation has no background work. Cancelling it stops none of that work."""
        await self._session.settle()

    async def status(self) -> Status:
        """Where the conversation stands under this handle's settings. It only reads."""
        return status_of(await self._session.read(), self._unchecked.setup)

    async def rewind(self, length: int) -> None:
        """Deletes the messages from index `length` on.

        Raises:
            ValueError: `length` is not between 0 and the number of messages.

        If cancelled, it may have been done.
        """
        await rewind(self._session, length)

    async def clear(self) -> None:
        """Deletes every message. Pins and settings stay. If cancelled, it may have been done."""
        await self.rewind(0)

    async def redact(self, text: str) -> int:
        """Replaces `text` wherever the conversation holds it, and returns how many messages did.

        Indices stay. On SQLite it ends with a rewrite of the file, for which other writes wait.

        Raises:
            InvalidMessage: `text` is no string, or is blank.

        If cancelled, call it again.
        """
        self._unchecked, changed = await redact(self._session, text)
        return changed

    async def fork(self, new_id: str, length: int | None = None) -> "Conversation":
        """A copy under `new_id`, with the first `length` messages or all of them.

        Raises:
            Conflict: The id is taken, or this conversation was deleted.
            ValueError: `length` is not between 0 and the number of messages.

        If cancelled, the copy may exist, and is then whole.
        """
        await self._session.supervisor.command(Fork(self._session, checked_id(new_id, "new_id"), length))
        return Conversation(structs.replace(self._unchecked, name=new_id))
