"""Pads a layer's FP8 weight once, where the GEMM would otherwise need a copy in every call.

The weight keeps its shape, and becomes the top left corner of a larger matrix of zeros. So there is
one copy of its values, and whatever is written to it reaches the GEMM. A call uses the larger
matrix only if the weight is still its corner.
"""

from __future__ import annotations

import torch

from .._executor.plan import Tensors
from .._ops.operands import DOWN, GATE, NAMES, UP
from .._schedule.staging import padded

#: The weights' names among a call's tensors, by the names of their larger matrices.
_WEIGHTS = {names.padded: names.weight for names in (NAMES[1][0], GATE, UP, DOWN)}


def pad_in_place(weight: torch.Tensor) -> torch.Tensor | None:
    """Returns the larger matrix; None if the weight needs none, or has no memory."""
    shape = tuple(map(padded, weight.shape))
    if shape == weight.shape or weight.dim() != 2 or weight.is_meta:
        return None
    rows, cols = weight.shape
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        matrix = weight.new_zeros(shape)
        weight.data = matrix[:rows, :cols].copy_(weight)
    return matrix


def is_corner(weight: torch.Tensor, matrix: torch.Tensor) -> bool:
    return (
        weight.data_ptr() == matrix.data_ptr()
        and weight.stride() == matrix.stride()
        and weight.dtype == matrix.dtype
        and tuple(map(padded, weight.shape)) == matrix.shape
    )


def drop_stale(tensors: Tensors) -> None:
    """Takes the larger matrices whose weights have moved out of a call's tensors."""
    for key in _WEIGHTS:
        if key in tensors and not is_corner(tensors[_WEIGHTS[key]], tensors[key]):
            del tensors[key]
