"""Tells a provider's "too large" from throttling and every other error."""

import re
from typing import Any

from ebbtide_actors.model.usage import Overflow

_THROTTLED = re.compile(r"rate.?limit|quota|per (?:min|day|hour)|\bTP[MD]\b|many requests|throttl", re.I)
_TOO_MANY_BYTES = re.compile(
    r"request_too_large|(?:entity|payload|body) too large|payload size exceeds"
    r"|exceeds the maximum (?:\w+ )?size|maximum allowed number of bytes"
    r"|too much media|string with maximum length \d{7}",
    re.IGNORECASE,
)
_CAUSES = 5
_N, _M = r"(?P<requested>\d[\d,]*)", r"(?P<maximum>\d[\d,]*)"
# Those with figures come first. `total` is a count that includes the reserved output.
_TOO_MANY_TOKENS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        rf"prompt is too long: {_N} tokens > {_M}",
        rf"exceed context limit: {_N} \+ \d+ > {_M}",
        rf"input token count \({_N}\) exceeds the maximum number of tokens allowed \({_M}\)",
        rf"maximum context length is {_M}.{{0,200}}?(?:resulted in |request has |contains (?:at least )?|\()"
        rf"{_N} (?:input )?(?:tokens|in the|of text)",
        rf"maximum context length is {_M}(?:.{{0,80}}?requested (?:about )?(?P<total>\d[\d,]*))?",
        rf"exceeds? the configured limit of {_M}(?:.{{0,80}}?resulted in {_N})?",
        rf"exceeded model token limit: {_M}(?: \(requested: (?P<total>\d+))?",
        rf"n_prompt_tokens\W+{_N}\W+n_ctx\W+{_M}",
        rf"prompt contains {_N} tokens.{{0,80}}too large for model with {_M}",
        rf"maximum prompt length is {_M} but the request contains {_N}",
        rf"current length is {_N} while limit is {_M}",
        rf"prompt token count of {_N} exceeds the limit of {_M}",
        rf"input token count (?:is )?\(?{_N}\)?.{{0,40}}?(?:supports up to|tokens allowed) \(?{_M}",
        rf"input token count exceeds the maximum number of tokens allowed \(?{_M}",
        rf"(?:prompt|input) \((?:length )?{_N}(?: tokens)?\) is longer than the [^\d]{{0,40}}{_M}",
        rf"input length \(?{_N}\)? (?:tokens )?exceeds [^\d]{{0,60}}{_M}",
        rf"input too long: {_N} input tokens, limit is {_M}",
        rf"passed {_N} input tokens.{{0,120}}?context length is only {_M}",
        rf"`inputs` tokens \+ `max_new_tokens` must be <= {_M}\. Given: {_N}",
        rf"maximum context length of {_M}(?:.{{0,60}}?total of (?P<total>\d+))?",
        r"context_length_exceeded|exceeds? the context window|context window exceeds limit|prompt is too long"
        r"|input token length too long|exceed_context_size_error|exceeds the available context size"
        r"|input is too long|input token count.{0,40}exceeds|reduce the length of the messages"
        r"|maximum context length|maximum prompt length|prompt exceeds max length"
        r"|(?:longer|greater) than the (?:model.{1,3}s )?context length|exceeded max context length"
        r"|exceed context limit|maximum context limit|maximum (?:input|model) length|input tokens exceeded"
        r"|too many (?:input|total text) (?:tokens|bytes)|prompt too long|token limit exceeded"
        r"|number of tokens allowed|context.(?:length|window|size).(?:has been )?exceeded"
        r"|model_max_prompt_tokens_exceeded|range of input length|`inputs` must have less than"
        r"|tokens to keep from the initial prompt|exceeds? the (?:max\w* )?context",
    )
]


def refusal_in(error: Any) -> str:
    """The words of a refused request; none for throttling or a bad key. `error` is an exception or a body."""
    chain = [error]  # frameworks wrap the SDK's exception
    while (cause := getattr(chain[-1], "__cause__", None)) and len(chain) < _CAUSES:
        chain.append(cause)
    if group := next((link for link in chain if isinstance(link, BaseExceptionGroup)), None):
        return " ".join(map(refusal_in, group.exceptions[:_CAUSES]))  # one for each model that was tried
    statuses = [_status(link) for link in chain]
    text = " ".join(f"{link} {_body(link)}"[:20_000] for link in chain)
    if any(status in (401, 403, 429) for status in statuses) or _THROTTLED.search(text):
        return ""
    return f"{text} payload too large" if 413 in statuses else text


def find_overflow(text: str, reserve: int) -> Overflow | None:
    for pattern in _TOO_MANY_TOKENS:
        if match := pattern.search(text):
            figures = {
                name: int(value.replace(",", "")) for name, value in match.groupdict().items() if value
            }
            requested = max(0, figures["total"] - reserve) if "total" in figures else figures.get("requested")
            return Overflow(requested=requested, maximum=figures.get("maximum"))
    return Overflow(in_bytes=True) if _TOO_MANY_BYTES.search(text) else None


def _status(error: Any) -> Any:
    if isinstance(error, dict):
        inner = error.get("error")
        return (inner if isinstance(inner, dict) else error).get("code")
    by_response = getattr(getattr(error, "response", None), "status_code", None)
    return getattr(error, "status_code", None) or by_response or getattr(error, "code", None)


def _body(error: Any) -> Any:
    try:
        return getattr(error, "body", None) or error.response.text
    except Exception:  # no response, or a streamed one that was never read
        return ""
