"""Pictures and files are priced by the provider's rules, and limited in bytes as well as tokens."""

import base64
import io

import pypdf
import pytest

from support import Agent, as_bytes
from support.fake import FORMATS, FakeProvider
from support.pictures import png

pytestmark = pytest.mark.anyio
A, C, R, G = FORMATS


def part(format, data, mime="image/png"):
    url, kind = f"data:{mime};base64,{data}", "image" if "image" in mime else "document"
    return {
        A: {"type": kind, "source": {"type": "base64", "media_type": mime, "data": data}},
        C: {"type": "image_url", "image_url": {"url": url}},
        R: {"type": "input_image", "image_url": url},
        G: {"inlineData": {"mimeType": mime, "data": data}},
    }[format]


async def tokens_of(runtime, format, model, block):
    agent = await Agent.open(runtime, format, model=model, window=200_000, system=None, tools=[])
    await agent.chat.append({"role": "user", "parts" if format == G else "content": [block]})
    return (await agent.request()).tokens


@pytest.mark.parametrize(
    ("format", "model", "sides", "tokens"),
    [
        (A, "claude-sonnet-4-5", (560, 280), 20 * 10),
        (A, "claude-sonnet-4-5", (4000, 4000), 1568),
        (A, "claude-opus-4-7", (4000, 4000), 4784),
        (C, "gpt-4o", (1024, 1024), 85 + 4 * 170),
        (R, "gpt-5.4", (4000, 4000), 3000),
        (R, "gpt-5.6", (3200, 3200), 12_000),
        (G, "gemini-2.5-pro", (300, 300), 258),
        (G, "gemini-3-pro-preview", (300, 300), 1120),
    ],
)
async def test_a_picture_is_priced_by_its_dimensions(runtime, format, model, sides, tokens):
    assert tokens <= await tokens_of(runtime, format, model, part(format, png(*sides))) <= tokens + 25


@pytest.mark.parametrize("data", ["", "not base64!", "é", png(0, 0), png(9, 9)[:24]], ids=range(5))
async def test_an_unreadable_picture_costs_the_most(runtime, data):
    assert await tokens_of(runtime, A, "claude-sonnet-4-5", part(A, data)) >= 1568


async def test_a_pdf_is_priced_by_its_pages(runtime):
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for _ in range(7):
        writer.add_blank_page(100, 100)
    writer.write(file)
    document = part(G, base64.b64encode(file.getvalue()).decode(), "application/pdf")
    assert await tokens_of(runtime, G, "gemini-3-pro-preview", document) == pytest.approx(7 * 560, abs=25)


@pytest.mark.parametrize("format", [A, R])
async def test_a_picture_in_a_result_is_cheap_and_the_same_bytes_as_text_are_not(runtime, format):
    agent = await Agent.open(runtime, format, window=200_000)
    data = png(800, 600, 1_000_000)
    await agent.say("Look.")
    await agent.use([part(format, data)])
    request = await agent.request()
    assert request.tokens < 2_500
    assert data in as_bytes(request)
    await agent.say(data[:40_000])
    assert (await agent.request()).tokens - request.tokens > 20_000


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("pictures", "size"), [(42, 800_000), (130, 100)], ids=["bytes", "number"])
async def test_old_pictures_give_way_before_a_limit_is_reached(runtime, pictures, size, anyio_backend):
    agent = await Agent.open(runtime, A, window=1_000_000)
    data, judge = png(56, 56, size), FakeProvider(A)
    await agent.say("Watch the screen.")
    for number in range(pictures):
        request = await agent.chat.request()
        use = {"type": "tool_use", "id": f"c{number}", "name": "run", "input": {}}
        await agent.chat.record(request, {"content": [use]})
        await agent.chat.tool_result(use["id"], [part(A, data)])
        blocks = [block for message in request.params["messages"] for block in message["content"]]
        held = sum(isinstance(block.get("content"), list) for block in blocks)
        assert held * len(data) < 32_000_000
        assert held <= 100
    request = await agent.chat.request()
    judge.check(request.params)
    assert request.params["messages"][-1]["content"][0]["content"] == [part(A, data)]
    assert "trh_" in (await agent.checkpoint() or as_bytes(request))
    assert len(await agent.chat.history()) == 1 + 2 * pictures
