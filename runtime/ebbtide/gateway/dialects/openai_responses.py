"""OpenAI Responses."""

import re
from typing import Any, ClassVar

from msgspec import Raw

from ebbtide_actors.model.message import Json

from ...formats import FORMATS
from ...formats.fields import objects
from ...recall.tools import RECALL_NAMES
from ..http import Call
from .base import Dialect, leading_system
from .openai_chat import openai_error

_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete")


class ResponsesDialect(Dialect):
    format = FORMATS["openai-responses"]
    path = re.compile(r"/responses$")
    unmanaged = ("previous_response_id", "conversation", "prompt", "background")
    no_calls: ClassVar[Json] = {"tool_choice": "none"}
    error = staticmethod(openai_error)

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._places: dict[int, int | None] = {}  # of this round's items, as the caller counts them
        self._items = self._events = 0
        self._id: Json = {}  # of the response that the caller saw begin
        self._has_begun = False  # in an earlier round

    def why_unmanaged(self) -> str | None:
        if self.body.get("instructions") and not self.body.get("input"):
            return "it has no input"
        refers = b'"item_reference"' in self.call.body and re.search(
            rb'"type":\s*"item_reference"', self.call.body
        )
        return "it has an item_reference" if refers else super().why_unmanaged()

    def take_system(self, options: Json, messages: list[Raw]) -> Any:
        return options.pop("instructions", None) or leading_system(messages, "input_text")

    def error_event(self, body: Json) -> Json:
        return (body.get("error") or {}) | body | {"type": "error", "sequence_number": self._events}

    def next_round(self, response: Json | None) -> None:
        super().next_round(response)
        self._places.clear()
        self._has_begun = bool(self._id)

    def _hides(self, item: Json) -> bool:
        return "call_id" in item and item.get("execution") != "server" and self.is_hidden(item.get("name"))

    def _as_asked(self, response: Json) -> Json:
        """A response repeats its request's tools."""
        theirs = [tool for tool in objects(response.get("tools")) if tool.get("name") not in RECALL_NAMES]
        return response | {"tools": theirs} if self.hides and response.get("tools") else response

    def whole(self, response: Json) -> Json:
        output = self.after_earlier(
            [item for item in objects(response.get("output")) if not self._hides(item)]
        )
        response = self._as_asked(response)
        if self.is_untouched:
            return response
        return response | {"output": output, "usage": self.with_earlier_usage(response.get("usage"))}

    def shown(self, event: Json) -> Json | None:
        kind = event.get("type")
        if "output_index" in event:
            if (index := event["output_index"]) not in self._places:
                hidden = self._hides(event.get("item") or {})
                self._places[index] = None if hidden else self._items
                self._items += not hidden
            if (place := self._places[index]) is None:
                return None
            event = event if place == index else event | {"output_index": place}
        elif "item" in event and self._hides(event["item"]):  # some servers do not count their items
            return None
        elif kind in _OPENINGS:
            if self._has_begun:
                return None
            self._id = {"id": event["response"].get("id")}
            event = event | {"response": self._as_asked(event["response"])}
        elif kind in _ENDINGS:
            event = event | {"response": self.whole(event["response"])}
            if self.goes_on:
                return None
        if self._has_begun and "response" in event:
            event = event | {"response": event["response"] | self._id}
        self._events += 1
        return event if self.is_untouched else event | {"sequence_number": self._events - 1}

    def is_last(self, event: Json) -> bool:
        return event.get("type") in _ENDINGS
