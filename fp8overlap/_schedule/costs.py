"""A time model, in microseconds, from which the planners choose method, chunks and tile.

It is a pure function of shapes and topology, so all ranks agree. Its constants come from an H100;
timings.py has what corrects it for the user's machine.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from .._native import core
from .memory import BLOCK, Operand, ceil_div, round_up
from .steps import MAX_ROUND_BYTES, Tiling
from .topology import Topology

#: What waiting on a stream, for a flag in host memory, adds for each peer; and a polling kernel.
STREAM_WAIT_US, POLL_US = 3.0, 2.0
#: Forking and joining a second stream of GEMMs.
SECOND_STREAM_US = 3.0
#: What a copy and its signal take beyond their bytes, and what the signal takes alone.
_COPY_LATENCY_US, _FLAG_US = 5.0, 2.0
_IN_PLACE_US = 0.001
_GEMM_LATENCY_US = 5.0
#: For each 128 of a GEMM's K: see ``Problem.ragged_us``.
_RAGGED_STEP_US = 0.1
#: Fitted to measurements: what each of these takes beyond its steps.
SEQUENTIAL_GATHER_US, FUSED_GATHER_US, SPLIT_SCATTER_US = 6.0, 2.0, 3.0
_MEMORY_BYTES_PER_US = 2.6e6
_FLOPS_PER_SM_US = {"fast": 11.74e6, "promoted": 10.6e6, "block": 9.8e6, "plain": 5.83e6}

#: A small collective's kernel without its bytes, its second round, and their packets' overhead.
_SMALL_US, _ROUND_US, _PACKET_FACTOR = 4.0, 2.0, 4 / 3
#: Without mailboxes, an all-reduce is one-shot up to this many bytes sent by one rank.
_SHARED_ONE_SHOT_BYTES = 2 << 20
#: An attempt's patience beyond the link's time: for ranks that start a call a little apart.
_SKEW_US = 200.0

#: Tiles take longer if x has fewer rows than one of them, or if a shard has.
_SHORT_MATRIX_FACTOR, _SHORT_SHARD_FACTOR = 1.6, 1.3
#: From a shard's last tile to the start of its send, and a stream wait between two sends.
_SIGNAL_US, _WAIT_US = 8.0, 3.0
#: What the ends of a slab's kernels cost.
_SLAB_US = 20.0
#: Weights up to this size stay in L2 from one shard to the next.
_CACHED_WEIGHT_BYTES = 24 << 20


@functools.cache
def tiles(mode: str) -> dict[int, tuple[float, float]]:
    """The fused kernel's tiles by their N: the time for each 128 of K, and for a tile's end."""
    return {n: (step_us, end_us) for each, n, step_us, end_us in core.tile_shapes if each == mode}


class Problem(NamedTuple):
    """A GEMM of ``world`` shards of ``rows`` rows, each of which moves ``shard_bytes``.

    It is the same on all ranks, but for the topology's ``rank``. The largest shard stands for all.
    """

    topology: Topology
    rows: int
    #: Each weight's N.
    ns: tuple[int, ...]
    k: int
    #: What ``accumulation`` returns.
    mode: str
    shard_bytes: int
    #: Why the fused kernel cannot serve, if it cannot.
    fused_obstacle: str | None = None
    #: Whether one cuBLASLt GEMM can take several gathered shards.
    can_span: bool = True
    fp8_wire: bool = False
    #: The bytes of a gathered shard's scales, with one for each row at least.
    scale_bytes: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.rows and self.k and self.ns and all(self.ns))

    @property
    def flops(self) -> int:
        return 2 * self.topology.world * self.rows * sum(self.ns) * self.k

    @property
    def is_small(self) -> bool:
        return is_small(self.topology, self.shard_bytes + self.scale_bytes)

    @property
    def stores_us(self) -> float:
        """The time of a kernel that stores a shard on each peer, and waits for theirs."""
        return _SMALL_US + _round_us(self.topology, self.shard_bytes)

    def gemm_us(self, num_shards: int) -> float:
        flops_per_us = _FLOPS_PER_SM_US[self.mode] * self.topology.num_sms
        rows, size = num_shards * self.rows, 2 if self.mode == "plain" else 1
        total = 0.0
        for n in self.ns:
            flops = 2 * round_up(rows, 64) * n * self.k
            moved = (rows + n) * self.k * size + 2 * rows * n
            total += max(flops / flops_per_us, moved / _MEMORY_BYTES_PER_US)
        return total + _GEMM_LATENCY_US * len(self.ns)

    @property
    def send_us(self) -> float:
        if not self.shard_bytes:
            return _IN_PLACE_US
        if math.isinf(self.topology.link_rate):
            return _FLAG_US
        return _COPY_LATENCY_US + self.shard_bytes / (self.topology.link_rate * 1e3)

    @property
    def ragged_us(self) -> float:
        """What a GEMM loses as its last wave of tiles leaves SMs idle."""
        return _RAGGED_STEP_US * ceil_div(self.k, BLOCK)

    @property
    def typical_wrap(self) -> int:
        """A typical rank's ``wrap`` (see ``gather_chunks``), for what all must decide alike."""
        return max(2, (self.topology.world - 1) // 2)

    @property
    def split_polls(self) -> bool:
        """Whether a split gather's GEMMs wait for the link, so that they gain from polling.

        Otherwise they gain more from two streams: each GEMM fills the SMs that the last leaves.
        """
        return self.topology.polls and self.send_us >= self.gemm_us(1)

    def tile_us(self, tile_n: int) -> float:
        steps: float = ceil_div(self.k, BLOCK)
        if self.topology.world * self.rows < BLOCK:
            steps *= _SHORT_MATRIX_FACTOR
        elif self.rows < BLOCK:
            steps *= _SHORT_SHARD_FACTOR
        step_us, end_us = tiles(self.mode)[tile_n]
        return steps * step_us + end_us

    def fused_us(self, num_shards: int, tile_n: int) -> float:
        """How long the fused kernel takes for that many shards that are all in place."""
        pairs = ceil_div(num_shards * ceil_div(self.rows, BLOCK), 2)
        count = pairs * sum(ceil_div(n, tile_n) for n in self.ns)
        waves = ceil_div(count, self.topology.num_sms // 2)  # The kernel runs on pairs of SMs.
        read_us = min(waves, pairs) * sum(self.ns) * self.k / _MEMORY_BYTES_PER_US
        return _GEMM_LATENCY_US / 2 + max(waves * self.tile_us(tile_n), read_us)

    @property
    def weight_is_cached(self) -> bool:
        return sum(self.ns) * self.k <= _CACHED_WEIGHT_BYTES


def _round_us(topology: Topology, message_bytes: float) -> float:
    """The time of sending a message to each peer in packets, and of reading theirs."""
    num_bytes = (topology.world - 1) * message_bytes * _PACKET_FACTOR
    return num_bytes / (topology.link_rate * 1e3) + num_bytes / _MEMORY_BYTES_PER_US


def is_small(topology: Topology, message_bytes: int) -> bool:
    """Whether a small collective can send that to each peer, and loses less than a copy does."""
    overhead_us = message_bytes * (_PACKET_FACTOR - 1) / (topology.link_rate * 1e3)
    fits = 0 < (topology.world - 1) * message_bytes <= MAX_ROUND_BYTES
    return topology.stores and fits and overhead_us < _COPY_LATENCY_US


def is_one_shot(topology: Topology, num_bytes: int) -> bool:
    """Whether an all-reduce loses less by sending all to all than by taking a second round."""
    if not is_small(topology, ceil_div(num_bytes, topology.world)):
        return topology.world * num_bytes <= _SHARED_ONE_SHOT_BYTES
    two_shot_us = _ROUND_US + 2 * _round_us(topology, num_bytes / topology.world)
    # One-shots take turns at the mailbox's halves, and so push twice as much out of L2.
    evicted_us = (topology.world - 1) * num_bytes * _PACKET_FACTOR / _MEMORY_BYTES_PER_US
    one_shot_us = _round_us(topology, num_bytes) + evicted_us
    return is_small(topology, num_bytes) and one_shot_us <= two_shot_us


def sends_fit(problem: Problem, num_gemms: float) -> bool:
    """Whether a collective's sends take less time than that many GEMMs of the problem's size."""
    world = problem.topology.world
    return (world - 1) * problem.send_us <= num_gemms * problem.gemm_us(world)


def memory_us(num_bytes: float) -> float:
    """The time of a kernel that only moves those bytes."""
    return _GEMM_LATENCY_US / 2 + num_bytes / _MEMORY_BYTES_PER_US


def patience_us(topology: Topology, message_bytes: int) -> float:
    """How long an attempt waits for a message.

    A rank whose attempt gave up may end up behind its peers by all of the sends' time. They have to
    outwait that in their next call, or the ranks would take turns at giving up for ever.
    """
    send_us = _COPY_LATENCY_US + message_bytes / (topology.link_rate * 1e3)
    return _SKEW_US + 1.5 * topology.world * send_us


def work_us(topology: Topology, mode: str, flops: int, moved_bytes: int) -> float:
    """A GEMM, and then a kernel that reads and writes that many bytes."""
    return flops / (_FLOPS_PER_SM_US[mode] * topology.num_sms) + moved_bytes / _MEMORY_BYTES_PER_US


def slabs_us(topology: Topology, num_slabs: int, shard_bytes: int, work_us: float) -> float:
    """Computing slabs of columns, and scattering each while the next is computed."""
    copy_us = _COPY_LATENCY_US + shard_bytes / num_slabs / (topology.link_rate * 1e3)
    times = work_us / num_slabs + _SLAB_US, (topology.world - 1) * copy_us
    return num_slabs * max(times) + min(times)


def accumulation(x: Operand, fast_accum: bool) -> str:
    if x.scaling is None:
        return "plain"
    if x.scaling == "1x128":
        return "block"
    return "fast" if fast_accum else "promoted"


def gather_chunks(problem: Problem, wrap: int) -> tuple[float, tuple[int, ...]]:
    """The fastest cut of the shards, in order of arrival, into GEMMs; and its time.

    The local shard is alone. No chunk spans position ``wrap``, where rank 0's shard follows the
    last rank's: their rows do not adjoin.
    """
    world = problem.topology.world
    gemm_us = [problem.gemm_us(count) for count in range(world + 1)]
    best: dict[int, tuple[float, tuple[int, ...]]] = {1: (gemm_us[1], (1,))}
    for end in range(2, world + 1):
        arrival = (end - 1) * problem.send_us
        best[end] = min(
            (max(best[start][0], arrival) + gemm_us[end - start], (*best[start][1], end - start))
            for start in range(1, end)
            if not start < wrap < end
        )
    return best[world]


def scatter_chunks(problem: Problem, wrap: int) -> tuple[float, tuple[int, ...]]:
    """``gather_chunks`` for shards in order of sending; the local shard comes last."""
    world, send_us = problem.topology.world, problem.send_us
    gemm_us = [problem.gemm_us(count) for count in range(world + 1)]
    # For each prefix: every (GEMMs' end, sends' end, chunks) that no other beats on both.
    fronts: list[list[tuple[float, float, tuple[int, ...]]]] = [[(0.0, 0.0, ())]]
    for end in range(1, world + 1):
        candidates = []
        for start in range(wrap if wrap < end else 0, end):
            sends = min(end, world - 1) - start
            for computed, sent, chunks in fronts[start]:
                done = computed + gemm_us[end - start]
                link = max(sent, done) + sends * send_us if sends else sent
                candidates.append((done, link, (*chunks, end - start)))
        fronts.append(undominated(candidates))
    return min((max(computed, sent), chunks) for computed, sent, chunks in fronts[world])


def undominated(
    candidates: Sequence[tuple[float, float, tuple[int, ...]]],
) -> list[tuple[float, float, tuple[int, ...]]]:
    """The cuts that no other beats on both of their times."""
    front: list[tuple[float, float, tuple[int, ...]]] = []
    for candidate in sorted(candidates):
        if not front or candidate[1] < front[-1][1] - 0.5:
            front.append(candidate)
    return front


def fused_gather_us(problem: Problem, tile_n: int) -> float:
    """The fused kernel's time when shard s arrives after s sends."""
    world = problem.topology.world
    if problem.topology.sends_need_sms:  # It starts after them.
        return (world - 1) * problem.send_us + problem.fused_us(world, tile_n)
    return max(s * problem.send_us + problem.fused_us(world - s, tile_n) for s in range(world))


def gather_tiling(problem: Problem) -> Tiling:
    world = problem.topology.world
    tile_n = min(tiles(problem.mode), key=lambda n: fused_gather_us(problem, n))
    # A band may take in the shards that have arrived when it starts.
    shard_us = problem.fused_us(world, tile_n) / world
    bands: list[int] = []
    while (done := sum(bands)) < world:
        arrived = int(done * shard_us / problem.send_us) + 1
        bands.append(max(1, min(arrived - done, world - done, _band_limit(problem))))
    return Tiling(tile_n, tuple(bands))


def _last_send_us(problem: Problem, tile_n: int) -> float:
    """When the sends end, if each shard but the last is sent as soon as it is complete."""
    world = problem.topology.world
    ends = (problem.fused_us(s, tile_n) + (world - s) * problem.send_us for s in range(1, world))
    return max(ends, default=0.0)


def fused_scatter_us(problem: Problem, tiling: Tiling) -> float:
    """The time until the fused kernel and its sends have ended."""
    sent_us = _last_send_us(problem, tiling.tile_n) + _WAIT_US * len(wait_groups(problem, tiling))
    return max(problem.fused_us(problem.topology.world, tiling.tile_n), sent_us) + _SIGNAL_US


def scatter_tiling(problem: Problem) -> Tiling:
    world = problem.topology.world

    def total_us(tile_n: int) -> float:
        return max(_last_send_us(problem, tile_n), problem.fused_us(world, tile_n))

    # An FP8 wire's 1x128 scales need whole blocks in a tile.
    usable = [n for n in tiles(problem.mode) if not problem.fp8_wire or n % BLOCK == 0]
    tile_n = min(usable, key=total_us)
    # A band may grow while its sends still end in time.
    deadline = total_us(tile_n)
    bands: list[int] = []
    while (done := sum(bands)) < world:
        sends_us = (world - 1 - done) * problem.send_us
        fitting = [
            count
            for count in range(1, min(world - done, _band_limit(problem)) + 1)
            if problem.fused_us(done + count, tile_n) + sends_us <= deadline
        ]
        bands.append(max(fitting, default=1))
    return Tiling(tile_n, tuple(bands))


def _band_limit(problem: Problem) -> int:
    return 1 if problem.weight_is_cached else max(1, 2048 // max(problem.rows, 1))


def wait_groups(problem: Problem, tiling: Tiling) -> tuple[int, ...]:
    """Cuts the fused kernel's sends into groups that need only one wait each.

    A wait between two copies idles the link, so a send also waits for the later shards that
    will be complete by the time it can start.
    """
    sends = problem.topology.world - 1
    ready = [
        problem.fused_us(end, tiling.tile_n)
        for end, count in zip(accumulate(tiling.bands), tiling.bands, strict=True)
        for _ in range(count)
    ]
    groups: list[int] = []
    clock = 0.0
    while (done := sum(groups)) < sends:
        clock = max(clock, ready[done])
        groups.append(sum(time <= clock for time in ready[done:sends]))
        clock += groups[-1] * problem.send_us
    return tuple(groups)


def spans(chunks: Sequence[int]) -> list[range]:
    """The positions that each chunk covers."""
    return [range(end - n, end) for n, end in zip(chunks, accumulate(chunks), strict=True)]
