"""A capability for Pydantic AI agents."""

from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any, Self, Unpack
from uuid import NAMESPACE_OID, uuid5

import ebbtide

from ..extras import needs_extra
from ..providers.catalog import UNKNOWN, traits_of
from . import _mirror
from ._bridge import Attempt, Bridge, Json, Prompt, Settings
from ._runs import Run, recall, release

with needs_extra("pydantic-ai"):
    from pydantic_ai import AgentRunResult, FunctionToolset, ModelSettings, RunContext, Tool
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapRunHandler
    from pydantic_ai.exceptions import RetryModelRequest
    from pydantic_ai.messages import ModelResponse
    from pydantic_ai.models import Model, ModelRequestContext
    from pydantic_ai.models.fallback import FallbackModel
    from pydantic_ai.models.wrapper import WrapperModel

    from ._pydantic_messages import History, mirror_of_reply, report_of

__all__ = ["EbbtideCapability"]


class EbbtideCapability(AbstractCapability[Any]):
    """Keeps each model request inside the window, and leaves the run's messages whole.

    The conversation is the run's `conversation_id`, which Pydantic AI carries along in the message history.
    Where the application gave none, the first run's is deleted as it ends, and a later one's after a day.

    Args:
        runtime: An open runtime.
        settings: As for `Runtime.conversation`.

    ebbtide's errors, such as `StoreError` and `WindowTooSmall`, end the run. A cancelled run loses nothing:
    the next one starts from the framework's own messages.
    """

    def __init__(self, runtime: ebbtide.Runtime, **settings: Unpack[Settings]) -> None:
        self._runtime = runtime
        self._bridge = Bridge(runtime, _mirror.FORMAT, settings)
        self._toolset = FunctionToolset([self._recall_tool(t) for t in ebbtide.recall_tools()], id="ebbtide")
        self._sent: tuple[Attempt, int] | None = None  # the request in flight, and where its reply belongs
        self._overflows = 0

    @classmethod
    def get_serialization_name(cls) -> None:
        """A runtime cannot come from an agent spec."""

    def get_ordering(self) -> CapabilityOrdering:
        # Only the last to touch a request sees all that it holds.
        return CapabilityOrdering(position="innermost")

    def get_toolset(self) -> FunctionToolset[Any]:
        return self._toolset

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy(self)

    def get_default_conversation_id(self, run_id: str) -> str:
        return _made_up(run_id)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        try:
            return await handler()
        finally:
            with suppress(ebbtide.Error):  # what is left expires
                await release(self._runtime, _run(ctx))

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if request_context.attempt == 1:
            self._overflows = 0
        history = History(request_context.messages)
        prompt = _prompt(ctx, request_context, history)
        attempt = await self._bridge.prepare(prompt, self._overflows)
        self._sent = attempt, len(history.mirrors)
        view = _mirror.view(attempt, history.mirrors, prompt.system)
        settings = _cached(request_context, self._bridge.wants_hour_cache)
        return replace(request_context, messages=history.restored(view), model_settings=settings)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        sent, self._sent = self._sent, None
        if sent:
            attempt, position = sent
            is_one_of_several = len(_candidates(request_context.model)) > 1
            reply = _mirror.numbered([mirror_of_reply(response)], position)
            await attempt.record(
                reply, report_of(response), response.model_name if is_one_of_several else None
            )
        return response

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        if self._sent and await self._sent[0].overflowed(error):
            self._overflows += 1
            raise RetryModelRequest from error
        raise error

    def _recall_tool(self, tool: Json) -> Tool[Any]:
        async def answer(ctx: RunContext[Any], /, **arguments: Any) -> str:
            return await recall(self._runtime, _run(ctx), tool["name"], arguments)

        return Tool.from_schema(answer, tool["name"], tool["description"], tool["parameters"], takes_ctx=True)


def _made_up(run_id: str | None) -> str:
    """An id that can be told from one that the application chose."""
    return str(uuid5(NAMESPACE_OID, f"ebbtide {run_id}"))


def _run(ctx: RunContext[Any]) -> Run:
    id, token = ctx.conversation_id, ctx.run_id
    assert id and token, "every agent run has both"
    first = next((message.run_id for message in ctx.messages if message.conversation_id == id), token)
    is_passing = id == _made_up(token)
    return Run(id, token, is_named=not is_passing and id != _made_up(first), is_passing=is_passing)


def _candidates(model: Model) -> list[Model]:
    if isinstance(model, WrapperModel):
        return inner if len(inner := _candidates(model.wrapped)) > 1 else [model]
    return (
        [one for each in model.models for one in _candidates(each)]
        if isinstance(model, FallbackModel)
        else [model]
    )


def _cached(request: ModelRequestContext, for_an_hour: bool) -> ModelSettings | None:
    """Claude caches nothing unless it is asked to. An application that says anything about it is obeyed."""
    given = [request.model_settings or {}, *(model.settings or {} for model in _candidates(request.model))]
    is_claude = any("claude" in model.model_name for model in _candidates(request.model))
    if not is_claude or any("cache" in settings for settings in given):
        return request.model_settings
    return {**(request.model_settings or {}), "cache": "1h" if for_an_hour else True}


def _prompt(ctx: RunContext[Any], request: ModelRequestContext, history: History) -> Prompt:
    parameters = request.model_request_parameters
    # One request has to suit every fallback, so it is made for the one with the strictest rules.
    model = max(
        _candidates(request.model), key=lambda one: traits_of(UNKNOWN, one.model_name).binds_reasoning
    )
    settings: Json = {**(model.settings or {}), **(request.model_settings or {})}
    instructions = [part.content for part in parameters.instruction_parts or ()]
    if parameters.output_object and not parameters.output_tools:
        instructions.append(_mirror.dumps(parameters.output_object.json_schema))
    return Prompt(
        run=_run(ctx),
        model=model.model_name,
        system="\n\n".join(instructions) or None,
        tools=[
            {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.parameters_json_schema,
            }
            for tool in parameters.declared_tool_defs.values()
        ],
        messages=history.mirrors,
        window=request.model.context_window,
        max_output_tokens=settings.get("max_tokens"),
        thinking=settings.get("anthropic_thinking"),
    )
