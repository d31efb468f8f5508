"""What every adapter does round a model call: follow the framework's history, fit it, record the reply."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

import anyio
from msgspec import structs

import ebbtide
from ebbtide_actors.model.usage import Report

from ..conversation import stored_settings
from ..conversation.follow import OVERTAKEN, TRIES, request_for
from ..conversation.recover import recover
from ..conversation.reply import store_reply
from ..conversation.session import Session
from ..formats import FORMATS
from ..formats.base import Response
from ..formats.normalize import checked_id
from ..providers.catalog import UNKNOWN
from ..providers.prices import find_listing
from ..providers.rules import AS_GIVEN
from ._runs import Run, place

Json = dict[str, Any]
T = TypeVar("T")

_OVERFLOW_RETRIES = 2


class Settings(TypedDict, total=False):
    """What an adapter takes beside the runtime. `model` and `max_output_tokens` default to the agent's."""

    window: int
    model: str
    max_output_tokens: int
    policy: ebbtide.Policy
    summarizer: Callable[[ebbtide.SummaryJob], Awaitable[Any]]


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A model call as the framework would make it. `tools` are names, descriptions and parameters."""

    run: Run
    model: str
    system: str | None
    tools: Sequence[Json]
    messages: Sequence[Json]
    window: int | None = None
    max_output_tokens: int | None = None
    thinking: object = None  # Anthropic's option, on which the rules for reasoning depend


@dataclass(frozen=True)
class Attempt:
    """One try at a model call, with a request that fits."""

    session: Session
    request: ebbtide.Request
    number: int

    async def record(self, messages: list[Json], report: Report | None, model: str | None = None) -> None:
        """`model` is the one that answered, where that is not the one that was asked."""
        if model:
            wire = structs.replace(self.session.wire, listing=find_listing(model, UNKNOWN))
            priced = structs.replace(
                self.session, wire=wire, setup=structs.replace(self.session.setup, model=model)
            )
            self.request._receipt = structs.replace(self.request._receipt, session=priced)
        # The framework owns the history: a reply that lost a race is still its to keep, and to bring later.
        with suppress(ebbtide.Conflict):
            await store_reply(self.session, self.request, Response(messages, None, report), alone=True)

    async def overflowed(self, error: Exception) -> bool:
        """True if the provider found the request too long, and a smaller one is worth sending."""
        return self.number < _OVERFLOW_RETRIES and await recover(self.session, self.request, error)


class Bridge:
    def __init__(self, runtime: ebbtide.Runtime, format: str, settings: Settings) -> None:
        if unknown := settings.keys() - Settings.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._runtime, self._format, self._settings = runtime, format, settings

    @property
    def wants_hour_cache(self) -> bool:
        return "policy" in self._settings and self._settings["policy"].cache_ttl == "1h"

    async def prepare(self, prompt: Prompt, number: int = 0) -> Attempt:
        session = await self._open(prompt)
        # Without it, runs that start together would keep taking the conversation from each other.
        async with session.supervisor.runs.setdefault(session.name, anyio.Lock(fast_acquire=True)):
            for _ in range(TRIES):
                placed = await place(session, prompt.run, list(prompt.messages))
                if placed and (request := await request_for(*placed, stream=False)):
                    return Attempt(placed[0], request, number)
        raise ebbtide.Conflict(OVERTAKEN)

    async def call(self, prompt: Prompt, send: Callable[[Attempt], Awaitable[T]]) -> tuple[Attempt, T]:
        """Sends the prompt's view, and a smaller one after an overflow."""
        attempt = await self.prepare(prompt)
        while True:
            try:
                return attempt, await send(attempt)
            except Exception as error:
                if not await attempt.overflowed(error):
                    raise
            attempt = await self.prepare(prompt, attempt.number + 1)

    async def _open(self, prompt: Prompt) -> Session:
        settings, format = self._settings, FORMATS[self._format]
        options = {
            format.output_keys[-1]: settings.get(
                "max_output_tokens", _reserve(prompt, settings.get("window"))
            ),
            "thinking": prompt.thinking,
        }
        given = stored_settings.Settings(
            format=self._format,
            model=settings.get("model", prompt.model),
            provider="unknown",  # the framework speaks to the provider, and places the cache markers
            window=settings.get("window", prompt.window),
            options={key: value for key, value in options.items() if value is not None},
            system=prompt.system,
            tools=[
                format.tool(tool["name"], tool.get("description", ""), tool.get("parameters", {}))
                for tool in prompt.tools
            ],
            policy=settings.get("policy", ebbtide.Policy()),
            recall=False,
            rules=AS_GIVEN,  # the view is mapped back to the framework's messages, one for one
        )
        summarizer = settings.get("summarizer") or self._runtime._summarizer
        name = checked_id(prompt.run.conversation, "the conversation's id")
        return await self._runtime._sessions.open(name, given, prompt.run.metadata, summarizer=summarizer)


def _reserve(prompt: Prompt, window: int | None) -> int | None:
    """Frameworks ask for the model's largest output, which may be more than all of a smaller window.

    The limit is still sent as it is, so less is reserved only as far as the model's own window has room.
    """
    limit = prompt.max_output_tokens
    if not (limit and window and prompt.window) or limit <= window // 2:
        return limit
    return min(limit, max(window // 4, window + limit - prompt.window))
