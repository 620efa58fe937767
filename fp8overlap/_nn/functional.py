"""The layers as differentiable functions of the caller's own weight slices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._executor.plan import Tensors
from .._ops.arguments import check_layout
from .._ops.operands import NAMES, Input, Names, as_lists
from .._ops.operators import Sizes, refuse
from .._ops.overlap import check_method
from .._ops.quantized import QuantizedTensor, describe_value
from .._ops.tokens import Tokens, as_counts, check_dim
from .._schedule.strategy import METHODS
from .._torch import PLAIN_TYPES
from . import norms, peers
from .autograd import differentiate, dispatch_compiled
from .calls import Linear, input_scale_of
from .mlp_calls import Mlp
from .norms import NormModule
from .padding import PADDED
from .recipe import DEFAULT_RECIPE, Recipe, check_recipe
from .serial import Serial

_BY_TOKEN = Recipe("row")


class Stored(NamedTuple):
    """What a layer keeps beside an FP8 weight and its scales."""

    #: A static tensor scale for the input.
    input_scale: torch.Tensor | None
    #: What ``pad_in_place`` returned for the weight.
    padded_weight: torch.Tensor | None

    def add_to(self, tensors: Tensors, names: Names) -> None:
        if self.input_scale is not None:
            tensors[input_scale_of(names)] = self.input_scale
        if self.padded_weight is not None:
            tensors[PADDED[names.weight]] = self.padded_weight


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
        weight: this rank's rows, [N / ranks, K]. A list of weights, with a list of biases, shares
            one quantisation, one gather and one reduce-scatter, and returns a list.
        bias: this rank's slice, [N / ranks].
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
    return apply(
        "column_parallel_linear", "column", x, weight, bias, peers.identify(group),
        sequence_parallel, sequence_dim, recipe_for(weight, recipe), method,
        token_counts=token_counts, norm=norm, zero_centered_norm=zero_centered_norm,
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
        sequence_parallel, sequence_dim, recipe_for(weight, recipe), method,
        token_counts=token_counts,
    )  # fmt: skip
    return y


def recipe_for(weight: object, recipe: Recipe) -> Recipe:
    """Beside an FP8 weight the default is to scale by token: a batch holds unrelated requests."""
    first = weight[0] if isinstance(weight, (list, tuple)) and weight else weight
    return _BY_TOKEN if recipe is DEFAULT_RECIPE and isinstance(first, QuantizedTensor) else recipe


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
    serial: Serial | None = None,
    norm: NormModule | None = None,
    zero_centered_norm: bool = False,
    stored: Stored | None = None,
) -> Any:
    """One output, or a list for a column layer's list of weights.

    It refuses only what an operator cannot be given; the prepared call checks the rest.

    Args:
        name: whom errors name.
        history: delayed scaling's state, for a single weight.
        training: whether a pass that backward can follow takes its scales from that history.
            A frozen layer must not: backward, which refreshes the history, may never reach it.
        serial: the layer's. Compiled code ignores it, so that all layers share one graph.
        stored: what a layer keeps beside its FP8 weight.
    """
    listed = kind == "column" and isinstance(weight, (list, tuple))
    tensors = {"x": x}
    try:
        weights, biases = as_lists(name, weight, bias=bias) if listed else ([weight], [bias])
        scaling = add_weights(name, tensors, NAMES[len(weights)], weights, biases)
        sequence_dim = check_options(name, recipe, method, sequence_parallel, sequence_dim)
        if recipe.scaling == "delayed" and not scaling:
            tensors["amax_history"] = required_history(name, history)
        if stored:
            stored.add_to(tensors, NAMES[1][0])
        form = norms.add_norm(name, tensors, norm, zero_centered_norm)
        counts = check_tensors(name, tensors, token_counts)
    except (TypeError, ValueError) as error:
        if kind == "row" or sequence_parallel:
            matrices = weight if isinstance(weight, list | tuple) else [weight]
            tell_peers(name, ranks, matrices, x, error)
        raise
    compiles = torch.compiler.is_compiling()
    layer = (new_linear if compiles else _known_linear)(
        name, kind, sequence_parallel, ranks, sequence_dim, counts, recipe._code, scaling, method,
        output_dtype(x, compiles), len(weights), training, form, "",
    )  # fmt: skip
    run(layer, tensors, ranks, serial, compiles)
    return [tensors[names.out] for names in layer.weights] if listed else tensors["out"]


def run(
    layer: Linear | Mlp, tensors: Tensors, ranks: peers.Peers, serial: Serial | None, compiles: bool
) -> None:
    """Adds the outputs to ``tensors``."""
    group = ranks.name if ranks.world > 1 else ""
    if compiles:
        dispatch_compiled(layer, tensors, group)
    else:
        differentiate(layer, tensors, group, serial.identity() if group and serial else 0)


def tell_peers(
    name: str, ranks: peers.Peers, weights: Sequence[object], x: object, error: Exception
) -> None:
    if ranks.world > 1:
        refuse(name, ranks.name, [*(getattr(w, "data", w) for w in weights), x], error)


def output_dtype(x: torch.Tensor, compiles: bool) -> torch.dtype:
    if not (compiles or _torch.any_autocast()):
        return x.dtype
    place = "cuda" if x.is_cuda else "cpu"
    casts = torch.is_autocast_enabled(place) and not x.is_meta
    return torch.get_autocast_dtype(place) if casts else x.dtype


def new_linear(
    name: str, kind: str, shards: bool, ranks: peers.Peers, dim: int, counts: Any, *rest: Any
) -> Linear:
    return Linear(name, kind, bool(shards), Tokens(ranks.rank, ranks.world, dim, counts), *rest)


_known_linear = functools.lru_cache(1024)(new_linear)


def check_options(
    name: str, recipe: Recipe, method: str, sequence_parallel: bool, sequence_dim: int
) -> int:
    """Returns the ``sequence_dim``, which may be anything without sequence parallelism."""
    if type(recipe) is not Recipe or method not in METHODS or type(sequence_dim) is not int:
        check_recipe(name, recipe)
        check_method(name, method)
        if sequence_parallel:
            check_dim(name, sequence_dim)
        elif type(sequence_dim) is not int:
            return 0
    return sequence_dim


def required_history(name: str, history: torch.Tensor | None) -> torch.Tensor:
    if history is None:
        raise ValueError(
            f'{name}: the "delayed" recipe keeps an amax history, which a function cannot. '
            'Build a layer with it, or use Recipe("tensor").'
        )
    return history


def add_weights(
    name: str,
    tensors: Tensors,
    named: Sequence[Names],
    weights: Sequence[Any],
    biases: Sequence[Any],
) -> str:
    """Adds weights that share their input to ``tensors``. Returns the scaling of FP8 ones."""
    scaling = ""
    for index, names in enumerate(named):
        weight = weights[index]
        own = weight.scaling if isinstance(weight, QuantizedTensor) else ""
        if index and own != scaling:
            which = "the listed weights" if names.weight.endswith("]") else "gate and up"
            raise ValueError(f"{name}: quantise all of {which} with one scaling, or none.")
        if own:
            tensors[names.scale], weight, scaling = weight.scale, weight.data, own
        tensors[names.weight] = weight
        if biases[index] is not None:
            tensors[names.bias] = biases[index]
        main_grad = getattr(weight, "main_grad", None)
        if main_grad is not None and weight.requires_grad and torch.is_grad_enabled():
            tensors[names.main_grad] = main_grad
    return scaling


def check_tensors(name: str, tensors: Tensors, token_counts: object) -> Sizes | None:
    """Returns the token counts as a call holds them."""
    for argument, value in tensors.items():
        if type(value) not in PLAIN_TYPES:
            _check_plain(name, argument, value)
    return None if token_counts is None else as_counts(name, token_counts)


def _check_plain(name: str, argument: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: {argument} is {describe_value(value)}; it must be a tensor.")
    check_layout(name, argument, value)
    if _torch.is_dtensor(value):
        raise TypeError(
            f"{name}: {argument} is a DTensor; it must be this rank's plain tensor. Pass its "
            "to_local(), or use fp8overlap.integrations.dtensor."
        )
