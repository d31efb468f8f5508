"""The same compaction for code that has no event loop."""

import hashlib
import inspect
import logging
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import anyio
import msgspec
from msgspec import Struct, structs

from ebbtide_actors.budget.rules import gauge, too_small
from ebbtide_actors.compactor.planning import plan
from ebbtide_actors.compactor.planning.plan import CompressionResult
from ebbtide_actors.compactor.planning.strategies import STRATEGIES, Draft, llm_summarize
from ebbtide_actors.compactor.summary import jobs as summaries
from ebbtide_actors.kernel.logs import log
from ebbtide_actors.model.errors import InvalidMessage, StoreError
from ebbtide_actors.model.message import Call, Entry, Json, Stamp
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.view import Snapshot, Summary, messages_in
from ebbtide_actors.ports import Setup, SummaryJob
from ebbtide_actors.transcript import changes, records
from ebbtide_actors.transcript.edits import Builder, CloseCalls, advance

from .assembler.wire import Wire
from .formats import find_format
from .providers.catalog import UNKNOWN, traits_of
from .tokens.text import Tokenizer, load_tokenizer

_DEFAULTS = Policy()
_TARGET_OF_THRESHOLD = 0.725  # the default threshold gives the runtime's default target


class ContextState(Struct, frozen=True):
    messages: list[Json]
    token_count: int
    compressed_rounds: int
    truncated_outputs: list[str]  # the files that hold them whole
    last_compression_at: float | None


class ProgressiveCompressor:
    """Runs the four strategies, cheapest first, and stops once the messages are under the target.

    `summarizer` takes a `SummaryJob` and returns text or a provider's response; it may be async.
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
        """The result carries the new list; `messages` is not changed. `settings` are `ContextManager`'s."""
        manager = ContextManager(max_tokens, compressor=self, **settings)
        manager.add_message(*messages)
        return manager.compress()


class ContextManager:
    """Holds one conversation in memory. Not thread-safe."""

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
        self._wire = Wire(find_format(format), model, traits, count)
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
        self._view, self._rendering = Snapshot(), self._wire.rendering()
        self._unsummarised: list[Entry] = []
        self._calls: dict[tuple[str, str], Call] = {}  # so that a result may come after its call was folded
        self._saved: dict[str, None] = {}
        self._compressed_at: float | None = None
        self._in_reply = False  # in some formats a reply is several messages

    def add_message(self, *messages: Any) -> None:
        arrivals = [self._wire.admit(message, f"messages[{at}]") for at, message in enumerate(messages)]
        stamps = [Stamp(self._clock())] * len(arrivals)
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
        self._close_abandoned_calls()
        messages = msgspec.to_builtins(self._rendering.render(self._view).items)  # a deep copy
        return [
            *(self._wire.format.text_message("system", text) for text in self._rendering.hoisted),
            *messages,
        ]

    def get_token_count(self) -> int:
        return self._view.load.tokens

    def needs_compression(self) -> bool:
        return self.get_token_count() >= self.max_tokens * self.compression_threshold

    @property
    def state(self) -> ContextState:
        messages, view = self.get_messages(), self._view
        return ContextState(
            messages, view.load.tokens, view.compactions, list(self._saved), self._compressed_at
        )

    def compress(self) -> CompressionResult:
        """Raises `WindowTooSmall`, and changes nothing, if what may not be touched is over `max_tokens`."""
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
        for strategy in STRATEGIES:
            draft = strategy(self._summarised(draft) if strategy is llm_summarize else draft)
            proposal = plan.propose(draft)
            if proposal.cost <= draft.room.target:
                return proposal
        return plan.conclude(draft)

    def _summarised(self, draft: Draft) -> Draft:
        """The draft with a summary; without one if the summariser fails, so that the fold still happens."""
        summarizer, view = self.compressor.summarizer, self._view
        if not summarizer or not (draft.cut or draft.folds_something(draft.tail)):
            return draft
        upto = summaries.settled_view(view)[1]
        try:
            while entries := [entry for entry in self._unsummarised if entry.index < upto]:
                piece = summaries.next_piece(view, self._setup, view.summary, entries, None)
                if inspect.isawaitable(answer := summarizer(piece.job)):
                    answer = _wait_for(answer, self._setup.policy.summary_timeout)
                summary = Summary(piece.upto, view.generation, summaries.accept(answer, piece, self._setup))
                self._view = view = structs.replace(view, summary=summary)
                self._unsummarised = [entry for entry in self._unsummarised if entry.index >= piece.upto]
        except Exception as error:
            log(logging.WARNING, "CompactionFailed", reason=summaries.reason(error))
        return structs.replace(draft, summary=view.summary)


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
