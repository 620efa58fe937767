"""Corrections to those of PyTorch's tools that would mistreat this library's parameters.

Most have no hook for this, so the functions here wrap PyTorch's, once in a process.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from .._executor.types import FP8_DTYPES
from . import dtensors, gradient_checks, peers

#: What the keys of an FP8 weight's scales have in place of the weight's last word.
_SCALES = ("{}_scale", "{}_scale_inv", "scale")


@functools.cache
def expect_dtensors() -> None:
    """Call it when a module gets DTensor parameters."""
    _share_overflows()
    _fit_optimizer_states()
    _fit_assigned_data()
    _draw_slices_apart()
    _torch.before_meshes_join(_within_fsdps_mesh)
    gradient_checks.watch_fsdp()
    torch.compiler.allow_in_graph([dtensors.traced_sum, dtensors.unsummed])


def _share_overflows() -> None:
    """Makes ``GradScaler`` find an overflow on all ranks if any has one.

    DTensor shares the finding only among the ranks over which the *first* gradient is sharded. That
    is usually a replicated embedding's or norm's, so this puts the most sharded gradient first.
    """
    handlers = _torch.dtensor_handlers()
    if unscale := handlers.get(_torch.UNSCALE):

        def most_sharded_first(operator: object, args: Any, kwargs: Any) -> Any:
            grads = sorted(args[0], key=_num_replicated_dims)
            return unscale(operator, (grads, *args[1:]), kwargs)

        handlers[_torch.UNSCALE] = most_sharded_first


def _num_replicated_dims(tensor: Any) -> int:
    return sum(each.is_replicate() for each in getattr(tensor, "placements", ()))


def _fit_optimizer_states() -> None:
    """Makes torch's optimisers load a DTensor's state as the layers load the DTensor itself.

    They would take another rank's slices without a word. They would also keep plain tensors plain,
    and a distributed checkpoint would then store only one rank's.
    """
    set_state = torch.optim.Optimizer.__setstate__

    @functools.wraps(set_state)
    def fit_and_set(self: Any, state: dict[str, Any]) -> None:
        # Other libraries' optimisers may keep plain state beside DTensors by design.
        bases = set(type(self).__mro__) - {torch.optim.Optimizer}
        if any(base.__module__.startswith("torch.optim.") for base in bases):
            for parameter, entries in state.get("state", {}).items():
                if _torch.is_dtensor(parameter):
                    _fit_optimizer_entries(entries, parameter)
        set_state(self, state)

    torch.optim.Optimizer.__setstate__ = fit_and_set  # type: ignore[method-assign]


def _fit_optimizer_entries(entries: dict[str, Any], parameter: Any) -> None:
    for key, value in entries.items():
        is_on_its_mesh = getattr(value, "device_mesh", None) is parameter.device_mesh
        if isinstance(value, torch.Tensor) and value.dim() and not is_on_its_mesh:
            try:
                entries[key] = dtensors.fit(value, parameter, peers.ALONE, assigns=True)
            except ValueError as error:
                raise ValueError(f"fp8overlap: the optimiser's {key}: {error}") from None


def _fit_assigned_data() -> None:
    """Makes ``parameter.data = values`` work on a DTensor, which would keep its old values."""
    from torch.distributed.tensor import DTensor

    data: Any = torch.Tensor.data

    def assign(tensor: torch.Tensor, values: Any) -> None:
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_parameter and isinstance(values, torch.Tensor):
            values = dtensors.fit(values, tensor, peers.ALONE, assigns=True)
        data.__set__(tensor, values)
        if is_parameter and _torch.is_dtensor(values):
            _torch.share_values(tensor, values)

    DTensor.data = property(data.__get__, assign)  # type: ignore[assignment]


def _draw_slices_apart() -> None:
    """Makes ``nn.init`` draw other values for each slice of a DTensor, and the same for replicas.

    DTensor does that only on GPUs. On the CPU, ranks with one seed would draw the same slice, and
    ranks with different seeds would draw different replicas.
    """
    from torch.distributed.tensor import DTensor

    def apart(draw: Any) -> Any:
        def method(tensor: Any, *arguments: Any, generator: Any = None, **options: Any) -> Any:
            if not (tensor.is_cpu and _torch.is_dtensor(tensor)):
                return draw(tensor, *arguments, generator=generator, **options)
            values = torch.empty_like(_torch.local_of(tensor))
            if any(each.is_shard() for each in tensor.placements):
                index = dtensors.shard_index(tensor)
                generator = dtensors.slice_generator(values.device, index, generator)
            draw(values, *arguments, generator=generator, **options)
            for dim, placement in enumerate(tensor.placements):
                if placement.is_replicate():
                    peers.broadcast(values, peers.identify(tensor.device_mesh.get_group(dim)))
            return tensor.copy_(dtensors.with_local(tensor, values))

        return method

    for name in ("normal_", "uniform_"):
        setattr(DTensor, name, apart(getattr(DTensor, name)))
    # It draws again until its own slice is in range, which would leave the ranks' seeds unequal.
    _torch.wrap_trunc_normal(apart)


def _within_fsdps_mesh(outer: DeviceMesh, own: DeviceMesh) -> DeviceMesh:
    """``fully_shard`` joins its mesh with a parameter's, and both must be parts of one mesh.

    Where the layers were given only a process group, this finds the part that has the same ranks.
    """
    ranks, root = _torch.ranks_in(own), _torch.root_of(outer)
    if len(set(ranks).intersection(_torch.ranks_in(outer))) <= 1:
        if not getattr(own, "_is_of_a_group", False):
            return own
        for name in root.mesh_dim_names or ():
            if name not in (outer.mesh_dim_names or ()) and root[name].mesh.tolist() == ranks:
                return root[name]  # type: ignore[no-any-return]
    raise ValueError(
        f"fully_shard: the parameters are tensor-parallel over the ranks {ranks}, so its mesh must "
        "be another dimension of a mesh that has those ranks as one. Make mesh = init_device_mesh("
        'device, (dp, tp), mesh_dim_names=("dp", "tp")), and give the layers group=mesh["tp"] and '
        'fully_shard mesh=mesh["dp"]. Or pass those parameters as ignored_params.'
    )


def refuse_fp8_casts() -> None:
    """Makes ``torch.distributed.checkpoint`` refuse to part an FP8 weight from its scales.

    A program that loads such a checkpoint has imported the package before it takes a state dict.
    """
    if module := sys.modules.get("torch.distributed.checkpoint.default_planner"):
        _wrap_planner(module.DefaultLoadPlanner)


@functools.cache
def _wrap_planner(kind: Any) -> None:
    create_plan = kind.create_local_plan

    @functools.wraps(create_plan)
    def checked(planner: Any) -> Any:
        both = stored, targets = planner.metadata.state_dict_metadata, planner.state_dict
        for key, target in targets.items():
            dtype = getattr(getattr(stored.get(key), "properties", None), "dtype", None)
            own_dtype = getattr(target, "dtype", dtype)
            if dtype in (None, own_dtype) or {dtype, own_dtype}.isdisjoint(FP8_DTYPES):
                continue
            layer, dot, last = key.rpartition(".")
            names = [layer + dot + form.format(last) for form in _SCALES]
            has_scales, takes_scales = (any(map(each.__contains__, names)) for each in both)
            if has_scales != takes_scales or (has_scales and own_dtype in FP8_DTYPES):
                # Not a ValueError, whose text a load would replace with its own.
                raise RuntimeError(
                    f"fp8overlap: {key} is {dtype} {'with' if has_scales else 'without'} scales in "
                    f"the checkpoint, and {own_dtype} in the model. Loading it would change its "
                    "values. Call quantize_weight_() before loading FP8 weights of that type, and "
                    "after loading any others."
                )
        return create_plan(planner)

    kind.create_local_plan = checked
