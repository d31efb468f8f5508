"""What each framework adapter adds to a step: one scripted agent, with and without it.

The model and the tool answer at once, so a step is all framework and adapter. The store is a SQLite file.
The window holds the whole run, so that both agents send the same prompts.
"""

import json
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from uuid import uuid4

import agents
import anyio
import pydantic_ai
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText
from pydantic_ai.models.function import FunctionModel

import ebbtide
from ebbtide.integrations.langchain import EbbtideMiddleware
from ebbtide.integrations.openai_agents import with_ebbtide
from ebbtide.integrations.pydantic_ai import EbbtideCapability

TASK = "Read every page."
PAGE_TOKENS = 750
REPEATS = 3


async def open_page(number: int) -> str:
    """Returns one page of the ledger."""
    return "\n".join(
        f"Page {number}, line {line}: paid {line * 37} for rope, tar and salt." for line in range(40)
    )


class Script:
    """Counts the steps of one run, and makes up their usage."""

    def __init__(self, steps: int) -> None:
        self.steps, self.step = steps, 0
        self.window = 20_000 + 2 * steps * PAGE_TOKENS

    def next_call(self) -> tuple[str, dict[str, int]] | None:
        self.step += 1
        return (f"call_{self.step}", {"number": self.step}) if self.step < self.steps else None

    @property
    def tokens(self) -> int:
        return self.step * PAGE_TOKENS


Run = Callable[[], Awaitable[object]]


def langchain(script: Script, runtime: ebbtide.Runtime | None) -> Run:
    class Scripted(BaseChatModel):
        @property
        def _llm_type(self) -> str:
            return "scripted"

        def bind_tools(self, tools: Any, **kwargs: Any) -> Any:
            return self

        def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
            call = script.next_call()
            reply = AIMessage(
                "" if call else "Done.",
                tool_calls=[{"id": call[0], "name": "open_page", "args": call[1]}] if call else [],
                usage_metadata={"input_tokens": script.tokens, "output_tokens": 9, "total_tokens": 0},
            )
            return ChatResult(generations=[ChatGeneration(message=reply)])

        async def _agenerate(self, *args: Any, **kwargs: Any) -> ChatResult:
            return self._generate()

    middleware = [EbbtideMiddleware(runtime, window=script.window)] if runtime else []
    agent = create_agent(Scripted(), [open_page], middleware=middleware)
    config: Any = {"configurable": {"thread_id": uuid4().hex}, "recursion_limit": 3 * script.steps + 9}
    return lambda: agent.ainvoke({"messages": [TASK]}, config)


def pydantic(script: Script, runtime: ebbtide.Runtime | None) -> Run:
    async def respond(messages: Any, info: Any) -> pydantic_ai.ModelResponse:
        call = script.next_call()
        part = (
            pydantic_ai.ToolCallPart("open_page", call[1], call[0]) if call else pydantic_ai.TextPart("Done.")
        )
        usage = pydantic_ai.RequestUsage(input_tokens=script.tokens, output_tokens=9)
        return pydantic_ai.ModelResponse([part], usage=usage)

    capabilities = [EbbtideCapability(runtime, window=script.window)] if runtime else []
    agent = pydantic_ai.Agent(FunctionModel(respond), tools=[open_page], capabilities=capabilities)
    return lambda: agent.run(TASK, usage_limits=pydantic_ai.UsageLimits(request_limit=None))


def openai_agents(script: Script, runtime: ebbtide.Runtime | None) -> Run:
    class Scripted(agents.Model):
        async def get_response(self, *args: Any, **kwargs: Any) -> agents.ModelResponse:
            item: Any
            if call := script.next_call():
                item = ResponseFunctionToolCall(
                    type="function_call", call_id=call[0], name="open_page", arguments=json.dumps(call[1])
                )
            else:
                text = ResponseOutputText(type="output_text", text="Done.", annotations=[])
                item = ResponseOutputMessage(
                    type="message", id="msg", role="assistant", status="completed", content=[text]
                )
            return agents.ModelResponse(
                [item], agents.Usage(input_tokens=script.tokens, output_tokens=9), None
            )

        def stream_response(self, *args: Any, **kwargs: Any) -> Any:
            raise NotImplementedError

    agent = agents.Agent("reader", model=Scripted(), tools=[agents.function_tool(open_page)])
    if runtime:
        agent = with_ebbtide(agent, runtime, uuid4().hex, window=script.window)
    config = agents.RunConfig(tracing_disabled=True)
    return lambda: agents.Runner.run(agent, TASK, max_turns=script.steps, run_config=config)


FRAMEWORKS = {"LangChain": langchain, "Pydantic AI": pydantic, "OpenAI Agents SDK": openai_agents}


async def measure(steps: int = 60) -> list[dict[str, Any]]:
    """Milliseconds a step, from the fastest of a few alternating runs. Needs asyncio."""

    async def timed(build: Callable[..., Run], runtime: ebbtide.Runtime | None) -> float:
        run = build(script := Script(steps), runtime)
        start = time.perf_counter()
        await run()
        assert script.step == steps
        return (time.perf_counter() - start) * 1000 / steps

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        async with ebbtide.Runtime(str(Path(folder, "adapters.db"))) as runtime:
            for name, build in FRAMEWORKS.items():
                pairs = [(await timed(build, None), await timed(build, runtime)) for _ in range(REPEATS)]
                bare, fitted = (round(min(column), 2) for column in zip(*pairs, strict=True))
                overhead = round(fitted - bare, 2)
                rows.append(
                    {"framework": name, "bare_ms": bare, "ebbtide_ms": fitted, "overhead_ms": overhead}
                )
    return rows


if __name__ == "__main__":
    for row in anyio.run(measure):
        print(row)
