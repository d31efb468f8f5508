"""`ebbtide export`."""

from argparse import Namespace

from .stored import find, open_store
from .terminal import print_json


async def run(args: Namespace) -> None:
    async with open_store(args.store) as runtime:
        envelope = await (await find(runtime, args.id)).export()
    print_json(envelope, indent=None)
