"""Sequence parallelism inside a model whose callers pass and get whole tensors.

Between the blocks of a stack, hidden states are DTensors that are sharded along the sequence. So
the model's code sees whole shapes, and its residual additions run on one rank's tokens. A block's
children are of four kinds:

- the parents of sharded layers, which gather and scatter behind their GEMMs;
- norms and dropout, which run on this rank's tokens;
- mixtures of experts, which ``mixture.py`` runs on this rank's tokens where it can;
- any other, which gets all tokens, as without sequence parallelism.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.overrides import TorchFunctionMode

from ... import _torch
from .._collectives import as_shard, whole
from .._comparison import Trace
from .._norms import match_norm
from .._sharding import SEQUENCE, is_worth_sharding
from .._twin import Split
from .._wrapping import wrap_forward, wrap_recomputation_too
from . import mixture
from .plan import Resolved
from .randomness import call_from_mode
from .regions import PACKED, child_name, parent_of
from .trial import Trial, describe

_OVERLAPPING = ("colwise", "rowwise", PACKED)


class Layout(NamedTuple):
    """Module names, by what sequence parallelism does with them."""

    blocks: list[str]
    #: The layers that gather or scatter, and their parents.
    layers: list[str]
    parents: list[str]
    on_own_tokens: list[str]
    on_all_tokens: list[str]
    #: Those of ``on_all_tokens`` that most calls can run on one rank's tokens.
    mixtures: dict[str, mixture.Mixture]
    #: Whether the blocks' code calls ``F.dropout`` on the sharded tokens.
    drops_tokens: bool = False


NO_LAYOUT = Layout([], [], [], [], [], {})


def lay_out(model: nn.Module, resolved: Resolved) -> Layout:
    """Changes nothing."""
    layout, calls = Layout([], [], [], [], [], {}), resolved.trial.calls
    blocks = _blocks_of(model, [*resolved.layers, *resolved.experts])
    # A stack that text does not reach, such as a vision tower, could not be tried.
    stacks = {parent_of(block) for block in blocks if block in calls or not calls}
    layout.blocks.extend(block for block in blocks if parent_of(block) in stacks)
    for block in layout.blocks:
        module = model.get_submodule(block)
        if own := [name for name, _ in module.named_parameters(recurse=False)]:
            raise ValueError(
                f"parallelize: sequence_parallel cannot tell how {block} uses its own parameter "
                f"{own[0]}, which may need all tokens. Leave the option out."
            )
        for name, child in module.named_children():
            _place(f"{block}.{name}", child, resolved, layout)
    if not (layout.layers or layout.mixtures):
        raise ValueError(
            f"parallelize: sequence_parallel needs blocks in an nn.ModuleList, each with an "
            "attention or an MLP of colwise and rowwise layers, or with sharded experts, and "
            f"{type(model).__name__} has none under this plan. Leave the option out, or use "
            "fp8overlap.integrations.dtensor."
        )
    return layout


def _blocks_of(model: nn.Module, layers: Iterable[str]) -> list[str]:
    """All members of each outermost ``nn.ModuleList`` that holds one of the layers."""
    lists = [name for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    holders = (
        next((each for each in lists if name.startswith(f"{each}.")), None) for name in layers
    )
    return [
        f"{stack}.{index}"
        for stack in dict.fromkeys(holders)
        if stack is not None
        for index, _ in model.get_submodule(stack).named_children()
    ]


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
    elif _is_dropout(module) or match_norm(resolved.trial.pair(name)):
        layout.on_own_tokens.append(name)
    elif resolved.layers.get(name) in _OVERLAPPING:
        raise ValueError(
            f"parallelize: sequence_parallel needs {name} inside an attention or an MLP module, "
            "but its block calls it directly. Leave the option out."
        )
    elif not isinstance(module, nn.Identity):
        layout.on_all_tokens.append(name)
        region = resolved.regions.get(name)
        if region and region.shared:  # A latent attention can still scatter behind its last GEMM.
            layout.layers.extend(child_name(name, each) for each in region.rows)
        _place_mixture(name, children, resolved, layout)


def _place_mixture(
    name: str, children: Mapping[str, nn.Module], resolved: Resolved, layout: Layout
) -> None:
    """Adds a block that has experts and shared experts, and otherwise no sharded layers."""
    experts = [each for each in resolved.experts if each.startswith(f"{name}.")]
    shared = [each for each in resolved.regions if f"{each}.".startswith(f"{name}.")]
    call, inner = resolved.trial.calls.get(name), Layout([], [], [], [], [], {})
    if len(experts) != 1 or not children.keys() >= {*experts, *shared} or not (call and call.args):
        return
    for each in shared:
        _place(each, children[each], resolved, inner)
    lasts = [each.rpartition(".")[2] for each in (*experts, *shared)]
    found = mixture.Mixture(lasts[0], tuple(lasts[1:]))
    block = resolved.trial.model.get_submodule(name)
    if inner.parents == shared and mixture.treats_each_token_alone(block, found, call.args[0]):
        layout.mixtures[name] = found
        layout.parents.extend(inner.parents)
        layout.layers.extend(inner.layers)
        layout.on_own_tokens.extend(inner.on_own_tokens)


def _is_dropout(module: nn.Module) -> bool:
    return type(module) is nn.Dropout


def check(model: nn.Module, resolved: Resolved, layout: Layout) -> Layout:
    """Refuses a model whose code would fail on DTensors, and completes the layout."""
    # The code may take other paths in 16 bits, so this twin has the model's type.
    dtype = next(model.get_submodule([*layout.layers, *resolved.experts][0]).parameters()).dtype
    trial = Trial(model, resolved.regions, resolved.trial.examples, resolved.summed, dtype)
    install(trial.twin.module, layout, None)
    for name in layout.layers:
        wrapper = _split_output if resolved.layers[name] == "rowwise" else _whole_inputs
        wrap_forward(trial.modules[name], wrapper)
    for training in (False, True) if trial.calls else ():
        if error := trial.run(training, Trace()).error:
            raise ValueError(
                f"parallelize: sequence_parallel is set, but the code of {type(model).__name__} "
                f"does not run on one rank's tokens ({describe(error)}). Leave the option out."
            )
    return layout._replace(drops_tokens=any(each.kind is Split for each in trial.twin.trace.draws))


def install(model: nn.Module, layout: Layout, mesh: DeviceMesh | None) -> None:
    """Without a mesh, the model is a twin, and a ``Split`` stands for each DTensor."""
    for name in layout.blocks:
        wrap_forward(model.get_submodule(name), functools.partial(_shard_input, mesh))
        if layout.drops_tokens:
            wrap_recomputation_too(model.get_submodule(name), _with_whole_masks)
    for name in layout.parents:
        wrap_forward(model.get_submodule(name), _answer_in_kind)
    for name in layout.on_own_tokens:
        run_on_own_tokens(model.get_submodule(name))
    for name in layout.on_all_tokens:
        wrap_forward(model.get_submodule(name), functools.partial(_on_all_tokens, mesh))
    for name, found in layout.mixtures.items() if mesh else ():
        mixture.install(model.get_submodule(name), found)
    stacks = {parent_of(block) for block in layout.blocks}
    for owner in dict.fromkeys(parent_of(parent_of(block)) for block in layout.blocks):
        module = model.get_submodule(owner)
        wrap_forward(module, _whole_outputs)
        for name, child in module.named_children():
            if child_name(owner, name) not in stacks:
                wrap_forward(child, _whole_inputs)


def run_on_own_tokens(module: nn.Module) -> None:
    """For a module that treats each token alone."""
    wrap_forward(module, _drop_out if _is_dropout(module) else _on_own_tokens)


def _sharded(x: Any, mesh: DeviceMesh | None) -> Any:
    if not isinstance(x, torch.Tensor) or _is_distributed(x):
        return x
    if not is_worth_sharding(x, 2 if mesh is None else mesh.size()):
        return x
    if mesh is None:
        return x.as_subclass(Split)
    return DTensor.from_local(x, mesh, [Replicate()]).redistribute(placements=[Shard(SEQUENCE)])


def _is_distributed(*values: object) -> bool:
    return any(isinstance(each, (DTensor, Split)) for each in values)


def _whole(x: Any) -> Any:
    return x.full_tensor() if isinstance(x, Split) else whole(x)


def _split_output(_: nn.Module, forward: Callable[..., Any], x: torch.Tensor, /) -> Any:
    return _sharded(forward(x), None)


def _shard_input(
    mesh: DeviceMesh | None, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if args:
        args = (_sharded(args[0], mesh), *args[1:])
    elif "hidden_states" in kwargs:
        kwargs["hidden_states"] = _sharded(kwargs["hidden_states"], mesh)
    return forward(*args, **kwargs)


def _answer_in_kind(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Whoever calls an attention or an MLP on all tokens gets all tokens back."""
    result = forward(*args, **kwargs)
    return result if _is_distributed(*args, *kwargs.values()) else map_tensors(_whole, result)


def _on_own_tokens(module: nn.Module, forward: Callable[..., Any], x: Any, /) -> Any:
    if not (_is_distributed(x) and x.placements == (Shard(SEQUENCE),)):
        return forward(_whole(x))
    # Its parameters see only this rank's tokens, in this call.
    sums = module.__dict__.get("_sums_gradients", False)
    _torch.set_for_a_call(module, "_sums_gradients", True)
    try:
        y = forward(x.to_local())
    finally:
        _torch.set_for_a_call(module, "_sums_gradients", sums)
    if x.device_mesh is None:
        return _sharded(y, None)
    return as_shard(y, x.device_mesh, SEQUENCE, x.shape[SEQUENCE])


def _drop_out(module: nn.Dropout, _: object, x: Any, /) -> Any:
    return _dropout(x, module.p, module.training)


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Every rank draws the whole mask, so that the ranks' random streams stay in step.

    It avoids ``F.dropout``, which a parent may have replaced with one that differs by rank.
    """
    if not (training and p):
        return input
    if not _is_distributed(input):
        return torch.dropout(input, p, True)
    ones = torch.ones(input.shape, dtype=input.dtype, device=input.device)
    result = input * _sharded(torch.dropout(ones, p, True), input.device_mesh)
    return input.copy_(result) if inplace else result


class _WholeMasks(TorchFunctionMode):
    """On a DTensor, torch's dropout may give each rank's tokens the same mask."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout and args and _is_distributed(args[0]):
            func = _dropout
        return call_from_mode(func, args, kwargs)


def _with_whole_masks(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not module.training:
        return forward(*args, **kwargs)
    return _torch.call_in_mode(_WholeMasks(), functools.partial(forward, *args, **kwargs))


def _on_all_tokens(
    mesh: DeviceMesh | None, _: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not _is_distributed(*args, *kwargs.values()):
        return map_tensors(_whole, forward(*args, **kwargs))
    result = _whole_inputs(_, forward, *args, **kwargs)
    if isinstance(result, tuple):
        return (_sharded(result[0], mesh), *result[1:])
    return _sharded(result, mesh)


def _whole_inputs(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*map(_whole, args), **{name: _whole(each) for name, each in kwargs.items()})


def _whole_outputs(_: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(_whole, forward(*args, **kwargs))


def gather_attention_weights(model: nn.Module, mesh: DeviceMesh) -> None:
    """For ``output_attentions``."""
    wrap_forward(getattr(model, "base_model", model), functools.partial(_all_heads, mesh))


def _all_heads(
    mesh: DeviceMesh, model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    def joined(weights: torch.Tensor) -> torch.Tensor:
        heads = model.config.get_text_config().num_attention_heads
        is_share = weights.dim() == 4 and weights.shape[1] * mesh.size() == heads
        return whole(as_shard(weights, mesh, 1, heads)) if is_share else weights

    result = forward(*args, **kwargs)
    if getattr(result, "attentions", None):
        result["attentions"] = map_tensors(joined, result.attentions)
    elif isinstance(result, tuple) and kwargs.get("output_attentions"):
        result = (*result[:-1], map_tensors(joined, result[-1]))
    return result


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Applies a function to the tensors in a module's result. Mappings are changed in place."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, each) for each in value])
    if isinstance(value, Mapping):
        for name, each in list(value.items()):
            # The compiler cannot ask whether two tuples are the same object.
            changed = map_tensors(function, each)
            if type(each) in (tuple, list) or changed is not each:
                value[name] = changed  # type: ignore[index]
    return value
