"""Megatron's MLP as one operation, and a layer whose norms run inside the operations after them.

Both decide in each call. Where the config or a hook needs the separate steps, Megatron's own code
runs them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.transformer import mlp, transformer_layer
from torch import nn

from ... import _migrations, _torch
from ..._nn.run import Down, Site, run_block
from .._wrapping import wrap_forward
from .attention import SelfAttention
from .layers import ColumnParallelLinear, RowParallelLinear
from .norm import Norm, TakesNorm


def _is_unobserved(module: nn.Module) -> bool:
    """Whether its only hooks are those in which Megatron waits for a module's parameters."""
    names = (getattr(hook, "__qualname__", "") for hook in module._forward_pre_hooks.values())
    return (
        all(name.startswith("DistributedDataParallel.") for name in names)
        and not (module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
        and "forward" not in vars(module)
        and not any(hasattr(each, "__fsdp_param__") for each in module.parameters(recurse=False))
    )


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module) is kind and _is_unobserved(module)


def _wait_for_parameters(*modules: nn.Module) -> None:
    """For ``overlap_param_gather``, in place of the calls of unobserved modules."""
    for module in modules:
        for hook in module._forward_pre_hooks.values():
            hook(module)


def _activation_of(config: Any) -> str | None:
    is_changed = config.activation_func_clamp_value is not None or config.glu_linear_offset
    if is_changed or config.use_te_activation_func:
        return None
    gelu = "gelu_tanh" if config.bias_activation_fusion else "gelu"  # As in Megatron's kernels.
    names = {F.silu: "silu", F.gelu: gelu, F.relu: "relu", activations.squared_relu: "relu2"}
    return names.get(config.activation_func)


class MLP(TakesNorm, mlp.MLP):  # type: ignore[misc]
    """Megatron's dense ``MLP``, with its parameters, checkpoints and results."""

    def forward(
        self,
        hidden_states: torch.Tensor,
        per_token_scale: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        (norm,) = self.deferred_norm
        up, down, activation = self.linear_fc1, self.linear_fc2, _activation_of(self.config)
        if not (
            activation
            and per_token_scale is None
            and self.activation_func is self.config.activation_func
            and _is_plain(up, ColumnParallelLinear)
            and _is_plain(down, RowParallelLinear)
            and not up.is_expert
        ):
            normalised = hidden_states if norm is None else norm.normalise(hidden_states)
            return super().forward(normalised, per_token_scale, **kwargs)
        _wait_for_parameters(up, down)
        site = Site(type(self).__name__, up.ranks, up.sequence_parallel, 0, up.method)
        weights = [up.operand(up.weight, up.bias)]
        rest = Down(down.operand(down.weight, None), activation, self.config.gated_linear_unit)
        site, fused = site._replace(serial=down._serial), up.fused_norm(norm)
        (output,) = run_block(site, "column", hidden_states, weights, fused, rest)
        return output, down.bias


class TransformerLayer(transformer_layer.TransformerLayer):  # type: ignore[misc]
    """Megatron's, but its two norms are applied by ``linear_qkv`` and by a dense ``MLP``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # These options keep, free or capture a norm's output.
        config = self.config
        recomputes = self.recompute_input_layernorm or self.recompute_pre_mlp_layernorm
        offloads = config.fine_grained_activation_offloading or config.cpu_offloading
        if recomputes or offloads or config.cuda_graph_impl != "none":
            return
        wrap_forward(self, _defer_norms)


def _defer_norms(layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For this call, each norm passes its input on, and the layer after it normalises that."""
    mixer, pairs = layer.self_attention, []
    if _is_plain(mixer, SelfAttention) and _is_plain(mixer.linear_qkv, ColumnParallelLinear):
        pairs.append((layer.input_layernorm, mixer.linear_qkv))
    # An MLP that is recomputed by itself runs again after this call has ended.
    if _is_plain(layer.mlp, MLP) and not layer.recompute_mlp:
        pairs.append((layer.pre_mlp_layernorm, layer.mlp))
    pairs = [(norm, reader) for norm, reader in pairs if _is_plain(norm, Norm)]
    try:
        for norm, reader in pairs:
            _torch.set_for_a_call(norm, "is_deferred", True)
            _torch.set_for_a_call(reader, "deferred_norm", (norm,))
        return forward(*args, **kwargs)
    finally:
        for norm, reader in pairs:
            _torch.set_for_a_call(norm, "is_deferred", False)
            _torch.set_for_a_call(reader, "deferred_norm", (None,))


__getattr__ = _migrations.old_names(__name__)
