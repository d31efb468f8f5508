"""An adapter for the OpenAI Agents SDK.

It wraps the agent's model. The SDK's input filter would be less to write, but it sees no tools, usage or
errors, and agents that run as tools inherit it, which would mix their items into this conversation.
"""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack
from copy import copy
from typing import Any, TypeVar, Unpack
from uuid import uuid4

import ebbtide

from ..extras import needs_extra
from ..formats.fields import inclusive_report
from ..recall.tools import RECALL_NAMES
from ._bridge import Attempt, Bridge, Json, Prompt, Settings
from ._runs import Run, recall, release

with needs_extra("openai-agents"):
    from agents import (
        Agent,
        AgentOutputSchemaBase,
        FunctionTool,
        Handoff,
        ItemHelpers,
        Model,
        ModelProvider,
        ModelResponse,
        ModelRetryAdvice,
        ModelRetryAdviceRequest,
        ModelSettings,
        MultiProvider,
        RunContextWrapper,
        Tool,
        TResponseInputItem,
        Usage,
        UserError,
    )
    from agents.items import TResponseOutputItem, TResponseStreamEvent
    from agents.tool_context import ToolContext
    from openai.types.responses import ResponseUsage

__all__ = ["with_ebbtide"]

Context = TypeVar("Context")

_FORMAT, _PROCESS = "openai-responses", uuid4().hex


def with_ebbtide(
    agent: Agent[Context],
    runtime: ebbtide.Runtime,
    conversation_id: str,
    *,
    model_provider: ModelProvider | None = None,
    **settings: Unpack[Settings],
) -> Agent[Context]:
    """A copy of `agent` for one conversation, whose model calls stay inside the window.

    The run's items and its session stay whole. Agents that it hands off to are copied likewise.

    Args:
        agent: Left as it is.
        runtime: An open runtime.
        conversation_id: The conversation that follows the run's items.
        model_provider: Resolves a model that is given by name.
        settings: As for `Runtime.conversation`.

    ebbtide's errors, such as `StoreError` and `WindowTooSmall`, end the run. A cancelled run loses nothing:
    the next one starts from the framework's own messages.
    """
    return _Fitter(runtime, conversation_id, Bridge(runtime, _FORMAT, settings), model_provider).fit(
        agent, True
    )


class _Instructions(str):
    """Tells the model's wrapper which run is calling. The SDK hands a model nothing else of the run."""

    token: str


def _token(context: RunContextWrapper[Any]) -> str:
    """A run's contexts all share its usage."""
    return f"{_PROCESS} {os.getpid()} {id(context.usage)}"


class _Fitter:
    """Makes the copies of agents for one conversation."""

    def __init__(
        self, runtime: ebbtide.Runtime, conversation: str, bridge: Bridge, models: ModelProvider | None
    ) -> None:
        self.runtime, self.conversation, self.bridge, self._models = runtime, conversation, bridge, models
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        self.stand_in: str | None = None  # the token, once an input filter has replaced the instructions

    def fit(self, agent: Agent[Any], is_first: bool = False) -> Agent[Any]:
        if id(agent) in self._copies:
            return self._copies[id(agent)][1]
        if isinstance(model := agent.model, _FittedModel):
            if not is_first:
                return agent
            own = [tool for tool in agent.tools if tool.name not in RECALL_NAMES]
            return self.fit(agent.clone(model=model._inner, model_settings=agent.model_settings, tools=own))
        if not isinstance(model, Model):
            self._models = self._models or (MultiProvider() if is_first else None)
            if not self._models:
                raise UserError(f"ebbtide cannot resolve the model of {agent.name!r}: pass model_provider=")
            model = self._models.get_model(model)

        async def instructions(context: RunContextWrapper[Any], _: Agent[Any]) -> str:
            text = _Instructions(await agent.get_system_prompt(context) or "")
            text.token = _token(context)
            return text

        fitted = agent.clone(
            model=_FittedModel(model, self),
            instructions=instructions,
            model_settings=agent.model_settings,  # or the defaults for a named model would be lost
            tools=[*agent.tools, *map(self._recall_tool, ebbtide.recall_tools())],
        )
        self._copies[id(agent)] = agent, fitted
        return fitted

    def handoff(self, given: Handoff[Any, Any]) -> Handoff[Any, Any]:
        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Any:
            return self.fit(await given.on_invoke_handoff(context, arguments))

        fitted = copy(given)
        fitted.on_invoke_handoff = invoke
        return fitted

    def _recall_tool(self, tool: Json) -> FunctionTool:
        async def answer(context: ToolContext[Any], arguments: str) -> str:
            run = Run(self.conversation, self.stand_in or _token(context))
            return await recall(self.runtime, run, tool["name"], arguments or "{}")

        return FunctionTool(
            tool["name"], tool["description"], tool["parameters"], answer, strict_json_schema=False
        )


class _FittedModel(Model):
    def __init__(self, inner: Model, fitter: _Fitter) -> None:
        self._inner, self._fitter, self._bridge = inner, fitter, fitter.bridge

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        call = _by_name(args, kwargs)
        prompt = self._prompt(**call)
        attempt, response = await self._bridge.call(
            prompt, lambda attempt: self._inner.get_response(**_fitted(call, attempt))
        )
        await self._record(attempt, prompt.run, response.to_input_items(), response.usage)
        return response

    async def _record(
        self,
        attempt: Attempt,
        run: Run,
        output: Sequence[TResponseInputItem],
        usage: Usage | ResponseUsage | None,
    ) -> None:
        counts = usage and {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "input_tokens_details": usage.input_tokens_details.model_dump(exclude_none=True),
        }
        report = (
            inclusive_report(counts, "input_tokens", "output_tokens")
            if usage and usage.input_tokens
            else None
        )
        await attempt.record(_items(output), report)
        if not any("call_id" in item for item in output):
            await release(self._fitter.runtime, run)

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        call = _by_name(args, kwargs)
        async with AsyncExitStack() as stack:

            async def start(attempt: Attempt) -> tuple[AsyncIterator[Any], TResponseStreamEvent | None]:
                """Up to the first event, an overflow can be retried unseen."""
                events = self._inner.stream_response(**_fitted(call, attempt))
                if isinstance(events, AsyncGenerator):
                    stack.push_async_callback(events.aclose)
                return events, await anext(events, None)

            prompt = self._prompt(**call)
            attempt, (events, event) = await self._bridge.call(prompt, start)
            finished: list[TResponseOutputItem] = []
            while event is not None:
                if event.type == "response.output_item.done":
                    finished.append(event.item)
                elif event.type == "response.completed":  # some backends leave its output empty
                    output = ModelResponse(event.response.output or finished, Usage(), None)
                    await self._record(attempt, prompt.run, output.to_input_items(), event.response.usage)
                yield event
                event = await anext(events, None)

    def _prompt(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff[Any, Any]],
        **rest: Any,
    ) -> Prompt:
        if rest.get("previous_response_id") or rest.get("conversation_id"):
            raise UserError(
                "ebbtide cannot fit a history that OpenAI stores: use a session or to_input_list(), "
                "not previous_response_id or conversation_id."
            )
        specs = [
            (tool.name, tool.description, tool.params_json_schema)
            for tool in tools
            if isinstance(tool, FunctionTool) and not tool.defer_loading
        ]
        specs += [
            (handoff.tool_name, handoff.tool_description, handoff.input_json_schema) for handoff in handoffs
        ]
        if output_schema and not output_schema.is_plain_text():  # counted as a tool, which it resembles
            specs.append(("final_output", "", output_schema.json_schema()))
        # In place, for the runner picks from this very list. An agent's own may grow after it is copied.
        handoffs[:] = map(self._fitter.handoff, handoffs)
        if not isinstance(system_instructions, _Instructions):
            self._fitter.stand_in = self._fitter.stand_in or uuid4().hex
        return Prompt(
            run=Run(
                self._fitter.conversation, self._fitter.stand_in or getattr(system_instructions, "token", "")
            ),
            model=str(getattr(self._inner, "model", type(self._inner).__name__)),
            system=str.__str__(system_instructions) if system_instructions else None,
            tools=[
                {"name": name, "description": about, "parameters": schema} for name, about, schema in specs
            ],
            messages=_items(ItemHelpers.input_to_new_input_list(input) if isinstance(input, str) else input),
            max_output_tokens=model_settings.max_tokens,
        )

    # The runner asks a model more than its interface declares, and the wrapped one has the answers.

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self._inner.get_retry_advice(request)

    def get_live_input_mode(self) -> Any:
        return self._inner.get_live_input_mode()

    async def close(self) -> None:
        await self._inner.close()

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._inner._cleanup_on_run_end(owner)


def _by_name(args: Sequence[Any], kwargs: Json) -> Json:
    names = (
        "system_instructions",
        "input",
        "model_settings",
        "tools",
        "output_schema",
        "handoffs",
        "tracing",
    )
    return dict(zip(names, args, strict=False)) | kwargs


def _fitted(call: Json, attempt: Attempt) -> Json:
    params = attempt.request.params
    return call | {"system_instructions": params.get("instructions"), "input": params["input"]}


def _items(items: Sequence[Any]) -> list[Json]:
    """The runner drops an empty status when it replays an item, and a reply must sync as it was recorded."""
    return [{k: v for k, v in item.items() if k != "status" or v is not None} for item in items]
