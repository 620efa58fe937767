"""``rotate_heads``: an attention's per-head norms and rotary embeddings, in one pass each way."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import WIDE_DTYPES
from .._ops.arguments import Arguments, Result
from .._schedule.builder import Builder
from .._schedule.memory import Type, View, ceil_div
from .._schedule.model_steps import MAX_HEAD_DIM, Heads, RotateHeads
from .._schedule.steps import MAIN, Sum, SumRows
from .autograd import Input, Roles
from .local import LocalPasses, like

_NAME = "rotary embeddings"
#: The kernel's thread blocks that an SM holds in a backward pass with norms, and their tokens.
_BLOCKS_PER_SM, _TOKENS_PER_BLOCK = 3, 4


class _Names(NamedTuple):
    """What the tensors of the queries, or those of the keys, are called."""

    x: str
    weight: str
    out: str


_PARTS = _Names("x", "weight", "out"), _Names("key", "key_weight", "key_out")


def _grad(name: str) -> str:
    return f"grad_{name}"


class Rotation(NamedTuple):
    head_dim: int
    #: Whether a rotation pairs neighbouring features. Otherwise it pairs those of the two halves.
    pairs_neighbours: bool
    #: Whether each head goes through an RMSNorm first; and that norm's settings.
    normalizes: bool = False
    eps: float = 0
    zero_centered: bool = False

    @property
    def name(self) -> str:
        return _NAME

    @property
    def keeps_x(self) -> bool:
        return self.normalizes

    def roles(self, tensors: Tensors) -> Roles:
        return _roles(*tensors)

    def results(self, tensors: Tensors) -> dict[str, Result]:
        self._check(tensors, tensors["x"], tensors["key"])
        return {names.out: like(tensors[names.x]) for names in _PARTS}

    def forward(self, builder: Builder, arguments: Arguments) -> None:
        parts = [
            Heads(arguments.matrix(x), None, arguments.output(out), _optional(arguments, weight))
            for x, weight, out in _PARTS
        ]
        self._add_step(builder, arguments, parts)

    def gradients(self, tensors: Tensors) -> dict[str, Result]:
        self._check(tensors, tensors["grad_out"], tensors["grad_key_out"])
        results = {_grad(names.x): like(tensors[_grad(names.out)]) for names in _PARTS}
        for names in _PARTS if self.normalizes else ():
            results[_grad(names.weight)] = like(tensors[names.weight])
        return results

    def backward(self, builder: Builder, arguments: Arguments) -> None:
        parts, sums = [], []
        for names in _PARTS:
            x = _optional(arguments, names.x, arguments.tensors[_grad(names.out)])
            grad, out = arguments.matrix(_grad(names.out)), arguments.output(_grad(names.x))
            partial = None
            if weight := _optional(arguments, names.weight):
                needed = ceil_div(out.rows, _TOKENS_PER_BLOCK)
                num_blocks = min(needed, builder.topology.num_sms * _BLOCKS_PER_SM)
                partial = builder.matrix(num_blocks, weight.cols, Type.FP32)
                sums.append(Sum(partial, arguments.output(_grad(names.weight))))
            parts.append(Heads(x, grad, out, weight, partial))
        self._add_step(builder, arguments, parts)
        if sums:
            builder.add(SumRows(MAIN, tuple(sums)))

    def _check(self, tensors: Tensors, query: torch.Tensor, key: torch.Tensor) -> None:
        """In a backward pass, ``query`` and ``key`` are the gradients of the results."""
        if query.dtype not in WIDE_DTYPES or key.dtype != query.dtype:
            raise TypeError(
                f"{_NAME}: the queries are {query.dtype} and the keys {key.dtype}; both must have "
                "one type of bfloat16, float16 or float32."
            )
        size = self.head_dim
        fits = 0 < size <= MAX_HEAD_DIM and query.dim() == 3
        for names, each in zip(_PARTS, (query, key), strict=True):
            fits = fits and each.shape[:-1] == query.shape[:-1] and each.shape[-1] % size == 0
            if self.normalizes:
                fits = fits and tensors[names.x].shape == each.shape
                fits = fits and tensors[names.weight].shape == (size,)
        if fits and "cos" in tensors:
            shape = tensors["cos"].shape
            fits = len(shape) == 3 and tensors["sin"].shape == shape and shape[1] == query.shape[1]
            fits = fits and (shape[0] == 1 or shape[0] == query.shape[0])
            fits = fits and 0 < shape[2] <= size and shape[2] % 2 == 0
        if not fits:
            found = ", ".join(f"{name} {list(each.shape)}" for name, each in tensors.items())
            raise ValueError(
                f"{_NAME}: a head has {size} features, and the shapes are {found}. Queries and "
                "keys must be [batch, sequence, heads * features], and cos and sin [batch or 1, "
                "sequence, an even number of a head's features]."
            )

    def _add_step(self, builder: Builder, arguments: Arguments, parts: list[Heads]) -> None:
        cos, sin = (_optional(arguments, name) for name in ("cos", "sin"))
        if parts[0].out.rows:
            settings = self.pairs_neighbours, self.eps, self.zero_centered
            builder.add(RotateHeads(MAIN, tuple(parts), self.head_dim, cos, sin, *settings))


def _optional(arguments: Arguments, name: str, model: torch.Tensor | None = None) -> View | None:
    """Saved-tensor hooks may have changed a tensor's type, so it can be given that of ``model``."""
    dtype = None if model is None else model.dtype
    return arguments.matrix(name, dtype) if name in arguments else None


@functools.cache
def _roles(*given: str) -> Roles:
    weights = [names.weight for names in _PARTS if names.weight in given]
    inputs = [*(names.x for names in _PARTS), *weights]
    return Roles(
        given,
        inputs=[Input(name, _grad(name)) for name in inputs],
        outputs={names.out: _grad(names.out) for names in _PARTS},
        saved=["cos", "sin", *(["key", *weights] if weights else [])],
        together=inputs,
    )


_run = LocalPasses("rotate_heads", Rotation)
Pair = tuple[torch.Tensor, torch.Tensor]


def rotate_heads(
    query: torch.Tensor,
    key: torch.Tensor,
    rotation: Rotation,
    embeddings: Pair | None,
    weights: Pair | None = None,
) -> Pair:
    """Normalises and rotates each head. The results are contiguous, in the inputs' shapes.

    Args:
        query, key: [batch, sequence, heads * head_dim], of one 16- or 32-bit type.
        embeddings: cos and sin, [batch or 1, sequence, rotated features]. They get no gradients.
        weights: [head_dim] each, for the queries' and the keys' norm, if ``rotation.normalizes``.
    """
    tensors = {"x": query, "key": key}
    if embeddings is not None:
        tensors["cos"], tensors["sin"] = embeddings
    if weights is not None:
        tensors["weight"], tensors["key_weight"] = weights
    _run(rotation, tensors)
    return tensors["out"], tensors["key_out"]
