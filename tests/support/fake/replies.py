"""Replies in each wire format, whole and as stream events."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from .rules import AFTER, replays_reasoning
from .wire import ANTHROPIC, CHAT, GEMINI, RESPONSES, assistant, parts_of, version


@dataclass(frozen=True)
class Turn:
    """What to answer. `calls` are (name, arguments); `stop="length"` marks the reply as cut off."""

    text: str = ""
    calls: Sequence = ()
    reasoning: str | None = None
    stop: str | None = None


def compose(format, params, turn, serial):
    """The reply's messages, with signatures still to be filled in."""
    calls = [(None if format == GEMINI else f"call_{serial}_{i}", *c) for i, c in enumerate(turn.calls)]
    messages = assistant(format, turn.text, calls)
    reasoning = turn.reasoning
    # Where the next request must bring reasoning back, there has to be some.
    manual = format == ANTHROPIC and (params.get("thinking") or {}).get("type") == "enabled"
    if reasoning is None and (manual or (format == CHAT and replays_reasoning(params))):
        reasoning = "Let me think."
    if format == GEMINI:
        parts = messages[0]["parts"]
        if parts and (reasoning is not None or version(params["model"], "gemini") >= (3, 0)):
            parts[-len(calls) or -1]["thoughtSignature"] = "due"  # the first call, else the last part
        if reasoning:
            parts.insert(0, {"text": reasoning, "thought": True})
    elif format == RESPONSES:
        owner = "" if reasoning is None else f"{AFTER}rs_fake{serial}"
        for i, item in enumerate(messages):
            item.update(id=f"{'fc' if 'call_id' in item else 'msg'}_{serial}_{i}{owner}", status="completed")
        if owner:
            summary = [{"type": "summary_text", "text": reasoning}] if reasoning else []
            messages.insert(0, {"type": "reasoning", "id": f"rs_fake{serial}", "summary": summary})
    elif reasoning is not None and format == ANTHROPIC:
        messages[0]["content"].insert(0, {"type": "thinking", "thinking": reasoning})
    elif reasoning is not None:
        messages[0]["reasoning_content"] = reasoning
    return messages


def usage(format, total, read, written, output):
    """`written` maps a TTL to tokens."""
    wrote = sum(written.values())
    if format == ANTHROPIC:
        return {
            "input_tokens": total - read - wrote,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": wrote,
            "cache_creation": {f"ephemeral_{t}_input_tokens": written.get(t, 0) for t in ("5m", "1h")},
            "output_tokens": output,
        }
    if format == GEMINI:
        counts = {
            "promptTokenCount": total,
            "candidatesTokenCount": output,
            "totalTokenCount": total + output,
        }
        return counts | ({"cachedContentTokenCount": read} if read else {})
    into, out = ("prompt", "completion") if format == CHAT else ("input", "output")
    return {
        f"{into}_tokens": total,
        f"{into}_tokens_details": {"cached_tokens": read, "cache_write_tokens": wrote},
        f"{out}_tokens": output,
        f"{out}_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": total + output,
    }


def envelope(format, model, messages, usage, stop, serial, now):
    if format == GEMINI:
        content = {"role": "model", "parts": [part for message in messages for part in message["parts"]]}
        reason = {None: "STOP", "length": "MAX_TOKENS"}.get(stop, stop)
        candidates = [{"content": content, "finishReason": reason, "index": 0}]
        return {"candidates": candidates, "usageMetadata": usage, "modelVersion": model, "responseId": serial}
    if format == ANTHROPIC:
        content = [block for message in messages for block in parts_of(message["content"])]
        natural = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
        reason = {None: natural, "length": "max_tokens"}.get(stop, stop)
        body = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "content": content}
        body |= {"stop_reason": reason, "stop_sequence": None}
    elif format == CHAT:
        (message,) = messages
        reason = stop or ("tool_calls" if message.get("tool_calls") else "stop")
        body = {"id": f"chatcmpl-{serial}", "object": "chat.completion", "created": int(now)}
        body["choices"] = [{"index": 0, "message": message, "finish_reason": reason}]
    else:
        body = {"id": f"resp_{serial}", "object": "response", "created_at": int(now), "output": messages}
        body |= {"status": "incomplete" if stop else "completed", "error": None}
        body["incomplete_details"] = stop and {"reason": "max_output_tokens" if stop == "length" else stop}
        body |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    return {**body, "model": model, "usage": usage}


def _pieces(text):
    size = len(text) // 3 + 1
    return [text[at : at + size] for at in range(0, len(text), size)]


def _anthropic(response, params):
    start = {"content": [], "stop_reason": None, "usage": {**response["usage"], "output_tokens": 1}}
    yield {"type": "message_start", "message": {**response, **start}}
    for index, block in enumerate(response["content"]):
        kind = block["type"]
        if kind == "tool_use":
            empty, texts = {"input": {}}, ["", *_pieces(json.dumps(block["input"]))]
            deltas = [{"type": "input_json_delta", "partial_json": text} for text in texts]
        else:
            empty, deltas = {kind: ""}, [{"type": f"{kind}_delta", kind: t} for t in _pieces(block[kind])]
        if kind == "thinking":
            empty["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **empty}}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": response["stop_reason"], "stop_sequence": None}
    spent = {"output_tokens": response["usage"]["output_tokens"]}
    yield {"type": "message_delta", "delta": delta, "usage": spent}
    yield {"type": "message_stop"}


def _chat(response, params):
    (choice,) = response["choices"]
    message = choice["message"]
    deltas = [{"role": "assistant", "content": None if message["content"] is None else ""}]
    deltas += [{key: t} for key in ("reasoning_content", "content") for t in _pieces(message.get(key) or "")]
    for index, call in enumerate(message.get("tool_calls", ())):
        steps = [{**call, "function": {**call["function"], "arguments": ""}}]
        steps += [{"function": {"arguments": text}} for text in _pieces(call["function"]["arguments"])]
        deltas += [{"tool_calls": [{"index": index, **step}]} for step in steps]
    chunk = {key: response[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for delta in [*deltas, {}]:
        reason = None if delta else choice["finish_reason"]
        yield {**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
    if (params.get("stream_options") or {}).get("include_usage"):
        yield {**chunk, "choices": [], "usage": response["usage"]}


def _responses(response, params):
    begun = {**response, "status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
    steps = [("created", {"response": begun})]
    for index, item in enumerate(response["output"]):
        at = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "function_call":
            empty, text = {"arguments": "", "status": "in_progress"}, item["arguments"]
            inner = [("function_call_arguments.delta", {"delta": piece}) for piece in _pieces(text)]
            inner.append(("function_call_arguments.done", {"arguments": text, "name": item["name"]}))
        else:
            if item["type"] == "message":
                empty, parts = {"content": [], "status": "in_progress"}, item["content"]
                outer, name, at["content_index"] = "content_part", "output_text", 0
            else:  # the encrypted content is final only when the item is done
                empty, parts = {"summary": [], "encrypted_content": None}, item["summary"]
                outer, name, at["summary_index"] = "reasoning_summary_part", "reasoning_summary_text", 0
            inner, extra = [], {"logprobs": []} if name == "output_text" else {}
            for part in parts:
                inner.append((f"{outer}.added", {"part": {**part, "text": ""}}))
                inner += [(f"{name}.delta", {"delta": piece, **extra}) for piece in _pieces(part["text"])]
                inner += [
                    (f"{name}.done", {"text": part["text"], **extra}),
                    (f"{outer}.done", {"part": part}),
                ]
        steps.append(("output_item.added", {"output_index": index, "item": {**item, **empty}}))
        steps += [(kind, {**at, **fields}) for kind, fields in inner]
        steps.append(("output_item.done", {"output_index": index, "item": item}))
    steps.append((response["status"], {"response": response}))
    for number, (kind, fields) in enumerate(steps):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _gemini(response, params):
    (candidate,) = response["candidates"]
    parts = []
    for part in candidate["content"]["parts"]:
        if "text" in part:  # calls come whole, and a signature with the last piece of its text
            *early, last = _pieces(part["text"])
            parts += [{"text": text, **({"thought": True} if "thought" in part else {})} for text in early]
            part = {**part, "text": last}
        parts.append(part)
    so_far = {"promptTokenCount": response["usageMetadata"]["promptTokenCount"]}
    for part in parts[:-1]:
        candidates = [{"content": {"role": "model", "parts": [part]}, "index": 0}]
        yield {**response, "candidates": candidates, "usageMetadata": so_far}
    yield {**response, "candidates": [{**candidate, "content": {"role": "model", "parts": parts[-1:]}}]}


STREAMS = {ANTHROPIC: _anthropic, CHAT: _chat, RESPONSES: _responses, GEMINI: _gemini}
