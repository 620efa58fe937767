"""A linear layer's forward pass as one schedule, and what it shares with the backward pass.

The caller's matrices may have any shape and strides. N and K are padded to multiples of 16 on the
way: FP8 operands by their casts, all else by copies.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import casts, staging
from .all_reduce import gemm_all_reduce
from .builder import Builder
from .gather import Gather
from .gather_gemm import gather_gemm
from .gemm_scatter import gemm_scatter
from .memory import Operand, Scales, Type, View, round_up, scale_grid, scale_shape
from .shards import Shards
from .steps import MAIN, Product
from .topology import Options

PAD = 16
#: The rows of an amax history.
INPUT, WEIGHT, GRADIENT = range(3)
#: With tensor scaling, the saved scales start with the weight's scale and the new amaxes of input
#: and weight. The saved input's scales follow, on a multiple of 16 bytes.
_NUM_STATS = 4


def padded(size: int) -> int:
    return round_up(size, PAD)


def activation_scaling(scaling: str) -> str:
    return "1x128" if scaling == "block" else scaling


def num_stats(scaling: str | None) -> int:
    return _NUM_STATS if scaling == "tensor" else 0


def saved_shapes(scaling: str, gathers: bool, tokens: int, k: int) -> tuple[tuple[int, int], int]:
    """The shape of the saved FP8 input, and the length of the saved scales.

    The input is saved transposed, for the weight gradient, unless backward ``gathers`` it first.
    """
    shape = (tokens, padded(k)) if gathers else (padded(k), padded(tokens))
    grid_rows, grid_cols = scale_shape(activation_scaling(scaling), *shape)
    return shape, num_stats(scaling) + grid_rows * grid_cols


class Layer(NamedTuple):
    #: "column", "row", or "local" for a layer that is whole on this rank.
    kind: str
    #: None without sequence parallelism.
    shards: Shards | None
    #: "tensor", "row", "block", or None for 16-bit operands.
    scaling: str | None
    grad_type: Type
    out_type: Type
    margin: int
    options: Options
    #: Delayed scaling's amaxes.
    history: View | None = None
    #: Whether to measure the scales all the same, and only add to that history.
    measures: bool = False
    #: What forward leaves for backward, in the shapes of ``saved_shapes``.
    saved_input: View | None = None
    saved_scales: View | None = None
    #: The input's tensor scale, if it is given and not measured.
    input_scales: Scales | None = None

    @property
    def input_shards(self) -> Shards | None:
        """The shards of an input that holds all ranks' tokens."""
        return self.shards if self.kind == "row" else None

    @property
    def output_shards(self) -> Shards | None:
        """The shards of an output that holds all ranks' tokens."""
        return self.shards if self.kind == "column" else None

    @property
    def compute_type(self) -> Type:
        """The operands' type when there is no scaling."""
        return Type.BF16 if self.out_type == Type.FP32 else self.out_type

    @property
    def activation_scaling(self) -> str:
        return activation_scaling(self.scaling or "tensor")

    @property
    def weight_scaling(self) -> str:
        return "128x128" if self.scaling == "block" else self.scaling or "tensor"

    def saved(self) -> Operand | None:
        if not (self.saved_input and self.saved_scales):
            return None
        data, scaling = self.saved_input, self.activation_scaling
        start = self.saved_scales.take_cols(num_stats(scaling), 0)
        grid = scale_grid(start.region, start.offset, scaling, data.rows, data.cols)
        return Operand(data, Scales(scaling, grid))

    def saved_weight_scale(self, weights: Sequence[Operand]) -> Scales | None:
        """Where forward leaves a lone weight's tensor scale, so that backward need not measure."""
        if self.scaling != "tensor" or len(weights) > 1 or weights[0].scales:
            return None
        return self.saved_scales and Scales("tensor", self.saved_scales.take_cols(0, 1))

    def saved_amax(self, role: int) -> View:
        assert self.saved_scales
        return self.saved_scales.take_cols(1 + role, 1)

    def delay(self, role: int, observed: View | None = None) -> casts.Delay | None:
        if self.history is None:
            return None
        row = None if self.measures else self.history.take_rows(role, 1).transposed()
        return casts.Delay(row, observed or self.saved_amax(role), self.margin)


def forward(builder: Builder, layer: Layer, x: View, products: Sequence[Product]) -> None:
    """The weights may be FP8 already. Matrices of all ranks' tokens are in sequence order."""
    # Weights first: the input's measuring pass leaves it in L2 for its cast and its GEMM.
    weights = _weights(builder, layer, [product.weight for product in products])
    ns = [weight.data.rows for weight in weights]
    biases = [
        bias and staging.for_gemm(builder, bias, 1, n, layer.out_type)
        for (_, bias, _), n in zip(products, ns, strict=True)
    ]
    operand = _input(builder, layer, x)
    with staging.written_padded(builder, [product.out for product in products], ns) as outs:
        products = [Product(*each) for each in zip(weights, biases, outs, strict=True)]
        first, options = products[0], layer.options
        if layer.output_shards:
            data, scaling = operand.data, operand.scaling
            gather = Gather(builder, layer.output_shards, data.cols, data.type, scaling)
            gather_gemm(gather, operand, products, options)
        elif layer.input_shards:
            shards, type = layer.input_shards, layer.out_type
            scatter = gemm_scatter(builder, shards, operand, first.weight, type, options)
            scatter.reduce(first.bias, first.out)
        elif layer.kind == "row":
            gemm_all_reduce(builder, operand, first, options)
        else:
            for product in products:
                builder.gemm(MAIN, operand, product, options.fast_accum)


def plain_input(builder: Builder, layer: Layer, x: View) -> View:
    """The input of a layer with 16-bit operands."""
    shape = (x.rows, padded(x.cols))
    return staging.for_gemm(builder, x, *shape, layer.compute_type, layer.input_shards)


def _input(builder: Builder, layer: Layer, x: View) -> Operand:
    if layer.scaling is None:
        return Operand(plain_input(builder, layer, x))
    saved = layer.saved()
    if layer.input_scales:
        rowwise = Operand(builder.matrix(x.rows, padded(x.cols), Type.E4M3), layer.input_scales)
        with builder.scope():
            source = Operand(staging.in_shard_order(builder, x, layer.input_shards))
            casts.quantize_static(builder, source, rowwise)
        return rowwise
    if saved and layer.output_shards:
        rowwise, columnwise = saved, None
    else:
        rowwise = builder.quantized(x.rows, padded(x.cols), Type.E4M3, layer.activation_scaling)
        columnwise = saved
    with builder.scope():
        source = Operand(staging.in_shard_order(builder, x, layer.input_shards))
        casts.quantize(builder, [casts.Part(source, rowwise, columnwise)], delay=layer.delay(INPUT))
    return rowwise


def _weights(builder: Builder, layer: Layer, weights: Sequence[Operand]) -> list[Operand]:
    """The weights as GEMM operands."""
    shapes = [(padded(weight.data.rows), padded(weight.data.cols)) for weight in weights]
    pairs = list(zip(weights, shapes, strict=True))
    if weights[0].scales:
        return [_padded_fp8(builder, weight, *shape) for weight, shape in pairs]
    if layer.scaling is None:
        type = layer.compute_type
        return [Operand(staging.for_gemm(builder, w.data, *shape, type)) for w, shape in pairs]
    results = [builder.quantized(*shape, Type.E4M3, layer.weight_scaling) for shape in shapes]
    if kept := layer.saved_weight_scale(weights):
        results = [results[0]._replace(scales=kept)]
    parts = [casts.Part(*each) for each in zip(weights, results, strict=True)]
    stats = layer.saved_scales and layer.saved_scales.take_cols(0, _NUM_STATS)
    casts.quantize(builder, parts, apart=True, delay=layer.delay(WEIGHT), reset=stats)
    return results


def _padded_fp8(builder: Builder, weight: Operand, rows: int, cols: int) -> Operand:
    data, scales = weight
    if scales and scales.scaling in ("row", "1x128") and rows > scales.grid.rows:
        grid = staging.for_gemm(builder, scales.grid, rows, scales.grid.cols, Type.FP32)
        scales = scales._replace(grid=grid)
    return Operand(staging.for_gemm(builder, data, rows, cols, data.type), scales)
