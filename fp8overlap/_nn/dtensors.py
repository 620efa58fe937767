"""DTensor parameters: making them, moving them, and reaching their local tensors quickly.

``torch.distributed.tensor`` is slow to import, so only the functions that make a DTensor import it.
"""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from .._executor.plan import Tensors
from .._ops.arguments import check_layout
from .._ops.quantized import describe_value
from .._torch import PLAIN_TYPES, is_dtensor, local_of, spec_of
from . import peers
from .peers import Peers

#: Which part of a tensor a rank holds: the sharded dimension, the rank, and the number of ranks.
Part = tuple[int | None, int, int]
_WHOLE: Part = (None, 0, 1)
#: By the id of a DTensor's spec. Asking the mesh in every call would take too long.
_parts: dict[int, Part] = {}
#: Attributes that refer to a module's own tensors, or to the module itself.
_NOT_COPIED = ("_padded", "_compiled_call_impl")
#: These functions get bare weights, so they cannot know whether ``replicate`` sums their gradients.
_FUNCTIONS = ("column_parallel_linear", "row_parallel_linear", "mlp", "experts", "grouped_linear")


def mesh_of(group: object) -> DeviceMesh | None:
    """The mesh for DTensors on a group. None on one rank, and without a process group."""
    ranks = peers.identify(group)
    if ranks.world == 1 or not isinstance(members := peers.members_of(ranks), dist.ProcessGroup):
        return None
    if isinstance(group, DeviceMesh):
        _torch.let_dtensors_gather(members)
        return group
    # The type only matters on "meta". Any other tensor takes the mesh to its own device.
    return mesh_of_group(members, "cuda" if torch.cuda.is_available() else "cpu")


def mesh_of_group(group: dist.ProcessGroup, device_type: str) -> DeviceMesh:
    _torch.let_dtensors_gather(group)
    # DTensor's caches confuse groups that have the same ranks, unless their meshes' names differ.
    names = None if group is dist.group.WORLD else (str(group.group_name),)
    mesh = DeviceMesh.from_group(group, device_type, mesh_dim_names=names)
    vars(mesh)["_is_of_a_group"] = True  # For fully_shard: see ``guards``.
    if names:
        _torch.hold_groups_weakly(mesh)
    return mesh


def device_for(mesh: DeviceMesh, tensors: Iterable[torch.Tensor] = ()) -> torch.device:
    """Where this rank keeps a mesh's tensors: beside ``tensors``, or else on its selected GPU."""
    if mesh.device_type != "cuda":
        return torch.device(mesh.device_type)
    on_gpu = (each.device for each in tensors if each.is_cuda)
    if device := next(on_gpu, None) or mesh.get_group(0).bound_device_id:
        return device
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    if not (is_first or torch.cuda.is_initialized() or torch.cuda.device_count() == 1):
        raise RuntimeError(
            "fp8overlap: this rank has selected no GPU, so all ranks would use GPU 0. Call "
            "torch.cuda.set_device(local_rank) first, or move the model to this rank's GPU."
        )
    return torch.device("cuda", torch.cuda.current_device())


def wrap(local: torch.Tensor, mesh: DeviceMesh | None, dim: int | None) -> torch.Tensor:
    """The DTensor of equal slices along ``dim``, or of replicas. Without a mesh, ``local``."""
    if mesh is None:
        return local
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placement = Replicate() if dim is None else Shard(dim)
    return DTensor.from_local(local.detach(), _torch.mesh_on(mesh, local.device.type), [placement])


def with_local(tensor: Any, local: torch.Tensor) -> torch.Tensor:
    """``tensor`` with other local values. A DTensor's mesh follows them to their device."""
    if not is_dtensor(tensor):
        return local
    mesh = tensor.device_mesh
    # FSDP keeps its mesh when it offloads to the CPU.
    if mesh.ndim == 1 and local.device.type != tensor.device.type:
        mesh = _torch.mesh_on(mesh, local.device.type)
    return _torch.dtensor_on(mesh, tensor, local.detach())


def converted(tensor: torch.Tensor, convert: Callable[[torch.Tensor], Any]) -> torch.Tensor:
    """What ``Module._apply`` should make of a tensor that may be a DTensor."""
    before = local_of(tensor)
    after = convert(before)
    return tensor if after is before else with_local(tensor, after)


def deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A ``__deepcopy__`` that leaves DTensors' gradients out, as torch does for plain parameters.

    torch would try to copy them, and fails on one that starts within its storage.
    """
    for parameter in module.parameters():
        if parameter.grad is not None:
            memo.setdefault(id(parameter.grad), None)
    twin = memo[id(module)] = object.__new__(type(module))
    state = {key: each for key, each in vars(module).items() if key not in _NOT_COPIED}
    twin.__setstate__(copy.deepcopy(state, memo))
    return twin


def shard_index(tensor: Any, if_plain: int = 0) -> int:
    """Numbers a DTensor's slices: ranks get the same number if they hold the same slice."""
    if not is_dtensor(tensor):
        return if_plain
    mesh, index = tensor.device_mesh, 0
    for placement, at, size in zip(
        tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True
    ):
        index = index if placement.is_replicate() else index * size + at
    return index


def slice_generator(
    device: torch.device, index: int, source: torch.Generator | None = None
) -> torch.Generator:
    """Draws the slice with that index. Ranks with one seed get the same only for the same slice."""
    seed = int(torch.randint(2**62, (), device="cpu", generator=source))
    return torch.Generator(device).manual_seed(seed + index)


def fit(value: Any, own: Any, ranks: Peers, assigns: bool) -> Any:
    """A state dict's entry in the form of the module's own tensor, plain or a DTensor.

    A DTensor takes the whole tensor too, and this rank's slice as a plain one. A DTensor that
    another rank saved raises ``ValueError``.
    """
    if is_dtensor(value):
        saved, is_whole = value.device_mesh, all(each.is_replicate() for each in value.placements)
        if is_dtensor(own) and (own.placements, own.shape) == (value.placements, value.shape):
            here = shard_index(own), own.device_mesh.size()
        elif is_dtensor(own):
            # An operator may have laid it out otherwise. A copy would redistribute it too.
            is_alike = (value.shape, saved) == (own.shape, own.device_mesh)
            return value.redistribute(placements=own.placements) if is_alike and assigns else value
        else:
            here = ranks.rank, ranks.world
        if not is_whole:
            check_place((shard_index(value), saved.size()), here)
        value = local_of(value)
    elif is_dtensor(own) and value.shape == own.shape:
        value = _torch.local_part(value, own)
        value = value.clone(memory_format=torch.contiguous_format) if assigns else value
    if not is_dtensor(own) or value.shape != local_of(own).shape:
        return value
    return with_local(own, value if assigns or own.is_meta else value.to(own.device))


def check_place(saved: tuple[int, int], here: tuple[int, int]) -> None:
    """Refuses another rank's slice. Each argument is a slice's index and the number of ranks."""
    if saved != here:
        raise ValueError(
            f"the state dict holds the slice of rank {saved[0]} of {saved[1]}, and this is rank "
            f"{here[0]} of {here[1]}. A state_dict() has only its own rank's slices. Load each "
            "rank's own file, or save and load with torch.distributed.checkpoint."
        )


def unwrap(
    name: str, tensors: Tensors, dims: Mapping[str, int | None], ranks: Peers, compiles: bool
) -> Tensors:
    """Replaces the DTensors among a call's tensors by their local tensors, and returns them.

    ``dims`` has the dimension along which each must be sharded over the ranks; None if it is whole.
    """
    owners = {}
    for key, value in tensors.items():
        if type(value) in PLAIN_TYPES:
            continue
        if key != "x" and is_dtensor(value):
            owners[key] = value
        elif is_dtensor(value) or not isinstance(value, torch.Tensor):
            found = "a DTensor" if is_dtensor(value) else describe_value(value)
            raise TypeError(f"{name}: {key} is {found}; it must be this rank's plain tensor.")
        else:
            check_layout(name, key, value)
    owner: Any
    for key, owner in owners.items():
        if key in dims:
            part = _part_of(owner, ranks.rank) if compiles else _parts.get(id(spec_of(owner)))
            dim = dims[key]
            wanted = _WHOLE if dim is None or ranks.world == 1 else (dim, ranks.rank, ranks.world)
            if part != wanted and (compiles or _remember(owner) != wanted):
                placement = "Replicate()" if wanted == _WHOLE else f"Shard({dim})"
                rule = f"{placement} on the layer's {ranks.world} ranks. Pass its mesh as `group`"
                if ranks.world == 1:
                    rule = "whole, since this call runs on one rank. Use a parallel layer"
                raise ValueError(
                    f"{name}: {key} is a DTensor with {owner.placements} on {owner.device_mesh}; "
                    f"it must be {rule}. Under FSDP, call the module that fully_shard has wrapped."
                )
            if ranks.world == 1 and name in _FUNCTIONS:
                _refuse_trained_replica(name, key, owner)
        tensors[key] = owner.to_local() if compiles and owner.requires_grad else local_of(owner)
    return owners


def _refuse_trained_replica(name: str, key: str, tensor: Any) -> None:
    """Refuses a replica whose gradient nothing would sum. A norm's own module sums for it."""
    is_trained = tensor.requires_grad and torch.is_grad_enabled()
    if is_trained and tensor.device_mesh.size() > 1 and not key.startswith("norm_"):
        raise ValueError(
            f"{name}: {key} is replicated on {tensor.device_mesh.size()} ranks, but this call runs "
            "on one and would not sum its gradient over them. Call the layer that holds it, or "
            "make it a parameter of your own module, replicate that, and read it in forward. If "
            "all ranks see the same tokens, pass its to_local()."
        )


def _part_of(tensor: Any, rank: int) -> Part:
    mesh, placement = tensor.device_mesh, tensor.placements[0]
    if mesh.size() == 1 or all(each.is_replicate() for each in tensor.placements):
        return _WHOLE
    if mesh.ndim > 1 or not placement.is_shard():
        return None, -1, mesh.size()
    return placement.dim, rank, mesh.size()


def _remember(tensor: torch.Tensor) -> Part:
    spec = spec_of(tensor)
    if id(spec) not in _parts:
        _parts[id(spec)] = _part_of(tensor, shard_index(tensor))
        weakref.finalize(spec, _parts.pop, id(spec)).atexit = False
    return _parts[id(spec)]


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Any, group: Any, main_grad: torch.Tensor | None) -> torch.Tensor:
        ctx.local_of, ctx.state = owner, (group, main_grad)
        return local_of(owner).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        group, main_grad = ctx.state
        grad = grad.to_dense()
        if group is not None:
            grad = grad.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(grad, group=group)
        if main_grad is None:
            return _torch.as_gradient(grad.contiguous(), ctx.local_of), None, None
        local_of(main_grad).add_(grad)
        return None, None, None


_to_local: Any = _Local.apply


def local(parameter: Any, summed: bool = False, to_main_grad: bool = False) -> Any:
    """A quick, differentiable ``to_local()``. What is no DTensor is returned as it is.

    Args:
        summed: adds up the ranks' gradients, for a replica that sees only this rank's tokens.
        to_main_grad: in eager mode, adds the gradient to ``parameter.main_grad`` if that exists.
    """
    if not is_dtensor(parameter):
        return parameter
    is_trained = parameter.requires_grad and torch.is_grad_enabled()
    sums = summed and is_trained and parameter.device_mesh.size() > 1
    if torch.compiler.is_compiling():
        return traced_sum(parameter) if sums else parameter.to_local()
    if not is_trained:
        return local_of(parameter)
    main_grad = getattr(parameter, "main_grad", None) if to_main_grad else None
    plain = _to_local(parameter, parameter.device_mesh.get_group() if sums else None, main_grad)
    if sums:
        plain._unsummed = parameter
    return plain


def leaf_behind(tensor: torch.Tensor) -> torch.Tensor | None:
    """The leaf whose memory a tensor has, through views and ``local``. None if it was computed."""
    base = _torch.base_of(tensor)
    base = getattr(base.grad_fn, "local_of", base)
    return base if base.is_leaf else None


def traced_sum(parameter: Any) -> Any:
    """``local(parameter, summed=True)`` for the compiler.

    Dynamo cannot put an attribute on a tensor, so it is told not to look into this function or into
    ``unsummed``. Both run when the compiler traces autograd.
    """
    from torch.distributed.tensor import Partial

    again = parameter.redistribute(placements=parameter.placements)  # Its backward pass sums.
    plain = again.to_local(grad_placements=[Partial()])
    plain._unsummed = parameter.to_local()
    return plain


def unsummed(bias: torch.Tensor) -> torch.Tensor:
    """For a row layer's bias, whose gradient covers all ranks and must not be summed again."""
    return getattr(bias, "_unsummed", bias)


def read(module: nn.Module, name: str, ranks: Peers, to_main_grad: bool = False) -> Any:
    """A module's parameter as a block on these ranks should take it.

    A block sums the gradients of whole parameters over its ranks. So only a block that is alone
    needs the sum which ``replicate`` has promised.
    """
    # Module.__getattr__ is slow, but parametrisations and pruning take tensors out of the table.
    table = module._parameters
    value = table[name] if name in table else getattr(module, name)
    if ranks.world == 1 and module.__dict__.get("_sums_gradients"):
        return local(value, True, to_main_grad)
    return value
