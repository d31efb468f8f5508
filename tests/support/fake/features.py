"""What each API refuses of hosted tools, pictures, names and other providers' leavings."""

import base64
import json
import re
import struct

from .wire import ANTHROPIC, CHAT, GEMINI, RESPONSES, head_of, parts_of, snaked

NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


def side_of(data):
    head = base64.b64decode(data[:32]) if re.match(r"iVBOR[\w+/]{27}", data) else b""
    return max(struct.unpack(">II", head[16:24])) if head else 0


def _anthropic(params, messages, need):
    names = {tool.get("name") for tool in head_of(params)[1]}
    open_uses, calls, documents, sides = set(), {}, 0, []
    for message in messages:
        blocks = parts_of(message.get("content"))
        if message.get("clear_at"):
            need(not any("cache_control" in block for block in blocks), "cache_control with clear_at")
        if message["role"] != "assistant" and open_uses:
            need(
                {b["type"] for b in blocks} == {"tool_result"},
                "a server tool use was found without its result",
            )
        kinds = [block["type"] for block in blocks]
        before = kinds[: len(kinds) - kinds[::-1].index("fallback")] if "fallback" in kinds else []
        need({"tool_use", "thinking"}.isdisjoint(before), "these blocks may not precede a fallback")
        for block in blocks:
            if block["type"] in ("server_tool_use", "mcp_tool_use"):
                open_uses.add(block["id"])
            elif block["type"] == "tool_use":
                need(NAME.fullmatch(block["name"]), "tool_use.name: String should match pattern")
                calls[block["id"]] = block
            elif block["type"] == "tool_result":
                toolset = calls.get(block["tool_use_id"], {}).get("toolset_name")
                need(block.get("toolset_name") == toolset, "toolset_name must be that of the call")
            open_uses.discard(block.get("tool_use_id"))
            inner = block.get("content") if block["type"] == "tool_result" else None
            for part in (block, *(inner if isinstance(inner, list) else ())):
                documents += part["type"] == "document"
                if part["type"] == "image":
                    sides.append(side_of(part["source"].get("data", "")))
                need(part["type"] != "tool_reference" or part["tool_name"] in names, "unknown tool reference")
            cited = [c["document_index"] for c in block.get("citations") or () if "document_index" in c]
            need(
                all(index < documents for index in cited if block["type"] == "text"), "Invalid document index"
            )
    most = 2000 if len(sides) > 20 else 8000
    need(max(sides, default=0) <= most, f"image dimensions exceed max allowed size: {most} pixels")


def _chat(params, messages, need):
    model, calls = params["model"], [call for m in messages for call in m.get("tool_calls") or ()]
    if model.startswith("gpt-"):
        need(len(params.get("tools") or ()) <= 128, "Invalid 'tools': array too long.")
        need(all(len(m.get("tool_calls") or ()) <= 128 for m in messages), "'tool_calls': array too long.")
        named = (call.get("function") or call["custom"] for call in calls)
        need(all(NAME.fullmatch(function["name"]) for function in named), "Invalid function name.")
    if model.startswith("gemini-3"):
        firsts = (m["tool_calls"][0] for m in messages if m.get("tool_calls"))
        need(all("extra_content" in call for call in firsts), "Function call is missing a thought_signature.")


def _responses(params, items, need):
    calls = {
        item["call_id"]: item
        for item in items
        if item.get("type", "").endswith(("_call", "program")) and "call_id" in item
    }
    ids = {item.get("id") for item in items}
    for item in items:
        kind = item.get("type", "message")
        need("created_by" not in item, "Unknown parameter: 'created_by'.")
        need(kind != "computer_call" or item.get("id"), "Missing required parameter: 'id'.")
        need(
            kind != "mcp_approval_response" or item["approval_request_id"] in ids,
            "No approval request found.",
        )
        if kind == "function_call":
            need(NAME.fullmatch(item["name"]), "Invalid 'name': string does not match pattern.")
            json.loads(item["arguments"])
        if kind.endswith("_call_output") and item.get("call_id") in calls:
            need(
                item.get("caller") == calls[item["call_id"]].get("caller"), "caller must be that of the call"
            )
        if (item.get("caller") or {}).get("type") == "program":
            need(item["caller"]["caller_id"] in calls, "No program found for this call.")


def _gemini(params, contents, need):
    for part in (snaked(part) for content in contents for part in content["parts"]):
        need(set(part) - {"thought_signature", "thought"}, "required oneof field 'data' must be set")
        response = (part.get("function_response") or {}).get("response")
        need('"$ref":' not in json.dumps(response), "The referenced name does not match a display_name.")


def template(messages, need):
    """A chat template of Mistral's kind, which demands the most."""
    turns = [m["role"] for m in messages if m["role"] != "tool" and not m.get("tool_calls")]
    turns = turns[1:] if turns[0] == "system" else turns
    expected = ["assistant" if at % 2 else "user" for at in range(len(turns))]
    need(turns == expected, "Conversation roles must alternate user/assistant/user/assistant/...")
    need(messages[-1]["role"] != "assistant", "Expected last role User or Tool")
    ids = (call["id"] for message in messages for call in message.get("tool_calls") or ())
    need(all(re.fullmatch("[a-zA-Z0-9]{9}", id) for id in ids), "Tool call IDs should have length 9!")


FEATURES = {ANTHROPIC: _anthropic, CHAT: _chat, RESPONSES: _responses, GEMINI: _gemini}
