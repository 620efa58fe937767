"""Plans quantisation: the measuring pass, where a scaling needs one, and the cast.

However many matrices there are, each of the two is one step. A matrix may be a norm's or an
activation's result (sources.py), which both steps then compute as they go. For one small matrix in
memory, as in generation, a single step does both. So it does for one matrix that needs only its
rows' scales.

A large E5M2 matrix's tensor scale is guessed from a sample of its rows, with headroom. The cast
measures the whole as it goes, and a second cast, which usually ends at once, corrects a scale that
was too small. So nothing saturates. Scales are powers of two, so headroom changes only what
underflows. E4M3 has no range to spare for that, and is always measured.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import staging
from .builder import Builder
from .gather import Gather
from .memory import BLOCK, Operand, Scales, Segments, Type, View, ceil_div, round_up
from .sources import Source, is_stored_or_value, matrices_of, matrix_of, sample_of
from .steps import (
    FEW_TOKENS,
    MAIN,
    Amax,
    AmaxJob,
    Cast,
    CastJob,
    Guess,
    Move,
    RowCast,
    SmallCast,
    Sum,
    SumRows,
    Target,
    Zero,
)

#: Thread blocks of the measuring pass, each of which leaves one partial maximum.
_MAX_PARTIALS = 528
#: The most values of a ``SmallCast``; and the most rows and columns if it measures each row.
_SMALL_VALUES, _SMALL_ROWS, _SMALL_COLS = 1 << 21, 512, 1 << 16
#: The most values for which it measures a tensor scale: with clusters of blocks, and without.
_CLUSTER_VALUES, _BLOCK_VALUES = 1 << 19, 1 << 16
#: The longest row of a ``RowCast``.
_ROW_BYTES = 1 << 16
#: A tensor scale is guessed if measuring it would read this many bytes; from one row in so many.
_GUESSED_BYTES, _SAMPLE_STEP = 24 << 20, 31
#: How far the largest magnitude may exceed the sample's before a guess is wrong.
_GUESS_HEADROOM = 16.0

#: The magnitudes from which the scales of a part's two results follow.
_Bounds = tuple[View | None, View | None]


class Part(NamedTuple):
    """A matrix and where it, and its transpose, go in FP8.

    ``rowwise`` may instead be a 16- or 32-bit matrix without scales. Results may be larger than
    the source, and are then padded with zeros.
    """

    source: Source
    rowwise: Operand | None
    columnwise: Operand | None = None
    #: A row of any 16- or 32-bit type, which gets the sums of the source's columns.
    sums: View | None = None
    #: A column of the scales that the same values got in earlier casts to the same type.
    #: With tensor scaling the part then takes the largest: it is neither measured nor observed,
    #: and shares no scale with the other parts.
    earlier_scales: View | None = None
    #: With delayed scaling: a history of the part's own, in place of the delay's.
    history: View | None = None

    @property
    def fp8_results(self) -> list[Operand]:
        return [each for each in (self.rowwise, self.columnwise) if each and each.scales]


class Delay(NamedTuple):
    """Delayed scaling: the scale comes from ``history``, and the new amax goes to ``observed``."""

    #: None to measure the scale this time.
    history: View | None
    observed: View
    margin: int


class _Sample(NamedTuple):
    """What a tensor scale is guessed from."""

    #: A short FP32 column whose maximum is the largest magnitude of values like the matrix's.
    bounds: View
    #: Holds zero, and gets the matrix's own largest magnitude.
    observed: View


def quantize(
    builder: Builder,
    parts: Sequence[Part],
    *,
    apart: bool = False,
    power_of_two: bool = True,
    delay: Delay | None = None,
    reset: View | None = None,
    bounds: View | None = None,
) -> None:
    """Casts the parts, all in one scaling. Results that name the same row scales share them.

    Adjacent parts that are different results of one activation take one pass together.

    Args:
        apart: each part gets a tensor scale of its own.
        reset: with tensor scales it is zeroed first. The default is the delay's ``observed``; an
            empty view lets that gather the amax of several calls.
        bounds: a short FP32 column whose maximum is the parts' largest magnitude. With tensor
            scales it saves the measuring pass.
    """
    parts = [part for part in parts if part.rowwise or part.columnwise or part.sums]
    if not parts:
        return
    source, rowwise, *others = parts[0]
    is_plain = len(parts) == 1 and not (any(others) or delay or reset)
    if is_plain and rowwise and (small := _small(builder, source, rowwise)):
        builder.add(SmallCast(MAIN, small, rowwise, False, power_of_two))
        return
    if is_plain and rowwise and _takes_whole_rows(builder, source, rowwise):
        builder.add(RowCast(MAIN, source, rowwise, power_of_two))
        return
    jobs = [_job(builder, part) for part in parts]
    scaling = next((each.scaling for part in parts for each in part.fp8_results), None)
    chosen = [
        index
        for index, part in enumerate(parts)
        if part.fp8_results and not (scaling == "tensor" and part.earlier_scales)
    ]
    measured = [parts[index] for index in chosen]
    found: Sequence[_Bounds] = [(None, None)] * len(measured)
    headroom, observed = (2.0**delay.margin, delay.observed) if delay else (1.0, None)
    may_guess = scaling == "tensor" and power_of_two and not (delay or bounds or reset or apart)
    sample = _sample(builder, measured) if may_guess else None
    if sample:
        headroom = _GUESS_HEADROOM
        found, observed = [(sample.bounds, sample.bounds)] * len(measured), sample.observed
    elif measured and scaling == "tensor":
        history, reset = delay and delay.history, reset or (delay and delay.observed)
        found = _measure_tensors(builder, measured, apart, history, reset, bounds)
    elif scaling == "row":
        found = _measure_rows(builder, measured)
    for index, pair in zip(chosen, found, strict=True):
        jobs[index] = _bounded(jobs[index], *pair)._replace(headroom=headroom, observed=observed)
    builder.add(Cast(MAIN, tuple(jobs), power_of_two))
    if sample:
        builder.add(Cast(MAIN, tuple(_correction(jobs[i], sample) for i in chosen), power_of_two))
    pairs = zip(jobs, parts, strict=True)
    if sums := tuple(Sum(job.sums, part.sums) for job, part in pairs if job.sums and part.sums):
        builder.add(SumRows(MAIN, sums))


def _sample(builder: Builder, parts: Sequence[Part]) -> _Sample | None:
    """Measures some of the parts' rows, if a guess pays."""
    if {result.data.type for part in parts for result in part.fp8_results} != {Type.E5M2}:
        return None
    sources = [sample_of(part.source, _SAMPLE_STEP) for part in parts]
    matrices = {matrix for part in parts for matrix in matrices_of(part.source)}
    if not all(sources) or sum(each.num_bytes for each in matrices) < _GUESSED_BYTES:
        return None
    observed = builder.matrix(1, 1, Type.FP32)
    rows = [Part(source, None) for source in sources if source]
    (bounds, _), *_ = _measure_tensors(builder, rows, False, None, observed, None)
    assert bounds
    return _Sample(bounds, observed)


def _correction(job: CastJob, sample: _Sample) -> CastJob:
    again = _bounded(job, sample.observed, sample.observed)
    return CastJob(*again[:3], corrects=Guess(sample.bounds, job.headroom))


def _job(builder: Builder, part: Part) -> CastJob:
    """A part's job, still without measured bounds."""
    rowwise, columnwise = (each and Target(each) for each in (part.rowwise, part.columnwise))
    matrix, results = matrix_of(part.source), part.fp8_results
    sums = part.sums and builder.matrix(ceil_div(matrix.rows, BLOCK), matrix.cols, Type.FP32)
    job = CastJob(part.source, rowwise, columnwise, sums)
    if part.earlier_scales and results and results[0].scaling == "tensor":
        bounds: _Bounds = (part.earlier_scales, part.earlier_scales)
        if part.earlier_scales.rows > _MAX_PARTIALS:  # Each of the cast's blocks reads them all.
            column = Part(Operand(part.earlier_scales), None)
            (bounds,) = _measure_tensors(builder, [column], False, None, None, None)
        return _bounded(job, *bounds)._replace(headroom=results[0].data.type.largest)
    return job


def _bounded(job: CastJob, by_row: View | None, by_col: View | None) -> CastJob:
    return job._replace(
        rowwise=job.rowwise and job.rowwise._replace(bounds=by_row),
        columnwise=job.columnwise and job.columnwise._replace(bounds=by_col),
    )


def new_row_scales(builder: Builder, rows: int) -> Scales:
    """Scales by row, with the room that ``keep_largest`` needs."""
    return Scales("row", builder.scales("row", round_up(rows, BLOCK), 1).grid.take_rows(0, rows))


def keep_largest(builder: Builder, scales: View, target: View, reset: View | None = None) -> None:
    """Finds the largest of a dense column of row scales, which is their matrix's tensor scale."""
    whole = View.dense(scales.region, ceil_div(scales.rows, BLOCK), BLOCK, Type.FP32, scales.offset)
    if rest := -scales.rows % BLOCK:
        builder.add(Zero(MAIN, whole.take_rows(whole.rows - 1, 1).take_cols(BLOCK - rest, rest)))
    builder.add(Amax(MAIN, (AmaxJob(Operand(whole), target),), None, reset))


def quantize_static(builder: Builder, source: Source, result: Operand) -> None:
    """Casts a matrix with the scales that ``result`` already has."""
    if small := _small(builder, source, result, given=True):
        builder.add(SmallCast(MAIN, small, result, given=True, power_of_two=False))
    else:
        job = CastJob(source, Target(result, given=True))
        builder.add(Cast(MAIN, (job,), power_of_two=False))


def quantize_by_largest(
    builder: Builder, source: Source, data: View, scales: Sequence[View]
) -> Operand:
    """Casts a matrix into ``data`` with the largest of some tensor scales."""
    if len(scales) == 1:
        result = Operand(data, Scales("tensor", scales[0]))
        quantize_static(builder, source, result)
        return result
    column = builder.matrix(len(scales), 1, Type.FP32)
    entries = (Segments(column.take_rows(index, 1)) for index in range(column.rows))
    builder.repack(MAIN, map(Move, map(Segments, scales), entries))
    result = Operand(data, builder.scales("tensor", data.rows, data.cols))
    job = CastJob(source, Target(result, column), headroom=data.type.largest)
    builder.add(Cast(MAIN, (job,), power_of_two=False))
    return result


def _small(builder: Builder, source: Source, target: Operand, given: bool = False) -> View | None:
    """The source's matrix, if a ``SmallCast`` can take it."""
    rows, cols = target.data.rows, target.data.cols
    if not isinstance(source, Operand) or source.scales or not source.data.num_bytes:
        return None
    if given or target.scaling == "1x128":
        fits = True
    elif target.scaling == "row":
        fits = rows <= _SMALL_ROWS and cols <= _SMALL_COLS
    else:
        most = _CLUSTER_VALUES if builder.topology.hopper else _BLOCK_VALUES
        fits = target.scaling == "tensor" and rows * cols <= most
    return source.data if fits and rows * max(cols, BLOCK) <= _SMALL_VALUES else None


def _takes_whole_rows(builder: Builder, source: Source, target: Operand) -> bool:
    """Whether a ``RowCast`` does it. For few rows it is done sooner than a cast by tiles."""
    (_, _, rows, cols, *_), type = target.data, matrix_of(source).type
    is_local = target.scaling == "1x128" or target.data.type.size == 2
    if not (target.scaling == "row" or (is_local and rows <= FEW_TOKENS)):
        return False
    if not is_stored_or_value(source) or type.size == 1:
        return False
    if not rows or cols % 8 or not 0 < cols * type.size <= _ROW_BYTES:
        return False
    views = [*((each, type) for each in matrices_of(source)), (target.data, target.data.type)]
    return all(staging.fits(builder, view, rows, cols, type) for view, type in views)


def _measure_tensors(
    builder: Builder,
    parts: Sequence[Part],
    apart: bool,
    history: View | None,
    reset: View | None,
    known: View | None,
) -> list[_Bounds]:
    if known and not (history or reset):
        return [(known, known)] * len(parts)
    sources = [Operand(known)] if known else [part.source for part in parts]
    matrices = [matrix_of(source) for source in sources]
    tiles = [ceil_div(each.rows, BLOCK) * ceil_div(each.cols, BLOCK) for each in matrices]
    counts = [max(1, min(count, _MAX_PARTIALS // len(tiles))) for count in tiles]
    column = builder.matrix(sum(counts), 1, Type.FP32)
    partials = [column.take_rows(sum(counts[:i]), count) for i, count in enumerate(counts)]
    jobs: dict[View | None, list[AmaxJob]] = {}
    for part, job in zip(parts, map(AmaxJob, sources, partials), strict=False):
        jobs.setdefault(part.history or history, []).append(job)
    for own_history, alike in jobs.items():
        builder.add(Amax(MAIN, tuple(alike), own_history, reset))
    if apart and not known:
        return [(each, each) for each in partials]
    return [(column, column)] * len(parts)


def _measure_rows(builder: Builder, parts: Sequence[Part]) -> list[_Bounds]:
    targets = [target for part in parts for target in part.fp8_results]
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
    job = job._replace(headroom=whole.data.type.largest)
    builder.add(Cast(MAIN, (job,), power_of_two=True))
