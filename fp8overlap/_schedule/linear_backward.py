"""A linear layer's backward pass as one schedule: dgrad, wgrad, and their collectives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import casts, costs, norms, staging
from .all_reduce import gemm_all_reduce, share_for_sum
from .builder import Builder
from .gather import Gather
from .gather_gemm import gather_gemm
from .gemm_scatter import SequentialScatter, fill_scatter, scatter_problem
from .joint_casts import plan_jointly
from .layer import GRADIENT, INPUT, WEIGHT, Layer
from .linear import cast_again, input_gather, plain_input
from .memory import BLOCK, Operand, Segments, Type, View
from .scatter import Scatter
from .senders import new_sender
from .sources import Source, matrix_of
from .staging import padded
from .steps import MAIN, Move, Product, Reduce, Sum, SumRows, UpdateAmaxHistory
from .weights import Weights

#: Queues steps that are independent of those around them.
Filler = Callable[[], object]


class WeightGrad(NamedTuple):
    out: View
    accumulate: bool


class Gradients(NamedTuple):
    """What backward is given, and where the gradients go. None stands for an unwanted one."""

    #: The gradient of each weight's output: a matrix, or in an MLP the activation's gradient.
    outputs: tuple[Source, ...]
    weights: tuple[Operand, ...]
    #: The input, if a weight gradient is wanted and no FP8 copy of it was saved.
    x: View | None
    dgrad: View | None
    wgrads: tuple[WeightGrad | None, ...]
    #: For each weight, a row as wide as its output's gradient. Like the norm's, it covers all
    #: ranks' tokens.
    bias_grads: tuple[View | None, ...]
    #: A row for the norm's weight, and a second if it has a bias.
    norm_grads: View | None = None
    #: Is added to dgrad.
    residual: View | None = None

    @property
    def results(self) -> list[View]:
        """All that the pass writes for the caller."""
        wgrads = (grad and grad.out for grad in self.wgrads)
        return list(filter(None, [self.dgrad, *wgrads, *self.bias_grads, self.norm_grads]))


class _Wgrad(NamedTuple):
    """One GEMM, for a run of weights whose gradients adjoin in memory."""

    weights: range
    target: WeightGrad


def backward(builder: Builder, layer: Layer, gradients: Gradients) -> None:
    n, k = sum(weight.data.rows for weight in gradients.weights), gradients.weights[0].data.cols
    if layer.wide_wgrad and k < n:
        # Only dgrad would use the wide gradient in FP8, and saves less time than the cast takes.
        layer = layer._replace(scaling=None, cache=None)
    planner = Backward(builder, layer, gradients)
    if layer.input_shards:
        outs = [gradients.dgrad] if gradients.dgrad else []
        with staging.written_padded(builder, outs, [planner.k] * len(outs)) as staged:
            gather = planner.gather_gradient(staged[0] if staged else None)
        if planner.wgrads:
            planner.weight_gradients([planner.transpose(gather)], planner.transposed_input())
    else:
        planner.propagate()
    planner.update_history()


class Backward:
    """The parts of a layer's backward pass, which an MLP puts into an order of its own."""

    def __init__(self, builder: Builder, layer: Layer, gradients: Gradients) -> None:
        self.builder, self.layer, self.given = builder, layer, gradients
        self.weights = weights = Weights(builder, layer, gradients.weights)
        self.k, self.ns, self.spans = weights.k, weights.ns, weights.spans
        self.observed = builder.matrix(1, 1, Type.FP32)
        self.has_dgrad = bool(gradients.dgrad or gradients.norm_grads)
        self._dgrad_options = layer.options_for(self.k, sum(self.ns))
        self._transposed_input: Operand | None = None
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

    def update_history(self) -> None:
        layer = self.layer
        for history in filter(None, (layer.history, layer.gate_history)):
            observed = (layer.saved_amax(INPUT), layer.saved_amax(WEIGHT), self.observed)
            self.builder.add(UpdateAmaxHistory(MAIN, history, observed))

    # From the gradient of all tokens' outputs.

    def propagate(self, extra: Sequence[casts.Part] = (), filler: Filler | None = None) -> None:
        """Both gradients. ``extra`` is cast with the outputs' gradients; ``filler`` may need it."""
        builder, layer = self.builder, self.layer
        gather = self._send_input() if layer.output_shards and self.wgrads else None
        # Where nothing is sent, an MLP's wgrads go first. dgrad then reuses their operands' memory.
        ends_with_dgrad = layer.kind == "local" and filler is not None
        weight, outputs = plan_jointly(
            builder,
            lambda: self.weights.transposed if self.has_dgrad and not ends_with_dgrad else None,
            lambda: self.output_gradients(extra),
        )
        joined, transposed = outputs

        def wgrad(half: int | None = None) -> None:
            if gather:
                gather.complete()
                self.weight_gradients(transposed, self.transpose(gather), half)
            elif self.wgrads:
                self.weight_gradients(transposed, self.transposed_input(), half)

        later: Callable[[int | None], None] = wgrad
        if filler and ends_with_dgrad:
            filler()
            wgrad()
            weight = self.weights.transposed if self.has_dgrad else None
            filler, later = None, lambda half: None
        if not (joined and weight):
            if filler:
                filler()
            later(None)
        elif layer.norm:
            grad = builder.matrix(layer.norm.x.rows, self.k, layer.out_type)
            late = self._dgrad(joined, Product(weight, None, grad), None, later, filler)
            self._norm_gradient(grad, late)
        else:
            assert self.given.dgrad
            with staging.written_padded(builder, [self.given.dgrad], [self.k]) as (out,):
                self._dgrad(joined, Product(weight, None, out), self.given.residual, later, filler)

    def _send_input(self) -> Gather:
        builder, saved = self.builder, self._saved_input()
        gather = input_gather(builder, self.layer, saved)
        if self.layer.options.method == "auto" and gather.can_store:
            gather.store(saved)
        else:  # In one hardware queue, signals to a kernel would hold up dgrad.
            gather.send(saved, "stream" if builder.topology.one_queue else "poll")
        return gather

    def _dgrad(
        self,
        x: Operand,
        product: Product,
        addend: View | None,
        wgrad: Callable[[int | None], None],
        filler: Filler | None,
    ) -> Filler | None:
        """dgrad and its sum over the ranks, with wgrad and the filler beside the sends.

        Returns the filler if it is better spent on the sum of the norm's gradients.
        """
        builder, layer, options = self.builder, self.layer, self._dgrad_options
        if layer.output_shards:
            scatter = Scatter(
                builder, layer.output_shards, self.k, layer.out_type, options.fp8_wire
            )
            problem = scatter_problem(scatter, x, product.weight, options)
            # wgrad is as long as dgrad, and the filler at least half as long.
            num_gemms = bool(self.wgrads)
            if options.method == "auto" and _can_send_after(problem, num_gemms + bool(filler) / 2):
                options = options._replace(method="sequential")
            fill_scatter(scatter, x, product.weight, options)
            is_hidden = costs.sends_fit(problem, num_gemms + (options.method != "sequential"))
            if filler and not (self.given.norm_grads and is_hidden):
                filler()
                filler = None
            wgrad(None)
            scatter.reduce(None, product.out, addend)
            return filler
        if layer.kind == "column":

            def meanwhile(phase: int) -> None:
                if filler and phase:
                    filler()
                else:
                    wgrad(None if filler else phase)

            with staging.added_to(builder, addend, product.out, layer.out_type) as total:
                gemm_all_reduce(builder, x, product._replace(out=total), options, meanwhile)
            return None
        staging.gemm_onto(builder, addend, x, product, options.fast_accum)
        wgrad(None)
        if filler:
            filler()
        return None

    def _norm_gradient(self, grad: View, filler: Filler | None) -> None:
        builder, norm, total = self.builder, self.layer.norm, self.given.norm_grads
        assert norm
        sums = total
        if total and self.layer.output_shards:
            sums = builder.matrix(total.rows, total.cols, Type.FP32)
        grad = grad.take_cols(0, norm.x.cols)
        norms.backward(builder, norm, grad, self.given.dgrad, sums, self.given.residual)
        if not (total and sums and self.layer.output_shards):
            return
        sender = new_sender(builder)
        slots = sender.slots(sums.num_bytes)
        sender.share(sums, [sums._replace(offset=0)] * slots.rows, slots)
        sender.open("kernel", announce=True)
        if filler:
            filler()
        sender.wait(MAIN, range(1, slots.rows))
        columns = (slots.take_cols(row * sums.cols, sums.cols) for row in range(sums.rows))
        targets = (total.take_rows(row, 1) for row in range(sums.rows))
        builder.add(SumRows(MAIN, tuple(map(Sum, columns, targets))))

    def output_gradients(
        self, extra: Sequence[casts.Part] = ()
    ) -> tuple[Operand | None, list[Operand]]:
        """All output gradients side by side, for dgrad; and each wgrad's transposed.

        The biases' gradients are summed on the way.
        """
        builder, layer, outputs = self.builder, self.layer, self.given.outputs
        shape = (matrix_of(outputs[0]).rows, sum(self.ns))
        runs = [
            (self.spans[run.start][0], sum(self.ns[run.start : run.stop])) for run, _ in self.wgrads
        ]
        joined, columnwise, is_cast = None, {}, True
        if layer.scaling:
            form = (layer.grad_type, layer.activation_scaling)
            joined = builder.quantized(*shape, *form) if self.has_dgrad else None
        if layer.scaling and not layer.wide_wgrad:
            transposed = [builder.quantized(n, padded(shape[0]), *form) for _, n in runs]
            columnwise = {
                index: whole.take_rows(self.spans[index][0] - start, self.ns[index])
                for (run, _), (start, _), whole in zip(self.wgrads, runs, transposed, strict=True)
                for index in run
            }
        elif runs or (self.has_dgrad and not layer.scaling):
            plain, is_computed = self._plain_gradients(*shape)
            if not layer.scaling:
                joined, is_cast = Operand(plain), is_computed
            transposed = [Operand(plain.take_cols(*run).transposed()) for run in runs]
        else:
            transposed = []
        with builder.scope():
            parts = []
            for index, (source, sums) in enumerate(
                zip(outputs, self.given.bias_grads, strict=True)
            ):
                rowwise = joined.take_cols(*self.spans[index]) if joined and is_cast else None
                if isinstance(source, Operand) and (rowwise or index in columnwise):
                    shards = layer.output_shards
                    source = Operand(staging.in_shard_order(builder, source.data, shards))
                parts.append(casts.Part(source, rowwise, columnwise.get(index), sums))
            self._cast_gradients([*parts, *extra])
        return joined, transposed

    def _plain_gradients(self, rows: int, cols: int) -> tuple[View, bool]:
        """The 16-bit output gradients side by side, and whether a cast has yet to compute them."""
        builder, shards, type = self.builder, self.layer.output_shards, self.layer.compute_type
        stored = [each.data for each in self.given.outputs if isinstance(each, Operand)]
        if len(stored) == 1:
            return staging.for_gemm(builder, stored[0], rows, cols, type, shards), False
        plain, pairs = builder.matrix(rows, cols, type), zip(stored, self.spans, strict=False)
        moves = [staging.into_shard_order(o, plain.take_cols(*s), shards) for o, s in pairs]
        builder.repack(MAIN, [move for each in moves for move in each])
        return plain, not stored

    def _cast_gradients(self, parts: Sequence[casts.Part]) -> None:
        casts.quantize(self.builder, parts, delay=self.layer.delay(GRADIENT, self.observed))

    # From the gradient of this rank's tokens, in a row layer.

    def gather_gradient(self, dgrad: View | None, filler: Filler = lambda: None) -> Gather:
        """Gathers the output's gradient beside ``dgrad``, which fits a GEMM; sums the bias's."""
        builder, layer, output = self.builder, self.layer, matrix_of(self.given.outputs[0])
        assert layer.shards
        scaling, (total,) = layer.scaling and layer.activation_scaling, self.given.bias_grads
        type = layer.grad_type if scaling else layer.compute_type
        gather = Gather(builder, layer.shards, self.ns[0], type, scaling)
        products = [Product(self.weights.transposed, None, dgrad)] if dgrad else []
        if scaling:  # The cast writes this rank's rows of the gathered matrix.
            own = Operand(gather.own.data, builder.scales(scaling, output.rows, self.ns[0]))
        else:
            own = Operand(staging.for_gemm(builder, output, output.rows, self.ns[0], type))
        sums = total and builder.matrix(1, total.cols, Type.FP32)
        self._cast_gradients([casts.Part(Operand(output), own if scaling else None, None, sums)])
        parts: Sequence[Operand] = ()
        if sums:
            share = staging.for_gemm(builder, sums, 1, self.ns[0], Type.FP32)
            parts = share_for_sum(gather.sender, share, builder.topology.world)
        gather_gemm(gather, own, products, self._dgrad_options, filler)
        if total:
            with staging.written_padded(builder, [total], self.ns) as (out,):
                builder.add(Reduce(MAIN, tuple(parts), (None,) * len(parts), None, out))
        return gather

    # The weights' gradients.

    def _saved_input(self) -> Operand:
        saved = self.layer.saved()
        if saved:
            return saved
        assert self.given.x
        if self.layer.scaling and not self.layer.wide_wgrad:
            return cast_again(self.builder, self.layer, self.given.x)
        return Operand(plain_input(self.builder, self.layer, self.given.x))

    def transposed_input(self) -> Operand:
        if self._transposed_input is None:
            saved = self._saved_input()
            self._transposed_input = saved if saved.scales else Operand(saved.data.transposed())
        return self._transposed_input

    def transpose(self, gather: Gather) -> Operand:
        """All ranks' tokens as columns, once the peers' have arrived."""
        gather.place_own()
        data = gather.data
        if gather.scaling is None:
            return Operand(data.transposed())
        result = self.builder.quantized(data.cols, padded(data.rows), data.type, gather.scaling)
        with self.builder.scope():
            casts.transpose_gathered(gather, result)
        return result

    def weight_gradients(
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


def _can_send_after(problem: costs.Problem, num_gemms: float) -> bool:
    """Whether the GEMMs that follow dgrad hide all of its sends. It is fastest in one piece."""
    # In one hardware queue the signals would hold those GEMMs up.
    may_wait = problem.topology.one_queue or problem.topology.sends_need_sms or problem.is_small
    return SequentialScatter.suits(problem) and not may_wait and costs.sends_fit(problem, num_gemms)
