"""What a buffer has learnt by timing strategies. It is the same on all of its ranks."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from .memory import Operand, Type
from .shards import Shards

#: Timings correct the model for shards of up to this many times more rows, or fewer.
_REACH = 4
#: Another strategy must be faster than the model's favourite by this factor, which is above noise.
_REQUIRED_GAIN = 1.01


class Format(NamedTuple):
    type: Type
    scaling: str | None

    @classmethod
    def of(cls, operand: Operand) -> Format:
        return cls(operand.data.type, operand.scaling)


class Workload(NamedTuple):
    """A GEMM and its collective, but for the token count. Each is timed at most once."""

    #: "all-gather" or "reduce-scatter".
    collective: str
    k: int
    x: Format
    #: Each weight's N and format.
    weights: tuple[tuple[int, Format], ...]
    out_type: Type
    fast_accum: bool
    fp8_wire: bool = False

    @property
    def is_aligned(self) -> bool:
        """Whether GEMMs take dense matrices of these widths. If not, the call is refused."""
        widths = [self.k * self.x.type.size, *(n * self.out_type.size for n, _ in self.weights)]
        return not any(width % 16 for width in widths)


class Trial(NamedTuple):
    """The strategies to time for a workload."""

    workload: Workload
    shards: Shards
    #: Their methods, and the model's estimates in microseconds; the model's favourite first.
    estimates: dict[str, float]


class Timed(NamedTuple):
    trial: Trial
    #: By method, the slowest rank's microseconds.
    times: dict[str, float]

    def reaches(self, rows: int) -> bool:
        return 1 / _REACH <= rows / max(self.trial.shards.rows) <= _REACH

    def corrected(self, method: str, estimate: float) -> float:
        """An estimate, by how wrong the model was. A method that was not timed gets the worst."""
        estimates = self.trial.estimates
        errors = {each: self.times[each] / us for each, us in estimates.items()}
        errors[next(iter(estimates))] /= _REQUIRED_GAIN
        return estimate * errors.get(method, max(errors.values()))

    def describe(self) -> str:
        times = ", ".join(f"{method} {us:.0f} us" for method, us in self.times.items())
        return f"timed on {self.trial.shards.total} tokens: {times}"


class Timings:
    """An entry never changes, so plans that were made from it stay valid."""

    def __init__(self) -> None:
        #: None for a workload that could not be timed.
        self.known: dict[Workload, Timed | None] = {}
        #: For the others, in how many calls the ranks did not meet to time them.
        self.misses: Counter[Workload] = Counter()
