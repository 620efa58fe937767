"""The checker's record of one region: what each byte holds, and which actions touched it."""

from __future__ import annotations

import enum
import functools
from bisect import bisect_right
from dataclasses import dataclass

from fp8overlap._schedule.memory import View

_END = 1 << 62


class Content(enum.Enum):
    #: No part of what the call reserved.
    OUTSIDE = enum.auto()
    #: The caller's data, which no step may change.
    INPUT = enum.auto()
    #: Left from earlier calls, or padding.
    GARBAGE = enum.auto()
    DATA = enum.auto()


@dataclass(slots=True)
class Cell:
    """Bytes with one history: the last write, and the reads since, as bit sets of actions."""

    start: int
    stop: int
    content: Content
    writer: int = 0
    readers: int = 0


@functools.lru_cache(4096)
def runs(view: View) -> tuple[tuple[int, int], ...]:
    """The byte ranges that a view covers, without the gaps between its rows or columns."""
    if not view.num_bytes:
        return ()
    size = length = view.type.size
    starts = [view.offset]
    for stride, count in sorted([(view.row_stride, view.rows), (view.col_stride, view.cols)]):
        if len(starts) == 1 and stride * size == length:
            length *= count
        elif stride:
            starts = [start + i * stride * size for i in range(count) for start in starts]
    return tuple((start, start + length) for start in starts)


class Ledger:
    def __init__(self, content: Content, readers: int = 0) -> None:
        self.cells = [Cell(-_END, _END, content, readers=readers)]
        self._starts = [-_END]

    def between(self, start: int, stop: int) -> list[Cell]:
        """Cells that cover exactly those bytes."""
        return self.cells[self._cut(start) : self._cut(stop)]

    def of(self, view: View) -> list[Cell]:
        return [cell for run in runs(view) for cell in self.between(*run)]

    def reserve(self, num_bytes: int) -> None:
        """Starts a call that may use the first bytes, and may rely on nothing in them."""
        self._cut(0)
        self._cut(num_bytes)
        for cell in self.cells:
            cell.content = Content.GARBAGE if 0 <= cell.start < num_bytes else Content.OUTSIDE

    def _cut(self, offset: int) -> int:
        """The index of a cell that starts at ``offset``."""
        index = bisect_right(self._starts, offset)
        cell = self.cells[index - 1]
        if cell.start == offset:
            return index - 1
        self._starts.insert(index, offset)
        self.cells.insert(index, Cell(offset, cell.stop, cell.content, cell.writer, cell.readers))
        cell.stop = offset
        return index
