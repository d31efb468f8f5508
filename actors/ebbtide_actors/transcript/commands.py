"""What is said to the transcript. A command that it has accepted runs to its end, caller or no caller."""

from collections.abc import Callable

from msgspec import Struct, field

from ..kernel.mailbox import Question
from ..model.metadata import Metadata
from ..model.view import Snapshot
from ..ports import Session
from .changes import Change

Decide = Callable[[Snapshot], Change | None]


class Written(Struct, frozen=True):
    snapshot: Snapshot
    change: Change | None = None  # None where nothing was written
    indices: range = range(0)


class Read(Question[Written], frozen=True):
    session: Session


class Open(Question[Written], frozen=True):
    """Creates the conversation if need be, and stores the session's settings and metadata."""

    session: Session


class Wait(Question[Written], frozen=True):
    """Answered once the conversation's earlier commands are done. It loads nothing."""

    session: Session


class Write(Question[Written], frozen=True):
    """`decide` is called again whenever another worker wrote first. The budget monitor hears the outcome."""

    session: Session
    decide: Decide
    off_loop: bool = False  # deciding is slow; the conversation's other commands wait for it


class Fork(Question[Written], frozen=True):
    session: Session
    new_name: str
    length: int | None
    own_metadata: Metadata = field(default_factory=dict)  # the copy gets the application's anyway
    epoch: int | None = None  # in which `length` was measured


class Delete(Question[Written], frozen=True):
    conversation: str


class Evict(Struct, frozen=True):
    """The conversation should leave memory, once it has no command left."""

    conversation: str


class Drain(Question[None], frozen=True):
    """Answered once no conversation has a command left."""


Command = Read | Wait | Open | Write | Fork | Delete
