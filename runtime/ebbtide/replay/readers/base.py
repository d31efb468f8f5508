"""What a reader provides, and what all of them do with the messages that they find."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from ebbtide_actors.model.message import Entry, Json, Message, Stamp

from ...assembler.convert import history_in
from ...formats import FORMATS
from ...formats.anthropic import Anthropic
from ...formats.base import Format
from ...formats.fields import objects
from ...formats.normalize import Malformed
from ...formats.openai_chat import OpenAIChat
from ..times import seconds

OFF_BRANCH = "messages on abandoned branches"
FAILED = "failed or aborted replies"
COMPACTIONS = "the agent's own compactions"
_ORPHANS = "tool results that answer no call"


class AgentLog(ABC):
    """Collects the conversation of one log, as it would be had nothing been compacted."""

    name: ClassVar[str]
    format: ClassVar[Format] = FORMATS[Anthropic.name]  # of what it adds; this one has a place for everything
    is_wire: ClassVar[bool] = False  # the agent itself sends that format, whatever the model

    def __init__(self) -> None:
        self.turns: list[tuple[Message, float | None]] = []
        self.system: str | None = None
        self.window: int | None = None
        self.models = Counter[str]()
        self.left_out = Counter[str]()
        self.open_calls = Counter[str]()

    @staticmethod
    @abstractmethod
    def recognises(record: Json) -> bool:
        """Whether a record could only be of this kind of log."""

    @abstractmethod
    def take(self, record: Json) -> None:
        """Raises `Malformed`."""

    def live(self, records: list[Json]) -> Sequence[int]:
        """The positions of the records that belong to the conversation."""
        return range(len(records))

    def read(self, records: list[Json]) -> None:
        for position in self.live(records):
            try:
                self.take(records[position])
            except Malformed as fault:
                raise Malformed(
                    f"record {position + 1}", f"{fault.path[1:]} {fault.problem}".strip()
                ) from None

    def add(self, wire: Json, time: Any) -> None:
        """Without results whose calls are not there: a log may start anywhere, or hold a result twice."""
        if wire.get("content") in ("", []) and "role" in wire:
            return
        message = self.format.parse(wire)
        self.open_calls.update(call.id for call in message.calls)
        if orphans := [result.block for result in message.results if self.open_calls[result.call_id] < 1]:
            self.left_out[_ORPHANS] += len(orphans)
            if rest := [block for block in objects(wire.get("content")) if block not in orphans]:
                self.add(wire | {"content": rest}, time)
        else:
            self.open_calls.subtract(result.call_id for result in message.results)
            self.turns.append((message, seconds(time)))

    def say(self, role: str, blocks: list[Json], time: Any = None) -> None:
        self.add({"role": role, "content": blocks}, time)

    def add_summary(self, summary: Sequence[Json], time: Any) -> None:
        """An agent's summary is needed only where the log lacks the history behind it."""
        if any(message.role == "assistant" for message, _ in self.turns):
            self.left_out[COMPACTIONS] += 1
        else:
            for wire in summary:
                self.add(wire, time)

    def count_model(self, model: Any) -> None:
        if model and isinstance(model, str):
            self.models[model] += 1

    def main_model(self) -> str | None:
        return max(self.models, key=self.models.__getitem__, default=None)

    def format_for(self, model: str | None) -> str:
        return self.format.name if self.is_wire or "claude" in (model or "").lower() else OpenAIChat.name

    def written_in(self, format: Format) -> tuple[str | None, list[Json], list[float | None]]:
        """The system prompt, the messages and their times."""
        opening = next((at for at, (message, _) in enumerate(self.turns) if message.role != "system"), 0)
        prompts = (self.system, *(message.text for message, _ in self.turns[:opening]))
        turns, stamp = self.turns[opening:], Stamp(0, format=self.format.name)
        entries = [Entry(index, 0, stamp, message, 0) for index, (message, _) in enumerate(turns)]
        written = list(history_in(format, entries))
        times = [turns[entry.index][1] for entry, _ in written]
        return "\n\n".join(filter(None, prompts)) or None, [wire for _, wire in written], times

    def notes(self, format: Format) -> list[str]:
        left_out = +self.left_out
        if format is not self.format:
            left_out += Counter(reasoning=sum(message.reasoning is not None for message, _ in self.turns))
        notes = [
            f"The file is read as {self.name}. Such files lack the tool definitions and often the system "
            "prompt, so the real requests were larger."
        ]
        if left_out:
            notes.append(f"Left out: {', '.join(f'{what} ({count:,})' for what, count in left_out.items())}.")
        if len(self.models) > 1:
            notes.append(f"The file names several models ({', '.join(self.models)}); one plays throughout.")
        return notes
