"""A linear layer's forward pass as one schedule, and what it shares with the backward pass.

The caller's matrices may have any shape and strides. N and K are padded to multiples of 16 on the
way: FP8 operands by their casts, all else by copies. In forward, a weight that is not cast needs
only a multiple of 8 as its N.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import casts, norms, staging
from .all_reduce import gemm_all_reduce
from .builder import Builder
from .gather import Gather
from .gather_gemm import gather_gemm
from .gemm_scatter import gemm_scatter
from .joint_casts import plan_jointly
from .memory import Operand, Scales, Type, View, round_up, scale_grid, scale_shape
from .shards import Shards
from .shared_input import multiply_each
from .sources import Normalized, Source
from .staging import padded
from .steps import Product
from .topology import Options
from .weights import INPUT_AMAX, NUM_STATS, WEIGHT_AMAX, Cache, Weights, weight_scaling

#: The rows of an amax history.
INPUT, WEIGHT, GRADIENT = range(3)
#: Such an N gives the output's rows a multiple of 16 bytes.
_N_STEP = 8


def activation_scaling(scaling: str) -> str:
    return "1x128" if scaling == "block" else scaling


def num_stats(scaling: str | None) -> int:
    """How many numbers precede the input's scales among the saved ones. See weights.py."""
    return NUM_STATS if scaling == "tensor" else 0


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
    #: The norm of the input, whose statistics forward writes and backward reads; and its epsilon.
    norm: Normalized | None = None
    eps: float = 0.0
    #: Whether the weights are one matrix in forward too, as an MLP's gate and up projection are.
    joins: bool = False
    #: The history of such a gate. It gets the same amaxes, and shows when its weight is replaced.
    gate_history: View | None = None
    #: The weights, if an earlier call has quantised them.
    cache: Cache | None = None
    #: Static tensor scales for the input, one for each weight. The largest is used.
    input_scales: tuple[View, ...] = ()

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
        return weight_scaling(self.scaling or "tensor")

    @property
    def weight_stats(self) -> View | None:
        """The saved numbers that the weights' cast writes: all but an amax that is observed."""
        if self.scaling != "tensor" or self.saved_scales is None:
            return None
        return self.saved_scales.take_cols(0, INPUT_AMAX if self.history else NUM_STATS)

    def saved(self) -> Operand | None:
        if not (self.saved_input and self.saved_scales):
            return None
        data, scaling = self.saved_input, self.activation_scaling
        start = self.saved_scales.take_cols(num_stats(scaling), 0)
        grid = scale_grid(start.region, start.offset, scaling, data.rows, data.cols)
        return Operand(data, Scales(scaling, grid))

    def saved_amax(self, role: int) -> View:
        assert self.saved_scales
        return self.saved_scales.take_cols(INPUT_AMAX if role == INPUT else WEIGHT_AMAX, 1)

    def delay(self, role: int, observed: View | None = None) -> casts.Delay | None:
        if self.history is None:
            return None
        row = None if self.measures else self.history.take_rows(role, 1).transposed()
        return casts.Delay(row, observed or self.saved_amax(role), self.margin)

    def weight_delay(self) -> casts.Delay | None:
        return self.delay(WEIGHT)

    def gate_amaxes(self) -> View | None:
        return self.gate_history and self.gate_history.take_rows(WEIGHT, 1).transposed()


def forward(builder: Builder, layer: Layer, x: View, products: Sequence[Product]) -> None:
    """The weights may be FP8 already. Matrices of all ranks' tokens are in sequence order."""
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
        first, options = products[0], layer.options
        if layer.output_shards:
            gather_gemm(input_gather(builder, layer, operand), operand, products, options)
        elif layer.input_shards:
            shards, type = layer.input_shards, layer.out_type
            scatter = gemm_scatter(builder, shards, operand, first.weight, type, options)
            scatter.reduce(first.bias, first.out)
        elif layer.kind == "row":
            gemm_all_reduce(builder, operand, first, options)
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
        columnwise = saved
    with builder.scope():
        part = casts.Part(_input_source(builder, layer, x), rowwise, columnwise)
        casts.quantize(builder, [part], delay=layer.delay(INPUT), bounds=bounds)
    return rowwise


def _input_source(builder: Builder, layer: Layer, x: View) -> Source:
    return layer.norm or Operand(staging.in_shard_order(builder, x, layer.input_shards))
