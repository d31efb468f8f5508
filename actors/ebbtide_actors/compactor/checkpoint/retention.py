"""What the digest lets go of, so that it stays bounded."""

from collections.abc import Sequence

from msgspec import structs

from . import person
from .digest import PERSONS, Digest, Quote

_PLAN_LIFE, _ASSENT = 5, 80  # a plan in a reply lapses after so many messages of over so many characters
_MOST_NOTES = 600  # besides those that have pieces


def forget(digest: Digest, tokens: float) -> None:
    """Keeps the digest bounded. It holds more than a checkpoint can, in case the room should grow."""
    room = int(max(tokens, 8_000))
    said = [quote for quote in digest.quotes if quote.voice in PERSONS]
    kept = person.fit(said, staying(digest, said), room, lambda quote: len(quote.text) // 4 + 10)
    digest.forgotten += len(said) - len(kept)
    if digest.goal in said:
        digest.goal = kept[said.index(digest.goal)]
    left = {"reply": room, "chatter": room // 8, "instructions": room, "operator": room // 2}
    quotes, seen, position = list[Quote](), set[object](), len(said)
    requests = 0
    for quote in reversed(digest.quotes):
        if quote.voice in PERSONS:
            position -= 1
            quotes += [kept[position]] if position in kept else []
            requests += len(quote.text) > _ASSENT
            continue
        if quote.voice == "proposal" and (requests > _PLAN_LIFE or seen & {"proposal", "plan"}):
            quote = structs.replace(quote, voice="reply")
        identity = _identity(quote)
        if identity not in seen and left.get(quote.voice, 1) > 0:
            quotes.append(quote)
            if quote.voice in left:
                left[quote.voice] -= len(quote.text) // 4 + 10
        seen.add(identity)
    digest.quotes = quotes[::-1]
    oldest = len(digest.notes) - _MOST_NOTES
    digest.notes = [note for at, note in enumerate(digest.notes) if note.pieces or at >= oldest]


def _identity(quote: Quote) -> object:
    """A newer quote with the same identity replaces an older one."""
    if quote.voice in ("plan", "to-do", "proposal"):
        return quote.voice
    if quote.voice in ("operator", "instructions"):
        return quote.voice, quote.text[:200] if quote.source else quote.text
    return quote


def staying(digest: Digest, said: Sequence[Quote]) -> set[int]:
    request = current_request(digest)
    return {at for at, quote in enumerate(said) if quote is request or quote == digest.goal}


def current_request(digest: Digest) -> Quote | None:
    said = [quote for quote in reversed(digest.quotes) if quote.voice in ("request", "aside") and quote.text]
    return next((quote for quote in said if quote.voice == "request"), said[0] if said else None)
