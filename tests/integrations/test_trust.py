"""Isolation, the bill and what stays in the store, on the frameworks' real provider packages."""

import asyncio
import json

import agents
import anyio
import httpx2
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import PIIMiddleware, dynamic_prompt, wrap_model_call
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.providers.anthropic import AnthropicProvider

import ebbtide
from ebbtide.integrations.langchain import EbbtideMiddleware
from ebbtide.integrations.openai_agents import with_ebbtide
from ebbtide.integrations.pydantic_ai import EbbtideCapability
from support import Summariser
from support.fake import FakeProvider, Turn, messages_of
from support.framework_agents import (
    OUTPUT,
    SEAL,
    SYSTEM,
    TASK,
    WINDOW,
    Auditor,
    OpenAIAgents,
    PydanticAI,
    open_page,
    page_text,
)

pytestmark = pytest.mark.anyio
THREAD = {"configurable": {"thread_id": "audit"}, "recursion_limit": 500}
WORDS = ["walnut", "cobalt", "ferret"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def claude(provider, **settings):
    http = httpx2.AsyncClient(transport=provider.transport())
    return ChatAnthropic(
        model="claude-sonnet-4-5", api_key="k", max_tokens=OUTPUT, http_async_client=http, **settings
    )


def langchain_agent(runtime, script, before=(), tools=(open_page,), **settings):
    provider = FakeProvider("anthropic", window=WINDOW, script=script)
    middleware = [*before, EbbtideMiddleware(runtime, window=WINDOW, **settings)]
    return create_agent(claude(provider), tools, system_prompt=SYSTEM, middleware=middleware), provider


def reading(pages):
    return [*(Turn(calls=[("open_page", {"number": number})]) for number in range(pages)), Turn("Read.")]


async def everything(runtime):
    return str([await (await runtime.get(id)).export() for id in await runtime.conversations()])


@pytest.mark.parametrize("framework", ["langchain", "pydantic", "agents", "agents, streamed"])
async def test_runs_that_overlap_on_one_id_recall_only_their_own(runtime, framework):
    together = asyncio.Barrier(len(WORDS))

    async def wait() -> str:
        """Waits for the others."""
        await together.wait()
        return "Ready."

    def script(params):
        text = json.dumps(messages_of(params))
        if text.count("Found in") == 2:
            return Turn(text)
        return Turn(
            calls=[
                ("conversation_search", {"query": "password"})
                if text.count("Ready.") > text.count("Found in")
                else ("wait", {})
            ]
        )

    async def run(text):
        if framework == "langchain":
            return (await graph.ainvoke({"messages": [text]}, THREAD))["messages"][-1].text
        if framework == "pydantic":
            return (await typed.run(text, conversation_id="audit")).output
        if framework == "agents":
            return (
                await agents.Runner.run(with_ebbtide(bare, runtime, "audit", window=WINDOW), text)
            ).final_output
        async for _ in (result := agents.Runner.run_streamed(fitted, text)).stream_events():
            pass
        return result.final_output

    graph, typed = langchain_agent(runtime, script, tools=[wait])[0], PydanticAI(runtime, script).agent
    typed.tool_plain(wait)
    bare = OpenAIAgents(runtime, script).bare.clone(tools=[agents.function_tool(wait)])
    fitted = with_ebbtide(bare, runtime, "audit", window=WINDOW)
    answers = await asyncio.gather(*(run(f"The password is {word}.") for word in WORDS))
    assert [[word for word in WORDS if word in answer] for answer in answers] == [[word] for word in WORDS]
    assert all(answer.count("The password is") == 3 for answer in answers)
    assert await runtime.conversations() == ["audit"]


@pytest.mark.parametrize("ttl", ["5m", "1h"])
@pytest.mark.parametrize("framework", ["langchain", "pydantic"])
async def test_claude_is_cached_by_default_and_priced_as_billed(runtime, framework, ttl):
    policy = ebbtide.Policy(cache_ttl=ttl)
    if framework == "langchain":
        await langchain_agent(runtime, reading(10), policy=policy)[0].ainvoke({"messages": [TASK]}, THREAD)
    else:
        await PydanticAI(runtime, reading(10), policy=policy).say(TASK)
    status = await (await runtime.get("audit")).status()
    usage, plain = (
        status.usage,
        status.usage.input_tokens - status.usage.cache_read_tokens - status.usage.cache_write_tokens,
    )
    written = usage.cache_write_tokens * (6 if ttl == "1h" else 3.75)
    assert status.cache_hit_ratio > 0.7 and usage.cache_write_tokens > 5_000
    assert status.cost == pytest.approx(
        (3 * plain + 0.3 * usage.cache_read_tokens + written + 15 * usage.output_tokens) / 1e6
    )


@dynamic_prompt
def clock_in_the_prompt(request):
    return f"{SYSTEM} It is {len(request.messages)} o'clock."


@wrap_model_call
async def reminding(request, handler):
    return await handler(
        request.override(messages=[*request.messages, HumanMessage(f"Mind step {len(request.messages)}.")])
    )


@wrap_model_call
async def summarising_on_the_fly(request, handler):
    """As deepagents does it: the state stays whole."""
    summary = HumanMessage("Their summary.", additional_kwargs={"lc_source": "summarization"})
    return await handler(
        request.override(messages=[summary, *request.messages[-4:]]) if len(request.messages) > 9 else request
    )


@pytest.mark.parametrize("habit", [clock_in_the_prompt, reminding, summarising_on_the_fly])
async def test_other_middleware_costs_no_summary(habit):
    counts = []
    for before in ((), [habit]):
        async with ebbtide.Runtime(":memory:", summarizer=(summarizer := Summariser())) as runtime:
            agent, provider = langchain_agent(runtime, reading(50), before)
            await agent.ainvoke({"messages": [TASK]}, THREAD)
            assert "The story so far" in json.dumps(provider.last)
            assert await (await runtime.get("audit")).search(SEAL)
        counts.append(len(summarizer.jobs))
    assert 2 <= counts[1] <= counts[0] + 1


async def test_an_agent_that_is_a_node_keeps_its_summary_and_goes_with_the_thread(runtime):
    summarizer = Summariser()
    agent, provider = langchain_agent(runtime, lambda params: Turn("Noted."), summarizer=summarizer)
    graph = StateGraph(MessagesState).add_node("auditor", agent).add_edge(START, "auditor")
    graph = graph.compile(checkpointer=InMemorySaver())
    for page in range(30):
        await graph.ainvoke({"messages": [page_text(page)]}, THREAD)
    [id] = await runtime.conversations()
    assert 1 <= len(summarizer.jobs) <= (await (await runtime.get(id)).status()).compactions + 1
    assert "The story so far" in json.dumps(provider.last)
    await runtime.delete("audit")
    assert await runtime.conversations() == []


async def test_a_disconnect_in_a_nested_agent_leaves_nothing_once_the_thread_is_deleted(runtime):
    async def hang() -> str:
        """Never returns."""
        scope.cancel()
        await anyio.sleep_forever()

    async def delegate() -> str:
        """Asks another agent."""
        await inner.ainvoke({"messages": ["The password is walnut."]})

    inner, _ = langchain_agent(runtime, [Turn(calls=[("hang", {})])], tools=[hang])
    outer, _ = langchain_agent(runtime, [Turn(calls=[("delegate", {})])], tools=[delegate])
    with anyio.CancelScope() as scope:
        await outer.ainvoke({"messages": [TASK]}, THREAD)
    assert "walnut" not in await everything(runtime)
    await runtime.delete("audit")
    assert await runtime.conversations() == []


async def test_a_reply_that_middleware_redacts_is_never_stored_as_it_came(tmp_path):
    async with ebbtide.Runtime(tmp_path / "store.db") as runtime:
        script = [Turn("Ask zed@example.com", [("open_page", {"number": 1})]), Turn("Mail zed@example.com")]
        agent, _ = langchain_agent(runtime, script, [PIIMiddleware("email", apply_to_output=True)])
        await agent.ainvoke({"messages": [TASK]}, THREAD)
        assert (await (await runtime.get("audit")).history())[-1]["content"] == "Mail [REDACTED_EMAIL]"
        assert not any(b"zed@" in path.read_bytes() for path in tmp_path.iterdir())


async def test_a_one_shot_pydantic_run_leaves_nothing_even_if_it_fails(runtime):
    agent = PydanticAI(runtime, lambda params: 1 / ("Fail" not in str(params)) and Turn("Done.")).agent
    await agent.run(TASK)
    with pytest.raises(Exception, match=r"zero|Connection"):
        await agent.run("Fail.")
    assert await runtime.conversations() == []


async def test_a_fallback_model_is_managed_like_one_model(runtime):
    def model(name, transport):
        client = FakeProvider("anthropic").client(httpx2.AsyncClient(transport=transport))
        return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=client))

    auditor = Auditor(pages=20, reasoning="On to the next page.")
    provider = FakeProvider("anthropic", window=12_000, binds_reasoning=True, script=auditor)
    down = httpx2.MockTransport(lambda request: httpx2.Response(529, json={}))
    models = FallbackModel(model("claude-haiku-4-5", down), model("claude-opus-5-5", provider.transport()))
    capabilities = [EbbtideCapability(runtime, window=100_000)]
    agent = pydantic_ai.Agent(
        models, tools=[open_page], model_settings={"max_tokens": OUTPUT}, capabilities=capabilities
    )
    async with runtime.subscribe(ebbtide.UsageRecorded) as events:
        assert (await agent.run(TASK, conversation_id="audit")).output == f"The seal is {SEAL}."
        recorded = await anext(events)
    assert recorded.model == "claude-opus-5-5" and (await (await runtime.get("audit")).status()).cost > 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_handoff_there_and_back_stays_managed(runtime, stream):
    turns = [
        Turn(calls=[("transfer_to_desk", {})]),
        *reading(12)[:-1],
        Turn(calls=[("transfer_to_auditor", {})]),
    ]
    rig = OpenAIAgents(runtime, [*turns, *reading(20)])
    rig.bare.handoffs.append(rig.bare.clone(name="desk", handoffs=[agents.handoff(rig.bare)]))
    assert await rig.say(TASK, stream=stream) == "Read."
    assert len(await (await runtime.get("audit")).history()) == len(rig.history)


async def test_a_history_that_openai_stores_is_refused_under_langchain(runtime):
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(pytest.fail))
    model = ChatOpenAI(model="gpt-5", api_key="k", use_previous_response_id=True, http_async_client=http)
    with pytest.raises(ebbtide.Error, match="use_previous_response_id"):
        await create_agent(model, middleware=[EbbtideMiddleware(runtime)]).ainvoke({"messages": [TASK]})


async def test_run_sync_on_another_thread_gets_an_error_and_no_hang(runtime):
    typed, fitted = PydanticAI(runtime, []).agent, OpenAIAgents(runtime, []).agent

    def run_both():
        for run in (typed.run_sync, lambda text: agents.Runner.run_sync(fitted, text)):
            with pytest.raises(ebbtide.Error, match="another event loop"):
                run(TASK)
        asyncio.get_event_loop().close()

    await anyio.to_thread.run_sync(run_both)


async def test_an_agent_that_is_wrapped_again_takes_the_new_id(runtime):
    first = await agents.Runner.run(OpenAIAgents(runtime, []).agent, "walnut")
    await agents.Runner.run(with_ebbtide(first.last_agent, runtime, "other", window=WINDOW), "cobalt")
    said = [(await (await runtime.get(id)).history())[0]["content"] for id in ("audit", "other")]
    assert said == ["walnut", "cobalt"]


async def test_runs_on_two_workers_recall_only_their_own(store_url):
    def script(params):
        text = json.dumps(messages_of(params))
        return (
            Turn(text) if "_output" in text else Turn(calls=[("conversation_search", {"query": "password"})])
        )

    async with ebbtide.Runtime(store_url) as one, ebbtide.Runtime(store_url) as other:
        for _ in range(5):
            runs = (
                OpenAIAgents(r, script).say(f"The password is {w}.")
                for r, w in zip((one, other), WORDS, strict=False)
            )
            for word, answer in zip(WORDS, await asyncio.gather(*runs), strict=False):
                assert [said for said in WORDS if said in answer] == [word] and answer.count(word) == 2


@pytest.mark.parametrize(
    ("own_window", "limit", "reserved"),
    [
        (1_000_000, 128_000, 32_000),
        (1_000_000, 8_000, 8_000),
        (200_000, 128_000, 56_000),
        (128_000, 70_000, 70_000),
    ],
)
async def test_a_large_output_limit_leaves_room_in_a_stated_window(own_window, limit, reserved):
    provider = FakeProvider("anthropic", window=own_window, script=[Turn(text="Hello.")])
    model = ChatAnthropic(
        model="claude-sonnet-5-5",
        api_key="k",
        max_tokens=limit,
        timeout=60,
        profile={"max_input_tokens": own_window},
        http_async_client=httpx2.AsyncClient(transport=provider.transport()),
    )
    async with ebbtide.Runtime(":memory:", tokenizer="estimate") as runtime:
        agent = create_agent(model, [], middleware=[EbbtideMiddleware(runtime, window=128_000)])
        await agent.ainvoke({"messages": [HumanMessage("Hi.")]}, THREAD)
        assert (await (await runtime.get("audit")).status()).budget == 128_000 - reserved
