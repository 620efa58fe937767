"""``Linear``, ``ColumnParallelLinear`` and ``RowParallelLinear``."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from .._ops.overlap import check_method
from .._ops.quantized import QuantizedTensor, describe_value, why_not_input_scale
from .._schedule.memory import BLOCK, scale_shape
from .._torch import local_of
from . import dtensors, norms, peers, replicas
from .norms import NormModule
from .own_layer import OwnLayer
from .recipe import DEFAULT_RECIPE, Recipe
from .run import Site, run_block
from .sharded import SCALE_EXTENTS, Fp8Format
from .state import LayerState

LayerT = TypeVar("LayerT", bound="Layer")
Device = torch.device | str | int | None

#: By the kind of layer, the dimension along which each parameter is sharded.
SHARDED_DIMS = {"column": {"weight": 0, "bias": 0}, "row": {"weight": 1}}


class Layer(LayerState, OwnLayer):
    """What the three classes share."""

    #: "column" or "row".
    _kind: ClassVar[str] = "column"

    #: Is applied to the input.
    norm: NormModule | None
    #: The scales of a weight that is stored in FP8, and the input's static scale.
    weight_scale: torch.Tensor | None
    input_scale: torch.Tensor | None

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
        dtensor: bool = True,
    ) -> None:
        super().__init__()
        name, dims = type(self).__name__, SHARDED_DIMS[self._kind]
        check_method(name, method)
        self.in_features, self.out_features, self.method = in_features, out_features, method
        self.sequence_parallel, self.sequence_dim = sequence_parallel, sequence_dim
        self._join(group, dims, self._kind, in_features, out_features)
        shape, dim, world = [out_features, in_features], dims["weight"], self.ranks.world
        if shape[dim] % world:
            raise ValueError(
                f"{name}: {('out_features', 'in_features')[dim]} is {shape[dim]}; it must be a "
                f"multiple of the {world} ranks. Pad it, or use another number of ranks."
            )
        shape[dim] //= world
        mesh = dtensors.mesh_of(group) if dtensor and world > 1 else None
        self._hold("weight", torch.empty(shape, device=device, dtype=dtype), mesh)
        self.register_parameter("bias", None)
        if bias:
            self._hold("bias", torch.empty(shape[0], device=device, dtype=dtype), mesh)
        # In this order: torch.export fails on a buffer that follows two which are None.
        self.recipe, self.norm = recipe, None
        for buffer in ("weight_scale", "input_scale"):
            self.register_buffer(buffer, None)
        self.reset_parameters()
        self.norm = self._adopt_norm(name, norm, device, dtype)

    def _has_whole_shape(self) -> bool:
        return self.weight.shape == (self.out_features, self.in_features)

    def _adopt_norm(
        self, name: str, norm: NormModule | None, device: Device, dtype: torch.dtype | None
    ) -> NormModule | None:
        """Checks a norm for this layer's input, moves it, and gives all ranks rank 0's values."""
        if norm is None:
            return None
        self._check_takes_norm()
        norms.add_norm(name, {}, norm, self.ranks).check(name, {}, self.in_features)
        if device is not None and any(each.is_meta for each in norm.parameters()):
            norm.to_empty(device=device).reset_parameters()
        norm.to(device=device, dtype=dtype)
        if (mesh := getattr(self.weight, "device_mesh", None)) is not None:
            replicas.replicate_on(norm, mesh, sum_grads=self.sequence_parallel)
        else:
            for parameter in norm.parameters():
                peers.broadcast(local_of(parameter), self.ranks)
        return norm

    def _check_takes_norm(self) -> None:
        if self._kind == "row":
            raise TypeError(
                f"{type(self).__name__}: a row layer takes no norm, since it has only this rank's "
                "features. Give it to the column layer."
            )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws this rank's slice as ``nn.Linear`` draws the full layer, and clears the history.

        Slices differ even if all ranks have one seed. What all ranks must share, such as the row
        layer's bias, depends on the layer's shape alone, so it agrees even if their seeds do not.
        """
        generator = self._draw(self.weight, self.in_features)
        self._clear_history()
        if self.norm is not None:
            self.norm.reset_parameters()
        if self.bias is not None:
            if generator and self._kind == "row":
                index = dtensors.shard_index(self.bias)
                generator.manual_seed(self.in_features * 1_000_003 + self.out_features + index)
            self._draw(self.bias, self.in_features, generator)
        replicas.synchronize_own(self)

    def forward(self, x: torch.Tensor, token_counts: Sequence[int] | None = None) -> torch.Tensor:
        """``token_counts`` is each rank's size along ``sequence_dim``, if they differ."""
        if self._is_doubtful:
            self._check_ranks()
        if (norm := self.norm) is not None:
            self._check_takes_norm()
        name, is_sharded, dim = type(self).__name__, self.sequence_parallel, self.sequence_dim
        site = Site(name, self.ranks, is_sharded, dim, self.method, token_counts, self._serial)
        return run_block(site, self._kind, x, (self._operand(),), norm)[0]

    @classmethod
    def from_linear(cls: type[LayerT], linear: nn.Linear, **options: Any) -> LayerT:
        """A layer with a copy of this rank's slice of rank 0's full layer. All ranks call it.

        ``options`` are the constructor's; a ``norm`` is copied too. Device and type are the full
        layer's by default.
        """
        device, dtype = options.pop("device", None), options.pop("dtype", None)
        layer = cls._like(linear.weight, linear.bias, options)
        layer._take("weight", linear.weight)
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
        """For inference: a layer with a copy of this rank's slice of rank 0's FP8 weight [N, K].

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
        data, scaling = weight.data, weight.scaling
        if scaling in ("tensor", "row"):
            options.setdefault("recipe", Recipe("row" if input_scale is None else "tensor"))
        elif input_scale is not None:
            raise ValueError(
                f"from_quantized: input_scale is one scale for the whole input, which does not "
                f"pair with the weight's {scaling!r} scales. Leave it out, and the input gets "
                "1x128 scales."
            )
        layer = cls._like(data, bias, options)
        dim, world = layer._sharded_dims["weight"], layer.ranks.world
        extent, size = SCALE_EXTENTS[scaling][dim], data.shape[dim] // world
        if extent and world > 1 and size % extent:
            raise ValueError(
                f"from_quantized: each of the {world} ranks would get {size} "
                f"{('rows', 'columns')[dim]} of the weight, which cuts a {scaling} block; it must "
                f"be a multiple of {BLOCK}. Use fewer ranks, or dequantize() the weight and use "
                "from_linear."
            )
        scale = layer._of_rank_0(weight.scale.float().reshape(scale_shape(scaling, *data.shape)))
        scale = layer._slice("weight", scale) if extent else scale
        layer._store_fp8("weight", layer._slice("weight", layer._of_rank_0(data)), scale, scaling)
        if input_scale is not None:
            layer.input_scale = layer._of_rank_0(_as_input_scale(input_scale, data.device))
            layer._declare_fp8("weight", Fp8Format(scaling, "weight_scale", "input_scale"))
        layer.recipe = layer.recipe  # This checks that it suits the FP8 weight.
        return layer.to(device=device, dtype=dtype)

    @classmethod
    def _like(
        cls: type[LayerT], weight: torch.Tensor, bias: torch.Tensor | None, options: dict[str, Any]
    ) -> LayerT:
        """A layer of a full weight's shape with its bias and norm; the weight is on "meta"."""
        rows, cols = weight.shape
        if bias is not None and bias.shape != (rows,):
            raise ValueError(
                f"{cls.__name__}: bias has shape {list(bias.shape)}; give the full [{rows}]."
            )
        norm = copy.deepcopy(options.pop("norm", None))
        layer = cls(cols, rows, False, device="meta", **options)
        layer.norm = layer._adopt_norm(cls.__name__, norm, None, None)
        if bias is not None:
            layer._take("bias", bias)
        return layer

    def _take(self, name: str, whole: torch.Tensor) -> None:
        mesh = getattr(self.weight, "device_mesh", None)
        self._hold(name, self._slice(name, self._of_rank_0(whole)), mesh, whole.requires_grad)

    def extra_repr(self) -> str:
        text = (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scaling={self.recipe.scaling!r}"
        )
        return text if isinstance(self, Linear) else f"{text}, {self._describe_place()}"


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


class Linear(Layer):
    """``nn.Linear`` with FP8 GEMMs, whole on this rank. ``norm`` is as for a column layer."""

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
        options: dict[str, Any] = {"recipe": recipe, "device": device, "dtype": dtype, "norm": norm}
        super().__init__(
            in_features, out_features, bias, group=peers.ALONE, sequence_parallel=False, **options
        )


class ColumnParallelLinear(Layer):
    """A linear layer whose output features are sharded over the ranks.

    It takes the full ``in_features`` and ``out_features``. On several ranks ``weight`` and ``bias``
    are DTensors of the full shape, with ``Shard(0)``. With ``dtensor=False``, or without a process
    group, they are this rank's rows as plain tensors. ``column_parallel_linear`` describes the
    other options and the input.
    """


class RowParallelLinear(Layer):
    """A linear layer whose input features are sharded over the ranks.

    It takes the full ``in_features`` and ``out_features``. On several ranks ``weight`` is a DTensor
    with ``Shard(1)``, and ``bias`` a replicated one; ``dtensor`` is as for the column layer.
    ``row_parallel_linear`` describes the other options and the input.
    """

    _kind = "row"
