"""What a transformers model does outside its forward pass: made to work on shards, or refused."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._classes import is_from
from .._collectives import as_shard
from .._stand_in import restore_wrappers, wrap_forward, wrap_method
from . import generation, lora, saving
from .sequence import map_tensors

# Pickles of 0.2.0 look for these here.
save_pretrained, _shard_whole_tensors = saving._save_pretrained, saving._shard_whole_tensors
generate = generation.generate


def install(model: nn.Module, mesh: DeviceMesh, has_sharded_heads: bool) -> None:
    lora.watch_for_adapters()
    if is_from(model, "transformers") and importlib.util.find_spec("accelerate"):
        from .trainer import watch_for_trainers

        watch_for_trainers()
    saving.install(model, mesh)
    for name in ("set_use_kernels", "reset_kernels", "kernelize"):
        wrap_method(model, name, _keep_wrappers, model)
    wrap_method(model, "resize_token_embeddings", _keep_vocabulary, model)
    if has_sharded_heads and hasattr(model, "config"):
        wrap_method(model, "init_continuous_batching", _refuse_paged_cache)
        # Without a shape, a static cache takes that of the first keys that it is given.
        wrap_method(model, "_get_static_cache_init_shape", _nothing)
        wrap_forward(getattr(model, "base_model", model), functools.partial(_all_heads, mesh))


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


def _refuse_paged_cache(*_: object, **options: object) -> NoReturn:
    raise NotImplementedError(
        "Continuous batching allocates a cache for all heads, but the model is sharded by "
        "fp8overlap, and each rank has only its own. Use generate(), with another cache."
    )


def _keep_wrappers(
    method: Callable[..., Any], model: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Hub kernels replace modules' ``forward``, even in ``train()`` and ``eval()``."""
    try:
        return method(*args, **kwargs)
    finally:
        for module in model.modules():
            restore_wrappers(module)


def _nothing(*_: object) -> None:
    return None


def _all_heads(
    mesh: DeviceMesh, model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Joins the ranks' attention weights, for ``output_attentions``."""

    def joined(weights: torch.Tensor) -> torch.Tensor:
        heads = model.config.get_text_config().num_attention_heads
        is_share = weights.dim() == 4 and weights.shape[1] * mesh.size() == heads
        return as_shard(weights, mesh, 1, heads).full_tensor() if is_share else weights

    result = forward(*args, **kwargs)
    if getattr(result, "attentions", None):
        result["attentions"] = map_tensors(joined, result.attentions)
    return result
