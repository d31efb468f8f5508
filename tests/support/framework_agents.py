"""One real agent for each framework, with one tool, on the fake provider."""

import base64
import json
import re
from typing import Any

import agents
import pydantic_ai
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from ebbtide.integrations.langchain import EbbtideMiddleware
from ebbtide.integrations.openai_agents import with_ebbtide
from ebbtide.integrations.pydantic_ai import EbbtideCapability
from support.fake import FakeProvider, Turn, messages_of

agents.set_tracing_disabled(True)

WINDOW, OUTPUT = 16_000, 2_000
SYSTEM = "You audit ledgers."
TASK = "Read every page of the ledger, then tell me the seal on its first page."
SEAL = "a heron above two crossed oars"
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def page_text(number, lines=40):
    rows = [f"Page {number}, line {line}: paid {line * 37} for rope, tar and salt." for line in range(lines)]
    rows[lines // 2] += f" The seal is {SEAL}." if number == 1 else ""
    return "\n".join(rows)


async def open_page(number: int, lines: int = 40) -> str:
    """Returns one page of the ledger."""
    return page_text(number, lines)


class Auditor:
    """Opens `pages` pages, searches for the first, and reads it back by the handle that the search gave."""

    def __init__(self, pages, reasoning=None):
        self.pages, self.reasoning, self.prompts = pages, reasoning, []

    def __call__(self, params):
        self.prompts.append(json.dumps(params))
        step, last = len(self.prompts), json.dumps(messages_of(params)[-1])
        if step <= self.pages:
            call = "open_page", {"number": step}
        elif step == self.pages + 1:
            call = "conversation_search", {"query": "heron"}
        elif step == self.pages + 2:
            call = "tool_result_read", {"handle": re.search(r"trh_[0-9a-f]+", last)[0]}
        else:
            whole = json.dumps(page_text(1))[1:-1] in last
            return Turn(f"The seal is {SEAL}." if whole else "I cannot tell.", reasoning=self.reasoning)
        return Turn(calls=[call], reasoning=self.reasoning)


class Claude(BaseChatModel):
    """Sends content blocks as they are, as LangChain's own Anthropic model does."""

    provider: Any
    model: str
    max_tokens: int = OUTPUT
    thinking: dict | None = None

    @property
    def _llm_type(self):
        return "claude"

    def bind_tools(self, tools, **kwargs):
        specs = [convert_to_openai_tool(tool)["function"] for tool in tools]
        return self.bind(tools=[{"input_schema": spec.pop("parameters"), **spec} for spec in specs])

    def _generate(self, messages, stop=None, run_manager=None, **params):
        params |= {"model": self.model, "max_tokens": self.max_tokens, "messages": []}
        params |= {"thinking": self.thinking} if self.thinking else {}
        for message in messages:
            role, content = "assistant" if message.type == "ai" else "user", message.content
            if message.type == "system":
                params["system"] = content
                continue
            if message.type == "tool":
                content = [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
            if params["messages"] and params["messages"][-1]["role"] == role:
                blocks = params["messages"].pop()["content"] + blocks
            params["messages"].append({"role": role, "content": blocks})
        response = self.provider.respond(params)
        sent, said = self.provider.requests[-1], response["usage"]["output_tokens"]
        uses = [block for block in response["content"] if block["type"] == "tool_use"]
        reply = AIMessage(
            response["content"],
            tool_calls=[{"id": use["id"], "name": use["name"], "args": use["input"]} for use in uses],
            usage_metadata={"input_tokens": sent, "output_tokens": said, "total_tokens": sent + said},
            response_metadata={"model_provider": "anthropic"},
        )
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **params):
        return self._generate(messages, **params)


class Rig:
    """`say` runs one turn of the conversation "audit", and returns the text that its user saw."""

    format, plain_model, binding_model = "anthropic", "claude-sonnet-4-6", "claude-opus-5-6"

    def __init__(self, runtime, script, *, binds=False, real_window=WINDOW, **settings):
        self.provider = FakeProvider(self.format, window=real_window, binds_reasoning=binds, script=script)
        self.model = self.binding_model if binds else self.plain_model
        self.history = []
        self.agent = self.build(runtime, {"window": WINDOW, **settings})


class LangChain(Rig):
    def build(self, runtime, settings):
        model = Claude(provider=self.provider, model=self.model)
        middleware = [EbbtideMiddleware(runtime, **settings)]
        return create_agent(
            model, [open_page], system_prompt=SYSTEM, middleware=middleware, checkpointer=InMemorySaver()
        )

    async def say(self, text, *, stream=False, image=False):
        picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
        given = {"messages": [HumanMessage([{"type": "text", "text": text}, picture] if image else text)]}
        config = {"configurable": {"thread_id": "audit"}, "recursion_limit": 500}
        if stream:
            chunks = [chunk async for chunk, _ in self.agent.astream(given, config, stream_mode="messages")]
        else:
            chunks = (await self.agent.ainvoke(given, config))["messages"][-1:]
        self.history = (await self.agent.aget_state(config)).values["messages"]
        return "".join(chunk.text for chunk in chunks if isinstance(chunk, AIMessage))


class PydanticAI(Rig):
    def connect(self):
        return AnthropicModel(self.model, provider=AnthropicProvider(anthropic_client=self.provider.client()))

    def build(self, runtime, settings):
        return pydantic_ai.Agent(
            self.connect(),
            instructions=SYSTEM,
            tools=[open_page],
            model_settings={"max_tokens": OUTPUT},
            capabilities=[EbbtideCapability(runtime, **settings)],
        )

    async def say(self, text, *, stream=False, image=False):
        seen = []

        async def watch(ctx, events):
            async for event in events:
                if event.event_kind == "part_start" and event.part.part_kind == "text":
                    seen.append(event.part.content)
                elif event.event_kind == "part_delta" and event.delta.part_delta_kind == "text":
                    seen.append(event.delta.content_delta)

        picture = pydantic_ai.BinaryContent(base64.b64decode(PNG), media_type="image/png")
        result = await self.agent.run(
            [text, picture] if image else text,
            conversation_id="audit",
            message_history=self.history,
            usage_limits=pydantic_ai.UsageLimits(request_limit=None),
            event_stream_handler=watch if stream else None,
        )
        # Through JSON, as a server would keep it.
        self.history = pydantic_ai.ModelMessagesTypeAdapter.validate_json(result.all_messages_json())
        return "".join(seen) if stream else result.output


class PydanticAIOnResponses(PydanticAI):
    format, plain_model, binding_model = "openai-responses", "gpt-5", "gpt-6.2-astra"

    def connect(self):
        return OpenAIResponsesModel(self.model, provider=OpenAIProvider(openai_client=self.provider.client()))


class OpenAIAgents(Rig):
    format, plain_model, binding_model = "openai-responses", "gpt-5", "gpt-6.2-astra"

    def build(self, runtime, settings):
        self.session = agents.SQLiteSession("audit")
        self.bare = agents.Agent(
            "auditor",
            instructions=SYSTEM,
            model=agents.OpenAIResponsesModel(self.model, self.provider.client()),
            model_settings=agents.ModelSettings(max_tokens=OUTPUT),
            tools=[agents.function_tool(open_page)],
        )
        return with_ebbtide(self.bare, runtime, "audit", **settings)

    async def say(self, text, *, stream=False, image=False):
        picture = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}", "detail": "auto"}
        given = (
            [{"role": "user", "content": [{"type": "input_text", "text": text}, picture]}] if image else text
        )
        if stream:
            run = agents.Runner.run_streamed(self.agent, given, session=self.session, max_turns=100)
            raw = [event.data async for event in run.stream_events() if event.type == "raw_response_event"]
            seen = "".join(event.delta for event in raw if event.type == "response.output_text.delta")
        else:
            seen = (
                await agents.Runner.run(self.agent, given, session=self.session, max_turns=100)
            ).final_output
        self.history = await self.session.get_items()
        return seen
