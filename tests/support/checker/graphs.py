"""Proves that a call cannot deadlock as a CUDA graph, in any order that the graph's edges allow.

The model is the worst case: each rank runs one step at a time, so a step that waits holds up every
step that has not run yet. Only its ancestors in the graph are sure to have run.

A waiting step can be *held up by* a waiting step of another rank, if it needs a step of that rank
which is no ancestor of the latter. In a deadlock every stuck rank is held up by another one, so
this relation has a cycle. The proof is that it has none.
"""

from __future__ import annotations

import graphlib
from collections.abc import Sequence

from fp8overlap._schedule.graph_edges import Edge, graph_edges
from fp8overlap._schedule.steps import (
    Exchange,
    Place,
    RecordEvent,
    Signal,
    SmallCollective,
    Step,
    WaitEvent,
)

from .effects import all_effects, awaited
from .rules import ProtocolError, Rule, describe

#: A rank, and the index of one of its steps.
Node = tuple[int, int]


def ancestors_of(steps: Sequence[Step], edges: Sequence[Edge]) -> list[int]:
    """For each step, the set of those that a graph runs before it, with one bit a step."""
    ancestors: list[int] = []
    streams: dict[int, int] = {}
    events: dict[int, int] = {}
    sources: dict[int, list[int]] = {}
    for edge in edges:
        sources.setdefault(edge.target, []).append(edge.source)
    for index, step in enumerate(steps):
        before = streams.get(step.stream, 0)
        if isinstance(step, WaitEvent):
            before |= events[step.event]
        for source in sources.get(index, ()):
            before |= ancestors[source] | 1 << source
        if isinstance(step, RecordEvent):
            events[step.event] = before
        ancestors.append(before)
        streams[step.stream] = before | 1 << index
    return ancestors


def _needs(ranks: Sequence[Sequence[Step]]) -> dict[Node, list[Node]]:
    """For each step that waits, the steps that have to run, or to start, before it can end."""
    raisers, collectives = {}, [[] for _ in ranks]
    for rank, steps in enumerate(ranks):
        peers = [peer for peer in range(len(ranks)) if peer != rank]
        for index, step in enumerate(steps):
            if isinstance(step, Signal):
                raisers[step.peer, step.flag] = rank, index
            elif isinstance(step, Exchange | SmallCollective):
                collectives[rank].append((rank, index))
            for flag in filter(None, (effect.signal for effect in all_effects(step))):
                for reader in [rank] if flag.place == Place.LOCAL else peers:
                    raisers[reader, flag] = rank, index
    needs = {
        (rank, index): [raisers[rank, flag] for flag in flags]
        for rank, steps in enumerate(ranks)
        for index, step in enumerate(steps)
        if (flags := awaited(step))
    }
    for together in zip(*collectives, strict=True):
        needs |= {node: list(together) for node in together}
    return needs


def check_as_graphs(ranks: Sequence[Sequence[Step]]) -> None:
    """The call must have passed in queue order, so that every awaited flag is raised.

    ``Begin`` waits only for the previous call, all of whose steps are its ancestors on every rank.
    """
    ancestors = [ancestors_of(steps, graph_edges(steps)) for steps in ranks]
    needs = _needs(ranks)
    waits = [[node for node in needs if node[0] == rank] for rank in range(len(ranks))]
    held_up_by = {
        wait: [
            other
            for rank, index in needed
            # A rank that is stuck in one wait is in no other.
            for other in ([wait] if rank == wait[0] else waits[rank])
            if other[1] != index and not ancestors[rank][other[1]] >> index & 1
        ]
        for wait, needed in needs.items()
    }
    try:
        graphlib.TopologicalSorter(held_up_by).prepare()
    except graphlib.CycleError as error:
        cycle = (describe(rank, index, ranks[rank][index]) for rank, index in error.args[1][1:])
        details = f"A graph may start {' and '.join(cycle)} ahead of the signals that they need"
        raise ProtocolError(Rule.DEADLOCK, details) from None
