"""Says which extra to install when a package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes round an extra's imports. A version that is too old fails there too, and has the same cure."""
    try:
        yield
    except ImportError as error:
        message = f"{error}. This needs: pip install 'ebbtide[{extra}]'"
        raise type(error)(message, name=error.name) from error
