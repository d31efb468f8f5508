"""The same compaction for code that has no event loop."""

import hashlib
import inspect
import logging
import os
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec
from msgspec import Struct, structs

from ebbtide_actors.budget.rules import gauge, too_small
from ebbtide_actors.compactor.planning import plan
from ebbtide_actors.compactor.planning.strategies import STRATEGIES, Draft, llm_summarize
from ebbtide_actors.compactor.summary.jobs import reason
from ebbtide_actors.compactor.summary.rounds import T, summarise
from ebbtide_actors.kernel.logs import log
from ebbtide_actors.messages import CompressionResult
from ebbtide_actors.model.errors import InvalidMessage, StoreError
from ebbtide_actors.model.message import Call, Entry, Json, Origin, Stamp
from ebbtide_actors.model.origin import checked_origin
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.setup import Setup, SummaryJob
from ebbtide_actors.model.view import Snapshot, Summary, messages_in
from ebbtide_actors.transcript import changes, records
from ebbtide_actors.transcript.edits import Builder, CloseCalls, advance

from .assembler.render import Target
from .assembler.wire import Wire
from .formats import find_format
from .formats.base import Server
from .providers.catalog import UNKNOWN, traits_of
from .providers.rules import Demands
from .tokens.text import Tokenizer, load_tokenizer

_DEFAULTS = Policy()
_TARGET_OF_THRESHOLD = 0.725  # the default threshold gives the runtime's default target


class ContextState(Struct, frozen=True):
    """Where a `ContextManager` stands.

    Attributes:
        messages: As `get_messages` gives them.
        token_count: Their size.
        compressed_rounds: How many compressions have changed them.
        truncated_outputs: The files that hold shortened results whole.
        last_compression_at: By the manager's clock; None before the first.
    """

    messages: list[Json]
    token_count: int
    compressed_rounds: int
    truncated_outputs: list[str]
    last_compression_at: float | None


class ProgressiveCompressor:
    """Runs the four strategies, cheapest first, and stops once the messages are under the target.

    Args:
        max_output_size: The bytes past which a result is shortened.
        truncated_output_dir: Where shortened results are saved whole.
        summarizer: Takes a `SummaryJob`, and returns text or a provider's response. It may be async.
    """

    def __init__(
        self,
        max_output_size: int = _DEFAULTS.max_output_size,
        truncated_output_dir: str | os.PathLike[str] = ".ebbtide-context",
        summarizer: Callable[[SummaryJob], Any] | None = None,
    ) -> None:
        self.max_output_size, self.truncated_output_dir = max_output_size, Path(truncated_output_dir)
        self.summarizer = summarizer

    def compress(
        self, messages: Sequence[Any], max_tokens: int = 128_000, **settings: Any
    ) -> CompressionResult:
        """Compresses a list in one call, and raises as `ContextManager` does. The result has the new list.

        Args:
            messages: Left as they are.
            max_tokens: The room for them.
            settings: Further arguments of `ContextManager`.
        """
        manager = ContextManager(max_tokens, compressor=self, **settings)
        manager.add_message(*messages)
        return manager.compress()


class ContextManager:
    """Holds one conversation in memory, for code with no event loop. Its calls block. Not thread-safe.

    Args:
        max_tokens: The room for the messages.
        compression_threshold: The share of that room at which `needs_compression` turns true.
        keep_turns: Older turns may be folded.
        tool_result_max_age_ms: After this, results of read tools may be cleared.
        compressor: Sets the output size, the folder and the summariser.
        format: As for `Runtime.conversation`.
        model: Selects the rules for reasoning and media.
        tokenizer: As for `Runtime`.
        clock: As for `Runtime`.

    Raises:
        ValueError: An argument is out of range.
    """

    def __init__(
        self,
        max_tokens: int = 128_000,
        compression_threshold: float = 0.8,
        keep_turns: int = _DEFAULTS.keep_turns,
        tool_result_max_age_ms: float = _DEFAULTS.tool_result_max_age * 1000,
        *,
        compressor: ProgressiveCompressor | None = None,
        format: str = "openai-chat",
        model: str = "",
        tokenizer: Tokenizer = "o200k_base",
        clock: Callable[[], float] = time.time,
    ) -> None:
        if max_tokens <= 0 or not 0 < compression_threshold <= 1:
            raise ValueError("max_tokens must be positive, and compression_threshold above 0 and at most 1")
        self.max_tokens, self.compression_threshold = max_tokens, compression_threshold
        self.compressor, self._clock = compressor or ProgressiveCompressor(), clock
        name, count = load_tokenizer(tokenizer)
        traits = structs.replace(traits_of(UNKNOWN, model), ratio=1.0)
        self._wire = Wire(Target(find_format(format), Server(traits, Demands())), model, count)
        policy = Policy(
            warning_ratio=compression_threshold,
            compact_ratio=compression_threshold,
            hard_ratio=max(compression_threshold, _DEFAULTS.hard_ratio),
            target_ratio=compression_threshold * _TARGET_OF_THRESHOLD,
            keep_turns=keep_turns,
            tool_result_max_age=tool_result_max_age_ms / 1000,
            max_output_size=self.compressor.max_output_size,
        )
        self._setup = Setup(
            format=format,
            model=model,
            maker=traits.maker,
            policy=policy,
            wire=self._wire,
            count=count,
            tokenizer=name,
            window=max_tokens,
            budget=max_tokens,
            binds_reasoning=traits.binds_reasoning,
        )
        self.clear()

    def clear(self) -> None:
        """Forgets every message. Saved files stay."""
        self._view, self._rendering = Snapshot(), self._wire.rendering()
        self._unsummarised: list[Entry] = []
        self._calls: dict[tuple[str, str], Call] = {}  # so that a result may come after its call was folded
        self._saved: dict[str, None] = {}
        self._compressed_at: float | None = None
        self._in_reply = False  # in some formats a reply is several messages

    def add_message(self, *messages: Any, origin: Origin | None = None) -> None:
        """Adds all of `messages` or none. `origin` is as for `Conversation.append`.

        Raises:
            InvalidMessage: One is malformed, or a result answers no call.
            LimitExceeded: One is too large.
        """
        arrivals = [self._wire.admit(message, f"messages[{at}]") for at, message in enumerate(messages)]
        stamps = [Stamp(self._clock(), origin=checked_origin(origin))] * len(arrivals)
        try:
            entries = changes.append(
                self._view, "", self._setup, arrivals, stamps, self._calls.values()
            ).entries
        except changes.UnknownCall as unknown:
            raise InvalidMessage(str(unknown)) from None
        records.count_entries(entries, self._wire)
        builder, revision = Builder(self._view), self._view.revision + 1
        for entry in entries:
            is_reply = entry.message.role == "assistant"
            if is_reply and not self._in_reply:  # the conversation has moved on from any open call
                builder.edit(CloseCalls(), revision)
            builder.add(entry)
            self._in_reply = is_reply
        self._view = builder.finish(revision)
        self._calls |= {
            (c.id, c.name): structs.replace(c, arguments="") for e in entries for c in e.message.calls
        }
        if self.compressor.summarizer:
            self._unsummarised += entries

    def _close_abandoned_calls(self) -> None:
        """A call that others have spoken after would make the list invalid, and no cut may pass it."""
        if self._view.unanswered and not self._view.steps[-1].open_calls:
            self._view = advance(self._view, self._view.revision + 1, (), [CloseCalls()])

    def get_messages(self) -> list[Json]:
        """The messages to send, as a copy that is yours to edit."""
        self._close_abandoned_calls()
        messages = msgspec.to_builtins(self._rendering.render(self._view).items)  # a deep copy
        return [
            *(self._wire.format.text_message("system", text) for text in self._rendering.hoisted),
            *messages,
        ]

    def get_token_count(self) -> int:
        """The size of `get_messages`, by the tokenizer."""
        return self._view.load.tokens

    def needs_compression(self) -> bool:
        """Whether the messages have reached the threshold."""
        return self.get_token_count() >= self.max_tokens * self.compression_threshold

    @property
    def state(self) -> ContextState:
        """The messages, with the figures of the compressions so far."""
        messages, view = self.get_messages(), self._view
        return ContextState(
            messages, view.load.tokens, view.compactions, list(self._saved), self._compressed_at
        )

    def compress(self) -> CompressionResult:
        """Brings the messages under the target. If the summariser fails, it goes on without it.

        Raises:
            WindowTooSmall: What may not be touched is over `max_tokens`. Nothing has changed.
            StoreError: A shortened result cannot be saved. Nothing has changed.
        """
        self._close_abandoned_calls()
        before = self._view
        proposal = self._plan() if before.steps else None
        after = plan.apply(self._view, self._setup, proposal) if proposal and proposal.saved > 0 else None
        if gauge(after or before, self._setup).pressure > 1:
            raise too_small(after or before, self._setup)
        if not proposal or not after:
            return CompressionResult(messages=self.get_messages())
        folder = self.compressor.truncated_output_dir
        paths = list(dict.fromkeys(_save(folder, entry, slot) for entry, slot in proposal.truncated))
        self._view, self._compressed_at = after, self._clock()
        self._saved |= dict.fromkeys(paths)
        removed = messages_in(before.steps) - messages_in(after.steps)
        saved = before.load.tokens - after.load.tokens
        return CompressionResult(list(proposal.applied), saved, removed, paths, self.get_messages())

    def _plan(self) -> plan.Proposal:
        folder = self.compressor.truncated_output_dir
        draft = structs.replace(
            plan.begin(self._view, self._setup, self._clock()),
            pointer=lambda entry, slot: f"the whole text is in {_path_for(folder, entry, slot)}",
            hint="",
            shows_handles=False,
        )
        strategies = (*STRATEGIES[:-1], lambda draft: llm_summarize(self._summarised(draft)))
        return plan.plan(draft, strategies, stop_at_target=True)

    def _summarised(self, draft: Draft) -> Draft:
        """The draft with a summary; without one if the summariser fails, so that the fold still happens."""
        if not self.compressor.summarizer or not (draft.cut or draft.folds_something(draft.tail)):
            return draft
        try:
            with suppress(StopIteration):  # this desk never suspends, so one step runs the loop to its end
                summarise(_Desk(self), self._setup, self._view, None, manual=True).send(None)
        except Exception as error:
            log(logging.WARNING, "CompactionFailed", reason=reason(error))
        return structs.replace(draft, summary=self._view.summary)


class _Desk(Struct):
    manager: ContextManager
    slot: AbstractAsyncContextManager[object] = nullcontext()
    most_pieces: int = sys.maxsize

    async def read(self) -> Snapshot:
        return self.manager._view

    def log(self, start: int, stop: int) -> list[Entry]:
        return [entry for entry in self.manager._unsummarised if entry.index < stop]

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def call(self, job: SummaryJob) -> Any:
        assert self.manager.compressor.summarizer
        answer = self.manager.compressor.summarizer(job)
        return _wait_for(answer, _DEFAULTS.summary_timeout) if inspect.isawaitable(answer) else answer

    async def charge(self, costs: tuple[float, float] | None) -> None:
        """A `ContextManager` keeps no account of costs."""

    async def keep(self, summary: Summary) -> None:
        manager = self.manager
        manager._view = structs.replace(manager._view, summary=summary)
        manager._unsummarised = [entry for entry in manager._unsummarised if entry.index >= summary.upto]


def _path_for(folder: Path, entry: Entry, slot: int) -> Path:
    return folder / f"{hashlib.sha256(entry.message.slot_text(slot).encode()).hexdigest()[:32]}.txt"


def _save(folder: Path, entry: Entry, slot: int) -> str:
    """Through a temporary file, so that it is private and never half there."""
    path = _path_for(folder, entry, slot)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(entry.message.slot_text(slot).encode())
        os.replace(file.name, path)
    except OSError as error:
        raise StoreError(f"cannot save a truncated output in {folder}: {error.strerror}") from error
    return str(path)


def _wait_for(answer: Awaitable[Any], seconds: float) -> Any:
    """On a thread of its own, because the caller's may already be running an event loop."""

    async def wait() -> Any:
        with anyio.fail_after(seconds):
            return await answer

    with ThreadPoolExecutor(1, "ebbtide-summary") as thread:
        return thread.submit(anyio.run, wait).result()
