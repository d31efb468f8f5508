"""Logging. ebbtide never configures it."""

import logging
import sys
from contextlib import suppress
from typing import Any

_STANDARD = logging.getLogger("ebbtide")


def _structlog() -> Any:
    """structlog, if the application has configured it. Unconfigured, it prints every level to stdout."""
    module = sys.modules.get("structlog")
    return module if module and getattr(module, "is_configured", bool)() else None


def is_wanted(severity: int) -> bool:
    """Saves building a line that nobody would see."""
    return bool(_structlog()) or _STANDARD.isEnabledFor(severity)


def log(severity: int, event: str, **fields: Any) -> None:
    with suppress(Exception):  # the application's processors are no reason to stop
        if structlog := _structlog():
            structlog.get_logger("ebbtide").log(severity, event, **fields)
        else:
            _STANDARD.log(severity, "%s %s", event, " ".join(f"{k}={v!r}" for k, v in fields.items()))
