"""Runs one command, and turns what goes wrong into one line and an exit status."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from inspect import iscoroutinefunction

import anyio

from ebbtide_actors.model.errors import Error

from .arguments import parser
from .terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    top = parser()
    args = top.parse_args(argv)
    if not args.command:
        top.print_help()
        return 0
    status = 0
    try:
        command = import_module(f".{args.command}", __package__).run
        if iscoroutinefunction(command):
            anyio.run(command, args)
        else:  # it has event loops of its own
            command(args)
        sys.stdout.flush()
    except* KeyboardInterrupt:
        status = 130
    except* BrokenPipeError:
        # The reader has gone. Without this, Python complains once more as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except* (Error, OSError) as errors:
        print(f"ebbtide: {printable(' '.join(_describe(errors).split()))}", file=sys.stderr)
        status = 1
    return status


def _describe(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
