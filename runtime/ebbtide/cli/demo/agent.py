"""An ordinary agent loop over the runtime, with a subscriber that reports what happens behind it."""

import json
from argparse import Namespace
from collections.abc import AsyncIterator

import anyio

from ebbtide_actors.model.errors import Error
from ebbtide_actors.model.events import BudgetLevelChanged, CompactionApplied, CompactionFailed, Event
from ebbtide_actors.model.policy import Policy
from ebbtide_actors.model.setup import SummaryJob

from ... import Conversation, Runtime
from ..terminal import console
from . import script
from .screen import Screen

_WINDOW, _OUTPUT = 48_000, 1_000
_PACE, _HASTE = 0.024, 0.001  # seconds for each word, in a terminal and elsewhere
_SUMMARY_WORDS = 56  # the summariser takes as long as the model does for this many words


async def run(args: Namespace) -> None:
    out, policy = console(), Policy()
    with Screen(out, policy) as screen:
        agent = _Agent(screen, _PACE if screen.is_live else _HASTE)
        async with (
            Runtime(":memory:", tokenizer="estimate", summarizer=agent.summarise) as runtime,
            runtime.subscribe(BudgetLevelChanged, CompactionApplied, CompactionFailed) as events,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_report, events, screen)
            chat = await runtime.conversation(
                "demo",
                format="openai-chat",
                model="scripted-model",
                window=_WINDOW,
                options={"max_tokens": _OUTPUT},
                system=script.SYSTEM,
                tools=script.TOOLS,
                policy=policy,
            )
            await agent.work(chat)
            tasks.cancel_scope.cancel()


class _Agent:
    def __init__(self, screen: Screen, pace: float) -> None:
        self._screen, self._pace = screen, pace
        self._phrase = script.make_phrase()
        self._words, self._streamed = 0, anyio.Event()
        self._requests: list[int] = []

    async def work(self, chat: Conversation) -> None:
        for request in script.REQUESTS:
            await self._turn(chat, request)
        if self._phrase not in json.dumps((await chat.request()).params):
            self._screen.note("The deploy notes are no longer in the request.")
        self._pace *= 4  # the part worth reading
        if self._phrase not in await self._turn(chat, script.QUESTION):
            raise Error("the demo's model could not read the dropped fact back")
        status = await chat.status()
        self._screen.note(
            f"{len(self._requests)} requests, of {max(self._requests):,} tokens at most. "
            f"All {status.messages} messages are still stored.",
            "bold",
        )

    async def _turn(self, chat: Conversation, text: str) -> str:
        screen = self._screen
        screen.say("user", text)
        await chat.append({"role": "user", "content": text})
        while True:
            request = await chat.request(stream=True)
            self._requests.append(request.tokens)
            screen.measure(request.tokens, (await chat.status()).budget)
            events = script.model(request.params, f"call_{len(self._requests)}", self._pace)
            recalled = None
            async with chat.stream(request, events) as stream:
                async for event in stream:
                    delta = event["choices"][0]["delta"]
                    if "content" in delta:
                        screen.stream(delta["content"])
                        self._words += 1
                        self._streamed.set()
                    elif "tool_calls" in delta:
                        recalled = delta["tool_calls"][0]["function"]
            reply = stream.reply
            screen.say("agent", reply.text)
            for call in reply.tool_calls:
                screen.say("tool", call.arguments["command"])
                await chat.tool_result(call.id, script.run_command(call.arguments["command"], self._phrase))
            if recalled and not reply.tool_calls:
                screen.note(f"ebbtide answered {recalled['name']} {recalled['arguments']}", "green")
            if reply.done:
                return str(reply.text)

    async def summarise(self, job: SummaryJob) -> str:
        self._screen.note("A slow summariser starts in the background.", "cyan")
        start = self._words
        while self._words < start + _SUMMARY_WORDS:
            self._screen.summarising = (self._words - start) / _SUMMARY_WORDS
            self._streamed = anyio.Event()
            await self._streamed.wait()
        self._screen.summarising = None
        self._screen.note(f"The summary is ready; {self._words - start} words streamed meanwhile.", "cyan")
        return script.summary(job.text)


async def _report(events: AsyncIterator[Event], screen: Screen) -> None:
    async for event in events:
        if isinstance(event, BudgetLevelChanged) and event.level != "ok":
            screen.note(f"The level passed the {event.level} mark, at {event.tokens:,} tokens.", "yellow")
        elif isinstance(event, CompactionApplied):
            strategies = ", ".join(event.applied_strategies)
            screen.note(
                f"Compacted {event.tokens_before:,} to {event.tokens_after:,} tokens: {strategies}.", "green"
            )
        elif isinstance(event, CompactionFailed):
            screen.note(f"A compaction failed: {event.reason}.", "red")
