"""The exchanges with which a buffer tests its link. Regions: "x", and "out"."""

from __future__ import annotations

from .all_reduce import share_for_sum
from .builder import Builder
from .gather import Gather
from .memory import Operand, Type, View
from .senders import new_sender
from .shards import Shards
from .steps import MAIN, Pattern, Reduce, Schedule
from .topology import Topology

WIDTH = 64
_X, _OUT = (View.dense(region, 1, WIDTH, Type.FP32) for region in ("x", "out"))
#: A sum of this many rows takes all SMs of any GPU.
_CROWDING_ROWS = 32768
_CROWDED_PATIENCE_US = 10_000.0


def _rows(builder: Builder, count: int = 1) -> Gather:
    return Gather(builder, Shards((count,) * builder.topology.world), WIDTH, Type.FP32, None)


def gather(topology: Topology) -> Schedule:
    """Every rank's row, copied and awaited by a stream."""
    rows = _rows(Builder(topology, 0))
    rows.send(Operand(_X), "stream")
    rows.complete()
    out = _OUT._replace(rows=topology.world)
    rows.builder.copy(MAIN, rows.data, out)
    return rows.builder.finish([out])


def total(topology: Topology) -> Schedule:
    """The sum of all ranks' rows, stored by one kernel and awaited by another."""
    builder = Builder(topology, 0)
    sender = new_sender(builder)
    parts = share_for_sum(sender, _X, topology.world)
    sender.open("kernel", announce=True)
    sender.add_up(dict(enumerate(parts)), None, _OUT)
    return builder.finish([_OUT])


def small_total(topology: Topology) -> Schedule:
    """The same sum, as a small collective."""
    builder = Builder(topology, 0, one_collective=True)
    operands = Operand(_X), Operand(_OUT)
    builder.small_collective(Pattern.ONE_SHOT, *operands, None, (), builder.channel())
    return builder.finish([_OUT])


def crowded_total(topology: Topology) -> Schedule:
    """The same sum, with copies that have to get past a kernel which waits on all SMs."""
    builder, ranks = Builder(topology, 0), range(topology.world)
    meeting = new_sender(builder)  # So that no rank's attempt waits for a late start.
    meeting.open("kernel", announce=True)
    meeting.wait(MAIN, ranks[1:])
    rows = _rows(builder)
    rows.send(Operand(_X), "kernel", late=True)
    sources = [_X if rank == topology.rank else rows.shard(rank).data for rank in ranks]
    parts = tuple(Operand(each.repeated(_CROWDING_ROWS)) for each in sources)
    waits = tuple(None if rank == topology.rank else rows.sender.flag(rank) for rank in ranks)
    sums = builder.matrix(_CROWDING_ROWS, WIDTH, Type.FP32)
    rows.sender.consume(Reduce(MAIN, parts, waits, None, sums), _CROWDED_PATIENCE_US)
    builder.copy(MAIN, sums.take_rows(_CROWDING_ROWS - 1, 1), _OUT)
    return builder.finish([_OUT])


def bulk(topology: Topology, num_rows: int) -> Schedule:
    """Sends that many rows of "x" to each peer, and waits for theirs."""
    rows = _rows(Builder(topology, 0), num_rows)
    rows.send(Operand(_X._replace(rows=num_rows)), "poll")
    rows.sender.wait(MAIN, range(1, topology.world))
    return rows.builder.finish()
