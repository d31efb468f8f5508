"""Reads one conversation's log as of a snapshot. Every method blocks, so it runs off the loop."""

from msgspec import Struct, structs

from ebbtide_actors.model.errors import Conflict, InvalidMessage, UnknownHandle
from ebbtide_actors.model.message import Call, Entry, Json, Result, index_in_handle
from ebbtide_actors.model.setup import Setup
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.ports import Row
from ebbtide_actors.transcript.changes import UnknownCall
from ebbtide_actors.transcript.codec import to_entry
from ebbtide_actors.transcript.edits import answers

from ..formats import FORMATS
from ..stores import SqlStore
from .search import Hit, search
from .tools import HITS_HEADING, RECALL_NAMES


def searchable_text(format: str, message: Json) -> str:
    """All that was said, less the model's own searches, each of which would find the one before."""
    read = FORMATS[format].parse(message)
    calls = tuple(call for call in read.calls if call.name not in RECALL_NAMES)
    results = tuple(result for result in read.results if not result.text.startswith(HITS_HEADING))
    return structs.replace(read, calls=calls, results=results).searchable_text()


class LogReader(Struct, frozen=True):
    store: SqlStore
    snapshot: Snapshot
    setup: Setup

    def rows(self, start: int = 0, stop: int | None = None) -> list[Row]:
        stop = self.snapshot.length if stop is None else min(stop, self.snapshot.length)
        rows = self.store.read(lambda reading: reading.rows(self.snapshot.key, start, stop))
        if len(rows) < stop - start:
            raise Conflict("the conversation was rewound or deleted while it was being read")
        return rows

    def entries(self, start: int = 0, stop: int | None = None) -> list[Entry]:
        return [to_entry(row, self.setup.wire, self.snapshot.format) for row in self.rows(start, stop)]

    def read(self, handle: str) -> str:
        index = index_in_handle(handle) if isinstance(handle, str) else None
        for entry in self.entries(index, index + 1) if index is not None else ():
            if (text := entry.text_by_handle(handle)) is not None:
                return text
        raise UnknownHandle(f"this conversation has no result with the handle {str(handle)[:40]!r}")

    def search(self, query: str, limit: int) -> list[Hit]:
        return search(self.store, self.snapshot.key, self.snapshot.format, searchable_text, query, limit)

    def folded_call(self, unknown: UnknownCall, first: int, before: int | None = None) -> Call:
        """The call that the view lacks, or `InvalidMessage`. The caller counts its messages from `first`."""
        if call := self.find_call(unknown.result, before):
            return call
        raise InvalidMessage(str(UnknownCall(first + unknown.position, unknown.result))) from None

    def find_call(self, result: Result, before: int | None = None) -> Call | None:
        """For a result that comes after its call has been folded."""
        needle = result.name or result.call_id
        rows = self.store.find(self.snapshot.key, needle)
        prefix, _, position = result.call_id.rpartition("_")
        if (index := prefix.removeprefix("call_")).isdecimal() and position.isdecimal() and len(index) < 10:
            rows += self.rows(int(index), int(index) + 1)  # an id of ours says where its call is
        rows = [row for row in rows if before is None or row.index < before]
        calls = (
            call
            for row in rows
            for call in to_entry(row, self.setup.wire, self.snapshot.format).message.calls
        )
        return next((call for call in calls if answers(result, call)), None)
