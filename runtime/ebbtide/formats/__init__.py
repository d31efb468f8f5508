"""The wire formats. A new one is a file beside these and a row here."""

from .anthropic import Anthropic
from .base import Format
from .gemini import Gemini
from .openai_chat import OpenAIChat
from .openai_responses import OpenAIResponses

FORMATS: dict[str, Format] = {
    format.name: format for format in (Anthropic(), OpenAIChat(), OpenAIResponses(), Gemini())
}


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name]
