"""A GEMM and the all-reduce of its product. Every rank gets the same bits."""

from __future__ import annotations

from collections.abc import Callable

from . import costs
from .builder import Builder
from .gemm_scatter import gemm_scatter
from .memory import Operand, View, ceil_div
from .senders import Sender, in_slot, new_sender
from .shards import Shards
from .steps import MAIN, Choice, Pattern, Product
from .topology import Options


def gemm_all_reduce(
    builder: Builder,
    x: Operand,
    product: Product,
    options: Options,
    meanwhile: Callable[[int], None] = lambda phase: None,
) -> None:
    """``meanwhile(0)`` and ``meanwhile(1)`` may queue other work beside the two phases' sends."""
    topology, num_bytes = builder.topology, product.out.num_bytes
    emit = _two_shot
    if options.method == "auto" and not options.fp8_wire:
        if costs.is_small(topology, ceil_div(num_bytes, topology.world)):
            emit = _small
        elif costs.is_one_shot(topology, num_bytes):
            emit = _one_shot
    emit(builder, x, product, options, meanwhile)


def _small(
    builder: Builder,
    x: Operand,
    product: Product,
    options: Options,
    meanwhile: Callable[[int], None],
) -> None:
    """A small collective, in place."""
    weight, bias, out = product
    builder.gemm(MAIN, x, Product(weight, None, out), options.fast_accum)
    meanwhile(0)
    meanwhile(1)
    sum_by_stores(builder, out, bias)


def sum_by_stores(builder: Builder, out: View, bias: View | None = None) -> None:
    """Replaces a small matrix by the sum of every rank's."""
    one_shot = costs.is_one_shot(builder.topology, out.num_bytes)
    builder.choices.append(Choice(f"all-reduce: {'one' if one_shot else 'two'}-shot stores"))
    channels = [builder.channel() for _ in range(1 if one_shot else 2)]
    pattern = Pattern.ONE_SHOT if one_shot else Pattern.TWO_SHOT
    builder.small_collective(pattern, Operand(out), Operand(out), bias, (), channels[0])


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
    sender.add_up(dict(enumerate(parts)), bias, out)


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
    scatter.reduce(bias, out.take_rows(*shards.span(topology.rank)))
    gather_sums(builder, shards, out, lambda: meanwhile(1))


def gather_sums(
    builder: Builder, shards: Shards, out: View, meanwhile: Callable[[], None] = lambda: None
) -> None:
    """Each rank has its own shard of ``out``, and gets the others."""
    topology = builder.topology
    spans = [shards.span(rank) for rank in range(topology.world)]
    own = out.take_rows(*spans[topology.rank])
    sender = new_sender(builder)
    inbox = sender.inbox(out.rows, out.cols, out.type)
    sender.open("stream")
    sender.broadcast(own, [inbox.take_rows(*span) for span in spans])
    meanwhile()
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
