"""A seeded coding agent: each step reads a file, and gets about 1,500 tokens that it has not seen before."""

import functools
import itertools
import json
import random
from dataclasses import dataclass, replace
from pathlib import Path

import tiktoken

from .common import Json

RESULT_TOKENS = 1_500
TOOL = "read_file"
TASK = "Find out why the nightly build fails, and fix it."

_LINES_IN_RESULT, _LINES_IN_POOL = 116, 30_000
_WORDS = (
    "account address batch buffer cache channel client column config cursor depth digest entry error event "
    "field filter frame handle header index item label layer ledger limit lock member message node offset "
    "option order owner packet page parser path payload policy queue range record region reply request "
    "route schema scope segment signal socket source state stream table target token value window worker"
)
_VERBS = "build check close decode encode fetch find flush load merge open parse read render resolve update"
_SHAPES = (
    "def {verb}_{a}(self, {b}: {C}, {d}: int = {n}) -> {C}{E}:",
    '    """Returns the {a} of this {b}, unless its {d} is missing."""',
    "    {a}_{b} = self.{verb}_{d}({b}, {a}={d})",
    "    if {a}.{b} is None or len({d}) > {n}:",
    '        raise {C}Error(f"cannot {verb} the {a}: {{{b}!r}}")',
    "    for {a} in {b}.{d}s:",
    "        {a}s.append({C}{E}({b}, {d}))",
    "    # The {a} must outlive the {b}, so {verb} the {d} first.",
    "    return await {a}.{verb}({b}_{d}, timeout={n})",
    "from {a}.{b} import {C}{E}, {verb}_{d}",
    "class {C}{E}({C}):",
)


def count(text: str) -> int:
    return len(tiktoken.get_encoding("o200k_base").encode_ordinary(text))


def steps_in(tokens: int) -> int:
    return round(tokens / RESULT_TOKENS)


@dataclass(frozen=True)
class Turn:
    """What a model said, its call, and the result."""

    id: str
    text: str
    arguments: Json
    result: str
    tokens: int


class Workload:
    """Equal seeds give equal results. With a corpus, its tool results are cut to the same size."""

    def __init__(self, corpus: Path | None = None, seed: int = 0) -> None:
        self._chance, self._numbers, self._seed = random.Random(seed), itertools.count(), seed
        self._corpus, self._turns = corpus, itertools.count(seed * 1_000)
        self._pieces = _corpus_pieces(corpus) if corpus else []
        self._lines = [] if corpus else _lines()

    def read(self) -> tuple[str, Json, str]:
        """A call's id, its arguments and its result."""
        serial = f"{self._seed}_{next(self._numbers)}"
        path = f"src/module_{serial}.py"
        if self._pieces:
            body = self._chance.choice(self._pieces)
        else:
            body = "\n".join(self._chance.choices(self._lines, k=_LINES_IN_RESULT))
        return f"call_{serial}", {"path": path}, f"# {path}\n{body}"

    def turn(self) -> Turn:
        """With a corpus, one of its own steps in order, at its own size."""
        id, arguments, text = self.read()
        if not self._corpus:
            return Turn(id, "", arguments, text, RESULT_TOKENS)
        turns = _corpus_turns(self._corpus)
        return replace(turns[next(self._turns) % len(turns)], id=id)

    def turns(self, tokens: int) -> list[Turn]:
        found: list[Turn] = []
        while tokens > 0:
            found.append(self.turn())
            tokens -= found[-1].tokens
        return found

    def step(self, characters: int | None = None) -> list[Json]:
        """A call and its result as OpenAI Responses items, which the peer stores as they are."""
        id, arguments, text = self.read()
        return [
            {"type": "function_call", "call_id": id, "name": TOOL, "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "call_id": id, "output": text[:characters]},
        ]

    def history(self, tokens: int) -> list[Json]:
        steps = (self.step() for _ in range(steps_in(tokens)))
        return [{"role": "user", "content": TASK}, *itertools.chain.from_iterable(steps)]


def text_of(item: Json) -> str:
    return item.get("output") or item.get("arguments") or item["content"]


@functools.cache
def _lines() -> list[str]:
    chance, words, verbs = random.Random(0), _WORDS.split(), _VERBS.split()

    def line() -> str:
        a, b, c, d, e = chance.sample(words, 5)
        return chance.choice(_SHAPES).format(
            a=a, b=b, C=c.title(), d=d, E=e.title(), verb=chance.choice(verbs), n=chance.randrange(5_000)
        )

    return [line() for _ in range(_LINES_IN_POOL)]


@functools.cache
def _corpus_pieces(corpus: Path) -> list[str]:
    from ebbtide.formats import FORMATS

    from .corpus import long_transcripts

    encoding, tokens = tiktoken.get_encoding("o200k_base"), []
    for recording in long_transcripts(corpus, FORMATS).values():
        for message in map(FORMATS[recording.format].parse, recording.messages):
            for result in message.results:
                tokens += encoding.encode_ordinary(result.text + "\n")
    starts = range(0, len(tokens) - RESULT_TOKENS, RESULT_TOKENS)
    return [encoding.decode(tokens[start : start + RESULT_TOKENS]) for start in starts]


@functools.cache
def _corpus_turns(corpus: Path) -> list[Turn]:
    from ebbtide.formats import FORMATS

    from .corpus import long_transcripts

    turns, said, calls = [], "", {}
    for recording in long_transcripts(corpus, FORMATS).values():
        for message in map(FORMATS[recording.format].parse, recording.messages):
            said += message.text if message.role == "assistant" else ""
            calls |= {call.id: call for call in message.calls}
            for result in (result for result in message.results if result.call_id in calls):
                given = calls[result.call_id].parsed_arguments()
                arguments = given if isinstance(given, dict) else {"input": given}
                tokens = count(f"{said} {json.dumps(arguments)} {result.text}")
                turns.append(Turn("", said.strip(), arguments, result.text or "Done.", tokens))
                said = ""
    return turns
