"""Middleware for LangChain's `create_agent`."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, NoReturn, NotRequired, Unpack
from uuid import uuid4

import ebbtide

from . import _mirror
from ._bridge import Attempt, Bridge, Json, Prompt, Settings
from ._extras import needs_extra

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
    from langchain.agents.middleware.types import PrivateStateAttr
    from langchain.tools import ToolRuntime
    from langchain_core.messages import AIMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.runtime import Runtime as GraphRuntime

    from ._langchain_messages import mirror_of, restored, usage_of

__all__ = ["EbbtideMiddleware"]


class _State(AgentState[Any]):
    ebbtide_conversation: NotRequired[Annotated[str, PrivateStateAttr]]


class EbbtideMiddleware(AgentMiddleware[_State, Any, Any]):
    """Keeps each model call inside the window, and leaves the graph's state whole. List it last.

    The conversation is the run's `thread_id`, or what `conversation_id` returns. A run with neither gets
    a conversation of its own, deleted when it finishes. So does an agent nested in another graph, which
    shares that graph's thread but not its messages.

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
        self._lasting_id = conversation_id or _thread_id
        self.tools = [self._recall_tool(tool) for tool in ebbtide.recall_tools()]

    def before_agent(self, state: _State, runtime: GraphRuntime[Any]) -> NoReturn:
        raise NotImplementedError(
            "EbbtideMiddleware needs the event loop of its Runtime: use ainvoke() or astream(), "
            "not invoke() or stream()."
        )

    async def abefore_agent(self, state: _State, runtime: GraphRuntime[Any]) -> Json:
        return {"ebbtide_conversation": self._lasting_id(runtime) or f"langchain-run-{uuid4().hex}"}

    async def aafter_agent(self, state: _State, runtime: GraphRuntime[Any]) -> None:
        if not self._lasting_id(runtime):
            await self._runtime.delete(_conversation(state, runtime))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        prompt = _prompt(request)

        def send(attempt: Attempt) -> Awaitable[ModelResponse[Any]]:
            view = _mirror.view(attempt, prompt.messages, prompt.system)
            return handler(request.override(messages=[restored(item, request.messages) for item in view]))

        attempt, response = await self._bridge.call(prompt, send)
        if response.result and isinstance(reply := response.result[0], AIMessage):
            await attempt.record(_mirror.response(mirror_of(reply), len(prompt.messages), usage_of(reply)))
        return response

    def _recall_tool(self, tool: Json) -> BaseTool:
        async def recall(runtime: ToolRuntime[Any, Any], **arguments: Any) -> str:
            return await self._bridge.recall(_conversation(runtime.state, runtime), tool["name"], arguments)

        return StructuredTool(
            name=tool["name"],
            description=tool["description"],
            args_schema=tool["parameters"],
            coroutine=recall,
        )


def _thread_id(runtime: GraphRuntime[Any] | ToolRuntime[Any, Any]) -> str | None:
    info = runtime.execution_info
    nested = info is not None and "|" in info.checkpoint_ns
    return None if info is None or info.thread_id is None or nested else str(info.thread_id)


def _conversation(state: Mapping[str, Any], runtime: GraphRuntime[Any] | ToolRuntime[Any, Any]) -> str:
    # The state lacks the id in a run that was interrupted before this middleware was added.
    return state.get("ebbtide_conversation") or _thread_id(runtime) or f"langchain-run-{uuid4().hex}"


def _prompt(request: ModelRequest[Any]) -> Prompt:
    def setting(*names: str) -> Any:
        given = (request.model_settings.get(name) or getattr(request.model, name, None) for name in names)
        return next(filter(None, given), None)

    return Prompt(
        conversation=_conversation(request.state, request.runtime),
        model=str(setting("model_name", "model", "model_id") or type(request.model).__name__),
        system=str(request.system_prompt) if request.system_prompt else None,
        tools=[_tool(tool) for tool in request.tools],
        messages=_mirror.numbered(map(mirror_of, request.messages)),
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
