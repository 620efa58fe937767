"""``quantize=True``: stores the sharded layers of a 16-bit checkpoint in FP8 as they are read.

A layer's own ``quantize_weight_`` may give each rank's slice another scale. Here the scales are
those of the whole weight, so that the model can be saved and then loaded on any number of ranks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from ..._ops.quantized import QuantizedTensor, quantize
from ..._schedule.memory import BLOCK, scale_shape
from .._linear import Fp8Weight, Sharded, expect_fp8
from . import formats


def prepare_layers(model: nn.Module) -> dict[str, Fp8Weight]:
    """Gives each sharded layer with an FP8 recipe an empty FP8 weight. Returns them by name."""
    layers = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, Sharded) or layer.recipe.scaling is None:
            continue
        if not isinstance(layer, nn.Linear):
            raise ValueError(
                f"from_pretrained: quantize is set, but {name} is a {type(layer).__name__}, and "
                "FP8 checkpoints have a format only for nn.Linear. Leave the option out."
            )
        scaling = "128x128" if layer.recipe.scaling == "block" else "row"
        shape = scale_shape(scaling, *layer.weight.shape)
        layers[name] = Fp8Weight(torch.float8_e4m3fn, scaling, "weight_scale", shape, None, ())
        layer.recipe = formats.recipe_for(layers[name], layer.recipe)
        layer.sharding = dataclasses.replace(layer.sharding, recipe=layer.recipe)
        expect_fp8(layer, layers[name])
        formats.check_slices(name, layer)
    return layers


def quantize_slice(local: torch.Tensor, weight: DTensor, scaling: str) -> QuantizedTensor:
    """``local`` is this rank's 16-bit slice of ``weight``. All ranks call this together."""
    result = quantize(local, scaling)
    if scaling == "row" and weight.placements == (Shard(1),):  # Each row spans all ranks.
        dist.all_reduce(result.scale, dist.ReduceOp.MAX, weight.device_mesh.get_group())
        result = quantize(local, scaling, scale=result.scale)
    return result


def config_for(model: nn.Module, layers: Mapping[str, Fp8Weight]) -> dict[str, Any]:
    """The ``quantization_config`` of a model that was quantised here, as compressed-tensors'."""
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    schemes: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "row": ({"strategy": "channel"}, {"strategy": "token"}),
        "128x128": (
            {"strategy": "block", "block_structure": [BLOCK, BLOCK]},
            {"strategy": "group", "group_size": BLOCK},
        ),
    }
    groups = {
        f"group_{scaling}": {
            "targets": targets,
            "weights": fp8 | weights,
            "input_activations": fp8 | inputs | {"dynamic": True},
        }
        for scaling, (weights, inputs) in schemes.items()
        if (targets := [name for name, each in layers.items() if each.scaling == scaling])
    }
    linears = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [name for name in linears if name not in layers],
    }
