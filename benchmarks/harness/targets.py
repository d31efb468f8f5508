"""The project's speed targets, judged from the tables of a run."""

from collections.abc import Iterator
from typing import Any

from .common import Row, Table

METHOD = "Computed from the tables above, with default settings."
_OURS = "ebbtide, SQLite"


def judge(tables: list[Table]) -> Table:
    rows = [row for table in tables if table.name in _JUDGES for row in _JUDGES[table.name](table.rows)]
    return Table("targets", METHOD, sorted(rows, key=lambda row: row["target"]))


def _at_least(target: int, what: str, measured: float, goal: float) -> Row:
    return _row(target, what, measured, f"≥ {goal}", measured >= goal)


def _at_most(target: int, what: str, measured: float, goal: float) -> Row:
    return _row(target, what, measured, f"≤ {goal}", measured <= goal)


def _row(target: int, what: str, measured: float, goal: str, met: bool) -> Row:
    return {"target": target, "what": what, "measured": measured, "goal": goal, "met": met}


def _where(rows: list[Row], **values: Any) -> list[Row]:
    return [row for row in rows if values.items() <= row.items()]


def _step(rows: list[Row]) -> Iterator[Row]:
    ours = {row["history"]: row for row in _where(rows, contender=_OURS)}
    for size, goal in ((10_000, 1.5), (100_000, 3), (800_000, 12)):
        yield _at_least(
            1, f"step at {size // 1000}k, times as fast as the peer", ours[size]["speed_up"], goal
        )
    yield _at_most(
        1, "our step at 800k over that at 10k", ours[800_000]["p50_ms"] / ours[10_000]["p50_ms"], 1.3
    )


def _throughput(rows: list[Row]) -> Iterator[Row]:
    for row in _where(rows, contender=_OURS, conversations=200, compacting=True):
        yield _at_least(2, "200 compacting conversations: times the peer's steps/s", row["speed_up"], 1)


def _call(rows: list[Row]) -> Iterator[Row]:
    for row in rows:
        format, size = row["format"], row["history"]
        goal = {10_000: 1, 100_000: 8 if format == "openai-responses" else 3, 800_000: 15}[size]
        if format != "gemini" or size == 10_000:  # its SDK takes no ready bytes
            yield _at_least(
                1, f"{format} call at {size // 1000}k, times as fast as the peer", row["speed_up"], goal
            )


def _calls(rows: list[Row]) -> Iterator[Row]:
    for row in _where(rows, contender=_OURS):
        yield _at_least(
            2, f"200 conversations, {row['format']}: times the peer's calls/s", row["speed_up"], 5
        )
        yield _at_most(2, f"200 conversations, {row['format']}: loop lag p99, ms", row["lag_p99_ms"], 5)


def _gateway(rows: list[Row]) -> Iterator[Row]:
    yield _at_most(6, "ebbtide serve's CPU over cliff serve's", rows[0]["of_the_peers"], 0.33)


def _catalogue(rows: list[Row]) -> Iterator[Row]:
    for what, goal, pages in (("find", 10, False), ("a history", 5, True)):
        worst = max(row["p50_ms"] for row in rows if (row["page"] in ("history", "entries")) == pages)
        yield _at_most(7, f"slowest page of {what}, ms", worst, goal)


def _wait(rows: list[Row]) -> Iterator[Row]:
    for row in rows:
        if row["contender"] in ("LangChain", "harness, default"):
            what = f"longest wait, {row['model']} model: {row['contender']} over ours"
            yield _at_least(3, what, row["times_ours"], 100)


def _stream(rows: list[Row]) -> Iterator[Row]:
    for compacting in (False, True):
        worst = max(row["added_p50_us"] for row in _where(rows, compacting=compacting))
        yield _at_most(4, "µs added to an event, worst format" + ", compacting" * compacting, worst, 5)


def _stalls(rows: list[Row]) -> Iterator[Row]:
    for row in rows:
        if row["during"] != "nothing":
            yield _at_most(4, f"longest stall, ms: {row['during']}", row["longest_stall_ms"], 20)


def _imports(rows: list[Row]) -> Iterator[Row]:
    [row] = _where(rows, modules="ebbtide")
    yield _at_most(5, "import time over that of the four dependencies", row["ratio"], 1.5)


_JUDGES = {
    "call": _call,
    "calls": _calls,
    "gateway": _gateway,
    "catalogue": _catalogue,
    "step": _step,
    "throughput": _throughput,
    "wait": _wait,
    "stream": _stream,
    "stalls": _stalls,
    "imports": _imports,
}
