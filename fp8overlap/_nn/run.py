"""``run_block``: the one way in which the functions, the classes and the adapters run a block.

It puts the tensors into a dict, describes the rest as a ``Block``, and hands both to autograd. It
refuses only what an operator could not be given. The prepared call checks the rest, once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _torch
from .._executor.plan import Tensors
from .._ops.operands import Input
from .._ops.operators import refuse
from .._ops.overlap import check_method
from .._ops.quantized import QuantizedTensor
from .._ops.tokens import Tokens, as_counts, check_dim
from .._schedule.sources import Activation
from .._schedule.strategy import METHODS
from . import dtensors, norms, passes
from .block import NO_STAGE, STAGE_NAMES, Block, Stage, is_narrow
from .peers import Peers
from .recipe import DEFAULT_RECIPE, Recipe, check_recipe
from .serial import Serial

ACTIVATIONS = tuple(each.name.lower() for each in Activation)
_BY_TOKEN = Recipe("row")


class Weight(NamedTuple):
    """A weight and all that goes with it. Each tensor is a DTensor, or this rank's plain slice."""

    #: [N, K], in 16 or 32 bits; or in FP8, if ``scaling`` is set.
    data: torch.Tensor
    bias: torch.Tensor | None
    recipe: Recipe
    #: Delayed scaling's amaxes.
    history: torch.Tensor | None = None
    #: Whether a pass that backward can follow takes its scales from that history. A frozen layer
    #: must not, because backward, which refreshes the history, may never reach it.
    training: bool = True
    #: For FP8 data: its scaling, its scales, a static scale for the input, and the larger matrix
    #: that ``pad_in_place`` returned.
    scaling: str = ""
    scale: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None
    padded: torch.Tensor | None = None

    @classmethod
    def of(cls, weight: Input, bias: torch.Tensor | None, recipe: Recipe) -> Weight:
        """From a function's arguments. Beside an FP8 weight the default is to scale by token."""
        if not isinstance(weight, QuantizedTensor):
            return cls(weight, bias, recipe)
        recipe = _BY_TOKEN if recipe is DEFAULT_RECIPE else recipe
        return cls(weight.data, bias, recipe, scaling=weight.scaling, scale=weight.scale)


class Site(NamedTuple):
    """Who makes a call, and how the tokens lie on its ranks. See ``column_parallel_linear``."""

    #: Whom errors name.
    name: str
    ranks: Peers
    sequence_parallel: bool = False
    sequence_dim: int = 0
    method: str = "auto"
    token_counts: Sequence[int] | None = None
    #: The calling layer's. Compiled code ignores it, so that all layers can share one graph.
    serial: Serial | None = None
    #: Whether x stays in memory until backward anyway. Backward then casts it again, which takes a
    #: pass over it, and no FP8 copy is saved.
    x_is_kept: bool = False


class Down(NamedTuple):
    """What follows the gate and the up projection in an MLP."""

    weight: Weight
    activation: str
    #: Whether the one weight before it holds the gate's rows and then the up projection's.
    packed: bool = False
    residual: bool = False


def run_block(
    site: Site,
    kind: str,
    x: torch.Tensor,
    weights: Sequence[Weight],
    norm: norms.FusedNorm | nn.Module | None = None,
    down: Down | None = None,
    addend: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """The output of each of ``weights``, or with ``down`` the MLP's one output.

    Args:
        kind: "column" or "row"; "column" for an MLP.
        weights: they share their input and their recipe. An MLP's are [gate, up] or [up].
        norm: is applied to ``x`` first.
        addend: is added to the output of one weight, on one rank and without gradients.
    """
    name, ranks, sequence_parallel, dim, method, counts, serial, x_is_kept = site
    if norm is not None and isinstance(norm, nn.Module) and norms.must_be_called(norm):
        inner = norms.call(name, norm, x, sequence_parallel and ranks.world > 1)
        outputs = run_block(
            site, kind, inner, weights, None, down and down._replace(residual=False)
        )
        return [x + outputs[0]] if down and down.residual else outputs
    tensors, compiles = {"x": x}, torch.compiler.is_compiling()
    if addend is not None:
        tensors["addend"] = addend
    try:
        if method not in METHODS or type(dim) is not int:
            check_method(name, method)
            check_dim(name, dim := dim if sequence_parallel else 0)
        if down is None:
            first = _add_stage(name, tensors, kind, "linear", weights, False)
            second: tuple[Any, ...] = NO_STAGE
        else:
            check_activation(name, down.activation)
            first = _add_stage(name, tensors, kind, "up", weights, bool(down.packed))
            second = _add_stage(name, tensors, "row", "down", (down.weight,), False)
        form = norms.NO_NORM if norm is None else norms.add_norm(name, tensors, norm, ranks)
        owners = dtensors.unwrap(name, tensors, _SHARDED_DIMS[kind], ranks, compiles)
        sizes = None if counts is None else as_counts(name, counts)
    except (TypeError, ValueError) as error:
        if kind == "row" or sequence_parallel or down:
            tell_peers(site, [*(weight.data for weight in weights), x], error)
        raise
    dtype = compute_dtype(x, compiles)
    out_dtype = torch.float32 if down and down.residual and dtype != x.dtype else dtype
    # Gathered tokens have travelled in FP8, so their wgrad stays in FP8.
    wide_wgrad = (
        weights[0].recipe.scaling in ("row", "block")
        and down is None
        and not (weights[0].scaling or (sequence_parallel and ranks.world > 1))
        and is_narrow(
            [tensors[each.weight] for each in STAGE_NAMES["linear", len(weights)].weights]
        )
    )
    block = (_describe if compiles else _described)(
        (name, bool(sequence_parallel), ranks, dim, sizes),
        (method, dtype, out_dtype, form),
        first,
        second,
        (down.activation if down else "", bool(down and down.residual), x_is_kept, wide_wgrad),
    )
    both, group = passes.MLP if down else passes.LINEAR, ranks.name if ranks.world > 1 else ""
    if compiles:
        both.trace(block, tensors, group)
    else:
        both.run(block, tensors, owners, group, serial.identity() if group and serial else 0)
    if down or len(weights) == 1:
        return [tensors["out"]]
    return [tensors[names.out] for names in block.first.names.weights]


def _describe(*groups: tuple[Any, ...]) -> Block:
    (name, sequence_parallel, ranks, *layout), options, first, down, rest = groups
    tokens = Tokens(ranks.rank, ranks.world, *layout)
    fields: Any = name, sequence_parallel, tokens, *options, Stage(*first), Stage(*down), *rest
    return Block(*fields)


#: Each description is built once, which also makes the look-up of its plan quick.
_described = functools.lru_cache(1024)(_describe)


def compute_dtype(x: torch.Tensor, compiles: bool) -> torch.dtype:
    """Autocast's type if that is on, and otherwise the input's."""
    if (compiles or _torch.any_autocast()) and not x.is_meta:
        place = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(place):
            return torch.get_autocast_dtype(place)
    return x.dtype


def _add_stage(
    name: str, tensors: Tensors, kind: str, role: str, weights: Sequence[Weight], packed: bool
) -> tuple[Any, ...]:
    """Adds the tensors of weights that share their input. Returns the fields of their ``Stage``."""
    stage_names, last, training = STAGE_NAMES[role, len(weights)], weights[-1], False
    recipe = last.recipe
    if type(recipe) is not Recipe:
        check_recipe(name, recipe)
    for index, weight in enumerate(weights):
        names, data = stage_names.weights[index], weight.data
        tensors[names.weight], training = data, training or weight.training
        if weight.bias is not None:
            tensors[names.bias] = weight.bias
        if weight is not last and (weight.scaling or last.scaling or weight.recipe is not recipe):
            _check_alike(name, role, weight, last)
        if weight.scale is not None:
            tensors[names.scale] = weight.scale
            if weight.input_scale is not None:
                tensors[names.input_scale] = weight.input_scale
            if weight.padded is not None:
                tensors[names.padded] = weight.padded
            continue
        main_grad = getattr(data, "main_grad", None) if torch.is_grad_enabled() else None
        if main_grad is not None and data.requires_grad:
            tensors[names.main_grad] = main_grad
        if recipe.scaling == "delayed":
            if weight.history is None:
                raise ValueError(
                    f'{name}: the "delayed" recipe keeps an amax history, which a function cannot. '
                    'Build a layer with it, or use Recipe("tensor").'
                )
            tensors[stage_names.histories[index]] = weight.history
    return kind, role, len(weights), packed, recipe._precision, last.scaling, training


def _check_alike(name: str, role: str, one: Weight, other: Weight) -> None:
    which = "gate and up" if role == "up" else "the listed weights"
    if one.scaling != other.scaling:
        raise ValueError(f"{name}: quantise all of {which} with one scaling, or none.")
    if one.recipe._precision != other.recipe._precision:
        raise ValueError(
            f"{name}: {which} have {one.recipe} and {other.recipe}, but they share their input. "
            "Give them the same recipe."
        )
    if (one.input_scale is None) != (other.input_scale is None):
        raise ValueError(
            f"{name}: only one of {which} has an input_scale, but they share their input. "
            "Give both one, or neither."
        )


def _sharded_dims(first_kind: str) -> dict[str, int | None]:
    """The dimension along which each tensor must be sharded if it is a DTensor; None if whole."""
    dims: dict[str, int | None] = dict.fromkeys(norms.PARAMETERS)
    for (role, _), stage_names in STAGE_NAMES.items():
        is_row = role == "down" or first_kind == "row"
        for names in stage_names.weights:
            dims |= {names.weight: int(is_row), names.main_grad: int(is_row)}
            dims[names.bias] = None if is_row else 0
    return dims


_SHARDED_DIMS = {kind: _sharded_dims(kind) for kind in ("column", "row")}


def check_activation(name: str, activation: object) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"{name}: activation is {activation!r}; use one of {ACTIVATIONS}.")


def tell_peers(site: Site, arguments: Sequence[object], error: Exception) -> None:
    """Tells the other ranks that this one has refused the call that they are waiting in."""
    if site.ranks.world > 1:
        refuse(site.name, site.ranks.name, arguments, error)
