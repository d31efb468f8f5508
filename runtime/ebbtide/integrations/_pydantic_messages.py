"""Pydantic AI's messages, to mirrors and back. A response has one mirror, and a request has one a part."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from pydantic_ai import messages as m

from ebbtide_actors.model.usage import Report, Usage

from . import _mirror
from ._bridge import Json

_SIGNATURE = "thought_signature"  # Gemini's, on text and calls


class History:
    def __init__(self, messages: Sequence[m.ModelMessage]) -> None:
        self._messages = messages
        self._sources: list[tuple[int, int]] = []  # of each mirror: its message and its part
        self._state: list[tuple[int, int]] = []  # parts with no mirror, such as a revealed tool
        mirrors = []
        for index, message in enumerate(messages):
            if isinstance(message, m.ModelResponse):
                found: Sequence[Json | None] = [mirror_of_reply(message)]
            else:
                by_tools = index > 0 and _only_answers(message, messages[index - 1])
                found = [_mirror_of_part(part, by_tools) for part in message.parts]
            for slot, mirror in enumerate(found):
                (self._sources if mirror else self._state).append((index, slot))
                if mirror:
                    mirrors.append(mirror)
        self.mirrors = _mirror.numbered(mirrors)

    def restored(self, view: Iterable[_mirror.Kept | _mirror.Added]) -> list[m.ModelMessage]:
        """Parts that hold the run's state outlive the messages round them."""
        messages: list[m.ModelMessage] = []
        state = deque(self._state)

        def state_before(index: int) -> None:
            parts = []
            while state and state[0][0] < index:
                owner, slot = state.popleft()
                parts.append(self._part(owner, slot))
            if parts:
                messages.append(m.ModelRequest(parts))

        for index, items in groupby(view, self._owner):
            if index is None:
                messages += [_added(item) for item in items if isinstance(item, _mirror.Added)]
                continue
            state_before(index)
            kept = {self._sources[item.position][1]: item for item in items if isinstance(item, _mirror.Kept)}
            message = self._messages[index]
            if isinstance(message, m.ModelResponse):
                messages.append(_without_reasoning(message) if kept[0].stripped else message)
                continue
            parts = {slot: _edited_part(message.parts[slot], item.preview) for slot, item in kept.items()}
            while state and state[0][0] == index:
                slot = state.popleft()[1]
                parts[slot] = message.parts[slot]
            messages.append(replace(message, parts=[parts[slot] for slot in sorted(parts)]))
        state_before(len(self._messages))
        return messages

    def _owner(self, item: _mirror.Kept | _mirror.Added) -> int | None:
        return self._sources[item.position][0] if isinstance(item, _mirror.Kept) else None

    def _part(self, index: int, slot: int) -> m.ModelRequestPart:
        message = self._messages[index]
        assert isinstance(message, m.ModelRequest)
        return message.parts[slot]


def mirror_of_reply(response: m.ModelResponse) -> Json:
    parts, calls, thoughts = [], [], []
    for part in response.parts:
        if isinstance(part, m.ThinkingPart):
            thoughts.append(part.content)
        elif isinstance(part, m.ToolCallPart):
            calls.append((part.tool_call_id, part.tool_name, part.args or {}))
        elif isinstance(part, m.NativeToolCallPart):
            parts.append(_mirror.text(f"{part.tool_name} {_mirror.dumps(part.args or {})}"))
        elif isinstance(part, m.NativeToolReturnPart):
            parts += _content(part.content_items(mode="str"))
        else:
            parts += _content(part.transcript if isinstance(part, m.SpeechPart) else part.content)
    reasons = thoughts or any(_SIGNATURE in (part.provider_details or ()) for part in response.parts)
    return _mirror.reply(parts, calls, "\n".join(thoughts) if reasons else None)


def report_of(response: m.ModelResponse) -> Report | None:
    given = response.usage
    usage = Usage(given.input_tokens, given.output_tokens, given.cache_read_tokens, given.cache_write_tokens)
    long = given.details.get("ephemeral_1h_input_tokens", 0)
    return Report(usage, usage.input_tokens, long) if usage.input_tokens else None


def _only_answers(request: m.ModelRequest, before: m.ModelMessage) -> bool:
    """Whether a prompt in it is a tool's extra content. A person's prompt starts another run."""
    has_returns = any(isinstance(part, m.ToolReturnPart) for part in request.parts)
    return has_returns and request.run_id is not None and request.run_id == before.run_id


def _mirror_of_part(part: m.ModelRequestPart, by_tools: bool) -> Json | None:
    if isinstance(part, m.ToolReturnPart):
        content = part.content_items(mode="str") if part.files else part.model_response_str()
        denied = [_mirror.text(_mirror.DENIED)] if part.outcome == "denied" else []
        return _mirror.result(part.tool_call_id, denied + _content(content))
    if isinstance(part, m.SystemPromptPart):
        return _mirror.said("system", _content(part.content))
    if isinstance(part, m.UserPromptPart) and not by_tools:
        return _mirror.said("user", _content(part.content))
    if isinstance(part, m.UserPromptPart | m.RetryFeedbackPart):
        return _mirror.injected(_content(part.content))
    if isinstance(part, m.CapabilityPart):
        return _mirror.injected(_content(part.model_content()))
    if isinstance(part, m.SpeechPart):
        return _mirror.said("user", _content(part.transcript))
    if part.part_kind == "retry-prompt":
        parts = _content(part.model_response())
        return _mirror.result(part.tool_call_id, parts) if part.tool_name else _mirror.injected(parts)
    return None


def _content(content: object) -> list[Json]:
    match content:
        case None | m.CachePoint():
            return []
        case list() | tuple():
            return [part for item in content for part in _content(item)]
        case m.TextContent():
            return [_mirror.text(content.content)]
        case m.BinaryContent():
            return [_mirror.media(content.media_type, base64=content.base64)]
        case m.FileUrl():
            return [_mirror.media("image" if isinstance(content, m.ImageUrl) else "file", url=content.url)]
        case m.UploadedFile():
            return [_mirror.media("file", url=content.file_id)]
    return [_mirror.text(_mirror.dumps(content))]


def _added(item: _mirror.Added) -> m.ModelMessage:
    if item.role == "assistant":
        return m.ModelResponse([m.TextPart(item.text)])
    if item.role == "tool":
        return m.ModelRequest([m.ToolReturnPart(item.tool_name, item.text, item.call_id)])
    return m.ModelRequest([(m.SystemPromptPart if item.role == "system" else m.UserPromptPart)(item.text)])


def _edited_part(part: m.ModelRequestPart, preview: str | None) -> m.ModelRequestPart:
    if preview is None:
        return part
    if part.part_kind == "retry-prompt":
        return replace(part, content=preview)
    assert isinstance(part, m.ToolReturnPart)
    # A plain part, because a subclass expects content of its own shape.
    return m.ToolReturnPart(part.tool_name, preview, part.tool_call_id, outcome=part.outcome)


def _without_reasoning(response: m.ModelResponse) -> m.ModelResponse:
    parts = [_unlinked(part) for part in response.parts if not isinstance(part, m.ThinkingPart)]
    return replace(response, parts=parts)


def _unlinked(part: m.ModelResponsePart) -> m.ModelResponsePart:
    """OpenAI refuses an item id whose reasoning is missing, and Gemini signs ordinary parts."""
    if not isinstance(part, m.TextPart | m.ToolCallPart):
        return part
    details = {key: value for key, value in (part.provider_details or {}).items() if key != _SIGNATURE}
    return replace(part, id=None, provider_details=details or None)
