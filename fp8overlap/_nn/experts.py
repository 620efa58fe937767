"""``Experts`` and ``ParallelExperts``: a mixture's experts on one rank, and on several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from .._ops.operands import Input
from .._ops.overlap import check_method
from .._ops.quantized import describe_value
from .._schedule.expert_steps import MAX_EXPERTS
from .._torch import is_dtensor
from . import dtensors, peers, replicas
from .grouped_block import DOWN, GATE_UP, check_weight_type, stack_scales
from .grouped_passes import check_expert_shapes
from .grouped_run import check_experts_recipe, run_experts, scaling_of
from .layers import Device
from .own_layer import OwnLayer
from .recipe import DEFAULT_RECIPE, Recipe
from .run import Site, Weight, check_activation
from .sharded import ShardedState

ExpertsT = TypeVar("ExpertsT", bound="ParallelExperts")

_WEIGHT_SCALINGS = {"tensor": "row", "delayed": "row", "row": "row", "block": "128x128"}


class ParallelExperts(OwnLayer):
    """A mixture's experts, shared out over ranks: rank r holds the r-th run of whole experts.

    It computes the sum of ``weight * down(activation(gate(x)) * up(x))`` over a token's choices.
    The router is the caller's. No token is dropped, and results repeat bit for bit.

    Args:
        num_experts: those of all ranks, which must divide it.
        hidden_size, ffn_size: the widths of a token, and of one expert.
        gated: without a gate an expert is ``down(activation(up(x)))``.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "relu2" (squared).
        recipe: how to quantise: any but "delayed". Gradients are E4M3 unless it names a type.
        sequence_parallel: each rank brings its own tokens. Otherwise all bring the same ones.
        method: "auto"; "sequential", which overlaps nothing; or "split" or "fused", which both
            send the output in slabs even where it is small.
        group, sequence_dim, dtensor: as for ``ColumnParallelLinear``.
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
        group: object = None,
        sequence_parallel: bool = True,
        sequence_dim: int = 0,
        method: str = "auto",
        dtensor: bool = True,
    ) -> None:
        super().__init__()
        name, sizes = type(self).__name__, (num_experts, hidden_size, ffn_size)
        check_activation(name, activation)
        check_experts_recipe(name, recipe)
        check_method(name, method)
        self._join(group, {GATE_UP: 0, DOWN: 0}, "experts", *sizes)
        world = self.ranks.world
        are_sizes = all(isinstance(size, int) and size > 0 for size in sizes)
        if not are_sizes or num_experts > MAX_EXPERTS * world:
            raise ValueError(
                f"{name}: num_experts, hidden_size and ffn_size are {sizes}; they must be positive "
                f"integers, with at most {MAX_EXPERTS} experts on a rank."
            )
        if num_experts % world:
            raise ValueError(
                f"{name}: num_experts is {num_experts}; it must be a multiple of the {world} "
                "ranks, which each hold whole experts. Pass a group whose size divides it."
            )
        self.num_experts, self.hidden_size, self.ffn_size = sizes
        self.gated, self.activation, self.recipe, self.method = gated, activation, recipe, method
        self.sequence_parallel, self.sequence_dim = sequence_parallel, sequence_dim
        shapes = {
            GATE_UP: ((2 if gated else 1) * ffn_size, hidden_size),
            DOWN: (hidden_size, ffn_size),
        }
        mesh = dtensors.mesh_of(group) if dtensor and world > 1 else None
        for key, shape in shapes.items():
            local = torch.empty(num_experts // world, *shape, device=device, dtype=dtype)
            self._hold(key, local, mesh)
        self.reset_parameters()

    def _has_whole_shape(self) -> bool:
        return len(self.down_proj) == self.num_experts

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws each expert's matrices as ``nn.Linear`` draws its weight.

        The ranks' experts differ even if all ranks have one seed. Replicas agree.
        """
        for weight in (self.gate_up_proj, self.down_proj):
            self._draw(weight, weight.shape[-1])
        replicas.synchronize_own(self)

    @classmethod
    def from_weights(
        cls: type[ExpertsT], gate_up_proj: Input, down_proj: Input, **options: Any
    ) -> ExpertsT:
        """A layer with copies of its share of all experts' weights, which are as for ``experts``.

        On several ranks all call it, and rank 0's values count. ``QuantizedTensor``s stay in FP8,
        and are frozen. ``options`` are the constructor's. Device, type and ``gated`` follow from
        the weights by default.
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
        scaling, shape = scaling_of("from_weights", given), given[DOWN].data.shape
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
                mesh = getattr(getattr(layer, key), "device_mesh", None)
                layer._hold(key, layer._share_of(key, data), mesh, requires_grad=not is_frozen)
            else:
                grid = stack_scales("from_weights", key, data, scale, scaling)
                scale = layer._share_of(key, scale.reshape(-1, *grid[1:]).expand(grid))
                layer._store_fp8(key, layer._share_of(key, data), scale, scaling)
        return layer.to(device=device, dtype=dtype)

    def _share_of(self, key: str, stack: torch.Tensor) -> torch.Tensor:
        """Rank 0's stack travels a share at a time, so that no rank holds a second whole one."""
        shares = (self._of_rank_0(each) for each in stack.chunk(self.ranks.world))
        (own,) = (each for rank, each in enumerate(shares) if rank == self.ranks.rank)
        return own if self.ranks.world > 1 else self._slice(key, own)

    def quantize_weight_(self: ExpertsT) -> ExpertsT:
        """For inference: quantises the weights once, and drops the 16-bit copies.

        They get 128x128 scales with the "block" recipe, and otherwise a scale for each row.
        """
        quantize_stacks(self, (GATE_UP, DOWN), self.recipe)
        return self

    def forward(
        self,
        x: torch.Tensor,
        expert_ids: torch.Tensor,
        expert_weights: torch.Tensor,
        token_counts: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """``x`` is [..., hidden], and the ids and weights are [..., top_k]. See ``experts``.

        ``token_counts`` is each rank's size along ``sequence_dim``, if they differ.
        """
        if self._is_doubtful:
            self._check_ranks()
        weights = []
        for key in (GATE_UP, DOWN):
            data, form = dtensors.read(self, key, self.ranks, True), self.fp8_weights.get(key)
            scaling, scale = (form.scaling, self._buffers[form.scale]) if form else ("", None)
            weights.append(Weight(data, None, self.recipe, scaling=scaling, scale=scale))
        layout = self.sequence_parallel, self.sequence_dim, self.method, token_counts
        site = Site(type(self).__name__, self.ranks, *layout, self._serial)
        tokens = x, expert_ids, expert_weights
        return run_experts(site, tokens, weights, self.recipe, self.activation)

    def extra_repr(self) -> str:
        text = (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"ffn_size={self.ffn_size}, gated={self.gated}, activation={self.activation!r}, "
            f"scaling={self.recipe.scaling!r}"
        )
        return text if isinstance(self, Experts) else f"{text}, {self._describe_place()}"


class Experts(ParallelExperts):
    """All of a mixture's experts on this rank. The arguments are those of ``ParallelExperts``."""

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
        super().__init__(
            num_experts,
            hidden_size,
            ffn_size,
            gated=gated,
            activation=activation,
            recipe=recipe,
            device=device,
            dtype=dtype,
            group=peers.ALONE,
        )


def quantize_stacks(layer: ShardedState, keys: Sequence[str], recipe: Recipe) -> None:
    """``quantize_weight_`` for the weights ``keys``, which are [experts, N, K]."""
    for key in () if layer.fp8_weights else keys:
        layer._quantize(key, recipe, _WEIGHT_SCALINGS)
