"""`ebbtide serve`."""

import sys
from argparse import Namespace

import anyio

from ebbtide_actors.model.errors import Error

from .. import Runtime


def run(args: Namespace) -> None:
    try:
        from ..gateway.server import Config, serve
    except ImportError as error:
        raise Error(str(error)) from None
    if args.store == ":memory:" and args.workers > 1:
        raise Error("workers cannot share :memory:; give --store a SQLite path or a postgresql:// URL")
    anyio.run(_check, args.store)
    if "://" not in args.store:
        print(f"Conversations are stored in {args.store}", file=sys.stderr)
    config = Config(
        upstream=args.upstream,
        store=args.store,
        window=args.window,
        economy=args.policy == "economy",
        provider=args.provider,
        summarize=args.summarize,
        retention=args.retention or None,
    )
    serve(config, args.host, args.port, args.workers)


async def _check(store: str) -> None:
    """Here, so that a bad store gives one line, and not one from each worker."""
    async with Runtime(store, tokenizer="estimate"):
        pass
