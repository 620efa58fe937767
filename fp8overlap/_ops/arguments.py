"""A call's tensors as the views of a schedule, while that call is being prepared."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from .. import _torch
from .._executor.plan import Tensors
from .._executor.types import INDEX_TYPES, TYPES
from .._schedule.builder import Builder
from .._schedule.memory import Operand, Scales, Type, View, round_up, scale_shape
from .._schedule.packing import Spare
from .._schedule.staging import GEMM_ALIGNMENT_BYTES
from .._schedule.topology import Topology

#: A layer saves its FP8 input as bytes, which every saved-tensor hook can handle.
_TYPES = {**TYPES, **INDEX_TYPES, torch.uint8: Type.E4M3}


class Result(NamedTuple):
    """A tensor that a call allocates."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Whether a matrix is column-major.
    by_column: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        if self.by_column:
            return 1, self.shape[0]
        sizes = [max(1, size) for size in self.shape]
        return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """It on a tensor's device, which may be a fake one."""
        if self.by_column:
            return tensor.new_empty_strided(self.shape, self.strides, dtype=self.dtype)
        return tensor.new_empty(self.shape, dtype=self.dtype)


class Arguments:
    """Gives a planner its views, and notes which tensors every call has to copy first."""

    def __init__(
        self, name: str, topology: Topology, tensors: Tensors, results: dict[str, Result]
    ) -> None:
        self.name, self.topology, self.tensors, self._results = name, topology, tensors, results
        #: The tensors that no view can describe, each with the type of its dense copy.
        self.copies: dict[str, torch.dtype] = {}
        #: Matrices that the GEMMs use as they are. Each call checks their addresses.
        self.aligned_inputs: list[View] = []
        self.aligned_outputs: list[View] = []

    def __contains__(self, region: str) -> bool:
        return region in self.tensors or region in self._results

    def builder(
        self, num_gemm_streams: int, one_collective: bool = False, spent: Collection[str] = ()
    ) -> Builder:
        """``spent`` names tensors that the plan takes as dense, and that nobody reads after it."""
        regions = [
            key for key, each in self.tensors.items() if each.data_ptr() % GEMM_ALIGNMENT_BYTES
        ]
        spares = {key: Spare(self.tensors[key].nbytes, is_spent=True) for key in spent}
        for key, each in self._results.items():
            spares[key] = Spare(math.prod(each.shape) * each.dtype.itemsize)
        return Builder(self.topology, num_gemm_streams, regions, one_collective, spares)

    def matrix(self, region: str, dtype: torch.dtype | None = None, dense: bool = False) -> View:
        """A tensor to read, with its leading dimensions as rows; in that type, if one is named."""
        if region in self._results:
            return self.output(region)
        tensor = self.tensors[region]
        dtype = dtype or (tensor.dtype if tensor.dtype in TYPES else torch.float32)
        # The memory of a negated view, or of autograd's tensor of zeros, does not hold its values.
        literal = not tensor.is_neg() and (tensor.data_ptr() or not tensor.numel())
        in_place = literal and dtype == tensor.dtype and region not in self.copies
        if dense:
            in_place = in_place and tensor.is_contiguous()
            in_place = in_place and not tensor.data_ptr() % GEMM_ALIGNMENT_BYTES
        if in_place and (view := _view(region, tensor.shape, tensor.stride(), dtype)):
            return view
        self.copies[region] = dtype
        view = _view(region, tensor.shape, Result(tensor.shape, dtype).strides, dtype)
        assert view
        return view

    def operand(self, region: str, scaling: str) -> Operand:
        """A matrix to read, and its scales if it has a scaling."""
        data = self.matrix(region)
        return Operand(data, self.scales(f"{region}_scale", scaling, data) if scaling else None)

    def scales(self, region: str, scaling: str, data: View) -> Scales:
        grid = self.matrix(region, torch.float32)
        if scaling == "row" and region in self.tensors and self.tensors[region].dim() == 1:
            grid = View(region, 0, grid.cols, 1, grid.type, grid.col_stride)  # As in checkpoints.
        if (grid.rows, grid.cols) != (shape := scale_shape(scaling, data.rows, data.cols)):
            raise ValueError(
                f"{self.name}: {region} has {grid.rows} x {grid.cols} values; {scaling!r} scaling "
                f"of {data.rows} x {data.cols} needs {shape[0]} x {shape[1]}. Quantise it again."
            )
        return Scales(scaling, grid)

    def output(self, region: str) -> View:
        """A tensor to write: a result, or one that the caller gave."""
        if result := self._results.get(region):
            shape, strides, dtype = result.shape, result.strides, result.dtype
        else:
            tensor = self.tensors[region]
            shape, strides, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
            if tensor.is_neg() or (tensor.numel() and not tensor.data_ptr()):
                raise ValueError(
                    f"{self.name}: {region} is a negated view or a constant, and cannot be written "
                    "to. Pass a tensor with memory of its own."
                )
        view = _view(region, shape, strides, dtype)
        if view is None or _overlaps_itself(view):
            raise ValueError(
                f"{self.name}: {region} has strides {list(strides)}; its rows must be evenly "
                "spaced and must not overlap. Pass a contiguous tensor, or a slice of its last "
                "dimension."
            )
        return view


def _view(
    region: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> View | None:
    """None unless the leading dimensions are evenly spaced."""
    type, rows, cols = _TYPES[dtype], math.prod(shape[:-1]), shape[-1] if shape else 1
    # A stride along which there is only one element means nothing, so it gets a harmless value.
    row_stride = round_up(cols, GEMM_ALIGNMENT_BYTES // type.size)
    if not rows * cols:
        return View(region, 0, rows, cols, type, row_stride)
    leading = [pair for pair in zip(shape[:-1], strides[:-1], strict=True) if pair[0] > 1]
    if any(outer[1] != math.prod(inner) for outer, inner in itertools.pairwise(leading)):
        return None
    row_stride = leading[-1][1] if leading else row_stride
    return View(region, 0, rows, cols, type, row_stride, strides[-1] if cols > 1 else 1)


def _overlaps_itself(view: View) -> bool:
    axes = [(view.row_stride, view.rows), (view.col_stride, view.cols)]
    extent = 1
    for stride, size in sorted(axis for axis in axes if axis[1] > 1):
        if stride < extent:
            return view.num_bytes > 0
        extent += stride * (size - 1)
    return False


def check_devices(name: str, tensors: Tensors) -> None:
    """All must be where the first is."""
    first = next(iter(tensors))
    device = tensors[first].device
    for argument, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(
                f"{name}: {argument} is on {tensor.device} and {first} on {device}. "
                "Move all of them to one device."
            )


def check_layout(name: str, argument: str, tensor: torch.Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        remedy = (
            "Pass its values(), which are all its tokens" if tensor.is_nested else "Use to_dense()"
        )
        raise TypeError(f"{name}: {argument} is a {kind} tensor; it must be a dense one. {remedy}.")


def check_memory(name: str, argument: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose elements cannot be reached through its address."""
    argument = argument.replace("_scale", "'s scale")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(
            f"{name}: {argument} is on {tensor.device}; it must be on a CUDA GPU or the CPU."
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name}: {argument} is a {type(tensor).__name__}; it must be a plain tensor. "
            "Pass a DTensor's to_local(), or wait() for a collective's result."
        )
    if _torch.functorch_is_active():
        raise RuntimeError(
            f"{name}: torch.func transforms (functorch) hide a tensor's memory. "
            "Call it outside them."
        )
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (int(tensor.storage_offset()) + last + 1) * tensor.element_size()
    if tensor.numel() and (held := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(
            f"{name}: {argument} needs {needed} bytes, and its storage has {held}: it was freed or "
            "resized, as FSDP and offloading do between uses. Bring it back before this call."
        )
