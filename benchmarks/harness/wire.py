"""The workload in each wire format, as dicts or as the SDKs' own objects."""

import functools
import json
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import ebbtide

from .common import Json
from .contenders import ROOMY
from .workload import TASK, TOOL, Workload, steps_in

sys.path.append(str(Path(__file__).parents[2] / "tests"))  # its stand-in provider knows every shape

from support import served as served
from support.fake import Turn, assistant, replies, results, tool, user

MODELS = {
    "anthropic": "claude-sonnet-4-5",
    "openai-chat": "gpt-4.1",
    "openai-responses": "gpt-4.1",
    "gemini": "gemini-2.5-pro",
}
_TEXT = "ebb and flow"  # whose first streamed piece is the only event before it to say "ebb"


@dataclass(frozen=True)
class Wire:
    format: str
    sdk: bool = False

    @property
    def label(self) -> Json:
        return {"format": self.format, "given_as": "SDK objects" if self.sdk else "dicts"}

    def settings(self, window: int = ROOMY) -> Json:
        limit = "max_tokens" if self.format in ("anthropic", "openai-chat") else "max_output_tokens"
        return {
            "format": self.format,
            "model": MODELS[self.format],
            "window": window,
            "tools": [tool(self.format, TOOL)],
            "options": {limit: 1_024},
        }

    async def open(
        self, runtime: ebbtide.Runtime, history: Sequence[Any] = (), window: int = ROOMY, **settings: Any
    ) -> ebbtide.Conversation:
        chat = await runtime.conversation(uuid4().hex, **self.settings(window), **settings)
        await chat.append(*history or [user(self.format, TASK)])
        await chat.request()
        await chat.settle()
        return chat

    def history(self, workload: Workload, tokens: int) -> list[Any]:
        steps = (self.step(workload) for _ in range(steps_in(tokens)))
        return [user(self.format, TASK), *(message for step in steps for message in step)]

    def step(self, workload: Workload) -> list[Any]:
        id, arguments, text = workload.read()
        said = assistant(self.format, "", [(id, TOOL, arguments)])
        return [*(self._said(said) if self.sdk else said), *results(self.format, [(id, TOOL, text)])]

    def response(self, tokens: int, arguments: Json) -> Any:
        """A few words and one call, in answer to a request of `tokens`."""
        response = self._response(tokens, arguments)
        return _sdk(self.format)[0](response) if self.sdk else response

    def events(self, tokens: int, arguments: Json, length: int) -> list[Any]:
        """The same as a stream, drawn out to `length` events by more text."""
        params = {"stream_options": {"include_usage": True}}
        events = list(replies.STREAMS[self.format](self._response(tokens, arguments), params))
        at, piece = next((n, text) for n, text in enumerate(map(json.dumps, events)) if "ebb " in text)
        events[at:at] = [json.loads(piece) for _ in range(length - len(events))]
        return list(map(_sdk(self.format)[1], events)) if self.sdk else events

    def _response(self, tokens: int, arguments: Json) -> Json:
        turn, params = Turn(_TEXT, [(TOOL, arguments)]), {"model": MODELS[self.format]}
        return self._envelope(replies.compose(self.format, params, turn, uuid4().hex), tokens)

    def _envelope(self, messages: list[Json], tokens: int) -> Json:
        usage = replies.usage(self.format, tokens, 0, {}, 20)
        return replies.envelope(self.format, MODELS[self.format], messages, usage, None, uuid4().hex, 0)

    def _said(self, messages: list[Json]) -> list[Any]:
        """What an application takes from a response into its own list."""
        response = _sdk(self.format)[0](self._envelope(messages, 0))
        match self.format:
            case "anthropic":
                return [{"role": "assistant", "content": response.content}]
            case "openai-chat":
                return [response.choices[0].message]
            case "openai-responses":
                return response.output
        return [response.candidates[0].content]


WIRES = [Wire(format, sdk) for format in MODELS for sdk in (False, True)]


async def replayed(events: Sequence[Any]) -> AsyncIterator[Any]:
    for event in events:
        yield event


def load_sdks() -> None:
    for format in MODELS:
        _sdk(format)


@functools.cache
def _sdk(format: str) -> tuple[Any, ...]:
    """What makes the SDK's response from a dict, and what makes its stream event."""
    from pydantic import TypeAdapter

    match format:
        case "anthropic":
            from anthropic.types import Message, RawMessageStreamEvent

            kinds = Message, RawMessageStreamEvent
        case "openai-chat":
            from openai.types.chat import ChatCompletion, ChatCompletionChunk

            kinds = ChatCompletion, ChatCompletionChunk
        case "openai-responses":
            from openai.types.responses import Response, ResponseStreamEvent

            kinds = Response, ResponseStreamEvent
        case _:
            from google.genai.types import GenerateContentResponse

            kinds = GenerateContentResponse, GenerateContentResponse
    return tuple(TypeAdapter(kind).validate_python for kind in kinds)
