"""What a wire format provides. Formats know shapes; the order of a request is decided in `rendering`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct

from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Call, Json, Message, Role
from ebbtide_actors.model.setup import CacheProfile
from ebbtide_actors.model.usage import CachePlan, Report

from ..providers.catalog import Traits
from .payload import Messages

INTERRUPTED = "interrupted"
EMPTY = "(empty)"  # stands in where a provider refuses blank text
MARKERS = ("cache_control", "prompt_cache_breakpoint")


class Response(Struct, frozen=True):
    messages: list[Json]
    stop_reason: str | None
    report: Report | None
    ending: Literal["whole", "cut", "paused"] = "whole"  # paused: the model expects its reply sent back


class Answered(Struct, frozen=True):
    """One result to render: `block` as it came, unless `text` stands in for its content."""

    position: int
    call: Call
    wire_id: str
    block: Json | None
    text: str | None


class Parts(Struct, frozen=True, kw_only=True):
    """What goes into one request. `messages` is the format's to change; its items are not."""

    model: str
    system: Any
    tools: list[Json]
    options: Json
    messages: Messages
    opening: int  # how many of the messages never change
    stream: bool
    cache: CachePlan
    traits: Traits


class Accumulator(ABC):
    """Builds a response from stream events. `feed` is on the path of every token."""

    error: Any = None

    @abstractmethod
    def feed(self, event: Any) -> None: ...

    @abstractmethod
    def whole(self) -> Json | None:
        """The response, if its terminal event came."""

    @abstractmethod
    def text(self) -> str:
        """The visible text so far."""

    def usage(self) -> Report | None:
        """What is known of usage in a stream that was cut."""
        return None


class Format(ABC):
    name: ClassVar[str]
    messages_key: ClassVar[str] = "messages"
    output_keys: ClassVar[tuple[str, ...]]  # options that limit the output, the preferred one first
    owned_keys: ClassVar[tuple[str, ...]]  # options that ebbtide must fill itself
    cache_keys: ClassVar[tuple[str, ...]]  # options whose change costs the cached messages
    shaping_keys: ClassVar[tuple[str, ...]]  # options that would keep a summary from being free text
    transport_keys: ClassVar[tuple[str, ...]] = ("extra_headers", "extra_query", "extra_body", "timeout")
    usual_model: ClassVar[str]  # stands in where a replay's file names none
    own_types: ClassVar[tuple[str, ...]] = ()  # of blocks
    implied_type: ClassVar[str | None] = None  # of a block that names none
    marks_blocks: ClassVar[bool] = False  # its cache holds blocks, up to markers
    templated: ClassVar[bool] = False  # a server may put it through the model's chat template
    user_first: ClassVar[bool] = False  # and no system messages in front
    call_id_pattern: ClassVar[str] = r"[\s\S]+"

    @abstractmethod
    def parse(self, message: Json) -> Message:
        """Raises `Malformed`."""

    @abstractmethod
    def text_message(self, role: Role, text: str) -> Json: ...

    @abstractmethod
    def result_message(self, call: Call, content: Any, is_error: bool) -> Json: ...

    @abstractmethod
    def tool(self, name: str, description: str, parameters: Json) -> Json: ...

    @abstractmethod
    def show_reply(
        self, messages: Sequence[Message], ids: Sequence[str], stripped: bool, traits: Traits
    ) -> list[Json]:
        """One reply as the provider takes it back, with `ids` on its calls."""

    @abstractmethod
    def show_results(self, answers: Sequence[Answered]) -> list[Json]: ...

    @abstractmethod
    def fields(self, parts: Parts) -> Json:
        """The SDK's arguments but for the messages, which it finishes in place."""

    @abstractmethod
    def read_response(self, response: Json) -> Response: ...

    @abstractmethod
    def accumulator(self) -> Accumulator: ...

    def check_system(self, system: Any) -> None:
        if isinstance(system, str | None):
            return
        if not isinstance(system, list) or not all(isinstance(block, dict) for block in system):
            raise InvalidMessage("system: must be a string or a list of blocks")
        for position, block in enumerate(system):
            kind = block.get("type", self.implied_type)
            if not isinstance(kind, str):
                raise InvalidMessage(f"system[{position}].type: must be a string")
            if kind in ("text", "input_text") and not isinstance(block.get("text"), str):
                raise InvalidMessage(f"system[{position}].text: must be a string")

    def required_output(self, options: Json, reserve: int) -> int | None:
        """The output limit to send where the caller set none, if the API demands one."""
        return None

    def cache_profile(self, usual: CacheProfile, traits: Traits) -> CacheProfile:
        """Turns on the explicit caching that this format offers on this model."""
        return usual

    def signs(self, item: Json) -> bool:
        """Whether a message, a block or a tool could only be of this format; for replays."""
        return item.get("type") in self.own_types

    def body_fields(self, fields: Json) -> Json:
        """What the SDK would put in the HTTP body for these arguments."""
        body = {key: value for key, value in fields.items() if key not in self.transport_keys}
        return body | (fields.get("extra_body") or {})

    def show(self, message: Json) -> Json:
        """A user or system message as the provider takes it."""
        return message

    def can_show(self, answer: Answered) -> bool:
        return True

    def join(self, results: Json, rest: Json) -> Json:
        """Puts a message that held both results and other content together again."""
        raise NotImplementedError

    def opens_itself(self, message: Json) -> bool:
        """Whether an assistant message may come first although `user_first` holds."""
        return False

    def tool_names(self, tool: Json) -> list[str]:
        inner = tool.get("function") or tool.get("custom") or tool
        return [str(inner.get("name") or tool.get("type") or "")] if isinstance(inner, dict) else [""]

    def takes_functions(self, tools: Sequence[Json]) -> bool:
        """Whether functions of ours can stand beside the caller's tools."""
        return bool(tools)

    def gathered_tools(self, tools: list[Json]) -> list[Json]:
        """For formats in which one tool holds all the functions."""
        return tools

    def split_tool(self, tool: Json) -> list[Json]:
        """A tool for each function that this one holds. Raises `Malformed`."""
        return [tool]

    def reply_text(self, message: Message) -> str:
        """The text as it was streamed: blocks split by citations run on."""
        content = message.wire.get("content", message.wire.get("parts"))
        if not message.text or not isinstance(content, list) or len(content) < 2:
            return message.text
        said = (block.get("text") or block.get("refusal") for block in content if not block.get("thought"))
        return "".join(text for text in said if isinstance(text, str))

    def flat_options(self, options: Json) -> Json:
        return options

    def summary_options(self, options: Json, max_tokens: int, traits: Traits) -> Json:
        key = next((key for key in self.output_keys if key in options), self.output_keys[0])
        kept = {name: value for name, value in options.items() if name not in self.shaping_keys}
        if kept.get("tool_choice") not in (None, "auto", "none", {"type": "auto"}, {"type": "none"}):
            del kept["tool_choice"]
        return kept | {key: max_tokens}


def drop_markers(item: Any) -> None:
    """Removes the caller's cache markers from a message, tool or block of ours. Arguments are not touched."""
    if isinstance(item, list):
        for element in item:
            drop_markers(element)
    elif isinstance(item, dict):
        for marker in MARKERS:
            item.pop(marker, None)
        for key in ("content", "output", "tool_calls"):
            if isinstance(item.get(key), list):
                drop_markers(item[key])
        if item.get("type") == "document":
            drop_markers(item.get("source"))
