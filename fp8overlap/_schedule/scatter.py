"""The reduce-scatter: each peer is sent its rows of a product, and adds up what it gets."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from . import staging
from .builder import Builder
from .memory import SCRATCH, Operand, Scales, Type, View, ceil_div, round_up, scale_grid
from .senders import in_slot, new_sender
from .shards import Shards
from .steps import SEND, Cast, CastJob, Pattern, Target
from .topology import MAX_RANKS


class Scatter:
    """The partial sums for rank r - s leave at distance s. All ranks send in one order.

    A *packet* is one shard as it travels: its rows of ``partials``; or, on an FP8 wire, its E4M3
    values followed by their 1x128 scales.
    """

    def __init__(
        self, builder: Builder, shards: Shards, cols: int, type: Type, fp8_wire: bool
    ) -> None:
        self.builder, self.shards, self.fp8_wire = builder, shards, fp8_wire
        self.sender = new_sender(builder)
        #: Whether nothing is sent before ``reduce``, which is then a small collective.
        self.stored = False
        #: The distances that have been sent, in order. The peers' packets arrive in that order.
        self._sent: list[int] = []
        #: This rank's product, in shard order.
        self.partials = builder.matrix(shards.total, cols, type)
        self._pitch = round_up(max(cols, 1), 16)
        self.packet_bytes = self._bytes_of(max(shards.rows)).num_bytes
        self._inbox = self.sender.slots(self.packet_bytes)
        # FP8 packets start on rows of one matrix, so that one tensor map describes them all.
        heights = (ceil_div(self._bytes_of(n).num_bytes, self._pitch) for n in shards.rows)
        self._outbox_rows = [0, *itertools.accumulate(heights)]
        self._outbox = builder.matrix(self._outbox_rows[-1] * fp8_wire, self._pitch, Type.E4M3)

    def _layout(self, rows: int) -> Operand:
        """A packet of that many rows, at offset 0."""
        cols = self.partials.cols
        if not self.fp8_wire:
            return Operand(View.dense(SCRATCH, rows, cols, self.partials.type))
        grid = scale_grid(SCRATCH, rows * self._pitch, "1x128", rows, cols)
        return Operand(View(SCRATCH, 0, rows, cols, Type.E4M3, self._pitch), Scales("1x128", grid))

    def _bytes_of(self, rows: int) -> View:
        """The same packet as what one copy moves."""
        data, scales = self._layout(rows)
        if not (scales and data.num_bytes):
            return data
        return View.dense(SCRATCH, 1, scales.grid.offset + scales.grid.span_bytes, Type.E4M3)

    def _packet(self, owner: int, slots: View, slot: int) -> Operand:
        data, scales = self._layout(self.shards.rows[owner])
        scales = scales and scales._replace(grid=in_slot(scales.grid, slots, slot))
        return Operand(in_slot(data, slots, slot), scales)

    def partial(self, owner: int) -> View:
        return self.partials.take_rows(*self.shards.span(owner))

    def outgoing(self, owner: int) -> Operand:
        """Where a peer's packet must be before it is sent."""
        if not self.fp8_wire:
            return Operand(self.partial(owner))
        return self._packet(owner, self._outbox, self._outbox_rows[owner])

    def send(self, distance: int) -> None:
        """Queues a packet on SEND, which must already wait for it to be complete."""
        topology, rows = self.builder.topology, self.shards.rows
        peer = topology.receiver(distance)
        self._sent.append(distance)
        theirs, mine = self._bytes_of(rows[peer]), self._bytes_of(rows[topology.rank])
        self.sender.send(
            distance,
            source=theirs._replace(offset=self.outgoing(peer).data.offset),
            target=in_slot(theirs, self._inbox, topology.rank),
            incoming=in_slot(mine, self._inbox, topology.sender(distance)),
        )

    def send_after(self, stream: int, distances: Sequence[int]) -> None:
        """Sends the partial sums that a stream has computed."""
        builder = self.builder
        jobs = tuple(
            CastJob(Operand(self.partial(peer)), Target(self.outgoing(peer)))
            for peer in map(builder.topology.receiver, distances)
            if self.fp8_wire and self.partial(peer).num_bytes
        )
        if jobs:
            builder.add(Cast(stream, jobs, power_of_two=False))
        if distances:
            builder.follow(SEND, stream)
        for distance in distances:
            self.send(distance)

    def reduce(self, bias: View | None, out: View, addend: View | None = None) -> None:
        """Adds ``addend`` and this rank's partial sums, then its peers' as they arrive.

        The bias has the partial sums' type. With an addend, ``out`` may have another.
        """
        builder, topology = self.builder, self.builder.topology
        if addend and (self.stored or topology.world == MAX_RANKS):  # No room for another part.
            with staging.added_to(builder, addend, out, self.partials.type) as total:
                self.reduce(bias, total)
            return
        if self.stored:
            operands, rows = (Operand(self.partials), Operand(out)), self.shards.rows
            builder.small_collective(Pattern.SCATTER, *operands, bias, rows, self.sender.channel)
            return
        senders = map(topology.sender, self._sent)
        packets = {sender: self._packet(topology.rank, self._inbox, sender) for sender in senders}
        own = Operand(self.partial(topology.rank))
        if addend:
            addend = staging.for_gemm(builder, addend, out.rows, out.cols, addend.type)
            bias = bias and staging.for_gemm(builder, bias, 1, out.cols, out.type)
        self.sender.add_up({topology.rank: own, **packets}, bias, out, addend)
