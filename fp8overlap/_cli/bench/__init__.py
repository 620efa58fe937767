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

from ..._schedule.expert_steps import MAX_EXPERTS
from ...testing import init_ranks
from . import (
    all_reduce,
    decode,
    experts,
    experts_decode,
    gemm,
    layer,
    mlp,
    overlap,
    parallel_experts,
    ranks,
    report,
    sweep,
)
from .cases import Job, Row, Selection
from .mixtures import ROUTINGS, MixtureShape
from .rivals import Rivals
from .simulated import LINKS

_OVERLAP_SUITES = ("all_gather", "reduce_scatter")
_SWEEP_SUITES = ("sweep_gemm", "sweep_layer")
_USUAL_SUITES = ("gemm", *_OVERLAP_SUITES, "layer", "mlp", "decode")
_ONE_GPU_SUITES = (*_USUAL_SUITES, "experts", "experts_decode", "sweep", *_SWEEP_SUITES)
_RANK_SUITES = (*_OVERLAP_SUITES, "all_reduce", "mlp")
_SUITES = (*_ONE_GPU_SUITES, "all_reduce")
_MODULES = {
    "gemm": gemm,
    "layer": layer,
    "decode": decode,
    "experts_decode": experts_decode,
}
_MIXTURE_FORM = "TOKENSxTOP_KxEXPERTSxHIDDENxFFN"


def _sizes(text: str, form: str, example: str) -> list[int]:
    sizes = text.split("x")
    if text.count("x") != form.count("x") or not all(s.isdecimal() and int(s) for s in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not {form}, as in {example}")
    return [*map(int, sizes)]


def _mixture(text: str) -> MixtureShape:
    shape = MixtureShape(*_sizes(text, _MIXTURE_FORM, "8192x8x64x2048x1024"))
    if not max(shape.top_k, 2) <= shape.experts <= MAX_EXPERTS:
        raise argparse.ArgumentTypeError(
            f"EXPERTS of {text} must be from 2 to {MAX_EXPERTS}, and at least TOP_K"
        )
    return shape


def _shape(text: str) -> tuple[int, int, int]:
    tokens, n, k = _sizes(text, "TOKENSxNxK", "8192x3584x4096")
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
    many(
        "--suite", choices=_SUITES, help="default: all that suit the ranks, but sweeps and experts"
    )
    many("--shape", type=_shape, metavar="TOKENSxNxK", help="default: Llama 3's and GPT-3's")
    many("--mixture", type=_mixture, metavar=_MIXTURE_FORM, help="shapes of the experts' suites")
    many("--routing", choices=ROUTINGS, help="skewed: one expert gets half of all rows")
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


def _experts_jobs(selection: Selection, links: list[str], notes: list[str]) -> list[Job]:
    if dist.is_initialized() and dist.get_world_size() > 1:
        return parallel_experts.jobs(selection, notes, dist.get_world_size())
    if "pcie" in links:
        raise ValueError('the experts suite has only the links "none", its default, and "model".')
    alone = experts.jobs(selection, notes) if "none" in links else []
    return alone + (parallel_experts.jobs(selection, notes) if "model" in links else [])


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
        given_shapes=arguments.shape,
        tokens=arguments.tokens,
        links=arguments.link or LINKS,
        rounds=arguments.rounds,
        copy_signals=arguments.copy_signals,
        rivals=rivals,
        given_mixtures=arguments.mixture,
        routings=arguments.routing or ["usual"],
    )
    results: report.Results = {
        "device": torch.cuda.get_device_name(device),
        "rows": [],
        "notes": [],
    }
    jobs: list[Job] = []
    for suite in dict.fromkeys(suites):
        if distributed and suite not in (*_RANK_SUITES, "experts"):
            raise ValueError(f"the {suite} suite times one GPU. Run it without torchrun.")
        if not distributed and suite not in _ONE_GPU_SUITES:
            raise ValueError(f"the {suite} suite times real ranks. Start it with torchrun.")
        if suite == "all_reduce":
            jobs += all_reduce.jobs(selection, results["notes"])
        elif suite == "mlp":
            jobs += mlp.jobs(selection, results["notes"])
        elif suite == "experts":
            jobs += _experts_jobs(selection, arguments.link or ["none"], results["notes"])
        elif distributed:
            jobs += ranks.jobs(suite, selection, results["notes"])
        elif suite in _OVERLAP_SUITES:
            jobs += overlap.jobs(suite, selection, results["notes"])
        elif suite in _SWEEP_SUITES:
            jobs += sweep.jobs(suite, selection)
        else:
            jobs += _MODULES[suite].jobs(selection, results["notes"])
    reports = not distributed or dist.get_rank() == 0
    for job in tqdm(jobs, desc="bench", disable=None if reports else True, leave=False):
        rows: list[Row] = job()
        results["rows"] += rows
    results["notes"] = list(dict.fromkeys(results["notes"]))
    if dist.is_initialized():
        dist.destroy_process_group()
    return results if reports else None
