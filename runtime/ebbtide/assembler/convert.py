"""Writes a stored message afresh in a format: for another format's, and for one with a refused picture.

Text, calls, results, errors and media carry over. Reasoning and private fields do not.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct

from ebbtide_actors.model.message import OWN_TEXT, Call, Entry, Json, Media, Result
from ebbtide_actors.transcript.edits import answers

from ..formats import FORMATS
from ..formats.base import EMPTY, Answered, Format, Server
from ..providers.catalog import UNKNOWN, Traits
from ..providers.rules import Demands
from ..tokens.media import decoded
from .mend import Pictures, media_in, mended

_ANY_PICTURE = Pictures(1 << 40, 1 << 40)
_FROM_A_TOOL = "Attached to the tool results above:"


class Converter(Struct, frozen=True):
    format: Format
    pictures: Pictures = _ANY_PICTURE

    def must_convert(self, entry: Entry) -> bool:
        return entry.stamp.format != self.format.name or self.pictures.refuses(entry)

    def text(self, entries: Sequence[Entry]) -> str:
        """What the messages say, with what has no counterpart as labelled text."""
        messages = [entry.message for entry in entries]
        texts = (
            FORMATS[e.stamp.format].reply_text(e.message) if e.message.role == "assistant" else e.message.text
            for e in entries
        )
        blocks = (f"[Content in another provider's form: {block}]" for m in messages for block in m.blocks)
        return "\n".join(filter(str.strip, (*texts, *blocks)))

    def user(self, entry: Entry) -> Json:
        text, parts = self._with_media(self.text([entry]), entry, OWN_TEXT)
        if not parts:
            return self.format.text_message("user", text or EMPTY)
        return self.format.user_message([self.format.text_part(text)] * bool(text) + parts)

    def reply(self, entries: Sequence[Entry], calls: Sequence[Call]) -> list[Json]:
        made = (_note(media, "a reply has no place for it") for e in entries for media in e.message.media)
        text = "\n".join(filter(None, (self.text(entries), *made)))
        return self.format.reply_messages(text, calls) if text or calls else []

    def result(self, entry: Entry, slot: int, call: Call) -> tuple[Json, list[Json]]:
        """Its block, and the media that must follow in a user message."""
        format, result = self.format, entry.message.results[slot]
        text, parts = self._with_media(result.text, entry, slot)
        inside = parts if format.takes_media_in_results else []
        content = [format.text_part(text)] * bool(text) + inside if inside else text
        block = format.parse(format.result_message(call, content, result.is_error)).results[0].block
        return block, [] if inside else parts

    def attachments(self, parts: Sequence[Json]) -> list[Json]:
        return [self.format.user_message([self.format.text_part(_FROM_A_TOOL), *parts])] if parts else []

    def _with_media(self, text: str, entry: Entry, slot: int) -> tuple[str, list[Json]]:
        message, lines, parts = entry.message, [text], list[Json]()
        own = message.media if slot == OWN_TEXT else message.results[slot].media
        for position, media in media_in(message) if own else ():
            if any(media is item for item in own):
                refusal = self.pictures.refusal(entry, position, media)
                if media.kind == "text" and media.data:
                    lines.append(
                        f"[An attached text ({media.mime}):]\n{decoded(media.data).decode(errors='replace')}"
                    )
                elif not refusal and (part := self.format.media_part(media)):
                    parts.append(part)
                else:
                    lines.append(_note(media, refusal or "this API has no form for it"))
        return "\n".join(filter(None, lines)), parts


def _note(media: Media, reason: str) -> str:
    return f"[An attachment ({media.mime or media.kind}) is not shown: {reason}.]"


def _close_call(made: list[tuple[Call, Call]], result: Result) -> Call:
    """Takes the first open call that `result` answers out of `made`, and gives it as it is written."""
    for position, (call, written) in enumerate(made):
        if answers(result, call):
            del made[position]
            return written
    return Call(result.call_id or "unknown", result.name or "unknown", "{}")


def history_in(format: Format, entries: Sequence[Entry]) -> Iterator[tuple[Entry, Json]]:
    """The log in one format, each message with the first entry that it came from."""
    converter, server = Converter(format), Server(Traits(provider=UNKNOWN), Demands())
    made: list[tuple[Call, Call]] = []  # each call that is still open, and as it stands in this format

    def kind(entry: Entry) -> object:
        message = entry.message
        if message.results and message.rest is None:
            return "results"
        return ("reply", entry.stamp.format) if message.role == "assistant" and message.joins else entry.index

    for _, run in groupby(entries, kind):
        group = list(run)
        first, is_own = group[0], all(entry.stamp.format == format.name for entry in group)
        calls = [call for entry in group for call in entry.message.calls]
        written = calls if is_own else [mended(call, call.id, {call.name}, True) for call in calls]
        made += zip(calls, written, strict=True)
        answered, parts = list[Answered](), list[Json]()
        for entry in group:
            for slot, result in enumerate(entry.message.results):
                call = _close_call(made, result)
                if not is_own:
                    block, after = converter.result(entry, slot, call)
                    answered.append(Answered(len(answered), call, call.id, block, None))
                    parts += after
        if is_own:
            yield from ((entry, entry.message.wire) for entry in group)
            continue
        messages = [*format.show_results(answered, server), *converter.attachments(parts)] if answered else []
        if first.message.role == "assistant":
            messages = converter.reply(group, written)
        elif first.message.role == "system":
            messages = [format.text_message("system", text)] if (text := converter.text(group)) else []
        elif first.message.rest is not None:
            messages.append(converter.user(first))
        yield from ((first, message) for message in messages)
