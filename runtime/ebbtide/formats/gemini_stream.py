"""Gemini's stream chunks and usage."""

import re
from itertools import pairwise
from typing import Any

from ebbtide_actors.model.message import Json
from ebbtide_actors.model.usage import Report, Usage

from .base import Accumulator
from .fields import fields, figure
from .gemini_keys import CALL, SIGNATURE, key_in, snaked
from .normalize import plain

_PATH_STEP = re.compile(r"""\[(\d+)\]|\[['"](.*?)['"]\]|\.([^.\[]+)""")


def read_usage(metadata: Any) -> Report | None:
    if not (counts := snaked(metadata)):
        return None
    prompt, by_tools = figure(counts, "prompt_token_count"), figure(counts, "tool_use_prompt_token_count")
    output = figure(counts, "candidates_token_count") + figure(counts, "thoughts_token_count")
    read = figure(counts, "cached_content_token_count")
    occupancy = figure(counts, "initial_prompt_token_count") or prompt
    return Report(Usage(max(prompt + by_tools, read), output, read), occupancy)


def _put(arguments: Json, path: str, value: Any, goes_on: bool) -> None:
    """Sets the value at a JSON path such as $.a[0].b. A list's items come in order."""
    steps = [int(index) if index else quoted or name for index, quoted, name in _PATH_STEP.findall(path)]
    holder: Any = arguments
    for step, following in pairwise([*steps, None]):
        if step == len(holder) if isinstance(holder, list) else step not in holder:
            fresh: Any = [] if isinstance(following, int) else {}
            holder.append(fresh) if isinstance(holder, list) else holder.update({step: fresh})
        if following is None:
            holder[step] = holder[step] + (value or "") if goes_on else value
        holder = holder[step]


class GeminiAccumulator(Accumulator):
    def __init__(self) -> None:
        self._parts: list[tuple[Json, list[str]]] = []  # each with the text that goes on from it
        self._usages: list[Any] = []
        self._finish: Any = None
        self._feedback: Any = None
        self._open_call: Json | None = None  # whose arguments Vertex is still streaming
        self._open_text = ""  # the path of an argument whose text goes on

    def feed(self, event: Any) -> None:
        chunk = fields(event)
        if usage := chunk.get("usageMetadata") or chunk.get("usage_metadata"):
            self._usages.append(usage)
        if not (candidates := chunk.get("candidates")):
            self._feedback = chunk.get("promptFeedback") or chunk.get("prompt_feedback") or self._feedback
            self.error = plain(chunk, "event") if chunk.get("error") else self.error
            return
        candidate = fields(candidates[0])
        self._finish = candidate.get("finishReason") or candidate.get("finish_reason") or self._finish
        for part in fields(candidate.get("content") or {}).get("parts") or ():
            found = fields(part)
            text, last = found.get("text"), self._parts[-1] if self._parts else None
            signed = found.get(SIGNATURE[0]) or found.get(SIGNATURE[1])
            goes_on = last and last[1] and last[0].get("thought") == found.get("thought")
            if key_in(found, CALL) and self._takes_piece(plain(part, "event")):
                continue
            if last and goes_on and text is not None and not signed:
                last[1].append(text)
            elif text != "" or signed:  # a signed part is never merged with another
                self._parts.append((plain(part, "event"), [text] if text and not signed else []))

    def _takes_piece(self, part: Json) -> bool:
        piece = snaked(part[key := key_in(part, CALL) or CALL[0]])
        if self._open_call is None:
            if not (piece.get("will_continue") or piece.get("partial_args")):
                return False
            self._open_call = {name: piece[name] for name in ("id", "name") if piece.get(name)} | {"args": {}}
            self._parts.append((part | {key: self._open_call}, []))
        for argument in map(snaked, piece.get("partial_args") or ()):
            path = argument["json_path"]
            values = (argument.get(f"{kind}_value") for kind in ("string", "number", "bool"))
            value = next((value for value in values if value is not None), None)
            _put(self._open_call["args"], path, value, goes_on=path == self._open_text)
            self._open_text = path if argument.get("will_continue") else ""
        if not piece.get("will_continue"):
            self._open_call = None
        return True

    def _joined(self) -> list[Json]:
        whole = self._parts[:-1] if self._open_call else self._parts  # half a call must not run
        return [part | {"text": "".join(pieces)} if pieces else part for part, pieces in whole]

    def _usage(self) -> Json:
        """Counts are cumulative, and a field can vanish from later chunks."""
        merged: Json = {}
        for usage in self._usages:
            merged |= {key: value for key, value in fields(usage).items() if type(value) is int}
        return merged

    def whole(self) -> Json | None:
        feedback = plain(self._feedback, "event")
        if not self._finish and not snaked(feedback).get("block_reason"):
            return None
        candidate = {"content": {"role": "model", "parts": self._joined()}, "finishReason": self._finish}
        return {"candidates": [candidate], "usageMetadata": self._usage(), "promptFeedback": feedback}

    def text(self) -> str:
        return "".join(part.get("text") or "" for part in self._joined() if not part.get("thought"))

    def usage(self) -> Report | None:
        return read_usage(self._usage())
