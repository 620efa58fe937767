"""Compares every rank's results with FP64. Runs alone, under torchrun, or under mpirun."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence

from ..._buffer.connect import TRANSPORTS
from ..._schedule.strategy import METHODS
from . import report
from .experts import EXPERTS, PARALLEL_EXPERTS
from .layers import LAYERS
from .ranks import CannotStartError, join
from .samples import OPERATIONS, SCALINGS, Shape
from .sweep import WIRE_DTYPES, Sweep

_ALL = "all"
#: Neither is a multiple of a tile or of a scale block in any dimension.
_SHAPES = (Shape(37, 144, 208), Shape(200, 272, 400))
_AXES = {
    "operation": (*OPERATIONS, *LAYERS, EXPERTS, PARALLEL_EXPERTS),
    "scaling": tuple(SCALINGS),
    "method": METHODS,
    "transport": tuple(name for name in TRANSPORTS if name != "auto"),
}


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*){2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no shape; give MxNxK, as in 256x768x768")
    shape = Shape(*map(int, re.split("[x,]", text)))
    if shape.n % 8 or shape.k % 16:
        raise argparse.ArgumentTypeError(
            f"{text} is misaligned; N must be a multiple of 8, and K of 16"
        )
    return shape


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no count; give 1 or more")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # torchrun reads these too, and stops at any that is a prefix of two of its own.
    for name in ("operation", "scaling", "method"):
        parser.add_argument(
            f"--{name}", nargs="+", choices=[*_AXES[name], _ALL], default=[_ALL],
            help="default: all",
        )  # fmt: skip
    parser.add_argument(
        "--transport", nargs="+", choices=[*TRANSPORTS, _ALL], default=["auto"],
        help="default: auto",
    )  # fmt: skip
    parser.add_argument(
        "--shape", nargs="+", type=_shape, default=_SHAPES, metavar="MxNxK",
        help="each rank's (first) weight is [N, K], and a shard has M rows; default: "
        + " ".join(map(str, _SHAPES)),
    )  # fmt: skip
    parser.add_argument(
        "--iterations", type=_count, default=3, help="calls a case, each with new data; default: 3"
    )
    parser.add_argument(
        "--fast-accum", nargs="*", choices=["off", "on"], default=["off", "on"],
        help="default: both; without a value: on",
    )  # fmt: skip
    parser.add_argument(
        "--wire-dtype", nargs="+", choices=list(WIRE_DTYPES), default=list(WIRE_DTYPES),
        help="how gemm_reduce_scatter sends partial sums; default: both",
    )  # fmt: skip
    parser.add_argument("--device", choices=["cuda", "cpu"], help="default: a GPU if there is one")
    parser.add_argument(
        "--timeout", type=_count, default=120, metavar="SECONDS",
        help="after which a rank counts as stalled; default: 120",
    )  # fmt: skip


def _values(arguments: argparse.Namespace, axis: str) -> Sequence[str]:
    """The values of a flag, with "all" spelt out."""
    groups = (_AXES[axis] if name == _ALL else [name] for name in getattr(arguments, axis))
    return list(dict.fromkeys(value for group in groups for value in group))


def run(arguments: argparse.Namespace) -> int:
    """0 if all is right; 1 if a rank is wrong or raised; 2 if something named cannot serve."""
    sweep = Sweep(
        operations=_values(arguments, "operation"),
        shapes=arguments.shape,
        scalings=_values(arguments, "scaling"),
        methods=_values(arguments, "method"),
        transports=_values(arguments, "transport"),
        fast_accums=[value == "on" for value in arguments.fast_accum or ["on"]],
        wires=arguments.wire_dtype,
        iterations=arguments.iterations,
        timeout=arguments.timeout,
    )
    given = [(axis, name) for axis in _AXES for name in getattr(arguments, axis)]
    named = [(axis, name) for axis, name in given if name not in (_ALL, "auto")]
    try:
        with join(arguments.device) as ranks:
            findings = ranks.gather(sweep.run(ranks))
            text, status = report.summarize(ranks.description, findings, named)
            if ranks.rank == 0:
                sys.stdout.write(text)
                sys.stdout.flush()
            ranks.gather(None)  # The launcher ends all ranks as soon as one exits with an error.
    except CannotStartError as error:
        print(f"fp8overlap check: {error}", file=sys.stderr)
        return 2
    return status
