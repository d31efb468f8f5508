"""Which conversation a run of an agent uses, so that runs which overlap on one id stay apart.

The id always follows the latest run, whose token it bears. A run that is pushed aside within its turn
goes on in a copy, named for its token. The copy goes when that run ends, with the id, or after a day.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
from msgspec import Struct, structs

import ebbtide
from ebbtide_actors.model.message import Json
from ebbtide_actors.model.metadata import OWN, PARENT, UNNAMED, Metadata
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.transcript.changes import Change
from ebbtide_actors.transcript.commands import Fork, Open

from ..conversation.append import admit, append
from ..conversation.follow import follow
from ..conversation.match import match
from ..conversation.session import Session
from ..recall.answers import answer

_RUN = f"{OWN}run"
_RELEASE_SECONDS = 10


class Run(Struct, frozen=True):
    conversation: str
    token: str
    is_named: bool = True  # by the application, which can therefore delete it
    parent: str | None = None
    is_passing: bool = False  # the conversation is this run's alone

    @property
    def metadata(self) -> Metadata:
        parent = {PARENT: self.parent} if self.parent else {}
        return {_RUN: self.token} | parent | ({} if self.is_named else UNNAMED)


def _copy_name(conversation: str, token: str) -> str:
    return f"run-{hashlib.sha256(f'{conversation} {token}'.encode()).hexdigest()[:24]}"


def _is_in_a_turn(snapshot: Snapshot) -> bool:
    return bool(snapshot.steps) and (snapshot.steps[-1].kind != "reply" or bool(snapshot.steps[-1].calls))


async def place(session: Session, run: Run, messages: list[Any]) -> tuple[Session, Snapshot] | None:
    """A conversation that bears the run's token, and whose log is now its list. None after a lost race."""
    command = session.supervisor.command
    with suppress(ebbtide.Conflict):
        seen = await session.read()
        holder, copy = (
            seen.metadata.get(_RUN),
            structs.replace(session, name=_copy_name(session.name, run.token), metadata={}),
        )
        if holder not in (None, run.token):
            if (await copy.read()).key:
                session = copy
            elif _is_in_a_turn(seen) and not (await match(session, messages)).extends:
                own = {_RUN: holder, PARENT: session.name} | UNNAMED
                with suppress(ebbtide.Conflict):  # another run has saved it already
                    await command(
                        Fork(session, _copy_name(session.name, holder), seen.length, own, seen.epoch)
                    )
        if session is not copy and not await _claim(session, run, seen):
            return None
        await command(Open(structs.replace(session, metadata={})))
        found = await match(session, messages)
        if found.seen.metadata.get(_RUN) == run.token and (written := await follow(session, messages, found)):
            return session, written.snapshot
    return None


async def _claim(session: Session, run: Run, seen: Snapshot) -> bool:
    """Only as it was seen: a run that has moved on since then has not been saved."""

    def decide(now: Snapshot) -> Change | None:
        is_as_seen = (now.metadata.get(_RUN), now.epoch, now.length) == (
            seen.metadata.get(_RUN),
            seen.epoch,
            seen.length,
        )
        return Change(metadata=now.metadata | run.metadata) if is_as_seen else None

    return (
        seen.metadata.get(_RUN) == run.token
        or (await session.write(decide)).snapshot.metadata.get(_RUN) == run.token
    )


async def recall(runtime: ebbtide.Runtime, run: Run, name: str, arguments: Any) -> str:
    """The token is looked at afterwards too, since another run may take the id during a search."""
    for id in (run.conversation, _copy_name(run.conversation, run.token)):
        if chat := await runtime.get(id):
            log = await chat._session.log()
            if log.snapshot.metadata.get(_RUN) == run.token:
                text, _ = await chat._session.look_up(answer, log, name, arguments)
                now = await chat._session.read()
                if (now.metadata.get(_RUN), now.epoch) == (run.token, log.snapshot.epoch):
                    return text
    return "Error: the conversation could not be read just now. Call this tool again."


async def close_turn(runtime: ebbtide.Runtime, run: Run, reply: Callable[[int], Json]) -> None:
    """Adds the run's last reply, for the place that it gets, unless another run has the id by now."""
    if chat := await runtime.get(run.conversation):
        session, seen = chat._session, await chat._session.read()

        def is_open(now: Snapshot) -> bool:
            return now.metadata.get(_RUN) == run.token and now.length == seen.length and _is_in_a_turn(now)

        await append(session, await admit(session, [reply(seen.length)]), wanted=is_open)


async def release(runtime: ebbtide.Runtime, run: Run) -> None:
    """Deletes what only this run could use. It is called on the way out of a cancelled run too."""
    with anyio.move_on_after(_RELEASE_SECONDS, shield=True):
        if run.is_passing:
            await runtime.delete(run.conversation)
        elif await runtime.get(copy := _copy_name(run.conversation, run.token)):
            await runtime.delete(copy)
