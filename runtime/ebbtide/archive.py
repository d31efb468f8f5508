"""Reads one conversation's log as of a snapshot. Every method blocks, so it runs off the loop."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from ebbtide_actors.errors import Conflict, InvalidMessage, UnknownHandle
from ebbtide_actors.message import Call, Entry, Json, Result, index_in_handle
from ebbtide_actors.ports import Reading, Row, Setup
from ebbtide_actors.transcript.changes import Arrival, UnknownCall
from ebbtide_actors.transcript.edits import answers
from ebbtide_actors.transcript.records import to_entry
from ebbtide_actors.view import Snapshot

from .formats import FORMATS
from .recall_definitions import HITS_HEADING, RECALL_NAMES
from .search import Hit, search
from .stores import SqlStore

_PAGE = 500


def searchable_text(format: str, message: Json) -> str:
    """All that was said, less the model's own searches, each of which would find the one before."""
    read = FORMATS[format].parse(message)
    calls = tuple(call for call in read.calls if call.name not in RECALL_NAMES)
    results = tuple(result for result in read.results if not result.text.startswith(HITS_HEADING))
    return structs.replace(read, calls=calls, results=results).searchable_text()


class Archive(Struct, frozen=True):
    store: SqlStore
    snapshot: Snapshot
    setup: Setup

    def rows(self, start: int = 0, stop: int | None = None) -> list[Row]:
        key, stop = (
            self.snapshot.key,
            min(self.snapshot.length, self.snapshot.length if stop is None else stop),
        )

        def pages(reading: Reading) -> Iterator[Row]:
            for first in range(start, stop, _PAGE):
                yield from reading.rows(key, first, min(stop, first + _PAGE))

        rows = self.store.read(lambda reading: list(pages(reading)))
        if len(rows) < stop - start:
            raise Conflict("the conversation was rewound or deleted while it was being read")
        return rows

    def entries(self, start: int = 0, stop: int | None = None) -> list[Entry]:
        return [to_entry(row, self.setup.wire) for row in self.rows(start, stop)]

    def read(self, handle: str) -> str:
        index = index_in_handle(handle) if isinstance(handle, str) else None
        for entry in self.entries(index, index + 1) if index is not None else ():
            if (text := entry.text_by_handle(handle)) is not None:
                return text
        raise UnknownHandle(f"this conversation has no result with the handle {str(handle)[:40]!r}")

    def search(self, query: str, limit: int) -> list[Hit]:
        return search(self.store, self.snapshot.key, self.setup.format, searchable_text, query, limit)

    def check_pairs(self, arrivals: Sequence[Arrival], length: int) -> None:
        """Raises unless every result answers a call among `arrivals` or the first `length` messages."""
        calls: list[Call] = []
        for position, arrival in enumerate(arrivals, length):
            calls += arrival.message.calls
            for result in arrival.message.results:
                if not any(answers(result, call) for call in reversed(calls)) and not self.find_call(
                    result, length
                ):
                    raise InvalidMessage(str(UnknownCall(position, result)))

    def find_call(self, result: Result, before: int | None = None) -> Call | None:
        """For a result that comes after its call has been folded."""
        needle = result.name or result.call_id
        rows = self.store.find(self.snapshot.key, needle)
        prefix, _, position = result.call_id.rpartition("_")
        if (index := prefix.removeprefix("call_")).isdecimal() and position.isdecimal() and len(index) < 10:
            rows += self.rows(int(index), int(index) + 1)  # an id of ours says where its call is
        rows = [row for row in rows if before is None or row.index < before]
        calls = (call for row in rows for call in to_entry(row, self.setup.wire).message.calls)
        return next((call for call in calls if answers(result, call)), None)
