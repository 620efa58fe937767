"""The ``all_reduce`` suite on real ranks: small messages in CUDA graphs, as in decoding."""

from __future__ import annotations

import functools

import torch
import torch.distributed as dist

from ..._buffer.user_buffer import UserBuffer
from ..._ops.gemm import gemm
from ..._ops.reduce import gemm_all_reduce
from . import timing, world
from .cases import Job, Row, Selection, Shape, operands, verify
from .rivals import Call

#: A graph's launch would outlast a single call.
_CALLS_A_GRAPH = 16


def jobs(selection: Selection, notes: list[str]) -> list[Job]:
    under_mps = world.note_sharing(notes)
    notes.append("all_reduce: every variant includes the GEMM, and runs in a CUDA graph.")
    return [
        functools.partial(_time, shape, selection, under_mps, notes)
        for shape in selection.shapes("all_reduce")
    ]


def _time(shape: Shape, selection: Selection, under_mps: bool, notes: list[str]) -> list[Row]:
    torch.manual_seed(dist.get_rank())
    x, weight = operands(shape)
    multiply = functools.partial(gemm, x, weight, fast_accum=True)

    def nccl() -> torch.Tensor:
        partial = multiply()
        dist.all_reduce(partial)
        return partial

    expected = multiply().float()
    dist.all_reduce(expected)
    variants: dict[str, Call] = {"gemm": multiply} | ({} if under_mps else {"nccl": nccl})
    rivals = selection.rivals.all_reduces(x, weight, notes)
    with UserBuffer() as buffer:
        auto: Call = functools.partial(gemm_all_reduce, x, weight, buffer, fast_accum=True)
        for name, variant in {**rivals, "auto": auto}.items():
            verify(f"all_reduce of {shape} by {name}", variant(), expected)
            variants[name] = variant
        graphs = {name: timing.captured(each, _CALLS_A_GRAPH) for name, each in variants.items()}
        rows = world.race("all_reduce", shape, buffer, graphs, selection.rounds)
    for row in rows:
        row["us"] = round(row["us"] / _CALLS_A_GRAPH, 2)
        row["host_us"] = round(row["host_us"] / _CALLS_A_GRAPH, 2)
    return rows
