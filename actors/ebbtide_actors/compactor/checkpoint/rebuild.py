"""Makes a digest afresh by reading the log again: after a redaction, and for store format 1."""

from collections.abc import Callable, Iterable

from msgspec import structs

from ...model.message import Counts, Entry
from ...model.setup import Setup
from ...model.view import Snapshot, opening_length
from ...ports import Store
from ...transcript.codec import to_entry
from ...transcript.edits import Builder, CloseCalls
from . import working_set
from .absorb import absorb
from .digest import Digest, encode, is_outdated
from .retention import forget

_PAGE = 500  # messages, so that memory stays level


def with_current_digest(snapshot: Snapshot, setup: Setup, store: Store) -> Snapshot:
    if not is_outdated(snapshot.digest):
        return snapshot

    def page(start: int, stop: int) -> Iterable[Entry]:
        rows = store.read(lambda reading: reading.rows(snapshot.key, start, stop))
        return (to_entry(row, setup.wire, snapshot.format) for row in rows)

    return structs.replace(snapshot, digest=digest_of_log(snapshot, setup, page))


def digest_of_log(snapshot: Snapshot, setup: Setup, page: Callable[[int, int], Iterable[Entry]]) -> bytes:
    # The checkpoint does not speak for what is still in the view.
    held = {e.index for step in snapshot.steps if not step.digested for e in step.entries}
    digest, view = Digest(), Snapshot()
    for start in range(opening_length(snapshot.steps), snapshot.folded, _PAGE):
        stop, builder = min(start + _PAGE, snapshot.folded), Builder(view)
        for entry in page(start, stop):
            if not hasattr(entry, "counts"):
                entry.counts = Counts(0, 0, (0,) * len(entry.message.results))
            builder.add(entry)
        if stop == snapshot.folded:
            builder.edit(CloseCalls(), 0)
        steps = builder.finish(0).steps
        # The last steps wait for the next page, which may hold their results.
        done = len(steps) if stop == snapshot.folded else max(0, len(steps) - 8)
        folded = [step for step in steps[:done] if not any(entry.index in held for entry in step.entries)]
        absorb(digest, folded, setup.policy)
        forget(digest, setup.budget // 3)
        working_set.choose(digest, working_set.Demand(digest, ()), setup.budget // 3)
        view = view.with_steps(steps[done:])
    digest.upto = snapshot.folded
    return encode(digest)
