"""The ranks of a layer, under a name that an operator can take."""

from __future__ import annotations

from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._buffer import groups, registry
from .._buffer.user_buffer import UserBuffer


class Peers(NamedTuple):
    name: str
    rank: int
    world: int


ALONE = Peers("alone", 0, 1)


def identify(group: object) -> Peers:
    """Communicates nothing. torch.compile can trace it, but for mpi4py communicators."""
    if isinstance(group, UserBuffer):
        return Peers(group._name, group.rank, group.world_size)
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return ALONE
        group = dist.group.WORLD
    if isinstance(group, DeviceMesh) and group.ndim == 1:
        group = group.get_group()
    if isinstance(group, dist.ProcessGroup):
        return Peers(f"group:{group.group_name}", group.rank(), group.size())
    members = groups.resolve(group)
    name = f"mpi:{id(group)}"
    registry.communicators.setdefault(name, group)
    return Peers(name, members.rank, members.world)
