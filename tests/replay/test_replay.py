import gzip
import json

import pytest

from ebbtide.replay import BadRecording, from_json, load, replay
from ebbtide.replay.baseline import Baseline
from ebbtide.replay.cache import Charge, MarkerCache, PrefixCache
from ebbtide.replay.names import names_in
from ebbtide.replay.prompt import LONG_TTL, SHORT_TTL, Block, Reader, size
from ebbtide_actors.model.message import Message
from support.samples import FORMATS, conversation


def blocks(length, markers=None, first=0):
    return [Block(at or first, 1000, ttl=(markers or {}).get(at)) for at in range(length)]


def words(text):
    return len(text.split())


def test_nothing_is_cached_without_a_marker_or_below_the_minimum():
    cache = MarkerCache("claude-opus-4-5")
    for request in (blocks(9), blocks(9), blocks(4, {3: SHORT_TTL}), blocks(4, {3: SHORT_TTL})):
        assert cache.charge(request, 0) == Charge(size(request))


@pytest.mark.parametrize(("added", "read"), [(19, 3000), (20, 0)])
def test_a_marker_looks_back_twenty_blocks(added, read):
    cache = MarkerCache("claude-sonnet-4-5")
    cache.charge(blocks(3, {2: SHORT_TTL}), 0)
    assert cache.charge(blocks(3 + added, {2 + added: SHORT_TTL}), 1).read == read


def test_only_a_marked_prefix_with_the_same_content_is_read():
    cache = MarkerCache("claude-sonnet-4-5")
    cache.charge(blocks(5, {4: SHORT_TTL}), 0)
    assert cache.charge(blocks(4, {3: SHORT_TTL}), 1).read == 0
    assert cache.charge(blocks(5, {4: SHORT_TTL}, first=99), 2).read == 0


@pytest.mark.parametrize("ttl", [SHORT_TTL, LONG_TTL])
def test_a_read_renews_an_entry(ttl):
    cache = MarkerCache("claude-sonnet-4-5")
    reads = [cache.charge(blocks(3, {2: ttl}), now).read for now in (0, ttl - 1, 2 * ttl - 2, 3 * ttl)]
    assert reads == [0, 3000, 3000, 0]


def test_each_part_of_a_request_has_its_price():
    cache = MarkerCache("claude-sonnet-4-5")
    cache.charge(blocks(2, {1: LONG_TTL}), 0)
    charge = cache.charge(blocks(10, {4: LONG_TTL, 8: SHORT_TTL}), 1)
    assert charge.cost(cache.write_price) == 2000 * 0.1 + 3000 * 2 + 4000 * 1.25 + 1000


def test_the_automatic_cache_serves_the_longest_live_prefix():
    cache = PrefixCache()
    cache.charge(blocks(5), 0)
    assert cache.charge([*blocks(3), Block(77, 1000)], 10).read == 3000
    assert cache.charge(blocks(5), 305).read == 3000
    assert cache.charge(blocks(5), 700).read == 0


def test_identity_follows_content_and_settings_but_not_markers():
    reader = Reader("anthropic", words, ratio=1.5)

    def read(content, **options):
        return reader.request({"messages": [{"role": "user", "content": content}], **options})

    def identities(request):
        return [block.identity for block in request]

    marked = read([{"type": "text", "text": "a b", "cache_control": {"type": "ephemeral", "ttl": "1h"}}])
    assert (marked[-1].ttl, size(marked)) == (LONG_TTL, 3)
    assert identities(marked) == identities(read("a b")) != identities(read("a c"))
    assert identities(marked) != identities(read("a b", tool_choice={"type": "none"}))


def test_names():
    text = "Please open src/retry_loop.py. See parseArgs, a_b, abc123 and 订单order-77号; " + "x_" * 50
    assert names_in(text) == {"retry_loop.py", "parseArgs", "abc123", "order-77"}


def test_the_baseline_by_hand():
    baseline = Baseline(100_000, [Block(0, 1000)], words, cache_minimum=512)

    def step(now, names=()):
        baseline.add(Message("user", {}, None), [Block(0, 10_000, frozenset(names))])
        return baseline.request(now)

    assert step(0, ["early_name"]) == (Charge(11_000, 0, 11_000), 0)
    assert step(300) == (Charge(21_000, 11_000, 10_000), 0)
    assert step(601) == (Charge(31_000, 0, 31_000), 0)
    assert [step(602)[1] for _ in range(5)] == [0] * 5
    assert step(603) == (Charge(14_000, 1000, 13_000), 80_000 + 3000 * 5)
    assert any("early_name" in names for names in baseline.shown())


@pytest.mark.parametrize("format", FORMATS)
def test_the_format_is_inferred_from_a_bare_list(format):
    assert from_json(conversation(format, 2)["messages"]).format == format


@pytest.mark.parametrize(
    ("format", "body"),
    [
        ("anthropic", {"system": "Be brief.", "messages": [{"role": "user", "content": "Hi"}]}),
        ("openai-responses", {"instructions": "Be brief.", "input": "Hi"}),
        ("gemini", {"config": {"system_instruction": "Be brief."}, "contents": "Hi"}),
        ("gemini", {"systemInstruction": "Be brief.", "contents": [{"parts": [{"text": "Hi"}]}]}),
    ],
)
def test_request_bodies(format, body):
    recording = from_json(body)
    assert (recording.format, recording.system, len(recording.messages)) == (format, "Be brief.", 1)


def test_the_same_messages_however_they_are_saved():
    messages = [{"role": "user", "content": "one\u2028two\x85 你好"}, {"role": "assistant", "content": "ok"}]
    lines = [json.dumps(message, ensure_ascii=False) for message in messages]
    for data in (
        json.dumps(messages, indent=2).encode("utf-8-sig"),
        "\n".join(lines).encode(),
        ("\r\n" + "\r\n \r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig"),
        gzip.compress("\n".join(lines).encode()),
    ):
        assert load(data).messages == messages


def test_missing_times_follow_their_neighbours():
    messages = [{"role": "user", "content": "Hi"}] * 4
    assert from_json({"messages": messages, "times": [None, 5, None, 3]}).times == [5, 5, 5, 5]


def test_mixed_formats_are_not_guessed():
    with pytest.raises(BadRecording, match="--format"):
        from_json(conversation("anthropic", 1)["messages"] + conversation("gemini", 1)["messages"])


@pytest.mark.anyio
@pytest.mark.parametrize("format", FORMATS)
async def test_a_replay_fits_and_keeps_the_history(format):
    recording, histories = from_json(conversation(format, 24)), []

    async def observe(step):
        if step.message == len(recording.messages):
            histories.append(await step.chat.history())

    report = await replay(recording, window=8000, tokenizer="estimate", ratio=1.5, observe=observe)
    assert histories == [recording.messages]
    assert report.requests == 25
    assert report.compactions > 0
    assert report.peak_tokens <= report.budget < report.transcript_tokens
    assert report.hit_ratio > 0.4
    for entry in report.compaction_log:
        before, after = report.timeline[entry.request - 1 : entry.request + 1]
        assert after.cache_read_tokens < before.tokens


@pytest.mark.anyio
@pytest.mark.parametrize("model", ["gpt-5", "gemini-2.5-pro", "a-model-of-our-own"])
async def test_any_model_is_cached_in_the_anthropic_format(model):
    recording = from_json(conversation("anthropic", 12), model=model)
    assert (await replay(recording, window=64_000, tokenizer="estimate")).hit_ratio > 0.4


@pytest.mark.anyio
async def test_a_replay_with_a_summariser_repeats_exactly():
    recording = from_json(conversation("anthropic", 30))
    first, second = [
        await replay(recording, window=12_000, tokenizer="estimate", summary_tokens=200) for _ in range(2)
    ]
    assert first == second
    assert any("llm_summarize" in entry.applied_strategies for entry in first.compaction_log)


@pytest.mark.anyio
@pytest.mark.parametrize(("window", "blind"), [(100_000, 0), (8000, 1)])
async def test_a_call_is_blind_when_its_name_has_left_the_request(window, blind):
    messages = conversation("anthropic", 24)["messages"]
    # More names than any index could keep, all used by the last call.
    names = " ".join(f"symbol_{number}" for number in range(1_200))
    messages[2]["content"][0]["content"] = names
    messages[-2]["content"][0]["input"] = {"path": names}
    report = await replay(from_json(messages), window=window, tokenizer="estimate")
    assert report.blind_calls == blind


@pytest.mark.anyio
async def test_a_conversation_too_short_to_cache_costs_what_the_baseline_does():
    messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant") * 3]
    report = await replay(from_json(messages), tokenizer="estimate")
    assert (report.bill_ratio, report.hit_ratio, report.baseline_hit_ratio) == (1, 0, 0)
