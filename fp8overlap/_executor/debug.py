"""The debugging flag: print each step, and wait for it before the next is queued.

Every schedule finishes when run one step at a time in queue order, so this cannot deadlock.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist

from .._native import core
from .._schedule import steps
from .._schedule.memory import EVERY, OWN, Operand, Segments, View
from .._schedule.sources import Activation, Result

_STREAMS = {steps.MAIN: "main", steps.SEND: "send", steps.PULL: "pull"}
_LARGEST_ALIGNMENT = 256


def _launched_rank() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    return int(next((os.environ[name] for name in names if name in os.environ), "0"))


class Printer:
    """Prints one call of the operation ``name``. A call without a buffer has no ``rank``."""

    def __init__(
        self, name: str, program: core.Program, device: torch.device, rank: int | None
    ) -> None:
        self._name, self._program, self._device = name, program, device
        self._rank = _launched_rank() if rank is None else rank

    def walk(
        self, call: str, schedule: steps.Schedule, addresses: Mapping[str, int]
    ) -> Iterator[int]:
        """Yields each step's index for the caller to queue it, and then waits for that step."""
        choices = (", ".join(filter(None, choice)) for choice in schedule.choices)
        self._say("; ".join([f"{call} on {self._device}", *choices]))
        self._drain(f"{self._name}: work queued before this call")
        for index, step in enumerate(schedule.steps):
            stream = _STREAMS.get(step.stream, f"stream {step.stream}")
            text = f"step {index} {type(step).__name__} on {stream}: {_describe(step, addresses)}"
            if isinstance(step, steps.Gemm):
                text += f" algorithm={self._program.algorithm(index)}"
            self._say(f"  {text}")
            yield index
            self._drain(f"{self._name}: rank {self._rank}, {text}")

    def _say(self, text: str) -> None:
        # One write a line, so that the ranks' lines do not mix.
        sys.stderr.write(f"[fp8overlap rank {self._rank}] {text}\n")
        sys.stderr.flush()

    def _drain(self, culprit: str) -> None:
        if self._device.type != "cuda":
            return
        with torch.cuda.device(self._device):
            if torch.cuda.is_current_stream_capturing():
                return
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                cause = str(error).splitlines()[0]
                raise RuntimeError(f"{culprit} faulted on the GPU: {cause}") from error


def _describe(value: object, addresses: Mapping[str, int]) -> str:
    if isinstance(value, View):
        address = addresses[value.region] + value.offset
        alignment = min(address & -address or _LARGEST_ALIGNMENT, _LARGEST_ALIGNMENT)
        leading = max(value.row_stride, value.col_stride) * value.type.size
        owner = {OWN: "", EVERY: "every rank's "}.get(value.rank, f"rank {value.rank}'s ")
        return (
            f"{owner}{value.region}@{address:#x}(aligned {alignment}, {value.rows}x{value.cols} "
            f"{value.type.name.lower()}, ld {leading} B)"
        )
    if isinstance(value, Segments):
        repeats = f" x{value.repeats}, every {value.period} rows" if value.repeats > 1 else ""
        return _describe(value.first, addresses) + repeats
    if isinstance(value, Operand):
        text = _describe(value.data, addresses)
        if value.scales:
            text += f" * {value.scales.scaling} scales {_describe(value.scales.grid, addresses)}"
        return text
    if isinstance(value, steps.Flag):
        return f"{value.place.name.lower()}{value.channel}[{value.index}]"
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = zip(value._fields, value, strict=True)
        shown = [(k, v) for k, v in fields if k != "stream" and v is not None and v is not False]
        return " ".join(_field(name, field, addresses) for name, field in shown)
    if isinstance(value, tuple):
        return "[" + ", ".join(_describe(item, addresses) for item in value) + "]"
    return value.name.lower() if isinstance(value, Activation | Result) else str(value)


def _field(name: str, value: object, addresses: Mapping[str, int]) -> str:
    text = _describe(value, addresses)
    return text if isinstance(value, steps.Product) else f"{name}={text}"
