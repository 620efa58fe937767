"""``all_gather_gemm``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._buffer.user_buffer import UserBuffer
from .._executor.plan import Tensors
from .._schedule import operations
from .._schedule.memory import scale_shape
from .._schedule.steps import Schedule
from .._schedule.topology import Options
from . import overlap
from .arguments import Arguments, Result
from .operands import NAMES, Factors, Input, add_input, add_product, as_lists
from .operators import Operator
from .quantized import QuantizedTensor
from .tokens import Tokens

_NAME = "all_gather_gemm"


class _AllGatherGemm(NamedTuple):
    factors: Factors
    tokens: Tokens
    options: Options
    return_gathered: bool

    @property
    def name(self) -> str:
        return _NAME

    @property
    def gathered_scaling(self) -> str:
        """The ranks' tensor scales differ, so they come back as row scales."""
        return "row" if self.factors.x_scaling == "tensor" else self.factors.x_scaling

    def results(self, tensors: Tensors) -> dict[str, Result]:
        whole = self.tokens.gathered(_NAME, self.factors.check_x(_NAME, tensors))
        results = self.factors.results(_NAME, tensors, whole[:-1])
        if self.return_gathered:
            results["gathered"] = Result(whole, tensors["x"].dtype)
        if self.return_gathered and self.gathered_scaling:
            shape = scale_shape(self.gathered_scaling, math.prod(whole[:-1]), whole[-1])
            results["gathered_scale"] = Result(shape, torch.float32)
        return results

    def plan(self, arguments: Arguments) -> Schedule:
        builder = arguments.builder(num_gemm_streams=2, one_collective=True)
        shards = self.tokens.shards(self.tokens.gathered(_NAME, arguments.tensors["x"].shape))
        own, products = self.factors.x(arguments), self.factors.products(arguments, builder)
        outputs, gathered = [product.out for product in products], None
        if self.return_gathered:
            gathered = arguments.operand("gathered", self.gathered_scaling)
            outputs.append(gathered.data)
        operations.all_gather_gemm(builder, shards, own, products, self.options, gathered)
        return builder.finish(outputs)

    def describe(self, tensors: Tensors) -> str:
        return overlap.describe(_NAME, self.factors, self.tokens, self.options, tensors)


_operator = Operator(_NAME, _AllGatherGemm, writes=lambda call: call.factors.outs())


def all_gather_gemm(
    x_shard: Input,
    weight: Input | Sequence[Input],
    buffer: UserBuffer,
    *,
    dim: int = 0,
    method: str = "auto",
    return_gathered: bool = False,
    bias: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    out: torch.Tensor | Sequence[torch.Tensor | None] | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    token_counts: Sequence[int] | None = None,
) -> Any:
    """Joins the ranks' shards along ``dim`` and multiplies them with this rank's weight.

    Args:
        x_shard: [..., K], this rank's tokens. Each shard keeps its own scales.
        weight: [N, K]; or a list of weights, with lists for ``bias`` and ``out``, to gather once.
        buffer: names the ranks.
        dim: the sharded dimension; not the last.
        method: "fused", "split", "sequential", or "auto" for the fastest.
        return_gathered: also return the joined shards. Tensor scales come back as row scales.
        bias, out, out_dtype, fast_accum: as for ``gemm``.
        token_counts: each rank's size along ``dim``, if they differ. All ranks give the same list.

    Returns:
        The product, or a list of them; with ``return_gathered``, a pair of that and the shards.
    """
    overlap.check_buffer(_NAME, buffer)
    tensors: Tensors = {}
    try:
        overlap.check_method(_NAME, method)
        weights, biases, outs = as_lists(_NAME, weight, bias=bias, out=out)
        names = NAMES[len(weights)]
        x_scaling = add_input(_NAME, tensors, "x", "x_scale", x_shard)
        scalings = [
            add_product(_NAME, tensors, each, weights[index], biases[index], outs[index])
            for index, each in enumerate(names)
        ]
        tokens = overlap.tokens_of(_NAME, buffer, dim, token_counts)
    except (TypeError, ValueError) as error:
        buffer._refuse(_NAME, error)
        raise
    factors, options = (
        Factors(x_scaling, ",".join(scalings), out_dtype),
        Options(method, bool(fast_accum)),
    )
    call = _AllGatherGemm(factors, tokens, options, bool(return_gathered))
    _operator.run(call, tensors, buffer._name)
    y = (
        [tensors[each.out] for each in names]
        if isinstance(weight, list | tuple)
        else tensors["out"]
    )
    if not return_gathered:
        return y
    data, scaling = tensors["gathered"], call.gathered_scaling
    return y, QuantizedTensor(data, tensors["gathered_scale"], scaling) if scaling else data
