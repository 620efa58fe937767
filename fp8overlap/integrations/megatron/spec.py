"""The GPT layer spec: Megatron's local one, with other linear layers, attention, MLPs and norms."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec, get_submodules

from ..._buffer.user_buffer import UserBuffer
from ..._nn.recipe import DEFAULT_RECIPE, Recipe
from .attention import DotProductAttention, SelfAttention
from .blocks import MLP, TransformerLayer
from .layers import ColumnParallelLinear, RowParallelLinear
from .norm import Norm


def get_gpt_layer_spec(
    config: Any,
    *,
    recipe: Recipe = DEFAULT_RECIPE,
    method: str = "auto",
    buffer: UserBuffer | None = None,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
) -> Any:
    """The ``transformer_layer_spec`` of a ``GPTModel`` whose attention and dense MLPs are FP8.

    It is a ``TransformerBlockSubmodules``, with this pipeline stage's layers, since only that can
    also name the final norm. Mixture-of-experts layers keep Megatron's experts.

    Args:
        config: the model's ``TransformerConfig``.
        recipe, method, buffer: see ``ColumnParallelLinear``.
        vp_stage: the virtual pipeline stage, as given to ``GPTModel``.
        pp_rank: the pipeline rank. The default is the one in Megatron's ``parallel_state``.
    """
    if config.transformer_impl == "inference_optimized":
        raise ValueError(
            'get_gpt_layer_spec: config.transformer_impl is "inference_optimized", whose layers '
            'cannot be replaced. Set it to "local".'
        )
    if config.multi_latent_attention:
        raise ValueError(
            "get_gpt_layer_spec: config.multi_latent_attention is True, and Megatron's latent "
            "attention needs TransformerEngine. Put the layer classes into your own spec."
        )
    options = {"recipe": recipe, "method": method, "buffer": buffer}
    builders = {
        **dict.fromkeys(("linear_qkv", "linear_fc1"), ModuleSpec(ColumnParallelLinear, options)),
        **dict.fromkeys(("linear_proj", "linear_fc2"), ModuleSpec(RowParallelLinear, options)),
        **dict.fromkeys(("q_layernorm", "k_layernorm") if config.qk_layernorm else (), Norm),
        "core_attention": DotProductAttention,
    }
    block = get_gpt_decoder_block_spec(
        config, use_transformer_engine=False, normalization=config.normalization,
        qk_l2_norm=config.qk_l2_norm, vp_stage=vp_stage, pp_rank=pp_rank,
    )  # fmt: skip
    layers = [_convert(layer, builders) for layer in block.layer_specs]
    return dataclasses.replace(block, layer_specs=layers, layer_norm=Norm)


def _convert(layer: Any, builders: dict[str, Any]) -> Any:
    def replaced(submodules: Any) -> Any:
        present = {name: each for name, each in builders.items() if hasattr(submodules, name)}
        return dataclasses.replace(submodules, **present)

    attention, mlp = layer.submodules.self_attention, layer.submodules.mlp
    attention = dataclasses.replace(
        attention, module=SelfAttention, submodules=replaced(attention.submodules)
    )
    if isinstance(get_submodules(mlp), MLPSubmodules):
        mlp = functools.partial(MLP.as_mlp_submodule, submodules=replaced(get_submodules(mlp)))
    submodules = dataclasses.replace(
        layer.submodules,
        input_layernorm=Norm,
        self_attention=attention,
        pre_mlp_layernorm=Norm,
        mlp=mlp,
    )
    return dataclasses.replace(layer, module=TransformerLayer, submodules=submodules)
