"""Plans both passes of one rank's experts. expert_steps.py explains the words.

::

    forward    route | cast and spread x | gate and up | activation | down | weighted sum
    backward   cast and spread dy | down's dgrad | activation | gate and up's dgrad | sum | wgrads

The routing weights are applied last in forward, so the rows of ``dy`` need none. Their gradient is
the dot product of the activation with its gradient, so the output of down need not be saved.

Tokens come from an ``Incoming``, and their sums go to an ``Outgoing``. On one rank those are plain
matrices. parallel_experts.py has the ones that communicate.
"""

from __future__ import annotations

from typing import NamedTuple

from . import grouped
from .builder import Builder
from .expert_steps import ActivationGradient, Combine, Groups, Ids, Route, Spread, SpreadRows
from .grouped import Arena, GroupedWeight, Grouping, Rows, Scratch, WeightGradient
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

    def sort(self, builder: Builder, ids: Ids) -> None:
        """Queues ``Route``."""
        num_choices, num_blocks = self.rows.rows * self.rows.cols, 1
        if num_choices > _CHOICES_OF_ONE_BLOCK:
            num_blocks = min(ceil_div(num_choices, _CHOICES_A_BLOCK), _MAX_ROUTING_BLOCKS)
        builder.add(Route(MAIN, ids, *self, builder.matrix(num_blocks, self.ends.cols, Type.INT32)))

    def of_rows(self) -> Groups:
        return Groups(self.ends.cols, ends=self.ends)

    def of_tokens(self) -> Groups:
        return self.of_rows()._replace(choices=self.choices, top_k=self.rows.cols)


class Mixture(NamedTuple):
    """What both passes work on. The tokens are all ranks', and the experts this rank's."""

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
    #: Over how many ranks the experts are shared out.
    world: int = 1

    @property
    def grouping(self) -> Grouping:
        rows = self.routing.rows
        usual_rows = ceil_div(rows.rows * rows.cols, self.world)
        return Grouping(self.routing.ends, usual_rows, self.down.arithmetic.fast_accum)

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


class Incoming:
    """The input or the output's gradient, [tokens, hidden], on its way to the experts' rows."""

    def __init__(self, builder: Builder, source: Operand) -> None:
        self._builder, self._source = builder, source

    def spread(self, rows: View, target: Operand, kept: Operand | None) -> None:
        """``kept`` is room for the tokens in FP8, if a weight's gradient needs them."""
        spread = Spread(rows, target)
        if self._source.scales:
            self._builder.add(SpreadRows(MAIN, self._source, spread))
        else:
            self._builder.add(RowCast(MAIN, self._source, kept, True, spread=spread))
            self._source = kept or self._source

    def whole(self) -> Operand:
        """All tokens, as a weight's gradient takes them."""
        return self._source


class Outgoing:
    """The output or a gradient, which has a row for each token."""

    def __init__(self, out: View) -> None:
        #: The matrices to write, by their first columns.
        self.slabs = {0: out}

    def send(self, first_col: int = 0) -> None:
        """Says that a slab has been written."""

    def finish(self) -> None:
        """Completes the result, once all slabs have been sent."""

    def zero(self, builder: Builder) -> None:
        for first_col, slab in self.slabs.items():
            grouped.zero(builder, slab)
            self.send(first_col)
        self.finish()


class Gradients(NamedTuple):
    """Those that backward is to compute."""

    x: Outgoing | None
    #: FP32 [tokens, top_k].
    weights: Outgoing | None
    gate_up: WeightGradient | None
    down: WeightGradient | None


def forward(
    builder: Builder,
    mixture: Mixture,
    x: Incoming,
    ids: Ids | None,
    out: Outgoing,
    is_sorted: bool = False,
) -> None:
    """``ids`` may be absent if the choices are sorted, and the tokens cast, already."""
    gate_up, down, routing = mixture.gate_up, mixture.down, mixture.routing
    scratch, grouping, num_rows = Scratch(builder), mixture.grouping, mixture.hidden.rows
    if not num_rows:
        out.zero(builder)
        return
    # The longest kernel comes first, so that the host can queue the short ones meanwhile.
    weight = gate_up.forward(builder)
    if ids and not is_sorted:
        routing.sort(builder, ids)
    rows = gate_up.arithmetic.input_rows(scratch, num_rows, gate_up.in_features)
    x.spread(routing.rows, rows, kept=mixture.x if rows.scales else None)
    grouping._replace(ids=ids).multiply(builder, rows, weight, mixture.hidden)
    weight = down.forward(builder)
    rows = down.arithmetic.input_rows(scratch, num_rows, mixture.ffn_size)
    builder.add(RowCast(MAIN, mixture.activated(), rows, True, grouped.last_end(routing.ends)))
    for first_col, slab in out.slabs.items():
        outputs = down.arithmetic.output_rows(scratch, num_rows, slab.cols)
        grouping.multiply(builder, rows, weight, outputs, first_col)
        builder.add(Combine(MAIN, outputs, routing.rows, mixture.weights, slab))
        out.send(first_col)
    out.finish()


def backward(builder: Builder, mixture: Mixture, grad: Incoming, wanted: Gradients) -> None:
    """``grad`` is that of the output."""
    gate_up, down, routing = mixture.gate_up, mixture.down, mixture.routing
    num_rows, hidden_size, value = mixture.hidden.rows, gate_up.in_features, None
    routing = routing._replace(choices=routing.choices.take_rows(0, num_rows))
    sums = [each for each in (wanted.weights, wanted.x) if each]
    if not num_rows:
        grad.whole()  # The peers' messages have to be awaited, even if they are empty.
        grouped.zero(builder, wanted.gate_up, wanted.down)
        for each in sums:
            each.zero(builder)
        return
    scratch, kept = Scratch(builder), None
    if wanted.down:
        value = down.arithmetic.input_rows(scratch, num_rows, mixture.ffn_size)
        if value.scales:
            kept = down.arithmetic.gradient_rows(scratch, routing.rows.rows, hidden_size)
    hidden_grad = _hidden_gradient(scratch, mixture) if wanted.x or wanted.gate_up else None
    # On several ranks the tokens are still on their way, and this fills the time.
    transposed = gate_up.transposed(builder) if wanted.x and mixture.world > 1 else None
    source = mixture.activated()._replace(grad=_value_gradient(builder, mixture, grad, kept))
    weight_grads = wanted.weights.slabs[0] if wanted.weights else None
    grouped.zero(builder, weight_grads)
    results = value, _halves(mixture, hidden_grad) if hidden_grad else (), weight_grads
    end = grouped.last_end(routing.ends)
    builder.add(ActivationGradient(MAIN, source, end, routing.choices, mixture.weights, *results))
    if wanted.weights:
        wanted.weights.send()
    if wanted.x and hidden_grad:
        rows = gate_up.arithmetic.output_rows(scratch, num_rows, hidden_size)
        transposed = transposed or gate_up.transposed(builder)
        mixture.grouping.multiply(builder, hidden_grad, transposed, rows)
        builder.add(Combine(MAIN, rows, routing.rows, None, wanted.x.slabs[0]))
        wanted.x.send()
    if wanted.gate_up and hidden_grad:
        assert mixture.x
        factors = (
            Rows(hidden_grad, routing.of_rows(), gate_up.given.rows),
            Rows(mixture.x, routing.of_tokens(), hidden_size),
        )
        grouped.weight_gradient(builder, gate_up.arithmetic, factors, wanted.gate_up)
    if wanted.down and value:
        factors = (
            Rows(grad.whole(), routing.of_tokens(), hidden_size),
            Rows(value, routing.of_rows(), mixture.ffn_size),
        )
        grouped.weight_gradient(builder, down.arithmetic, factors, wanted.down)
    for each in sums:
        each.finish()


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
    builder: Builder, mixture: Mixture, grad: Incoming, kept: Operand | None
) -> View:
    """The gradient of down's input, without the routing weights."""
    arithmetic, num_rows, scratch = mixture.down.arithmetic, mixture.hidden.rows, Scratch(builder)
    result = arithmetic.output_rows(scratch, num_rows, mixture.ffn_size)
    weight = mixture.down.transposed(builder)
    rows = arithmetic.gradient_rows(scratch, num_rows, mixture.down.given.rows)
    grad.spread(mixture.routing.rows, rows, kept)
    mixture.grouping.multiply(builder, rows, weight, result)
    return result.take_cols(0, mixture.ffn_size)
