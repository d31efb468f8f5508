"""The gateway follows a caller's list, and answers recall calls out of its sight."""

import json
from itertools import pairwise

import pytest

import ebbtide
from ebbtide.gateway import Gateway
from support import Clock, Summariser, collected, only, prose
from support.callers import Caller
from support.fake import FORMATS, FakeProvider, Turn, assistant, extends, messages_of, user

pytestmark = pytest.mark.anyio
every_format = pytest.mark.parametrize("format", FORMATS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
WINDOW = 8_000
SEARCH = ("conversation_search", {"query": "heron"})


def connect(runtime, format, script, stream=False, window=WINDOW, real_window=WINDOW, **options):
    provider = FakeProvider(format, window=real_window, script=script)
    http = Gateway(runtime, window=window, **options).async_client(transport=provider.transport())
    return Caller(format, provider.client(http), stream), provider


def working(sent):
    def script(params):
        if "Pause the task" in json.dumps(messages_of(params)[-1]):
            return Turn("So far the pages were read in order.")
        sent.append(params)
        return Turn(f"Step {len(sent)}.", [("run", {"path": f"{len(sent)}.txt"})], "Onwards.")

    return script


async def work(caller, runtime, steps, before=lambda step: ()):
    caller.say("Read the ledger.")
    for step in range(steps):
        _, calls = await caller.ask(before(step))
        caller.answer(calls, prose(500, step))
        for id in await runtime.conversations():
            await (await runtime.get(id)).settle()


@every_format
@streamed_or_not
async def test_a_long_run_is_one_conversation_that_fits_and_keeps_the_cache(runtime, format, stream):
    sent = []
    caller, provider = connect(runtime, format, working(sent), stream)
    async with collected(runtime) as events:
        await work(caller, runtime, 40)
    [listing] = await runtime.find()
    assert 2 <= sum(not extends(*p) for p in pairwise(sent)) <= len(only(events, ebbtide.CompactionApplied))
    assert [event.usage.input_tokens for event in only(events, ebbtide.UsageRecorded)] == provider.requests
    assert (await (await runtime.get(listing.id)).status()).cache_hit_ratio > 0.5 and listing.metadata == {}


@every_format
@streamed_or_not
async def test_recall_rounds_look_like_one_reply(runtime, format, stream):
    script = [
        Turn("Noted."),
        Turn("Let me look.", [SEARCH], "Where was it?"),
        Turn("", [SEARCH, ("conversation_read", {"id": 0})]),
        Turn("It is a heron.", [SEARCH, ("run", {"path": "a"}), SEARCH], "Now to check."),
        Turn("Checked."),
    ]
    caller, provider = connect(runtime, format, script, stream)
    caller.say("The seal is a heron.")
    await caller.ask()
    caller.say("What is the seal?")
    text, calls = await caller.ask(
        **{"stream_options": {"include_usage": True}} if stream and "chat" in format else {}
    )
    assert "".join(text.split()) == "Letmelook.Itisaheron." and [name for _, name in calls] == ["run"]
    [id] = await runtime.conversations()
    assert (
        0 < (await (await runtime.get(id)).status()).usage.output_tokens - caller.usage < 15
    )  # the first reply's
    caller.answer(calls, "Fine.")
    assert await caller.ask() == ("Checked.", [])
    assert json.dumps(provider.last).count("Found in this conversation") == 4
    assert "conversation_" not in "".join(caller.seen) and await runtime.conversations() == [id]


@every_format
@streamed_or_not
async def test_a_model_that_only_recalls_is_stopped(runtime, format, stream):
    caller, provider = connect(runtime, format, lambda params: Turn("Hm.", [SEARCH]), stream)
    caller.say("Go.")
    assert (await caller.ask())[1] == []
    assert len(provider.requests) == 9 and '"none"' in json.dumps(provider.last).lower()


@every_format
@streamed_or_not
async def test_an_overflow_is_cured_unseen(runtime, format, stream):
    caller, _ = connect(runtime, format, [Turn("Fine.")], stream, window=100_000, real_window=4_000)
    for turn in range(12):
        caller.say(prose(500, turn))
        caller.messages += assistant(format, "Yes.")
    caller.say("Well?")
    assert await caller.ask() == ("Fine.", [])


def moving_prompt(caller):
    return lambda step: setattr(caller, "system", f"It is {step} o'clock.") or ()


def passing_reminder(caller):
    return lambda step: [user(caller.format, f"Reminder number{step}: be brief.")]


def reminder_in_the_last_message(caller):
    def before(step):
        for message in caller.messages:
            for key in ("content", "parts"):
                if isinstance(message.get(key), list):
                    message[key] = [part for part in message[key] if "Reminder" not in str(part.get("text"))]
        last, said = caller.messages[-1], {"text": f"Reminder number{step}: be brief."}
        if step and caller.format in ("anthropic", "gemini"):
            last.get("parts", last.get("content")).append(
                said | ({} if "parts" in last else {"type": "text"})
            )
        return ()

    return before


def moving_markers(caller):
    def before(step):
        blocks = [
            m["content"][-1] for m in caller.messages if isinstance(m.get("content"), list) and m["content"]
        ]
        for block in blocks:
            block.pop("cache_control", None)
        for block in blocks[-2:] if caller.format == "anthropic" else ():
            block["cache_control"] = {"type": "ephemeral"}
        return ()

    return before


def without_reasoning(caller):
    def before(step):
        caller.messages[:] = [m for m in caller.messages if m.get("type") != "reasoning"]
        for message in caller.messages:
            message.pop("id", None)
            for key in ("content", "parts"):
                if isinstance(message.get(key), list):
                    message[key] = [
                        p for p in message[key] if p.get("type") != "thinking" and not p.get("thought")
                    ]
        return ()

    return before


@every_format
@pytest.mark.parametrize(
    "habit",
    [moving_prompt, passing_reminder, reminder_in_the_last_message, moving_markers, without_reasoning],
)
async def test_a_habit_of_the_caller_costs_no_summary_and_no_history(format, habit):
    counts = []
    for before in (lambda caller: lambda step: (), habit):
        summarizer, sent = Summariser(), []
        async with ebbtide.Runtime(":memory:", summarizer=summarizer) as runtime:
            caller, _ = connect(runtime, format, working(sent))
            await work(caller, runtime, 40, before(caller))
            assert len(await runtime.conversations()) == 1
        counts.append(
            (len(summarizer.jobs), sum("The story so far" in json.dumps(params) for params in sent))
        )
        assert all(json.dumps(params).count("Reminder number") <= 1 for params in sent)
    (plain_calls, plain_shown), (calls, shown) = counts
    assert 2 <= calls <= plain_calls + 1 and shown >= plain_shown - 2


async def test_a_slow_summary_outlives_passing_reminders():
    summarizer = Summariser(gated=True)
    async with ebbtide.Runtime(":memory:", summarizer=summarizer) as runtime:
        caller, provider = connect(runtime, "anthropic", working([]), window=30_000, real_window=30_000)
        caller.say("Read the ledger.")
        steps_since = 0
        while "The story so far" not in json.dumps(provider.last):
            caller.answer((await caller.ask(passing_reminder(caller)(len(caller.messages))))[1], prose(400))
            if (steps_since := steps_since + summarizer.called.is_set()) == 4:
                summarizer.gate.set()
        assert len(summarizer.jobs) == 1 and not summarizer.cancelled.is_set()


@every_format
async def test_the_upstream_can_write_the_summaries(runtime, format):
    sent = []
    caller, _ = connect(runtime, format, working(sent), stream=True, summarize=True)
    await work(caller, runtime, 20)
    assert "So far the pages were read" in json.dumps(sent[-1]) and "So far" not in "".join(caller.seen)


async def test_workers_take_turns_and_a_restart_loses_nothing(store_url):
    sent, caller = [], None
    provider = FakeProvider("anthropic", window=WINDOW, script=working(sent))
    for _ in range(2):
        async with ebbtide.Runtime(store_url) as one, ebbtide.Runtime(store_url) as other:
            clients = [
                provider.client(Gateway(r, window=WINDOW).async_client(transport=provider.transport()))
                for r in (one, other)
            ]
            caller = caller or Caller("anthropic", None, messages=[user("anthropic", "Go.")])
            for step in range(12):
                caller.client = clients[step % 2]
                caller.answer((await caller.ask(passing_reminder(caller)(step)))[1], prose(100, step))
            assert len(await one.conversations()) == 1


async def test_unnamed_conversations_expire_after_a_day_and_named_ones_stay(tmp_path):
    clock, store = Clock(), tmp_path / "store.db"
    async with ebbtide.Runtime(store, clock=clock) as runtime:
        for headers in ({}, {"ebbtide-conversation": "kept"}):
            caller, _ = connect(runtime, "anthropic", [])
            caller.say("Hello.")
            await caller.ask(extra_headers=headers)
    clock.now += 86_401
    async with ebbtide.Runtime(store, clock=clock) as runtime:
        while len(left := await runtime.find()) > 1:
            pass
    assert left[0].metadata == {"ebbtide-conversation": "kept"}


async def test_an_output_limit_that_fills_the_window_is_lowered(runtime):
    caller, provider = connect(runtime, "anthropic", [], stream=True)
    caller.say("Hello.")
    await caller.ask(max_tokens=64_000)
    assert provider.last["max_tokens"] == WINDOW // 4
