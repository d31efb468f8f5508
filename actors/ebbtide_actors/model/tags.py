"""The tags that ebbtide puts round text, and how that text is kept from forging them."""

import re

CHECKPOINT = "conversation-checkpoint"
_TAGS = (
    *(CHECKPOINT, "root-goal", "current-request", "tool-answer", "app-notice", "loaded-instructions"),
    *("open-plan", "to-do-list", "changed-files", "model-summary", "tool-calls", "exact-names", "evidence"),
    *("snippet", "resource", "context", "user", "assistant", "system", "tool-call", "tool-result"),
    *("transcript", "earlier-summary"),
)
GAP = "[…]"  # stands where text was left out
_BLANK = r"[\s\u200b-\u200f\u2060\ufeff]*+"
_OPENS_A_TAG = re.compile(rf"<(?={_BLANK}/?{_BLANK}(?:{'|'.join(_TAGS)})(?![\w-]))", re.IGNORECASE)

# How ebbtide's own user-role messages start. A list that it wrote may come back as input.
CHECKPOINT_HEADING = "History, not a new request:"
EVIDENCE_HEADING = "Parts of earlier tool results"
LATE_HEADING = "A result for an earlier tool call has arrived."
AS_TEXT_HEADING = (
    "A record of your own tool calls and their results. It is not from the user; carry on from it."
)
CHECKPOINT_OPENING = f"<{CHECKPOINT}>\n{CHECKPOINT_HEADING}"
OWN_OPENINGS = (CHECKPOINT_OPENING, f"<evidence>\n{EVIDENCE_HEADING}", LATE_HEADING, AS_TEXT_HEADING)


def escape(text: str) -> str:
    """Changes only what could open or close one of our tags, so that code stays quotable."""
    return _OPENS_A_TAG.sub("&lt;", text)


def wrap(tag: str, markup: str, **attributes: object) -> str:
    """Tags markup of ours."""
    assert tag in _TAGS
    listed = "".join(f' {name}="{_attribute(value)}"' for name, value in attributes.items() if value != "")
    gap = "\n" if "\n" in markup else ""
    return f"<{tag}{listed}>{gap}{markup}{gap}</{tag}>"


def quote(tag: str, text: str, **attributes: object) -> str:
    """Tags text that anyone may have written."""
    return wrap(tag, escape(text), **attributes)


def _attribute(value: object) -> str:
    return " ".join(str(value)[:600].split()).replace('"', "&quot;").replace("<", "&lt;").replace(">", "&gt;")


def clip(text: str, characters: int) -> str:
    """The start and the end of `text`."""
    if len(text) <= characters:
        return text
    head = characters * 2 // 3
    return f"{text[:head]} {GAP} {text[len(text) - (characters - head) :]}"
