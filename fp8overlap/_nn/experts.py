"""``Experts``, ``experts`` and ``grouped_linear``: a mixture's experts on one rank."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from .._executor.plan import Tensors
from .._ops.operands import Input
from .._ops.quantized import describe_value, quantize
from .._schedule.expert_steps import MAX_EXPERTS
from .._schedule.memory import scale_shape
from .._torch import is_dtensor, local_of
from . import dtensors, peers, replicas
from .grouped_block import (
    DOWN,
    GATE_UP,
    ROUTING_WEIGHTS,
    GroupedBlock,
    check_weight_type,
    stack_scales,
)
from .grouped_passes import PASSES, check_expert_shapes
from .layers import Device
from .recipe import DEFAULT_RECIPE, Recipe, check_recipe
from .run import Weight, check_activation, compute_dtype
from .sharded import ShardedState

ExpertsT = TypeVar("ExpertsT", bound="Experts")

#: A DTensor among the weights must be whole on this rank.
_WHOLE = dict.fromkeys((GATE_UP, DOWN, "weight"))


def experts(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    gate_up_proj: Input,
    down_proj: Input,
    *,
    activation: str = "silu",
    recipe: Recipe = DEFAULT_RECIPE,
) -> torch.Tensor:
    """``Experts`` on the caller's own weights. The result has the shape of ``x``.

    Args:
        x: [..., hidden].
        expert_ids: int32 or int64 [..., top_k]. -1 and the number of experts mean no expert. Any
            other id out of range makes its token's output NaN.
        expert_weights: floating-point [..., top_k].
        gate_up_proj: [experts, 2 * ffn, hidden] with the gate's rows first, or [experts, ffn,
            hidden] without a gate.
        down_proj: [experts, hidden, ffn]. Both weights may be ``QuantizedTensor``s.
        activation, recipe: see ``Experts``.
    """
    check_activation("experts", activation)
    tensors = {"x": x, "expert_ids": expert_ids, ROUTING_WEIGHTS: expert_weights}
    weights = {
        GATE_UP: Weight.of(gate_up_proj, None, recipe),
        DOWN: Weight.of(down_proj, None, recipe),
    }
    return _run("experts", tensors, weights, recipe, activation)


def grouped_linear(
    x: torch.Tensor, weight: Input, offsets: torch.Tensor, *, recipe: Recipe = DEFAULT_RECIPE
) -> torch.Tensor:
    """``F.linear`` with a weight for each run of rows. Returns [rows, N].

    Args:
        x: [rows, K], sorted by expert. Rows past the last end are not read, and give zeros.
        weight: [experts, N, K], a tensor or a ``QuantizedTensor``.
        offsets: int32 [experts], on the device of ``x``: where each expert's rows end. If they
            decrease or exceed the rows, the whole output is NaN.
        recipe: see ``Experts``.
    """
    weights = {"weight": Weight.of(weight, None, recipe)}
    return _run("grouped_linear", {"x": x, "offsets": offsets}, weights, recipe, "")


def _check_recipe(name: str, recipe: Recipe) -> None:
    check_recipe(name, recipe)
    if recipe.scaling == "delayed":
        raise ValueError(
            f'{name}: the "delayed" recipe is not offered for experts, whose scales need no '
            'measuring pass. Use Recipe("tensor").'
        )


def _run(
    name: str, tensors: Tensors, weights: Mapping[str, Weight], recipe: Recipe, activation: str
) -> torch.Tensor:
    _check_recipe(name, recipe)
    scaling = _scaling_of(name, weights)
    for key, weight in weights.items():
        data, scale = weight.data, weight.scale
        tensors[key] = data
        main_grad = getattr(data, "main_grad", None)
        if scale is not None:
            tensors[f"{key}_scale"] = scale
        elif main_grad is not None and data.requires_grad and torch.is_grad_enabled():
            tensors[f"main_grad_{key}"] = main_grad
    compiles = torch.compiler.is_compiling()
    owners = dtensors.unwrap(name, tensors, _WHOLE, peers.ALONE, compiles)
    # Each row of a gradient has a scale of its own, so the range of E5M2 is not needed.
    precision = recipe._precision._replace(grad_dtype=recipe.grad_dtype or torch.float8_e4m3fn)
    block = GroupedBlock(
        name, precision, scaling, compute_dtype(tensors["x"], compiles), activation
    )
    if compiles:
        PASSES.trace(block, tensors, "")
    else:
        PASSES.run(block, tensors, owners, "", 0)
    return tensors["out"]


def _scaling_of(name: str, weights: Mapping[str, Weight]) -> str:
    first, *others = (weight.scaling for weight in weights.values())
    if others and others != [first]:
        raise ValueError(
            f"{name}: quantise both {GATE_UP} and {DOWN} with one scaling, or neither."
        )
    return first


class Experts(ShardedState):
    """A mixture's experts: the sum of ``weight * down(activation(gate(x)) * up(x))`` over choices.

    The router is the caller's. No token is dropped, and results repeat bit for bit.

    Args:
        hidden_size, ffn_size: the widths of a token, and of one expert.
        gated: without a gate an expert is ``down(activation(up(x)))``.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "relu2" (squared).
        recipe: how to quantise: any but "delayed". Gradients are E4M3 unless it names a type.
    """

    #: [experts, 2 * ffn, hidden] with the gate's rows first; [experts, ffn, hidden] without a gate.
    gate_up_proj: nn.Parameter
    #: [experts, hidden, ffn].
    down_proj: nn.Parameter

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_size: int,
        *,
        gated: bool = True,
        activation: str = "silu",
        recipe: Recipe = DEFAULT_RECIPE,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        name, sizes = type(self).__name__, (num_experts, hidden_size, ffn_size)
        check_activation(name, activation)
        _check_recipe(name, recipe)
        if (
            not all(isinstance(size, int) and size > 0 for size in sizes)
            or num_experts > MAX_EXPERTS
        ):
            raise ValueError(
                f"{name}: num_experts, hidden_size and ffn_size are {sizes}; they must be positive "
                f"integers, with at most {MAX_EXPERTS} experts."
            )
        self._join(peers.ALONE, {}, "experts", *sizes)
        self.num_experts, self.hidden_size, self.ffn_size = sizes
        self.gated, self.activation, self.recipe = gated, activation, recipe
        shapes = {
            GATE_UP: ((2 if gated else 1) * ffn_size, hidden_size),
            DOWN: (hidden_size, ffn_size),
        }
        for key, shape in shapes.items():
            self._hold(key, torch.empty(num_experts, *shape, device=device, dtype=dtype), None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each expert's matrices as ``nn.Linear`` draws its weight.

        Under FSDP the ranks' experts differ even if all ranks have one seed. Replicas agree.
        """
        if self.fp8_weights:
            raise RuntimeError(
                f"{type(self).__name__}: the weights are stored in FP8 and cannot be drawn again. "
                "Build a new layer."
            )
        for weight in (self.gate_up_proj, self.down_proj):
            if weight.is_meta:
                return
            bound, generator = 1 / math.sqrt(weight.shape[-1]), None
            if is_dtensor(weight):
                seed = int(torch.randint(2**62, (), device="cpu")) + dtensors.shard_index(weight)
                generator = torch.Generator(weight.device).manual_seed(seed)
            local_of(weight).uniform_(-bound, bound, generator=generator)
        if "_sums_gradients" in vars(self):
            replicas.synchronize(self.parameters())

    @classmethod
    def from_weights(
        cls: type[ExpertsT], gate_up_proj: Input, down_proj: Input, **options: Any
    ) -> ExpertsT:
        """A layer with copies of all experts' weights, which are as for ``experts``.

        ``QuantizedTensor``s stay in FP8, and are frozen. ``options`` are the constructor's. Device,
        type and ``gated`` follow from the weights by default.
        """
        weights = {GATE_UP: gate_up_proj, DOWN: down_proj}
        for key, weight in weights.items():
            if not isinstance(weight, Input):
                raise TypeError(
                    f"from_weights: {key} is {describe_value(weight)}; it must be a tensor or a "
                    "QuantizedTensor. Stack the experts' matrices with torch.stack."
                )
            if is_dtensor(weight):
                raise TypeError(f"from_weights: {key} is a DTensor. Pass its full_tensor().")
            if isinstance(weight, torch.Tensor):
                check_weight_type("from_weights", key, weight, has_scales=False)
        given = {key: Weight.of(weight, None, DEFAULT_RECIPE) for key, weight in weights.items()}
        scaling, shape = _scaling_of("from_weights", given), given[DOWN].data.shape
        check_expert_shapes("from_weights", given[GATE_UP].data.shape, shape)
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        gated = given[GATE_UP].data.shape[1] > shape[2]
        if options.pop("gated", gated) != gated:
            raise ValueError(
                f"from_weights: gated is {not gated}, but gate_up_proj has "
                f"{given[GATE_UP].data.shape[1]} rows for an FFN size of {shape[2]}. Leave it out."
            )
        layer = cls(*shape, gated=gated, device="meta", **options)
        for key, each in given.items():
            data, scale = each.data, each.scale
            if scale is None:
                is_frozen = isinstance(data, nn.Parameter) and not data.requires_grad
                layer._hold(key, layer._slice(key, data), None, requires_grad=not is_frozen)
            else:
                grid = stack_scales("from_weights", key, data, scale, scaling)
                scale = scale.reshape(-1, *grid[1:]).expand(grid)
                layer._store_fp8(key, layer._slice(key, data), layer._slice(key, scale), scaling)
        return layer.to(device=device, dtype=dtype)

    def quantize_weight_(self: ExpertsT) -> ExpertsT:
        """For inference: quantises the weights once, and drops the 16-bit copies.

        They get 128x128 scales with the "block" recipe, and otherwise a scale for each row.
        """
        if self.fp8_weights:
            return self
        if self.recipe.scaling is None:
            raise ValueError(
                "quantize_weight_: the layer's recipe has scaling=None, so it has no FP8 weights. "
                'Build it with Recipe("tensor"), "row" or "block".'
            )
        scaling = "128x128" if self.recipe.scaling == "block" else "row"
        for key in (GATE_UP, DOWN):
            weight = local_of(getattr(self, key)).detach()
            data = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
            scale = data.new_empty(
                len(data), *scale_shape(scaling, *data.shape[1:]), dtype=torch.float32
            )
            for index, matrix in enumerate(() if weight.is_meta else weight):
                quantized = quantize(matrix, scaling)
                data[index], scale[index] = quantized.data, quantized.scale
            self._store_fp8(key, data, scale, scaling)
        return self

    def forward(
        self, x: torch.Tensor, expert_ids: torch.Tensor, expert_weights: torch.Tensor
    ) -> torch.Tensor:
        """``x`` is [..., hidden], and the ids and weights are [..., top_k]. See ``experts``."""
        name, weights = type(self).__name__, {}
        check_activation(name, self.activation)
        for key in (GATE_UP, DOWN):
            data, form = dtensors.read(self, key, self.ranks, True), self.fp8_weights.get(key)
            scaling, scale = (form.scaling, self._buffers[form.scale]) if form else ("", None)
            weights[key] = Weight(data, None, self.recipe, scaling=scaling, scale=scale)
        tensors = {"x": x, "expert_ids": expert_ids, ROUTING_WEIGHTS: expert_weights}
        return _run(name, tensors, weights, self.recipe, self.activation)

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"ffn_size={self.ffn_size}, gated={self.gated}, activation={self.activation!r}, "
            f"scaling={self.recipe.scaling!r}"
        )
