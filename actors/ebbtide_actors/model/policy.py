"""When to compact, and how much to keep."""

from collections.abc import Collection
from typing import Any, Literal, Self

from msgspec import Struct, structs

_LEAST_WORK = 1_000
# Matched without regard to case.
READ_TOOLS = frozenset(
    {
        *("read", "read_file", "readfile", "file_read", "read_text_file", "read_many_files", "view", "cat"),
        *("view_file", "open_file", "get_file_contents", "paper_read", "notebookread"),
        *("grep", "glob", "find", "ls", "list_dir", "list_directory", "list_files", "search", "search_files"),
        *("fetch", "fetch_url", "web_fetch", "webfetch", "web_search", "websearch"),
    }
)


class Policy(Struct, frozen=True, kw_only=True):
    """When to compact, and how much to keep. Ratios are shares of the window less the reserved output.

    Args:
        warning_ratio: Preparation starts in the background.
        compact_ratio: The compaction is applied.
        hard_ratio: A request waits for a compaction that needs no model.
        target_ratio: The most that a compaction leaves.
        recent_tail_ratio: The latest steps, which stay word for word. A chat keeps more, up to the target.
        summary_ratio: The checkpoint's cap.
        evidence_ratio: The evidence's share. Unless it is 0, it also gets what the checkpoint leaves.
        hysteresis_ratio: Added to `compact_ratio` after a compaction, until the view has grown by that much.
        min_recent_messages: Kept where they fit.
        keep_turns: Older turns are folded, where room is short or this is below the default.
        tool_result_max_age: The seconds after which results of `read_tools` may be cleared.
        max_output_size: The bytes past which a result is shown as a preview.
        read_tools: Names of tools whose results can be had again.
        cache_ttl: "auto", "5m" or "1h".
        summary_timeout: In seconds, for one call of the summariser.
        working_tokens: If set, all ratios but `hard_ratio` are shares of this many tokens, counted on top of
            the system prompt, tools, resources and pins. Where the window has less room, that is used.

    Raises:
        ValueError: A value is out of range, or the marks are out of order.
    """

    warning_ratio: float = 0.72
    compact_ratio: float = 0.84
    hard_ratio: float = 0.92
    target_ratio: float = 0.58
    recent_tail_ratio: float = 0.05
    summary_ratio: float = 0.17
    evidence_ratio: float = 0.09
    hysteresis_ratio: float = 0.08
    min_recent_messages: int = 4
    keep_turns: int = 20
    tool_result_max_age: float = 300.0
    max_output_size: int = 200 * 1024
    read_tools: Collection[str] = READ_TOOLS
    cache_ttl: Literal["auto", "5m", "1h"] = "auto"
    summary_timeout: float = 120.0
    working_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in structs.asdict(self).items():
            if name.endswith("_ratio") and not 0 <= value <= 1:
                raise ValueError(f"Policy.{name} must be between 0 and 1, not {value}")
        for name in ("target_ratio", "keep_turns", "max_output_size", "summary_timeout"):
            if getattr(self, name) <= 0:
                raise ValueError(f"Policy.{name} must be positive")
        if self.working_tokens is not None and self.working_tokens < _LEAST_WORK:
            raise ValueError(f"Policy.working_tokens must be None, or {_LEAST_WORK:,} or more")
        if not self.warning_ratio <= self.compact_ratio <= self.hard_ratio:
            raise ValueError("Policy needs warning_ratio <= compact_ratio <= hard_ratio")
        if self.target_ratio >= self.compact_ratio:
            raise ValueError("Policy needs target_ratio < compact_ratio")
        if self.cache_ttl not in ("auto", "5m", "1h"):
            raise ValueError('Policy.cache_ttl must be "auto", "5m" or "1h"')
        if isinstance(self.read_tools, str):
            raise ValueError("Policy.read_tools must be a collection of tool names, not one string")
        structs.force_setattr(self, "read_tools", tuple(sorted({name.lower() for name in self.read_tools})))

    @classmethod
    def economy(cls, **changes: Any) -> Self:
        """Compacts early, for the bill. `changes` override its fields, as `Policy` checks them."""
        preset: dict[str, Any] = {
            "working_tokens": 100_000,
            "warning_ratio": 0.43,
            "compact_ratio": 0.47,
            "target_ratio": 0.25,
            "recent_tail_ratio": 0.02,
            "summary_ratio": 0.12,
            "evidence_ratio": 0.01,
        }
        return cls(**preset | changes)

    def is_read_tool(self, name: str) -> bool:
        """Whether the tool `name` is one of `read_tools`."""
        # MCP clients put the server's name in front: mcp__files__read_file.
        return name.lower().rpartition("__")[2] in self.read_tools or name.lower() in self.read_tools
