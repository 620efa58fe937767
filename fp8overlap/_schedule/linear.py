"""A linear layer's forward pass as one schedule, and what it shares with the backward pass.

The caller's matrices may have any shape and strides. N and K are padded to multiples of 16 on the
way: FP8 operands by their casts, all else by copies. In forward, a weight that is not cast needs
only a multiple of 8 as its N.
"""

from __future__ import annotations

from collections.abc import Sequence

from . import casts, few_tokens, norms, staging
from .all_reduce import gemm_all_reduce
from .builder import Builder
from .gather import Gather
from .gather_gemm import gather_gemm
from .gemm_scatter import gemm_scatter
from .joint_casts import plan_jointly
from .layer import INPUT, Layer, activation_scaling, num_stats
from .memory import Operand, Type, View, round_up, scale_shape
from .shared_input import multiply_each
from .sources import Source
from .staging import padded
from .steps import MAIN, Cast, CastJob, Product, Target
from .weights import Weights

#: Such an N gives the output's rows a multiple of 16 bytes.
_N_STEP = 8


def saved_shapes(scaling: str, gathers: bool, tokens: int, k: int) -> tuple[tuple[int, int], int]:
    """The shape of the saved FP8 input, and the length of the saved scales.

    The input is saved transposed, for the weight gradient, unless backward ``gathers`` it first.
    """
    shape = (tokens, padded(k)) if gathers else (padded(k), padded(tokens))
    grid_rows, grid_cols = scale_shape(activation_scaling(scaling), *shape)
    return shape, num_stats(scaling) + grid_rows * grid_cols


def forward(
    builder: Builder, layer: Layer, x: View, products: Sequence[Product], addend: View | None = None
) -> None:
    """The weights may be FP8 already. Matrices of all ranks' tokens are in sequence order.

    Only a local layer with one weight takes an ``addend``.
    """
    assert addend is None or (layer.kind == "local" and len(products) == 1)
    weights = Weights(builder, layer, [*map(_trimmed, products)], _N_STEP)
    ns = [weight.data.rows for weight in weights.operands]
    biases = [
        bias and staging.for_gemm(builder, bias, 1, n, layer.out_type)
        for (_, bias, _), n in zip(products, ns, strict=True)
    ]
    # The input is measured last, which leaves it in L2 for its cast.
    _, operand = plan_jointly(builder, weights.cast, lambda: input_operand(builder, layer, x))
    with staging.written_padded(builder, [product.out for product in products], ns) as outs:
        products = [Product(*each) for each in zip(weights.operands, biases, outs, strict=True)]
        first, options = products[0], layer.options_for(sum(ns), weights.k)
        if layer.output_shards:
            gather_gemm(input_gather(builder, layer, operand), operand, products, options)
        elif layer.input_shards:
            shards, type = layer.input_shards, layer.out_type
            scatter = gemm_scatter(builder, shards, operand, first.weight, type, options)
            scatter.reduce(first.bias, first.out)
        elif layer.kind == "row":
            gemm_all_reduce(builder, operand, first, options)
        elif addend:
            few_tokens.multiply_onto(builder, addend, operand, first, options.fast_accum)
        else:
            multiply_each(builder, operand, products, options)


def _trimmed(product: Product) -> Operand:
    """The weight without rows of padding that the GEMM has no need of."""
    data, n = product.weight.data, round_up(product.out.cols, _N_STEP)
    return product.weight._replace(data=data.take_rows(0, min(data.rows, n)))


def input_gather(builder: Builder, layer: Layer, own: Operand) -> Gather:
    """The gather of a column layer's input, of which this rank has ``own``."""
    assert layer.shards
    return Gather(builder, layer.shards, own.data.cols, own.data.type, own.scaling)


def plain_input(builder: Builder, layer: Layer, x: View) -> View:
    """The input of a layer with 16-bit operands. A norm must have its statistics."""
    shape = (x.rows, padded(x.cols), layer.compute_type)
    if layer.norm is None:
        return staging.for_gemm(builder, x, *shape, layer.input_shards)
    result = builder.matrix(*shape)
    casts.quantize(builder, [casts.Part(layer.norm, Operand(result))])
    return result


def input_operand(builder: Builder, layer: Layer, x: View) -> Operand:
    """The input for the forward GEMM, after its norm. It also saves what backward needs of it."""
    if result := _scaled_by_token(builder, layer, x):
        return result
    if result := few_tokens.cast_norm(builder, layer, layer.scaling and layer.activation_scaling):
        return result
    bounds = layer.norm and norms.statistics(builder, layer.norm, layer.eps)
    if layer.scaling is None:
        return Operand(plain_input(builder, layer, x))
    saved = layer.saved()
    if layer.input_scales:
        data = builder.matrix(x.rows, padded(x.cols), Type.E4M3)
        source = _input_source(builder, layer, x)
        return casts.quantize_by_largest(builder, source, data, layer.input_scales)
    if saved and layer.output_shards:
        rowwise, columnwise = saved, None
    else:
        rowwise = builder.quantized(x.rows, padded(x.cols), Type.E4M3, layer.activation_scaling)
        rowwise = rowwise._replace(scales=layer.kept_input_scale() or rowwise.scales)
        columnwise = saved
    with builder.scope():
        part = casts.Part(_input_source(builder, layer, x), rowwise, columnwise)
        casts.quantize(builder, [part], delay=layer.delay(INPUT), bounds=bounds)
    return rowwise


def _scaled_by_token(builder: Builder, layer: Layer, x: View) -> Operand | None:
    """The input with row scales in place of a tensor scale, where that saves a pass over it."""
    is_large = layer.scales_rows(builder.topology, x.rows * x.cols)
    if not (is_large and layer.casts_x_again) or layer.input_scales:
        return None
    if layer.norm:
        result = few_tokens.cast_norm(builder, layer, "row")
    else:
        data = builder.matrix(x.rows, padded(x.cols), Type.E4M3)
        result = Operand(data, casts.new_row_scales(builder, x.rows))
        with builder.scope():
            casts.quantize(builder, [casts.Part(_input_source(builder, layer, x), result)])
    if result and result.scales and (kept := layer.kept_input_scale()):
        casts.keep_largest(builder, result.scales.grid, kept.grid)
    return result


def cast_again(builder: Builder, layer: Layer, x: View) -> Operand:
    """What forward would have saved of the input: its transpose in FP8."""
    result = builder.quantized(padded(x.cols), padded(x.rows), Type.E4M3, layer.activation_scaling)
    source = _input_source(builder, layer, x)
    if kept := layer.kept_input_scale():
        result = result._replace(scales=kept)
        job = CastJob(source, None, Target(result, given=True))
        builder.add(Cast(MAIN, (job,), power_of_two=True))
    else:
        casts.quantize(builder, [casts.Part(source, None, result)])
    return result


def _input_source(builder: Builder, layer: Layer, x: View) -> Source:
    return layer.norm or Operand(staging.in_shard_order(builder, x, layer.input_shards))
