"""The Repack step against torch, for any shapes, strides, types and segments."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.operations import E4M3, OUT_DTYPES, randn, same_bits

from fp8overlap._executor.plan import Plan
from fp8overlap._executor.types import TYPES
from fp8overlap._schedule.memory import Segments, View
from fp8overlap._schedule.steps import MAIN, Move, Repack, Schedule

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
sizes = st.sampled_from([1, 3, 16, 17, 48, 1040])
#: Rows of a segment, segments, rows between them, columns, elements before a row, and whether the
#: matrix is column-major.
layouts = st.tuples(
    sizes,
    st.integers(1, 3),
    st.sampled_from([0, 5]),
    sizes,
    st.sampled_from([0, 1, 16]),
    st.booleans(),
)


def make(region, seed, layout, dtype):
    """A tensor, a part of it as [segments, rows, columns], and the same part for a step."""
    rows, repeats, gap, cols, shift, by_column = layout
    period = rows + gap
    room = randn(seed, repeats * period, shift + cols, device=DEVICE, dtype=dtype)
    room = room.t().contiguous().t() if by_column else room
    part = room[:, shift:]
    offset = part.storage_offset() * dtype.itemsize
    first = View(region, offset, rows, cols, TYPES[dtype], *part.stride())
    return room, part.unflatten(0, (repeats, period))[:, :rows], Segments(first, repeats, period)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(layouts, layouts), min_size=1, max_size=10),
    st.sampled_from([*OUT_DTYPES, E4M3]),
    st.sampled_from([*OUT_DTYPES, None]),
    st.booleans(),
)
def test_moves(pairs, source_type, target_type, accumulate):
    target_type = target_type or source_type
    accumulate = accumulate and target_type != E4M3
    tensors, moves, expected = {}, [], {}
    for index, (source_layout, target_layout) in enumerate(pairs):
        tensors[f"a{index}"], values, source = make(f"a{index}", index, source_layout, source_type)
        tensors[f"b{index}"], _, target = make(f"b{index}", 99, target_layout, target_type)
        expected[f"b{index}"], place, _ = make("", 99, target_layout, target_type)
        values, (repeats, rows, cols) = values.flatten(0, 1).float(), place.shape
        grown = F.pad(
            values, (0, max(0, cols - values.shape[1]), 0, max(0, repeats * rows - len(values)))
        )
        values = grown[: repeats * rows, :cols].unflatten(0, (repeats, rows))
        place.copy_(values + place.float() if accumulate else values)
        moves.append(Move(source, target))
    Plan("repack", Schedule((Repack(MAIN, tuple(moves), accumulate),), 0, 0, ()), DEVICE).run(
        tensors
    )
    assert all(same_bits(tensors[name], each) for name, each in expected.items())
