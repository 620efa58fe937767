"""``QuantizedTensor`` and ``quantize``."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch

from .._executor.cpu_memory import spread_scales
from .._executor.plan import Tensors
from .._executor.types import FP8_DTYPES, WIDE_DTYPES
from .._schedule import operations
from .._schedule.memory import Operand, scale_shape
from .._schedule.steps import Schedule
from .arguments import Arguments, Result
from .operators import Operator

SCALINGS = ("tensor", "row", "1x128", "128x128")


@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """FP8 data and its scales: value = data * scale. Wraps its arguments without a copy.

    Args:
        data: [..., K] in ``float8_e4m3fn`` or ``float8_e5m2``. Its leading dimensions are R rows.
        scale: any floating-point type and strides. For "tensor" [] or [1]; for "row" [R, 1]; for
            "1x128" [R, ceil(K/128)]; for "128x128" [ceil(R/128), ceil(K/128)]. The data's leading
            dimensions may stand in place of R. Data of [experts, N, K] may instead have the scales
            of each expert's matrix, stacked: [experts] or [experts, 1, 1] for "tensor", and
            [experts, ceil(N/128), ceil(K/128)] for "128x128".
        scaling: one of those four.
    """

    data: torch.Tensor
    scale: torch.Tensor
    scaling: str = "tensor"

    def __post_init__(self) -> None:
        data = self.data
        if not isinstance(data, torch.Tensor) or data.dtype not in FP8_DTYPES:
            raise TypeError(
                f"QuantizedTensor: data is {describe_value(data)}; it must be a tensor of "
                "float8_e4m3fn or float8_e5m2. Use fp8overlap.quantize to make one."
            )
        check_scale("QuantizedTensor", data, self.scale, self.scaling)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, in the data's shape."""
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        if _is_stacked(self.data, self.scale, self.scaling):
            grids = self.scale.to(wide).reshape(_stacked_shape(self.data, self.scaling))
            scales = spread_scales(grids, self.scaling, *self.data.shape[1:])
            return (self.data.to(wide) * scales).to(dtype)
        rows, cols = matrix_shape(self.data.shape)
        grid = self.scale.to(wide).reshape(scale_shape(self.scaling, rows, cols))
        values = self.data.to(wide).reshape(rows, cols) * spread_scales(
            grid, self.scaling, rows, cols
        )
        return values.to(dtype).reshape(self.data.shape)


def describe_value(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of {str(value.dtype).removeprefix('torch.')}"
    return f"a {type(value).__name__}"


def matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _stacked_shape(data: torch.Tensor, scaling: str) -> tuple[int, ...]:
    return (data.shape[0], *scale_shape(scaling, *data.shape[1:]))


def _is_stacked(data: torch.Tensor, scale: torch.Tensor, scaling: str) -> bool:
    """Whether each matrix of [experts, N, K] has scales of its own."""
    if data.dim() != 3:
        return False
    is_flat = scaling == "tensor" and scale.shape == data.shape[:1]
    return is_flat or scale.shape == _stacked_shape(data, scaling)


def _check_scaling(name: str, data: torch.Tensor, scaling: str) -> None:
    if scaling not in SCALINGS:
        raise ValueError(f"{name}: scaling is {scaling!r}; use one of {SCALINGS}.")
    if data.dim() == 0:
        raise ValueError(f"{name}: the tensor has no dimensions; it must be [..., K]. Reshape it.")


def check_scale(name: str, data: torch.Tensor, scale: object, scaling: str) -> None:
    _check_scaling(name, data, scaling)
    if not isinstance(scale, torch.Tensor) or not scale.is_floating_point():
        raise TypeError(
            f"{name}: scale is {describe_value(scale)}; it must be a floating-point tensor."
        )
    if scale.device != data.device:
        raise ValueError(
            f"{name}: scale is on {scale.device} and the data on {data.device}. "
            "Move both to one device."
        )
    grid = scale_shape(scaling, *matrix_shape(data.shape))
    if scaling == "tensor":
        fits = scale.numel() == 1
    else:
        unflattened = scaling != "128x128" and scale.shape == (*data.shape[:-1], grid[1])
        fits = scale.shape == grid or unflattened
    if not (fits or _is_stacked(data, scale, scaling)):
        wanted = "[] or [1]" if scaling == "tensor" else list(grid)
        raise ValueError(
            f"{name}: scale has shape {list(scale.shape)}; {scaling!r} scaling of data "
            f"{list(data.shape)} needs {wanted}. Reshape it, or name the scaling that it is for."
        )


def why_not_input_scale(scale: torch.Tensor) -> str:
    """What keeps a tensor from being an input's static scale; empty if nothing does."""
    if scale.numel() != 1:
        return (
            f"input_scale has shape {list(scale.shape)}; it must have one element. For weights "
            "that were joined, give the largest of their input scales."
        )
    if not scale.is_meta and not torch.finfo(torch.float32).tiny <= scale.float().item() < math.inf:
        return f"input_scale is {scale.item()}; it must be positive and finite, as is its inverse."
    return ""


class _Quantize(NamedTuple):
    scaling: str
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return "quantize"

    def results(self, tensors: Tensors) -> dict[str, Result]:
        x = tensors["x"]
        results = {"data": Result(tuple(x.shape), self.dtype)}
        if "scale" not in tensors:
            results["scale"] = _scales_of(x, self.scaling)
        return results

    def plan(self, arguments: Arguments) -> Schedule:
        builder, data = arguments.builder(num_gemm_streams=0), arguments.output("data")
        result = Operand(data, arguments.scales("scale", self.scaling, data))
        operations.quantize(builder, arguments.matrix("x"), result, "scale" in arguments.tensors)
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return f"x {list(tensors['x'].shape)}, {self.scaling}"


_operator = Operator("quantize", _Quantize)


def _scales_of(x: torch.Tensor, scaling: str) -> Result:
    shape = () if scaling == "tensor" else scale_shape(scaling, *matrix_shape(x.shape))
    return Result(shape, torch.float32, by_column=scaling == "1x128")  # As cuBLASLt reads them.


def quantize(
    x: torch.Tensor,
    scaling: str = "tensor",
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: torch.Tensor | float | None = None,
) -> QuantizedTensor:
    """Casts ``x`` [..., K] to FP8. Not differentiable.

    Each scale maps the largest magnitude that it covers to the largest value of ``dtype``. A NaN
    or an infinity makes that scale NaN.

    Args:
        x: a floating-point tensor with any strides.
        scaling: "tensor", "row", "1x128" or "128x128".
        dtype: ``float8_e4m3fn`` or ``float8_e5m2``.
        scale: static scales in place of the measured ones. Finite values beyond their range
            saturate; infinities become NaN.
    """
    if not isinstance(x, torch.Tensor) or x.dtype not in (*WIDE_DTYPES, torch.float64):
        raise TypeError(
            f"quantize: x is {describe_value(x)}; it must be a tensor of bfloat16, float16, "
            "float32 or float64."
        )
    if dtype not in FP8_DTYPES:
        raise TypeError(
            f"quantize: dtype is {dtype}; use torch.float8_e4m3fn or torch.float8_e5m2."
        )
    _check_scaling("quantize", x, scaling)
    tensors = {"x": x}
    if isinstance(scale, int | float):
        if not 0 < scale < math.inf:
            raise ValueError(f"quantize: scale is {scale}; it must be positive and finite.")
        tensors["scale"] = _scales_of(x, scaling).like(x).fill_(scale)
    elif scale is not None:
        check_scale("quantize", x, scale, scaling)
        tensors["scale"] = scale
    given = tensors.get("scale")
    _operator.run(_Quantize(scaling, dtype), tensors)
    return QuantizedTensor(tensors["data"], tensors["scale"] if given is None else given, scaling)
