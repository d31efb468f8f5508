"""pi's session files."""

from collections.abc import Sequence
from typing import Any

from ebbtide_actors.model.message import Json

from ...formats.fields import need, need_name, objects
from . import blocks
from .base import FAILED, OFF_BRANCH, AgentLog
from .tree import last_branch


class Pi(AgentLog):
    name = "a pi log"

    @staticmethod
    def recognises(record: Json) -> bool:
        return record.get("type") == "message" and any("role" in m for m in objects([record.get("message")]))

    def live(self, records: list[Json]) -> Sequence[int]:
        parents = [record.get("parentId", "") for record in records]  # the first version has none
        branch = last_branch(records, "id", parents, len(records) - 1)
        others = (record for at, record in enumerate(records) if at not in branch)
        self.left_out[OFF_BRANCH] = sum(map(self.recognises, others))
        return sorted(branch)

    def take(self, record: Json) -> None:
        kind, time = record.get("type"), record.get("timestamp")
        if kind == "message":
            self._take_message(need(record, "message", dict), time)
        elif kind == "compaction":
            self.add_summary([{"role": "user", "content": _from_pi(record)}], time)
        elif kind in ("branch_summary", "custom_message"):
            self.say("user", _from_pi(record), time)

    def _take_message(self, message: Json, time: Any) -> None:
        role, content = need(message, "role", str), _content(message.get("content"))
        if role in ("user", "system"):
            self.say(role, content, time)
        elif role == "toolResult":
            id = need_name(message, "toolCallId")
            self.say("user", blocks.result(id, content, bool(message.get("isError"))), time)
        elif role == "bashExecution":
            if not message.get("excludeFromContext"):
                ran = f"Ran `{message.get('command')}`\n{message.get('output') or ''}"
                self.say("user", blocks.injected(blocks.text(ran)), time)
        elif role != "assistant":
            self.say("user", _from_pi(message), time)
        elif message.get("stopReason") in ("aborted", "error"):  # pi does not send these again
            self.left_out[FAILED] += 1
        else:
            self.count_model(message.get("model"))
            self.say(role, content, time)


def _from_pi(record: Json) -> list[Json]:
    """A summary, or an extension's message."""
    return blocks.injected(_content(record.get("summary") or record.get("content")))


def _content(content: Any) -> list[Json]:
    if isinstance(content, list):
        return [block for part in content for block in _content(part)]
    match content:
        case {"type": "text"}:
            return blocks.text(content.get("text"))
        case {"type": "thinking"}:
            return blocks.thinking(content.get("thinking"), content.get("thinkingSignature"))
        case {"type": "image"}:
            return blocks.media(content.get("mimeType") or "image", content.get("data"))
        case {"type": "toolCall"}:
            return blocks.call(content.get("id"), content.get("name"), content.get("arguments"))
    return blocks.text(content)
