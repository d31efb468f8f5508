"""One caller's request, and the one reply that it sees.

Behind that reply there may be several rounds, each a model call that ended in recall calls alone. A dialect
hides those calls, and joins the rounds as if the model had answered in one.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import msgspec
from msgspec import Raw

from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Json

from ...conversation.stored_settings import Settings
from ...formats.base import Format
from ...formats.fields import objects
from ...formats.normalize import decoded, plain
from ...formats.payload import Payload
from ...recall.tools import RECALL_NAMES
from ..http import Call

MOST_ROUNDS = 9  # in the last, the model may call no tool
_MARKER = re.compile(rb'"cache_control"\s*:\s*{[^}]*}')
_split = msgspec.json.Decoder(dict[str, list[Raw] | Json | str | float | int | bool | None]).decode


class Dialect(ABC):
    format: ClassVar[Format]
    path: ClassVar[re.Pattern[str]]  # with a group `model`, where the URL names it
    unmanaged: ClassVar[tuple[str, ...]] = ()  # fields that leave some of the history with the provider
    no_calls: ClassVar[Json]  # the options that forbid calls

    def __init__(self, call: Call) -> None:
        """Raises `InvalidMessage`. The messages stay as bytes, since most of them are known already."""
        self.call, self.body = call, _body(call.body, self.format.messages_key)
        self.hides = False  # whether the recall tools are the gateway's
        self.earlier: list[Json] = []  # the responses of the rounds so far
        self._has_recall = self._has_call = False  # in this round
        self._said: list[list[Json]] = [[]]  # what the caller sees of each round

    @property
    def streams(self) -> bool:
        return self.body.get("stream") is True

    @cached_property
    def marker(self) -> bytes:
        """One of the caller's cache markers, or nothing. They stand at the ends, so only those are read."""
        given = self.body.get(self.format.messages_key)
        ends = [*given[:-5:-1], *given[:1]] if isinstance(given, list) else []
        others = {key: self.body.get(key) for key in ("system", "cache_control")}
        found = _MARKER.search(msgspec.json.encode([ends, others]))
        return found[0] if found else b""

    @property
    def wants_hour_cache(self) -> bool:
        return False

    def why_unmanaged(self) -> str | None:
        return next((f"it has {field}" for field in self.unmanaged if self.body.get(field)), None)

    def parts(self) -> tuple[Settings, list[Raw]]:
        """The conversation's settings, and the caller's list."""
        options = {key: value for key, value in self.body.items() if value is not None}
        named = self.path.search(self.call.path)
        model = options.pop("model", None) or (named and named.groupdict().get("model"))
        messages = options.pop(self.format.messages_key, None)
        if isinstance(messages, str) and self.format.takes_bare_text:
            messages = [Raw(msgspec.json.encode(self.format.text_message("user", messages)))]
        if not isinstance(messages, list) or not messages:
            raise InvalidMessage(f"{self.format.messages_key}: must be a list of messages")
        if not isinstance(options.get("stream_options", {}), dict):
            raise InvalidMessage("stream_options: must be an object")
        if isinstance(cache := options.get("prompt_cache_options"), dict):
            # Its own breakpoints go, so the provider has to place the one at the end.
            options["prompt_cache_options"] = {key: value for key, value in cache.items() if key != "mode"}
        for key in self.format.transport_keys:
            options.pop(key, None)
        if not isinstance(model, str):
            raise InvalidMessage("model: must be a string")
        messages = list(messages)
        tools, system = options.pop("tools", ()), self.take_system(options, messages)
        options = self.as_options(options)
        return Settings(
            format=self.format.name, model=model, system=system, tools=tools, options=options
        ), messages

    @abstractmethod
    def take_system(self, options: Json, messages: list[Raw]) -> Any:
        """Takes the system prompt out of either."""

    def as_options(self, fields: Json) -> Json:
        return fields

    @property
    def omitted(self) -> tuple[str, ...]:
        """Fields that a format writes, and that this caller's URL stands for."""
        return () if "model" in self.body else ("model",)

    def upstream_body(self, payload: Payload) -> bytes:
        """To an SDK some fields would mean its own options. In a body they are the server's."""
        own = {key: self.body[key] for key in self.format.transport_keys if key in self.body}
        fields = self.format.body_fields(payload.fields) | own
        return payload.body({key: value for key, value in fields.items() if key not in self.omitted})

    def unstreamed(self) -> tuple[str, str]:
        """The path and the query for a summary."""
        return self.call.path, self.call.query

    @staticmethod
    @abstractmethod
    def error(status: int, message: str) -> Json: ...

    def error_event(self, body: Json) -> Json:
        """An error's body as an event, for a stream that has begun."""
        return body

    @abstractmethod
    def whole(self, response: Json) -> Json:
        """This round's response, joined to the earlier ones, for the caller. Itself, if nothing differs."""

    @abstractmethod
    def shown(self, event: Json) -> Json | None:
        """The same for an event. None hides it."""

    @abstractmethod
    def is_last(self, event: Json) -> bool:
        """Whether the round ends with this event."""

    def is_hidden(self, name: Any) -> bool:
        """Takes note of one call of this round."""
        hidden = self.hides and name in RECALL_NAMES
        self._has_recall, self._has_call = self._has_recall or hidden, self._has_call or not hidden
        return hidden

    def after_earlier(self, items: list[Json]) -> list[Json]:
        """This round's visible blocks, after those of the earlier rounds."""
        self._said[-1] = items
        return [item for said in self._said for item in said]

    @property
    def only_recalls(self) -> bool:
        return self._has_recall and not self._has_call

    @property
    def goes_on(self) -> bool:
        return self.only_recalls and len(self.earlier) + 1 < MOST_ROUNDS

    @property
    def is_untouched(self) -> bool:
        return not (self._has_recall or self.earlier)

    def next_round(self, response: Json | None) -> None:
        """`response` is None where the provider refused the round, and it is tried again."""
        self.earlier += [response] if response else []
        self._said.append([])
        self._has_recall = self._has_call = False

    def with_earlier_usage(self, usage: Any, key: str = "usage") -> Any:
        """The caller pays for every round."""
        for response in self.earlier:
            usage = _added(usage, response.get(key))
        return usage


def _body(body: bytes, messages_key: str) -> Json:
    try:
        fields = _split(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        if not isinstance(whole := plain(decoded(body, "body"), "body"), dict):
            raise InvalidMessage("body: must be a JSON object") from None
        fields = _split(msgspec.json.encode(whole))
    return {
        key: [decoded(item, key) for item in value]
        if isinstance(value, list) and key != messages_key
        else value
        for key, value in fields.items()
    }


def _added(usage: Any, other: Any) -> Any:
    if isinstance(usage, dict) and isinstance(other, dict):
        return other | {key: _added(value, other.get(key)) for key, value in usage.items()}
    return usage + other if type(usage) is type(other) is int else other if usage is None else usage


def leading_system(messages: list[Raw], text_type: str) -> str | list[Json] | None:
    """Takes the opening system messages off the list, so that a change in them costs no history."""
    contents: list[Any] = []
    while len(messages) > 1 and _is_system(first := decoded(messages[0], "messages[0]")):
        contents.append(first["content"])
        del messages[0]
    if len(contents) == 1 and isinstance(contents[0], str):
        return contents[0]
    lists: Sequence[Any] = [[{"type": text_type, "text": c}] if isinstance(c, str) else c for c in contents]
    return [part for parts in lists for part in objects(parts)] or None


def _is_system(message: Any) -> bool:
    is_said = isinstance(message, dict) and isinstance(message.get("content"), str | list)
    return is_said and message.get("role") in ("system", "developer") and not message.get("name")
