"""The benchmark's side of timing: rows for the report, and steps as CUDA graphs."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from ..._executor.timing import Timing, Variant, race
from .cases import Row, Shape

__all__ = ["Timing", "Variant", "captured", "race", "rows"]


def rows(suite: str, shape: Shape, link: str, timings: Mapping[str, Timing]) -> list[Row]:
    return [
        Row(
            suite=suite, shape=list(shape), link=link, variant=name,
            us=round(timing.us, 2), host_us=round(timing.host_us, 2),
        )
        for name, timing in timings.items()
    ]  # fmt: skip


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
