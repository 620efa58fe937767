"""``sharded_state_dict``: the layer classes in ``torch.distributed.checkpoint``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from .._nn import membership, peers
from .._nn.state import LayerState, raise_to_maximum

__all__ = ["sharded_state_dict"]

#: Gives a group's mesh on a type of device.
MeshOf = Callable[[dist.ProcessGroup, str], DeviceMesh]


def sharded_state_dict(
    model: nn.Module, *, group: dist.ProcessGroup | DeviceMesh | None = None
) -> dict[str, Any]:
    """``model.state_dict()`` with the layers' slices as DTensors, for ``dcp.save``, ``dcp.load``.

    The entries share the model's memory, so ``dcp.load`` fills the model, on any number of ranks.
    All ranks call it together: it raises their amax histories to the common maximum.

    Args:
        model: any module that contains the layers, or a layer.
        group: for layers on a ``UserBuffer`` or an mpi4py communicator, the ProcessGroup or 1-D
            DeviceMesh of the same ranks. The default is the world.
    """
    state = model.state_dict(keep_vars=True)
    # Found by identity: wrappers rename keys, and a tied weight has several.
    listed = {id(value) for value in state.values()}
    layers: dict[LayerState, dist.ProcessGroup | None] = {}
    for name, module in model.named_modules():
        name = name or type(module).__name__
        _check_module(name, module, listed)
        if isinstance(module, LayerState):
            layers[module] = _group_of(name, module, group)
    mesh_of = functools.cache(DeviceMesh.from_group)
    entries: dict[int, tuple[str, torch.Tensor]] = {}
    for layer, own_group in layers.items():
        entries |= _entries(layer, own_group, mesh_of)
    result = {}
    for key, value in state.items():
        label, entry = entries.get(id(value), ("", value))
        result[key + label] = entry.detach() if isinstance(entry, torch.Tensor) else entry
    return result


def _check_module(name: str, module: nn.Module, listed: set[int]) -> None:
    own = list(module.parameters(recurse=False))
    if any(getattr(parameter, "tensor_model_parallel", False) for parameter in own):
        raise TypeError(
            f"sharded_state_dict: {name} is sharded by Megatron. Use the model's own "
            "sharded_state_dict() with megatron.core.dist_checkpointing."
        )
    if not isinstance(module, LayerState) or module._peers.world == 1:
        return
    tensors = [each for each in (module.weight, module.bias) if each is not None]
    if any(isinstance(each, DTensor) or id(each) not in listed for each in tensors):
        raise TypeError(
            f"sharded_state_dict: a parameter of {name} is managed by FSDP, a parametrisation or "
            "a state-dict hook, so its place in the whole is unknown. Save each rank's "
            "state_dict() with torch.save, or use fp8overlap.integrations.dtensor."
        )


def _group_of(name: str, layer: LayerState, given: object) -> dist.ProcessGroup | None:
    """None for a layer that is whole."""
    ranks = layer._peers
    if ranks.world == 1:
        return None
    membership.check(f"sharded_state_dict: {name}", ranks, layer._members)
    if (own := membership.process_group(ranks)) is not None:
        return own
    other = peers.identify(given)
    group = membership.process_group(other)
    if group is None or (other.rank, other.world) != (ranks.rank, ranks.world):
        found = "no process group" if group is None else f"rank {other.rank} of {other.world}"
        raise ValueError(
            f"sharded_state_dict: {name} is rank {ranks.rank} of {ranks.world} of a UserBuffer or "
            f"an mpi4py communicator, but `group` gives {found}. DTensors need a ProcessGroup: "
            "call init_process_group, and pass the group of the layer's ranks."
        )
    return group


def _entries(
    layer: LayerState, group: dist.ProcessGroup | None, mesh_of: MeshOf
) -> dict[int, tuple[str, torch.Tensor]]:
    """By the id of each of the layer's tensors: what its key gains, and what takes its place."""
    label, sliced = layer._fp8_label(), Shard(layer._sharded_dim)
    plan: list[tuple[torch.Tensor | None, str, Placement]] = [
        (layer.weight, label, sliced),
        (layer.weight_scale, label, sliced),
        (layer.bias, "", sliced if layer._kind == "column" else Replicate()),
        (layer.amax_history, "", Replicate()),
    ]
    if layer.amax_history is not None and not layer.amax_history.is_meta:
        raise_to_maximum(layer.amax_history, group)
    entries = {}
    for tensor, suffix, placement in plan:
        if tensor is None:
            continue
        local = tensor.detach()
        if tensor is layer.weight_scale and local.dim() < 2:
            local = local.view(1, 1)
        if group is not None:
            mesh = mesh_of(group, _device_type(local))
            local = DTensor.from_local(local, mesh, [placement], run_check=False)
        entries[id(tensor)] = suffix, local
    return entries


def _device_type(tensor: torch.Tensor) -> str:
    """``dcp.load`` allocates what is on "meta" on its mesh's device."""
    if tensor.is_meta:
        return "cuda" if torch.cuda.is_available() else "cpu"
    return tensor.device.type
