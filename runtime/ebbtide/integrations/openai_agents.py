"""An adapter for the OpenAI Agents SDK.

It wraps the agent's model. The SDK's input filter would be less to write, but it sees no tools, usage or
errors, and agents that run as tools inherit it, which would mix their items into this conversation.
"""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack
from typing import Any, TypeVar, Unpack

import ebbtide

from ._bridge import Attempt, Bridge, Json, Prompt, Settings
from ._extras import needs_extra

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


def with_ebbtide(
    agent: Agent[Context],
    runtime: ebbtide.Runtime,
    conversation_id: str,
    *,
    model_provider: ModelProvider | None = None,
    **settings: Unpack[Settings],
) -> Agent[Context]:
    """A copy of `agent` for one conversation, whose model calls stay inside the window.

    The run's items and its session stay whole.

    Args:
        agent: Left as it is.
        runtime: An open runtime.
        conversation_id: The conversation that follows the run's items.
        model_provider: Resolves a model that is given by name.
        settings: As for `Runtime.conversation`.

    ebbtide's errors, such as `StoreError` and `WindowTooSmall`, end the run. A cancelled run loses nothing:
    the next one starts from the framework's own messages.
    """
    model = agent.model
    if not isinstance(model, Model):
        model = (model_provider or MultiProvider()).get_model(model)
    bridge = Bridge(runtime, "openai-responses", settings)
    return agent.clone(
        model=_FittedModel(model, bridge, conversation_id),
        model_settings=agent.model_settings,  # or the defaults for a named model would be lost
        tools=[
            *agent.tools,
            *(_recall_tool(tool, bridge, conversation_id) for tool in ebbtide.recall_tools()),
        ],
    )


def _recall_tool(tool: Json, bridge: Bridge, conversation: str) -> FunctionTool:
    async def recall(context: ToolContext[Any], arguments: str) -> str:
        try:
            parsed = json.loads(arguments or "{}")
        except ValueError:
            return "The arguments are not valid JSON."
        return await bridge.recall(conversation, tool["name"], parsed)

    return FunctionTool(
        tool["name"], tool["description"], tool["parameters"], recall, strict_json_schema=False
    )


class _FittedModel(Model):
    def __init__(self, inner: Model, bridge: Bridge, conversation: str) -> None:
        self._inner, self._bridge, self._conversation = inner, bridge, conversation

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        call = _by_name(args, kwargs)
        prompt = self._prompt(**call)
        attempt, response = await self._bridge.call(
            prompt, lambda attempt: self._inner.get_response(**_fitted(call, attempt))
        )
        await attempt.record(_response(response.to_input_items(), response.usage))
        return response

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[TResponseStreamEvent]:
        call = _by_name(args, kwargs)
        async with AsyncExitStack() as stack:

            async def start(attempt: Attempt) -> tuple[AsyncIterator[Any], TResponseStreamEvent | None]:
                """Up to the first event, an overflow can be retried unseen."""
                events = self._inner.stream_response(**_fitted(call, attempt))
                if isinstance(events, AsyncGenerator):
                    stack.push_async_callback(events.aclose)
                return events, await anext(events, None)

            attempt, (events, event) = await self._bridge.call(self._prompt(**call), start)
            finished: list[TResponseOutputItem] = []
            while event is not None:
                if event.type == "response.output_item.done":
                    finished.append(event.item)
                elif event.type == "response.completed":  # some backends leave its output empty
                    output = ModelResponse(event.response.output or finished, Usage(), None)
                    await attempt.record(_response(output.to_input_items(), event.response.usage))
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
        return Prompt(
            conversation=self._conversation,
            model=str(getattr(self._inner, "model", type(self._inner).__name__)),
            system=system_instructions,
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


def _response(output: Sequence[TResponseInputItem], usage: Usage | ResponseUsage | None) -> Json:
    body: Json = {"status": "completed", "output": _items(output)}
    if usage and usage.input_tokens:
        body["usage"] = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "input_tokens_details": usage.input_tokens_details.model_dump(exclude_none=True),
        }
    return body
