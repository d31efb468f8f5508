"""Agents that know nothing of ebbtide, on their real provider packages."""

import json
from itertools import pairwise

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

import ebbtide
from ebbtide.gateway import Gateway
from support import MODELS, collected, only
from support.fake import FakeProvider, extends
from support.framework_agents import SEAL, SYSTEM, TASK, WINDOW, Auditor, open_page

pytestmark = pytest.mark.anyio
HOST = "https://provider.invalid"


def chat_model(provider, http, stream):
    settings = {"model": MODELS[provider.format], "api_key": "k", "base_url": HOST, "http_async_client": http}
    if provider.format == "anthropic":
        return ChatAnthropic(**settings, streaming=stream)
    return ChatOpenAI(**settings, streaming=stream, use_responses_api=provider.format == "openai-responses")


async def finish(graph, *opening):
    messages = (await graph.ainvoke({"messages": [*opening, TASK]}, {"recursion_limit": 500}))["messages"]
    return messages[-1].text, repr(messages)


async def langchain(provider, http, stream):
    return await finish(create_agent(chat_model(provider, http, stream), [open_page], system_prompt=SYSTEM))


async def state_graph(provider, http, stream):
    model = chat_model(provider, http, stream).bind_tools([open_page])

    async def think(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([open_page]))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return await finish(graph.compile(), ("system", SYSTEM))


async def pydantic(provider, http, stream):
    name, settings = MODELS[provider.format], {"api_key": "k", "base_url": HOST, "http_client": http}
    kind, source = {
        "anthropic": (AnthropicModel, AnthropicProvider),
        "openai-chat": (OpenAIChatModel, OpenAIProvider),
        "openai-responses": (OpenAIResponsesModel, OpenAIProvider),
        "gemini": (GoogleModel, GoogleProvider),
    }[provider.format]

    async def drain(ctx, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(kind(name, provider=source(**settings)), instructions=SYSTEM, tools=[open_page])
    limits = pydantic_ai.UsageLimits(request_limit=None)
    result = await agent.run(TASK, usage_limits=limits, event_stream_handler=drain if stream else None)
    return result.output, repr(result.all_messages())


async def agents_sdk(provider, http, stream):
    kind = agents.OpenAIChatCompletionsModel if "chat" in provider.format else agents.OpenAIResponsesModel
    model = kind(MODELS[provider.format], provider.client(http))
    agent = agents.Agent("auditor", instructions=SYSTEM, model=model, tools=[agents.function_tool(open_page)])
    if stream:
        result = agents.Runner.run_streamed(agent, TASK, max_turns=100)
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, TASK, max_turns=100)
    return result.final_output, repr(result.to_input_list())


@pytest.mark.parametrize(
    ("run", "format", "stream"),
    [
        (langchain, "anthropic", False),
        (langchain, "anthropic", True),
        (langchain, "openai-responses", True),
        (state_graph, "openai-chat", True),
        (state_graph, "openai-responses", False),
        (pydantic, "anthropic", True),
        (pydantic, "openai-chat", False),
        (pydantic, "openai-responses", True),
        (pydantic, "gemini", False),
        (pydantic, "gemini", True),
        (agents_sdk, "openai-chat", True),
        (agents_sdk, "openai-responses", False),
        (agents_sdk, "openai-responses", True),
    ],
)
async def test_sixty_steps_in_a_small_window(runtime, run, format, stream):
    auditor = Auditor(pages=60, reasoning="On to the next page.")
    provider = FakeProvider(format, window=WINDOW, script=auditor)
    http = Gateway(runtime, window=WINDOW).async_client(transport=provider.transport())
    async with collected(runtime) as events:
        answer, history = await run(provider, http, stream)
        [id] = await runtime.conversations()
        await (chat := await runtime.get(id)).settle()

    assert answer == f"The seal is {SEAL}." and SEAL not in auditor.prompts[-3]
    assert len(provider.requests) == 63 and all(prompt.count(SYSTEM) == 1 for prompt in auditor.prompts)
    breaks = sum(not extends(*pair) for pair in pairwise(map(json.loads, auditor.prompts)))
    assert (
        0 < breaks <= len(only(events, ebbtide.CompactionApplied))
        and (await chat.status()).cache_hit_ratio > 0.7
    )
    assert not any(word in history for word in ("conversation_search", "tool_result_read", "checkpoint"))
