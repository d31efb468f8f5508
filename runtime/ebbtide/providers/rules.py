"""What a server demands of a request, and what its refusals teach."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

_NO_LIMIT = 1 << 40
NINE_CHARACTERS = "[a-zA-Z0-9]{9}"  # Mistral's form of a call id, which every server takes


class Rules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """States what a server demands. A field that is None stays as ebbtide has it for that server.

    Args:
        alternating_roles: User and assistant take turns, from a user message on.
        one_system_message: A system message may only be the very first.
        system_role: False where there is none. The system prompt then goes as user text.
        prefill: Whether a request may end on an assistant message.
        call_id_pattern: A regular expression for a whole call id. It must admit nine letters and digits.
        takes_reasoning: False where a reply's reasoning may not be sent back.
        needs_reasoning_field: Whether each reply with calls needs `reasoning_content`.
        max_pictures: In one request; 0 for a model that takes only text. The newest stay.
        max_picture_side: In pixels.
        max_picture_bytes: Of its base64.
        takes_files: False where it takes no PDF, sound or video.
        max_tools: In one request.
        max_calls: In one reply. A reply with more is shown as text, so 0 suits a template without tools.

    Raises:
        ValueError: A limit is negative, or the pattern is not valid.
    """

    alternating_roles: bool | None = None
    one_system_message: bool | None = None
    system_role: bool | None = None
    prefill: bool | None = None
    call_id_pattern: str | None = None
    takes_reasoning: bool | None = None
    needs_reasoning_field: bool | None = None
    max_pictures: int | None = None
    max_picture_side: int | None = None
    max_picture_bytes: int | None = None
    takes_files: bool | None = None
    max_tools: int | None = None
    max_calls: int | None = None

    def __post_init__(self) -> None:
        for name, value in stated(self).items():
            if name.startswith("max_") and (not isinstance(value, int) or value < 0):
                raise ValueError(f"Rules.{name} must be a whole number, 0 or more")
        try:
            admits = all(re.fullmatch(self.call_id_pattern or ".*", id) for id in ("a0b1c2d3e", "123456789"))
        except re.error as error:
            raise ValueError(f"Rules.call_id_pattern is no regular expression: {error}") from None
        if not admits:
            raise ValueError("Rules.call_id_pattern must admit any nine letters and digits")


def stated(rules: Rules | None) -> dict[str, Any]:
    return (
        {name: value for name, value in structs.asdict(rules).items() if value is not None} if rules else {}
    )


class Demands(Struct, frozen=True, kw_only=True):
    """The rules with every field settled. The defaults demand nothing."""

    alternating_roles: bool = False
    one_system_message: bool = False
    system_role: bool = True
    prefill: bool = True
    call_id_pattern: str = r"[\s\S]+"
    takes_reasoning: bool = True
    needs_reasoning_field: bool = False
    max_pictures: int = _NO_LIMIT
    max_picture_side: int = _NO_LIMIT
    max_picture_bytes: int = _NO_LIMIT
    pictures_from: int = 0  # the first message whose pictures are sent
    takes_files: bool = True
    max_tools: int = _NO_LIMIT
    max_calls: int = _NO_LIMIT
    takes_reasoning_field: bool = True  # `reasoning_content`; other fields for it may still be taken
    takes_empty_reasoning: bool = True
    crowd: tuple[int, int] = (_NO_LIMIT, _NO_LIMIT)  # past so many pictures, the side that each may have

    def but(self, changes: Mapping[str, Any]) -> "Demands":
        return structs.replace(self, **changes)


_TURNS: dict[str, Any] = {"alternating_roles": True, "one_system_message": True, "prefill": False}
STRICTEST = _TURNS | {"call_id_pattern": NINE_CHARACTERS}  # the shape that every chat template takes
AS_GIVEN = Rules(**{name: getattr(Demands(), name) for name in STRICTEST})

_LENGTH = "length"  # stands for the length of the log
# In order. A figure in the refusal stands in for the value None.
_LESSONS: list[tuple[str, dict[str, Any]]] = [
    (r"system (?:role|messages?|instruction)\W+(?:is |are )?not (?:supp|enab|allow)", {"system_role": False}),
    (r"role\W+ does not support \W*system", {"system_role": False}),
    (
        r"system message must be at the beginning|unexpected role \W*system|only (?:one|a single) system",
        _TURNS,
    ),
    (r"must alternate|unexpected role \W*user\W* after|expected last role|no user query found", _TURNS),
    (r"2 or more assistant messages|successive user or assistant|first message must (?:be|use)", _TURNS),
    (r"(?:unknown|unsupported|invalid|unexpected message) role\W+developer", _TURNS),
    (r"not support[^.]{0,40}prefill|prefill is incompatible|must end with a user", {"prefill": False}),
    (r"tool.call.id[^.]{0,80}(?:length|9|too long)", {"call_id_pattern": NINE_CHARACTERS}),
    (r"(?:call_id|\.id)\W+[^.]{0,20}(?:too long|match pattern)", {"call_id_pattern": NINE_CHARACTERS}),
    (r"reasoning_content[^.]{0,60}(?:must be passed|is missing)", {"needs_reasoning_field": True}),
    (r"missing \W*reasoning_content", {"needs_reasoning_field": True}),
    (
        r"reasoning_content\W[^.]{0,60}(?:unsupported|not (?:perm|allow|supp))",
        {"takes_reasoning_field": False},
    ),
    (r"(?:unknown|unrecognized|extra_forbidden).{0,120}reasoning_content", {"takes_reasoning_field": False}),
    (
        r"messages\W.{0,80}\breasoning(?:_details)?\W[^.]{0,60}(?:unsupported|not perm)",
        {"takes_reasoning": False},
    ),
    (r"(?:at most|supports up to) (\d+) image|number of images\D{0,40}(\d+)", {"max_pictures": None}),
    (r"too many images[^.]{0,60}?(?:max\w*|up to)\D{0,12}(\d+)", {"max_pictures": None}),
    (r"only (?:one|1|a single) image|single image", {"max_pictures": 1}),
    (r"image[^.]{0,80}dimensions? exceed[^.]{0,80}?(\d{3,5}) pixels", {"max_picture_side": None}),
    (r"image exceeds \d+ MB maximum: \d+ bytes > (\d+)", {"max_picture_bytes": None}),
    (r"image inputs? (?:is|are) not supported|image_url is only supported by", {"max_pictures": 0}),
    (r"(?:not|n't) support (?:images|image input|vision|multimodal)|not a multimodal", {"max_pictures": 0}),
    (r"no endpoints found that support image|unknown variant \W*image_url", {"max_pictures": 0}),
    # It does not say which picture, so those that came so far go, and later ones are tried.
    (r"(?:not|unable to) (?:process|download|load|decode) (?:\w+ )?image", {"pictures_from": _LENGTH}),
    (
        r"image does not match|invalid.image|image (?:format \S+ is|urls are) not supp",
        {"pictures_from": _LENGTH},
    ),
    (r"unsupported content\[\]\.type|unknown variant \W*(?:file|input_audio)", {"takes_files": False}),
    (r"(?:input_file|file input|audio input|pdf input)\W+(?:is|are) not supported", {"takes_files": False}),
    (r"tool_calls\W+array too long\W+expected an array with maximum length (\d+)", {"max_calls": None}),
    (r"jinja exception.{0,80}\b(?:roles?|turns?|messages?)\b", STRICTEST),
    # Still, with the roles in turn: the template has no form for calls or results.
    (
        r"must alternate|role\W+tool\b.{0,30}not supp|(?:unknown|unsupported|invalid) role\W+tool",
        {"max_calls": 0},
    ),
    (r"jinja exception.{0,80}\broles?\b|parser for this template[\s\S]*built-in\) filter", {"max_calls": 0}),
]
_VOID_REASONING = re.compile(
    r"invalid \W*signature\W* in \W*thinking|invalid_encrypted_content"
    r"|encrypted content[^.]{0,80}could not be"
    r"|bound to a different conversation|(?:corrupted|invalid) thought.?signature"
    r"|thought.?signature is not valid|item with id \W*rs_\w+\W* not found",
    re.IGNORECASE,
)


def lesson_in(refusal: str, demands: Demands, length: int) -> dict[str, Any]:
    """The first change of rules that this refusal calls for and that is not in force yet."""
    for pattern, changes in _LESSONS:
        if match := re.search(pattern, refusal, re.IGNORECASE):
            figures = {None: next(map(int, filter(None, match.groups())), 0), _LENGTH: length}
            taught = {name: figures.get(value, value) for name, value in changes.items()}
            if demands.but(taught) != demands:
                return taught
    return {}


def blames_reasoning(refusal: str) -> bool:
    return bool(_VOID_REASONING.search(refusal))
