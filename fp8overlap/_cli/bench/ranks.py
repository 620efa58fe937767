"""The overlap suites on real ranks: against NCCL."""

from __future__ import annotations

import contextlib
import functools

import torch
import torch.distributed as dist

from ..._buffer.user_buffer import UserBuffer
from ..._ops.gather import all_gather_gemm
from ..._ops.gemm import gemm
from ..._ops.quantized import QuantizedTensor
from ..._ops.reduce import gemm_reduce_scatter
from ..._schedule.strategy import METHODS
from . import world
from .cases import Job, Row, Selection, Shape, operands, verify
from .gemm import scaled_mm
from .rivals import Call, Race


def jobs(suite: str, selection: Selection, notes: list[str]) -> list[Job]:
    under_mps = world.note_sharing(notes)
    return [
        functools.partial(_time, suite, shape, selection, under_mps, notes)
        for shape in selection.shapes(suite, dist.get_world_size())
    ]


def _nccl_gather(shard: QuantizedTensor, whole: QuantizedTensor, weight: QuantizedTensor) -> Call:
    gathered = QuantizedTensor(torch.empty_like(whole.data), whole.scale)
    multiply = scaled_mm(gathered, weight, fast_accum=True)

    def nccl() -> torch.Tensor:
        dist.all_gather_into_tensor(gathered.data.view(torch.uint8), shard.data.view(torch.uint8))
        return multiply()

    return nccl


def _nccl_scatter(x: QuantizedTensor, weight: QuantizedTensor) -> Call:
    shape = [len(x.data), len(weight.data)]
    multiply = scaled_mm(x, weight, fast_accum=True)

    def nccl() -> torch.Tensor:
        partial = multiply()
        result = partial.new_empty(shape[0] // dist.get_world_size(), shape[1])
        dist.reduce_scatter_tensor(result, partial)
        return result

    return nccl


def _time(
    suite: str, shape: Shape, selection: Selection, under_mps: bool, notes: list[str]
) -> list[Row]:
    rank = dist.get_rank()
    # The baselines gather shards that share one scale, so all ranks draw the same input.
    torch.manual_seed(0 if suite == "all_gather" else rank)
    x, weight = operands(shape)
    if suite == "all_gather":
        shard = QuantizedTensor(x.data.chunk(dist.get_world_size())[rank], x.scale)
        nccl = _nccl_gather(shard, x, weight)
        operation = functools.partial(all_gather_gemm, shard, weight)
    else:
        nccl = _nccl_scatter(x, weight)
        operation = functools.partial(gemm_reduce_scatter, x, weight)

    variants: dict[str, Call] = {"gemm": lambda: gemm(x, weight, fast_accum=True)}
    variants |= {} if under_mps else {"nccl": nccl}
    expected = nccl().float()
    with UserBuffer() as buffer, contextlib.ExitStack() as stack:
        can_fuse = buffer._transport.topology.hopper and buffer.transport != "collective"
        for method in reversed(METHODS):
            if method != "fused" or can_fuse:
                variants[method] = functools.partial(
                    operation, buffer, method=method, fast_accum=True
                )
                verify(f"{suite} of {shape} by {method}", variants[method](), expected)
        race = Race(buffer, stack, under_mps)
        variants |= selection.rivals.overlapped(suite, operation.args[0], weight, race, notes)
        return world.race(suite, shape, buffer, variants, selection.rounds)
