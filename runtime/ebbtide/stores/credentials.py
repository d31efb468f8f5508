"""What of a conversation's options and tools may be stored.

Anything can be a credential in a header, a query or a URL, so only what is known to be harmless stays there.
Elsewhere the names are an SDK's own, and say what they hold.
"""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit, urlunsplit

_CARRIER = re.compile(r"(?:.*_)?(?:headers?|query|query_params|cookies|env)|params")
_HARMLESS_FIELD = re.compile(
    r"anthropic_(?:beta|version)|openai_beta|api_version|accept|content_type|user_agent|x_title"
)
_SECRET = re.compile(
    r"(?:^|_)(?:auth|authori[sz]ation|authentication|oauth|secrets?|passwords?|passwd|passphrase|credentials?"
    r"|cookie|bearer|jwt|apikey|keys?|token|connection_string|dsn)(?:_|$)|^(?:(?:api|access)_)?tokens$"
)
_NO_SECRET = re.compile(
    r"prompt_cache_key|(?:bos|eos|pad|stop)_token.*|(?:issue|project|sort|partition|primary)_keys?"
)
_URL = re.compile(r"[a-zA-Z][\w+.-]*://\S+")
_HARMLESS_PATH = re.compile(
    r"(?:/(?:mcp|sse|api|http|stream|openai|anthropic|v\d{1,2}(?:(?:alpha|beta)\d?)?))*/?"
)
# These go to the model, or choose what it is shown, so a change would change the conversation.
_CONTENT = (
    "variables",
    "filters",
    "description",
    "input_examples",
    "$schema",
    "$id",
    "$ref",
    "$defs",
    "definitions",
)


def without_credentials(value: Any) -> Any:
    if isinstance(value, str):
        return _harmless_url(value) if _URL.fullmatch(value) else value
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    if not isinstance(value, dict) or _is_schema(value):
        return value
    kept = {}
    for key, item in value.items():
        name = _snake(key)
        if key in _CONTENT or not isinstance(item, str | list | dict):
            kept[key] = item
        elif _CARRIER.fullmatch(name):
            if isinstance(item, dict) and (fields := _harmless_fields(item)):
                kept[key] = fields
        elif not _SECRET.search(name) or _NO_SECRET.fullmatch(name):
            kept[key] = without_credentials(item)
    return kept


def _is_schema(value: dict[str, Any]) -> bool:
    """A schema names fields, such as "password", and holds none of their values."""
    properties = value.get("properties")
    if not isinstance(properties, dict) or not properties:
        return False
    return all(isinstance(item, dict | bool) for item in properties.values())


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()


def _harmless_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if _HARMLESS_FIELD.fullmatch(_snake(name))}


def _harmless_url(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    path = parts.path if _HARMLESS_PATH.fullmatch(parts.path) else ""
    query = urlencode(_harmless_fields(dict(parse_qsl(parts.query))))
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], path, query, ""))
