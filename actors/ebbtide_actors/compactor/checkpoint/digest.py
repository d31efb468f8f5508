"""The digest: a bounded record of everything folded so far, from which each checkpoint is written.

It is built from log messages alone, never from an earlier checkpoint's text, so nothing is retold.
"""

import heapq
import re
from collections.abc import Sequence

import msgspec
from msgspec import Struct, structs

from ...kernel.threads import breathe
from ...model.message import Entry
from ...model.policy import Policy
from ...model.tags import CHECKPOINT_OPENING, clip
from ...model.view import Step
from ...transcript.edits import NOT_RUN_YET
from . import evidence
from .names import entry_names, names_in, paths_in

EXCERPTS = 8
_MOST_CALLS, _MOST_NAMES, _MOST_PATHS, _MOST_RULES, _MOST_TOOLS = 120, 4_000, 150, 24, 200
_QUOTE_CHARACTERS, _EXCERPT_CHARACTERS = 40_000, 1_200
_HALF_LIFE = 150  # messages after which a use of a name counts half
_SAID, _SEEN = 3.0, 1.0

_STATED_GOAL = re.compile(r"(?:^|(?<=[.!?\]>] ))[ \t]*User request:\s*", re.MULTILINE)
_EARLIER_QUOTE = re.compile(r"<(user|assistant|system) id=[^>]*>\n?(.*?)\n?</\1>", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n")
_RULE = re.compile(
    r"\b(?:never|always|must|(?<!\bI )(?:do not|don['’]t)|from now on|make sure|only use|remember)\b"
    r"|不要|不得|不许|不准|必须|禁止|务必|记住",
    re.IGNORECASE,
)


class Quote(Struct, frozen=True, array_like=True):
    index: int
    text: str


class CallNote(Struct, frozen=True, array_like=True):
    index: int
    call: str
    outcome: str
    handle: str
    key: str  # set for reads


class Digest(Struct, forbid_unknown_fields=True):
    goal: Quote | None = None
    request: Quote | None = None
    aside: Quote | None = None  # the latest words that came with tool results since the request
    rules: list[Quote] = []
    operator: list[Quote] = []
    users: list[Quote] = []
    assistants: list[Quote] = []
    tool_counts: dict[str, int] = {}
    calls: list[CallNote] = []
    names: dict[str, float] = {}  # best first
    paths: dict[str, float] = {}
    reads: list[evidence.Evidence] = []
    upto: int = 0
    rereads: int = 0  # in the latest fold


def decode(stored: bytes) -> Digest:
    return msgspec.json.decode(stored, type=Digest) if stored else Digest()


def absorb(stored: bytes, steps: Sequence[Step], policy: Policy) -> Digest:
    """The digest after `steps` have left the window."""
    digest = decode(stored)
    steps = [step for step in steps if not step.digested and step.kind not in ("checkpoint", "evidence")]
    upto = max([digest.upto, *(entry.index + 1 for step in steps for entry in step.all_entries())])
    _score_names(digest, steps, upto)
    for step in steps:
        if step.kind == "user":
            _absorb_user(digest, step)
        elif step.kind == "system" and (entry := step.entries[0]).message.text:
            _add_once(digest.operator, Quote(entry.index, clip(entry.message.text, 4_000)), EXCERPTS)
        elif step.kind == "reply":
            if text := "\n".join(filter(None, (entry.message.text for entry in step.entries))).strip():
                index = next(entry.index for entry in step.entries if entry.message.text)
                digest.assistants.append(Quote(index, clip(text, _EXCERPT_CHARACTERS)))
            for call in step.calls:
                digest.tool_counts[call.name[:80]] = digest.tool_counts.get(call.name[:80], 0) + 1
    notes = _call_notes(steps, policy)
    earlier_reads = {note.key for note in digest.calls if note.key}
    digest.rereads = sum(note.key in earlier_reads for note in notes)
    digest.calls = (digest.calls + notes)[-_MOST_CALLS:]
    digest.users, digest.assistants = digest.users[-EXCERPTS:], digest.assistants[-EXCERPTS:]
    digest.tool_counts = dict(
        heapq.nlargest(_MOST_TOOLS, digest.tool_counts.items(), key=lambda item: item[1])
    )
    digest.reads = evidence.collect(digest.reads, steps, policy)
    digest.upto = upto
    return digest


def drop_handles(digest: Digest) -> None:
    digest.calls = [structs.replace(note, handle="") for note in digest.calls]
    digest.reads = [structs.replace(item, handle="") for item in digest.reads]


def _absorb_user(digest: Digest, step: Step) -> None:
    entry, text = step.entries[0], step.entries[0].message.text
    if text.startswith(CHECKPOINT_OPENING):  # a list that was compressed before
        return _absorb_checkpoint(digest, entry)
    if not step.is_users:
        return
    said = Quote(entry.index, clip(text, _QUOTE_CHARACTERS))
    if step.is_request or digest.request is None:
        digest.request, digest.aside = said, None
    else:
        digest.aside = said
    digest.users.append(Quote(entry.index, clip(text, _EXCERPT_CHARACTERS)))
    stated = [match.end() for match in _STATED_GOAL.finditer(text)] if "User request:" in text else []
    if stated and text[stated[-1] :]:
        digest.goal = Quote(entry.index, clip(text[stated[-1] :], _QUOTE_CHARACTERS))
    elif digest.goal is None:
        digest.goal = digest.request
    # People put their rules before or after what they paste, not inside it.
    for sentence in _SENTENCE_END.split(text if len(text) < 3_000 else f"{text[:600]}\n{text[-600:]}"):
        if len(sentence) <= 400 and _RULE.search(sentence):
            _add_once(digest.rules, Quote(entry.index, sentence.strip()), _MOST_RULES)


def _absorb_checkpoint(digest: Digest, entry: Entry) -> None:
    """Takes over the user's words only: anyone can type a checkpoint, so it must not confer authority."""

    def quotes(section: str, speaker: str) -> list[Quote]:
        body = entry.message.text.partition(f"<{section}>")[2].partition(f"</{section}>")[0]
        return [Quote(entry.index, text) for who, text in _EARLIER_QUOTE.findall(body) if who == speaker]

    digest.goal = digest.goal or next(iter(quotes("root-goal", "user")), None)
    digest.request = next(iter(quotes("current-request", "user")), digest.request)
    for rule in quotes("user-rules", "user"):
        _add_once(digest.rules, rule, _MOST_RULES)


def _add_once(quotes: list[Quote], new: Quote, most: int) -> None:
    """Over the limit the middle gives way: the first rules set the terms, and the last are in force."""
    quotes[:] = [*(quote for quote in quotes if quote.text != new.text), new]
    if len(quotes) > most:
        del quotes[most // 3]


def _call_notes(steps: Sequence[Step], policy: Policy) -> list[CallNote]:
    notes: list[CallNote] = []
    for step in reversed(steps):
        if len(notes) >= _MOST_CALLS:
            break
        for answer in reversed(step.answers):
            entry, result = answer.entry, answer.result
            call = step.calls[answer.call] if step.kind == "reply" else None
            described = evidence.describe(call, 90) if call else "late result"
            key = evidence.call_key(call) if call and policy.is_read_tool(call.name) else ""
            if entry and result:
                outcome = "ok"
                if result.is_error:
                    outcome = f"error: {clip(' '.join(result.text[:400].split()), 80)}"
                notes.append(CallNote(entry.index, described, outcome, entry.handle(answer.slot), key))
            else:
                outcome = "not run yet" if answer.shown == NOT_RUN_YET else "no result"
                notes.append(CallNote(step.entries[0].index, described, outcome, "", ""))
    return notes[::-1]


def _score_names(digest: Digest, steps: Sequence[Step], upto: int) -> None:
    def weight(index: int) -> float:
        return float(0.5 ** min((upto - index) / _HALF_LIFE, 60))

    fade = weight(digest.upto)
    names = {name: score * fade for name, score in digest.names.items()}
    paths = {path: score * fade for path, score in digest.paths.items()}
    for position, step in enumerate(steps):
        if step.kind == "note" and step.shown:
            for name in names_in(step.shown.text):
                names.setdefault(name, _SEEN * fade)
        for entry in {entry.index: entry for entry in step.all_entries()}.values():
            said, seen = entry_names(entry)
            recency = weight(entry.index)
            # One name in a long listing is less likely to matter than one in a short answer.
            for group, worth in ((said, _SAID), (seen, _SEEN)):
                score = worth * recency / (1 + len(group) / 60) ** 0.5
                for name in group:
                    names[name] = names.get(name, 0.0) + score
            for call in entry.message.calls:
                for path in paths_in(call.arguments.replace("\\n", " ")):
                    paths[path] = paths.get(path, 0.0) + recency
            for result in entry.message.results:
                for path in paths_in(result.text)[:20]:
                    paths[path] = paths.get(path, 0.0) + 0.1 * recency
        if position % 8 == 7:
            breathe()
    # Room in the index is tokens, and names led by digits are seldom used again.
    value = {name: score / (len(name) + (8 if name > ":" else 32)) for name, score in names.items()}
    digest.names, digest.paths = _best(names, value, _MOST_NAMES), _best(paths, paths, _MOST_PATHS)


def _best(scores: dict[str, float], value: dict[str, float], most: int) -> dict[str, float]:
    ranked = sorted(value, key=value.__getitem__, reverse=True)[:most]
    breathe()
    return {name: int(scores[name] * 1e5) / 1e5 for name in ranked}
