"""A capability for Pydantic AI agents."""

from copy import copy
from dataclasses import replace
from typing import Any, Self, Unpack

import ebbtide

from . import _mirror
from ._bridge import Attempt, Bridge, Json, Prompt, Settings
from ._extras import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic_ai import FunctionToolset, RunContext, Tool
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.exceptions import RetryModelRequest
    from pydantic_ai.messages import ModelResponse
    from pydantic_ai.models import ModelRequestContext

    from ._pydantic_messages import History, mirror_of_reply, usage_of

__all__ = ["EbbtideCapability"]


class EbbtideCapability(AbstractCapability[Any]):
    """Keeps each model request inside the window, and leaves the run's messages whole.

    The conversation is the run's `conversation_id`, which Pydantic AI carries along in the message history.

    Args:
        runtime: An open runtime.
        settings: As for `Runtime.conversation`.

    ebbtide's errors, such as `StoreError` and `WindowTooSmall`, end the run. A cancelled run loses nothing:
    the next one starts from the framework's own messages.
    """

    def __init__(self, runtime: ebbtide.Runtime, **settings: Unpack[Settings]) -> None:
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
        return replace(request_context, messages=history.restored(view))

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        sent, self._sent = self._sent, None
        if sent:
            attempt, position = sent
            await attempt.record(_mirror.response(mirror_of_reply(response), position, usage_of(response)))
        return response

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        if self._sent and await self._sent[0].overflowed(error):
            self._overflows += 1
            raise RetryModelRequest from error
        raise error

    def _recall_tool(self, tool: Json) -> Tool[Any]:
        async def recall(ctx: RunContext[Any], /, **arguments: Any) -> str:
            return await self._bridge.recall(_conversation(ctx), tool["name"], arguments)

        return Tool.from_schema(recall, tool["name"], tool["description"], tool["parameters"], takes_ctx=True)


def _conversation(ctx: RunContext[Any]) -> str:
    assert ctx.conversation_id, "every agent run has a conversation id"
    return ctx.conversation_id


def _prompt(ctx: RunContext[Any], request: ModelRequestContext, history: History) -> Prompt:
    parameters = request.model_request_parameters
    settings: Json = {**(request.model.settings or {}), **(request.model_settings or {})}
    instructions = [part.content for part in parameters.instruction_parts or ()]
    if parameters.output_object and not parameters.output_tools:
        instructions.append(_mirror.dumps(parameters.output_object.json_schema))
    return Prompt(
        conversation=_conversation(ctx),
        model=request.model.model_name,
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
