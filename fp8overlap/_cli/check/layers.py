"""The layers and the MLP, forward and backward, and their exact results.

All ranks draw the whole model. Inputs, weights and gradients lose nothing in FP8, so a single layer
is held to the operations' limits. An MLP still has to round what it computes on the way.
"""

from __future__ import annotations

import copy
import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..._nn.layers import ColumnParallelLinear, RowParallelLinear
from ..._nn.mlp import MLP
from .ranks import Ranks
from .samples import Shape, random_matrix

COLUMN, ROW, BLOCK = LAYERS = ("ColumnParallelLinear", "RowParallelLinear", "MLP")
#: The relative errors allowed to an MLP and to experts: with FP8 GEMMs, and with bf16.
FP8_BLOCK_LIMIT, BF16_BLOCK_LIMIT = 0.12, 0.015
#: An MLP gets at least this shape. The rounding errors of fewer values scatter too widely.
_LEAST_BLOCK = Shape(16, 64, 128)
#: Along which dimension the ranks share a parameter. The others are whole.
_COLUMN_DIMS = {"weight": 0, "bias": 0}
_DIMS = {
    COLUMN: _COLUMN_DIMS,
    ROW: {"weight": 1},
    BLOCK: {f"{layer}.{key}": 0 for layer in ("gate", "up") for key in _COLUMN_DIMS}
    | {"down.weight": 1},
}


class _PlainBlock(nn.Module):
    def __init__(self, norm: nn.RMSNorm | nn.LayerNorm, *linears: nn.Linear) -> None:
        super().__init__()
        self.norm, (self.gate, self.up, self.down) = norm, linears

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.norm(x)
        out: torch.Tensor = self.down(F.silu(self.gate(inner)) * self.up(inner))
        return out


class LayerSample(NamedTuple):
    """One step's arguments on this rank; and in FP64 its output, then its gradients."""

    operation: str
    whole: Any
    sequence_parallel: bool
    x: torch.Tensor
    grad: torch.Tensor
    expected: list[torch.Tensor]

    def run(self, **options: Any) -> list[torch.Tensor]:
        """``options`` are the layers'."""
        whole, options = self.whole, options | {"sequence_parallel": self.sequence_parallel}
        options["dtensor"] = False
        module: nn.Module
        if self.operation == BLOCK:
            options |= {"gate": whole.gate, "norm": whole.norm}
            module = MLP.from_linears(whole.up, whole.down, **options)
        else:
            kind = ColumnParallelLinear if self.operation == COLUMN else RowParallelLinear
            module = kind.from_linear(whole, **options)
        return _step(module, self.x, self.grad)


def _step(module: nn.Module, x: torch.Tensor, grad: torch.Tensor) -> list[torch.Tensor]:
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        out = module(x)
    return [out.detach(), *torch.autograd.grad(out, [x, *module.parameters()], grad)]


def make_layer_sample(operation: str, shape: Shape, iteration: int, ranks: Ranks) -> LayerSample:
    """Every second iteration has biases and a LayerNorm, and no sequence parallelism."""
    world, is_odd, seeds = ranks.world, bool(iteration % 2), itertools.count(64 * iteration)
    if operation == BLOCK:
        shape = Shape(*map(max, shape, _LEAST_BLOCK))

    def draw(rows: int, cols: int, exponent: int = 0) -> torch.Tensor:
        values = random_matrix(next(seeds), rows, cols, ranks.device)
        values = torch.where(values.abs() < 2**-6, 0, values).to(torch.float8_e5m2)
        return values.bfloat16() * 2.0**exponent

    def linear(k: int, n: int) -> nn.Linear:
        layer = nn.Linear(k, n, bias=False, device="meta")
        layer.weight = nn.Parameter(draw(n, k, -(k.bit_length() // 2)))
        layer.register_parameter("bias", nn.Parameter(draw(1, n, -2)[0]) if is_odd else None)
        return layer

    n, k = (
        shape.n * (1 if operation == ROW else world),
        shape.k * (world if operation == ROW else 1),
    )
    whole: nn.Module = linear(k, n)
    if operation == BLOCK:
        norm = (nn.LayerNorm if is_odd else nn.RMSNorm)(k, eps=1e-5)
        norm.to(ranks.device, torch.bfloat16).weight.detach().add_(draw(1, k, -2)[0])
        whole = _PlainBlock(norm, linear(k, n), linear(k, n), linear(n, k))
    # The ranks' tokens differ in magnitude, so that a misplaced scale shows.
    x, grad = (
        torch.cat([draw(shape.m, cols, (rank + iteration) % 2) for rank in range(world)])
        for cols in (k, k if operation == BLOCK else n)
    )
    expected = _step(copy.deepcopy(whole).double(), x.double(), grad.double())

    def mine(full: torch.Tensor, dim: int | None) -> torch.Tensor:
        return full if dim is None else full.chunk(world, dim)[ranks.rank]

    tokens = None if is_odd else 0
    x_dim, out_dim = (1 if operation == ROW else tokens), (1 if operation == COLUMN else tokens)
    dims = [out_dim, x_dim, *(_DIMS[operation].get(name) for name, _ in whole.named_parameters())]
    expected = list(map(mine, expected, dims))
    return LayerSample(operation, whole, not is_odd, mine(x, x_dim), mine(grad, out_dim), expected)
