"""Who wrote a message under the user role: a person, or the application round them."""

import re
from typing import get_args

from msgspec import Struct

from .errors import InvalidMessage
from .message import Entry, Origin
from .tags import OWN_OPENINGS

NOT_A_PERSON = "[From the application:]"  # how an adapter starts such a message in its copy of a list

# People use tags too, so only these kinds of name mark a block as the application's.
_INJECTED_TAG = (
    r"[\w-]*(?:reminder|notification|notice|hook|environment|observation|aborted)[\w-]*"
    r"|(?:system|ide|editor|workspace|tool|function|(?:local-)?command|bash|user_shell)[_-][\w-]+"
    r"|(?:user|project|repo)[_-](?:instructions|info|rules)|env|skill|returncode"
)
_BLOCK = re.compile(
    rf"^[ \t]*<({_INJECTED_TAG})(?: [^<>\n]*)?>|^# \S+\.md instructions\b[^\n]*\s*<(INSTRUCTIONS)>"
    r"|^\[Request interrupted[^\]\n]*\]",
    re.MULTILINE | re.IGNORECASE,
)
_ALL_INJECTED = re.compile(
    r"\s*(?:<returncode>|OBSERVATION:|EXECUTION RESULT|Base directory for this skill:"
    r"|# \S+\.md instructions\b(?![^\n]*\s*<INSTRUCTIONS>))"
)
_TYPED_ARGUMENTS = ("command-args", "bash-input")
_CAPTION = re.compile(r"screenshot|attached|\btool\b|\bthis is file\b|\bimage\b", re.IGNORECASE)
_LONGEST_CAPTION, _MOST_BLOCKS = 120, 64


class Voices(Struct, frozen=True, gc=False):
    person: str
    application: str


def checked_origin(origin: Origin | None) -> Origin | None:
    if origin is not None and origin not in get_args(Origin):
        raise InvalidMessage(f'origin: must be "person" or "application", not {str(origin)[:40]!r}')
    return origin


def voices(entry: Entry, follows_result: bool = False) -> Voices:
    """Parts the text by who wrote it. What the caller said decides; in doubt, text is the person's."""
    text, origin = entry.message.text, entry.stamp.origin
    if origin == "person":
        return Voices(text, "")
    if origin == "application" or text.startswith((*OWN_OPENINGS, NOT_A_PERSON)) or _ALL_INJECTED.match(text):
        return Voices("", text)
    # Some formats have no place for a picture in a result, so a harness sends it as the next message.
    if follows_result and entry.message.media and len(text) < _LONGEST_CAPTION and _is_caption(text):
        return Voices("", text or "[attachment]")
    typed, injected, at = [], [], 0
    for _ in range(_MOST_BLOCKS):
        if not (block := _BLOCK.search(text, at)):
            break
        tag, end = block[1] or block[2], block.end()
        closing = text.find(f"</{tag}>", end) if tag else end
        if closing < 0 or text.count("```", 0, block.start()) % 2:  # not a block, or one that is quoted
            typed.append(text[at:end])
        else:
            arguments = text[end:closing] if tag in _TYPED_ARGUMENTS else ""
            end = closing + len(f"</{tag}>") if tag else end
            typed.append(text[at : block.start()] + arguments)
            injected.append(text[block.start() : end])
        at = end
    if not injected:
        return Voices(text if text.strip() else "", "")
    return Voices("".join((*typed, text[at:])).strip(), "\n".join(injected))


def _is_caption(text: str) -> bool:
    return not text.strip() or (bool(_CAPTION.search(text)) and "?" not in text and "interrupted" not in text)
