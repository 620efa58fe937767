"""Runs the experts of transformers' mixtures in FP8: whole on one rank, or sharded over a group.

transformers calls such a module with tokens [T, hidden], and ids and weights [T, top_k]. Its
attributes (``has_gate``, ``has_bias``, ``is_transposed``) and ``_apply_gate`` say what an expert
computes. The usual experts run as ``fo.experts``, and all others through ``fo.grouped_linear``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from ..._executor.types import WIDE_DTYPES
from ..._nn import dtensors, guards, peers
from ..._nn.grouped_run import experts, grouped_linear
from ..._nn.norms import has_hooks
from ..._nn.recipe import DEFAULT_RECIPE, Recipe
from ..._nn.sharded import ShardedState
from ..._ops.operands import Input
from ..._ops.quantized import QuantizedTensor
from ..._schedule.expert_steps import MAX_EXPERTS
from ..._torch import mesh_on
from .._classes import extend, qualified_name
from .._collectives import sum_gradients, sum_values
from .._linear import distribute
from .._sharding import WIDE
from .._wrapping import is_patched

#: The style of experts in a plan.
EXPERTS = "experts"
_INTERFACE = "transformers.integrations.moe"
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
}
#: With fewer rows for each expert, casting all weights takes several times as long as the GEMMs.
_FEW_ROWS = 8


def register() -> None:
    """Makes "fp8overlap" one of transformers' ``experts_implementation``s."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register("fp8overlap", _whole_experts)


def _whole_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Under transformers' expert parallelism, the module has plain slices and gets local ids."""
    stacks = [getattr(module, name) for name in weight_names(module)]
    recipe = _recipe_for(module, DEFAULT_RECIPE, top_k_index, stacks[0].shape[0])
    return _own_experts(module, stacks, recipe, hidden_states, top_k_index, top_k_weights)


def is_experts(module: nn.Module) -> bool:
    """Whether the module has transformers' interface for experts."""
    return "has_gate" in vars(module) and "is_transposed" in vars(module)


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def why_not_converted(module: Any, world: int) -> str:
    """Why ``convert_experts`` cannot take a module on so many ranks. Empty if it can."""
    code = getattr(type(module).forward, "__globals__", {}).get("__name__")
    if not is_experts(module) or code != _INTERFACE or is_patched(module):
        return "its code is not that of transformers' interface for experts"
    names = weight_names(module)
    own = {name for name, each in module._parameters.items() if each is not None}
    if own != {*names, *(f"{name}_bias" for name in names if module.has_bias)}:
        return f"it has the parameters {', '.join(sorted(own))}, and not the usual ones"
    weight = module.down_proj
    if weight.dtype not in WIDE_DTYPES:
        return f"its weights are {weight.dtype}"
    if len(weight) > MAX_EXPERTS:
        return f"it has more than {MAX_EXPERTS} experts"
    if len(weight) % world:
        return f"its {len(weight)} experts do not divide among {world} ranks"
    return ""


class ShardedExperts(ShardedState):
    """What ``convert_experts`` adds to a module. Its state dict keeps its keys and full shapes."""

    recipe: Recipe
    mesh: DeviceMesh
    down_proj: Any

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if self._is_doubtful:
            self._check_ranks()
        count, (_, rank, world) = self.down_proj.shape[0], self.ranks
        recipe = _recipe_for(self, self.recipe, top_k_index, count)
        stacks = [self._stack(name) for name in weight_names(self)]
        if world == 1:
            return _own_experts(self, stacks, recipe, hidden_states, top_k_index, top_k_weights)
        x, weights = (sum_gradients(each, self.mesh) for each in (hidden_states, top_k_weights))
        share = count // world
        ids = torch.where(top_k_index // share == rank, top_k_index % share, -1)
        y = _own_experts(self, stacks, recipe, x, ids, weights, rank * share)
        return sum_values(y, self.mesh)

    def _stack(self, name: str) -> Input:
        """This rank's experts."""
        data = dtensors.local(getattr(self, name), to_main_grad=True)
        if (form := self.fp8_weights.get(name)) is None:
            return cast(torch.Tensor, data)
        scale = dtensors.local(self._buffers[form.scale])
        scale = scale.view(*scale.shape, 1, 1).flatten(2)
        if form.scaling == "row" and scale.shape[1] != data.shape[1]:
            # The gate, the up and the down projection each have one scale.
            scale = scale.repeat_interleave(data.shape[1] // scale.shape[1], 1)
        return QuantizedTensor(data, scale, form.scaling)

    def _apply(self, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.mesh = mesh_on(self.mesh, self.down_proj.device.type)
        return self

    def extra_repr(self) -> str:
        return f"expert-parallel over {self.ranks.world} ranks, scaling={self.recipe.scaling!r}"


def convert_experts(
    module: nn.Module, mesh: DeviceMesh, recipe: Recipe, is_sharded: bool
) -> ShardedExperts:
    """Converts a module in place. Unless ``is_sharded``, each rank keeps all experts."""
    extend(module, ShardedExperts, type(module))
    layer = cast(ShardedExperts, module)
    own = dict(layer.named_parameters(recurse=False))
    if is_sharded:
        layer._join(mesh, dict.fromkeys(own, 0), EXPERTS, *layer.down_proj.shape)
    else:
        layer._join(peers.ALONE, {}, EXPERTS, *layer.down_proj.shape)
    for name, parameter in own.items():
        placement = Shard(0) if is_sharded else Replicate()
        setattr(layer, name, distribute(parameter, mesh, placement, 0))
    # Experts find their scales without a measuring pass, so there is nothing to delay.
    is_delayed = recipe.scaling == "delayed"
    layer.recipe = dataclasses.replace(recipe, scaling="tensor") if is_delayed else recipe
    layer.mesh = mesh
    guards.expect_dtensors()
    return layer


def _recipe_for(module: nn.Module, recipe: Recipe, ids: torch.Tensor, count: int) -> Recipe:
    """In inference on a few tokens, 16-bit weights are multiplied as they are."""
    is_inference = not module.training and not torch.is_grad_enabled()
    return WIDE if is_inference and ids.numel() < _FEW_ROWS * count else recipe


def _fused_activation(module: Any) -> str | None:
    """The name of the activation if ``fo.experts`` computes what these experts do."""
    if module.has_bias or module.is_transposed or getattr(module, "has_post_expert_norm", False):
        return None
    # torch 2.11 compiles a comparison of a bound method's name wrongly.
    gate = module.__dict__.get("_apply_gate", type(module)._apply_gate)
    if module.has_gate and gate.__name__ != "_default_apply_gate":
        return None
    if module.act_fn is F.silu:
        return "silu"
    name = _ACTIVATIONS.get(qualified_name(module.act_fn))
    return name if name and not has_hooks(module.act_fn) else None


def _own_experts(
    module: Any,
    stacks: list[Input],
    recipe: Recipe,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    first_id: int = 0,
) -> torch.Tensor:
    """The weighted sum over the experts in ``stacks``, the first of which is ``first_id``."""
    if activation := _fused_activation(module):
        y = experts(x, ids, weights, *stacks, activation=activation, recipe=recipe)
        return y.to(x.dtype)
    count = (stacks[0].data if isinstance(stacks[0], QuantizedTensor) else stacks[0]).shape[0]
    is_own = (ids >= 0) & (ids < count)
    sorted_ids, order = torch.where(is_own, ids, count).flatten().sort(stable=True)
    all_ids = torch.arange(count, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, all_ids, right=True, out_int32=True)
    sorted_ids = sorted_ids.clamp(max=count - 1)  # The other rows get a weight of zero below.

    def project(rows: torch.Tensor, index: int) -> torch.Tensor:
        stack: Any = stacks[index]
        if module.is_transposed and recipe is WIDE and rows.shape[0] < count:
            # Copying each row's expert is faster than transposing all experts.
            rows = torch.bmm(rows.unsqueeze(1), stack[sorted_ids].to(rows.dtype)).squeeze(1)
        else:
            stack = stack.transpose(1, 2) if module.is_transposed else stack
            rows = grouped_linear(rows, stack, offsets, recipe=recipe)
        if not module.has_bias:
            return rows
        bias = dtensors.local(getattr(module, f"{weight_names(module)[index]}_bias"))
        return rows + F.embedding(sorted_ids, bias).to(rows.dtype)

    rows = project(F.embedding(order // ids.shape[-1], x), 0)
    rows = project(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), 1)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, sorted_ids + first_id)
    rows = torch.empty_like(rows).index_copy(0, order, rows).view(*ids.shape, rows.shape[-1])
    return torch.where(is_own.unsqueeze(-1), rows * weights.unsqueeze(-1), 0).sum(1).to(x.dtype)
