import json

import pytest

from ebbtide.replay import BadRecording, from_json, load
from support.samples import FORMATS

HELLO = {"role": "user", "content": "Hello"}
FOREIGN = {
    "ShareGPT": ({"conversations": [{"from": "human", "value": "Hi"}]}, '"from": "human"'),
    "SWE-agent": ({"trajectory": [{"action": "ls"}], "history": [HELLO]}, '"trajectory"'),
    "Gemini CLI": (
        {
            "sessionId": "s",
            "messages": [{"type": "user", "content": "Hi"}, {"type": "gemini", "content": "Yes"}],
        },
        '"sessionId"',
    ),
    "Bedrock Converse": ({"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}, '[{"text"}]'),
    "events": ([{"type": "thread.started"}, {"type": "turn.started"}], '"thread.started"'),
    "only a reply": ([{"role": "assistant", "content": "Hi"}], '"assistant"'),
}


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize("shape", FOREIGN)
def test_another_shape_is_refused_with_what_was_found_and_what_is_read(shape, format):
    value, sign = FOREIGN[shape]
    with pytest.raises(BadRecording, match=r"replay reads a request body.*Claude Code.*LangChain") as refused:
        load(json.dumps(value).encode(), format=format)
    assert sign in str(refused.value).partition("; found ")[2]


@pytest.mark.parametrize(
    "times",
    [
        *([1_767_225_600 * unit, 1_767_225_606 * unit] for unit in (1, 10**3, 10**6, 10**9)),
        ["1767225600000", "1767225606000"],
        ["2026-01-01T01:00:00+01:00", "2026-01-01 00:00:06"],
    ],
)
def test_times_in_any_unit(times):
    assert from_json({"messages": [HELLO] * 2, "times": times}).times == [1_767_225_600, 1_767_225_606]


@pytest.mark.parametrize(("gap", "is_doubted"), [(6, False), (6000, True)])
def test_times_from_the_start_are_seconds_and_odd_ones_are_pointed_out(gap, is_doubted):
    recording = from_json({"messages": [HELLO] * 2, "times": [0, gap]})
    assert recording.times == [0, gap]
    assert any("milliseconds" in note for note in recording.assumptions) == is_doubted


def test_an_ambiguous_date_is_refused():
    with pytest.raises(BadRecording, match="01/02/2026"):
        from_json({"messages": [HELLO], "times": ["01/02/2026"]})


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [HELLO], "max_tokens": 1000.0},
        {"messages": [HELLO], "options": {"max_tokens": 1000.0}, "window": 8000.0},
        {"contents": "Hi", "generationConfig": {"maxOutputTokens": 1000.0}},
    ],
)
def test_a_whole_number_may_have_a_point(body):
    assert [repr(limit) for limit in from_json(body).options.values()] == ["1000"]


@pytest.mark.parametrize("limit", [1000.5, -1, "many", True])
def test_a_bad_limit_is_refused_under_its_own_name(limit):
    with pytest.raises(BadRecording, match='"max_tokens" must be a whole number'):
        from_json({"messages": [HELLO], "max_tokens": limit})
