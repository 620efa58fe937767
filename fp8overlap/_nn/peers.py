"""The ranks of a layer, under a name that an operator can take, and their buffer."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .._buffer import groups, registry
from .._buffer.user_buffer import UserBuffer, resolve_device


class Peers(NamedTuple):
    name: str
    rank: int
    world: int


ALONE = Peers(registry.ALONE, 0, 1)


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
    return Peers(registry.name_communicator(group), members.rank, members.world)


def shared_buffer(
    group: object = None, *, device: torch.device | str | int | None = None
) -> UserBuffer:
    """The buffer that the group's layers share. If there is none yet, all ranks must call this.

    It has its process group's timeout, and is freed with its group. After a failure, or after
    ``close()``, it replaces itself in the ranks' next call, and this object stays valid.

    Args:
        group: as for the layers. A ``UserBuffer`` is returned as it is.
        device: a group has one buffer for each. The default is the device on which its layers have
            run; failing that the current GPU, or without one the CPU.
    """
    wanted = None if device is None else resolve_device(device)
    if not isinstance(group, UserBuffer):
        return registry.connected_buffer_of(identify(group).name, wanted)
    if wanted not in (None, group.device):
        raise ValueError(
            f"shared_buffer: device is {wanted}, but group is a UserBuffer on {group.device}. "
            "Leave device out, or pass the process group."
        )
    return group
