"""Tells what a call or a reply is by its shape, since each agent names its tools in its own way.

A wrong guess changes what is given room. It never changes who is said to have written a text.
"""

import re
from typing import Any

from ...model.message import Call

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_PEOPLE = {"user", "human", "person", "customer", "operator", "followup", "help"}
_ASKING = {"ask", "prompt", "request", "await", "wait"}
_THEIRS = {"input", "feedback", "approval", "confirmation", "answer", "assistance"}
_CLARIFYING = {"clarify", "clarification", "human"}
_LONGEST_ANSWER = 600  # characters, where only a question mark says that a person was asked
_REFUSAL = re.compile(
    r"\W*(?:Error:\s*)?(?:the )?(?:(?:user|human|operator|reviewer) (?:has )?"
    r"(?:denied|rejected|declined|refused|doesn't want|does not want|did not approve)"
    r"|(?:tool )?(?:call|execution|use)(?: \S+)?? (?:was |has been )?(?:denied|rejected|not approved)"
    r"|[^.\n]{0,40}(?:denied|rejected|declined|refused|aborted|cancell?ed) by (?:the )?(?:user|human))"
    r"|.{0,10}(?:用户拒绝|l'utilisateur a refusé)",
    re.IGNORECASE,
)
_SUCCESS = re.compile(
    r"\b(?:success\w*|updated|wrote|written|done|ok|applied|created|replaced|saved|edited|patched|modified)\b"
    r"|\bexit\w* (?:with )?code:? 0|\A\s*(?:\Z|--- |@@ |diff |Index: )|成功|réussi",
    re.IGNORECASE,
)
_DOUBT = re.compile(
    r"\b(?:not|cannot|unable|fail\w*|errors?|denied|rejected|skipped|invalid|false|nothing"
    r"|no \w+ (?:was|were))\b"
    r"|n['’]t\b|\Ano\b|不|未",
    re.IGNORECASE,
)
_HARMLESS = re.compile(r"\S*[./\\]\w\S*|\berrors?\W+(?:null|none|false|\[\])", re.IGNORECASE)  # as in paths
_INSTRUCTION_FILE = re.compile(r"\b(?:SKILL|AGENTS|CLAUDE|GEMINI)\.md\b")
_SKILL_TEXT = re.compile(r"\s*(?:<skill|(?:1\W+)?---\s+(?:2\W+)?name:[^\n]*\s+(?:3\W+)?description:)")
_STATES = re.compile(
    r"pending|todo|to.do|open|not.started|in.progress|doing|active|blocked|completed?|done|cancell?ed|skipped",
    re.IGNORECASE,
)
_CHECKBOX = re.compile(r"^\s*(?:[-*] |\d+\. )?\[[ xX~-]\] ", re.MULTILINE)
_STAGE = re.compile(r"^[#* ]*(?:\d+[.)、]|(?:phase|stage|step|étape|schritt|paso) \d+)", re.M | re.IGNORECASE)
_PLAN_WORD = re.compile(r"\bplan|\b(?:phase|stage|step)s?\b|\bpropos|\bproceed|计划|方案|步骤", re.IGNORECASE)
_LONGEST_ASSENT = 300


def _words(name: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(name.rpartition("__")[2])}


def asks_a_person(call: Call, fields: dict[str, Any], result: str) -> bool:
    words = _words(call.name)
    if words & _CLARIFYING or (words & _ASKING and words & (_PEOPLE | _THEIRS)):
        return True
    if "get" in words and words & _THEIRS and "user" in words:
        return True
    texts = (text for text in (*fields.values(), questions_in(fields)) if isinstance(text, str))
    is_question = any(text.rstrip().endswith(("?", "？")) for text in texts)
    return is_question and (
        len(result) < _LONGEST_ANSWER or not fields.keys().isdisjoint(("options", "questions"))
    )


def questions_in(fields: dict[str, Any]) -> str:
    """Without the options on offer, of which the answer names one."""
    listed = fields.get("questions")
    items = listed if isinstance(listed, list) else []
    return " ".join(str(item.get("question", "")) for item in items if isinstance(item, dict)).strip()


def is_refusal(result: str) -> bool:
    return bool(_REFUSAL.match(result, 0, 160)) and result.count("\n") < 20


def confirms(result: str) -> bool:
    """Whether the result of a write says that it was done. A tool may report a failure in any words."""
    opening = _HARMLESS.sub("file", "\n".join(result[:400].split("\n")[:2]))
    return bool(_SUCCESS.search(opening)) and not _DOUBT.search(opening)


def loads_a_skill(call: Call) -> bool:
    words = _words(call.name)
    return "skill" in words and words <= {
        "skill",
        "load",
        "use",
        "activate",
        "invoke",
        "get",
        "read",
        "view",
        "run",
    }


def is_instructions(result: str, files: tuple[str, ...]) -> bool:
    return bool(_SKILL_TEXT.match(result) or (len(files) == 1 and _INSTRUCTION_FILE.search(files[0])))


def to_do_list(fields: dict[str, Any]) -> str | None:
    """One line for each item, with its state."""
    for key, value in fields.items():
        if isinstance(value, list) and value and all(lines := [_item(item) for item in value]):
            return "\n".join(lines)
        if _words(key) & {"todo", "todos", "checklist", "progress"}:
            if value == []:
                return "(empty)"
            if isinstance(value, str) and _CHECKBOX.search(value):
                return value
    return None


def _item(item: Any) -> str:
    if not isinstance(item, dict):
        return ""
    flags = [item[key] for key in ("done", "completed") if isinstance(item.get(key), bool)]
    state = ("done" if flags[0] else "open") if flags else str(item.get("status", item.get("state", "")))
    skipped = ("status", "state", "id", "priority", "activeForm", "active_form")
    texts = [text for key, text in item.items() if isinstance(text, str) and key not in skipped]
    return f"[{state}] {': '.join(texts)}" if texts and _STATES.fullmatch(state) else ""


def plan_in(fields: dict[str, Any]) -> str | None:
    for key, value in fields.items():
        if _words(key) & {"plan", "steps", "stages", "todos"}:
            steps = value if isinstance(value, list) else [value]
            if all(isinstance(step, str) for step in steps) and (text := "\n".join(steps)).count("\n") > 1:
                return text
    return None


def is_proposal(reply: str, answer: str) -> bool:
    """Whether a reply lays out stages, and the person had little to add."""
    announcement = f"{reply[:400]} {reply.rstrip().rpartition(chr(10))[2]}"
    return (
        len(answer) < _LONGEST_ASSENT
        and len(_STAGE.findall(reply)) > 2
        and bool(_PLAN_WORD.search(announcement))
    )
