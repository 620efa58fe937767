"""A GEMM and the all-reduce of its product. Every rank gets the same bits."""

from __future__ import annotations

from collections.abc import Callable

from .builder import Builder
from .gemm_scatter import gemm_scatter
from .memory import Operand, View
from .senders import Sender, in_slot, new_sender
from .shards import Shards
from .steps import MAIN, Choice, Flag, Product, Reduce
from .topology import Options

#: Up to this many bytes sent by one rank, an all-reduce is one-shot.
ONE_SHOT_BYTES = 2 << 20


def gemm_all_reduce(
    builder: Builder,
    x: Operand,
    product: Product,
    options: Options,
    meanwhile: Callable[[int], None] = lambda phase: None,
) -> None:
    """``meanwhile(0)`` and ``meanwhile(1)`` may queue other work beside the two phases' sends."""
    out, world = product.out, builder.topology.world
    small = out.rows < world or out.num_bytes * world <= ONE_SHOT_BYTES
    emit = _one_shot if options.method == "auto" and small and not options.fp8_wire else _two_shot
    emit(builder, x, product, options, meanwhile)


def _one_shot(
    builder: Builder,
    x: Operand,
    product: Product,
    options: Options,
    meanwhile: Callable[[int], None],
) -> None:
    """Every rank stores its whole product on every peer, and all add them in rank order."""
    builder.choices.append(Choice("all-reduce: one-shot"))
    topology, (weight, bias, out) = builder.topology, product
    partial = builder.matrix(out.rows, out.cols, out.type)
    builder.gemm(MAIN, x, Product(weight, None, partial), options.fast_accum)
    sender = new_sender(builder)
    parts = share_for_sum(sender, partial, topology.world)
    sender.open("kernel", announce=True)
    meanwhile(0)
    meanwhile(1)
    waits: list[Flag | None] = [None] * topology.world
    for distance in range(1, topology.world):
        waits[topology.sender(distance)] = sender.flag(distance)
    builder.add(Reduce(MAIN, parts, tuple(waits), bias, out))


def _two_shot(
    builder: Builder,
    x: Operand,
    product: Product,
    options: Options,
    meanwhile: Callable[[int], None],
) -> None:
    """A reduce-scatter, and an all-gather of the sums."""
    topology, (weight, bias, out) = builder.topology, product
    shards = Shards.cut(out.rows, topology.world)
    scatter = gemm_scatter(builder, shards, x, weight, out.type, options)
    meanwhile(0)
    spans = [shards.span(rank) for rank in range(topology.world)]
    own = out.take_rows(*spans[topology.rank])
    scatter.reduce(bias, own)
    sender = new_sender(builder)
    inbox = sender.inbox(out.rows, out.cols, out.type)
    sender.open("stream")
    sender.broadcast(own, [inbox.take_rows(*span) for span in spans])
    meanwhile(1)
    for distance in range(1, topology.world):
        sender.wait(MAIN, [distance])
        span = spans[topology.sender(distance)]
        builder.copy(MAIN, inbox.take_rows(*span), out.take_rows(*span))


def share_for_sum(sender: Sender, source: View, world: int) -> tuple[Operand, ...]:
    """Shares a small dense matrix, and returns where each rank's arrives, in rank order."""
    layout = View.dense(source.region, source.rows, source.cols, source.type)
    slots = sender.slots(layout.num_bytes)
    sender.share(source, [layout] * world, slots)
    return tuple(Operand(in_slot(layout, slots, rank)) for rank in range(world))
