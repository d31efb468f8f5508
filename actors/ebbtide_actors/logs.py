"""The logger. ebbtide never configures logging."""

import logging
from typing import Any

import structlog

_STANDARD = logging.getLogger("ebbtide")


def logger() -> Any:
    if structlog.is_configured():
        return structlog.get_logger("ebbtide")
    # Unconfigured, structlog prints every level to stdout, which belongs to the application.
    return structlog.wrap_logger(_STANDARD, [structlog.processors.KeyValueRenderer(key_order=["event"])])


def is_wanted(level: int) -> bool:
    """Saves building a line that nobody would see."""
    return structlog.is_configured() or _STANDARD.isEnabledFor(level)
