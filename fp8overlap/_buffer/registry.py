"""Finds a buffer by the name that an operator was given: its own, or that of a group."""

from __future__ import annotations

import weakref

import torch
import torch.distributed as dist

from .. import _torch
from .user_buffer import UserBuffer, buffer_named

#: mpi4py's, by name.
communicators: dict[str, object] = {}
#: By name and device: the group's buffer, and the group that had the name then.
_shared: dict[tuple[str, torch.device], tuple[UserBuffer, weakref.ref[object]]] = {}


def buffer_of(name: str, device: torch.device) -> UserBuffer:
    """The named buffer, or the named group's, which its first call creates on all ranks."""
    kind, _, rest = name.partition(":")
    if kind == "buffer":
        return buffer_named(name)
    group = communicators[name] if kind == "mpi" else _process_group(rest)
    known = _shared.get((name, device))
    if known is None or known[1]() is not group:
        known = _shared[name, device] = UserBuffer(group, device=device), weakref.ref(group)
    return known[0]


def _process_group(name: str) -> dist.ProcessGroup:
    try:
        return _torch.group_named(name)  # type: ignore[no-any-return]
    except RuntimeError as error:
        raise RuntimeError(
            f"the layer's process group {name!r} has been destroyed. Build the layer again on a "
            "live group, and load its state_dict."
        ) from error
