"""Draws a replay. Only numbers and fixed labels go in, so matplotlib never parses a transcript's text."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ..replay import Report

_OURS, _BASELINE, _READ, _WRITE, _UNCACHED = "#0b6e99", "#9aa5b1", "#9fd3e6", "#e8833a", "#52606d"
_MARKS = {"target": "#3f9142", "warning": "#b88700", "compact": "#d9640f", "hard": "#c62828"}


def draw(report: Report) -> Figure:
    figure = Figure(figsize=(9.5, 7.5), layout="constrained")
    level, cache, bill = figure.subplots(3, sharex=True, height_ratios=(3, 2, 2))
    requests = range(1, report.requests + 1)
    _level(level, report, requests)
    _cache(cache, report)
    _bill(bill, report, requests)
    for axes in (level, cache, bill):
        axes.spines[["top", "right"]].set_visible(False)
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_ylim(bottom=0)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    bill.set_xlabel("Request")
    bill.set_xlim(0.5, max(report.requests, 1) + 0.5)
    bill.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _level(axes: Axes, report: Report, requests: range) -> None:
    axes.set_title("Tokens in each request", loc="left", fontweight="bold")
    tokens = [point.tokens for point in report.timeline]
    axes.plot(requests, tokens, color=_OURS, label="ebbtide", zorder=3)
    axes.plot(
        requests,
        [point.baseline_tokens for point in report.timeline],
        color=_BASELINE,
        label="baseline",
        lw=1,
    )
    if firsts := [entry.request for entry in report.compaction_log]:
        numbers, heights = [first + 1 for first in firsts], [tokens[first] for first in firsts]
        axes.plot(numbers, heights, "o", color=_OURS, markerfacecolor="white", label="compaction", zorder=4)
    for mark, height in report.watermarks.items():
        axes.axhline(height, color=_MARKS[mark], linewidth=0.8, linestyle="--")
        beside = axes.get_yaxis_transform()
        axes.text(1.01, height, mark, color=_MARKS[mark], transform=beside, va="center", fontsize="small")
    axes.set_ylim(top=max(report.window, report.peak_tokens))


def _cache(axes: Axes, report: Report) -> None:
    axes.set_title("Simulated cache", loc="left", fontweight="bold")
    edges = [number + 0.5 for number in range(report.requests + 1)]
    # From the tallest layer down, so that each covers the foot of the one before.
    layers = (
        ("uncached", _UNCACHED, [point.tokens for point in report.timeline]),
        (
            "written",
            _WRITE,
            [point.cache_read_tokens + point.cache_write_tokens for point in report.timeline],
        ),
        ("read", _READ, [point.cache_read_tokens for point in report.timeline]),
    )
    for label, colour, tops in layers:
        axes.stairs(tops, edges, fill=True, color=colour, label=label, linewidth=0)


def _bill(axes: Axes, report: Report, requests: range) -> None:
    axes.set_title("Simulated bill so far, in input tokens", loc="left", fontweight="bold")
    axes.plot(requests, [point.bill for point in report.timeline], color=_OURS, label="ebbtide", zorder=3)
    axes.plot(requests, [point.baseline_bill for point in report.timeline], color=_BASELINE, label="baseline")
