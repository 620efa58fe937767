"""Calls for the protocol checker, planned as the operations and layers plan them.

A case is a small record; ``case.plan(topology)`` is one rank's part. What a call has to write is
stated here from its shapes, not taken from its schedule.
"""

import contextlib
import itertools
from typing import NamedTuple
from unittest import mock

import torch

import fp8overlap as fo
from fp8overlap._nn import passes
from fp8overlap._nn.autograd import Passes
from fp8overlap._nn.peers import Peers
from fp8overlap._nn.run import Down, Site, Weight, run_block
from fp8overlap._ops.arguments import Arguments
from fp8overlap._schedule import all_reduce, linear, linear_backward, operations, probe
from fp8overlap._schedule.builder import Builder
from fp8overlap._schedule.layer import Layer as PlannedLayer
from fp8overlap._schedule.layer import num_stats, weight_scaling
from fp8overlap._schedule.memory import HEAP, Operand, Scales, Segments, Type, View, scale_shape
from fp8overlap._schedule.shards import Shards
from fp8overlap._schedule.steps import MAIN, Flag, KernelWaitFlag, Move, Place, Product
from fp8overlap._schedule.topology import Options, Topology
from support import checker
from support.checker import Call

from .operations import E4M3, PAIRINGS

ROUTES = ("direct", "staged", "collective")
METHODS = ("auto", "fused", "split", "sequential", "per_shard")
#: The scalings of x and of the weight: plain operands first, then tensor scales.
PAIRS = tuple(sorted(PAIRINGS, key=lambda pair: pair != (None, None)))
#: A layer's scaling and the length of its amax history.
RECIPES = ((None, 0), ("tensor", 0), ("tensor", 4), ("row", 0), ("block", 0))


def operand(region, rows, cols, scaling, gap=0):
    data = View(region, 0, rows, cols, Type.E4M3 if scaling else Type.BF16, cols + gap)
    if scaling is None:
        return Operand(data)
    grid = View.dense(f"{region}_scale", *scale_shape(scaling, rows, cols), Type.FP32)
    return Operand(data, Scales(scaling, grid))


def product(case, index, rows, n):
    return Product(
        operand(f"weight{index}", n, case.k, case.pair[1]),
        View.dense(f"bias{index}", 1, n, case.out_type),
        View(f"out{index}", 0, rows, n, case.out_type, n + case.gap),
    )


def shards_of(case, world):
    """A case's ``rows`` are every rank's, or a tuple that the ranks go through in turn."""
    rows = case.rows if isinstance(case.rows, tuple) else (case.rows,)
    return Shards(tuple(itertools.islice(itertools.cycle(rows), world)), case.sequences)


class AllGather(NamedTuple):
    method: str = "split"
    pair: tuple = ("tensor", "tensor")
    rows: int | tuple = 32
    k: int = 64
    ns: tuple = (48,)
    sequences: int = 1
    return_gathered: bool = False
    num_gemm_streams: int = 2
    #: Elements between the rows of x and of the outputs.
    gap: int = 0
    out_type: Type = Type.BF16

    def plan(self, topology):
        builder = Builder(topology, self.num_gemm_streams, one_collective=True)
        shards = shards_of(self, topology.world)
        scaling, gathered = self.pair[0], None
        x = operand("x", shards.rows[topology.rank], self.k, scaling, self.gap)
        products = [product(self, index, shards.total, n) for index, n in enumerate(self.ns)]
        outputs, scales = [each.out for each in products], ()
        if self.return_gathered:
            by_row = "row" if scaling == "tensor" else scaling
            gathered = operand("gathered", shards.total, self.k, by_row)
            outputs.append(gathered.data)
            scales = (gathered.scales.grid,) if scaling else ()
        operations.all_gather_gemm(builder, shards, x, products, Options(self.method), gathered)
        return Call(builder.finish(outputs), tuple(outputs), scales)


class ReduceScatter(NamedTuple):
    method: str = "split"
    pair: tuple = ("tensor", "tensor")
    #: Rows of each rank's result.
    rows: int | tuple = 32
    k: int = 64
    n: int = 48
    fp8_wire: bool = False
    gap: int = 0
    out_type: Type = Type.BF16
    sequences: int = 1

    def plan(self, topology):
        builder, shards = Builder(topology, one_collective=True), shards_of(self, topology.world)
        x, part, options = self.arguments(shards.total, shards.rows[topology.rank])
        operations.gemm_reduce_scatter(builder, shards, x, part, options)
        return Call(builder.finish([part.out]), (part.out,))

    def arguments(self, x_rows, out_rows):
        x = operand("x", x_rows, self.k, self.pair[0], self.gap)
        return x, product(self, 0, out_rows, self.n), Options(self.method, fp8_wire=self.fp8_wire)


class AllReduce(ReduceScatter):
    def plan(self, topology):
        builder = Builder(topology, one_collective=True)
        x, part, options = self.arguments(self.rows, self.rows)
        all_reduce.gemm_all_reduce(builder, x, part, options)
        return Call(builder.finish([part.out]), (part.out,))


class LinkTest(NamedTuple):
    name: str

    def plan(self, topology):
        if self.name == "bulk":
            return Call(probe.bulk(topology, 3))
        rows = topology.world if self.name == "gather" else 1
        return Call(
            getattr(probe, self.name)(topology), (View.dense("out", rows, probe.WIDTH, Type.FP32),)
        )


class Layer(NamedTuple):
    kind: str = "column"
    sequence_parallel: bool = True
    recipe: tuple = ("tensor", 0)
    method: str = "split"
    #: Tokens of one rank's share of the sequence.
    rows: int | tuple = 32
    k: int = 64
    ns: tuple = (48,)
    sequences: int = 1
    fp8_wire: bool = False
    prequantized: bool = False

    def settings(self, topology, save_input):
        """The planners' layer, and the rows of its input and of its output."""
        (scaling, history), several = self.recipe, topology.world > 1
        shards = shards_of(self, topology.world)
        layer = PlannedLayer(
            self.kind if several else "local",
            shards if self.sequence_parallel and several else None,
            scaling, Type.E5M2, Type.BF16, 0, Options(self.method, fp8_wire=self.fp8_wire),
            View.dense("history", 3, history, Type.FP32) if history else None,
        )  # fmt: skip
        own = shards.rows[topology.rank if layer.shards else 0]
        tokens = shards.total if layer.input_shards else own
        num_scales = 0 if self.prequantized else num_stats(scaling)
        if scaling and save_input:
            shape, num_scales = linear.saved_shapes(scaling, layer.output_shards, tokens, self.k)
            layer = layer._replace(saved_input=View.dense("saved", *shape, Type.E4M3))
        if num_scales or layer.saved_input:
            layer = layer._replace(saved_scales=View.dense("scales", 1, num_scales, Type.FP32))
        return layer, tokens, shards.total if layer.output_shards else own

    def weights(self, layer):
        scaling = layer.weight_scaling if self.prequantized else None
        return [operand(f"weight{i}", n, self.k, scaling) for i, n in enumerate(self.ns)]


class Forward(NamedTuple):
    layer: Layer = Layer()
    save_input: bool = True

    def plan(self, topology):
        case, builder = self.layer, Builder(topology, one_collective=True)
        # An FP8 weight is frozen, so its layer saves no input.
        layer, tokens, out_rows = case.settings(topology, self.save_input and not case.prequantized)
        products = [
            Product(
                weight,
                None if index % 2 else View.dense(f"bias{index}", 1, n, Type.BF16),
                View.dense(f"out{index}", out_rows, n, Type.BF16),
            )
            for index, (weight, n) in enumerate(zip(case.weights(layer), case.ns, strict=True))
        ]
        linear.forward(builder, layer, View.dense("x", tokens, case.k, Type.BF16), products)
        outputs = tuple(each.out for each in products)
        saved = filter(None, [layer.saved_input, layer.saved_scales])
        return Call(builder.finish(outputs), outputs, tuple(saved))


class Backward(NamedTuple):
    layer: Layer = Layer()
    wants_input: bool = True
    #: For each weight in turn: None, "return" or "accumulate".
    wants_weights: tuple = ("return",)
    wants_bias: bool = False

    def plan(self, topology):
        case, builder = self.layer, Builder(topology)
        layer, tokens, out_rows = case.settings(topology, save_input=True)
        if not (self.wants_input or any(self.wants_weights)):
            layer = layer._replace(history=None)  # No gradient is cast.
        wgrads, returned = [], View.dense("grad_weights", 0, case.k, Type.FP32)
        for index, (n, want) in enumerate(zip(case.ns, itertools.cycle(self.wants_weights))):
            out = View.dense(f"main_grad{index}", n, case.k, Type.FP32)
            if want == "return":
                out = returned = returned.take_rows(returned.rows, n)
            wgrads.append(want and linear_backward.WeightGrad(out, want == "accumulate"))
        dgrad = None
        sums = [
            View.dense(f"sum{index}", 1, n, Type.FP32) if self.wants_bias else None
            for index, n in enumerate(case.ns)
        ]
        # Layers never run a backward pass that is asked for nothing.
        if self.wants_input or not (any(wgrads) or self.wants_bias):
            dgrad = View.dense("grad_x", tokens, case.k, Type.BF16)
        gradients = linear_backward.Gradients(
            tuple(operand(f"grad{i}", out_rows, n, None) for i, n in enumerate(case.ns)),
            tuple(case.weights(layer)),
            None if layer.scaling else View.dense("x", tokens, case.k, Type.BF16),
            dgrad, tuple(wgrads), tuple(sums),
        )  # fmt: skip
        linear_backward.backward(builder, layer, gradients)
        outputs = tuple(filter(None, [*(grad.out for grad in wgrads if grad), dgrad, *sums]))
        updated = [grad.out for grad in wgrads if grad and grad.accumulate]
        updated += [layer.history] if layer.history else []
        return Call(builder.finish(outputs), outputs, updated=tuple(updated))


class Block(NamedTuple):
    """A pass of ``fo.mlp``, or with ``down=False`` of a column layer with a norm.

    It is planned from the call that the function makes, on tensors whose memory is never touched.
    """

    layer: Layer = Layer(ns=(48, 48))
    norm: str | None = "LayerNorm"
    down: bool = True
    residual: bool = True
    #: For backward, what is wanted: a letter for x, for the norm, and for each weight; the biases.
    wants: tuple | None = None
    cached: bool = False
    x_is_kept: bool = False

    def forward(self, topology):
        case, (scaling, history) = self.layer, self.layer.recipe
        shards, ranks = shards_of(case, topology.world), Peers("", topology.rank, topology.world)
        sizes = [rows // case.sequences for rows in shards.rows]
        rows = sizes[topology.rank] if case.sequence_parallel else sum(sizes)
        x = torch.empty(case.sequences, rows, case.k, dtype=torch.bfloat16)
        wire = torch.float8_e4m3fn if case.fp8_wire else None
        options = {"wire_dtype": wire, "fast_accum": not self.wants}
        recipe = fo.Recipe("delayed" if history else scaling, **options)

        def projection(n, k):
            weight = x.new_empty(n, k)
            if case.prequantized:
                kind = weight_scaling(scaling)
                scale = torch.empty(scale_shape(kind, n, k))
                weight = fo.QuantizedTensor(torch.empty(n, k, dtype=E4M3), scale, kind)
            return Weight.of(weight, x.new_empty(n), recipe)._replace(
                history=torch.empty(3, history)
            )

        firsts, calls = [projection(n, case.k) for n in case.ns], []
        norm = self.norm and getattr(torch.nn, self.norm)(case.k)

        def record(passes, block, tensors, *ranks):
            calls.append((block, tensors))
            raise StopIteration

        site = Site(
            "block", ranks, case.sequence_parallel, 1, case.method, sizes, None, self.x_is_kept
        )
        down = Down(projection(case.k, case.ns[0]), "silu", residual=self.residual)
        with mock.patch.object(Passes, "run", record), contextlib.suppress(StopIteration):
            run_block(
                site, "column", x, *((firsts, norm, down) if self.down else (firsts[:1], norm))
            )
        ((block, tensors),) = calls
        for cast in block.weight_casts() if self.cached else ():
            tensors[cast.cache] = torch.empty(cast.stage.cache(tensors).num_bytes, dtype=E4M3)
        return passes.Forward(block, True, not case.prequantized), tensors

    def plan(self, topology):
        call, tensors = self.forward(topology)
        if self.wants:
            x, norm, weights, biases = self.wants
            names = call.block.weights
            weights = "-" * len(names) if self.layer.prequantized else weights[-len(names) :]
            for name, result in call.results(tensors).items():
                tensors["grad" if name == "out" else name] = result.like(tensors["x"])
            wants = {key: "r" for key in tensors if key.startswith("norm_") and norm}
            for each, weight, bias in zip(names, weights, biases[-len(names) :], strict=True):
                wants |= {each.weight: weight, each.bias: bias}
                if weight == "a":
                    tensors[each.main_grad] = torch.empty(tensors[each.weight].shape)
            wants["x"] = "r" if x or set(wants.values()) == {"-"} else "-"
            sets = (frozenset(key for key in wants if wants[key] == want) for want in "ra")
            call = passes.Backward(call, tensors["x"].shape, *sets)
            for key in {
                key for stage in call.forward.block.stages for key in stage.names.histories
            }:
                if key not in call.histories:
                    tensors.pop(key, None)
        results = call.results(tensors)
        arguments = Arguments(call.name, topology, tensors, results)

        def views(names, *starts):
            found = (n for n in names if n.startswith(starts) or n.endswith(starts[0]))
            return tuple(map(arguments.output, found))

        outputs, updated = views(results, "out", "grad"), ()
        saved = views(results, "saved")
        if self.wants:
            outputs += views(tensors, "main_grad")
            updated = views(tensors, "main_grad", "amax_history")
        if (
            self.wants and not self.down
        ):  # A column layer's bias gradient owes nothing to the peers.
            saved = views(results, "grad_bias")
            outputs = tuple(each for each in outputs if each not in saved)
        return Call(call.plan(arguments), outputs, saved, updated)


class Chain(NamedTuple):
    """Two MLPs without activations in one schedule: two gathers and two scatters."""

    method: str = "split"
    scaling: str | None = "tensor"
    rows: int | tuple = 32
    sequences: int = 1
    features: int = 64
    scoped: bool = True

    def plan(self, topology):
        builder, shards = Builder(topology), shards_of(self, topology.world)
        size, own = self.features, shards.rows[topology.rank]
        options = Options(self.method)

        def run(kind, name, x, out):
            layer = PlannedLayer(kind, shards, self.scaling, Type.E5M2, Type.BF16, 0, options)
            weight = Operand(View.dense(name, size, size, Type.BF16))
            with builder.scope() if self.scoped else contextlib.nullcontext():
                linear.forward(builder, layer, x, [Product(weight, None, out)])

        x, out = (View.dense(region, own, size, Type.BF16) for region in ("x", "out"))
        between, hidden = (builder.matrix(rows, size, Type.BF16) for rows in (own, shards.total))
        for index, (source, target) in enumerate([(x, between), (between, out)]):
            run("column", f"up{index}", source, hidden)
            run("row", f"down{index}", hidden, target)
        return Call(builder.finish([out]), (out,))


class KernelStores(NamedTuple):
    """Each rank's kernel converts "x" into the next rank's heap, and that rank copies it out."""

    rows: int = 5

    def plan(self, topology):
        builder = Builder(topology, num_gemm_streams=0)
        x = View.dense("x", self.rows, 24, Type.BF16)
        out = View.dense("out", self.rows, 24, Type.FP32)
        inbox, channel = builder.matrix(self.rows, 24, Type.FP32, HEAP), builder.channel()
        builder.publish()
        builder.repack(MAIN, [Move(Segments(x), Segments(inbox.on(topology.receiver(1))))])
        builder.publish(announce=Flag(Place.POLLED, channel, topology.rank))
        senders = map(topology.sender, range(1, topology.world))
        builder.add(KernelWaitFlag(MAIN, tuple(Flag(Place.POLLED, channel, r) for r in senders)))
        builder.copy(MAIN, inbox, out)
        return Call(builder.finish([out]), (out,))


def plan(case, world, *machine, **named):
    """Every rank's part in a call. The other arguments are the topology's, from its route on."""
    topology = Topology(0, world, *machine, **named)
    topology = topology._replace(stores=topology.stores and topology.route == "direct")
    return [case.plan(topology._replace(rank=rank)) for rank in range(world)]


def prove(case, world, route="direct", **machine):
    checker.check([plan(case, world, route, **machine)], route)
