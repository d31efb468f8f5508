"""When the view is compacted, by which strategy, and that it always ends up fitting."""

import pytest

import ebbtide
from ebbtide import CompactionApplied, CompactionStarted, Policy
from support import HANDLE, Agent, Clock, Summariser, collected, only, prose, shown
from support.fake import FORMATS, FakeProvider, Turn, assistant, extends, results, tool, user

pytestmark = pytest.mark.anyio
every_format = pytest.mark.parametrize("format", FORMATS)
one_backend = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def test_the_warning_mark_leaves_the_view_alone_and_the_compact_mark_reaches_the_target(runtime):
    agent = await Agent.open(runtime)
    async with collected(runtime) as events:
        await agent.fill(0.65)
        before = await agent.request()
        await agent.fill(0.73)
        await agent.chat.settle()
        assert (await agent.chat.status()).level == "warning"
        assert extends(before.params, (await agent.request()).params)
        await agent.say(prose(950))
        await agent.chat.settle()
    (started,), (applied,) = only(events, CompactionStarted), only(events, CompactionApplied)
    assert 0.72 <= started.tokens / 7_500 < 0.84 <= applied.tokens_before / 7_500 < 0.92
    assert applied.tokens_after <= 0.58 * 7_500
    assert applied.trigger == "threshold"
    levels = [event.level for event in only(events, ebbtide.BudgetLevelChanged)]
    assert levels == ["warning", "compact", "ok"]


async def test_hysteresis_lifts_the_compact_mark_until_the_view_has_grown(runtime):
    policy = Policy(warning_ratio=0.3, compact_ratio=0.4, target_ratio=0.3, hysteresis_ratio=0.3)
    agent = await Agent.open(runtime, "openai-chat", policy=policy)
    async with collected(runtime, CompactionApplied) as events:
        for turn in range(70):
            await agent.exchange(prose(150, turn))
            await agent.chat.settle()
    first, second, *_ = events
    assert 0.4 <= first.tokens_before / 7_500 < 0.44
    assert 0.3 <= (second.tokens_before - first.tokens_after) / 7_500 < 0.34


async def test_hysteresis_never_lifts_the_hard_limit(runtime):
    agent = await Agent.open(runtime, "openai-chat", policy=Policy(hysteresis_ratio=0.9))
    await agent.talk(50, 400)
    assert (await agent.chat.status()).compactions > 1
    assert 0.84 * 7_500 < max(agent.provider.requests) <= 0.92 * 7_500


async def test_truncate_large_outputs_shortens_a_result_that_a_new_limit_finds_too_large(runtime):
    agent, output = await Agent.open(runtime, window=100_000), f"START {prose(3_000)} END"
    await agent.say("Go.")
    await agent.use(output)
    agent = await Agent.open(runtime, window=100_000, policy=Policy(max_output_size=2_000))
    result = await agent.chat.compact()
    assert result.applied_strategies[0] == "truncate_large_outputs"
    (handle,), text = result.truncated_outputs, await agent.sees()
    assert output not in text
    assert all(part in text for part in ("START", "END", handle))
    assert await agent.chat.read(handle) == output


async def test_drop_old_turns_folds_turns_beyond_keep_turns(runtime):
    agent = await Agent.open(runtime, window=100_000, policy=Policy(keep_turns=3))
    await agent.talk(30, 200)
    before = await agent.chat.status()
    result = await agent.chat.compact()
    assert (result.applied_strategies, result.messages_removed) == (["drop_old_turns"], 54)
    assert result.tokens_saved == before.tokens - (await agent.chat.status()).tokens > 0


@pytest.mark.parametrize(
    ("name", "age", "cleared"), [("read_file", 301, True), ("read_file", 9, False), ("run", 301, False)]
)
async def test_clear_aged_read_results_is_only_for_old_reproducible_results(name, age, cleared):
    async with ebbtide.Runtime(":memory:", clock=(clock := Clock())) as runtime:
        agent = await Agent.open(runtime)
        await agent.say("Go.")
        await agent.use(prose(1_000), name)
        await agent.talk(8)
        clock.now += age
        assert ("clear_aged_read_results" in (await agent.chat.compact()).applied_strategies) == cleared


@pytest.mark.parametrize(("answer", "name"), [("A story.", "llm_summarize"), ("", "drop_old_turns")])
async def test_the_fold_is_called_llm_summarize_only_with_a_usable_summary(runtime, answer, name):
    agent = await Agent.open(runtime, summarizer=Summariser(answer))
    await agent.talk(12)
    async with collected(runtime, CompactionApplied) as events:
        result = await agent.chat.compact()
        await agent.chat.settle()
    assert result.applied_strategies == [name]
    assert [(event.trigger, event.applied_strategies) for event in events] == [("manual", (name,))]


@pytest.mark.parametrize("turns", [0, 1])
async def test_compacting_next_to_nothing_changes_nothing(runtime, turns):
    agent = await Agent.open(runtime)
    await agent.talk(turns, 5)
    assert await agent.chat.compact() == ebbtide.CompressionResult()
    assert (await agent.chat.status()).compactions == 0


@pytest.mark.parametrize("part", ["system", "tools", "resources", "pins", "context"])
async def test_a_prefix_that_cannot_fit_is_named_and_costs_no_history(runtime, part):
    agent, large = await Agent.open(runtime), prose(9_000)
    await agent.talk(5)
    before = await agent.request()
    settings = {
        "system": {"system": large},
        "tools": {"tools": [tool("anthropic", "run") | {"description": large}]},
        "resources": {"resources": {"manual": large}},
    }
    with pytest.raises(ebbtide.WindowTooSmall, match=part) as caught:
        chat = (await Agent.open(runtime, **settings.get(part, {}))).chat
        if part == "pins":
            await chat.pin("large", large)
        await chat.request(context=large if part == "context" else None)
    assert caught.value.part == part
    await agent.chat.unpin("large")
    await agent.chat.settle()
    assert await agent.sees() == shown(before)


async def test_a_large_prefix_shrinks_the_tail_instead_of_failing(runtime):
    agent = await Agent.open(runtime, "openai-chat", system=prose(5_300))
    await agent.talk(30, 150)
    assert 0 < (await agent.chat.status()).compactions < 15


async def test_usage_from_before_a_compaction_does_not_cause_another(runtime):
    agent = await Agent.open(runtime)
    await agent.fill(0.8)
    request = await agent.request()
    await agent.chat.compact()
    await agent.chat.record(request, agent.provider.respond(request.params))
    await agent.chat.settle()
    status = await agent.chat.status()
    assert (status.level, status.compactions) == ("ok", 1)
    assert (await agent.request()).tokens == pytest.approx(agent.provider.requests[-1], rel=0.15)


@every_format
async def test_a_huge_result_is_a_preview_before_it_is_ever_sent(runtime, format):
    agent, output = await Agent.open(runtime, format), f"START {prose(50_000)} END"
    await agent.say("Go.")
    await agent.use(output)
    text = await agent.sees()
    assert "START" in text and "END" in text
    assert await agent.chat.read(HANDLE.search(text)[0]) == output
    assert (await agent.chat.status()).compactions == 0


@every_format
async def test_a_huge_paste_is_stored_whole_and_shown_by_its_ends(runtime, format):
    agent, paste = await Agent.open(runtime, format), f"START {prose(50_000)} What went wrong?"
    await agent.say(paste)
    text = await agent.sees()
    assert "START" in text and "What went wrong?" in text
    assert await agent.chat.read(HANDLE.search(text)[0]) == paste
    assert await agent.chat.history() == [user(format, paste)]


@every_format
async def test_huge_call_arguments_still_fit(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Write the file.")
    await agent.use("It is written.", path=prose(20_000))
    text = await agent.sees()
    assert "Write the file." in text and "It is written." in text


@pytest.mark.parametrize(("width", "tokens"), [(6, 1_500), (15, 2_000), (40, 200)])
@every_format
@one_backend
async def test_every_result_of_a_batch_too_large_together_is_shown(runtime, format, width, tokens):
    agent = await Agent.open(runtime, format, window=10_000)
    await agent.say("Read them all.")
    reply = await agent.reply("", [("read_file", {"path": str(at)}) for at in range(width)])
    for at, call in enumerate(reply.tool_calls):
        await agent.chat.tool_result(call.id, f"part {at}: {prose(tokens, at)}")
    text = await agent.sees()
    assert [at for at in range(width) if f"part {at}: " not in text] == []


@one_backend
@every_format
async def test_an_endless_turn_keeps_its_request_and_shows_every_result_once(runtime, format):
    agent, task = await Agent.open(runtime, format, window=4_000), "Rename every module, one by one."
    await agent.say(task)
    for step in range(40):
        await agent.use(f"step {step}: {prose(500, step)}", "read_file")
        await agent.chat.settle()
        text = await agent.sees()
        assert task in text and f"step {step}: " in text
    assert (await agent.chat.status()).compactions > 3


@every_format
@one_backend
async def test_five_hundred_steps_of_one_turn_are_cut_between_steps(runtime, format):
    agent, messages = await Agent.open(runtime, format, window=4_000), [user(format, "Count them all.")]
    for step in range(500):
        messages += assistant(format, "", [(f"c{step}", "run", {})])
        messages += results(format, [(f"c{step}", "run", f"step {step}: {prose(40, step)}")])
    await agent.chat.append(*messages)
    text = await agent.sees()
    assert "Count them all." in text and "step 499: " in text


async def test_several_unanswered_user_messages_all_reach_the_model(runtime):
    agent = await Agent.open(runtime)
    await agent.fill(0.6)
    parts = [f"Part {at}: {prose(600, at)}" for at in range(4)]
    for part in parts:
        await agent.say(part)
    await agent.chat.settle()
    text = await agent.sees()
    assert (await agent.chat.status()).compactions
    assert all(part in text for part in parts)


async def test_a_huge_paste_is_previewed_for_the_question_that_follows_it(runtime):
    agent, paste = await Agent.open(runtime), f"START {prose(20_000)} END"
    await agent.exchange("Hello.")
    await agent.chat.append(user("anthropic", paste), user("anthropic", "What is that?"))
    text = await agent.sees()
    assert paste[:2_000] in text and "What is that?" in text
    assert await agent.chat.read(HANDLE.search(text)[0]) == paste


async def test_a_late_result_is_not_folded_before_the_model_has_seen_it(runtime):
    agent = await Agent.open(runtime)
    await agent.say("Go.")
    call = await agent.call()
    await agent.fill(0.7)
    await agent.chat.tool_result(call.id, f"late words {prose(1_300)}")
    await agent.say(prose(2_500))
    await agent.chat.settle()
    assert "late words" in await agent.sees()


async def test_a_move_to_a_much_smaller_window_fits_at_once(runtime):
    agent = await Agent.open(runtime, window=100_000)
    await agent.talk(12, 3_000)
    await agent.chat.compact()
    agent = await Agent.open(runtime, window=3_000)
    await agent.say("Still there?")
    text = await agent.sees()
    assert "Still there?" in text and "Question 0." in text


@pytest.mark.parametrize("format", ["anthropic", "openai-chat"])
async def test_requests_fit_a_provider_that_counts_half_as_much_again(runtime, format):
    agent = await Agent.open(runtime, format, provider=FakeProvider(format, window=8_000, ratio=1.5))
    await agent.talk(25, 500)
    assert (await agent.chat.status()).compactions > 1


async def test_a_reply_in_flight_survives_the_fold_of_its_request(runtime):
    agent = await Agent.open(runtime)
    await agent.talk(6)
    await agent.say("Go.")
    request = await agent.request()
    for at in range(6):
        await agent.say(prose(1_300, at))
    await agent.chat.settle()
    response = agent.provider.respond(request.params, Turn("On it.", [("run", {})]))
    await agent.chat.tool_result((await agent.chat.record(request, response)).tool_calls[0].id, "it ran")
    assert "it ran" in await agent.sees()
