"""Turns a linear layer into a tensor-parallel FP8 layer with DTensor parameters, in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from .. import _migrations
from .._executor.types import WIDE_DTYPES
from .._nn import dtensors, guards, peers
from .._nn.recipe import new_history
from .._nn.replicas import own_class
from .._nn.run import Weight
from .._nn.sharded import Fp8Format
from .._nn.state import LayerState, moved_history
from .._schedule.memory import BLOCK
from .._torch import let_dtensors_gather, mesh_on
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


class Sharded(LayerState):
    """What ``convert`` adds to a layer. Its state dict keeps its keys and full shapes."""

    #: DTensors. The bias may be None.
    weight: Any
    bias: Any
    in_features: int
    out_features: int
    sharding: Sharding
    mesh: DeviceMesh
    siblings: Siblings | None = None
    #: Whether the weight is [in_features, out_features], as in transformers' Conv1D.
    transposed = False
    #: A history may belong to several siblings, so the first step after loading measures.
    _saves_history = False
    #: Whether its FP8 slice is thinner than a 128x128 block. Each rank then holds all scales.
    _shares_blocks = False

    @property
    def fp8(self) -> Fp8Format | None:
        return self.fp8_weights.get("weight")

    @property
    def _has_own_tokens(self) -> bool:
        sharding = self.sharding
        outer = sharding.input_layout if sharding.kind == "column" else sharding.output_layout
        return outer.is_shard()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.siblings is not None and self.siblings.outputs is not None:
            return self.siblings.outputs.output_of(self, input)
        return run_linear([self], input)[0]

    def projection(self, exchanged: bool, is_decoding: bool) -> Weight:
        """This rank's part in a call: the features that it owns, or those that it needs."""
        if self._is_doubtful:
            self._check_ranks()
        part, exchange = self._operand(), self.sharding.exchange if exchanged else None
        if part.scaling:
            return part._replace(scale=self.own_scales(part.scale)) if self._shares_blocks else part
        weight, bias = part.data, part.bias
        if self.transposed or exchange is not None:
            weight = dtensors.local(weight, to_main_grad=True)
            weight = weight.t() if self.transposed else weight
        if exchange is not None:
            weight = exchange(weight, 0, self.mesh)
            bias = None if bias is None else exchange(dtensors.local(bias), 0, self.mesh)
        recipe = WIDE if is_decoding else part.recipe
        return Weight(weight, bias, recipe, part.history, part.training)

    def own_scales(self, scales: Any) -> torch.Tensor:
        """Of the whole weight's scales, those of the blocks in which this rank's slice lies."""
        dim = self._sharded_dims["weight"]
        start = self.ranks.rank * (self.out_features, self.in_features)[dim] // self.ranks.world
        return cast(torch.Tensor, dtensors.local(scales).narrow(dim, start // BLOCK, 1))

    def quantize_weight_(self) -> Sharded:
        if self.transposed:
            raise TypeError(
                f"quantize_weight_: {qualified_name(self)} has a transposed weight, and only an "
                "nn.Linear's can be stored in FP8. Leave this layer in 16 bits."
            )
        if not self.fp8_weights:
            dtype = self.weight.dtype
            super().quantize_weight_()
            # PEFT gives its adapters the compute_dtype, and save_pretrained looks for the mark.
            vars(self).update(compute_dtype=dtype, _is_quantized_by_hand=True)
        return self

    def _apply(self, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self.mesh = mesh_on(self.mesh, self.weight.device.type)
        if self.siblings is not None and self.siblings.amax_history is not None:
            self.siblings.amax_history = moved_history(self.siblings.amax_history, self.weight)
        return self

    def reset_parameters(self) -> None:
        self._clear_history()
        super().reset_parameters()  # type: ignore[misc]

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight" and self.siblings is not None and param is not None:
            self.siblings.amax_history = moved_history(self.siblings.amax_history, param)

    def _clear_history(self) -> None:
        super()._clear_history()
        if self.siblings is not None and self.siblings.amax_history is not None:
            self.siblings.amax_history.zero_()

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, {self.sharding.kind}-parallel over {self.ranks.world} ranks, "
            f"scaling={self.recipe.scaling!r}"
        )


class ShardedLinear(Sharded, nn.Linear):
    """What ``convert`` makes of an ``nn.Linear``."""


class Siblings(_migrations.IdleHooks):
    """Column layers that one operation computes."""

    #: Set while their parent is being called.
    outputs: SharedOutputs | None = None

    def __init__(self, layers: Sequence[Sharded]) -> None:
        self.layers = list(layers)
        self.amax_history = new_history(layers[0].recipe, layers[0].weight.device)
        for layer in layers:
            layer.siblings = self


def accept_mesh(name: str, mesh: DeviceMesh) -> None:
    """For a mesh that the user made."""
    if mesh.ndim != 1:
        raise ValueError(
            f"{name}: the mesh has {mesh.ndim} dimensions; it must have one. "
            'Pass the tensor-parallel dimension, as in mesh["tp"].'
        )
    let_dtensors_gather(mesh.get_group())


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with a transposed weight."""
    if isinstance(module, torch.jit.ScriptModule):  # Its class has no forward.
        return False
    forward = type(module).forward
    return forward.__qualname__ == "Conv1D.forward" and "transformers" in forward.__module__


def features_of(module: nn.Module) -> tuple[int, int] | None:
    """The input's and the output's width, if the module computes just what ``nn.Linear`` does."""
    if isinstance(module, Sharded):
        return module.in_features, module.out_features
    if isinstance(module, nn.Linear) and own_class(module).forward is nn.Linear.forward:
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
    values = parameter.detach()
    if not values.is_meta:
        values = values.to(dtensors.device_for(mesh, [values]))
    values = distribute_tensor(values, mesh, [placement], src_data_rank=source)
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
    dims = {"weight": int(column == transposed)} | ({"bias": 0} if column else {})
    dims = {} if sharding.kind == "whole" else dims
    layer._join(mesh if dims else peers.ALONE, dims, sharding.kind, *features)
    for name, parameter in layer.named_parameters(recurse=False):
        placement = Shard(dims[name]) if name in dims else Replicate()
        setattr(layer, name, distribute(parameter, mesh, placement, source))
    layer.sharding, layer.mesh, layer.recipe = sharding, mesh, sharding.recipe
    guards.expect_dtensors()
    return layer


def expect_fp8(layer: Any, name: str, fp8: Fp8Weight) -> None:
    """Gives a converted module on "meta" an FP8 weight and its scales, for a checkpoint to fill."""

    def empty(shape: Sequence[int], dtype: torch.dtype, placement: Placement) -> DTensor:
        values = torch.empty(shape, dtype=dtype, device="meta")
        return distribute_tensor(values, layer.mesh, [placement], src_data_rank=None)

    weight = getattr(layer, name)
    # PEFT gives its adapters this type, and otherwise the weight's.
    vars(layer)["compute_dtype"] = weight.dtype
    (placement,) = weight.placements
    setattr(layer, name, nn.Parameter(empty(weight.shape, fp8.dtype, placement), False))
    is_sliced = isinstance(placement, Shard) and (*fp8.scale_shape, 1, 1)[placement.dim] > 1
    if isinstance(layer, Sharded) and isinstance(placement, Shard) and fp8.scaling == "128x128":
        size, world = weight.shape[placement.dim], layer.ranks.world
        layer._shares_blocks = world > 1 and size // world < BLOCK
        is_sliced = is_sliced and not layer._shares_blocks
    scale = empty(fp8.scale_shape, torch.float32, placement if is_sliced else Replicate())
    layer.register_buffer(fp8.scale, scale)
    if fp8.input_scale is not None:
        scale = empty(fp8.input_scale_shape, torch.float32, Replicate())
        layer.register_buffer(fp8.input_scale, scale)
    if isinstance(layer, Sharded):
        layer._declare_fp8(name, Fp8Format(fp8.scaling, fp8.scale, fp8.input_scale or ""))
        layer.amax_history = None
    else:  # Experts always scale their inputs by token, and keep static scales only to save them.
        layer._declare_fp8(name, Fp8Format(fp8.scaling, fp8.scale))
