"""Ranks one conversation's messages for a query.

A message that holds an identifier of the query word for word comes first. Within that, the order is BM25 over
stems, with the conversation's own statistics, and with credit for the words that only nearby messages hold:
an answer seldom repeats its question.
"""

import heapq
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import islice

import snowballstemmer
from msgspec import Struct

from ebbtide_actors.ports import Commit
from ebbtide_actors.transcript.codec import format_of

from ..stores import SqlStore, open_store, words
from ..stores.database import TextOf

_K1, _B = 1.2, 0.75
_SHORT = 500  # characters; among messages this short, length says little
_NEIGHBOURS = ((-1, 0.7), (1, 0.5), (-2, 0.5), (2, 0.4), (-3, 0.25), (3, 0.25))
_ECHO = 0.2  # credit from a neighbour for a word that the message holds itself
_QUERY, _TERMS, _LITERALS = 2_000, 64, 6  # characters, words and identifiers that count
_POOL = 1_000  # messages that are scored in full
_MOST_READ = 2_000  # messages that are read for an identifier which the index does not place in them
_ALWAYS_SCANNED = 32_000_000  # characters
_SNIPPET, _LEAD = 300, 80

_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about after all also am an and any are as at be been before being both but by can could d did do
        does doing for from had has have having he her here hers him his how i if in into is it its just ll m
        me my of on or our re s she should so some such t than that the their them then there these they this
        those to too us ve very was we were what when where which while who whom whose why will with would you
        your 的 了 是 我 你 吗 呢 吧 啊 什 么 什么""",
    )
)
_NAME = re.compile(r"\w+(?:[-./:@\\]+\w+)*")
_CODE_LIKE = re.compile(r"[_./:@\\]|[a-z][A-Z]|[^\W\d]-?\d|\d-?[^\W\d]|\d-\d|\d{5}")
_PROSE = re.compile(r"\d+(?:st|nd|rd|th|s|am|pm)|e\.g|i\.e|and/or")
_LETTERS = re.compile(rf"[^\W_{words.CJK}]+")
_QUOTED = re.compile(r'"([^"]+)"|`([^`]+)`')


class Hit(Struct, frozen=True):
    """`index` is the message's place in `history()`. Scores compare within one search only."""

    index: int
    snippet: str
    score: float


def search(store: SqlStore, key: int, format: str, text_of: TextOf, query: str, limit: int) -> list[Hit]:
    """The best `limit` messages. It blocks, and first indexes whatever is not yet indexed."""
    query = query[:_QUERY]
    literals = _literals(query)
    terms = _terms(query, literals)
    if limit <= 0 or not (terms or literals):
        return []
    for _ in range(2):  # deleting another conversation can drop this one's index meanwhile
        length = store.read(lambda reading: reading.length(key))
        any(store.index_some(key) for _ in range(length))  # each round adds at least one message
        if not (matches := store.matches(key, terms)).missing:
            break
    if store.read_only and matches.missing:
        return _search_a_copy(store, key, format, text_of, query, limit)

    def texts(indices: Sequence[int]) -> dict[int, str]:
        rows = store.read(lambda reading: reading.rows_at(key, indices))
        return {row.index: text_of(format_of(row, format), row.message) for row in rows}

    holders = {term: set(found) for term, found in zip(terms, matches.holders, strict=True)}
    weights = {term: _rarity(len(found), matches.messages) for term, found in holders.items() if found}
    # Two forms of one word have the same holders, and must not count twice.
    distinct = list({(_stem(term), frozenset(holders[term])): term for term in weights}.values())
    rough: defaultdict[int, float] = defaultdict(float)
    for term in distinct:
        for index in holders[term]:
            rough[index] += weights[term]

    exact: Counter[int] = Counter()
    for literal in literals:
        parts = [holders[word] for word in words.split(literal) if word in holders]
        likely = set.intersection(*parts) if parts else set()
        # Only a scan finds a name inside a longer one. In a huge conversation it is the last resort.
        found = store.holders(key, literal, list(likely)) if matches.characters > _ALWAYS_SCANNED else []
        found = found or store.holders(key, literal)
        ranked = sorted(found, key=lambda index: (index in likely, rough.get(index, 0), index), reverse=True)
        exact.update(_confirm(literal, ranked, likely, texts, limit))

    pool = {*heapq.nlargest(max(limit, _POOL), rough, key=lambda index: (rough[index], index)), *exact}
    lengths, mean = store.lengths(key, list(pool)), matches.characters / max(matches.messages, 1)
    ceiling = 4 * sum(weights.values()) + 1  # above any score for words

    def score(index: int) -> float:
        relative_length = (lengths.get(index, 0) + _SHORT) / (mean + _SHORT)
        fit = (_K1 + 1) / (1 + _K1 * (1 - _B + _B * relative_length))
        credit = sum(weights[term] * _credit(index, holders[term]) for term in distinct)
        return exact[index] * ceiling + fit * credit

    best = heapq.nlargest(limit, ((score(index), index) for index in pool))
    shown = texts([index for _, index in best])
    return [
        Hit(index, _snippet(shown[index], literals, weights), points)
        for points, index in best
        if index in shown
    ]


def _confirm(
    literal: str,
    ranked: list[int],
    likely: set[int],
    texts: Callable[[Sequence[int]], dict[int, str]],
    limit: int,
) -> dict[int, int]:
    """Points for the messages that hold `literal` in their text, and not just somewhere in their JSON."""
    points: dict[int, int] = {}
    wholes = 0
    for start in range(0, len(ranked), 32):
        if wholes >= limit or (ranked[start] not in likely and (len(points) >= limit or start > _MOST_READ)):
            break
        for index, text in texts(ranked[start : start + 32]).items():
            if literal in text:
                is_whole = _whole(literal, text) is not None
                points[index] = _LITERALS + 1 if is_whole else 1
                wholes += is_whole
    return points


def _search_a_copy(
    store: SqlStore, key: int, format: str, text_of: TextOf, query: str, limit: int
) -> list[Hit]:
    """A read-only store cannot finish its index."""
    rows = store.read(lambda reading: reading.rows(key, 0))
    with closing(open_store(":memory:", text_of)) as copy:
        copy.create("", format, b"")
        head = copy.read(lambda reading: reading.head(""))
        assert head
        copy.commit([Commit(key=head.key, revision=1, rows=rows)])
        return search(copy, head.key, format, text_of, query, limit)


def _literals(query: str) -> list[str]:
    """What is looked for word for word: quoted text, identifiers, and a lone token such as `--force`."""
    found = [match[1] or match[2] for match in _QUOTED.finditer(query)]
    names = _NAME.findall(words.CJK_RUN.sub(" ", query))
    found += [name for name in names if _CODE_LIKE.search(name) and not _PROSE.fullmatch(name)]
    lone = query.strip().strip("\"`'").rstrip("?!.,？。")
    is_word = lone.isalpha() and lone[1:].islower() and not words.CJK_RUN.search(lone)
    if len(lone.split()) == 1 and not is_word:
        found.insert(0, lone)
    return [literal for literal in dict.fromkeys(found) if literal.strip()][:_LITERALS]


def _terms(query: str, literals: Sequence[str]) -> list[str]:
    asked = words.distinct(query)
    kept = [*words.distinct(" ".join(literals)), *(word for word in asked if word not in _STOP_WORDS)]
    return list(dict.fromkeys(kept or asked))[:_TERMS]


def _rarity(holders: int, messages: int) -> float:
    return math.log(1 + (max(messages - holders, 0) + 0.5) / (holders + 0.5))


def _credit(index: int, holders: set[int]) -> float:
    near = max((share for offset, share in _NEIGHBOURS if index + offset in holders), default=0.0)
    return 1 + _ECHO * near if index in holders else near


def _whole(literal: str, text: str) -> int | None:
    """Where `literal` first stands on its own: `v1.2.3` does not in `v1.2.30` or `v1.2.3.4`."""
    at = text.find(literal)
    while at >= 0:
        around = text[max(at - 1, 0) : at], text[at + len(literal) : at + len(literal) + 2]
        if not (re.match(r"\w", around[0], re.ASCII) or re.match(r"\w|[.-]\d", around[1], re.ASCII)):
            return at
        at = text.find(literal, at + 1)
    return None


def _snippet(text: str, literals: Sequence[str], weights: dict[str, float]) -> str:
    if len(text) <= _SNIPPET:
        return text
    wholes = [(at, literal) for literal in literals if (at := _whole(literal, text)) is not None]
    places = wholes or [(text.find(literal), literal) for literal in literals if literal in text]
    at, match = places[0] if places else (_densest(text, weights), "")
    start = max(0, min(at - _LEAD, len(text) - _SNIPPET))
    stop = max(start + _SNIPPET, at + len(match))
    return f"{'…' if start else ''}{text[start:stop]}{'…' if stop < len(text) else ''}"


def _densest(text: str, weights: dict[str, float]) -> int:
    """The start of the stretch that holds the most of the query."""
    folded = _fold(text)
    sightings = sorted(sighting for term in weights for sighting in islice(_sightings(folded, term), 200))
    best, best_weight = 0, 0.0
    for first, (start, _, _) in enumerate(sightings):
        seen: dict[str, float] = {}
        for at, term, likeness in islice(sightings, first, first + 100):
            if at > start + _SNIPPET - _LEAD - 20:
                break
            seen[term] = max(seen.get(term, 0), likeness * weights[term])
        if sum(seen.values()) > best_weight:
            best, best_weight = start, sum(seen.values())
    return best


def _sightings(folded: str, term: str) -> Iterator[tuple[int, str, float]]:
    """The database keeps no positions, so another form of a word is recognised by how it begins."""
    # The stem of "tidy" is "tidi".
    root, anywhere = _stem(term).removesuffix("i")[:6] or term, bool(words.CJK_RUN.match(term))
    at = folded.find(root)
    while at >= 0:
        if anywhere:
            yield at, term, 1.0
        elif not _LETTERS.match(folded[max(at - 1, 0) : at]) and (
            word := _LETTERS.match(folded, at, at + 90)
        ):
            if _stem(word[0]) == _stem(term):
                yield at, term, 1.0
            elif len(root) > 3 or len(word[0]) <= len(term) + 1:
                yield at, term, 0.3
        at = folded.find(root, at + 1)


@lru_cache(4096)
def _stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word))  # a stemmer cannot be shared by threads


class _Plain(dict[int, str]):
    def __missing__(self, code: int) -> str:
        letter = chr(code)
        self[code] = (
            letter if words.CJK_RUN.match(letter) else unicodedata.normalize("NFKD", letter)[0].lower()
        )
        return self[code]


def _fold(text: str) -> str:
    """Lower case without accents, with every character where it was."""
    table = _Plain()
    return "".join(
        piece.lower() if piece.isascii() else piece.translate(table) for piece in words.slices(text)
    )
