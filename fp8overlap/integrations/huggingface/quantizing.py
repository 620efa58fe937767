"""``quantize=True``: stores the sharded layers of a 16-bit checkpoint in FP8 as they are read.

A layer's own ``quantize_weight_`` may give each rank's slice another scale. Here the scales are
those of the whole weight, so that the model can be saved and then loaded on any number of ranks.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..._ops.quantized import quantize
from ..._schedule.memory import BLOCK, scale_shape
from .._linear import Fp8Weight, Sharded, expect_fp8
from . import formats
from .experts import ShardedExperts, weight_names
from .regions import parent_of


def prepare(model: nn.Module, stacked: Collection[str]) -> dict[str, Fp8Weight]:
    """Gives each sharded module with an FP8 recipe empty FP8 weights. Returns them by their keys.

    ``stacked`` names the weights for which the checkpoint has a tensor for each expert. Other
    experts stay in 16 bits, since no FP8 format is published for them.
    """
    scalings: dict[str, str] = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, Sharded | ShardedExperts) or layer.recipe.scaling is None:
            continue
        scaling = "128x128" if layer.recipe.scaling == "block" else "row"
        if isinstance(layer, ShardedExperts):
            keys = {f"{name}.{last}" for last in weight_names(layer)}
            if formats.takes_fp8(layer) and keys.issubset(stacked):
                scalings |= dict.fromkeys(sorted(keys), scaling)
        elif formats.takes_fp8(layer):
            scalings[f"{name}.weight"] = scaling
        else:
            raise ValueError(
                f"from_pretrained: quantize is set, but {name} is a {type(layer).__name__}, and "
                "FP8 checkpoints have a format only for nn.Linear. Leave the option out."
            )
    # transformers reads experts with block scales only in DeepSeek's format, which has no others.
    # It divides such a weight evenly among its scales, and so would misread a partial block.
    is_deepseek = any(key in stacked for key in scalings) and all(
        scaling == "128x128" and not any(n % BLOCK for n in model.get_parameter(key).shape[-2:])
        for key, scaling in scalings.items()
    )
    scale, weights = "weight_scale_inv" if is_deepseek else "weight_scale", {}
    for key, scaling in scalings.items():
        name, _, last = key.rpartition(".")
        layer, (*count, rows, cols) = model.get_submodule(name), model.get_parameter(key).shape
        scaling = "row" if count and not is_deepseek else scaling
        own_scale = formats.scale_of_stack(last, scale) if count else scale
        shape = (*count, *scale_shape(scaling, rows, cols))
        weights[key] = Fp8Weight(torch.float8_e4m3fn, scaling, own_scale, shape, None, ())
        expect_fp8(layer, last, weights[key])
        if isinstance(layer, Sharded):
            layer.recipe = formats.recipe_for(weights[key], layer.recipe)
            layer.sharding = dataclasses.replace(layer.sharding, recipe=layer.recipe)
            formats.check_slices(name, layer)
    return weights


def quantize_slice(local: torch.Tensor, layer: Sharded) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's FP8 data and scales, from its 16-bit slice. All ranks call this together."""
    assert layer.fp8
    scaling, group = layer.fp8.scaling, layer.mesh.get_group()
    result = quantize(local, scaling)
    scales = own = result.scale
    if layer._shares_blocks:
        scales = own.new_zeros(scale_shape(scaling, layer.out_features, layer.in_features))
        own = layer.own_scales(scales).copy_(own)
    elif scaling != "row" or layer.sharding.kind != "row":
        return result.data, scales.contiguous()
    dist.all_reduce(scales, dist.ReduceOp.MAX, group)  # A scale serves several ranks' slices.
    return quantize(local, scaling, scale=own).data, scales.contiguous()


def config_for(model: nn.Module, weights: Mapping[str, Fp8Weight]) -> dict[str, Any]:
    """The ``quantization_config`` of a model that was quantised here."""
    owners = {parent_of(key): each for key, each in weights.items()}
    modules = model.named_modules()
    ignored = [name for name, each in modules if formats.takes_fp8(each) and name not in owners]
    if any(each.scale.endswith("_inv") for each in weights.values()):
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": ignored,
        }
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    schemes: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "row": ({"strategy": "channel"}, {"strategy": "token"}),
        "128x128": (
            {"strategy": "block", "block_structure": [BLOCK, BLOCK]},
            {"strategy": "group", "group_size": BLOCK},
        ),
    }
    groups: dict[str, Any] = {}
    for name, each in owners.items():
        of_weights, of_inputs = schemes[each.scaling]
        scheme = {"weights": fp8 | of_weights, "input_activations": fp8 | of_inputs}
        scheme["input_activations"]["dynamic"] = True
        # transformers finds the experts' group by a regular expression that mentions them.
        is_stack = isinstance(model.get_submodule(name), ShardedExperts)
        group = groups.setdefault(f"group_{'experts' if is_stack else each.scaling}", scheme)
        group.setdefault("targets", []).append(_each_expert_of(name) if is_stack else name)
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
    }


def _each_expert_of(name: str) -> str:
    """Saving may rename the experts' parent, as Mixtral's ``mlp`` to ``block_sparse_moe``."""
    return rf"re:{re.escape(parent_of(parent_of(name)))}\.(\w+\.)?experts\..*"
