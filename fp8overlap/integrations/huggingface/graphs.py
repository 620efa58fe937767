"""Records a function as a CUDA graph, or finds out without harm that it cannot be recorded.

``torch.cuda.graph`` does not suit a capture that the user has not asked for. If it fails, torch's
allocators and random generator are left as if it were still running. And while it runs, no other
thread can draw random numbers or synchronize the device.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ... import _torch
from ..._native import core

#: torch cannot reuse a dropped graph's memory until its cache is emptied. That happens once this
#: much has piled up.
_MAX_DROPPED_BYTES = 256 << 20
#: A synchronization that has lasted this long began before the recording, and does not fail.
_SYNC_PATIENCE_S = 1.0


class Turns:
    """Has other threads wait with synchronizing the device, which CUDA refuses in a recording."""

    def __init__(self) -> None:
        self._changed, self._num_syncs = threading.Condition(), 0
        self._recorders: set[int] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with self._changed:
                self._recorders.add(threading.get_ident())
                self._changed.wait_for(lambda: not self._num_syncs, _SYNC_PATIENCE_S)
            yield
        finally:
            with self._changed:
                self._recorders.discard(threading.get_ident())
                self._changed.notify_all()

    def between_recordings(self, synchronize: Callable[..., Any], /, *args: Any) -> Any:
        with self._changed:
            is_own = threading.get_ident() in self._recorders
            self._changed.wait_for(lambda: is_own or not self._recorders)
            self._num_syncs += 1
        try:
            return synchronize(*args)
        finally:
            with self._changed:
                self._num_syncs -= 1
                self._changed.notify_all()


_turns = Turns()


@functools.cache
def _hold_back_syncs() -> None:
    _torch.wrap_device_syncs(_turns.between_recordings)


class Graph:
    """One recording at a time, with a memory pool that lasts as long as the recording."""

    _dropped_bytes = 0

    def __init__(self, device: torch.device) -> None:
        _hold_back_syncs()
        self._device, self._recorder = device, core.Recorder(device.index)
        self._stream = torch.cuda.ExternalStream(self._recorder.stream, device)
        self._result, self._pool_bytes = None, 0
        self._pool: _torch.Pool | None = None

    def record(self, function: Callable[[], Any]) -> None:
        """Runs the function's host code, and none of its work on the GPU.

        It raises ``RuntimeError`` if the function waits for the GPU or draws random numbers.
        """
        self._drop()
        reserved, self._pool = torch.cuda.memory_reserved(self._device), _torch.Pool(self._device)
        with _turns.recording(), torch.cuda.stream(self._stream), self._pool.allocating():
            self._recorder.begin()
            try:
                self._result = function()
            finally:
                is_recorded = self._recorder.end()
                self._pool_bytes = max(0, torch.cuda.memory_reserved(self._device) - reserved)
        if not is_recorded:
            raise RuntimeError("CUDA refused the graph")

    def replay(self) -> Any:
        """The function's result, whose tensors the next replay overwrites."""
        self._recorder.replay(_torch.current_stream(self._device.index))
        return self._result

    def give_back(self) -> None:
        self._drop()
        _idle[self._device].append(self)

    def _drop(self) -> None:
        """It waits for the replays, so that the memory that they use can be freed afterwards."""
        if self._pool is None:
            return
        torch.cuda.current_stream(self._device).synchronize()
        self._recorder.forget()
        pool, self._pool, self._result = self._pool, None, None
        pool.release()
        Graph._dropped_bytes += self._pool_bytes
        if Graph._dropped_bytes > _MAX_DROPPED_BYTES:
            Graph._dropped_bytes = 0
            _turns.between_recordings(torch.cuda.empty_cache)


#: They hold only their streams. torch would keep a cuBLAS workspace for every new one.
_idle: dict[torch.device, list[Graph]] = collections.defaultdict(list)


def borrow(device: torch.device) -> Graph | None:
    """A graph that no other thread has. None on the CPU, and for an allocator without pools."""
    if device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return None
    try:
        return _idle[device].pop()
    except IndexError:
        return Graph(device)
