"""``gemm_reduce_scatter`` and ``gemm_all_reduce``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._buffer.user_buffer import UserBuffer
from .._executor.plan import Tensors
from .._schedule import all_reduce, operations
from .._schedule.steps import Schedule
from .._schedule.topology import Options
from . import overlap
from .arguments import Arguments, Result
from .operands import NAMES, Factors, Input, add_input, add_product
from .operators import Operator
from .tokens import Tokens

_SCATTER, _ALL_REDUCE = "gemm_reduce_scatter", "gemm_all_reduce"


class _GemmReduceScatter(NamedTuple):
    factors: Factors
    tokens: Tokens
    options: Options

    @property
    def name(self) -> str:
        return _SCATTER

    def results(self, tensors: Tensors) -> dict[str, Result]:
        own = self.tokens.scattered(_SCATTER, self.factors.check_x(_SCATTER, tensors))
        return self.factors.results(_SCATTER, tensors, own[:-1])

    def plan(self, arguments: Arguments) -> Schedule:
        builder = arguments.builder(num_gemm_streams=2, one_collective=True)
        shards = self.tokens.shards(arguments.tensors["x"].shape)
        # Rows that have to be reordered are copied anyway, so they may have any layout.
        scaling = self.factors.x_scaling
        x = arguments.operand("x", scaling) if shards.interleaves else self.factors.x(arguments)
        (product,) = self.factors.products(arguments, builder)
        operations.gemm_reduce_scatter(builder, shards, x, product, self.options)
        return builder.finish([product.out])

    def describe(self, tensors: Tensors) -> str:
        return overlap.describe(_SCATTER, self.factors, self.tokens, self.options, tensors)


class _GemmAllReduce(NamedTuple):
    factors: Factors
    options: Options

    @property
    def name(self) -> str:
        return _ALL_REDUCE

    def results(self, tensors: Tensors) -> dict[str, Result]:
        shape = self.factors.check_x(_ALL_REDUCE, tensors)
        return self.factors.results(_ALL_REDUCE, tensors, shape[:-1])

    def plan(self, arguments: Arguments) -> Schedule:
        builder = arguments.builder(num_gemm_streams=2, one_collective=True)
        x, (product,) = self.factors.x(arguments), self.factors.products(arguments, builder)
        all_reduce.gemm_all_reduce(builder, x, product, self.options)
        return builder.finish([product.out])

    def describe(self, tensors: Tensors) -> str:
        return overlap.describe(_ALL_REDUCE, self.factors, None, self.options, tensors)


_scatter = Operator(_SCATTER, _GemmReduceScatter, writes=lambda call: call.factors.outs())
_all_reduce = Operator(_ALL_REDUCE, _GemmAllReduce, writes=lambda call: call.factors.outs())


def gemm_reduce_scatter(
    x: Input,
    weight: Input,
    buffer: UserBuffer,
    *,
    dim: int = 0,
    method: str = "auto",
    wire_dtype: torch.dtype | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    token_counts: Sequence[int] | None = None,
) -> torch.Tensor:
    """Sums ``x @ weight.T`` over the ranks, and returns this rank's slice along ``dim``.

    Args:
        x: [..., K], this rank's features of all tokens.
        weight: [N, K], this rank's features.
        buffer: names the ranks.
        dim: the dimension to scatter; not the last.
        method: "fused", "split", "sequential", or "auto" for the fastest.
        wire_dtype: ``torch.float8_e4m3fn`` sends partial sums in FP8 with 1x128 scales: half the
            bytes, at a relative error of up to 0.03. By default they have the output's type.
        bias: [N], added once.
        out, out_dtype, fast_accum: as for ``gemm``.
        token_counts: how much of ``dim`` each rank gets. By default the ranks must divide it.
    """
    overlap.check_buffer(_SCATTER, buffer)
    try:
        overlap.check_wire_dtype(_SCATTER, wire_dtype)
        tensors, factors = _operands(_SCATTER, x, weight, method, bias, out, out_dtype)
        tokens = overlap.tokens_of(_SCATTER, buffer, dim, token_counts)
    except (TypeError, ValueError) as error:
        buffer._refuse(_SCATTER, error)
        raise
    options = Options(method, bool(fast_accum), wire_dtype is not None)
    _scatter.run(_GemmReduceScatter(factors, tokens, options), tensors, buffer._name)
    return tensors["out"]


def gemm_all_reduce(
    x: Input,
    weight: Input,
    buffer: UserBuffer,
    *,
    method: str = "auto",
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> torch.Tensor:
    """Sums ``x @ weight.T`` over the ranks, for any number of rows. All ranks get the same bits.

    The arguments are those of ``gemm_reduce_scatter``. The bias must be the same on all ranks.
    For few rows "auto" is one-shot: every rank adds up all partial sums.
    """
    overlap.check_buffer(_ALL_REDUCE, buffer)
    try:
        tensors, factors = _operands(_ALL_REDUCE, x, weight, method, bias, out, out_dtype)
    except (TypeError, ValueError) as error:
        buffer._refuse(_ALL_REDUCE, error)
        raise
    _all_reduce.run(
        _GemmAllReduce(factors, Options(method, bool(fast_accum))), tensors, buffer._name
    )
    return tensors["out"]


def _operands(
    name: str, x: object, weight: object, method: str, bias: object, out: object, dtype: torch.dtype
) -> tuple[Tensors, Factors]:
    overlap.check_method(name, method)
    tensors: Tensors = {}
    x_scaling = add_input(name, tensors, "x", "x_scale", x)
    scaling = add_product(name, tensors, NAMES[1][0], weight, bias, out)
    return tensors, Factors(x_scaling, scaling, dtype)
