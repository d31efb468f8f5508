"""Gemini's API and its SDK take both camelCase and snake_case, so every key has two spellings."""

import functools
import re
from typing import Any

from ebbtide_actors.model.message import Json

CALL, RESPONSE = ("functionCall", "function_call"), ("functionResponse", "function_response")
SIGNATURE = ("thoughtSignature", "thought_signature")


def key_in(item: Json, spellings: tuple[str, ...]) -> str | None:
    for key in spellings:
        if item.get(key) is not None:
            return key
    return None


@functools.lru_cache(maxsize=256)
def _snake_key(key: str) -> str:
    return re.sub("(?<=[a-z])([A-Z])", r"_\1", key).lower()


def camel_key(key: str) -> str:
    return re.sub("_([a-z])", lambda match: match[1].upper(), key)


def snaked(item: Any) -> Json:
    """An object's own keys in snake_case."""
    pairs = item.items() if isinstance(item, dict) else ()
    return {_snake_key(key): value for key, value in pairs}
