"""The benchmark's side of timing: rows for the report, and steps as CUDA graphs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from ..._executor.timing import Timing, Variant, race
from .cases import Row

__all__ = ["Timing", "Variant", "captured", "race", "race_ahead", "rows"]


def rows(
    suite: str, shape: Sequence[int], link: str, timings: Mapping[str, Timing], calls: int = 1
) -> list[Row]:
    """The rows of variants that each make that many calls."""
    return [
        Row(
            suite=suite, shape=list(shape), link=link, variant=name,
            us=round(timing.us / calls, 2), host_us=round(timing.host_us / calls, 2),
        )
        for name, timing in timings.items()
    ]  # fmt: skip


def race_ahead(
    variants: Mapping[str, Variant], rounds: int, calls: int, head_start_ms: int = 1
) -> dict[str, Timing]:
    """``race`` with a short head start; and again with a longer one, if the host needed that."""
    timings = race(variants, rounds, head_start_ms=head_start_ms, calls=calls)
    needed_ms = 1.5e-3 * (calls + 1) * max(timing.host_us for timing in timings.values())
    if needed_ms <= head_start_ms:
        return timings
    return race(variants, rounds, head_start_ms=math.ceil(2 * needed_ms), calls=calls)


def captured(step: Variant, count: int = 1) -> Variant:
    """That many steps as a CUDA graph's replay."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(count):
            step()

    def replay() -> object:
        graph.replay()
        return step  # Holds on to the tensors that the graph uses.

    return replay
