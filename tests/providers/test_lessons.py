"""What refusals and usage teach, and the windows, outputs and costs of the hosts that people use."""

from contextlib import suppress

import pydantic
import pytest

import ebbtide
from ebbtide.providers.refusals import find_overflow
from support import Agent, Clock, Summariser, as_bytes, prose
from support.fake import FakeProvider, Turn, assistant, results, tool, user
from support.pictures import png, showing

pytestmark = pytest.mark.anyio
A, C, R, G = "anthropic", "openai-chat", "openai-responses", "gemini"


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def awkward(runtime, **settings):
    agent = await Agent.open(runtime, C, **settings)
    [call] = assistant(C, "", [("call_first", "run", {})])
    await agent.chat.append(
        showing(C, png(3_000, 10)), showing(C, png(10, 10)), call | {"reasoning_content": "Hm."}
    )
    await agent.chat.append(
        *results(C, [("call_first", "", "done")]), {"role": "system", "content": "Hurry."}
    )
    await agent.chat.append(user(C, "More."))
    return agent


@pytest.mark.parametrize(
    ("refusal", "gone"),
    [
        (
            "Conversation roles must alternate user/assistant/user/assistant/...",
            '"system", "content": "Hurry',
        ),
        ("Unexpected role 'user' after role 'tool'", '"system", "content": "Hurry'),
        ("System message must be at the beginning.", '"system", "content": "Hurry'),
        ("System role not supported", '"system"'),
        ("Tool call id was call_first but must be a-z, A-Z, 0-9, with a length of 9.", "call_first"),
        ("'messages.2' : property 'reasoning_content' is unsupported", "reasoning_content"),
        ("Could not process image", "base64"),
        ("Too many images provided. This model supports up to 1 images", png(3_000, 10)),
        ("Invalid `signature` in `thinking` block", "reasoning_content"),
        ("image input is not supported - hint: you may need to provide the mmproj", "base64"),
        ("At most 1 image(s) may be provided in one request.", png(3_000, 10)),
        ("At least one of the image dimensions exceed max allowed size: 2000 pixels", png(3_000, 10)),
    ],
    ids=lambda text: text[:25],
)
async def test_a_refusal_teaches_a_mend_once_and_for_that_server_alone(tmp_path, refusal, gone):
    error = {"error": {"message": refusal}}
    async with ebbtide.Runtime(tmp_path / "chat.db") as runtime:
        agent = await awkward(runtime)
        request = await agent.request()
        assert gone in as_bytes(request)
        assert [await agent.chat.recover(request, error) for _ in range(2)] == [True, False]
    async with ebbtide.Runtime(tmp_path / "chat.db") as runtime:
        agent = await Agent.open(runtime, C)
        assert gone not in as_bytes(await agent.request())
        again = [await agent.chat.recover(await agent.request(), error) for _ in range(3)]
        assert again[1:] == [False, False]  # the loop ends, though the server goes on refusing
        elsewhere = await Agent.open(runtime, C, model="gpt-4o")
        assert gone in as_bytes(await elsewhere.request()) or "signature" in refusal


@pytest.mark.parametrize(
    "refusal",
    [
        "Tool 'image_generation' is not supported with gpt-4o.",
        "JWT verification failed: invalid signature",
        "Unknown parameter: 'reasoning'.",
        "tools param requires --jinja flag",
        "Jinja Exception: Unexpected reasoning effort",
        "chat_template_kwargs is not supported",
    ],
)
async def test_other_refusals_teach_nothing(runtime, refusal):
    agent = await awkward(runtime)
    request = await agent.request()
    assert not await agent.chat.recover(request, {"error": {"message": refusal}})
    assert as_bytes(await agent.request()) == as_bytes(request)


async def test_a_stated_rule_overrides_a_lesson_and_a_rewind_forgets_it(runtime):
    agent = await awkward(runtime)
    assert await agent.chat.recover(await agent.request(), "image input is not supported")
    insisting = await Agent.open(runtime, C, rules=ebbtide.Rules(max_pictures=5))
    assert "base64" in await insisting.sees() and "base64" not in await agent.sees()
    await agent.chat.rewind(2)
    assert "base64" in await agent.sees()


@pytest.mark.parametrize(
    "error", ["request_too_large", "Input is too long", "prompt is too long: 9000 tokens > 8192 maximum"]
)
@pytest.mark.parametrize("turns", [0, 12])
async def test_the_loop_ends_where_nothing_more_can_shrink(runtime, error, turns):
    agent, sent = await Agent.open(runtime, C, window=32_000, resources={"guide": prose(500)}), []
    await agent.talk(turns, 400)
    await agent.say("Go.")
    with suppress(ebbtide.WindowTooSmall):
        while not sent or await agent.chat.recover(sent[-1], error):
            sent.append(await agent.chat.request())
            assert len(sent) < 20
    assert len(set(map(as_bytes, sent))) >= len(sent) - 1


async def test_a_mend_that_would_change_nothing_is_not_worth_a_retry(runtime):
    agent = await Agent.open(runtime, C)
    await agent.say("Go.")
    assert not await agent.chat.recover(await agent.request(), "image input is not supported")


@pytest.mark.parametrize(
    ("words", "maximum"),
    [
        ("The decoder prompt (length 5000) is longer than the maximum model length of 4096.", 4096),
        (
            "You passed 5000 input tokens and requested 10 output tokens. "
            "However, the model's context length is only 4096",
            4096,
        ),
        ("The input (5000 tokens) is longer than the model's context length (4096 tokens).", 4096),
        ("prompt token count of 5000 exceeds the limit of 4096", 4096),
        (
            "Unable to submit request because the input token count is 5000 "
            "but model only supports up to 4096.",
            4096,
        ),
        ("The input token count exceeds the maximum number of tokens allowed 4096.", 4096),
        ("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000 `inputs` tokens", 4096),
        ("Input length 5000 exceeds the maximum allowed input length of 4096 tokens", 4096),
        ("ValidationException: Input is too long for requested model.", None),
        ("Input tokens exceeded the model's limit", None),
        ("The number of tokens to keep from the initial prompt is greater than the context length", None),
        ("Range of input length should be [1, 4096]", None),
    ],
)
def test_well_known_overflows(words, maximum):
    assert find_overflow(words, 100).maximum == maximum


@pytest.mark.parametrize("cuts", [True, False])
async def test_a_server_that_cuts_silently_is_noticed_and_an_honest_one_is_believed(runtime, cuts):
    agent, sent = await Agent.open(runtime, C, model="llama3.1:8b", window=32_000, options={}), []
    for turn in range(24):
        await agent.say(prose(400, turn))
        request = await agent.request()
        response = agent.provider.respond(request.params)
        sent.append(response["usage"]["prompt_tokens"])
        response["usage"] = {
            "prompt_tokens": min(sent[-1], 4_096) if cuts else sent[-1],
            "completion_tokens": 2,
        }
        await agent.chat.record(request, response)
    assert (max(sent[14:]) < 4_096) == cuts == bool((await agent.chat.status()).compactions)


@pytest.mark.parametrize(
    ("model", "options", "least"),
    [
        ("claude-opus-5-5", {}, 16_000),
        *(("claude-sonnet-4-5", {"budget_tokens": n}, n + 1_000) for n in (20_000, 40_000)),
    ],
)
async def test_the_default_output_leaves_room_to_think_and_the_sdk_takes_it(runtime, model, options, least):
    import anthropic

    options = {"thinking": {"type": "enabled", **options}} if options else {}
    agent = await Agent.open(runtime, model=model, window=200_000, options=options)
    await agent.say("Go.")
    params = (await agent.request()).params
    async with agent.provider.client() as client:
        await client.with_options(timeout=anthropic.DEFAULT_TIMEOUT).messages.create(**params)
    assert params["max_tokens"] >= least


@pytest.mark.parametrize(
    ("model", "provider", "window"),
    [
        ("gemini-2.5-pro", None, 1_048_576),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", None, 200_000),
        ("mistral-large-latest", None, 128_000),
        ("qwen/qwen3-32b", "https://api.groq.com/openai/v1", 131_072),
        ("accounts/fireworks/models/gpt-oss-120b", "fireworks", 131_072),
        ("deepseek-r1:8b", None, None),
        ("qwen/qwen3-32b", "http://127.0.0.1:8000/v1", None),
    ],
)
async def test_a_window_is_this_hosts_or_is_asked_for(runtime, model, provider, window):
    opening = runtime.conversation("chat", format=C, model=model, provider=provider)
    if window:
        assert (await (await opening).export())["window"] == window
    else:
        with pytest.raises(ValueError, match="pass window="):
            await opening


@pytest.mark.parametrize(
    "url",
    [
        "https://acme.services.ai.azure.com/anthropic",
        "https://aws-external-anthropic.us-east-1.api.aws",
        "https://claude.googleapis.com",
        "https://bedrock-runtime.us-east-1.amazonaws.com",
    ],
)
async def test_claude_is_cached_at_every_cloud(runtime, url):
    chat = await runtime.conversation(
        "chat", format=A, model="claude-sonnet-4-5", provider=url, system=prose(2_000)
    )
    await chat.append(user(A, "Go."))
    assert "cache_control" in as_bytes(await chat.request())


async def test_azures_newest_gpt_gets_its_system_prompt_in_the_cached_input(runtime):
    url = "https://acme.openai.azure.com/openai/v1"
    chat = await runtime.conversation(
        "chat", format=R, model="gpt-6.2-astra", provider=url, system="Be brief."
    )
    params = (await chat.request()).params
    assert "instructions" not in params and "Be brief." in str(params["input"][0])


@pytest.mark.parametrize(
    ("options", "compactions"),
    [({}, 1), ({"prompt_cache_retention": "24h"}, 0), ({"prompt_cache_options": {"ttl": "12h"}}, 0)],
)
async def test_a_cache_that_was_bought_for_longer_is_kept(options, compactions):
    async with ebbtide.Runtime(":memory:", clock=(clock := Clock())) as runtime:
        agent = await Agent.open(runtime, R, model="gpt-5.6", options={"max_output_tokens": 500, **options})
        await agent.fill(0.66, 300)
        clock.now += 7_200
        await agent.say("Back again.")
        await agent.request()
        assert (await agent.chat.status()).compactions == compactions


async def test_reasoning_that_is_missing_from_the_output_count_is_billed(runtime):
    agent = await Agent.open(runtime, C, model="grok-4")
    await agent.say("Go.")
    request = await agent.request()
    usage = {"prompt_tokens": 300, "completion_tokens": 5, "total_tokens": 1_305}
    reply = await agent.chat.record(request, agent.provider.respond(request.params) | {"usage": usage})
    assert reply.usage.output_tokens == 1_005


@pytest.mark.parametrize(
    "extra", [{"server_tool_use": {"web_search_requests": 2}}, {"iterations": [{"type": "advisor_message"}]}]
)
async def test_a_cost_that_cannot_be_known_makes_the_sum_unknown_for_good(runtime, extra):
    agent = await Agent.open(runtime)
    await agent.exchange("One.")
    assert (await agent.chat.status()).cost > 0
    await agent.say("Two.")
    request = await agent.request()
    response = agent.provider.respond(request.params)
    await agent.chat.record(request, response | {"usage": response["usage"] | extra})
    await agent.exchange("Three.")
    assert (await agent.chat.status()).cost is None


@pytest.mark.parametrize("has_usage", [True, False])
async def test_a_summary_is_priced_from_its_response_or_else_the_cost_is_unknown(runtime, has_usage):
    provider = FakeProvider(A, window=8_000)
    summariser = Summariser(
        lambda job: provider.respond(job.params, Turn("So far.")) if has_usage else "So far."
    )
    agent = await Agent.open(runtime, summarizer=summariser)
    await agent.talk(12)
    before = (await agent.chat.status()).cost
    await agent.chat.compact()
    after = (await agent.chat.status()).cost
    assert after > before if has_usage else after is None


async def test_geminis_continuations_do_not_double_the_forecast(runtime):
    from google.genai.types import GenerateContentResponse

    agent = await Agent.open(runtime, G)
    await agent.say(prose(2_000))
    request = await agent.request()
    response = GenerateContentResponse.model_validate(agent.provider.respond(request.params))
    first = response.usage_metadata._initial_prompt_token_count = response.usage_metadata.prompt_token_count
    response.usage_metadata.prompt_token_count *= 2
    await agent.chat.record(request, response)
    assert (await agent.chat.status()).tokens < first * 1.1


class Verdict(pydantic.BaseModel):
    guilty: bool


async def test_the_sdks_structured_output_helpers_work(runtime):
    strict = tool(C, "run")
    strict["function"]["strict"] = True
    agent = await Agent.open(
        runtime, C, tools=[strict], provider=FakeProvider(C, script=[Turn('{"guilty": true}')])
    )
    await agent.say("Judge.")
    request = await agent.request()
    async with agent.provider.client() as client:
        response = await client.chat.completions.parse(**request.params, response_format=Verdict)
    assert (await agent.chat.record(request, response)).text == '{"guilty": true}'

    options = {"response_mime_type": "application/json", "response_schema": Verdict}
    gemini = await Agent.open(runtime, G, options=options)
    params = (await gemini.request()).params
    await gemini.provider.client().models.generate_content(**params)
    assert params["config"]["response_json_schema"]["required"] == ["guilty"]
