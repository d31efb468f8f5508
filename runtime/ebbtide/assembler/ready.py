"""Makes a view fit to be sent."""

from ebbtide_actors.budget.rules import require_room
from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Shown
from ebbtide_actors.model.setup import Setup
from ebbtide_actors.model.view import Snapshot, opening_length
from ebbtide_actors.transcript import changes
from ebbtide_actors.transcript.changes import Change
from ebbtide_actors.transcript.edits import CloseCalls, Edit, Note, advance

from .turns import CONTINUE, OPENER
from .wire import Wire, awaiting_server


def make_ready(
    setup: Setup, wire: Wire, note: Shown | None, again: bool, snapshot: Snapshot
) -> Change | None:
    """What the view needs before it is sent. Being stored, it holds for later requests.

    It is one write, or two handles with different settings could undo each other's for ever.
    """
    require_room(snapshot, setup, note.tokens if note and not again else 0)
    view = changes.refitted(snapshot, setup)
    edits: list[Edit] = [CloseCalls()] if view.unanswered else []
    # After a compaction, the note needs adding again only if others' messages pushed it out.
    if note and awaiting_server(view):  # text would end the provider's own tool run
        note = None
    if note and not any(step.shown == note for step in view.steps[0 if again else -1 :]):
        edits.append(Note(note))
    elif nudge := _nudge(view, setup, wire):
        edits.append(Note(Shown(nudge, 6)))
    if view is not snapshot:
        return Change(rewrite=advance(view, snapshot.revision + 1, (), edits))
    return Change(edits=edits) if edits else None


def _nudge(snapshot: Snapshot, setup: Setup, wire: Wire) -> str | None:
    """A user message to end on, where the provider needs one."""
    steps = snapshot.steps
    if opening_length(steps) == len(steps):
        if not (steps or snapshot.pins or wire.system or wire.target.resources):
            raise InvalidMessage("messages: the conversation is empty; append a message first")
        return OPENER
    last = steps[-1]
    if last.kind != "reply" or last.calls or last.flat:
        return None
    entry = last.entries[-1]
    if entry.stamp.format != setup.format or (len(steps) > 1 and wire.format.must_lead(entry.message)):
        return CONTINUE
    if entry.stamp.paused or entry.message.open_uses:
        return None
    is_prefill = entry.stamp.after is None and wire.target.taught(snapshot).demands.prefill
    if wire.format.user_first:
        text = entry.message.text
        is_prefill = is_prefill and not setup.needs_reasoning and bool(text) and not text[-1].isspace()
    return None if is_prefill else CONTINUE
