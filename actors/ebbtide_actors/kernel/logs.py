"""Logs go through structlog, which ebbtide never configures."""

import functools
import logging
import sys
from contextlib import suppress
from typing import Any

_STANDARD = logging.getLogger("ebbtide")


def _is_configured() -> bool:
    return bool(getattr(sys.modules.get("structlog"), "is_configured", bool)())


@functools.cache
def _logger(configured: bool) -> Any:
    import structlog  # as slow to import as all of ebbtide, and most processes never log a line

    if configured:
        return structlog.get_logger("ebbtide")
    # Left to its defaults, structlog would print every level to stdout.
    renderer = structlog.processors.KeyValueRenderer(key_order=["event"])
    return structlog.wrap_logger(_STANDARD, [renderer], structlog.stdlib.BoundLogger)


def is_wanted(severity: int) -> bool:
    """Saves building a line that nobody would see."""
    return _is_configured() or _STANDARD.isEnabledFor(severity)


def log(severity: int, event: str, **fields: Any) -> None:
    with suppress(Exception):  # the application's processors are no reason to stop
        _logger(_is_configured()).log(severity, event, **fields)
