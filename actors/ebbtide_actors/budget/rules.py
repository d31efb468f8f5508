"""The forecast of the provider's count, and what usage teaches about it.

The provider's figure anchors the view that it measured; text added since is scaled by a learned ratio.
Once the view is edited the anchor is void, and only the ratio and a bounded fixed overhead carry over.
"""

from collections.abc import Sequence

from msgspec import structs

from ..messages import CompactFirst
from ..model.errors import Conflict, Error, WindowTooSmall
from ..model.events import Level
from ..model.policy import Policy
from ..model.setup import Setup
from ..model.usage import Anchor, Calibration, Gauge, Meter, Overflow, Sent
from ..model.view import Limit, Snapshot, opening_length

_PRIOR_WEIGHT = 40  # tokens of evidence that the family's ratio is worth
_MEMORY = 20_000  # tokens of evidence that the ratio follows
_RATIOS = (0.5, 2.5)
_LITTLE = 0.1  # of a view's growth: so much dropped reasoning does not spoil what the growth teaches
_MOST_OVERHEAD = 0.25  # of the budget
_LEAST_LIMIT = 1_024
_RESULT_SHARE = 0.25
_FORCED_ROUNDS, _MOST_ROUNDS = 3, 50  # for a view that has not grown meanwhile, and in all
_BESIDE_CONTEXT = 500  # tokens: the smallest checkpoint, and a preview


def _applicable(calibration: Calibration, setup: Setup) -> Calibration:
    basis = f"{setup.model} {setup.tokenizer}"
    return calibration if calibration.basis == basis else Calibration(basis)


def _limit(snapshot: Snapshot, setup: Setup) -> Limit | None:
    limit = snapshot.limit
    return limit if limit and (limit.model, limit.window) == (setup.model, setup.window) else None


def _budget_under(maximum: int, reserve: int) -> int:
    """A maximum that leaves no room beside the output is taken to be one for the input alone."""
    return maximum - reserve if maximum - reserve >= _LEAST_LIMIT else max(1, maximum // 2)


def reserve(snapshot: Snapshot, setup: Setup) -> int:
    """The room for output. One that we chose follows the window that the server turned out to have."""
    limit = _limit(snapshot, setup)
    return _reserve_under(limit.maximum, setup) if limit and limit.maximum else setup.reserve


def _reserve_under(maximum: int, setup: Setup) -> int:
    return min(setup.reserve, max(1, maximum // 8)) if setup.may_shrink_reserve else setup.reserve


def _ratio(calibration: Calibration, setup: Setup) -> float:
    return (calibration.reported + setup.ratio * _PRIOR_WEIGHT) / (calibration.counted + _PRIOR_WEIGHT)


def fixed_parts(snapshot: Snapshot, setup: Setup) -> dict[str, int]:
    """In our tokens, the parts of a request that compaction cannot shrink."""
    opening = sum(step.load.tokens for step in snapshot.steps[: opening_length(snapshot.steps)])
    pins = sum(pin.tokens for pin in snapshot.pins.values())
    return setup.prefix | {"system": setup.prefix.get("system", 0) + opening, "pins": pins}


def gauge(snapshot: Snapshot, setup: Setup) -> Gauge:
    budget, max_size, load = setup.budget, setup.max_size, snapshot.load
    if limit := _limit(snapshot, setup):
        budget, max_size = min(budget, limit.tokens or budget), min(max_size, limit.size or max_size)
        if limit.maximum:
            budget = min(budget, _budget_under(limit.maximum, reserve(snapshot, setup)))
    counted = load.tokens + sum(setup.prefix.values())
    if snapshot.pins:
        counted += sum(pin.tokens for pin in snapshot.pins.values())
    calibration = _applicable(snapshot.meter.calibration, setup)
    anchor, added_ratio = calibration.anchor, _ratio(calibration, setup)
    ratio, overhead, dropped = added_ratio, 0.0, 0
    if anchor:
        overhead = min(max(0.0, anchor.reported - ratio * anchor.counted), _MOST_OVERHEAD * budget)
        ratio = max(ratio, min((anchor.reported - overhead) / anchor.counted, _RATIOS[1]))
    if anchor and anchor.generation == snapshot.generation:
        tokens = anchor.reported + added_ratio * (counted - anchor.counted)
        if setup.forgets_reasoning:
            dropped = round(added_ratio * (snapshot.spent_reasoning - anchor.spent_reasoning))
    else:
        tokens = overhead + ratio * counted
    others = max(load.size / max_size, load.media / setup.max_media)
    floor, span = 0, budget
    if setup.policy.working_tokens:
        floor = min(budget - 1, round(overhead + ratio * sum(fixed_parts(snapshot, setup).values())))
        span = min(setup.policy.working_tokens, budget - floor)
    return Gauge(
        *(budget, counted, round(tokens), round(tokens) - dropped, ratio, round(overhead), max_size),
        *(max(tokens / budget, others), floor, span, max((tokens - floor) / span, others)),
    )


def marks(gauged: Gauge, policy: Policy) -> dict[str, int]:
    """The watermarks, in tokens."""
    soft = {"target": policy.target_ratio, "warning": policy.warning_ratio, "compact": policy.compact_ratio}
    hard = round(policy.hard_ratio * gauged.budget)
    return {mark: min(hard, round(gauged.floor + ratio * gauged.span)) for mark, ratio in soft.items()} | {
        "hard": hard
    }


def level(snapshot: Snapshot, setup: Setup, gauged: Gauge) -> Level:
    policy = setup.policy
    if gauged.pressure >= policy.hard_ratio:
        return "hard"
    mark = policy.compact_ratio
    regrown = snapshot.compacted_to + policy.hysteresis_ratio * gauged.span
    if snapshot.compacted_to and gauged.tokens < regrown:
        mark += policy.hysteresis_ratio
    if gauged.fill >= mark:
        return "compact"
    return "warning" if gauged.fill >= policy.warning_ratio else "ok"


def refusal(
    snapshot: Snapshot, setup: Setup, gauged: Gauge, earlier: Sequence[CompactFirst]
) -> CompactFirst | Error | None:
    """None under the hard limit. Over it, an order to compact, for as long as that can help."""
    if gauged.pressure < setup.policy.hard_ratio:
        return None
    order = CompactFirst("hard-limit", (snapshot.length, snapshot.steps[-1].born if snapshot.steps else 0))
    if earlier.count(order) == _FORCED_ROUNDS:
        return too_small(snapshot, setup)
    if len(earlier) == _MOST_ROUNDS:
        return Conflict("other callers fill the conversation as fast as it can be compacted")
    return order


def result_cap(snapshot: Snapshot, setup: Setup) -> int:
    """The most of our tokens that one result may take."""
    gauged = gauge(snapshot, setup)
    return int(_RESULT_SHARE * gauged.span / gauged.ratio)


def too_small(snapshot: Snapshot, setup: Setup, **extra: int) -> WindowTooSmall:
    """Names the largest part of a request that cannot be made to fit."""
    gauged, parts = gauge(snapshot, setup), fixed_parts(snapshot, setup)
    parts = {"messages": gauged.counted - sum(parts.values()), **parts, **extra}
    part = max(parts, key=parts.__getitem__)
    limit = int(gauged.budget * setup.policy.hard_ratio)
    return WindowTooSmall(part, round(parts[part] * gauged.ratio), limit)


def require_room(snapshot: Snapshot, setup: Setup, context: int = 0) -> None:
    """Raises before any history is folded for the sake of a request that can never fit."""
    gauged = gauge(snapshot, setup)
    room = gauged.budget * setup.policy.hard_ratio / gauged.ratio
    if context:  # unlike the prefix it can be refused before it is stored, so leave room for the rest
        room -= context + gauged.overhead / gauged.ratio + min(_BESIDE_CONTEXT, snapshot.load.tokens + 50)
    if gauged.counted >= room and sum(fixed_parts(snapshot, setup).values()) >= room:
        raise too_small(snapshot, setup, context=context, messages=0)


def calibrate(calibration: Calibration, setup: Setup, sent: Sent, reported: int) -> Calibration:
    calibration = _applicable(calibration, setup)
    too_low = reported < max(1, sent.counted // 5)
    too_high = reported > max(setup.window, 3 * sent.forecast)  # a sum over several calls
    if too_low or too_high:
        return calibration
    anchor, counted, measured = calibration.anchor, 0, 0
    if anchor is None:
        counted, measured = sent.counted, reported
    # A changing prompt or a passing reminder edits every request, and growth teaches the ratio all the same.
    elif 0 <= sent.generation - anchor.generation <= 2:
        dropped = setup.forgets_reasoning * (sent.spent_reasoning - anchor.spent_reasoning)
        if abs(dropped) <= _LITTLE * (sent.counted - anchor.counted):
            counted, measured = sent.counted - anchor.counted - dropped, reported - anchor.reported
    weight, ratio = 0.0, 0.0
    if counted > 0 and measured > 0:
        # The first figure mixes the ratio with the provider's fixed overhead, so it counts for little.
        weight = counted if anchor else min(counted, 2_000) / (1 if measured < 2 * counted else 8)
        ratio = min(max(measured / counted, _RATIOS[0]), _RATIOS[1])
    fade = _MEMORY / (_MEMORY + weight)
    return Calibration(
        calibration.basis,
        calibration.counted * fade + weight,
        calibration.reported * fade + weight * ratio,
        Anchor(sent.generation, max(1, sent.counted), sent.spent_reasoning, reported),
    )


def silent_cut(meter: Meter, setup: Setup, sent: Sent, reported: int) -> Limit | None:
    """The limit of a server that reports no more for a request that only grew."""
    last, before = meter.last_sent, meter.last_usage.input_tokens
    if not (setup.may_cut_silently and last and before * 0.85 <= reported <= before):
        return None
    same_view = (last.generation, last.spent_reasoning) == (sent.generation, sent.spent_reasoning)
    if same_view and last.counted < sent.counted and _LEAST_LIMIT * 1.5 <= reported < sent.counted:
        return Limit(setup.model, setup.window, maximum=before)
    return None


def in_our_tokens(calibration: Calibration, setup: Setup, reported: int) -> int:
    return round(reported / _ratio(calibration, setup))


def lesson_of(
    snapshot: Snapshot, setup: Setup, sent: Sent, overflow: Overflow, checksum: int
) -> tuple[Calibration, Limit, bool]:
    """What an overflow of the request with this checksum teaches, and whether the next is worth sending."""
    calibration, limit = learn_from_overflow(snapshot, setup, sent, overflow)
    meter, earlier = structs.replace(snapshot.meter, calibration=calibration), limit.refused
    shrinks = _would_shrink(structs.replace(snapshot, limit=limit, meter=meter), setup, sent)
    if not (shrinks or overflow.maximum):  # a guess that cures nothing would only shrink later requests
        limit = _limit(snapshot, setup) or Limit(setup.model, setup.window)
    # The same request again: nothing could be taken away, by this lesson or by a compaction since the last.
    in_vain = earlier and earlier[0] == checksum and (not shrinks or earlier[1] < sent.compactions)
    limit = structs.replace(limit, refused=(checksum, sent.compactions))
    return calibration, limit, not (in_vain or is_output_to_blame(setup, sent, overflow))


def learn_from_overflow(
    snapshot: Snapshot, setup: Setup, sent: Sent, overflow: Overflow
) -> tuple[Calibration, Limit]:
    """Puts the refused request past the hard mark, so that the next one is smaller."""
    calibration = _applicable(snapshot.meter.calibration, setup)
    limit = _limit(snapshot, setup) or Limit(setup.model, setup.window)
    if overflow.in_bytes:
        size = max(_LEAST_LIMIT * 8, snapshot.load.size * 3 // 4)
        return calibration, structs.replace(limit, size=min(limit.size or size, size))
    size = sent.forecast
    if overflow.requested:
        calibration = calibrate(calibration, setup, sent, overflow.requested)
        if calibration.anchor and calibration.anchor.reported == overflow.requested:
            size = overflow.requested
    if maximum := overflow.maximum:
        limit = structs.replace(limit, maximum=maximum)
        output = _reserve_under(maximum, setup)
        if (
            size >= _budget_under(maximum, output)
            or output < sent.reserve
            or is_output_to_blame(setup, sent, overflow)
        ):
            return calibration, limit
    # A guess, which must not leave the conversation without room for its own prefix.
    fixed = sum(fixed_parts(snapshot, setup).values()) * gauge(snapshot, setup).ratio
    tokens = max(int(size * 0.9), _LEAST_LIMIT, int(fixed * 1.2))
    return calibration, structs.replace(limit, tokens=min(tokens, limit.tokens or tokens))


def _would_shrink(snapshot: Snapshot, setup: Setup, sent: Sent) -> bool:
    """Whether the next request for this view asks for less than `sent` did."""
    if snapshot.compactions != sent.compactions or reserve(snapshot, setup) < sent.reserve:
        return True
    return gauge(snapshot, setup).pressure >= setup.policy.hard_ratio


def is_output_to_blame(setup: Setup, sent: Sent, overflow: Overflow) -> bool:
    """The output limit alone fills the provider's window, so a smaller input would be refused too."""
    if setup.may_shrink_reserve or not overflow.maximum or overflow.maximum - sent.reserve >= _LEAST_LIMIT:
        return False
    return max(sent.forecast, overflow.requested or 0) < _budget_under(overflow.maximum, sent.reserve)
