"""What a cast reads: a matrix in memory, or one that it computes tile by tile and never stores.

Computed values are worked out in FP32 and rounded to the type of ``x``, as torch rounds them.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from .memory import Operand, View


class Activation(IntEnum):
    """The numbers are those of csrc/host/steps.h. ``Activation[name.upper()]`` finds one."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3
    RELU2 = 4


class Result(IntEnum):
    """An activation's value, or the gradient of one of its inputs. See ``Activated``."""

    VALUE = 0
    X_GRAD = 1
    FACTOR_GRAD = 2


class Normalized(NamedTuple):
    """``(x - mean) * rstd * weight + bias``: a LayerNorm, or without ``mean`` an RMSNorm.

    ``weight`` and ``bias`` are rows of any 16- or 32-bit type; the statistics are FP32 columns.
    """

    x: View
    weight: View | None
    bias: View | None
    #: Whether ``1 + weight`` stands for the weight.
    zero_centered: bool
    mean: View | None
    rstd: View

    def take_rows(self, start: int, count: int) -> Normalized:
        x, rstd = self.x.take_rows(start, count), self.rstd.take_rows(start, count)
        return self._replace(x=x, mean=self.mean and self.mean.take_rows(start, count), rstd=rstd)


class Activated(NamedTuple):
    """``activation(x) * factor``, or one of its gradients, given its own gradient ``grad``.

    In a gated MLP ``x`` is the gate's output and ``factor`` the up projection's. A plain MLP has no
    ``factor``. The matrices have one shape and one type.
    """

    activation: Activation
    x: View
    factor: View | None = None
    grad: View | None = None
    result: Result = Result.VALUE

    def gradients(self, grad: View) -> list[Activated]:
        """The gradient of ``x``, and then that of ``factor`` if there is one."""
        results = [Result.X_GRAD, Result.FACTOR_GRAD] if self.factor else [Result.X_GRAD]
        return [self._replace(grad=grad, result=result) for result in results]

    def take_rows(self, start: int, count: int) -> Activated:
        factor, grad = (each and each.take_rows(start, count) for each in (self.factor, self.grad))
        return self._replace(x=self.x.take_rows(start, count), factor=factor, grad=grad)


Source = Operand | Normalized | Activated


def matrix_of(source: Source) -> View:
    """A view with the source's shape and type."""
    return source.data if isinstance(source, Operand) else source.x


def is_stored_or_value(source: Source) -> bool:
    """Whether it is a matrix in memory or an activation's value: no norm, and no gradient."""
    return isinstance(source, Operand) or (isinstance(source, Activated) and not source.grad)


def sample_of(source: Source, step: int) -> Source | None:
    """The first of every ``step`` rows. None for FP8 and for a norm, whose bounds are known."""
    if isinstance(source, Activated):
        factor, grad = (each and each.every(step) for each in (source.factor, source.grad))
        return source._replace(x=source.x.every(step), factor=factor, grad=grad)
    if isinstance(source, Operand) and not source.scales:
        return Operand(source.data.every(step))
    return None


def matrices_of(source: Source) -> list[View]:
    """The matrices of the source's shape that it is computed from."""
    others = (source.factor, source.grad) if isinstance(source, Activated) else ()
    return [matrix_of(source), *filter(None, others)]
