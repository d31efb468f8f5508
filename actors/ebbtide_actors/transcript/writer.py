"""Carries out one change: commits it, and meanwhile counts its messages and builds the next snapshot."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from msgspec import structs

from ..kernel.threads import Batches, T, Workers, attempt
from ..model.errors import Conflict
from ..model.metadata import shown
from ..model.setup import Setup
from ..model.view import Snapshot
from ..ports import Base, Commit, Head, Outcome, Store, hash_settings
from . import codec, trail
from .changes import Change
from .edits import advance
from .records import Loaded, count_entries

# The next state; an earlier write's indices, for a repeated append key; or None if another worker came first.
Result = Loaded | range | Exception | None

_REBASE_AFTER = 16  # writes, or more where the base is large
_DIGEST_BYTES = 2_000  # that put it off by one more write
_COUNT_INLINE, _COUNT_INLINE_ALONE, _COUNT_APART = 400, 3_000, 200_000  # characters
_MANY_ENTRIES = 100


class Writer:
    def __init__(self, store: Store, workers: Workers) -> None:
        self._bulk = workers.bulk
        self._commits = Batches[Commit, Outcome](workers.writer, store.commit, 48)
        self._counts = Batches[Callable[[], Snapshot], Snapshot | Exception](workers.counter, _each, 8)
        self._chance = Random()  # its own, since applications seed the shared one

    def write(self, loaded: Loaded, change: Change, setup: Setup, done: Callable[[Result], None]) -> None:
        snapshot, head, revision = loaded.snapshot, loaded.head, loaded.head.revision + 1
        base = rewrite = change.rewrite and structs.replace(change.rewrite, revision=revision)
        bulk = len(snapshot.steps) // 8 + len(snapshot.digest) // _DIGEST_BYTES
        overdue = revision - head.base_revision > max(_REBASE_AFTER, bulk)
        if not base and (revision == 1 or overdue):
            base = snapshot  # not the next one, whose messages are still being counted
        commit = Commit(
            key=head.key,
            revision=revision,
            earlier_trail=head.trail,
            trail=trail.extended(head.trail, self._chance),
            rows=[codec.to_row(entry, head.format) for entry in change.entries],
            replaced=[codec.to_row(entry, head.format) for entry in change.replaced],
            edits=codec.encode_edits(change.edits) if change.edits else None,
            base=Base(base.revision, partial(codec.encode_base, base, setup.tokenizer)) if base else None,
            truncate=base.length - len(change.entries) if base and base.epoch != snapshot.epoch else None,
            append_key=change.append_key,
            settings=change.settings,
            metadata=change.metadata,
            fence=change.fence,
            is_activity=change.settings is None or change.metadata is not None,
            is_labelled=bool(head.metadata and shown(head.metadata)),
        )
        head = structs.replace(
            head,
            revision=revision,
            trail=commit.trail,
            base_revision=base.revision if base else head.base_revision,
            settings_hash=hash_settings(change.settings) if change.settings else head.settings_hash,
            metadata=head.metadata if change.metadata is None else change.metadata,
        )
        uncounted = [entry for entry in change.entries if not hasattr(entry, "counts")]
        outcomes: list[Outcome | Exception] = []
        built: list[Snapshot | Exception] = []

        def build() -> Snapshot:
            count_entries(uncounted, setup.wire)
            advanced = rewrite or advance(snapshot, revision, change.entries, change.edits)
            return structs.replace(advanced, trail=commit.trail, metadata=head.metadata)

        def join(place: list[T], value: T) -> None:  # the later of the two wakes the actor
            place.append(value)
            if outcomes and built:
                done(_result(outcomes[0], built[0], head))

        size = sum(entry.size // (4 if entry.stamp.sampled else 1) for entry in uncounted)
        # Alone, the loop would only wait for the disk; in company, its time is what is scarce.
        inline = size <= (_COUNT_INLINE if self._commits.is_busy else _COUNT_INLINE_ALONE)
        self._commits.add(commit, partial(join, outcomes))
        has_files = any(entry.message.has_media for entry in uncounted)  # a small one may unpack to a lot
        if has_files or size > _COUNT_APART or len(change.entries) > _MANY_ENTRIES:
            self._bulk.start(build, partial(join, built))
        elif inline:
            join(built, attempt(build))
        else:
            self._counts.add(build, partial(join, built))


def _result(outcome: Outcome | Exception, built: Snapshot | Exception, head: Head) -> Result:
    if not isinstance(outcome, str):
        return outcome
    if outcome == "written":
        return built if isinstance(built, Exception) else Loaded(built, head)
    return Conflict("the lease has passed to another worker") if outcome == "fenced" else None


def _each(jobs: Sequence[Callable[[], Snapshot]]) -> list[Snapshot | Exception]:
    return [attempt(job) for job in jobs]
