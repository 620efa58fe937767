"""GEMMs whose partial sums are added across ranks: reduce-scatter and all-reduce."""

from __future__ import annotations

from collections.abc import Callable

from . import costs, methods
from .builder import ALIGNMENT_BYTES, Builder, in_slot
from .memory import SCRATCH, Operand, Scales, Type, View, ceil_div, round_up, scale_grid
from .steps import (
    MAIN,
    SEND,
    Cast,
    Exchange,
    Flag,
    Fused,
    Place,
    Product,
    Push,
    Reduce,
    Signal,
    Target,
    Wait,
)
from .topology import Options

#: Up to this many bytes sent by one rank, an all-reduce takes one step instead of two.
ONE_STEP_BYTES = 2 << 20


class Scatter:
    """Multiplies, and sends each peer its rows of the product: to rank r - s at step s.

    Rank j owns rows ``j * rows`` onwards; if the rows do not divide, the last ranks own fewer.
    """

    def __init__(
        self, builder: Builder, x: Operand, weight: Operand, type: Type, options: Options
    ) -> None:
        self._builder, self._topology = builder, builder.topology
        self._x, self._weight, self._options = x, weight, options
        world, cols = self._topology.world, weight.data.rows
        self.rows = rows = ceil_div(x.data.rows, world)
        self._partials = builder.matrix(world * rows, cols, type)
        # A packet is one shard as it travels: the partial sums, or FP8 followed by its scales.
        self._packet = Operand(View.dense(SCRATCH, rows, cols, type))
        packet_bytes = self._packet.data.num_bytes
        if options.fp8_wire:
            data = View(SCRATCH, 0, rows, cols, Type.E4M3, round_up(cols, 16))
            start = round_up(data.span_bytes, ALIGNMENT_BYTES)
            grid = scale_grid(SCRATCH, start, "1x128", rows, cols)
            self._packet = Operand(data, Scales("1x128", grid))
            packet_bytes = start + grid.span_bytes
        self._packet_bytes = View.dense(SCRATCH, 1, packet_bytes, Type.E4M3)
        self._inbox = builder.slots(self._packet_bytes)
        self._outbox = builder.matrix(world, self._inbox.cols * options.fp8_wire, Type.FP32)
        self._channel = 0

    def rows_of(self, rank: int, count: int = 1) -> tuple[int, int]:
        """The first row and the number of rows that those ranks own."""
        total = self._x.data.rows
        start = min(rank * self.rows, total)
        return start, min(count * self.rows, total - start)

    def send(self, channel: int = 0) -> None:
        """Queues the GEMMs and the sends."""
        builder, topology, options = self._builder, self._topology, self._options
        world, x = topology.world, self._x
        self._channel = channel
        problem = costs.Problem(
            topology, self.rows, (self._partials.cols,), x.data.cols,
            costs.accumulation(x, options.fast_accum), self._packet_bytes.cols,
        )  # fmt: skip
        product = Product(self._weight, None, self._partials)
        obstacle = methods.fused_obstacle(topology, x, [product])
        estimates = costs.scatter_estimates(problem, options.fp8_wire)
        if topology.one_queue and not obstacle:
            # Each signal may then hold up the GEMMs queued behind it, so that nothing overlaps.
            del estimates["split"]
        method = options.method
        if method == "auto" and (not topology.hopper or topology.route == "collective"):
            method = "split"
        empty = not (x.data.num_bytes and self._partials.num_bytes)
        method = methods.resolve(method, obstacle, empty, estimates)
        builder.begin()
        if method == "fused":
            self._send_fused(problem, product)
        elif method == "sequential":
            builder.choices.append("reduce-scatter: sequential")
            self._multiply(MAIN, 0, world)
            self._send_after(MAIN, range(1, world))
        else:
            chunks: tuple[int, ...] = (1,) * world
            if method == "split":
                chunks = costs.scatter_chunks(problem, topology.rank)[1]
            builder.choices.append(f"reduce-scatter: {method}, chunks {chunks}")
            self._send_chunks(chunks, costs.scatter_lanes(chunks) if method == "split" else world)

    def _multiply(self, stream: int, first: int, count: int) -> None:
        span = self.rows_of(first, count)
        product = Product(self._weight, None, self._partials.take_rows(*span))
        self._builder.gemm(stream, self._x.take_rows(*span), product, self._options.fast_accum)

    def _send_chunks(self, chunks: tuple[int, ...], num_lanes: int) -> None:
        builder, topology = self._builder, self._topology
        lanes = builder.lanes[:num_lanes]
        for lane in lanes:
            builder.follow(lane, MAIN)
        for index, positions in enumerate(costs.spans(chunks)):
            lane = lanes[index % len(lanes)]
            self._multiply(lane, topology.receiver(positions.stop), len(positions))
            distances = range(positions.start + 1, min(positions.stop + 1, topology.world))
            self._send_after(lane, distances)
        builder.join(lanes)

    def _send_after(self, stream: int, distances: range) -> None:
        for peer in map(self._topology.receiver, distances):
            if self._options.fp8_wire and self._partial(peer).num_bytes:
                target = Target(self._packet_in(self._outbox, peer, peer))
                self._builder.add(Cast(stream, Operand(self._partial(peer)), target, None, False))
        if distances:
            self._builder.follow(SEND, stream)
        for distance in distances:
            self._send_one(distance)

    def _send_fused(self, problem: costs.Problem, product: Product) -> None:
        builder, topology, options = self._builder, self._topology, self._options
        world = topology.world
        tiling = costs.scatter_tiling(problem, options.fp8_wire)[1]
        builder.choices.append(
            f"reduce-scatter: fused, tile 128x{tiling.width}, bands {tiling.bands}"
        )
        order = tuple(map(topology.receiver, range(1, world + 1)))
        done = tuple(Flag(Place.LOCAL, 1, peer) for peer in order[:-1])
        builder.follow(SEND, MAIN)
        step = Fused(
            MAIN, self._x, (product,), self.rows, self.rows, order, (None,) * world, (*done, None),
            tiling, options.fast_accum,
            wire=self._packet_in(self._outbox, 0, 0) if options.fp8_wire else None,
            wire_stride=self._outbox.cols * 4,
        )  # fmt: skip
        builder.add(step)
        for positions in costs.spans(costs.wait_groups(problem, tiling)):
            builder.add(Wait(SEND, done[positions.start : positions.stop]))
            for position in positions:
                self._send_one(position + 1)

    def _partial(self, owner: int) -> View:
        return self._partials.take_rows(*self.rows_of(owner))

    def _packet_in(self, slots: View, slot: int, owner: int) -> Operand:
        data, scales = self._packet
        if scales:
            scales = scales._replace(grid=in_slot(scales.grid, slots, slot))
        return Operand(in_slot(data, slots, slot), scales).take_rows(0, self.rows_of(owner)[1])

    def _bytes_in(self, slots: View, slot: int, owner: int) -> View:
        if self._options.fp8_wire and self._partial(owner).num_bytes:
            return in_slot(self._packet_bytes, slots, slot)
        return self._packet_in(slots, slot, owner).data

    def _send_one(self, distance: int) -> None:
        topology = self._topology
        peer, rank = topology.receiver(distance), topology.rank
        source = self._partial(peer)
        if self._options.fp8_wire:
            source = self._bytes_in(self._outbox, peer, peer)
        if topology.route == "collective":
            target = self._bytes_in(self._inbox, topology.sender(distance), rank)
            self._builder.add(Exchange(SEND, distance, source, target))
            return
        if source.num_bytes:
            self._builder.add(Push(SEND, peer, source, self._bytes_in(self._inbox, rank, peer)))
        self._builder.add(Signal(SEND, peer, Flag(Place.POLLED, self._channel, rank)))

    def reduce(self, bias: View | None, out: View) -> None:
        """Adds this rank's partial sums, then its peers' as they arrive."""
        topology = self._topology
        senders = [topology.sender(distance) for distance in range(1, topology.world)]
        parts = [self._packet_in(self._inbox, sender, topology.rank) for sender in senders]
        waits = [_arrival(self._builder, self._channel, sender) for sender in senders]
        if topology.route == "collective":
            self._builder.join([SEND])
        own = Operand(self._partial(topology.rank))
        self._builder.add(Reduce(MAIN, (own, *parts), (None, *waits), bias, out))


def _arrival(builder: Builder, channel: int, sender: int) -> Flag | None:
    if builder.topology.route == "collective" or sender == builder.topology.rank:
        return None
    return Flag(Place.POLLED, channel, sender)


def _nothing(phase: int) -> None:
    """No work to overlap."""


def gemm_all_reduce(
    builder: Builder,
    x: Operand,
    product: Product,
    options: Options,
    meanwhile: Callable[[int], None] = _nothing,
) -> None:
    """Every rank gets the same bits. ``meanwhile(0)`` and ``(1)`` queue work beside the sends."""
    topology = builder.topology
    weight, bias, out = product
    few_rows = out.rows < topology.world or out.num_bytes * topology.world <= ONE_STEP_BYTES
    if options.method == "auto" and few_rows and not options.fp8_wire:
        _all_reduce_in_one_step(builder, x, product, options, meanwhile)
        return
    scatter = Scatter(builder, x, weight, out.type, options)
    scatter.send()
    meanwhile(0)
    sums = builder.matrix(out.rows, out.cols, out.type, builder.inbound)
    own = scatter.rows_of(topology.rank)
    collective = topology.route == "collective"
    total = (sums if collective else out).take_rows(*own)
    scatter.reduce(bias, total)
    builder.follow(SEND, MAIN)
    for distance in range(1, topology.world):
        peer = topology.receiver(distance)
        if collective:
            theirs = sums.take_rows(*scatter.rows_of(topology.sender(distance)))
            builder.add(Exchange(SEND, distance, total, theirs))
            continue
        if total.num_bytes:
            builder.add(Push(SEND, peer, total, sums.take_rows(*own)))
        builder.add(Signal(SEND, peer, Flag(Place.STREAMED, 1, topology.rank)))
    meanwhile(1)
    if collective:
        builder.join([SEND])
        builder.copy(MAIN, sums, out)
        return
    for sender in map(topology.sender, range(1, topology.world)):
        builder.add(Wait(MAIN, (Flag(Place.STREAMED, 1, sender),)))
        span = scatter.rows_of(sender)
        builder.copy(MAIN, sums.take_rows(*span), out.take_rows(*span))


def _all_reduce_in_one_step(
    builder: Builder,
    x: Operand,
    product: Product,
    options: Options,
    meanwhile: Callable[[int], None],
) -> None:
    """Every rank stores its whole product on every peer, and all add them in rank order."""
    builder.choices.append("all-reduce: one step")
    weight, bias, out = product
    ranks = range(builder.topology.world)
    partial = builder.matrix(out.rows, out.cols, out.type)
    builder.gemm(MAIN, x, Product(weight, None, partial), options.fast_accum)
    layout = partial._replace(offset=0)
    slots = builder.slots(layout)
    builder.begin([(partial, layout, slots)], announce=True)
    meanwhile(0)
    meanwhile(1)
    builder.join([SEND])
    parts = tuple(Operand(in_slot(layout, slots, rank)) for rank in ranks)
    builder.add(Reduce(MAIN, parts, tuple(_arrival(builder, 0, r) for r in ranks), bias, out))
