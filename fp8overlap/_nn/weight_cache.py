"""``cache_weights``: FP8 weights that serve several passes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .. import _torch
from .._buffer.transport import is_capturing
from .._executor.plan import Tensors
from .._executor.types import WIDE_DTYPES
from .._ops import prepared
from .._ops.arguments import Arguments, Result
from .._schedule.steps import Schedule
from .._schedule.weights import Weights
from .calls import Forward, Linear


class _Entry(NamedTuple):
    #: They remove the entry when a weight's storage is freed, since another may then get its id.
    #: A reference to the weight itself would make ``torch.utils.swap_tensors`` refuse it.
    references: list[weakref.ref[torch.UntypedStorage]]
    #: The weights' version counters, which show changes in place.
    versions: list[int]
    quantized: torch.Tensor


# One for all threads: autograd's thread recomputes checkpoints.
_entries: dict[tuple[object, ...], _Entry] = {}
#: For each open ``cache_weights`` block, the hook that its optimiser steps call.
open_blocks: list[RemovableHandle] = []


@contextlib.contextmanager
def cache_weights() -> Iterator[None]:
    """Promises that no weight changes in the block, so each is quantised only once.

    Put it around the micro-batches of one optimiser step, and leave it before that step. Until
    then every weight that was used takes two more bytes a value. Blocks may be nested.

    Compiled code and captured CUDA graphs outlive the block, so they quantise as usual. So do
    weights that are computed from others.
    """
    # Under FSDP2 nothing else would show that a step has broken the promise.
    with register_optimizer_step_post_hook(lambda *arguments: _entries.clear()) as hook:
        open_blocks.append(hook)
        try:
            yield
        finally:
            open_blocks.remove(hook)
            if not open_blocks:
                _entries.clear()


class _Quantize(NamedTuple):
    """The call that fills a layer's entry."""

    layer: Linear

    @property
    def name(self) -> str:
        return self.layer.name

    def results(self, tensors: Tensors) -> dict[str, Result]:
        return {
            self.layer.regions.cache: Result((self.layer.cache(tensors).num_bytes,), torch.uint8)
        }

    def plan(self, arguments: Arguments) -> Schedule:
        builder = arguments.builder(0)
        settings = Forward(self.layer, False, False).settings(arguments, builder, (0, 0), False)
        Weights(builder, settings, self.layer.operands(arguments)).fill_cache()
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return ""


def add_cached(layer: Linear, tensors: Tensors) -> None:
    """Adds the layer's FP8 weights to a forward pass's tensors, if they can be kept."""
    x, weights = tensors["x"], {names.weight: tensors[names.weight] for names in layer.weights}
    if layer.weight_scaling or not layer.scaling or not _can_keep(x, [*weights.values()]):
        return
    # Another stream would not wait for the cast.
    stream = _torch.current_stream(x.device.index) if x.is_cuda else 0
    storages = [each.untyped_storage() for each in weights.values()]
    views = ((w.storage_offset(), w.shape, w.stride(), w.dtype) for w in weights.values())
    key = (layer.scaling, layer.role, stream, *map(id, storages), *views)
    versions = [0 if each.is_inference() else _torch.version_of(each) for each in weights.values()]
    entry = _entries.get(key)
    if entry is None or entry.versions != versions:
        references = [weakref.ref(each, lambda _: _entries.pop(key, None)) for each in storages]
        alone = layer._replace(tokens=layer.tokens._replace(rank=0, world=1, counts=None))
        try:
            # A later pass may save the entry for backward.
            with torch.inference_mode(False), torch.no_grad():
                prepared.run(_Quantize(alone), weights)
        except (TypeError, ValueError):
            return  # The layer's own call finds the same fault, and tells its peers.
        entry = _entries[key] = _Entry(references, versions, weights[layer.regions.cache])
    tensors[layer.regions.cache] = entry.quantized


def _can_keep(x: torch.Tensor, weights: list[torch.Tensor]) -> bool:
    if any(type(each) not in _torch.PLAIN_TYPES for each in (x, *weights)) or x.is_meta:
        return False
    if not all(each.is_leaf and each.dim() == 2 and each.device == x.device for each in weights):
        return False
    if (
        len({(each.dtype, each.shape[1]) for each in weights}) > 1
        or weights[0].dtype not in WIDE_DTYPES
    ):
        return False
    return not (_torch.is_traced() or (x.is_cuda and is_capturing(x.device)))
