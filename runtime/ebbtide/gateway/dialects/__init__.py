"""How each format's API is spoken over HTTP."""

from .anthropic import AnthropicDialect
from .base import Dialect
from .gemini import GeminiDialect
from .openai_chat import ChatDialect
from .openai_responses import ResponsesDialect

_DIALECTS = (AnthropicDialect, ChatDialect, ResponsesDialect, GeminiDialect)


def dialect_of(method: str, path: str) -> type[Dialect] | None:
    """None for anything but a model call."""
    return next((kind for kind in _DIALECTS if kind.path.search(path)), None) if method == "POST" else None
