"""A request's content, from which its caller gets copies. Each message in it was encoded once."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from ebbtide_actors.model.message import Json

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

    def params(self) -> Json:
        params: Json = msgspec.to_builtins(self.fields | {self.key: self.messages.items})  # a deep copy
        return params

    def body(self, fields: Json) -> bytes:
        """`fields` and the messages as one JSON object, in a single copy of their bytes."""
        opening = _encode({k: v for k, v in fields.items() if k != self.key} | {self.key: []})[:-2]
        pieces = self.messages.encoded.copy() or [b""]
        pieces[0] = opening + pieces[0]
        pieces[-1] += b"]}"
        return b",".join(pieces)
