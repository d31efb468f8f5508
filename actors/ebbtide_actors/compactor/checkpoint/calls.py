"""What one call and its result leave in the digest."""

import re
from typing import Any

from msgspec import Struct

from ...model.message import OWN_TEXT, Call, Entry, Result, leaves
from ...model.policy import Policy
from ...model.tags import GAP, clip
from ...model.view import Answer, Step
from ...transcript.edits import NOT_RUN_YET
from . import evidence, pieces, shapes
from .digest import Note, Piece, Quote
from .folders import Folders
from .names import files_in
from .rewrites import Rewrite, paths_in, rewrites

SHORT = 240  # characters of a result that its call's line holds whole
_TARGET, _VERDICT = 400, 900
_SETTING = re.compile(r"timeout|_ms$|Ms$|max_.*(?:tokens|chars)")  # these say nothing of what was done
_LEAST_VERDICT = 30  # an exit code alone does not say what went wrong
_LEAST_INSTRUCTIONS = 200


class Trace(Struct, gc=False):
    notes: list[Note]
    quotes: list[Quote] = []
    rewrites: list[Rewrite] = []
    records: list[Piece] = []
    wrote: list[str] = []  # files, where the result confirms it
    loads_skill: bool = False


def trace(step: Step, answer: Answer, at: int, policy: Policy) -> Trace:
    call = step.calls[answer.call] if step.kind == "reply" else Call("", "late result", "")
    caller = next((entry for entry in step.entries if call in entry.message.calls), None)
    parsed, result, name = call.parsed_arguments(), answer.result, call.name[:80]
    fields: dict[str, Any] = parsed if isinstance(parsed, dict) else {}
    reads, plain = policy.is_read_tool(call.name), call.plain_arguments()
    changes = [] if reads else rewrites(call, fields)
    written = [change for change in changes if change.new or change.old]
    to_do = shapes.to_do_list(fields)
    plan = to_do or shapes.plan_in(fields)
    files = tuple(dict.fromkeys([change.file for change in written] or paths_in(fields) or files_in(plain)))
    # What a call wrote or planned is quoted elsewhere, and only while it holds.
    target = " ".join(files) if written else GAP if plan else _target(fields, plain)
    index = (answer.entry or step.entries[0]).index
    note = Note("call", index, at, f"{name}({clip(target, _TARGET)})", files=files)
    note.key = evidence.call_key(call) if caller else ""
    found = Trace([note], rewrites=changes, loads_skill=shapes.loads_a_skill(call))
    if not (answer.entry and result):
        note.outcome = (
            "not run yet" if answer.shown == NOT_RUN_YET else "not run" if call.void else "no result"
        )
        found.rewrites = [] if call.void else changes
        return found

    note.handle = answer.entry.handle(answer.slot)
    found.records = tell(note, result, name, quiet=reads)
    text = "\n".join(piece.text for piece in found.records)
    refused = not reads and shapes.is_refusal(result.text)
    failed = refused or result.is_error
    instructs = found.loads_skill or shapes.is_instructions(result.text, files)
    if refused or (not reads and not changes and shapes.asks_a_person(call, fields, text)):
        question = f"{name}({clip(shapes.questions_in(fields) or target, _TARGET)})"
        found.quotes.append(Quote(index, "answer", result.text, question))
    elif instructs and len(text) > _LEAST_INSTRUCTIONS and not (failed or changes):
        found.quotes.append(Quote(index, "instructions", text, note.source))
    if not caller:
        return found

    if written and failed:  # a command, unlike an edit, may fail after it wrote
        found.rewrites = []
    elif written and shapes.confirms(text):
        found.wrote = list(files)
        found.notes[:0] = _written(call, caller, at, written)
        if not note.pieces:  # a receipt; one line will do for all edits of these files
            note.told, note.key = "", note.source
    elif plan and not failed:
        found.quotes.insert(0, Quote(caller.index, "to-do" if to_do else "plan", plan, name))
    elif len(target) > _TARGET * 0.6 and not written:
        found.notes.insert(0, _input(caller, at, name, files, plain))
        found.notes[0].key = note.key
    return found


def tell(note: Note, result: Result, tool: str = "", quiet: bool = False) -> list[Piece]:
    """Fills in what the result says. A read's text may speak of failures without being one."""
    note.outcome = "error" if result.is_error else ""
    parts = pieces.cut(result.text.removeprefix("Error:").lstrip() if result.is_error else result.text, tool)
    text = "\n".join(part.text for part in parts)
    verdict = "" if quiet and not result.is_error else "\n".join(pieces.verdict(text))
    note.is_check = bool(verdict) or result.is_error
    if len(text) <= SHORT and not any(part.subject for part in parts):
        note.told = text
    else:
        is_bare = result.is_error and len(verdict) < _LEAST_VERDICT
        note.told = clip(text if is_bare else verdict or pieces.unfinished(result.text), _VERDICT)
        note.pieces, note.last_piece = tuple(parts), len(parts) - 1
    if result.media:
        note.told += f" [{len(result.media)} attachment(s), not shown]"
    return parts


def describe(note: Note, folders: Folders, characters: int = 180) -> str:
    return clip(folders.shorten(note.source), characters)


def _target(fields: dict[str, Any], plain: str) -> str:
    """Text speaks for itself, and so does a lone value. Beside others, a number needs its label."""
    if len(fields) > 1:
        shown = (
            value if isinstance(value, str) else f"{key}={' '.join(leaves(value))}"
            for key, value in fields.items()
            if (value or value == 0) and not (isinstance(value, int) and _SETTING.search(key))
        )
        plain = ", ".join(shown)
    return " ".join(plain[:4_000].split())


def _written(call: Call, caller: Entry, at: int, changes: list[Rewrite]) -> list[Note]:
    notes = []
    for file in dict.fromkeys(change.file for change in changes):
        text = f"\n{GAP}\n".join(change.new for change in changes if change.file == file and change.new)
        notes.append(_input(caller, at, f"{call.name[:80]}({clip(file, _TARGET)})", (file,), text))
    return notes


def _input(caller: Entry, at: int, source: str, files: tuple[str, ...], text: str) -> Note:
    parts, handle = tuple(pieces.cut_lines(text)), caller.handle(OWN_TEXT)
    return Note(
        "input", caller.index, at, source, handle, files=files, pieces=parts, last_piece=len(parts) - 1
    )
