"""The demo's display: live in a terminal, and a plain log anywhere else."""

from contextlib import ExitStack
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.text import Text

from ebbtide_actors.model.policy import Policy

from ..terminal import plain

_INTRO = "The runtime is real; the model, its tool and the summariser are scripted."
_SPEAKERS = {"user": "bold magenta", "agent": "bold blue", "tool": "dim"}
_WIDEST, _NOTE_LINES, _FRAME_LINES = 100, 7, 11


class Screen:
    def __init__(self, console: Console, policy: Policy) -> None:
        self._console, self._exit = console, ExitStack()
        self._marks = (
            ("warning", policy.warning_ratio, "yellow"),
            ("compact", policy.compact_ratio, "dark_orange"),
            ("hard", policy.hard_ratio, "red"),
        )
        self._lines: list[Text] = []
        self._notes: list[Text] = []
        self._partial = ""
        self._tokens, self._budget = 0, 1
        self.summarising: float | None = None  # the share done
        self.is_live = console.is_terminal and not console.is_dumb_terminal

    def __enter__(self) -> Self:
        self._console.print(_INTRO, style="dim")
        if self.is_live:
            self._exit.enter_context(
                Live(console=self._console, get_renderable=self._draw, refresh_per_second=20)
            )
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    def measure(self, tokens: int, budget: int) -> None:
        self._tokens, self._budget = tokens, budget

    def stream(self, text: str) -> None:
        self._partial += text

    def say(self, speaker: str, text: str) -> None:
        self._partial = ""
        self._lines.append(_line(speaker, text))
        if not self.is_live and speaker != "tool":
            self._log(self._lines[-1])

    def note(self, text: str, style: str = "") -> None:
        self._notes.append(plain(text, style))
        if not self.is_live:
            self._log(plain(f"  ==> {text}"))

    def _log(self, line: Text) -> None:
        self._console.print(f"{self._tokens / self._budget:4.0%}", line, soft_wrap=True)

    def _draw(self) -> Group:
        width = min(self._console.width, _WIDEST)
        height = min(max(self._console.height - _FRAME_LINES - _NOTE_LINES, 3), 12)
        lines = [*self._lines[-height:], *([_line("agent", self._partial)] if self._partial else [])]
        notes = self._notes[-_NOTE_LINES:]
        if (done := self.summarising) is not None:
            notes.append(plain(f"Summarising {'━' * round(done * 30):·<30} the stream goes on", "cyan"))
        title = f"Context: {self._tokens:,} of {self._budget:,} tokens"
        return Group(
            Panel(self._gauge(width - 4), title=title, title_align="left", width=width),
            self._panel("Conversation", lines, width, height),
            self._panel("Behind the stream", notes, width, _NOTE_LINES),
        )

    def _gauge(self, width: int) -> Text:
        level = self._tokens / self._budget
        colour = next((colour for _, ratio, colour in reversed(self._marks) if level >= ratio), "green")
        bar = Text.assemble(
            ("█" * round(level * width), colour), ("░" * (width - round(level * width)), "dim")
        )
        labels = Text()
        for name, ratio, colour in self._marks:
            # The last two marks are close, so the last label goes on the far side of its tick.
            label, lead = (f"▲{name}", 0) if name == "hard" else (f"{name}▲", len(name))
            labels.append(" " * (round(ratio * width) - lead - len(labels)) + label, colour)
        return Text("\n", no_wrap=True, overflow="crop").join((bar, labels))

    def _panel(self, title: str, lines: list[Text], width: int, height: int) -> Panel:
        rows = [row for line in lines for row in line.wrap(self._console, max(width - 4, 1))]
        return Panel(Group(*rows[-height:]), title=title, title_align="left", width=width, height=height + 2)


def _line(speaker: str, text: str) -> Text:
    return Text.assemble(
        (f"{speaker:>5} ", _SPEAKERS[speaker]), plain(text, "dim" if speaker == "tool" else "")
    )
