"""The layers as differentiable functions of the caller's own weight slices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._ops.arguments import check_layout
from .._ops.operands import NAMES, Input, as_lists
from .._ops.operators import refuse
from .._ops.overlap import check_method
from .._ops.quantized import QuantizedTensor, describe_value
from .._ops.tokens import Tokens
from . import peers
from .autograd import FORWARD, PLAIN_TYPES, differentiate
from .calls import Forward, Linear
from .recipe import DEFAULT_RECIPE, Recipe, check_recipe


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
) -> Any:
    """``F.linear`` with the output features sharded: returns all tokens of this rank's features.

    Args:
        x: [..., K]: this rank's tokens with sequence parallelism, otherwise all of them.
        weight: this rank's rows, [N / ranks, K]. A list of weights, with a list of biases, shares
            one quantisation, one gather and one reduce-scatter, and returns a list.
        bias: this rank's slice, [N / ranks].
        group: a ProcessGroup, a 1-D DeviceMesh, an mpi4py communicator, a ``UserBuffer``, or None
            for the world. Without a ``UserBuffer``, all layers of a group share one.
        sequence_parallel: whether the tokens are sharded outside the column and row layers.
        sequence_dim: the dimension of ``x`` along which they are.
        recipe: how to quantise. Delayed scaling has state, so only the layers offer it.
        method: "fused", "split", "sequential", or "auto" for the fastest by a model.
        token_counts: each rank's size along ``sequence_dim``, if they differ; 0 is allowed. All
            ranks give the same list.
    """
    return apply(
        "column_parallel_linear", "column", x, weight, bias, peers.identify(group),
        sequence_parallel, sequence_dim, recipe, method, token_counts=token_counts,
    )  # fmt: skip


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
        weight: this rank's columns, [N, K / ranks].
        bias: whole, [N], and the same on all ranks. So is its gradient.
        group, sequence_parallel, sequence_dim, recipe, method, token_counts: see
            ``column_parallel_linear``.
    """
    y: torch.Tensor = apply(
        "row_parallel_linear", "row", x, weight, bias, peers.identify(group),
        sequence_parallel, sequence_dim, recipe, method, token_counts=token_counts,
    )  # fmt: skip
    return y


def apply(
    name: str,
    kind: str,
    x: torch.Tensor,
    weight: Input | Sequence[Input],
    bias: object,
    ranks: peers.Peers,
    sequence_parallel: bool,
    sequence_dim: int,
    recipe: Recipe,
    method: str,
    *,
    token_counts: object = None,
    history: torch.Tensor | None = None,
    training: bool = True,
) -> Any:
    """One output, or a list for a column layer's list of weights.

    It refuses only what an operator cannot be given; the prepared call checks the rest.

    Args:
        name: whom errors name.
        history: delayed scaling's state, for a single weight.
        training: whether a pass that backward can follow takes its scales from that history.
    """
    listed = kind == "column" and isinstance(weight, list | tuple)
    try:
        check_recipe(name, recipe)
        check_method(name, method)
        weights, biases = as_lists(name, weight, bias=bias) if listed else ([weight], [bias])
        tensors, scaling = _named_tensors(name, x, weights, biases)
        if recipe.scaling == "delayed" and not scaling:
            if history is None:
                raise ValueError(
                    f'{name}: the "delayed" recipe keeps an amax history, which a function cannot. '
                    'Build a layer with it, or use Recipe("tensor").'
                )
            tensors["amax_history"] = history
        tokens = Tokens.of(name, ranks.rank, ranks.world, sequence_dim, token_counts)
    except (TypeError, ValueError) as error:
        if ranks.world > 1 and (kind == "row" or sequence_parallel):
            matrices = weight if isinstance(weight, list | tuple) else [weight]
            refuse(
                name, ranks.name, [*(getattr(each, "data", each) for each in matrices), x], error
            )
        raise
    place = "cuda" if x.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(place) and not x.is_meta
    layer = Linear(
        name, kind, bool(sequence_parallel), tokens, recipe._code, scaling, method,
        torch.get_autocast_dtype(place) if autocast else x.dtype, len(weights), training,
    )  # fmt: skip
    if torch.compiler.is_compiling():
        FORWARD.dispatch(Forward(layer, False, False), tensors, ranks.name)
    else:
        differentiate(Forward(layer, False, False), tensors, ranks.name)
    return [tensors[names.out] for names in layer.weights] if listed else tensors["out"]


def _named_tensors(
    name: str, x: torch.Tensor, weights: Sequence[Any], biases: Sequence[Any]
) -> tuple[dict[str, torch.Tensor], str]:
    """Also returns the scaling of FP8 weights."""
    tensors, scalings = {"x": x}, []
    for index, names in enumerate(NAMES[len(weights)]):
        weight, scaling = weights[index], ""
        if isinstance(weight, QuantizedTensor):
            tensors[names.scale], scaling, weight = weight.scale, weight.scaling, weight.data
        scalings.append(scaling)
        tensors[names.weight] = weight
        if biases[index] is not None:
            tensors[names.bias] = biases[index]
        main_grad = getattr(weight, "main_grad", None)
        if main_grad is not None and weight.requires_grad and torch.is_grad_enabled():
            tensors[names.main_grad] = main_grad
    for argument, value in tensors.items():
        if type(value) not in PLAIN_TYPES:
            _check_plain(name, argument, value)
    if scalings.count(scalings[0]) < len(scalings):
        raise ValueError(f"{name}: quantise all of the listed weights with one scaling, or none.")
    return tensors, scalings[0]


def _check_plain(name: str, argument: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: {argument} is {describe_value(value)}; it must be a tensor.")
    check_layout(name, argument, value)
    if hasattr(value, "placements"):
        raise TypeError(
            f"{name}: {argument} is a DTensor; it must be this rank's plain tensor. Pass its "
            "to_local(), or use fp8overlap.integrations.dtensor."
        )
