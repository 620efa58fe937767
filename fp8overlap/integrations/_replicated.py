"""Replicates what ``parallelize`` has not sharded."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import _migrations
from .._nn import dtensors, peers, replicas
from .._nn.sharded import ShardedState
from .._torch import is_dtensor


def replicate_the_rest(model: nn.Module, mesh: DeviceMesh, summed: Iterable[nn.Module]) -> None:
    """Gives all ranks rank 0's values of the plain parameters and buffers; ties survive.

    The ``summed`` modules see only this rank's heads or features, so their gradients are added up.
    """
    device, ranks = dtensors.device_for(mesh, model.parameters()), peers.identify(mesh)
    replicas.replicate_on(model, mesh, False, device)
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[name] = buffer = buffer.to(device)
                if not isinstance(module, ShardedState) and not is_dtensor(buffer):
                    peers.broadcast(buffer, ranks)  # It may have been drawn at random.
    for module in summed:
        replicas.sum_gradients_of(module, True)


__getattr__ = _migrations.old_names(__name__)
