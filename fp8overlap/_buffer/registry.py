"""Finds a buffer by the name that an operator was given, and frees a group's buffers with it."""

from __future__ import annotations

import functools
import secrets
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .group_buffer import GroupBuffer
from .groups import Group
from .user_buffer import UserBuffer, buffer_named, resolve_device

#: The name of this process alone, where torch.distributed is not initialised.
ALONE = "alone"
_alone = Group()

#: mpi4py's, by name, until they are freed.
communicators: dict[str, object] = {}
#: By the group's name and the device.
_shared: dict[tuple[str, torch.device], GroupBuffer] = {}


def buffer_of(name: str, device: torch.device) -> UserBuffer:
    """The named buffer, or the named group's. It communicates nothing."""
    if name.startswith("buffer:"):
        return buffer_named(name)
    buffer = _shared.get((name, device))
    if buffer is not None and buffer.is_current():
        return buffer
    return _add(name, device)


def connected_buffer_of(name: str, device: torch.device | None) -> UserBuffer:
    """The named group's buffer, set up. Without a device, that which is in use."""
    _free_orphans()
    if device is None:
        used = [
            key[1] for key, each in _shared.copy().items() if key[0] == name and each.was_set_up
        ]
        device = used[0] if len(used) == 1 else resolve_device(None)
    buffer = _shared.get((name, device)) or _add(name, device)
    buffer.set_up_once()
    return buffer


def name_communicator(communicator: Any) -> str:
    """The name is an MPI attribute: freeing the communicator deletes it, which calls back."""
    name: str | None = communicator.Get_attr(_mpi_attribute())
    if name is None:
        name = f"mpi:{secrets.token_hex(8)}"  # No later communicator, or process, reuses it.
        communicator.Set_attr(_mpi_attribute(), name)
        communicators[name] = communicator
    return name


@functools.cache
def _mpi_attribute() -> Any:
    def forget(communicator: object, attribute: int, name: str) -> None:
        del communicators[name]
        _free_orphans()

    return sys.modules["mpi4py.MPI"].Comm.Create_keyval(delete_fn=forget)


def _look_up(name: str) -> Callable[[], object]:
    """A function that finds the group which has the name at that time, or raises."""
    if name.startswith("group:"):
        return functools.partial(_torch.group_named, name.removeprefix("group:"))
    return lambda: _alone if name == ALONE else communicators[name]


def _add(name: str, device: torch.device) -> GroupBuffer:
    _free_orphans()
    look_up = _look_up(name)
    try:
        group = look_up()
    except (RuntimeError, KeyError) as error:
        kind, _, label = name.partition(":")
        what = "MPI communicator has been freed"
        if kind == "group":
            what = f"process group {label!r} has been destroyed"
        raise RuntimeError(
            f"the layer's {what}. Build the layer again on a live group, and load its state_dict."
        ) from error
    key = name, device
    buffer = _shared.setdefault(key, GroupBuffer(look_up, device))
    if name.startswith("group:"):
        # torch has no hook for a group's end, and users keep destroyed groups. It does drop the
        # group's store. Should that be kept too, _free_orphans finds the buffer later.
        weakref.finalize(_torch.store_of(group), _free, key, weakref.ref(buffer)).atexit = False
    return buffer


def _free_orphans() -> None:
    for key, buffer in _shared.copy().items():
        if not buffer.is_current():
            _free(key, weakref.ref(buffer))


def _free(key: tuple[str, torch.device], reference: weakref.ref[GroupBuffer]) -> None:
    if (buffer := reference()) is not None and _shared.get(key) is buffer:
        del _shared[key]
        buffer.free()
