"""``gemm``."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._schedule.steps import MAIN, Schedule
from .arguments import Arguments, Result
from .operands import NAMES, Factors, Input, add_input, add_product
from .operators import Operator


class _Gemm(NamedTuple):
    factors: Factors
    accumulate: bool
    fast_accum: bool

    @property
    def name(self) -> str:
        return "gemm"

    def results(self, tensors: Tensors) -> dict[str, Result]:
        if self.accumulate and "out" not in tensors:
            raise ValueError("gemm: accumulate=True adds to `out`, and out is None. Pass out.")
        shape = self.factors.check_x(self.name, tensors)
        return self.factors.results(self.name, tensors, shape[:-1])

    def plan(self, arguments: Arguments) -> Schedule:
        builder = arguments.builder(num_gemm_streams=1)
        x, (product,) = self.factors.x(arguments), self.factors.products(arguments, builder)
        builder.gemm(MAIN, x, product, self.fast_accum, accumulate=self.accumulate)
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return self.factors.describe(self.name, tensors, str(list(tensors["x"].shape)))


_operator = Operator("gemm", _Gemm, writes=lambda call: call.factors.outs())


def gemm(
    x: Input,
    weight: Input,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    accumulate: bool = False,
    fast_accum: bool = False,
) -> torch.Tensor:
    """``x @ weight.T + bias``, as in ``F.linear``. Not differentiable.

    Args:
        x: [..., K]. Both operands are ``QuantizedTensor``s, or both bfloat16 or float16 tensors.
        weight: [N, K].
        bias: [N], of any floating-point type.
        out: [..., N], to write into. Its type then replaces the default ``out_dtype``.
        out_dtype: bfloat16, float16 or float32.
        accumulate: add to ``out`` instead of overwriting it.
        fast_accum: let Hopper and Ada keep FP8 sums in less than FP32. Block scales ignore it.

    Raises:
        AlignmentError: a pointer or a row is not a multiple of 16 bytes. Nothing was queued.
    """
    tensors: Tensors = {}
    x_scaling = add_input("gemm", tensors, "x", "x_scale", x)
    scaling = add_product("gemm", tensors, NAMES[1][0], weight, bias, out)
    call = _Gemm(Factors(x_scaling, scaling, out_dtype), bool(accumulate), bool(fast_accum))
    _operator.run(call, tensors)
    return tensors["out"]
