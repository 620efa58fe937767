"""``cache_weights``: FP8 weights that serve several passes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from .. import _torch
from .._buffer.transport import is_capturing
from .._executor.plan import Tensors
from .._ops import prepared
from . import dtensors


class Cast(prepared.Call, Protocol):
    """A call that quantises some of a block's weights into one result, for both passes."""

    @property
    def weights(self) -> Sequence[str]:
        """The names of the tensors that it reads."""

    @property
    def cache(self) -> str:
        """The name of its result."""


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


def add_cached(cast: Cast, tensors: Tensors, owners: Tensors) -> None:
    """Adds the cast's result to a forward pass's tensors, if the weights can be kept.

    ``owners`` has the DTensors whose local tensors are among ``tensors``.
    """
    x, weights = tensors["x"], {name: tensors[name] for name in cast.weights}
    if not _can_keep(x, [*weights.values()]):
        return
    found = (dtensors.leaf_behind(owners.get(name, weight)) for name, weight in weights.items())
    if len(sources := [leaf for leaf in found if leaf is not None]) < len(weights):
        return
    # Another stream would not wait for the cast.
    stream = _torch.current_stream(x.device.index) if x.is_cuda else 0
    storages = [each.untyped_storage() for each in weights.values()]
    views = ((w.storage_offset(), w.shape, w.stride(), w.dtype) for w in weights.values())
    key = (cast, stream, *map(id, storages), *views)
    counted = (each for each in (*sources, *weights.values()) if not each.is_inference())
    versions = [*map(_torch.version_of, counted)]
    entry = _entries.get(key)
    if entry is None or entry.versions != versions:
        references = [weakref.ref(each, lambda _: _entries.pop(key, None)) for each in storages]
        try:
            # A later pass may save the entry for backward.
            with torch.inference_mode(False), torch.no_grad():
                prepared.run(cast, weights)
        except (TypeError, ValueError, torch.OutOfMemoryError):
            return  # The layer's own call does without, or fails too and tells its peers.
        entry = _entries[key] = _Entry(references, versions, weights[cast.cache])
    tensors[cast.cache] = entry.quantized


def _can_keep(x: torch.Tensor, weights: list[torch.Tensor]) -> bool:
    if any(type(each) not in _torch.PLAIN_TYPES for each in (x, *weights)) or x.is_meta:
        return False
    if any(each.device != x.device for each in weights):
        return False
    return not (_torch.is_traced() or (x.is_cuda and is_capturing(x.device)))
