"""How a schedule names memory: by region and offset, never by address."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

#: The symmetric memory that peers write into. An offset means the same on every rank.
HEAP = "heap"
#: Private memory that lives for one call.
SCRATCH = "scratch"
#: A view's ``rank`` if it is this rank's own memory; and if it is that part of all ranks' heaps.
OWN, EVERY = -1, -2
#: Side of a scale block, in elements.
BLOCK = 128


def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


class Type(IntEnum):
    """Element types. The numbers are those of ``Type`` in csrc/host/matrix.h."""

    E4M3 = 0
    E5M2 = 1
    BF16 = 2
    FP16 = 3
    FP32 = 4
    INT32 = 5
    INT64 = 6

    @property
    def size(self) -> int:
        return (1, 1, 2, 2, 4, 4, 8)[self]

    @property
    def largest(self) -> float:
        """The largest finite value of an FP8 type."""
        return (448.0, 57344.0)[self]


class View(NamedTuple):
    """A strided matrix. ``offset`` is in bytes, the strides are in elements.

    Only a view of the heap may name another ``rank``, and steps only write to such a view.
    """

    region: str
    offset: int
    rows: int
    cols: int
    type: Type
    row_stride: int
    col_stride: int = 1
    rank: int = OWN

    @classmethod
    def dense(cls, region: str, rows: int, cols: int, type: Type, offset: int = 0) -> View:
        return cls(region, offset, rows, cols, type, cols)

    @property
    def num_bytes(self) -> int:
        """Bytes of payload, without the gaps between rows."""
        return self.rows * self.cols * self.type.size

    @property
    def span_bytes(self) -> int:
        """Bytes from the first element to the end of the last."""
        if not self.num_bytes:
            return 0
        last = (self.rows - 1) * self.row_stride + (self.cols - 1) * self.col_stride
        return (last + 1) * self.type.size

    def take_rows(self, start: int, count: int) -> View:
        region, offset, _, cols, type, row_stride, col_stride, rank = self
        offset += start * row_stride * type.size
        return View(region, offset, count, cols, type, row_stride, col_stride, rank)

    def every(self, step: int) -> View:
        """The first of every ``step`` rows."""
        return self._replace(rows=ceil_div(self.rows, step), row_stride=self.row_stride * step)

    def take_cols(self, start: int, count: int) -> View:
        return self.transposed().take_rows(start, count).transposed()

    def transposed(self) -> View:
        region, offset, rows, cols, type, row_stride, col_stride, rank = self
        return View(region, offset, cols, rows, type, col_stride, row_stride, rank)

    def repeated(self, rows: int) -> View:
        """A view of one row as that many equal rows. Any other view is returned as it is."""
        return self._replace(rows=rows, row_stride=0) if self.rows == 1 else self

    def on(self, rank: int) -> View:
        """The same part of another rank's heap."""
        return self._replace(rank=rank)


class Segments(NamedTuple):
    """One matrix whose rows lie in ``repeats`` pieces like ``first``, one every ``period`` rows."""

    first: View
    repeats: int = 1
    period: int = 0

    def pieces(self) -> list[View]:
        first = self.first
        return [first.take_rows(index * self.period, first.rows) for index in range(self.repeats)]


def scale_shape(scaling: str, rows: int, cols: int) -> tuple[int, int]:
    """How many scales a matrix has along its rows and its columns."""
    if scaling == "tensor":
        return 1, 1
    if scaling == "row":
        return rows, 1
    return (rows if scaling == "1x128" else ceil_div(rows, BLOCK)), ceil_div(cols, BLOCK)


class Scales(NamedTuple):
    """The FP32 scales of a matrix, as a grid of ``scale_shape``."""

    scaling: str
    grid: View


class Operand(NamedTuple):
    """A matrix, with its scales if it is FP8."""

    data: View
    scales: Scales | None = None

    @property
    def scaling(self) -> str | None:
        return self.scales.scaling if self.scales else None

    def take_rows(self, start: int, count: int) -> Operand:
        """Rows of the matrix. Cuts must fall between blocks."""
        data = self.data.take_rows(start, count)
        if self.scales is None:
            return Operand(data)
        scaling, grid = self.scales
        if scaling == "128x128":
            grid = grid.take_rows(start // BLOCK, ceil_div(count, BLOCK))
        elif scaling != "tensor":
            grid = grid.take_rows(start, count)
        return Operand(data, Scales(scaling, grid))

    def take_cols(self, start: int, count: int) -> Operand:
        """Columns of the matrix. Cuts must fall between blocks."""
        scales = self.scales
        if scales and scales.scaling in ("1x128", "128x128"):
            grid = scales.grid.take_cols(start // BLOCK, ceil_div(count, BLOCK))
            scales = scales._replace(grid=grid)
        return Operand(self.data.take_cols(start, count), scales)


def scale_grid(region: str, offset: int, scaling: str, rows: int, cols: int) -> View:
    """A grid of scales in the layout that cuBLASLt reads without restaging."""
    grid_rows, grid_cols = scale_shape(scaling, rows, cols)
    if scaling == "128x128":
        return View(region, offset, grid_rows, grid_cols, Type.FP32, round_up(grid_cols, 4))
    return View(region, offset, grid_rows, grid_cols, Type.FP32, 1, grid_rows)
