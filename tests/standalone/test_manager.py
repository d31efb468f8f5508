"""Compaction for code that has no event loop."""

import copy
from pathlib import Path

import anyio
import pytest

import ebbtide
from ebbtide import ContextManager, ProgressiveCompressor
from support import MODELS, Clock, prose, section, strings
from support.fake import FORMATS, FakeProvider, assistant, results, user

CHAT = "openai-chat"
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def turns(number, tokens=100, format=CHAT):
    return [
        message
        for turn in range(number)
        for message in (user(format, f"Question {turn}. {prose(tokens, turn)}"), *assistant(format, "Done."))
    ]


def step(id, output, name="run", format=CHAT):
    return [*assistant(format, "", [(id, name, {})]), *results(format, [(id, name, output)])]


def holding(messages, max_tokens=4_000, **settings):
    manager = ContextManager(max_tokens, **settings)
    manager.add_message(*messages)
    return manager


def text_of(messages):
    return "\n".join(strings(messages))


def test_it_counts_what_it_holds_and_asks_for_compression_at_the_threshold():
    manager = holding([user(CHAT, "你好")], 1_000, compression_threshold=0.5)
    assert manager.get_messages() == [user(CHAT, "你好")]
    while not manager.needs_compression():
        assert 0 < manager.get_token_count() < 500
        manager.add_message(*turns(1, 20))
    assert manager.get_token_count() >= 500


def test_under_the_target_nothing_changes():
    manager = holding(messages := turns(25, 5))
    assert manager.compress() == ebbtide.CompressionResult(messages=messages)
    assert (manager.state.compressed_rounds, manager.state.last_compression_at) == (0, None)
    assert ContextManager().compress().messages == []


def test_the_result_and_the_state_tell_what_happened_until_it_is_cleared():
    manager = holding([SYSTEM, *turns(40)], clock=(clock := Clock()))
    before, result, state = manager.get_token_count(), manager.compress(), manager.state
    assert result.tokens_saved == before - state.token_count > 0
    assert result.messages == state.messages == manager.get_messages()
    assert result.messages_removed == 81 - (len(state.messages) - 1)
    assert (state.messages[0], state.compressed_rounds, state.last_compression_at) == (SYSTEM, 1, clock.now)
    assert state.token_count <= 0.58 * 4_000
    manager.clear()
    assert manager.state == ebbtide.ContextState([], 0, 0, [], None)


def test_it_stops_after_truncating_where_that_is_enough_and_saves_the_whole_output():
    output = f"START {prose(9_000)} 潮水\r\nEND"
    manager = holding([*turns(25, 5), user(CHAT, "Go."), *step("../" * 400, output)])
    result = manager.compress()
    assert (result.applied_strategies, result.messages_removed) == (["truncate_large_outputs"], 0)
    (path,) = map(Path, result.truncated_outputs)
    assert path.parent == Path(".ebbtide-context") and path.stem.isalnum()
    assert path.read_bytes() == output.encode()
    assert all(part in result.messages[-1]["content"] for part in ("START", "END", str(path)))
    assert manager.state.truncated_outputs == [str(path)]


def test_it_stops_after_dropping_old_turns_where_that_is_enough():
    messages = turns(40)
    result = holding(messages, keep_turns=15).compress()
    assert result.applied_strategies == ["drop_old_turns"]
    assert result.messages[-31]["content"].startswith("<conversation-checkpoint>")
    assert result.messages[-30:] == messages[-30:]


def test_it_stops_after_clearing_aged_reads_where_that_is_enough():
    reads = [message for at in range(4) for message in step(f"c{at}", prose(800, at), "read_file")]
    manager = holding([user(CHAT, "Go."), *reads, *turns(2)], clock=(clock := Clock()))
    clock.now += 301
    result = manager.compress()
    assert (result.applied_strategies, result.messages_removed) == (["clear_aged_read_results"], 0)
    assert Path(result.truncated_outputs[0]).read_text() == prose(800, 0)


async def summarise_later(job):
    await anyio.lowlevel.checkpoint()
    return "A story."


@pytest.mark.parametrize("summarizer", [lambda job: "A story.", summarise_later], ids=["sync", "async"])
def test_the_summariser_is_the_last_resort(summarizer):
    result = ProgressiveCompressor(summarizer=summarizer).compress(turns(12, 300), max_tokens=4_000)
    assert result.applied_strategies == ["llm_summarize"]
    assert section(text_of(result.messages), "model-summary") == "A story."


@pytest.mark.anyio
async def test_an_async_summariser_works_when_a_loop_is_already_running():
    result = ProgressiveCompressor(summarizer=summarise_later).compress(turns(12, 300), max_tokens=4_000)
    assert result.applied_strategies == ["llm_summarize"]


def test_a_failing_summariser_leaves_the_plain_fold():
    result = ProgressiveCompressor(summarizer=lambda job: 1 / 0).compress(turns(12, 300), max_tokens=4_000)
    assert result.applied_strategies == ["drop_old_turns"]


def test_a_summarisers_job_is_a_valid_request():
    provider = FakeProvider(CHAT, window=4_000)
    compressor = ProgressiveCompressor(summarizer=lambda job: provider.respond(job.params))
    result = compressor.compress([SYSTEM, *turns(12, 300)], max_tokens=4_000, model=MODELS[CHAT])
    assert "llm_summarize" in result.applied_strategies


@pytest.mark.parametrize("format", FORMATS)
def test_the_compressor_alone_gives_a_valid_list_and_leaves_the_callers_alone(format):
    messages = [user(format, "Go.")]
    for at in range(30):
        messages += step(f"c{at}", prose(200, at), format=format)
    before = copy.deepcopy(messages)
    result = ProgressiveCompressor().compress(messages, max_tokens=4_000, format=format)
    key = {"gemini": "contents", "openai-responses": "input"}.get(format, "messages")
    params = {"model": MODELS[format], key: result.messages}
    params |= {"max_tokens": 1} if format == "anthropic" else {}
    assert FakeProvider(format).check(params) <= 0.58 * 4_000
    assert messages == before
    assert "trh_" not in text_of(result.messages)


def test_a_list_compressed_again_and_again_keeps_its_goal_and_rules():
    messages = [SYSTEM, user(CHAT, "Port the parser."), *assistant(CHAT, "Yes."), user(CHAT, "Never push.")]
    for _ in range(4):
        messages = ProgressiveCompressor().compress([*messages, *turns(12, 300)], max_tokens=4_000).messages
        text = text_of(messages)
        assert text.count("<conversation-checkpoint>") == 1
        assert "Port the parser." in section(text, "root-goal")
        assert "Never push." in text


def test_a_list_compressed_again_within_one_turn_keeps_its_request():
    messages = [*turns(1, 5), user(CHAT, "Now rename every module.")]
    for round in range(3):
        messages += [message for at in range(20) for message in step(f"c{round}_{at}", prose(200, at))]
        messages = ProgressiveCompressor().compress(messages, max_tokens=4_000).messages
        assert "Now rename every module." in text_of(messages)


def test_a_call_that_is_still_open_is_kept_for_its_result():
    call, answer = step("c1", "it ran")
    manager = holding([*turns(40), user(CHAT, "Go."), call])
    assert manager.compress().messages[-1] == call
    manager.add_message(answer)
    assert manager.get_messages()[-2:] == [call, answer]


def test_a_call_that_was_abandoned_does_not_hold_back_compression():
    manager = holding([user(CHAT, "Go."), step("c1", "")[0], *turns(60)])
    result = manager.compress()
    assert FakeProvider(CHAT).check({"model": "gpt-4.1", "messages": result.messages}) <= 0.58 * 4_000


def test_a_call_that_the_user_spoke_over_is_closed_unless_its_result_comes_first():
    call, answer = step("c1", "it ran")
    assert "interrupted" in holding([call, user(CHAT, "Stop.")]).get_messages()[1]["content"]
    assert holding([call, user(CHAT, "Stop."), answer]).get_messages()[1] == answer


def test_a_system_prompt_that_cannot_fit_is_named_and_nothing_changes():
    manager = holding(messages := [{"role": "system", "content": prose(5_000)}, *turns(5)])
    with pytest.raises(ebbtide.WindowTooSmall, match="system"):
        manager.compress()
    assert manager.get_messages() == messages


def test_an_output_that_cannot_be_saved_is_an_error_and_is_not_truncated():
    Path("taken").write_text("")
    compressor = ProgressiveCompressor(truncated_output_dir="taken")
    manager = holding(messages := [user(CHAT, "Go."), *step("c1", prose(9_000))], compressor=compressor)
    with pytest.raises(ebbtide.StoreError, match="taken"):
        manager.compress()
    assert manager.get_messages() == messages


@pytest.mark.parametrize("bad", [{"role": "robot"}, *results(CHAT, [("nobody", "run", "x")])])
def test_a_bad_message_is_refused_with_those_beside_it(bad):
    manager = ContextManager()
    with pytest.raises(ebbtide.InvalidMessage):
        manager.add_message(user(CHAT, "fine"), bad)
    assert manager.get_messages() == []


def test_changing_the_list_it_gave_does_not_change_what_it_holds():
    manager = holding(turns(1))
    manager.get_messages()[0]["content"] = "scribbled"
    manager.get_messages().clear()
    assert manager.get_messages() == turns(1)


@pytest.mark.parametrize("settings", [{"max_tokens": 0}, {"compression_threshold": 2}, {"keep_turns": 0}])
def test_settings_out_of_range_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ContextManager(**settings)
