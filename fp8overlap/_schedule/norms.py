"""Plans a norm's two passes over whole rows: its statistics, and its gradients.

Its output is a source for ``casts.quantize``, which computes it from the statistics.
"""

from __future__ import annotations

from .builder import Builder
from .memory import Type, View
from .sources import Normalized
from .steps import MAIN, NormGradient, NormStatistics, Sum, SumRows

#: How many columns the registers of an SM hold, in each of the two kernels.
_STATISTICS_COLS, _GRADIENT_COLS = 16384, 8192
#: More blocks than this on an SM would only lengthen the lists of partial results.
_MAX_BLOCKS_PER_SM = 8


def statistics(builder: Builder, norm: Normalized, eps: float) -> View:
    """Fills ``norm.mean`` and ``norm.rstd``. Returns its output's ``bounds``, for the cast."""
    partials = builder.matrix(_num_blocks(builder, norm.x, _STATISTICS_COLS), 1, Type.FP32)
    builder.add(NormStatistics(MAIN, norm, eps, partials))
    return partials


def backward(
    builder: Builder,
    norm: Normalized,
    grad: View,
    dx: View | None,
    parameter_grads: View | None,
    residual: View | None = None,
) -> None:
    """The gradients of a norm whose output has the gradient ``grad``, in one pass.

    ``dx`` gets the input's gradient plus ``residual``, and overlaps no input. ``parameter_grads``
    has a row for the weight, and a second if there is a bias. Each matrix may have any 16- or
    32-bit type and any strides.
    """
    if not (dx or parameter_grads):
        return
    shape, rows = (_num_blocks(builder, norm.x, _GRADIENT_COLS), norm.x.cols), parameter_grads
    wanted = [rows.take_rows(row, 1) if rows and row < rows.rows else None for row in range(2)]
    sums = [each and builder.matrix(*shape, Type.FP32) for each in wanted]
    builder.add(NormGradient(MAIN, norm, grad, residual if dx else None, dx, *sums))
    if pairs := tuple(Sum(a, b) for a, b in zip(sums, wanted, strict=True) if a and b):
        builder.add(SumRows(MAIN, pairs))


def _num_blocks(builder: Builder, x: View, cols_of_sm: int) -> int:
    """As many blocks as run at once, if an SM's registers hold that many columns."""
    per_sm = min(max(cols_of_sm // max(x.cols, 1), 1), _MAX_BLOCKS_PER_SM)
    return max(1, min(x.rows, builder.topology.num_sms * per_sm))
