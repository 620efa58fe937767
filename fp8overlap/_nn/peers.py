"""The ranks of a layer, under a name that an operator can take, and what lies behind that name.

A pickle holds only the name. In another job it may mean other ranks, or nothing.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from .._buffer import groups, registry
from .._buffer.user_buffer import UserBuffer, buffer_named, resolve_device


class Peers(NamedTuple):
    name: str
    rank: int
    world: int


ALONE = Peers(registry.ALONE, 0, 1)
#: For process groups that serve only GPUs, a Gloo group of the same ranks.
_gloo_twins: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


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


def members_of(ranks: Peers) -> Any:
    """The live process group or mpi4py communicator of the ranks, or None."""
    kind, _, name = ranks.name.partition(":")
    with contextlib.suppress(RuntimeError):
        if kind == "group" and dist.is_initialized():
            return _torch.group_named(name)
        if kind == "buffer":
            return buffer_named(ranks.name)._group()
    return registry.communicators.get(ranks.name)


def global_ranks(ranks: Peers) -> list[int] | None:
    """The members of a process group, which tell it from another of its name."""
    group = members_of(ranks)
    with contextlib.suppress(KeyError):  # A UserBuffer outlives its group.
        if isinstance(group, dist.ProcessGroup):
            return dist.get_process_group_ranks(group)
    return None


def mismatch(saved: Peers, members: list[int] | None) -> str:
    """How this process differs from the one that built a layer; empty if it does not."""
    # A UserBuffer's layer cannot be pickled, so it is a copy within one process.
    if saved.world == 1 or saved.name.startswith("buffer:") or saved == identify(None):
        return ""
    if (group := members_of(saved)) is None:
        world = identify(None).world
        return f"its group does not exist here, where torch.distributed's world size is {world}"
    here = identify(group)
    if here != saved:
        return f"this is rank {here.rank} of {here.world} in the group of that name"
    if members not in (None, global_ranks(here)):
        return f"its group had the global ranks {members}, and here has {global_ranks(here)}"
    return ""


def check_membership(name: str, saved: Peers, members: list[int] | None) -> None:
    if difference := mismatch(saved, members):
        raise RuntimeError(
            f"{name}: the layer was saved as rank {saved.rank} of {saved.world}, but {difference}. "
            "Load each rank's own file, or build a layer here and load this one's state_dict(). "
            "To change the number of ranks, use torch.distributed.checkpoint."
        )


class HeldBuffer:
    """Keeps a layer's ``UserBuffer`` alive. Copies of the layer share it; pickles cannot."""

    def __init__(self, name: str, buffer: UserBuffer) -> None:
        self._name, self._buffer = name, buffer

    def __deepcopy__(self, memo: dict[int, object]) -> HeldBuffer:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self._name}: the layer cannot be pickled, because its group is a UserBuffer, whose "
            "connections belong to this process. Save its state_dict(), or build it on a "
            "process group."
        )


def _backend_for(tensor: torch.Tensor, group: dist.ProcessGroup) -> Any:
    """A CPU tensor never goes through a GPU, since this rank may not have selected its own yet."""
    if not tensor.is_cpu or "cpu:" in dist.get_backend_config(group):
        return group
    if group not in _gloo_twins:
        store = dist.PrefixStore("fp8overlap/gloo", _torch.store_of(group))
        timeout = dist.default_pg_timeout
        _gloo_twins[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    return _gloo_twins[group]


def broadcast(tensor: torch.Tensor, ranks: Peers) -> None:
    """Gives all ranks rank 0's values, in place. On "meta" there are none."""
    if ranks.world == 1 or tensor.is_meta or not tensor.numel():
        return
    if (group := members_of(ranks)) is None:
        raise RuntimeError(
            "fp8overlap: all ranks need rank 0's values, but the group of this UserBuffer has been "
            "destroyed. Build the layer on a live group."
        )
    is_mpi, values = not isinstance(group, dist.ProcessGroup), tensor.detach()
    if 0 in values.stride():  # An expanded tensor can only be written through its first copy.
        values = values[tuple(slice(None) if stride else 0 for stride in values.stride())]
    staged = values.cpu().contiguous() if is_mpi else values.contiguous()
    raw = staged.view(-1).view(torch.uint8)  # Gloo and MPI know no FP8.
    if is_mpi:
        group.Bcast(raw, root=0)
    else:
        _backend_for(raw, group).broadcast(raw, 0).wait()
    if staged is not values:
        values.copy_(staged)


def raise_to_maximum(history: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    """Gives all ranks the largest of their amaxes, which suits any slice of the tensors."""
    if group is not None and group.size() > 1 and not history.is_meta:
        _backend_for(history, group).allreduce([history], dist.ReduceOp.MAX).wait()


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
