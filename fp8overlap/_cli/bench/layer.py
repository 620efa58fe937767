"""The ``layer`` suite: forward and backward of one layer, its casts, and a whole MLP block."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..._executor.plan import Plan
from ..._nn.functional import column_parallel_linear
from ..._nn.layers import ColumnParallelLinear, Linear, RowParallelLinear
from ..._nn.recipe import Recipe
from ..._schedule import casts, steps
from ..._schedule.builder import Builder
from ..._schedule.memory import Operand, Type, View
from ..._schedule.topology import Topology
from . import timing
from .cases import Job, Row, Selection, Shape, normal
from .simulated import WORLD, simulated_buffer

RECIPES = ("tensor", "delayed", "row", "block")
_CAST_SHAPE = (8192, 8192)
_HOST_SHAPE = (1024, 1024, 1024)


def jobs(selection: Selection, notes: list[str]) -> list[Job]:
    notes.append('The MLP block is one rank of eight on the "model" link: modelled, not measured.')
    rounds = selection.rounds
    return [
        *(functools.partial(_layer, s, selection, notes) for s in selection.shapes("layer")),
        functools.partial(_host_times, rounds),
        functools.partial(_casts, rounds),
        *(functools.partial(_mlp, s, rounds) for s in selection.shapes("layer_mlp", WORLD)),
    ]


def training_step(
    module: nn.Module, x: torch.Tensor, grad: torch.Tensor
) -> Callable[[], tuple[torch.Tensor, ...]]:
    inputs = [x.detach().requires_grad_(), *module.parameters()]
    return lambda: torch.autograd.grad(module(inputs[0]), inputs, grad)


def _layer(shape: Shape, selection: Selection, notes: list[str]) -> list[Row]:
    tokens, n, k = shape
    x, grad, rounds = normal(tokens, k), normal(tokens, n), selection.rounds

    def plain() -> nn.Linear:
        return nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16)

    def step(module: nn.Module) -> timing.Variant:
        return training_step(module, x, grad)

    modules: dict[str, nn.Module] = {"bf16": plain(), **selection.rivals.layers(plain(), notes)}
    modules |= {name: Linear.from_linear(plain(), recipe=Recipe(name)) for name in RECIPES}
    timings = timing.race({name: timing.captured(step(m)) for name, m in modules.items()}, rounds)
    eager = {"bf16_eager": step(plain()), "tensor_eager": step(Linear.from_linear(plain()))}
    timings |= timing.race(eager, rounds, head_start_ms=0, calls=8)
    # On a virtual machine, handing backward to autograd's thread can triple all host times.
    with torch.autograd.set_multithreading_enabled(False):
        eager = {f"{name}_1thread": variant for name, variant in eager.items()}
        timings |= timing.race(eager, rounds, head_start_ms=0, calls=8)
    return timing.rows("layer", shape, "none", timings)


def _host_times(rounds: int) -> list[Row]:
    """The host's time for a layer's step, with each thing that makes the call less plain."""
    tokens, n, k = _HOST_SHAPE

    def weights(*ns: int, k: int = k, main_grad: bool = False) -> timing.Variant:
        x, *matrices = leaves = [normal(rows, k).requires_grad_() for rows in (tokens, *ns)]
        grads = [normal(tokens, rows) for rows in ns]
        if main_grad:
            matrices[0].main_grad = torch.zeros(n, k, device="cuda")  # type: ignore[attr-defined]

        def step() -> None:
            for leaf in leaves:
                leaf.grad = None
            torch.autograd.backward(column_parallel_linear(x, matrices), grads)

        return step

    variants = {
        "plain": weights(n),
        "main_grad": weights(n, main_grad=True),
        "padded_n": weights(n - 3),
        "padded_k": weights(n, k=k - 3),
        "three_weights": weights(n // 2, n // 4, n // 4),
    }
    rows = []
    for suite, threads in (("layer_host", True), ("layer_host_1thread", False)):
        with torch.autograd.set_multithreading_enabled(threads):
            rows += timing.rows(suite, _HOST_SHAPE, "none", timing.race(variants, 4 * rounds))
    for row in rows:
        row["us"] = row["host_us"]
    return rows


class Kernel(NamedTuple):
    """One step of the schedule that quantises a bf16 matrix ``x``."""

    schedule: steps.Schedule
    step: steps.Step
    #: What the step reads and writes.
    bytes_per_value: int


def cast_kernels(rows: int, cols: int) -> dict[str, Kernel]:
    source = Operand(View.dense("x", rows, cols, Type.BF16))
    kernels = {}
    for scaling in ("tensor", "row", "1x128", "128x128"):
        for both in (False, True):
            builder = Builder(Topology(), num_gemm_streams=0)
            rowwise = builder.quantized(rows, cols, Type.E4M3, scaling)
            columnwise = builder.quantized(cols, rows, Type.E4M3, scaling) if both else None
            casts.quantize(builder, [casts.Part(source, rowwise, columnwise)])
            schedule = builder.finish()
            *measuring, cast = schedule.steps
            kernels[f"cast{'_transpose' * both}_{scaling}"] = Kernel(schedule, cast, 3 + both)
            if both and measuring:
                kernels[f"amax_{scaling}"] = Kernel(schedule, measuring[-1], 2)
    return kernels


def _casts(rounds: int) -> list[Row]:
    """Each kernel alone, on matrices taken in turn so that none is found in L2."""
    rows, cols = _CAST_SHAPE
    matrices, copy = [normal(rows, cols) for _ in range(2)], normal(rows, cols)
    variants: dict[str, timing.Variant] = {"copy": lambda: [copy.copy_(x) for x in matrices]}
    bytes_per_value = {"copy": 4}

    def add(name: str, whole: steps.Schedule, step: steps.Step, moved: int) -> None:
        # The measuring pass runs once, so that the cast finds real bounds in the same scratch.
        first, plan = (
            Plan(name, each, copy.device) for each in (whole, whole._replace(steps=(step,)))
        )
        first.run({"x": matrices[0]})

        def run() -> None:
            for x in matrices:
                plan.run({"x": x})

        variants[name], bytes_per_value[name] = run, moved

    for name, kernel in cast_kernels(rows, cols).items():
        add(name, *kernel)
    result = timing.rows("cast", (rows, cols, 0), "none", timing.race(variants, rounds))
    for row in result:
        row["us"] = round(row["us"] / len(matrices), 2)
        row["bytes"] = rows * cols * bytes_per_value[row["variant"]]
        del row["host_us"]
    return result


class _Gate(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up


def _mlp(shape: Shape, rounds: int) -> list[Row]:
    tokens, n, k = shape
    # Backward holds a 16-bit gather and a reduce-scatter at once.
    buffer, transport = simulated_buffer("model", 4 * tokens * k + (1 << 20))
    transport.fill_with_numbers()
    x, grad = normal(tokens // WORLD, k), normal(tokens // WORLD, k)

    def block(scaling: str | None, method: str) -> timing.Variant:
        options = {"group": buffer, "recipe": Recipe(scaling), "method": method, "device": "cuda"}
        module = nn.Sequential(
            ColumnParallelLinear(k, WORLD * n, False, **options),  # type: ignore[arg-type]
            _Gate(),
            RowParallelLinear(WORLD * n // 2, k, False, **options),  # type: ignore[arg-type]
        )
        return training_step(module.bfloat16(), x, grad)

    with buffer:
        variants = {
            "bf16_sequential": block(None, "sequential"),
            "bf16_auto": block(None, "auto"),
            "sequential": block("tensor", "sequential"),
            "auto": block("tensor", "auto"),
        }
        timings = timing.race(variants, rounds, head_start_ms=25, calls=2)
    return timing.rows("layer_mlp", shape, "model", timings)
