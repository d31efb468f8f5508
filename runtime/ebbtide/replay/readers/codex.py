"""Codex's rollout files. Their `response_item` records are items of the Responses API."""

from typing import Any

from ebbtide_actors.model.message import Json, Message

from ...formats import FORMATS
from ...formats.fields import figure, need, objects
from ...formats.openai_responses import OpenAIResponses
from .base import OFF_BRANCH, AgentLog

_NEVER_SENT = ("ghost_snapshot", "other")
_SUMMARIES = ("compaction", "compaction_summary", "context_compaction")
_CONTEXT = ("<environment_context>", "<user_", "<turn_aborted>", "<skill>", "<subagent_", "# AGENTS.md")


class Codex(AgentLog):
    name = "a Codex log"
    format = FORMATS[OpenAIResponses.name]
    is_wire = True

    @staticmethod
    def recognises(record: Json) -> bool:
        is_wrapped = record.get("type") in ("session_meta", "response_item") and "payload" in record
        return is_wrapped or record.get("record_type") == "state"

    def take(self, record: Json) -> None:
        kind, time = record.get("type"), record.get("timestamp")
        if kind == "response_item":
            self._take_item(need(record, "payload", dict), time)
        elif kind == "event_msg":
            self._take_event(need(record, "payload", dict))
        elif kind == "turn_context":
            self.count_model(need(record, "payload", dict).get("model"))
        elif kind == "session_meta":
            for instructions in objects([need(record, "payload", dict).get("base_instructions")]):
                self.system = need(instructions, "text", str)
        elif kind == "compacted":
            payload = need(record, "payload", dict)
            summary = self.format.text_message("user", str(payload.get("message") or ""))
            self.add_summary(objects(payload.get("replacement_history")) or [summary], time)
        elif kind and "payload" not in record:  # early versions wrote bare items
            self._take_item(record, None)

    def _take_item(self, item: Json, time: Any) -> None:
        if isinstance(output := item.get("output"), dict) and "content" in output:  # beside "success"
            item = item | {"output": output["content"]}
        if item.get("type") in _SUMMARIES:
            self.add_summary([item], time)
        elif item.get("type") not in _NEVER_SENT:
            self.add(item, time)

    def _take_event(self, event: Json) -> None:
        """Most events repeat an item for the screen."""
        stated = figure(event, "model_context_window") or figure(event, "info", "model_context_window")
        self.window = stated or self.window
        if event.get("type") == "thread_rolled_back":
            prompts = [at for at, (message, _) in enumerate(self.turns) if _is_prompt(message)]
            if undone := prompts[::-1][: figure(event, "num_turns")]:
                self.left_out[OFF_BRANCH] += len(self.turns) - undone[-1]
                del self.turns[undone[-1] :]


def _is_prompt(message: Message) -> bool:
    return message.role == "user" and not message.results and not message.text.lstrip().startswith(_CONTEXT)
