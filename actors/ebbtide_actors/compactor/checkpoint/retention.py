"""What the digest lets go of, so that it stays bounded."""

from collections.abc import Sequence

from msgspec import structs

from ...model.tags import GAP
from . import person
from .digest import PERSONS, Digest, Quote

_PLAN_LIFE, _ASSENT = 5, 80  # a plan in a reply lapses after so many messages of over so many characters
_END = 240  # characters
_MOST_NOTES = 600  # besides those that have pieces


def forget(digest: Digest, tokens: float) -> None:
    """Keeps the digest bounded. It holds more than a checkpoint can, in case the room should grow."""
    room = int(max(tokens, 8_000))
    said = [quote for quote in digest.quotes if quote.voice in PERSONS]
    kept = person.fit(said, staying(digest, said), room, lambda quote: len(quote.text) // 4 + 10)
    digest.forgotten += sum(quote.voice != "answer" for at, quote in enumerate(said) if at not in kept)
    if digest.goal in said:
        digest.goal = kept[said.index(digest.goal)]
    left = {"reply": room, "chatter": room // 8, "instructions": room, "operator": room // 2}
    left |= {"plan": room // 4, "to-do": room // 4}
    quotes, seen, position = list[Quote](), set[object](), len(said)
    requests, voices = 0, set[str]()
    for quote in reversed(digest.quotes):
        if quote.voice in PERSONS:
            position -= 1
            quotes += [kept[position]] if position in kept else []
            requests += len(quote.text) > _ASSENT
            continue
        if quote.voice == "proposal" and (requests > _PLAN_LIFE or {"proposal", "plan"} & voices):
            quote = structs.replace(quote, voice="reply")
        identity = _identity(quote)
        if identity not in seen and left.get(quote.voice, 1) > 0:
            quotes.append(quote)
            if quote.voice in left:
                left[quote.voice] -= len(quote.text) // 4 + 10
        elif quote.voice == "reply" and quotes and (question := question_before(quotes[-1], quote)):
            quotes.append(question)
        seen.add(identity)
        voices.add(quote.voice)
    digest.quotes = quotes[::-1]
    oldest = len(digest.notes) - _MOST_NOTES
    digest.notes = [note for at, note in enumerate(digest.notes) if note.pieces or at >= oldest]


def question_before(answer: Quote, reply: Quote) -> Quote | None:
    """The end of a reply that a few words answered, since "yes" means nothing alone."""
    if answer.voice != "request" or len(answer.text) > _ASSENT or not 0 < answer.index - reply.index < 4:
        return None
    text = reply.text.rstrip().removeprefix(f"{GAP} ")
    return reply if len(text) <= _END else structs.replace(reply, text=f"{GAP} {text[-_END:]}")


def _identity(quote: Quote) -> object:
    """A newer quote with the same identity replaces an older one."""
    if quote.voice in ("plan", "to-do"):
        return quote.voice, quote.source
    if quote.voice in ("operator", "instructions"):
        return quote.voice, quote.text[:200] if quote.source else quote.text
    return quote


def staying(digest: Digest, said: Sequence[Quote]) -> set[int]:
    request = current_request(digest)
    return {at for at, quote in enumerate(said) if quote is request or quote == digest.goal}


def current_request(digest: Digest) -> Quote | None:
    said = [quote for quote in reversed(digest.quotes) if quote.voice in ("request", "aside") and quote.text]
    return next((quote for quote in said if quote.voice == "request"), said[0] if said else None)
