"""Which cache mode and TTL a request gets, and why a request missed."""

from ..model.setup import Setup
from ..model.usage import CachePlan, Meter, Report, Sent
from ..model.view import Snapshot

SHORT, LONG = 300.0, 3600.0
_LONG_TTL_FROM = 16_000
# In units of one input token: a one-hour write over a five-minute one, and a rewrite over a read.
_LONG_WRITE_EXTRA, _REWRITE_EXTRA = 0.75, 1.15
_TRIAL = 30  # requests, after which the pauses seen decide


def plan(meter: Meter, setup: Setup, tokens: int) -> CachePlan:
    profile = setup.cache
    if tokens < profile.minimum:
        return CachePlan("off", profile.key, None, "below-cache-threshold")
    if profile.mode != "explicit":
        reason = "automatic-prefix" if profile.mode == "automatic" else "stable-prefix-only"
        return CachePlan(profile.mode, profile.key, None, reason)
    if not profile.takes_ttl:
        return CachePlan("explicit", profile.key, None, "explicit-breakpoints")
    if not profile.offers_hour:
        return CachePlan("explicit", profile.key, "5m", "only-ttl-offered")
    if setup.policy.cache_ttl != "auto":
        return CachePlan("explicit", profile.key, setup.policy.cache_ttl, "ttl-set-by-policy")
    total = meter.total
    reused = 0 < total.cache_read_tokens >= total.cache_write_tokens and meter.last_usage.hit_ratio >= 0.5
    # Where every pause outlasts five minutes there is never a hit, so the gain alone can show it too.
    already_long = meter.last_sent is not None and meter.last_sent.lifetime == LONG
    if tokens < _LONG_TTL_FROM or not (reused or already_long or meter.long_ttl_gain > tokens):
        return CachePlan("explicit", profile.key, "5m", "reuse-not-yet-shown")
    if meter.reports >= _TRIAL and meter.long_ttl_gain < 0:
        return CachePlan("explicit", profile.key, "5m", "long-ttl-does-not-pay")
    return CachePlan("explicit", profile.key, "1h", "long-lived-context")


def lifetime(cache: CachePlan, setup: Setup) -> float | None:
    if cache.mode == "off":
        return None
    return LONG if cache.ttl == "1h" else setup.cache.lifetime


def long_ttl_gain(meter: Meter, sent: Sent, report: Report) -> float:
    """Keeps score of the one-hour TTL against the five-minute one, whichever of them is in use."""
    last, before, size = meter.last_sent, meter.last_usage.input_tokens, report.usage.input_tokens
    if last is None or size < _LONG_TTL_FROM:
        return meter.long_ttl_gain
    pause = sent.at - last.at
    reusable = min(before, size) if last.generation == sent.generation and pause <= LONG else 0
    gain = (_REWRITE_EXTRA * reusable if pause > SHORT else 0) - _LONG_WRITE_EXTRA * (size - reusable)
    # Bounded, so that a change of habit is followed soon.
    return min(max(meter.long_ttl_gain + gain, -1.0 * size), 4.0 * size)


def has_expired(last: Sent | None, now: float) -> bool:
    return last is not None and last.lifetime is not None and now - last.at > last.lifetime


def latest(remembered: Sent | None, snapshot: Snapshot) -> Sent | None:
    """The last request that this process made, or that any process recorded a reply to."""
    return max(
        filter(None, (remembered, snapshot.meter.last_sent)), key=lambda s: (s.revision, s.at), default=None
    )


def broken_by(last: Sent | None, sent: Sent) -> str | None:
    """What keeps this request from extending the last one."""
    if last is None:
        return None
    for part, fingerprint in sent.fingerprints.items():
        if last.fingerprints.get(part) != fingerprint:
            return part
    if last.compactions != sent.compactions:
        return "compacted"
    if last.epoch != sent.epoch:
        return "messages"
    return "pins" if last.generation != sent.generation else None


def missed(meter: Meter, sent: Sent, report: Report) -> str | None:
    """Why a request that did extend the last one was not served from the cache."""
    last = meter.last_sent
    if last is None or last.lifetime is None or not report.knows_cache or broken_by(last, sent):
        return None
    if report.usage.cache_read_tokens * 2 >= meter.last_usage.input_tokens:
        return None
    surely_kept = min(last.lifetime, LONG if last.lifetime == LONG else SHORT)
    return "expired" if sent.at - last.at > surely_kept else "unknown"
