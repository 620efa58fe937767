"""The edges that a schedule gains when it is captured in a CUDA graph.

Queued eagerly, a rank's signals come before the waits that depend on them. A graph forgets that
order: it keeps only the edges of streams and events. CUDA may then start a wait first, in a
hardware queue in which it holds up the rank's own signals. If two ranks do so, neither finishes.

So in a graph, every wait follows the signals that mirror the ones it waits for. All ranks raise
their peers' flags in the same sequence, and the n-th flag that a rank awaits on a channel is among
its sender's first n on that channel. That wait therefore follows the rank's own sequence up to its
n-th signal on the channel. Take the earliest signal of the sequence that any rank has yet to
raise. That rank can only be in a wait for earlier signals, which are all up, so it goes on.

A rank's n-th send ends at about the time at which its n-th message arrives, so these edges cost
little. A wait for a LOCAL flag follows the step that raises it. An edge can only follow a kernel's
end, so ``cut_for_graph`` first cuts a ``FusedGemm`` that raises such flags into several.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import costs, steps
from .memory import BLOCK, ceil_div
from .steps import Flag, Place

_WAITS = steps.StreamWaitFlag, steps.KernelWaitFlag
_ANNOUNCERS = steps.Begin, steps.Share
#: The host time that a replay saves for each step.
_SAVED_US = 3.0


class Edge(NamedTuple):
    """In a graph, step ``target`` follows step ``source``, through an event that no step uses."""

    source: int
    target: int
    event: int


def graph_edges(schedule: Sequence[steps.Step]) -> list[Edge]:
    #: The steps so far that tell a peer something, in all and by channel.
    sequence: list[int] = []
    by_channel: dict[int, list[int]] = collections.defaultdict(list)
    raiser_of_local: dict[Flag, int] = {}
    awaited: dict[int, set[Flag]] = collections.defaultdict(set)
    first_event = 1 + max((s.event for s in schedule if type(s) is steps.RecordEvent), default=-1)
    edges: list[Edge] = []

    def follow(sources: Iterable[int], target: int) -> None:
        latest_by_stream = {schedule[source].stream: source for source in sorted(sources)}
        for stream, source in latest_by_stream.items():
            if stream != schedule[target].stream:
                edges.append(Edge(source, target, first_event + len(edges)))

    for index, step in enumerate(schedule):
        if isinstance(step, steps.SmallCollective):  # It signals, and waits for the same signal.
            follow(sequence, index)
            sequence.append(index)
        elif isinstance(step, _WAITS):
            remote = [flag for flag in step.flags if flag.place != Place.LOCAL]
            last_mirror = -1
            for channel in {flag.channel for flag in remote}:
                awaited[channel].update(flag for flag in remote if flag.channel == channel)
                last_mirror = max([last_mirror, *by_channel[channel][: len(awaited[channel])]])
            local = [raiser_of_local[flag] for flag in step.flags if flag in raiser_of_local]
            follow([*local, *(source for source in sequence if source <= last_mirror)], index)
        for flag in _raised_by(step):
            if flag.place == Place.LOCAL:
                raiser_of_local[flag] = index
            else:
                sequence.append(index)
                by_channel[flag.channel].append(index)
    return edges


def cut_for_graph(schedule: Sequence[steps.Step]) -> tuple[steps.Step, ...]:
    """The same steps, but each ``FusedGemm`` ends wherever a stream waits for its shards.

    The sends of one piece then overlap the next. Every tile is computed as before, to the bit.
    """
    last_flags = {step.flags[-1] for step in schedule if isinstance(step, steps.StreamWaitFlag)}
    result: list[steps.Step] = []
    for step in schedule:
        if not raises_flags_midway(step):
            result.append(step)
            continue
        assert isinstance(step, steps.FusedGemm)
        band_of = [band for band, size in enumerate(step.tiling.bands) for _ in range(size)]
        ends = {i + 1 for i, shard in enumerate(step.shards) if shard.signal in last_flags}
        for start, end in itertools.pairwise(sorted({0, *ends, len(step.shards)})):
            bands = tuple(collections.Counter(band_of[start:end]).values())
            tiling = step.tiling._replace(bands=bands)
            result.append(step._replace(shards=step.shards[start:end], tiling=tiling))
    return tuple(result)


def is_worth_replaying(cut: Sequence[steps.Step], num_sms: int) -> bool:
    """Whether the host gains more from a cut schedule's graph than the GPU can lose.

    Each piece of a GEMM ends with idle SMs, which made one operation take a quarter longer. So the
    pieces together must be shorter than the time that the host saves. Longer ones hide the host.
    """
    pieces_us = 0.0
    for step in cut:
        if isinstance(step, steps.FusedGemm) and raises_flags_midway(step):
            x, tile_n = step.shards[0].source, step.tiling.tile_n
            step_us, end_us = costs.tiles(costs.accumulation(x, step.fast_accum))[tile_n]
            rows = sum(ceil_div(shard.source.data.rows, BLOCK) for shard in step.shards)
            cols = sum(ceil_div(weight.data.rows, tile_n) for weight in step.weights)
            waves = ceil_div(ceil_div(rows, 2) * cols, num_sms // 2)  # SMs work in pairs.
            pieces_us += waves * (ceil_div(x.data.cols, BLOCK) * step_us + end_us)
    return pieces_us <= _SAVED_US * len(cut)


def raises_flags_midway(step: steps.Step) -> bool:
    return isinstance(step, steps.FusedGemm) and any(shard.signal for shard in step.shards)


def _raised_by(step: steps.Step) -> list[Flag]:
    if isinstance(step, steps.Signal):
        return [step.flag]
    if isinstance(step, _ANNOUNCERS) and step.announce:
        return [step.announce]
    if isinstance(step, steps.FusedGemm):
        return [shard.signal for shard in step.shards if shard.signal]
    return []
