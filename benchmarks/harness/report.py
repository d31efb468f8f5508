"""Describes the machine, and prints tables."""

import os
import platform
import sqlite3
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import rich.table
from rich import box
from rich.console import Console

from . import postgres
from .common import Config, Table

_PACKAGES = (
    *("ebbtide", "anyio", "msgspec", "tiktoken"),
    *("openai-agents", "langchain", "pydantic-ai-slim", "pydantic-ai-harness", "cliffcompaction"),
    *("anthropic", "openai", "google-genai"),
)
_UNITS = {"_per_s": "/s", "_us": " µs", "_kb": " KB", "_mb": " MB"}


def environment(config: Config) -> dict[str, str]:
    memory = psutil.virtual_memory().total / 2**30
    return {
        "hardware": f"{_processor()}, {os.cpu_count()} cores, {memory:.0f} GiB",
        "load average": f"{psutil.getloadavg()[0]:.1f} at the start",
        "system": f"{platform.system()} {platform.release()}",
        "python": f"{platform.python_implementation()} {platform.python_version()}, asyncio",
        "sqlite": sqlite3.sqlite_version,
        "postgresql": postgres.describe(config.postgres) if config.postgres else "none: its rows are skipped",
        "packages": ", ".join(f"{name} {version(name)}" for name in _PACKAGES),
        "workload": "tool results from the corpus" if config.corpus else "seeded, code-like tool results",
        "run": config.pick("full", "quick: it checks that the sections work, and is not for quoting"),
    }


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def show(console: Console, table: Table) -> None:
    columns = list(dict.fromkeys(key for row in table.rows for key in row))
    grid = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for key in columns:
        is_text = any(isinstance(row.get(key), str) for row in table.rows)
        grid.add_column(_heading(key), justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        grid.add_row(*(_cell(row.get(key)) for key in columns))
    console.rule(table.name, align="left")
    console.print(table.method, style="dim")
    console.print(grid)


def _heading(key: str) -> str:
    for suffix, unit in _UNITS.items():
        key = key.removesuffix(suffix) + unit if key.endswith(suffix) else key
    return key.replace("_", " ")


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
