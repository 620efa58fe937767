"""A layer's tensors, which keep their meaning when they are converted, copied, saved or loaded."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from .. import _torch
from .._schedule.memory import BLOCK
from . import membership, peers
from .norms import NormModule
from .padding import is_corner, pad_in_place
from .recipe import Recipe, check_recipe, new_history
from .serial import Serial

StateT = TypeVar("StateT", bound="LayerState")

#: By scaling: how many rows, and how many columns, one scale covers; 0 for all of them.
SCALE_EXTENTS = {"tensor": (0, 0), "row": (1, 0), "1x128": (1, BLOCK), "128x128": (BLOCK, BLOCK)}
#: By size in bytes: types that ``Module.to`` leaves alone.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LEAST_SCALE = torch.finfo(torch.float32).tiny


class LayerState(nn.Module):
    #: "column" or "row".
    _kind: ClassVar[str]
    #: The dimension of the weight that is sharded.
    _sharded_dim: ClassVar[int]

    weight: nn.Parameter
    bias: nn.Parameter | None
    #: Is applied to the input. It is never called, so its hooks do not run.
    norm: NormModule | None
    #: Delayed scaling's amaxes, newest first: a row each for input, weight and output gradient.
    amax_history: torch.Tensor | None
    #: The scales of a weight that is stored in FP8.
    weight_scale: torch.Tensor | None
    #: The scaling of such a weight; otherwise empty.
    _weight_scaling: str
    #: The larger matrix that such a weight is a corner of, if its shape needs padding.
    _padded_weight: torch.Tensor | None = None
    #: The input's static tensor scale, if ``from_quantized`` was given one.
    input_scale: torch.Tensor | None
    _peers: peers.Peers
    #: The global ranks of the process group, if there is one. Pickles of 0.1.0 lack them.
    _members: list[int] | None = None
    #: Pickles of 0.1.0 lack this too.
    _serial: Serial | None = None
    #: Set if the layer was unpickled outside its group. Its tensors can still be read.
    _misplaced = False

    @property
    def recipe(self) -> Recipe:
        """It may change between steps. A change to delayed scaling starts an empty history."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        check_recipe(type(self).__name__, recipe)
        self._check_suits_input_scale(recipe)
        self._recipe, shape = recipe, (3, recipe.amax_history)
        if recipe.scaling != "delayed" or self._weight_scaling:
            self.amax_history = None
        elif self.amax_history is None or self.amax_history.shape != shape:
            self.amax_history = new_history(recipe, self.weight.device)

    def _check_suits_input_scale(self, recipe: Recipe) -> None:
        if self.input_scale is not None and recipe.scaling != "tensor":
            raise ValueError(
                f"{type(self).__name__}: the recipe's scaling is {recipe.scaling!r}, but "
                'input_scale is one scale for the whole input. Use Recipe("tensor"), or do '
                "without input_scale."
            )

    def _pad_weight(self) -> None:
        """Call it whenever an FP8 weight may have got new memory."""
        weight, padded = self._parameters.get("weight"), self._padded_weight
        if not self._weight_scaling or type(weight) is not nn.Parameter:
            self._padded_weight = None
        elif padded is None or not is_corner(weight, padded):
            self._padded_weight = pad_in_place(weight)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assignments come here. The old weight's amaxes do not describe a new one."""
        old = self._parameters.get(name)
        super().register_parameter(name, param)
        replaced = name == "weight" and old is not None and param is not old
        if replaced:
            self._padded_weight = None
        if replaced and param is not None and self.amax_history is not None:
            self.amax_history = new_history(self._recipe, param.device)

    def __copy__(self: StateT) -> StateT:
        """Shares the tensors but not their tables: quantising one copy leaves the other alone."""
        twin = type(self).__new__(type(self))
        tables = {key: dict(getattr(self, key)) for key in ("_parameters", "_buffers", "_modules")}
        vars(twin).update(vars(self), **tables)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the padded matrix would not hold the copy of the weight."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_padded_weight", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if not hasattr(self, "norm"):  # Pickles of 0.1.0 lack it.
            self.norm = None
        self._buffers.setdefault("input_scale", None)  # Pickles of 0.1.0 lack it.
        self._pad_weight()
        self._misplaced = bool(membership.mismatch(self._peers, self._members))

    def _check_place(self) -> None:
        """The group may have been created since the layer was unpickled."""
        membership.check(type(self).__name__, self._peers, self._members)
        if not torch.compiler.is_compiling():
            self._misplaced = False

    def _apply(self: StateT, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> StateT:
        """``.to(dtype)`` and its kin move scales and FP8 weights, but do not cast them."""
        history = self.amax_history
        fp8_weight = self.weight if self._weight_scaling else None
        kept = [history, self.weight_scale, self.input_scale, fp8_weight]

        def convert(tensor: torch.Tensor) -> Any:
            if not any(tensor is each for each in kept):
                return fn(tensor)
            bits = tensor.detach().view(_INTEGERS[tensor.element_size()])
            moved = fn(bits)
            if moved.dtype != bits.dtype:  # ``.type()`` casts even integers.
                moved = bits.to(moved.device)
            if tensor is history and moved is not bits:  # ``.to_empty()`` copies no values.
                moved = moved.zero_() if bits.is_meta else moved.copy_(bits)
            return moved.view(tensor.dtype)

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        self._pad_weight()
        return self

    def _fp8_label(self) -> str:
        """What ``sharded_state_dict`` adds to the keys of an FP8 weight and of its scales.

        torch.distributed.checkpoint casts and reshards whatever it finds under a key. So the key
        holds all that must not change: the type, the scaling, and the number of ranks unless the
        ranks' scales join into those of the whole weight.
        """
        if not self._weight_scaling:
            return ""
        world, dim = self._peers.world, self._sharded_dim
        extent = SCALE_EXTENTS[self._weight_scaling][dim]
        joins = world == 1 or (extent and self.weight.shape[dim] % extent == 0)
        dtype = str(self.weight.dtype).removeprefix("torch.")
        return f" ({dtype}, {self._weight_scaling} scales{'' if joins else f' of {world} ranks'})"

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        if self._padded_weight is not None and not keep_vars and (key := f"{prefix}weight") in own:
            own[key] = own[key].contiguous()  # safetensors takes nothing else.
        if self._peers.world > 1 and not keep_vars:
            for key, value in own.items():
                name = key.removeprefix(prefix)
                is_whole = name == "input_scale" or (name == "bias" and self._kind == "row")
                if isinstance(value, torch.Tensor) and not is_whole:
                    _mark_as_slice(value)
        state.update(own)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        """``state`` is torch's own copy of the caller's dict, and ``rest[-1]`` lists the errors."""
        self._unshard(state, prefix)
        weight, scale = state.get(f"{prefix}weight"), state.get(f"{prefix}weight_scale")
        history = state.pop(f"{prefix}amax_history", None)
        # torch would copy the tensors that fit, and so pair a weight with another's scales.
        assigns = metadata.get("assign_to_params_buffers", False)
        problem = self._why_not_loadable(weight, scale, history, assigns)
        input_scale = None if self.input_scale is None else state.get(f"{prefix}input_scale")
        if isinstance(input_scale, torch.Tensor):
            problem = problem or why_not_input_scale(input_scale)
        if problem:
            rest[-1].append(f"{prefix}{problem}")
            return
        if isinstance(input_scale, torch.Tensor):
            state[f"{prefix}input_scale"] = input_scale.float().reshape(())
        if scale is not None and self.weight_scale is not None:
            state[f"{prefix}weight_scale"] = scale.float().reshape(self.weight_scale.shape)
        if self.amax_history is not None:
            # Optional, and of any length. Without one, the next step measures its scales.
            device = weight.device if weight is not None else self.amax_history.device
            loaded = torch.zeros_like(self.amax_history, device=device)
            if history is not None:
                steps = min(history.shape[1], loaded.shape[1])
                loaded[:, :steps] = history[:, :steps]
            elif weight is None:
                loaded = self.amax_history
            state[f"{prefix}amax_history"] = loaded
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._pad_weight()

    def _unshard(self, state: dict[str, Any], prefix: str) -> None:
        """Turns the entries of ``sharded_state_dict`` back into those of ``state_dict``."""
        label, place = self._fp8_label(), ((self._peers.world,), [self._peers.rank])
        for name in ("weight", "weight_scale", "bias", "amax_history"):
            key = prefix + name
            if key + label in state:
                state[key] = state.pop(key + label)
            mesh = getattr(state.get(key), "device_mesh", None)
            # Under fully_shard the parameters are DTensors themselves.
            if mesh is None or _torch.is_dtensor(getattr(self, name)):
                continue
            if (tuple(mesh.shape), list(mesh.get_coordinate() or ())) == place:
                state[key] = state[key].to_local()

    def _why_not_loadable(self, weight: Any, scale: Any, history: Any, assigns: bool) -> str:
        """Starts with the name of the tensor at fault; empty if there is none."""
        if isinstance(weight, torch.Tensor) and "weight" in self._parameters:
            types = (
                f"weight is {weight.dtype} in the checkpoint and {self.weight.dtype} in the layer."
            )
            if (weight.element_size() == 1) != bool(self._weight_scaling):
                return (
                    f"{types} Call quantize_weight_() before loading an FP8 checkpoint, and after "
                    "loading any other."
                )
            if weight.shape != self.weight.shape:
                return (
                    f"weight: size mismatch, {list(weight.shape)} in the checkpoint and "
                    f"{list(self.weight.shape)} on rank {self._peers.rank} of {self._peers.world}. "
                    "To change the number of ranks, save fp8overlap.sharded_state_dict(model)."
                )
            if self._weight_scaling and weight.dtype != self.weight.dtype and not assigns:
                return f"{types} A cast would change its values. Load it with assign=True."
            if self._weight_scaling and scale is None:
                return "weight is FP8, and the checkpoint has no weight_scale. Load both together."
        if scale is not None and self.weight_scale is not None:
            shape = self.weight_scale.shape
            if scale.shape != shape and not scale.numel() == shape.numel() == 1:
                return (
                    f"weight_scale: size mismatch, {list(scale.shape)} in the checkpoint and "
                    f"{list(shape)} for the layer's {self._weight_scaling!r} scaling. Call "
                    "quantize_weight_() under the checkpoint's recipe, or use from_quantized."
                )
        if history is not None and self.amax_history is not None and history.shape[:-1] != (3,):
            return (
                f"amax_history has shape {list(history.shape)}; it must be [3, steps]. Leave it "
                "out, and the next step measures its scales."
            )
        return ""


def why_not_input_scale(scale: torch.Tensor) -> str:
    """Empty if it can be one."""
    if scale.numel() != 1:
        return (
            f"input_scale has shape {list(scale.shape)}; it must have one element. For weights "
            "that were joined, give the largest of their input scales."
        )
    if not scale.is_meta and not _LEAST_SCALE <= scale.float().item() < math.inf:
        return f"input_scale is {scale.item()}; it must be positive and finite, as is its inverse."
    return ""


def _mark_as_slice(tensor: Any) -> None:
    """Makes torch.distributed.checkpoint refuse a tensor that it would take for a replica.

    It looks for these two methods on every tensor that it saves or loads, and on a DTensor's local
    one. They are attributes of the object, which stays a plain tensor to everyone else.
    """
    if _torch.is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    if type(tensor) is torch.Tensor:
        vars(tensor).update(
            __create_write_items__=_write_items,
            __create_chunk_list__=functools.partial(_chunk_list, tensor.shape),
            __getstate__=dict,  # An empty state keeps the marks out of pickles.
        )


def _write_items(key: str, tensor: torch.Tensor) -> Any:
    _check_checkpoint(key)
    return _torch.write_items(key, tensor.detach())


def _chunk_list(shape: torch.Size) -> Any:
    from torch.distributed.checkpoint import ChunkStorageMetadata

    _check_checkpoint("a tensor")
    return [ChunkStorageMetadata(torch.Size([0] * len(shape)), shape)]


def _check_checkpoint(key: str) -> None:
    """A rank may keep a checkpoint of its own, as with ``no_dist=True``."""
    if not _torch.checkpoints_alone():
        # Not a ValueError, whose text a load would replace with its own.
        raise RuntimeError(
            f"torch.distributed.checkpoint: {key} in this state_dict() is one rank's slice of an "
            "fp8overlap layer, and all ranks would get the same slice back. Save and load "
            "fp8overlap.sharded_state_dict(model) in its place. If each rank has keys of its own, "
            "pass the entries' detach()."
        )


def raise_to_maximum(history: torch.Tensor, group: dist.ProcessGroup | None) -> None:
    """Gives all ranks the largest of their amaxes, which suits any slice of the tensors."""
    if group is not None and group.size() > 1:
        serves_cpu = "cpu:" in dist.get_backend_config(group)
        staged = history.cpu() if serves_cpu else history.cuda()
        dist.all_reduce(staged, dist.ReduceOp.MAX, group)
        history.copy_(staged)
