"""The published formats of FP8 checkpoints. In all of them, value = FP8 data * scale.

| ``quant_method``   | The weight's scales                          | A static input scale |
| fp8                | ``weight_scale_inv``, 128x128 or by tensor   | ``activation_scale`` |
| compressed-tensors | ``weight_scale``, which may be by channel    | ``input_scale``      |

The config says whether a checkpoint can be served. Its tensors say which layers are FP8.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Shard

from ..._executor.types import FP8_DTYPES
from ..._nn.recipe import Recipe
from ..._ops.quantized import why_not_input_scale
from ..._schedule.memory import BLOCK
from .._linear import Fp8Weight, Sharded

_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale")
#: The names under which a checkpoint may hold a layer's scales.
SCALES = _WEIGHT_SCALES + _INPUT_SCALES
#: Matches the scales of a quantised key-value cache. The cache stays in 16 bits here.
CACHE_SCALES = r"\.(k|v|kv)_scale$"


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor of a checkpoint."""

    #: It is mapped from its file, so its values are read only when they are used.
    tensor: torch.Tensor
    #: Where it comes from, for error messages.
    origin: str
    #: Whether transformers computes it from the file's tensors, and does not just rename one.
    is_converted: bool = False

    def __str__(self) -> str:
        return self.origin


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
    """The layers that the checkpoint holds in FP8, by module name. Refuses other quantisations."""
    layers, own_keys = {}, model.state_dict().keys()

    def first_of(layer: str, names: tuple[str, ...]) -> str | None:
        keys = {name: f"{layer}.{name}" for name in names}
        return next((n for n, key in keys.items() if key in entries and key not in own_keys), None)

    for key, parameter in model.named_parameters(remove_duplicate=False):
        if key not in entries or not parameter.is_floating_point():
            continue
        weight, (name, _, last) = entries[key], key.rpartition(".")
        scale = first_of(name, _WEIGHT_SCALES) if last == "weight" else None
        if _is_wide(weight.tensor) and scale is None:
            continue
        _check_weight(weight, model.get_submodule(name), has_scales=scale is not None)
        scales, input_scale = entries[f"{name}.{scale}"], first_of(name, _INPUT_SCALES)
        scaling, input_shape = _scaling(weight, scales), torch.Size()
        if input_scale is not None:
            _check_input_scale(entries[f"{name}.{input_scale}"], scaling)
            input_shape = entries[f"{name}.{input_scale}"].tensor.shape
        assert scale is not None
        layers[name] = Fp8Weight(
            weight.tensor.dtype, scaling, scale, scales.tensor.shape, input_scale, input_shape
        )
    return layers


def _is_wide(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _check_weight(weight: Entry, owner: nn.Module, has_scales: bool) -> None:
    dtype = weight.tensor.dtype
    if dtype not in FP8_DTYPES or not isinstance(owner, nn.Linear) or weight.is_converted:
        raise ValueError(
            f"from_pretrained: {weight} is {dtype}{' and has scales' * has_scales}. Only the "
            "weights of nn.Linear layers may be quantised, each on its own, and only to FP8. Have "
            "transformers dequantise the checkpoint, and call parallelize."
        )
    if not has_scales:
        raise ValueError(
            f"from_pretrained: {weight} is FP8, but the checkpoint has no scales for it, under "
            f"any of the names {', '.join(_WEIGHT_SCALES)}. Download or write it again."
        )


def scale_values(scales: Entry) -> torch.Tensor:
    """A copy in FP32. Bytes are E8M0 numbers: exponents of two."""
    tensor = scales.tensor
    tensor = tensor.view(torch.float8_e8m0fnu) if tensor.dtype == torch.uint8 else tensor
    return tensor.to(torch.float32, copy=True)


def _scaling(weight: Entry, scales: Entry) -> str:
    rows, shape = len(weight.tensor), tuple(scales.tensor.shape)
    blocks = tuple(-(-size // BLOCK) for size in weight.tensor.shape)
    kinds = {blocks: "128x128", (rows,): "row", (rows, 1): "row"}
    scaling = "tensor" if scales.tensor.numel() == 1 else kinds.get(shape)
    is_e8m0 = scales.tensor.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if scaling is None or not (is_e8m0 or _is_wide(scales.tensor)):
        raise ValueError(
            f"from_pretrained: {scales} is {scales.tensor.dtype} of shape {list(shape)}. For a "
            f"weight of {list(weight.tensor.shape)} it must hold E8M0, 16- or 32-bit numbers: one, "
            f"{[rows, 1]} or {list(blocks)}."
        )
    if not scale_values(scales).isfinite().all():
        raise ValueError(
            f"from_pretrained: {scales} holds a NaN or an infinity, which would spread to all of "
            "the model's outputs. Download the checkpoint again, or quantise the model again."
        )
    return scaling


def _check_input_scale(scale: Entry, scaling: str) -> None:
    if scaling == "128x128" or scale.tensor.numel() != 1:
        raise ValueError(
            f"from_pretrained: {scale} has shape {list(scale.tensor.shape)}, beside {scaling!r} "
            "weight scales. A static input scale must be one number, beside scales by tensor or "
            "by channel. Use a checkpoint with dynamic input scales."
        )
    if flaw := why_not_input_scale(scale_values(scale)):
        raise ValueError(f"from_pretrained: {scale}: {flaw}")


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
