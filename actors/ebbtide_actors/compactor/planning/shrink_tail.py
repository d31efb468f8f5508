"""The last resort, for a tail that is too large by itself: previews for its largest parts."""

from collections.abc import Sequence

from msgspec import structs

from ...model import previews
from ...model.message import OWN_TEXT, Shown
from ...model.view import Answer, Step
from ..checkpoint import fitting
from .strategies import Draft


def squeeze(draft: Draft, beside: float, least: float) -> Draft:
    """Shortens results to reach the target, and anyone's words only to get under the hard limit.

    `beside` is the checkpoint, which can shrink to the share `least` of that.
    """
    room = draft.room
    tail = list(draft.steps[draft.cut :])
    if (excess := room.total(tail) + beside - room.unread) > 0:
        # A picture cannot be previewed, so the newest is kept unless the hard limit is at stake.
        tail = _shorten_results(draft, tail, excess, spare_media=room.total(tail[-1:]) + beside < room.hard)
    if room.total(tail) + beside * least > room.hard:
        tail = _shorten_words(draft, tail, room.total(tail) + beside - room.unread)
    steps = (*draft.steps[: draft.cut], *tail)
    return draft.after("truncate_large_outputs", steps=steps) if steps != draft.steps else draft


def _ceiling(sizes: Sequence[float], excess: float) -> int:
    return max(previews.SMALLEST, int(fitting.ceiling(sizes, excess)) - 8)


def _shorten_results(draft: Draft, tail: list[Step], excess: float, spare_media: bool) -> list[Step]:
    def cost(step: Step, answer: Answer) -> float:
        result = answer.result
        if not result or result.rigid or (spare_media and result.media and step is tail[-1]):
            return 0
        return draft.room.cost(Step("late", 0, load=answer.load))

    ceiling = _ceiling([cost(step, answer) for step in tail for answer in step.answers], excess)

    def shortened(step: Step, answer: Answer) -> Answer:
        if answer.entry is None or cost(step, answer) <= ceiling + 8:
            return answer
        shown = previews.preview(answer.entry, answer.slot, ceiling, draft.setup, draft.pointer)
        return structs.replace(answer, shown=shown)

    revised = [tuple(shortened(step, answer) for answer in step.answers) for step in tail]
    return [
        s if s.answers == answers else s.changed(answers=answers)
        for s, answers in zip(tail, revised, strict=True)
    ]


def _shorten_words(draft: Draft, tail: list[Step], excess: float) -> list[Step]:
    def cost(step: Step) -> float:
        if not step.entries:
            return 0
        return draft.room.cost(step) - sum(
            a.load.tokens for a in step.answers if a.result and not a.result.rigid
        )

    ceiling = _ceiling([cost(step) for step in tail], excess)

    def shortened(step: Step) -> Step:
        if cost(step) <= ceiling + 40:
            return step
        entries = [entry for entry in step.entries if entry.message.own_text() or entry.message.media]
        parts = [
            previews.preview(e, OWN_TEXT, ceiling // len(entries), draft.setup, draft.pointer)
            for e in entries
        ]
        shown = Shown(
            "\n".join(part.text for part in parts) or "[left out]", sum(part.tokens for part in parts)
        )
        # Arguments cannot be cut and stay valid, so a reply with calls is shown as text.
        answers = tuple(
            structs.replace(a, shown=previews.preview(a.entry, a.slot, ceiling, draft.setup, draft.pointer))
            if a.entry and a.result and a.result.rigid
            else a
            for a in step.answers
        )
        return step.changed(shown=shown, answers=answers, stripped=True, flat=bool(step.calls))

    return [shortened(step) for step in tail]
