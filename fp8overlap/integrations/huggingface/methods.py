"""What a transformers model does outside its forward pass: made to work on shards, or refused."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ... import _migrations
from .._classes import is_from
from .._wrapping import restore_wrappers, wrap_method
from . import decoding, lora, saving


def install(model: nn.Module, mesh: DeviceMesh) -> None:
    lora.watch_for_adapters()
    if is_from(model, "transformers") and importlib.util.find_spec("accelerate"):
        from .trainer import watch_for_trainers

        watch_for_trainers()
    saving.install(model, mesh)
    decoding.install(model, mesh)
    for name in ("set_use_kernels", "reset_kernels", "kernelize"):
        wrap_method(model, name, _keep_wrappers, model)
    wrap_method(model, "resize_token_embeddings", _keep_vocabulary, model)


def _keep_vocabulary(
    _: object,
    model: Any,
    /,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    mean_resizing: bool = True,
) -> Any:
    embedding = model.get_input_embeddings()
    size = len(embedding.weight)
    if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
        raise NotImplementedError(
            "resize_token_embeddings: the model is sharded by fp8overlap, and this would rebuild "
            "its DTensors as plain weights. Call it before parallelize."
        )
    return embedding


def _keep_wrappers(
    method: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Hub kernels replace modules' ``forward``, even in ``train()`` and ``eval()``."""
    try:
        return method(*args, **kwargs)
    finally:
        for module in model.modules():
            restore_wrappers(module)


__getattr__ = _migrations.old_names(__name__)
