"""The GEMMs of several weights on one input that needs no gather, as for q, k and v."""

from __future__ import annotations

from collections.abc import Sequence

from . import costs, few_tokens
from .builder import Builder
from .memory import BLOCK, Operand, Segments
from .steps import MAIN, Product, Shard, Tiling
from .strategy import fused_gemm, fused_obstacle
from .topology import Options


def multiply_each(
    builder: Builder, x: Operand, products: Sequence[Product], options: Options
) -> None:
    """One kernel takes all weights if the model finds that faster. Narrow ones leave SMs idle."""
    if few_tokens.multiply(builder, x, products):
        return
    topology, weights = builder.topology, [product.weight for product in products]
    ns = tuple(product.out.cols for product in products)
    mode = costs.accumulation(x, options.fast_accum)
    problem = costs.Problem(topology._replace(world=1), x.data.rows, ns, x.data.cols, mode, 0)
    # Up to one tile of tokens, the split-K kernel is the faster.
    may_join = len(ns) > 1 and problem.rows > BLOCK and options.method in ("auto", "fused")
    if may_join and not (problem.is_empty or fused_obstacle(topology, x, weights)):
        tile_n = min(costs.tiles(mode), key=lambda n: problem.fused_us(1, n))
        if problem.fused_us(1, tile_n) <= problem.gemm_us(1) + len(ns) * problem.ragged_us:
            whole = Shard(x, tuple(Segments(product.out) for product in products))
            builder.add(fused_gemm([whole], products, Tiling(tile_n, (1,)), options.fast_accum))
            return
    for product in products:
        builder.gemm(MAIN, x, product, options.fast_accum)
