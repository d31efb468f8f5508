"""Previews: the start and end of a large text, and how to get the rest."""

from collections.abc import Callable

from .message import OWN_TEXT, Entry, Shown
from .setup import Setup

# Says where the whole text of a slot is.
Pointer = Callable[[Entry, int], str]

SMALLEST = 60  # tokens; about the notice alone
_LARGEST = 2_500


def pointer_for(setup: Setup) -> Pointer:
    way = "read it with tool_result_read, handle" if setup.can_recall else "the whole text is stored as"
    return lambda entry, slot: f"{way} {entry.handle(slot)}"


def may_need_preview(size: int, setup: Setup) -> bool:
    """False where bytes alone prove a message small, so that it need not be counted before it is written."""
    return size > min(
        setup.policy.max_output_size, min(setup.budget, setup.policy.working_tokens or setup.budget) // 8
    )


def is_large(entry: Entry, slot: int, cap: int, setup: Setup) -> bool:
    result, most = entry.message.results[slot], setup.policy.max_output_size
    if result.rigid:
        return False
    if len(result.text) * 4 > most and len(result.text[: most + 1].encode()) > most:
        return True
    # A picture has no preview, so it stays for as long as the request fits.
    return entry.counts.results[slot] > cap and not result.media


def preview_on_arrival(entry: Entry, cap: int, setup: Setup) -> dict[int, Shown]:
    return {
        slot: preview(entry, slot, preview_size(cap, setup), setup, pointer_for(setup))
        for slot in range(len(entry.message.results))
        if is_large(entry, slot, cap, setup)
    }


def preview_size(cap: int, setup: Setup) -> int:
    return max(SMALLEST, min(cap // 3, _LARGEST, setup.policy.max_output_size // 8))


def preview(entry: Entry, slot: int, tokens: int, setup: Setup, pointer: Pointer) -> Shown:
    text = entry.message.slot_text(slot)
    media = entry.message.media if slot == OWN_TEXT else entry.message.results[slot].media
    attached = f" and {len(media)} attachment(s)" if media else ""
    where = pointer(entry, slot)
    kept = min(len(text), max(0, tokens - 30) * 4)
    while True:
        head = kept * 2 // 3
        notice = f"[{len(text) - kept:,} of {len(text):,} characters{attached} left out; {where}]"
        shown = "\n".join(filter(None, (text[:head], notice, text[len(text) - (kept - head) :])))
        counted = setup.count(shown)
        if counted <= tokens or not kept:
            return Shown(shown, counted)
        kept = int(kept * tokens / counted * 0.9)
