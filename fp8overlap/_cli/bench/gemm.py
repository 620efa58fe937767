"""The ``gemm`` suites: ``gemm``, cuBLASLt and the fused kernel against ``torch._scaled_mm``."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ... import _settings, _torch
from ..._executor.plan import Plan, Tensors
from ..._ops.arguments import Arguments
from ..._ops.gemm import gemm
from ..._ops.quantized import QuantizedTensor
from ..._schedule import costs
from ..._schedule.memory import Operand, Segments, round_up
from ..._schedule.steps import MAIN, Product, Schedule, Shard
from ..._schedule.strategy import fused_gemm
from ..._schedule.topology import Topology
from . import timing
from .cases import Job, Row, Selection, Shape, operands, verify
from .simulated import WORLD, SimulatedTransport, simulated_buffer

#: Whether a suite has block scales, and whether it accumulates fast.
_MODES = {"gemm": (False, True), "gemm_promoted": (False, False), "gemm_block": (True, False)}


def jobs(selection: Selection, notes: list[str]) -> list[Job]:
    hopper = torch.cuda.get_device_capability() == (9, 0)
    if not hopper:
        notes.append("The fused kernel and torch's block scales need Hopper, and are left out.")
    return [
        functools.partial(_time, suite, shape, selection.rounds)
        for suite, (block, _) in _MODES.items()
        for shape in selection.shapes("gemm", WORLD)
        if hopper or not block
    ]


def scaled_mm(
    x: QuantizedTensor, weight: QuantizedTensor, fast_accum: bool
) -> Callable[[], torch.Tensor]:
    data, scale = weight.data.t(), weight.scale
    if weight.scaling == "128x128":
        # cuBLASLt reads each row of this grid as if padded to a multiple of four.
        room = scale.new_ones(len(scale) * round_up(scale.shape[1], 4))
        scale = room[: scale.numel()].view(scale.shape).copy_(scale).t()
    return lambda: _torch.scaled_mm(
        x.data, data, x.scale, scale, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )


def _describe(
    topology: Topology, x: QuantizedTensor, weight: QuantizedTensor, out: torch.Tensor
) -> tuple[Tensors, Arguments, Operand, Product]:
    tensors = {
        "x": x.data,
        "x_scale": x.scale,
        "w": weight.data,
        "w_scale": weight.scale,
        "out": out,
    }
    arguments = Arguments("gemm", topology, tensors, {})
    product = Product(arguments.operand("w", weight.scaling), None, arguments.output("out"))
    return tensors, arguments, arguments.operand("x", x.scaling), product


def cublaslt_alone(
    x: QuantizedTensor, weight: QuantizedTensor, out: torch.Tensor, fast_accum: bool
) -> timing.Variant:
    """``gemm``, tuned among cuBLASLt's algorithms only."""
    tensors, arguments, whole, product = _describe(Topology(), x, weight, out)
    builder = arguments.builder(num_gemm_streams=1)
    builder.gemm(MAIN, whole, product, fast_accum)
    plan = Plan("cublaslt", builder.finish(), out.device)
    with _settings.withholding(cublas_scales=False):
        plan.run(dict(tensors))
    return lambda: plan.run(dict(tensors))


def kernel_alone(
    transport: SimulatedTransport,
    x: QuantizedTensor,
    weight: QuantizedTensor,
    out: torch.Tensor,
    fast_accum: bool,
) -> timing.Variant:
    """The fused kernel on eight shards that are all in place."""
    tensors, _, whole, product = _describe(transport.topology, x, weight, out)
    rows = len(out) // WORLD
    table = [
        Shard(whole.take_rows(start, rows), (Segments(product.out.take_rows(start, rows)),))
        for start in range(0, len(out), rows)
    ]
    mode = costs.accumulation(whole, fast_accum)
    problem = costs.Problem(transport.topology, rows, (out.shape[1],), whole.data.cols, mode, 0)
    step = fused_gemm(table, [product], costs.gather_tiling(problem), fast_accum)
    return transport.variant(Plan("kernel", Schedule((step,), 0, 0, ()), out.device), tensors)


def _time(suite: str, shape: Shape, rounds: int) -> list[Row]:
    block, fast_accum = _MODES[suite]
    x, weight = operands(shape, block)
    expected = x.dequantize() @ weight.dequantize().t()
    verify(f"gemm of {shape}", gemm(x, weight, fast_accum=fast_accum), expected)
    variants: dict[str, timing.Variant] = {
        "scaled_mm": scaled_mm(x, weight, fast_accum),
        "gemm": lambda: gemm(x, weight, fast_accum=fast_accum),
    }
    buffer, transport = simulated_buffer("none", 16)
    with buffer:
        if transport.topology.hopper:
            out = torch.full_like(expected, torch.nan, dtype=torch.bfloat16)
            variants["cublaslt"] = cublaslt_alone(x, weight, out, fast_accum)
            verify(f"cuBLASLt on {shape}", out, expected)
            out.fill_(torch.nan)
            variants["kernel"] = kernel_alone(transport, x, weight, out, fast_accum)
            variants["kernel"]()
            verify(f"the fused kernel on {shape}", out, expected)
        return timing.rows(suite, shape, "none", timing.race(variants, rounds))
