"""Turns an ``nn.Linear`` into a tensor-parallel FP8 layer with DTensor parameters, in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from .. import _torch
from .._executor.types import WIDE_DTYPES
from .._nn import functional, membership, peers
from .._nn.recipe import Recipe, new_history
from .._nn.serial import Serial
from .._ops.operands import MAX_WEIGHTS
from .._schedule.steps import MAX_FUSED_WEIGHTS

_StridedShard = _torch.strided_shard()
#: For each kind of layer, what it accepts as input and what it can return.
_LAYOUTS = {
    "column": ("Replicate() or Shard(d) of a token dimension", "Shard(-1) or Replicate()"),
    "row": ("Shard(-1) or Replicate()", "Replicate() or Shard(d) of a token dimension"),
}


@dataclasses.dataclass(frozen=True)
class Sharding:
    """How a layer is split, and how it computes."""

    #: Whom errors name.
    name: str
    #: "column" or "row".
    kind: str
    input_layout: Placement
    output_layout: Placement
    use_local_output: bool
    recipe: Recipe
    method: str

    def check_layouts(self) -> None:
        """Refuses what is wrong whatever the number of dimensions."""
        self.input_dim(self.input_layout, None)
        self.output_dim(None)

    def input_dim(self, layout: Placement, ndim: int | None) -> int | None:
        return self._sharded_dim(layout, ndim, is_output=False)

    def output_dim(self, ndim: int | None) -> int | None:
        return self._sharded_dim(self.output_layout, ndim, is_output=True)

    def _sharded_dim(self, layout: Placement, ndim: int | None, is_output: bool) -> int | None:
        """The dimension that ``layout`` shards, or None for a replicated tensor."""
        if isinstance(layout, Replicate):
            return None
        shards_features = is_output == (self.kind == "column")
        # Not type(layout) is Shard, which torch 2.11 traces as false.
        if isinstance(layout, Shard) and not isinstance(layout, _StridedShard):
            dim = layout.dim
            if ndim is None:
                if dim >= 0 or (dim == -1) == shards_features:
                    return dim
            elif -ndim <= dim < ndim and (dim % ndim == ndim - 1) == shards_features:
                return dim % ndim
        raise ValueError(
            f"{self.name}: {'output' if is_output else 'input'}_layouts is {layout!r}"
            f"{'' if ndim is None else f' on a tensor of {ndim} dimensions'}; it must be "
            f"{_LAYOUTS[self.kind][int(is_output)]}. Use one of those, and redistribute the tensor "
            "outside the layer."
        )


class ShardedLinear(nn.Linear):
    """What ``convert`` makes of an ``nn.Linear``. Its state dict keeps its keys and full shapes."""

    sharding: Sharding
    mesh: DeviceMesh
    ranks: peers.Peers
    #: Delayed scaling's state. No buffer: each rank has its own, and checkpoints hold none.
    amax_history: torch.Tensor | None
    siblings: Siblings | None
    #: The global ranks of the mesh. Pickles of 0.1.0 lack them.
    _members: list[int] | None = None
    #: Pickles of 0.1.0 lack this too.
    _serial: Serial | None = None
    #: Set if the layer was unpickled outside its group. Its tensors can still be read.
    _misplaced = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self._misplaced:
            membership.check(self.sharding.name, self.ranks, self._members)
        if self.siblings is not None:
            return self.siblings.output_of(self, input)
        return _run([self], input, self.amax_history)[0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._misplaced = bool(membership.mismatch(self.ranks, self._members))

    def reset_parameters(self) -> None:
        self._clear_histories()
        super().reset_parameters()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assignments come here."""
        old = self._parameters.get(name)
        super().register_parameter(name, param)
        if name == "weight" and old is not None and param is not old:
            self._clear_histories()

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self._clear_histories()
        super()._load_from_state_dict(*arguments)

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


class Siblings:
    """Column layers that their parent calls on one input.

    The first that is called computes all, in one operation. The others' outputs wait here until
    they are asked for, or until the parent returns.
    """

    def __init__(self, parent: nn.Module, layers: Sequence[ShardedLinear]) -> None:
        self.layers = list(layers)
        self.amax_history = new_history(layers[0].sharding.recipe, layers[0].mesh.device_type)
        self._inside_parent = False
        self._input: torch.Tensor | None = None
        self._state = (0, False)
        self._waiting: list[torch.Tensor | None] = []
        for layer in layers:
            layer.siblings = self
        parent.register_forward_pre_hook(self._enter)
        parent.register_forward_hook(self._leave, always_call=True)

    def output_of(self, layer: ShardedLinear, x: torch.Tensor) -> torch.Tensor:
        index = self.layers.index(layer)
        if not any(output is not None for output in self._waiting) and self._can_share():
            self._waiting = list(_run(self.layers, x, self.amax_history))
            self._input, self._state = x, _state_of(x)
        output = None
        if self._waiting:
            output, self._waiting[index] = self._waiting[index], None
        if output is None or x is not self._input or _state_of(x) != self._state:
            return _run([layer], x, layer.amax_history)[0]
        return output

    def _can_share(self) -> bool:
        # fully_shard changes a module's class, and its weight is then whole only in its own call.
        return self._inside_parent and all(type(layer) is ShardedLinear for layer in self.layers)

    def _enter(self, *_: object) -> None:
        self._inside_parent = True

    def _leave(self, *_: object) -> None:
        self._inside_parent, self._input, self._waiting = False, None, []


def join(parent: nn.Module, layers: Sequence[ShardedLinear]) -> None:
    """Makes siblings of the layers, in as few sets as one operation's limit on weights allows."""
    sharding = layers[0].sharding
    limit = MAX_FUSED_WEIGHTS if sharding.method == "fused" else MAX_WEIGHTS
    if sharding.recipe.scaling == "delayed":
        limit = len(layers)  # They become one weight.
    for start in range(0, len(layers), limit):
        if len(members := layers[start : start + limit]) > 1:
            Siblings(parent, members)


def _state_of(x: torch.Tensor) -> tuple[int, bool]:
    """Changes when an output computed from ``x`` earlier would no longer do."""
    counts_writes = not torch.compiler.is_compiling() and not x.is_inference()
    return _torch.version_of(x) if counts_writes else 0, torch.is_grad_enabled()


def check_mesh(name: str, mesh: DeviceMesh) -> None:
    if mesh.ndim != 1:
        raise ValueError(
            f"{name}: the mesh has {mesh.ndim} dimensions; it must have one. "
            'Pass the tensor-parallel dimension, as in mesh["tp"].'
        )


def check_layer(module: nn.Module, sharding: Sharding, world: int) -> None:
    """Raises unless ``convert`` can take the module."""
    name = sharding.name
    if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
        raise ValueError(
            f"{name}: the {type(module).__name__} has DTensor parameters already. "
            "Parallelise a layer once, and before fully_shard."
        )
    if type(module) is not nn.Linear:
        raise TypeError(
            f"{name}: the module is a {type(module).__name__}; it must be an nn.Linear, and no "
            "subclass. Leave it out of the plan, or give it one of PyTorch's own styles."
        )
    if module.weight.dtype not in WIDE_DTYPES:
        raise TypeError(
            f"{name}: the weight is {module.weight.dtype}; cast the model to bfloat16, float16 or "
            "float32 first."
        )
    features = "out_features" if sharding.kind == "column" else "in_features"
    if getattr(module, features) % world:
        raise ValueError(
            f"{name}: {features} is {getattr(module, features)}; it must be a multiple of the "
            f"{world} ranks. Pad it, or use another number of ranks."
        )


def distribute(
    parameter: torch.Tensor, mesh: DeviceMesh, placement: Placement, source: int | None
) -> nn.Parameter:
    """A DTensor of rank ``source``'s values, or of each rank's own for None."""
    values = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=source)
    return nn.Parameter(values, parameter.requires_grad)


def convert(
    module: nn.Module, sharding: Sharding, mesh: DeviceMesh, source: int | None
) -> ShardedLinear:
    """Converts a module that has passed ``check_layer``."""
    column = sharding.kind == "column"
    module.__class__ = ShardedLinear
    layer = cast(ShardedLinear, module)
    layer.amax_history, layer.siblings = new_history(sharding.recipe, mesh.device_type), None
    layer.weight = distribute(layer.weight, mesh, Shard(0 if column else 1), source)
    if layer.bias is not None:
        layer.bias = distribute(layer.bias, mesh, Shard(0) if column else Replicate(), source)
    layer.sharding, layer.mesh, layer.ranks = sharding, mesh, peers.identify(mesh)
    layer._members = membership.global_ranks(layer.ranks)
    layer._serial = Serial(layer.ranks.name, sharding.kind, layer.in_features, layer.out_features)
    return layer


def _run(
    layers: Sequence[ShardedLinear], x: torch.Tensor, history: torch.Tensor | None
) -> list[torch.Tensor]:
    """The outputs of layers that have one sharding and one input."""
    first = layers[0]
    sharding = first.sharding
    local, input_dim = _local_input(first, x)
    output_dim = sharding.output_dim(x.dim())
    weights = [_local(layer.weight) for layer in layers]
    biases: list[torch.Tensor | None] = [
        None if layer.bias is None else _local(layer.bias) for layer in layers
    ]
    widths = [weight.shape[0] for weight in weights]
    # An amax history describes one weight, so siblings that need one become one.
    joins = history is not None and len(layers) > 1
    if joins:
        weights, biases = [torch.cat(weights)], [_joined_bias(weights, biases)]
    dim, listed = input_dim if sharding.kind == "column" else output_dim, len(weights) > 1
    result = functional.apply(
        f"{sharding.kind}_parallel_linear", sharding.kind, local,
        weights if listed else weights[0], biases if listed else biases[0], first.ranks,
        dim is not None, dim or 0, sharding.recipe, sharding.method,
        history=history, serial=first._serial,
        training=first.training and any(layer.weight.requires_grad for layer in layers),
    )  # fmt: skip
    outputs = result if listed else [result]
    if joins:
        pieces = result.split(widths, dim=-1)
        outputs = [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]
    return [_final_output(first, output, output_dim) for output in outputs]


def _local(parameter: torch.Tensor) -> torch.Tensor:
    return cast(DTensor, parameter).to_local()


def _joined_bias(
    weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor | None]
) -> torch.Tensor | None:
    if all(bias is None for bias in biases):
        return None
    pairs = zip(weights, biases, strict=True)
    return torch.cat([w.new_zeros(w.shape[0]) if bias is None else bias for w, bias in pairs])


def _local_input(layer: ShardedLinear, x: torch.Tensor) -> tuple[torch.Tensor, int | None]:
    """This rank's part of the input, and the dimension that came sharded.

    A DTensor's own placement counts; ``input_layouts`` describes plain tensors.
    """
    sharding, mesh, world = layer.sharding, layer.mesh, layer.ranks.world
    if isinstance(x, DTensor):
        if x.device_mesh != mesh:
            raise ValueError(
                f"{sharding.name}: the input is a DTensor on {x.device_mesh}; it must be on the "
                f"layer's {mesh}. Pass its to_local(), and describe that with input_layouts."
            )
        dim = sharding.input_dim(x.placements[0], x.dim())
        if dim is not None and x.shape[dim] % world:
            raise ValueError(
                f"{sharding.name}: the input of shape {list(x.shape)} is sharded unevenly; its "
                f"dimension {dim} must be a multiple of the {world} ranks. Pad it."
            )
    else:
        dim = sharding.input_dim(sharding.input_layout, x.dim())
    if sharding.kind == "row" and dim is None:
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()], run_check=False)
        x = x.redistribute(placements=[Shard(x.dim() - 1)])
    return x.to_local() if isinstance(x, DTensor) else x, dim


def _final_output(layer: ShardedLinear, local: torch.Tensor, dim: int | None) -> torch.Tensor:
    sharding = layer.sharding
    gathers = sharding.kind == "column" and dim is None
    if sharding.use_local_output and not gathers:
        return local
    produced = local.dim() - 1 if gathers else dim
    placement = Replicate() if produced is None else Shard(produced)
    output = DTensor.from_local(local, layer.mesh, [placement], run_check=False)
    if gathers:
        output = output.redistribute(placements=[Replicate()])
    return output.to_local() if sharding.use_local_output else output
