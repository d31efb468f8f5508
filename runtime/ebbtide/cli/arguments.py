"""What the command line accepts."""

import argparse
import re
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

from ..formats import FORMATS
from ..replay import POLICIES


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="ebbtide", description="Keeps an LLM conversation inside its context window."
    )
    top.add_argument("--version", action="version", version=f"ebbtide {version('ebbtide')}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    command("demo", "watch a scripted agent outgrow its window; needs no key, file or network")

    serve = command("serve", "keep any client of a provider's API inside its window, as a proxy")
    serve.add_argument(
        "--upstream", type=_upstream, required=True, metavar="URL", help="the provider's base URL"
    )
    serve.add_argument("--port", type=_port, default=8787, metavar="N", help="default: %(default)s")
    serve.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    serve.add_argument("--store", default="ebbtide-gateway.db", metavar="S", help="default: %(default)s")
    serve.add_argument("--window", type=_tokens, metavar="N", help="default: each model's")
    serve.add_argument("--policy", choices=POLICIES, default="default")
    serve.add_argument("--workers", type=_ordinal, default=1, metavar="N", help="default: %(default)s")
    serve.add_argument("--provider", metavar="NAME", help="where the URL does not tell, as behind a proxy")
    serve.add_argument("--summarize", action="store_true", help="have the upstream's model write summaries")
    serve.add_argument("--retention", type=_seconds, metavar="TIME", help="delete what is idle this long")

    replay = command("replay", "play a saved conversation through the runtime, against a simulated provider")
    replay.add_argument(
        "file",
        metavar="FILE",
        help="a request body, a list of messages, an export or an agent's log; - for stdin",
    )
    replay.add_argument("--window", type=_tokens, metavar="N", help="default: the file's, else the model's")
    replay.add_argument("--format", choices=FORMATS, help="default: inferred; a log is converted to it")
    replay.add_argument("--model", metavar="M", help="default: the file's")
    replay.add_argument("--policy", choices=POLICIES, default="default")
    replay.add_argument(
        "--show", type=_ordinal, metavar="N", help="print the first request after compaction N, from 1"
    )

    inspect = command("inspect", "list a store's conversations, or show one; never writes to the store")
    export = command("export", "print a stored conversation as JSON that replay reads")
    for reader, ids in ((inspect, "?"), (export, None)):
        reader.add_argument("store", metavar="STORE", help="a SQLite file or a postgresql:// URL")
        reader.add_argument("id", metavar="ID", nargs=ids, help="a conversation's id")

    inspect.add_argument("--prefix", metavar="TEXT", help="list only ids that start with this")
    inspect.add_argument(
        "--metadata",
        type=_pair,
        action="append",
        metavar="KEY=VALUE",
        help="list only those that hold this; may be repeated",
    )
    inspect.add_argument(
        "--idle-for",
        type=_seconds,
        metavar="TIME",
        help="list only those idle this long, such as 90, 12h or 30d",
    )
    inspect.add_argument("--limit", type=_ordinal, metavar="N", help="list the latest N; default: all")

    upgrade = command("upgrade", "bring a store up to this release's format, as a writing runtime would")
    upgrade.add_argument("store", metavar="STORE", help="a SQLite file or a postgresql:// URL")

    for reporter in (replay, inspect):
        reporter.add_argument("--json", action="store_true", help="print JSON instead of tables")
        reporter.add_argument("--html", type=Path, metavar="FILE", help="also write a report with charts")
    return top


def _tokens(text: str) -> int:
    digits, factor = (text[:-1], 1000) if text.lower().endswith("k") else (text, 1)
    if not digits.isdecimal() or not int(digits):
        raise argparse.ArgumentTypeError(f"expected a number of tokens, such as 32000 or 32k, not {text!r}")
    return int(digits) * factor


def _ordinal(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number, from 1, not {text!r}")
    return int(text)


def _pair(text: str) -> tuple[str, str]:
    key, sign, value = text.partition("=")
    if not (key and sign):
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key, value


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", text)):
        raise argparse.ArgumentTypeError(f"expected seconds, or a time such as 15m, 12h or 30d, not {text!r}")
    return float(match[1]) * {"m": 60, "h": 3_600, "d": 86_400}.get(match[2], 1)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65_535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)


def _upstream(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
        raise argparse.ArgumentTypeError("expected an http:// or https:// URL, with no credential or query")
    return text
