"""OpenAI Chat Completions, and the many providers that speak it."""

from collections.abc import Sequence
from typing import Any

from ebbtide_actors.model.message import Call, Json, Message, Role

from ..providers.catalog import Traits
from .base import Accumulator, Answered, Parts, Response
from .fields import (
    Block,
    Content,
    as_json,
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
from .openai_common import ROLES, OpenAIFormat, as_parts, common_params, mark_opening, read_part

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
    output_keys = ("max_completion_tokens", "max_tokens")
    owned_keys = ("model", "messages", "tools")
    cache_keys = ("parallel_tool_calls", "response_format", "reasoning_effort", "verbosity")
    shaping_keys = ("response_format", "stop", "n", "prediction", "stream_options")
    usual_model = "gpt-4o"
    own_types = ("image_url", "file")
    templated = True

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
            content.add_unknown(unknown)
        return content.message(role, message, message)

    def text_message(self, role: Role, text: str) -> Json:
        return {"role": role, "content": text}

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

    def show_reply(
        self, messages: Sequence[Message], ids: Sequence[str], stripped: bool, traits: Traits
    ) -> list[Json]:
        (message,) = messages
        shown = {
            key: value
            for key, value in message.wire.items()
            if (value or key not in _VOID_IF_EMPTY) and not (stripped and key in _REASONING)
        }
        for key in _REPORTS:
            shown.pop(key, None)
        if isinstance(shown.get("audio"), dict):  # the provider holds the sound
            shown["audio"] = {"id": shown["audio"].get("id")}
        if shown.get("content") == []:
            shown["content"] = None
        if not message.calls:
            says_something = any(shown.get(key) for key in ("content", "refusal", "audio", "function_call"))
            return [shown] if says_something else []
        shown["tool_calls"] = [wire | {"id": id_} for wire, id_ in zip(shown["tool_calls"], ids, strict=True)]
        for wire, call in zip(shown["tool_calls"], message.calls, strict=True):
            if stripped:
                wire.pop(_SIGNATURE, None)
            broken = traits.provider.parses_arguments and call.kind == "function"
            if broken and (not call.arguments or call.parsed_arguments() is call.arguments):
                repaired = as_json({"invalid_json": call.arguments} if call.arguments else {})
                wire["function"] = wire["function"] | {"arguments": repaired}
            elif call.kind == "function":
                wire["function"] = wire["function"] | {"arguments": call.arguments}
        if shown.get("reasoning_content") in traits.provider.refused_reasoning:
            shown["reasoning_content"] = " "
        return [shown]

    def show_results(self, answers: Sequence[Answered]) -> list[Json]:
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
            system = as_parts(parts.system, "text") if parts.traits.breakpoints else parts.system
            if parts.traits.one_system and not isinstance(system, str):
                system = "\n\n".join(block.get("text", "") for block in system)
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
        return Response([message], stop, report, "cut" if stop in ("length", "content_filter") else "whole")

    def accumulator(self) -> Accumulator:
        return ChatAccumulator()
