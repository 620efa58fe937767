"""``sharded_state_dict``: plain slices and amax histories in distributed checkpoints."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._nn import dtensors, peers
from .._nn.layers import Layer
from .._nn.own_layer import OwnLayer
from .._torch import is_dtensor, local_of

__all__ = ["sharded_state_dict"]


def sharded_state_dict(
    model: nn.Module, *, group: dist.ProcessGroup | DeviceMesh | None = None
) -> dict[str, Any]:
    """``model.state_dict()`` for ``dcp.save`` and ``dcp.load``, with what that would lack.

    The slices of layers with ``dtensor=False`` become DTensors, and amax histories are included.
    The entries share the model's memory, so ``dcp.load`` fills the model, on any number of ranks.
    All ranks call it together: it raises their amax histories to the common maximum.

    Args:
        model: any module that contains the layers, or a layer.
        group: for layers on an mpi4py communicator, the ProcessGroup or 1-D DeviceMesh of the same
            ranks. The default is the world.
    """
    state = model.state_dict(keep_vars=True)
    # Tensors are found by identity, because wrappers rename keys and a tied weight has several.
    listed = {id(value) for value in state.values()}
    meshes = {}
    for name, module in model.named_modules():
        name = name or type(module).__name__
        _check_module(name, module, listed)
        if isinstance(module, OwnLayer):
            meshes[module] = _mesh_of(name, module, group)
    entries: dict[int, tuple[str, torch.Tensor]] = {}
    for layer, mesh in meshes.items():
        entries |= _entries(layer, mesh) if isinstance(layer, Layer) else _stacks(layer, mesh)
    linear = (each for each in meshes if isinstance(each, Layer) and is_dtensor(each.weight))
    histories = {id(each.weight): each.amax_history for each in linear}
    result = {}
    for key, value in state.items():
        label, entry = entries.get(id(value), ("", value))
        result[key + label] = entry.detach() if isinstance(entry, torch.Tensor) else entry
        if (history := histories.get(id(value))) is not None:
            result[key.removesuffix("weight") + "amax_history"] = entries[id(history)][1]
    return result


def _check_module(name: str, module: nn.Module, listed: set[int]) -> None:
    own = list(module.parameters(recurse=False))
    if any(getattr(parameter, "tensor_model_parallel", False) for parameter in own):
        raise TypeError(
            f"sharded_state_dict: {name} is sharded by Megatron. Use the model's own "
            "sharded_state_dict() with megatron.core.dist_checkpointing."
        )
    if not isinstance(module, OwnLayer) or module.ranks.world == 1 or module._has_whole_shape():
        return  # A DTensor knows its place.
    found = (getattr(module, key, None) for key in {*module._sharded_dims, "bias"})
    tensors = [each for each in found if each is not None]
    if any(is_dtensor(each) or id(each) not in listed for each in tensors):
        raise TypeError(
            f"sharded_state_dict: a plain slice of {name} is managed by FSDP, a parametrisation or "
            "a state-dict hook, so its place in the whole is unknown. Build the layer without "
            "dtensor=False, or save each rank's state_dict() with torch.save."
        )


def _mesh_of(name: str, layer: OwnLayer, given: object) -> DeviceMesh | None:
    """None for a layer that is whole."""
    ranks = layer.ranks
    if ranks.world == 1:
        return None
    peers.check_membership(f"sharded_state_dict: {name}", ranks, layer._members)
    own = peers.members_of(ranks)
    group = own if isinstance(own, dist.ProcessGroup) else given
    other, mesh = peers.identify(group), dtensors.mesh_of(group)
    if mesh is None or other[1:] != ranks[1:]:
        found = "no process group" if mesh is None else f"rank {other.rank} of {other.world}"
        raise ValueError(
            f"sharded_state_dict: {name} is rank {ranks.rank} of {ranks.world} of an mpi4py "
            f"communicator, but `group` gives {found}. DTensors need a ProcessGroup: call "
            "init_process_group, and pass the group of the layer's ranks."
        )
    return mesh


def _stacks(experts: OwnLayer, mesh: DeviceMesh | None) -> dict[int, tuple[str, torch.Tensor]]:
    """As ``_entries``, for experts. Their weights and scales are all split by expert."""
    tensors = (*experts.parameters(recurse=False), *experts.buffers(recurse=False))
    plain = (each for each in tensors if not is_dtensor(each))
    return {id(each): ("", dtensors.wrap(each, mesh, 0)) for each in plain}


def _entries(layer: Layer, mesh: DeviceMesh | None) -> dict[int, tuple[str, torch.Tensor]]:
    """By the id of each of the layer's tensors: what its key gains, and what takes its place."""
    label, dims, entries = layer._fp8_label("weight"), layer._sharded_dims, {}
    for tensor, suffix, dim in (
        (layer.weight, label, dims["weight"]),
        (layer.bias, "", dims.get("bias")),
        (layer.amax_history, "", None),
    ):
        if tensor is not None:
            entry = tensor if is_dtensor(tensor) else dtensors.wrap(tensor, mesh, dim)
            entries[id(tensor)] = suffix, entry
    if layer.weight_scale is not None:  # The ranks' scales lie side by side, as their weights do.
        scale = local_of(layer.weight_scale)
        grid = scale.view(scale.shape[-2:] or (1, 1))
        entries[id(layer.weight_scale)] = label, dtensors.wrap(grid, mesh, dims["weight"])
    mesh = getattr(layer.weight, "device_mesh", mesh)  # It includes FSDP's ranks, or the replicas.
    if layer.amax_history is not None and mesh is not None:
        for group in mesh.get_all_groups():
            peers.raise_to_maximum(layer.amax_history, group)
    return entries
