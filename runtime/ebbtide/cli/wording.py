"""A replay's findings in words and rows, the same for the terminal and the HTML page."""

from ..replay.baseline import KEEP, TRIGGER
from ..replay.report import Report, share

COMPARISON_HEADER = ("", "ebbtide", "baseline")
MISSES_HEADER = ("Missing from requests", "Missed", "Of", "Share")
COMPACTION_HEADER = ("No.", "Trigger", "Strategies", "Request", "Before", "After")
_MEASURES = {
    "person": "Earlier messages of the person's, word for word",
    "replies": "Sentences of the last three replies",
    "plan": "The open plan, or an item of it",
    "lines": "Lines that the next call repeats",
    "context": "The words round a name that the next call uses",
    "names": "Such a name altogether",
}
_CACHES = {
    "anthropic-markers": "a model of Anthropic's prompt cache",
    "automatic-prefix": "a generic automatic longest-prefix cache (five minutes, no write premium)",
}


def overview(report: Report) -> str:
    return (
        f"{report.model} ({report.format}): {report.messages:,} messages of {report.transcript_tokens:,} "
        f"tokens, in a window of {report.window:,} with {report.budget:,} for input."
    )


def comparison(report: Report) -> list[tuple[str, str, str]]:
    def blind(calls: int) -> str:
        return f"{calls:,} of {report.calls_using_names:,} ({share(calls, report.calls_using_names):.1%})"

    return [
        ("Requests", f"{report.requests:,}", f"{report.requests:,}"),
        ("Compactions", f"{report.compactions:,}", f"{report.baseline_compactions:,}"),
        ("Peak tokens", f"{report.peak_tokens:,}", f"{report.baseline_peak_tokens:,}"),
        ("Cache hit ratio", f"{report.hit_ratio:.1%}", f"{report.baseline_hit_ratio:.1%}"),
        ("Simulated bill", f"{report.bill:,.0f}", f"{report.baseline_bill:,.0f}"),
        *([("Bill against baseline", f"{report.bill_ratio:.2f}", "1.00")] if report.baseline_bill else []),
        ("Blind calls", blind(report.blind_calls), blind(report.baseline_blind_calls)),
    ]


def misses(report: Report) -> list[tuple[str, str, str, str]]:
    """Each thing counts once for every request that should have held it."""
    return [
        (_MEASURES[measure], f"{s.missed:,}", f"{s.of:,}", f"{s.missed / s.of:.1%}" if s.of else "-")
        for measure, s in report.misses.items()
    ]


def compactions(report: Report) -> list[tuple[str, ...]]:
    return [
        (
            str(ordinal),
            entry.trigger,
            ", ".join(entry.applied_strategies),
            *(f"{number:,}" for number in (entry.request + 1, entry.tokens_before, entry.tokens_after)),
        )
        for ordinal, entry in enumerate(report.compaction_log, 1)
    ]


def notes(report: Report) -> list[str]:
    return [
        f"This is a simulation: no provider was called. Tokens are counted with {report.tokenizer} and "
        f"billed by {_CACHES[report.cache_model]}, in units of one uncached input token.",
        f"The baseline summarises at {TRIGGER:.0%} of the window, keeps {KEEP:.0%} and has a perfect "
        "five-minute cache.",
        "A blind call uses an exact name from earlier in the conversation that its request no longer shows.",
        "What is missing is counted over all requests. It can be recalled, and says nothing of task success.",
        *report.assumptions,
    ]
