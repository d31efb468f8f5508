"""What pictures and files cost, in the provider's tokens. Where the size is unknown, the most is assumed."""

import base64
import io
import math
import re
import zlib
from contextlib import suppress
from itertools import islice

import imagesize

from ebbtide_actors.model.message import Media
from ebbtide_actors.model.setup import Counter

from ..providers.catalog import Traits

_UNSEEN = 3_000  # a file that the provider fetches itself; usage corrects it
_UNSEEN_SIDE = 2048
_PDF_PAGE = {"claude": 3_000, "gpt": 2_000, "gemini": 560, "other": 2_000}
_GEMINI_DETAIL = (("ultra", 2240), ("high", 1120), ("medium", 560), ("low", 280))
_BYTES_PER_TOKEN = {"audio": 250, "video": 250, "file": 8}
_HEADER = 512 * 1024  # base64 characters that may precede a picture's dimensions
_URL_SAFE = str.maketrans("-_", "+/")
_PAGE = re.compile(rb"/Type\s{0,9}/Page(?![A-Za-z])")
_OBJECT_STREAM = re.compile(rb"/ObjStm.{0,300}?stream\r?\n", re.DOTALL)
_MOST_STREAMS, _MOST_PACKED, _MOST_INFLATED = 2_000, 256 << 10, 16 << 20


def media_tokens(media: Media, traits: Traits, count: Counter) -> int:
    if media.kind == "image":
        return _image(*dimensions(media.data), media.detail.lower(), traits)
    if not media.data:
        return _UNSEEN
    if media.kind == "pdf":
        return _pages(decoded(media.data)) * _PDF_PAGE[traits.family]
    if media.kind == "text":
        return round(count(decoded(media.data).decode(errors="replace")) * traits.ratio)
    return max(100, len(media.data) * 3 // 4 // _BYTES_PER_TOKEN[media.kind])


def decoded(data: str) -> bytes:
    payload = data.partition(",")[2] if data.startswith("data:") else data
    try:
        return base64.b64decode(payload[: len(payload) // 4 * 4].translate(_URL_SAFE) + "==")
    except ValueError:
        return b""


def dimensions(data: str, unseen: int = _UNSEEN_SIDE) -> tuple[int, int]:
    try:
        width, height = map(int, imagesize.get(io.BytesIO(decoded(data[:_HEADER]))))
    except Exception:  # the provider is the judge of the file
        return unseen, unseen
    return (width, height) if min(width, height) > 0 else (unseen, unseen)


def _pages(document: bytes) -> int:
    """By a scan, since a PDF library follows the file's own links without bound, and logs what it reads."""
    pages, allowance = len(_PAGE.findall(document)), _MOST_INFLATED
    for match in islice(_OBJECT_STREAM.finditer(document), _MOST_STREAMS):
        with suppress(zlib.error):  # encrypted, perhaps
            packed = document[match.end() : match.end() + _MOST_PACKED]
            objects = zlib.decompressobj().decompress(packed, allowance)
            pages, allowance = pages + len(_PAGE.findall(objects)), allowance - len(objects)
        if not allowance:
            break
    return pages or max(1, len(document) // 50_000)


def _image(width: int, height: int, detail: str, traits: Traits) -> int:
    def patches(side: int, longest: float = math.inf) -> int:
        scale = min(1.0, longest / max(width, height))
        return math.ceil(width * scale / side) * math.ceil(height * scale / side)

    if traits.family == "claude":
        most, longest = (4784, 2576) if traits.version >= 4.7 else (1568, 1568)
        return min(most, patches(28, longest))
    if traits.family == "gemini":
        if 0 < traits.version < 3:
            return 258 * min(patches(768), 16)
        return next((tokens for name, tokens in _GEMINI_DETAIL if name in detail), 1120)
    if traits.family == "gpt" and traits.version < 5:
        side = min(2048.0, 768 * max(width, height) / min(width, height))
        return 85 if detail == "low" else 85 + 170 * patches(512, side)
    full_size = traits.version >= 5.6 and detail != "high"
    return math.ceil(
        1.2 * min(patches(32, 512 if detail == "low" else math.inf), 30_000 if full_size else 2_500)
    )
