"""The workload in each provider's format, as dicts and as its SDK's objects."""

import functools
import json
from typing import Any

from .common import Json
from .workload import TASK, TOOL, Workload, steps_in

ANTHROPIC, CHAT, RESPONSES, GEMINI = "anthropic", "openai-chat", "openai-responses", "gemini"
MODELS = {ANTHROPIC: "claude-sonnet-4-5", CHAT: "gpt-4.1", RESPONSES: "gpt-4.1", GEMINI: "gemini-2.5-pro"}
DICTS, OBJECTS = "dicts", "SDK objects"
CASES = [(format, given) for format in MODELS for given in (DICTS, OBJECTS)]

Call = tuple[str, Json]  # an id and the arguments


def settings(format: str) -> Json:
    about = {"name": TOOL, "description": "Returns a file."}
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tool = {
        ANTHROPIC: {**about, "input_schema": schema},
        CHAT: {"type": "function", "function": {**about, "parameters": schema}},
        RESPONSES: {"type": "function", **about, "parameters": schema},
        GEMINI: {"function_declarations": [{**about, "parameters_json_schema": schema}]},
    }[format]
    return {"format": format, "model": MODELS[format], "tools": [tool], "options": {}}


def user(format: str, text: str) -> Json:
    return {"role": "user", **({"parts": [{"text": text}]} if format == GEMINI else {"content": text})}


def assistant(format: str, said: str | Call) -> Json:
    if isinstance(said, str):
        if format == RESPONSES:
            part = {"type": "output_text", "text": said, "annotations": []}
            return {"type": "message", "role": "assistant", "status": "completed", "content": [part]}
        if format == GEMINI:
            return {"role": "model", "parts": [{"text": said}]}
        return {"role": "assistant", "content": said if format == CHAT else [{"type": "text", "text": said}]}
    id, arguments = said
    function = {"name": TOOL, "arguments": json.dumps(arguments)}
    return {
        ANTHROPIC: {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": id, "name": TOOL, "input": arguments}],
        },
        CHAT: {"role": "assistant", "tool_calls": [{"id": id, "type": "function", "function": function}]},
        RESPONSES: {"type": "function_call", "call_id": id, **function},
        GEMINI: {"role": "model", "parts": [{"functionCall": {"id": id, "name": TOOL, "args": arguments}}]},
    }[format]


def result(format: str, id: str, text: str) -> Json:
    return {
        ANTHROPIC: {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": text}]},
        CHAT: {"role": "tool", "tool_call_id": id, "content": text},
        RESPONSES: {"type": "function_call_output", "call_id": id, "output": text},
        GEMINI: {
            "role": "user",
            "parts": [{"functionResponse": {"id": id, "name": TOOL, "response": {"output": text}}}],
        },
    }[format]


def step(format: str, workload: Workload) -> list[Json]:
    id, arguments, text = workload.read()
    return [assistant(format, (id, arguments)), result(format, id, text)]


def history(format: str, workload: Workload, tokens: int) -> list[Json]:
    return [user(format, TASK), *(item for _ in range(steps_in(tokens)) for item in step(format, workload))]


def response(format: str, said: str | Call, tokens: int) -> Json:
    """`tokens` is the input that the provider reports."""
    message, is_text, head = assistant(format, said), isinstance(said, str), {"model": MODELS[format]}
    usage = {"input_tokens": tokens, "output_tokens": 20}
    if format == ANTHROPIC:
        stop = "end_turn" if is_text else "tool_use"
        return {**head, **message, "id": "msg", "type": "message", "stop_reason": stop, "usage": usage}
    if format == CHAT:
        choice = {"index": 0, "message": message, "finish_reason": "stop" if is_text else "tool_calls"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 20, "total_tokens": tokens + 20}
        return {**head, "id": "chat", "object": "chat.completion", "choices": [choice], "usage": usage}
    if format == RESPONSES:
        body = {"status": "completed", "output": [message], "usage": usage}
        return {**head, "id": "resp", "object": "response", **body}
    return {
        "candidates": [{"index": 0, "content": message, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": tokens, "candidatesTokenCount": 20},
    }


def events(format: str, pieces: list[str], tokens: int) -> list[Json]:
    """A streamed reply with one text delta for each piece."""
    whole = response(format, "".join(pieces), tokens)
    if format == ANTHROPIC:
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
        return [
            {"type": "message_start", "message": {**whole, "content": [], "stop_reason": None}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 20}},
            {"type": "message_stop"},
        ]
    if format == CHAT:
        head = {"id": "chat", "object": "chat.completion.chunk", "model": whole["model"], "created": 0}
        deltas = [{"role": "assistant"}, *({"content": piece} for piece in pieces), {}]
        choices = [{"index": 0, "delta": one, "finish_reason": None if one else "stop"} for one in deltas]
        last = {**head, "choices": [], "usage": whole["usage"]}
        return [*({**head, "choices": [choice]} for choice in choices), last]
    if format == RESPONSES:
        [item], at = whole["output"], {"output_index": 0, "content_index": 0, "item_id": "msg"}
        begun = {**whole, "status": "in_progress", "output": [], "usage": None}
        return [
            {"type": "response.created", "response": begun},
            {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
            {"type": "response.content_part.added", **at, "part": {**item["content"][0], "text": ""}},
            *({"type": "response.output_text.delta", **at, "delta": piece} for piece in pieces),
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": whole},
        ]
    so_far = {"promptTokenCount": tokens}
    candidates = [{"index": 0, "content": assistant(format, piece)} for piece in pieces[:-1]]
    early = [{"candidates": [candidate], "usageMetadata": so_far} for candidate in candidates]
    return [*early, response(format, pieces[-1], tokens)]


def given_as(given: str, format: str, kind: str, value: Json) -> Any:
    """A "message", "response" or "event", built as the SDK builds what it receives."""
    if given == DICTS:
        return value
    if format == GEMINI:
        return _classes()[format][kind].model_validate(value)
    if kind == "message" and value.get("role") != "assistant" and value.get("type") != "function_call":
        return value  # these SDKs have classes only for what the model says
    import anthropic._models
    import openai._models

    construct = (anthropic if format == ANTHROPIC else openai)._models.construct_type
    if (format, kind) == (ANTHROPIC, "message"):
        blocks = [construct(value=block, type_=_classes()[format][kind]) for block in value["content"]]
        return {**value, "content": blocks}
    return construct(value=value, type_=_classes()[format][kind])


@functools.cache
def _classes() -> dict[str, dict[str, Any]]:
    # Slow to import, and most sections do without them.
    from anthropic import types as claude
    from google.genai import types as google
    from openai.types import chat, responses

    classes = {
        ANTHROPIC: (claude.ContentBlock, claude.Message, claude.RawMessageStreamEvent),
        CHAT: (chat.ChatCompletionMessage, chat.ChatCompletion, chat.ChatCompletionChunk),
        RESPONSES: (responses.ResponseOutputItem, responses.Response, responses.ResponseStreamEvent),
        GEMINI: (google.Content, google.GenerateContentResponse, google.GenerateContentResponse),
    }
    return {
        name: dict(zip(("message", "response", "event"), row, strict=True)) for name, row in classes.items()
    }
