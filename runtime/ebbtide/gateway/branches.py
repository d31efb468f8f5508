"""Finds the conversation that a list goes on from, or gives it one of its own.

Each conversation is labelled with digests of a few of its list's messages, at ever wider gaps. So any worker
finds the candidates in one query, and the labels seldom need a write. They are only a hint: `match` decides.
"""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Raw, structs

from ebbtide_actors.model.errors import Conflict
from ebbtide_actors.model.metadata import OWN, UNNAMED
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript.commands import Fork, Open

from ..conversation.follow import follow
from ..conversation.match import Match, match
from ..conversation.meaning import canonical
from ..conversation.session import Session
from ..stores.catalogue import Query
from .http import NAME_HEADER

# By a digest of a message's bytes: one of its meaning, and whether it is part of a reply.
Known = dict[bytes, tuple[bytes, bool]]

_MOST_KNOWN = 20_000
_CANDIDATES = 32  # for one label, latest first
_REPLY_REACH = 256  # messages at the end of a list, among which its last two replies are looked for


class Branches:
    """For one request. `session` has its settings, and no name yet."""

    def __init__(self, session: Session, messages: list[Raw], scope: bytes, name: str, known: Known) -> None:
        self._messages, self._wire, self._known = messages, session.wire, known
        self._seed = hashlib.sha256(scope + f"{session.setup.format} {name}".encode())
        self._labels = dict(self._chain())
        self._own = {f"{OWN}at.{at}": digest for at, digest in self._labels.items()} | (
            {} if name else UNNAMED
        )
        self._session = structs.replace(session, metadata=self._own | ({NAME_HEADER: name} if name else {}))

    def _chain(self) -> Iterator[tuple[int, str]]:
        digest, at = self._seed.copy(), 0
        while at < len(self._messages):
            digest.update(self._read(at)[0])
            yield at, digest.hexdigest()[:20]
            at += max(1, at // 2)

    def _read(self, at: int) -> tuple[bytes, bool]:
        spelling = self._seed.copy()
        spelling.update(self._messages[at])
        if not (found := self._known.get(key := spelling.digest())):
            message = self._wire.admit(self._messages[at], f"messages[{at}]").message
            meaning = hashlib.sha256(msgspec.json.encode(canonical(message.wire), order="sorted")).digest()
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            found = self._known[key] = meaning, message.role == "assistant"
        return found

    async def place(self, alone: bool) -> tuple[Session, Snapshot] | None:
        """A conversation whose log is now this list. `alone` for one that no other request has been given."""
        with suppress(Conflict):  # a candidate was cut or deleted meanwhile
            session, found = await self._nearest()
            if not found or alone or not (found.extends or found.revises):
                session, found = await self._branch(session, found)
            if written := await follow(session, self._messages, found):
                if found.seen.key:
                    await session.supervisor.command(Open(session))
                return session, written.snapshot
        return None

    async def _nearest(self) -> tuple[Session, Match | None]:
        actors, tried = self._session.supervisor, dict[str, tuple[Session, Match]]()
        asked, settled = self._reply_starts()
        for at in (at for at in reversed(self._labels) if at < asked):
            query = Query(metadata={f"{OWN}at.{at}": self._labels[at]}, limit=_CANDIDATES)
            for listing in await actors.workers.readers.run(actors.store.listings, query):
                if listing.id not in tried:
                    session = structs.replace(self._session, name=listing.id)
                    tried[listing.id] = (
                        session,
                        (found := self._trusted(await match(session, self._messages))),
                    )
                    if found.extends and found.shared:
                        return session, found
            if tried and (at < settled or any(_goes_on(found) for _, found in tried.values())):
                break
        usable = [pair for pair in tried.values() if pair[1].shared]
        return max(
            usable, key=lambda pair: (_goes_on(pair[1]), pair[1].shared), default=(self._session, None)
        )

    def _trusted(self, found: Match) -> Match:
        """Reasoning and recall steps may quote a prefix that this caller has never seen."""
        theirs, ours = found.seen.fingerprints, self._session.setup.fingerprints
        is_same = all(theirs.get(part) == ours[part] for part in ("system", "tools"))
        return found if is_same else found.beyond_doubt()

    def _reply_starts(self) -> tuple[int, int]:
        """Where the last request ended, and the one before it, whose messages have been sent twice by now."""
        starts, follows_reply = list[int](), False
        for at in range(len(self._messages) - 1, max(-1, len(self._messages) - _REPLY_REACH), -1):
            is_reply = self._read(at)[1]
            starts += [at + 1] if follows_reply and not is_reply else []
            if len(starts) == 2:
                break
            follows_reply = is_reply
        asked, settled, *_ = (*starts, *[max(0, len(self._messages) - _REPLY_REACH)] * 2)
        return asked, settled

    async def _branch(self, source: Session, found: Match | None) -> tuple[Session, Match]:
        """With the shared messages come their summary and their recall steps."""
        session = structs.replace(self._session, name=f"gateway-{secrets.token_hex(12)}")
        if found:
            await source.supervisor.command(
                Fork(source, session.name, found.length, self._own, found.seen.epoch)
            )
        return session, await match(session, self._messages)


def _goes_on(found: Match) -> bool:
    return found.extends or found.revises
