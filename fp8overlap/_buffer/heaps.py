"""Symmetric memory: one heap a rank, mapped by all.

A heap only grows, and nothing is unmapped before it closes, so growth breaks no captured graph
and a dead peer's memory stays valid. Heaps are anonymous and travel as file descriptors: only the
ranks can open them, no quota of /dev/shm applies, and the kernel frees them however a job ends.
"""

from __future__ import annotations

import os
from typing import Protocol

import torch

from .._native import core

#: The start of each heap is kept for the flags that kernels poll.
FLAG_BYTES = 4096
HOST_MEMORY_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Heap(Protocol):
    #: Sizes are multiples of this.
    granule_bytes: int
    #: This rank's share of the memory that holds the heap.
    limit_bytes: int

    def extend(self, old_bytes: int, new_bytes: int) -> int:
        """Allocates this rank's part of a growth, and returns a descriptor for all to map."""

    def attach(self, rank: int, fd: int, old_bytes: int, new_bytes: int) -> int:
        """Maps a rank's part of a growth, and returns where that rank's heap starts."""

    def close(self) -> None:
        """Frees the memory now, though the traceback of a failed growth still holds the heap."""


def shared_file(num_bytes: int, fd: int | None = None) -> int:
    """A descriptor of that much host memory: new, or ``fd``'s file grown.

    The pages are taken now, so a shortage is an error here and not a bus error later.
    """
    fd = core.anonymous_file() if fd is None else os.dup(fd)
    try:
        os.fchmod(fd, 0o600)
        os.posix_fallocate(fd, 0, num_bytes)
    except OSError as error:
        os.close(fd)
        raise MemoryError(
            f"cannot take {num_bytes} bytes of shared host memory: {error.strerror}. Raise the "
            'memory or file size limit, or use transport="collective", which needs little.'
        ) from error
    return fd


class HostHeap:
    """Host memory, pinned if a GPU copies to and from it."""

    granule_bytes = 64 << 10

    def __init__(self, device: torch.device, world: int) -> None:
        self.limit_bytes = HOST_MEMORY_BYTES // world
        self._pin_for = device.index if device.type == "cuda" else -1
        self._file = os.fdopen(shared_file(self.granule_bytes), "rb", buffering=0)
        self._mappings: list[core.HostMapping] = []

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def extend(self, old_bytes: int, new_bytes: int) -> int:
        return shared_file(new_bytes, self._file.fileno())

    def attach(self, rank: int, fd: int, old_bytes: int, new_bytes: int) -> int:
        # A copy may not span two pinned ranges, so the whole file is mapped anew.
        self._mappings.append(core.HostMapping(fd, new_bytes, self._pin_for))
        return self._mappings[-1].address

    def close(self) -> None:
        self._mappings.clear()
        self._file.close()


class DeviceHeap:
    """GPU memory, through the driver's virtual memory API: its addresses never change."""

    def __init__(self, device: torch.device, world: int, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._memory = core.DeviceMemory(device.index, world, limit_bytes)
        self.granule_bytes = self._memory.granule_bytes

    def extend(self, old_bytes: int, new_bytes: int) -> int:
        fd = self._memory.allocate(new_bytes - old_bytes)
        if fd < 0:
            torch.cuda.empty_cache()
            fd = self._memory.allocate(new_bytes - old_bytes)
        if fd < 0:
            raise torch.OutOfMemoryError(
                f"the GPU has no room to grow the buffer from {old_bytes} to {new_bytes} bytes. "
                "Use fewer tokens a call, or reserve the room early with `capacity`."
            )
        return fd

    def attach(self, rank: int, fd: int, old_bytes: int, new_bytes: int) -> int:
        return self._memory.map(rank, fd, old_bytes, new_bytes - old_bytes)

    def close(self) -> None:
        del self._memory
