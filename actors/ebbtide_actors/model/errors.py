"""Every error that ebbtide raises. None of them quotes message text."""


class Error(Exception):
    """The base of ebbtide's errors."""


class InvalidMessage(Error, ValueError):
    """A message, response or tool is malformed. The text names the field; nothing was stored."""


class WindowTooSmall(Error):
    """Something that compaction may not touch does not fit. `part` names it."""

    def __init__(self, part: str, tokens: int, limit: int) -> None:
        super().__init__(part, tokens, limit)
        self.part, self.tokens, self.limit = part, tokens, limit

    def __str__(self) -> str:
        return (
            f"{self.part} is too big: it takes {self.tokens:,} tokens, and a whole request may take "
            f"{self.limit:,}. Shorten it or use a larger window."
        )


class LimitExceeded(Error, ValueError):
    """An input is past one of the stated limits; nothing was stored."""


class UnknownHandle(Error, LookupError):
    """The handle names nothing in this conversation."""


class Conflict(Error):
    """The conversation has moved on since the caller looked at it."""


class StoreError(Error):
    """The store cannot be read or written. The call was not acknowledged."""


class Locked(StoreError):
    """Another worker holds rows that this write needs. Nothing was written, and it may be tried again."""


class Outage(StoreError):
    """No write can succeed now, or the outcome of one is unknown: trying its parts one by one is wrong."""


class Stalled(Outage):
    """The store kept its caller waiting to the deadline. Those queued behind have waited as long."""


def public(error: Exception) -> Exception:
    """The last three kinds steer retries. Callers see a plain `StoreError`."""
    return StoreError(*error.args) if isinstance(error, Locked | Outage) else error
