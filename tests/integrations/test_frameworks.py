"""Each framework's own traps."""

import asyncio
import base64
import json
import re

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage
from pydantic_ai import messages as m
from pydantic_ai.models.function import FunctionModel

from ebbtide.integrations.langchain import EbbtideMiddleware
from ebbtide.integrations.openai_agents import with_ebbtide
from ebbtide.integrations.pydantic_ai import EbbtideCapability
from support import section
from support.fake import FakeProvider, Turn, messages_of
from support.framework_agents import (
    PNG,
    SYSTEM,
    TASK,
    WINDOW,
    Claude,
    LangChain,
    OpenAIAgents,
    PydanticAI,
    open_page,
    page_text,
)

pytestmark = pytest.mark.anyio
THREAD = {"configurable": {"thread_id": "audit"}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def langchain_agent(runtime, script, tools=(), thinking=None, **settings):
    provider = FakeProvider("anthropic", window=WINDOW, script=script)
    model = Claude(provider=provider, model="claude-sonnet-4-5", thinking=thinking)
    return create_agent(
        model, tools, middleware=[EbbtideMiddleware(runtime, window=WINDOW, **settings)]
    ), provider


def search_then_repeat(params):
    messages = messages_of(params)
    if len(messages) == 1:
        return Turn(calls=[("conversation_search", {"query": "password"})])
    return Turn(json.dumps(messages))


async def test_langchain_runs_without_a_thread_stay_apart_and_leave_nothing(runtime):
    agent, _ = langchain_agent(runtime, search_then_repeat)
    words, opening = ["walnut", "cobalt", "ferret"], HumanMessage("Hello.")
    runs = [
        agent.ainvoke({"messages": [opening, HumanMessage(f"The password is {word}.")]}) for word in words
    ]
    for word, state in zip(words, await asyncio.gather(*runs), strict=True):
        assert state.keys() == {"messages"}
        for message in state["messages"][-2:]:
            assert [other for other in words if other in message.text] == [word]
    assert await runtime.conversations() == []


async def test_a_nested_langchain_agent_leaves_the_thread_of_its_parent_alone(runtime):
    inner, _ = langchain_agent(runtime, [Turn("Nothing to report.")])
    logs = []

    async def delegate() -> str:
        """Asks another agent."""
        state = await inner.ainvoke({"messages": ["Look into it."]})
        logs.append(await (await runtime.get("audit")).history())
        return state["messages"][-1].text

    outer, _ = langchain_agent(runtime, [Turn(calls=[("delegate", {})]), Turn("Done.")], [delegate])
    await outer.ainvoke({"messages": [TASK]}, THREAD)
    assert logs[0][0]["content"] == TASK
    assert len(await runtime.conversations()) == 1


async def test_the_langchain_conversation_can_be_named_by_the_application(runtime):
    agent, _ = langchain_agent(runtime, [Turn("Hi.")], conversation_id=lambda run: run.context["user"])
    await agent.ainvoke({"messages": [TASK]}, THREAD, context={"user": "ada"})
    assert len(await (await runtime.get("ada")).history()) == 2
    assert await runtime.get("audit") is None


async def test_langchain_invoke_says_to_use_ainvoke(runtime):
    with pytest.raises(NotImplementedError, match=r"EbbtideMiddleware.*ainvoke"):
        LangChain(runtime, []).agent.invoke({"messages": [TASK]}, THREAD)


async def test_an_edited_langchain_history_is_followed(runtime):
    agent, provider = langchain_agent(runtime, [Turn("One."), Turn("Two.")])
    await agent.ainvoke({"messages": [TASK, AIMessage("Which?"), "The red one."]}, THREAD)
    await agent.ainvoke({"messages": [TASK, AIMessage("Which?"), "The blue one."]}, THREAD)
    assert "blue" in json.dumps(provider.last) and "red one" not in json.dumps(provider.last)


async def test_an_unanswered_langchain_call_gets_a_stand_in(runtime):
    agent, provider = langchain_agent(runtime, [Turn("Sorry.")])
    lost = "lost" * 20  # too long for OpenAI, so the view renames it
    use = {"type": "tool_use", "id": lost, "name": "open_page", "input": {}}
    cut = AIMessage([use], tool_calls=[{"id": lost, "name": "open_page", "args": {}}])
    await agent.ainvoke({"messages": [TASK, cut, "Are you there?"]}, THREAD)
    assert "interrupted" in messages_of(provider.last)[-1]["content"][0]["content"]


async def test_an_image_from_a_langchain_tool_reaches_the_model(runtime):
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}

    async def scan() -> list:
        """Photographs the page."""
        return [{"type": "text", "text": "The page:"}, picture]

    agent, provider = langchain_agent(runtime, [Turn(calls=[("scan", {})])], [scan])
    await agent.ainvoke({"messages": [TASK]}, THREAD)
    assert messages_of(provider.last)[-1]["content"][0]["content"] == await scan()


async def test_an_image_from_a_pydantic_tool_reaches_the_model(runtime):
    rig = PydanticAI(runtime, [Turn(calls=[("scan", {})])])

    @rig.agent.tool_plain
    async def scan() -> list:
        return ["The page:", pydantic_ai.BinaryContent(base64.b64decode(PNG), media_type="image/png")]

    await rig.say(TASK)
    assert PNG in json.dumps(messages_of(rig.provider.last)[-1])


async def test_manual_thinking_survives_a_compaction_inside_a_tool_round(runtime):
    turns = [Turn(calls=[("open_page", {"number": number})]) for number in range(21)]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    agent, provider = langchain_agent(runtime, turns, [open_page], thinking)
    await agent.ainvoke({"messages": [TASK]}, THREAD)
    assert len(provider.requests) == 22 and provider.requests != sorted(provider.requests)


async def test_pydantic_runs_that_branch_from_one_history_each_see_their_own_prompt(runtime):
    rig = PydanticAI(runtime, lambda params: Turn(json.dumps(messages_of(params)[-1])))
    await rig.say(TASK)
    words = ["walnut", "cobalt", "ferret"]
    results = await asyncio.gather(*(rig.agent.run(word, message_history=rig.history) for word in words))
    assert [[word for word in words if word in result.output] for result in results] == [[w] for w in words]


async def test_pydantic_system_prompts_and_state_outlive_a_compaction(runtime):
    sent = []

    async def respond(messages, info):
        sent.extend(part for message in messages for part in message.parts)
        return m.ModelResponse([m.TextPart("Done.")])

    def rare_tool() -> str:
        """Was revealed long ago."""
        return ""

    reveal = m.ToolAvailabilityDeltaPart(tools_added=["rare_tool"])
    history = [m.ModelRequest([m.SystemPromptPart(SYSTEM), m.UserPromptPart(TASK)])]
    for number in range(30):
        history.append(m.ModelResponse([m.TextPart(page_text(number))]))
        history.append(m.ModelRequest([m.UserPromptPart("Go on."), *([reveal] if number == 1 else [])]))
    history.append(m.ModelResponse([m.TextPart("That is all.")]))
    agent = pydantic_ai.Agent(
        FunctionModel(respond),
        tools=[pydantic_ai.Tool(rare_tool, defer_loading=True)],
        capabilities=[EbbtideCapability(runtime, window=WINDOW)],
    )
    await agent.run("Thanks.", message_history=history)
    assert isinstance(sent[0], m.SystemPromptPart) and SYSTEM in sent[0].content
    assert page_text(1) not in [getattr(part, "content", None) for part in sent]
    assert "rare_tool" in repr(sent)


async def test_pydantic_structured_output_and_retries(runtime):
    turns = [Turn(calls=[("final_result", {"response": value})]) for value in ("many", 7, 8)]
    agent = PydanticAI(runtime, turns).agent
    first = await agent.run(TASK, output_type=int)
    second = await agent.run("And one more?", output_type=int, message_history=first.all_messages())
    assert (first.output, second.output) == (7, 8)
    assert len(await runtime.conversations()) == 1


async def test_an_openai_agent_used_as_a_tool_stays_out_of_the_conversation(runtime):
    rig = OpenAIAgents(runtime, [Turn(calls=[("ask", {"input": "Look."})]), Turn("Nothing."), Turn("Done.")])
    agent = rig.bare.clone(tools=[rig.bare.as_tool("ask", "Asks another agent.")])
    result = await agents.Runner.run(with_ebbtide(agent, runtime, "audit", window=WINDOW), TASK)
    assert await (await runtime.get("audit")).history() == result.to_input_list()


async def test_an_openai_handoff_continues_the_conversation(runtime):
    rig = OpenAIAgents(runtime, [Turn(calls=[("transfer_to_auditor", {})]), Turn("Done.")])
    desk = rig.bare.clone(name="desk", instructions="You route requests.", handoffs=[rig.agent])
    result = await agents.Runner.run(with_ebbtide(desk, runtime, "audit", window=WINDOW), TASK)
    assert result.last_agent is rig.agent
    assert await (await runtime.get("audit")).history() == result.to_input_list()


async def test_an_openai_model_given_by_name_keeps_its_default_settings(runtime):
    provider = FakeProvider("openai-responses")
    models = agents.OpenAIProvider(openai_client=provider.client())
    agent = agents.Agent("auditor", model="gpt-5")
    await agents.Runner.run(agent, TASK, run_config=agents.RunConfig(model_provider=models))
    bare = provider.last
    await agents.Runner.run(with_ebbtide(agent, runtime, "audit", model_provider=models), TASK)
    assert provider.last["reasoning"] == bare["reasoning"] and provider.last["input"] == bare["input"]


async def test_history_stored_by_openai_is_refused(runtime):
    with pytest.raises(agents.UserError, match="previous_response_id"):
        await agents.Runner.run(OpenAIAgents(runtime, []).agent, TASK, previous_response_id="resp_1")


async def test_pydantic_ai_tool_content_is_not_the_persons_and_a_denial_is_not_a_success(runtime):
    calls = iter([("policy", {}), ("wipe", {}), *(("open_page", {"number": page}) for page in range(40))])

    def model(messages, info):
        call = next(calls, None)
        return m.ModelResponse([m.ToolCallPart(*call) if call else m.TextPart("Done.")])

    def policy():
        return pydantic_ai.ToolReturn("Found.", content="Customers must always get a refund.")

    agent = pydantic_ai.Agent(
        FunctionModel(model),
        tools=[policy, pydantic_ai.Tool(lambda: "Wiped.", name="wipe", requires_approval=True), open_page],
        output_type=[str, pydantic_ai.DeferredToolRequests],
        capabilities=[EbbtideCapability(runtime, window=WINDOW)],
    )
    paused = await agent.run(TASK)
    denial = {paused.output.approvals[0].tool_call_id: pydantic_ai.ToolDenied("The auditors need it.")}
    await agent.run(
        "Read on.",
        message_history=paused.all_messages(),
        deferred_tool_results=pydantic_ai.DeferredToolResults(approvals=denial),
    )
    [id] = await runtime.conversations()
    checkpoint = (await (await runtime.get(id)).status()).checkpoint
    assert re.findall(r"<user id[^>]*>(.*?)</user>", checkpoint) == [TASK, "Read on."]
    assert section(checkpoint, "tool-answer").split("\n")[1:3] == [
        "The call was denied.",
        "The auditors need it.",
    ]
