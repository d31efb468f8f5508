"""The longest wait for a request while a slow summariser is at work."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from itertools import pairwise
from typing import Any

import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.middleware import SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic_ai.capabilities import CompactionThreshold
from pydantic_ai.models.function import FunctionModel
from pydantic_ai_harness import ClearToolResults, SummarizingCompaction, TieredCompaction

import ebbtide

from ..harness.common import Config, Json, Row, Table, freeze_heap, ms, scratch_file, timed
from ..harness.wire import Wire
from ..harness.workload import RESULT_TOKENS, TASK, TOOL, Workload

WINDOW, STEPS = 128_000, 86
TRIGGER, TAIL = int(0.85 * WINDOW), int(0.18 * WINDOW)
SUMMARY = "The agent has read many modules in search of what breaks the nightly build. " * 40
_SLOW_STEPS = range(56, 78)  # from before anyone starts a summary until after all have compacted
_CLEARED = "[cleared]"
_WIRE = Wire("openai-responses")
METHOD = (
    "One agent reads {steps} files in a {window:,}-token window, with a {summary:g} s summariser. A wait "
    "runs from a tool's return to the next model call, in each package's own loop; only ours also writes "
    "to disk. The slow model takes {model:g} s a call around the compaction. The peers compact at 85% and "
    "keep 18%. With an instant model ours reaches its hard limit first, and compacts without the summary. "
    "The tiered harness first blanks old results, which frees enough here, so it never asks for a summary."
)


class Scene:
    """The model, the tool and the summariser that every contender is given."""

    def __init__(self, workload: Workload, model_seconds: float, summary_seconds: float) -> None:
        self._reads = [workload.read() for _ in range(STEPS)]
        self._model_seconds, self._summary_seconds = model_seconds, summary_seconds
        self._step, self._since = 0, 0.0
        self.waits: list[float] = []
        self.summaries_started = self.summaries_finished = 0

    async def model(self) -> tuple[str, Json] | None:
        """The next call's id and arguments, or None at the end."""
        if self._step:
            self.waits.append(time.perf_counter() - self._since)
        await asyncio.sleep(self._model_seconds if self._step in _SLOW_STEPS else 0)
        return self._reads[self._step][:2] if self._step < STEPS else None

    async def read_file(self, path: str) -> str:
        """Returns a file."""
        self._step, self._since = self._step + 1, time.perf_counter()
        return self._reads[self._step - 1][2]

    async def summarize(self, job: object = None) -> str:
        self.summaries_started += 1
        await asyncio.sleep(self._summary_seconds)
        self.summaries_finished += 1
        return SUMMARY


async def ours(scene: Scene) -> None:
    with scratch_file() as path:
        async with ebbtide.Runtime(path, summarizer=scene.summarize) as runtime:
            chat = await _WIRE.open(runtime, window=WINDOW)
            request = await chat.request()
            while call := await scene.model():
                reply = await chat.record(request, _WIRE.response(request.tokens, call[1]))
                await chat.tool_result(reply.tool_calls[0].id, await scene.read_file(**call[1]))
                request = await chat.request()
            assert (await chat.status()).compactions


async def langchain(scene: Scene) -> None:
    class Scripted(BaseChatModel):
        summarizes: bool = False

        @property
        def _llm_type(self) -> str:
            return "scripted"

        def bind_tools(self, tools: Any, **kwargs: Any) -> Any:
            return self

        def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
            raise NotImplementedError

        async def _agenerate(self, messages: Any, *args: Any, **kwargs: Any) -> ChatResult:
            if self.summarizes:
                return ChatResult(generations=[ChatGeneration(message=AIMessage(await scene.summarize()))])
            call = await scene.model()
            tokens = RESULT_TOKENS * sum(message.type == "tool" for message in messages)
            reply = AIMessage(
                "" if call else "Done.",
                tool_calls=[{"id": call[0], "name": TOOL, "args": call[1]}] if call else [],
                usage_metadata={"input_tokens": tokens, "output_tokens": 20, "total_tokens": tokens + 20},
                response_metadata={"model_provider": "scripted"},  # or the middleware ignores the usage
            )
            return ChatResult(generations=[ChatGeneration(message=reply)])

    middleware = SummarizationMiddleware(
        Scripted(summarizes=True),
        trigger=("tokens", TRIGGER),
        keep=("tokens", TAIL),
        trim_tokens_to_summarize=None,
    )
    agent = create_agent(Scripted(), [scene.read_file], middleware=[middleware])
    await agent.ainvoke({"messages": [TASK]}, {"recursion_limit": 10 * STEPS})


async def harness(scene: Scene, tiered: bool = False) -> None:
    async def respond(messages: Any, info: Any) -> pydantic_ai.ModelResponse:
        call = await scene.model()
        part = pydantic_ai.ToolCallPart(TOOL, call[1], call[0]) if call else pydantic_ai.TextPart("Done.")
        results = (held for message in messages for held in message.parts if held.part_kind == "tool-return")
        tokens = RESULT_TOKENS * sum(held.content != _CLEARED for held in results)
        assert tokens <= WINDOW, "the harness never compacted"
        usage = pydantic_ai.RequestUsage(input_tokens=tokens, output_tokens=20)
        return pydantic_ai.ModelResponse([part], usage=usage)

    async def summarize(messages: Any, info: Any) -> pydantic_ai.ModelResponse:
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart(await scene.summarize())])

    strategy: Any = SummarizingCompaction(FunctionModel(summarize), keep_tokens=TAIL)
    if tiered:
        clear: Any = ClearToolResults(keep_pairs=TAIL // RESULT_TOKENS, placeholder=_CLEARED)
        strategy = TieredCompaction(tiers=[clear, strategy], target_tokens=WINDOW // 2)
    agent = pydantic_ai.Agent(
        FunctionModel(respond),
        tools=[scene.read_file],
        capabilities=[CompactionThreshold(tokens=TRIGGER), strategy],
    )
    await agent.run(TASK, usage_limits=pydantic_ai.UsageLimits(request_limit=None))


CONTENDERS: dict[str, Callable[[Scene], Awaitable[None]]] = {
    "ebbtide": ours,
    "LangChain": langchain,
    "harness, default": harness,
    "harness, tiered": partial(harness, tiered=True),
}
_NEED_NO_SUMMARY = ("ebbtide", "harness, tiered")


async def measure(config: Config) -> list[Table]:
    workload, scale, rows = Workload(config.corpus), config.pick(1.0, 0.1), []
    for play in CONTENDERS.values():  # so that no wait includes a first import
        await play(Scene(workload, 0, 0))
    freeze_heap()
    for model, seconds in (("slow", 0.25 * scale), ("instant", 0.0)):
        scenes = {name: Scene(workload, seconds, 2 * scale) for name in CONTENDERS}
        for name, scene in scenes.items():
            await CONTENDERS[name](scene)
            assert scene.summaries_started or name in _NEED_NO_SUMMARY, f"{name} never summarised"
            rows.append(
                {
                    "model": model,
                    "contender": name,
                    "median_wait_ms": ms(scene.waits),
                    "longest_wait_ms": ms(scene.waits, 1),
                    "times_ours": max(scene.waits) / max(scenes["ebbtide"].waits),
                    "summaries_started": scene.summaries_started,
                    "summaries_finished": scene.summaries_finished,
                }
            )
    method = METHOD.format(steps=STEPS, window=WINDOW, summary=2 * scale, model=0.25 * scale)
    alone = "Ours alone: an instant model streams 100-event replies until the first summary has arrived."
    return [
        Table("wait", method, rows),
        Table("wait, streaming", alone, [await _streaming(workload, 5 * scale)]),
    ]


async def _streaming(workload: Workload, summary_seconds: float) -> Row:
    async def paced(events: list[Any]) -> AsyncIterator[Any]:
        for event in events:
            await asyncio.sleep(0)  # as a socket would, it lets other tasks in
            yield event

    async def next_request(call_id: str, text: str) -> ebbtide.Request:
        await chat.tool_result(call_id, text)
        return await chat.request(stream=True)

    scene, waits, longest_gap = Scene(workload, 0, summary_seconds), [], 0.0
    with scratch_file() as path:
        async with ebbtide.Runtime(path, summarizer=scene.summarize) as runtime:
            chat = await _WIRE.open(runtime, window=WINDOW)
            request = await chat.request(stream=True)
            give_up = time.monotonic() + summary_seconds + 20
            while not scene.summaries_finished:
                assert time.monotonic() < give_up, "no summary arrived"
                _, arguments, text = workload.read()
                async with chat.stream(
                    request, paced(_WIRE.events(request.tokens, arguments, 100))
                ) as stream:
                    times = [time.perf_counter() async for _ in stream]
                longest_gap = max(longest_gap, *(later - earlier for earlier, later in pairwise(times)))
                request = await timed(waits, next_request(stream.reply.tool_calls[0].id, text))
            compactions = (await chat.status()).compactions
    return {
        "summariser_s": summary_seconds,
        "steps": len(waits),
        "compactions": compactions,
        "wait_p99_ms": ms(waits, 0.99),
        "longest_wait_ms": ms(waits, 1),
        "longest_gap_between_events_ms": 1000 * longest_gap,
    }
