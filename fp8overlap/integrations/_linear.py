"""Turns a linear layer into a tensor-parallel FP8 layer with DTensor parameters, in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from .._executor.types import WIDE_DTYPES
from .._nn import membership, peers
from .._nn.functional import Stored
from .._nn.layers import Projection
from .._nn.recipe import new_history
from .._nn.serial import Serial
from .._ops.quantized import QuantizedTensor
from ._calls import SharedOutputs, run_linear
from ._classes import extend, qualified_name
from ._sharding import WIDE, Sharding


class Fp8Weight(NamedTuple):
    """How a layer holds a weight that is FP8 already. Its scales are buffers."""

    dtype: torch.dtype
    scaling: str
    #: The names and full shapes that the checkpoint gives the weight's and the input's scales.
    scale: str
    scale_shape: tuple[int, ...]
    input_scale: str | None
    input_scale_shape: tuple[int, ...]


class Sharded(nn.Module):
    """What ``convert`` adds to a layer. Its state dict keeps its keys and full shapes."""

    #: DTensors. The bias may be None.
    weight: Any
    bias: Any
    in_features: int
    out_features: int
    sharding: Sharding
    mesh: DeviceMesh
    ranks: peers.Peers
    #: Delayed scaling's state. No buffer: each rank has its own, and checkpoints hold none.
    amax_history: torch.Tensor | None
    siblings: Siblings | None
    #: Whether the weight is [in_features, out_features], as in transformers' Conv1D.
    transposed = False
    fp8: Fp8Weight | None = None
    #: The global ranks of the mesh. Pickles of 0.1.0 lack them.
    _members: list[int] | None = None
    #: Pickles of 0.1.0 lack this too.
    _serial: Serial | None = None
    #: Set if the layer was unpickled outside its group. Its tensors can still be read.
    _misplaced = False

    def forward(self, input: torch.Tensor, *, shared: SharedOutputs | None = None) -> torch.Tensor:
        """``shared`` comes from the parent of siblings."""
        if shared is not None:
            return shared.output_of(self, input)
        return run_linear([self], input, self.amax_history)[0]

    def projection(self, exchanged: bool, is_decoding: bool) -> Projection:
        """This rank's part in a call: the features that it owns, or those that it needs."""
        if self._misplaced:
            membership.check(self.sharding.name, self.ranks, self._members)
        parameter = self.weight
        weight, bias = parameter.to_local(), _local(self.bias)
        recipe, exchange, fp8 = self.sharding.recipe, self.sharding.exchange, self.fp8
        if fp8 is not None:
            scale = _local(self._buffers[fp8.scale])
            scale = scale.view(-1, 1) if fp8.scaling == "row" else scale
            stored = None
            if fp8.input_scale is not None:
                stored = Stored(_local(self._buffers[fp8.input_scale]).view(()), None)
            weight = QuantizedTensor(weight, scale, fp8.scaling)
            return Projection(weight, bias, recipe, None, False, stored)
        if self.transposed:
            weight = weight.t()
        if exchange is not None and exchanged:
            weight = exchange(weight, 0, self.mesh)
            bias = None if bias is None else exchange(bias, 0, self.mesh)
        training = self.training and parameter.requires_grad
        return Projection(
            weight, bias, WIDE if is_decoding else recipe, self.amax_history, training
        )

    def _apply(self, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> Any:
        """``.to(dtype)`` and its kin move an FP8 weight and its scales, but do not cast them."""
        kept = [] if self.fp8 is None else [self.weight, *self._buffers.values()]

        def convert(tensor: torch.Tensor) -> Any:
            if any(tensor is each for each in kept):
                return tensor.to(fn(torch.empty(0, device=tensor.device)).device)
            return fn(tensor)

        return super()._apply(convert, recurse)  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._misplaced = bool(membership.mismatch(self.ranks, self._members))

    def reset_parameters(self) -> None:
        self._clear_histories()
        super().reset_parameters()  # type: ignore[misc]

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assignments come here."""
        old = self._parameters.get(name)
        super().register_parameter(name, param)
        if name == "weight" and old is not None and param is not old:
            self._clear_histories()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """``rest[-1]`` lists the errors. torch would cast a weight, and so lose its scales."""
        weight, own = state.get(f"{prefix}weight"), self.weight.dtype
        if isinstance(weight, torch.Tensor):
            is_cast = weight.dtype != own and 1 in (weight.dtype.itemsize, own.itemsize)
            if is_cast or (self.fp8 and prefix + self.fp8.scale not in state):
                rest[-1].append(
                    f"{prefix}weight is {weight.dtype} in the checkpoint and {own} in the layer. "
                    "An FP8 weight loads only into another, and together with its scales. Use "
                    "fp8overlap.from_pretrained."
                )
                return
        self._clear_histories()
        super()._load_from_state_dict(state, prefix, *rest)

    def _clear_histories(self) -> None:
        """New weights make the amaxes stale, so the next step measures its scales."""
        for owner in (self, self.siblings):
            if owner is not None and owner.amax_history is not None:
                owner.amax_history.zero_()

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, {self.sharding.kind}-parallel over {self.ranks.world} ranks, "
            f"scaling={self.sharding.recipe.scaling!r}"
        )


def _local(tensor: Any) -> Any:
    return None if tensor is None else tensor.to_local()


class ShardedLinear(Sharded, nn.Linear):
    """What ``convert`` makes of an ``nn.Linear``."""


class Siblings:
    """Column layers that one operation computes."""

    def __init__(self, layers: Sequence[Sharded]) -> None:
        self.layers = list(layers)
        self.amax_history = new_history(layers[0].sharding.recipe, layers[0].mesh.device_type)
        for layer in layers:
            layer.siblings = self

    def _enter(self, *_: object) -> None:
        """Pickles of 0.1.0 have this and ``_leave`` as hooks. Their layers run one by one."""

    def _leave(self, *_: object) -> None:
        pass


def check_mesh(name: str, mesh: DeviceMesh) -> None:
    if mesh.ndim != 1:
        raise ValueError(
            f"{name}: the mesh has {mesh.ndim} dimensions; it must have one. "
            'Pass the tensor-parallel dimension, as in mesh["tp"].'
        )


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with a transposed weight."""
    forward = type(module).forward
    return forward.__qualname__ == "Conv1D.forward" and "transformers" in forward.__module__


def features_of(module: nn.Module) -> tuple[int, int] | None:
    """The input's and the output's width, if the module computes just what ``nn.Linear`` does."""
    if isinstance(module, Sharded):
        return module.in_features, module.out_features
    if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
        return module.in_features, module.out_features
    if _is_conv1d(module):
        return cast(tuple[int, int], tuple(cast(torch.Tensor, module.weight).shape))
    return None


def check_layer(module: nn.Module, sharding: Sharding, world: int) -> None:
    """Raises unless ``convert`` can take the module."""
    name, features = sharding.name, features_of(module)
    if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        raise ValueError(
            f"{name}: the {type(module).__name__} has DTensor parameters already. "
            "Parallelise a layer once, and before fully_shard."
        )
    weight = module._parameters.get("weight")
    if features is None or weight is None:
        raise TypeError(
            f"{name}: the module is a {type(module).__name__}; it must be an nn.Linear, or a "
            f"subclass that keeps its forward and its weight, which {qualified_name(module)} is "
            "not. Leave it out of the plan, or give it one of PyTorch's own styles."
        )
    if weight.dtype not in WIDE_DTYPES:
        raise TypeError(
            f"{name}: the weight is {weight.dtype}; cast the model to bfloat16, float16 or "
            "float32 first."
        )
    column = sharding.kind == "column"
    if sharding.kind != "whole" and features[column] % world:
        raise ValueError(
            f"{name}: {('in', 'out')[column]}_features is {features[column]}; it must be a "
            f"multiple of the {world} ranks. Pad it, or use another number of ranks."
        )


def distribute(
    parameter: torch.Tensor, mesh: DeviceMesh, placement: Placement, source: int | None
) -> nn.Parameter:
    """A DTensor of rank ``source``'s values, or of each rank's own for None."""
    values = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=source)
    return nn.Parameter(values, parameter.requires_grad)


def convert(module: nn.Module, sharding: Sharding, mesh: DeviceMesh, source: int | None) -> Sharded:
    """Converts a module that has passed ``check_layer``."""
    column, features = sharding.kind == "column", features_of(module)
    transposed, layer = _is_conv1d(module), cast(Sharded, module)
    assert features is not None
    if type(module) is nn.Linear:
        module.__class__ = ShardedLinear
    else:
        extend(module, Sharded, type(module))
    (layer.in_features, layer.out_features), layer.transposed = features, transposed
    layer.amax_history, layer.siblings = new_history(sharding.recipe, mesh.device_type), None
    is_whole = sharding.kind == "whole"
    placement = Replicate() if is_whole else Shard(int(column == transposed))
    layer.weight = distribute(layer.weight, mesh, placement, source)
    if layer.bias is not None:
        layer.bias = distribute(layer.bias, mesh, Shard(0) if column else Replicate(), source)
    layer.sharding, layer.mesh = sharding, mesh
    layer.ranks = peers.ALONE if is_whole else peers.identify(mesh)
    layer._members = membership.global_ranks(layer.ranks)
    layer._serial = Serial(layer.ranks.name, sharding.kind, *features)
    return layer


def expect_fp8(layer: Sharded, fp8: Fp8Weight) -> None:
    """Gives a converted layer on "meta" an FP8 weight and its scales, for a checkpoint to fill."""

    def empty(shape: Sequence[int], dtype: torch.dtype, placement: Placement) -> DTensor:
        values = torch.empty(shape, dtype=dtype, device="meta")
        return distribute_tensor(values, layer.mesh, [placement], src_data_rank=None)

    # PEFT gives its adapters this type, and otherwise the weight's.
    vars(layer)["compute_dtype"] = layer.weight.dtype
    (placement,) = layer.weight.placements
    layer.weight = nn.Parameter(empty(layer.weight.shape, fp8.dtype, placement), False)
    is_sliced = isinstance(placement, Shard) and (*fp8.scale_shape, 1, 1)[placement.dim] > 1
    scale = empty(fp8.scale_shape, torch.float32, placement if is_sliced else Replicate())
    layer.register_buffer(fp8.scale, scale)
    if fp8.input_scale is not None:
        scale = empty(fp8.input_scale_shape, torch.float32, Replicate())
        layer.register_buffer(fp8.input_scale, scale)
    layer.fp8, layer.amax_history = fp8, None
