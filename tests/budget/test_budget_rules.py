"""The budget's rules, with no event loop."""

import pytest

from ebbtide_actors.budget import rules
from ebbtide_actors.messages import CompactFirst
from ebbtide_actors.model.errors import Conflict, WindowTooSmall
from ebbtide_actors.model.usage import Calibration, Meter, Overflow
from support.views import sent, setup, view


def level(snapshot):
    return rules.level(snapshot, setup(), rules.gauge(snapshot, setup()))


def taught(counted, reported):
    return Meter(rules.calibrate(Calibration(), setup(), sent(counted), reported))


def refusal(tokens, earlier):
    return rules.refusal(view(tokens), setup(), rules.gauge(view(tokens), setup()), earlier)


def test_each_watermark_starts_its_level():
    levels = [level(view(tokens)) for tokens in (7_199, 7_200, 8_399, 8_400, 9_199, 9_200)]
    assert levels == ["ok", "warning", "warning", "compact", "compact", "hard"]


def test_after_a_compaction_the_compact_mark_waits_for_growth_and_the_hard_one_does_not():
    assert level(view(8_500, compacted_to=8_000)) == "warning"
    assert level(view(8_500, compacted_to=7_000)) == "compact"
    assert level(view(9_200, compacted_to=9_100)) == "hard"


def test_reported_usage_anchors_the_forecast_and_scales_what_was_added():
    meter = taught(2_000, 3_000)
    assert rules.gauge(view(2_000, meter=meter), setup()).tokens == 3_000
    assert rules.gauge(view(3_000, meter=meter), setup()).tokens == pytest.approx(4_500, abs=20)


def test_what_one_model_taught_does_not_hold_for_another():
    assert rules.gauge(view(2_000, meter=taught(2_000, 3_000)), setup(model="other")).tokens == 2_000


@pytest.mark.parametrize("reported", [0, 100, 50_000])
def test_a_figure_that_cannot_be_the_requests_size_teaches_nothing(reported):
    assert rules.gauge(view(2_000, meter=taught(2_000, reported)), setup()).tokens == 2_000


def test_over_the_hard_limit_it_orders_compactions_until_they_are_seen_not_to_help():
    order = refusal(9_500, [])
    assert refusal(9_000, []) is None
    assert order.trigger == "hard-limit" and refusal(9_500, [order] * 2) == order
    assert isinstance(refusal(9_500, [order] * 3), WindowTooSmall)
    assert isinstance(refusal(9_500, [CompactFirst("hard-limit", (n, 9)) for n in range(50)]), Conflict)


def test_a_prefix_that_can_never_fit_is_named():
    with pytest.raises(WindowTooSmall) as caught:
        rules.require_room(view(100), setup(prefix={"system": 200, "tools": 9_500}))
    assert caught.value.part == "tools"


@pytest.mark.parametrize(("overflow", "budget"), [(Overflow(maximum=6_000), 5_000), (Overflow(), 7_200)])
def test_an_overflow_sets_the_stated_limit_or_else_one_under_the_refused_request(overflow, budget):
    _, limit = rules.learn_from_overflow(view(8_000), setup(), sent(8_000), overflow)
    assert rules.gauge(view(8_000, limit=limit), setup()).budget == budget
    assert rules.gauge(view(8_000, limit=limit), setup(window=12_000)).budget == 10_000
