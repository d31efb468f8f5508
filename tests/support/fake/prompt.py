"""A request as the model reads it: a flat run of blocks to count, to cache and to sign reasoning against."""

import hashlib
import json
from functools import lru_cache
from typing import NamedTuple

import tiktoken

from .rules import STAND_INS, THINKING, need, nodes
from .wire import ANTHROPIC, CHAT, GEMINI, RESPONSES, head_of, messages_of, parts_of, snaked, without_markers

MEDIA = {"image", "image_url", "input_image", "file", "input_file", "input_audio", "base64"}
SIGNATURES = ("signature", "encrypted_content", "thought_signature", "thoughtSignature")
NOT_TEXT = {"type", "role", "id", "call_id", "tool_use_id", "tool_call_id", "status", "phase", *SIGNATURES}


class Block(NamedTuple):
    role: str
    source: dict  # the caller's own object
    digest: str  # blind to markers, key order, signatures and the spelling of plain text
    tokens: int


def digest(*values):
    return hashlib.blake2b("\0".join(values).encode(), digest_size=8).hexdigest()


@lru_cache(maxsize=50_000)
def count(text):
    encode = tiktoken.get_encoding("o200k_base").encode_ordinary
    # In slices, because the tokenizer chokes on one enormous word.
    return sum(len(encode(text[at : at + 50_000])) for at in range(0, len(text), 50_000))


def _tokens(value, own=False):
    """Inside a tool's `own` result no key has a special meaning."""
    if isinstance(value, list):
        return sum(_tokens(item, own) for item in value)
    if not isinstance(value, dict):
        return 0 if value is None or isinstance(value, bool) else count(str(value))
    if own:
        return sum(count(key) + _tokens(item, own) for key, item in value.items())
    if str(value.get("type")) in MEDIA or {"inline_data", "file_data"} & set(snaked(value)):
        return 1000
    if value.get("type") == "redacted_thinking":
        return 0
    return sum(
        count(json.dumps(item, ensure_ascii=False))
        if key in ("input", "args") and isinstance(item, dict)
        else _tokens(item, key == "response")
        for key, item in value.items()
        if key not in NOT_TEXT
    )


@lru_cache(maxsize=50_000)
def _measure(format, role, text):
    value = without_markers(json.loads(text))
    if role == "tools":
        return digest(json.dumps(value, sort_keys=True)), count(json.dumps(value, ensure_ascii=False))
    # Dropping reasoning takes signatures and item ids with it, which is no edit of the content.
    aside = (*SIGNATURES, "id", "status") if format == RESPONSES else SIGNATURES
    value = {key: item for key, item in snaked(value).items() if key not in aside}
    for key in {"content", "output"} & set(value):
        parts = parts_of(value[key])
        if isinstance(parts, list) and len(parts) == 1 and str(parts[0].get("type")).endswith("text"):
            value[key] = parts[0]["text"]
    if value.get("type") == "message":
        del value["type"]
    return digest(role, json.dumps(value, sort_keys=True)), _tokens(value)


def _block(format, role, source, extra=0):
    found, tokens = _measure(format, role, json.dumps(source))
    return Block(role, source, found, tokens + extra)


def blocks_of(format, messages):
    return [
        _block(format, message.get("role") or "", part, 0 if i else 4)
        for message in messages
        for i, part in enumerate(
            [message]
            if format in (CHAT, RESPONSES)
            else parts_of(message.get("content", message.get("parts")))
        )
    ]


def flatten(format, params):
    system, tools = head_of(params)
    system = system.get("parts", [system]) if isinstance(system, dict) else parts_of(system)
    texts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in system]
    if format == GEMINI:
        texts = [{"text": part.get("text")} for part in texts]
    head = [_block(format, "tools", tool) for tool in tools] + [_block(format, "head", t) for t in texts]
    return head + blocks_of(format, messages_of(params))


def marker_of(block):
    return next((node["cache_control"] for node in nodes(block.source) if node.get("cache_control")), None)


def signature_key(format, source):
    """Where a block keeps its signature, or None for a block that has none."""
    if format == GEMINI:
        keys = [key for key in SIGNATURES if source.get(key)]
        return keys[0] if keys and source[keys[0]] not in STAND_INS else None
    if format == ANTHROPIC:
        return {"thinking": "signature", "redacted_thinking": "data"}.get(source.get("type"))
    return "encrypted_content" if format == RESPONSES and source.get("type") == "reasoning" else None


def signatures(format, blocks):
    """Yields each signed block, its key, and the signature that it would be issued where it stands.

    A signature is "fake" and three digests: of the block, of the content before it, and of the previous
    signature. It needs no memory, so it outlives the provider that issued it, and it is valid base64.
    """
    prefix = before_reply = previous = digest()
    for block in blocks:
        source = block.source
        if key := signature_key(format, source):
            if format == GEMINI:  # how a streamed reply is split into parts is up to the client
                own, before = digest(), before_reply
            else:
                own, before = digest() if key == "data" else block.digest, prefix
            yield source, key, "fake" + own + before + previous
            previous = digest((source.get(key) or "")[:36])
        if source.get("type") not in (*THINKING, "reasoning") and not source.get("thought"):
            prefix = digest(prefix, block.digest)
        if block.role != "model":
            before_reply = prefix


def verify(format, blocks, binds):
    """Returns how many reasoning blocks the model gets to see."""
    if format == CHAT:  # unsigned there
        return sum(bool(block.source.get("reasoning_content")) for block in blocks)
    seen, code = 0, "invalid_encrypted_content"
    for source, key, due in signatures(format, blocks):
        given = source.get(key) or ""
        if given.startswith("fake"):
            need(given[:20] == due[:20], "Invalid `signature`: reasoning blocks cannot be modified.", code)
        if binds and given:
            need(given[:36] == due[:36], "Invalid `signature`: bound to a different conversation.", code)
            need(not seen or given == due, "Invalid `signature`: the reasoning before it has changed.", code)
        seen += bool(given or not binds)
    return seen
