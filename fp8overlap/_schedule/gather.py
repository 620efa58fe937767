"""The all-gather: every rank's shard, with its own scales, arrives in one matrix."""

from __future__ import annotations

from . import costs
from .builder import Builder
from .memory import EVERY, SCRATCH, Operand, Scales, Segments, Type, View, scale_grid
from .senders import Waiter, in_slot, new_sender
from .shards import Shards
from .steps import MAIN, Move, Pattern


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
        #: Scales for each row of ``data``, once they have been joined.
        self._joined: Scales | None = None
        self._stored = False
        #: The scales that a small collective has brought, in place of those in the slots.
        self._stored_scales: View | None = None
        self.own = self.shard(builder.topology.rank)

    def shard(self, rank: int) -> Operand:
        """Where a rank's shard is once it has arrived."""
        data = self.data.take_rows(*self.shards.span(rank))
        if self.scaling is None:
            return Operand(data)
        return Operand(data, Scales(self.scaling, self._scales_of(rank)))

    def _scales_of(self, rank: int) -> View:
        if grid := self._stored_scales:
            return grid.take_rows(self.shards.span(rank)[0], self._layouts[rank].rows)
        return in_slot(self._layouts[rank], self._scale_slots, rank)

    @property
    def scale_bytes(self) -> int:
        """What ``store`` sends beside the largest shard's data."""
        per_row = self._layouts[0].cols if self.scaling else 0
        return max(self.shards.rows) * per_row * Type.FP32.size

    @property
    def can_store(self) -> bool:
        shard_bytes = self.data.take_rows(0, max(self.shards.rows)).num_bytes
        is_small = costs.is_small(self.builder.topology, shard_bytes + self.scale_bytes)
        return shard_bytes > 0 and is_small

    @property
    def tensor_scales(self) -> View:
        """With tensor scaling, a column that has each rank's scale at least once."""
        return self._stored_scales or self._scale_slots.take_cols(0, 1)

    def send(
        self,
        own: Operand,
        waiter: Waiter,
        *,
        at_once: bool = False,
        late: bool = False,
        spans: bool = False,
    ) -> None:
        """Sends this rank's shard with copies.

        Args:
            at_once, late: as for ``Sender.broadcast``.
            spans: GEMMs will span several shards. All ranks must say the same.
        """
        builder, sender, rank = self.builder, self.sender, self.builder.topology.rank
        if own.scales:
            sender.share(own.scales.grid, self._layouts, self._scale_inbox)
        if own.scales and spans and self.scaling != "1x128" and sender.takes_stores:
            # The scales arrive as one column, so no kernel has to join them between two GEMMs.
            self._joined = Scales("row", sender.inbox(self.shards.total, 1, Type.FP32))
            mine = self._joined.grid.take_rows(*self.shards.span(rank))
            builder.store(own.scales.grid.repeated(mine.rows), mine.on(EVERY))
        sender.open(waiter)
        source = own.data
        if waiter == "kernel" and source.row_stride != source.cols:
            # The driver may need SMs for a strided copy, and the waiting kernel holds them.
            builder.copy(MAIN, source, self.own.data)
            source = self.own.data
        parts = [self._inbox.take_rows(*self.shards.span(r)) for r in range(len(self.shards.rows))]
        self.own = own._replace(data=sender.broadcast(source, parts, at_once=at_once, late=late))

    def store(self, own: Operand) -> None:
        """The whole gather as a small collective. ``data`` then lies in scratch memory."""
        builder, (data, scales) = self.builder, own
        self.data, self._stored = builder.matrix(self.data.rows, data.cols, data.type), True
        if scales:
            scaling = "row" if scales.scaling == "tensor" else scales.scaling
            self._joined = builder.scales(scaling, self.data.rows, data.cols)
            self._stored_scales = self._joined.grid
            own = Operand(data, Scales(scaling, scales.grid.repeated(data.rows)))
        out, rows = Operand(self.data, self._joined), self.shards.rows
        builder.small_collective(Pattern.GATHER, own, out, None, rows, self.sender.channel)
        self.own = self.shard(builder.topology.rank)

    def place_own(self) -> None:
        """Puts this rank's shard into ``data`` too."""
        place = self.shard(self.builder.topology.rank).data
        self.builder.copy(MAIN, self.own.data, place)
        self.own = self.own._replace(data=place)

    def complete(self) -> None:
        """Makes all of ``data`` readable on the main stream."""
        if not self._stored:
            self.place_own()
            self.sender.wait(MAIN, range(1, self.builder.topology.world))

    def span(self, stream: int, first: int, count: int) -> Operand:
        """Consecutive shards that are in place, as one operand. Tensor scales become row scales."""
        start, rows = self.shards.span(first, count)
        data = self.data.take_rows(start, rows)
        if self.scaling is None or count == 1:
            return self.shard(first)._replace(data=data)
        if self._joined:
            return Operand(self.data, self._joined).take_rows(start, rows)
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
        return self._scales_of(rank).repeated(self.shards.rows[rank])
