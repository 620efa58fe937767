"""A schedule made ready to run: compiled once, then called with each call's tensors."""

from __future__ import annotations

import functools
import hashlib
import pickle
import warnings
from collections.abc import Iterator, Sequence

import torch

from .. import _settings, _torch
from .._native import core, has_cublas_scales, is_hopper, require_cuda
from .._schedule import steps
from .._schedule.builder import ALIGNMENT_BYTES
from .._schedule.graph_edges import (
    cut_for_graph,
    graph_edges,
    is_worth_replaying,
    raises_flags_midway,
)
from .._schedule.memory import SCRATCH, View
from .._schedule.scaled_gemm import PORTABLE_BLOCK_TOKENS
from . import cpu, debug

#: A call's tensors, by the names of the regions that they are.
Tensors = dict[str, torch.Tensor]
#: Where ``Plan.regions`` has the two that are not the caller's.
SCRATCH_INDEX, HEAP_INDEX = 0, 1
#: A tensor's name, sizes, strides and type.
Allocation = tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]
#: Below this a slow GEMM is not worth a warning.
_LARGE_FLOPS = 1e9
#: The CPU executor reads the Python steps in every call, so the latest plans' are kept unpacked.
_unpack = functools.lru_cache(128)(pickle.loads)


class Plan:
    """One rank's compiled schedule for one kind of call.

    Thousands of plans may be cached. A schedule is hundreds of Python objects, which every full
    garbage collection would visit, so a plan keeps it packed into bytes. A call on a GPU runs the
    native program, and needs no more of the schedule than the plan's attributes hold.

    Args:
        name: the operation, as error messages call it.
        inputs, outputs: those of the caller's matrices that must be aligned and must not overlap.
        call: the arguments that all ranks must agree on, in words.
        copies: the tensors that each call replaces by dense copies, with their types.
        results: the tensors that each call allocates.
        quiet: it is a probe or a timing. The debugging flag leaves it alone, since its steps have
            to run side by side, and it is never replayed.
    """

    _has_warned = False

    def __init__(
        self,
        name: str,
        schedule: steps.Schedule,
        device: torch.device,
        *,
        inputs: Sequence[View] = (),
        outputs: Sequence[View] = (),
        call: str = "",
        copies: Sequence[tuple[str, torch.dtype]] = (),
        results: Sequence[Allocation] = (),
        quiet: bool = False,
    ) -> None:
        self.name, self.device = name, device
        self.heap_bytes, self.trials = schedule.heap_bytes, schedule.trials
        self._packed_schedule = pickle.dumps(schedule._replace(trials=()))
        self._num_steps = len(schedule.steps)
        indexed = list(enumerate(schedule.steps))
        #: The steps that Python has to queue, by their index.
        self.exchanges = {i: step for i, step in indexed if isinstance(step, steps.Exchange)}
        self._large_gemms = tuple(index for index, step in indexed if _is_large_gemm(step))
        self.call, self._arguments, self._quiet = f"{name}({call})", call, quiet
        #: What the ranks compare: the arguments, and the strategies that were chosen for them.
        self.contract = self.call + "".join(f" [{each.agreed}]" for each in schedule.choices)
        digest = hashlib.blake2b(self.contract.encode(), digest_size=8).digest()
        self.signature = int.from_bytes(digest, "little")
        self.gpu = device.index if device.type == "cuda" else None
        if self.gpu is not None:
            require_cuda(self.gpu)
        edges = graph_edges(schedule.steps)
        self.program = core.Program(name, schedule.steps, inputs, outputs, self.gpu, edges)
        self.regions = self.program.regions
        scratch = SCRATCH, (schedule.scratch_bytes + ALIGNMENT_BYTES,), (1,), torch.uint8
        self._copies, self._allocations = tuple(copies), (*results, scratch)
        self._generation = -1
        #: Whether a graph needs other steps, which the program has not been given yet.
        self._lacks_cut = any(map(raises_flags_midway, schedule.steps))
        self._may_replay = not quiet

    @property
    def schedule(self) -> steps.Schedule:
        schedule: steps.Schedule = _unpack(self._packed_schedule)
        return schedule._replace(trials=self.trials)

    @property
    def num_bytes(self) -> int:
        """Roughly the host memory that it takes, by a fit to measurements."""
        return 7000 + 4 * len(self._packed_schedule)

    @property
    def is_debugged(self) -> bool:
        return _settings.current.debug and not self._quiet

    def for_timing(self, schedule: steps.Schedule) -> Plan:
        """A plan that runs ahead of this one's first call, and goes by its name in errors."""
        schedule = schedule._replace(choices=(steps.Choice("timing strategies"), *schedule.choices))
        return Plan(self.name, schedule, self.device, call=self._arguments, quiet=True)

    def bind(self, tensors: Tensors) -> list[int]:
        """Adds the copies, the results and the scratch to ``tensors``.

        Returns the regions' addresses, with the heap's left at 0.
        """
        for name, dtype in self._copies:
            tensor = tensors[name].detach()
            tensors[name] = torch.empty(tensor.shape, dtype=dtype, device=self.device).copy_(tensor)
        return core.bind_regions(
            self.regions, tensors, self._allocations, _torch.allocator(self.gpu)
        )

    def prepare(self, addresses: list[int], stream: int) -> None:
        """Picks the algorithms, unless that is done. Queues none of the call's own steps.

        The addresses must have passed the alignment check.
        """
        settings = _settings.current
        if self._generation == settings.generation:
            return
        # Candidates write into memory of their own, never into the caller's output.
        num_bytes = self.program.prepare(
            stream, _settings.autotunes(), settings.excluded_algorithms,
            is_hopper(self.device), has_cublas_scales(self.device),
        )  # fmt: skip
        if num_bytes:
            try:
                trial = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
            except torch.OutOfMemoryError:
                self.program.tune(addresses, stream, 0)
            else:
                self.program.tune(addresses, stream, trial.data_ptr())
        self._generation = settings.generation
        self._warn_of_portable_kernel()

    def _warn_of_portable_kernel(self) -> None:
        """Once in a process, if it got a GEMM that it is far too slow for."""
        for index in self._large_gemms:
            if not Plan._has_warned and self.program.algorithm(index) == "portable":
                Plan._has_warned = True
                step = self.schedule.steps[index]
                assert isinstance(step, steps.Gemm)
                tokens, n, k = _sizes_of(step)
                warnings.warn(
                    f"{self.name}: cuBLASLt has no usable algorithm for an FP8 GEMM of {tokens} x "
                    f"{n} x {k} with {step.x.scaling} scales, so it runs on the portable kernel, "
                    "which is slower than bf16 at this size. Exclude fewer algorithms, or try "
                    "another cuBLAS release. FP8OVERLAP_DEBUG_ALIGNMENT=1 shows every such GEMM.",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def run(self, tensors: Tensors) -> None:
        """Runs a schedule that needs no buffer."""
        addresses = self.bind(tensors)
        self.program.check(addresses)
        if self.gpu is None:
            self.run_on_cpu(cpu.Machine(self.named(addresses)), addresses, rank=None)
        else:
            stream, settings = _torch.current_stream(self.gpu), _settings.current
            if self._generation != settings.generation:
                self.prepare(addresses, stream)
            if settings.debug:
                for index in self.walk(addresses, rank=None):
                    self.program.run_step(index, addresses, stream, None)
            elif self.program.run(addresses, stream, None, settings.replay):
                self.program.record(addresses, stream, None)
        del tensors[SCRATCH]

    def queue(self, addresses: list[int], stream: int, link: core.Link) -> None:
        """Queues all steps of a call on a buffer."""
        if self._lacks_cut and torch.cuda.is_current_stream_capturing():
            self._cut()
        if self.program.run(addresses, stream, link, self._may_replay and _settings.current.replay):
            if self._lacks_cut:
                self._cut()
            if self._may_replay:
                self.program.record(addresses, stream, link)

    def _cut(self) -> None:
        cut = cut_for_graph(self.schedule.steps)
        self.program.set_cut(cut, graph_edges(cut))
        num_sms = torch.cuda.get_device_properties(self.device).multi_processor_count
        self._may_replay = self._may_replay and is_worth_replaying(cut, num_sms)
        self._lacks_cut = False

    def named(self, addresses: Sequence[int]) -> dict[str, int]:
        return dict(zip(self.regions, addresses, strict=True))

    def run_on_cpu(self, machine: cpu.Machine, addresses: list[int], rank: int | None) -> None:
        # The steps are this library's kernels: autograd, autocast and dispatch modes stay out.
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _torch.without_dispatch_modes():
            all_steps = self.schedule.steps
            for index in self.walk(addresses, rank):
                machine.run(all_steps[index])

    def walk(self, addresses: list[int], rank: int | None) -> Iterator[int]:
        """The steps' indices. Under the debugging flag it prints each, and waits for it."""
        if not self.is_debugged:
            return iter(range(self._num_steps))
        printer = debug.Printer(self.name, self.program, self.device, rank)
        return printer.walk(self.call, self.schedule, self.named(addresses))


def _sizes_of(gemm: steps.Gemm) -> tuple[int, int, int]:
    """Its tokens, N and K."""
    return gemm.x.data.rows, gemm.product.out.cols, gemm.x.data.cols


def _is_large_gemm(step: steps.Step) -> bool:
    if not isinstance(step, steps.Gemm):
        return False
    tokens, n, k = _sizes_of(step)
    return tokens > PORTABLE_BLOCK_TOKENS and 2 * tokens * n * k >= _LARGE_FLOPS
