"""What a wire format provides. Formats know shapes; the order of a request is decided in `assembler`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal

from msgspec import Struct

from ebbtide_actors.model.errors import InvalidMessage
from ebbtide_actors.model.message import Call, Json, Media, Message, Role
from ebbtide_actors.model.setup import CacheProfile
from ebbtide_actors.model.usage import CachePlan, Report

from ..providers.catalog import Traits
from ..providers.rules import Demands
from .payload import Messages

INTERRUPTED = "interrupted"
STAND_IN_SIGNATURE = "skip_thought_signature_validator"  # Gemini's, for a call that another model made
EMPTY = "(empty)"  # stands in where a provider refuses blank text
# "paused": the model expects its reply sent back. "invalid-call": arguments are not JSON.
Ending = Literal["complete", "cut", "refused", "paused", "interrupted", "invalid-call"]
MARKERS = ("cache_control", "prompt_cache_breakpoint")


class Response(Struct, frozen=True):
    messages: list[Json]
    stop_reason: str | None
    report: Report | None
    ending: Ending = "complete"
    may_end_in_a_call: bool = False  # if it was cut, its last call may be unfinished though it parses
    container: str | None = None


class Server(Struct, frozen=True):
    """Whom a request is for."""

    traits: Traits
    demands: Demands
    tools: frozenset[str] = frozenset()  # their names


class Replayed(Struct, frozen=True):
    """One reply to render, with its calls as they must go out."""

    messages: Sequence[Message]
    calls: Sequence[Call]
    stripped: bool = False  # without its reasoning
    uncited: bool = False  # without citations that count documents from the start of the request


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
    demands: Demands


class Sdk(Struct, frozen=True):
    """How the provider's own SDK reaches a format."""

    client: str  # the class of its plain async client
    resource: str  # the client's attribute that has `create`
    path: str = ""  # where the client can post a ready body
    event: str = ""  # the type of its stream's events
    beta_event: str = ""
    options: Json = {}  # that `create` gives to `post`

    @property
    def package(self) -> str:
        return self.client.partition(".")[0]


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
    sdk: ClassVar[Sdk]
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
    parts_key: ClassVar[str] = "content"
    has_containers: ClassVar[bool] = False  # a request names the one in which its code is running
    takes_media_in_results: ClassVar[bool] = True
    takes_bare_text: ClassVar[bool] = False  # in place of the list of messages
    pairs_by_name: ClassVar[bool] = False  # a result finds a call that has no id
    user_first: ClassVar[bool] = False  # and no system messages in front
    call_id_pattern: ClassVar[str] = r"[\s\S]+"
    unstreamed_output: ClassVar[int | None] = None  # past this limit, its SDK wants a stream or a timeout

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
    def text_part(self, text: str) -> Json: ...

    @abstractmethod
    def media_part(self, media: Media) -> Json | None:
        """None where the format has no form for it."""

    @abstractmethod
    def reply_messages(self, text: str, calls: Sequence[Call]) -> list[Json]:
        """A reply written afresh. The calls' arguments are JSON objects."""

    @abstractmethod
    def show_reply(self, reply: Replayed, server: Server) -> list[Json]:
        """One reply as the provider takes it back."""

    @abstractmethod
    def show_results(self, answers: Sequence[Answered], server: Server) -> list[Json]: ...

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

    def user_message(self, parts: Sequence[Json]) -> Json:
        return self.text_message("user", "") | {self.parts_key: list(parts)}

    def merge(self, first: Json, second: Json) -> Json:
        """Two user messages as one."""
        one, other = first[self.parts_key], second[self.parts_key]
        if isinstance(one, str) and isinstance(other, str):
            return first | {self.parts_key: f"{one}\n\n{other}"}
        lists = ([self.text_part(part)] if isinstance(part, str) else part for part in (one, other))
        return first | {self.parts_key: [part for parts in lists for part in parts]}

    def without_uses(self, message: Json, ids: Collection[str]) -> Json:
        """A message without these calls of server tools."""
        return message

    def can_show(self, answer: Answered) -> bool:
        return True

    def join(self, results: Json, rest: Json) -> Json:
        """Puts a message that held both results and other content together again."""
        raise NotImplementedError

    def must_lead(self, message: Message) -> bool:
        """Whether this reply is refused as it is, unless it is the request's first message."""
        return False

    def opens_itself(self, message: Json) -> bool:
        """Whether an assistant message may come first although `user_first` holds."""
        return False

    def tool_names(self, tool: Json) -> list[str]:
        inner = tool.get("function") or tool.get("custom") or tool
        return [str(inner.get("name") or tool.get("type") or "")] if isinstance(inner, dict) else [""]

    def demands(self, traits: Traits) -> Json:
        """Rules that hold for this provider in this format only."""
        return {}

    def beside(self, tools: Sequence[Json], ours: Json) -> Json:
        """One of our tools, in the manner of the caller's."""
        return ours

    def cache_lifetime(self, options: Json) -> float | None:
        """Where the options buy a longer one than the provider's usual."""
        return None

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

    def schemas_in(self, options: Any) -> Any:
        """The options, with any class that stands for a schema written out."""
        return options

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
