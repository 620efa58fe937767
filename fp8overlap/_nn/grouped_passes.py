"""Both passes of the experts and of ``grouped_linear``: their checks, results and plans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import INDEX_TYPES, TYPES, WIDE_DTYPES
from .._ops import prepared
from .._ops.arguments import Arguments, Result, check_devices
from .._ops.operators import Sizes
from .._schedule import experts, grouped, parallel_experts
from .._schedule.builder import Builder
from .._schedule.expert_steps import Ids, Stack
from .._schedule.experts import Incoming, Mixture, Outgoing
from .._schedule.grouped import HANDED_ON, Arena, WeightGradient
from .._schedule.memory import Operand, Segments, Type, View
from .._schedule.sources import Activation
from .._schedule.staging import padded
from .._schedule.steps import MAIN, Move, Schedule
from .autograd import check_backward_tensors
from .grouped_block import CACHED, DOWN, GATE_UP, HIDDEN, ROUTING_WEIGHTS, SAVED, GroupedBlock

_MAX_ROWS = 2**31 - 1


class Layout(NamedTuple):
    """Where forward puts what backward needs, and what it computes while the tokens travel."""

    #: None for ``grouped_linear``.
    routing: experts.Routing | None
    #: All ranks' routing weights, if they are gathered.
    routing_weights: View | None
    #: The cast input, if it is gathered or the first weight may want a gradient.
    x: Operand | None
    #: With the "tensor" recipe, a column for each weight: see ``GroupedWeight``.
    largest_scales: list[View]
    #: The weights that are cast early.
    casts: list[Stack]


class GroupedForward(NamedTuple):
    """The whole forward pass; or its second call, if the block's rows have been counted."""

    block: GroupedBlock
    #: Whether a backward pass may follow, and whether that may want the first weight's gradient.
    saves: bool
    saves_x: bool

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def keeps_x(self) -> bool:
        return self.saves_x and not (self.block.scaling or self.block.gathers)

    def check(self, tensors: Tensors) -> None:
        block, x = self.block, tensors["x"]
        if x.dtype not in WIDE_DTYPES:
            raise TypeError(
                f"{self.name}: x is {x.dtype}; cast it to bfloat16, float16 or float32."
            )
        check_devices(self.name, {key: each for key, each in tensors.items() if "main_" not in key})
        block.check_weights(tensors)
        (_check_experts if block.activation else _check_grouped_linear)(self.name, tensors)
        if block.tokens.counts is not None and not block.gathers:
            block.tokens.scattered(self.name, x.shape)

    def results(self, tensors: Tensors) -> dict[str, Result]:
        self.check(tensors)
        block, x = self.block, tensors["x"]
        out = Result((*x.shape[:-1], tensors[block.weights[-1]].shape[1]), block.out_dtype)
        saved = self.saved_results(tensors, x.shape)
        return {"out": out, **{key: each for key, each in saved.items() if key not in tensors}}

    def saved_results(self, tensors: Tensors, x_shape: Sequence[int]) -> dict[str, Result]:
        if not self.saves:
            return {}
        self.lay_out(arena := Arena(SAVED), Arena(""), tensors, x_shape)
        results = {SAVED: Result((arena.num_bytes,), torch.uint8)}
        if self.block.activation:
            results[HIDDEN] = Result(self._hidden_shape(tensors, x_shape), self.block.wide_dtype)
        return results

    def num_choices(self, tensors: Tensors, x_shape: Sequence[int]) -> int:
        return self.block.num_tokens(x_shape) * tensors[ROUTING_WEIGHTS].shape[-1]

    def _hidden_shape(self, tensors: Tensors, x_shape: Sequence[int]) -> tuple[int, int]:
        """That of gate and up's output."""
        rows = self.block.num_rows or self.num_choices(tensors, x_shape)
        return rows, padded(tensors[GATE_UP].shape[1])

    def lay_out(
        self, saved: Arena, passing: Arena, tensors: Tensors, x_shape: Sequence[int]
    ) -> Layout:
        """What is not saved goes into ``passing``."""
        block, tokens = self.block, self.block.num_tokens(x_shape)
        count, arena = tensors[block.weights[0]].shape[0], saved if self.saves else passing
        routing = factors = x = None
        largest, casts = [], []
        if block.activation:
            top_k = tensors[ROUTING_WEIGHTS].shape[-1]
            routing = experts.Routing.lay_out(arena, tokens, top_k, count)
            factors = arena.matrix(tokens, top_k, Type.FP32) if block.gathers else None
        if self.saves and block.scaling == "tensor":
            largest = [arena.matrix(count, 1, Type.FP32) for _ in block.weights]
        if block.gathers or (self.saves_x and block.scaling):
            x = block.arithmetic.input_rows(saved if self.saves_x else passing, tokens, x_shape[-1])
        if (block.gathers or block.num_rows) and block.weight_casts() and CACHED not in tensors:
            casts = [each.lay_out_forward(passing) for each in block.shaped_weights(tensors)]
        return Layout(routing, factors, x, largest, casts)

    def planned(
        self, arguments: Arguments, passing: Arena, x_shape: Sequence[int], hidden: Arena
    ) -> tuple[Mixture | grouped.SortedRows, list[Move]]:
        """The block as the planners take it, and the moves that save its cached weights' scales.

        The output of gate and up goes into ``hidden``, unless the call has a tensor for it.
        """
        block, tensors = self.block, arguments.tensors
        if self.saves:  # Saved-tensor hooks may bring it back with other strides or alignment.
            arguments.matrix(SAVED, torch.uint8, dense=True)
        layout = self.lay_out(Arena(SAVED), passing, tensors, x_shape)
        x = Operand(arguments.matrix("x")) if self.keeps_x else layout.x
        weights, moves = block.planned_weights(arguments), []
        for index, (weight, kept) in enumerate(zip(weights, layout.largest_scales, strict=False)):
            if weight.largest_scales:  # A checkpoint's backward pass may lack the cache.
                moves.append(Move(Segments(weight.largest_scales), Segments(kept)))
            else:
                weights[index] = weight._replace(largest_scales=kept)
        for index, cast in enumerate(layout.casts):
            weights[index] = weights[index]._replace(early=cast)
        if layout.routing is None:
            offsets = arguments.matrix("offsets", torch.int32)
            return grouped.SortedRows(offsets, weights[0], x), moves
        if HIDDEN in arguments:
            outputs = arguments.matrix(HIDDEN, block.wide_dtype, dense=True)
        else:
            outputs = hidden.matrix(*self._hidden_shape(tensors, x_shape), TYPES[block.wide_dtype])
        activation = Activation[block.activation.upper()]
        factors = layout.routing_weights or arguments.matrix(ROUTING_WEIGHTS)
        rest = factors, layout.routing, x, outputs, block.tokens.world
        return Mixture(weights[0], weights[1], activation, *rest), moves

    def own_arguments(self, arguments: Arguments) -> parallel_experts.Dispatch:
        block, tensors = self.block, arguments.tensors
        # In ``results`` this check would bound the token count of a traced graph.
        if (choices := self.num_choices(tensors, tensors["x"].shape)) > _MAX_ROWS:
            raise ValueError(
                f"{self.name}: the tokens make {choices} choices; the limit is {_MAX_ROWS}. Split "
                "them."
            )
        matrix = arguments.matrix("expert_ids", tensors["expert_ids"].dtype, dense=block.gathers)
        count, (rank, world, *_) = len(tensors[DOWN]), block.tokens
        weights = arguments.matrix(ROUTING_WEIGHTS, torch.float32) if block.gathers else None
        ids = Ids(matrix, count * world, count * rank)
        return parallel_experts.Dispatch(arguments.matrix("x"), ids, weights)

    def plan(self, arguments: Arguments) -> Schedule:
        block, x_shape = self.block, arguments.tensors["x"].shape
        builder = new_builder(self, block, arguments, one_collective=not block.gathers)
        is_second, scratch = HANDED_ON in arguments, grouped.Scratch(builder)
        passing = Arena(HANDED_ON) if is_second else scratch
        layer, moves = self.planned(arguments, passing, x_shape, scratch)
        out = arguments.output("out")
        if not isinstance(layer, Mixture):
            grouped.linear_forward(builder, layer, arguments.matrix("x"), out)
        elif block.tokens.world == 1:
            x, ids, *_ = self.own_arguments(arguments)
            experts.forward(builder, layer, Incoming(builder, Operand(x)), ids, Outgoing(out))
        else:
            own, journey = self.own_arguments(arguments), block.journey(x_shape)
            parallel_experts.forward(builder, journey, layer, own, out, is_second)
        builder.repack(MAIN, [] if is_second else moves)
        return builder.finish([out])

    def describe(self, tensors: Tensors, x_shape: Sequence[int] | None = None) -> str:
        block, shape = self.block, tensors["x"].shape if x_shape is None else x_shape
        weights = tensors[ROUTING_WEIGHTS]
        ids = f", {tensors['expert_ids'].dtype} ids" if block.gathers and x_shape is None else ""
        return (
            f"x {block.tokens.describe(shape) if block.gathers else list(shape)}, "
            f"top_k={weights.shape[-1]}{ids}, {GATE_UP} {list(tensors[GATE_UP].shape)}, "
            f"{block.activation}, scaling={block.scaling}, {block.precision.grad_dtype} gradients, "
            f"out {block.out_dtype}, sequence_parallel={block.gathers}, method={block.method}"
        )


def new_builder(
    call: prepared.Call, block: GroupedBlock, arguments: Arguments, **options: Any
) -> Builder:
    """``options`` are those of ``Arguments.builder``."""
    if block.tokens.world > 1 and prepared.communicates(call):
        block.tokens.check_place(call.name, arguments.topology)
    return arguments.builder(0, **options)


class GroupedBackward(NamedTuple):
    forward: GroupedForward
    x_shape: Sizes
    #: The names of the inputs whose gradients are results.
    returned: frozenset[str]
    #: The names of the weights whose gradients are added to their main gradients.
    accumulated: frozenset[str]
    #: The names of the saved tensors that it may overwrite.
    spent: frozenset[str] = frozenset()

    @property
    def name(self) -> str:
        return f"{self.forward.name} backward"

    @property
    def communicates(self) -> bool:
        return self.forward.block.gathers or bool(self.returned & {"x", ROUTING_WEIGHTS})

    @property
    def written(self) -> list[str]:
        return [f"main_grad_{key}" for key in self.forward.block.weights]

    def results(self, tensors: Tensors) -> dict[str, Result]:
        block, x_shape = self.forward.block, tuple(self.x_shape)
        saved = self.forward.saved_results(tensors, x_shape)
        shapes = {key: each.shape for key, each in saved.items()} | {"x": x_shape}
        main_grads = {key: f"main_grad_{key}" for key in block.weights}
        block.check_weights(tensors)
        check_backward_tensors(block.name, tensors, shapes, main_grads)
        results = {
            f"grad_{key}": Result(tuple(tensors[key].shape), tensors[key].dtype)
            for key in block.weights
            if key in self.returned
        }
        if "x" in self.returned:
            results["grad_x"] = Result(x_shape, block.out_dtype)
        if ROUTING_WEIGHTS in self.returned:
            shape = tuple(tensors[ROUTING_WEIGHTS].shape)
            results[f"grad_{ROUTING_WEIGHTS}"] = Result(shape, torch.float32)
        return results

    def plan(self, arguments: Arguments) -> Schedule:
        block, written = self.forward.block, []
        builder = new_builder(self, block, arguments, spent=self.spent)
        grad = arguments.matrix("grad")
        layer, _ = self.forward.planned(arguments, Arena(""), self.x_shape, Arena(""))

        def result(key: str) -> View | None:
            if key not in self.returned | self.accumulated:
                return None
            written.append(arguments.output(f"{'main_' * (key in self.accumulated)}grad_{key}"))
            return written[-1]

        def of_weight(key: str) -> WeightGradient | None:
            return (out := result(key)) and WeightGradient(out, key in self.accumulated)

        def of_tokens(key: str) -> Outgoing | None:
            if (out := result(key)) and block.tokens.world > 1:
                return parallel_experts.RankSums(builder, block.journey(self.x_shape), out)
            return out and Outgoing(out)

        if not isinstance(layer, Mixture):
            grouped.linear_backward(builder, layer, grad, result("x"), of_weight("weight"))
            return builder.finish()
        tokens = Incoming(builder, Operand(grad))
        if block.gathers:
            journey, lay_out = block.journey(self.x_shape), block.arithmetic.gradient_rows
            tokens = parallel_experts.Gathered(builder, journey, grad, lay_out)
        inputs = of_tokens("x"), of_tokens(ROUTING_WEIGHTS)
        wanted = experts.Gradients(*inputs, of_weight(GATE_UP), of_weight(DOWN))
        experts.backward(builder, layer, tokens, wanted)
        return builder.finish(written)

    def describe(self, tensors: Tensors) -> str:
        """The ranks need not agree on which of their own experts' weights they train."""
        names = " and ".join(sorted(self.returned & {"x", ROUTING_WEIGHTS})) or "the experts"
        return f"{self.forward.describe(tensors, self.x_shape)}, gradients of {names}"


def check_expert_shapes(name: str, gate_up: Sequence[int], down: Sequence[int]) -> None:
    fits = len(down) == 3 and tuple(gate_up) in [(down[0], n * down[2], down[1]) for n in (1, 2)]
    if not fits:
        raise ValueError(
            f"{name}: gate_up_proj has shape {list(gate_up)} and down_proj {list(down)}; they must "
            "be [experts, 2 * ffn, hidden], or [experts, ffn, hidden] without a gate, and "
            "[experts, hidden, ffn]. Transpose weights that are stored the other way round."
        )


def _check_experts(name: str, tensors: Tensors) -> None:
    x, ids, weights, down = (tensors[key] for key in ("x", "expert_ids", ROUTING_WEIGHTS, DOWN))
    check_expert_shapes(name, tensors[GATE_UP].shape, down.shape)
    if x.shape[-1:] != down.shape[1:2]:
        raise ValueError(
            f"{name}: x has shape {list(x.shape)}; it must be [..., {down.shape[1]}], since that "
            "is the experts' hidden size."
        )
    if ids.dtype not in INDEX_TYPES or not weights.is_floating_point():
        raise TypeError(
            f"{name}: expert_ids is {ids.dtype} and expert_weights {weights.dtype}; they must be "
            "int32 or int64, and floating-point. Note that torch.topk returns the weights first."
        )
    if ids.shape != weights.shape or ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"{name}: expert_ids has shape {list(ids.shape)} and expert_weights "
            f"{list(weights.shape)}; for x of shape {list(x.shape)} both must be "
            f"[{''.join(f'{size}, ' for size in x.shape[:-1])}top_k]."
        )


def _check_grouped_linear(name: str, tensors: Tensors) -> None:
    x, weight, offsets = (tensors[key] for key in ("x", "weight", "offsets"))
    if x.dim() != 2 or x.shape[1] != weight.shape[2]:
        raise ValueError(
            f"{name}: x has shape {list(x.shape)} and weight {list(weight.shape)}; they must be "
            "[rows, K] and [experts, N, K]."
        )
    if offsets.dtype != torch.int32:
        raise TypeError(
            f"{name}: offsets is {offsets.dtype}; it must be int32. From the number of rows of "
            "each expert, use counts.cumsum(0, dtype=torch.int32)."
        )
    if offsets.shape != weight.shape[:1]:
        raise ValueError(
            f"{name}: offsets has shape {list(offsets.shape)}; it must be [{weight.shape[0]}], and "
            "say where each expert's rows end. Leave out a leading 0."
        )
