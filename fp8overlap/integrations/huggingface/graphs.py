"""Records a function as a CUDA graph, or finds out without harm that it cannot be recorded.

``torch.cuda.graph`` does not suit a capture that the user has not asked for. If it fails, torch's
allocators and random generator are left as if it were still running. And while it runs, no other
thread can draw random numbers.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Callable
from typing import Any

import torch

from ... import _torch
from ..._native import core

_log = logging.getLogger("fp8overlap")


class Graph:
    """One recording at a time. The next one uses the same memory for its intermediate results."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._recorder, self._result = device, core.Recorder(device.index), None
        self._stream = torch.cuda.ExternalStream(self._recorder.stream, device)
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool()

    def record(self, function: Callable[[], Any]) -> bool:
        """Runs the function's host code, and none of its work on the GPU."""
        self._result, reason = None, "CUDA refused the graph"
        with torch.cuda.stream(self._stream), torch.cuda.use_mem_pool(self._pool, self._device):
            self._recorder.begin()
            try:
                self._result = function()
            except RuntimeError as error:  # It waits for the GPU, or draws random numbers.
                reason = str(error)
            finally:
                is_recorded = self._recorder.end() and self._result is not None
        if not is_recorded:
            torch.clear_autocast_cache()  # It may hold casts that have never run.
            _log.info("generate decodes eagerly, since its step cannot be recorded: %s", reason)
        return is_recorded

    def replay(self) -> Any:
        """The function's result, whose tensors the next replay overwrites."""
        self._recorder.replay(_torch.current_stream(self._device.index))
        return self._result

    def give_back(self) -> None:
        """It waits for the replays, so that the memory that they use can be freed afterwards."""
        torch.cuda.current_stream(self._device).synchronize()
        self._recorder.forget()
        self._result = None
        _idle[self._device].append(self)


_idle: dict[torch.device, list[Graph]] = collections.defaultdict(list)


def borrow(device: torch.device) -> Graph | None:
    """A graph that no other thread has, or None on the CPU."""
    if device.type != "cuda":
        return None
    try:
        return _idle[device].pop()
    except IndexError:
        return Graph(device)
