"""Times training steps as a user meets them: by the wall clock, each starting on an idle GPU."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import nn


class Step(NamedTuple):
    model: nn.Module
    #: The model's forward and backward pass.
    run: Callable[[], object]

    def measure(self) -> tuple[float, float]:
        """Its milliseconds, and its peak MiB above what was allocated before, like the weights."""
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        self.run()
        torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
        self.model.zero_grad()
        return seconds * 1e3, peak / 2**20


def compare(steps: Mapping[str, Step], rounds: int) -> None:
    """The variants take turns, since a GPU's clock drifts.

    That clock follows the power that the GPU has just drawn. So each timed step comes after an
    untimed one of its own variant, as it would in a training loop.
    """
    turns = [
        [[step.measure(), step.measure()][1] for step in steps.values()] for _ in range(rounds)
    ]
    for name, readings in zip(steps, zip(*turns, strict=True), strict=True):
        milliseconds, peak = map(statistics.median, zip(*readings, strict=True))
        print(f"  {name:<17}{milliseconds:7.2f} ms {peak:7.0f} MiB", flush=True)
