"""OpenAI Responses. A message here is one item, and a reply is a run of them."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from ebbtide_actors.model.message import Call, Json, Media, Message, Role

from ..providers.catalog import Traits
from .base import Accumulator, Answered, Ending, Parts, Replayed, Response, Sdk, Server
from .fields import (
    Block,
    Content,
    as_json,
    extras,
    fields,
    flagged,
    inclusive_report,
    need,
    need_name,
    need_role,
    objects,
    refuse_error,
    repeated,
    result_content,
)
from .normalize import Malformed, plain
from .openai_common import (
    BY_API_KEY,
    ROLES,
    OpenAIFormat,
    address_of,
    as_parts,
    common_params,
    mark_opening,
    read_part,
    system_of,
)

# Each kind of call that the client answers: the field with its arguments, and the type of its output.
_CALLS = {
    "function_call": ("arguments", "function_call_output"),
    "custom_tool_call": ("input", "custom_tool_call_output"),
    "computer_call": ("action", "computer_call_output"),
    "local_shell_call": ("action", "local_shell_call_output"),
    "shell_call": ("action", "shell_call_output"),
    "apply_patch_call": ("operation", "apply_patch_call_output"),
    "tool_search_call": ("arguments", "tool_search_output"),
    "video_read_call": ("", "video_read_call_output"),
}
_NAMED = ("function_call", "custom_tool_call")
_OUTPUTS = {output for _, output in _CALLS.values()}
_RESULT_PARTS = (
    ("input_text", Block({"text": str}, ())),
    *(("input_image", Block({key: str})) for key in ("image_url", "file_id")),
    *(("input_file", Block({key: str})) for key in ("file_data", "file_id", "file_url")),
    ("input_audio", Block({"input_audio": Block({"data": str})})),
)
_SHELL_OUTPUT = Block({"stdout": str, "stderr": str, "outcome": dict})
_RIGID = ("computer_call_output", "tool_search_output")
_LASTING = ("additional_tools", "configuration_update", "tool_search_output", "compaction")
_FROM_CLIENT = ("additional_tools", "configuration_update", "mcp_approval_response", "compaction_trigger")
_OPTIONAL_ID = ("message", *_NAMED, "shell_call", "apply_patch_call", "tool_search_call")
# These need their ids, and so their reasoning. The server drops reasoning that an edit has voided by itself.
_BOUND = ("program", "program_output", "mcp_approval_request", "computer_call", "video_read_call")
_FOLLOWERS = ("program_output", "mcp_approval_response")  # of an item in an earlier reply
_BILLED = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")
_ENDINGS: dict[str, Ending] = {"content_filter": "refused"}
_NEEDS_NO_REASONING = (*_OUTPUTS, "compaction", "mcp_list_tools")


def _read_output(item: Json) -> Content:
    content, output = Content(), item.get("output")
    if item["type"] in ("function_call_output", "custom_tool_call_output") or isinstance(output, str):
        return content.read(item, "output", read_part)
    if item["type"] == "computer_call_output":
        read_part(content, need(item, "output", dict))
    else:
        content.add_unknown(item.get("tools", output))
    return content


class OpenAIResponses(OpenAIFormat):
    name = "openai-responses"
    sdk = Sdk(
        "openai.AsyncOpenAI",
        "responses",
        "/responses",
        "openai.types.responses.ResponseStreamEvent",
        options=BY_API_KEY,
    )
    messages_key = "input"
    takes_bare_text = True
    output_keys = ("max_output_tokens",)
    owned_keys = ("model", "input", "instructions", "tools", "previous_response_id", "conversation")
    cache_keys = ("parallel_tool_calls", "text", "reasoning")
    shaping_keys = ("background",)
    usual_model = "gpt-5"
    own_types = ("input_text", "output_text", "input_image", "input_file")
    call_id_pattern = r"[\s\S]{1,64}"

    def parse(self, message: Json) -> Message:
        role: Role
        kind, content = need(message, "type", str) if "type" in message else "message", Content()
        hosted_search = kind.startswith("tool_search") and not message.get("call_id")
        by_client = message.get("execution") != "server" and not hosted_search
        if kind == "message":
            role = need_role(message, ROLES)
            return content.read(message, "content", read_part).message(role, message, message, joins=True)
        if kind in _OUTPUTS and by_client:
            key = "id" if kind == "local_shell_call_output" and "call_id" not in message else "call_id"
            result = _read_output(message).result(need_name(message, key), message, rigid=kind in _RIGID)
            return Message("user", message, None, results=(result,), lasting=kind in _LASTING)
        if kind in _CALLS and by_client:
            named, key = kind in _NAMED, _CALLS[kind][0]
            action = None if named else message.get(key) or message.get("actions") or {}
            if not key:  # its arguments are its own fields
                action = {k: v for k, v in message.items() if k not in ("id", "call_id", "type", "status")}
            arguments = need(message, key, str) if named else as_json(action)
            name = need_name(message, "name") if named else kind.removesuffix("_call")
            content.calls.append(
                Call(
                    need_name(message, "call_id"),
                    name,
                    arguments,
                    kind,
                    extras=extras(message, "caller", "namespace"),
                )
            )
        elif kind == "reasoning":
            parts = objects(message.get("content")) + objects(message.get("summary"))
            text = "\n".join(str(part.get("text", "")) for part in parts)
            content.add_thought(text, message.get("encrypted_content"))
        elif kind == "image_generation_call":
            content.add_media(f"image/{message.get('output_format') or 'png'}", message.get("result"))
        elif kind in (*_LASTING, "compaction_trigger", "mcp_list_tools", "item_reference"):
            content.add_private(message)
        else:
            content.add_unknown(message)
        by_program = any(caller.get("type") == "program" for caller in objects([message.get("caller")]))
        follows = kind in _FOLLOWERS or by_program or bool(message.get("approval_request_id"))
        role = "system" if kind in _FROM_CLIENT else "assistant"
        joins = role == "assistant"
        return content.message(
            role, message, message, joins=joins, lasting=kind in _LASTING, continues=follows
        )

    def text_message(self, role: Role, text: str) -> Json:
        if role == "assistant":  # some servers take a reply in no shorter form
            said = {"type": "output_text", "text": text, "annotations": []}
            return {"type": "message", "role": role, "content": [said]}
        return {"role": "developer" if role == "system" else role, "content": text}

    def text_part(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def media_part(self, media: Media) -> Json | None:
        if not (address := address_of(media)) or media.kind not in ("image", "pdf"):
            return None
        if media.kind == "image":
            return {"type": "input_image", "image_url": address, "detail": "auto"}
        source = {"filename": "document.pdf", "file_data": address} if media.data else {"file_url": address}
        return {"type": "input_file", **source}

    def reply_messages(self, text: str, calls: Sequence[Call]) -> list[Json]:
        made = [
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
            for call in calls
        ]
        return [self.text_message("assistant", text)] * bool(text) + made

    def result_message(self, call: Call, content: Any, is_error: bool) -> Json:
        if call.kind not in _CALLS:  # another format's
            call = structs.replace(call, kind="function_call", extras="")
        item: Json = {
            "type": _CALLS[call.kind][1],
            "id" if call.kind == "local_shell_call" else "call_id": call.id,
        }
        item |= repeated(call, "caller")
        if call.kind == "video_read_call":
            return item | {"execution": "client", "status": "completed", "output": content}
        if call.kind == "tool_search_call":
            return item | {"execution": "client", "tools": content if isinstance(content, list) else []}
        from_shell = isinstance(content, list) and content and all(map(_SHELL_OUTPUT.fits, content))
        if call.kind == "computer_call" or (call.kind == "shell_call" and from_shell):
            return item | {"output": content}
        shaped = result_content(content, _RESULT_PARTS if call.kind in _NAMED else ())
        if call.kind == "shell_call":
            outcome = {"type": "exit", "exit_code": int(is_error)}
            return item | {"output": [{"stdout": shaped, "stderr": "", "outcome": outcome}]}
        if call.kind == "apply_patch_call":
            item["status"] = "failed" if is_error else "completed"
        return item | {"output": flagged(shaped, is_error, "input_text")}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", **function, "strict": False}

    def show_reply(self, reply: Replayed, server: Server) -> list[Json]:
        calls = iter(reply.calls)
        shown: list[Json] = []
        stripped = reply.stripped and not any(
            m.wire.get("type") in _BOUND or m.continues for m in reply.messages
        )
        for message in reply.messages:
            item = {key: value for key, value in message.wire.items() if key != "created_by"}
            if message.calls:
                item["call_id"] = (call := next(calls)).id
                if call.kind in _NAMED:
                    item |= {"name": call.name, _CALLS[call.kind][0]: call.arguments}
            elif "type" not in item and server.demands.alternating_roles:
                item = self.text_message("assistant", message.text)
            kind = item.get("type", "message")
            if not stripped or kind in _NEEDS_NO_REASONING:
                shown.append(item)
            elif kind in _OPTIONAL_ID or message.calls:  # an id would ask for the reasoning that is gone
                shown.append({key: value for key, value in item.items() if key != "id"})
            elif kind != "reasoning":
                shown.append(self.text_message("assistant", message.other or f"[{kind}]"))
        while shown and shown[-1].get("type") == "reasoning":  # refused without the item that it led to
            shown.pop()
        return shown

    def signs(self, item: Json) -> bool:
        return ("role" not in item and not item.keys().isdisjoint(("call_id", "summary"))) or super().signs(
            item
        )

    def can_show(self, answer: Answered) -> bool:
        return answer.text is None or answer.call.kind != "computer_call"

    def show_results(self, answers: Sequence[Answered], server: Server) -> list[Json]:
        shown = []
        for answer in answers:
            item = answer.block or {}
            if answer.text is not None:
                stand_in = self.result_message(answer.call, answer.text, False)
                item = stand_in | {
                    key: value for key, value in item.items() if key not in ("output", "tools")
                }
            item = {key: value for key, value in item.items() if key != "created_by"}
            item |= repeated(answer.call, "caller")
            shown.append(item | {"call_id" if "call_id" in item else "id": answer.wire_id})
        return shown

    def summary_options(self, options: Json, max_tokens: int, traits: Traits) -> Json:
        options = super().summary_options(options, max_tokens, traits)
        if isinstance(text := options.get("text"), dict):
            options["text"] = {key: value for key, value in text.items() if key != "format"}
        return options

    def fields(self, parts: Parts) -> Json:
        params, items, opening = common_params(parts), parts.messages, parts.opening
        # `instructions` takes no breakpoint, and from GPT-6.2 it goes after the input, uncached.
        system, is_late = (
            parts.system and system_of(parts),
            parts.traits.family == "gpt" and parts.traits.version >= 6.2,
        )
        if system and (parts.traits.breakpoints or is_late or not isinstance(system, str)):
            items.insert(0, {"role": "developer", "content": as_parts(system, "input_text")})
            opening += 1
        elif system or parts.traits.provider.name == "codex":
            params["instructions"] = system or ""
        mark_opening(items, opening, parts, "input_text")
        return params

    def read_response(self, response: Json) -> Response:
        refuse_error(response)
        items, status = need(response, "output", list), response.get("status")
        if status in ("queued", "in_progress", "failed"):
            raise Malformed(".status", f"the response is {status}, so there is no reply to record")
        report = inclusive_report(response.get("usage"), "input_tokens", "output_tokens")
        kinds = {str(item.get("type")) for item in items if isinstance(item, dict)}
        if report and any(kind.endswith("_call") and kind not in _CALLS for kind in kinds):
            report = structs.replace(
                report, occupancy=0, has_extras=not kinds.isdisjoint(_BILLED)
            )  # a sum over the server's rounds
        if status != "incomplete":
            return Response(items, status, report)
        cut = [item for item in objects(items) if "call_id" in item and item.get("status") == "incomplete"]
        whole = [item for item in items if item not in cut]
        details = response.get("incomplete_details")
        reason = (isinstance(details, dict) and details.get("reason")) or status
        return Response(whole, reason, report, _ENDINGS.get(str(reason), "cut"))

    def accumulator(self) -> Accumulator:
        return ResponsesAccumulator()


class ResponsesAccumulator(Accumulator):
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._items: dict[int, Json] = {}
        self._response: Json | None = None

    def feed(self, event: Any) -> None:
        found = fields(event)
        kind = found.get("type")
        if kind == "response.output_text.delta":
            self._pieces.append(found["delta"])
        elif kind == "response.output_item.done":
            self._items[found.get("output_index", len(self._items))] = plain(found["item"], "event")
        elif kind in ("response.completed", "response.incomplete"):
            self._response = plain(found["response"], "event")
        elif kind in ("error", "response.failed"):
            body = plain(event, "event")
            self.error = {"error": body["response"].get("error")} if "response" in body else body

    def whole(self) -> Json | None:
        if self._response is None or self._response.get("output"):
            return self._response
        return self._response | {"output": [self._items[index] for index in sorted(self._items)]}  # Codex

    def text(self) -> str:
        return "".join(self._pieces)
