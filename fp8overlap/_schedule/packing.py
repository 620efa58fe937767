"""Makes a finished schedule's scratch memory smaller, by moving its matrices.

Planners reserve one matrix after another. Here two matrices share memory if all steps of one come
before all steps of the other, and a matrix may lie in one of the call's results until that result
is first used, or in a spent tensor after its last use. An MLP's backward pass then needs half the
scratch.

Only the main stream has such an order. What another stream uses keeps its memory for the whole
call.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .memory import SCRATCH, View
from .steps import MAIN, Exchange, Schedule

#: Where a reservation of scratch starts and ends, in bytes.
Span = tuple[int, int]
_NESTED = tuple, list


class Spare(NamedTuple):
    """A dense tensor that can serve as scratch while the call does not need it."""

    num_bytes: int
    #: Whether it is an input that nobody reads after the call. Otherwise it is a result.
    is_spent: bool = False


@dataclasses.dataclass
class _Piece:
    """Reserved bytes that move together, the steps that use them, and where they go."""

    start: int
    size: int
    first_step: int
    last_step: int = -1
    region: str = SCRATCH
    offset: int = 0

    def overlaps_in_time(self, other: _Piece) -> bool:
        return self.first_step <= other.last_step and other.first_step <= self.last_step


def pack(schedule: Schedule, reserved: Sequence[Span], spares: Mapping[str, Spare]) -> Schedule:
    """The same steps on less scratch.

    Args:
        reserved: all reservations, the GEMMs' workspace first. That one stays where it is.
        spares: by their regions.
    """
    end = len(schedule.steps)
    workspace, pieces = _Piece(0, reserved[0][1], 0, end), _pieces(reserved[1:], end)
    starts = [piece.start for piece in pieces]
    # A result is needed from its first step to the end, and a spent tensor from the start.
    needed = {
        name: _Piece(0, 0, -1, -1) if each.is_spent else _Piece(0, 0, end, end)
        for name, each in spares.items()
    }

    def piece_of(view: View) -> _Piece | None:
        is_movable = view.region == SCRATCH and view.offset >= workspace.size and view.num_bytes
        return pieces[bisect.bisect(starts, view.offset) - 1] if is_movable else None

    for index, step in enumerate(schedule.steps):
        is_ordered = step.stream == MAIN and not isinstance(step, Exchange)
        first, last = (index, index) if is_ordered else (0, end)
        for view in _views_in(step):
            if piece := piece_of(view) or needed.get(view.region):
                piece.first_step = min(piece.first_step, first)
                piece.last_step = max(piece.last_step, last)

    # The tensors that stay free the longest are left for the pieces that need that.
    by_use = sorted(needed, key=lambda name: needed[name].first_step - needed[name].last_step)
    placed = [workspace]
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        free = [name for name in by_use if not piece.overlaps_in_time(needed[name])]
        for piece.region in (*free, SCRATCH):
            piece.offset = _first_gap(piece, placed)
            if piece.offset + piece.size <= spares.get(piece.region, Spare(0)).num_bytes:
                break
        placed.append(piece)

    def moved(view: View) -> View:
        if not (piece := piece_of(view)):
            return view
        return View(piece.region, view.offset - piece.start + piece.offset, *view[2:])

    used = max(piece.offset + piece.size for piece in placed if piece.region == SCRATCH)
    return schedule._replace(steps=_map_views(moved, schedule.steps), scratch_bytes=used)


def _pieces(reserved: Sequence[Span], num_steps: int) -> list[_Piece]:
    """A builder's scope hands memory out again, and such reservations become one piece."""
    pieces: list[_Piece] = []
    for start, stop in sorted(span for span in reserved if span[0] < span[1]):
        if pieces and start < pieces[-1].start + pieces[-1].size:
            pieces[-1].size = max(pieces[-1].size, stop - pieces[-1].start)
        else:
            pieces.append(_Piece(start, stop - start, num_steps))
    return pieces


def _first_gap(piece: _Piece, placed: Sequence[_Piece]) -> int:
    """The lowest offset in the piece's region at which nothing else lies while it is used."""
    offset = 0
    for other in sorted(placed, key=lambda other: other.offset):
        is_in_the_way = other.region == piece.region and other.overlaps_in_time(piece)
        if is_in_the_way and other.offset < offset + piece.size:
            offset = max(offset, other.offset + other.size)
    return offset


def _views_in(step: tuple[Any, ...]) -> list[View]:
    views: list[View] = []
    parts: list[Any] = [step]
    for part in parts:  # The list grows as the loop finds nested tuples.
        for each in part:
            if type(each) is View:
                views.append(each)
            elif isinstance(each, _NESTED):
                parts.append(each)
    return views


def _map_views(function: Callable[[View], View], value: Any) -> Any:
    """Applies a function to the views in nested tuples, and builds those anew."""
    items = list(value)
    for index, each in enumerate(items):
        if type(each) is View:
            items[index] = function(each)
        elif isinstance(each, _NESTED):
            items[index] = _map_views(function, each)
    # A named tuple's own constructor takes several times as long.
    return tuple.__new__(type(value) if isinstance(value, tuple) else tuple, items)
