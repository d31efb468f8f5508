"""The cache's rules, with no event loop."""

import pytest

from ebbtide_actors.cache_planner import rules
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.setup import CacheProfile
from ebbtide_actors.model.usage import Meter, Report, Usage
from support.views import sent, setup

MARKED = CacheProfile("explicit", "key", 1_024, 300.0, offers_hour=True, takes_ttl=True)
HIT = Usage(20_000, 10, cache_read_tokens=19_000, cache_write_tokens=1_000)


@pytest.mark.parametrize(
    ("tokens", "meter", "ttl", "reason"),
    [
        (1_000, Meter(), None, "below-cache-threshold"),
        (20_000, Meter(), "5m", "reuse-not-yet-shown"),
        (15_000, Meter(total=HIT, last_usage=HIT), "5m", "reuse-not-yet-shown"),
        (20_000, Meter(total=HIT, last_usage=HIT), "1h", "long-lived-context"),
        (20_000, Meter(long_ttl_gain=30_000), "1h", "long-lived-context"),
        (
            20_000,
            Meter(total=HIT, last_usage=HIT, reports=30, long_ttl_gain=-1),
            "5m",
            "long-ttl-does-not-pay",
        ),
    ],
)
def test_the_long_ttl_is_bought_only_where_it_pays(tokens, meter, ttl, reason):
    plan = rules.plan(meter, setup(cache=MARKED), tokens)
    assert (plan.ttl, plan.reason) == (ttl, reason)


def test_the_policy_may_set_the_ttl():
    assert rules.plan(Meter(), setup(cache=MARKED, policy=Policy(cache_ttl="1h")), 2_000).ttl == "1h"


@pytest.mark.parametrize(("pause", "pays"), [(10, False), (600, True), (4_000, False)])
def test_only_a_pause_between_five_minutes_and_an_hour_speaks_for_the_long_ttl(pause, pays):
    meter = Meter(last_sent=sent(20_000), last_usage=HIT)
    gain = rules.long_ttl_gain(meter, sent(21_000, at=pause), Report(Usage(21_000), 21_000))
    assert (gain > 0) is pays


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"fingerprints": {"tools": "new"}, "compactions": 1}, "tools"),
        ({"compactions": 1, "generation": 2}, "compacted"),
        ({"epoch": 1, "generation": 2}, "messages"),
        ({"generation": 2}, "pins"),
    ],
)
def test_a_break_is_blamed_on_the_first_part_that_changed(change, cause):
    assert rules.broken_by(sent(2_000), sent(2_000, **change)) == cause


@pytest.mark.parametrize(
    ("pause", "read", "cause"), [(10, 19_000, None), (10, 0, "unknown"), (400, 0, "expired")]
)
def test_a_miss_that_usage_shows_is_explained_by_the_pause(pause, read, cause):
    meter, report = Meter(last_sent=sent(20_000), last_usage=HIT), Report(Usage(21_000, 0, read), 21_000)
    assert rules.missed(meter, sent(21_000, at=pause), report) == cause
