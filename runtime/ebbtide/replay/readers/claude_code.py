"""Claude Code's session logs, and what it prints with `--output-format stream-json`."""

from collections.abc import Sequence
from typing import Any

from ebbtide_actors.model.message import Json

from ...formats.fields import need, objects
from ..times import seconds
from . import blocks
from .base import FAILED, OFF_BRANCH, AgentLog
from .tree import last_branch


class ClaudeCode(AgentLog):
    name = "a Claude Code log"
    is_wire = True

    def __init__(self) -> None:
        super().__init__()
        self._replies: dict[str, int] = {}  # each one's place among the turns, by the provider's id

    @staticmethod
    def recognises(record: Json) -> bool:
        return _is_message(record) and "content" in _message(record)

    def live(self, records: list[Json]) -> Sequence[int]:
        # A sub-agent's own file is all side chain.
        is_aside = all(_is_aside(record) for record in records if _is_message(record))
        places = [at for at, record in enumerate(records) if is_aside or not _is_aside(record)]
        own = [records[at] for at in places]
        said = [at for at, record in enumerate(own) if _is_message(record)]
        self.left_out["messages of sub-agents"] = sum(map(_is_message, records)) - len(said)

        branch = last_branch(own, "uuid", [_parent(record) for record in own], said[-1])
        # Parallel calls fork the tree too: some pieces of a reply, and their results, hang beside the branch.
        replies = {_reply_id(own[at]) for at in branch} - {""}
        branch |= {at for at in said if _reply_id(own[at]) in replies}
        calls = {id for at in branch for id in _ids(own[at], "id")}
        branch |= {at for at in said if calls & _ids(own[at], "tool_use_id")}
        kept = {str(own[at].get("uuid")) for at in branch}  # a resumed session repeats records
        self.left_out[OFF_BRANCH] = sum(str(own[at].get("uuid")) not in kept for at in said)
        return [places[at] for at in sorted(branch)]

    def take(self, record: Json) -> None:
        time = record.get("timestamp")
        for attachment in objects([record.get("attachment")]):
            if attachment.get("type") == "queued_command":  # typed while the agent was at work
                self.say("user", _as_blocks(attachment.get("prompt")), time)
        if not _is_message(record):
            return
        message = need(record, "message", dict)
        content = _as_blocks(message.get("content"))
        if record.get("isCompactSummary"):
            self.add_summary([{"role": "user", "content": blocks.injected(content)}], time)
        elif record["type"] == "user":
            is_meta = record.get("isMeta") and not _ids(record, "tool_use_id")
            self.say("user", blocks.injected(content) if is_meta else content, time)
        elif record.get("isApiErrorMessage") or message.get("model") == "<synthetic>":
            self.left_out[FAILED] += 1
        elif (id := _reply_id(record)) in self._replies:
            self._extend(self._replies[id], content, time)
        elif content:
            if id:
                self._replies[id] = len(self.turns)
            self.count_model(message.get("model"))
            self.say("assistant", content, time)

    def _extend(self, place: int, content: list[Json], time: Any) -> None:
        """A reply has a record for each block, and the results of its first calls may come between them."""
        wire = self.turns[place][0].wire
        if new := [block for block in content if block not in wire["content"]]:
            self.open_calls.update(call.id for call in self.format.parse(wire | {"content": new}).calls)
            self.turns[place] = self.format.parse(wire | {"content": wire["content"] + new}), seconds(time)


def _is_message(record: Json) -> bool:
    return record.get("type") in ("user", "assistant")


def _is_aside(record: Json) -> bool:
    return bool(record.get("isSidechain") or record.get("parent_tool_use_id"))


def _parent(record: Json) -> object:
    """A compaction starts a new tree, but the conversation goes on."""
    if record.get("subtype") == "compact_boundary" or record.get("isCompactSummary"):
        return record.get("parentUuid") or record.get("logicalParentUuid") or ""
    return record.get("parentUuid", "")


def _message(record: Json) -> Json:
    return next(iter(objects([record.get("message")])), {})


def _reply_id(record: Json) -> str:
    return str(_message(record).get("id") or "")


def _ids(record: Json, key: str) -> set[str]:
    return {str(block[key]) for block in objects(_message(record).get("content")) if key in block}


def _as_blocks(content: Any) -> list[Json]:
    return content if isinstance(content, list) else blocks.text(content)
