"""The ``all_gather`` and ``reduce_scatter`` suites, as one rank of eight with simulated peers."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..._buffer.user_buffer import UserBuffer
from ..._ops.gather import all_gather_gemm
from ..._ops.gemm import gemm
from ..._ops.quantized import QuantizedTensor
from ..._ops.reduce import gemm_reduce_scatter
from ..._schedule.builder import ALIGNMENT_BYTES
from ..._schedule.memory import round_up
from ..._schedule.strategy import PER_SHARD
from . import timing
from .cases import Job, Row, Selection, Shape, normal, operands, verify
from .simulated import RANK, WORLD, SimulatedTransport, simulated_buffer

_METHODS = (PER_SHARD, "sequential", "split", "fused", "auto")
_NAN_BYTE = 0xFF


def jobs(suite: str, selection: Selection, notes: list[str]) -> list[Job]:
    notes.append(
        'One rank of eight, with peers simulated by pinned host memory. "model" stands in for '
        "NVLink at an assumed 370 GB/s: those figures are modelled, not measured on several GPUs."
    )
    if selection.copy_signals:
        notes.append("The simulated peers signal with 4-byte copies.")
    return [
        functools.partial(_time, suite, shape, link, selection)
        for link in selection.links
        for shape in selection.shapes(suite, WORLD)
    ]


class Case:
    """An operation, what the peers send to it, and the result that it must then give."""

    def __init__(self, suite: str, shape: Shape) -> None:
        self.x, self.weight = x, weight = operands(shape)
        rows = shape[0] // WORLD
        mine = slice(RANK * rows, (RANK + 1) * rows)
        self.expected = x.dequantize() @ weight.dequantize().t()
        self._call: Callable[..., torch.Tensor]
        if suite == "all_gather":
            shard = QuantizedTensor(x.data[mine], x.scale)
            self._call = functools.partial(all_gather_gemm, shard, weight)
            self._shards = x.data.view(torch.uint8).view(WORLD, -1)
            self._slot_bytes = self._shards.shape[1]
        else:
            self._call = functools.partial(gemm_reduce_scatter, x, weight)
            partials = normal(*shape[:2]).mul_(shape[2] ** 0.5).view(WORLD, rows, -1)
            partials[RANK] = 0
            self.expected = self.expected[mine] + partials.float().sum(0)
            self._shards = partials.view(torch.uint8).view(WORLD, -1)
            self._slot_bytes = round_up(self._shards.shape[1], ALIGNMENT_BYTES)
        self.shard_bytes = self._shards.shape[1]
        self._scales_start = round_up(WORLD * self._slot_bytes, ALIGNMENT_BYTES)
        self.capacity = self._scales_start + (WORLD + 1) * ALIGNMENT_BYTES + 4 * shape[0]

    def fill(self, transport: SimulatedTransport) -> None:
        """Lays the heap out as the planners do: the shards' slots, then their scales."""
        heap = transport.heap
        slots = heap[: WORLD * self._slot_bytes].view(WORLD, -1)
        slots[:, : self.shard_bytes] = self._shards
        heap[self._scales_start :].view(torch.float32).fill_(self.x.scale)
        if transport.name == "pcie":
            transport.peers_out.copy_(heap)
            slots.fill_(_NAN_BYTE)  # Whatever is read before it has arrived shows in the result.

    def variant(self, buffer: UserBuffer, method: str) -> Callable[[], torch.Tensor]:
        return functools.partial(self._call, buffer, method=method, fast_accum=True)


def _time(suite: str, shape: Shape, link: str, selection: Selection) -> list[Row]:
    case = Case(suite, shape)
    buffer, transport = simulated_buffer(link, case.capacity, selection.copy_signals)
    variants: dict[str, timing.Variant] = {
        "gemm": lambda: gemm(case.x, case.weight, fast_accum=True),
        "link": transport.link_alone(case.shard_bytes),
    }
    with buffer:
        for method in _METHODS:
            if method != "fused" or transport.topology.hopper:
                variants[method] = variant = case.variant(buffer, method)
                variant()
                case.fill(transport)
                verify(f"{suite} of {shape} by {method}", variant(), case.expected)
        timings = timing.race(variants, selection.rounds)
    # The link counts with its fastest reading. Where no bytes move, there is no link.
    fastest = min(timings["link"].readings_us)
    timings["link"] = timings["link"]._replace(readings_us=[0.0 if link == "none" else fastest])
    return timing.rows(suite, shape, link, timings)
