"""The commands. Each module has ``add_arguments(parser)`` and ``run(arguments) -> exit status``."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence

from .. import __version__
from .._settings import debug_alignment, why_invalid
from . import bench, check, doctor

_COMMANDS = {"check": check, "bench": bench, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fp8overlap")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    debugging = {"action": "store_true", "help": "print every step, and wait for it"}
    parser.add_argument("--debug-alignment", **debugging)  # type: ignore[arg-type]
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--debug-alignment", default=argparse.SUPPRESS, **debugging)  # type: ignore[arg-type]
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    if arguments.command != "doctor" and (problem := why_invalid(os.environ)):
        print(f"fp8overlap {arguments.command}: {problem}", file=sys.stderr)
        return 2
    with debug_alignment() if arguments.debug_alignment else contextlib.nullcontext():
        status: int = _COMMANDS[arguments.command].run(arguments)
    return status
