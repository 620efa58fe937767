"""What a transformers model does outside its forward pass: made to work on shards, or refused."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from .._collectives import as_shard
from .._stand_in import restore_wrappers, wrap_forward, wrap_method
from .sequence import map_tensors


def install(model: nn.Module, mesh: DeviceMesh, has_sharded_heads: bool) -> None:
    for module in model.modules():
        vars(module)["_parallelized_on"] = mesh
    wrap_method(model, "save_pretrained", save_pretrained, model, mesh)
    model.register_load_state_dict_pre_hook(_shard_whole_tensors)
    for name in ("set_use_kernels", "reset_kernels", "kernelize"):
        wrap_method(model, name, _keep_wrappers, model)
    wrap_method(model, "resize_token_embeddings", _keep_vocabulary, model)
    if has_sharded_heads and hasattr(model, "config"):
        wrap_method(model, "init_continuous_batching", _refuse_paged_cache)
        # Without a shape, a static cache takes that of the first keys that it is given.
        wrap_method(model, "_get_static_cache_init_shape", _nothing)
        wrap_forward(getattr(model, "base_model", model), functools.partial(_all_heads, mesh))


def mesh_of_model(model: nn.Module) -> DeviceMesh | None:
    """If it is a part of a parallelized model, or holds one."""
    meshes = (vars(module).get("_parallelized_on") for module in model.modules())
    return next((mesh for mesh in meshes if mesh is not None), None)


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


def save_pretrained(
    save: Callable[..., None], model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> None:
    """Joins the shards, one tensor at a time; global rank 0 writes, and the others wait for it."""
    state = kwargs.pop("state_dict", None) or model.state_dict(keep_vars=True)
    whole = whole_tensors(state.values())
    write_on_first_rank(
        "save_pretrained",
        lambda: save(*args, state_dict={name: whole[id(v)] for name, v in state.items()}, **kwargs),
        mesh,
    )


def write_on_first_rank(name: str, write: Callable[[], object], mesh: DeviceMesh) -> None:
    failure = None
    if dist.get_rank() == 0:
        try:
            write()
        except Exception as error:
            failure = error
    failed = torch.tensor([failure is not None], dtype=torch.int32, device=mesh.device_type)
    dist.all_reduce(failed, group=mesh.get_group())
    if failure is not None:
        raise failure
    if failed.item():
        raise RuntimeError(f"{name}: rank 0 could not write. Its own output shows why.")


@torch.no_grad()
def whole_tensors(tensors: Iterable[torch.Tensor]) -> dict[int, torch.Tensor]:
    """On global rank 0, in host memory. By id, so that tied weights stay one tensor."""
    whole = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors}.items():
        joined = _joined(tensor) if isinstance(tensor, DTensor) else tensor
        if dist.get_rank() == 0:
            whole[key] = joined.detach().cpu()
    return whole


def _joined(tensor: DTensor) -> torch.Tensor:
    if tensor.dtype.itemsize > 1:
        return tensor.full_tensor()
    data = DTensor.from_local(
        tensor.to_local().view(torch.uint8), tensor.device_mesh, tensor.placements,
        shape=tensor.shape, stride=tensor.stride(),
    )  # fmt: skip
    return data.full_tensor().view(tensor.dtype)  # Gloo has no FP8 types.


def shard_like(values: torch.Tensor, like: DTensor) -> DTensor:
    """A copy of this rank's part of a whole tensor. Nothing travels."""
    part = distribute_tensor(values.detach(), like.device_mesh, like.placements, src_data_rank=None)
    return cast(DTensor, part.clone())


def _shard_whole_tensors(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets ``load_state_dict`` take the state dict of the plain model."""
    for name, own in model.state_dict(prefix=prefix, keep_vars=True).items():
        given = state.get(name)
        is_plain = isinstance(given, torch.Tensor) and not isinstance(given, DTensor)
        if is_plain and isinstance(own, DTensor) and state[name].shape == own.shape:
            state[name] = shard_like(state[name], own)
