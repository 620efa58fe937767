"""Replicates what ``parallelize`` has not sharded."""

from __future__ import annotations

from collections.abc import Iterable
from typing import cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from .. import _migrations
from .._nn import dtensors, replicas


def replicate_the_rest(model: nn.Module, mesh: DeviceMesh, summed: Iterable[nn.Module]) -> None:
    """Gives all ranks rank 0's values of every parameter that is still plain; ties survive.

    The ``summed`` modules see only this rank's heads or features, so their gradients are added up.
    """
    device = dtensors.device_for(mesh, model.parameters())
    replicas.replicate_on(model, mesh, False, device)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[name] = buffer.to(device)
    for module in summed:
        replicas.sum_gradients_of(module, True)


def localize(stand_in: nn.Module, summed: bool = False) -> nn.Module:
    """Puts local tensors in place of a stand-in's replicated parameters."""
    summed = summed or stand_in.__dict__.get("_sums_gradients", False)
    for name, parameter in list(stand_in._parameters.items()):
        # Between its own calls, a module that fully_shard wraps has parameters on a 2-D mesh.
        if isinstance(parameter, DTensor) and parameter.placements == (Replicate(),):
            stand_in._parameters[name] = cast(nn.Parameter, dtensors.local(parameter, summed))
    return stand_in


__getattr__ = _migrations.old_names(__name__)
