"""Times variants against each other. They take turns, since a GPU slows down as it heats up."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from ... import _torch
from .cases import Row, Shape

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
) -> dict[str, Timing]:
    """Each variant's time on the GPU for one call.

    The host queues a timing's calls during its head start. Without one the GPU waits for the
    host, as it does in an eager program.
    """
    for variant in variants.values():
        variant()
        variant()
    torch.cuda.synchronize()
    names = list(variants)
    device: dict[str, list[float]] = {name: [] for name in names}
    host: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            variant = variants[name]
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            if before:
                before()
            if head_start_ms:
                _torch.sleep_on_gpu(head_start_ms * _CYCLES_PER_MS)
            variant()
            start.record()
            began = time.perf_counter()
            for _ in range(calls):
                variant()
            host[name].append((time.perf_counter() - began) * 1e6 / calls)
            end.record()
            end.synchronize()
            device[name].append(start.elapsed_time(end) * 1e3 / calls)
    return {name: Timing(device[name], statistics.median(host[name])) for name in names}


def rows(suite: str, shape: Shape, link: str, timings: Mapping[str, Timing]) -> list[Row]:
    return [
        Row(
            suite=suite, shape=list(shape), link=link, variant=name,
            us=round(timing.us, 2), host_us=round(timing.host_us, 2),
        )
        for name, timing in timings.items()
    ]  # fmt: skip


def captured(step: Variant) -> Variant:
    """The step as a CUDA graph's replay."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    def replay() -> object:
        graph.replay()
        return step  # Holds on to the tensors that the graph uses.

    return replay
