"""The operands of ``gemm`` and of the overlapped operations: their names, checks and views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._errors import AlignmentError
from .._executor.plan import Tensors
from .._executor.types import HALF_DTYPES, TYPES, WIDE_DTYPES
from .._schedule import staging
from .._schedule.builder import Builder
from .._schedule.memory import Operand, View
from .._schedule.steps import Product
from .arguments import Arguments, Result, check_devices
from .quantized import QuantizedTensor, describe_value

Input = QuantizedTensor | torch.Tensor

MAX_WEIGHTS = 16
_PAIRINGS = {"tensor": ("tensor", "row"), "row": ("tensor", "row"), "1x128": ("128x128", "1x128")}


class Names(NamedTuple):
    """What one weight's tensors are called, as regions and in error messages."""

    weight: str
    scale: str
    bias: str
    out: str
    grad: str
    main_grad: str
    bias_grad: str
    #: For an FP8 weight: a static scale of its input, and the padded matrix that it lies in.
    input_scale: str
    padded: str


def _names(pattern: str, index: str = "") -> Names:
    weight, bias = pattern.format("weight"), pattern.format("bias")
    return Names(
        weight=weight,
        scale=f"{weight}_scale",
        bias=bias,
        out=f"out{index}",
        grad=f"grad{index}",
        main_grad=pattern.format("main_grad"),
        bias_grad=f"grad_{bias}",
        input_scale=pattern.format("input_scale"),
        padded=f"padded_{weight}",
    )


#: By the number of weights. Only those of a list are numbered.
NAMES = tuple(
    tuple(_names(f"{{}}[{i}]", f"[{i}]") if count > 1 else _names("{}") for i in range(count))
    for count in range(MAX_WEIGHTS + 1)
)
#: Those of an MLP.
GATE, UP, DOWN = (_names(name + "_{}") for name in ("gate", "up", "down"))


def as_lists(name: str, weight: Any, **others: Any) -> list[list[Any]]:
    """The weights, and each other argument with one entry for each of them."""
    if not isinstance(weight, list | tuple):
        return [[weight], *([value] for value in others.values())]
    if not 0 < len(weight) <= MAX_WEIGHTS:
        raise ValueError(f"{name}: weight lists {len(weight)} tensors; give 1 to {MAX_WEIGHTS}.")
    lists = [list(weight)]
    for argument, value in others.items():
        value = [None] * len(weight) if value is None else value
        if not isinstance(value, list | tuple) or len(value) != len(weight):
            raise ValueError(
                f"{name}: weight lists {len(weight)} tensors, so {argument} must be None or a "
                "list of as many, in which any may be None."
            )
        lists.append(list(value))
    return lists


def add_input(name: str, tensors: Tensors, region: str, scale_region: str, value: object) -> str:
    """Adds a matrix and its scales to ``tensors``, and returns its scaling; "" if it has none."""
    if isinstance(value, QuantizedTensor):
        tensors[region], tensors[scale_region] = value.data, value.scale
        return value.scaling
    if not isinstance(value, torch.Tensor):
        raise TypeError(
            f"{name}: {region} is {describe_value(value)}; it must be a QuantizedTensor or a "
            "bfloat16 or float16 tensor."
        )
    tensors[region] = value
    return ""


def add_product(
    name: str, tensors: Tensors, names: Names, weight: object, bias: object, out: object
) -> str:
    """``add_input`` for a weight, with its bias and its output if they are given."""
    scaling = add_input(name, tensors, names.weight, names.scale, weight)
    if bias is not None:
        if not isinstance(bias, torch.Tensor) or not bias.is_floating_point():
            raise TypeError(
                f"{name}: bias is {describe_value(bias)}; it must be a floating-point tensor."
            )
        tensors[names.bias] = bias
    if out is not None:
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"{name}: out is {describe_value(out)}; it must be a tensor or None.")
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(out)  # Autograd may have saved its old values.
        tensors[names.out] = out
    return scaling


class Factors(NamedTuple):
    """What a call says about its operands beyond their tensors."""

    x_scaling: str
    #: Each weight's, with commas between them.
    weight_scalings: str
    #: The caller's ``out_dtype``, which a given output's type replaces.
    out_dtype: torch.dtype

    def weights(self) -> list[tuple[Names, str]]:
        scalings = self.weight_scalings.split(",")
        return [(NAMES[len(scalings)][index], each) for index, each in enumerate(scalings)]

    def outs(self) -> list[str]:
        return [names.out for names, _ in self.weights()]

    def check_x(self, name: str, tensors: Tensors) -> torch.Size:
        """Returns x's shape."""
        check_devices(name, tensors)
        if not tensors["x"].dim():
            raise ValueError(f"{name}: x has no dimensions; it must be [..., K]. Reshape it.")
        _check_type(name, "x", tensors["x"], self.x_scaling)
        return tensors["x"].shape

    def results(self, name: str, tensors: Tensors, leading: Sequence[int]) -> dict[str, Result]:
        """Checks the weights against x. ``leading`` is the outputs' shape without N."""
        dtype, results = self._result_dtype(name, tensors), {}
        for names, scaling in self.weights():
            weight, bias, out = (
                tensors.get(each) for each in (names.weight, names.bias, names.out)
            )
            assert weight is not None
            _check_pair(name, names.weight, tensors["x"], self.x_scaling, weight, scaling)
            shape = (*leading, weight.shape[0])
            if bias is not None and bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"{name}: {names.bias} has shape {list(bias.shape)}; it must be "
                    f"[{shape[-1]}], one value for each row of {names.weight}."
                )
            if out is None:
                results[names.out] = Result(shape, dtype)
            elif out.shape != shape:
                raise ValueError(
                    f"{name}: {names.out} has shape {list(out.shape)}; it must be {list(shape)}."
                )
        return results

    def _result_dtype(self, name: str, tensors: Tensors) -> torch.dtype:
        outs = [tensors.get(names.out) for names, _ in self.weights()]
        dtypes = [self.out_dtype if out is None else out.dtype for out in outs]
        for dtype in dtypes:
            if self.out_dtype not in (torch.bfloat16, dtype):
                raise ValueError(
                    f"{name}: out is {dtype} but out_dtype is {self.out_dtype}. "
                    "Leave out_dtype out."
                )
            if dtype not in WIDE_DTYPES:
                raise TypeError(f"{name}: the output is {dtype}; use bfloat16, float16 or float32.")
            if dtype != dtypes[0]:
                raise TypeError(f"{name}: the outputs have several types. Give them all one type.")
        return dtypes[0]

    def x(self, arguments: Arguments) -> Operand:
        return _operand(arguments, "x", self.x_scaling)

    def products(self, arguments: Arguments, builder: Builder) -> list[Product]:
        products = []
        for names, scaling in self.weights():
            weight, bias = _operand(arguments, names.weight, scaling), None
            out = _by_rows(arguments.name, arguments.output(names.out))
            arguments.aligned_outputs.append(out)
            if names.bias in arguments:
                bias = staging.for_gemm(
                    builder, arguments.matrix(names.bias), 1, out.cols, out.type
                )
            products.append(Product(weight, bias, out))
        return products

    def describe(self, name: str, tensors: Tensors, x_shape: str) -> str:
        def kind(dtype: torch.dtype, scaling: str = "") -> str:
            return f"{TYPES[dtype].name.lower()} {scaling}".rstrip()

        weights = ", ".join(
            f"weight {list(tensors[names.weight].shape)} {kind(tensors[names.weight].dtype, each)}"
            + " with bias" * (names.bias in tensors)
            for names, each in self.weights()
        )
        x = f"x {x_shape} {kind(tensors['x'].dtype, self.x_scaling)}"
        return f"{x}, {weights}, out {kind(self._result_dtype(name, tensors))}"


def _operand(arguments: Arguments, region: str, scaling: str) -> Operand:
    data = arguments.matrix(region)
    if data.col_stride == 1 and data.row_stride < data.cols:  # Rows that repeat, or overlap.
        arguments.matrix(region, dense=True)
    operand = arguments.operand(region, scaling)
    arguments.aligned_inputs.append(_by_rows(arguments.name, operand.data))
    return operand


def _by_rows(name: str, view: View) -> View:
    if view.col_stride != 1:
        raise AlignmentError(
            f"{name}: {view.region}'s last dimension has stride {view.col_stride}; the GEMM needs "
            f"1. Pass {view.region} as a contiguous tensor, or use the layers, which copy for you."
        )
    return view


def _check_type(name: str, region: str, data: torch.Tensor, scaling: str) -> None:
    if not scaling and data.dtype not in HALF_DTYPES:
        raise TypeError(
            f"{name}: {region} is a plain tensor of {data.dtype}; it must be bfloat16 or float16, "
            "or a QuantizedTensor. Use fp8overlap.quantize, or wrap FP8 data with its scale."
        )


def _check_pair(
    name: str, region: str, x: torch.Tensor, x_scaling: str, weight: torch.Tensor, scaling: str
) -> None:
    if weight.dim() != 2:
        raise ValueError(
            f"{name}: weight has shape {list(weight.shape)}; it must be [N, K], as in F.linear."
        )
    _check_type(name, region, weight, scaling)
    if bool(x_scaling) != bool(scaling):
        plain = region if x_scaling else "x"
        raise TypeError(
            f"{name}: {plain} is a plain tensor and the other operand is quantised; nothing is "
            f"quantised implicitly. Pass fp8overlap.quantize({plain})."
        )
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"{name}: x has {x.shape[-1]} features and {region} has shape {list(weight.shape)}; "
            f"it must be [N, {x.shape[-1]}], as in F.linear."
        )
    if not x_scaling:
        if x.dtype != weight.dtype:
            raise TypeError(
                f"{name}: x is {x.dtype} and {region} is {weight.dtype}. Cast them to one type."
            )
    elif scaling not in _PAIRINGS.get(x_scaling, ()):
        raise ValueError(
            f"{name}: x has {x_scaling!r} scales and {region} {scaling!r}, which do not pair. "
            'Use "tensor" or "row" for both, or "1x128" for x with "128x128" or "1x128".'
        )
    elif x.dtype == weight.dtype == torch.float8_e5m2:
        raise TypeError(
            f"{name}: x and {region} are both float8_e5m2, which cuBLASLt does not multiply. "
            "Quantise one of them to float8_e4m3fn."
        )
