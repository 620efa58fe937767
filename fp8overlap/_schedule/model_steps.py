"""The steps of a language model that multiply no matrices: rotary embeddings, and the loss.

They compute in FP32 and round once. Their matrices may have any strides; rows that are aligned to
16 bytes are the fastest. csrc/host/steps.h declares the same fields under the same names.
"""

from __future__ import annotations

from typing import NamedTuple

from .memory import View

#: One warp holds a whole head.
MAX_HEAD_DIM = 512


class Heads(NamedTuple):
    """The queries or the keys. Each matrix is [tokens, heads * head_dim], and all have one type."""

    #: The input of the forward pass. A backward pass needs it only for a norm.
    x: View | None
    #: In a backward pass, the gradient of the forward pass's result.
    grad: View | None
    #: The result, or in a backward pass the gradient of ``x``.
    out: View
    #: [1, head_dim]: the weight of an RMSNorm that each head goes through before it is rotated.
    weight: View | None
    #: FP32, with a row for each thread block. The rows add up to the gradient of ``weight``.
    weight_sums: View | None = None


class RotateHeads(NamedTuple):
    """Per-head norms and rotary embeddings in one pass, or their gradients.

    ``cos`` and ``sin`` have one shape, and token t uses their row t % rows. They rotate as many of
    a head's first features as they have columns.
    """

    stream: int
    parts: tuple[Heads, ...]
    head_dim: int
    cos: View | None
    sin: View | None
    #: Whether pair i is the features 2 i and 2 i + 1, which both use column i. Otherwise it is the
    #: i-th feature of each half of the rotated ones, and each feature has its own column.
    pairs_neighbours: bool
    eps: float
    #: Whether the norms multiply by ``1 + weight``.
    zero_centered: bool


class LogSumExp(NamedTuple):
    """Reads each row of ``logits`` once. The other matrices have one column and as many rows."""

    stream: int
    logits: View
    #: INT64: a column of ``logits``. Any other number chooses nothing.
    targets: View
    #: FP32 results: each row's log(sum(exp)); and its target's logit, or zero.
    totals: View
    chosen: View


class LogSumExpGradient(NamedTuple):
    """``out`` gets the gradient of the logits, in their type, from those of both FP32 results."""

    stream: int
    logits: View
    targets: View
    totals: View
    totals_grad: View
    chosen_grad: View
    out: View


ModelStep = RotateHeads | LogSumExp | LogSumExpGradient
