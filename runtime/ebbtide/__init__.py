"""ebbtide keeps an LLM conversation inside its context window."""

from ebbtide_actors.compactor.checkpoint.evidence import Evidence
from ebbtide_actors.messages import CompressionResult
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
    PassedThrough,
    RequestAssembled,
    UsageRecorded,
)
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.setup import SummaryJob
from ebbtide_actors.model.usage import CachePlan, Usage

from .conversation.handle import Conversation
from .conversation.pages import Entry
from .conversation.reply import Reply, ToolCall
from .conversation.request import Request
from .conversation.status import Status
from .conversation.stream import Stream
from .providers.rules import Rules
from .recall.search import Hit
from .recall.tools import recall_tools
from .runtime import Runtime
from .standalone import ContextManager, ContextState, ProgressiveCompressor
from .stores.catalogue import Listing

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
    "Entry",
    "Error",
    "Event",
    "Evidence",
    "Hit",
    "InvalidMessage",
    "Lagged",
    "LimitExceeded",
    "Listing",
    "OutputOffloaded",
    "PassedThrough",
    "Policy",
    "ProgressiveCompressor",
    "Reply",
    "Request",
    "RequestAssembled",
    "Rules",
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

for _name in __all__:  # so that tracebacks and help() show the name that users import
    globals()[_name].__module__ = __name__
