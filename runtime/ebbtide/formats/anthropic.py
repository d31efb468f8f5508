"""Anthropic Messages."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from ebbtide_actors.cache_planner.rules import SHORT
from ebbtide_actors.model.message import Call, Json, Media, Message, Role
from ebbtide_actors.model.setup import CacheProfile

from ..providers.catalog import Traits
from .anthropic_stream import CALL_DROPPED, AnthropicAccumulator, read_usage
from .base import EMPTY, Accumulator, Answered, Ending, Format, Parts, Replayed, Response, Sdk, Server
from .fields import (
    PICTURE_TYPES,
    Block,
    Content,
    as_json,
    base64_of,
    extras,
    figure,
    need,
    need_name,
    need_role,
    objects,
    public_url,
    refuse_error,
    repeated,
    result_content,
)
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
_PRIVATE = ("fallback", "tool_addition", "tool_removal")
_ENDINGS: dict[str, Ending] = {
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "cut"),
    **dict.fromkeys(("refusal", "schema_enforcement_failed"), "refused"),
    **dict.fromkeys(("pause_turn", "compaction"), "paused"),
}
_EMPTY_BLOCK = {"type": "text", "text": EMPTY}
_LEAST_THINKING = 1024


def _read_block(content: Content, block: Json) -> None:
    kind = need(block, "type", str)
    if kind == "text":
        content.texts.append(need(block, "text", str))
    elif kind == "tool_use":
        said = need_name(block, "id"), need_name(block, "name"), as_json(need(block, "input", dict))
        content.calls.append(Call(*said, extras=extras(block, "toolset_name", "caller")))
    elif kind == "tool_result":
        inner = Content() if block.get("content") is None else Content().read(block, "content", _read_block)
        failed = bool(block.get("is_error")) or block.get("status") == "failed"
        content.results.append(inner.result(need_name(block, "tool_use_id"), block, failed))
    elif kind in _THINKING:
        content.add_thought(block.get("thinking"), block.get("signature") or block.get("data"))
    elif kind in ("image", "document") and need(block, "source", dict).get("type") not in ("text", "content"):
        source = block["source"]
        named = str(source.get("media_type") or ("image" if kind == "image" else "pdf"))
        content.add_media(named, source.get("data") or source.get("url"))
    elif kind in _PRIVATE:
        content.add_private(block)
    else:
        content.add_unknown(block)


def _blocks_of(content: Any) -> list[Json]:
    """Always blocks, so that adding a marker changes nothing else; and never blank text, which is refused."""
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [block for block in blocks if block.get("type") != "text" or not _is_blank(block.get("text", ""))]


def _standing(content: Any) -> Any:
    """Of the blocks before the last fallback to another model, only text and finished server calls count."""
    blocks = objects(content)
    last = max((at for at, block in enumerate(blocks) if block.get("type") == "fallback"), default=0)
    if not last:
        return content
    answered = [block.get("tool_use_id") for block in blocks]
    void = (*_THINKING, "tool_use", *_SERVER_USES)
    before = [b for b in blocks[:last] if b.get("type") not in void or (b.get("id") and b["id"] in answered)]
    return before + blocks[last:]


def _caller(block: Json) -> Any:
    """The id of the provider's tool whose code made this call, if one did."""
    return next((caller.get("tool_id") for caller in objects([block.get("caller")])), None)


def _uncited(block: Json) -> Json:
    counted = any(
        "document_index" in c or "search_result_index" in c for c in objects(block.get("citations"))
    )
    return {key: value for key, value in block.items() if key != "citations"} if counted else block


def _known_tools(blocks: list[Json], tools: frozenset[str]) -> list[Json]:
    """A reference to a tool that the request lacks is refused, and references do not mix with text."""
    named = [str(block.get("tool_name")) for block in blocks if block.get("type") == "tool_reference"]
    if tools.issuperset(named):
        return blocks
    kept = [b for b in blocks if b.get("type") != "tool_reference" or b.get("tool_name") in tools]
    return kept or [{"type": "text", "text": f"No longer available: {', '.join(named)}"}]


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


class Anthropic(Format):
    name = "anthropic"
    sdk = Sdk(
        "anthropic.AsyncAnthropic",
        "messages",
        "/v1/messages",
        "anthropic.types.RawMessageStreamEvent",
        "anthropic.types.beta.BetaRawMessageStreamEvent",
    )
    output_keys = ("max_tokens",)
    owned_keys = ("model", "messages", "system", "tools")
    cache_keys = ("tool_choice", "thinking", "output_config", "speed")
    shaping_keys = ("stop_sequences", "output_format")
    transport_keys = (*Format.transport_keys, "betas", "user_profile_id", "workspace_id")
    usual_model = "claude-sonnet-4-5"
    own_types = ("tool_use", "tool_result", *_THINKING, "image", "document", "server_tool_use")
    user_first = marks_blocks = has_containers = True
    call_id_pattern = r"[a-zA-Z0-9_-]+"
    unstreamed_output: ClassVar[int] = 21_333

    def parse(self, message: Json) -> Message:
        role = need_role(message, _ROLES)
        only_config = role == "system" and message.get("output_config") and "content" not in message
        content = Content() if only_config else Content().read(message, "content", _read_block)
        if content.others and (standing := _standing(message["content"])) is not message["content"]:
            content = Content().read({"content": standing}, "content", _read_block)
        if role != "assistant" and not only_config and not message["content"] and len(message) == 2:
            raise Malformed(".content", "must not be empty")
        if (content.calls and role != "assistant") or (content.results and role != "user"):
            raise Malformed(
                ".content", "tool_use belongs in an assistant message, and tool_result in a user message"
            )
        rest: Json | None = message
        if content.results:
            others = [block for block in message["content"] if block["type"] != "tool_result"]
            rest = message | {"content": others} if others else None
        if role != "assistant" or not (content.others or any(call.extras for call in content.calls)):
            lasting = role == "system" and bool(content.others or message.get("output_config"))
            return content.message(role, message, rest, joins=True, lasting=lasting)
        blocks = _standing(message["content"])
        uses = [str(block.get("id")) for block in blocks if block["type"] in _SERVER_USES]
        answered = [str(block["tool_use_id"]) for block in blocks if block.get("tool_use_id")]
        callers, open_uses = map(_caller, blocks), tuple(id for id in uses if id not in answered)
        return content.message(
            *(role, message, rest),
            joins=True,
            continues=any(id not in (None, *uses) for id in (*answered, *callers)),
            open_uses=open_uses,
            closed_uses=tuple(answered),
            awaits_server=bool(open_uses)
            or any(block["type"] == "tool_use" and _caller(block) for block in blocks),
        )

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def media_part(self, media: Media) -> Json | None:
        kind = {"image": "image", "pdf": "document"}.get(media.kind)
        if kind and public_url(media):
            return {"type": kind, "source": {"type": "url", "url": media.url}}
        if kind and media.data and (media.kind == "pdf" or media.mime in PICTURE_TYPES):
            mime = media.mime or "application/pdf"
            return {"type": kind, "source": {"type": "base64", "media_type": mime, "data": base64_of(media)}}
        return None

    def reply_messages(self, text: str, calls: Sequence[Call]) -> list[Json]:
        uses = [
            {"type": "tool_use", "id": c.id, "name": c.name, "input": c.parsed_arguments()} for c in calls
        ]
        return [{"role": "assistant", "content": _blocks_of(text) + uses}]

    def text_message(self, role: Role, text: str) -> Json:
        return {"role": role, "content": [{"type": "text", "text": text}]}

    def result_message(self, call: Call, content: Any, is_error: bool) -> Json:
        shaped = result_content(content, _RESULT_BLOCKS)
        block = {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": shaped,
            **repeated(call, "toolset_name"),
        }
        return {"role": "user", "content": [block | {"is_error": True} if is_error else block]}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        return {"name": name, "description": description, "input_schema": parameters}

    def show(self, message: Json) -> Json:
        if message.get("output_config") and not message.get("content"):
            return message
        return message | {"content": _blocks_of(message["content"]) or [_EMPTY_BLOCK]}

    def show_reply(self, reply: Replayed, server: Server) -> list[Json]:
        calls, shown = iter(reply.calls), list[Json]()
        for message in reply.messages:
            blocks = []
            for block in _blocks_of(_standing(message.wire["content"])):
                if block["type"] == "tool_use":
                    block = block | {"id": (call := next(calls)).id, "name": call.name}
                if not (reply.stripped and block["type"] in _THINKING):
                    blocks.append(_uncited(block) if reply.uncited else block)
            if shown:  # results must directly follow the message with the calls
                shown[0]["content"] += blocks
            elif blocks:
                # A whole response is often appended as it came.
                wire = {"role": "assistant"} if message.wire.get("type") == "message" else message.wire
                shown.append(wire | {"content": blocks})
        if shown and all(block["type"] in _THINKING for block in shown[0]["content"]):
            shown[0]["content"].append(_EMPTY_BLOCK)  # a reply may not end on thinking
        return shown

    def show_results(self, answers: Sequence[Answered], server: Server) -> list[Json]:
        blocks = []
        for answer in answers:
            block = (answer.block or {"type": "tool_result"}) | {"tool_use_id": answer.wire_id}
            block |= repeated(answer.call, "toolset_name")
            if answer.text is not None:
                block["content"] = answer.text
            elif isinstance(block.get("content"), list):
                block["content"] = _known_tools(_blocks_of(block["content"]), server.tools)
            if block.get("is_error") and not block.get("content"):
                block["content"] = [_EMPTY_BLOCK]
            blocks.append(block)
        return [{"role": "user", "content": blocks}]

    def join(self, results: Json, rest: Json) -> Json:
        return rest | {"content": results["content"] + _blocks_of(rest["content"])}

    def without_uses(self, message: Json, ids: Collection[str]) -> Json:
        def freed(block: Json) -> Json:
            is_theirs = _caller(block) in ids
            return {key: value for key, value in block.items() if key != "caller"} if is_theirs else block

        kept = [freed(block) for block in message["content"] if block.get("id") not in ids]
        return message | {"content": kept + [_EMPTY_BLOCK] * all(b["type"] in _THINKING for b in kept)}

    def must_lead(self, message: Message) -> bool:
        blocks = objects(message.wire["content"]) if message.other else ()
        return any(block["type"] == "compaction" and block.get("signature") for block in blocks)

    def opens_itself(self, message: Json) -> bool:
        return bool(message["content"][0].get("type") == "compaction")

    def required_output(self, options: Json, reserve: int) -> int:
        thinking = figure(options, "thinking", "budget_tokens")
        fits_unstreamed = thinking + _LEAST_THINKING <= self.unstreamed_output
        return min(reserve + thinking, self.unstreamed_output) if fits_unstreamed else reserve + thinking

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
                while position and not _takes_a_marker(messages[position]):
                    position -= 1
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
        kinds = [block.get("type") for block in objects(message["content"])]
        report = read_usage(response.get("usage"), any(kind in _SERVER_USES for kind in kinds))
        container = next((str(item.get("id")) for item in objects([response.get("container")])), None)
        in_a_call = kinds[-1:] == ["tool_use"] and not response.get(CALL_DROPPED)
        return Response([message], stop, report, _ENDINGS.get(str(stop), "complete"), in_a_call, container)

    def accumulator(self) -> Accumulator:
        return AnthropicAccumulator()


def _takes_a_marker(message: Json) -> bool:
    return bool(message.get("content")) and not message.get("clear_at")


def _mark_last(blocks: list[Json], marker: Json) -> None:
    for position in reversed(range(len(blocks))):
        if blocks[position].get("type") not in _UNMARKABLE and not blocks[position].get("defer_loading"):
            blocks[position] = {**blocks[position], "cache_control": dict(marker)}
            return
