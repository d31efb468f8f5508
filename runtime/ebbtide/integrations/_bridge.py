"""What every adapter does round a model call: follow the framework's history, fit it, record the reply."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar
from weakref import WeakValueDictionary

import anyio

import ebbtide

from ..formats import FORMATS
from ..providers.rules import AS_GIVEN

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

    conversation: str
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

    chat: ebbtide.Conversation
    request: ebbtide.Request
    number: int

    async def record(self, response: Json) -> None:
        # The framework owns the history: a reply that lost a race is still its to keep, and to sync later.
        with suppress(ebbtide.Conflict):
            await self.chat.record(self.request, response)

    async def overflowed(self, error: Exception) -> bool:
        """True if the provider found the request too long, and a smaller one is worth sending."""
        return self.number < _OVERFLOW_RETRIES and await self.chat.recover(self.request, error)


class Bridge:
    def __init__(self, runtime: ebbtide.Runtime, format: str, settings: Settings) -> None:
        if unknown := settings.keys() - Settings.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self._runtime, self._format, self._settings = runtime, format, settings
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def prepare(self, prompt: Prompt, number: int = 0) -> Attempt:
        chat = await self._open(prompt)
        # Two runs may branch from one history. Each must get the view of the messages that it synced.
        async with self._locks.setdefault(prompt.conversation, anyio.Lock(fast_acquire=True)):
            await chat.sync(prompt.messages, rewind=True)
            return Attempt(chat, await chat.request(), number)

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

    async def recall(self, conversation: str, name: str, arguments: Any) -> str:
        chat = await self._runtime.get(conversation)
        return await chat.recall(name, arguments) if chat else "Nothing is stored for this conversation."

    async def _open(self, prompt: Prompt) -> ebbtide.Conversation:
        settings, format = self._settings, FORMATS[self._format]
        options = {
            format.output_keys[-1]: settings.get("max_output_tokens", prompt.max_output_tokens),
            "thinking": prompt.thinking,
        }
        return await self._runtime.conversation(
            prompt.conversation,
            format=self._format,
            model=settings.get("model", prompt.model),
            provider="unknown",  # the framework speaks to the provider, and places its own cache markers
            window=settings.get("window", prompt.window),
            options={key: value for key, value in options.items() if value is not None},
            system=prompt.system,
            tools=[
                format.tool(tool["name"], tool.get("description", ""), tool.get("parameters", {}))
                for tool in prompt.tools
            ],
            policy=settings.get("policy", ebbtide.Policy()),
            summarizer=settings.get("summarizer"),
            recall=False,
            rules=AS_GIVEN,  # the view is mapped back to the framework's messages, one for one
        )
