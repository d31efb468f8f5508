"""Overflow errors are told from the rest, and make the next request smaller."""

import json
from types import SimpleNamespace

import pytest

from support import Agent, as_bytes
from support.fake import FORMATS, FakeProvider, Rejected

pytestmark = pytest.mark.anyio
LENGTH = "This model's maximum context length is 5000 tokens. However,"
OVERFLOWS = {
    "anthropic": "prompt is too long: 7000 tokens > 5000 maximum",
    "anthropic output": "input length and `max_tokens` exceed context limit: 7000 + 500 > 5000",
    "openai": f"{LENGTH} your messages resulted in 7000 tokens.",
    "openai cap": "Input tokens exceed the configured limit of 5,000 tokens. Your messages resulted in 7,000",
    "gemini": "The input token count (7000) exceeds the maximum number of tokens allowed (5000).",
    "deepseek": f"{LENGTH} you requested 7500 tokens (7000 in the messages, 500 in the completion).",
    "openrouter": f"{LENGTH} you requested about 7000 tokens (7000 of text input).",
    "vllm": f"{LENGTH} you requested 500 output tokens and your prompt contains at least 7000 input tokens",
    "kimi": "Your request exceeded model token limit: 5000 (requested: 7500)",
    "mistral": "Prompt contains 7000 tokens and 0 draft tokens, too large for model with 5000 maximum",
    "xai": "This model's maximum prompt length is 5000 but the request contains 7000 tokens.",
    "cerebras": "Please reduce the length of the messages. Current length is 7000 while limit is 5000",
    "llama.cpp": {"type": "exceed_context_size_error", "n_prompt_tokens": 7000, "n_ctx": 5000},
}
WITHOUT_FIGURES = {
    "responses": "Your input exceeds the context window of this model.",
    "minimax": "invalid params, context window exceeds limit (2013)",
    "kimi": "Input token length too long",
    "bedrock": "Input is too long for requested model.",
    "anthropic bytes": {"type": "request_too_large"},
    "gemini bytes": "Request payload size exceeds the limit: 20971520 bytes.",
    "proxy bytes": {"code": 413},
}
OTHERS = [
    "You exceeded your daily token quota: too many tokens today.",
    "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000.",
    "This request would exceed the rate limit of 20,000 input tokens per minute. Reduce the prompt length.",
    {"code": 429, "message": "The input token count exceeds what is left."},
    {"code": 413, "message": "Request too large on tokens per minute (TPM), please reduce your message size"},
    "invalid params, tool result's tool id not found (2013)",
    "max_tokens: 100000 > 64000, which is the maximum allowed number of output tokens",
    "Invalid 'call_id': string too long. Expected a string with maximum length 64",
    "Overloaded",
]


def body(error):
    return {"error": error if isinstance(error, dict) else {"message": error}}


async def refused(runtime, format="openai-chat"):
    agent = await Agent.open(runtime, format, window=50_000)
    await agent.talk(10, tokens=600)
    await agent.say("And now?")
    return agent, await agent.request()


@pytest.mark.parametrize("error", OVERFLOWS.values(), ids=OVERFLOWS)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stated_limit_is_learned_at_once(runtime, error, anyio_backend):
    agent, request = await refused(runtime)
    assert await agent.chat.recover(request, body(error))
    assert (await agent.chat.status()).budget == 4_500
    assert FakeProvider("openai-chat", window=5_000).check((await agent.chat.request()).params) < 4_500


@pytest.mark.parametrize("error", WITHOUT_FIGURES.values(), ids=WITHOUT_FIGURES)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_overflow_without_figures_makes_the_next_request_smaller(runtime, error, anyio_backend):
    agent, request = await refused(runtime)
    assert await agent.chat.recover(request, body(error))
    assert len(as_bytes(await agent.request())) < 0.8 * len(as_bytes(request))


async def test_throttling_and_other_errors_change_nothing(runtime):
    agent, request = await refused(runtime)
    for error in (*map(body, OTHERS), TimeoutError(), None, 7, {}, b"\xff"):
        assert not await agent.chat.recover(request, error), error
    assert as_bytes(await agent.request()) == as_bytes(request)


async def test_an_error_is_read_in_any_wrapping(runtime):
    agent, request = await refused(runtime)
    error = body(OVERFLOWS["anthropic"])
    inner, middle, outer, bare = (RuntimeError("Failed") for _ in range(4))
    inner.body, middle.__cause__, outer.__cause__ = error, inner, middle
    bare.response = SimpleNamespace(status_code=400, text=json.dumps(error))
    for wrapped in (json.dumps(error), inner, outer, bare):
        assert await agent.chat.recover(request, wrapped)


@pytest.mark.parametrize("format", FORMATS)
async def test_the_real_limit_holds_for_the_rest_of_the_conversation(runtime, format):
    provider, refusals = FakeProvider(format, window=5_000), 0
    agent = await Agent.open(runtime, format, window=100_000, provider=provider)
    for turn in range(25):
        await agent.say(f"Question {turn}. " + "word " * 500)
        while True:
            request = await agent.chat.request()
            try:
                await agent.chat.record(request, provider.respond(request.params))
                break
            except Rejected as error:
                assert await agent.chat.recover(request, error.body)
                refusals += 1
                assert refusals <= 2
    assert refusals
