"""The overlap suites on real ranks: against NCCL, async-TP and TransformerEngine."""

from __future__ import annotations

import contextlib
import functools
import importlib

import torch
import torch.distributed as dist

from ..._buffer.user_buffer import UserBuffer
from ..._nn.functional import column_parallel_linear, row_parallel_linear
from ..._ops.gather import all_gather_gemm
from ..._ops.gemm import gemm
from ..._ops.quantized import QuantizedTensor
from ..._ops.reduce import gemm_reduce_scatter
from ..._schedule.strategy import METHODS
from . import userbuffers, world
from .cases import Job, Row, Selection, Shape, operands, verify
from .gemm import scaled_mm
from .world import Call


def jobs(suite: str, selection: Selection, notes: list[str]) -> list[Job]:
    under_mps = world.note_sharing(notes)
    return [
        functools.partial(_time, suite, shape, selection.rounds, under_mps, notes)
        for shape in selection.shapes(suite, dist.get_world_size())
    ]


def _gather_baselines(
    shard: QuantizedTensor, whole: QuantizedTensor, weight: QuantizedTensor
) -> tuple[Call, Call]:
    gathered = QuantizedTensor(torch.empty_like(whole.data), whole.scale)
    multiply = scaled_mm(gathered, weight, fast_accum=True)

    def nccl() -> torch.Tensor:
        dist.all_gather_into_tensor(gathered.data.view(torch.uint8), shard.data.view(torch.uint8))
        return multiply()

    def async_tp() -> torch.Tensor:
        result: torch.Tensor = torch.ops.symm_mem.fused_all_gather_scaled_matmul(
            shard.data, [weight.data.t()], shard.scale, [weight.scale], 0, world.name(),
            [None], [None], [torch.bfloat16], [True],
        )[1][0]  # fmt: skip
        return result

    return nccl, async_tp


def _scatter_baselines(x: QuantizedTensor, weight: QuantizedTensor) -> tuple[Call, Call]:
    shape = [len(x.data), len(weight.data)]
    multiply = scaled_mm(x, weight, fast_accum=True)

    def nccl() -> torch.Tensor:
        partial = multiply()
        result = partial.new_empty(shape[0] // dist.get_world_size(), shape[1])
        dist.reduce_scatter_tensor(result, partial)
        return result

    def async_tp() -> torch.Tensor:
        result: torch.Tensor = torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter(
            x.data, weight.data.t(), x.scale, weight.scale, "sum", 0, 0, world.name(), shape,
            None, None, torch.bfloat16, True,
        )  # fmt: skip
        return result

    return nccl, async_tp


def _layers(
    operation: functools.partial[torch.Tensor],
    buffer: UserBuffer,
    stack: contextlib.ExitStack,
    notes: list[str],
) -> dict[str, Call]:
    """TransformerEngine's layer and this library's, on the operation's values with scales of 1."""
    gathers = operation.func is all_gather_gemm
    x, weight = (QuantizedTensor(each.data, torch.ones_like(each.scale)) for each in operation.args)
    wide = x.dequantize(torch.bfloat16)
    theirs = userbuffers.baseline(gathers, wide, weight.dequantize(torch.bfloat16), notes)
    if not (layers := stack.enter_context(theirs)):
        return {}
    notes.append(userbuffers.NOTE)
    function = column_parallel_linear if gathers else row_parallel_linear
    layers["layer"] = functools.partial(function, wide, weight, group=buffer)
    expected = operation.func(x, weight, buffer).float()
    for name, layer in layers.items():
        verify(name, layer(), expected)
    return layers


def _time(suite: str, shape: Shape, rounds: int, under_mps: bool, notes: list[str]) -> list[Row]:
    rank = dist.get_rank()
    # The baselines gather shards that share one scale, so all ranks draw the same input.
    torch.manual_seed(0 if suite == "all_gather" else rank)
    x, weight = operands(shape)
    if suite == "all_gather":
        shard = QuantizedTensor(x.data.chunk(dist.get_world_size())[rank], x.scale)
        nccl, async_tp = _gather_baselines(shard, x, weight)
        operation = functools.partial(all_gather_gemm, shard, weight)
    else:
        nccl, async_tp = _scatter_baselines(x, weight)
        operation = functools.partial(gemm_reduce_scatter, x, weight)

    def import_async_tp() -> dict[str, Call]:
        importlib.import_module("torch.distributed._symmetric_memory")
        return {"async_tp": async_tp}

    variants: dict[str, Call] = {"gemm": lambda: gemm(x, weight, fast_accum=True)}
    variants |= {} if under_mps else {"nccl": nccl}
    expected = nccl().float()
    variants |= world.if_they_run("PyTorch's async-TP", import_async_tp, notes)
    with UserBuffer() as buffer, contextlib.ExitStack() as stack:
        can_fuse = buffer._transport.topology.hopper and buffer.transport != "collective"
        for method in reversed(METHODS):
            if method != "fused" or can_fuse:
                variants[method] = functools.partial(
                    operation, buffer, method=method, fast_accum=True
                )
                verify(f"{suite} of {shape} by {method}", variants[method](), expected)
        if userbuffers.is_installed():
            variants |= _layers(operation, buffer, stack, notes)
        return world.race(suite, shape, buffer, variants, rounds)
