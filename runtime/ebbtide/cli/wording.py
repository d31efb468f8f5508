"""A replay's findings in words and rows, the same for the terminal and the HTML page."""

from ..replay.baseline import KEEP, TRIGGER
from ..replay.report import Report, share

COMPARISON_HEADER = ("", "ebbtide", "baseline")
COMPACTION_HEADER = ("Trigger", "Strategies", "Request", "Before", "After")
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


def compactions(report: Report) -> list[tuple[str, ...]]:
    return [
        (
            entry.trigger,
            ", ".join(entry.applied_strategies),
            *(f"{number:,}" for number in (entry.request + 1, entry.tokens_before, entry.tokens_after)),
        )
        for entry in report.compaction_log
    ]


def notes(report: Report) -> list[str]:
    return [
        f"This is a simulation: no provider was called. Tokens are counted with {report.tokenizer} and "
        f"billed by {_CACHES[report.cache_model]}, in units of one uncached input token.",
        f"The baseline summarises at {TRIGGER:.0%} of the window, keeps {KEEP:.0%} and has a perfect "
        "five-minute cache.",
        "A blind call uses an exact name from earlier in the conversation that its request no longer shows.",
        *report.assumptions,
    ]
