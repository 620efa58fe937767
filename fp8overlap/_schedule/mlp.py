"""An MLP's forward pass as one schedule, and its backward pass as another.

It is a column layer that joins its weights, an activation, and a row layer. The activation's input
is all that is stored between them: it is cast as it is computed, in backward for a second time.
The tokens never leave shard order, since each is treated by itself.

To measure a tensor scale for the activation would take a pass of its own. So in forward each token
gets its own scale where the GEMM takes those for free, and backward uses the largest of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import bands, casts, few_tokens, linear, staging
from .all_reduce import gemm_all_reduce
from .builder import Builder
from .gather_gemm import gather_gemm
from .gemm_scatter import fill_scatter
from .layer import INPUT, INPUT_AMAX, NUM_STATS, Layer
from .linear_backward import Backward, Gradients
from .memory import Operand, Scales, Segments, Type, View
from .scatter import Scatter
from .shards import Shards
from .sources import Activated, Activation
from .staging import padded
from .steps import MAIN, Move, Product, Zero
from .weights import Weights

#: cuBLASLt reads a scale from a multiple of 16 bytes.
_SCALE_PITCH = 4


def num_activation_scales(scaling: str | None, delays: bool, tokens: int, bands: int) -> int:
    """What the second layer saves after its other numbers: a scale from each band, or token."""
    if scaling != "tensor":
        return 0
    return _SCALE_PITCH * bands if delays else tokens


class Mlp(NamedTuple):
    first: Layer
    second: Layer
    activation: Activation
    #: The first layer's output for all tokens. Its columns are the rows of the joined weight.
    hidden: View

    def in_shard_order(self) -> Mlp:
        shards = self.first.shards and Shards(self.first.shards.rows)
        first, second = (each._replace(shards=shards) for each in (self.first, self.second))
        return self._replace(first=first, second=second)

    def activated(self, weights: Weights) -> Activated:
        """Its width is padded. The padding is zero, as every activation is at zero."""
        x, *factor = (self.hidden.take_cols(start, weights.ns[-1]) for start, _ in weights.spans)
        return Activated(self.activation, x, factor[0] if factor else None)

    @property
    def activation_scales(self) -> View | None:
        """A column with the scales that the activation got in forward, and zeros."""
        saved = self.second.saved_scales
        return saved and saved.take_cols(NUM_STATS, saved.cols - NUM_STATS).transposed()


class Projection(NamedTuple):
    weight: Operand
    bias: View | None


def forward(
    builder: Builder,
    mlp: Mlp,
    x: View,
    firsts: Sequence[Projection],
    down: Product,
    residual: bool,
) -> None:
    """``firsts`` is the gate, if there is one, and the up projection."""
    mlp = mlp.in_shard_order()
    planner, k = _Forward(builder, mlp, firsts, down), padded(x.cols)
    with staging.written_padded(builder, [down.out], [k]) as (out,):
        if mlp.first.shards:
            planner.with_sharded_tokens(x, out, x if residual else None)
        else:
            planner.with_all_tokens(x, out, x if residual else None)


class _Forward:
    def __init__(
        self, builder: Builder, mlp: Mlp, firsts: Sequence[Projection], down: Product
    ) -> None:
        self.builder, self.mlp = builder, mlp
        self.first = Weights(builder, mlp.first, [each.weight for each in firsts])
        self.second = Weights(builder, mlp.second, [down.weight])
        self.products = self.first.products([each.bias for each in firsts], mlp.hidden)
        (self.down,), type = self.second.operands, mlp.second.out_type
        self.bias = down.bias and staging.for_gemm(builder, down.bias, 1, self.first.k, type)
        self.activated, self._num_bands = mlp.activated(self.first), 0
        #: The activation's result, as the second GEMM takes it.
        self.result = self._new_result(mlp.hidden.rows)

    def _new_result(self, rows: int) -> Operand:
        builder, layer, saved = self.builder, self.mlp.second, self.mlp.activation_scales
        if layer.scaling is None:
            return Operand(builder.matrix(rows, self.activated.x.cols, layer.compute_type))
        result = builder.quantized(rows, self.activated.x.cols, Type.E4M3, layer.activation_scaling)
        if layer.scaling != "tensor" or layer.history or layer.input_scales:
            return result
        if builder.topology.hopper:
            by_token = Scales("row", saved) if saved else builder.scales("row", rows, 1)
            return result._replace(scales=by_token)
        if saved and rows:  # Each band's scale will stand in its first token's place.
            builder.add(Zero(MAIN, saved))
        return result

    def activate(self, start: int, rows: int) -> Operand:
        """Casts a band of the activation, which gets scales of its own."""
        builder, layer, saved = self.builder, self.mlp.second, self.mlp.activation_scales
        source, band = self.activated.take_rows(start, rows), self.result.take_rows(start, rows)
        if layer.input_scales:
            return casts.quantize_by_largest(builder, source, band.data, layer.input_scales)
        reset = None
        if layer.history:
            assert saved and layer.saved_scales
            # The first band clears the amax that all raise, and every band's slot for its scale.
            reset = layer.saved_scales.take_cols(
                INPUT_AMAX, 0 if self._num_bands else 1 + saved.rows
            )
            slot = saved.take_rows(_SCALE_PITCH * self._num_bands, 1)
            band = band._replace(scales=Scales("tensor", slot))
            self._num_bands += 1
        elif band.scaling == "tensor" and saved and rows:
            band = band._replace(scales=Scales("tensor", saved.take_rows(start, 1)))
        elif band.scaling in ("tensor", "1x128"):
            band = band._replace(scales=builder.scales(band.scaling, rows, band.data.cols))
        casts.quantize(builder, [casts.Part(source, band)], delay=layer.delay(INPUT), reset=reset)
        return band

    def cast_weights(self) -> None:
        self.first.cast()
        self.second.cast()

    def with_all_tokens(self, x: View, out: View, addend: View | None) -> None:
        builder, first, second = self.builder, self.mlp.first, self.mlp.second
        # Each cast comes just before its GEMM, which then finds some of it in L2.
        self.first.cast()
        with builder.scope():
            operand = linear.input_operand(builder, first, x)
            if not few_tokens.multiply(builder, operand, self.products):
                for product in self.products:
                    builder.gemm(MAIN, operand, product, first.options.fast_accum)
        activated = self.activate(0, x.rows)
        self.second.cast()
        if second.kind == "row":
            with staging.added_to(builder, addend, out, second.out_type) as total:
                product = Product(self.down, self.bias, total)
                gemm_all_reduce(builder, activated, product, second.options)
        else:
            product = Product(self.down, self.bias, out)
            few_tokens.multiply_onto(builder, addend, activated, product, second.options.fast_accum)

    def with_sharded_tokens(self, x: View, out: View, addend: View | None) -> None:
        builder, first, second = self.builder, self.mlp.first, self.mlp.second
        assert first.shards
        own = linear.input_operand(builder, first, x)
        gather = linear.input_gather(builder, first, own)
        scatter = Scatter(builder, first.shards, out.cols, second.out_type, second.options.fp8_wire)
        work = bands.Work(
            gather, own, self.products, first.options, self.cast_weights, self.activate,
            scatter, self.result, self.down, second.options,
        )  # fmt: skip
        if not bands.emit_if_faster(work, self.first.cast_bytes + self.second.cast_bytes):
            self.first.cast()
            gather_gemm(gather, own, self.products, first.options, self.second.cast)
            fill_scatter(scatter, self.activate(0, first.shards.total), self.down, second.options)
        scatter.reduce(self.bias, out, addend)


def backward(builder: Builder, mlp: Mlp, first: Gradients, second: Gradients) -> None:
    """The first layer's ``outputs`` and the second's ``dgrad`` are left empty: they lie between."""
    mlp = mlp.in_shard_order()
    weights = Weights(builder, mlp.first, first.weights)
    activated, outs = mlp.activated(weights), first.bias_grads
    tokens, width = activated.x.rows, activated.x.cols
    reaches_first = any([first.dgrad, first.norm_grads, *first.wgrads, *outs])
    between = builder.matrix(tokens * reaches_first, width, mlp.hidden.type)
    sums = tuple(
        out and (out if out.cols == width else builder.matrix(1, width, out.type)) for out in outs
    )
    outputs = tuple(activated.gradients(between))
    up = Backward(builder, mlp.first, first._replace(outputs=outputs, bias_grads=sums))
    down = Backward(builder, mlp.second, second._replace(dgrad=between if reaches_first else None))

    gather = None
    transposed: list[Operand] = []
    if mlp.second.shards:
        gather = down.gather_gradient(
            down.given.dgrad, lambda: up.has_dgrad and up.weights.transposed
        )
    else:
        weight = down.weights.transposed if reaches_first else None
        joined, transposed = down.output_gradients()
        if joined and weight:
            product = Product(weight, None, between)
            builder.gemm(MAIN, joined, product, mlp.second.options.fast_accum)

    again, operand = _activation_again(builder, mlp, activated) if down.wgrads else (None, None)

    def down_wgrad() -> None:
        assert operand
        down.weight_gradients([down.transpose(gather)] if gather else transposed, operand)

    # One cast has one scaling.
    shares_pass = reaches_first and mlp.first.scaling == mlp.second.scaling
    if again and not shares_pass:
        casts.quantize(builder, [again])
    if reaches_first:
        up.propagate([again] if again and shares_pass else [], down_wgrad if again else None)
        pairs = [(a, b) for a, b in zip(sums, outs, strict=True) if a and b and a != b]
        builder.repack(MAIN, [Move(Segments(a), Segments(b)) for a, b in pairs])
    elif again:
        down_wgrad()
    up.update_history()
    down.update_history()


def _activation_again(
    builder: Builder, mlp: Mlp, activated: Activated
) -> tuple[casts.Part, Operand]:
    """The cast that gives the second wgrad its input, and that input with the tokens as columns."""
    layer, tokens, width = mlp.second, activated.x.rows, activated.x.cols
    if layer.scaling is None:
        plain = builder.matrix(tokens, width, layer.compute_type)
        return casts.Part(activated, Operand(plain)), Operand(plain.transposed())
    result = builder.quantized(width, padded(tokens), Type.E4M3, layer.activation_scaling)
    return casts.Part(activated, None, result, earlier_scales=mlp.activation_scales), result
