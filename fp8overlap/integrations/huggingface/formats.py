"""The published formats of FP8 checkpoints. In all of them, value = FP8 data * scale.

| ``quant_method``   | Weight's scales                             | Static input scale   |
| fp8                | ``weight_scale_inv``, 128x128 or by tensor  | ``activation_scale`` |
| compressed-tensors | ``weight_scale``, by channel too            | ``input_scale``      |

The config says whether a checkpoint can be served. Its tensors say which layers are FP8.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Shard

from ..._nn.recipe import Recipe
from ..._schedule.memory import BLOCK
from .._linear import Fp8Weight, Sharded
from .files import Entry

_FP8_TYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_WIDE_TYPES = ("BF16", "F16", "F32", "F64")
_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale")
_INPUT_SCALES = ("input_scale", "activation_scale")
#: The scales of a quantised key-value cache. The cache stays in 16 bits here.
CACHE_SCALES = ("k_scale", "v_scale", "kv_scale")


def check_config(quantization: Mapping[str, Any]) -> None:
    if flaw := _why_not_served(quantization):
        raise ValueError(
            f"from_pretrained: the checkpoint's quantization_config has {flaw}. Only 16- and "
            "32-bit weights are served, and FP8 ones with scales by tensor, by channel or by "
            "128x128 block (quant_method 'fp8' or 'compressed-tensors'). Use such a checkpoint, "
            "or have transformers dequantise this one and call parallelize."
        )


def _why_not_served(quantization: Mapping[str, Any]) -> str:
    method = quantization.get("quant_method")
    if method == "fp8":
        return _other_than(quantization, weight_block_size=(None, [BLOCK, BLOCK], (BLOCK, BLOCK)))
    if method != "compressed-tensors":
        return f"quant_method={method!r}"
    flaws = [
        _other_than(quantization, format=("float-quantized", "naive-quantized")),
        _other_than(quantization, transform_config=(None, {})),
        _other_than(quantization.get("sparsity_config") or {}, format=(None, "dense")),
    ]
    for group in (quantization.get("config_groups") or {}).values():
        if not isinstance(group, Mapping):
            continue  # A preset's name stands for it. The tensors will show what that means.
        flaws += [
            _other_than(part, type=("float",), num_bits=(8,), symmetric=(None, True))
            for part in filter(None, (group.get("weights"), group.get("input_activations")))
        ]
        weights = group.get("weights") or {}
        flaws.append(_other_than(weights, strategy=(None, "tensor", "channel", "block")))
        flaws.append(_other_than(weights, block_structure=(None, [BLOCK, BLOCK])))
    return next(filter(None, flaws), "")


def _other_than(config: Mapping[str, Any], **allowed: tuple[object, ...]) -> str:
    others = (key for key, values in allowed.items() if config.get(key) not in values)
    return next((f"{key}={config.get(key)!r}" for key in others), "")


def fp8_layers(model: nn.Module, entries: Mapping[str, Entry]) -> dict[str, Fp8Weight]:
    """By module name. It also refuses weights whose type does not say what they mean."""
    layers = {}
    for key, _ in model.named_parameters(remove_duplicate=False):
        name, _, last = key.rpartition(".")
        if (entry := entries.get(key)) is None:
            continue
        scale = _first_of(entries, name, _WEIGHT_SCALES) if last == "weight" else None
        if entry.dtype in _WIDE_TYPES and scale is None:
            continue
        if entry.dtype not in _FP8_TYPES or not isinstance(model.get_submodule(name), nn.Linear):
            raise ValueError(
                f"from_pretrained: {entry} is {entry.dtype}{' and has scales' * bool(scale)}. "
                "Only the weights of nn.Linear layers may be quantised, and only to FP8."
            )
        if scale is None:
            raise ValueError(
                f"from_pretrained: {entry} is FP8, but the checkpoint has no {name}.weight_scale "
                "or weight_scale_inv. It is incomplete: download or write it again."
            )
        scales, input_scale = entries[f"{name}.{scale}"], _first_of(entries, name, _INPUT_SCALES)
        scaling = _scaling(entry, scales)
        input_shape = entries[f"{name}.{input_scale}"].shape if input_scale else ()
        if input_scale and (scaling == "128x128" or math.prod(input_shape) != 1):
            raise ValueError(
                f"from_pretrained: {name}.{input_scale} has shape {list(input_shape)}, beside "
                f"{scaling!r} weight scales. A static input scale must be one number, beside "
                "scales by tensor or by channel. Use a checkpoint with dynamic input scales."
            )
        layers[name] = Fp8Weight(
            _FP8_TYPES[entry.dtype], scaling, scale, scales.shape, input_scale, input_shape
        )
    return layers


def _first_of(entries: Mapping[str, Entry], layer: str, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if f"{layer}.{name}" in entries), None)


def _scaling(weight: Entry, scales: Entry) -> str:
    rows, blocks = weight.shape[0], tuple(-(-size // BLOCK) for size in weight.shape)
    if scales.dtype in _WIDE_TYPES:
        if math.prod(scales.shape) == 1:
            return "tensor"
        if scales.shape in ((rows,), (rows, 1)):
            return "row"
        if scales.shape == blocks:
            return "128x128"
    raise ValueError(
        f"from_pretrained: {scales} is {scales.dtype} of shape {list(scales.shape)}. For a weight "
        f"of {list(weight.shape)} it must hold 16- or 32-bit numbers: one, {[rows, 1]} or "
        f"{list(blocks)}."
    )


def recipe_for(fp8: Fp8Weight, recipe: Recipe) -> Recipe:
    """The checkpoint decides how inputs are scaled. The recipe's other choices stand."""
    scaling = "block" if fp8.scaling == "128x128" else "tensor" if fp8.input_scale else "row"
    return dataclasses.replace(recipe, scaling=scaling)


def check_slices(name: str, layer: Sharded) -> None:
    (placement,), world = layer.weight.placements, layer.ranks.world
    if not (layer.fp8 and layer.fp8.scaling == "128x128" and isinstance(placement, Shard)):
        return
    size = layer.weight.shape[placement.dim]
    if world > 1 and size > BLOCK and size % (BLOCK * world):
        fits = [count for count in range(1, 33) if count == 1 or size % (BLOCK * count) == 0]
        raise ValueError(
            f"from_pretrained: each of the {world} ranks would get {size // world} "
            f"{('rows', 'columns')[placement.dim]} of {name}.weight, which cuts its 128x128 "
            f"blocks. This layer suits these numbers of ranks: {', '.join(map(str, fits))}."
        )
