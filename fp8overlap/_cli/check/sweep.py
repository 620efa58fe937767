"""Runs every combination of the flags on this rank."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import traceback
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..._buffer.user_buffer import UserBuffer
from ..._errors import PeerError
from ..._nn.recipe import Recipe
from ..._ops.gather import all_gather_gemm
from ..._ops.gemm import gemm
from ..._ops.reduce import gemm_all_reduce, gemm_reduce_scatter
from .experts import EXPERTS, PARALLEL_EXPERTS, ExpertsSample, make_experts_sample
from .layers import BF16_BLOCK_LIMIT, BLOCK, FP8_BLOCK_LIMIT, LAYERS, LayerSample, make_layer_sample
from .ranks import Ranks
from .samples import ALL_REDUCE, GATHER, GEMM, SCATTER, Sample, Shape, make_sample

WIRE_DTYPES = {"bf16": None, "e4m3": torch.float8_e4m3fn}
#: Stands for a choice that an operation does not have.
NO_CHOICE = "-"
#: Iterations that are queued back to back, and so are in memory together.
_BURST = 4

#: The operations that each rank runs by itself.
_LOCAL = {GEMM, EXPERTS}

AnySample = Sample | LayerSample | ExpertsSample
Samples = Sequence[AnySample]


class Case(NamedTuple):
    operation: str
    shape: Shape
    scaling: str
    fast_accum: bool
    transport: str = NO_CHOICE
    method: str = NO_CHOICE
    wire: str = NO_CHOICE

    @property
    def limit(self) -> float:
        """The relative error allowed, against FP64 on the dequantised operands."""
        if self.operation in (BLOCK, EXPERTS, PARALLEL_EXPERTS):
            return BF16_BLOCK_LIMIT if self.scaling == "bf16" else FP8_BLOCK_LIMIT
        if self.wire == "e4m3":
            return 0.03
        return 8e-3 if self.fast_accum and self.scaling in ("tensor", "row") else 4e-3

    def __str__(self) -> str:
        words = [self.operation, str(self.shape), self.scaling, self.transport, self.method]
        words += ["fast-accum"] * self.fast_accum + ["e4m3 wire"] * (self.wire == "e4m3")
        return " ".join(word for word in words if word != NO_CHOICE)


@dataclasses.dataclass
class Findings:
    """What one rank saw."""

    #: The worst error of each case; infinite if a result was not finite.
    errors: dict[Case, float] = dataclasses.field(default_factory=dict)
    #: Checksums of the results that must have the same bits on all ranks.
    checksums: dict[Case, int] = dataclasses.field(default_factory=dict)
    #: The library's reasons for the cases that it cannot serve.
    left_out: dict[Case, str] = dataclasses.field(default_factory=dict)
    #: The transport behind each name, which differs for "auto".
    transports: dict[str, str] = dataclasses.field(default_factory=dict)
    #: What ended the sweep early, with its traceback.
    exception: str | None = None


@dataclasses.dataclass(frozen=True)
class Sweep:
    operations: Sequence[str]
    shapes: Sequence[Shape]
    scalings: Sequence[str]
    methods: Sequence[str]
    transports: Sequence[str]
    fast_accums: Sequence[bool]
    wires: Sequence[str]
    iterations: int
    timeout: float

    def run(self, ranks: Ranks) -> Findings:
        findings = Findings()
        doing: object = "set-up"
        try:
            with contextlib.ExitStack() as stack:
                buffers, obstacles = self._open_buffers(ranks, stack)
                findings.transports = {name: each.transport for name, each in buffers.items()}
                for case, samples in self._bursts(ranks):
                    doing = case
                    if case.transport in obstacles:
                        findings.left_out[case] = obstacles[case.transport]
                    else:
                        _measure(case, samples, buffers.get(case.transport), findings)
        except Exception:  # Closing the buffers has released the peers.
            findings.exception = f"in or after {doing}:\n{traceback.format_exc()}"
        return findings

    def _open_buffers(
        self, ranks: Ranks, stack: contextlib.ExitStack
    ) -> tuple[dict[str, UserBuffer], dict[str, str]]:
        """One buffer for each transport that can serve, and the reasons of those that cannot."""
        buffers, obstacles = {}, {}
        for name in self.transports if set(self.operations) - _LOCAL else ():
            try:
                buffer = UserBuffer(
                    ranks.communicator, device=ranks.device, transport=name, timeout=self.timeout
                )
            except (ValueError, RuntimeError) as error:
                if isinstance(error, PeerError) or f'transport "{name}"' not in str(error):
                    raise
                obstacles[name] = str(error)
            else:
                buffers[name] = stack.enter_context(buffer)
        return buffers, obstacles

    def _bursts(self, ranks: Ranks) -> Iterator[tuple[Case, Samples]]:
        for data in itertools.product(self.operations, self.shapes, self.scalings):
            for first in range(0, self.iterations, _BURST):
                iterations = range(first, min(first + _BURST, self.iterations))
                samples = [_sample(*data, iteration, ranks) for iteration in iterations]
                yield from ((case, samples) for case in self._cases(*data, ranks.world))

    def _cases(self, operation: str, shape: Shape, scaling: str, world: int) -> list[Case]:
        if operation in _LOCAL or (operation in (*LAYERS, PARALLEL_EXPERTS) and world == 1):
            return [Case(operation, shape, scaling, fast) for fast in self.fast_accums]
        wires = self.wires if operation == SCATTER else [NO_CHOICE]
        choices = itertools.product(self.transports, self.methods, wires, self.fast_accums)
        return [Case(operation, shape, scaling, fast, *others) for *others, fast in choices]


def _sample(operation: str, shape: Shape, scaling: str, iteration: int, ranks: Ranks) -> AnySample:
    if operation in (EXPERTS, PARALLEL_EXPERTS):
        return make_experts_sample(operation, shape, iteration, ranks)
    if operation in LAYERS:
        return make_layer_sample(operation, shape, iteration, ranks)
    return make_sample(operation, shape, scaling, iteration, ranks)


def _call(case: Case, sample: AnySample, buffer: UserBuffer | None) -> list[torch.Tensor]:
    """A result for each of the sample's expected ones."""
    options: dict[str, Any]
    if not isinstance(sample, Sample):
        scaling = None if case.scaling == "bf16" else case.scaling
        options = {"group": buffer, "method": case.method} if buffer else {}
        return sample.run(recipe=Recipe(scaling, fast_accum=case.fast_accum), **options)
    x, weight, bias, expected = sample
    out = torch.full_like(expected, torch.nan, dtype=torch.bfloat16)
    options = {"bias": bias, "out": out, "fast_accum": case.fast_accum}
    if buffer is None:
        gemm(x, weight, **options)
    elif case.operation == GATHER:
        all_gather_gemm(x, weight, buffer, method=case.method, **options)
    elif case.operation == SCATTER:
        wire_dtype = WIRE_DTYPES[case.wire]
        gemm_reduce_scatter(x, weight, buffer, method=case.method, wire_dtype=wire_dtype, **options)
    else:
        gemm_all_reduce(x, weight, buffer, method=case.method, **options)
    return [out]


def _measure(case: Case, samples: Samples, buffer: UserBuffer | None, findings: Findings) -> None:
    try:
        results = [result for sample in samples for result in _call(case, sample, buffer)]
    except ValueError as error:
        if f'method="{case.method}" cannot serve' not in str(error):
            raise
        findings.left_out[case] = str(error)
        return
    expected = [
        each
        for sample in samples
        for each in ([sample.expected] if isinstance(sample, Sample) else sample.expected)
    ]
    pairs = zip(results, expected, strict=True)
    errors = torch.stack(
        [(result.double() - exact).norm() / exact.norm() for result, exact in pairs]
    )
    if buffer is not None:
        buffer.synchronize()
    worst = errors.nan_to_num(nan=math.inf, posinf=math.inf).max().item()
    findings.errors[case] = max(worst, findings.errors.get(case, 0.0))
    if case.operation == ALL_REDUCE:
        findings.checksums[case] = _checksum(torch.stack(results), findings.checksums.get(case, 0))


def _checksum(results: torch.Tensor, previous: int) -> int:
    memory = bytearray(results.nbytes)
    torch.frombuffer(memory, dtype=results.dtype).copy_(results.flatten())
    return zlib.crc32(memory, previous)
