"""The small exchanges with which a buffer proves its link. Regions: "x", and "out"."""

from __future__ import annotations

from .builder import Builder
from .gather import Gather
from .memory import Operand, Type, View
from .steps import MAIN, Reduce, Schedule
from .topology import Topology

WIDTH = 64
_X = Operand(View.dense("x", 1, WIDTH, Type.FP32))


def gather(topology: Topology) -> Schedule:
    """Every rank's row, awaited by a stream."""
    builder = Builder(topology)
    rows = Gather(builder, _X)
    rows.send(_X, waiter="stream")
    out = View.dense("out", topology.world, WIDTH, Type.FP32)
    builder.copy(MAIN, rows.complete().data, out)
    return builder.finish([out])


def total(topology: Topology) -> Schedule:
    """The sum of all ranks' rows, awaited by a kernel. Not for the collective route."""
    builder = Builder(topology)
    rows = Gather(builder, _X)
    rows.send(_X, waiter="fused")
    distances = range(1, topology.world)
    parts = (_X, *(rows.shards(topology.sender(distance)) for distance in distances))
    out = View.dense("out", 1, WIDTH, Type.FP32)
    builder.add(Reduce(MAIN, parts, (None, *map(rows.kernel_flag, distances)), None, out))
    return builder.finish([out])
