"""Collects the steps of one call, and hands out its memory, events and flag channels.

Planners emit into a builder that they are given, so any of them can share a schedule.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from . import packing, scaled_gemm
from .memory import HEAP, SCRATCH, Operand, Scales, Type, View, round_up, scale_grid
from .steps import (
    GEMM_STREAMS,
    MAIN,
    MAX_CHANNELS,
    MAX_OUTPUTS,
    MAX_STORES,
    SEND,
    Begin,
    Choice,
    Copy,
    Exchange,
    Finish,
    Flag,
    Gemm,
    Move,
    Pattern,
    Product,
    RecordEvent,
    Reduce,
    Repack,
    Rescale,
    Schedule,
    SetScalar,
    Share,
    SmallCollective,
    Step,
    Store,
    WaitEvent,
)
from .timings import Trial
from .topology import Topology

ALIGNMENT_BYTES = 256
#: cuBLASLt's advice for Hopper. GEMMs that run at the same time each get an aligned slice.
WORKSPACE_BYTES = 32 << 20
#: Packing takes about as long as planning, so a schedule with less scratch than this goes without.
_PACKED_BYTES = 96 << 20
#: The same for a schedule that has no workspace, beside which small savings would not show.
_PACKED_ALONE_BYTES = 1 << 20


class Builder:
    """One rank's schedule in the making.

    Args:
        num_gemm_streams: on how many streams GEMMs may run; 0 for a schedule without any.
        misaligned: the caller's regions that do not start on a multiple of 16 bytes.
        one_collective: the call has only one, and computes all its outputs from what that brings.
        spares: the call's tensors that may serve as scratch for a while, by their regions.
    """

    def __init__(
        self,
        topology: Topology,
        num_gemm_streams: int = 2,
        misaligned: Collection[str] = (),
        one_collective: bool = False,
        spares: Mapping[str, packing.Spare] | None = None,
    ) -> None:
        self.topology, self.misaligned, self.one_collective = topology, misaligned, one_collective
        # On Blackwell some cuBLAS releases give wrong results when two GEMMs run at once.
        self.gemm_streams = GEMM_STREAMS[:num_gemm_streams][: None if topology.hopper else 1]
        self.choices: list[Choice] = []
        self.trials: list[Trial] = []
        self._steps: list[Step] = []
        self._used = {HEAP: 0, SCRATCH: 0}
        self._spares = spares or {}
        self._reserved: list[packing.Span] = []
        self._num_events = self._num_channels = 0
        self._side_streams: set[int] = set()
        self._begun = False
        self._stores: list[Store] = []
        #: The 16-bit copies of weights that later GEMMs of the scope will use too.
        self._dequantized: dict[Operand, Operand] = {}
        self._workspace = self.matrix(1, WORKSPACE_BYTES if num_gemm_streams else 0, Type.E4M3)

    # Memory and flags.

    def reserve(self, region: str, num_bytes: int) -> int:
        offset = self._used[region]
        self._used[region] += round_up(num_bytes, ALIGNMENT_BYTES)
        if region == SCRATCH:
            self._reserved.append((offset, self._used[region]))
        return offset

    def matrix(self, rows: int, cols: int, type: Type, region: str = SCRATCH) -> View:
        return View.dense(region, rows, cols, type, self.reserve(region, rows * cols * type.size))

    def scales(self, scaling: str, rows: int, cols: int) -> Scales:
        grid = scale_grid(SCRATCH, 0, scaling, rows, cols)
        return Scales(scaling, grid._replace(offset=self.reserve(SCRATCH, grid.span_bytes)))

    def quantized(self, rows: int, cols: int, type: Type, scaling: str) -> Operand:
        return Operand(self.matrix(rows, cols, type), self.scales(scaling, rows, cols))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch memory that is reserved in the block is handed out again after it.

        The main stream then waits for the streams that the block used. The heap is never reused
        within a call, since no peer would know when it may write there again.
        """
        used, start = self._used[SCRATCH], len(self._steps)
        dequantized = dict(self._dequantized)
        yield
        self.join(sorted({step.stream for step in self._steps[start:]}))
        self._used[SCRATCH], self._dequantized = used, dequantized

    def channel(self) -> int:
        """A flag between each pair of ranks that nothing else in this call uses."""
        if self._num_channels == MAX_CHANNELS:
            raise ValueError(
                f"a call has at most {MAX_CHANNELS} channels of flags: one for each gather or "
                "scatter, and two for a large all-reduce. Split it into two calls."
            )
        self._num_channels += 1
        return self._num_channels - 1

    # Streams.

    def add(self, *steps: Step) -> None:
        self._side_streams.update(step.stream for step in steps if step.stream != MAIN)
        self._steps += steps

    @contextlib.contextmanager
    def held_back(self) -> Iterator[list[Step]]:
        """The block's steps end up in the list, not in the schedule."""
        start = len(self._steps)
        held: list[Step] = []
        yield held
        held += self._steps[start:]
        del self._steps[start:]

    def record(self, stream: int) -> int:
        self._num_events += 1
        self.add(RecordEvent(stream, self._num_events - 1))
        return self._num_events - 1

    def follow(self, stream: int, leader: int) -> None:
        """Makes ``stream`` wait for all that ``leader`` has queued so far."""
        if stream != leader:
            self.add(WaitEvent(stream, self.record(leader)))

    def join(self, streams: Iterable[int]) -> None:
        for stream in streams:
            if stream in self._side_streams:
                self.follow(MAIN, stream)
                self._side_streams.remove(stream)

    # Steps that are left out, or replaced, where their matrices are empty.

    def copy(self, stream: int, source: View, target: View) -> None:
        if source.num_bytes and source != target:
            self.add(Copy(stream, source, target))

    def repack(self, stream: int, moves: Iterable[Move], accumulate: bool = False) -> None:
        if needed := tuple(move for move in moves if move.target.first.num_bytes):
            self.add(Repack(stream, needed, accumulate))

    def gemm(
        self,
        stream: int,
        x: Operand,
        product: Product,
        fast_accum: bool,
        *,
        accumulate: bool = False,
        tokens_inner: bool = False,
        reuses_weight: bool = False,
    ) -> None:
        """``reuses_weight`` says that more GEMMs may follow with this weight, unchanged."""
        weight, out = product.weight, product.out
        if not out.num_bytes:
            return
        # cuBLASLt takes no K of 0, and does not go from one 16-bit type to the other.
        converts = x.scales is None and out.type not in (x.data.type, Type.FP32)
        if converts or not x.data.cols:
            parts = [Operand(out)] if accumulate else []
            if x.data.cols:
                wide = Product(weight, None, self.matrix(out.rows, out.cols, Type.FP32))
                self.gemm(stream, x, wide, fast_accum, tokens_inner=tokens_inner)
                parts.append(Operand(wide.out))
            self.add(Reduce(stream, tuple(parts), (None,) * len(parts), product.bias, out))
            return
        # Without Hopper's kernels all GEMMs run on the main stream, which these scopes rely on.
        route = scaled_gemm.choose_route(self.topology, x, weight)
        if route == "scale after":
            with self.scope():
                self._scale_after(stream, x, product, fast_accum, accumulate, tokens_inner)
            return
        if route == "dequantize":
            if reuses_weight and weight not in self._dequantized:
                self._dequantized[weight] = self._dequantize(stream, weight)
            with self.scope():
                weight = self._dequantized.get(weight) or self._dequantize(stream, weight)
                x, product = self._dequantize(stream, x), product._replace(weight=weight)
                self.gemm(
                    stream, x, product, False, accumulate=accumulate, tokens_inner=tokens_inner
                )
            return
        staging = self.matrix(1, _staging_bytes(x) + _staging_bytes(weight), Type.E4M3)
        size = WORKSPACE_BYTES // len(self.gemm_streams) // ALIGNMENT_BYTES * ALIGNMENT_BYTES
        workspace = self._workspace.take_cols(self.gemm_streams.index(stream) * size, size)
        self.add(Gemm(stream, x, product, workspace, staging, fast_accum, accumulate, tokens_inner))

    def _dequantize(self, stream: int, operand: Operand) -> Operand:
        """In bf16, which has the range for any scale. It is exact if they are powers of two."""
        out = self.matrix(operand.data.rows, operand.data.cols, Type.BF16)
        self.add(Rescale(stream, operand, None, None, out))
        return Operand(out)

    def _scale_after(
        self,
        stream: int,
        x: Operand,
        product: Product,
        fast_accum: bool,
        accumulate: bool,
        tokens_inner: bool,
    ) -> None:
        """Multiplies the FP8 values as they are, then applies row scales, bias and accumulation."""
        weight, bias, out = product
        assert weight.scales
        one = Scales("tensor", self.matrix(1, 1, Type.FP32))
        self.add(SetScalar(stream, one.grid, 1.0))
        # Unscaled sums overflow fp16.
        in_place = not accumulate and out.type != Type.FP16
        sums = out if in_place else self.matrix(out.rows, out.cols, Type.FP32)
        unscaled = Product(Operand(weight.data, one), None, sums)
        self.gemm(stream, Operand(x.data, one), unscaled, fast_accum, tokens_inner=tokens_inner)
        factors = weight.scales.grid.repeated(out.cols).transposed()
        self.add(Rescale(stream, Operand(sums, x.scales), factors, bias, out, accumulate))

    # The frame of a call that communicates.

    def store(self, source: View, target: View) -> None:
        """Has the next ``publish`` store small data, on this rank or on all."""
        if target.num_bytes:
            self._stores.append(Store(source, target))

    def publish(self, announce: Flag | None = None) -> None:
        """Makes the pending stores, then raises ``announce``. The first time, it opens the call.

        The data are in place on a peer once anything that this rank sends later is.
        """
        while self._stores or announce or not self._begun:
            stores, self._stores = tuple(self._stores[:MAX_STORES]), self._stores[MAX_STORES:]
            flag, announce = (None, announce) if self._stores else (announce, None)
            self.add((Share if self._begun else Begin)(MAIN, stores, flag))
            self._begun = True

    def small_collective(
        self,
        pattern: Pattern,
        source: Operand,
        out: Operand,
        bias: View | None,
        rows: tuple[int, ...],
        channel: int,
    ) -> None:
        is_call = self.one_collective and not (self._begun or self._stores)
        if not is_call:
            self.publish()
        self.add(SmallCollective(MAIN, pattern, source, out, bias, rows, channel, is_call))

    def finish(self, outputs: Sequence[View] = ()) -> Schedule:
        """Closes the call and joins all streams. A call that fails fills ``outputs`` with NaN."""
        if self._begun and len(outputs) > MAX_OUTPUTS:
            raise ValueError(
                f"a call has at most {MAX_OUTPUTS} outputs, and this one {len(outputs)}. "
                "Split it into two calls."
            )
        # Peers are acknowledged as soon as the heap has been read, while copies to them may still
        # be under way. An exchange also receives, so it has to end first.
        exchanges = any(isinstance(step, Exchange) for step in self._steps)
        self.join(sorted(self._side_streams - (set() if exchanges else {SEND})))
        if self._begun:
            filled = tuple(out for out in outputs if out.num_bytes)
            self.add(Finish(MAIN, filled, self._num_channels))
        self.join([SEND])
        scratch_bytes = max(stop for _, stop in self._reserved)
        sizes, choices = (scratch_bytes, self._used[HEAP]), tuple(self.choices)
        schedule = Schedule(tuple(self._steps), *sizes, choices, tuple(outputs), tuple(self.trials))
        if scratch_bytes < (_PACKED_BYTES if self._workspace.num_bytes else _PACKED_ALONE_BYTES):
            return schedule
        return packing.pack(schedule, self._reserved, self._spares)


def _staging_bytes(operand: Operand) -> int:
    if operand.scaling is None:
        return 0
    # A tensor scale becomes a row scale when the other operand has those.
    scaling = "row" if operand.scaling == "tensor" else operand.scaling
    grid = scale_grid(SCRATCH, 0, scaling, operand.data.rows, operand.data.cols)
    return round_up(grid.span_bytes + 16, ALIGNMENT_BYTES)
