"""A linear layer's forward pass as one schedule, and its backward pass as another.

Widths are padded to multiples of 16: FP8 operands by their casts, 16-bit operands and biases by
the caller. Outputs are padded likewise. The regions that the planners name:

    out{i}, bias{i}        forward results and biases
    saved, saved_scale     the FP8 input that backward needs (see ``saved_layout``)
    stats                  the weight's tensor scale; with delayed scaling also two new amaxes
    history                delayed scaling's amaxes: a row each for input, weight and gradient
    grad_x                 the input gradient
    bias_sum, grad_bias    the row layer's bias gradient: this rank's share, and the total
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import casts
from .builder import Builder, in_slot
from .gather import Gather, gather_gemm
from .memory import BLOCK, SCRATCH, Operand, Scales, Type, View, round_up, scale_grid
from .scatter import Scatter, gemm_all_reduce
from .steps import MAIN, Cast, Product, Reduce, Schedule, Target, UpdateAmaxHistory
from .topology import Options, Topology

PAD = 16
_INPUT, _WEIGHT, _GRADIENT = range(3)


class Layer(NamedTuple):
    #: "column", "row", or "local" for a layer that is whole on this rank.
    kind: str
    sequence_parallel: bool
    #: "tensor", "row", "block", or None for 16-bit operands.
    scaling: str | None
    grad_type: Type
    out_type: Type
    #: The length of the amax history; 0 unless scaling is delayed.
    history: int
    margin: int
    options: Options
    #: Tokens of one sequence on one rank, if the input holds several sequences.
    segment_rows: int | None

    @property
    def gathers_input(self) -> bool:
        return self.kind == "column" and self.sequence_parallel

    @property
    def gathers_gradient(self) -> bool:
        return self.kind == "row" and self.sequence_parallel

    @property
    def activation_scaling(self) -> str:
        return "1x128" if self.scaling == "block" else self.scaling or "tensor"

    @property
    def weight_scaling(self) -> str:
        return "128x128" if self.scaling == "block" else self.scaling or "tensor"

    def delay(self, role: int, observed: View) -> casts.Delay | None:
        if not self.history:
            return None
        history = View.dense("history", 3, self.history, Type.FP32)
        return casts.Delay(history.take_rows(role, 1).transposed(), observed, self.margin)


class Planned(NamedTuple):
    schedule: Schedule
    #: Whether the gathered result interleaves the shards; otherwise they follow one another.
    interleaved: bool


class WeightGrad(NamedTuple):
    out: View
    accumulate: bool


def padded(size: int) -> int:
    return (size + PAD - 1) // PAD * PAD


def saved_layout(gathers_input: bool, tokens: int, depth: int) -> tuple[int, int]:
    """The shape of the saved input: transposed, unless backward has to gather it first."""
    return (tokens, padded(depth)) if gathers_input else (padded(depth), padded(tokens))


def _saved(layer: Layer, tokens: int, depth: int) -> Operand:
    rows, cols = saved_layout(layer.gathers_input, tokens, depth)
    grid = scale_grid("saved_scale", 0, layer.activation_scaling, rows, cols)
    return Operand(
        View.dense("saved", rows, cols, Type.E4M3), Scales(layer.activation_scaling, grid)
    )


def _stat(index: int) -> View:
    return View.dense("stats", 1, 1, Type.FP32, 4 * index)


def keeps_weight_scale(scaling: str | None, num_weights: int, prequantized: bool) -> bool:
    """Whether forward leaves the weight's scale in "stats", so backward need not measure it."""
    return scaling == "tensor" and num_weights == 1 and not prequantized


def forward(
    topology: Topology,
    layer: Layer,
    x: View,
    weights: Sequence[Operand],
    has_bias: Sequence[bool],
    save_input: bool,
) -> Planned:
    builder = Builder(topology, num_lanes=1 if layer.kind == "local" else 2)
    operand = Operand(x)
    if layer.scaling:
        # Weights first: the input's measuring pass leaves it in L2 for its cast and its GEMM.
        weights = [_cast_weight(builder, layer, weight, len(weights)) for weight in weights]
        operand = _cast_input(builder, layer, x, save_input)
    rows = x.rows * topology.world if layer.gathers_input else x.rows
    rows = rows // topology.world if layer.gathers_gradient else rows
    products = []
    for index, weight in enumerate(weights):
        width = weight.data.rows
        bias = View.dense(f"bias{index}", 1, width, layer.out_type) if has_bias[index] else None
        out = View.dense(f"out{index}", rows, width, layer.out_type)
        products.append(Product(weight, bias, out))

    interleaved = False
    if layer.gathers_input:
        interleaved = gather_gemm(
            builder, Gather(builder, operand), operand, products, layer.options,
            segment_rows=layer.segment_rows,
        )  # fmt: skip
    elif layer.gathers_gradient:
        scatter = Scatter(builder, operand, weights[0], layer.out_type, layer.options)
        scatter.send()
        scatter.reduce(products[0].bias, products[0].out)
    elif layer.kind == "row":
        gemm_all_reduce(builder, operand, products[0], layer.options)
    else:
        for product in products:
            builder.gemm(MAIN, operand, product, layer.options.fast_accum)
    return Planned(builder.finish([product.out for product in products]), interleaved)


def _cast_input(builder: Builder, layer: Layer, x: View, save: bool) -> Operand:
    saved = _saved(layer, x.rows, x.cols) if save else None
    if saved and layer.gathers_input:
        straight, transposed = saved, None
    else:
        straight = builder.quantized(x.rows, padded(x.cols), Type.E4M3, layer.activation_scaling)
        transposed = saved
    part = casts.Part(Operand(x), straight, transposed)
    casts.quantize(builder, [part], delay=layer.delay(_INPUT, _stat(1)))
    return straight


def _cast_weight(builder: Builder, layer: Layer, weight: Operand, num_weights: int) -> Operand:
    if weight.scales:
        return weight
    rows, cols = padded(weight.data.rows), padded(weight.data.cols)
    result = builder.quantized(rows, cols, Type.E4M3, layer.weight_scaling)
    if keeps_weight_scale(layer.scaling, num_weights, prequantized=False):
        result = result._replace(scales=Scales("tensor", _stat(0)))
    part = casts.Part(weight, result, None)
    casts.quantize(builder, [part], delay=layer.delay(_WEIGHT, _stat(2)))
    return result


class Gradients(NamedTuple):
    """What backward is given, and what it has to produce."""

    #: One matrix a weight; for 16-bit operands, adjacent columns of one matrix.
    outputs: tuple[View, ...]
    #: For 16-bit operands, adjacent rows of one matrix.
    weights: tuple[Operand, ...]
    #: The input, if the layer has 16-bit operands and a weight gradient is wanted.
    x: View | None
    tokens: int
    wants_input: bool
    wants_weights: tuple[WeightGrad | None, ...]
    #: Whether to add up "bias_sum" over the ranks.
    wants_bias: bool


def backward(topology: Topology, layer: Layer, gradients: Gradients) -> Planned:
    return _Backward(topology, layer, gradients).plan()


class _Backward:
    def __init__(self, topology: Topology, layer: Layer, gradients: Gradients) -> None:
        self.builder = Builder(topology, num_lanes=1 if layer.kind == "local" else 2)
        self.layer, self.given = layer, gradients
        self.wants_weights = any(gradients.wants_weights)
        self.depth = padded(gradients.weights[0].data.cols)
        # Several weights act as one whose rows are theirs, each starting on a scale block.
        step = BLOCK if layer.scaling == "block" else PAD
        widths = [weight.data.rows for weight in gradients.weights]
        self.widths = [*(round_up(width, step) for width in widths[:-1]), padded(widths[-1])]
        self.starts = [sum(self.widths[:index]) for index in range(len(widths))]
        self.grad_x = View.dense("grad_x", gradients.tokens, self.depth, layer.out_type)
        self.observed = self.builder.matrix(1, 1, Type.FP32)

    def plan(self) -> Planned:
        interleaved = False
        if self.layer.gathers_gradient:
            interleaved = self._gather_gradient()
        elif self.layer.gathers_input:
            self._gather_input()
        else:
            self._keep_tokens()
        if self.layer.history:
            history = View.dense("history", 3, self.layer.history, Type.FP32)
            self.builder.add(UpdateAmaxHistory(MAIN, history, (_stat(1), _stat(2), self.observed)))
        outputs = [grad.out for grad in self.given.wants_weights if grad]
        if self.given.wants_input:
            outputs.append(self.grad_x)
        if self.given.wants_bias:
            outputs.append(self._bias("grad_bias"))
        return Planned(self.builder.finish(outputs), interleaved)

    def _gather_input(self) -> None:
        """Column layer: gather beside the input gradient, scatter that beside the weights'."""
        builder, options = self.builder, self.layer.options
        gather = scatter = None
        if self.wants_weights:
            saved = self._saved_input()
            gather = Gather(builder, saved)
            gather.send(saved)
        weight = self._transposed_weight() if self.given.wants_input else None
        joined, transposed = self._cast_gradients(self._joined() if weight else None)
        if joined and weight:
            scatter = Scatter(builder, joined, weight, self.layer.out_type, options)
            scatter.send(channel=1)
        if gather:
            self._weight_gradients(transposed, self._transpose(gather.complete()))
        if scatter:
            scatter.reduce(None, self.grad_x)

    def _gather_gradient(self) -> bool:
        """Row layer: gather the output gradient beside the input gradient."""
        builder, layer, given = self.builder, self.layer, self.given
        shard = Operand(given.outputs[0])
        if layer.scaling:
            rows, cols = shard.data.rows, self.widths[0]
            like = View.dense(SCRATCH, rows, cols, layer.grad_type)
            shard = Operand(like, builder.scales(layer.activation_scaling, rows, cols))
        gather = Gather(builder, shard)
        products = []
        if given.wants_input:
            products.append(Product(self._transposed_weight(), None, self.grad_x))
        if layer.scaling:
            shard = shard._replace(data=gather.shards(builder.topology.rank).data)
            self._cast_gradients(shard, transpose=False)
        layout = self._bias("bias_sum")
        slots = builder.slots(layout)
        interleaved = gather_gemm(
            builder, gather, shard, products,
            layer.options if products else layer.options._replace(method="sequential"),
            segment_rows=layer.segment_rows, keep_whole=self.wants_weights,
            shared=[(layout, layout, slots)] if given.wants_bias else (),
        )  # fmt: skip
        if self.wants_weights:
            self._weight_gradients([self._transpose(gather.whole)], self._local_input())
        if given.wants_bias:
            parts = tuple(Operand(in_slot(layout, slots, rank)) for rank in range(slots.rows))
            builder.add(Reduce(MAIN, parts, (None,) * len(parts), None, self._bias("grad_bias")))
        return interleaved

    def _keep_tokens(self) -> None:
        """Every rank has all tokens. Only a column layer communicates: its input gradient."""
        weight = self._transposed_weight() if self.given.wants_input else None
        joined, transposed = self._cast_gradients(self._joined() if weight else None)

        def weight_gradients(half: int | None = None) -> None:
            if self.wants_weights:
                self._weight_gradients(transposed, self._local_input(), half)

        if joined and weight:
            product = Product(weight, None, self.grad_x)
            if self.layer.kind == "column":
                gemm_all_reduce(self.builder, joined, product, self.layer.options, weight_gradients)
                return
            self.builder.gemm(MAIN, joined, product, self.layer.options.fast_accum)
        weight_gradients()

    def _bias(self, region: str) -> View:
        return View.dense(region, 1, self.widths[0], Type.FP32)

    def _saved_input(self) -> Operand:
        if self.given.x:
            return Operand(self.given.x)
        return _saved(self.layer, self.given.tokens, self.depth)

    def _local_input(self) -> Operand:
        saved = self._saved_input()
        return saved if saved.scales else Operand(saved.data.transposed())

    def _transpose(self, whole: Operand) -> Operand:
        data = whole.data
        if whole.scaling is None:
            return Operand(data.transposed())
        result = self.builder.quantized(data.cols, padded(data.rows), data.type, whole.scaling)
        casts.transpose_gathered(self.builder, whole, result)
        return result

    def _transposed_weight(self) -> Operand:
        weights, layer = self.given.weights, self.layer
        if layer.scaling is None:
            return Operand(weights[0].data._replace(rows=sum(self.widths)).transposed())
        shape = (self.depth, sum(self.widths))
        result = self.builder.quantized(*shape, Type.E4M3, layer.weight_scaling)
        if keeps_weight_scale(layer.scaling, len(weights), weights[0].scales is not None):
            result = result._replace(scales=Scales("tensor", _stat(0)))
            self.builder.add(Cast(MAIN, weights[0], None, Target(result, given=True), True))
            return result
        parts = [
            casts.Part(weight, None, result.take_cols(start, width))
            for weight, start, width in zip(weights, self.starts, self.widths, strict=True)
        ]
        casts.quantize(self.builder, parts)
        return result

    def _joined(self) -> Operand:
        """All output gradients side by side, or room for that in FP8."""
        first, layer = self.given.outputs[0], self.layer
        if layer.scaling is None:
            return Operand(first._replace(cols=sum(self.widths)))
        shape = (first.rows, sum(self.widths))
        return self.builder.quantized(*shape, layer.grad_type, layer.activation_scaling)

    def _cast_gradients(
        self, joined: Operand | None, transpose: bool = True
    ) -> tuple[Operand | None, list[Operand | None]]:
        """Fills ``joined``, and transposes each output gradient whose weight wants one."""
        given, layer = self.given, self.layer
        if layer.scaling is None:
            return joined, [Operand(output.transposed()) for output in given.outputs]
        parts = []
        for index, output in enumerate(given.outputs):
            start, width = self.starts[index], self.widths[index]
            transposed = None
            if transpose and given.wants_weights[index]:
                shape = (width, padded(output.rows))
                transposed = self.builder.quantized(
                    *shape, layer.grad_type, layer.activation_scaling
                )
            straight = joined.take_cols(start, width) if joined else None
            parts.append(casts.Part(Operand(output), straight, transposed))
        wanted = [part for part in parts if part.straight or part.transposed]
        casts.quantize(self.builder, wanted, delay=layer.delay(_GRADIENT, self.observed))
        return joined, [part.transposed for part in parts]

    def _weight_gradients(
        self, outputs: Sequence[Operand | None], x: Operand, half: int | None = None
    ) -> None:
        """Both operands have the tokens as columns. ``half`` computes half of the rows."""
        for output, grad in zip(outputs, self.given.wants_weights, strict=True):
            if output is None or grad is None:
                continue
            middle = grad.out.rows // 2 // BLOCK * BLOCK
            start = middle if half == 1 else 0
            stop = middle if half == 0 else grad.out.rows
            self.builder.gemm(
                MAIN, output.take_rows(start, stop - start),
                Product(x, None, grad.out.take_rows(start, stop - start)),
                self.layer.options.fast_accum, accumulate=grad.accumulate, tokens_inner=True,
            )  # fmt: skip
