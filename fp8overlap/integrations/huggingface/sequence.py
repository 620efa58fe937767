"""Sequence parallelism inside a model whose callers pass and get whole tensors.

Between the blocks of a stack, hidden states are DTensors that are sharded along the sequence. So
the model's code sees whole shapes, and its residual additions run on one rank's tokens. A block's
children are of three kinds:

- the parents of sharded layers, which gather and scatter behind their GEMMs;
- norms and dropout, which run on this rank's tokens;
- any other, which gets all tokens, as without sequence parallelism.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from .._collectives import as_shard, whole
from .._probes import norm_of
from .._replicated import localize
from .._sharding import SEQUENCE, is_worth_sharding
from .._stand_in import wrap_forward
from .plan import PACKED, Resolved, blocks_of, parent_of

_OVERLAPPING = ("colwise", "rowwise", PACKED)


class Layout(NamedTuple):
    """Module names, by what sequence parallelism does with them."""

    blocks: list[str]
    #: The layers that gather or scatter, and their parents.
    layers: list[str]
    parents: list[str]
    on_own_tokens: list[str]
    on_all_tokens: list[str]


NO_LAYOUT = Layout([], [], [], [], [])


def lay_out(model: nn.Module, resolved: Resolved) -> Layout:
    """Changes nothing."""
    layout = Layout(blocks_of(model, resolved.layers), [], [], [], [])
    for block in layout.blocks:
        module = model.get_submodule(block)
        if own := [name for name, _ in module.named_parameters(recurse=False)]:
            raise ValueError(
                f"parallelize: sequence_parallel cannot tell how {block} uses its own parameter "
                f"{own[0]}, which may need all tokens. Leave the option out."
            )
        for name, child in module.named_children():
            _place(f"{block}.{name}", child, resolved, layout)
    if not layout.layers:
        raise ValueError(
            f"parallelize: sequence_parallel needs blocks in an nn.ModuleList, each with an "
            f"attention or an MLP of colwise and rowwise layers, and {type(model).__name__} has "
            "none under this plan. Leave the option out, or use fp8overlap.integrations.dtensor."
        )
    return layout


def _place(name: str, module: nn.Module, resolved: Resolved, layout: Layout) -> None:
    children = {f"{name}.{last}": child for last, child in module.named_children()}
    layers = [each for each in children if resolved.layers.get(each) in _OVERLAPPING]
    others = [
        each
        for each, child in children.items()
        if each not in (*layers, *resolved.summed) and any(True for _ in child.parameters())
    ]
    if len({resolved.layers[each] == "rowwise" for each in layers}) == 2 and not others:
        layout.parents.append(name)
        layout.layers.extend(layers)
        layout.on_own_tokens.extend(each for each in children if _is_dropout(children[each]))
    elif _is_dropout(module) or norm_of(module):
        layout.on_own_tokens.append(name)
    elif resolved.layers.get(name) in _OVERLAPPING:
        raise ValueError(
            f"parallelize: sequence_parallel needs {name} inside an attention or an MLP module, "
            "but its block calls it directly. Leave the option out."
        )
    elif not isinstance(module, nn.Identity):
        layout.on_all_tokens.append(name)


def _is_dropout(module: nn.Module) -> bool:
    return type(module) is nn.Dropout


def install(model: nn.Module, layout: Layout, mesh: DeviceMesh) -> None:
    for name in layout.blocks:
        wrap_forward(model.get_submodule(name), functools.partial(_shard_input, mesh))
    for name in layout.parents:
        wrap_forward(model.get_submodule(name), _answer_in_kind)
    for name in layout.on_own_tokens:
        run_on_own_tokens(model.get_submodule(name))
    for name in layout.on_all_tokens:
        wrap_forward(model.get_submodule(name), functools.partial(_on_all_tokens, mesh))
    stacks = {parent_of(block) for block in layout.blocks}
    for owner in dict.fromkeys(parent_of(parent_of(block)) for block in layout.blocks):
        module = model.get_submodule(owner)
        wrap_forward(module, _whole_outputs)
        for name, child in module.named_children():
            if f"{owner}.{name}".removeprefix(".") not in stacks:
                wrap_forward(child, _whole_inputs)


def run_on_own_tokens(module: nn.Module) -> None:
    """For a module that treats each token alone."""
    wrap_forward(module, _drop_out if _is_dropout(module) else _on_own_tokens)


def _sharded(x: Any, mesh: DeviceMesh) -> Any:
    if not isinstance(x, torch.Tensor) or isinstance(x, DTensor):
        return x
    if not is_worth_sharding(x, mesh.size()):
        return x
    return DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(SEQUENCE)])


def _is_sharded(x: object) -> bool:
    return isinstance(x, DTensor) and x.placements == (Shard(SEQUENCE),)


def _shard_input(
    mesh: DeviceMesh, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if args:
        args = (_sharded(args[0], mesh), *args[1:])
    elif "hidden_states" in kwargs:
        kwargs["hidden_states"] = _sharded(kwargs["hidden_states"], mesh)
    return forward(*args, **kwargs)


def _answer_in_kind(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Whoever calls an attention or an MLP on all tokens gets all tokens back."""
    result = forward(*args, **kwargs)
    is_sharded = any(isinstance(each, DTensor) for each in (*args, *kwargs.values()))
    return result if is_sharded else map_tensors(whole, result)


def _on_own_tokens(module: nn.Module, forward: Callable[..., Any], x: Any, /) -> Any:
    if not _is_sharded(x):
        return forward(whole(x))
    localize(module, summed=True)
    return as_shard(forward(x.to_local()), x.device_mesh, SEQUENCE, x.shape[SEQUENCE])


def _drop_out(module: nn.Dropout, forward: Callable[..., Any], x: Any, /) -> Any:
    """Every rank draws the whole mask, so that the ranks' random streams stay in step."""
    if not (module.training and module.p):
        return x
    if not isinstance(x, DTensor):
        return forward(x)
    mask = F.dropout(torch.ones(x.shape, dtype=x.dtype, device=x.device), module.p)
    return x * _sharded(mask, x.device_mesh)


def _on_all_tokens(
    mesh: DeviceMesh, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    result = _whole_inputs(_, forward, *args, **kwargs)
    if not any(isinstance(each, DTensor) for each in (*args, *kwargs.values())):
        return result
    if isinstance(result, tuple):
        return (_sharded(result[0], mesh), *result[1:])
    return _sharded(result, mesh)


def _whole_inputs(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*map(whole, args), **{name: whole(each) for name, each in kwargs.items()})


def _whole_outputs(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(whole, forward(*args, **kwargs))


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Applies a function to the tensors in a module's result. Mappings are changed in place."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, each) for each in value])
    if isinstance(value, Mapping):
        for name, each in list(value.items()):
            if (changed := map_tensors(function, each)) is not each:
                value[name] = changed  # type: ignore[index]
    return value
