"""Text as words. Chinese, Japanese and Korean have no spaces, so each character and each pair is a word."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby

CJK = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0002ffff"
CJK_RUN = re.compile(f"[{CJK}]+")
_WORD = re.compile(r"[^\W_]+")
_GAP = re.compile(r"[\W_]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_SPACED = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)).lower()
_SLICE = 32_000  # characters for one call, which holds the GIL
_LONGEST, _MOST = 80, 100_000  # characters in a word, and words of one text


def split(text: str) -> list[str]:
    """The words of a short text, in lower case and without accents."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
        text = CJK_RUN.sub(_grams, text)
    return _WORD.findall(text.lower())


def distinct(text: str) -> list[str]:
    """Each word of a text of any length once, but for those too long to be asked for."""
    found: dict[str, None] = {}
    for piece in slices(text):
        runs = dict.fromkeys(piece.encode(errors="replace").translate(_SPACED).decode().split())
        for is_plain, group in groupby(runs, str.isascii):  # most runs need none of the slow work
            words = list(group)
            found.update(dict.fromkeys(words if is_plain else split(" ".join(words))))
    kept = [word for word in found if len(word) <= _LONGEST]
    # Adding them holds the write lock. Those with digits give way, since a scan finds identifiers anyway.
    return kept if len(kept) <= _MOST else sorted(kept, key=str.isalpha, reverse=True)[:_MOST]


def slices(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        gap = _GAP.search(text, start + _SLICE, start + 2 * _SLICE)
        stop = gap.start() if gap else start + 2 * _SLICE
        yield text[start:stop]
        start = stop


def _grams(match: re.Match[str]) -> str:
    run = match[0]
    return f" {' '.join(run)} {' '.join(map(str.__add__, run, run[1:]))} "
