"""Operands and their exact results. Every rank derives its peers' operands from their seeds."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..._ops.operands import Input
from ..._ops.quantized import QuantizedTensor, quantize
from ..._schedule.memory import BLOCK, ceil_div
from .ranks import Ranks

GEMM, GATHER, SCATTER, ALL_REDUCE = OPERATIONS = (
    "gemm",
    "all_gather_gemm",
    "gemm_reduce_scatter",
    "gemm_all_reduce",
)
#: The scalings of x and of the weight.
SCALINGS = {
    "tensor": ("tensor", "tensor"),
    "row": ("row", "row"),
    "block": ("1x128", "128x128"),
    "bf16": (None, None),
}


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class Sample(NamedTuple):
    """One call's arguments on this rank, and its result in FP64."""

    x: Input
    weight: Input
    bias: torch.Tensor | None
    expected: torch.Tensor


def random_matrix(seed: int, rows: int, cols: int, device: torch.device) -> torch.Tensor:
    """Values whose magnitude varies by row and by block, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(seed)
    gains = 0.5 + torch.rand(rows, 1, generator=generator)
    gains = gains * (0.5 + torch.rand(ceil_div(cols, BLOCK), generator=generator))
    values = torch.randn(rows, cols, generator=generator)
    return (values * gains.repeat_interleave(BLOCK, dim=1)[:, :cols]).to(device)


def _exact(value: Input) -> torch.Tensor:
    return value.dequantize(torch.float64) if isinstance(value, QuantizedTensor) else value.double()


def make_sample(operation: str, shape: Shape, scaling: str, iteration: int, ranks: Ranks) -> Sample:
    """Data and magnitudes differ by rank and iteration. Every second iteration has a bias."""
    everyone, me = range(ranks.world), ranks.rank
    first_seed = iteration * (2 * ranks.world + 1)

    def operand(rank: int, is_weight: bool) -> Input:
        rows = shape.m * ranks.world if operation == SCATTER else shape.m
        rows, gain = (shape.n, shape.k**-0.5) if is_weight else (rows, 1.0)
        gain *= 1.3 ** ((rank + 2 * iteration + is_weight) % 5 - 2)
        values = random_matrix(first_seed + 1 + 2 * rank + is_weight, rows, shape.k, ranks.device)
        values, kind = (values * gain).bfloat16(), SCALINGS[scaling][is_weight]
        return quantize(values, kind) if kind else values

    x, weight = operand(me, False), operand(me, True)
    if operation in (GEMM, GATHER):
        shards = [_exact(operand(rank, False)) for rank in everyone] if operation == GATHER else []
        expected = torch.cat(shards or [_exact(x)]) @ _exact(weight).T
    else:
        first = me * shape.m if operation == SCATTER else 0
        expected = torch.zeros(shape.m, shape.n, dtype=torch.float64, device=ranks.device)
        for rank in everyone:
            rows = _exact(operand(rank, False))[first : first + shape.m]
            expected += rows @ _exact(operand(rank, True)).T
    if iteration % 2 == 0:
        return Sample(x, weight, None, expected)
    bias = random_matrix(first_seed, 1, shape.n, ranks.device)[0].bfloat16()
    return Sample(x, weight, bias, expected + bias.double())
