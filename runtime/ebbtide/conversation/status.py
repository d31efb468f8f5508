"""Where a conversation stands."""

from msgspec import Struct

from ebbtide_actors.budget import rules
from ebbtide_actors.model.events import Level
from ebbtide_actors.model.usage import Usage
from ebbtide_actors.model.view import Snapshot
from ebbtide_actors.ports import Setup


class Status(Struct, frozen=True, kw_only=True):
    format: str
    model: str
    level: Level
    tokens: int
    budget: int
    parts: dict[str, int]  # `tokens`, by part
    messages: int  # in the log
    compactions: int
    checkpoint: str | None
    usage: Usage
    cache_hit_ratio: float
    cost: float | None  # dollars; None for a model without a listed price
    saving: float | None  # dollars, against no cache


def status_of(snapshot: Snapshot, setup: Setup) -> Status:
    reading, meter = rules.gauge(snapshot, setup), snapshot.meter
    counted = rules.fixed_parts(snapshot, setup)
    for kind in ("checkpoint", "evidence"):
        counted[kind] = sum(step.load.tokens for step in snapshot.steps if step.kind == kind)
    scale = min(reading.ratio, reading.expected / reading.counted)
    parts = {part: int(tokens * scale) for part, tokens in counted.items()}
    return Status(
        format=setup.format,
        model=setup.model,
        level=rules.level(snapshot, setup, reading),
        tokens=reading.expected,
        budget=reading.budget,
        parts=parts | {"messages": reading.expected - sum(parts.values())},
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
    )
