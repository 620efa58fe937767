"""The small exchanges with which a buffer proves its link. Regions: "x", and "out"."""

from __future__ import annotations

from .builder import Builder
from .gather import Gather
from .memory import Operand, Type, View
from .senders import Waiter
from .shards import Shards
from .steps import MAIN, Reduce, Schedule
from .topology import Topology

WIDTH = 64
_X = Operand(View.dense("x", 1, WIDTH, Type.FP32))


def _send_row(topology: Topology, waiter: Waiter) -> Gather:
    rows = Gather(Builder(topology, 0), Shards((1,) * topology.world), WIDTH, Type.FP32, None)
    rows.send(_X, waiter)
    return rows


def gather(topology: Topology) -> Schedule:
    """Every rank's row, awaited by a stream."""
    rows = _send_row(topology, "stream")
    rows.complete()
    out = View.dense("out", topology.world, WIDTH, Type.FP32)
    rows.builder.copy(MAIN, rows.data, out)
    return rows.builder.finish([out])


def total(topology: Topology) -> Schedule:
    """The sum of all ranks' rows, awaited by a kernel."""
    rows = _send_row(topology, "kernel")
    distances = range(1, topology.world)
    parts = (_X, *(rows.shard(topology.sender(distance)) for distance in distances))
    out = View.dense("out", 1, WIDTH, Type.FP32)
    rows.builder.add(Reduce(MAIN, parts, (None, *map(rows.sender.flag, distances)), None, out))
    return rows.builder.finish([out])
