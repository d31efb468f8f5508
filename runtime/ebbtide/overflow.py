"""Tells a provider's "too large" from throttling and every other error."""

import re
from typing import Any

from ebbtide_actors.budget.rules import Overflow

_THROTTLED = re.compile(r"rate.?limit|quota|per (?:min|day|hour)|\bTP[MD]\b|many requests|throttl", re.I)
_TOO_MANY_BYTES = re.compile(
    r"request_too_large|(?:entity|payload|body) too large|payload size exceeds|exceeds the maximum (?:\w+ )?size"
    r"|maximum allowed number of bytes",
    re.IGNORECASE,
)
_N, _M = r"(?P<requested>\d[\d,]*)", r"(?P<maximum>\d[\d,]*)"
# Those with figures come first. `total` is a count that includes the reserved output.
_TOO_MANY_TOKENS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        rf"prompt is too long: {_N} tokens > {_M}",
        rf"exceed context limit: {_N} \+ \d+ > {_M}",
        rf"input token count \({_N}\) exceeds the maximum number of tokens allowed \({_M}\)",
        rf"maximum context length is {_M}.{{0,200}}?(?:resulted in |request has |\(){_N}"
        r" (?:input )?(?:tokens|in the|of text)",
        rf"maximum context length is {_M}(?:.{{0,80}}?requested (?:about )?(?P<total>\d[\d,]*))?",
        rf"exceeds? the configured limit of {_M}(?:.{{0,80}}?resulted in {_N})?",
        rf"exceeded model token limit: {_M}(?: \(requested: (?P<total>\d+))?",
        rf"n_prompt_tokens\W+{_N}\W+n_ctx\W+{_M}",
        rf"prompt contains {_N} tokens.{{0,80}}too large for model with {_M}",
        r"context_length_exceeded|exceeds? the context window|context window exceeds limit|prompt is too long"
        r"|input token length too long|exceed_context_size_error|exceeds the available context size"
        r"|input is too long|input token count.{0,40}exceeds|reduce the length of the messages"
        r"|maximum context length|maximum prompt length",
    )
]


def find_overflow(error: Any, reserve: int) -> Overflow | None:
    """`error` is an SDK's exception, or an error body as a dict or text."""
    cause = getattr(error, "__cause__", None)  # frameworks wrap the SDK's exception
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    text = f"{error} {getattr(error, 'body', '')} {cause or ''}"[:20_000]
    if status == 429 or _THROTTLED.search(text):
        return None
    for pattern in _TOO_MANY_TOKENS:
        if match := pattern.search(text):
            figures = {
                name: int(value.replace(",", "")) for name, value in match.groupdict().items() if value
            }
            requested = figures["total"] - reserve if "total" in figures else figures.get("requested")
            return Overflow(requested=requested, maximum=figures.get("maximum"))
    return Overflow(in_bytes=True) if status == 413 or _TOO_MANY_BYTES.search(text) else None
