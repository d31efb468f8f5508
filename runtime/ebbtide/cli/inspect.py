"""`ebbtide inspect`."""

from argparse import Namespace

import msgspec

from ebbtide_actors.model.errors import Error
from ebbtide_actors.model.policy import Policy

from .. import Runtime, Status
from ..replay import from_json
from ..replay.report import share
from . import page
from .replay import with_progress
from .stored import find, open_store
from .terminal import console, plain, print_json, table

_REPLAYED = (
    "The charts and the comparison come from replaying the stored messages under the default policy, with no "
    "summariser. They may differ from what happened, which the stored state describes."
)


async def run(args: Namespace) -> None:
    if args.html:
        page.require_charts()
    async with open_store(args.store) as runtime:
        if args.id is not None:
            await _one(runtime, args.id, args)
        elif not args.html:
            await _all(runtime, args.json)
        elif len(ids := await runtime.conversations()) == 1:
            await _one(runtime, ids[0], args)
        else:
            raise Error(f"--html reports on one conversation, and the store has {len(ids)}; give an ID")


async def _all(runtime: Runtime, as_json: bool) -> None:
    # One that another process deletes meanwhile is left out.
    found = {
        id: await chat.status() for id in await runtime.conversations() if (chat := await runtime.get(id))
    }
    if as_json:
        print_json([{"id": id, **msgspec.to_builtins(status)} for id, status in found.items()])
    elif not found:
        print("The store has no conversations.")
    else:
        header = ("Conversation", "Model", "Level", "Tokens", "Messages", "Compactions")
        rows = [
            (
                id,
                status.model,
                _level(status),
                f"{status.tokens:,}",
                f"{status.messages:,}",
                f"{status.compactions:,}",
            )
            for id, status in found.items()
        ]
        console().print(table(header, rows, words=3))


async def _one(runtime: Runtime, id: str, args: Namespace) -> None:
    chat = await find(runtime, id)
    status = await chat.status()
    if args.html:
        report = await with_progress(from_json(await chat.export()), Policy())
        stored = page.section("Stored state", page.table(("", ""), _state(status)))
        stored += page.section("Stored tokens by part", page.table(("Part", "Tokens"), _parts(status)))
        if status.checkpoint:
            stored += page.section("Current checkpoint", page.verbatim(status.checkpoint))
        page.write(args.html, f"Conversation {id}", report, caveat=_REPLAYED, appendix=stored)
    if args.json:
        print_json({"id": id, **msgspec.to_builtins(status)})
        return
    out = console()
    out.print(table(("Conversation", id), _state(status), words=2))
    out.print()
    out.print(table(("Part", "Tokens"), _parts(status)))
    if status.checkpoint:
        out.print("\nCheckpoint", style="bold")
        out.print(plain(status.checkpoint), soft_wrap=True)


def _level(status: Status) -> str:
    return f"{status.level} ({share(status.tokens, status.budget):.0%})"


def _state(status: Status) -> list[tuple[str, str]]:
    money = (("Cost", status.cost), ("Saved by the cache", status.saving))
    return [
        ("Model", f"{status.model} ({status.format})"),
        ("Level", _level(status)),
        ("Tokens", f"{status.tokens:,} of {status.budget:,}"),
        ("Messages", f"{status.messages:,}"),
        ("Compactions", f"{status.compactions:,}"),
        ("Cache hit ratio", f"{status.cache_hit_ratio:.1%}"),
        *((name, f"${dollars:,.4f}") for name, dollars in money if dollars is not None),
    ]


def _parts(status: Status) -> list[tuple[str, str]]:
    return [(part, f"{tokens:,}") for part, tokens in status.parts.items()]
