"""Plans both passes of a mixture's experts on one rank. expert_steps.py explains the words.

::

    forward    route | cast and spread x | gate and up | activation | down | weighted sum
    backward   cast and spread dy | down's dgrad | activation | gate and up's dgrad | sum | wgrads

The routing weights are applied last in forward, so the rows of ``dy`` need none. Their gradient is
the dot product of the activation with its gradient, so the output of down need not be saved.
"""

from __future__ import annotations

from typing import NamedTuple

from . import grouped
from .builder import Builder
from .expert_steps import ActivationGradient, Combine, Groups, Route, Spread
from .grouped import Arena, GroupedWeight, Rows, Scratch, WeightGradient
from .memory import BLOCK, Operand, Type, View, ceil_div
from .sources import Activated, Activation
from .steps import MAIN, RowCast

#: One thread block sorts up to this many choices. More are shared out, among a bounded number of
#: blocks, since each of those reads the counts of all the others.
_CHOICES_OF_ONE_BLOCK, _CHOICES_A_BLOCK, _MAX_ROUTING_BLOCKS = 1024, 512, 128


class Routing(NamedTuple):
    """The results of ``Route``."""

    ends: View
    rows: View
    choices: View

    @classmethod
    def lay_out(cls, arena: Arena, tokens: int, top_k: int, num_experts: int) -> Routing:
        shapes = (1, num_experts), (tokens, top_k), (tokens * top_k, 1)
        return cls(*(arena.matrix(*shape, Type.INT32) for shape in shapes))

    def of_rows(self) -> Groups:
        return Groups(self.ends.cols, ends=self.ends)

    def of_tokens(self) -> Groups:
        return self.of_rows()._replace(choices=self.choices, top_k=self.rows.cols)


class Mixture(NamedTuple):
    """What both passes work on. ``rows`` is the number of tokens times ``top_k``."""

    #: [experts, 2 * ffn, hidden] with the gate's rows first, or without a gate half as many.
    gate_up: GroupedWeight
    #: [experts, hidden, ffn].
    down: GroupedWeight
    activation: Activation
    #: [tokens, top_k].
    weights: View
    routing: Routing
    #: [tokens, hidden]: the input as gate and up's gradient takes it, if that may be wanted.
    x: Operand | None
    #: 16-bit [rows, gate_up's rows, padded]: their output.
    hidden: View

    @property
    def ffn_size(self) -> int:
        return self.down.in_features

    @property
    def is_gated(self) -> bool:
        return self.gate_up.given.rows > self.ffn_size

    def activated(self) -> Activated:
        ffn = self.ffn_size
        up = self.hidden.take_cols(ffn, ffn) if self.is_gated else None
        return Activated(self.activation, self.hidden.take_cols(0, ffn), up)


class Gradients(NamedTuple):
    """Those that backward is to compute."""

    x: View | None
    #: FP32 [tokens, top_k].
    weights: View | None
    gate_up: WeightGradient | None
    down: WeightGradient | None


def forward(builder: Builder, mixture: Mixture, x: View, ids: View, out: View) -> None:
    """``x`` and ``out`` are [tokens, hidden], and ``ids`` is [tokens, top_k]."""
    gate_up, down, routing = mixture.gate_up, mixture.down, mixture.routing
    scratch, ends, num_rows = Scratch(builder), routing.ends, routing.choices.rows
    if not num_rows:
        grouped.zero(builder, out)
        return
    with scratch.scope():
        # The longest kernel comes first, so that the host can queue the short ones meanwhile.
        weight = gate_up.forward(builder, scratch)
        counts = scratch.matrix(_num_routing_blocks(num_rows), ends.cols, Type.INT32)
        builder.add(Route(MAIN, ids, *routing, counts))
        rows = gate_up.arithmetic.input_rows(scratch, num_rows, x.cols)
        saved = mixture.x if rows.scales else None
        builder.add(RowCast(MAIN, Operand(x), saved, True, spread=Spread(routing.rows, rows)))
        grouped.multiply(
            builder, rows, weight, ends, mixture.hidden, gate_up.arithmetic.fast_accum, ids
        )
    weight = down.forward(builder, scratch)
    rows = down.arithmetic.input_rows(scratch, num_rows, mixture.ffn_size)
    builder.add(RowCast(MAIN, mixture.activated(), rows, True, grouped.last_end(ends)))
    outputs = down.arithmetic.output_rows(scratch, num_rows, x.cols)
    grouped.multiply(builder, rows, weight, ends, outputs, down.arithmetic.fast_accum)
    builder.add(Combine(MAIN, outputs, routing.rows, mixture.weights, out))


def _num_routing_blocks(num_choices: int) -> int:
    if num_choices <= _CHOICES_OF_ONE_BLOCK:
        return 1
    return min(ceil_div(num_choices, _CHOICES_A_BLOCK), _MAX_ROUTING_BLOCKS)


def backward(builder: Builder, mixture: Mixture, grad: View, wanted: Gradients) -> None:
    """``grad`` is that of the output, [tokens, hidden]."""
    gate_up, down, routing = mixture.gate_up, mixture.down, mixture.routing
    if not routing.choices.rows:
        grouped.zero(builder, *wanted)
        return
    # Until a weight's gradient is written, its memory serves as scratch. That of down comes last.
    early, late = (
        Scratch(builder, each.out if each and not each.accumulate else None)
        for each in (wanted.gate_up, wanted.down)
    )
    num_rows, tokens, value = routing.choices.rows, Operand(grad), None
    if wanted.down:
        value = down.arithmetic.input_rows(late, num_rows, mixture.ffn_size)
        if value.scales:
            tokens = down.arithmetic.gradient_rows(late, grad.rows, grad.cols)
    with builder.scope():
        hidden_grad = _hidden_gradient(early, mixture) if wanted.x or wanted.gate_up else None
        with early.scope():
            value_grad = _value_gradient(builder, early, mixture, grad, tokens)
            grouped.zero(builder, wanted.weights)
            step = ActivationGradient(
                MAIN,
                mixture.activated()._replace(grad=value_grad),
                grouped.last_end(routing.ends),
                routing.choices,
                mixture.weights,
                value,
                _halves(mixture, hidden_grad) if hidden_grad else (),
                wanted.weights,
            )
            builder.add(step)
        if wanted.x and hidden_grad:
            with early.scope():
                _input_gradient(builder, early, mixture, hidden_grad, wanted.x)
        if wanted.gate_up and hidden_grad:
            assert mixture.x
            factors = (
                Rows(hidden_grad, routing.of_rows(), gate_up.given.rows),
                Rows(mixture.x, routing.of_tokens(), grad.cols),
            )
            grouped.weight_gradient(builder, late, gate_up.arithmetic, factors, wanted.gate_up)
    if wanted.down and value:
        factors = (
            Rows(tokens, routing.of_tokens(), grad.cols),
            Rows(value, routing.of_rows(), mixture.ffn_size),
        )
        grouped.weight_gradient(builder, Scratch(builder), down.arithmetic, factors, wanted.down)


def _input_gradient(
    builder: Builder, scratch: Scratch, mixture: Mixture, hidden_grad: Operand, out: View
) -> None:
    routing, arithmetic = mixture.routing, mixture.gate_up.arithmetic
    rows = arithmetic.output_rows(scratch, routing.choices.rows, out.cols)
    weight = mixture.gate_up.transposed(builder, scratch)
    grouped.multiply(builder, hidden_grad, weight, routing.ends, rows, arithmetic.fast_accum)
    builder.add(Combine(MAIN, rows, routing.rows, None, out))


def _hidden_gradient(scratch: Scratch, mixture: Mixture) -> Operand:
    """Room for the gradient of gate and up's output."""
    arithmetic, cols = mixture.gate_up.arithmetic, mixture.gate_up.given.rows
    if arithmetic.scaling == "block" and mixture.is_gated and mixture.ffn_size % BLOCK:
        arithmetic = arithmetic._replace(scaling="row")  # A block would hold parts of both.
    return arithmetic.gradient_rows(scratch, mixture.hidden.rows, cols)


def _halves(mixture: Mixture, whole: Operand) -> tuple[Operand, ...]:
    """The gate's columns and those of up. The last ones include the padding."""
    ffn = mixture.ffn_size
    if not mixture.is_gated:
        return (whole,)
    return whole.take_cols(0, ffn), whole.take_cols(ffn, whole.data.cols - ffn)


def _value_gradient(
    builder: Builder, scratch: Scratch, mixture: Mixture, grad: View, tokens: Operand
) -> View:
    """The gradient of down's input, without the routing weights. FP8 ``tokens`` get ``grad``."""
    routing, arithmetic = mixture.routing, mixture.down.arithmetic
    result = arithmetic.output_rows(scratch, routing.choices.rows, mixture.ffn_size)
    weight = mixture.down.transposed(builder, scratch)
    rows = arithmetic.gradient_rows(scratch, routing.choices.rows, grad.cols)
    kept = tokens if tokens.scales else None
    builder.add(RowCast(MAIN, Operand(grad), kept, True, spread=Spread(routing.rows, rows)))
    grouped.multiply(builder, rows, weight, routing.ends, result, arithmetic.fast_accum)
    return result.take_cols(0, mixture.ffn_size)
