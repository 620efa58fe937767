"""Calls for the protocol checker, planned as the operations and layers plan them.

A case is a small record; ``case.plan(topology)`` is one rank's part. What a call has to write is
stated here from its shapes, not taken from its schedule.
"""

import itertools
from typing import NamedTuple

from fp8overlap._schedule import checker, linear, operations, probe
from fp8overlap._schedule.checker import Call
from fp8overlap._schedule.linear import padded
from fp8overlap._schedule.memory import Operand, Scales, Type, View, scale_grid, scale_shape
from fp8overlap._schedule.steps import Product
from fp8overlap._schedule.topology import Options, Topology
from support.operations import PAIRINGS

ROUTES = ("direct", "staged", "collective")
METHODS = ("auto", "fused", "split", "sequential", "per_shard")
#: The scalings of x and of the weight.
#: Plain operands first, then tensor scales.
PAIRS = tuple(sorted(PAIRINGS, key=lambda pair: pair != (None, None)))
#: A layer's scaling and the length of its amax history.
RECIPES = ((None, 0), ("tensor", 0), ("tensor", 4), ("row", 0), ("block", 0))


def operand(region, rows, cols, scaling, gap=0):
    data = View(region, 0, rows, cols, Type.E4M3 if scaling else Type.BF16, cols + gap)
    if scaling is None:
        return Operand(data)
    grid = View.dense(f"{region}_scale", *scale_shape(scaling, rows, cols), Type.FP32)
    return Operand(data, Scales(scaling, grid))


def product(case, index, rows, width):
    return Product(
        operand(f"weight{index}", width, case.depth, case.pair[1]),
        View.dense(f"bias{index}", 1, width, case.out_type),
        View(f"out{index}", 0, rows, width, case.out_type, width + case.gap),
    )


class AllGather(NamedTuple):
    method: str = "split"
    pair: tuple = ("tensor", "tensor")
    rows: int = 32
    depth: int = 64
    widths: tuple = (48,)
    segment_rows: int | None = None
    return_gathered: bool = False
    num_lanes: int = 2
    #: Elements between the rows of x and of the outputs.
    gap: int = 0
    out_type: Type = Type.BF16

    def plan(self, topology):
        world, scaling = topology.world, self.pair[0]
        x = operand("x", self.rows, self.depth, scaling, self.gap)
        products = [
            product(self, index, world * self.rows, width)
            for index, width in enumerate(self.widths)
        ]
        schedule, _, floats = operations.all_gather_gemm(
            topology, x, products, Options(self.method), segment_rows=self.segment_rows,
            return_gathered=self.return_gathered, num_lanes=self.num_lanes,
        )  # fmt: skip
        outputs, scales = [each.out for each in products], []
        if self.return_gathered:
            outputs.append(View.dense("gathered", world * self.rows, self.depth, x.data.type))
        if self.return_gathered and scaling:
            used = x.scales.grid.rows * x.scales.grid.cols
            scales.append(View("gathered_scale", 0, world, used, Type.FP32, floats))
        # The scale of an empty shard says nothing, so it may be written or not.
        if not x.data.num_bytes:
            return Call(schedule, tuple(outputs), updated=tuple(scales))
        return Call(schedule, tuple(outputs), tuple(scales))


class ReduceScatter(NamedTuple):
    method: str = "split"
    pair: tuple = ("tensor", "tensor")
    #: Rows of each rank's result.
    rows: int = 32
    depth: int = 64
    width: int = 48
    fp8_wire: bool = False
    gap: int = 0
    out_type: Type = Type.BF16

    def plan(self, topology):
        return self.plan_with(operations.gemm_reduce_scatter, topology, self.rows * topology.world)

    def plan_with(self, planner, topology, x_rows):
        x = operand("x", x_rows, self.depth, self.pair[0], self.gap)
        part = product(self, 0, self.rows, self.width)
        options = Options(self.method, fp8_wire=self.fp8_wire)
        return Call(planner(topology, x, part, options), (part.out,))


class AllReduce(ReduceScatter):
    def plan(self, topology):
        return self.plan_with(operations.gemm_all_reduce, topology, self.rows)


class LinkTest(NamedTuple):
    polled: bool

    def plan(self, topology):
        polled = self.polled and topology.route != "collective"
        out = View.dense("out", 1 if polled else topology.world, probe.WIDTH, Type.FP32)
        return Call((probe.total if polled else probe.gather)(topology), (out,))


class Layer(NamedTuple):
    kind: str = "column"
    sequence_parallel: bool = True
    recipe: tuple = ("tensor", 0)
    method: str = "split"
    #: Tokens of one rank's share of the sequence.
    rows: int = 32
    depth: int = 64
    widths: tuple = (48,)
    segment_rows: int | None = None
    fp8_wire: bool = False
    prequantized: bool = False

    def settings(self, topology):
        scaling, history = self.recipe
        several = topology.world > 1
        return linear.Layer(
            self.kind if several else "local", self.sequence_parallel and several, scaling,
            Type.E5M2, Type.BF16, history, 0, Options(self.method, fp8_wire=self.fp8_wire),
            self.segment_rows,
        )  # fmt: skip

    def tokens(self, topology):
        """The rows of the input and of the output."""
        layer, whole = self.settings(topology), self.rows * topology.world
        if layer.gathers_input:
            return self.rows, whole
        return (whole, self.rows) if layer.gathers_gradient else (self.rows, self.rows)

    def weights(self, layer):
        if layer.scaling and not self.prequantized:
            return [operand(f"weight{i}", n, self.depth, None) for i, n in enumerate(self.widths)]
        scaling = layer.scaling and layer.weight_scaling
        return [
            operand(f"weight{i}", padded(n), padded(self.depth), scaling)
            for i, n in enumerate(self.widths)
        ]


class Forward(NamedTuple):
    layer: Layer = Layer()
    save_input: bool = True

    def plan(self, topology):
        case = self.layer
        layer, (tokens, out_rows) = case.settings(topology), case.tokens(topology)
        x = View.dense("x", tokens, case.depth if layer.scaling else padded(case.depth), Type.BF16)
        has_bias = [index % 2 == 0 for index in range(len(case.widths))]
        weights = case.weights(layer)
        schedule, _ = linear.forward(topology, layer, x, weights, has_bias, self.save_input)
        outputs = [
            View.dense(f"out{index}", out_rows, padded(width), Type.BF16)
            for index, width in enumerate(case.widths)
        ]
        saved = []
        if self.save_input and layer.scaling:
            shape = linear.saved_layout(layer.gathers_input, tokens, case.depth)
            saved.append(View.dense("saved", *shape, Type.E4M3))
            saved.append(scale_grid("saved_scale", 0, layer.activation_scaling, *shape))
        if linear.keeps_weight_scale(layer.scaling, len(weights), case.prequantized):
            saved.append(View.dense("stats", 1, 1, Type.FP32))
        if layer.history:
            saved.append(View.dense("stats", 1, 2, Type.FP32, offset=4))
        return Call(schedule, tuple(outputs), tuple(saved))


class Backward(NamedTuple):
    layer: Layer = Layer()
    wants_input: bool = True
    #: For each weight in turn: None, "return" or "accumulate".
    wants_weights: tuple = ("return",)
    wants_bias: bool = False

    def plan(self, topology):
        case = self.layer
        layer, (tokens, out_rows) = case.settings(topology), case.tokens(topology)
        depth, widths = padded(case.depth), case.widths
        grads = [View.dense(f"grad{i}", out_rows, n, Type.BF16) for i, n in enumerate(widths)]
        weights, x = case.weights(layer), None
        if layer.scaling is None:
            x = View.dense("saved", tokens, depth, Type.BF16)
            total = sum(map(padded, widths))
            pieces = [(sum(map(padded, widths[:i])), padded(n)) for i, n in enumerate(widths)]
            grads = [View.dense("grad0", out_rows, total, Type.BF16).take_cols(*p) for p in pieces]
            weights = [operand("weight0", total, depth, None).take_rows(*p) for p in pieces]
        wanted = tuple(
            want
            and linear.WeightGrad(
                View.dense(f"grad_weight{i}", n, depth, Type.FP32), want == "accumulate"
            )
            for i, (n, want) in enumerate(zip(widths, itertools.cycle(self.wants_weights)))
        )
        wants_bias = self.wants_bias and layer.gathers_gradient
        # Layers never run a backward pass that is asked for nothing.
        wants_input = self.wants_input or not (any(wanted) or wants_bias)
        gradients = linear.Gradients(
            tuple(grads), tuple(weights), x, tokens, wants_input, wanted, wants_bias
        )
        outputs = [grad.out for grad in wanted if grad]
        updated = [grad.out for grad in wanted if grad and grad.accumulate]
        if wants_input:
            outputs.append(View.dense("grad_x", tokens, depth, Type.BF16))
        if wants_bias:
            outputs.append(View.dense("grad_bias", 1, padded(widths[0]), Type.FP32))
        if layer.history:
            updated.append(View.dense("history", 3, layer.history, Type.FP32))
        schedule, _ = linear.backward(topology, layer, gradients)
        return Call(schedule, tuple(outputs), updated=tuple(updated))


def plan(case, world, route="direct", hopper=True, link_rate=370.0, one_queue=False):
    """Every rank's part in a call."""
    machine = (world, route, hopper, link_rate, one_queue)
    return [case.plan(Topology(rank, *machine)) for rank in range(world)]


def prove(case, world, route="direct", **machine):
    checker.check([plan(case, world, route, **machine)], route)
