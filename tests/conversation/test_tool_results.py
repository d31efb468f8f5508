"""Any JSON value is a tool's result. Only what really is the format's content goes as content."""

import json

import pytest

from support import Agent
from support.fake import FORMATS, messages_of

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS
KINDS = [
    *("text", "image", "document", "search_result", "tool_reference"),
    *("file", "image_url", "input_audio", "input_text", "input_image", "input_file"),
]
VALUES = {
    "scalars": [None, True, 0, -1.5, 10**30],
    "containers": [[], {}, [[]], [None], [{}], ["a", 1], {"a": {"b": [None]}}],
    "listings": [[{"type": kind, "name": "a.py"}] for kind in KINDS],
    "fields of the wrong type": [
        [{"type": "text", "text": 5}],
        [{"type": "input_text", "text": None}],
        [{"type": "image", "source": "camera"}],
        [{"type": "image", "source": {"camera": 1}}],
        [{"type": "document", "source": "wiki", "title": "Plan"}],
        [{"type": "search_result", "source": "wiki", "title": "Plan", "content": "Soon."}],
        [{"type": "file", "file": "a.py"}],
        [{"type": "image_url", "image_url": 5}],
        [{"type": "input_image", "image_url": 5}],
        [{"type": ["text"]}],
        [{"type": {"text": 1}}],
    ],
    "a block among other things": [
        [{"type": "text", "text": "a"}, {"type": "document", "name": "a.py"}],
        [{"type": "input_text", "text": "a"}, "b"],
        {"type": "text", "text": "a"},
    ],
}
PICTURE = "iVBORw0KGgo="


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def sent_for(agent, value):
    await agent.say("Go.")
    await agent.use(value)
    last = messages_of((await agent.request()).params)[-1]
    if agent.format == G:
        return last["parts"][0]["functionResponse"]["response"]
    return (
        last["output"]
        if agent.format == R
        else (last["content"][0] if agent.format == A else last)["content"]
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
async def test_any_json_value_reaches_the_model_whole(runtime, format, values):
    agent = await Agent.open(runtime, format)
    for value in values:
        sent = await sent_for(agent, value)
        if format == G:
            assert sent == (value if isinstance(value, dict) else {"output": value})
        else:
            assert isinstance(sent, str), value
            assert json.loads(sent) == value


@pytest.mark.parametrize("format", FORMATS)
async def test_a_listing_may_be_an_error_too(runtime, format):
    agent = await Agent.open(runtime, format)
    await agent.say("Go.")
    for kind in KINDS:
        await agent.use([{"type": kind, "name": f"{kind}.py"}], is_error=True)
        assert f"{kind}.py" in await agent.sees()


@pytest.mark.parametrize(
    ("format", "block"),
    [
        (A, {"type": "text", "text": "More."}),
        (A, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}),
        (A, {"type": "image", "source": {"type": "url", "url": "https://files.invalid/a.png"}}),
        (A, {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Soon."}}),
        (A, {"type": "document", "source": {"type": "file", "file_id": "file_1"}}),
        (
            A,
            {
                "type": "search_result",
                "source": "a",
                "title": "A",
                "content": [{"type": "text", "text": "a"}],
            },
        ),
        (A, {"type": "tool_reference", "tool_name": "run"}),
        (C, {"type": "text", "text": "More."}),
        (R, {"type": "input_image", "image_url": f"data:image/png;base64,{PICTURE}"}),
        (R, {"type": "input_image", "file_id": "file_1"}),
        (R, {"type": "input_file", "file_id": "file_1"}),
        (R, {"type": "input_file", "file_url": "https://files.invalid/a.pdf"}),
    ],
)
async def test_real_blocks_stay_blocks(runtime, format, block):
    blocks = [{"type": "input_text" if format == R else "text", "text": "Here."}, block]
    assert await sent_for(await Agent.open(runtime, format, window=50_000), blocks) == blocks
