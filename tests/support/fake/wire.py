"""Reading and building plain wire messages."""

import json
import re
from functools import cache

FORMATS = ANTHROPIC, CHAT, RESPONSES, GEMINI = "anthropic", "openai-chat", "openai-responses", "gemini"
MARKERS = ("cache_control", "prompt_cache_breakpoint")


def without_markers(value):
    if isinstance(value, dict):
        return {key: without_markers(item) for key, item in value.items() if key not in MARKERS}
    return [without_markers(item) for item in value] if isinstance(value, list) else value


@cache
def snake(key):
    return re.sub("[A-Z]", lambda match: "_" + match[0].lower(), key)


def snaked(value):
    """Gemini takes either spelling of a key. One level only: arguments are the caller's own."""
    return {snake(key): item for key, item in (value or {}).items() if item is not None}


def messages_of(params):
    if "contents" in params:
        found = params["contents"]
        return [user(GEMINI, found)] if isinstance(found, str) else found
    found = params["messages"] if "messages" in params else params["input"]
    return [user(RESPONSES, found)] if isinstance(found, str) else found


def head_of(params):
    """The system prompt and the tools."""
    config = snaked(params.get("config"))
    system = params.get("system") or params.get("instructions") or config.get("system_instruction")
    return system, params.get("tools") or config.get("tools") or []


def parts_of(content):
    """Content as a list of blocks, a string being one text block."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def version(model, family):
    """(4, 5) for claude-sonnet-4-5-20250929; () for another family, which sorts below any version."""
    found = re.search(family + r"-(?:[a-z]+-)?(\d\d?)(?!\d|b)(?:[-.](\d)(?!\d))?", model)
    return (int(found[1]), int(found[2] or 0)) if found else ()


def extends(earlier, later):
    """Whether `later` starts with the whole of `earlier`, byte for byte, markers aside."""
    before = messages_of(earlier)
    pair = [*head_of(earlier), before], [*head_of(later), messages_of(later)[: len(before)]]
    return json.dumps(without_markers(pair[0])) == json.dumps(without_markers(pair[1]))


def user(format, text):
    return {"role": "user", **({"parts": [{"text": text}]} if format == GEMINI else {"content": text})}


def assistant(format, text="", calls=()):
    """`calls` are (id, name, arguments); a Gemini call may have None for its id."""
    if format == ANTHROPIC:
        uses = [{"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in calls]
        return [{"role": "assistant", "content": (parts_of(text) if text else []) + uses}]
    if format == GEMINI:
        uses = [{"functionCall": {**_id(id), "name": name, "args": args}} for id, name, args in calls]
        return [{"role": "model", "parts": ([{"text": text}] if text else []) + uses}]
    uses = [(id, {"name": name, "arguments": json.dumps(args)}) for id, name, args in calls]
    if format == RESPONSES:
        part = {"type": "output_text", "text": text, "annotations": []}
        said = [{"type": "message", "role": "assistant", "content": [part]}] if text else []
        return said + [{"type": "function_call", "call_id": id, **use} for id, use in uses]
    if not uses:
        return [{"role": "assistant", "content": text}]
    uses = [{"id": id, "type": "function", "function": use} for id, use in uses]
    return [{"role": "assistant", "content": text or None, "tool_calls": uses}]


def results(format, answers):
    """`answers` are (id, name, text)."""
    if format == ANTHROPIC:
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, _, text in answers]
        return [{"role": "user", "content": blocks}]
    if format == GEMINI:
        bodies = [{**_id(id), "name": name, "response": {"output": text}} for id, name, text in answers]
        return [{"role": "user", "parts": [{"functionResponse": body} for body in bodies]}]
    if format == RESPONSES:
        return [{"type": "function_call_output", "call_id": id, "output": text} for id, _, text in answers]
    return [{"role": "tool", "tool_call_id": id, "content": text} for id, _, text in answers]


def tool(format, name):
    about = {"name": name, "description": f"Runs {name}."}
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {
        ANTHROPIC: {**about, "input_schema": schema},
        CHAT: {"type": "function", "function": {**about, "parameters": schema}},
        RESPONSES: {"type": "function", **about, "parameters": schema},
        GEMINI: {"function_declarations": [{**about, "parameters_json_schema": schema}]},
    }[format]


def _id(id):
    return {"id": id} if id else {}
