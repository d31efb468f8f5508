"""A request's list of messages, kept in the order of turns that its server takes."""

from collections.abc import Sequence
from typing import Literal

from ebbtide_actors.model.message import Json, Message

from ..formats.base import Format
from ..formats.payload import Messages

OPENER = "(The conversation begins.)"
CONTINUE = "(Continue.)"
_RECEIVED = "(I have the results.)"

Kind = Literal["none", "system", "user", "reply", "results"]
Mark = tuple[int, Kind, Json | None]  # the length, the last kind, and the last message, which a merge changes


class Turns:
    def __init__(self, format: Format, alternate: bool) -> None:
        self._format, self._alternate = format, alternate
        self.messages = Messages()
        self.last: Kind = "none"
        self.open_uses: set[str] = set()  # calls of server tools, which only bare results may follow
        self._opened_at = 0

    def mark(self) -> Mark:
        return len(self.messages), self.last, self.messages[-1] if self.messages else None

    def resume(self, mark: Mark) -> None:
        length, self.last, message = mark
        self.messages.truncate(length)
        self.open_uses.clear()
        if message and self.messages[-1] is not message:
            self.messages[-1] = message

    def add(self, kind: Kind, *messages: Json) -> None:
        for message in messages:
            self.messages.insert(len(self.messages), message)
        self.last = self.last if kind == "system" and self.last == "none" else kind

    def say(self, text: str) -> None:
        self.user(self._format.text_message("user", text))

    def user(self, message: Json, beside_results: bool = False) -> None:
        """`beside_results` where it came in one message with the results before it."""
        self.abandon_uses()
        if self.last == "results" and self._alternate:
            self.add("reply", self._format.text_message("assistant", _RECEIVED))
        if self.last == "user" and self._alternate:
            self.messages[-1] = self._format.merge(self.messages[-1], message)
        elif self.last == "results" and beside_results:
            self.messages[-1], self.last = self._format.join(self.messages[-1], message), "user"
        else:
            self.add("user", message)

    def reply(self, messages: list[Json], originals: Sequence[Message]) -> None:
        """`originals` are given where the reply goes out as it came, with its hosted tools."""
        if not (continues := any(original.continues for original in originals)):
            self.abandon_uses()
        if self._alternate or self._format.user_first:
            if self.last == "none" and not self._format.opens_itself(messages[0]):
                self.say(OPENER)
            elif self.last == "reply" and not continues:
                self.say(CONTINUE)  # or the server would merge two replies into one
        if not self.open_uses:
            self._opened_at = len(self.messages)
        self.add("reply", *messages)
        for original in originals:
            if original.other:
                self.open_uses = self.open_uses.union(original.open_uses).difference(original.closed_uses)

    def abandon_uses(self) -> None:
        for position in range(self._opened_at, len(self.messages)) if self.open_uses else ():
            self.messages[position] = self._format.without_uses(self.messages[position], self.open_uses)
        self.open_uses.clear()
