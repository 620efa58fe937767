"""``experts`` and ``grouped_linear``, and the one way in which they and the classes run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from .._executor.plan import Tensors
from .._ops.operands import Input
from .._ops.overlap import check_method
from .._ops.tokens import Tokens, as_counts, check_dim
from . import dtensors, peers
from .autograd import Passes
from .grouped_block import DOWN, GATE_UP, ROUTING_WEIGHTS, GroupedBlock
from .grouped_passes import GroupedBackward, GroupedForward
from .recipe import DEFAULT_RECIPE, Precision, Recipe, check_recipe
from .row_count import count_rows
from .run import Site, Weight, check_activation, compute_dtype, tell_peers

PASSES = Passes("grouped", GroupedForward, GroupedBackward, count_rows)
#: On several ranks, a DTensor among these must be sharded by expert.
_SHARDED_DIMS = {
    key: 0 for weight in (GATE_UP, DOWN, "weight") for key in (weight, f"main_grad_{weight}")
}


def experts(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate_up_proj: Input,
    down_proj: Input,
    *,
    activation: str = "silu",
    recipe: Recipe = DEFAULT_RECIPE,
) -> torch.Tensor:
    """``Experts`` on the caller's own weights. The result has the shape of ``x``.

    Args:
        x: [..., hidden].
        expert_ids: int32 or int64 [..., top_k]. -1 and the number of experts mean no expert. Any
            other id out of range makes its token's output NaN.
        expert_weights: floating-point [..., top_k].
        gate_up_proj: [experts, 2 * ffn, hidden] with the gate's rows first, or [experts, ffn,
            hidden] without a gate.
        down_proj: [experts, hidden, ffn]. Both weights may be ``QuantizedTensor``s.
        activation, recipe: see ``Experts``.
    """
    weights = Weight.of(gate_up_proj, None, recipe), Weight.of(down_proj, None, recipe)
    site = Site("experts", peers.ALONE)
    return run_experts(site, (x, expert_ids, expert_weights), weights, recipe, activation)


def grouped_linear(
    x: torch.Tensor, weight: Input, offsets: torch.Tensor, *, recipe: Recipe = DEFAULT_RECIPE
) -> torch.Tensor:
    """``F.linear`` with a weight for each run of rows. Returns [rows, N].

    Args:
        x: [rows, K], sorted by expert. Rows past the last end are not read, and give zeros.
        weight: [experts, N, K], a tensor or a ``QuantizedTensor``.
        offsets: int32 [experts], on the device of ``x``: where each expert's rows end. If they
            decrease or exceed the rows, the whole output is NaN.
        recipe: see ``Experts``.
    """
    weights = {"weight": Weight.of(weight, None, recipe)}
    site = Site("grouped_linear", peers.ALONE)
    return _run(site, {"x": x, "offsets": offsets}, weights, recipe, None)


def check_experts_recipe(name: str, recipe: Recipe) -> None:
    check_recipe(name, recipe)
    if recipe.scaling == "delayed":
        raise ValueError(
            f'{name}: the "delayed" recipe is not offered for experts, whose scales need no '
            'measuring pass. Use Recipe("tensor").'
        )


def run_experts(
    site: Site,
    tokens: Sequence[torch.Tensor],
    weights: Sequence[Weight],
    recipe: Recipe,
    activation: str,
) -> torch.Tensor:
    """``tokens`` are x, the ids and the routing weights. ``weights`` are gate and up's, and down's.

    On several ranks the weights are DTensors or this rank's experts, and the ids count all experts.
    """
    tensors = dict(zip(("x", "expert_ids", ROUTING_WEIGHTS), tokens, strict=True))
    return _run(site, tensors, {GATE_UP: weights[0], DOWN: weights[1]}, recipe, activation)


def _run(
    site: Site,
    tensors: Tensors,
    weights: Mapping[str, Weight],
    recipe: Recipe,
    activation: str | None,
) -> torch.Tensor:
    name, ranks, sequence_parallel, dim, method, counts, serial, *_ = site
    compiles = torch.compiler.is_compiling()
    try:
        check_experts_recipe(name, recipe)
        check_method(name, method)
        check_dim(name, dim)
        if GATE_UP in weights:
            check_activation(name, activation)
        scaling = scaling_of(name, weights)
        for key, weight in weights.items():
            data, scale = weight.data, weight.scale
            tensors[key] = data
            main_grad = getattr(data, "main_grad", None)
            if scale is not None:
                tensors[f"{key}_scale"] = scale
            elif main_grad is not None and data.requires_grad and torch.is_grad_enabled():
                tensors[f"main_grad_{key}"] = main_grad
        owners = dtensors.unwrap(name, tensors, _SHARDED_DIMS, ranks, compiles)
        sizes = None if counts is None else as_counts(name, counts)
    except (TypeError, ValueError) as error:
        tell_peers(site, list(tensors.values()), error)
        raise
    group = ranks.name if ranks.world > 1 else ""
    block = GroupedBlock(
        name,
        precision_of(recipe),
        scaling,
        compute_dtype(tensors["x"], compiles),
        activation or "",
        Tokens(ranks.rank, ranks.world, dim, sizes),
        bool(sequence_parallel and group),
        method,
    )
    if compiles:
        PASSES.trace(block, tensors, group)
    else:
        PASSES.run(block, tensors, owners, group, serial.identity() if group and serial else 0)
    return tensors["out"]


def precision_of(recipe: Recipe) -> Precision:
    """Each row of a gradient has a scale of its own, so the range of E5M2 is not needed."""
    return recipe._precision._replace(grad_dtype=recipe.grad_dtype or torch.float8_e4m3fn)


def scaling_of(name: str, weights: Mapping[str, Weight]) -> str:
    first, *others = (weight.scaling for weight in weights.values())
    if others and others != [first]:
        raise ValueError(
            f"{name}: quantise both {GATE_UP} and {DOWN} with one scaling, or neither."
        )
    return first
