"""Gemini's generateContent."""

import re
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlencode

from msgspec import Raw

from ebbtide_actors.model.message import Json

from ...formats import FORMATS
from ...formats.fields import figure, objects
from ...formats.gemini_keys import CALL, key_in, snaked
from .base import Dialect

_STATUSES = {400: "INVALID_ARGUMENT", 413: "INVALID_ARGUMENT", 502: "UNAVAILABLE", 503: "UNAVAILABLE"}
_OPTIONS = ("tool_config", "safety_settings", "labels")


def _parts_of(response: Json) -> list[Json]:
    return [
        part
        for one in objects(response.get("candidates"))[:1]
        for part in objects(one.get("content", {}).get("parts"))
    ]


class GeminiDialect(Dialect):
    format = FORMATS["gemini"]
    path = re.compile(r"/models/(?P<model>[^/:]+)(?::|%3A)(?:streamG|g)enerateContent$")
    unmanaged = ("cachedContent", "cached_content")
    no_calls: ClassVar[Json] = {"tool_config": {"functionCallingConfig": {"mode": "NONE"}}}
    _in_hidden_call = False
    _id: Any = None  # clients take another for a stream that started over

    @property
    def streams(self) -> bool:
        return self.call.path.endswith("streamGenerateContent")

    def why_unmanaged(self) -> str | None:
        if figure(snaked(snaked(self.body).get("generation_config")), "candidate_count") > 1:
            return "it asks for several candidates"
        if any(isinstance(self.body.get(key), dict) for key in ("contents", "tools")):
            return "it has an object in place of a list"
        is_array = self.streams and ("alt", "sse") not in parse_qsl(self.call.query)
        return "it streams without alt=sse" if is_array else super().why_unmanaged()

    def take_system(self, options: Json, messages: list[Raw]) -> Any:
        system = options.pop("systemInstruction", None) or options.pop("system_instruction", None)
        return system.get("parts", system) if isinstance(system, dict) else system

    def as_options(self, fields: Json) -> Json:
        given = snaked(fields)
        options = snaked(given.pop("generation_config", None)) | {
            k: given.pop(k) for k in _OPTIONS if k in given
        }
        return options | ({"http_options": {"extra_body": given}} if given else {})

    def unstreamed(self) -> tuple[str, str]:
        query = urlencode([pair for pair in parse_qsl(self.call.query) if pair[0] != "alt"])
        return self.call.path.replace("streamGenerateContent", "generateContent"), query

    @staticmethod
    def error(status: int, message: str) -> Json:
        return {"error": {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}}

    def error_event(self, body: Json) -> Json:
        return {"error": {"code": 500} | body["error"]}

    def _hides(self, part: Json) -> bool:
        if not (key := key_in(part, CALL)):
            return False
        if name := part[key].get("name"):  # the pieces that follow have none
            self._in_hidden_call = self.is_hidden(name)
        return self._in_hidden_call

    def _with_parts(self, response: Json, parts: list[Json], is_last: bool) -> Json:
        candidate = next(iter(objects(response.get("candidates"))), {})
        content = {"role": "model", "parts": parts or [{"text": ""}]}
        usage = self.with_earlier_usage(response.get("usageMetadata"), "usageMetadata")
        kept = {key: value for key, value in candidate.items() if is_last or key != "finishReason"}
        return response | {"candidates": [kept | {"content": content}], "usageMetadata": usage or {}}

    def whole(self, response: Json) -> Json:
        parts = self.after_earlier([part for part in _parts_of(response) if not self._hides(part)])
        return response if self.is_untouched else self._with_parts(response, parts, True)

    def shown(self, event: Json) -> Json | None:
        parts = [part for part in _parts_of(event) if not self._hides(part)]
        self._id = self._id or event.get("responseId")
        if self.is_untouched or "error" in event:
            return event
        is_last = self.is_last(event) and not self.goes_on
        return (
            self._with_parts(event | {"responseId": self._id}, parts, is_last) if parts or is_last else None
        )

    def is_last(self, event: Json) -> bool:
        return any(candidate.get("finishReason") for candidate in objects(event.get("candidates")))
