"""What each API refuses. A rule raises `Invalid`, which the provider words as that API's error."""

import inspect
import json
import re
from functools import cache
from itertools import groupby

from .features import FEATURES, template
from .wire import ANTHROPIC, CHAT, GEMINI, MARKERS, RESPONSES, head_of, messages_of, parts_of, snaked, version

STAND_IN_SIGNATURE = "skip_thought_signature_validator"
STAND_INS = (STAND_IN_SIGNATURE, "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I=")  # as text and as bytes
THINKING = ("thinking", "redacted_thinking")
SDK_ONLY = {"parsed", "parsed_arguments", "parsed_output"}
# The real server remembers which reasoning an item came with; the fake writes it into the item's id.
AFTER = "_after_"


class Invalid(Exception):
    def __init__(self, message, code=None, status=400):
        super().__init__(message)
        self.code, self.status = code, status


class Rejected(Exception):
    """An HTTP error: `status`, and `body` in the provider's own shape."""

    def __init__(self, format, message, code=None, status=400):
        super().__init__(message)
        self.status = status
        if format == ANTHROPIC:
            kind = "request_too_large" if status == 413 else "invalid_request_error"
            self.body = {"type": "error", "error": {"type": kind, "message": message}}
        elif format == GEMINI:
            self.body = {"error": {"code": status, "message": message, "status": "INVALID_ARGUMENT"}}
        else:
            error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
            self.body = {"error": error}


def need(condition, message, code=None, status=400):
    if not condition:
        raise Invalid(message, code, status)


@cache
def keywords(format):
    """The arguments that the installed SDK takes; for Gemini, those of its config."""
    if format == GEMINI:
        from google.genai.types import GenerateContentConfig

        return set(GenerateContentConfig.model_fields)
    if format == ANTHROPIC:
        from anthropic.resources.beta.messages import Messages as Resource
    elif format == CHAT:
        from openai.resources.chat import Completions as Resource
    else:
        from openai.resources.responses import Responses as Resource
    return set(inspect.signature(Resource.create).parameters) - {"self"}


def validate(format, params, window):
    """Applies every rule that needs no token count; returns the body, with `extra_body` merged in."""
    try:
        size = len(json.dumps(params, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError) as error:  # lone surrogates too
        raise Invalid(f"The request body is not valid JSON: {error}") from None
    unknown = set(snaked(params.get("config")) if format == GEMINI else params) - keywords(format)
    if format == GEMINI:
        unknown |= set(params) - {"model", "contents", "config"}
    need(not unknown, f"Unrecognized request argument supplied: {sorted(unknown)}", "unknown_parameter")
    params = {**params, **(params.get("extra_body") or {})}
    need(params.get("model"), "model: Field required")
    messages = messages_of(params)
    need(messages, "at least one message is required")
    every = list(nodes(messages))
    need(all(SDK_ONLY.isdisjoint(node) for node in every), "Unknown parameter: an SDK-only `parsed` field")
    need(len(params.get("prompt_cache_key") or "") <= 64, "Invalid 'prompt_cache_key': string too long.")
    need(params.get("stream") or not params.get("stream_options"), "'stream_options' needs 'stream'.")
    names = [
        declared["name"]
        for tool in head_of(params)[1]
        for declared in snaked(tool).get("function_declarations") or [tool.get("function", tool)]
        if "name" in declared
    ]
    need(len(set(names)) == len(names), "tools: Tool names must be unique.")
    if format == ANTHROPIC:
        need(size <= 32 << 20, "Request exceeds the maximum allowed number of bytes.", status=413)
        images = [node["source"] for node in every if node.get("type") == "image"]
        need(len(images) <= (100 if window <= 200_000 else 600), f"Too much media: {len(images)} images")
        need(all(len(image.get("data", "")) <= 10 << 20 for image in images), "image exceeds 10 MB maximum")
    _markers(format, params, every)
    RULES[format](params, messages, params["model"].lower())
    FEATURES[format](params, messages, need)
    if format == CHAT and params["model"].startswith(("mistral-large", "strict")):
        template(messages, need)
    return params


def nodes(value):
    """Every message and block, inner ones first, but nothing inside arguments or schemas."""
    for node in value if isinstance(value, list) else [value] if isinstance(value, dict) else ():
        for key in ("content", "parts", "output", "tool_calls", "function"):
            if isinstance(node.get(key), list | dict):
                yield from nodes(node[key])
        yield node


def _markers(format, params, every):
    system, tools = head_of(params)
    every = [*nodes(tools), *(nodes(system) if format == ANTHROPIC else ()), *every]
    controls, breakpoints = ([node for node in every if node.get(key)] for key in MARKERS)
    model = params["model"]
    need(not breakpoints or format in (CHAT, RESPONSES), "Unknown parameter: 'prompt_cache_breakpoint'.")
    if model.startswith("gpt-") and version(model, "gpt") < (5, 6):
        need(not breakpoints and not params.get("prompt_cache_options"), f"{model} has no explicit caching.")
    hosts = ("text", "image_url", "file") if format == CHAT else ("input_text", "input_image", "input_file")
    for node in breakpoints:
        need(node.get("type") in (*hosts, "input_audio"), "Unknown parameter: 'prompt_cache_breakpoint'.")
    if format == CHAT and model.startswith("gpt-"):
        need((params.get("prompt_cache_options") or {}).get("ttl") != "12h", "12h needs the Responses API.")
    # Gateways pass Anthropic's markers on from the Chat format.
    need(not controls or format in (ANTHROPIC, CHAT), "Unknown parameter: 'cache_control'.")
    for node in controls:
        need("role" not in node, "messages.cache_control: Extra inputs are not permitted")
        need(node.get("type") not in THINKING, "cache_control cannot be set for thinking blocks")
        need(node.get("text") != "", "cache_control cannot be set for empty text blocks")
    top = params.get("cache_control")
    markers = [node["cache_control"] for node in controls] + ([top] if top else [])
    need(len(markers) <= 4, f"A maximum of 4 blocks with cache_control may be provided. Found {len(markers)}")
    ttls = [marker.get("ttl", "5m") for marker in markers]
    need({m.get("type") for m in markers} <= {"ephemeral"} and {*ttls} <= {"5m", "1h"}, "bad cache_control")
    need(ttls == sorted(ttls), "a ttl='1h' cache_control block must not come after a ttl='5m' block")
    if top and format == ANTHROPIC and parts_of(messages_of(params)[-1]["content"])[-1].get("cache_control"):
        need(ttls[-1] == ttls[-2], "the top-level cache_control ttl conflicts with the last block's")


def _anthropic(params, messages, model):
    need(isinstance(params.get("max_tokens"), int), "max_tokens: Field required")
    for message in messages:
        extra = {"clear_at", "output_config"} if message["role"] == "system" else set()
        need(
            set(message) <= {"role", "content", *extra},
            f"messages: Extra inputs are not permitted: {[*message]}",
        )
        need(message["role"] in ("user", "assistant", "system"), f"Unexpected role {message['role']!r}")
        final = message is messages[-1] and message["role"] == "assistant"
        need(
            message.get("content") or final or message.get("output_config"),
            "all messages must have non-empty content",
        )
    turns = [  # same-role neighbours merge
        (role, [block for message in run for block in parts_of(message.get("content"))])
        for role, run in groupby(messages, lambda message: message["role"])
    ]
    flat = [block for _, blocks in turns for block in blocks]
    for block in nodes([*parts_of(params.get("system") or []), *flat]):
        if block.get("type") == "text":
            need(block["text"].strip(), "text content blocks must be non-empty")
    signed = [i for i, block in enumerate(flat) if block["type"] == "compaction" and block.get("signature")]
    need(signed in ([], [0]), "compaction_block_misplaced: a signed compaction block is first and single")
    need(turns[0][0] == "user" or flat[0]["type"] == "compaction", 'first message must use the "user" role')
    claude = version(model, "claude")
    takes_system = claude >= ((4, 8) if re.search("opus|fable|mythos", model) else (5, 0))
    seen, waiting, running, opening = set(), set(), set(), None
    for i, (role, blocks) in enumerate(turns):
        kinds = [block["type"] for block in blocks]
        answers = [block for block in blocks if block["type"] == "tool_result"]
        need(role == "user" or not answers, "`tool_result` blocks can only be in `user` messages")
        need(set(kinds[: len(answers)]) <= {"tool_result"}, "`tool_result` blocks must come first")
        for block in answers:
            id = block["tool_use_id"]
            need(id in waiting | running, f"unexpected `tool_use_id` found in `tool_result` blocks: {id}")
            need(isinstance(block.get("content", ""), str | list), "tool_result.content: not a valid list")
            need("status" not in block or "is_error" not in block, "`status` excludes `is_error`")
            waiting.discard(id)
            (running.add if block.get("status") == "running" else running.discard)(id)
        need(not waiting, f"`tool_use` ids were found without `tool_result` blocks after them: {waiting}")
        for block in blocks:
            need(role == "assistant" or block["type"] not in (*THINKING, "tool_use"), "assistant-only block")
            if block["type"] == "tool_use":
                need(re.fullmatch("[a-zA-Z0-9_-]+", block["id"]), "tool_use.id: String should match pattern")
                # A recorded request reuses an answered id for another tool, so only that is let through.
                use = block["id"], block["name"]
                need(use not in seen and block["id"] not in waiting, "`tool_use` ids must be unique")
                need(isinstance(block["input"], dict), "tool_use.input: Input should be a valid dictionary")
                seen.add(use)
                waiting.add(block["id"])
            elif block["type"] == "thinking" and claude:
                need(block.get("signature"), "thinking.signature: Field required")
            elif block["type"] == "text" and role == "user":
                need(not block.get("citations"), "citations are not permitted on user text")
        if role == "system":
            need(takes_system, 'Unexpected role "system". Use the top-level `system` parameter.')
            after = turns[i + 1][0] if i + 1 < len(turns) else "assistant"
            need((turns[i - 1][0], after) == ("user", "assistant"), "a system message is out of place")
        elif role == "assistant":
            need("document" not in kinds, "`document` blocks are not permitted in assistant turns")
            opening = opening or next(iter(kinds), None)
        elif not answers:
            opening = None
    need(not waiting, f"`tool_use` ids were found without `tool_result` blocks after them: {waiting}")
    if turns[-1][0] == "assistant" and claude >= (4, 6):
        paused = flat[-1]["type"].endswith(("_tool_use", "_tool_result", "compaction"))
        need(paused, "This model does not support assistant message prefill.")
    if (params.get("thinking") or {}).get("type") == "enabled":
        need(params["max_tokens"] > params["thinking"]["budget_tokens"], "`max_tokens` is below the budget")
        need(opening in (None, *THINKING), "a final `assistant` message must start with a thinking block")


def _chat(params, messages, model):
    need(not params.get("tools") or version(model, "gpt") < (6, 2), "Tool calling needs the Responses API.")
    thinks = replays_reasoning(params)
    waiting = set()
    for message in messages:
        role, content, calls = message["role"], message.get("content"), message.get("tool_calls")
        need(role in ("system", "developer", "user", "assistant", "tool"), f"Invalid role: {role!r}")
        need(isinstance(content, str | list | None), "Invalid type for 'content'.")
        need(calls != [] or "stral" in model, "Invalid 'tool_calls': empty array.")  # Mistral takes it
        need(
            content not in (None, []) or calls or message.get("refusal") or message.get("audio"),
            "Invalid 'content': empty.",
        )
        need(set(message.get("audio") or ()) <= {"id"}, "Unknown parameter in 'audio'.")
        if role == "tool":
            need(message["tool_call_id"] in waiting, "a 'tool' message must answer preceding 'tool_calls'")
            need(all(part["type"] == "text" for part in parts_of(content)), "tool content is text only")
            waiting.remove(message["tool_call_id"])
            continue
        need(not waiting, f"The following tool_call_ids did not have response messages: {waiting}")
        for call in calls or ():  # real transcripts reuse an id once it is answered
            need(role == "assistant" and call["id"] not in waiting, "Duplicate or misplaced tool call.")
            waiting.add(call["id"])
            arguments = call["function"]["arguments"] if "function" in call else "{}"
            need(isinstance(arguments, str), "Invalid type for 'arguments': expected a string.")
            if "minimax" in model:
                json.loads(arguments)
        if calls and thinks:
            need("reasoning_content" in message, "The `reasoning_content` must be passed back to the API.")
    need(not waiting, f"The following tool_call_ids did not have response messages: {waiting}")
    if "qwen" in model:
        roles = [message["role"] for message in messages]
        need("system" not in roles[1:], "System message must be at the beginning.")
        need("user" in roles, "No user query found in messages.")


def replays_reasoning(params):
    """DeepSeek thinks by default, and with tools it wants that thinking back."""
    off = (params.get("thinking") or {}).get("type") == "disabled"
    return bool(re.match("deepseek-(v4|reasoner)", params["model"]) and params.get("tools") and not off)


def _responses(params, items, model):
    ids, waiting, called = set(), set(), set()
    for item, following in zip(items, [*items[1:], {}], strict=True):
        kind, id, call = item.get("type", "message"), item.get("id") or "", item.get("call_id")
        need(not id or id not in ids, f"Duplicate item found with id {id}.")
        ids.add(id)
        need(kind != "compaction_trigger" or not following, "'compaction_trigger' must be the last item.")
        if AFTER in id:
            need(id.split(AFTER)[1] in ids, f"Item '{id}' was provided without its required 'reasoning' item")
        if kind == "message":
            role, content = item["role"], item["content"]
            need(role in ("system", "developer", "user", "assistant"), f"Invalid role: {role!r}")
            need(isinstance(content, str | list) and "tool_calls" not in item, "Invalid message item.")
            wrong = {"text", "image_url", "input_text" if role == "assistant" else "output_text"}
            need(isinstance(content, str) or wrong.isdisjoint(p["type"] for p in content), "Invalid part.")
        elif kind == "reasoning":
            need(isinstance(item.get("summary"), list), "Missing required parameter: 'summary'.")
            after = following.get("type", "")
            follows = following.get("role") == "assistant" or after.endswith(
                ("_call", "reasoning", "program", "_request")
            )
            if id.startswith("rs_fake"):
                follows = following.get("id", "").endswith(AFTER + id)
            need(follows, f"Item '{id}' of type 'reasoning' was provided without its required following item")
        elif kind in ("function_call", "custom_tool_call"):
            need(0 < len(call) <= 64, "Invalid 'call_id': expected 1 to 64 characters.")
            need(call not in waiting, f"Duplicate call_id {call}.")
            need(isinstance(item["arguments" if kind == "function_call" else "input"], str), "Invalid type.")
            (called if item.get("async") else waiting).add(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            stored = params.get("previous_response_id") or params.get("conversation")
            need(stored or call in waiting or call in called, f"No tool call found for output {call}.")
            need(isinstance(item["output"], str | list), "Invalid type for 'output'.")
            waiting.discard(call)
        elif kind.endswith("_call") and call:
            called.add(call)
    need(not waiting, f"No tool output found for function call {waiting}.")


def _gemini(params, contents, model):
    turns = []
    for content in contents:
        role, parts = content.get("role") or "user", [snaked(part) for part in content["parts"]]
        need(role in ("user", "model"), "Please use a valid role: user, model.")
        need(parts and all(parts), "contents.parts must not be empty.")
        if turns and role == turns[-1][0] == "model":  # a streamed reply may be kept chunk by chunk
            turns[-1][1].extend(parts)
        else:
            turns.append((role, parts))
    gemini, waiting, unsigned = version(model, "gemini"), [], False
    for i, (role, parts) in enumerate(turns):
        answers = [part["function_response"] for part in parts if "function_response" in part]
        need(len(answers) == len(waiting), "the number of function response parts must equal the calls'")
        need(all(isinstance(answer["response"], dict) for answer in answers), "response must be an object")
        need(sorted(a["name"] for a in answers) == sorted(c["name"] for c in waiting), "wrong function name")
        if not all(one.get("id") for one in answers + waiting):  # then only order pairs them
            need([a["name"] for a in answers] == [c["name"] for c in waiting], "responses are out of order")
        else:
            need({a["id"] for a in answers} == {c["id"] for c in waiting}, "wrong function response id")
        calls = [part for part in parts if "function_call" in part]
        waiting = [part["function_call"] for part in calls]
        need(all(isinstance(call.get("args") or {}, dict) for call in waiting), "args must be an object")
        if calls:
            need(role == "model" and i, "a function call turn must come after a user or response turn")
            first, *others = (part.get("thought_signature") for part in calls)
            need(gemini < (4, 0) or not first or first not in others, "thought_signature copied to a sibling")
            unsigned = unsigned or not first
        elif role == "user" and not answers:
            unsigned = False  # a new turn begins
    need(turns[-1][0] == "user", "Requests ending with a model turn are not supported.")
    need(gemini < (3, 0) or not unsigned, "Function call is missing a thought_signature.")


RULES = {ANTHROPIC: _anthropic, CHAT: _chat, RESPONSES: _responses, GEMINI: _gemini}


def overflow(format, count, output, window):
    """Each API's words for a request that does not fit."""
    if format == ANTHROPIC and count > window:
        return f"prompt is too long: {count} tokens > {window} maximum"
    return {
        ANTHROPIC: f"input length and `max_tokens` exceed context limit: {count} + {output} > {window}, "
        "decrease input length or `max_tokens` and try again",
        CHAT: f"This model's maximum context length is {window} tokens. However, you requested "
        f"{count + output} tokens ({count} in the messages, {output} in the completion). "
        "Please reduce the length of the messages or completion.",
        RESPONSES: "Your input exceeds the context window of this model. "
        "Please adjust your input and try again.",
        GEMINI: f"The input token count ({count}) exceeds the maximum number of tokens allowed "
        f"({window - output}).",
    }[format]
