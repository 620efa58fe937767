"""Plans a linear layer that has a weight for each group of rows: its casts and its three GEMMs.

Rows always have scales of their own, whatever the recipe, and so do a weight's rows unless the
recipe is "block". A backward GEMM sums over such rows, so it needs other scales. With the "tensor"
recipe it takes each expert's largest, and otherwise 128x128 blocks. No matrix is measured in a
pass of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import staging
from .builder import ALIGNMENT_BYTES, Builder
from .expert_steps import (
    CheckOffsets,
    FewRows,
    GroupCast,
    GroupedGemm,
    GroupedWeightGrad,
    Groups,
    Ids,
    LargestScales,
    ScaleJob,
    Stack,
)
from .memory import (
    BLOCK,
    SCRATCH,
    Operand,
    Scales,
    Segments,
    Type,
    View,
    ceil_div,
    round_up,
    scale_grid,
)
from .staging import padded
from .steps import MAIN, Move, RowCast, Zero

#: The most rows that groups may have on average for the kernel for few rows.
_FEW_ROWS = 48
#: The region in which a forward pass that is cut into two calls hands on what it does not save.
HANDED_ON = "handed_on"


class Arena:
    """Lays matrices out one after the other in a region, such as the bytes saved for backward."""

    def __init__(self, region: str) -> None:
        self.region, self.num_bytes = region, 0

    def place(self, view: View) -> View:
        start = round_up(self.num_bytes, ALIGNMENT_BYTES)
        self.num_bytes = start + view.span_bytes
        return view._replace(region=self.region, offset=start)

    def matrix(self, rows: int, cols: int, type: Type) -> View:
        return self.place(View.dense("", rows, cols, type))

    def rows(self, rows: int, cols: int, type: Type, scaling: str | None) -> Operand:
        """A GEMM's operand or output, with its columns padded."""
        data = self.matrix(rows, padded(cols), type)
        if scaling is None:
            return Operand(data)
        return Operand(data, Scales(scaling, self.place(scale_grid("", 0, scaling, rows, cols))))

    def panels(self, num_blocks: int, rows: int, type: Type, largest: View | None) -> Stack:
        """Its scales are ``largest``, one for each group; without those, 128x128 if it is FP8."""
        data = self.matrix(num_blocks * type.size * rows, BLOCK // type.size, type)
        scales = largest and Scales("tensor", largest)
        if type.size == 1 and not scales:
            scales = Scales("128x128", self.matrix(ceil_div(rows, BLOCK), num_blocks, Type.FP32))
        return Stack(Operand(data, scales), rows, in_panels=True)


class Scratch(Arena):
    """The call's scratch memory. packing.py later lets its matrices share that."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(SCRATCH)
        self._builder = builder

    def place(self, view: View) -> View:
        return view._replace(region=SCRATCH, offset=self._builder.reserve(SCRATCH, view.span_bytes))


class Arithmetic(NamedTuple):
    """What a recipe means for a grouped layer."""

    #: "tensor", "row", "block", or None for 16-bit GEMMs. FP8 weights come with "row" or "block".
    scaling: str | None
    grad_type: Type
    #: The 16-bit type of intermediate results, and of the operands if there is no scaling.
    wide_type: Type
    fast_accum: bool

    @property
    def row_scaling(self) -> str | None:
        """That of an input's or a gradient's rows."""
        return self.scaling and ("1x128" if self.scaling == "block" else "row")

    def input_rows(self, arena: Arena, rows: int, cols: int) -> Operand:
        return arena.rows(
            rows, cols, Type.E4M3 if self.scaling else self.wide_type, self.row_scaling
        )

    def gradient_rows(self, arena: Arena, rows: int, cols: int) -> Operand:
        type = self.grad_type if self.scaling else self.wide_type
        return arena.rows(rows, cols, type, self.row_scaling)

    def output_rows(self, arena: Arena, rows: int, cols: int) -> View:
        return arena.rows(rows, cols, self.wide_type, None).data


class CastWeight(NamedTuple):
    """A weight as the forward GEMM takes it, and as the GEMM of the input's gradient does."""

    forward: Stack
    transposed: Stack


class GroupedWeight(NamedTuple):
    """[experts, N, K] as a stack of ``experts`` matrices. It may be FP8 already."""

    given: Stack
    arithmetic: Arithmetic
    #: With the "tensor" recipe: FP32 [experts, 1], where forward leaves what backward scales by.
    largest_scales: View | None = None
    cached: CastWeight | None = None
    #: Where ``cast_early`` puts the forward GEMM's operand.
    early: Stack | None = None

    @property
    def groups(self) -> Groups:
        return Groups(self.given.operand.data.rows // self.given.rows, self.given.rows)

    @property
    def in_features(self) -> int:
        return self.given.operand.data.cols

    def lay_out_forward(self, arena: Arena) -> Stack:
        (count, rows, *_), cols = self.groups, self.in_features
        if self.arithmetic.scaling != "block":
            return Stack(arena.rows(count * rows, cols, Type.E4M3, "row"), rows)
        grid = arena.matrix(count * ceil_div(rows, BLOCK), ceil_div(cols, BLOCK), Type.FP32)
        data = arena.matrix(count * rows, padded(cols), Type.E4M3)
        return Stack(Operand(data, Scales("128x128", grid)), rows)

    def lay_out_transposed(self, arena: Arena) -> Stack:
        type = Type.E4M3 if self.arithmetic.scaling else self.arithmetic.wide_type
        return arena.panels(self.groups.num_blocks(0), self.in_features, type, self.largest_scales)

    def with_cache(self, arena: Arena) -> GroupedWeight:
        """It with both casts kept in the arena, which ``fill_cache`` fills."""
        is_tensor = self.arithmetic.scaling == "tensor"
        largest = arena.matrix(self.groups.num_groups, 1, Type.FP32) if is_tensor else None
        weight = self._replace(largest_scales=largest)
        casts = CastWeight(weight.lay_out_forward(arena), weight.lay_out_transposed(arena))
        return weight._replace(cached=casts)

    def fill_cache(self, builder: Builder) -> None:
        assert self.cached
        self._cast_forward(builder, self.cached.forward)
        builder.add(GroupCast(MAIN, self.given.operand, self.groups, self.cached.transposed))

    def cast_early(self, builder: Builder) -> None:
        if self.early:
            self._cast_forward(builder, self.early)

    def forward(self, builder: Builder) -> Stack:
        """Queues whatever the forward GEMM's operand needs."""
        (data, scales), rows = self.given.operand, self.given.rows
        if self.cached:
            return self.cached.forward
        if self.early:
            return self.early
        if scales or not self.arithmetic.scaling:
            type = data.type if scales else self.arithmetic.wide_type
            data = staging.for_gemm(builder, data, data.rows, padded(data.cols), type)
            return Stack(Operand(data, scales), rows)
        result = self.lay_out_forward(Scratch(builder))
        self._cast_forward(builder, result)
        return result

    def transposed(self, builder: Builder) -> Stack:
        if self.cached:
            return self.cached.transposed
        result = self.lay_out_transposed(Scratch(builder))
        builder.add(GroupCast(MAIN, self.given.operand, self.groups, result))
        return result

    def _cast_forward(self, builder: Builder, result: Stack) -> None:
        if self.arithmetic.scaling == "block":
            builder.add(GroupCast(MAIN, self.given.operand, self.groups, result))
            return
        builder.add(RowCast(MAIN, self.given.operand, result.operand, power_of_two=True))
        if self.largest_scales and (scales := result.operand.scales):
            job = ScaleJob(scales.grid, self.groups, self.largest_scales)
            builder.add(LargestScales(MAIN, (job,)))


class Grouping(NamedTuple):
    """What the GEMMs of one pass share."""

    ends: View
    #: How many rows to expect. The room for them has no say, so that it changes no bit.
    usual_rows: int
    fast_accum: bool
    #: As for ``FewRows``.
    ids: Ids | None = None

    def multiply(
        self, builder: Builder, x: Operand, weight: Stack, out: View, first_col: int = 0
    ) -> None:
        """``out`` [rows, N] gets ``x`` [rows, K] times each group's weight. Both are padded.

        The step before must not be the one that writes the weight.
        """
        hopper = builder.topology.hopper
        tile_rows = _few_rows(self.usual_rows, weight, self.ends.cols) if hopper and x.scales else 0
        few_rows = FewRows(tile_rows, self.ids) if tile_rows else None
        builder.add(
            GroupedGemm(
                MAIN, x, weight, self.ends, out, self.fast_accum, hopper, few_rows, first_col
            )
        )


def _few_rows(num_rows: int, weight: Stack, num_groups: int) -> int:
    """The tile that holds most groups whole, if the kernel for few rows suits; otherwise 0."""
    is_ready = weight.operand.data.region not in (SCRATCH, HANDED_ON) and not weight.in_panels
    if not is_ready or num_rows > _FEW_ROWS * num_groups:
        return 0
    return next((rows for rows in (16, 32) if 2 * num_rows <= rows * num_groups), 64)


class Rows(NamedTuple):
    """One operand of a weight gradient, before it is transposed."""

    operand: Operand
    groups: Groups
    cols: int


class WeightGradient(NamedTuple):
    """[experts * N, K], of a 16- or 32-bit type."""

    out: View
    accumulate: bool


def weight_gradient(
    builder: Builder,
    arithmetic: Arithmetic,
    factors: Sequence[Rows],
    gradient: WeightGradient,
) -> None:
    """``factors`` are the output's gradient and the input."""
    (out, accumulate), groups, scratch = gradient, factors[0].groups, Scratch(builder)
    assert groups.ends
    largest: list[View | None] = [None, None]
    if arithmetic.scaling == "tensor":
        jobs = tuple(
            ScaleJob(scales.grid, each.groups, scratch.matrix(groups.num_groups, 1, Type.FP32))
            for each in factors
            if (scales := each.operand.scales)
        )
        builder.add(LargestScales(MAIN, jobs))
        largest = [job.target for job in jobs]
    stacks = []
    for (operand, own_groups, cols), own_largest in zip(factors, largest, strict=True):
        num_blocks = own_groups.num_blocks((own_groups.choices or operand.data).rows)
        type = operand.data.type if operand.scales else arithmetic.wide_type
        stacks.append(scratch.panels(num_blocks, cols, type, own_largest))
        builder.add(GroupCast(MAIN, operand, own_groups, stacks[-1]))
    fits = staging.fits(builder, out, out.rows, round_up(out.cols, 8), out.type)
    staged = out if fits else scratch.rows(out.rows, out.cols, Type.FP32, None).data
    hopper, (grad, x) = builder.topology.hopper, stacks
    builder.add(
        GroupedWeightGrad(
            MAIN, grad, x, groups.ends, staged, arithmetic.fast_accum, hopper, accumulate and fits
        )
    )
    if not fits:
        builder.repack(MAIN, [Move(Segments(staged), Segments(out))], accumulate)


def zero(builder: Builder, *results: View | WeightGradient | None) -> None:
    """The results of a call without rows."""
    for result in results:
        if isinstance(result, WeightGradient):
            result = None if result.accumulate else result.out
        if result and result.num_bytes:
            builder.add(Zero(MAIN, result))


def last_end(ends: View) -> View:
    """The number of rows that all groups have."""
    return ends.take_cols(ends.cols - 1, 1)


class SortedRows(NamedTuple):
    """``grouped_linear``'s rows, which the caller has sorted."""

    #: INT32 [1, experts]: the caller's.
    offsets: View
    weight: GroupedWeight
    #: The input as the weight's gradient takes it, if that may be wanted.
    x: Operand | None


def linear_forward(builder: Builder, layer: SortedRows, x: View, out: View) -> None:
    """``x`` is [rows, K] and ``out`` [rows, N]."""
    if not x.rows:
        return
    scratch, arithmetic = Scratch(builder), layer.weight.arithmetic
    weight = layer.weight.forward(builder)
    saved = layer.x if arithmetic.scaling else None
    rows = _as_it_lies(builder, arithmetic, x) or saved
    rows = rows or arithmetic.input_rows(scratch, x.rows, x.cols)
    _multiply_sorted(builder, layer, (x, rows), weight, out)


def linear_backward(
    builder: Builder,
    layer: SortedRows,
    grad: View,
    dgrad: View | None,
    wgrad: WeightGradient | None,
) -> None:
    if not grad.rows:
        zero(builder, wgrad)
        return
    scratch, arithmetic = Scratch(builder), layer.weight.arithmetic
    rows = _as_it_lies(builder, arithmetic, grad)
    rows = rows or arithmetic.gradient_rows(scratch, grad.rows, grad.cols)
    weight = layer.weight.transposed(builder) if dgrad else None
    ends = _multiply_sorted(builder, layer, (grad, rows), weight, dgrad)
    if wgrad:
        assert layer.x
        groups = Groups(ends.cols, ends=ends)
        factors = Rows(rows, groups, grad.cols), Rows(layer.x, groups, layer.weight.in_features)
        weight_gradient(builder, arithmetic, factors, wgrad)


def _as_it_lies(builder: Builder, arithmetic: Arithmetic, rows: View) -> Operand | None:
    """The matrix itself, if a 16-bit GEMM can take it."""
    fits = staging.fits(builder, rows, rows.rows, padded(rows.cols), arithmetic.wide_type)
    return Operand(rows) if fits and not arithmetic.scaling else None


def _multiply_sorted(
    builder: Builder,
    layer: SortedRows,
    cast: tuple[View, Operand],
    weight: Stack | None,
    out: View | None,
) -> View:
    """Checks the offsets, casts a matrix, and multiplies it if there is an output.

    Returns the checked offsets.
    """
    (source, rows), ends = cast, builder.matrix(1, layer.offsets.cols, Type.INT32)
    outs = [out] if out else []
    with staging.written_padded(builder, outs, [padded(each.cols) for each in outs]) as staged:
        filled = staged[0] if staged else source.take_cols(0, 0)
        builder.add(CheckOffsets(MAIN, layer.offsets, ends, filled))
        if rows.data != source:
            builder.add(RowCast(MAIN, Operand(source), rows, True, last_end(ends)))
        if weight:
            grouping = Grouping(ends, source.rows, layer.weight.arithmetic.fast_accum)
            grouping.multiply(builder, rows, weight, filled)
    return ends
