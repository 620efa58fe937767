"""Replicates what ``parallelize`` has not sharded."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import _migrations
from .._nn import dtensors, replicas


def replicate_the_rest(model: nn.Module, mesh: DeviceMesh, summed: Iterable[nn.Module]) -> None:
    """Gives all ranks rank 0's values of the plain parameters and buffers; ties survive.

    The ``summed`` modules see only this rank's heads or features, so their gradients are added up.
    """
    device = dtensors.device_for(mesh, model.parameters())
    replicas.replicate_on(model, mesh, False, device)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[name] = buffer.to(device)
    replicas.broadcast_buffers(model, mesh)
    for module in summed:
        replicas.sum_gradients_of(module, True)


__getattr__ = _migrations.old_names(__name__)
