"""What a request was expected to take, what the provider reported, and what was learned from it."""

from typing import Literal

from msgspec import Struct, structs


class Usage(Struct, frozen=True, omit_defaults=True):
    """One call's tokens. `input_tokens` includes cache reads and writes."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )

    @property
    def hit_ratio(self) -> float:
        """The share of the input that was read from the cache."""
        return self.cache_read_tokens / self.input_tokens if self.input_tokens else 0.0


class Report(Struct, frozen=True):
    """A response's usage. Spend and occupancy differ where the provider ran several rounds for one call."""

    usage: Usage
    occupancy: int  # the size of the request as sent; 0 if the provider does not tell
    long_writes: int = 0  # cache writes at the one-hour price
    knows_cache: bool = True
    has_extras: bool = False  # it was billed for more than these tokens at their listed prices


class Sent(Struct, frozen=True):
    """The view that one request held."""

    ticket: int  # tells two requests for the same view apart
    at: float
    revision: int
    length: int
    epoch: int
    generation: int
    compactions: int
    fingerprints: dict[str, str]
    counted: int  # by our tokenizer
    spent_reasoning: int
    forecast: int
    reserve: int
    lifetime: float | None  # of its cache entry, in seconds


class Anchor(Struct, frozen=True):
    """A view whose size the provider reported."""

    generation: int
    counted: int
    spent_reasoning: int
    reported: int


class Calibration(Struct, frozen=True):
    """How one model's counts compare with ours."""

    basis: str = ""  # the model and tokenizer that this holds for
    counted: float = 0.0
    reported: float = 0.0
    anchor: Anchor | None = None


class Meter(Struct, frozen=True):
    calibration: Calibration = Calibration()
    last_sent: Sent | None = None
    last_usage: Usage = Usage()
    total: Usage = Usage()
    cost: float | None = None
    uncached_cost: float | None = None
    reports: int = 0
    long_ttl_gain: float = 0.0  # in input tokens: what the one-hour TTL saves, given the pauses seen

    def charged(self, costs: tuple[float, float] | None) -> "Meter":
        """Once a call's cost is unknown, so is the sum: it must never be too low."""
        if costs is None or (self.cost is None and self.reports):
            return structs.replace(self, cost=None, uncached_cost=None)
        cost, uncached = (self.cost or 0.0) + costs[0], (self.uncached_cost or 0.0) + costs[1]
        return structs.replace(self, cost=cost, uncached_cost=uncached)


class Gauge(Struct, frozen=True, gc=False):
    budget: int
    counted: int  # the whole request in our tokens
    tokens: int  # the forecast, erring high
    expected: int  # the same, less reasoning that the provider is expected to drop
    ratio: float
    overhead: int  # what the provider adds whatever the view holds
    max_size: int
    pressure: float  # the largest share taken of any limit
    floor: int  # the policy's ratios, but for the hard one, are shares of `span` on top of this
    span: int
    fill: float  # the pressure on that scale


class Overflow(Struct, frozen=True):
    """A provider's refusal of a request as too large."""

    in_bytes: bool = False
    requested: int | None = None
    maximum: int | None = None


class CachePlan(Struct, frozen=True):
    """How a request is cached.

    Attributes:
        mode: "explicit" with markers, "automatic" by the provider, "prefix" where neither is known, or "off".
        key: The same for conversations with the same prefix.
        ttl: "5m", "1h", or None where it cannot be chosen.
        reason: Why, as a short label.
    """

    mode: Literal["explicit", "automatic", "prefix", "off"]
    key: str
    ttl: Literal["5m", "1h"] | None
    reason: str
