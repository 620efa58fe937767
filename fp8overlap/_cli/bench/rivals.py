"""The places where other libraries can join a suite.

A rival has to take turns with the suite's own variants, because a GPU's speed drifts between runs.
``bench`` itself has no rivals. The repository's benchmarks/ folder subclasses ``Rivals``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from ..._buffer.user_buffer import UserBuffer
from ..._ops.quantized import QuantizedTensor
from .mixtures import Entry, Problem
from .mlp_variants import Plain

Call = Callable[[], torch.Tensor]


def describe_failure(error: Exception) -> str:
    """For the note that takes the place of a rival's times, whatever that rival has raised."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


class Race(NamedTuple):
    """One shape's race on real ranks."""

    buffer: UserBuffer
    #: Closed when the race is over.
    stack: contextlib.ExitStack
    #: Whether the ranks share one GPU under MPS.
    under_mps: bool


class Rivals:
    """The methods return further variants by name, and may add to the report's ``notes``."""

    def layers(self, plain: nn.Linear, notes: list[str]) -> dict[str, nn.Module]:
        """Training layers with the weights of ``plain``."""
        return {}

    def mlps(self, plain: Plain, notes: list[str]) -> dict[str, nn.Module]:
        """Blocks that compute what ``plain`` does, on one GPU."""
        return {}

    def mlps_on_ranks(
        self, plain: Plain, tokens: int, race: Race, notes: list[str]
    ) -> dict[str, nn.Module]:
        """Blocks of which ``plain`` is this rank's part. ``tokens`` counts those of all ranks."""
        return {}

    def before_timing_mlps(self, names: list[str], race: Race, notes: list[str]) -> None:
        """Called on real ranks, once the results of the named blocks have been checked."""

    def experts(self, problem: Problem, notes: list[str]) -> dict[str, Entry]:
        """Other ways to compute a mixture's experts. Names of cached ones end in "_cached"."""
        return {}

    def overlapped(
        self, suite: str, x: QuantizedTensor, weight: QuantizedTensor, race: Race, notes: list[str]
    ) -> dict[str, Call]:
        """Calls like ``all_gather_gemm(x, weight)`` or ``gemm_reduce_scatter(x, weight)``."""
        return {}

    def all_reduces(
        self, x: QuantizedTensor, weight: QuantizedTensor, notes: list[str]
    ) -> dict[str, Call]:
        """Calls like ``gemm_all_reduce(x, weight)``, which a CUDA graph can capture."""
        return {}
