"""`ebbtide inspect`."""

import time
from argparse import Namespace

import msgspec

from ebbtide_actors.model.errors import Error
from ebbtide_actors.model.policy import Policy

from .. import Listing, Runtime, Status
from ..replay import from_json
from ..replay.report import share
from . import page
from .replay import with_progress
from .stored import find, open_store
from .terminal import console, plain, print_json, table

_PAGE = 1_000
_REPLAYED = (
    "The charts and the comparison come from replaying the stored messages under the default policy, with no "
    "summariser. They may differ from what happened, which the stored state describes."
)


async def run(args: Namespace) -> None:
    if args.html:
        page.require_charts()
    async with open_store(args.store) as runtime:
        if args.id is not None:
            if args.prefix or args.metadata or args.idle_for is not None or args.limit:
                raise Error(
                    "--prefix, --metadata, --idle-for and --limit choose from the list; leave out the ID"
                )
            return await _one(runtime, args.id, args)
        listings = await _listings(runtime, args)
        if not args.html:
            await _all(runtime, listings, args.json)
        elif len(listings) == 1:
            await _one(runtime, listings[0].id, args)
        else:
            raise Error(f"--html reports on one conversation, and the store has {len(listings)}; give an ID")


async def _listings(runtime: Runtime, args: Namespace) -> list[Listing]:
    found, wanted = list[Listing](), dict(args.metadata or ())
    if len(wanted) < len(set(args.metadata or ())):
        raise Error("--metadata gives two values for one key, and a conversation has only one")
    while size := min(_PAGE, args.limit - len(found) if args.limit else _PAGE):
        if not (
            more := await runtime.find(args.prefix, wanted, args.idle_for, size, found[-1] if found else None)
        ):
            break
        found += more
    return found


async def _all(runtime: Runtime, listings: list[Listing], as_json: bool) -> None:
    # One that another process deletes meanwhile is left out.
    found = [(item, await chat.status()) for item in listings if (chat := await runtime.get(item.id))]
    if as_json:
        print_json([msgspec.to_builtins(item) | msgspec.to_builtins(status) for item, status in found])
    elif not found:
        print("Found no conversations.")
    else:
        header = ("Conversation", "Last write", "Model", "Level", "Tokens", "Messages", "Compactions")
        rows = [
            (
                item.id,
                time.strftime("%Y-%m-%d %H:%M", time.localtime(item.updated_at)),
                status.model,
                _level(status),
                f"{status.tokens:,}",
                f"{status.messages:,}",
                f"{status.compactions:,}",
            )
            for item, status in found
        ]
        console().print(table(header, rows, words=4))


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
        *((f"Metadata: {key}", value) for key, value in status.metadata.items()),
    ]


def _parts(status: Status) -> list[tuple[str, str]]:
    return [(part, f"{tokens:,}") for part, tokens in status.parts.items()]
