"""What holds for every framework adapter."""

import json
from itertools import pairwise

import pytest

import ebbtide
from support.fake import FakeProvider, Turn, extends, messages_of
from support.framework_agents import (
    OUTPUT,
    PNG,
    SEAL,
    SYSTEM,
    TASK,
    WINDOW,
    Auditor,
    Claude,
    LangChain,
    OpenAIAgents,
    PydanticAI,
    PydanticAIOnResponses,
    page_text,
)

pytestmark = pytest.mark.anyio
every_framework = pytest.mark.parametrize("Rig", [LangChain, PydanticAI, OpenAIAgents])
every_wire = pytest.mark.parametrize("Rig", [LangChain, PydanticAI, PydanticAIOnResponses, OpenAIAgents])
SUMMARY = "The auditor has been opening the ledger's pages in order, and has found nothing amiss so far."


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def summarize(job):
    """Through a LangChain model, whose output LangGraph would stream if it ran inside the graph."""
    provider = FakeProvider("anthropic", script=[Turn(SUMMARY)])
    return (await Claude(provider=provider, model="claude-haiku-4-5").ainvoke(job.text)).text


@every_framework
async def test_a_sixty_step_task_in_a_small_window(Rig):
    auditor = Auditor(pages=57)
    async with ebbtide.Runtime(":memory:") as runtime, runtime.subscribe(ebbtide.UsageRecorded) as events:
        rig = Rig(runtime, auditor, summarizer=summarize)
        assert await rig.say(TASK, stream=True) == f"The seal is {SEAL}."
        recorded = [await anext(events) for _ in auditor.prompts]

    assert len(auditor.prompts) == 60
    assert all(TASK in prompt and prompt.count(SYSTEM) == 1 for prompt in auditor.prompts)
    assert max(rig.provider.requests) <= WINDOW - OUTPUT
    assert SEAL not in auditor.prompts[-3] and SEAL in auditor.prompts[-1]
    assert any(SUMMARY in prompt for prompt in auditor.prompts)
    assert [event.usage.input_tokens for event in recorded] == rig.provider.requests
    assert all(abs(event.forecast / event.usage.input_tokens - 1) < 0.1 for event in recorded[5:])

    prompts = [json.loads(prompt) for prompt in auditor.prompts]
    assert sum(not extends(*pair) for pair in pairwise(prompts)) < 10
    kept = repr(rig.history)
    assert SUMMARY not in kept and all(f"Page {number}, line 39" in kept for number in range(1, 58))


@every_wire
@pytest.mark.parametrize("stream", [False, True])
async def test_images_and_reasoning_reach_the_model_and_replies_are_not_rewound(Rig, stream, runtime):
    turns = [Turn(calls=[("open_page", {"number": n}) for n in (1, 2)], reasoning="Both at once.")]
    turns += [Turn("Read.", reasoning="Done."), Turn("Yes.")]
    rig = Rig(runtime, turns, binds=True)
    assert await rig.say(TASK, image=True, stream=stream) == "Read."
    assert await rig.say("Are you sure?", stream=stream) == "Yes."

    assert PNG in json.dumps(rig.provider.last) and "position" not in json.dumps(rig.provider.last)
    assert rig.provider.reasoning_seen == 2
    assert (await (await runtime.get("audit"))._session.read()).epoch == 0


@every_wire
async def test_reasoning_that_a_compaction_voids_is_stripped(Rig, runtime):
    auditor = Auditor(pages=20, reasoning="On to the next page.")
    rig = Rig(runtime, auditor, binds=True)
    assert await rig.say(TASK) == f"The seal is {SEAL}."  # the provider refuses stale reasoning
    assert SEAL not in auditor.prompts[-3]
    assert 0 < rig.provider.reasoning_seen < 20


@every_framework
async def test_a_huge_result_is_sent_as_a_preview(Rig, runtime):
    rig = Rig(runtime, [Turn(calls=[("open_page", {"number": 1, "lines": 3_000})]), Turn("Long.")])
    await rig.say(TASK)
    shown = json.dumps(messages_of(rig.provider.last)[-1])
    assert "line 2999" in shown and "trh_" in shown and SEAL not in shown
    assert repr(page_text(1, 3_000)) in repr(rig.history)


@every_framework
@pytest.mark.parametrize("stream", [False, True])
async def test_an_overflow_is_retried_with_a_smaller_request(Rig, stream, runtime):
    turns = [Turn(calls=[("open_page", {"number": number})]) for number in range(10)]
    rig = Rig(runtime, [*turns, Turn("Read.")], real_window=8_000, window=100_000)
    assert await rig.say(TASK, stream=stream) == "Read."
    assert rig.provider.requests != sorted(rig.provider.requests)


@every_framework
async def test_other_errors_reach_the_caller_after_one_try(Rig, runtime):
    tries = []

    def fail(params):
        tries.append(params)
        raise RuntimeError("the model is down")

    with pytest.raises(Exception, match=r"the model is down|Connection error"):
        await Rig(runtime, fail).say(TASK)
    assert len(tries) == 1


@every_framework
async def test_a_pin_reaches_the_model(Rig, runtime):
    rig = Rig(runtime, [Turn("One."), Turn("Two.")])
    await rig.say(TASK)
    await (await runtime.get("audit")).pin("rule", "Never round a sum.")
    await rig.say("Go on.")
    prompt = json.dumps(rig.provider.last)
    assert prompt.count("Never round a sum.") == prompt.count(SYSTEM) == 1


@every_framework
async def test_a_bad_recall_call_is_answered_in_words(Rig, runtime):
    calls = [("tool_result_read", {"handle": "trh_ffffffff"}), ("conversation_search", {"nonsense": 1})]
    assert await Rig(runtime, [Turn(calls=calls), Turn("Sorry.")]).say(TASK) == "Sorry."


@every_framework
async def test_a_misspelt_setting_is_refused(Rig, runtime):
    with pytest.raises(TypeError, match="windw"):
        Rig(runtime, [], windw=1)
