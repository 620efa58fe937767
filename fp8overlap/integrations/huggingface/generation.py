"""``generate`` on a sharded model: all ranks draw the same tokens, and stop at the same step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..._nn import dtensors, peers
from .._wrapping import wrap_method
from . import batches, randomness

#: transformers' criteria that depend on nothing but the tokens.
_SAME_ON_ALL_RANKS = ("MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria")


def install(model: nn.Module, mesh: DeviceMesh, has_sharded_heads: bool) -> None:
    wrap_method(model, "generate", generate, model, mesh)
    wrap_method(model, "_get_stopping_criteria", _stop_together, mesh)
    if has_sharded_heads:
        wrap_method(model, "init_continuous_batching", _refuse_paged_cache)
        # Without a shape, a static cache takes that of the first keys that it is given.
        wrap_method(model, "_get_static_cache_init_shape", _nothing)


def generate(
    method: Callable[..., Any], model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> Any:
    """Samples from the first rank's random stream, so the tokens are compared only at the end."""
    ranks, device = peers.identify(mesh), dtensors.device_for(mesh, model.parameters())
    with randomness.on_first_streams(ranks, device), batches.decoding_steps_trusted(model):
        result = method(*args, **kwargs)
    if isinstance(tokens := getattr(result, "sequences", result), torch.Tensor):
        batches.check_generated(tokens, ranks)
    return result


def _stop_together(
    method: Callable[..., Any], mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> Any:
    """With ``max_time`` or a criterion of the user's own, a sequence ends when any rank says so."""
    criteria = method(*args, **kwargs)
    if all(type(each).__name__ in _SAME_ON_ALL_RANKS for each in criteria):
        return criteria

    class OnAnyRank(type(criteria)):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            is_done: torch.Tensor = super().__call__(*args, **kwargs).int()
            dist.all_reduce(is_done, group=mesh.get_group())
            return is_done > 0

    return OnAnyRank(criteria)


def _refuse_paged_cache(*_: object, **options: object) -> NoReturn:
    raise NotImplementedError(
        "Continuous batching allocates a cache for all heads, but the model is sharded by "
        "fp8overlap, and each rank has only its own. Use generate(), with another cache."
    )


def _nothing(*_: object) -> None:
    return None
