"""The logs of agents and frameworks. A new kind is a file beside these and a row here."""

from ebbtide_actors.model.message import Json

from .base import AgentLog
from .claude_code import ClaudeCode
from .codex import Codex
from .langchain import LangChain
from .pi import Pi
from .pydantic_ai import PydanticAI

READERS: tuple[type[AgentLog], ...] = (ClaudeCode, Codex, Pi, PydanticAI, LangChain)


def find_reader(records: list[Json]) -> AgentLog | None:
    return next((reader() for reader in READERS if any(map(reader.recognises, records))), None)
