"""Plans for so few tokens that each launch counts, as in a decoding step."""

from __future__ import annotations

from collections.abc import Sequence

from . import casts, staging
from .builder import Builder
from .layer import Layer
from .memory import BLOCK, Operand, Type, View, ceil_div
from .staging import padded
from .steps import FEW_TOKENS, MAIN, MAX_FUSED_WEIGHTS, NormCast, Product, SplitGemm

#: The longest row of a ``NormCast``.
_NORM_COLS = 16384
#: The most blocks that share a tile's K, and the fewest steps of 128 bytes that each should get.
_MAX_SPLITS, _LEAST_STEPS = 8, 8
#: What a GEMM fetches while the small kernel before it runs. More would slow that kernel down.
_PREFETCHED_BYTES = 2 << 20


def cast_norm(builder: Builder, layer: Layer, scaling: str | None) -> Operand | None:
    """The input of the layer's GEMM in that scaling, if one step can compute its norm and cast it.

    It also takes many tokens, if they are only ever needed as they lie.
    """
    norm = layer.norm
    if norm is None or layer.saved() or layer.input_scales or scaling == "tensor":
        return None
    rows, cols, type = norm.x.rows, norm.x.cols, norm.x.type
    is_worth_it = rows <= FEW_TOKENS or layer.casts_x_again
    if not (rows and is_worth_it and 0 < cols <= _NORM_COLS and type.size == 2):
        return None
    views = filter(None, (norm.x, norm.weight, norm.bias))
    if not all(staging.fits(builder, each, each.rows, padded(cols), type) for each in views):
        return None
    if scaling == "row":
        result = Operand(builder.matrix(rows, cols, Type.E4M3), casts.new_row_scales(builder, rows))
    elif scaling:
        result = builder.quantized(rows, cols, Type.E4M3, scaling)
    else:
        result = Operand(builder.matrix(rows, cols, layer.compute_type))
    builder.add(NormCast(MAIN, norm, layer.eps, result))
    return result


def multiply(
    builder: Builder, x: Operand, products: Sequence[Product], addend: View | None = None
) -> bool:
    """Runs several GEMMs, or one that adds to ``addend``, as one step, if it can."""
    out, (_, _, rows, cols, type, *_) = products[0].out, x.data
    if not (builder.topology.hopper and 0 < rows <= FEW_TOKENS and cols):
        return False
    if not (addend or 1 < len(products) <= MAX_FUSED_WEIGHTS):
        return False
    if addend and not staging.fits(builder, addend, rows, out.cols, out.type):
        return False
    widths = [product.out.cols for product in products]
    if not all(widths):
        return False
    tiling = _tiling(rows, widths, ceil_div(cols * type.size, BLOCK), builder.topology.num_sms)
    builder.add(SplitGemm(MAIN, x, tuple(products), addend, *tiling))
    return True


def multiply_onto(
    builder: Builder, addend: View | None, x: Operand, product: Product, fast_accum: bool
) -> None:
    """``staging.gemm_onto``, which for few tokens needs no copy of the addend."""
    if not multiply(builder, x, [product], addend):
        staging.gemm_onto(builder, addend, x, product, fast_accum)


def _tiling(rows: int, widths: Sequence[int], k_steps: int, num_sms: int) -> tuple[int, int, int]:
    """A tile's columns, the parts of K, and the steps to prefetch.

    Half of the SMs saturate the memory, and adding the parts takes time. So K is split only as far
    as each block still has an SM to itself. Wide tiles read the tokens less often.
    """
    tile_n = 128 if rows > 32 and sum(widths) >= 128 * num_sms else 64
    tiles = sum(ceil_div(width, tile_n) for width in widths)
    splits = max(1, min(num_sms // tiles, k_steps // _LEAST_STEPS, _MAX_SPLITS))
    running = min(tiles * splits, 2 * num_sms)
    return tile_n, splits, _PREFETCHED_BYTES // (running * tile_n * BLOCK)
