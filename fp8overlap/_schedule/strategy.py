"""Strategies: frozen values that say how a GEMM and its collective overlap.

A planner lists each kind's ``candidates``, takes the one with the least ``estimate``, and has it
``emit`` its steps. The choice is a pure function of what all ranks know, timings included, and its
words enter the call's signature. So ranks that chose differently would raise, and never compute
garbage.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar, TypeVar

from .builder import Builder
from .costs import Problem, spans
from .memory import Operand
from .shards import Shards
from .steps import MAIN, MAX_FUSED_WEIGHTS, Choice, FusedGemm, Product, Shard, Tiling
from .timings import Timed, Trial, Workload
from .topology import Topology

S = TypeVar("S", bound="Strategy")

METHODS = ("auto", "fused", "split", "sequential")


#: Below this a timing shows launches, not the strategy.
_LEAST_TIMED_FLOPS = 1e9
#: How many of the model's favourites are timed, besides "sequential".
_NUM_TIMED = 3


class PrivateMethod(str):
    """A method for timings and tests. Users, who can only pass plain strings, cannot ask for it."""


#: One GEMM a shard: the scheme of TransformerEngine's ring and of PyTorch's async-TP.
PER_SHARD = PrivateMethod("per_shard")
#: A small collective as one kernel's stores.
STORES = PrivateMethod("stores")


class Strategy(abc.ABC):
    #: The ``method`` that asks for this kind.
    method: ClassVar[str]

    @classmethod
    @abc.abstractmethod
    def suits(cls, problem: Problem) -> bool:
        """Whether "auto" considers this kind."""

    @classmethod
    @abc.abstractmethod
    def candidates(cls: type[S], problem: Problem) -> Iterator[S]:
        """The strategies of this kind that are worth an estimate."""

    @abc.abstractmethod
    def estimate(self, problem: Problem) -> float:
        """The time in microseconds, by the model."""

    def details(self, problem: Problem) -> str:
        """For the debugging flag. They may differ by rank."""
        return ""


def choose(
    builder: Builder,
    kinds: Sequence[type[S]],
    method: str,
    problem: Problem,
    workload: Workload,
    shards: Shards,
) -> S:
    """The best strategy of that method; on a tie the first. The builder is told of the choice."""
    if method == "fused" and problem.fused_obstacle:
        raise ValueError(
            f'method="fused" cannot serve: {problem.fused_obstacle}. Use method="auto" or "split".'
        )
    method = "sequential" if problem.is_empty else method
    timed = _timed(builder, kinds, problem, workload, shards) if method == "auto" else None

    def wanted(kind: type[S]) -> bool:
        if method != "auto":
            return kind.method == method
        return kind.suits(problem) or bool(timed and kind.method == "sequential")

    def expected_us(strategy: S) -> float:
        estimate = strategy.estimate(problem)
        return timed.corrected(strategy.method, estimate) if timed else estimate

    candidates = [each for kind in filter(wanted, kinds) for each in kind.candidates(problem)]
    best = min(candidates, key=expected_us) if len(candidates) > 1 else candidates[0]
    details = filter(None, [best.details(problem), timed and timed.describe()])
    builder.choices.append(Choice(f"{workload.collective}: {best.method}", ", ".join(details)))
    return best


def _timed(
    builder: Builder, kinds: Sequence[type[S]], problem: Problem, workload: Workload, shards: Shards
) -> Timed | None:
    """The timings that bear on a problem. If its workload has none yet, it asks for a trial."""
    timings = problem.topology.timings
    if timings is None or problem.flops < _LEAST_TIMED_FLOPS or not workload.is_aligned:
        return None
    if workload in timings.known:
        timed = timings.known[workload]
        return timed if timed and timed.reaches(problem.rows) else None
    estimates = {
        kind.method: min(each.estimate(problem) for each in kind.candidates(problem))
        for kind in kinds
        if kind.suits(problem) or kind.method == "sequential"
    }
    suited = [kind.method for kind in kinds if kind.suits(problem)]
    methods = [*sorted(suited, key=estimates.__getitem__)[:_NUM_TIMED], "sequential"]
    builder.trials.append(Trial(workload, shards, {each: estimates[each] for each in methods}))
    return None


def fused_obstacle(topology: Topology, x: Operand, weights: Sequence[Operand]) -> str | None:
    """Why the fused kernel cannot multiply these, if it cannot."""
    if not topology.hopper:
        return "it needs a Hopper GPU (compute capability 9.0) and a build for sm_90a"
    if x.scales is None:
        return "it needs FP8 operands, and these are 16-bit"
    if any(weight.scaling == "1x128" for weight in weights):
        return "it pairs 1x128 scales with a 128x128 weight only"
    if len(weights) > MAX_FUSED_WEIGHTS:
        return f"it takes at most {MAX_FUSED_WEIGHTS} weights, and {len(weights)} were given"
    if len({weight.data.type for weight in weights}) > 1:
        return "it needs all weights in one FP8 type"
    return None


def fused_gemm(
    table: Sequence[Shard | None], products: Sequence[Product], tiling: Tiling, fast_accum: bool
) -> FusedGemm:
    """The kernel's step for a table in which None stands for an empty shard."""
    sizes = (sum(table[i] is not None for i in band) for band in spans(tiling.bands))
    return FusedGemm(
        MAIN,
        tuple(filter(None, table)),
        tuple(product.weight for product in products),
        tuple(product.bias for product in products),
        tiling._replace(bands=tuple(filter(None, sizes))),
        fast_accum,
    )
