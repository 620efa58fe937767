"""``parallelize``: tensor parallelism in FP8 for a Hugging Face model, by its own plan.

Nothing here imports transformers: with a ``plan``, any ``nn.Module`` will do.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._nn.recipe import DEFAULT_RECIPE, Recipe, check_recipe
from .._ops.overlap import check_method
from . import _plan
from ._linear import ShardedLinear, check_mesh, convert, join
from ._replicated import replicate_the_rest

__all__ = ["Report", "parallelize"]

#: Layers that transformers' decoders call on one input.
_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
#: Attributes by which some attention modules reshape their projections.
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads", "all_head_size")


@dataclasses.dataclass(frozen=True)
class Report:
    """What ``parallelize`` did, by module name. ``print`` shows it a pattern a line."""

    #: The style of each layer that is now sharded and computes by the recipe.
    converted: dict[str, str]
    #: Modules that stay whole but see only one rank's heads, so their gradients are added up.
    summed: list[str]
    #: Embeddings, the output head and other linear layers that stay whole, each with the reason.
    left_alone: dict[str, str]

    def __str__(self) -> str:
        entries = [
            *self.converted.items(),
            *((name, "whole, gradient summed over the ranks") for name in self.summed),
            *((name, f"left alone ({reason})") for name, reason in self.left_alone.items()),
        ]
        counts = collections.Counter(
            (re.sub(r"\b\d+\b", "*", name), fate) for name, fate in entries
        )
        return "\n".join(
            f"{pattern}{f' (x{count})' * (count > 1)}: {fate}"
            for (pattern, fate), count in counts.items()
        )


def parallelize(
    model: nn.Module,
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    plan: Mapping[str, str] | None = None,
    recipe: Recipe = DEFAULT_RECIPE,
    method: str = "auto",
) -> Report:
    """Shards a model's linear layers over the ranks, in place, and returns what it did.

    All ranks call it, and then feed the model the same inputs. Every parameter becomes a DTensor
    of rank 0's values, so build the optimiser afterwards. ``model.generate`` then samples the same
    tokens on all ranks, and ``model.save_pretrained``, called on all, writes a whole checkpoint.

    Args:
        model: a transformers model, or with a ``plan`` any module. A refusal leaves it unchanged.
        group: a ProcessGroup, a 1-D DeviceMesh, or None for the world. A mesh also names the
            device, to which each rank moves only its share.
        plan: {pattern: "colwise" | "rowwise"}, in place of the model's ``tp_plan``.
        recipe: how to quantise.
        method: "fused", "split", "sequential", or "auto".
    """
    check_recipe("parallelize", recipe)
    check_method("parallelize", method)
    _check_parameters(model)
    mesh = _mesh_of(group, model)
    resolved = _plan.resolve(model, plan, mesh.size())
    layers = {
        name: convert(
            model.get_submodule(name), _plan.sharding_of(name, style, recipe, method), mesh, 0
        )
        for name, style in resolved.layers.items()
    }
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        _join_siblings(model, layers, resolved.layers)
    _divide_head_counts(model, resolved.layers, mesh.size())
    summed = {module for name in resolved.summed for module in model.get_submodule(name).modules()}
    replicate_the_rest(model, mesh, summed)
    for name, wrapper in (("generate", _generate), ("save_pretrained", _save_pretrained)):
        if original := getattr(model, name, None):
            wrapped = functools.partial(wrapper, original, model, mesh)
            setattr(model, name, functools.update_wrapper(wrapped, original))
    return Report(resolved.layers, resolved.summed, resolved.left_alone)


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(
                f"parallelize: {name} is a DTensor already. Load the model without tp_plan or "
                "distributed_config, and call parallelize once, before fully_shard."
            )


def _mesh_of(group: object, model: nn.Module) -> DeviceMesh:
    if isinstance(group, DeviceMesh):
        check_mesh("parallelize", group)
        return group
    if group is None:
        if not dist.is_initialized():
            raise RuntimeError(
                "parallelize: torch.distributed is not initialised. Start the program with "
                "torchrun, and call init_process_group first."
            )
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"parallelize: group is a {type(group).__name__}; DTensors need a ProcessGroup of "
            "which this rank is a member, a 1-D DeviceMesh, or None for the world."
        )
    on_gpu = any(parameter.is_cuda for parameter in model.parameters())
    serves_cpu = "cpu:" in dist.get_backend_config(group)
    return DeviceMesh.from_group(group, "cuda" if on_gpu or not serves_cpu else "cpu")


def _join_siblings(
    model: nn.Module, layers: Mapping[str, ShardedLinear], styles: Mapping[str, str]
) -> None:
    families = collections.defaultdict(list)
    for name, layer in layers.items():
        parent, _, last = name.rpartition(".")
        for names in _SIBLINGS:
            if last in names and layer.sharding.kind == "column":
                family = parent, names, styles[name], layer.in_features, layer.weight.dtype
                families[family].append(layer)
    for (parent, *_), members in families.items():
        join(model.get_submodule(parent), members)


def _divide_head_counts(model: nn.Module, styles: Mapping[str, str], world: int) -> None:
    for parent in {name.rpartition(".")[0] for name, style in styles.items() if style == "colwise"}:
        module = model.get_submodule(parent)
        if _plan.head_size(module) is not None:
            for attribute in _HEAD_COUNTS:
                if isinstance(count := vars(module).get(attribute), int):
                    setattr(module, attribute, count // world)


def _generate(
    generate: Callable[..., Any], _: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> Any:
    """Samples from the first rank's random stream on all ranks; the others get theirs back."""
    generator: Any = torch.cuda if mesh.device_type == "cuda" else torch
    own = generator.get_rng_state()
    first = own.to(mesh.device_type, copy=True)
    dist.broadcast(first, group=mesh.get_group(), group_src=0)
    generator.set_rng_state(first.cpu())
    try:
        return generate(*args, **kwargs)
    finally:
        if mesh.get_local_rank() != 0:
            generator.set_rng_state(own)


def _save_pretrained(
    save: Callable[..., None], model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> None:
    """Joins the shards, one tensor at a time; global rank 0 writes, and the others wait for it."""
    writes = dist.get_rank() == 0
    state = kwargs.pop("state_dict", None) or model.state_dict(keep_vars=True)
    whole = _whole_tensors(state.values(), keep=writes)
    failure = None
    if writes:
        try:
            save(*args, state_dict={name: whole[id(v)] for name, v in state.items()}, **kwargs)
        except Exception as error:
            failure = error
    failed = torch.tensor([failure is not None], dtype=torch.int32, device=mesh.device_type)
    dist.all_reduce(failed, group=mesh.get_group())
    if failure is not None:
        raise failure
    if failed.item():
        raise RuntimeError("save_pretrained: rank 0 could not write. Its own output shows why.")


@torch.no_grad()
def _whole_tensors(tensors: Iterable[torch.Tensor], keep: bool) -> dict[int, torch.Tensor]:
    """By each tensor's id, so that tied weights stay one tensor, which transformers saves once."""
    whole = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors}.items():
        joined = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if keep:
            whole[key] = joined.detach().cpu()
    return whole
