"""Times GEMMs, overlapped operations and layers against their baselines.

As a single process it times one rank of eight, whose peers are simulated by pinned host memory.
Under torchrun it times the real ranks.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from tqdm import tqdm

from ...testing import init_ranks
from . import all_reduce, decode, gemm, layer, mlp, overlap, ranks, report, sweep
from .cases import Job, Row, Selection
from .rivals import Rivals
from .simulated import LINKS

_OVERLAP_SUITES = ("all_gather", "reduce_scatter")
_SWEEP_SUITES = ("sweep_gemm", "sweep_layer")
_USUAL_SUITES = ("gemm", *_OVERLAP_SUITES, "layer", "mlp", "decode")
_ONE_GPU_SUITES = (*_USUAL_SUITES, "sweep", *_SWEEP_SUITES)
_RANK_SUITES = (*_OVERLAP_SUITES, "all_reduce", "mlp")
_SUITES = (*_ONE_GPU_SUITES, "all_reduce")


def _shape(text: str) -> tuple[int, int, int]:
    sizes = text.split("x")
    if len(sizes) != 3 or not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not TOKENSxNxK, as in 8192x3584x4096")
    tokens, n, k = map(int, sizes)
    if n % 16 or k % 16:
        raise argparse.ArgumentTypeError(f"N and K of {text} must be multiples of 16")
    return tokens, n, k


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many = functools.partial(add, nargs="+", action="extend")
    many("--suite", choices=_SUITES, help="default: all that suit the ranks, but no sweep")
    many("--shape", type=_shape, metavar="TOKENSxNxK", help="default: Llama 3's and GPT-3's")
    many("--tokens", type=_count, help="token counts to put in place of each shape's")
    many("--link", choices=LINKS, help="how the simulated peers are connected; default: all")
    add("--copy-signals", action="store_true", help="simulated peers signal with 4-byte copies")
    add("--rounds", type=_count, default=9, help="timings of each variant (default: 9)")
    add("--json", type=Path, metavar="FILE", help="write all rows there")
    add(
        "--plot", type=Path, metavar="FILE", help="draw the overlap suites there (needs matplotlib)"
    )
    add("--from-json", type=Path, metavar="FILE", help="report on an earlier run; needs no GPU")


def run(arguments: argparse.Namespace, rivals: Rivals | None = None) -> int:
    try:
        if arguments.plot:
            report.require_matplotlib()
        for path in filter(None, (arguments.json, arguments.plot)):
            if not path.parent.is_dir():
                raise ValueError(f"there is no folder {path.parent} to write {path.name} to.")
            if path.is_dir():
                raise ValueError(f"{path} is a folder. Give the name of a file to write.")
        results: report.Results | None
        if arguments.from_json:
            results = report.load(arguments.from_json)
        else:
            results = _measure(arguments, rivals or Rivals())
        if results is None:
            return 0
        print(report.tables(results))  # First, so that a file that cannot be written loses nothing.
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
        if arguments.plot:
            report.plot(results, arguments.plot)
    except (ValueError, OSError) as error:
        print(f"fp8overlap bench: {error}", file=sys.stderr)
        return 2
    return 0


def _measure(arguments: argparse.Namespace, rivals: Rivals) -> report.Results | None:
    """The results, on rank 0."""
    if not torch.cuda.is_available():
        raise ValueError("it needs a GPU, and torch sees none. `fp8overlap doctor` says why.")
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", "1")) > 1:
        raise ValueError("its baselines need torch.distributed. Start it with torchrun.")
    device = init_ranks()
    distributed = dist.is_initialized() and dist.get_world_size() > 1
    named = arguments.suite or (_RANK_SUITES if distributed else _USUAL_SUITES)
    suites = [part for suite in named for part in (_SWEEP_SUITES if suite == "sweep" else [suite])]
    selection = Selection(
        arguments.shape, arguments.tokens, arguments.link or LINKS, arguments.rounds,
        arguments.copy_signals, rivals,
    )  # fmt: skip
    results: report.Results = {
        "device": torch.cuda.get_device_name(device),
        "rows": [],
        "notes": [],
    }
    jobs: list[Job] = []
    for suite in dict.fromkeys(suites):
        if distributed and suite not in _RANK_SUITES:
            raise ValueError(f"the {suite} suite times one GPU. Run it without torchrun.")
        if not distributed and suite not in _ONE_GPU_SUITES:
            raise ValueError(f"the {suite} suite times real ranks. Start it with torchrun.")
        if suite == "all_reduce":
            jobs += all_reduce.jobs(selection, results["notes"])
        elif suite == "mlp":
            jobs += mlp.jobs(selection, results["notes"])
        elif distributed:
            jobs += ranks.jobs(suite, selection, results["notes"])
        elif suite in _OVERLAP_SUITES:
            jobs += overlap.jobs(suite, selection, results["notes"])
        elif suite in _SWEEP_SUITES:
            jobs += sweep.jobs(suite, selection)
        else:
            module = {"gemm": gemm, "layer": layer, "decode": decode}[suite]
            jobs += module.jobs(selection, results["notes"])
    reports = not distributed or dist.get_rank() == 0
    for job in tqdm(jobs, desc="bench", disable=None if reports else True, leave=False):
        rows: list[Row] = job()
        results["rows"] += rows
    results["notes"] = list(dict.fromkeys(results["notes"]))
    if dist.is_initialized():
        dist.destroy_process_group()
    return results if reports else None
