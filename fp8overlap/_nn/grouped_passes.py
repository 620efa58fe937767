"""Both passes of the experts and of ``grouped_linear``: their checks, results and plans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import INDEX_TYPES, TYPES, WIDE_DTYPES
from .._ops.arguments import Arguments, Result, check_devices
from .._ops.operators import Sizes
from .._schedule import experts, grouped
from .._schedule.builder import Builder
from .._schedule.grouped import Arena, WeightGradient
from .._schedule.memory import Operand, Segments, Type, View
from .._schedule.sources import Activation
from .._schedule.staging import padded
from .._schedule.steps import MAIN, Move, Schedule
from .autograd import Passes, check_backward_tensors
from .grouped_block import DOWN, GATE_UP, HIDDEN, ROUTING_WEIGHTS, SAVED, GroupedBlock

_MAX_ROWS = 2**31 - 1


class Saved(NamedTuple):
    """What forward leaves for backward in one tensor of bytes."""

    #: None for ``grouped_linear``.
    routing: experts.Routing | None
    #: The input in FP8, if the first weight may want a gradient.
    x: Operand | None
    #: With the "tensor" recipe, a column for each weight: see ``GroupedWeight``.
    largest_scales: list[View]


class GroupedForward(NamedTuple):
    block: GroupedBlock
    #: Whether a backward pass may follow, and whether that may want the first weight's gradient.
    saves: bool
    saves_x: bool

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def keeps_x(self) -> bool:
        return self.saves_x and not self.block.scaling

    def results(self, tensors: Tensors) -> dict[str, Result]:
        block, x = self.block, tensors["x"]
        if x.dtype not in WIDE_DTYPES:
            raise TypeError(
                f"{self.name}: x is {x.dtype}; cast it to bfloat16, float16 or float32."
            )
        check_devices(self.name, {key: each for key, each in tensors.items() if "main_" not in key})
        block.check_weights(tensors)
        (_check_experts if block.activation else _check_grouped_linear)(self.name, tensors)
        out = Result((*x.shape[:-1], tensors[block.weights[-1]].shape[1]), block.out_dtype)
        return {"out": out, **self.saved_results(tensors, x.shape)}

    def saved_results(self, tensors: Tensors, x_shape: Sequence[int]) -> dict[str, Result]:
        if not self.saves:
            return {}
        self._lay_out(arena := Arena(SAVED), tensors, x_shape)
        results = {SAVED: Result((arena.num_bytes,), torch.uint8)}
        if self.block.activation:
            results[HIDDEN] = Result(_hidden_shape(tensors), self.block.wide_dtype)
        return results

    def _lay_out(self, arena: Arena, tensors: Tensors, x_shape: Sequence[int]) -> Saved:
        block, tokens = self.block, math.prod(x_shape[:-1])
        count, routing, x, largest = tensors[block.weights[0]].shape[0], None, None, []
        if block.activation:
            top_k = tensors[ROUTING_WEIGHTS].shape[-1]
            routing = experts.Routing.lay_out(arena, tokens, top_k, count)
        if self.saves and block.scaling == "tensor":
            largest = [arena.matrix(count, 1, Type.FP32) for _ in block.weights]
        if self.saves_x and block.scaling:
            x = block.arithmetic.input_rows(arena, tokens, x_shape[-1])
        return Saved(routing, x, largest)

    def planned(
        self, arguments: Arguments, builder: Builder, x_shape: Sequence[int]
    ) -> tuple[experts.Mixture | grouped.SortedRows, list[Move]]:
        """The block as the planners take it, and the moves that save its cached weights' scales."""
        block, tensors, scratch = self.block, arguments.tensors, grouped.Scratch(builder)
        if self.saves:  # Saved-tensor hooks may bring it back with other strides or alignment.
            arguments.matrix(SAVED, torch.uint8, dense=True)
        saved = self._lay_out(Arena(SAVED) if self.saves else scratch, tensors, x_shape)
        x = Operand(arguments.matrix("x")) if self.keeps_x else saved.x
        weights, moves = block.planned_weights(arguments), []
        for index, (weight, kept) in enumerate(zip(weights, saved.largest_scales, strict=False)):
            if weight.largest_scales:  # A checkpoint's backward pass may lack the cache.
                moves.append(Move(Segments(weight.largest_scales), Segments(kept)))
            else:
                weights[index] = weight._replace(largest_scales=kept)
        if saved.routing is None:
            return grouped.SortedRows(
                arguments.matrix("offsets", torch.int32), weights[0], x
            ), moves
        if self.saves:
            hidden = arguments.matrix(HIDDEN, block.wide_dtype, dense=True)
        else:
            hidden = scratch.matrix(*_hidden_shape(tensors), TYPES[block.wide_dtype])
        activation, factors = (
            Activation[block.activation.upper()],
            arguments.matrix(ROUTING_WEIGHTS),
        )
        mixture = experts.Mixture(
            weights[0], weights[1], activation, factors, saved.routing, x, hidden
        )
        return mixture, moves

    def plan(self, arguments: Arguments) -> Schedule:
        builder, tensors = arguments.builder(num_gemm_streams=0), arguments.tensors
        # In ``results`` this check would bound the token count of a traced graph.
        if self.block.activation and (choices := tensors["expert_ids"].numel()) > _MAX_ROWS:
            raise ValueError(
                f"{self.name}: the tokens make {choices} choices; the limit is {_MAX_ROWS}. Split "
                "them."
            )
        layer, moves = self.planned(arguments, builder, tensors["x"].shape)
        x, out = arguments.matrix("x"), arguments.output("out")
        if isinstance(layer, experts.Mixture):
            ids = arguments.matrix("expert_ids", tensors["expert_ids"].dtype)
            experts.forward(builder, layer, x, ids, out)
        else:
            grouped.linear_forward(builder, layer, x, out)
        builder.repack(MAIN, moves)
        return builder.finish([out])

    def describe(self, tensors: Tensors) -> str:
        return ""


class GroupedBackward(NamedTuple):
    forward: GroupedForward
    x_shape: Sizes
    #: The names of the inputs whose gradients are results.
    returned: frozenset[str]
    #: The names of the weights whose gradients are added to their main gradients.
    accumulated: frozenset[str]

    @property
    def name(self) -> str:
        return f"{self.forward.name} backward"

    @property
    def histories(self) -> list[str]:
        return []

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
        def returned(key: str) -> View | None:
            return arguments.output(f"grad_{key}") if key in self.returned else None

        def of_weight(key: str) -> WeightGradient | None:
            if key in self.accumulated:
                return WeightGradient(arguments.output(f"main_grad_{key}"), accumulate=True)
            return (out := returned(key)) and WeightGradient(out, accumulate=False)

        builder, grad = arguments.builder(num_gemm_streams=0), arguments.matrix("grad")
        layer, _ = self.forward.planned(arguments, builder, self.x_shape)
        if isinstance(layer, experts.Mixture):
            inputs = returned("x"), returned(ROUTING_WEIGHTS)
            wanted = experts.Gradients(*inputs, of_weight(GATE_UP), of_weight(DOWN))
            experts.backward(builder, layer, grad, wanted)
        else:
            grouped.linear_backward(builder, layer, grad, returned("x"), of_weight("weight"))
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return ""


def _hidden_shape(tensors: Tensors) -> tuple[int, int]:
    """That of gate and up's output: a row for each choice."""
    return tensors[ROUTING_WEIGHTS].numel(), padded(tensors[GATE_UP].shape[1])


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


PASSES = Passes("grouped", GroupedForward, GroupedBackward)
