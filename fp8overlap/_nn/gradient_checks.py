"""Refuses the ways to set up training that would silently give wrong gradients or weights.

A layer whose ranks bring their own tokens gets the gradient of the *sum* of their losses, while DDP
and FSDP2 take the *mean*. On the same ranks, the two kinds of gradient would differ by a factor.
That is checked when DDP wraps a model, in FSDP's first forward pass, and in an optimiser's first
step. Only the optimiser sees the layers that lie outside of all wrapped modules, and the parameters
that ``replicate`` has missed.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _torch

#: The parallel layers, DDP's wrappers and FSDP's root modules.
_watched: weakref.WeakSet[nn.Module] = weakref.WeakSet()
#: The optimisers that have passed the check since a module was last added to ``_watched``.
_checked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


class _Reduction(NamedTuple):
    """How DDP, or one call of ``fully_shard``, combines the ranks' gradients."""

    wrapper: nn.Module
    ranks: set[int]
    divisor: float
    #: The modules that own the trained parameters.
    owners: set[nn.Module]


def watch(module: nn.Module) -> None:
    """Call it for each layer that is split over the ranks of a process group."""
    _watched.add(module)
    _checked.clear()
    _register_hooks()
    if "torch.distributed.fsdp" in sys.modules:  # It is slow to import.
        watch_fsdp()


@functools.cache
def _register_hooks() -> None:
    nn.modules.module.register_module_module_registration_hook(_check_ddp)
    register_optimizer_step_pre_hook(_check_optimizer)


@functools.cache
def watch_fsdp() -> None:
    """Starts the checks for a process that has DTensor parameters, or has imported FSDP."""

    def check(root: nn.Module) -> None:
        _check_divisors([root])
        watch(root)

    _register_hooks()
    _torch.before_fsdp_starts(check)


def _check_ddp(parent: nn.Module, attribute: str, model: nn.Module | None) -> None:
    """torch calls this when DDP stores the model, which is before DDP changes any value."""
    if attribute != "module" or not isinstance(parent, DistributedDataParallel) or model is None:
        return
    reduction, unfit = _reduction_of_ddp(parent, model), []
    for path, layer in model.named_modules():
        own_members = getattr(layer, "_members", None)
        is_ours = own_members or "_sums_gradients" in vars(layer)
        for name, parameter in layer.named_parameters(path, recurse=False):
            if name in parent.parameters_to_ignore:
                continue
            members = own_members or _torch.ranks_of_former_shard(parameter)
            if len(reduction.ranks.intersection(members)) > 1:
                raise ValueError(
                    f"DistributedDataParallel: {name} is sharded over the ranks {members}, "
                    "and DDP would overwrite their slices with one rank's. Leave DDP out, and call "
                    "fp8overlap.replicate for the rest of the model; or give DDP a group of ranks "
                    "that hold the same slices."
                )
            if is_ours and (_torch.is_dtensor(parameter) or _torch.former_spec(parameter)):
                unfit.append(name)
    if unfit:
        raise TypeError(
            f"DistributedDataParallel: {unfit[0]} is a DTensor, which DDP cannot average. Use "
            "fully_shard on the data-parallel mesh, or build the layers with dtensor=False and "
            "leave out fp8overlap.replicate."
        )
    _check_divisors([model], reduction)
    watch(parent)


def _reduction_of_ddp(ddp: DistributedDataParallel, model: nn.Module) -> _Reduction:
    ranks = set(dist.get_process_group_ranks(ddp.process_group))
    owners = {
        model.get_submodule(name.rpartition(".")[0])
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and name not in ddp.parameters_to_ignore
    }
    return _Reduction(ddp, ranks, len(ranks), owners)


def _check_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """torch calls this before every step of every optimiser."""
    if torch.compiler.is_compiling() or optimizer in _checked:
        return
    groups = [{*group["params"]} for group in optimizer.param_groups]
    trained = set().union(*groups)
    # Another model that shares a replaced parameter still uses it, and gives it a gradient.
    replaced = [each for each in trained if each.requires_grad and hasattr(each, "_replica")]
    if replaced and all(each.grad is None for each in replaced):
        raise ValueError(
            f"{type(optimizer).__name__}: it holds parameters that fp8overlap has since replaced "
            "with DTensors, so it would not train the model. Build the optimiser after replicate "
            "or parallelize."
        )
    modules = [each for each in [*_watched] if not trained.isdisjoint(each.parameters())]
    _check_divisors(modules)
    layers = (each for each in modules if getattr(each, "_needs_replicas", False))
    # If all ranks see the same tokens, copies that start equal stay equal by themselves.
    split = {each for layer in layers if layer._has_own_tokens for each in layer.parameters()}
    for group in groups:
        if not split.isdisjoint(group):
            _check_same_ranks(type(optimizer).__name__, group)
    _checked.add(optimizer)


def _check_same_ranks(name: str, parameters: Iterable[Any]) -> None:
    """A parameter that lies on fewer ranks than the others has copies, which would drift apart."""
    by_mesh = {getattr(e, "device_mesh", None): e for e in parameters if e.requires_grad}
    shapes = {
        tuple(sorted(_torch.ranks_in(mesh))) if mesh is not None else (): list(each.shape)
        for mesh, each in by_mesh.items()
    }
    if len(shapes) > 1:
        fewest, *_, most = sorted(shapes, key=len)
        kind = f"on the ranks {list(fewest)}" if fewest else "plain"
        raise ValueError(
            f"{name}: a parameter of shape {shapes[fewest]} is {kind} and others are on the ranks "
            f"{list(most)}, so nothing keeps its copies equal. Call fp8overlap.replicate on the "
            "model with the layers' group, and then any fully_shard on the whole model. If you "
            "keep such parameters equal yourself, give them a parameter group of their own."
        )


def _summing_ranks(module: Any) -> list[int]:
    """The ranks with tokens of their own over which the module's own gradients are summed."""
    trained = [each for each in module.parameters(recurse=False) if each.requires_grad]
    if trained and getattr(module, "_has_own_tokens", False):
        return module._members or []
    if trained and vars(module).get("_sums_gradients") and _torch.is_dtensor(trained[0]):
        mesh = trained[0].device_mesh  # FSDP's dimensions come first.
        return dist.get_process_group_ranks(mesh.get_group(mesh.ndim - 1))
    return []


def _check_divisors(roots: Iterable[nn.Module], *known: _Reduction) -> None:
    """Compares each summing layer below the roots with each reduction that shares its ranks."""
    modules, reductions = dict.fromkeys(each for root in roots for each in root.modules()), [*known]
    layers = {module: members for module in modules if (members := _summing_ranks(module))}
    for module in modules if layers else ():
        reductions += [_Reduction(module, *each) for each in _torch.fsdp_reductions(module)]
        if isinstance(module, DistributedDataParallel):
            reductions.append(_reduction_of_ddp(module, module.module))
    own_reductions = {owner: each for each in reductions for owner in each.owners}
    distinct = {(frozenset(each.ranks), each.divisor): each for each in reductions if each.owners}
    for (layer, members), other in itertools.product(layers.items(), distinct.values()):
        if len(other.ranks.intersection(members)) > 1:
            _compare(layer, members, own_reductions.get(layer), other)


def _compare(
    layer: nn.Module, members: list[int], own: _Reduction | None, other: _Reduction
) -> None:
    """``own`` reduces the layer's gradients over its copies, and ``other`` reduces the rest."""
    name, divisor, num_copies = type(layer).__name__, 1.0, 1
    if own is not None:
        divisor, num_copies = own.divisor, len(own.ranks)
    is_ddp = isinstance(other.wrapper, DistributedDataParallel)
    misses_copies = len(other.ranks) > len(members) * num_copies
    if other.divisor == divisor and not misses_copies:
        return
    if is_ddp:
        remedy = "Leave DDP out, and call fp8overlap.replicate for the rest of the model."
    elif misses_copies:
        remedy = (
            f"Nothing adds up the gradients of the {name}'s copies on the other ranks: call "
            "fully_shard on it too, with the dimension of the mesh along which they lie."
        )
    else:
        remedy = (
            "On every module that fully_shard has wrapped, call set_gradient_divide_factor(1) and "
            "set_force_sum_reduction_for_comms(True). Then divide the loss by the number of ranks."
        )
    raise ValueError(
        f"{'DistributedDataParallel' if is_ddp else 'fully_shard'}: the gradients of the "
        f"{type(other.wrapper).__name__} are summed over the ranks {sorted(other.ranks)} and "
        f"divided by {other.divisor:g}, but those of a {name} are summed over the ranks {members} "
        f"and divided by {divisor:g}. They would not be the gradients of one loss. {remedy}"
    )
