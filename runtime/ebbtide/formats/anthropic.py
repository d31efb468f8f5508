"""Anthropic Messages."""

from collections.abc import Sequence
from typing import Any

from ebbtide_actors.cache_planner.rules import SHORT
from ebbtide_actors.model.message import Call, Json, Message, Role
from ebbtide_actors.model.setup import CacheProfile

from ..providers.catalog import Traits
from .anthropic_stream import AnthropicAccumulator, read_usage
from .base import EMPTY, Accumulator, Answered, Format, Parts, Response
from .fields import Block, Content, as_json, figure, need, need_name, need_role, refuse_error, result_content
from .normalize import Malformed

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_THINKING = ("thinking", "redacted_thinking")
_UNMARKABLE = (*_THINKING, "compaction", "tool_addition", "tool_removal", "fallback")
_SOURCES = {"data": str, "media_type": str}, {"url": str}, {"file_id": str}, {"content": str | list}
_RESULT_BLOCKS = (
    ("text", Block({"text": str}, ("citations",))),
    *(
        (kind, Block({"source": Block({"type": str, **s})}))
        for kind in ("image", "document")
        for s in _SOURCES
    ),
    ("search_result", Block({"source": str, "title": str, "content": list}, ("citations",))),
    ("tool_reference", Block({"tool_name": str}, ())),
    ("browser_state", Block({"tabs": list})),
)
_SERVER_USES = ("server_tool_use", "mcp_tool_use")
_EMPTY_BLOCK = {"type": "text", "text": EMPTY}
_LEAST_THINKING = 1024


def _read_block(content: Content, block: Json) -> None:
    kind = need(block, "type", str)
    if kind == "text":
        content.texts.append(need(block, "text", str))
    elif kind == "tool_use":
        content.calls.append(
            Call(need_name(block, "id"), need_name(block, "name"), as_json(need(block, "input", dict)))
        )
    elif kind == "tool_result":
        inner = Content() if block.get("content") is None else Content().read(block, "content", _read_block)
        failed = bool(block.get("is_error")) or block.get("status") == "failed"
        content.results.append(inner.result(need_name(block, "tool_use_id"), block, failed))
    elif kind in _THINKING:
        content.add_thought(block.get("thinking"), block.get("signature") or block.get("data"))
    elif kind in ("image", "document") and need(block, "source", dict).get("type") not in ("text", "content"):
        content.add_media("image" if kind == "image" else "pdf", block["source"].get("data"))
    else:
        content.add_unknown(block)


def _blocks_of(content: Any) -> list[Json]:
    """Always blocks, so that adding a marker changes nothing else; and never blank text, which is refused."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [block for block in blocks if block.get("type") != "text" or not _is_blank(block.get("text", ""))]


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


class Anthropic(Format):
    name = "anthropic"
    output_keys = ("max_tokens",)
    owned_keys = ("model", "messages", "system", "tools")
    cache_keys = ("tool_choice", "thinking", "output_config", "speed")
    shaping_keys = ("stop_sequences", "output_format")
    transport_keys = (*Format.transport_keys, "betas", "user_profile_id", "workspace_id")
    usual_model = "claude-sonnet-4-5"
    own_types = ("tool_use", "tool_result", *_THINKING, "image", "document", "server_tool_use")
    user_first = marks_blocks = True
    call_id_pattern = r"[a-zA-Z0-9_-]+"

    def parse(self, message: Json) -> Message:
        role = need_role(message, _ROLES)
        content = Content().read(message, "content", _read_block)
        if role != "assistant" and not message["content"] and len(message) == 2:
            raise Malformed(".content", "must not be empty")
        if (content.calls and role != "assistant") or (content.results and role != "user"):
            raise Malformed(
                ".content", "tool_use belongs in an assistant message, and tool_result in a user message"
            )
        rest: Json | None = message
        if content.results:
            others = [block for block in message["content"] if block["type"] != "tool_result"]
            rest = message | {"content": others} if others else None
        continues = False
        if content.others and role == "assistant":  # a server tool's result, for a use in an earlier reply
            used = [block.get("id") for block in message["content"]]
            continues = any(block.get("tool_use_id") not in (None, *used) for block in message["content"])
        lasting = role == "system" and bool(content.others)
        return content.message(role, message, rest, joins=True, continues=continues, lasting=lasting)

    def text_message(self, role: Role, text: str) -> Json:
        return {"role": role, "content": [{"type": "text", "text": text}]}

    def result_message(self, call: Call, content: Any, is_error: bool) -> Json:
        shaped = result_content(content, _RESULT_BLOCKS)
        block = {"type": "tool_result", "tool_use_id": call.id, "content": shaped}
        return {"role": "user", "content": [block | {"is_error": True} if is_error else block]}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        return {"name": name, "description": description, "input_schema": parameters}

    def show(self, message: Json) -> Json:
        return message | {"content": _blocks_of(message["content"]) or [_EMPTY_BLOCK]}

    def show_reply(
        self, messages: Sequence[Message], ids: Sequence[str], stripped: bool, traits: Traits
    ) -> list[Json]:
        unused, shown = iter(ids), list[Json]()
        for message in messages:
            blocks = [
                block | {"id": next(unused)} if block["type"] == "tool_use" else block
                for block in _blocks_of(message.wire["content"])
                if not (stripped and block["type"] in _THINKING)
            ]
            if shown:  # results must directly follow the message with the calls
                shown[0]["content"] += blocks
            elif blocks:
                # A whole response is often appended as it came.
                wire = {"role": "assistant"} if message.wire.get("type") == "message" else message.wire
                shown.append(wire | {"content": blocks})
        if shown and all(block["type"] in _THINKING for block in shown[0]["content"]):
            shown[0]["content"].append(_EMPTY_BLOCK)  # a reply may not end on thinking
        return shown

    def show_results(self, answers: Sequence[Answered]) -> list[Json]:
        blocks = []
        for answer in answers:
            block = (answer.block or {"type": "tool_result"}) | {"tool_use_id": answer.wire_id}
            if answer.text is not None:
                block["content"] = answer.text
            elif isinstance(block.get("content"), list):
                block["content"] = _blocks_of(block["content"])
            if block.get("is_error") and not block.get("content"):
                block["content"] = [_EMPTY_BLOCK]
            blocks.append(block)
        return [{"role": "user", "content": blocks}]

    def join(self, results: Json, rest: Json) -> Json:
        return rest | {"content": results["content"] + _blocks_of(rest["content"])}

    def opens_itself(self, message: Json) -> bool:
        return bool(message["content"][0].get("type") == "compaction")

    def required_output(self, options: Json, reserve: int) -> int:
        return reserve + figure(options, "thinking", "budget_tokens")

    def cache_profile(self, usual: CacheProfile, traits: Traits) -> CacheProfile:
        marked = CacheProfile("explicit", usual.key, usual.minimum, SHORT, traits.provider.offers_hour, True)
        return marked if traits.provider.markers else usual

    def signs(self, item: Json) -> bool:
        return "input_schema" in item or super().signs(item)

    def flat_options(self, options: Json) -> Json:
        """Without a top-level marker, which would be a fifth."""
        flat = {key: value for key, value in options.items() if key != "cache_control"}
        if isinstance(extra := flat.get("extra_body"), dict):
            flat["extra_body"] = self.flat_options(extra)
        return flat

    def summary_options(self, options: Json, max_tokens: int, traits: Traits) -> Json:
        options = super().summary_options(options, max_tokens, traits)
        if isinstance(config := options.get("output_config"), dict):
            options["output_config"] = {key: value for key, value in config.items() if key != "format"}
        if figure(thinking := options.get("thinking", {}), "budget_tokens") >= max_tokens:
            if max_tokens >= 2 * _LEAST_THINKING:
                options["thinking"] = thinking | {"budget_tokens": max_tokens // 2}
            else:
                del options["thinking"]
        return options

    def fields(self, parts: Parts) -> Json:
        system, tools, messages = _blocks_of(parts.system), list(parts.tools), parts.messages
        if parts.cache.mode == "explicit":
            marker = {"type": "ephemeral", "ttl": "1h"} if parts.cache.ttl == "1h" else {"type": "ephemeral"}
            _mark_last(system or tools, marker)
            # A marker looks back only 20 blocks, so the end of the previous request gets one of its own.
            replies = (at for at in reversed(range(len(messages))) if messages[at]["role"] == "assistant")
            for position in {parts.opening - 1, next(replies, 0) - 1, len(messages) - 1} - {-1}:
                _mark_last(blocks := list(messages[position]["content"]), marker)
                messages[position] = {**messages[position], "content": blocks}
        params = {"model": parts.model, **parts.options}
        for key, value in (("system", system), ("tools", tools), ("stream", parts.stream)):
            if value:
                params[key] = value
        return params

    def read_response(self, response: Json) -> Response:
        refuse_error(response)
        message: Json = {"role": "assistant", "content": need(response, "content", list)}
        stop = response.get("stop_reason")
        cut = stop in ("max_tokens", "model_context_window_exceeded", "refusal")
        paused = stop in ("pause_turn", "compaction")
        kinds = (block.get("type") for block in message["content"] if isinstance(block, dict))
        report = read_usage(response.get("usage"), any(kind in _SERVER_USES for kind in kinds))
        return Response([message], stop, report, "cut" if cut else "paused" if paused else "whole")

    def accumulator(self) -> Accumulator:
        return AnthropicAccumulator()


def _mark_last(blocks: list[Json], marker: Json) -> None:
    for position in reversed(range(len(blocks))):
        if blocks[position].get("type") not in _UNMARKABLE and not blocks[position].get("defer_loading"):
            blocks[position] = {**blocks[position], "cache_control": dict(marker)}
            return
