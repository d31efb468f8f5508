"""Each measure counts a loss when a request lacks its text, and none when the request has it."""

import pytest

from ebbtide.formats import FORMATS
from ebbtide.replay.misses import MEASURES, Misses
from ebbtide.replay.prompt import Reader
from support.fake import assistant, results, user

CHAT = "openai-chat"
LINE = "total = compute_vat(net, country) + shipping"
KEPT = {
    "person": "Please fix the rounding bug.",
    "replies": "The rounding happens too early in the code.",
    "plan": "Round at the very end",
    "lines": LINE,
    "context": "total = compute_vat(net",
    "names": "compute_vat",
}
HISTORY = [
    user(CHAT, KEPT["person"]),
    *assistant(CHAT, KEPT["replies"]),
    user(CHAT, "<system-reminder>Not typed by anyone.</system-reminder>"),
    *assistant(CHAT, "", [("a", "todo", {"items": [{"text": KEPT["plan"], "status": "pending"}]})]),
    *results(CHAT, [("a", "todo", f"12\t{LINE}")]),
]


def missed(text):
    reader, misses = Reader(CHAT, len), Misses([])
    for message in HISTORY:
        misses.add(FORMATS[CHAT].parse(message), reader.message(message))
    [reply] = assistant(CHAT, "", [("b", "edit", {"old": LINE})])
    misses.judge(reader.message(user(CHAT, text)), [FORMATS[CHAT].parse(reply)])
    assert all(share.of == 1 for share in misses.shares.values())
    return {measure for measure, share in misses.shares.items() if share.missed}


@pytest.mark.parametrize("measure", MEASURES)
def test_a_text_satisfies_its_own_measure_and_those_that_it_implies(measure):
    implied = {"lines": {"context", "names"}, "context": {"names"}}.get(measure, set())
    assert missed(f"Kept: {KEPT[measure]}") == set(MEASURES) - {measure} - implied
