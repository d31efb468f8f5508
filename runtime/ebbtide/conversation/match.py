"""Finds how much of a caller's list the log already holds.

A message that a list once carried must come again word for word. A reply that ebbtide recorded need only be
echoed: its reasoning, and the recall steps that led to it, may be missing.
"""

from collections.abc import Iterator, Sequence
from itertools import compress, count, groupby, islice, takewhile
from operator import ne
from typing import Any

from msgspec import Raw, Struct, structs

from ebbtide_actors.model.message import Entry, Message
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript.changes import Arrival

from ..assembler.convert import history_in
from ..recall.log_reader import LogReader
from .meaning import Gist, canonical
from .mirror import Mirror
from .session import Session

_COMPARE_INLINE, _ADMIT_INLINE = 3_000, 16  # messages
_RECENT_STEPS = 8
_BYTES_PER_MESSAGE = 600


class Match(Struct, frozen=True):
    """The first `mirror.items` of a list stand for the first `length` messages of the log."""

    seen: Snapshot
    mirror: Mirror
    revises: bool = False  # the list goes on from the log's last reply, but has changed the request for it

    @property
    def shared(self) -> int:
        return len(self.mirror.items)

    @property
    def length(self) -> int:
        return self.mirror.length

    @property
    def extends(self) -> bool:
        return self.length == self.seen.length

    def beyond_doubt(self) -> "Match":
        """Without the replies that the list may only seem to share. See `Mirror.echoes`."""
        if (at := self.mirror.first_doubt) is None:
            return self
        is_last_reply = next(filter(None, self.mirror.ends[at:])) == self.seen.length
        return Match(self.seen, self.mirror.first(at), revises=is_last_reply)


class _Unit(Struct, frozen=True):
    """What a list must repeat as a whole: a message that was carried, or a recorded reply."""

    stop: int
    messages: list[Message]
    is_recorded: bool = False


async def match(session: Session, messages: list[Any]) -> Match:
    log = await session.log()
    known = _still_valid(session.sessions.mirrors.get(session.name), log.snapshot, session.setup.format)
    unseen = log.snapshot.length - known.length
    is_small = len(known.items) <= _COMPARE_INLINE and unseen <= _ADMIT_INLINE
    if is_small and len(changed := list(islice(_changed(messages, known), _ADMIT_INLINE))) < _ADMIT_INLINE:
        mirror = _agreed(session, messages, known, iter(changed))
        if (rest := _recent(log.snapshot, mirror.length, session.setup.format)) is not None:
            return _remembered(session, _aligned(session, log.snapshot, messages, mirror, rest))

    def slowly() -> Match:
        mirror = _agreed(session, messages, known, _changed(messages, known))
        return _aligned(session, log.snapshot, messages, mirror, _logged(session, log, mirror.length))

    return _remembered(session, await session.in_thread(slowly))


def remember_followed(
    session: Session, messages: list[Any], found: Match, arrivals: Sequence[Arrival], now: Snapshot
) -> None:
    """Once the rest of the list has arrived in the log."""
    mirror = found.mirror
    items = [_kept(*pair) for pair in zip(messages[found.shared :], arrivals, strict=True)]
    ends, size = [*range(found.length + 1, now.length + 1)], sum(arrival.size for arrival in arrivals)
    grown = {"items": mirror.items + items, "ends": mirror.ends + ends, "size": mirror.size + size}
    basis = now.key, session.setup.format
    _remembered(session, Match(now, structs.replace(mirror, basis=basis, epoch=now.epoch, **grown)))


def _kept(given: Any, arrival: Arrival) -> Any:
    """The caller may change its own objects in place."""
    return given if isinstance(given, Raw) else arrival.message.wire


def _remembered(session: Session, found: Match) -> Match:
    mirror = found.mirror
    if found.extends:  # a list that differs belongs elsewhere, unless it is followed
        session.sessions.mirrors.put(
            session.name, mirror, mirror.size + _BYTES_PER_MESSAGE * len(mirror.items)
        )
    return found


def _still_valid(mirror: Mirror | None, snapshot: Snapshot, format: str) -> Mirror:
    if mirror and mirror.basis == (snapshot.key, format) and mirror.epoch <= snapshot.epoch:
        # Another worker may have cut the log since.
        kept = next((n for n in range(len(mirror.ends), 0, -1) if _stands(mirror, n, snapshot)), 0)
        return mirror if kept == len(mirror.ends) else mirror.first(kept)
    return Mirror((snapshot.key, format), snapshot.epoch, [], [], 0)


def _stands(mirror: Mirror, items: int, snapshot: Snapshot) -> bool:
    end = mirror.ends[items - 1]
    return end is not None and end <= snapshot.length and snapshot.keeps(end, mirror.epoch)


def _changed(messages: Sequence[Any], mirror: Mirror) -> Iterator[int]:
    return compress(count(), map(ne, messages, mirror.items))  # at C's speed, for it sees the whole history


def _agreed(session: Session, messages: list[Any], known: Mirror, changed: Iterator[int]) -> Mirror:
    """The part of the last list that this one repeats."""

    def wire(items: list[Any], at: int) -> Any:
        return session.wire.admit(items[at], f"messages[{at}]").message.wire

    def differs(at: int) -> bool:
        given = wire(messages, at)
        return bool(given != known.items[at] and canonical(given) != canonical(wire(known.items, at)))

    first = next(filter(differs, changed), len(messages))
    mirror = known.first(first)
    if messages and isinstance(messages[0], Raw):  # each keeps its whole body in memory
        mirror.items[:] = messages[: len(mirror.items)]
    return mirror


def _recent(snapshot: Snapshot, start: int, format: str) -> list[_Unit] | None:
    """The log from `start` on, if the end of the view holds it."""
    held = {entry.index: entry for step in snapshot.steps[-_RECENT_STEPS:] for entry in step.all_entries()}
    entries = [held[index] for index in takewhile(held.__contains__, range(start, snapshot.length))]
    return None if start + len(entries) < snapshot.length or _formats(entries) - {format} else _units(entries)


def _logged(session: Session, log: LogReader, start: int) -> list[_Unit]:
    entries, format = log.entries(start), session.wire.format
    if _formats(entries) <= {format.name}:
        return _units(entries)
    # Converted messages do not stand one for one for those of the log.
    pairs = [
        pair for pair in history_in(format, log.entries() if start else entries) if pair[0].index >= start
    ]
    groups = [
        (index, [format.parse(m) for _, m in group]) for index, group in groupby(pairs, lambda p: p[0].index)
    ]
    stops = [index for index, _ in groups[1:]] + [log.snapshot.length]
    return [_Unit(stop, messages) for stop, (_, messages) in zip(stops, groups, strict=False)]


def _formats(entries: Sequence[Entry]) -> set[str]:
    return {entry.stamp.format for entry in entries}


def _units(entries: Sequence[Entry]) -> list[_Unit]:
    """Answers to recall calls share a write with the reply that made them. The next one goes on from it."""
    units, last = list[_Unit](), None
    for entry in entries:
        is_recorded = entry.stamp.after is not None
        goes_on = last and (entry.revision == last.revision or (is_recorded and last.message.results))
        if goes_on and units[-1].is_recorded:
            units[-1] = _Unit(entry.index + 1, [*units[-1].messages, entry.message], True)
        else:
            units.append(_Unit(entry.index + 1, [entry.message], is_recorded))
        last = entry
    return units


def _aligned(
    session: Session, seen: Snapshot, messages: list[Any], mirror: Mirror, rest: list[_Unit]
) -> Match:
    admitted: dict[int, Arrival] = {}

    def given(start: int) -> Iterator[Message]:
        for at in range(start, len(messages)):
            admitted[at] = admitted.get(at) or session.wire.admit(messages[at], f"messages[{at}]")
            yield admitted[at].message

    def keep(ends: Sequence[int | None]) -> None:
        for at, end in enumerate(ends, len(mirror.items)):
            mirror.items.append(_kept(messages[at], admitted[at]))
            mirror.ends.append(end)
            mirror.size += admitted.pop(at).size

    mirror.epoch = seen.epoch
    for number, unit in enumerate(rest):
        start = len(mirror.items)
        if not (taken := _taken(unit, given(start), session.wire.format.pairs_by_name)):
            revises = _revises(rest[number:], given(start))
            if unit.is_recorded:  # of a reply in several items, those that came again as they were can stay
                same = takewhile(
                    lambda pair: pair[0].wire == pair[1].wire, zip(unit.messages, given(start), strict=False)
                )
                keep([mirror.length + 1 + at for at, _ in enumerate(same)])
            return Match(seen, mirror, revises)
        if unit.is_recorded:
            is_proof = Gist.of(islice(given(start), taken)).is_distinctive
            if is_proof or any(m.reasoning is not None or m.results or m.other for m in unit.messages):
                mirror.echoes.append((start, is_proof))
        keep([*[None] * (taken - 1), unit.stop])
    return Match(seen, mirror)


def _taken(unit: _Unit, given: Iterator[Message], by_name: bool) -> int:
    """How many of the given messages repeat `unit`; 0 if they do not."""
    if not unit.is_recorded:
        pairs = list(zip(unit.messages, given, strict=False))
        is_same = all(a.wire == b.wire or canonical(a.wire) == canonical(b.wire) for a, b in pairs)
        return len(pairs) if is_same and len(pairs) == len(unit.messages) else 0
    recalled = [message.wire for message in unit.messages if message.results]
    reply, echo, taken = Gist.of(unit.messages), Gist(), 0
    run = takewhile(lambda message: message.role == "assistant" or message.wire in recalled, given)
    for number, message in enumerate(run, 1):
        echo.add(message)
        taken = number if echo.is_echo_of(reply, by_name) else taken
    return taken


def _revises(rest: Sequence[_Unit], given: Iterator[Message]) -> bool:
    """Whether the log has only the end of a request and its reply to lose, and the list holds that reply."""
    *request, last = rest
    if not last.is_recorded or any(unit.is_recorded for unit in request) or len(request) > _ADMIT_INLINE:
        return False
    runs = groupby(islice(given, 4 * _ADMIT_INLINE), lambda message: message.role == "assistant")
    echo = next((Gist.of(run) for is_reply, run in runs if is_reply), None)
    replies = sum(message.role == "assistant" for unit in request[:-1] for message in unit.messages)
    return echo is not None and not replies and echo.stems_from(Gist.of(last.messages))
