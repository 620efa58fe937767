"""Column layers that their parent calls on one input, and that run as one operation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .. import _migrations, _torch
from .._ops.operands import MAX_WEIGHTS
from .._schedule.steps import MAX_FUSED_WEIGHTS
from . import _norms
from ._calls import SharedOutputs, run_linear
from ._linear import Sharded, Siblings
from ._wrapping import is_observed, wrap_recomputation_too


def join(parent: nn.Module, paths: Sequence[str]) -> None:
    """Makes siblings of the layers, in as few sets as one operation's limit on weights allows."""
    sharding = cast(Sharded, parent.get_submodule(paths[0])).sharding
    limit = MAX_FUSED_WEIGHTS if sharding.method == "fused" else MAX_WEIGHTS
    if sharding.recipe.scaling == "delayed":
        limit = len(paths)  # They become one weight.
    for start in range(0, len(paths), limit):
        if len(members := paths[start : start + limit]) > 1:
            siblings = Siblings([cast(Sharded, parent.get_submodule(path)) for path in members])
            wrap_recomputation_too(parent, functools.partial(_share_outputs, siblings))


def _share_outputs(
    siblings: Siblings, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """While the parent's own code runs, the first layer that it calls computes all outputs."""
    # A layer that fully_shard wraps by itself has its weight only in its own call.
    for layer in siblings.layers:
        if isinstance(layer, FSDPModule):
            return forward(*args, **kwargs)
    _torch.set_for_a_call(siblings, "outputs", SharedOutputs(siblings.layers))
    try:
        return forward(*args, **kwargs)
    finally:
        _torch.set_for_a_call(siblings, "outputs", None)


def project(layers: Sequence[Any], x: torch.Tensor, norm: nn.Module | None) -> list[torch.Tensor]:
    """``[layer(norm(x)) for layer in layers]``, as one operation if nobody would miss the calls."""
    if are_one_operation(layers) and not any(map(is_observed, layers)):
        return run_linear(layers, x, _norms.fused(norm))
    normalised = x if norm is None else norm(x)
    return [layer(normalised) for layer in layers]


def are_one_operation(layers: Sequence[Any]) -> bool:
    for layer in layers:
        if not isinstance(layer, Sharded) or layer.sharding.kind != "column":
            return False
        if len(layers) > 1 and (layer.siblings is None or layer.siblings is not layers[0].siblings):
            return False
    return True


__getattr__ = _migrations.old_names(__name__)
