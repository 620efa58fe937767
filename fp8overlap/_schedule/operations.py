"""The planners of the public operations."""

from __future__ import annotations

from collections.abc import Sequence

from . import casts, staging
from .builder import Builder
from .gather import Gather
from .gather_gemm import gather_gemm
from .gemm_scatter import gemm_scatter
from .memory import Operand, Segments, View
from .shards import Shards
from .steps import MAIN, Move, Product
from .topology import Options


def quantize(builder: Builder, source: View, result: Operand, given: bool) -> None:
    if given:
        casts.quantize_static(builder, Operand(source), result)
    else:
        casts.quantize(builder, [casts.Part(Operand(source), result)], power_of_two=False)


def all_gather_gemm(
    builder: Builder,
    shards: Shards,
    own: Operand,
    products: Sequence[Product],
    options: Options,
    gathered: Operand | None = None,
) -> None:
    """``gathered`` receives the shards in sequence order, with scales for each of their rows."""
    gather = Gather(builder, shards, own.data.cols, own.data.type, own.scaling)
    gather_gemm(gather, own, products, options)
    if gathered is None:
        return
    data, scales = gathered
    moves = []
    for rank in range(builder.topology.world):
        shard = gather.own if rank == builder.topology.rank else gather.shard(rank)
        moves.append(Move(Segments(shard.data), shards.in_sequence_order(data, rank)))
        if scales:
            by_row = Segments(gather.scales_by_row(rank))
            moves.append(Move(by_row, shards.in_sequence_order(scales.grid, rank)))
    builder.repack(MAIN, moves)


def gemm_reduce_scatter(
    builder: Builder, shards: Shards, x: Operand, product: Product, options: Options
) -> None:
    """``x`` is in sequence order."""
    data, scales = x
    if scales and scales.scaling != "tensor":
        scales = scales._replace(grid=staging.in_shard_order(builder, scales.grid, shards))
    x = Operand(staging.in_shard_order(builder, data, shards), scales)
    scatter = gemm_scatter(builder, shards, x, product.weight, product.out.type, options)
    scatter.reduce(product.bias, product.out)
