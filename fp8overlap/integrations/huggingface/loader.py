"""Shards a model in the middle of transformers' ``from_pretrained``.

transformers lets a quantizer change a model after it has been built on "meta", and before its
weights are read. ``ShardLoader`` is such a quantizer. It shards the model at that point, and
transformers then reads only this rank's slice of each DTensor. When loading is over, no trace of
the quantizer stays on the model.

This module imports transformers, so import it only inside a function.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._nn import peers
from ..._nn.dtensors import device_for, with_local
from ..._ops.quantized import quantize
from ..._torch import local_of
from .._linear import Fp8Weight
from . import files, formats, quantizing, stacks
from .regions import child_name, parent_of
from .report import Report
from .saving import shard_like


@dataclasses.dataclass
class Request(QuantizationConfigMixin):
    """What ``from_pretrained`` asks of the loader. It is passed as ``quantization_config``."""

    quant_method: Any = dataclasses.field(default="fp8overlap", init=False)
    #: Shards a model on "meta", given the weights that the checkpoint holds in FP8.
    shard: Callable[[nn.Module, Mapping[str, Fp8Weight]], Report]
    quantize: bool
    weights_only: bool

    def __deepcopy__(self, _: object) -> Request:
        """transformers copies and prints the config, but a process group allows neither."""
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("fp8overlap")
class ShardLoader(HfQuantizer):
    """transformers calls its methods in the order in which they stand here."""

    quantization_config: Request
    is_trainable = True

    def preprocess_model(self, model: Any, dtype: Any = None, **context: Any) -> None:
        del model.config.quantization_config
        self._model, self._dtype, self._files = model, dtype, context["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: Any, *_: Any) -> Any:
        """Shards the model. This is the first hook that learns how tensors will be renamed."""
        model, request = self._model, self.quantization_config
        _complete(model, self._dtype)
        stored = files.open_files(self._files, request.weights_only)
        keys = [*model.state_dict(), *formats.scale_keys(model)]
        conversions = [*weight_conversions, *stacks.for_scales(weight_conversions, stored)]
        self._entries = files.Translation(model, conversions, keys)(stored, "meta")
        files.check_complete(model, self._entries)
        fp8 = formats.fp8_weights(model, self._entries)

        model.parallelize_report = request.shard(model, fp8)
        self._scale_keys = _scale_keys(fp8)
        self._stacked = {key for key, entry in self._entries.items() if entry.pieces}
        quantizes = request.quantize and not fp8
        self._to_quantize = quantizing.prepare(model, self._stacked) if quantizes else {}
        if self._to_quantize:
            model.config.quantization_config = quantizing.config_for(model, self._to_quantize)
        self._templates = self._expose_plain_tensors(model)
        for key in fp8 | self._to_quantize:  # transformers 5.17 would draw FP8 weights at random.
            model.get_submodule(parent_of(key))._is_hf_initialized = True
        self._stacking = [each for each in conversions if stacks.is_stacking(each)]
        self._hide_stacks(model)
        return [each for each in weight_conversions if not stacks.is_stacking(each)]

    def _hide_stacks(self, model: Any) -> None:
        """Has transformers skip the experts' tensors in silence. They are read after the others."""
        quantized = {key: each for key, each in self._to_quantize.items() if key in self._stacked}
        hidden = (self._stacked | _scale_keys(quantized)) & self._templates.keys()
        for key in hidden:
            template = self._templates[key]
            empty = torch.empty([0] * template.dim(), dtype=self._dtype, device="meta")
            _put(model, key, _in_role_of(template, empty))
        self._computed = model._keys_to_ignore_on_load_missing
        model._keys_to_ignore_on_load_missing = {*(self._computed or ()), *map(re.escape, hidden)}
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *stacks.source_patterns(self._stacking),
            formats.CACHE_SCALES,
        }

    def _expose_plain_tensors(self, model: nn.Module) -> dict[str, DTensor]:
        """Leaves a DTensor only where transformers can read a slice. Returns all DTensors.

        It slices a file's tensor before it splits, joins or permutes it, which would give this rank
        the wrong rows. So it gets plain tensors for those, and for all that are small or whole.
        """
        state = model.state_dict(keep_vars=True)
        templates = {key: each for key, each in state.items() if isinstance(each, DTensor)}
        for key, template in templates.items():
            is_stored = key in self._entries and not self._entries[key].is_converted
            is_matrix = isinstance(template, nn.Parameter) and template.dim() > 1
            dtype = self._dtype if key in self._to_quantize else template.dtype
            if is_stored and is_matrix and _is_sliced(template):
                empty = template.detach().to(dtype)
            else:
                empty = torch.empty(template.shape, dtype=dtype, device="meta")
            _put(model, key, _in_role_of(template, empty))
        return templates

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """Whether ``_on_arrival`` must see this tensor, because it may not stay as it is read."""
        if param_name not in self._templates or param_name not in self._entries:
            return False
        entry, template = self._entries[param_name], self._templates[param_name]
        is_whole = entry.is_converted and _is_sliced(template)
        return is_whole or param_name in self._to_quantize

    def get_quantize_ops(self) -> ConversionOps:
        return _OnArrival(self._on_arrival)

    def _on_arrival(self, key: str, values: torch.Tensor) -> dict[str, torch.Tensor]:
        """Shrinks a tensor to what this rank keeps, before the next one is read."""
        if not self.param_needs_quantization(None, key):
            return {key: values}
        template, is_whole = self._templates[key], self._entries[key].is_converted
        local = local_of(shard_like(values, template)) if is_whole else values
        results = {}
        if fp8 := self._to_quantize.get(key):
            layer, scale_key = parent_of(key), child_name(parent_of(key), fp8.scale)
            local, scales = quantizing.quantize_slice(local, self._model.get_submodule(layer))
            results[scale_key] = with_local(self._templates[scale_key], scales)
        # Where the model holds a DTensor, transformers wraps the slice by itself.
        return results | {key: with_local(template, local) if is_whole else local}

    @torch.no_grad()
    def postprocess_model(self, model: Any, **_: Any) -> None:
        """Turns the plain tensors into DTensors again. Tied ones stay tied."""
        for key in sorted(self._stacked & self._templates.keys() - self._scale_keys):
            for name, values in self._read_stack(key).items():
                _put(model, name, values)
        state, finished = model.state_dict(keep_vars=True), {}
        for key, template in self._templates.items():
            if id(state[key]) not in finished:
                finished[id(state[key])] = self._finish(key, state[key], template)
            _put(model, key, finished[id(state[key])])
        del model.hf_quantizer
        model._keys_to_ignore_on_load_missing = self._computed
        if self._stacked:  # With these, save_pretrained splits the stacks again.
            model._weight_conversions = [*model._weight_conversions, *self._stacking]
        self._entries = {}  # This closes the files.

    def _read_stack(self, key: str) -> dict[str, torch.Tensor]:
        """This rank's experts, with their scales if they are quantised here."""
        entry, template = self._entries[key], self._templates[key]
        mesh = template.device_mesh
        local = torch.empty_like(local_of(template), device=device_for(mesh))
        first = mesh.get_local_rank() * len(local) if _is_sliced(template) else 0
        if (fp8 := self._to_quantize.get(key)) is None:
            return {key: with_local(template, entry.read_experts(local, first))}
        wide, scales = torch.empty_like(local[:1], dtype=self._dtype), []
        for index in range(len(local)):
            quantized = quantize(entry.read_experts(wide, first + index)[0], fp8.scaling)
            local[index] = quantized.data
            scales.append(quantized.scale)
        scale_key = child_name(parent_of(key), fp8.scale)
        return {
            key: with_local(template, local),
            scale_key: with_local(self._templates[scale_key], torch.stack(scales)),
        }

    def _finish(self, key: str, values: torch.Tensor, template: DTensor) -> torch.Tensor:
        if key in self._scale_keys:
            values = formats.scale_values(self._entries[key])
        if not isinstance(values, DTensor):
            if key not in self._entries:  # Each rank may have drawn other values for it.
                peers.broadcast(values, peers.identify(template.device_mesh))
            values = shard_like(values, template)
        elif values.storage_offset():  # A slice of a mapped file, which torch could not deepcopy.
            values = with_local(values, local_of(values).clone())
        if template.dtype.itemsize == 1:
            values = values.to(template.dtype)  # _keep_in_fp32_modules widens FP8 weights too.
        return _in_role_of(template, values.detach())

    def is_serializable(self) -> bool:
        return True


class _OnArrival(ConversionOps):
    def __init__(self, handle: Callable[[str, torch.Tensor], dict[str, torch.Tensor]]) -> None:
        self._handle = handle

    def convert(self, input_dict: dict[str, Any], *_: Any, **context: Any) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for key, values in input_dict.items():
            results |= self._handle(key, values[0] if isinstance(values, list) else values)
        return results


def _complete(model: Any, dtype: torch.dtype) -> None:
    """Gives a model on "meta" the ties, types and buffers that it will have after loading.

    The sharding depends on them, but transformers provides them only later.
    """
    kept_wide = model._get_dtype_plan(dtype)
    for key, parameter in model.named_parameters():
        if any(re.search(pattern, key) for pattern in kept_wide):
            parameter.data = parameter.data.float()
    for key, buffer in list(model.named_buffers(remove_duplicate=False)):
        _put(model, key, torch.zeros_like(buffer, device="cpu"))
    model.tie_weights()
    model.initialize_weights()
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)  # transformers must compute the buffers again.


def _scale_keys(weights: Mapping[str, Fp8Weight]) -> set[str]:
    return {
        child_name(parent_of(key), scale)
        for key, each in weights.items()
        for scale in filter(None, (each.scale, each.input_scale))
    }


def _is_sliced(template: DTensor) -> bool:
    return template.placements != (Replicate(),)


def _in_role_of(template: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    is_parameter = isinstance(template, nn.Parameter)
    return nn.Parameter(values, template.requires_grad) if is_parameter else values


def _put(model: nn.Module, key: str, tensor: Any) -> None:
    path, _, name = key.rpartition(".")
    owner = model.get_submodule(path)
    (owner._parameters if name in owner._parameters else owner._buffers)[name] = tensor
