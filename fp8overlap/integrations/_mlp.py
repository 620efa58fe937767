"""Runs a module that has proved to be an MLP as one operation, with the norm before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .._nn.norms import FusedNorm
from ._calls import is_one_operation, run_mlp
from ._linear import Sharded
from ._probes import Mlp
from ._stand_in import has_hooks, wrap_forward


class PendingNorm(NamedTuple):
    """What a block gets from a norm that its next child may fuse. It is no tensor, by design."""

    input: torch.Tensor
    #: The block's own norm, for a child that cannot.
    module: nn.Module
    fused: FusedNorm


def are_untouched(module: nn.Module, children: Mapping[str, nn.Module]) -> bool:
    """Whether nobody would miss these children's calls: no wrapper, no hook, no fully_shard."""
    for name, child in children.items():
        if module._modules.get(name) is not child or has_hooks(child):
            return False
        if isinstance(child, FSDPModule) or (
            isinstance(child, Sharded) and "forward" in vars(child)
        ):
            return False
    return True


def fuse_mlp(module: nn.Module, form: Mlp) -> None:
    """Each call decides anew, so the layers may be converted, wrapped or hooked later."""
    children = {name: child for name, child in module.named_children() if name != form.dropout}
    wrap_forward(module, functools.partial(_run_fused, form, children))


def _run_fused(
    form: Mlp,
    children: Mapping[str, Any],
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not args:
        return forward(**{name: applied(each) for name, each in kwargs.items()})
    x, norm = (
        (args[0].input, args[0].fused) if isinstance(args[0], PendingNorm) else (args[0], None)
    )
    firsts, down = [children[name] for name in form.firsts], children[form.down]
    if (
        len(args) + len(kwargs) > 1
        or not (isinstance(down, Sharded) and are_untouched(module, children))
        or not is_one_operation(firsts, down, x)
    ):
        return forward(applied(args[0]), *args[1:], **kwargs)
    y = run_mlp(firsts, down, form.packed, form.activation, x, norm)
    return y if form.dropout is None else getattr(module, form.dropout)(y)


def applied(value: Any) -> Any:
    return value.module(value.input) if isinstance(value, PendingNorm) else value
