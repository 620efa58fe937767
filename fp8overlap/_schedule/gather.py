"""The all-gather: every rank's shard, with its own scales, arrives in one matrix."""

from __future__ import annotations

from .builder import Builder
from .memory import EVERY, SCRATCH, Operand, Scales, Segments, Type, View, scale_grid
from .senders import Waiter, in_slot, new_sender
from .shards import Shards
from .steps import MAIN, Move


class Gather:
    """The shard of rank r + s arrives at distance s, in its rows of ``data``.

    A shard is sent from where the caller has it. It is copied into ``data`` only on request.
    """

    def __init__(
        self, builder: Builder, shards: Shards, cols: int, type: Type, scaling: str | None
    ) -> None:
        self.builder, self.shards, self.scaling = builder, shards, scaling
        self.sender = sender = new_sender(builder)
        self._inbox = sender.inbox(shards.total, cols, type)
        self.data = sender.readable(self._inbox)
        #: How each rank's scales lie in its slot.
        self._layouts = [scale_grid(SCRATCH, 0, scaling or "tensor", n, cols) for n in shards.rows]
        self._scale_inbox = sender.slots(max(layout.span_bytes for layout in self._layouts))
        self._scale_slots = sender.readable(self._scale_inbox)
        #: A scale for each row of ``data``, if the ranks store one there.
        self._row_scales: View | None = None
        self.own = self.shard(builder.topology.rank)

    def shard(self, rank: int) -> Operand:
        """Where a rank's shard is once it has arrived."""
        data = self.data.take_rows(*self.shards.span(rank))
        if self.scaling is None:
            return Operand(data)
        grid = in_slot(self._layouts[rank], self._scale_slots, rank)
        return Operand(data, Scales(self.scaling, grid))

    @property
    def tensor_scales(self) -> View:
        """With tensor scaling, the ranks' scales as a column."""
        return self._scale_slots.take_cols(0, 1)

    def send(
        self, own: Operand, waiter: Waiter, *, at_once: bool = False, spans: bool = False
    ) -> None:
        """Queues all sends of this rank's shard.

        Args:
            at_once: no shard will be read before all have arrived.
            spans: GEMMs will span several shards. All ranks must say the same.
        """
        builder, sender, rank = self.builder, self.sender, self.builder.topology.rank
        if own.scales:
            sender.share(own.scales.grid, self._layouts, self._scale_inbox)
        if own.scales and spans and self.scaling != "1x128" and sender.takes_stores:
            # The scales arrive as one column, so no kernel has to join them between two GEMMs.
            self._row_scales = sender.inbox(self.shards.total, 1, Type.FP32)
            mine = self._row_scales.take_rows(*self.shards.span(rank))
            builder.store(own.scales.grid.repeated(mine.rows), mine.on(EVERY))
        sender.open(waiter)
        source = own.data
        if waiter == "kernel" and source.row_stride != source.cols:
            # The driver may need SMs for a strided copy, and the waiting kernel holds them.
            builder.copy(MAIN, source, self.own.data)
            source = self.own.data
        parts = [self._inbox.take_rows(*self.shards.span(r)) for r in range(len(self.shards.rows))]
        self.own = own._replace(data=sender.broadcast(source, parts, at_once=at_once))

    def place_own(self) -> None:
        """Puts this rank's shard into ``data`` too."""
        place = self.shard(self.builder.topology.rank).data
        self.builder.copy(MAIN, self.own.data, place)
        self.own = self.own._replace(data=place)

    def complete(self) -> None:
        """Makes all of ``data`` readable on the main stream."""
        self.place_own()
        self.sender.wait(MAIN, range(1, self.builder.topology.world))

    def span(self, stream: int, first: int, count: int) -> Operand:
        """Consecutive shards that are in place, as one operand. Tensor scales become row scales."""
        start, rows = self.shards.span(first, count)
        data = self.data.take_rows(start, rows)
        if self.scaling is None or count == 1:
            return self.shard(first)._replace(data=data)
        if self._row_scales:
            return Operand(data, Scales("row", self._row_scales.take_rows(start, rows)))
        scaling = "row" if self.scaling == "tensor" else self.scaling
        joined = self.builder.scales(scaling, rows, data.cols)
        moves = []
        for rank in range(first, first + count):
            offset, size = self.shards.span(rank)
            pair = (self.scales_by_row(rank), joined.grid.take_rows(offset - start, size))
            moves.append(Move(*(Segments(grid.transposed()) for grid in pair)))  # Column-major.
        self.builder.repack(stream, moves)
        return Operand(data, joined)

    def scales_by_row(self, rank: int) -> View:
        """The scales of a rank's shard, with a row for each of its rows."""
        grid = in_slot(self._layouts[rank], self._scale_slots, rank)
        return grid.repeated(self.shards.rows[rank])
