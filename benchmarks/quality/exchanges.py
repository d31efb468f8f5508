"""Puts recorded provider exchanges through the public API, with the real SDKs and the test fake as judges.

python -m benchmarks.quality.exchanges CORPUS [-v]
"""

import base64
import gzip
import json
import sys
import warnings
from collections import Counter
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import anthropic
import anyio
import genai_prices
import httpx2
import openai
from google import genai
from openai.lib.streaming.chat import ChatCompletionStreamState

import ebbtide
from ebbtide.providers.catalog import UNKNOWN, find_provider
from ebbtide.providers.rules import AS_GIVEN

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.fake import FakeProvider, Rejected, messages_of, user, without_markers
from support.fake.rules import keywords, nodes
from support.fake.wire import ANTHROPIC, CHAT, FORMATS, GEMINI, RESPONSES, head_of, parts_of, snake, snaked

WINDOW = 1_000_000
CHECKS = ("history", "repaired", "reply", "usage", "next", "error")
SERVER_STATE = ("previous_response_id", "conversation", "cachedContent")
FILLED = {"model", "messages", "input", "contents", "system", "instructions", "systemInstruction", "tools"}
OVERFLOW_WORDS = ("too long", "context length", "context window", "maximum number of tokens", "the length")
EXTRACTORS = {
    ANTHROPIC: ("anthropic", "default"),
    CHAT: ("openai", "chat"),
    RESPONSES: ("openai", "responses"),
    GEMINI: ("google", "default"),
}


def events_in(text: str) -> list[dict[str, Any]]:
    lines = (line[5:].strip() for line in text.split("\n") if line.startswith("data:"))
    return [json.loads(line) for line in lines if line != "[DONE]"]


def bare(value: Any) -> Any:
    """Without what is null or empty, which SDKs add and drop freely."""
    if isinstance(value, list):
        return [bare(item) for item in value]
    if not isinstance(value, dict):
        return value
    pairs = ((key, bare(item)) for key, item in value.items())
    return {key: item for key, item in pairs if item not in (None, "", [], {})}


def respelled(value: Any, key: str = "") -> Any:
    """Gemini takes two spellings of a key and two alphabets of base64."""
    if isinstance(value, list):
        return [respelled(item) for item in value]
    if isinstance(value, dict) and key not in ("args", "response"):
        return {snake(name): respelled(item, snake(name)) for name, item in value.items()}
    if isinstance(value, str) and key in ("thought_signature", "data"):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(value + "==").hex()
    return value


def meaning(format: str, messages: list[Any]) -> list[Any]:
    """Messages, blind to differences that the provider is blind to."""
    messages = without_markers(messages)
    if format in (CHAT, RESPONSES):
        found = [bare(message) for message in messages]
        for message in found:
            content = message.get("content")
            if isinstance(content, list) and [set(part) for part in content] == [{"type", "text"}]:
                message["content"] = content[0]["text"]
        return found
    turns = []
    for role, run in groupby(messages, lambda message: message.get("role", "user")):
        blocks = [b for m in run for b in parts_of(m.get("content", m.get("parts")))]
        blocks = bare(respelled(blocks) if format == GEMINI else blocks)
        turns.append((role, [block for block in blocks if block not in ({}, {"type": "text"})]))
    return [turn for turn in turns if turn[1]]


def whole_request(format: str, params: dict[str, Any]) -> tuple[Any, ...]:
    system, tools = head_of(params)
    messages = messages_of(params)
    if format == RESPONSES and system:
        system, messages = None, [{"role": "developer", "content": system}, *messages]
    declared = [
        json.dumps(without_markers(one), sort_keys=True)
        for tool in tools
        for key, value in snaked(tool).items()
        for one in (value if key == "function_declarations" else [{key: value} if format == GEMINI else tool])
    ]
    system = system if isinstance(system, dict) else without_markers(parts_of(system or []))
    return meaning(format, messages), system, sorted(set(declared))


def text_joined(parts: list[dict[str, Any]]) -> list[Any]:
    """Where a streamed Gemini text is split is arbitrary; what is said, and signed, is not."""
    joined: list[Any] = []
    for (is_text, thought), run in groupby(parts, lambda part: ("text" in part, part.get("thought"))):
        pieces = list(run)
        signatures = [piece["thought_signature"] for piece in pieces if "thought_signature" in piece]
        joined += [(thought, "".join(p["text"] for p in pieces), signatures)] if is_text else pieces
    return joined


class Exchange:
    def __init__(self, format: str, record: dict[str, Any]) -> None:
        self.format, self.record, body = format, record, record["request"]
        self.streamed = isinstance(record["response"], str) and record["status"] == 200
        self.events = events_in(record["response"]) if self.streamed else [record["response"]]
        self.options = {key: value for key, value in body.items() if key not in FILLED}
        self.params = body
        if format == GEMINI:
            named = (e["modelVersion"] for e in self.events if isinstance(e, dict) and "modelVersion" in e)
            tools = body.get("tools") or []
            config = {"system_instruction": body.get("systemInstruction")}
            config["tools"] = tools if isinstance(tools, list) else [tools]
            self.params = {"model": next(named, "gemini-2.5-flash"), "contents": body["contents"]}
            self.params["config"] = config
        elif extra := {key: self.options.pop(key) for key in set(self.options) - keywords(format)}:
            self.options["extra_body"] = extra
        self.failed = record["status"] != 200 or any(
            event.get("error") or event.get("type") in ("error", "response.failed") for event in self.events
        )

    @property
    def self_contained(self) -> bool:
        """Needs nothing that the provider's server holds, and ends in a reply or an error."""
        body = self.record["request"]
        if any(body.get(key) for key in (*SERVER_STATE, "background")):
            return False
        return bool(body.get("messages") or body.get("input") or body.get("contents"))

    @property
    def needs_repair(self) -> bool:
        """Was refused, or holds what stricter providers refuse, and ebbtide therefore mends."""
        messages = messages_of(self.params)
        calls = ("tool_use", "function", "function_call")
        ids = [node.get("call_id") or node.get("id") for node in nodes(messages) if node.get("type") in calls]
        empty = any(message.get("parts") == [{"text": ""}] for message in messages)
        loose = any(
            not isinstance(n["function"].get("arguments"), str) for n in nodes(messages) if "function" in n
        )
        return self.record["status"] == 400 or empty or loose or len(set(ids)) < len(ids)

    def client(self) -> Any:
        def serve(request: httpx2.Request) -> httpx2.Response:
            status, body = self.record["status"], self.record["response"]
            if isinstance(body, str):
                return httpx2.Response(status, text=body, headers={"content-type": "text/event-stream"})
            return httpx2.Response(status, json=body)

        http = httpx2.AsyncClient(transport=httpx2.MockTransport(serve), trust_env=False)
        url = "https://provider.invalid"
        if self.format == GEMINI:
            options: Any = {"base_url": url, "httpx_async_client": http, "retry_options": {"attempts": 1}}
            return genai.Client(api_key="none", vertexai=False, http_options=options).aio.models
        settings: Any = {"api_key": "none", "base_url": url, "http_client": http, "max_retries": 0}
        if self.format == ANTHROPIC:
            return anthropic.AsyncAnthropic(**settings, timeout=60).beta.messages
        client = openai.AsyncOpenAI(**settings)
        return client.chat.completions if self.format == CHAT else client.responses

    async def through_sdk(self, params: dict[str, Any]) -> Any:
        client = self.client()
        if self.format != GEMINI:
            return await client.create(**params)
        # Raw request bodies hold fields that the SDK spells otherwise or takes only on Vertex.
        call = client.generate_content_stream if self.streamed else client.generate_content
        return await call(model=params["model"], contents="Hi")

    async def final(self) -> dict[str, Any]:
        """The whole response, as the SDK's own accumulator builds it."""
        if not self.streamed:
            return self.events[0]
        dump: Any = {"mode": "json", "by_alias": True, "exclude_unset": True, "warnings": False}
        if self.format == ANTHROPIC:
            async with self.client().stream(model="any", max_tokens=1, messages=[]) as stream:
                return (await stream.get_final_message()).model_dump(**dump)
        if self.format == RESPONSES:
            done = [event["item"] for event in self.events if event["type"] == "response.output_item.done"]
            response = next(event["response"] for event in reversed(self.events) if "response" in event)
            return response | {"output": response["output"] or done}
        if self.format == GEMINI:  # its SDK has no accumulator
            contents = [c.get("content", {}) for event in self.events for c in event.get("candidates", [])]
            parts = [part for content in contents for part in content.get("parts", [])]
            counts = {k: v for event in self.events for k, v in event.get("usageMetadata", {}).items()}
            whole = {"candidates": [{"content": {"role": "model", "parts": parts}}], "usageMetadata": counts}
            return self.events[-1] | whole
        state = ChatCompletionStreamState()
        notes = []
        async for chunk in await self.through_sdk({"model": "any", "messages": [], "stream": True}):
            for choice in chunk.choices:  # the SDK cannot merge a list whose items have no index
                notes += choice.delta.model_extra.pop("annotations", None) or []
            state.handle_chunk(chunk)
        response = state.current_completion_snapshot.model_dump(**dump)
        response["choices"][0]["message"]["annotations"] = notes
        usages = (event.get("usage") or event.get("x_groq", {}).get("usage") for event in self.events)
        return response | {"usage": [None, *filter(None, usages)][-1]}

    def said(self, messages: list[Any]) -> Any:
        found = meaning(self.format, messages)
        if self.format == GEMINI:
            return text_joined([part for _, parts in found for part in parts])
        if self.format == CHAT and self.streamed:
            for message in found:
                # The SDK joins the labels that other providers repeat in each chunk, and keeps `index`.
                for key in ("role", "channel"):
                    message.pop(key, None)
                for item in (*message.get("tool_calls", ()), *message.get("reasoning_details", ())):
                    for key in ("index", "format"):
                        item.pop(key, None)
        return found

    def output(self, response: dict[str, Any]) -> list[Any]:
        if self.format == ANTHROPIC:
            return [{"role": "assistant", "content": response["content"]}]
        if self.format == CHAT:
            return [response["choices"][0]["message"]]
        if self.format == RESPONSES:
            return response["output"]
        contents = (candidate.get("content", {}) for candidate in response.get("candidates", [])[:1])
        return [content for content in contents if content.get("parts")]

    def usage(self, response: dict[str, Any]) -> tuple[int, ...]:
        provider, flavor = EXTRACTORS[self.format]
        if not (response.get("usage") or response.get("usageMetadata")):
            return 0, 0, 0, 0
        if cached := (response.get("usage") or {}).get("num_cached_tokens"):  # Mistral's own name for it
            counts = response["usage"] | {"prompt_tokens_details": {"cached_tokens": cached}}
            response = response | {"usage": counts}
        if (counts := response.get("usage") or {}).get("total_tokens") and "prompt_tokens" in counts:
            billed = max(counts["total_tokens"] - counts["prompt_tokens"], counts.get("completion_tokens", 0))
            response = response | {"usage": counts | {"completion_tokens": billed}}  # with hidden reasoning
        listed = response | {"model": "gpt-4o"} if provider == "openai" else response  # it looks the model up
        found = genai_prices.extract_usage(listed, provider_id=provider, api_flavor=flavor).usage
        names = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
        return tuple(getattr(found, name, 0) or 0 for name in names)


async def replayed(events: list[Any]) -> Any:
    for event in events:
        yield event


def same(ours: Any, theirs: Any, path: str = "") -> str:
    """Empty, or the first difference."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        pairs = [(ours.get(key), theirs.get(key), key) for key in {**ours, **theirs}]
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        pairs = list(zip(ours, theirs, range(len(ours)), strict=True))
    else:
        return "" if ours == theirs else f"{path}: {str(ours)[-300:]} != {str(theirs)[-300:]}"
    return next(filter(None, (same(a, b, f"{path}.{key}") for a, b, key in pairs)), "")


def lost_option(format: str, options: dict[str, Any], params: dict[str, Any]) -> str:
    if format == GEMINI:  # the SDK takes them flat
        options, params = snaked(options), params["config"]
        options |= snaked(options.pop("generation_config", None))
    wanted = {key: value for key, value in without_markers(options).items() if not key.startswith("stream")}
    return same({key: params.get(key) for key in wanted}, wanted)


def refusal(format: str, params: dict[str, Any]) -> str:
    try:
        FakeProvider(format, window=10 * WINDOW).check(params)
    except Rejected as error:
        return str(error)
    return ""


async def run(runtime: ebbtide.Runtime, exchange: Exchange, as_objects: bool, found: dict[str, Any]) -> None:
    """Notes each check's fault in `found`, or an empty text. A check that is begun and not ended failed."""
    format, sent = exchange.format, exchange.params
    system, tools = head_of(sent)
    found["history"] = None
    await runtime.delete("exchange")
    chat = await runtime.conversation(
        "exchange",
        format=format,
        model=sent["model"],
        provider=exchange.record["provider"],
        window=WINDOW,
        system=system,
        tools=tools,
        options=exchange.options,
        recall=False,
        rules=AS_GIVEN if find_provider(exchange.record["provider"], "", False) is UNKNOWN else None,
    )
    length = len(await chat.append(*messages_of(sent)))
    request = await chat.request(stream=exchange.streamed)
    found["history"] = same(whole_request(format, request.params), whole_request(format, sent))
    if found["history"] and exchange.needs_repair:
        found["history"], found["repaired"] = "", refusal(format, request.params)
    found["history"] = found["history"] or lost_option(format, exchange.options, request.params)

    check, error = "error" if exchange.failed else "reply", exchange.record["response"]
    found[check] = None
    try:
        if as_objects:
            answer = await exchange.through_sdk(request.params)
        else:
            answer = replayed(exchange.events) if exchange.streamed else exchange.events[0]
        if exchange.streamed:
            async with chat.stream(request, answer) as stream:
                async for _ in stream:
                    pass
            reply, error = (None, stream.error) if exchange.failed else (stream.reply, None)
        elif not exchange.failed:
            reply = await chat.record(request, answer)
    except (anthropic.APIError, openai.APIError, genai.errors.APIError) as raised:
        if not exchange.failed:
            raise
        error = raised
    if exchange.failed:
        words = json.dumps(exchange.events[-1])
        overflow = exchange.record["status"] != 429 and any(word in words for word in OVERFLOW_WORDS)
        found["error"] = same(
            (await chat.recover(request, error), len(await chat.history())), (overflow, length)
        )
        return

    final = await exchange.final()
    found["reply"] = same(
        exchange.said((await chat.history())[length:]), exchange.said(exchange.output(final))
    )
    found["usage"], usage = None, reply.usage
    counts = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
    found["usage"] = same(counts, exchange.usage(final))
    if usage.input_tokens:
        found["forecast"] = request.tokens, usage.input_tokens

    found["next"] = None
    for call in reply.tool_calls:
        await chat.tool_result(call.id, "Done.")
    if reply.done:
        await chat.append(user(format, "Go on."))
    fault = refusal(format, (await chat.request()).params)
    # The fake is stricter than some providers, so a rule that the recorded request broke does not count.
    found["next"] = "" if fault == refusal(format, sent) else fault


async def measure_format(corpus: Path, format: str, verbose: bool) -> dict[str, Any]:
    (path,) = (corpus / "exchanges").glob(f"{format}.jsonl*")
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as lines:
        recorded = [Exchange(format, json.loads(line)) for line in lines]
    exchanges = [exchange for exchange in recorded if exchange.self_contained]
    tried, passed, forecasts, whole = Counter[str](), Counter[str](), [], 0
    async with ebbtide.Runtime(":memory:") as runtime:
        for exchange in exchanges:
            faults: dict[str, str] = {}
            for as_objects in (False, True):
                found: dict[str, Any] = {}
                try:
                    await run(runtime, exchange, as_objects, found)
                except Exception as error:
                    found = {key: repr(error) if value is None else value for key, value in found.items()}
                if (forecast := found.pop("forecast", None)) and not as_objects:
                    forecasts.append(forecast)
                faults |= {key: faults.get(key) or value for key, value in found.items()}
            tried.update(list(faults))
            passed.update(check for check, fault in faults.items() if not fault)
            whole += not any(faults.values())
            for check, fault in faults.items():
                if fault and verbose:
                    print(format, check, exchange.record["source"].rpartition("/")[2], fault[:700], sep=" | ")
    shares = sorted(abs(ours / theirs - 1) for ours, theirs in forecasts)
    gaps = sorted(abs(ours - theirs) for ours, theirs in forecasts)
    return {
        "format": format,
        "recorded": len(recorded),
        "self_contained": len(exchanges),
        "passed": whole,
        **{check: f"{passed[check]}/{tried[check]}" for check in CHECKS},
        "forecast_p50": round(shares[len(shares) // 2], 3),
        "forecast_p95": round(shares[len(shares) * 95 // 100], 3),
        "forecast_p50_tokens": gaps[len(gaps) // 2],
    }


async def measure(corpus: Path, verbose: bool = False) -> list[dict[str, Any]]:
    """A row for each format. Every forecast is of a first request, so no usage has corrected it."""
    with warnings.catch_warnings(action="ignore"):  # the SDKs warn of retired models
        return [await measure_format(corpus, format, verbose) for format in FORMATS]


if __name__ == "__main__":
    for row in anyio.run(measure, Path(sys.argv[1]), "-v" in sys.argv):
        print(json.dumps(row))
