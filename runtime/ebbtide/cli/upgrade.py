"""`ebbtide upgrade`."""

import os
from argparse import Namespace

from .. import Runtime
from ..stores.schema import VERSION


async def run(args: Namespace) -> None:
    if "://" not in args.store:
        os.stat(args.store)  # a mistyped path must not become a new store
    async with Runtime(args.store, tokenizer="estimate") as runtime:
        conversations = len(await runtime.conversations())
    print(f"The store has format version {VERSION}, and holds {conversations:,} conversation(s).")
