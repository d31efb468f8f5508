"""Middleware for LangChain's `create_agent`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, NoReturn, NotRequired, Unpack
from uuid import uuid4

import anyio

import ebbtide

from ..extras import needs_extra
from . import _mirror
from ._bridge import Attempt, Bridge, Json, Prompt, Settings, T
from ._runs import Run, close_turn, recall, release

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
    from langchain.agents.middleware.types import PrivateStateAttr, ToolCallRequest
    from langchain.tools import ToolRuntime
    from langchain_core.messages import AIMessage, AnyMessage, SystemMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.runtime import Runtime as GraphRuntime

    from ._langchain_messages import mirror_of, report_of, restored

__all__ = ["EbbtideMiddleware"]


class _State(AgentState[Any]):
    ebbtide_run: NotRequired[Annotated[str, PrivateStateAttr]]


class EbbtideMiddleware(AgentMiddleware[_State, Any, Any]):
    """Keeps each model call inside the window, and leaves the graph's state whole. List it last.

    The conversation is the run's `thread_id`, or what `conversation_id` returns. A run with neither gets
    a conversation of its own, deleted when it finishes. So does an agent that a tool runs. An agent that is a
    node of a graph has one for that node, which is deleted with the thread's.

    Args:
        runtime: An open runtime.
        conversation_id: Gives the id for a run, or None.
        settings: As for `Runtime.conversation`.

    ebbtide's errors, such as `StoreError` and `WindowTooSmall`, end the run. A cancelled run loses nothing:
    the next one starts from the framework's own messages.
    """

    state_schema = _State

    def __init__(
        self,
        runtime: ebbtide.Runtime,
        *,
        conversation_id: Callable[[GraphRuntime[Any]], str | None] | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        self._runtime = runtime
        self._bridge = Bridge(runtime, _mirror.FORMAT, settings)
        self._named = conversation_id
        self.tools = [self._recall_tool(tool) for tool in ebbtide.recall_tools()]

    def before_agent(self, state: _State, runtime: GraphRuntime[Any]) -> NoReturn:
        raise NotImplementedError(
            "EbbtideMiddleware needs the event loop of its Runtime: use ainvoke() or astream(), "
            "not invoke() or stream()."
        )

    async def abefore_agent(self, state: _State, runtime: GraphRuntime[Any]) -> Json:
        return {"ebbtide_run": uuid4().hex}

    async def aafter_agent(self, state: _State, runtime: GraphRuntime[Any]) -> None:
        run = self._run(state, runtime)
        if not run.is_passing and state["messages"] and isinstance(reply := state["messages"][-1], AIMessage):
            await close_turn(self._runtime, run, lambda at: _mirror.numbered([mirror_of(reply)], at)[0])
        await release(self._runtime, run)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        run, messages = self._run(request.state, request.runtime), _whole_history(request)
        prompt, request = _prompt(request, run, messages), _cached(request, self._bridge.wants_hour_cache)

        def send(attempt: Attempt) -> Awaitable[ModelResponse[Any]]:
            view = _mirror.view(attempt, prompt.messages, prompt.system)
            return handler(request.override(messages=[restored(item, messages) for item in view]))

        async with self._released_on(BaseException, run):
            attempt, response = await self._bridge.call(prompt, send)
        # Only its usage. Other middleware may yet redact the reply, which comes back with the next list.
        if response.result and isinstance(reply := response.result[0], AIMessage):
            await attempt.record([], report_of(reply))
        return response

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[T]]
    ) -> T:
        async with self._released_on(
            anyio.get_cancelled_exc_class(), self._run(request.state, request.runtime)
        ):
            return await handler(request)

    @asynccontextmanager
    async def _released_on(self, kind: type[BaseException], run: Run) -> AsyncIterator[None]:
        """LangChain has no hook for a run that fails."""
        try:
            yield
        except kind:
            with suppress(ebbtide.Error):
                await release(self._runtime, run)
            raise

    def _run(self, state: Mapping[str, Any], runtime: Any) -> Run:
        # The state lacks a token in a run that was interrupted before this middleware was added.
        info, token = runtime.execution_info, state.get("ebbtide_run") or ""
        thread = None if info is None or info.thread_id is None else str(info.thread_id)
        nodes = [part.partition(":")[0] for part in info.checkpoint_ns.split("|")[:-1]] if info else []
        if self._named and (named := self._named(runtime)):
            return Run(named, token)
        if thread and not self._named and "tools" not in nodes:
            return Run("|".join((thread, *nodes)), token, parent=thread if nodes else None)
        token = token or uuid4().hex
        return Run(f"langchain-run-{token}", token, is_named=False, parent=thread, is_passing=True)

    def _recall_tool(self, tool: Json) -> BaseTool:
        async def answer(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
            return await recall(self._runtime, self._run(runtime.state, runtime), tool["name"], arguments)

        return StructuredTool(
            name=tool["name"],
            description=tool["description"],
            args_schema=tool["parameters"],
            coroutine=answer,
        )


def _whole_history(request: ModelRequest[Any]) -> list[AnyMessage]:
    """Undoes the cut of a summariser that comes before this middleware and leaves the state whole."""
    given, state = request.messages, request.state.get("messages", [])
    if len(given) < 2 or given[0].additional_kwargs.get("lc_source") != "summarization":
        return given
    start = next((at for at, message in enumerate(state) if message.id == given[1].id), None)
    return given if start is None else [*state[:start], *given[1:]]


def _cached(request: ModelRequest[Any], for_an_hour: bool) -> ModelRequest[Any]:
    """Claude caches nothing unless it is asked to. An application that asks by itself is left to it."""
    model, system = request.model, request.system_message
    if not any(kind.__name__ == "ChatAnthropic" for kind in type(model).__mro__):
        return request
    blocks = (
        block for m in (system, *request.messages) if m and isinstance(m.content, list) for block in m.content
    )
    tools = (tool if isinstance(tool, dict) else tool.extras or {} for tool in request.tools)
    given = (request.model_settings, getattr(model, "model_kwargs", {}), *blocks, *tools)
    if any(isinstance(item, dict) and "cache_control" in item for item in given):
        return request
    marker = {"cache_control": {"type": "ephemeral"} | ({"ttl": "1h"} if for_an_hour else {})}
    if system and system.content and isinstance(system.content, str):  # so that it outlives a compaction
        request = request.override(
            system_message=SystemMessage([{"type": "text", "text": system.content, **marker}])
        )
    return request.override(model_settings=request.model_settings | marker)


def _prompt(request: ModelRequest[Any], run: Run, messages: list[AnyMessage]) -> Prompt:
    def setting(*names: str) -> Any:
        given = (request.model_settings.get(name) or getattr(request.model, name, None) for name in names)
        return next(filter(None, given), None)

    if setting("use_previous_response_id", "previous_response_id"):
        raise ebbtide.Error(
            "ebbtide cannot fit a history that OpenAI stores: turn use_previous_response_id off"
        )
    return Prompt(
        run=run,
        model=str(setting("model_name", "model", "model_id") or type(request.model).__name__),
        system=str(request.system_prompt) if request.system_prompt else None,
        tools=[_tool(tool) for tool in request.tools],
        messages=_mirror.numbered(map(mirror_of, messages)),
        window=(request.model.profile or {}).get("max_input_tokens"),
        max_output_tokens=setting("max_tokens", "max_completion_tokens", "max_output_tokens"),
        thinking=setting("thinking"),
    )


def _tool(tool: BaseTool | Json) -> Json:
    if isinstance(tool, dict):  # a provider's own tool, in any shape
        return {
            "name": str(tool.get("name") or tool.get("type") or "tool"),
            "description": _mirror.dumps(tool),
        }
    converted = convert_to_openai_tool(tool)
    return dict(converted["function"]) if "function" in converted else _tool(converted)
