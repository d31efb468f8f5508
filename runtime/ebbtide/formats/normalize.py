"""The door for everything that callers hand in: SDK objects become plain JSON that is ours to keep."""

import base64
import dataclasses
import enum
import json
import math
from collections.abc import Mapping
from typing import Any

import msgspec

from ebbtide_actors.model import metadata
from ebbtide_actors.model.errors import InvalidMessage, LimitExceeded

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
MAX_NESTING = 100
MAX_ID_LENGTH = 512
MAX_CALL_ID_LENGTH = 65_536

_SDK_ONLY = ("parsed", "parsed_arguments", "parsed_output")


class Malformed(Exception):
    """A fault at some path. Each level that it passes through puts its own key in front."""

    def __init__(self, path: str, problem: str, kind: type[Exception] = InvalidMessage) -> None:
        self.path, self.problem, self.kind = path, problem, kind

    def under(self, key: str | int) -> "Malformed":
        self.path = (f"[{key}]" if isinstance(key, int) else f".{key[:40]}") + self.path
        return self

    def public(self, root: str) -> Exception:
        path = self.path if len(self.path) < 200 else f"{self.path[:200]}…"
        return self.kind(f"{root}{path}: {self.problem}")


def checked_id(value: object, what: str) -> str:
    if not isinstance(value, str) or not value or repaired(value) != value:
        raise InvalidMessage(f"{what}: must be a non-empty string of valid Unicode")
    if len(value) > MAX_ID_LENGTH:
        raise LimitExceeded(f"{what}: is longer than {MAX_ID_LENGTH} characters")
    return value


def checked_metadata(given: object) -> dict[str, str | None]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidMessage("metadata: must map strings to strings")
    for key, value in given.items():
        if checked_id(key, "a key of metadata").startswith(metadata.OWN):
            raise InvalidMessage(f"metadata: keys that start with {metadata.OWN!r} are ebbtide's own")
        if value is not None and (not isinstance(value, str) or repaired(value) != value):
            raise InvalidMessage(f"metadata.{key[:40]}: must be a string of valid Unicode, or None")
    update: dict[str, str | None] = plain(given, "metadata")
    metadata.merged({}, update)
    return update


def repaired(text: str) -> str:
    """Lone surrogates, which no encoder or provider takes, become U+FFFD."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def decoded(body: bytes | msgspec.Raw, root: str = "response") -> Any:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        try:  # JavaScript writes half of a surrogate pair where it cuts a string
            return json.loads(bytes(body))
        except (ValueError, RecursionError):
            raise InvalidMessage(f"{root}: is not valid JSON") from None


def plain(value: Any, root: str) -> Any:
    return measured(value, root)[0]


def measured(value: Any, root: str) -> tuple[Any, int]:
    """A JSON copy of `value`, and about its size in bytes. Strings are shared, so size costs no time."""
    size = [0]
    try:
        result = _copy(value, 0, size)
    except Malformed as fault:
        raise fault.public(root) from None
    if size[0] > MAX_MESSAGE_BYTES:
        raise LimitExceeded(f"{root}: is larger than {MAX_MESSAGE_BYTES >> 20} MiB")
    return result, size[0]


def _copy(item: Any, depth: int, size: list[int]) -> Any:
    kind = type(item)
    if kind is str:
        if item.isascii():
            size[0] += len(item) + 4
            return item
        item = repaired(item)
        size[0] += len(item.encode()) + 4
        return item
    if kind is not dict and kind is not list:
        size[0] += 6
        if item is None or kind is bool or kind is int:
            return item
        if kind is float:
            if not math.isfinite(item):
                raise Malformed("", "must be a finite number")
            return item
        return _copy(_simplified(item), depth, size)
    if depth > MAX_NESTING:
        raise Malformed("", f"is nested deeper than {MAX_NESTING} levels", LimitExceeded)
    if size[0] > MAX_MESSAGE_BYTES:
        return None
    key: Any = 0
    try:
        if kind is list:
            items = []
            for key, element in enumerate(item):  # noqa: B007
                items.append(_copy(element, depth + 1, size))
            return items
        fields = {}
        for key, element in item.items():
            name = key if type(key) is str and key.isascii() else _key(key)
            size[0] += len(name) + 4
            fields[name] = _copy(element, depth + 1, size)
        return fields
    except Malformed as fault:
        raise fault.under(key if isinstance(key, int) else repaired(str(key))) from None


def _key(key: Any) -> str:
    if isinstance(key, str | int):
        return repaired(str(_simplified(key)))
    raise Malformed("", "keys must be strings")


def _simplified(item: Any) -> Any:
    if isinstance(item, msgspec.Raw):
        return decoded(item, "message")
    if hasattr(item, "model_dump") and not isinstance(item, type):
        return dump(item)
    if isinstance(item, enum.Enum):
        return item.value
    if isinstance(item, bytes):
        return base64.b64encode(item).decode()
    if isinstance(item, str):
        return str.__str__(item)
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, list | tuple):
        return list(item)
    if isinstance(item, int | float):
        return int(item) if isinstance(item, int) else float(item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return dataclasses.asdict(item)
    raise Malformed("", f"a {type(item).__name__} is not JSON")


def dump(model: Any) -> Any:
    """An SDK object as it would go over the wire."""
    # Google's SDK sets fields to None that were never on the wire, and leaves `role` to a default.
    google = type(model).__module__.startswith("google.")
    options = {"by_alias": True, "exclude_unset": not google, "exclude_none": google, "warnings": False}
    try:
        dumped = model.model_dump(mode="json", **options)
    except ValueError:  # lone surrogates
        dumped = model.model_dump(**options)
    _drop_sdk_fields(model, dumped)
    # A property, so no dump has it. After continuations, the other count is a sum.
    if google and "usageMetadata" in dumped and (first := getattr(model, "initial_prompt_token_count", None)):
        dumped["usageMetadata"]["initialPromptTokenCount"] = first
    return dumped


def _drop_sdk_fields(model: Any, dumped: Any) -> None:
    """Follows the objects, not the dump, so that a tool argument called "parsed" stays."""
    if isinstance(dumped, list):
        for pair in zip(model, dumped, strict=False):
            _drop_sdk_fields(*pair)
    elif isinstance(dumped, dict) and not isinstance(model, dict):
        for name in _SDK_ONLY:
            dumped.pop(name, None)
        for name, field in getattr(model, "__dict__", {}).items():
            if isinstance(child := dumped.get(name), dict | list):
                _drop_sdk_fields(field, child)
