"""Where a conversation stands."""

from msgspec import Struct

from ebbtide_actors.budget import rules
from ebbtide_actors.model.events import Level
from ebbtide_actors.model.metadata import shown
from ebbtide_actors.model.setup import Setup
from ebbtide_actors.model.usage import Usage
from ebbtide_actors.model.view import Snapshot


class Status(Struct, frozen=True, kw_only=True):
    """Where a conversation stands.

    Attributes:
        format: The handle's.
        model: The handle's.
        level: "ok", "warning", "compact" or "hard".
        tokens: The forecast for the next request.
        budget: The window, less the reserved output.
        parts: `tokens`, by part.
        messages: How many the log holds.
        compactions: How many there have been.
        checkpoint: Its text, if the view has one.
        usage: The sum over all replies.
        cache_hit_ratio: The share of all input that was read from the cache.
        cost: In dollars; None for a model without a listed price.
        saving: In dollars, against no cache.
        metadata: The conversation's.
    """

    format: str
    model: str
    level: Level
    tokens: int
    budget: int
    parts: dict[str, int]
    messages: int
    compactions: int
    checkpoint: str | None
    usage: Usage
    cache_hit_ratio: float
    cost: float | None
    saving: float | None
    metadata: dict[str, str] = {}


def status_of(snapshot: Snapshot, setup: Setup) -> Status:
    gauged, meter = rules.gauge(snapshot, setup), snapshot.meter
    counted = rules.fixed_parts(snapshot, setup)
    for kind in ("checkpoint", "evidence"):
        counted[kind] = sum(step.load.tokens for step in snapshot.steps if step.kind == kind)
    scale = min(gauged.ratio, gauged.expected / gauged.counted)
    parts = {part: int(tokens * scale) for part, tokens in counted.items()}
    return Status(
        format=setup.format,
        model=setup.model,
        level=rules.level(snapshot, setup, gauged),
        tokens=gauged.expected,
        budget=gauged.budget,
        parts=parts | {"messages": gauged.expected - sum(parts.values())},
        messages=snapshot.length,
        compactions=snapshot.compactions,
        checkpoint=next(
            (step.shown.text for step in snapshot.steps if step.kind == "checkpoint" and step.shown), None
        ),
        usage=meter.total,
        cache_hit_ratio=meter.total.hit_ratio,
        cost=meter.cost,
        saving=None
        if meter.cost is None or meter.uncached_cost is None
        else meter.uncached_cost - meter.cost,
        metadata=shown(snapshot.metadata),
    )
