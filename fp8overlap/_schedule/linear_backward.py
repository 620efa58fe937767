"""A linear layer's backward pass as one schedule: dgrad, wgrad, and their collectives.

Several weights act as one whose rows are theirs, each starting on a scale block.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import casts, staging
from .all_reduce import gemm_all_reduce, share_for_sum
from .builder import Builder
from .gather import Gather
from .gather_gemm import gather_gemm
from .gemm_scatter import gemm_scatter
from .linear import GRADIENT, INPUT, PAD, WEIGHT, Layer, padded, plain_input
from .memory import BLOCK, Operand, Segments, Type, View, round_up
from .steps import MAIN, Cast, CastJob, Move, Product, Reduce, Target, UpdateAmaxHistory


class WeightGrad(NamedTuple):
    out: View
    accumulate: bool


class Gradients(NamedTuple):
    """What backward is given, and where the gradients go. None stands for an unwanted one."""

    #: The gradient of each weight's output.
    outputs: tuple[View, ...]
    weights: tuple[Operand, ...]
    #: The input, if the layer has 16-bit operands and a weight gradient is wanted.
    x: View | None
    dgrad: View | None
    wgrads: tuple[WeightGrad | None, ...]
    #: For a row layer with sharded tokens: this rank's share of the bias gradient, and the total.
    bias_share: View | None = None
    bias_grad: View | None = None


class _Wgrad(NamedTuple):
    """One GEMM, for a run of weights whose gradients adjoin in memory."""

    weights: range
    target: WeightGrad


def backward(builder: Builder, layer: Layer, gradients: Gradients) -> None:
    planner = _Backward(builder, layer, gradients)
    outs = [gradients.dgrad] if gradients.dgrad else []
    with staging.written_padded(builder, outs, [planner.k] * len(outs)) as staged:
        dgrad = staged[0] if staged else None
        if layer.input_shards:
            planner.gather_gradient(dgrad)
        elif layer.output_shards:
            planner.gather_input(dgrad)
        else:
            planner.keep_tokens(dgrad)
    if layer.history:
        observed = (layer.saved_amax(INPUT), layer.saved_amax(WEIGHT), planner.observed)
        builder.add(UpdateAmaxHistory(MAIN, layer.history, observed))


class _Backward:
    def __init__(self, builder: Builder, layer: Layer, gradients: Gradients) -> None:
        self.builder, self.layer, self.given = builder, layer, gradients
        self.k = padded(gradients.weights[0].data.cols)
        step = BLOCK if layer.scaling == "block" else PAD
        ns = [weight.data.rows for weight in gradients.weights]
        self.ns = [*(round_up(n, step) for n in ns[:-1]), padded(ns[-1])]
        #: Each weight's first row in the joined weight, and its number of rows.
        self.spans = [(sum(self.ns[:index]), n) for index, n in enumerate(self.ns)]
        self.observed = builder.matrix(1, 1, Type.FP32)
        self.wgrads: list[_Wgrad] = []
        for index, grad in enumerate(gradients.wgrads):
            if grad:
                self._add_wgrad(index, grad)

    def _add_wgrad(self, index: int, grad: WeightGrad) -> None:
        if self.wgrads and self.wgrads[-1].weights.stop == index:
            run, (out, accumulate) = self.wgrads[-1]
            unpadded = out.rows == sum(self.ns[run.start : run.stop])
            if unpadded and grad == (out.take_rows(out.rows, grad.out.rows), accumulate):
                joined = WeightGrad(out._replace(rows=out.rows + grad.out.rows), accumulate)
                self.wgrads[-1] = _Wgrad(range(run.start, index + 1), joined)
                return
        self.wgrads.append(_Wgrad(range(index, index + 1), grad))

    def gather_input(self, dgrad: View | None) -> None:
        """Column layer: gather the input beside dgrad, and scatter that beside wgrad."""
        builder, layer = self.builder, self.layer
        assert layer.shards
        gather = scatter = None
        if self.wgrads:
            saved = self._saved_input()
            gather = Gather(builder, layer.shards, self.k, saved.data.type, saved.scaling)
            if layer.options.method == "auto" and gather.can_store:
                gather.store(saved)
            else:  # In one hardware queue, signals to a kernel would hold up dgrad.
                gather.send(saved, "stream" if builder.topology.one_queue else "poll")
        weight = self._transposed_weight() if dgrad else None
        joined, transposed = self._output_gradients(rowwise=weight is not None)
        if joined and weight:
            type, options = layer.out_type, layer.options
            scatter = gemm_scatter(builder, layer.shards, joined, weight, type, options)
        if gather:
            gather.complete()
            self._weight_gradients(transposed, self._transpose(gather))
        if scatter and dgrad:
            scatter.reduce(None, dgrad)

    def gather_gradient(self, dgrad: View | None) -> None:
        """Row layer: gather the output's gradient beside dgrad."""
        builder, layer, output = self.builder, self.layer, self.given.outputs[0]
        assert layer.shards
        scaling = layer.scaling and layer.activation_scaling
        type = layer.grad_type if scaling else layer.compute_type
        gather = Gather(builder, layer.shards, self.ns[0], type, scaling)
        products = [Product(self._transposed_weight(), None, dgrad)] if dgrad else []
        if scaling:  # The cast writes this rank's rows of the gathered matrix.
            own = Operand(gather.own.data, builder.scales(scaling, output.rows, self.ns[0]))
            self._cast_gradients([casts.Part(Operand(output), own)])
        else:
            own = Operand(staging.for_gemm(builder, output, output.rows, self.ns[0], type))
        parts: Sequence[Operand] = ()
        if self.given.bias_share:
            share = staging.for_gemm(builder, self.given.bias_share, 1, self.ns[0], Type.FP32)
            parts = share_for_sum(gather.sender, share, builder.topology.world)
        gather_gemm(gather, own, products, layer.options)
        if self.wgrads:
            gather.place_own()
            self._weight_gradients([self._transpose(gather)], self._transposed_input())
        if self.given.bias_grad:
            with staging.written_padded(builder, [self.given.bias_grad], self.ns) as (total,):
                builder.add(Reduce(MAIN, tuple(parts), (None,) * len(parts), None, total))

    def keep_tokens(self, dgrad: View | None) -> None:
        """Every rank has all tokens. Only a column layer communicates: it all-reduces dgrad."""
        builder, options = self.builder, self.layer.options
        weight = self._transposed_weight() if dgrad else None
        joined, transposed = self._output_gradients(rowwise=weight is not None)
        x = self._transposed_input() if self.wgrads else None

        def weight_gradients(half: int | None = None) -> None:
            if x:
                self._weight_gradients(transposed, x, half)

        if joined and weight and dgrad:
            product = Product(weight, None, dgrad)
            if self.layer.kind == "column":
                gemm_all_reduce(builder, joined, product, options, weight_gradients)
                return
            builder.gemm(MAIN, joined, product, options.fast_accum)
        weight_gradients()

    def _saved_input(self) -> Operand:
        if self.given.x:
            return Operand(plain_input(self.builder, self.layer, self.given.x))
        saved = self.layer.saved()
        assert saved
        return saved

    def _transposed_input(self) -> Operand:
        saved = self._saved_input()
        return saved if saved.scales else Operand(saved.data.transposed())

    def _transpose(self, gather: Gather) -> Operand:
        data = gather.data
        if gather.scaling is None:
            return Operand(data.transposed())
        result = self.builder.quantized(data.cols, padded(data.rows), data.type, gather.scaling)
        with self.builder.scope():
            casts.transpose_gathered(gather, result)
        return result

    def _transposed_weight(self) -> Operand:
        builder, layer, weights = self.builder, self.layer, self.given.weights
        if layer.scaling is None:
            shape = (sum(self.ns), self.k, layer.compute_type)
            if len(weights) == 1:
                return Operand(staging.for_gemm(builder, weights[0].data, *shape).transposed())
            joined = builder.matrix(*shape)
            targets = (Segments(joined.take_rows(*span)) for span in self.spans)
            builder.repack(MAIN, map(Move, (Segments(weight.data) for weight in weights), targets))
            return Operand(joined.transposed())
        result = builder.quantized(self.k, sum(self.ns), Type.E4M3, layer.weight_scaling)
        if kept := layer.saved_weight_scale(weights):
            result = result._replace(scales=kept)
            job = CastJob(weights[0], None, Target(result, given=True))
            builder.add(Cast(MAIN, (job,), power_of_two=True))
            return result
        pairs = zip(weights, self.spans, strict=True)
        casts.quantize(builder, [casts.Part(w, None, result.take_cols(*span)) for w, span in pairs])
        return result

    def _output_gradients(self, rowwise: bool) -> tuple[Operand | None, list[Operand]]:
        """All output gradients side by side, for dgrad; and each wgrad's transposed."""
        builder, layer, outputs = self.builder, self.layer, self.given.outputs
        tokens, shards = outputs[0].rows, layer.output_shards
        runs = [
            (self.spans[run.start][0], sum(self.ns[run.start : run.stop])) for run, _ in self.wgrads
        ]
        if layer.scaling is None:
            shape = (tokens, sum(self.ns), layer.compute_type)
            if len(outputs) == 1:
                plain = staging.for_gemm(builder, outputs[0], *shape, shards)
            else:
                plain = builder.matrix(*shape)
                pairs = zip(outputs, self.spans, strict=True)
                moves = [staging.into_shard_order(o, plain.take_cols(*s), shards) for o, s in pairs]
                builder.repack(MAIN, [move for each in moves for move in each])
            return Operand(plain), [Operand(plain.take_cols(*run).transposed()) for run in runs]
        form = (layer.grad_type, layer.activation_scaling)
        joined = builder.quantized(tokens, sum(self.ns), *form) if rowwise else None
        transposed = [builder.quantized(n, padded(tokens), *form) for _, n in runs]
        columnwise = {
            index: whole.take_rows(self.spans[index][0] - start, self.ns[index])
            for (run, _), (start, _), whole in zip(self.wgrads, runs, transposed, strict=True)
            for index in run
        }
        with builder.scope():
            parts = [
                casts.Part(
                    Operand(staging.in_shard_order(builder, output, shards)),
                    joined and joined.take_cols(*self.spans[index]),
                    columnwise.get(index),
                )
                for index, output in enumerate(outputs)
                if joined or index in columnwise
            ]
            self._cast_gradients(parts)
        return joined, transposed

    def _cast_gradients(self, parts: Sequence[casts.Part]) -> None:
        casts.quantize(self.builder, parts, delay=self.layer.delay(GRADIENT, self.observed))

    def _weight_gradients(
        self, outputs: Sequence[Operand], x: Operand, half: int | None = None
    ) -> None:
        """Both operands have the tokens as columns. ``half`` computes half of the rows."""
        builder = self.builder
        for output, (_, (whole, accumulate)) in zip(outputs, self.wgrads, strict=True):
            middle = whole.rows // 2 // BLOCK * BLOCK
            start, stop = middle if half == 1 else 0, middle if half == 0 else whole.rows
            out, rows = whole.take_rows(start, stop - start), output.take_rows(start, stop - start)
            in_place = staging.fits(builder, out, out.rows, self.k, out.type)
            with builder.scope():
                target = out if in_place else builder.matrix(out.rows, self.k, out.type)
                builder.gemm(
                    MAIN, rows, Product(x, None, target), self.layer.options.fast_accum,
                    accumulate=accumulate and in_place, tokens_inner=True,
                )  # fmt: skip
                if not in_place:
                    builder.repack(MAIN, [Move(Segments(target), Segments(out))], accumulate)
