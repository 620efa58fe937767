"""Turns a linear layer into a tensor-parallel FP8 layer with DTensor parameters, in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from .. import _torch
from .._executor.types import WIDE_DTYPES
from .._nn import functional, membership, peers
from .._nn.recipe import Recipe, new_history
from .._nn.serial import Serial
from .._ops.operands import Input
from .._ops.quantized import QuantizedTensor
from ._classes import extend, qualified_name
from ._collectives import Exchange, as_shard, chunk_sizes

#: The dimension that sequence parallelism shards in a model's [batch, sequence, features].
SEQUENCE = 1
#: 16-bit GEMMs.
WIDE = Recipe(None)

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
    #: "column" or "row"; or "whole" for a layer that is converted only to use its FP8 weight.
    kind: str
    input_layout: Placement
    output_layout: Placement
    use_local_output: bool
    recipe: Recipe
    method: str
    #: Whether a row layer scatters sequences that are long enough, and returns them as DTensors.
    #: Ranks may then hold different numbers of tokens.
    sequence_parallel: bool = False
    #: Whether a decoding step multiplies 16-bit weights as they are: for so few tokens, casting
    #: them takes several times as long as the GEMM.
    decodes_wide: bool = False
    #: For a column layer whose ranks need other output features than they own.
    exchange: Exchange | None = None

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
        if self._misplaced:
            membership.check(self.sharding.name, self.ranks, self._members)
        if shared is not None:
            return shared.output_of(self, input)
        return _run([self], input, self.amax_history)[0]

    def operands(self, exchanged: bool) -> tuple[Input, torch.Tensor | None]:
        """The weight, [N, K], and the bias: the slices that this rank owns, or that it needs."""
        weight, bias = self.weight.to_local(), self.bias
        if bias is not None:
            bias = bias.to_local()
        if self.transposed:
            weight = weight.t()
        if self.fp8 is not None:
            scale = _local(self._buffers[self.fp8.scale])
            scale = scale.view(-1, 1) if self.fp8.scaling == "row" else scale
            return QuantizedTensor(weight, scale, self.fp8.scaling), bias
        exchange = self.sharding.exchange
        if exchange is None or not exchanged:
            return weight, bias
        return exchange(weight, 0, self.mesh), bias if bias is None else exchange(
            bias, 0, self.mesh
        )

    def static_scale(self) -> torch.Tensor | None:
        """The input's, if the checkpoint has one."""
        name = None if self.fp8 is None else self.fp8.input_scale
        return None if name is None else _local(self._buffers[name]).view(())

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


class SharedOutputs:
    """The siblings' outputs during one call of their parent.

    The first layer that is called computes all. The others' outputs wait here.
    """

    def __init__(self, siblings: Siblings) -> None:
        self._siblings = siblings
        self._input: torch.Tensor | None = None
        self._state = (0, False)
        self._waiting: list[torch.Tensor | None] = []

    def output_of(self, layer: Sharded, x: torch.Tensor) -> torch.Tensor:
        layers = self._siblings.layers
        if not any(output is not None for output in self._waiting):
            self._waiting = list(_run(layers, x, self._siblings.amax_history))
            self._input, self._state = x, _state_of(x)
        index = layers.index(layer)
        output, self._waiting[index] = self._waiting[index], None
        if output is None or x is not self._input or _state_of(x) != self._state:
            return _run([layer], x, layer.amax_history)[0]
        return output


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


def _is_conv1d(module: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with a transposed weight."""
    forward = type(module).forward
    return forward.__qualname__ == "Conv1D.forward" and "transformers" in forward.__module__


def features_of(module: nn.Module) -> tuple[int, int] | None:
    """The input's and the output's width, if the module computes just what ``nn.Linear`` does."""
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


def is_worth_sharding(x: torch.Tensor, world: int) -> bool:
    """Whether sequence parallelism shards these hidden states. It leaves decoding steps whole."""
    return x.dim() == 3 and 1 < world <= x.shape[SEQUENCE]


def _run(
    layers: Sequence[Sharded], x: torch.Tensor, history: torch.Tensor | None
) -> list[torch.Tensor]:
    """The outputs of layers that have one sharding and one input."""
    first = layers[0]
    sharding, world = first.sharding, first.ranks.world
    if sharding.kind == "whole":
        return [_run_whole(first, x)]
    local, input_dim = _local_input(first, x)
    output_dim = sharding.output_dim(x.dim())
    scatters = sharding.sequence_parallel and sharding.kind == "row" and is_worth_sharding(x, world)
    dim = input_dim if sharding.kind == "column" else SEQUENCE if scatters else output_dim
    is_uneven = sharding.sequence_parallel and dim == SEQUENCE and x.shape[SEQUENCE] % world
    recipe = sharding.recipe
    if sharding.decodes_wide and first.fp8 is None and _is_decoding(first, x):
        recipe, history = WIDE, None
    # The smaller of the weight and the output travels. An amax history needs the same rows always.
    has_many_tokens = x.numel() >= first.in_features**2
    exchanges_weights = first.fp8 is None and (history is not None or has_many_tokens)
    pairs = [layer.operands(exchanges_weights) for layer in layers]
    weights: list[Any] = [pair[0] for pair in pairs]
    biases = [pair[1] for pair in pairs]
    # An amax history describes one weight, so siblings that need one become one.
    joins = history is not None and len(layers) > 1
    if joins:
        widths = [weight.shape[0] for weight in weights]
        weights, biases = [torch.cat(weights)], [_joined_bias(weights, biases)]
    listed = len(weights) > 1
    result = functional.apply(
        f"{sharding.kind}_parallel_linear", sharding.kind, local,
        weights if listed else weights[0], biases if listed else biases[0], first.ranks,
        dim is not None, dim or 0, recipe, sharding.method,
        token_counts=chunk_sizes(x.shape[SEQUENCE], world) if is_uneven else None,
        history=history, serial=first._serial, input_scale=first.static_scale(),
        training=first.training and any(layer.weight.requires_grad for layer in layers),
    )  # fmt: skip
    if scatters:
        return [as_shard(result, first.mesh, SEQUENCE, x.shape[SEQUENCE])]
    outputs = result if listed else [result]
    if joins:
        pieces = result.split(widths, dim=-1)
        outputs = [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]
    for index, layer in enumerate(layers):
        if layer.sharding.exchange is not None and not exchanges_weights:
            outputs[index] = layer.sharding.exchange(outputs[index], -1, layer.mesh)
    return [_final_output(first, output, output_dim) for output in outputs]


def _run_whole(layer: Sharded, x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = functional.apply(
        layer.sharding.name, "column", x, *layer.operands(False), peers.ALONE, False, 0,
        layer.sharding.recipe, layer.sharding.method, input_scale=layer.static_scale(),
    )  # fmt: skip
    return y


def _is_decoding(layer: Sharded, x: torch.Tensor) -> bool:
    """A reentrant checkpoint's first pass has no gradients either, but it is in training mode."""
    return (
        x.dim() == 3 and x.shape[SEQUENCE] == 1 and not (layer.training or torch.is_grad_enabled())
    )


def _local(parameter: torch.Tensor | None) -> torch.Tensor:
    return cast(DTensor, parameter).to_local()


def _joined_bias(
    weights: Sequence[torch.Tensor], biases: Sequence[torch.Tensor | None]
) -> torch.Tensor | None:
    if all(bias is None for bias in biases):
        return None
    pairs = zip(weights, biases, strict=True)
    return torch.cat([w.new_zeros(w.shape[0]) if bias is None else bias for w, bias in pairs])


def _local_input(layer: Sharded, x: torch.Tensor) -> tuple[torch.Tensor, int | None]:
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
        may_be_uneven = sharding.sequence_parallel and dim == SEQUENCE
        if dim is not None and x.shape[dim] % world and not may_be_uneven:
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


def _final_output(layer: Sharded, local: torch.Tensor, dim: int | None) -> torch.Tensor:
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
