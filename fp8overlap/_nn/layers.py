"""``Linear``, ``ColumnParallelLinear`` and ``RowParallelLinear``."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from .._buffer.user_buffer import UserBuffer
from .._ops.operands import Input
from .._ops.overlap import check_method
from .._ops.quantized import QuantizedTensor, describe_value, quantize
from .._schedule.memory import BLOCK, scale_shape
from . import functional, membership, norms, peers
from .norms import NormModule
from .recipe import DEFAULT_RECIPE, Recipe
from .serial import Serial
from .state import SCALE_EXTENTS, LayerState, why_not_input_scale

LayerT = TypeVar("LayerT", bound="_Layer")
Device = torch.device | str | int | None

_WEIGHT_SCALINGS = {"tensor": "tensor", "delayed": "tensor", "row": "row", "block": "128x128"}


class Projection(NamedTuple):
    """A layer's part in one call."""

    weight: Input
    bias: torch.Tensor | None
    recipe: Recipe
    history: torch.Tensor | None
    #: Whether a pass that backward can follow takes its scales from that history.
    training: bool
    stored: functional.Stored | None = None


def adopt_norm(
    name: str, norm: NormModule | None, features: int, device: Device, dtype: torch.dtype | None
) -> NormModule | None:
    """Checks a norm, and moves it to the device and the type that are named."""
    if norm is None:
        return None
    norms.add_norm(name, {}, norm, False).check(name, {}, features)
    if device is not None and any(each.is_meta for each in norm.parameters()):
        norm.to_empty(device=device).reset_parameters()
    return norm.to(device=device, dtype=dtype)


class _Layer(LayerState):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        device: Device,
        dtype: torch.dtype | None,
        ranks: peers.Peers,
        recipe: Recipe,
        norm: NormModule | None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        self.in_features, self.out_features = in_features, out_features
        self.sequence_parallel, self.sequence_dim, self.method = False, 0, "auto"
        self._peers, self._members = ranks, membership.global_ranks(ranks)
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
        # In this order: torch.export fails on a buffer that follows two which are None.
        for buffer in ("amax_history", "weight_scale", "input_scale"):
            self.register_buffer(buffer, None)
        self.recipe, self.norm = recipe, None
        self.reset_parameters()
        self.norm = self._adopt(norm, device, dtype)

    def _adopt(
        self, norm: NormModule | None, device: Device = None, dtype: torch.dtype | None = None
    ) -> NormModule | None:
        if norm is not None:
            self._check_takes_norm()
        return adopt_norm(type(self).__name__, norm, self.in_features, device, dtype)

    def _check_takes_norm(self) -> None:
        if self._kind == "row":
            raise TypeError(
                f"{type(self).__name__}: a row layer takes no norm, since it has only this rank's "
                "features. Give it to the column layer."
            )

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
        if self.norm is not None:
            self.norm.reset_parameters()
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
        weight, bias, recipe, history, training, stored = self._projection()
        if (norm := self.norm) is not None:
            self._check_takes_norm()
        y: torch.Tensor = functional.apply(
            type(self).__name__, self._kind, x, weight, bias, self._peers,
            self.sequence_parallel, self.sequence_dim, recipe, self.method,
            token_counts=token_counts, history=history, training=training, serial=self._serial,
            norm=norm, stored=stored,
        )  # fmt: skip
        return y

    def _projection(self) -> tuple[Any, ...]:
        """The fields of a ``Projection``, which would take longer to build than to read."""
        if self._misplaced:
            self._check_place()
        # Module.__getattr__ is slow, but FSDP and parametrisations take tensors out of the table.
        own: dict[str, Any] = self._parameters
        weight = own["weight"] if "weight" in own else self.weight  # noqa: SIM401
        bias = own["bias"] if "bias" in own else self.bias  # noqa: SIM401
        buffers, stored = self._buffers, None
        history = buffers["amax_history"]
        training = history is None or (self.training and self._has_trained_weight())
        if self._weight_scaling and (scale := buffers["weight_scale"]) is not None:
            if buffers["input_scale"] is not None or self._padded_weight is not None:
                stored = functional.Stored(buffers["input_scale"], self._padded_weight)
            try:
                weight = QuantizedTensor(weight, scale, self._weight_scaling)
            except (TypeError, ValueError) as error:
                raise type(error)(
                    f"{type(self).__name__}: the layer was quantised, but its weight is now "
                    f"{weight.dtype} {list(weight.shape)} on {weight.device}, and "
                    f"weight_scale {list(scale.shape)} on {scale.device}. "
                    "Assign an FP8 weight with its scales, and keep both out of FSDP's casts; "
                    "for any other weight, build a new layer."
                ) from error
        return weight, bias, self._recipe, history, training, stored

    def _has_trained_weight(self) -> bool:
        """A computed weight does not tell under ``no_grad``, so this asks what it is made of."""
        weight = self._parameters.get("weight")
        sources = [self.weight, *self.parameters()] if weight is None else [weight]
        return any(each.requires_grad for each in sources)

    @classmethod
    def from_linear(cls: type[LayerT], linear: nn.Linear, **options: Any) -> LayerT:
        """A layer with a copy of this rank's slice of a full layer.

        ``options`` are the constructor's; a ``norm`` is copied too. Device and type are the full
        layer's by default.
        """
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        layer = cls._like(linear.weight, linear.bias, options)
        layer.weight = _parameter(layer._slice(linear.weight), linear.weight.requires_grad)
        return layer.to(device=device, dtype=dtype).train(linear.training)

    @classmethod
    def from_quantized(
        cls: type[LayerT],
        weight: QuantizedTensor,
        bias: torch.Tensor | None = None,
        *,
        input_scale: torch.Tensor | float | None = None,
        **options: Any,
    ) -> LayerT:
        """For inference: a layer with a copy of this rank's slice of a full FP8 weight [N, K].

        Inputs get 1x128 scales for a block-scaled weight. For any other they get one scale a
        token, so that no token affects another, unless ``recipe`` says otherwise.

        ``input_scale`` is one static scale for all inputs, which are then not measured: value =
        FP8 data * scale. Finite values beyond 448 times it saturate. The weight must have tensor
        or row scales.
        """
        if not isinstance(weight, QuantizedTensor) or weight.data.dim() != 2:
            raise TypeError(
                f"from_quantized: weight is {describe_value(weight)}; it must be a QuantizedTensor "
                "of [N, K], as in QuantizedTensor(data, scale, scaling)."
            )
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        if weight.scaling in ("tensor", "row"):
            options.setdefault("recipe", Recipe("row" if input_scale is None else "tensor"))
        elif input_scale is not None:
            raise ValueError(
                f"from_quantized: input_scale is one scale for the whole input, which does not "
                f"pair with the weight's {weight.scaling!r} scales. Leave it out, and the input "
                "gets 1x128 scales."
            )
        layer = cls._like(weight.data, bias, options)
        scaling, dim = weight.scaling, cls._sharded_dim
        scale = weight.scale.float().reshape(scale_shape(scaling, *weight.data.shape))
        extent, size = SCALE_EXTENTS[scaling][dim], layer.weight.shape[dim]
        if extent and layer._peers.world > 1:
            if size % extent:
                raise ValueError(
                    f"from_quantized: each of the {layer._peers.world} ranks would get {size} "
                    f"{('rows', 'columns')[dim]} of the weight, which cuts a {scaling} block; it "
                    f"must be a multiple of {BLOCK}. Use fewer ranks, or dequantize() the weight "
                    "and use from_linear."
                )
            scale = layer._slice(scale)
        layer._store(QuantizedTensor(layer._slice(weight.data), scale, scaling))
        if input_scale is not None:
            layer.input_scale = _as_input_scale(input_scale, weight.data.device)
            layer._check_suits_input_scale(layer.recipe)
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
        weight, scaling = self.weight.detach(), _WEIGHT_SCALINGS[self.recipe.scaling]
        if weight.is_meta:  # Only the shapes and types, for a checkpoint to fill.
            scale = weight.new_empty(scale_shape(scaling, *weight.shape), dtype=torch.float32)
            self._store(QuantizedTensor(weight.to(torch.float8_e4m3fn), scale, scaling))
        else:
            self._store(quantize(weight, scaling))
        return self

    @classmethod
    def _like(
        cls: type[LayerT], weight: torch.Tensor, bias: torch.Tensor | None, options: dict[str, Any]
    ) -> LayerT:
        """A layer of a full weight's shape with its bias and norm; the rest is on "meta"."""
        rows, cols = weight.shape
        if bias is not None and bias.shape != (rows,):
            raise ValueError(
                f"{cls.__name__}: bias has shape {list(bias.shape)}; give the full [{rows}]."
            )
        norm = copy.deepcopy(options.pop("norm", None))
        layer = cls(cols, rows, False, device="meta", **options)
        layer.norm = layer._adopt(norm)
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
        self._pad_weight()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scaling={self.recipe.scaling!r}"
        )


def _as_input_scale(value: object, device: torch.device) -> torch.Tensor:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = torch.tensor(value, dtype=torch.float32, device="cpu")
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        raise TypeError(
            f"from_quantized: input_scale is {describe_value(value)}; it must be a number or a "
            "floating-point tensor of one element."
        )
    if problem := why_not_input_scale(value):
        raise ValueError(f"from_quantized: {problem}")
    if value.is_meta and device.type != "meta":
        raise ValueError(
            f"from_quantized: input_scale is on meta and the weight on {device}. Give its value."
        )
    return value.detach().reshape(()).to(device, torch.float32, copy=True)


def _parameter(values: torch.Tensor, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(values.detach().clone(memory_format=torch.contiguous_format), requires_grad)


class Linear(_Layer):
    """``nn.Linear`` with FP8 GEMMs, whole on this rank. ``norm`` is as for a column layer."""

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
        norm: NormModule | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype, peers.ALONE, recipe, norm)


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
        norm: NormModule | None = None,
    ) -> None:
        check_method(type(self).__name__, method)
        ranks = peers.identify(group)
        super().__init__(in_features, out_features, bias, device, dtype, ranks, recipe, norm)
        self.sequence_parallel, self.sequence_dim = sequence_parallel, sequence_dim
        self.method = method
        self._serial = Serial(ranks.name, self._kind, in_features, out_features)
        if isinstance(group, UserBuffer):
            self._buffer = membership.HeldBuffer(type(self).__name__, group)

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
