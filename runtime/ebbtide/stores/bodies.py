"""A message as it is stored: JSON in its own key order, with each long string replaced by its digest.

The paths to those strings are kept beside the JSON, so no content can pass for a reference.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec import Struct

from ebbtide_actors.model.message import Json

from .database import to_bytes

LONG = 16 * 1024  # characters
PART = 256 * 1024  # characters: a long string is handled in parts, so that no call holds the GIL for long
OVERLAP = 256  # each part repeats the start of the next, so that a scan finds what lies across the cut
Path = list[str | int]


class Packed(Struct, frozen=True):
    body: bytes
    paths: bytes = b""
    blobs: dict[str, list[bytes]] = {}


def encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a lone surrogate
        return json.dumps(value, separators=(",", ":")).encode()


def decode(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:
        return json.loads(body)


def pack(message: Json, size: int) -> Packed:
    if size < LONG and len(body := encode(message)) < LONG:
        return Packed(body)
    paths: list[Path] = []
    blobs: dict[str, list[bytes]] = {}

    def lighten(value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return {name: lighten(item, [*path, name]) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [lighten(item, [*path, place]) for place, item in enumerate(value)]
        if not isinstance(value, str) or len(value) < LONG:
            return value
        parts = [to_bytes(value[start : start + PART + OVERLAP]) for start in range(0, len(value), PART)]
        hashed = hashlib.sha256()
        for part in parts:
            hashed.update(part)
        paths.append(path)
        blobs[hashed.hexdigest()] = parts
        return hashed.hexdigest()

    body = encode(lighten(message, []))
    return Packed(body, encode(paths) if paths else b"", blobs)


def unpack(body: bytes, paths: bytes, blob: Callable[[str], str]) -> Json:
    message: Json = decode(body)
    if not isinstance(message, dict):
        raise ValueError("not a message")
    for *parents, last in decode(paths) if paths else ():
        holder: Any = message
        for step in parents:
            holder = holder[step]
        holder[last] = blob(holder[last])
    return message


def join(digest: str, parts: Iterable[bytes]) -> str:
    hashed, texts = hashlib.sha256(), []
    for part in parts:
        hashed.update(part)
        texts.append(part.decode("utf-8", "surrogatepass")[:PART])
    if hashed.hexdigest() != digest:
        raise ValueError("a long string is missing or changed")
    return "".join(texts)


def digests(body: bytes, paths: bytes) -> list[str]:
    """Those of the long strings in a stored message."""
    found: list[str] = []

    def note(digest: str) -> str:
        found.append(digest)
        return digest

    unpack(body, paths, note)
    return found
