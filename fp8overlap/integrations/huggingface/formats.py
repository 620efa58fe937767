"""The published formats of FP8 checkpoints. In all of them, value = FP8 data * scale.

| ``quant_method``   | The weight's scales                          | A static input scale |
| fp8                | ``weight_scale_inv``, 128x128 or by tensor   | ``activation_scale`` |
| compressed-tensors | ``weight_scale``, which may be by channel    | ``input_scale``      |

The config says whether a checkpoint can be served. Its tensors say which layers are FP8.
A mixture's checkpoint has such a weight, with its scales, for each matrix of each expert.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import Shard

from ..._executor.types import FP8_DTYPES
from ..._nn.recipe import Recipe
from ..._ops.quantized import why_not_input_scale
from ..._schedule.memory import BLOCK, scale_shape
from .._linear import Fp8Weight, Sharded
from .experts import ShardedExperts, is_experts, weight_names, why_not_converted

_WEIGHT_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_INPUT_SCALES = ("input_scale", "activation_scale")
#: The names under which a checkpoint may hold a layer's scales.
SCALES = _WEIGHT_SCALES + _INPUT_SCALES
#: Matches the scales of a quantised key-value cache. The cache stays in 16 bits here.
CACHE_SCALES = r"\.(k|v|kv)_scale$"
#: transformers is no remedy for an FP8 checkpoint: it cannot dequantise a partial block.
USE_16_BITS = "Use the model's 16-bit checkpoint"


@dataclasses.dataclass(frozen=True)
class Entry:
    """A tensor of a checkpoint."""

    #: It is mapped from its file, so its values are read only when they are used.
    tensor: torch.Tensor
    #: Where it comes from, for error messages.
    origin: str
    #: Whether transformers computes it from the file's tensors, and does not just rename one.
    is_converted: bool = False
    #: For a stack of experts: the file's tensors, in the order in which they fill it. ``tensor`` is
    #: then on "meta".
    pieces: Sequence[Entry] = ()

    def __str__(self) -> str:
        return self.origin

    def values(self) -> torch.Tensor:
        """The whole tensor, on the CPU."""
        if not self.pieces:
            return self.tensor
        return self.read_experts(torch.empty_like(self.tensor, device="cpu"), 0)

    def read_experts(self, target: torch.Tensor, first: int) -> torch.Tensor:
        """Fills a contiguous tensor with as many of a stack's experts as it has room for."""
        start = first * len(self.pieces) // len(self.tensor)
        for index, place in enumerate(target.view(-1, *self.pieces[0].tensor.shape), start):
            place.copy_(self.pieces[index].tensor)
        return target


def scale_of_stack(weight: str, scale: str) -> str:
    """transformers' name for a stack of scales, such as ``down_proj_scale_inv``."""
    return f"{weight}_{scale.removeprefix('weight_')}"


def scale_keys(model: nn.Module) -> Iterator[str]:
    """All names that a checkpoint's scales may have, beside the model's own keys."""
    for name, module in model.named_modules():
        yield from (f"{name}.{scale}" for scale in SCALES)
        for weight in weight_names(module) if is_experts(module) else ():
            yield from (scale_of_stack(f"{name}.{weight}", scale) for scale in SCALES)


def check_config(quantization: Mapping[str, Any]) -> None:
    if flaw := _why_not_served(quantization):
        other = "have transformers dequantise this one and call parallelize"
        other = "the model's 16-bit one" if quantization.get("quant_method") == "fp8" else other
        raise ValueError(
            f"from_pretrained: the checkpoint's quantization_config has {flaw}. Only 16- and "
            "32-bit weights are served, and FP8 ones with scales by tensor, by channel or by "
            "128x128 block (quant_method 'fp8' or 'compressed-tensors'). Use such a checkpoint, "
            f"or {other}."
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


def fp8_weights(model: nn.Module, entries: Mapping[str, Entry]) -> dict[str, Fp8Weight]:
    """The weights that the checkpoint holds in FP8, by their keys. Refuses other quantisations."""
    weights, extra_keys = {}, entries.keys() - model.state_dict().keys()

    def find(owner: str, weight: str, names: tuple[str, ...]) -> str | None:
        """The name that such scales have in the weight's module."""
        own = names if weight == "weight" else (scale_of_stack(weight, each) for each in names)
        return next((each for each in own if f"{owner}.{each}" in extra_keys), None)

    for key, parameter in model.named_parameters(remove_duplicate=False):
        if key not in entries or not parameter.is_floating_point():
            continue
        weight, (name, _, last) = entries[key], key.rpartition(".")
        scale, input_scale = find(name, last, _WEIGHT_SCALES), find(name, last, _INPUT_SCALES)
        if is_wide(weight.tensor) and scale is None:
            continue
        _check_weight(weight, owner := model.get_submodule(name), has_scales=scale is not None)
        assert scale is not None
        scales, static = entries[f"{name}.{scale}"], entries.get(f"{name}.{input_scale}")
        _check_scales(scales)
        if is_experts(owner):
            scaling = _scaling_of_experts(name, weight_names(owner), scale[len(last) :], entries)
        else:
            scaling = _scaling(weight, scales)
            if static:
                _check_input_scale(static, scaling)
        input_shape = static.tensor.shape if static else ()
        weights[key] = Fp8Weight(
            weight.tensor.dtype, scaling, scale, scales.tensor.shape, input_scale, input_shape
        )
    for key in sorted(key for key in extra_keys if key.endswith("weight_zero_point")):
        if weights and entries[key].tensor.float().any():
            raise ValueError(
                f"from_pretrained: {entries[key]} is not zero, and FP8 weights are served only "
                f"without zero points. {USE_16_BITS}, or quantise it symmetrically."
            )
    return weights


def is_wide(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def takes_fp8(module: Any) -> bool:
    """Whether checkpoints have a format for the module's weights in FP8."""
    if is_experts(module):
        is_served = isinstance(module, ShardedExperts) or not why_not_converted(module, 1)
        return is_served and not module.is_transposed
    return isinstance(module, nn.Linear)


def _check_weight(weight: Entry, owner: nn.Module, has_scales: bool) -> None:
    dtype, is_matrix = weight.tensor.dtype, weight.tensor.dim() == 2 + is_experts(owner)
    if dtype not in FP8_DTYPES or not (takes_fp8(owner) and is_matrix) or weight.is_converted:
        raise ValueError(
            f"from_pretrained: {weight} is {dtype}{' and has scales' * has_scales}. Only the "
            "weights of nn.Linear layers, and of experts that are stored like those, may be "
            f"quantised, and only to FP8. {USE_16_BITS}."
        )
    if not has_scales:
        raise ValueError(
            f"from_pretrained: {weight} is FP8, but the checkpoint has no scales for it, under "
            f"any of the names {', '.join(_WEIGHT_SCALES)}. Download or write it again."
        )


def scale_values(scales: Entry) -> torch.Tensor:
    """A copy in FP32. Bytes are E8M0 numbers: exponents of two."""
    tensor = scales.values()
    tensor = tensor.view(torch.float8_e8m0fnu) if tensor.dtype == torch.uint8 else tensor
    return tensor.to(torch.float32, copy=True)


def _check_scales(scales: Entry) -> None:
    dtype = scales.tensor.dtype
    if not (dtype in (torch.uint8, torch.float8_e8m0fnu) or is_wide(scales.tensor)):
        raise ValueError(
            f"from_pretrained: {scales} is {dtype}; it must hold E8M0, 16- or 32-bit numbers."
        )
    if not scale_values(scales).isfinite().all():
        for piece in scales.pieces:
            _check_scales(piece)
        raise ValueError(
            f"from_pretrained: {scales} holds a NaN or an infinity, which would spread to all of "
            "the model's outputs. Download the checkpoint again, or quantise the model again."
        )


def _scaling(weight: Entry, scales: Entry) -> str:
    rows, shape = len(weight.tensor), tuple(scales.tensor.shape)
    blocks = scale_shape("128x128", *weight.tensor.shape)
    kinds = {blocks: "128x128", (rows,): "row", (rows, 1): "row"}
    scaling = "tensor" if scales.tensor.numel() == 1 else kinds.get(shape)
    if scaling is None:
        raise ValueError(
            f"from_pretrained: {scales} is {scales.tensor.dtype} of shape {list(shape)}. A weight "
            f"of {list(weight.tensor.shape)} must have one scale, {[rows, 1]} or {list(blocks)}."
        )
    return scaling


def _scaling_of_experts(
    module: str, weights: Sequence[str], suffix: str, entries: Mapping[str, Entry]
) -> str:
    """The one scaling of both weights, whose scales' names end in ``suffix``.

    One scale for each of an expert's matrices counts as "row", since a call repeats it.
    """
    are_blocks, are_rows, found = True, True, []
    for name in weights:
        weight, scales = entries[f"{module}.{name}"], entries.get(f"{module}.{name}{suffix}")
        (count, rows, cols), shape = weight.tensor.shape, [*scales.tensor.shape] if scales else []
        parts, grid = len(weight.pieces) // count or 1, (*shape, *[1] * (3 - len(shape)))
        gate_fills_blocks = parts == 1 or rows // parts % BLOCK == 0
        are_blocks &= gate_fills_blocks and grid == (count, *scale_shape("128x128", rows, cols))
        are_rows &= grid in ((count, rows, 1), (count, parts, 1))
        kind = f"scales of {shape}" if scales else "no scales"
        found.append(f"{weight} has the shape {[count, rows, cols]} and {kind}")
    if not (are_blocks or are_rows):
        raise ValueError(
            f"from_pretrained: {', and '.join(found)}. An expert's matrices must all be FP8, with "
            "scales by tensor, by channel, or by 128x128 blocks that the gate's rows fill. "
            f"{USE_16_BITS}."
        )
    return "128x128" if are_blocks else "row"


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
    # A slice must consist of whole blocks, or lie within one.
    shares = {count: size // count for count in range(1, max(world, 32) + 1) if size % count == 0}
    fits = [n for n, share in shares.items() if n == 1 or not (share % BLOCK and BLOCK % share)]
    if size > BLOCK and world not in fits:
        raise ValueError(
            f"from_pretrained: each of the {world} ranks would get {size // world} "
            f"{('rows', 'columns')[placement.dim]} of {name}.weight, which cuts its 128x128 "
            f"blocks. This layer suits these numbers of ranks: {', '.join(map(str, fits))}."
        )
