"""All-gather, and the GEMMs that consume it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from . import costs, methods
from .builder import Builder, in_slot
from .memory import HEAP, SCRATCH, Operand, Scales, Type, View, scale_grid
from .steps import (
    MAIN,
    PULL,
    SEND,
    Await,
    Exchange,
    Flag,
    Fused,
    Place,
    Poll,
    Product,
    Push,
    Signal,
    Wait,
)
from .topology import Options

#: Who waits for the shards: streams; small kernels, on the main stream; or a kernel on all SMs.
Waiter = Literal["stream", "poll", "fused"]


class Gather:
    """Brings every rank's shard, with its own scales, into ``whole``.

    The shard of rank r + s arrives at step s. Shards are sent from where the caller has them.
    """

    def __init__(self, builder: Builder, like: Operand) -> None:
        self._builder = builder
        self._topology = topology = builder.topology
        self.rows = like.data.rows
        shape = (topology.world * self.rows, like.data.cols, like.data.type)
        staged = topology.route == "staged"
        self._landing = builder.matrix(*shape, builder.inbound)
        data = builder.matrix(*shape) if staged else self._landing
        self._layout = scale_grid(SCRATCH, 0, like.scaling or "tensor", self.rows, like.data.cols)
        self._landed_scales = self.scale_slots = builder.slots(self._layout)
        if staged:
            slots = self.scale_slots
            self.scale_slots = builder.matrix(slots.rows, slots.cols, slots.type)
        scales = None
        if like.scaling:
            grid = in_slot(self._layout, self.scale_slots, 0)
            scales = Scales(like.scaling, grid, self.rows, self.scale_slots.cols)
        self.whole = Operand(data, scales)
        self._shard = like
        self._place = Place.STREAMED
        self._events: dict[int, int] = {}

    def shards(self, first: int, count: int = 1) -> Operand:
        return self.whole.take_rows(first * self.rows, count * self.rows)

    def send(
        self,
        shard: Operand,
        *,
        waiter: Waiter = "poll",
        at_once: bool = False,
        shared: Sequence[tuple[View, View, View]] = (),
    ) -> None:
        """Opens the call and queues all sends."""
        builder, topology = self._builder, self._topology
        self._shard = shard
        if shard.scales:
            shared = [*shared, (shard.scales.grid, self._layout, self._landed_scales)]
        builder.begin(shared)
        slot = self._landed(topology.rank)
        if topology.route == "collective":
            builder.copy(MAIN, shard.data, slot)
            self._exchange(slot, at_once)
            return
        source = shard.data
        if waiter == "poll" and topology.polls:
            self._place = Place.POLLED
        elif waiter == "fused" and topology.route == "direct":
            self._place = Place.POLLED
            if source.row_stride != source.cols:
                # The driver may need SMs for a strided copy, and the waiting kernel holds them.
                builder.copy(MAIN, source, slot)
                source, self._shard = slot, shard._replace(data=slot)
        builder.follow(SEND, MAIN)
        if topology.route == "staged":
            builder.follow(PULL, MAIN)
        for distance in range(1, topology.world):
            peer = topology.receiver(distance)
            if slot.num_bytes:
                builder.add(Push(SEND, peer, source, slot))
            builder.add(Signal(SEND, peer, Flag(self._place, 0, topology.rank)))

    def _exchange(self, slot: View, at_once: bool) -> None:
        builder, topology = self._builder, self._topology
        builder.follow(SEND, MAIN)
        if at_once and slot.num_bytes:
            builder.add(Exchange(SEND, 0, slot, self._landing))
        for distance in range(1, topology.world):
            if not at_once and slot.num_bytes:
                builder.add(Exchange(SEND, distance, slot, self._landed(topology.sender(distance))))
            self._events[distance] = builder.record(SEND)

    def _landed(self, rank: int) -> View:
        return self._landing.take_rows(rank * self.rows, self.rows)

    def _flag(self, distance: int) -> Flag:
        return Flag(self._place, 0, self._topology.sender(distance))

    def _pull(self, distance: int) -> None:
        sender = self._topology.sender(distance)
        self._builder.add(Wait(PULL, (self._flag(distance),)))
        self._builder.copy(PULL, self._landed(sender), self.shards(sender).data)
        self._copy_scales(PULL, sender)

    def _copy_scales(self, stream: int, rank: int) -> None:
        if self.whole.scales:
            source, target = (
                slots.take_rows(rank, 1).take_cols(0, self._layout.rows * self._layout.cols)
                for slots in (self._landed_scales, self.scale_slots)
            )
            self._builder.copy(stream, source, target)

    def wait(self, stream: int, distances: range) -> None:
        """Holds a stream until the shards of those steps are in ``whole``. Only MAIN may poll."""
        if not distances:
            return
        if self._topology.route == "direct":
            kind = Poll if self._place == Place.POLLED else Wait
            self._builder.add(kind(stream, tuple(map(self._flag, distances))))
        elif self._topology.route == "staged":
            for distance in distances:
                self._pull(distance)
            self._builder.follow(stream, PULL)
        else:
            self._builder.add(Await(stream, self._events[distances[-1]]))

    def kernel_flag(self, distance: int) -> Flag:
        """The flag on which a kernel can wait for the shard of a step."""
        if self._topology.route == "direct":
            return self._flag(distance)
        flag = Flag(Place.LOCAL, 0, self._topology.sender(distance))
        self._pull(distance)
        self._builder.add(Signal(PULL, self._topology.rank, flag))
        return flag

    def place_own(self) -> None:
        """Puts this rank's shard into ``whole`` too."""
        rank = self._topology.rank
        if self._topology.route != "collective":
            self._builder.copy(MAIN, self._shard.data, self.shards(rank).data)
        self._copy_scales(MAIN, rank)

    def complete(self) -> Operand:
        """Makes all of ``whole`` readable on the main stream."""
        self.place_own()
        self.wait(MAIN, range(1, self._topology.world))
        return self.whole


def _with_row_scales(
    builder: Builder, gather: Gather, shard: Operand, products: Sequence[Product]
) -> tuple[Operand, list[Product]] | None:
    """The operands with tensor scales spread over their rows, as a GEMM of several shards needs.

    Begin spreads them. Left to each GEMM, a kernel would come between it and the GEMM before.
    """
    topology, whole = builder.topology, gather.whole.data
    if not shard.scales or shard.scaling != "tensor":
        return None
    if topology.route != "direct" or len(products) != 1:
        return None
    row_scales = builder.matrix(whole.rows, 1, Type.FP32, HEAP)
    builder.spread(
        shard.scales.grid, row_scales.take_rows(topology.rank * gather.rows, gather.rows)
    )
    weight = products[0].weight
    if weight.scales and weight.scaling == "tensor":
        scales = builder.scales("row", weight.data.rows, weight.data.cols)
        builder.spread(weight.scales.grid, scales.grid)
        weight = weight._replace(scales=scales)
    return Operand(whole, Scales("row", row_scales)), [products[0]._replace(weight=weight)]


def gather_gemm(
    builder: Builder,
    gather: Gather,
    shard: Operand,
    products: Sequence[Product],
    options: Options,
    *,
    segment_rows: int | None = None,
    keep_whole: bool = False,
    shared: Sequence[tuple[View, View, View]] = (),
) -> bool:
    """Gathers ``shard`` and multiplies it with each product's weight.

    The outputs hold the shards one after another, unless the result is True: then they interleave
    them in segments of ``segment_rows``. ``keep_whole`` leaves ``gather.whole`` readable.
    """
    topology, rows = builder.topology, gather.rows
    world = topology.world
    widths = tuple(product.out.cols for product in products)
    mode = costs.accumulation(shard, options.fast_accum)
    problem = costs.Problem(topology, rows, widths, shard.data.cols, mode, shard.data.num_bytes)
    # Only cuBLASLt's row scales let one GEMM span shards whose tensor scales differ.
    can_merge = topology.hopper or shard.scaling != "tensor"
    obstacle = methods.fused_obstacle(topology, shard, products)
    if topology.route == "collective":
        obstacle = "its kernel would hold the SMs that the collective transport's NCCL needs"
    estimates = costs.gather_estimates(problem)
    if topology.one_queue:
        # The kernel may then start only after this rank's last signal, and so overlap nothing.
        del estimates["fused"]
    empty = not (shard.data.num_bytes and widths and all(widths))
    automatic_split = options.method == "auto" and not topology.hopper
    method = methods.resolve(
        "split" if automatic_split else options.method, obstacle, empty, estimates
    )
    merged = None
    # All ranks must decide this alike, so not by their own chunks.
    spans = method == "split" and max(costs.gather_chunks(problem, problem.typical_wrap)[1]) > 1
    if can_merge and world > 1 and not empty and (spans or method == "sequential"):
        merged = _with_row_scales(builder, gather, shard, products)
    # A polling kernel beside a GEMM would keep an SM from it, so polled GEMMs have one lane.
    one_lane = method == "sequential" or (method == "split" and problem.split_polls)
    waiter: Waiter = "fused" if method == "fused" else "poll" if one_lane else "stream"
    gather.send(shard, waiter=waiter, at_once=method == "sequential", shared=shared)

    def multiply(stream: int, x: Operand, first: int) -> None:
        wanted = products
        if merged and x.data.rows > rows:
            x, wanted = merged[0].take_rows(first * rows, x.data.rows), merged[1]
        for weight, bias, out in wanted:
            part = Product(weight, bias, out.take_rows(first * rows, x.data.rows))
            builder.gemm(stream, x, part, options.fast_accum)

    if method == "sequential":
        builder.choices.append("all-gather: sequential")
        gather.complete()
        for first in [0] if can_merge else range(world):
            multiply(MAIN, gather.shards(first, world if can_merge else 1), first)
        return False

    interleaved = False
    if method == "fused":
        tiling = costs.gather_tiling(problem)[1]
        builder.choices.append(f"all-gather: fused, tile 128x{tiling.width}, bands {tiling.bands}")
        # Each warp stores 16 rows at once, which must not straddle two segments.
        segment = segment_rows if segment_rows and segment_rows % 16 == 0 else rows
        interleaved = segment < rows
        order = tuple(map(topology.sender, range(world)))
        waits = (None, *map(gather.kernel_flag, range(1, world)))
        step = Fused(
            MAIN, gather.whole, tuple(products), rows, segment, order, waits, (None,) * world,
            tiling, options.fast_accum, own=shard,
        )  # fmt: skip
        builder.add(step)
    else:
        chunks: tuple[int, ...] = (1,) * world
        if method == "split" and can_merge:
            chunks = costs.gather_chunks(problem, world - topology.rank)[1]
        builder.choices.append(f"all-gather: {method}, chunks {chunks}")
        lanes = builder.lanes[: 1 if one_lane else len(chunks)]
        for lane in lanes:
            builder.follow(lane, MAIN)
        multiply(MAIN, shard, topology.rank)
        for index, distances in enumerate(costs.spans(chunks)[1:], start=1):
            lane, first = lanes[index % len(lanes)], topology.sender(distances[0])
            gather.wait(lane, distances)
            multiply(lane, gather.shards(first, len(distances)), first)
        builder.join(lanes)
    if keep_whole:
        gather.place_own()
    return interleaved
