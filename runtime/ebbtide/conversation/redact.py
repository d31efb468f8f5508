"""`redact`: takes a text out of the log, and makes all that was derived from the log afresh.

Previews, the digest and the checkpoint hold clipped and reworded pieces, which no search would find. Like a
rewind, it starts an epoch: a summary or a reply that was under way may quote the text, and is never stored.
"""

from collections.abc import Iterator

from msgspec import structs

from ebbtide_actors.compactor.checkpoint.rebuild import digest_of_log
from ebbtide_actors.compactor.planning import plan
from ebbtide_actors.kernel.threads import paced
from ebbtide_actors.model import previews
from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import OWN_TEXT, Call, Entry, Shown
from ebbtide_actors.model.metadata import OWN, Update, merged
from ebbtide_actors.model.reasoning import edited
from ebbtide_actors.model.view import Answer, Snapshot, Step, Summary, pin_tokens
from ebbtide_actors.transcript.changes import Change
from ebbtide_actors.transcript.edits import answers

from ..formats.normalize import measured, plain
from ..formats.scrub import Scrubber
from ..recall.log_reader import LogReader
from ..recall.tools import RECALL_NAMES
from .session import Session
from .stored_settings import Settings, decode_settings, encode_settings

_PAGE = 500  # messages


async def redact(session: Session, text: str) -> tuple[Session, int]:
    """The session without the text in its own settings, and how many messages held it."""
    if not isinstance(text, str) or not text.strip():
        raise InvalidMessage("text: must be a string that is not blank")
    text, store = plain(text, "text"), session.supervisor.store
    scrubber, held = Scrubber(text), 0
    settings, metadata = _settings(session.settings, scrubber), _metadata(session.metadata, scrubber)
    session = await session.sessions.open(
        session.name, settings, metadata, summarizer=session.setup.summarizer
    )

    def decide(snapshot: Snapshot) -> Change | None:
        nonlocal held
        redaction = _Redaction(session, snapshot, Scrubber(text))
        change, held = redaction.change() if snapshot.key else None, redaction.held
        return change

    await session.write(decide, off_loop=True)
    await session.in_thread(store.erase)
    return session, held


def _settings(settings: Settings, scrubber: Scrubber) -> Settings:
    return structs.replace(
        settings,
        system=scrubber.message(settings.system),
        resources=scrubber.data(settings.resources),
        tools=scrubber.message(settings.tools),
        options=scrubber.message(settings.options),
    )


def _metadata(metadata: Update, scrubber: Scrubber) -> dict[str, str]:
    """Thoroughly, since a title is often the start of a message."""
    given, thorough = merged({}, metadata), scrubber.thorough()
    own = {key: value for key, value in given.items() if key.startswith(OWN)}
    return own | {scrubber.text(key): thorough.text(value) for key, value in given.items() if key not in own}


class _Redaction:
    """One pass over a conversation. It blocks."""

    def __init__(self, session: Session, snapshot: Snapshot, scrubber: Scrubber) -> None:
        self._session, self._setup, self._snapshot, self._scrubber = (
            session,
            session.setup,
            snapshot,
            scrubber,
        )
        self._log = LogReader(session.supervisor.store, snapshot, session.setup)
        self._replaced: dict[int, Entry] = {}
        self._recalls: list[Call] = []  # their answers quote the log in snippets and pages
        self.held = 0

    def change(self) -> Change | None:
        """None if the text is nowhere."""
        seen, scrubber, setup = self._snapshot, self._scrubber, self._setup
        for start in range(0, seen.length, _PAGE):
            for entry in paced(self._log.entries(start, start + _PAGE)):
                self._revise(entry)
        pins = {scrubber.text(key): scrubber.text(pin.text) for key, pin in seen.pins.items()}
        view = structs.replace(
            seen,
            steps=tuple(map(self._step, seen.steps)),
            pins={key: Shown(text, pin_tokens(key, text, setup.count)) for key, text in pins.items()},
            summary=seen.summary and self._summary(seen.summary),
            superseded=tuple(map(self._summary, seen.superseded)),
            deferred=tuple(
                structs.replace(c, arguments=scrubber.arguments(c.arguments)) for c in seen.deferred
            ),
            metadata=_metadata(seen.metadata, scrubber),
        )
        stored = self._log.store.read(lambda reading: reading.document(seen.key, "settings")) or b""
        settings = _settings(decode_settings(stored), scrubber)
        if view == seen and not self._replaced and settings == decode_settings(stored):
            return None
        # Sealed reasoning may hold the text, and the model can read it.
        steps = [step.changed(stripped=True) if step.has_reasoning else step for step in view.steps]
        view = self._with_new_checkpoint(edited(view.cut_at(0), steps, setup))
        replaced = list(self._replaced.values())
        return Change(
            rewrite=view, replaced=replaced, metadata=view.metadata, settings=encode_settings(settings)
        )

    def _revise(self, old: Entry) -> None:
        self._recalls += [call for call in old.message.calls if call.name in RECALL_NAMES]
        is_recalled = any(answers(result, call) for result in old.message.results for call in self._recalls)
        scrubber = self._scrubber.thorough() if is_recalled and self.held else self._scrubber
        wire, stamp = scrubber.message(old.message.wire), old.stamp
        stamp = structs.replace(stamp, metadata=stamp.metadata and _metadata(stamp.metadata, self._scrubber))
        holds = wire != old.message.wire
        self.held += holds
        if self.held and old.message.reasoning is not None:
            stamp = structs.replace(stamp, stale=True)
        if not holds and stamp == old.stamp:
            return
        message, size = self._setup.wire.parse(wire, stamp.format), measured(wire, "message")[1]
        new = self._replaced[old.index] = Entry(old.index, old.revision, stamp, message, size)
        new.counts = self._setup.wire.count(message, stamp.sampled)
        if holds:
            slots = range(OWN_TEXT, len(message.results))
            self._scrubber.handles |= {old.handle(slot): new.handle(slot) for slot in slots}
            shown = {slot: self._preview(new, slot, was) for slot, was in (stamp.previews or {}).items()}
            new.stamp = structs.replace(stamp, previews=shown or None, redacted=True)

    def _preview(self, entry: Entry, slot: int, old: Shown) -> Shown:
        tokens = max(old.tokens, previews.SMALLEST)
        return previews.preview(entry, slot, tokens, self._setup, previews.pointer_for(self._setup))

    def _step(self, step: Step) -> Step:
        entries = tuple(self._replaced.get(entry.index, entry) for entry in step.entries)
        answered, shown = tuple(map(self._answer, step.answers)), step.shown
        if shown and entries != step.entries and any(entry.stamp.redacted for entry in entries):
            longest = max(entries, key=lambda entry: entry.size)
            shown = self._preview(longest, OWN_TEXT, shown)
        elif shown and (text := self._scrubber.text(shown.text)) != shown.text:
            shown = Shown(text, self._setup.count(text))
        is_same = (entries, answered, shown) == (step.entries, step.answers, step.shown)
        return step if is_same else step.changed(entries=entries, answers=answered, shown=shown)

    def _answer(self, answer: Answer) -> Answer:
        if not answer.entry or not (entry := self._replaced.get(answer.entry.index)):
            return answer
        return Answer(
            answer.call, entry, answer.slot, answer.shown and self._preview(entry, answer.slot, answer.shown)
        )

    def _summary(self, summary: Summary) -> Summary:
        return structs.replace(summary, text=self._scrubber.thorough().text(summary.text))

    def _with_new_checkpoint(self, view: Snapshot) -> Snapshot:
        written = [at for at, step in enumerate(view.steps) if step.kind in ("checkpoint", "evidence")]
        if not view.digest:
            return view

        def page(start: int, stop: int) -> Iterator[Entry]:
            return (self._replaced.get(entry.index, entry) for entry in self._log.entries(start, stop))

        view = structs.replace(view, digest=digest_of_log(view, self._setup, page))
        if not written:
            return view
        cut = next(
            (at for at in range(written[-1], len(view.steps)) if not view.steps[at].digested), len(view.steps)
        )
        draft = plan.begin(view, self._setup, self._session.supervisor.clock())
        compacted = plan.apply(view, self._setup, plan.propose(structs.replace(draft, cut=cut)))
        assert compacted
        return structs.replace(compacted, compactions=view.compactions)
