"""Notes the runtime's events during a replay, against the requests that they came before."""

from collections.abc import AsyncIterator, Awaitable, Callable

import anyio

from ebbtide_actors.model.events import CompactionApplied, Event, OutputOffloaded, RequestAssembled

from .. import Runtime
from .report import Compaction


class Journal:
    def __init__(self) -> None:
        self.compactions: list[Compaction] = []
        self.offloaded_outputs = 0
        self._requests = 0

    async def keep(self, runtime: Runtime, play: Callable[[], Awaitable[None]]) -> None:
        """Listens while `play` runs, which must settle the conversation after its last request."""
        failure, kinds = None, (CompactionApplied, OutputOffloaded, RequestAssembled)
        async with anyio.create_task_group() as tasks, runtime.subscribe(*kinds) as events:
            tasks.start_soon(self._listen, events)
            try:
                await play()
            except Exception as error:  # raised below, where no task group wraps it
                failure = error
        if failure:
            raise failure
        self.compactions = [entry for entry in self.compactions if entry.request < self._requests]

    async def _listen(self, events: AsyncIterator[Event]) -> None:
        async for event in events:
            if isinstance(event, RequestAssembled):
                self._requests += 1
            elif isinstance(event, OutputOffloaded):
                self.offloaded_outputs += 1
            elif isinstance(event, CompactionApplied):
                figures = event.tokens_before, event.tokens_after, event.messages_removed
                self.compactions.append(
                    Compaction(self._requests, event.trigger, event.applied_strategies, *figures)
                )
