"""The written-out attention's way for one new token: a kernel that reads each cached head once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..._ops.attention import attend, can_attend

_SDPA = "transformers.integrations.sdpa_attention"


def is_plain_step(
    function: Callable[..., Any], query: torch.Tensor, options: Mapping[str, Any]
) -> bool:
    """Whether ``function``, with those keywords, would compute just what ``attend`` does."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or query.shape[2] != 1:
        return False
    if getattr(function, "__module__", "") != _SDPA or query.is_meta:
        return False
    has_extras = any(options.get(name) is not None for name in ("softcap", "position_bias"))
    return not (has_extras or options["dropout"] or options["scaling"] is None)


def append_and_attend(
    module: Any, heads: tuple[torch.Tensor, ...], mask: Any, cache: Any
) -> torch.Tensor | None:
    """One kernel for both, if the cache is a ``FixedCache`` that it can take.

    ``heads`` are the query, the key and the value. The result is [batch, heads * head_dim].
    """
    if not hasattr(cache, "fixed_layer"):
        return None
    (query, key, value), layer = heads, cache.fixed_layer(module.layer_idx)
    if not (
        query.dtype == key.dtype == value.dtype
        and can_attend(query, layer.keys, layer.values, mask)
    ):
        return None
    return attend(query, (layer.keys, layer.values), mask, module.scaling, layer.expect(key, value))
