"""OpenAI Chat Completions, and the many providers that speak it."""

from collections.abc import Sequence
from typing import Any

from ebbtide_actors.model.message import Call, Json, Media, Message, Role

from ..providers.catalog import Traits
from .base import STAND_IN_SIGNATURE, Accumulator, Answered, Ending, Parts, Replayed, Response, Sdk, Server
from .fields import (
    Block,
    Content,
    as_json,
    base64_of,
    each,
    flagged,
    inclusive_report,
    need,
    need_name,
    need_role,
    objects,
    refuse_error,
    result_content,
    within,
)
from .normalize import Malformed
from .openai_chat_stream import ChatAccumulator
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

_ROLES: dict[str, Role] = ROLES | {"tool": "user", "function": "user"}
_SIGNATURE = "extra_content"  # where Gemini puts it, on a call or a message
_REASONING = ("reasoning_content", "reasoning", "reasoning_details", "thought_signature", _SIGNATURE)
_REPORTS = ("executed_tools", "channel")  # Groq's account of a reply, which no request has a place for
_READ = frozenset(
    ("role", "content", "tool_calls", "refusal", "annotations", "audio", *_REASONING, *_REPORTS)
)
_RESULT_PARTS = (
    ("text", Block({"text": str}, ())),
    ("image_url", Block({"image_url": Block({"url": str})})),
    *(("file", Block({"file": Block({key: str})})) for key in ("file_data", "file_id")),
    ("input_audio", Block({"input_audio": Block({"data": str})})),
)
_SOUNDS = {"audio/wav": "wav", "audio/mp3": "mp3", "audio/mpeg": "mp3"}
_ENDINGS: dict[str, Ending] = {"length": "cut", "content_filter": "refused"}
_VOID_IF_EMPTY = ("tool_calls", "function_call", "audio")


def _arguments(function: Json, key: str) -> str:
    """Some gateways leave empty arguments out, and Mistral and local servers may give an object."""
    given = function.get(key)
    return as_json(given or {}) if isinstance(given, dict | None) else need(function, key, str)


def _read_call(call: Json) -> Call:
    kind, key = ("custom", "input") if call.get("type") == "custom" else ("function", "arguments")
    name, arguments = within(call, kind, lambda inner: (need_name(inner, "name"), _arguments(inner, key)))
    anonymous = call.get("id") in (None, "")
    return Call("" if anonymous else need_name(call, "id"), name, arguments, kind, anonymous)


class OpenAIChat(OpenAIFormat):
    name = "openai-chat"
    sdk = Sdk(
        "openai.AsyncOpenAI",
        "chat.completions",
        "/chat/completions",
        "openai.types.chat.ChatCompletionChunk",
        options=BY_API_KEY,
    )
    output_keys = ("max_completion_tokens", "max_tokens")
    owned_keys = ("model", "messages", "tools")
    cache_keys = ("parallel_tool_calls", "response_format", "reasoning_effort", "verbosity")
    shaping_keys = ("response_format", "stop", "n", "prediction", "stream_options")
    usual_model = "gpt-4o"
    own_types = ("image_url", "file")
    takes_media_in_results = False

    def parse(self, message: Json) -> Message:
        role, content = need_role(message, _ROLES), Content()
        if message.get("content") is not None or role != "assistant":
            content.read(message, "content", read_part)
        if message["role"] == "tool":
            result = content.result(need_name(message, "tool_call_id"), message)
            return Message(role, message, None, results=(result,))
        if role != "assistant" and message["content"] == []:
            raise Malformed(".content", "must not be empty")
        if role == "assistant":
            if not any(
                key in message
                for key in ("content", "tool_calls", "refusal", "audio", "function_call", *_REASONING)
            ):
                raise Malformed(".content", "is missing")
            if message.get("tool_calls") is not None:
                each(message, "tool_calls", lambda call: content.calls.append(_read_call(call)))
            if isinstance(message.get("refusal"), str):
                content.texts.append(message["refusal"])
            if isinstance(audio := message.get("audio"), dict) and not message.get("content"):
                content.texts.append(str(audio.get("transcript") or ""))
            for call in message.get("tool_calls") or ():
                if call.get(_SIGNATURE):
                    content.add_thought("", as_json(call[_SIGNATURE]))
            if any(message.get(key) for key in _REASONING):
                details = objects(message.get("reasoning_details"))
                told = "".join(str(item.get("text") or item.get("summary") or "") for item in details)
                sealed = "".join(str(item.get("data") or "") for item in details)
                content.add_thought(
                    message.get("reasoning_content") or message.get("reasoning") or told, sealed
                )
        elif message.get("tool_calls"):
            raise Malformed(".tool_calls", "belongs in an assistant message")
        if unknown := {key: value for key, value in message.items() if key not in _READ and value}:
            content.add_private(unknown)
        return content.message(role, message, message)

    def text_message(self, role: Role, text: str) -> Json:
        return {"role": role, "content": text}

    def text_part(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def media_part(self, media: Media) -> Json | None:
        address, sound = address_of(media), _SOUNDS.get(media.mime)
        if media.kind == "image" and address:
            return {"type": "image_url", "image_url": {"url": address}}
        if media.kind == "pdf" and media.data:
            return {"type": "file", "file": {"filename": "document.pdf", "file_data": address}}
        if sound and media.data:
            return {"type": "input_audio", "input_audio": {"data": base64_of(media), "format": sound}}
        return None

    def reply_messages(self, text: str, calls: Sequence[Call]) -> list[Json]:
        made = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
        return [{"role": "assistant", "content": text or None, **({"tool_calls": made} if made else {})}]

    def demands(self, traits: Traits) -> Json:
        return {"call_id_pattern": r"[\s\S]{1,40}"} if traits.provider.name in ("openai", "azure") else {}

    def beside(self, tools: Sequence[Json], ours: Json) -> Json:
        """The SDK's `parse` refuses any function that is not strict."""
        functions = objects([tool.get("function") for tool in tools])
        if not functions or not all(function.get("strict") for function in functions):
            return ours
        function, schema = ours["function"], ours["function"]["parameters"]
        fields = {
            name: field if name in schema["required"] else field | {"type": [field["type"], "null"]}
            for name, field in schema["properties"].items()
        }
        closed = schema | {"properties": fields, "required": list(fields), "additionalProperties": False}
        return ours | {"function": function | {"parameters": closed, "strict": True}}

    def result_message(self, call: Call, content: Any, is_error: bool) -> Json:
        shaped = result_content(content, _RESULT_PARTS)
        if isinstance(shaped, list) and any(part["type"] != "text" for part in shaped):
            raise Malformed(
                "", "a tool result in the openai-chat format takes only text; append media as a user message"
            )
        return {"role": "tool", "tool_call_id": call.id, "content": flagged(shaped, is_error, "text")}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        return {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": parameters},
        }

    def show_reply(self, reply: Replayed, server: Server) -> list[Json]:
        (message,), stripped = reply.messages, reply.stripped
        shown = {
            key: value
            for key, value in message.wire.items()
            if (value or key not in _VOID_IF_EMPTY) and not (stripped and key in _REASONING)
        }
        for key in _REPORTS if server.demands.takes_reasoning_field else (*_REPORTS, "reasoning_content"):
            shown.pop(key, None)
        if isinstance(shown.get("audio"), dict):  # the provider holds the sound
            shown["audio"] = {"id": shown["audio"].get("id")}
        if stripped and isinstance(shown.get("content"), list):
            shown["content"] = [part for part in shown["content"] if part["type"] != "thinking"]
        if shown.get("content") == []:
            shown["content"] = None
        if not message.calls:
            says_something = any(shown.get(key) for key in ("content", "refusal", "audio", "function_call"))
            return [shown] if says_something else []
        pairs = zip(shown["tool_calls"], reply.calls, strict=True)
        shown["tool_calls"] = calls = [wire | {"id": call.id} for wire, call in pairs]
        for wire, call in zip(calls, reply.calls, strict=True):
            if stripped:
                wire.pop(_SIGNATURE, None)
            key = "arguments" if call.kind == "function" else "input"
            wire[call.kind] = wire[call.kind] | {"name": call.name, key: call.arguments}
        if server.traits.signs_calls and not calls[0].get(_SIGNATURE):
            calls[0][_SIGNATURE] = {"google": {"thought_signature": STAND_IN_SIGNATURE}}
        lacking = (None,) if server.demands.takes_empty_reasoning else (None, "")
        if server.demands.needs_reasoning_field and shown.get("reasoning_content") in lacking:
            shown["reasoning_content"] = " "
        return [shown]

    def show_results(self, answers: Sequence[Answered], server: Server) -> list[Json]:
        shown = []
        for answer in answers:
            message = answer.block or {"role": "tool"}
            content = (message["content"] or "") if answer.text is None else answer.text
            shown.append(message | {"tool_call_id": answer.wire_id, "content": content})
        return shown

    def signs(self, item: Json) -> bool:
        return bool(
            item.get("role") == "tool" or item.get("tool_calls") or "function" in item or super().signs(item)
        )

    def summary_options(self, options: Json, max_tokens: int, traits: Traits) -> Json:
        options = super().summary_options(options, max_tokens, traits)
        if traits.family != "gpt" and self.output_keys[0] in options:  # others know only the older name
            options["max_tokens"] = options.pop(self.output_keys[0])
        return options

    def fields(self, parts: Parts) -> Json:
        messages, opening = parts.messages, parts.opening
        if parts.system:
            system = as_parts(system_of(parts), "text") if parts.traits.breakpoints else system_of(parts)
            messages.insert(0, {"role": "system", "content": system})
            opening += 1
        mark_opening(messages, opening, parts, "text")
        params = common_params(parts)
        if params.get("stream"):
            params["stream_options"] = {"include_usage": True, **(params.get("stream_options") or {})}
        else:
            params.pop("stream_options", None)
        return params

    def read_response(self, response: Json) -> Response:
        refuse_error(response)
        choices = need(response, "choices", list)
        if not choices or not isinstance(choices[0], dict) or not isinstance(choices[0].get("message"), dict):
            raise Malformed(".choices[0].message", "is missing")
        message, stop = choices[0]["message"], choices[0].get("finish_reason")
        if stop == "error":  # a gateway's upstream failed after the headers had gone out
            raise Malformed(".choices[0].finish_reason", "this is a provider's error, not a reply")
        message.pop("parsed", None)
        if message.get("role") is None:
            message["role"] = "assistant"
        if "tool_calls" not in message:
            message.setdefault("content", None)
        usage = response.get("usage")
        if isinstance(usage, dict) and "timings" in response:  # llama.cpp
            usage = usage | {"timings": response["timings"]}
        report = inclusive_report(usage, "prompt_tokens", "completion_tokens")
        ending = "refused" if message.get("refusal") else _ENDINGS.get(str(stop), "complete")
        return Response([message], stop, report, ending)

    def accumulator(self) -> Accumulator:
        return ChatAccumulator()
