"""A schedule's views as CPU tensors, and the casts that read and write them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from .._schedule import steps
from .._schedule.memory import BLOCK, Operand, View
from .._schedule.sources import Activated, Normalized, Source
from . import formulas
from .types import DTYPES

#: The least scale: its reciprocal is still finite.
LEAST_SCALE = 2.0**-126
#: One type for memory of any size, since ctypes would make a new class for each size.
_Bytes = ctypes.c_char * (1 << 62)
#: For fewer FP8 values than this, looking them up costs more than it saves.
_LEAST_LOOKUPS = 4096


def spread_scales(grid: torch.Tensor, scaling: str, rows: int, cols: int) -> torch.Tensor:
    """Scales in a shape that broadcasts against their matrix."""
    if scaling == "128x128":
        grid = grid.repeat_interleave(BLOCK, dim=-2)[..., :rows, :]
    if scaling in ("1x128", "128x128"):
        grid = grid.repeat_interleave(BLOCK, dim=-1)[..., :cols]
    return grid


def tensor_at(address: int, view: View) -> torch.Tensor:
    """The memory of a view whose region starts at ``address``."""
    dtype = DTYPES[view.type]
    if not view.num_bytes:
        return torch.empty(view.rows, view.cols, dtype=dtype, device="cpu")
    memory = _Bytes.from_address(address + view.offset)
    flat = torch.frombuffer(memory, dtype=dtype, count=view.span_bytes // dtype.itemsize)
    return flat.as_strided((view.rows, view.cols), (view.row_stride, view.col_stride))


@functools.cache
def _all_values_of(dtype: torch.dtype) -> torch.Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor.float()``. Looking FP8 values up is five times as fast as torch's conversion."""
    if tensor.dtype.itemsize > 1 or tensor.numel() < _LEAST_LOOKUPS:
        return tensor.float()
    if tensor.stride(0) < tensor.stride(1):
        return widened(tensor.t()).t()
    codes = tensor.view(torch.uint8).int()
    return _all_values_of(tensor.dtype).index_select(0, codes.flatten()).view(tensor.shape)


def largest_magnitude(values: torch.Tensor, dim: int | tuple[int, ...]) -> torch.Tensor:
    """The largest magnitude; NaN if there is one, and 0 of nothing."""
    return values.abs().amax(dim) if values.numel() else values.sum(dim)


def block_amax(values: torch.Tensor, block_rows: int) -> torch.Tensor:
    rows, cols = values.shape
    values = F.pad(values, (0, -cols % BLOCK, 0, -rows % block_rows))
    blocks = (values.shape[0] // block_rows, block_rows, values.shape[1] // BLOCK, BLOCK)
    return largest_magnitude(values.reshape(blocks), (1, 3))


def scale_for(amax: torch.Tensor, largest: float, power_of_two: bool) -> torch.Tensor:
    scale = (amax / torch.full_like(amax, largest)).clamp(min=LEAST_SCALE)
    if power_of_two:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(amax.isfinite(), scale, torch.nan)


class Memory:
    """The regions at ``addresses``."""

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self.addresses = addresses

    def tensor(self, view: View) -> torch.Tensor:
        return tensor_at(self.addresses[view.region] if view.num_bytes else 0, view)

    def values(self, operand: Operand) -> torch.Tensor:
        """An operand in FP32, with its scales applied."""
        data, scales = operand
        if scales is None or not data.num_bytes:
            return self.tensor(data).float()
        grid = spread_scales(self.tensor(scales.grid), scales.scaling, data.rows, data.cols)
        return widened(self.tensor(data)) * grid

    def _optional(self, view: View | None) -> torch.Tensor | None:
        return self.tensor(view).float() if view else None

    def _norm(self, norm: Normalized) -> formulas.Norm:
        weight = self._optional(norm.weight)
        if weight is not None and norm.zero_centered:
            weight = weight + 1
        x, rstd = self.tensor(norm.x).float().contiguous(), self.tensor(norm.rstd)
        return formulas.Norm(x, weight, self._optional(norm.mean), rstd)

    def _source(self, source: Source) -> torch.Tensor:
        """What a cast reads, in FP32."""
        match source:
            case Normalized():
                values = self._norm(source).output(self._optional(source.bias))
            case Activated(activation, x, factor, grad, result):
                inputs = self.tensor(x).float(), self._optional(factor), self._optional(grad)
                values = formulas.activated(activation, result, *inputs)
            case _:
                return self.values(source)
        return values.to(DTYPES[source.x.type]).float()

    def _store(
        self, values: torch.Tensor, target: steps.Target, power_of_two: bool, headroom: float
    ) -> None:
        data, scales = target.operand
        values = F.pad(values, (0, data.cols - values.shape[1], 0, data.rows - values.shape[0]))
        if scales is None:
            self.tensor(data).copy_(values)
            return
        grid, largest = self.tensor(scales.grid), data.type.largest
        if not target.given:
            if target.bounds is None and scales.scaling in ("tensor", "row"):
                amax = largest_magnitude(values, 1 if scales.scaling == "row" else (0, 1)).reshape(
                    -1, 1
                )
            elif target.bounds is None:
                amax = block_amax(values, BLOCK if scales.scaling == "128x128" else 1)
            elif scales.scaling == "row":
                amax = self.tensor(target.bounds)
            else:
                amax = largest_magnitude(self.tensor(target.bounds), (0, 1))
            grid.copy_(scale_for(amax * headroom, largest, power_of_two))
        inverse = spread_scales(grid.reciprocal(), scales.scaling, data.rows, data.cols)
        # Finite values saturate; adding 0 * value turns an infinity into NaN instead.
        scaled = (values * inverse).clamp(-largest, largest) + values * 0
        self.tensor(data).copy_(scaled)
