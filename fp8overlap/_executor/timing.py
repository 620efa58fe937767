"""Times variants against each other. They take turns, since a GPU slows down as it heats up."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from .. import _torch

Variant = Callable[[], object]

_CALLS = 4
_CYCLES_PER_MS = 1_700_000


class Timing(NamedTuple):
    readings_us: list[float]
    host_us: float

    @property
    def us(self) -> float:
        return statistics.median(self.readings_us)


def race(
    variants: Mapping[str, Variant],
    rounds: int,
    *,
    head_start_ms: int = 3,
    calls: int = _CALLS,
    before: Callable[[], object] | None = None,
    device: torch.device | None = None,
) -> dict[str, Timing]:
    """Each variant's time on the GPU for one call.

    The host queues a timing's calls during its head start. Without one the GPU waits for the
    host, as it does in an eager program.
    """
    names = list(variants)
    readings: dict[str, list[float]] = {name: [] for name in names}
    host: dict[str, list[float]] = {name: [] for name in names}
    with torch.cuda.device(device or torch.cuda.current_device()):
        for variant in variants.values():
            variant()
            variant()
        torch.cuda.current_stream().synchronize()
        for turn in range(rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                if before:
                    before()
                device_us, host_us = _time(variants[name], head_start_ms, calls)
                readings[name].append(device_us)
                host[name].append(host_us)
    return {name: Timing(readings[name], statistics.median(host[name])) for name in names}


def _time(variant: Variant, head_start_ms: int, calls: int) -> tuple[float, float]:
    """One call's microseconds on the GPU and on the host."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if head_start_ms:
        _torch.sleep_on_gpu(head_start_ms * _CYCLES_PER_MS)
    variant()
    start.record()
    began = time.perf_counter()
    for _ in range(calls):
        variant()
    host_us = (time.perf_counter() - began) * 1e6 / calls
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls, host_us
