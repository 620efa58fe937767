"""Strategies: frozen values that say how a GEMM and its collective overlap.

A planner lists each kind's ``candidates``, takes the one with the least ``estimate``, and has it
``emit`` its steps. The choice is a pure function of what all ranks know, and its words enter the
call's signature. So ranks that chose differently would raise, and never compute garbage.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import ClassVar, TypeVar

from .costs import Problem, spans
from .memory import Operand
from .steps import MAIN, MAX_FUSED_WEIGHTS, FusedGemm, Product, Shard, Tiling
from .topology import Topology

S = TypeVar("S", bound="Strategy")

METHODS = ("auto", "fused", "split", "sequential")


class Baseline(str):
    """A method for the benchmark. Users, who can only pass plain strings, are not offered it."""


#: One GEMM a shard: the scheme of TransformerEngine's ring and of PyTorch's async-TP.
PER_SHARD = Baseline("per_shard")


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


def choose(kinds: Sequence[type[S]], method: str, problem: Problem) -> S:
    """The best strategy of that method; on a tie the first."""
    if method == "fused" and problem.fused_obstacle:
        raise ValueError(
            f'method="fused" cannot serve: {problem.fused_obstacle}. Use method="auto" or "split".'
        )
    method = "sequential" if problem.is_empty else method
    wanted = [k for k in kinds if (k.suits(problem) if method == "auto" else k.method == method)]
    candidates = [each for kind in wanted for each in kind.candidates(problem)]
    if len(candidates) == 1:
        return candidates[0]
    return min(candidates, key=lambda each: each.estimate(problem))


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
