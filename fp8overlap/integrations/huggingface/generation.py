"""``generate`` on a sharded model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._stand_in import wrap_method
from .decoding import plain_copies


def install(model: nn.Module, mesh: DeviceMesh) -> None:
    wrap_method(model, "generate", generate, model, mesh)


def generate(
    method: Callable[..., Any], model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> Any:
    """Samples from the first rank's random stream on all ranks; the others get theirs back."""
    generator: Any = torch.cuda if mesh.device_type == "cuda" else torch
    own = generator.get_rng_state()
    first = own.to(mesh.device_type, copy=True)
    dist.broadcast(first, group=mesh.get_group(), group_src=0)
    generator.set_rng_state(first.cpu())
    try:
        with plain_copies(model):
            return method(*args, **kwargs)
    finally:
        if mesh.get_local_rank() != 0:
            generator.set_rng_state(own)
