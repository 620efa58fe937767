"""The overlap suites on real ranks, against NCCL with ``torch._scaled_mm``, and async-TP."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from ..._buffer.user_buffer import UserBuffer
from ..._ops.gather import all_gather_gemm
from ..._ops.gemm import gemm
from ..._ops.quantized import QuantizedTensor
from ..._ops.reduce import gemm_reduce_scatter
from ..._schedule.strategy import METHODS
from . import timing
from .cases import Job, Row, Selection, Shape, operands, verify
from .gemm import scaled_mm

Call = Callable[[], torch.Tensor]

SHARED_GPU_NOTE = "The ranks share a GPU and take turns on it: these timings mean nothing."


def jobs(suite: str, selection: Selection, notes: list[str]) -> list[Job]:
    gpus: list[str | None] = [None] * dist.get_world_size()
    mine = torch.cuda.get_device_properties(torch.cuda.current_device())
    dist.all_gather_object(gpus, str(mine.uuid))
    if len(set(gpus)) < len(gpus):
        notes.append(SHARED_GPU_NOTE)
        os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    shapes = selection.shapes(suite, len(gpus))
    return [functools.partial(_time, suite, shape, selection.rounds, notes) for shape in shapes]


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
            shard.data, [weight.data.t()], shard.scale, [weight.scale], 0, _group_name(),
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
            x.data, weight.data.t(), x.scale, weight.scale, "sum", 0, 0, _group_name(), shape,
            None, None, torch.bfloat16, True,
        )  # fmt: skip
        return result

    return nccl, async_tp


def _group_name() -> str:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.group_name


def _why_not(call: Call) -> str | None:
    """The first rank's reason why a baseline does not run here."""
    reasons: list[str | None] = [None] * dist.get_world_size()
    try:
        importlib.import_module("torch.distributed._symmetric_memory")
        call()
        reason = None
    except (RuntimeError, ValueError, AttributeError, ImportError) as error:
        reason = str(error).splitlines()[0]
    dist.all_gather_object(reasons, reason)
    return next(filter(None, reasons), None)


def _time(suite: str, shape: Shape, rounds: int, notes: list[str]) -> list[Row]:
    rank, world = dist.get_rank(), dist.get_world_size()
    # The baselines gather shards that share one scale, so all ranks draw the same input.
    torch.manual_seed(0 if suite == "all_gather" else rank)
    x, weight = operands(shape)
    operation: Callable[..., torch.Tensor]
    if suite == "all_gather":
        shard = QuantizedTensor(x.data.chunk(world)[rank], x.scale)
        nccl, async_tp = _gather_baselines(shard, x, weight)
        operation = functools.partial(all_gather_gemm, shard, weight)
    else:
        nccl, async_tp = _scatter_baselines(x, weight)
        operation = functools.partial(gemm_reduce_scatter, x, weight)
    variants: dict[str, Call] = {"gemm": lambda: gemm(x, weight, fast_accum=True), "nccl": nccl}
    expected = nccl().float()
    if reason := _why_not(async_tp):
        notes.append(f"PyTorch's async-TP does not run here: {reason}")
    else:
        variants["async_tp"] = async_tp
    with UserBuffer() as buffer:
        can_fuse = buffer._transport.topology.hopper and buffer.transport != "collective"
        for method in reversed(METHODS):
            if method != "fused" or can_fuse:
                variants[method] = functools.partial(
                    operation, buffer, method=method, fast_accum=True
                )
                verify(f"{suite} of {shape} by {method}", variants[method](), expected)
        timings = timing.race(variants, rounds, before=lambda: dist.all_reduce(torch.zeros(1)))
        rows = timing.rows(suite, shape, f"{world} ranks, {buffer.transport}", timings)
    slowest = torch.tensor([row["us"] for row in rows], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    for row, us in zip(rows, slowest.tolist(), strict=True):
        row["us"] = us
    return rows
