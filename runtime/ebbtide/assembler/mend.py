"""Mends for calls and pictures, each written once for all formats. The same input gives the same result."""

import hashlib
import re
from collections.abc import Callable, Container, Iterator, Sequence

from msgspec import Struct, structs

from ebbtide_actors.model.message import Call, Entry, Media, Message
from ebbtide_actors.model.view import Snapshot

from ..formats.fields import as_json
from ..providers.rules import Demands
from ..tokens.media import dimensions

_NAME, _LONGEST_NAME = re.compile(r"[^a-zA-Z0-9_-]"), 64


def usable_id(call: Call, taken: Container[str], count: int, is_valid: Callable[[str], object]) -> str:
    """The call's own, unless the server would refuse it. `count` is how many calls came before."""
    id = call.id
    while id in taken or not is_valid(id):
        digest = hashlib.sha256(f"{id} {count}".encode()).hexdigest()
        id = long if is_valid(long := f"call_{digest[:20]}") else digest[:9]
    return id


def takes_text(call: Call) -> bool:
    return "custom" in call.kind


def is_malformed(call: Call) -> bool:
    return not takes_text(call) and call.parsed_arguments() is call.arguments


def mended(call: Call, id: str, tools: Container[str], as_function: bool) -> Call:
    """With a name and arguments that every server takes. `as_function` is for another format's call."""
    name = call.name if call.name in tools else _NAME.sub("_", call.name)[:_LONGEST_NAME]
    arguments = call.arguments
    if takes_text(call):
        arguments = as_json({"input": arguments}) if as_function else arguments
    elif not isinstance(parsed := call.parsed_arguments(), dict):
        arguments = as_json({"invalid_json": arguments} if parsed is arguments else {"input": parsed})
    elif not arguments:
        arguments = "{}"
    if as_function:
        return Call(id, name, arguments)
    return structs.replace(call, id=id, name=name, arguments=arguments)


class Pictures(Struct, frozen=True):
    """Which of a view's pictures, and other attachments, the server takes."""

    side: int
    size: int
    files: bool = True
    since: int = 0
    first: tuple[float, int] = (0, 0)  # the message and the position of the oldest that stays

    def refusal(self, entry: Entry, position: int, media: Media) -> str | None:
        if media.kind != "image":
            return None if self.files else "this server takes no files"
        if entry.index < self.since:
            return "the server refused a picture, and it may have been this one"
        if (entry.index, position) < self.first:
            return "this model takes no more pictures in one request"
        is_large = len(media.data) > self.size or (media.data and max(dimensions(media.data, 0)) > self.side)
        return "it is too large for this model" if is_large else None

    def refuses(self, entry: Entry) -> bool:
        return entry.message.has_media and any(self.refusal(entry, *item) for item in media_in(entry.message))


def media_in(message: Message) -> Iterator[tuple[int, Media]]:
    return enumerate((*(media for result in message.results for media in result.media), *message.media))


def pictures_of(snapshot: Snapshot, demands: Demands) -> Pictures:
    usual = Pictures(
        demands.max_picture_side, demands.max_picture_bytes, demands.takes_files, demands.pictures_from
    )
    crowd, side = demands.crowd
    if snapshot.load.media <= min(demands.max_pictures, crowd):
        return usual
    places: Sequence[tuple[int, int]] = sorted(
        {
            (entry.index, position)
            for step in snapshot.steps
            if step.load.media
            for entry in step.all_entries()
            for position, media in media_in(entry.message)
            if media.kind == "image"
        }
    )
    if len(places) > demands.max_pictures:
        places = places[len(places) - demands.max_pictures :]
        usual = structs.replace(usual, first=places[0] if places else (float("inf"), 0))
    return structs.replace(usual, side=min(side, usual.side)) if len(places) > crowd else usual
