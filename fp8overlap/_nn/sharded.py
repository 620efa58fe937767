"""``ShardedState``: a module whose parameters are split over ranks, and may be stored in FP8.

Its tensors keep their meaning when they are converted, copied, saved or loaded. It knows nothing
of what the module computes, or of its weights' names and shapes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .. import _migrations
from .._buffer.user_buffer import UserBuffer
from .._ops.quantized import quantize, why_not_input_scale
from .._schedule.memory import BLOCK, scale_shape
from .._torch import FSDP_MARK, is_dtensor, local_of
from . import dtensors, gradient_checks, guards, peers
from .padding import is_corner, pad_in_place
from .recipe import Recipe
from .serial import Serial

StateT = TypeVar("StateT", bound="ShardedState")

#: By scaling: how many rows, and how many columns, one scale covers; 0 for all of them.
SCALE_EXTENTS = {"tensor": (0, 0), "row": (1, 0), "1x128": (1, BLOCK), "128x128": (BLOCK, BLOCK)}
#: By size in bytes: types that ``Module.to`` leaves alone.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fp8Format(NamedTuple):
    """How a weight is stored in FP8: value = data * scale."""

    scaling: str
    #: The names of the buffers that hold its scales, and a static scale for its input.
    scale: str
    input_scale: str = ""


class ShardedState(nn.Module):
    """A mixin without a constructor. The class that inherits it must call ``_join`` once."""

    ranks = peers.ALONE
    #: By the name of each parameter that is split, the dimension along which it is.
    _sharded_dims: Mapping[str, int] = {}
    #: By the name of each weight that is stored in FP8.
    fp8_weights: Mapping[str, Fp8Format] = {}
    #: The larger matrices that such weights are corners of, if their shapes need padding.
    _padded: Mapping[str, torch.Tensor] = {}
    #: The global ranks of the process group, if there is one.
    _members: list[int] | None = None
    _serial: Serial | None = None
    #: Set if the ranks have to be checked before a call: see ``_check_ranks``.
    _is_doubtful = False
    #: Tells ``replicate`` that the module takes its parameters as DTensors.
    _reads_dtensors = True
    #: Set by ``replicate``.
    _sums_gradients = False

    def _join(self, group: object, dims: Mapping[str, int], *traits: object) -> None:
        """Makes this a module of a group. ``traits``, such as its shape, tell it from others."""
        self.ranks = ranks = group if isinstance(group, peers.Peers) else peers.identify(group)
        self._sharded_dims, self._members = dims, peers.global_ranks(ranks)
        self._serial = Serial(ranks.name, *traits)
        self._is_doubtful = group is None and ranks == peers.ALONE
        if isinstance(group, UserBuffer):
            self._buffer = peers.HeldBuffer(type(self).__name__, group)
        if ranks.world > 1:
            gradient_checks.watch(self)

    @property
    def _has_own_tokens(self) -> bool:
        """Whether each rank brings other tokens, so that the gradients are sums over the ranks."""
        return bool(getattr(self, "sequence_parallel", False))

    def _check_ranks(self) -> None:
        """Raises if the module was unpickled outside its group, or built before there was one."""
        if self.ranks.world > 1:
            peers.check_membership(type(self).__name__, self.ranks, self._members)
            if not torch.compiler.is_compiling():
                self._is_doubtful = False
        elif dist.is_initialized() and dist.get_world_size() > 1:
            raise RuntimeError(
                f"{type(self).__name__}: the layer was built before init_process_group, so it is "
                f"not sharded over the {dist.get_world_size()} ranks. Build it afterwards. For a "
                "layer that is whole on each rank, pass a group of that rank alone, or use "
                "fp8overlap.Linear."
            )

    def _scales_join(self, name: str, scaling: str) -> bool:
        """Whether the ranks' scales, side by side, are the scales of the whole weight."""
        local, dim = local_of(getattr(self, name)), self._sharded_dims.get(name)
        if dim is None or self.ranks.world == 1 or dim < local.dim() - 2:
            return True
        extent = SCALE_EXTENTS[scaling][dim - local.dim()]
        return bool(extent) and local.shape[dim] % extent == 0

    def _fp8_label(self, name: str) -> str:
        """What ``sharded_state_dict`` adds to the keys of an FP8 weight and of its scales.

        It holds all that must not change: the type, the scaling, and the number of ranks unless the
        ranks' scales join.
        """
        if not (form := self.fp8_weights.get(name)):
            return ""
        dtype = str(getattr(self, name).dtype).removeprefix("torch.")
        ranks = "" if self._scales_join(name, form.scaling) else f" of {self.ranks.world} ranks"
        return f" ({dtype}, {form.scaling} scales{ranks})"

    def _quantize(self, name: str, recipe: Recipe, scalings: Mapping[str, str]) -> None:
        """Stores a weight of [N, K] or [experts, N, K] in FP8.

        ``scalings`` gives the weight's scaling for each scaling that a recipe can have.
        """
        if recipe.scaling is None:
            raise ValueError(
                "quantize_weight_: the layer's recipe has scaling=None, so it has no FP8 weights. "
                'Build it with Recipe("tensor"), "row" or "block".'
            )
        weight, scaling = local_of(getattr(self, name)).detach(), scalings[recipe.scaling]
        grid = scale_shape(scaling, *weight.shape[-2:])
        data = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
        scale = weight.new_empty(*weight.shape[:-2], *grid, dtype=torch.float32)
        # On "meta" only the shapes and types matter, for a checkpoint to fill.
        for index in () if weight.is_meta else itertools.product(*map(range, weight.shape[:-2])):
            quantized = quantize(weight[index], scaling)
            data[index], scale[index] = quantized.data, quantized.scale.reshape(grid)
        self._store_fp8(name, data, scale, scaling)

    def _store_fp8(self, name: str, data: torch.Tensor, scale: torch.Tensor, scaling: str) -> None:
        """Replaces a weight by this rank's FP8 slice. Its scales become the buffer <name>_scale.

        ``scale`` has a dimension for each of the data's. If the ranks' scales do not form those of
        the whole weight, they get a leading dimension with one entry for each rank. A distributed
        checkpoint then refuses to load them on another number of ranks.
        """
        old = getattr(self, name)
        mesh, dim = getattr(old, "device_mesh", None), self._sharded_dims.get(name)
        if getattr(self, FSDP_MARK, False) or (mesh is not None and mesh.ndim > 1):
            raise TypeError(
                f"{type(self).__name__}: {name} is sharded by FSDP. Quantise it before fully_shard."
            )
        scale = scale.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if mesh is not None and not self._scales_join(name, scaling):
            scale, dim = scale.unsqueeze(0), 0
        elif scaling == "tensor" and data.dim() == 2:
            scale, dim = scale.reshape(()), None
        is_whole = self.ranks.world == 1
        setattr(self, name, nn.Parameter(dtensors.with_local(old, data), requires_grad=False))
        self.register_buffer(f"{name}_scale", dtensors.wrap(scale, mesh, None if is_whole else dim))
        self._declare_fp8(name, Fp8Format(scaling, f"{name}_scale"))

    def _declare_fp8(self, name: str, form: Fp8Format) -> None:
        self.fp8_weights = {**self.fp8_weights, name: form}
        self._pad_weights()

    def _pad_weights(self) -> None:
        """Call it whenever an FP8 weight may have got new memory."""
        padded = {}
        for name in self.fp8_weights:
            weight, matrix = self._parameters.get(name), self._padded.get(name)
            if type(weight) is not nn.Parameter and len(getattr(weight, "placements", ())) != 1:
                continue
            local = local_of(weight)  # type: ignore[arg-type]
            if matrix is None or not is_corner(local, matrix):
                matrix = pad_in_place(local)
            if matrix is not None:
                padded[name] = matrix
        self._padded = padded

    def __copy__(self: StateT) -> StateT:
        """Shares the tensors but not their tables: quantising one copy leaves the other alone."""
        twin = type(self).__new__(type(self))
        tables = {key: dict(getattr(self, key)) for key in ("_parameters", "_buffers", "_modules")}
        vars(twin).update(vars(self), **tables)
        return twin

    __deepcopy__ = dtensors.deep_copy

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the padded matrices, whose copies would not share the weights' memory."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_padded", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _migrations.upgrade_layer(self)
        self._pad_weights()
        if self.ranks.world > 1:
            self._is_doubtful = bool(peers.mismatch(self.ranks, self._members))
            gradient_checks.watch(self)
        if any(map(is_dtensor, self._parameters.values())):
            guards.expect_dtensors()

    def _apply(self: StateT, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> StateT:
        """``.to(dtype)`` and its kin move FP8 weights and all buffers, but never cast them."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        kept = [*self._buffers.values(), *map(self._parameters.get, self.fp8_weights)]

        def move(local: torch.Tensor) -> torch.Tensor:
            bits = local.detach().view(_INTEGERS[local.element_size()])
            moved = fn(bits)
            if moved.dtype != bits.dtype:  # ``.type()`` casts even integers.
                moved = bits.to(moved.device)
            return local if moved is bits else moved.view(local.dtype)

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            return dtensors.converted(tensor, move if any(tensor is k for k in kept) else fn)

        super()._apply(convert, recurse=False)  # type: ignore[no-untyped-call]
        self._pad_weights()
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        guards.refuse_fp8_casts()
        super()._save_to_state_dict(state, prefix, keep_vars)
        for key in () if keep_vars else (prefix + name for name in self._padded):
            if not is_dtensor(state[key]):
                state[key] = state[key].contiguous()  # safetensors takes nothing else.
        if self.ranks.world > 1 and not any(map(is_dtensor, self._parameters.values())):
            # A plain tensor does not say whose slice it is.
            metadata_of(state, prefix)["slice"] = self.ranks[1:]

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """``state`` is torch's own copy of the caller's dict, and ``rest[-1]`` lists the errors.

        It loads all tensors or none. torch would copy those that fit, and so pair a weight with
        another's scales.
        """
        for weight, form in self.fp8_weights.items():
            for key in (prefix + weight, prefix + form.scale):
                if key + self._fp8_label(weight) in state:
                    state[key] = state.pop(key + self._fp8_label(weight))
            for name in filter(None, form[1:]):
                if prefix + name in state:
                    state[prefix + name] = _shaped_like(state[prefix + name], self._buffers[name])
        if not fit_entries(self, state, prefix, metadata, rest[-1], self.ranks):
            return
        if problem := self._why_not_loadable(state, prefix, _assigns(metadata)):
            rest[-1].append(prefix + problem)
            return
        self._load_entries(state, prefix, metadata, *rest)
        self._pad_weights()

    def _load_entries(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Loads entries that are known to fit."""
        super()._load_from_state_dict(state, prefix, *rest)

    def _why_not_loadable(self, state: dict[str, Any], prefix: str, assigns: bool) -> str:
        """Starts with the name of the tensor at fault; empty if there is none."""
        for name, own in self._parameters.items():
            value, form = state.get(prefix + name), self.fp8_weights.get(name)
            if own is None or not isinstance(value, torch.Tensor):
                continue
            types = f"{name} is {value.dtype} in the checkpoint and {own.dtype} in the layer."
            if (value.element_size() == 1) != bool(form):
                return (
                    f"{types} Call quantize_weight_() before loading an FP8 checkpoint, and after "
                    "loading any other."
                )
            if value.shape != own.shape:
                return (
                    f"{name}: size mismatch, {list(value.shape)} in the checkpoint and "
                    f"{list(own.shape)} on rank {self.ranks.rank} of {self.ranks.world}. To change "
                    "the number of ranks, use torch.distributed.checkpoint."
                )
            if form and value.dtype != own.dtype and not assigns:
                return f"{types} A cast would change its values. Load it with assign=True."
            if form and prefix + form.scale not in state:
                return f"{name} is FP8, and the checkpoint has no {form.scale}. Load both together."
        for form in self.fp8_weights.values():
            scale, own_scale = state.get(prefix + form.scale), getattr(self, form.scale)
            if scale is not None and scale.shape != own_scale.shape:
                return (
                    f"{form.scale}: size mismatch, {list(scale.shape)} in the checkpoint and "
                    f"{list(own_scale.shape)} for the layer's {form.scaling!r} scaling. Call "
                    "quantize_weight_() under the checkpoint's recipe, or use from_quantized."
                )
            static = state.get(prefix + form.input_scale) if form.input_scale else None
            if static is not None and (problem := why_not_input_scale(local_of(static))):
                return problem
        return ""


def _shaped_like(scale: Any, own: Any) -> Any:
    """Scales in FP32, and with the buffer's leading dimensions of size 1."""
    if not isinstance(scale, torch.Tensor) or (is_dtensor(scale) and scale.shape == own.shape):
        return scale
    local, shape = local_of(scale).float(), local_of(own).shape
    if local.numel() == shape.numel() and (local.numel() == 1 or local.shape[-2:] == shape[-2:]):
        return local.reshape(shape)
    return scale.float()


def metadata_of(state: dict[str, Any], prefix: str) -> Any:
    """What a state dict holds about a module beside its entries. Loading gives it to the module."""
    return getattr(state, "_metadata", {}).get(prefix[:-1], {})


def _assigns(metadata: Mapping[str, Any]) -> bool:
    return bool(metadata.get("assign_to_params_buffers"))


def fit_entries(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    errors: list[str],
    ranks: peers.Peers,
) -> bool:
    """Gives a module's entries in ``state`` the form of its tensors. False if it adds an error."""
    for name, own in (*module._parameters.items(), *module._buffers.items()):
        key = prefix + name
        if own is None or not isinstance(state.get(key), torch.Tensor):
            continue
        try:
            if not is_dtensor(state[key]) and "slice" in metadata and state[key].dim():
                dtensors.check_place(tuple(metadata["slice"]), ranks[1:])
            state[key] = dtensors.fit(state[key], own, ranks, _assigns(metadata))
        except ValueError as error:
            errors.append(f"{key}: {error}")
            return False
    return True
