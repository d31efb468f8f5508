"""A request's content, from which its caller gets copies. Each message in it was encoded once."""

from collections.abc import Iterable
from io import SEEK_END, BytesIO

import msgspec
from msgspec import Struct

from ebbtide_actors.model.message import Json

# A conversation's latest body, with what it was joined from. A `BytesIO` gives out its own bytes, and copies
# them before a write only while somebody still holds them. So the next body mostly costs what it adds.
Spare = list[tuple[BytesIO, bytes, list[bytes]]]

_RESTLESS = 4  # messages at the end, among which markers move
_encode = msgspec.json.Encoder().encode


class Messages:
    """A list of wire messages, each beside its JSON. The list may be changed; its items may not."""

    __slots__ = ("encoded", "items")

    def __init__(self, items: Iterable[Json] = (), encoded: Iterable[bytes] = ()) -> None:
        self.items, self.encoded = list(items), list(encoded)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, position: int) -> Json:
        return self.items[position]

    def __setitem__(self, position: int, message: Json) -> None:
        self.items[position], self.encoded[position] = message, _encode(message)

    def insert(self, position: int, message: Json) -> None:
        self.items.insert(position, message)
        self.encoded.insert(position, _encode(message))

    def truncate(self, length: int) -> None:
        del self.items[length:], self.encoded[length:]

    def copy(self) -> "Messages":
        return Messages(self.items, self.encoded)


class Payload(Struct, frozen=True):
    """Other requests share its parts, so none of them is ever handed out."""

    fields: Json  # the SDK's arguments, but for the messages
    key: str  # of the messages
    messages: Messages
    spare: Spare

    def params(self) -> Json:
        params: Json = msgspec.to_builtins(self.fields | {self.key: self.messages.items})  # a deep copy
        return params

    def body(self, fields: Json) -> bytes:
        """`fields` and the messages as one JSON object."""
        opening = _encode({k: v for k, v in fields.items() if k != self.key} | {self.key: []})[:-2]
        pieces = self.messages.encoded
        try:
            buffer, earlier_opening, earlier = self.spare.pop()  # so that no other thread has it
        except IndexError:
            buffer, earlier_opening, earlier = BytesIO(), b"", []
        kept = min(len(earlier), len(pieces)) - _RESTLESS
        if kept > 0 and opening == earlier_opening and pieces[:kept] == earlier[:kept]:
            buffer.seek(-1 - sum(len(piece) + 1 for piece in earlier[kept:]), SEEK_END)
            buffer.write(b",".join(pieces[kept:]) + b"]}")
            buffer.truncate()
        else:
            first, *rest = pieces or [b""]
            parts = [opening + first, *rest]
            parts[-1] += b"]}"
            buffer = BytesIO(b",".join(parts))
        body = buffer.getvalue()
        self.spare[:] = [(buffer, opening, pieces)]
        return body
