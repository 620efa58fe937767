"""``GroupedBlock``: the description of a mixture's experts, or of one grouped linear layer."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import FP8_DTYPES, TYPES, WIDE_DTYPES
from .._ops.arguments import Arguments, Result
from .._ops.tokens import Tokens
from .._schedule.expert_steps import MAX_EXPERTS, Stack
from .._schedule.grouped import Arena, Arithmetic, GroupedWeight
from .._schedule.memory import BLOCK, Operand, Scales, Type, scale_shape
from .._schedule.parallel_experts import Journey
from .._schedule.shards import Shards
from .._schedule.steps import Schedule
from .autograd import Input, Roles
from .recipe import Precision

GATE_UP, DOWN, ROUTING_WEIGHTS = "gate_up_proj", "down_proj", "expert_weights"
#: The bytes that forward saves, the output of gate and up, and the weights of ``cache_weights``.
SAVED, HIDDEN, CACHED = "saved", "saved_hidden", "cached"
_WEIGHT_SCALINGS = ("tensor", "row", "128x128")


class GroupedBlock(NamedTuple):
    """What both passes know beyond their tensors."""

    name: str
    precision: Precision
    #: The scaling of weights that are FP8 already; otherwise empty.
    weight_scaling: str
    out_dtype: torch.dtype
    #: Empty for ``grouped_linear``.
    activation: str
    tokens: Tokens
    #: Whether each of several ranks brings only its own tokens.
    gathers: bool
    method: str
    #: The room for this rank's rows, if they have been counted. With 0 every choice has room.
    num_rows: int = 0

    @property
    def weights(self) -> tuple[str, ...]:
        return (GATE_UP, DOWN) if self.activation else ("weight",)

    @property
    def scaling(self) -> str | None:
        """The recipe's, unless FP8 weights need another."""
        if self.weight_scaling:
            return "block" if self.weight_scaling == "128x128" else "row"
        return self.precision.scaling or None

    @property
    def wide_dtype(self) -> torch.dtype:
        """The type of intermediate results."""
        return torch.float16 if self.out_dtype == torch.float16 else torch.bfloat16

    @property
    def arithmetic(self) -> Arithmetic:
        types = TYPES[self.precision.grad_dtype], TYPES[self.wide_dtype]
        return Arithmetic(self.scaling, *types, self.precision.fast_accum)

    def num_tokens(self, x_shape: Sequence[int]) -> int:
        """Those of all ranks."""
        shape = self.tokens.gathered(self.name, x_shape) if self.gathers else x_shape
        return math.prod(shape[:-1])

    def journey(self, x_shape: Sequence[int]) -> Journey:
        if self.gathers:  # No token depends on another, so their order does not matter.
            shards = Shards(self.tokens.shards(self.tokens.gathered(self.name, x_shape)).rows)
        else:
            shards = Shards.cut(self.num_tokens(x_shape), self.tokens.world)
        return Journey(shards, self.gathers, self.method)

    def roles(self, tensors: Tensors) -> Roles:
        return _roles(self.weights, bool(self.weight_scaling), *tensors)

    def weight_casts(self) -> list[CastWeights]:
        if not self.scaling or self.weight_scaling:
            return []
        # The casts do not depend on the tokens, so calls with other counts share them.
        return [CastWeights(self._replace(tokens=self.tokens._replace(counts=None)))]

    def check_weights(self, tensors: Tensors) -> None:
        for key in self.weights:
            weight = tensors[key]
            check_weight_type(self.name, key, weight, bool(self.weight_scaling))
            if weight.dim() != 3 or 0 in weight.shape or weight.shape[0] > MAX_EXPERTS:
                raise ValueError(
                    f"{self.name}: {key} has shape {list(weight.shape)}; it must be [experts, "
                    f"out_features, in_features] and not empty, with at most {MAX_EXPERTS} experts."
                )
            if self.weight_scaling:
                stack_scales(self.name, key, weight, tensors[f"{key}_scale"], self.weight_scaling)

    def shaped_weights(self, tensors: Tensors) -> list[GroupedWeight]:
        """Weights that have only their shapes, for laying out their casts."""
        stacks = [
            Stack(Operand(Arena("").matrix(count * rows, cols, Type.BF16)), rows)
            for count, rows, cols in (tensors[key].shape for key in self.weights)
        ]
        return [GroupedWeight(each, self.arithmetic) for each in stacks]

    def planned_weights(self, arguments: Arguments) -> list[GroupedWeight]:
        """The weights as the planners take them, with their casts if those are cached."""
        weights, cache = [], Arena(CACHED)
        for key in self.weights:
            data, (count, rows, _) = arguments.matrix(key), arguments.tensors[key].shape
            scales = None
            if self.weight_scaling:
                grid = arguments.matrix(f"{key}_scale", torch.float32)
                if self.weight_scaling == "tensor":
                    grid = (grid.transposed() if grid.cols > 1 else grid).repeated(count)
                scales = Scales(self.weight_scaling, grid)
            weight = GroupedWeight(Stack(Operand(data, scales), rows), self.arithmetic)
            weights.append(weight.with_cache(cache) if CACHED in arguments else weight)
        return weights


def check_weight_type(name: str, key: str, weight: torch.Tensor, has_scales: bool) -> None:
    if has_scales and weight.dtype not in FP8_DTYPES:
        raise TypeError(
            f"{name}: {key} was stored in FP8, and has been cast to {weight.dtype}. Under FSDP, "
            "give this layer a policy without a param_dtype."
        )
    if not has_scales and weight.dtype not in WIDE_DTYPES:
        raise TypeError(
            f"{name}: {key} is {weight.dtype}; it must be bfloat16, float16 or float32. Wrap FP8 "
            "weights with their scales in a QuantizedTensor."
        )


def stack_scales(
    name: str, key: str, data: torch.Tensor, scale: torch.Tensor, scaling: str
) -> tuple[int, int, int]:
    """The shape of the scales of [experts, N, K], with each expert's apart. It checks ``scale``."""
    count, rows, cols = data.shape
    if scaling not in _WEIGHT_SCALINGS:
        raise ValueError(
            f"{name}: {key} has {scaling!r} scales; experts take {_WEIGHT_SCALINGS}. "
            "Quantise it again."
        )
    shape = (count, *scale_shape(scaling, rows, cols))
    is_shared = scaling == "tensor" and scale.numel() == 1
    crosses = scaling == "128x128" and scale.dim() < 3 and count > 1 and rows % BLOCK
    if crosses or not (is_shared or scale.numel() == shape[0] * shape[1] * shape[2]):
        raise ValueError(
            f"{name}: {key} has shape {list(data.shape)} and {scaling!r} scales of shape "
            f"{list(scale.shape)}; they must be {list(shape)}, so that no scale serves two "
            "experts. Quantise each expert's matrix by itself, and stack the results."
        )
    return shape


@functools.lru_cache(256)
def _roles(weights: Sequence[str], are_fp8: bool, *given: str) -> Roles:
    inputs = [Input("x", "grad_x")]
    if ROUTING_WEIGHTS in given:
        inputs.append(Input(ROUTING_WEIGHTS, f"grad_{ROUTING_WEIGHTS}"))
    trained = () if are_fp8 else weights  # A gradient would be cast to FP8 without scales.
    inputs += [Input(key, f"grad_{key}", f"main_grad_{key}") for key in trained]
    return Roles(
        given,
        inputs=inputs,
        outputs={"out": "grad"},
        saved=[
            *weights,
            *(f"{key}_scale" for key in weights),
            ROUTING_WEIGHTS,
            "offsets",
            SAVED,
            HIDDEN,
        ],
        need_saving=[each.name for each in inputs],
        need_x=trained[:1],
        caches=[CACHED],
        spendable=[HIDDEN] if ROUTING_WEIGHTS in given else [],
    )


class CastWeights(NamedTuple):
    """The call with which ``cache_weights`` quantises a block's weights for both passes."""

    block: GroupedBlock

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def weights(self) -> Sequence[str]:
        return self.block.weights

    @property
    def cache(self) -> str:
        return CACHED

    def results(self, tensors: Tensors) -> dict[str, Result]:
        self.block.check_weights(tensors)
        cache = Arena(CACHED)
        for weight in self.block.shaped_weights(tensors):
            weight.with_cache(cache)
        return {CACHED: Result((cache.num_bytes,), torch.uint8)}

    def plan(self, arguments: Arguments) -> Schedule:
        builder = arguments.builder(num_gemm_streams=0)
        for weight in self.block.planned_weights(arguments):
            weight.fill_cache(builder)
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return ""
