"""The HTML report: one file, with no script and nothing to fetch."""

import base64
import html
import io
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

from ebbtide_actors.model.errors import Error

from ..replay import Report
from . import wording
from .terminal import printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff;
       max-width: 58rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.5rem; margin-bottom: 0 }
h2 { font-size: 1.1rem; margin-top: 2rem }
img { width: 100%; margin-top: 1.5rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.5rem .25rem 0; border-bottom: 1px solid #e4e7eb; text-align: left }
.number { text-align: right }
.note { color: #52606d; margin: .4rem 0 }
pre { white-space: pre-wrap; background: #f5f7fa; padding: 1rem; font-size: 13px }
"""


def require_charts() -> None:
    """Asked before a replay, so that the user does not wait for one in vain."""
    if find_spec("matplotlib") is None:
        raise Error("--html needs matplotlib: pip install 'ebbtide[report]'")


def write(path: Path, title: str, report: Report, *, caveat: str = "", appendix: str = "") -> None:
    """`appendix` is markup from this module's functions; the other arguments are text."""
    from .chart import draw

    picture = io.BytesIO()
    draw(report).savefig(picture, format="svg", metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"
    rows = wording.compactions(report)
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>{_text(title)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{_text(title)}</h1><p>{_text(wording.overview(report))}</p>",
        f"<p>{_text(caveat)}</p>" if caveat else "",
        table(wording.COMPARISON_HEADER, wording.comparison(report)),
        section("What the requests lack", table(wording.MISSES_HEADER, wording.misses(report))),
        f'<img alt="Level, cache use and simulated bill for each request" src="{source}">',
        *(f'<p class="note">{_text(note)}</p>' for note in wording.notes(report)),
        section("Compactions in the replay", table(wording.COMPACTION_HEADER, rows, words=3)) if rows else "",
        appendix,
        "</body></html>\n",
    ]
    path.write_text("\n".join(filter(None, lines)), encoding="utf-8")


def section(title: str, markup: str) -> str:
    return f"<h2>{_text(title)}</h2>\n{markup}\n"


def verbatim(text: str) -> str:
    return f"<pre>{_text(text)}</pre>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, words: int = 1) -> str:
    """The first `words` columns hold text, and the others numbers."""

    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = ["text"] * words + ["number"] * (len(cells) - words)
        pairs = zip(kinds, cells, strict=True)
        return (
            "<tr>" + "".join(f'<{tag} class="{kind}">{_text(cell)}</{tag}>' for kind, cell in pairs) + "</tr>"
        )

    head = line("th", header) if any(header) else ""
    return "\n".join(("<table>", head, *(line("td", row) for row in rows), "</table>"))


def _text(text: str) -> str:
    return html.escape(printable(text))
