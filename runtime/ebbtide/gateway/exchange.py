"""One managed request, from the caller's list to the last byte of its reply."""

from collections.abc import AsyncIterator
from contextlib import suppress
from types import SimpleNamespace

import msgspec
from msgspec import structs

from ebbtide_actors.model.errors import Conflict, Error, InvalidMessage, StoreError, WindowTooSmall
from ebbtide_actors.model.message import Json
from ebbtide_actors.model.view import Snapshot

from ..conversation.follow import OVERTAKEN, TRIES, request_for
from ..conversation.recover import recover
from ..conversation.reply import store_reply
from ..conversation.request import Request, with_options
from ..conversation.session import Session
from ..conversation.stream import MISSHAPEN
from ..formats.normalize import decoded
from . import sse
from .branches import Branches
from .dialects.base import MOST_ROUNDS, Dialect
from .http import NAME_HEADER, Answer, Send
from .round import Round


def status_of(error: Error) -> int:
    if isinstance(error, ValueError | WindowTooSmall):
        return 400
    return 503 if isinstance(error, StoreError | Conflict) else 500


class Exchange:
    _session: Session
    _request: Request
    _upstream: Answer  # of the round under way

    def __init__(self, dialect: Dialect, branches: Branches, send: Send) -> None:
        self._dialect, self._branches, self._send = dialect, branches, send
        self._followed: Snapshot | None = None

    async def run(self) -> Answer:
        await self._call()
        first, kind = self._upstream, self._upstream.header("content-type")
        if first.status == 200 and ("event-stream" in kind or (self._dialect.streams and "json" not in kind)):
            return self._named(structs.replace(first, body=self._stream(), close=self._close))
        while True:
            body = await self._upstream.read()
            try:
                response = decoded(body) if self._upstream.status == 200 else None
                shown = response and self._dialect.whole(response)
            except (InvalidMessage, *MISSHAPEN):  # not ours to judge
                response = shown = None
            if not (response and await self._goes_on(response)):
                body = body if shown is response else msgspec.json.encode(shown)
                return self._named(Answer(self._upstream.status, self._upstream.headers, body))
            await self._call()

    def _named(self, answer: Answer) -> Answer:
        return structs.replace(answer, headers=[*answer.headers, (f"{NAME_HEADER}-id", self._session.name)])

    async def _close(self) -> None:
        await self._upstream.close()

    async def _prepare(self, alone: bool = False) -> None:
        for _ in range(TRIES):
            if not self._followed and (placed := await self._branches.place(alone)):
                self._session, self._followed = placed
            if self._followed:
                is_last = len(self._dialect.earlier) + 1 == MOST_ROUNDS
                session = await with_options(self._session, self._dialect.no_calls if is_last else None)
                if request := await request_for(session, self._followed, self._dialect.streams):
                    self._request = request
                    return
            self._followed, alone = None, True
        raise Conflict(OVERTAKEN)

    async def _call(self) -> None:
        """Leaves the upstream's answer open, or else its error, once no other request would help."""
        while True:  # `recover` is never true twice for the same request
            await self._prepare()
            body = self._dialect.upstream_body(self._request._payload)
            self._upstream = answer = await self._send(structs.replace(self._dialect.call, body=body))
            if answer.status < 400:
                return
            self._upstream = Answer(answer.status, answer.headers, text := await answer.read())
            refusal = SimpleNamespace(status_code=answer.status, body=text.decode(errors="replace"))
            if not await self._recovers(refusal):
                return

    async def _recovers(self, error: object) -> bool:
        with suppress(Conflict):
            return await recover(self._session, self._request, error)
        return False

    async def _goes_on(self, response: Json) -> bool:
        """Records a round's response. True if the next round is due."""
        try:
            await self._record(response)
        except Error:  # the caller has paid for this reply, and its next list will carry it
            if self._dialect.goes_on:
                raise
        if goes_on := self._dialect.goes_on:
            self._dialect.next_round(response)
        return goes_on

    async def _record(self, response: Json) -> None:
        read = self._session.wire.read_response(response)
        try:
            _, self._followed = await store_reply(self._session, self._request, read, alone=True)
        except Conflict:  # another list came first, so this one branches off
            self._followed = None
            await self._prepare(alone=True)
            _, self._followed = await store_reply(self._session, self._request, read, alone=True)

    async def _stream(self) -> AsyncIterator[bytes]:
        try:
            while True:
                current = Round(self._dialect, self._goes_on, self._recovers)
                assert not isinstance(self._upstream.body, bytes)
                async for batch in sse.batches(self._upstream.body):
                    if passed := b"".join([await current.take(event) for event in batch]):
                        yield passed
                await current.end()
                await self._close()
                if not current.goes_on:
                    return
                await self._call()
                if self._upstream.status != 200:
                    yield sse.encode(self._dialect.error_event(await self._refusal()))
                    return
        except Error as error:
            yield sse.encode(
                self._dialect.error_event(self._dialect.error(status_of(error), f"ebbtide: {error}"))
            )

    async def _refusal(self) -> Json:
        body = await self._upstream.read()
        with suppress(InvalidMessage):
            if isinstance(error := decoded(body), dict) and isinstance(error.get("error"), dict):
                return error
        return self._dialect.error(self._upstream.status, body.decode(errors="replace")[:1_000])
