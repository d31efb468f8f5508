"""ebbtide keeps an LLM conversation inside its context window."""

from ebbtide_actors.cache_planner.rules import CachePlan
from ebbtide_actors.compactor.evidence import Evidence
from ebbtide_actors.compactor.plan import CompressionResult
from ebbtide_actors.errors import (
    Conflict,
    Error,
    InvalidMessage,
    LimitExceeded,
    StoreError,
    UnknownHandle,
    WindowTooSmall,
)
from ebbtide_actors.events import (
    BudgetLevelChanged,
    CacheMissed,
    CompactionApplied,
    CompactionFailed,
    CompactionStarted,
    Event,
    Lagged,
    OutputOffloaded,
    RequestAssembled,
    UsageRecorded,
)
from ebbtide_actors.policy import Policy
from ebbtide_actors.ports import SummaryJob
from ebbtide_actors.usage import Usage

from .assembler import Request
from .conversation import Conversation
from .manager import ContextManager, ContextState, ProgressiveCompressor
from .recall_definitions import recall_tools
from .recording import Reply, ToolCall
from .runtime import Runtime
from .search import Hit
from .status import Status
from .streaming import Stream

__all__ = [
    "BudgetLevelChanged",
    "CacheMissed",
    "CachePlan",
    "CompactionApplied",
    "CompactionFailed",
    "CompactionStarted",
    "CompressionResult",
    "Conflict",
    "ContextManager",
    "ContextState",
    "Conversation",
    "Error",
    "Event",
    "Evidence",
    "Hit",
    "InvalidMessage",
    "Lagged",
    "LimitExceeded",
    "OutputOffloaded",
    "Policy",
    "ProgressiveCompressor",
    "Reply",
    "Request",
    "RequestAssembled",
    "Runtime",
    "Status",
    "StoreError",
    "Stream",
    "SummaryJob",
    "ToolCall",
    "UnknownHandle",
    "Usage",
    "UsageRecorded",
    "WindowTooSmall",
    "recall_tools",
]
