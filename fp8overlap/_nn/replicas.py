"""``replicate``: parameters that are whole on every rank, as DTensors that their code never sees.

``clip_grad_norm_`` and the optimisers refuse a mix of DTensors and plain tensors, and a module's
forward refuses a DTensor weight beside a plain input. So the parameter is a replicated DTensor, and
its module gets a subclass, as under ``torch.nn.utils.parametrize``. There the parameter's name is a
property, which gives the local tensor while the model runs and the DTensor at all other times. A
call changes no module, which torch.compile demands under activation checkpointing.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from . import dtensors, guards, peers
from .sharded import ShardedState, fit_entries

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class _Calls(threading.local):
    #: How many calls of replicated modules are running in this thread.
    depth = 0


_calls = _Calls()


def replicate(module: ModuleT, group: object = None, *, sum_grads: bool = True) -> ModuleT:
    """Makes every parameter that is not yet a DTensor a replicated one, with rank 0's values.

    All ranks call it, before they build the optimiser or call ``fully_shard``. The module's own
    code still sees plain tensors. Buffers get rank 0's values once. On one rank nothing changes.

    Args:
        module: is changed in place, and returned.
        group: the ranks of the module's parallel layers, as for ``ColumnParallelLinear``.
        sum_grads: adds up the ranks' gradients, since each rank has its own tokens. Pass False for
            parameters that see all tokens on every rank.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"replicate: module is a {type(module).__name__}; it must be an nn.Module.")
    mesh = dtensors.mesh_of(group)
    if mesh is None and peers.identify(group).world > 1:
        raise TypeError(
            "replicate: DTensors need a process group, and group is an mpi4py communicator or a "
            "UserBuffer on one. Pass a ProcessGroup, or sum the gradients over the ranks yourself."
        )
    if mesh is not None:
        check_references("replicate", module)
        replicate_on(module, _common_mesh(module, mesh), sum_grads)
        broadcast_buffers(module, mesh)
    return module


def check_references(caller: str, model: nn.Module) -> None:
    """Refuses a model that would go on using a plain parameter after it has been replaced."""
    names = {each: name for name, each in model.named_parameters()}
    for path, module in model.named_modules():
        # torch's RNNs keep such a list, but renew it when a parameter changes.
        attributes = {} if isinstance(module, nn.RNNBase) else vars(module)
        for key, value in attributes.items():
            for held in () if key == "_parameters" else _plain_parameters_in(value, set()):
                # An earlier call for a part of the model may have replaced it already.
                if name := names.get(held) or names.get(getattr(held, "_replica", held)):
                    raise ValueError(
                        f"{caller}: {path or type(module).__name__}.{key} holds the parameter "
                        f"{name} in a plain {type(value).__name__}, which would keep the old "
                        "parameter when a DTensor takes its place. Read the parameter by its name, "
                        "or use nn.ParameterList or nn.ParameterDict."
                    )


def _plain_parameters_in(value: object, seen: set[int]) -> Iterator[nn.Parameter]:
    if isinstance(value, dict | list | tuple | set) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if isinstance(value, dict) else value:
            yield from _plain_parameters_in(item, seen)
    elif isinstance(value, nn.Parameter) and not _torch.is_dtensor(value):
        yield value


def broadcast_buffers(model: nn.Module, mesh: DeviceMesh) -> None:
    """Gives all ranks rank 0's buffers, except a layer's scales and amaxes for its own slice."""
    for module in model.modules():
        for buffer in () if isinstance(module, ShardedState) else module.buffers(recurse=False):
            if buffer.layout == torch.strided and not _torch.is_dtensor(buffer):
                peers.broadcast(buffer, peers.identify(mesh))


def _common_mesh(module: nn.Module, mesh: DeviceMesh) -> DeviceMesh:
    """The layers' own mesh if it has the same ranks, since PyTorch's tools demand one for all."""
    parameters: Any = module.named_parameters()
    meshes = {each.device_mesh: name for name, each in parameters if _torch.is_dtensor(each)}
    ranks = mesh.mesh.tolist()
    for other, name in meshes.items():
        if not set(ranks).issubset(members := _torch.ranks_in(other)):
            raise ValueError(
                f"replicate: group has the ranks {ranks}, but {name} is a DTensor on the ranks "
                f"{members}. Pass the group of the parallel layers, and call it before fully_shard."
            )
    return next((other for other in meshes if other.mesh.tolist() == ranks), mesh)


def replicate_on(
    model: nn.Module, mesh: DeviceMesh, sum_grads: bool, device: torch.device | None = None
) -> None:
    """``replicate`` on a mesh of any size. It can move the parameters to ``device``."""
    owners = {}
    for path, module in model.named_modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        plain = [name for name, each in own if not _torch.is_dtensor(each)]
        if plain and isinstance(module, ShardedState) and module.ranks.world > 1:
            raise ValueError(
                f"replicate: {path or type(module).__name__} was built with dtensor=False, so its "
                "parameters are slices and not replicas. Build it with DTensors, or replicate only "
                "the other modules."
            )
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if plain and sum_grads and is_embedding and module.max_norm is not None:
            raise ValueError(
                f"replicate: {path or type(module).__name__} has a max_norm, so each rank would "
                "rescale the rows of its own tokens, and the replicas would drift apart. Leave "
                "max_norm out, or give it all tokens and replicate it first with sum_grads=False."
            )
        if plain or (_has_statistics(module) and "_sums_gradients" not in vars(module)):
            owners[module] = plain
    guards.expect_dtensors()
    for module, names in owners.items():
        for name in names:
            module._parameters[name] = _replica_of(module._parameters[name], mesh, device)
        sum_gradients_of(module, sum_grads)
        if sum_grads and _has_statistics(module):
            module.register_forward_pre_hook(_refuse_own_statistics)
        if isinstance(module, ShardedState):  # It reads DTensors itself. Its buffers are scales.
            for buffer in module.buffers(recurse=False):
                peers.broadcast(buffer, peers.identify(mesh))
        else:
            _extend(module, *names)
    _extend_ancestors(model)


def _has_statistics(module: nn.Module) -> bool:
    """Whether it is a norm that can take statistics over the batch, on each rank by itself."""
    if isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d):
        return module.track_running_stats
    return isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)


def _refuse_own_statistics(norm: Any, _: object) -> None:
    """It is a hook, because a frozen norm is right, and a model may change its mode at any time."""
    if norm.training or not norm.track_running_stats:
        raise RuntimeError(
            f"replicate: a {type(norm).__name__} would take its statistics from this rank's tokens "
            "alone. Before replicate, swap it for nn.SyncBatchNorm or a norm without such "
            "statistics; or keep it in eval mode, with running statistics. If it sees all tokens "
            "on every rank, replicate it first with sum_grads=False."
        )


def sum_gradients_of(module: nn.Module, sums: bool) -> None:
    """Sets whether the gradients of the module's own replicated parameters are summed."""
    vars(module)["_sums_gradients"] = sums


def synchronize_own(module: nn.Module) -> None:
    """If ``replicate`` has taken the module's own parameters, gives them rank 0's values again."""
    parameters: Any = module.parameters(recurse=False) if "_sums_gradients" in vars(module) else ()
    for parameter in filter(_torch.is_dtensor, parameters):
        # Under FSDP the replicas lie along the mesh's last dimension.
        if parameter.placements[-1].is_replicate():
            group = parameter.device_mesh.get_group(parameter.device_mesh.ndim - 1)
            peers.broadcast(_torch.local_of(parameter), peers.identify(group))


def _replica_of(parameter: Any, mesh: DeviceMesh, device: torch.device | None) -> nn.Parameter:
    """A tied parameter has one replica, also if its owners are replicated one after the other."""
    replica: Any = getattr(parameter, "_replica", None)
    if replica is None or replica.device_mesh.get_group() is not mesh.get_group():
        values = parameter.detach().to(None if parameter.is_meta else device, copy=True)
        peers.broadcast(values, peers.identify(mesh))
        replica = nn.Parameter(dtensors.wrap(values, mesh, None), parameter.requires_grad)
        # Models mark parameters with attributes, for example to exempt them from weight decay.
        vars(replica).update({k: v for k, v in vars(parameter).items() if k != "_replica"})
        parameter._replica = replica
    return replica  # type: ignore[no-any-return]


def _extend_ancestors(module: nn.Module) -> bool:
    """Gives the subclass to each module above a replica, since it may read its child's weight.

    Returns whether the module contains a replica.
    """
    if getattr(module, "_reads_dtensors", False):
        return False
    has_replicas = any([_extend_ancestors(child) for child in module.children()])  # noqa: C419
    if has_replicas and type(module).forward is not nn.Module.forward:
        _extend(module)
    return has_replicas or hasattr(type(module), "_replicated")


def own_class(module: object) -> Any:
    """The class that a module had before ``replicate``."""
    return getattr(type(module), "_own_class", type(module))


def _extend(module: nn.Module, *names: str) -> None:
    base: Any = type(module)
    known = getattr(base, "_replicated", None)
    if known is None or not known.issuperset(names):
        module.__class__ = _subclass(base, tuple(sorted(names)))


@functools.cache
def _subclass(base: Any, names: tuple[str, ...]) -> type:
    """A subclass of ``base`` in which the parameters ``names`` are properties.

    It keeps the base's name and module, by which other libraries recognise a class.
    """

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run_as_model(base.forward, self, *args, **kwargs)

    def convert(self: nn.Module, fn: Callable[[torch.Tensor], Any], *args: Any, **rest: Any) -> Any:
        return base._apply(self, lambda tensor: dtensors.converted(tensor, fn), *args, **rest)

    def load(self: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if fit_entries(self, state, prefix, rest[0], rest[-1], peers.ALONE):
            base._load_from_state_dict(self, state, prefix, *rest)

    def reset_parameters(self: nn.Module) -> None:
        """The ranks' seeds may differ, so they take rank 0's draw."""
        base.reset_parameters(self)
        synchronize_own(self)

    members: dict[str, Any] = {name: _property(name) for name in names}
    if names:
        members |= {"_apply": convert, "_load_from_state_dict": load}
    if names and hasattr(base, "reset_parameters"):
        members["reset_parameters"] = reset_parameters
    if names and not hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = dtensors.deep_copy
    if base.forward is not nn.Module.forward:
        members["forward"] = forward
    members |= {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": _reduce,
        "_own_class": getattr(base, "_own_class", base),
        "_replicated": getattr(base, "_replicated", frozenset()).union(names),
    }
    return type(base)(base.__name__, (base,), members)  # type: ignore[no-any-return]


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    base = own_class(module)
    base = vars(base).get("_pickled_as", base)  # If pickle could not find that by its name either.
    return _new, (base, tuple(sorted(module._replicated))), module.__getstate__()


def _new(base: type, names: tuple[str, ...]) -> object:
    """Pickles name this function, since they could not find the subclass by its name."""
    return object.__new__(_subclass(base, names))


def _property(name: str) -> property:
    def read(module: nn.Module) -> Any:
        if name not in module._parameters:  # A hook has put a computed tensor in its place.
            if name in module.__dict__:
                return module.__dict__[name]
            raise AttributeError(name)
        value: Any = module._parameters[name]
        # Between its own calls, a module that fully_shard wraps has parameters on a 2-D mesh.
        if not (_torch.is_dtensor(value) and len(value.placements) == 1 and _model_is_running()):
            return value
        return dtensors.local(value, module.__dict__.get("_sums_gradients", False))

    return property(read, lambda module, value: module.__dict__.__setitem__(name, value))


def run_as_model(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a ``forward``, during which replicated parameters read as plain tensors."""
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    _calls.depth += 1
    try:
        return forward(*args, **kwargs)
    finally:
        _calls.depth -= 1


def run_outside_model(method: Callable[[], None]) -> None:
    """Calls a method, during which replicated parameters read as DTensors even in a ``forward``."""
    depth, _calls.depth = _calls.depth, 0
    try:
        method()
    finally:
        _calls.depth = depth


def _model_is_running() -> bool:
    if torch.compiler.is_compiling():
        return True
    return bool(_calls.depth or _torch.is_recomputing() or _torch.in_compiled_code())
