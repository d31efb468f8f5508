"""OpenAI Chat Completions."""

import re
from typing import Any, ClassVar

from msgspec import Raw

from ebbtide_actors.model.message import Json

from ...formats import FORMATS
from ...formats.fields import figure, objects
from ...formats.normalize import decoded
from ...formats.openai_common import as_parts
from ...formats.payload import Payload
from ..http import Call
from .base import Dialect, leading_system


def openai_error(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class ChatDialect(Dialect):
    format = FORMATS["openai-chat"]
    path = re.compile(r"(?:/deployments/(?P<model>[^/]+))?/chat/completions$")
    unmanaged = ("functions",)
    no_calls: ClassVar[Json] = {"tool_choice": "none"}
    error = staticmethod(openai_error)

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._places: dict[Any, tuple[Any, int | None]] = {}  # this round's calls: id, and the caller's index
        self._calls = 0
        self._id: Any = None
        self._system_role: str | None = None

    def why_unmanaged(self) -> str | None:
        return "it asks for several choices" if figure(self.body, "n") > 1 else super().why_unmanaged()

    def take_system(self, options: Json, messages: list[Raw]) -> Any:
        first, system = messages[0], leading_system(messages, "text")
        self._system_role = decoded(first)["role"] if system else None
        return system

    def upstream_body(self, payload: Payload) -> bytes:
        messages = payload.messages
        if self._system_role and messages[0]["role"] == "system":
            messages[0] = messages[0] | {"role": self._system_role}
        # This format has no markers of its own. A caller that sends Claude's knows that they work.
        if self.marker and "cache_control" not in self.body:
            replies = (at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant")
            for at in {0, max(0, next(replies, 0) - 1), len(messages) - 1}:
                if parts := as_parts(messages[at].get("content") or [], "text"):
                    marked = parts[-1] | {"cache_control": {"type": "ephemeral"}}
                    messages[at] = messages[at] | {"content": [*parts[:-1], marked]}
        return super().upstream_body(payload)

    def next_round(self, response: Json | None) -> None:
        super().next_round(response)
        self._places.clear()

    def _hides(self, call: Json) -> bool:
        return self.is_hidden((call.get("function") or {}).get("name"))

    def _ending(self, choice: Json) -> Json:
        is_false = self.only_recalls and choice.get("finish_reason") == "tool_calls"
        return choice | {"finish_reason": "stop"} if is_false else choice

    def whole(self, response: Json) -> Json:
        choice = response["choices"][0]
        calls = [call for call in objects(choice["message"].get("tool_calls")) if not self._hides(call)]
        if self.is_untouched:
            return response
        contents = [each["choices"][0]["message"].get("content") for each in (*self.earlier, response)]
        message = {key: value for key, value in choice["message"].items() if key != "tool_calls"}
        if all(isinstance(content, str | None) for content in contents):
            message["content"] = "\n\n".join(filter(None, contents)) or None
        choice = self._ending(choice) | {"message": message | ({"tool_calls": calls} if calls else {})}
        return response | {"choices": [choice], "usage": self.with_earlier_usage(response.get("usage"))}

    def shown(self, event: Json) -> Json | None:
        self._id = self._id or event.get("id")
        if not (choices := event.get("choices")):
            is_unasked = not (self.body.get("stream_options") or {}).get("include_usage")
            if event.get("usage") and (self.goes_on or is_unasked):
                return None
            return event if self.is_untouched else self._relabelled(event)
        delta = dict(choices[0].get("delta") or {})
        calls = [placed for call in delta.pop("tool_calls", None) or () if (placed := self._placed(call))]
        if self.is_untouched:
            return event
        if self.earlier:  # clients would join two roles into one word
            delta.pop("role", None)
        choice = self._ending(choices[0]) | {"delta": delta | ({"tool_calls": calls} if calls else {})}
        choice |= {"finish_reason": None} if self.goes_on else {}
        is_empty = not (any(choice["delta"].values()) or choice.get("finish_reason"))
        return None if is_empty else self._relabelled(event | {"choices": [choice]})

    def _placed(self, call: Json) -> Json | None:
        """Some servers give every call the same index, so a name with another id starts a call too."""
        index, known = call.get("index"), self._places.get(call.get("index"))
        if not known or ((call.get("function") or {}).get("name") and call.get("id") != known[0]):
            hidden = self._hides(call)
            known = self._places[index] = call.get("id"), None if hidden else self._calls
            self._calls += not hidden
        return None if known[1] is None else call | {"index": known[1]}

    def _relabelled(self, event: Json) -> Json:
        usage = None if self.goes_on or not event.get("usage") else self.with_earlier_usage(event["usage"])
        return event | {"id": self._id} | ({"usage": usage} if "usage" in event else {})

    def is_last(self, event: Json) -> bool:
        return False  # `[DONE]` is
