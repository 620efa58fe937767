"""Whether an unpickled layer is on the rank and in the group that its slice was cut for.

A pickle holds only the group's name. In another job that name may mean other ranks, or nothing.
"""

from __future__ import annotations

import contextlib
from typing import NoReturn

import torch.distributed as dist

from .. import _torch
from .._buffer import registry
from .._buffer.user_buffer import UserBuffer
from . import peers


def process_group(ranks: peers.Peers) -> dist.ProcessGroup | None:
    """The live process group of that name. None for any other kind of group."""
    kind, _, name = ranks.name.partition(":")
    if kind == "group" and dist.is_initialized():
        with contextlib.suppress(RuntimeError):
            return _torch.group_named(name)  # type: ignore[no-any-return]
    return None


def global_ranks(ranks: peers.Peers) -> list[int] | None:
    """The members of a process group, which tell it from another of its name."""
    group = process_group(ranks)
    return None if group is None else dist.get_process_group_ranks(group)


def mismatch(saved: peers.Peers, members: list[int] | None) -> str:
    """How this process differs from the one that built the layer; empty if it does not."""
    # A UserBuffer's layer cannot be pickled, so it is a copy within one process.
    if saved.world == 1 or saved.name.startswith("buffer:") or saved == peers.identify(None):
        return ""
    group = process_group(saved) or registry.communicators.get(saved.name)
    if group is None:
        world = peers.identify(None).world
        return f"its group does not exist here, where torch.distributed's world size is {world}"
    here = peers.identify(group)
    if here != saved:
        return f"this is rank {here.rank} of {here.world} in the group of that name"
    if members not in (None, global_ranks(here)):
        return f"its group had the global ranks {members}, and here has {global_ranks(here)}"
    return ""


def check(name: str, saved: peers.Peers, members: list[int] | None) -> None:
    if difference := mismatch(saved, members):
        raise RuntimeError(
            f"{name}: the layer was saved as rank {saved.rank} of {saved.world}, but {difference}. "
            "Load each rank's own file, or build a layer here and load this one's state_dict(). "
            "To change the number of ranks, save fp8overlap.sharded_state_dict(model)."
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
