"""``Linear``, ``ColumnParallelLinear`` and ``RowParallelLinear``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from .._buffer.user_buffer import UserBuffer
from .._executor.types import FP8_DTYPES
from .._ops.operands import Input
from .._ops.overlap import check_method
from .._ops.quantized import QuantizedTensor, describe_value, quantize
from .._schedule.memory import BLOCK, scale_shape
from . import functional, peers
from .recipe import DEFAULT_RECIPE, Recipe, check_recipe, new_history

LayerT = TypeVar("LayerT", bound="_Layer")
Device = torch.device | str | int | None

_WEIGHT_SCALINGS = {"tensor": "tensor", "delayed": "tensor", "row": "row", "block": "128x128"}
#: By size in bytes: types that ``Module.to`` leaves alone.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Layer(nn.Module):
    _kind: ClassVar[str]
    #: The dimension of the weight that is sharded.
    _sharded_dim: ClassVar[int]

    weight: nn.Parameter
    bias: nn.Parameter | None
    #: Delayed scaling's amaxes, newest first: a row each for input, weight and output gradient.
    amax_history: torch.Tensor | None
    #: The scales of a weight that is stored in FP8.
    weight_scale: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
        ranks: peers.Peers,
        recipe: Recipe,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.in_features, self.out_features = in_features, out_features
        self.sequence_parallel, self.sequence_dim, self.method = False, 0, "auto"
        self._peers = ranks
        self._weight_scaling = ""
        shape = [out_features, in_features]
        if shape[self._sharded_dim] % ranks.world:
            raise ValueError(
                f"{name}: {('out_features', 'in_features')[self._sharded_dim]} is "
                f"{shape[self._sharded_dim]}; it must be a multiple of the {ranks.world} ranks. "
                "Pad it, or use another number of ranks."
            )
        shape[self._sharded_dim] //= ranks.world
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        if bias:
            self.bias = nn.Parameter(torch.empty(shape[0], device=device, dtype=dtype))
        self.register_buffer("weight_scale", None)
        self.register_buffer("amax_history", None)
        self.recipe = recipe
        self.reset_parameters()

    @property
    def recipe(self) -> Recipe:
        """It may change between steps. A change to delayed scaling starts an empty history."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        check_recipe(type(self).__name__, recipe)
        self._recipe, shape = recipe, (3, recipe.amax_history)
        if recipe.scaling != "delayed" or self._weight_scaling:
            self.amax_history = None
        elif self.amax_history is None or self.amax_history.shape != shape:
            self.amax_history = new_history(recipe, self.weight.device)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws this rank's slice as ``nn.Linear`` draws the full layer, and clears the history.

        Slices differ even if all ranks have one seed. The row layer's bias, which all ranks must
        share, depends on the layer's shape alone, so it agrees even if their seeds do not.
        """
        if self._weight_scaling:
            raise RuntimeError(
                f"{type(self).__name__}: the weight is stored in FP8 and cannot be drawn again. "
                "Build a new layer."
            )
        if self.amax_history is not None:
            self.amax_history.zero_()
        if self.weight.is_meta:
            return
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0.0
        generator = None
        if self._peers.world > 1:
            seed = int(torch.randint(2**62, (), device="cpu")) + self._peers.rank
            generator = torch.Generator(self.weight.device).manual_seed(seed)
        self.weight.uniform_(-bound, bound, generator=generator)
        if generator and self._kind == "row":
            generator.manual_seed(self.in_features * 1_000_003 + self.out_features)
        if self.bias is not None:
            self.bias.uniform_(-bound, bound, generator=generator)

    def forward(self, x: torch.Tensor, token_counts: Sequence[int] | None = None) -> torch.Tensor:
        """``token_counts`` is each rank's size along ``sequence_dim``, if they differ."""
        weight: Input = self.weight
        if self._weight_scaling and self.weight_scale is not None:
            weight = QuantizedTensor(self.weight, self.weight_scale, self._weight_scaling)
        y: torch.Tensor = functional.apply(
            type(self).__name__, self._kind, x, weight, self.bias, self._peers,
            self.sequence_parallel, self.sequence_dim, self._recipe, self.method,
            token_counts=token_counts, history=self._buffers["amax_history"],
            training=self.training,
        )  # fmt: skip
        return y

    @classmethod
    def from_linear(cls: type[LayerT], linear: nn.Linear, **options: Any) -> LayerT:
        """A layer with a copy of this rank's slice of a full layer.

        ``options`` are the constructor's. Device and type are the full layer's by default.
        """
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        layer = cls._like(linear.weight, linear.bias, options)
        layer.weight = _parameter(layer._slice(linear.weight), linear.weight.requires_grad)
        if layer.amax_history is not None:
            layer.amax_history = torch.zeros_like(layer.amax_history, device=linear.weight.device)
        return layer.to(device=device, dtype=dtype).train(linear.training)

    @classmethod
    def from_quantized(
        cls: type[LayerT], weight: QuantizedTensor, bias: torch.Tensor | None = None, **options: Any
    ) -> LayerT:
        """For inference: a layer with a copy of this rank's slice of a full FP8 weight [N, K].

        Inputs are quantised to suit: with 1x128 scales for a block-scaled weight.
        """
        if not isinstance(weight, QuantizedTensor) or weight.data.dim() != 2:
            raise TypeError(
                f"from_quantized: weight is {describe_value(weight)}; it must be a QuantizedTensor "
                "of [N, K], as in QuantizedTensor(data, scale, scaling)."
            )
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        layer = cls._like(weight.data, bias, options)
        scaling, dim = weight.scaling, cls._sharded_dim
        scale = weight.scale.float().reshape(scale_shape(scaling, *weight.data.shape))
        # How many rows, and how many columns, one scale covers; 0 for all of them.
        extent = {"tensor": (0, 0), "row": (1, 0), "1x128": (1, BLOCK)}.get(scaling, (BLOCK, BLOCK))
        size = layer.weight.shape[dim]
        if extent[dim] and layer._peers.world > 1:
            if size % extent[dim]:
                raise ValueError(
                    f"from_quantized: each of the {layer._peers.world} ranks would get {size} "
                    f"{('rows', 'columns')[dim]} of the weight, which cuts a {scaling} block; it "
                    f"must be a multiple of {BLOCK}. Use fewer ranks, or dequantize() the weight "
                    "and use from_linear."
                )
            scale = layer._slice(scale)
        layer._store(QuantizedTensor(layer._slice(weight.data), scale, scaling))
        return layer.to(device=device, dtype=dtype)

    def quantize_weight_(self: LayerT) -> LayerT:
        """For inference: quantises the weight once, by the recipe, and drops the 16-bit copy."""
        if self._weight_scaling:
            return self
        if self.recipe.scaling is None:
            raise ValueError(
                "quantize_weight_: the layer's recipe has scaling=None, so it has no FP8 weight. "
                'Build it with Recipe("tensor"), "row" or "block".'
            )
        self._store(quantize(self.weight.detach(), _WEIGHT_SCALINGS[self.recipe.scaling]))
        return self

    @classmethod
    def _like(
        cls: type[LayerT], weight: torch.Tensor, bias: torch.Tensor | None, options: dict[str, Any]
    ) -> LayerT:
        """A layer of a full weight's shape with its slice of the bias; the rest is on "meta"."""
        rows, cols = weight.shape
        if bias is not None and bias.shape != (rows,):
            raise ValueError(
                f"{cls.__name__}: bias has shape {list(bias.shape)}; give the full [{rows}]."
            )
        layer = cls(cols, rows, False, device="meta", **options)
        if bias is not None:
            mine = bias if cls._kind == "row" else layer._slice(bias)
            layer.bias = _parameter(mine, bias.requires_grad)
        return layer

    def _slice(self, full: torch.Tensor) -> torch.Tensor:
        size = full.shape[self._sharded_dim] // self._peers.world
        return full.narrow(self._sharded_dim, self._peers.rank * size, size)

    def _store(self, weight: QuantizedTensor) -> None:
        self.weight = _parameter(weight.data, requires_grad=False)
        scale = weight.scale.reshape(()) if weight.scaling == "tensor" else weight.scale
        self.weight_scale = scale.detach().clone(memory_format=torch.contiguous_format)
        self._weight_scaling, self.amax_history = weight.scaling, None

    def _apply(self: LayerT, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> LayerT:
        """``.to(dtype)`` and its kin move scales and FP8 weights, but do not cast them."""
        history = self.amax_history
        kept = [history, self.weight_scale, self.weight if self._weight_scaling else None]

        def convert(tensor: torch.Tensor) -> Any:
            if not any(tensor is each for each in kept):
                return fn(tensor)
            moved = fn(tensor.view(_INTEGERS[tensor.element_size()])).view(tensor.dtype)
            return moved.zero_() if tensor is history and tensor.is_meta else moved

        super()._apply(convert, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = state.get(f"{prefix}weight")
        if stored is not None and (stored.dtype in FP8_DTYPES) != bool(self._weight_scaling):
            rest[-1].append(
                f"{prefix}weight is {stored.dtype} in the checkpoint and {self.weight.dtype} in "
                "the layer. Call quantize_weight_() before loading an FP8 checkpoint, and after "
                "loading any other."
            )
            return
        history = state.pop(f"{prefix}amax_history", None)
        if self.amax_history is not None:
            # Optional, and of any length. Without one, the next step measures its scales.
            device = stored.device if stored is not None else self.amax_history.device
            loaded = torch.zeros_like(self.amax_history, device=device)
            if history is not None:
                steps = min(history.shape[1], loaded.shape[1])
                loaded[:, :steps] = history[:, :steps]
            elif stored is None:
                loaded = self.amax_history
            state[f"{prefix}amax_history"] = loaded
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scaling={self.recipe.scaling!r}"
        )


def _parameter(values: torch.Tensor, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format), requires_grad)


class Linear(_Layer):
    """``nn.Linear`` with FP8 GEMMs, whole on this rank."""

    _kind, _sharded_dim = "column", 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        recipe: Recipe = DEFAULT_RECIPE,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, peers.ALONE, recipe)


class _ParallelLayer(_Layer):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        group: object = None,
        sequence_parallel: bool = True,
        sequence_dim: int = 0,
        recipe: Recipe = DEFAULT_RECIPE,
        method: str = "auto",
    ) -> None:
        check_method(type(self).__name__, method)
        ranks = peers.identify(group)
        super().__init__(in_features, out_features, bias, device, dtype, ranks, recipe)
        self.sequence_parallel, self.sequence_dim = sequence_parallel, sequence_dim
        self.method = method
        self._buffer = group if isinstance(group, UserBuffer) else None  # Keeps it alive.

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, rank {self._peers.rank} of {self._peers.world}, "
            f"sequence_parallel={self.sequence_parallel}"
        )


class ColumnParallelLinear(_ParallelLayer):
    """A linear layer whose output features are sharded over the ranks.

    It takes the full ``in_features`` and ``out_features``; ``weight`` and ``bias`` hold this
    rank's rows. ``column_parallel_linear`` describes the options and the input.
    """

    _kind, _sharded_dim = "column", 0


class RowParallelLinear(_ParallelLayer):
    """A linear layer whose input features are sharded over the ranks.

    It takes the full ``in_features`` and ``out_features``; ``weight`` holds this rank's columns,
    and ``bias`` is whole. ``row_parallel_linear`` describes the options and the input.
    """

    _kind, _sharded_dim = "row", 1
