"""The layers and the MLP as differentiable functions of the caller's own weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._ops.operands import Input, as_lists
from . import dtensors, norms, peers
from .norms import NormModule
from .recipe import DEFAULT_RECIPE, Recipe
from .run import Down, Site, Weight, run_block, tell_peers


def column_parallel_linear(
    x: torch.Tensor,
    weight: Input | Sequence[Input],
    bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    *,
    group: object = None,
    sequence_parallel: bool = True,
    sequence_dim: int = 0,
    recipe: Recipe = DEFAULT_RECIPE,
    method: str = "auto",
    token_counts: Sequence[int] | None = None,
    norm: NormModule | None = None,
    zero_centered_norm: bool = False,
) -> Any:
    """``F.linear`` with the output features sharded: returns all tokens of this rank's features.

    Args:
        x: [..., K]: this rank's tokens with sequence parallelism, otherwise all of them.
        weight: this rank's rows, [N / ranks, K], or a DTensor that is sharded so. A list of
            weights, with a list of biases, shares one quantisation, one gather and one
            reduce-scatter, and returns a list.
        bias: this rank's slice, [N / ranks], or a DTensor.
        group: a ProcessGroup, a 1-D DeviceMesh, an mpi4py communicator, a ``UserBuffer``, or None
            for the world. Without a ``UserBuffer``, all layers of a group share one.
        sequence_parallel: whether the tokens are sharded outside the column and row layers.
        sequence_dim: the dimension of ``x`` along which they are.
        recipe: how to quantise. Delayed scaling has state, so only the layers offer it.
        method: "fused", "split", "sequential", or "auto" for the fastest.
        token_counts: each rank's size along ``sequence_dim``, if they differ; 0 is allowed. All
            ranks give the same list.
        norm: an ``nn.RMSNorm`` or an ``nn.LayerNorm`` to apply to ``x`` as it is cast. Its
            gradients cover all ranks' tokens.
        zero_centered_norm: the norm multiplies by ``1 + weight``, as Gemma's and Megatron's can.
    """
    name, ranks = "column_parallel_linear", peers.identify(group)
    site = Site(name, ranks, sequence_parallel, sequence_dim, method, token_counts)
    try:
        weights, biases = as_lists(name, weight, bias=bias)
        fused = norms.zero_centered(name, norm, ranks) if zero_centered_norm else norm
    except (TypeError, ValueError) as error:
        if sequence_parallel:
            tell_peers(site, [x], error)
        raise
    parts = [Weight.of(each, biases[index], recipe) for index, each in enumerate(weights)]
    outputs = run_block(site, "column", x, parts, fused)
    return outputs if isinstance(weight, (list, tuple)) else outputs[0]


def row_parallel_linear(
    x: torch.Tensor,
    weight: Input,
    bias: torch.Tensor | None = None,
    *,
    group: object = None,
    sequence_parallel: bool = True,
    sequence_dim: int = 0,
    recipe: Recipe = DEFAULT_RECIPE,
    method: str = "auto",
    token_counts: Sequence[int] | None = None,
) -> torch.Tensor:
    """``F.linear`` with the input features sharded, summed over the ranks.

    Returns this rank's tokens with sequence parallelism, otherwise all of them.

    Args:
        x: [..., K / ranks]: all tokens of this rank's features.
        weight: this rank's columns, [N, K / ranks], or a DTensor that is sharded so.
        bias: whole, [N], and the same on all ranks. So is its gradient.
        group, sequence_parallel, sequence_dim, recipe, method, token_counts: see
            ``column_parallel_linear``.
    """
    ranks = peers.identify(group)
    site = Site("row_parallel_linear", ranks, sequence_parallel, sequence_dim, method, token_counts)
    return run_block(site, "row", x, [Weight.of(weight, _row_bias(bias, ranks), recipe)])[0]


def _row_bias(bias: torch.Tensor | None, ranks: peers.Peers) -> torch.Tensor | None:
    """The call sums its gradient over the ranks, so ``replicate`` must not do so again."""
    return dtensors.unsummed(bias) if ranks.world > 1 and type(bias) is torch.Tensor else bias


def mlp(
    x: torch.Tensor,
    up: Input,
    down: Input,
    *,
    gate: Input | None = None,
    packed: bool = False,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    gate_bias: torch.Tensor | None = None,
    activation: str = "silu",
    norm: NormModule | None = None,
    zero_centered_norm: bool = False,
    residual: bool = False,
    group: object = None,
    sequence_parallel: bool = True,
    sequence_dim: int = 0,
    recipe: Recipe = DEFAULT_RECIPE,
    method: str = "auto",
    token_counts: Sequence[int] | None = None,
) -> torch.Tensor:
    """``MLP`` on the caller's own slices or DTensors. The result has the shape of ``x``.

    Args:
        x: [..., K]: this rank's tokens with sequence parallelism, otherwise all of them.
        up, gate: this rank's rows, [F / ranks, K]. Without a gate the MLP is a plain one.
        down: this rank's columns, [K, F / ranks].
        packed: ``up`` holds this rank's rows of the gate and then those of the up projection, and
            ``up_bias`` likewise.
        up_bias, gate_bias: this rank's slices. ``down_bias`` is whole.
        activation, norm, residual: see ``MLP``.
        zero_centered_norm, group, sequence_parallel, sequence_dim, recipe, method, token_counts:
            see ``column_parallel_linear``.
    """
    ranks = peers.identify(group)
    site = Site("mlp", ranks, sequence_parallel, sequence_dim, method, token_counts)
    try:
        if packed and (gate is not None or gate_bias is not None):
            raise ValueError(
                "mlp: packed is set, so up and up_bias hold the gate's rows too. Leave out gate "
                "and gate_bias."
            )
        if gate is None and gate_bias is not None:
            raise ValueError("mlp: there is a gate_bias but no gate. Pass both, or neither.")
        fused = norms.zero_centered("mlp", norm, ranks) if zero_centered_norm else norm
    except (TypeError, ValueError) as error:
        tell_peers(site, [x], error)
        raise
    firsts = [Weight.of(up, up_bias, recipe)]
    if gate is not None:
        firsts.insert(0, Weight.of(gate, gate_bias, recipe))
    second = Weight.of(down, _row_bias(down_bias, ranks), recipe)
    rest = Down(second, activation, packed, residual)
    return run_block(site, "column", x, firsts, fused, rest)[0]
