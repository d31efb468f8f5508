"""The person's words, and what gives way when they outgrow their room."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from ...kernel.threads import paced
from .digest import Quote
from .fitting import ceiling, shortened

_TYPED = 700  # tokens; the middle of a longer message is taken to be pasted
_NEWEST = 0.3  # of the room, for the latest messages whatever they say
_ANSWERS = 0.3  # of the room; a tool may only seem to have asked a person
_RARE = 4  # messages
_GREETING = re.compile(
    r"(?:\W*(?:hi|hello|hey|yo|there|again|good (?:morning|afternoon|evening|day)|how are you|are you"
    r"|thanks|test|ping|ok|bonjour|salut|hola|hallo|ciao|olá"
    r"|привет|你好|您好|在吗|こんにちは|안녕하세요)\b){1,5}(?-i: [A-Z]\w+)?\W*",
    re.IGNORECASE,
)
_TERMS = re.compile(
    r"(?<!\bI )(?<!\bI've )(?<!\bI'll )\b(?:never|always|must|do not|don['’]?t)\b"
    r"|\b(?:I (?:don['’]?t|do not|never) want|I prefer|from now on|going forward|make sure|remember|avoid"
    r"|only (?:use|ever|if|when|after)|use only|each time|every time|whenever|after (?:each|every)|rule"
    r"|no longer|allowed|forbidden|you (?:may|can now)|instead|unless|allerg\w+|désormais|deadline|budget"
    r"|jamais|toujours|ne \w+ pas|nunca|siempre|sempre|niemals|immer|nicht|никогда|всегда|нельзя)\b"
    r"|不要|不得|不许|不准|必须|禁止|务必|记住|可以了|过敏|以后|今后|别用|しないで|必ず|하지 마",
    re.IGNORECASE,
)
_WORD = re.compile(r"[\u3400-\u9fff]{2}|[^\W\d_\u3400-\u9fff]{4,}")


def is_greeting(said: Quote) -> bool:
    return len(said.text) < 60 and not said.attachments and bool(_GREETING.fullmatch(said.text))


def fit(
    said: Sequence[Quote], stay: Collection[int], room: float, cost: Callable[[Quote], int]
) -> dict[int, Quote]:
    """The messages that are kept, by their position in `said`. Those at `stay` are at most shortened."""
    kept = dict(enumerate(said))
    costs = {at: cost(quote) for at, quote in paced(kept.items())}

    def drop(positions: Sequence[int]) -> None:
        excess = sum(costs.values()) - room
        for at in positions:
            if excess > 0 and at in kept and at not in stay:
                excess -= costs.pop(at)
                del kept[at]

    def shorten(positions: Collection[int], least: float) -> None:
        most = max(least, ceiling([costs[at] for at in positions], sum(costs.values()) - room))
        for at in [at for at in positions if costs[at] > most]:
            kept[at], costs[at] = shortened(said[at], most, cost)

    if sum(costs.values()) <= room:
        return kept
    latest = {(quote.text, quote.source): at for at, quote in kept.items()}
    drop([at for at, quote in kept.items() if latest[quote.text, quote.source] != at])
    answers, left = [at for at in reversed(kept) if said[at].voice == "answer"], room * _ANSWERS
    shorten(answers, max(60, left / 3))
    drop([at for at in answers if (left := left - costs[at]) < 0][::-1])
    shorten([at for at in kept if at not in stay], max(60, min(_TYPED, room / 5)))
    shorten([at for at in kept if at in stay], max(60, room / 3))
    if sum(costs.values()) > room:
        binding, newest = _binding(kept), room * _NEWEST
        recent = {at for at in reversed(kept) if (newest := newest - costs[at]) >= 0}
        drop([at for at in kept if at not in binding and at not in recent])
        drop([at for at in kept if at not in binding and costs[at] > room / 10])
        drop([at for at in answers[:0:-1] if at in kept])
        drop(list(kept))  # oldest first, so that a rule never outlasts its lifting
        shorten(list(kept), 0)
    return kept


def _binding(said: dict[int, Quote]) -> set[int]:
    """The messages that set terms, and the later ones that speak of the same thing and so may lift them."""
    words = {at: set(_WORD.findall(quote.text.lower())) for at, quote in paced(said.items())}
    spread = Counter(word for used in words.values() for word in used)
    binding, subjects = set(), set[str]()
    for at, quote in paced(said.items()):
        terms = list(_TERMS.finditer(quote.text))
        if terms or quote.voice == "answer" or not subjects.isdisjoint(words[at]):
            binding.add(at)
        for term in terms:
            near = _WORD.findall(quote.text[term.end() : term.end() + 80].lower())
            subjects.update(word for word in near if spread[word] <= _RARE)
    return binding
