"""Anthropic Messages, also as Vertex serves it."""

import re
from typing import Any, ClassVar

from msgspec import Raw

from ebbtide_actors.model.message import Json

from ...formats import FORMATS
from ...formats.fields import objects
from ..http import Call
from .base import Dialect

_ERRORS = {400: "invalid_request_error", 404: "not_found_error", 413: "request_too_large"}


class AnthropicDialect(Dialect):
    format = FORMATS["anthropic"]
    path = re.compile(
        r"/v1/messages$|/anthropic/models/(?P<model>(?!count-tokens)[^/:]+):(?:streamR|r)awPredict$"
    )
    unmanaged = ("thread", "resumption")
    no_calls: ClassVar[Json] = {"tool_choice": {"type": "none"}}

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._places: dict[int, int | None] = {}  # of this round's blocks, as the caller counts them
        self._blocks = 0
        self._usage: Json | None = None  # as this round's first event gave it

    @property
    def wants_hour_cache(self) -> bool:
        return b'"1h"' in self.marker

    def take_system(self, options: Json, messages: list[Raw]) -> Any:
        return options.pop("system", None)

    def unstreamed(self) -> tuple[str, str]:
        return self.call.path.replace(":streamRawPredict", ":rawPredict"), self.call.query

    @staticmethod
    def error(status: int, message: str) -> Json:
        return {"type": "error", "error": {"type": _ERRORS.get(status, "api_error"), "message": message}}

    def _hides(self, block: Json) -> bool:
        return block.get("type") == "tool_use" and self.is_hidden(block.get("name"))

    def _ending(self, fields: Json) -> Json:
        is_false = self.only_recalls and fields.get("stop_reason") == "tool_use"
        return fields | {"stop_reason": "end_turn"} if is_false else fields

    def whole(self, response: Json) -> Json:
        content = self.after_earlier([b for b in objects(response["content"]) if not self._hides(b)])
        if self.is_untouched:
            return response
        return self._ending(response) | {
            "content": content,
            "usage": self.with_earlier_usage(response.get("usage")),
        }

    def shown(self, event: Json) -> Json | None:
        kind = event.get("type")
        if kind == "content_block_start":
            hidden = self._hides(event["content_block"])
            self._places[event["index"]] = None if hidden else self._blocks
            self._blocks += not hidden
        if "index" in event:
            place = self._places[event["index"]]
            return None if place is None else event if place == event["index"] else event | {"index": place}
        if kind == "message_start":
            is_first, self._usage = self._usage is None, event["message"].get("usage") or {}
            return event if is_first else None
        if self.goes_on and kind in ("message_delta", "message_stop"):
            return None
        if kind == "message_delta" and not self.is_untouched:
            later = {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
            usage = self.with_earlier_usage((self._usage or {}) | later)
            return event | {"delta": self._ending(event["delta"]), "usage": usage}
        return event

    def is_last(self, event: Json) -> bool:
        return event.get("type") == "message_stop"
