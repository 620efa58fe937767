"""Fuses a model's MLPs, and the norms before its MLPs and attentions, where probes allow it.

A block's own code still runs. Its norm hands on a ``PendingNorm``, which the next child applies as
it casts its input.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from ..._nn.norms import FusedNorm
from .._calls import SharedOutputs
from .._linear import Sharded
from .._mlp import PendingNorm, applied, are_untouched, fuse_mlp
from .._probes import Norm, mlp_of, norm_of, only_projects, readers_of_norms
from .._siblings import hand_to
from .._stand_in import is_wrapped, redirected, wrap_forward
from .plan import PACKED, Resolved, parent_of


class _Pair(NamedTuple):
    """A block's norm and the child that reads it."""

    #: Both, by name, the norm first.
    children: dict[str, nn.Module]
    #: torch's module that computes the same, without values.
    equivalent: nn.RMSNorm | nn.LayerNorm
    zero_centered: bool


def install(
    model: nn.Module, resolved: Resolved, excluded: Collection[str]
) -> dict[str, list[str]]:
    """Returns the steps that each fused module runs as one."""
    fused, attentions = {}, {}
    for name in resolved.regions:
        module = model.get_submodule(name)
        columns = {
            last: cast(Sharded, child)
            for last, child in module.named_children()
            if resolved.layers.get(_child(name, last)) in ("colwise", PACKED)
        }
        if name in excluded or not _are_alike(list(columns.values())):
            continue
        form = mlp_of(module, list(columns))
        if form and resolved.layers.get(_child(name, form.down)) == "rowwise":
            fuse_mlp(module, form)
            fused[name] = [*form.firsts, form.activation, form.down]
        elif _are_one_operation(list(columns.values())) and only_projects(module, list(columns)):
            attentions[name] = columns
    for parent in dict.fromkeys(parent_of(name) for name in (*fused, *attentions) if name):
        block, pairs = model.get_submodule(parent), []
        for norm, reader, pair in _pairs_in(block):
            name = _child(parent, reader)
            if name in attentions:
                fused[name] = list(columns := attentions[name])
                wrap_forward(block.get_submodule(reader), functools.partial(_project, columns))
            if name in fused:
                fused[name].insert(0, norm)
                pairs.append(pair)
        if pairs:
            wrap_forward(block, functools.partial(_defer_norms, pairs))
    return fused


def _child(parent: str, name: str) -> str:
    return f"{parent}.{name}".removeprefix(".")


def _are_alike(layers: Sequence[Sharded]) -> bool:
    """A checkpoint may have quantised only some, or each in another way."""
    kinds = {(layer.weight.dtype, layer.sharding.recipe) for layer in layers}
    return len(kinds) == len({layer.fp8 and layer.fp8.scaling for layer in layers}) == 1


def _are_one_operation(layers: Sequence[Sharded]) -> bool:
    siblings = layers[0].siblings
    return list(layers) == (siblings.layers if siblings else layers[:1])


def _pairs_in(block: nn.Module) -> list[tuple[str, str, _Pair]]:
    children = dict(block.named_children())
    norms = {name: norm for name, child in children.items() if (norm := norm_of(child))}
    widths = {len(cast(torch.Tensor, children[name].weight)) for name in norms}
    if len(widths) != 1:
        return []
    (width,) = widths
    found = []
    for name, reader in readers_of_norms(block, list(norms), width).items():
        if reader:
            both = {name: children[name], reader: children[reader]}
            norm = norms[name]
            found.append((name, reader, _Pair(both, _equivalent(norm, width), norm.zero_centered)))
    return found


def _equivalent(norm: Norm, width: int) -> nn.RMSNorm | nn.LayerNorm:
    return (nn.LayerNorm if norm.centers else nn.RMSNorm)(width, norm.eps, device="meta")


def _defer_norms(
    pairs: Sequence[_Pair],
    block: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    for pair in pairs:
        (name, norm), (_, reader) = pair.children.items()
        if are_untouched(block, pair.children) and is_wrapped(reader):
            block._modules[name] = redirected(norm, functools.partial(_defer, pair, norm))
    return forward(*args, **kwargs)


def _defer(pair: _Pair, norm: nn.Module, x: torch.Tensor) -> PendingNorm:
    own, like = norm._parameters, pair.equivalent
    form = cast(float, like.eps), isinstance(like, nn.LayerNorm), like.normalized_shape[0]
    return PendingNorm(
        x, norm, FusedNorm(own["weight"], own.get("bias"), *form, pair.zero_centered)
    )


def _project(
    columns: Mapping[str, Sharded],
    attention: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Gives an attention the norm's input, and its projections the norm."""
    pending = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(pending, PendingNorm):
        return forward(*args, **kwargs)
    x, shared = pending.input, None
    if are_untouched(attention, columns):
        layers = list(columns.values())
        history = (layers[0].siblings or layers[0]).amax_history
        shared = SharedOutputs(layers, history, pending.fused, x)
        for name, layer in columns.items():
            hand_to(attention, [name], layer, shared)
    else:
        x = applied(pending)
    result = forward(x, *args[1:], **kwargs) if args else forward(**kwargs | {"hidden_states": x})
    if shared is not None and not shared.has_normalised:
        raise RuntimeError(
            f"parallelize: {type(attention).__name__} did not pass its input to its projections, "
            "which were to apply the norm before it. To keep the norm apart, give it any hook."
        )
    return result
