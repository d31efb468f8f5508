"""A conversation's settings as the actors see them, with the two things in it that the host implements."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, Protocol

from msgspec import Struct

from .message import Counts, Json, Message
from .policy import Policy
from .view import Snapshot

Counter = Callable[[str], int]
CacheMode = Literal["explicit", "automatic", "prefix"]


class SummaryJob(Struct, frozen=True):
    """One call to a summariser.

    Attributes:
        params: A ready request for the conversation's own model, which reuses its cached prefix.
        text: The same job as plain text, for any other model.
        format: The format of `params`.
        max_tokens: The output limit.
    """

    params: Json
    text: str
    format: str
    max_tokens: int


Summarizer = Callable[[SummaryJob], Awaitable[Any]]


class SummaryAnswer(Struct, frozen=True):
    text: str
    fault: str = ""  # why it must not be used
    costs: tuple[float, float] | None = None  # dollars as billed and with no cache, where they are known


class RejectedSummary(Exception):
    """The summariser's answer must not enter the view. The argument says why."""


class Wire(Protocol):
    """One wire format, under one conversation's settings."""

    def parse(self, message: Json, format: str) -> Message: ...

    def count(self, message: Message, sampled: bool = False) -> Counts: ...

    def summary_job(self, view: Snapshot | None, prompt: str, text: str, max_tokens: int) -> SummaryJob:
        """A request that adds `prompt` to `view`, or that holds `prompt` alone."""

    def read_summary(self, answer: Any) -> SummaryAnswer: ...


class CacheProfile(Struct, frozen=True):
    mode: CacheMode = "prefix"
    key: str = ""
    minimum: int = 1024
    lifetime: float | None = None  # seconds after which an entry is known to be gone
    offers_hour: bool = False
    takes_ttl: bool = False


class Setup(Struct, frozen=True, kw_only=True, eq=False):
    """A conversation's settings, as the actors need them. Conversations with equal settings share one."""

    format: str
    model: str
    provider: str = ""
    maker: str = ""  # who can read the reasoning that this model writes
    policy: Policy
    wire: Wire
    count: Counter
    tokenizer: str
    window: int
    budget: int
    reserve: int = 0
    may_shrink_reserve: bool = False  # the caller set no output limit
    may_cut_silently: bool = False  # the server may drop what does not fit, and not say so
    ratio: float = 1.0  # the model family's tokens for one of ours
    max_size: int = 1 << 60
    max_media: int = 1 << 30
    prefix: dict[str, int] = {}  # tokens of the system prompt, the tools and the resources
    fingerprints: dict[str, str] = {}  # their digests, in the order in which providers cache them
    binds_reasoning: bool = False  # signed reasoning is void once anything before it changes
    needs_reasoning: bool = False  # an open tool round must start with reasoning
    forgets_reasoning: bool = False  # the provider drops reasoning at each new user turn
    can_recall: bool = False
    cache: CacheProfile = CacheProfile()
    summarizer: Summarizer | None = None
    settings: bytes = b""  # as stored, for `Runtime.get`
    settings_hash: bytes = b""
