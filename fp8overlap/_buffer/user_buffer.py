"""``UserBuffer``: the handle on which the overlapped operations run."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import os
import sys
import threading
import weakref
from types import TracebackType

import torch

from .._native import require_cuda
from .._schedule.topology import MAX_RANKS
from . import groups
from .connect import TRANSPORTS, connect, describe_rank
from .heaps import HOST_MEMORY_BYTES
from .sockets import Sockets
from .transport import Transport, is_capturing

open_transports: set[Transport] = set()
_named: weakref.WeakValueDictionary[str, UserBuffer] = weakref.WeakValueDictionary()
_numbers = itertools.count()

# A forked child is no rank: to it every buffer is closed, and its exit tells the peers nothing.
os.register_at_fork(after_in_child=open_transports.clear)


class UserBuffer:
    """Memory and streams through which the ranks of a group exchange shards.

    All ranks of the group create it together, and make the same calls on it in the same order.
    It grows as needed, so the shapes may change on every call.

    Args:
        group: a ProcessGroup, a 1-D DeviceMesh, an mpi4py communicator, or None for the world
            (this process alone if torch.distributed is not initialised).
        device: where the operands live. The default is the current GPU, or without one the CPU.
        transport: "ipc" (peers' GPU memory), "host" (shared host memory), "collective"
            (torch.distributed), or "auto" for the first of them that works.
        timeout: seconds after which a peer that does not take part counts as stalled.
        capacity: bytes to reserve at once.
    """

    def __init__(
        self,
        group: object = None,
        *,
        device: torch.device | str | int | None = None,
        transport: str = "auto",
        timeout: float = groups.DEFAULT_TIMEOUT_S,
        capacity: int | None = None,
    ) -> None:
        members = groups.resolve(group)
        #: Gives the process group or the MPI communicator, or None once that is gone.
        self._group = members.reference()
        with members.reporting():
            resolved = resolve_device(device)
            validate(members.world, resolved, transport, timeout, capacity)
            record = describe_rank(resolved, transport, capacity or 0)
        self._adopt(connect(Sockets(members, record, float(timeout)), resolved))

    def _adopt(self, transport: Transport) -> None:
        self._register()
        self._use(transport)
        weakref.finalize(self, close_unless_captured, transport).atexit = False

    def _register(self) -> None:
        self._lock = threading.RLock()
        #: How the registered operators refer to this buffer.
        self._name = f"buffer:{next(_numbers)}"
        _named[self._name] = self

    def _use(self, transport: Transport) -> None:
        self._transport = transport
        open_transports.add(transport)

    @property
    def rank(self) -> int:
        """This process's rank in the group."""
        return self._transport.topology.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the group."""
        return self._transport.topology.world

    @property
    def device(self) -> torch.device:
        """The device that the operands must be on."""
        return self._transport.device

    @property
    def transport(self) -> str:
        """The transport in use: never "auto"."""
        return self._transport.name

    @property
    def capacity(self) -> int:
        """The bytes of symmetric memory that this rank holds now."""
        return self._transport.capacity

    @property
    def timeout(self) -> float:
        """The seconds after which a peer that does not take part counts as stalled."""
        return self._transport.sockets.timeout

    def synchronize(self) -> None:
        """Waits for this rank's calls, and raises ``PeerError`` if any of them failed."""
        transport = self._open("synchronize")
        transport.drain()
        transport.raise_if_a_call_failed()

    def close(self) -> None:
        """Like ``synchronize``, then frees the buffer. It does not wait for the peers to close."""
        with self._lock:
            _close(self._transport)

    def __enter__(self) -> UserBuffer:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._lock:
            _close(self._transport, error)

    def __repr__(self) -> str:
        state = "" if self._transport in open_transports else ", closed"
        return (
            f"UserBuffer(rank {self.rank} of {self.world_size}, {self.device}, "
            f"transport={self.transport!r}{state})"
        )

    def __deepcopy__(self, memo: dict[int, object]) -> UserBuffer:
        return self  # A copied model talks to the same peers.

    def _open(self, name: str) -> Transport:
        if self._transport not in open_transports:
            raise RuntimeError(f"{name}: the buffer is closed. Create a new UserBuffer.")
        return self._transport

    def _has_failed(self) -> bool:
        """Whether the next call would raise, or would have to set the buffer up again."""
        return self._transport not in open_transports or self._transport.control.failed

    def _refuse(self, name: str, error: BaseException) -> None:
        """Tells the peers that this rank raised before it began the call."""
        if torch.compiler.is_compiling():
            return  # The compiler gives up on the call, and the eager one raises again.
        with self._lock:
            if self._transport in open_transports and not self._transport.control.failed:
                self._transport.refuse(name, error)

    def _begin_call(self, name: str) -> Transport:
        """The transport for a call. The caller holds the lock until it has called ``_end_call``."""
        transport = self._open(name)
        transport.raise_if_failed()
        return transport

    def _end_call(self, error: BaseException | None) -> None:
        """Learns how the call ended, also if ``_begin_call`` raised."""


def buffer_named(name: str) -> UserBuffer:
    if (buffer := _named.get(name)) is None:
        raise RuntimeError(
            "the UserBuffer of this call no longer exists. Keep it until backward has run."
        )
    return buffer


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    resolved = torch.device(device)
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"UserBuffer: device is {resolved}; it must be a CUDA GPU or the CPU.")
    count = torch.cuda.device_count()
    if (resolved.index or 0) >= count:
        raise ValueError(
            f"UserBuffer: device is {resolved}, but torch sees {count} GPUs. "
            'Pass one of those, or "cpu".'
        )
    index = torch.cuda.current_device() if resolved.index is None else resolved.index
    require_cuda(index)
    return torch.device("cuda", index)


def validate(
    world: int, device: torch.device, transport: str, timeout: float, capacity: int | None
) -> None:
    if transport not in TRANSPORTS:
        raise ValueError(f"UserBuffer: transport is {transport!r}; use one of {TRANSPORTS}.")
    if transport == "ipc" and device.type != "cuda":
        raise ValueError(
            'UserBuffer: transport "ipc" shares GPU memory, and the device is the CPU. '
            'Use transport="host" or "auto".'
        )
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"UserBuffer: timeout is {timeout!r}; give a positive number of seconds.")
    if capacity is not None and (not isinstance(capacity, int) or capacity < 0):
        raise ValueError(f"UserBuffer: capacity is {capacity!r}; give a number of bytes, or None.")
    memory = HOST_MEMORY_BYTES
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    if (capacity or 0) > memory:
        raise ValueError(
            f"UserBuffer: capacity is {capacity} bytes, and {device} has {memory} in all. "
            "Give less, or None to let the buffer grow as needed."
        )
    if world > MAX_RANKS:
        raise ValueError(
            f"UserBuffer: the group has {world} ranks; the limit is {MAX_RANKS}. "
            "Pass the tensor-parallel group, not the world."
        )


def _close(transport: Transport, error: BaseException | None = None, quiet: bool = False) -> None:
    if transport in open_transports:
        open_transports.discard(transport)
        transport.close(error, quiet)


def close_unless_captured(transport: Transport) -> None:
    """A buffer that a CUDA graph may still replay lives on until the process exits."""
    link = transport.link
    if not (link and (link.captured or is_capturing(transport.device))):
        _close(transport, quiet=True)


@atexit.register
def _close_all() -> None:
    for transport in list(open_transports):
        # After a CUDA fault nothing can be drained; the peers still learn that this rank is gone.
        with contextlib.suppress(RuntimeError):
            _close(transport, getattr(sys, "last_value", None), quiet=True)
