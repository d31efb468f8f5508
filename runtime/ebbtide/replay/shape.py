"""Describes JSON that is no known conversation, for the refusal."""

import json
from typing import Any

_DEPTH, _KEYS, _LENGTH = 5, 6, 240
_LABELS = ("type", "role", "from", "kind")  # their values say what an object is


def sketch(value: Any) -> str:
    """The keys without the content, on one line."""
    text = _outline(value, _DEPTH)
    return text if len(text) <= _LENGTH else f"{text[:_LENGTH]}…"


def _outline(value: Any, depth: int) -> str:
    if isinstance(value, list):
        return f"[{_outline(value[0], depth - 1)}{', …' * (len(value) > 1)}]" if value and depth else "[…]"
    if not isinstance(value, dict):
        return "text" if isinstance(value, str) else json.dumps(value)
    shown = [_field(key, field, depth - 1) for key, field in list(value.items())[: _KEYS if depth else 0]]
    return f"{{{', '.join(shown + ['…'] * (len(shown) < len(value)))}}}"


def _field(key: str, value: Any, depth: int) -> str:
    name = json.dumps(key)
    if isinstance(value, list | dict):
        return f"{name}: {_outline(value, depth)}"
    return f"{name}: {json.dumps(value)}" if key in _LABELS else name
