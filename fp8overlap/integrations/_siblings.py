"""Column layers that their parent calls on one input, and that run as one operation."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._ops.operands import MAX_WEIGHTS
from .._schedule.steps import MAX_FUSED_WEIGHTS
from ._calls import SharedOutputs
from ._linear import Sharded, Siblings
from ._stand_in import redirected, stand_in, wrap_forward


def join(parent: nn.Module, paths: Sequence[str]) -> None:
    """Makes siblings of the layers, in as few sets as one operation's limit on weights allows."""
    sharding = cast(Sharded, parent.get_submodule(paths[0])).sharding
    limit = MAX_FUSED_WEIGHTS if sharding.method == "fused" else MAX_WEIGHTS
    if sharding.recipe.scaling == "delayed":
        limit = len(paths)  # They become one weight.
    for start in range(0, len(paths), limit):
        if len(members := paths[start : start + limit]) > 1:
            siblings = Siblings([cast(Sharded, parent.get_submodule(path)) for path in members])
            steps = [path.split(".") for path in members]
            wrap_forward(parent, functools.partial(_share, siblings, steps))


def _share(
    siblings: Siblings,
    paths: list[list[str]],
    parent: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # A layer that fully_shard wraps by itself has its weight only in its own call.
    if not any(isinstance(layer, FSDPModule) for layer in siblings.layers):
        shared = SharedOutputs(siblings.layers, siblings.amax_history)
        for path, layer in zip(paths, siblings.layers, strict=True):
            hand_to(parent, path, layer, shared)
    return forward(*args, **kwargs)


def hand_to(parent: nn.Module, path: list[str], layer: Sharded, shared: SharedOutputs) -> None:
    """Has the stand-in ``parent`` pass ``shared`` along whenever it calls the layer."""
    child = parent._modules.get(path[0])
    if child is None:
        return
    if len(path) > 1:
        parent._modules[path[0]] = between = stand_in(child)
        hand_to(between, path[1:], layer, shared)
    elif child is layer or child.__dict__.get("_adapts") is layer:
        parent._modules[path[0]] = redirected(child, functools.partial(child, shared=shared))
