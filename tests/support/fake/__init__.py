"""A strict stand-in for four LLM APIs. It judges the product's requests, so it shares no code with it."""

from .provider import FakeProvider
from .replies import Turn
from .rules import STAND_IN_SIGNATURE, Rejected
from .wire import FORMATS, assistant, extends, messages_of, results, tool, user, without_markers

__all__ = [
    "FORMATS",
    "STAND_IN_SIGNATURE",
    "FakeProvider",
    "Rejected",
    "Turn",
    "assistant",
    "extends",
    "messages_of",
    "results",
    "tool",
    "user",
    "without_markers",
]
