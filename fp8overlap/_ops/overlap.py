"""What the overlapped operations share: their arguments, and the words that ranks compare."""

from __future__ import annotations

import torch

from .._buffer.user_buffer import UserBuffer
from .._executor.plan import Tensors
from .._schedule.strategy import METHODS, PrivateMethod
from .._schedule.topology import Options
from .operands import Factors
from .quantized import describe_value
from .tokens import Tokens, as_counts, check_dim


def check_buffer(name: str, buffer: object) -> None:
    if not isinstance(buffer, UserBuffer):
        raise TypeError(
            f"{name}: buffer is {describe_value(buffer)}; it must be a UserBuffer. "
            "Create one with fp8overlap.UserBuffer(group)."
        )


def check_method(name: str, method: str) -> None:
    if method not in METHODS and not isinstance(method, PrivateMethod):
        raise ValueError(f"{name}: method is {method!r}; use one of {METHODS}.")


def check_wire_dtype(name: str, wire_dtype: object) -> None:
    if wire_dtype not in (None, torch.float8_e4m3fn):
        raise ValueError(
            f"{name}: wire_dtype is {wire_dtype}; use torch.float8_e4m3fn, or None to send "
            "partial sums in the output's type."
        )


def tokens_of(name: str, buffer: UserBuffer, dim: int, counts: object) -> Tokens:
    check_dim(name, dim)
    rank, world = buffer._transport.topology[:2]
    return Tokens(rank, world, dim, None if counts is None else as_counts(name, counts))


def describe_options(options: Options) -> str:
    fast = ", fast_accum" if options.fast_accum else ""
    return f"method={options.method}{fast}{', fp8 wire' if options.fp8_wire else ''}"


def describe(
    name: str, factors: Factors, tokens: Tokens | None, options: Options, tensors: Tensors
) -> str:
    shape = tensors["x"].shape
    operands = factors.describe(name, tensors, tokens.describe(shape) if tokens else str([*shape]))
    dim = f"dim={tokens.axis(name, shape)}, " if tokens else ""
    return f"{operands}, {dim}{describe_options(options)}"
