"""Gives a conversation from store format 1 a digest of today's kind, by reading its log again."""

from msgspec import structs

from ...model.message import Counts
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
    # The checkpoint does not speak for what is still in the view.
    held = {e.index for step in snapshot.steps if not step.digested for e in step.entries}
    digest, view = Digest(), Snapshot()
    for start in range(opening_length(snapshot.steps), snapshot.folded, _PAGE):
        stop, builder = min(start + _PAGE, snapshot.folded), Builder(view)
        for row in store.read(lambda reading: reading.rows(snapshot.key, start, stop)):  # noqa: B023
            entry = to_entry(row, setup.wire, snapshot.format)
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
    return structs.replace(snapshot, digest=encode(digest))
