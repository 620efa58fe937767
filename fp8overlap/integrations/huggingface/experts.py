"""Runs the experts of transformers' mixtures in FP8: whole on one rank, or sharded over a group.

transformers calls such a module with tokens [T, hidden], and ids and weights [T, top_k]. Its
attributes (``has_gate``, ``has_bias``, ``is_transposed``) and ``_apply_gate`` say what an expert
computes. The usual experts run as ``fo.ParallelExperts``, and others through ``fo.grouped_linear``.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard

from ..._executor.types import FP8_DTYPES, WIDE_DTYPES
from ..._nn import dtensors, guards, peers
from ..._nn.experts import quantize_stacks
from ..._nn.grouped_run import grouped_linear, run_experts
from ..._nn.norms import has_hooks
from ..._nn.recipe import DEFAULT_RECIPE, Recipe
from ..._nn.run import Site, Weight
from ..._nn.sharded import ShardedState
from ..._ops.quantized import QuantizedTensor
from ..._schedule.expert_steps import MAX_EXPERTS
from ..._schedule.memory import BLOCK, scale_shape
from ..._torch import mesh_on
from .._classes import extend, qualified_name
from .._collectives import chunk_sizes, sum_gradients, sum_values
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
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    for functions in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
        functions.register("fp8overlap", _run_plain_module)


def _run_plain_module(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Under transformers' expert parallelism, the module has plain slices and gets local ids."""
    tokens, weights = (hidden_states, top_k_index, top_k_weights), []
    recipe = _recipe_for(module, DEFAULT_RECIPE, top_k_index)
    for name in weight_names(module):
        data = getattr(module, name)
        scale = getattr(module, f"{name}_scale_inv", None)  # transformers' FP8Experts have these.
        if scale is None:
            weights.append(Weight(data, None, recipe))
        else:
            scaling = _scaling_of(module.block_size, data, scale)
            weights.append(_fp8_weight(data, scale.detach().float(), scaling, recipe))
    if activation := fused_activation(module):
        site = Site('experts_implementation="fp8overlap"', peers.ALONE)
        return run_experts(site, tokens, weights, recipe, activation).to(hidden_states.dtype)
    return _run_unfused(module, tokens, weights, 0)


def _scaling_of(block: Sequence[int] | None, data: torch.Tensor, scale: torch.Tensor) -> str:
    """How a weight of transformers' FP8Experts is scaled. ``block`` is their ``block_size``."""
    if data.dtype in FP8_DTYPES:
        if block is None:
            return "row"
        if [*block] == [BLOCK, BLOCK] and scale.shape[1:] == scale_shape(
            "128x128", *data.shape[1:]
        ):
            return "128x128"
    raise ValueError(
        f'experts_implementation="fp8overlap": the experts have weight_block_size={block}, with '
        f"{data.dtype} weights of shape {list(data.shape)} and scales of {list(scale.shape)}. They "
        "must be FP8, with a scale for each matrix or for each 128x128 block. Choose another "
        "experts_implementation."
    )


def _fp8_weight(data: torch.Tensor, scale: torch.Tensor, scaling: str, recipe: Recipe) -> Weight:
    """Under "row", the gate, the up and the down projection may each have just one scale."""
    scale = scale.view(*scale.shape, 1, 1).flatten(2) if scale.dim() < 3 else scale
    if scaling == "row" and scale.shape[1] != data.shape[1]:
        scale = scale.repeat_interleave(data.shape[1] // scale.shape[1], 1)
    return Weight(data, None, recipe, scaling=scaling, scale=scale)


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
    method: str
    mesh: DeviceMesh
    down_proj: Any
    #: While its block runs on this rank's tokens: the mesh, the batch size and the sequence length.
    _split_tokens: tuple[DeviceMesh, int, int] | None = None

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if self._is_doubtful:
            self._check_ranks()
        tokens, (_, rank, world) = (hidden_states, top_k_index, top_k_weights), self.ranks
        recipe = self.recipe if self._split_tokens else _recipe_for(self, self.recipe, top_k_index)
        weights = [self._weight(name, recipe) for name in weight_names(self)]
        if activation := fused_activation(self):
            y = run_experts(self._site(), tokens, weights, recipe, activation)
            return y.to(hidden_states.dtype)
        if world == 1:
            return _run_unfused(self, tokens, weights, 0)
        x, factors = (sum_gradients(each, self.mesh) for each in (hidden_states, top_k_weights))
        first_id = rank * self.down_proj.shape[0] // world
        y = _run_unfused(self, (x, top_k_index - first_id, factors), weights, first_id)
        return sum_values(y, self.mesh)

    def _site(self) -> Site:
        counts, world = None, self.ranks.world
        if (split := self._split_tokens) and split[2] % world:
            counts = [split[1] * length for length in chunk_sizes(split[2], world)]
        return Site(EXPERTS, self.ranks, bool(split), 0, self.method, counts, self._serial)

    def _weight(self, name: str, recipe: Recipe) -> Weight:
        data, form = dtensors.read(self, name, self.ranks, True), self.fp8_weights.get(name)
        if form is None:
            return Weight(data, None, recipe)
        return _fp8_weight(data, dtensors.local(self._buffers[form.scale]), form.scaling, recipe)

    def quantize_weight_(self) -> ShardedExperts:
        if self.is_transposed:
            raise TypeError(
                f"quantize_weight_: {type(self).__name__} has transposed weights, which cannot be "
                "stored in FP8. Leave these experts in 16 bits."
            )
        if not self.fp8_weights:
            quantize_stacks(self, weight_names(self), self.recipe)
            self._is_quantized_by_hand = True  # save_pretrained refuses such weights.
        return self

    def _apply(self, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.mesh = mesh_on(self.mesh, self.down_proj.device.type)
        return self

    def extra_repr(self) -> str:
        return f"expert-parallel over {self.ranks.world} ranks, scaling={self.recipe.scaling!r}"


def convert_experts(
    module: nn.Module, mesh: DeviceMesh, recipe: Recipe, method: str, is_sharded: bool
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
    layer.mesh, layer.method = mesh, method
    guards.expect_dtensors()
    return layer


def _recipe_for(module: Any, recipe: Recipe, ids: torch.Tensor) -> Recipe:
    """In inference on a few tokens, 16-bit weights are multiplied as they are."""
    if module.training or torch.is_grad_enabled() or module.down_proj.dtype not in WIDE_DTYPES:
        return recipe
    return WIDE if ids.numel() < _FEW_ROWS * module.down_proj.shape[0] else recipe


def fused_activation(module: Any) -> str | None:
    """The name of the activation if ``fo.experts`` computes what these experts do."""
    if module.has_bias or module.is_transposed or getattr(module, "has_post_expert_norm", False):
        return None
    # torch 2.11 compiles a comparison of a bound method's name wrongly.
    gate = module.__dict__.get("_apply_gate", type(module)._apply_gate)
    if module.has_gate and getattr(gate, "__name__", "") != "_default_apply_gate":
        return None
    if module.act_fn is F.silu:
        return "silu"
    name = _ACTIVATIONS.get(qualified_name(module.act_fn))
    return name if name and not has_hooks(module.act_fn) else None


def _run_unfused(
    module: Any, tokens: Sequence[torch.Tensor], weights: Sequence[Weight], first_id: int
) -> torch.Tensor:
    """The weighted sum over this rank's experts. The ids count from its first, ``first_id``."""
    x, ids, factors = tokens
    stacks = [dtensors.local(each.data, to_main_grad=True) for each in weights]
    count = stacks[0].shape[0]
    is_own = (ids >= 0) & (ids < count)
    sorted_ids, order = torch.where(is_own, ids, count).flatten().sort(stable=True)
    all_ids = torch.arange(count, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, all_ids, right=True, out_int32=True)
    sorted_ids = sorted_ids.clamp(max=count - 1)  # The other rows get a weight of zero below.

    def project(rows: torch.Tensor, index: int) -> torch.Tensor:
        stack, weight = stacks[index], weights[index]
        if weight.scale is not None:
            stack = QuantizedTensor(stack, weight.scale, weight.scaling)
        if module.is_transposed and weight.recipe is WIDE and rows.shape[0] < count:
            # Copying each row's expert is faster than transposing all experts.
            rows = torch.bmm(rows.unsqueeze(1), stack[sorted_ids].to(rows.dtype)).squeeze(1)
        else:
            stack = stack.transpose(1, 2) if module.is_transposed else stack
            rows = grouped_linear(rows, stack, offsets, recipe=weight.recipe)
        if not module.has_bias:
            return rows
        bias = dtensors.local(getattr(module, f"{weight_names(module)[index]}_bias"))
        return rows + F.embedding(sorted_ids, bias).to(rows.dtype)

    rows = project(F.embedding(order // ids.shape[-1], x), 0)
    rows = project(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), 1)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, sorted_ids + first_id)
    rows = torch.empty_like(rows).index_copy(0, order, rows).view(*ids.shape, rows.shape[-1])
    return torch.where(is_own.unsqueeze(-1), rows * factors.unsqueeze(-1), 0).sum(1).to(x.dtype)
