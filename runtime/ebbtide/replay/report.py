"""What a replay found. Bills are simulated, in units of one uncached input token."""

from msgspec import Struct

from .misses import Share


class Point(Struct, frozen=True, gc=False):
    """One request. The bills are running totals."""

    message: int  # how many messages came before it
    seconds: float  # since the first message
    tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    bill: float
    baseline_tokens: int
    baseline_bill: float


class Compaction(Struct, frozen=True):
    request: int  # the first one that it shaped, counted from 0
    trigger: str
    applied_strategies: tuple[str, ...]
    tokens_before: int  # these two are the runtime's forecasts
    tokens_after: int
    messages_removed: int


class Report(Struct, frozen=True, kw_only=True):
    simulated: bool = True
    format: str
    model: str
    tokenizer: str
    cache_model: str
    window: int
    budget: int
    watermarks: dict[str, int]
    messages: int
    transcript_tokens: int
    requests: int
    compactions: int
    summaries: int
    offloaded_outputs: int
    peak_tokens: int
    bill: float
    bill_ratio: float  # to the baseline's
    hit_ratio: float
    calls_using_names: int  # tool calls that use a name from earlier in the conversation
    blind_calls: int
    misses: dict[str, Share]
    baseline_compactions: int
    baseline_peak_tokens: int
    baseline_bill: float
    baseline_hit_ratio: float
    baseline_blind_calls: int
    assumptions: tuple[str, ...]
    compaction_log: list[Compaction]
    timeline: list[Point]


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
