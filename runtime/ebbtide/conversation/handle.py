"""The handle through which an application uses one conversation."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from ebbtide_actors.compactor.checkpoint import digest, evidence
from ebbtide_actors.compactor.checkpoint.evidence import Evidence
from ebbtide_actors.compactor.planning.plan import CompressionResult
from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Json, Shown
from ebbtide_actors.model.usage import Meter
from ebbtide_actors.model.view import FRAMING, pin_text
from ebbtide_actors.ports import Setup
from ebbtide_actors.transcript import changes, codec

from ..assembler.request import Request, assemble, counted, wire_of
from ..formats.normalize import checked_id, plain
from ..recall import answers as recall
from ..recall.search import Hit
from ..supervisor import Host
from . import append as appending
from . import reply as recording
from . import sync as syncing
from .reply import Reply, ToolCall
from .status import Status, status_of
from .stored_settings import Settings
from .stream import Stream

E = TypeVar("E")


class Conversation:
    """Holds settings and no state, so any number of handles and tasks may share a conversation.

    A cancelled call is done or not done, never half.
    """

    def __init__(self, host: Host, id: str, settings: Settings, setup: Setup) -> None:
        self.id = id
        self._owner, self._settings, self._setup = host, settings, setup

    @property
    def _host(self) -> Host:
        self._owner.check_caller()
        self._owner.check_open()
        return self._owner

    def __repr__(self) -> str:
        return f"Conversation({self.id!r}, format={self._setup.format!r}, model={self._setup.model!r})"

    async def append(self, *messages: Any, key: str | None = None) -> list[int]:
        """Stores all of the messages or none, and returns their indices. A repeated `key` changes nothing."""
        key = None if key is None else checked_id(key, "key")
        arrivals = await appending.admit(self._host, self._setup, messages)
        return list((await appending.append(self._host, self.id, self._setup, arrivals, key)).indices)

    async def tool_result(self, call_id: str, content: Any, *, is_error: bool = False) -> int:
        """Appends one result: text, the format's content blocks, or any JSON value. Returns its index."""
        return await appending.append_result(self._host, self.id, self._setup, call_id, content, is_error)

    async def sync(self, messages: Sequence[Any], *, rewind: bool = False) -> list[int]:
        """Appends what is new in the caller's whole list, and returns those indices."""
        return await syncing.sync(self._host, self.id, self._setup, messages, rewind)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """One holder at a time, across processes; others queue. Not reentrant."""
        async with self._host.leases.hold(self.id, "turn"):
            yield

    async def request(
        self, *, stream: bool = False, context: str | None = None, options: Mapping[str, Any] | None = None
    ) -> Request:
        """The next request. `context` goes at its tail; `options` override the handle's for this one."""
        setup = self._setup
        if options:
            format = wire_of(setup).format
            overrides = format.flat_options(plain(options, "options"))
            # The output limit has two names in one format, and only one may be sent.
            replaced = format.output_keys if not overrides.keys().isdisjoint(format.output_keys) else ()
            kept = {key: value for key, value in self._settings.options.items() if key not in replaced}
            settings = structs.replace(self._settings, options=kept | overrides)
            setup = structs.replace(
                (await self._host.setup(settings))[1],
                summarizer=setup.summarizer,
                settings=setup.settings,
                settings_hash=setup.settings_hash,
            )
        return await assemble(self._host, self.id, setup, stream, context)

    async def record(self, request: Request, response: Any) -> Reply:
        """Stores the reply and its usage. Repeating the call changes nothing."""
        read = wire_of(self._setup).read_response(response)
        return await recording.record(self._host, self.id, self._setup, request, read)

    def stream(self, request: Request, events: AsyncIterable[E]) -> Stream[E]:
        """Use with `async with`: iterate for the events, then read `.reply`."""
        return Stream(
            events,
            wire_of(self._setup),
            lambda response: recording.record(self._host, self.id, self._setup, request, response),
        )

    async def recover(self, request: Request, error: Any) -> bool:
        """True if the provider refused `request` as too large; the next one is then smaller."""
        return await recording.recover(self._host, self.id, self._setup, request, error)

    async def pending_calls(self) -> list[ToolCall]:
        snapshot = (await self._host.ask(self.id, self._setup)).snapshot
        return [ToolCall.of(call) for call in snapshot.pending_calls()]

    async def defer(self, call_id: str) -> None:
        """Requests show this call as not run yet, rather than interrupted, until its result comes."""
        await self._host.ask(self.id, self._setup, lambda snapshot: changes.defer(snapshot, call_id))

    async def pin(self, key: str, text: str) -> None:
        """Puts `text` in every request, word for word."""
        checked_id(key, "key")
        if not isinstance(text, str):
            raise InvalidMessage("text: must be a string")
        text = plain(text, "text")
        await self._repin(
            key, Shown(text, await counted(self._host, self._setup, pin_text(key, text)) + FRAMING)
        )

    async def unpin(self, key: str) -> None:
        await self._repin(key, None)

    async def _repin(self, key: str, pin: Shown | None) -> None:
        await self._host.ask(
            self.id, self._setup, lambda view: changes.repin(view, self._setup, key, pin), watched=True
        )

    async def history(self) -> list[Json]:
        """Every message as it came, in order of arrival."""
        archive = await self._host.archive(self.id, self._setup)
        return [row.message for row in await self._host.workers.bulk.run(archive.rows)]

    async def export(self) -> Json:
        """The history with its times and settings, in the form that `ebbtide replay` reads."""
        archive = await self._host.archive(self.id, self._setup)
        entries = await self._host.workers.bulk.run(archive.entries)
        stored = msgspec.json.decode(self._setup.settings)
        return {
            key: stored[key] for key in ("format", "model", "system", "tools", "resources", "options")
        } | {
            "window": self._setup.window,
            "messages": [entry.message.wire for entry in entries],
            "times": [entry.stamp.at for entry in entries],
        }

    async def read(self, handle: str) -> str:
        """The whole text behind a `trh_` handle."""
        archive = await self._host.archive(self.id, self._setup)
        return await self._host.workers.readers.run(archive.read, handle)

    async def search(self, query: str, limit: int = 10) -> list[Hit]:
        if not isinstance(query, str) or not isinstance(limit, int):
            raise TypeError("search takes a string and a whole number")
        archive = await self._host.archive(self.id, self._setup)
        return await self._host.look_up(self.id, archive.search, plain(query, "query"), limit)

    async def recall(self, name: str, arguments: Any) -> str:
        """Answers one call of a recall tool."""
        archive = await self._host.archive(self.id, self._setup)
        return (await self._host.look_up(self.id, recall.answer, archive, name, arguments))[0]

    async def evidence(self) -> list[Evidence]:
        """Snippets of the latest reads, newest first."""
        snapshot = (await self._host.ask(self.id, self._setup)).snapshot
        return await self._host.workers.bulk.run(
            lambda: evidence.collect(digest.decode(snapshot.digest).reads, snapshot.steps, self._setup.policy)
        )

    async def compact(self, focus: str | None = None) -> CompressionResult:
        """Compacts now. Unlike a request, this waits for the summariser."""
        snapshot = (await self._host.ask(self.id, self._setup)).snapshot
        return await self._host.compact(self.id, snapshot, self._setup, "manual", plain(focus, "focus"))

    async def settle(self) -> None:
        """Waits until this conversation has no background work."""
        await self._host.settle(self.id, self._setup)

    async def status(self) -> Status:
        return status_of((await self._host.ask(self.id, self._setup)).snapshot, self._setup)

    async def rewind(self, length: int) -> None:
        """Deletes the messages from index `length` on."""
        await syncing.rewind(self._host, self.id, self._setup, length)

    async def clear(self) -> None:
        """Deletes every message. Pins and settings stay."""
        await self.rewind(0)

    async def fork(self, new_id: str, length: int | None = None) -> "Conversation":
        """A new conversation with the first `length` messages; `Conflict` if the id is taken."""
        host, setup = self._host, self._setup
        checked_id(new_id, "new_id")
        source = (await host.ask(self.id, setup)).snapshot
        copy = (
            source
            if length in (None, source.length)
            else await syncing.shortened(host, source, setup, length or 0)
        )
        copy = structs.replace(copy, meter=Meter(copy.meter.calibration))  # the spend stays with the source
        base = await host.workers.bulk.run(codec.encode_base, copy, setup.tokenizer)
        await host.workers.bulk.run(
            host.store.fork, source.key, source.revision, new_id, copy.length, base, setup.settings
        )
        return Conversation(host, new_id, self._settings, setup)
