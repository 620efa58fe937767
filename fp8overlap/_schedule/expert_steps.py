"""The steps of a mixture of experts. csrc/host/steps.h declares the same fields.

Each of ``T`` tokens makes ``top_k`` *choices* of an expert, which are numbered token by token.
Every choice of one of this rank's experts becomes a *row*, and the rows are sorted by expert, with
no gaps. One expert's rows are a *group*. Only the device knows where the groups end, so matrices
have room for more rows, and no step writes or uses those after the last group.

A weight gradient sums over a group's rows, and an FP8 GEMM needs that dimension to be contiguous.
So its operands are transposed into *panels*: a *block* of 128 rows of one group, filled up with
zeros, becomes a dense matrix with a line of 128 bytes for each feature, or two such matrices in a
16-bit type. Group ``g`` starts at block ``first row // 128 + g`` and has at least one block. That
wastes a few blocks, but needs no table.
"""

from __future__ import annotations

from typing import NamedTuple

from .memory import BLOCK, Operand, View, ceil_div
from .sources import Activated

MAX_EXPERTS = 1024
#: What a choice has in place of a row: if it names none of this rank's experts, and if its id is
#: out of range.
NO_ROW, BAD_ID = -1, -2


class Groups(NamedTuple):
    """How a matrix's rows are grouped: by ``ends``, or else into groups of ``size`` rows each."""

    num_groups: int
    size: int = 0
    #: INT32 [1, num_groups]: one more than each group's last row.
    ends: View | None = None
    #: INT32 [rows, 1]. With it the matrix holds tokens, and row ``r`` is ``choices[r] // top_k``.
    choices: View | None = None
    top_k: int = 1

    def num_blocks(self, rows: int) -> int:
        """How many blocks the panels of that many rows need at most."""
        return (
            rows // BLOCK + self.num_groups
            if self.ends
            else self.num_groups * ceil_div(self.size, BLOCK)
        )


class Stack(NamedTuple):
    """A matrix of ``rows`` rows for each group, one below the other or in panels.

    A "tensor" scale is one for each group, in a column. Other scales are stacked as the matrices
    are. Those of panels are 128x128, with a column for each block.
    """

    operand: Operand
    rows: int
    in_panels: bool = False


class Ids(NamedTuple):
    """The experts that the tokens have chosen. -1 and ``num_experts`` mean no expert."""

    #: INT32 or INT64 [T, top_k].
    matrix: View
    #: Of all ranks.
    num_experts: int
    #: The id of this rank's first expert.
    first: int = 0


class Route(NamedTuple):
    """Sorts the choices by expert, and those of one expert by their number."""

    stream: int
    ids: Ids
    #: INT32 [1, this rank's experts].
    ends: View
    #: INT32 [T, top_k]: each choice's row, or NO_ROW or BAD_ID.
    rows: View
    #: INT32 [T * top_k, 1]: each row's choice.
    choices: View
    #: INT32 [thread blocks, experts]: room for the counts of each thread block's choices.
    counts: View


class CheckOffsets(NamedTuple):
    """Copies a caller's ``offsets`` to ``ends``, and zeroes the rows of ``out`` after the last.

    If they decrease, or lie outside ``out``, all groups become empty and all of ``out`` NaN.
    """

    stream: int
    offsets: View
    ends: View
    out: View


class Spread(NamedTuple):
    """Where each token is copied: to the ``rows`` of its choices in ``target``."""

    rows: View
    target: Operand


class SpreadRows(NamedTuple):
    """Spreads tokens that are cast already. They have the target's type, scaling and columns."""

    stream: int
    source: Operand
    spread: Spread


class ScaleJob(NamedTuple):
    """A column with a scale for each row, and the column that gets each group's largest."""

    scales: View
    groups: Groups
    target: View


class LargestScales(NamedTuple):
    """Finds tensor scales that suit whole groups, without reading their values again."""

    stream: int
    jobs: tuple[ScaleJob, ...]


class GroupCast(NamedTuple):
    """Casts each group of a matrix's rows by itself, and transposes it if ``target`` is in panels.

    Tensor scales are read from ``target``. 128x128 scales are written: measured, or for an FP8
    source the largest that the block has there. Scales that are powers of two then change no value
    but by underflow. A 16-bit target is in panels.
    """

    stream: int
    source: Operand
    groups: Groups
    target: Stack


class FewRows(NamedTuple):
    """Asks for the Hopper kernel for few rows, which starts on the weight before ``x`` is ready.

    It may read ``ends`` and the weight while the ``RowCast`` before it still runs. If that cast
    spreads or activates, so may the step before that one.
    """

    tile_rows: int
    #: Where ``Route`` is that step: its ids, from which the kernel counts the rows by itself.
    ids: Ids | None


class GroupedGemm(NamedTuple):
    """``out[rows of g] = x[rows of g] @ weight[g].T`` for each group ``g``.

    ``out`` holds that product's columns from ``first_col`` on, as many as it has room for. Any
    columns beyond the weight's rows may get anything.
    """

    stream: int
    x: Operand
    weight: Stack
    ends: View
    out: View
    fast_accum: bool
    #: Whether the Hopper kernels run it. Otherwise the portable kernel does.
    hopper: bool
    few_rows: FewRows | None = None
    #: A multiple of 128. It is 0 if the weight is in panels.
    first_col: int = 0


class GroupedWeightGrad(NamedTuple):
    """``out[g] = grad[rows of g].T @ x[rows of g]``. The operands are panels, and ``out`` a stack.

    The other fields are as in ``GroupedGemm``.
    """

    stream: int
    grad: Stack
    x: Stack
    ends: View
    out: View
    fast_accum: bool
    hopper: bool
    accumulate: bool


class ActivationGradient(NamedTuple):
    """Goes back through ``weight * activation(gate) * up``, row by row, and casts the results.

    The results have row or 1x128 scales that are powers of two, or are 16-bit. Any may be absent.
    """

    stream: int
    #: It is 16-bit, and its ``grad`` is that of the weighted value.
    source: Activated
    #: INT32 [1, 1]: the number of rows.
    end: View
    choices: View
    #: [T, top_k]: the routing weights.
    weights: View
    #: Gets the weighted value.
    value: Operand | None
    #: The gradients of gate and up. They share their row scales.
    grads: tuple[Operand, ...]
    #: FP32 [T, top_k], dense. A choice without a row keeps its entry.
    weight_grads: View | None


class Combine(NamedTuple):
    """Adds each token's ``rows`` of ``source`` in FP32, in order, times ``weights`` if any.

    A token with a BAD_ID becomes NaN. ``source`` is 16-bit, with aligned and padded rows.
    """

    stream: int
    source: View
    rows: View
    weights: View | None
    out: View


ExpertStep = (
    Route
    | CheckOffsets
    | SpreadRows
    | LargestScales
    | GroupCast
    | GroupedGemm
    | GroupedWeightGrad
    | ActivationGradient
    | Combine
)
