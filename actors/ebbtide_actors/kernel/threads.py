"""Worker threads that belong to one runtime and end with it.

anyio's own pool is shared with the application, outlives the runtime, and needs a task for each job.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

from ..model.errors import Error, Locked, Outage, Stalled, public
from .mailbox import Promise

T = TypeVar("T")
R = TypeVar("R")


LOCK_SECONDS = 5.0
_BREATH_SECONDS = 0.001
_breath = threading.local()


class Backoff:
    """Pauses between tries at a locked row. They are spent on the loop, so that no thread is held."""

    def __init__(self) -> None:
        self._deadline, self._pause = time.monotonic() + LOCK_SECONDS, 0.001

    def next_pause(self) -> float | None:
        """None once it is time to give up."""
        self._pause = min(self._pause * 2, 0.2)
        return self._pause if time.monotonic() < self._deadline else None


class Threads:
    def __init__(self, name: str, size: int) -> None:
        self.size = size
        self._name = f"ebbtide-{name}"
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._stall: Stalled | None = None
        loop: Any = anyio.lowlevel.current_token().native_token
        self.on_loop: Callable[..., object] = (
            getattr(loop, "run_sync_soon", None) or loop.call_soon_threadsafe
        )

    def submit(self, job: Callable[[], object]) -> None:
        """From the loop only. An executor's futures and locks would add a tenth to each write."""
        if self._closed:
            raise Error("the runtime is closed")
        self._jobs.put(job)
        if len(self._threads) < self.size:
            self._threads.append(threading.Thread(target=self._serve, name=self._name, daemon=True))
            self._threads[-1].start()

    def _serve(self) -> None:
        while job := self._jobs.get():
            with suppress(RuntimeError):  # its loop has gone, so nobody is waiting
                job()
            del job  # or an idle thread would keep its last conversation in memory

    def start(self, job: Callable[[], T], done: Callable[[T | Exception], None]) -> None:
        """Calls `done` on the loop with the job's value or exception."""
        earlier = self._stall

        def work() -> None:
            outcome: T | Exception
            if self._stall and self._stall is not earlier:  # or each job in the queue would wait in turn
                outcome = Stalled(*self._stall.args)
            elif isinstance(outcome := attempt(job), Stalled):
                self._stall = Stalled(*outcome.args)  # without the traceback, which holds the job's data
            self.on_loop(done, outcome)

        self.submit(work)

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """A cancelled caller leaves at once; the job still runs to its end."""
        backoff = None
        while True:
            reply: Promise[T] = Promise()
            self.start(partial(function, *args), reply.settle)
            try:
                return await reply.result()
            except (Locked, Outage) as error:
                backoff, failure = backoff or Backoff(), public(error)
                pause = backoff.next_pause() if isinstance(error, Locked) else None
            if pause is None:
                raise failure
            await anyio.sleep(pause)

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._jobs.put(None)

    def join(self) -> None:
        for thread in self._threads:
            thread.join()


class Batches(Generic[T, R]):
    """Runs `work` on all that has queued up meanwhile: one thread hop, and one fsync, for many callers."""

    def __init__(self, threads: Threads, work: Callable[[list[T]], Sequence[R]], most: int) -> None:
        self._threads, self._work, self._most = threads, work, most
        self._queue: deque[tuple[T, Callable[[R | Exception], None]]] = deque()
        self._lock = threading.Lock()
        self._running = 0

    @property
    def is_busy(self) -> bool:
        return self._running > 0

    def add(self, item: T, done: Callable[[R | Exception], None]) -> None:
        with self._lock:
            self._queue.append((item, done))
            if self._running == self._threads.size:
                return
            self._running += 1
        self._threads.submit(self._drain)

    def _drain(self) -> None:
        while True:
            with self._lock:
                batch = [self._queue.popleft() for _ in range(min(self._most, len(self._queue)))]
                if not batch:
                    self._running -= 1
                    return
            outcomes = attempt(partial(self._work, [item for item, _ in batch]))
            self._threads.on_loop(self._deliver, batch, outcomes)
            if not isinstance(outcomes, Exception) and isinstance(outcomes[-1], Stalled):
                with self._lock:
                    batch = [self._queue.popleft() for _ in range(len(self._queue))]
                self._threads.on_loop(self._deliver, batch, [Stalled(*outcomes[-1].args) for _ in batch])

    @staticmethod
    def _deliver(
        batch: list[tuple[T, Callable[[R | Exception], None]]], outcomes: Sequence[R] | Exception
    ) -> None:
        for position, (_, done) in enumerate(batch):
            done(outcomes if isinstance(outcomes, Exception) else outcomes[position])


class Workers:
    """Separate pools, so that a long job of one kind never holds up another kind."""

    def __init__(self) -> None:
        self.writer = Threads("write", 1)
        self.readers = Threads("read", 6)
        self.counter = Threads("count", 1)
        self.bulk = Threads("bulk", 3)  # large inputs, for which a caller is waiting
        self.folds = Threads("fold", 1)  # that nobody waits for. A second would only delay the loop
        self.background = Threads("background", 1)  # work for which nobody is waiting
        self.searchers = Threads("search", 2)
        self.leases = Threads("lease", 1)  # one, so that a release cannot overtake its acquisition
        self.renewals = Threads("renew", 1)
        self.sweeper = Threads("sweep", 1)

    async def aclose(self, last: Callable[[], None]) -> None:
        """Finishes the jobs already started, then `last`, and joins the threads even if it is cancelled."""
        closed: Promise[None] = Promise()
        for threads in vars(self).values():
            threads.close()

        def close() -> None:
            for threads in vars(self).values():
                threads.join()
            self.writer.on_loop(closed.settle, attempt(last))

        closer = threading.Thread(target=close, name="ebbtide-close")
        closer.start()
        try:
            with anyio.CancelScope(shield=True):
                await closed.result()
        finally:
            closer.join()


def breathe() -> None:
    """Hands the interpreter to the event loop, which would otherwise wait out a 5 ms slice for it."""
    if time.perf_counter() > getattr(_breath, "next", 0.0):  # a pause takes longer than many a loop's turn
        time.sleep(0)
        _breath.next = time.perf_counter() + _BREATH_SECONDS


def paced(items: Iterable[T]) -> Iterator[T]:
    """For long loops in worker threads."""
    for number, item in enumerate(items, 1):
        if not number % 128:
            breathe()
        yield item


def attempt(job: Callable[[], T]) -> T | Exception:
    try:
        return job()
    except Exception as error:
        return error
    except BaseException as error:  # a panic in a native tokenizer must not leave its caller waiting
        return Error(f"a worker thread failed with {type(error).__name__}")
