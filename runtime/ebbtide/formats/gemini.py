"""Gemini's generateContent."""

import mimetypes
from collections.abc import Mapping, Sequence
from types import GenericAlias
from typing import Any, cast

from msgspec import structs

from ebbtide_actors.model.message import Call, Json, Media, Message, Role

from .base import (
    EMPTY,
    STAND_IN_SIGNATURE,
    Accumulator,
    Answered,
    Ending,
    Format,
    Parts,
    Replayed,
    Response,
    Sdk,
    Server,
)
from .fields import (
    Content,
    as_json,
    base64_of,
    each,
    need,
    need_name,
    need_role,
    objects,
    refuse_error,
    within,
)
from .gemini_keys import CALL, RESPONSE, SIGNATURE, camel_key, key_in, snaked
from .gemini_stream import GeminiAccumulator, read_usage
from .normalize import Malformed

_ROLES: dict[str, Role] = {"user": "user", "model": "assistant", "tool": "user", "function": "user"}
_MEDIA = ("inlineData", "inline_data", "fileData", "file_data")
_DECLARATIONS = ("functionDeclarations", "function_declarations")
_OUTSIDE_GENERATION = (
    *("system_instruction", "tools", "tool_config", "safety_settings", "labels", "cached_content"),
    *("service_tier", "continuation_token", "store", "cache_control", "model_armor_config"),
)
_RESPONSE_SHAPES = ("response_mime_type", "response_schema", "response_json_schema")
_SDK_LOOPS = ("automatic_function_calling", "automatic_continuation")
_ENDINGS: dict[str, Ending] = {"STOP": "complete", "MAX_TOKENS": "cut"}
_ENDINGS |= dict.fromkeys(("MALFORMED_FUNCTION_CALL", "UNEXPECTED_TOOL_CALL"), "invalid-call")


def _merged(base: Any, extra: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(extra, dict)):
        return extra
    spellings = {key: camel_key(key) if camel_key(key) in base else key for key in extra}
    return base | {name: _merged(base.get(name), extra[key]) for key, name in spellings.items()}


def _read_part(content: Content, part: Json) -> None:
    if signature := key_in(part, SIGNATURE):
        content.add_thought("", part[signature])
    if key := key_in(part, CALL):
        within(part, key, lambda call: _read_call(content, call))
    elif key := key_in(part, RESPONSE):
        within(part, key, lambda response: _read_result(content, part, response))
    elif part.get("text") is not None:
        (content.add_thought if part.get("thought") else content.texts.append)(need(part, "text", str))
    elif key := key_in(part, _MEDIA):
        blob = snaked(need(part, key, dict))
        content.add_media(
            str(blob.get("mime_type")),
            blob.get("data") or blob.get("file_uri"),
            snaked(part).get("media_resolution"),
        )
    elif unknown := {key: value for key, value in part.items() if key not in SIGNATURE and value is not None}:
        content.add_unknown(unknown)


def _read_call(content: Content, call: Json) -> None:
    arguments = as_json(need(call, "args", dict) if call.get("args") is not None else {})
    identity = need_name(call, "id") if call.get("id") else ""
    content.calls.append(Call(identity, need_name(call, "name"), arguments, anonymous=not identity))


def _read_result(content: Content, part: Json, response: Json) -> None:
    inner, body = Content(), need(response, "response", dict) if response.get("response") is not None else {}
    values = list(body.values())
    inner.texts.append(values[0] if len(values) == 1 and isinstance(values[0], str) else as_json(body))
    if response.get("parts"):
        each(response, "parts", lambda attached: _read_part(inner, attached))
    identity = need_name(response, "id") if response.get("id") else ""
    content.results.append(
        inner.result(identity, part, bool(body.get("error")), name=need_name(response, "name"))
    )


def _filled(parts: list[Json]) -> list[Json]:
    """A part that holds nothing, or only a signature, is refused."""
    return [part for part in parts if _is_said(part)]


def _is_said(part: Json) -> bool:
    if key_in(part, SIGNATURE) and part.get("text") is not None:
        return True
    return any(value not in (None, "") for key, value in part.items() if key not in (*SIGNATURE, "thought"))


def _is_media(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get(key_in(item, _MEDIA) or ""), dict)


class Gemini(Format):
    name = "gemini"
    sdk = Sdk("google.genai.Client().aio", "models")
    messages_key = "contents"
    output_keys = ("max_output_tokens",)
    owned_keys = ("model", "contents", "system_instruction", "tools")
    cache_keys = ("tool_config",)
    shaping_keys = (*_RESPONSE_SHAPES, "stop_sequences", "tool_config")
    transport_keys = ("http_options", "should_return_http_response", *_SDK_LOOPS)
    usual_model = "gemini-2.5-pro"
    implied_type = "part"
    parts_key = "parts"
    user_first = pairs_by_name = True

    def parse(self, message: Json) -> Message:
        role, content = need_role(message, _ROLES) if message.get("role") else "user", Content()
        each(message, "parts", lambda part: _read_part(content, part))
        if role == "user" and not message["parts"]:
            raise Malformed(".parts", "must not be empty")
        if (content.calls and role != "assistant") or (content.results and role != "user"):
            raise Malformed(
                ".parts", "functionCall belongs in a model message, and functionResponse in a user message"
            )
        rest: Json | None = message
        if content.results:
            others = [part for part in message["parts"] if not key_in(part, RESPONSE)]
            rest = message | {"parts": others} if others else None
        return content.message(role, message, rest, joins=True)

    def text_message(self, role: Role, text: str) -> Json:
        return {"role": "model" if role == "assistant" else "user", "parts": [{"text": text}]}

    def text_part(self, text: str) -> Json:
        return {"text": text}

    def media_part(self, media: Media) -> Json | None:
        mime = media.mime or {"pdf": "application/pdf"}.get(media.kind) or mimetypes.guess_type(media.url)[0]
        if mime and media.data:
            return {"inlineData": {"mimeType": mime, "data": base64_of(media)}}
        return {"fileData": {"mimeType": mime, "fileUri": media.url}} if mime and media.url else None

    def reply_messages(self, text: str, calls: Sequence[Call]) -> list[Json]:
        made = [{CALL[0]: {"id": c.id, "name": c.name, "args": c.parsed_arguments()}} for c in calls]
        return [{"role": "model", "parts": [self.text_part(text)] * bool(text) + made}]

    def result_message(self, call: Call, content: Any, is_error: bool) -> Json:
        parts = content if isinstance(content, list) else [content]
        texts = [part["text"] for part in objects(parts) if list(part) == ["text"]]
        media = [part for part in parts if _is_media(part)]
        attached = {"parts": media} if media and len(media) + len(texts) == len(parts) else {}
        content = "\n".join(map(str, texts)) if attached else content
        body = (
            {"error": content} if is_error else content if isinstance(content, dict) else {"output": content}
        )
        response = {"id": call.id, "name": call.name, "response": body, **attached}
        return {"role": "user", "parts": [{"functionResponse": response}]}

    def tool(self, name: str, description: str, parameters: Json) -> Json:
        declaration = {"name": name, "description": description, "parametersJsonSchema": parameters}
        return {"functionDeclarations": [declaration]}

    def tool_names(self, tool: Json) -> list[str]:
        key = key_in(tool, _DECLARATIONS)
        return [str(item.get("name")) for item in tool[key]] if key else [next(iter(tool), "")]

    def takes_functions(self, tools: Sequence[Json]) -> bool:
        """Built-in tools mix with functions only on some models, and only when asked to."""
        return any(key_in(tool, _DECLARATIONS) for tool in tools)

    def split_tool(self, tool: Json) -> list[Json]:
        if not (key := key_in(tool, _DECLARATIONS)):
            return [tool]
        each(tool, key, lambda declaration: need_name(declaration, "name"))
        rest = {name: value for name, value in tool.items() if name != key and value is not None}
        return [{key: [declaration]} for declaration in tool[key]] + ([rest] if rest else [])

    def gathered_tools(self, tools: list[Json]) -> list[Json]:
        """Vertex refuses functions that are spread over several tools."""
        declared = [one for tool in tools if (key := key_in(tool, _DECLARATIONS)) for one in tool[key]]
        others = [tool for tool in tools if not key_in(tool, _DECLARATIONS)]
        return [{_DECLARATIONS[0]: declared}, *others] if declared else others

    def show(self, message: Json) -> Json:
        return message | {"role": "user", "parts": _filled(message["parts"]) or [{"text": EMPTY}]}

    def show_reply(self, reply: Replayed, server: Server) -> list[Json]:
        calls, parts, messages, stripped = iter(reply.calls), list[Json](), reply.messages, reply.stripped
        signs = server.traits.signs_calls and not (stripped and server.traits.binds_reasoning)
        for part in (part for message in messages for part in message.wire["parts"]):
            if stripped:
                part = {} if part.get("thought") else {k: v for k, v in part.items() if k not in SIGNATURE}
            if key := key_in(part, CALL):
                call = next(calls)
                part = part | {
                    key: part[key] | {"name": call.name} | ({} if call.anonymous else {"id": call.id})
                }
                if signs and not key_in(part, SIGNATURE):  # a call that another model made
                    part = part | {SIGNATURE[0]: STAND_IN_SIGNATURE}
                signs = False
            parts.append(part)
        parts = _filled(parts)
        return [messages[0].wire | {"parts": parts}] if parts else []

    def show_results(self, answers: Sequence[Answered], server: Server) -> list[Json]:
        parts = []
        # Without ids, only the order pairs results with calls.
        by_order = any(answer.call.anonymous for answer in answers)
        for answer in sorted(answers, key=lambda item: item.position) if by_order else answers:
            part = answer.block or {RESPONSE[0]: {}}
            key = key_in(part, RESPONSE) or RESPONSE[0]
            response = part[key] | {"id": answer.wire_id, "name": answer.call.name}
            if answer.call.anonymous:
                del response["id"]
            if answer.text is not None:
                response.pop("parts", None)
                response["response"] = {"output": answer.text}
            elif response.get("response") is None:
                response["response"] = {}
            elif '"$ref":' in (text := as_json(response["response"])):  # it would be read as a reference
                response["response"] = {"error" if response["response"].get("error") else "output": text}
            parts.append(part | {key: response})
        return [{"role": "user", "parts": parts}]

    def join(self, results: Json, rest: Json) -> Json:
        return results | {"parts": results["parts"] + _filled(rest["parts"])}

    def check_system(self, system: Any) -> None:
        super().check_system([system] if isinstance(system, dict) else system)

    def signs(self, item: Json) -> bool:
        return "parts" in item

    def flat_options(self, options: Json) -> Json:
        flat = snaked(options)
        for nested in ("generation_config", "config"):
            flat |= snaked(flat.pop(nested, None))
        return flat

    def schemas_in(self, options: Any) -> Any:
        """The SDK takes a Pydantic class for a schema. What is stored and counted has to be JSON."""
        given = dict(options) if isinstance(options, Mapping) else {}
        for key in ("response_schema", "responseSchema"):
            if isinstance(schema := given.get(key), type | GenericAlias):
                from pydantic import TypeAdapter  # the SDK depends on it

                del given[key]
                return given | {"response_json_schema": TypeAdapter[Any](cast(Any, schema)).json_schema()}
        return options

    def fields(self, parts: Parts) -> Json:
        config = dict(parts.options)
        if parts.system:
            system = parts.system
            config["system_instruction"] = {"parts": system} if isinstance(system, list) else system
        if parts.tools:
            config["tools"] = list(parts.tools)
        return {"model": parts.model, "config": config}

    def body_fields(self, fields: Json) -> Json:
        """The model is named in the URL. Below the second level, the API reads either spelling."""
        config = {key: value for key, value in fields["config"].items() if value is not None}
        if isinstance(system := config.get("system_instruction"), str):
            config["system_instruction"] = {"parts": [{"text": system}], "role": "user"}
        elif system:
            config["system_instruction"] = system if "parts" in system else {"parts": [system]}
        body = {camel_key(key): config.pop(key) for key in _OUTSIDE_GENERATION if key in config}
        generation = {
            camel_key(key): value for key, value in config.items() if key not in self.transport_keys
        }
        extra = snaked(config.get("http_options")).get("extra_body") or {}
        return dict(_merged(body | {"generationConfig": generation}, extra))

    def read_response(self, response: Json) -> Response:
        refuse_error(response)
        found = snaked(response)
        report = read_usage(found.get("usage_metadata"))
        blocked = snaked(found.get("prompt_feedback")).get("block_reason")
        if blocked:
            return Response([], blocked, report, "refused")
        candidate = snaked(next(iter(need(found, "candidates", list)), None))
        content, stop = candidate.get("content"), candidate.get("finish_reason")
        messages = [content | {"role": "model"}] if isinstance(content, dict) and content.get("parts") else []
        if report and snaked(candidate.get("grounding_metadata")).get("web_search_queries"):
            report = structs.replace(report, has_extras=True)
        return Response(messages, stop, report, _ENDINGS.get(str(stop or "STOP"), "refused"))

    def accumulator(self) -> Accumulator:
        return GeminiAccumulator()
