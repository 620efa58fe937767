"""Saves a sharded model as the plain one, and loads the plain model's tensors into it."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..._nn.dtensors import device_for, with_local
from ..._nn.sharded import ShardedState
from ..._torch import local_of, local_part
from .._classes import is_from
from .._linear import Sharded
from .._wrapping import wrap_method
from .experts import is_experts

#: Whole tensors in host memory, by the ``id`` of their DTensors. Tied weights thus stay one tensor.
Joined = dict[int, torch.Tensor]


def install(model: nn.Module, mesh: DeviceMesh) -> None:
    for module in model.modules():
        vars(module)["_parallelized_on"] = mesh
    wrap_saving(model, mesh)
    model.register_load_state_dict_pre_hook(_shard_whole_tensors)
    if hasattr(model, "should_save_on_this_rank"):
        # transformers would write only on global rank 0, which this group may not include.
        vars(model)["should_save_on_this_rank"] = bool


def mesh_of_model(model: nn.Module) -> DeviceMesh | None:
    """The mesh of a module that is a part of a parallelized model or holds one. Otherwise None."""
    meshes = (vars(module).get("_parallelized_on") for module in model.modules())
    return next((mesh for mesh in meshes if mesh is not None), None)


def wrap_saving(model: nn.Module, mesh: DeviceMesh) -> None:
    wrap_method(model, "save_pretrained", _save_pretrained, model, mesh)


def _save_pretrained(
    save: Callable[..., None], model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> None:
    """Has the group's first rank call ``save``, which is transformers' or PEFT's own method."""
    call = inspect.signature(save).bind(*args, **kwargs).arguments
    options = call.pop("kwargs", {}) | call
    state = options.pop("state_dict", None) or model.state_dict(keep_vars=True)
    if is_from(model, "peft") or getattr(model, "_hf_peft_config_loaded", False):
        state = _without_base_layers(model, state)
    tensors = state.values()
    mesh = widest_mesh(mesh, tensors)
    if not _sum_over(mesh, bool(options.pop("is_main_process", True)), tensors):
        return
    _check_fp8_weights(model, state, options.get("save_original_format", True))

    def write(joined: Joined) -> None:
        save(**options, state_dict={name: joined[id(each)] for name, each in state.items()})

    is_first = not any(mesh.get_coordinate() or ())
    turn: contextlib.AbstractContextManager[bool] = contextlib.nullcontext(is_first)
    if mesh.size() < dist.get_world_size():
        checksum = _sum_over(mesh, _checksum(tensors, repr(options)), tensors)
        turn = _turn_to_write(Path(options["save_directory"]), checksum) if is_first else turn
    with turn as is_writer:
        write_joined(tensors, mesh, write if is_writer else None)


def _without_base_layers(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """PEFT picks the adapters from a state dict. The frozen layers need not be joined for that."""
    frozen: set[str] = set()
    for name, module in model.named_modules():
        if re.search(r"\.(lora_[AB]|modules_to_save)\.", name):
            continue
        # Experts are stacks of matrices, whether they are sharded or not. PEFT may want the biases.
        own = [key for key, each in module.named_parameters(recurse=False) if each.dim() > 2]
        own += ["weight"] if isinstance(module, Sharded) else []
        own += [*module._buffers] if isinstance(module, ShardedState) else []
        frozen.update(f"{name}.{key}" for key in own)
    return {name: tensor for name, tensor in state.items() if name not in frozen}


def _check_fp8_weights(model: nn.Module, keys: Collection[str], splits_experts: bool) -> None:
    """Refuses FP8 weights that transformers would load without their scales."""
    for name, module in model.named_modules():
        weights = module.fp8_weights if isinstance(module, ShardedState) else ()
        if not any(f"{name}.{weight}" in keys for weight in weights):
            continue
        if vars(module).get("_is_quantized_by_hand"):
            raise ValueError(
                f"save_pretrained: quantize_weight_() has stored {name} in FP8, in a form that "
                "transformers would load without its scales. Save the model before that call, and "
                "get an FP8 checkpoint from fp8overlap.from_pretrained(folder, quantize=True). To "
                "save the model as it is now, use torch.distributed.checkpoint."
            )
        if is_experts(module) and not splits_experts:
            raise ValueError(
                f"save_pretrained: save_original_format is False, but {name} is FP8, and "
                "transformers would load such experts without their scales. Leave the option out."
            )


def widest_mesh(mesh: DeviceMesh, tensors: Iterable[torch.Tensor]) -> DeviceMesh:
    """The ranks that hold one copy of the tensors: several groups, under ``fully_shard``."""
    meshes = [each.device_mesh for each in tensors if isinstance(each, DTensor)]
    return max([mesh, *meshes], key=DeviceMesh.size)


def _sum_over(mesh: DeviceMesh, number: int, beside: Iterable[torch.Tensor]) -> int:
    """Adds up the ranks' numbers, on the device of the tensors ``beside``."""
    total = torch.tensor(int(number), device=device_for(mesh, beside))
    for group in mesh.get_all_groups():
        dist.all_reduce(total, group=group)
    return int(total)


def _checksum(tensors: Iterable[torch.Tensor], text: str) -> int:
    """Of this rank's slices."""
    checksum = zlib.crc32(text.encode())
    for tensor in tensors:
        local = local_of(tensor).detach().cpu()
        checksum = zlib.crc32(local.contiguous().view(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


@contextlib.contextmanager
def _turn_to_write(folder: Path, checksum: int) -> Iterator[bool]:
    """Lets groups into a folder one at a time, and yields whether this one still has to write.

    Data-parallel copies of a model all save it, but a group may also save alone. So the groups
    cannot meet in a collective, and queue in the job's key-value store instead. Each leaves a note
    for the next. A group need not write if the note shows that another has just saved the same.
    """

    def contents() -> list[Any]:
        files = sorted([*folder.rglob("*.safetensors"), *folder.rglob("*.bin")])
        return [checksum, *(f"{each.name} {each.stat().st_size}" for each in files)]

    world = cast(dist.ProcessGroup, dist.group.WORLD)
    store = dist.PrefixStore(f"fp8overlap/save/{folder.resolve()}", world.get_group_store())
    ticket, last, note = store.add("tickets", 1), None, None
    try:
        if ticket > 1:
            store.wait([str(ticket - 1)], datetime.timedelta(days=1))
            last = json.loads(store.get(str(ticket - 1)))
        served = last["ranks"] if last and last["contents"] == contents() else []
        # A rank that comes again is saving anew, perhaps with another config.
        served = [] if dist.get_rank() in served else served
        yield not served
        note = {"contents": contents(), "ranks": [*served, dist.get_rank()]}
    finally:
        store.set(str(ticket), json.dumps(note))


@torch.no_grad()
def write_joined(
    tensors: Collection[torch.Tensor], mesh: DeviceMesh, write: Callable[[Joined], object] | None
) -> None:
    """Joins the shards, one tensor at a time, for each rank that passes ``write``.

    All ranks of the mesh call it. They wait until the writing is over, and all raise if it fails.
    """
    if not _sum_over(mesh, write is not None, tensors):
        return
    joined = {}
    for key, tensor in {id(tensor): tensor for tensor in tensors}.items():
        whole = _whole(tensor) if isinstance(tensor, DTensor) else tensor
        if write is not None:
            joined[key] = whole.detach().cpu()
    try:
        if write is not None:
            write(joined)
    except Exception:
        _sum_over(mesh, 1, tensors)
        raise
    if _sum_over(mesh, 0, tensors):
        raise RuntimeError("Another rank could not write the checkpoint. Its output shows why.")


def _whole(tensor: DTensor) -> torch.Tensor:
    if tensor.dtype.itemsize > 1:
        return tensor.full_tensor()
    data = cast(DTensor, with_local(tensor, local_of(tensor).view(torch.uint8)))
    return data.full_tensor().view(tensor.dtype)  # Gloo has no FP8 types.


def shard_like(values: torch.Tensor, like: DTensor) -> torch.Tensor:
    """A DTensor with a copy of this rank's part of a whole tensor. Nothing is sent."""
    device = device_for(like.device_mesh, [local_of(like)])
    part = local_part(values.detach(), like)
    return with_local(like, part.to(device, copy=True, memory_format=torch.contiguous_format))


def fit_to(given: Any, own: Any) -> Any:
    """``shard_like``, if ``given`` is the whole of the DTensor ``own``. Otherwise ``given``."""
    is_plain = isinstance(given, torch.Tensor) and not isinstance(given, DTensor)
    fits = is_plain and isinstance(own, DTensor) and given.shape == own.shape
    return shard_like(given, own) if fits else given


def _shard_whole_tensors(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook that lets ``load_state_dict`` take the state dict of the plain model."""
    for name, own in model.state_dict(prefix=prefix, keep_vars=True).items():
        if name in state:
            state[name] = fit_to(state[name], own)
