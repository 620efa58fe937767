"""Plans quantisation: the measuring pass, where a scaling needs one, and the cast.

However many matrices there are, each of the two is one step. For one small matrix, as in
generation, a single step does both.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .builder import Builder
from .gather import Gather
from .memory import BLOCK, Operand, Type, View, ceil_div
from .steps import MAIN, Amax, AmaxJob, Cast, CastJob, SmallCast, Target, Zero

#: Thread blocks of the measuring pass, each of which leaves one partial maximum.
_MAX_PARTIALS = 528
#: The most values of a ``SmallCast``; and the most rows and columns if it measures each row.
_SMALL_VALUES, _SMALL_ROWS, _SMALL_COLS = 1 << 21, 512, 1 << 16
#: The most values for which it measures a tensor scale: with clusters of blocks, and without.
_CLUSTER_VALUES, _BLOCK_VALUES = 1 << 19, 1 << 16

#: The magnitudes from which the scales of a part's two results follow.
_Bounds = tuple[View | None, View | None]


class Part(NamedTuple):
    """A matrix and where it, and its transpose, go in FP8."""

    source: Operand
    rowwise: Operand | None
    columnwise: Operand | None = None


class Delay(NamedTuple):
    """Delayed scaling: the scale comes from ``history``, and the new amax goes to ``observed``."""

    #: None to measure the scale this time.
    history: View | None
    observed: View
    margin: int


def quantize(
    builder: Builder,
    parts: Sequence[Part],
    *,
    apart: bool = False,
    power_of_two: bool = True,
    delay: Delay | None = None,
    reset: View | None = None,
) -> None:
    """Casts the parts, all in one scaling.

    They get one tensor scale unless they are ``apart``. Results that name the same row scales are
    scaled as one matrix. With tensor scales ``reset`` is zeroed first; it must hold the delay's
    ``observed``, which is the default.
    """
    targets = [each for part in parts for each in (part.rowwise, part.columnwise) if each]
    if not targets:
        return
    source, rowwise, columnwise = parts[0]
    is_plain = len(parts) == 1 and not (columnwise or delay or reset)
    if is_plain and rowwise and _is_small(builder, source, rowwise):
        builder.add(SmallCast(MAIN, source.data, rowwise, False, power_of_two))
        return
    bounds: Sequence[_Bounds] = [(None, None)] * len(parts)
    if targets[0].scaling == "tensor":
        history, reset = delay and delay.history, reset or (delay and delay.observed)
        bounds = _measure_tensors(builder, parts, apart, history, reset)
    elif targets[0].scaling == "row":
        bounds = _measure_rows(builder, parts, targets)
    jobs = tuple(
        CastJob(
            source,
            Target(rowwise, by_row) if rowwise else None,
            Target(columnwise, by_col) if columnwise else None,
        )
        for (source, rowwise, columnwise), (by_row, by_col) in zip(parts, bounds, strict=True)
    )
    headroom, observed = (2.0**delay.margin, delay.observed) if delay else (1.0, None)
    builder.add(Cast(MAIN, jobs, power_of_two, headroom, observed))


def quantize_static(builder: Builder, source: Operand, result: Operand) -> None:
    """Casts a matrix with the scales that ``result`` already has."""
    if _is_small(builder, source, result, given=True):
        builder.add(SmallCast(MAIN, source.data, result, given=True, power_of_two=False))
    else:
        job = CastJob(source, Target(result, given=True))
        builder.add(Cast(MAIN, (job,), power_of_two=False))


def _is_small(builder: Builder, source: Operand, target: Operand, given: bool = False) -> bool:
    rows, cols = target.data.rows, target.data.cols
    if source.scales or not source.data.num_bytes or rows * max(cols, BLOCK) > _SMALL_VALUES:
        return False
    if given or target.scaling == "1x128":
        return True
    if target.scaling == "row":
        return rows <= _SMALL_ROWS and cols <= _SMALL_COLS
    most = _CLUSTER_VALUES if builder.topology.hopper else _BLOCK_VALUES
    return target.scaling == "tensor" and rows * cols <= most


def _measure_tensors(
    builder: Builder, parts: Sequence[Part], apart: bool, history: View | None, reset: View | None
) -> list[_Bounds]:
    matrices = [part.source.data for part in parts]
    tiles = [ceil_div(each.rows, BLOCK) * ceil_div(each.cols, BLOCK) for each in matrices]
    counts = [max(1, min(count, _MAX_PARTIALS)) for count in tiles]
    column = builder.matrix(sum(counts), 1, Type.FP32)
    partials = [column.take_rows(sum(counts[:i]), count) for i, count in enumerate(counts)]
    jobs = tuple(AmaxJob(part.source, each) for part, each in zip(parts, partials, strict=True))
    builder.add(Amax(MAIN, jobs, history, reset))
    return [(each, each) if apart else (column, column) for each in partials]


def _measure_rows(
    builder: Builder, parts: Sequence[Part], targets: Sequence[Operand]
) -> list[_Bounds]:
    grids = list(dict.fromkeys(target.scales.grid for target in targets if target.scales))
    column = builder.matrix(sum(grid.rows for grid in grids), 1, Type.FP32)
    if column.rows:
        builder.add(Zero(MAIN, column))

    def bounds_of(target: Operand | None) -> View | None:
        if target is None or target.scales is None:
            return None
        earlier = grids[: grids.index(target.scales.grid)]
        return column.take_rows(sum(grid.rows for grid in earlier), target.scales.grid.rows)

    bounds = [(bounds_of(part.rowwise), bounds_of(part.columnwise)) for part in parts]
    pairs = zip(parts, bounds, strict=True)
    builder.add(Amax(MAIN, tuple(AmaxJob(part.source, None, *pair) for part, pair in pairs)))
    return bounds


def transpose_gathered(gather: Gather, target: Operand) -> None:
    """Transposes shards whose scales differ, and rescales them for a sum over all their rows.

    All scales are powers of two, so this is exact but for underflow.
    """
    builder = gather.builder
    whole = gather.span(MAIN, 0, builder.topology.world)
    if gather.scaling != "tensor":
        quantize(builder, [Part(whole, None, target)])
        return
    # No shard's magnitudes exceed its scale times the largest FP8 value, so nothing is measured.
    job = CastJob(whole, None, Target(target, gather.tensor_scales))
    builder.add(Cast(MAIN, (job,), power_of_two=True, headroom=whole.data.type.largest))
