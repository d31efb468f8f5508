"""The logs of agents and frameworks. A new kind is a file beside these and a row here."""

from ebbtide_actors.model.message import Json

from .base import LogReader
from .claude_code import ClaudeCode
from .codex import Codex
from .langchain import LangChain
from .pi import Pi
from .pydantic_ai import PydanticAI

READERS: tuple[type[LogReader], ...] = (ClaudeCode, Codex, Pi, PydanticAI, LangChain)


def find_reader(records: list[Json]) -> LogReader | None:
    return next((reader() for reader in READERS if any(map(reader.recognises, records))), None)
