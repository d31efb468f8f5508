"""ebbtide keeps an LLM conversation inside its context window."""

from ebbtide_actors.cache_planner.rules import CachePlan
from ebbtide_actors.compactor.checkpoint.evidence import Evidence
from ebbtide_actors.compactor.planning.plan import CompressionResult
from ebbtide_actors.model.errors import (
    Conflict,
    Error,
    InvalidMessage,
    LimitExceeded,
    StoreError,
    UnknownHandle,
    WindowTooSmall,
)
from ebbtide_actors.model.events import (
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
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.usage import Usage
from ebbtide_actors.ports import SummaryJob

from .assembler.request import Request
from .conversation.handle import Conversation
from .conversation.reply import Reply, ToolCall
from .conversation.status import Status
from .conversation.stream import Stream
from .recall.search import Hit
from .recall.tools import recall_tools
from .runtime import Runtime
from .standalone import ContextManager, ContextState, ProgressiveCompressor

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
