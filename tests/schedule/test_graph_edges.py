"""The edges that keep a captured call from deadlocking are needed, enough, and not too many.

The checker proves them for every schedule that the other tests give it.
"""

from unittest import mock

import pytest
import torch
from support import checker
from support.checker import graphs
from support.checker.effects import awaited, is_attempt
from support.operations import make_problem, world_buffer
from support.schedules import (
    AllGather,
    AllReduce,
    Backward,
    Layer,
    LinkTest,
    ReduceScatter,
    plan,
)

import fp8overlap as fo
from fp8overlap._executor.plan import Plan
from fp8overlap._schedule.graph_edges import cut_for_graph, graph_edges, is_worth_replaying
from fp8overlap._schedule.steps import FusedGemm, RecordEvent, Signal, StreamWaitFlag

from .test_checker import objection

pytestmark = pytest.mark.cpu

WORLD = 4
CASES = [
    *(AllGather(method) for method in ("sequential", "split", "per_shard", "fused")),
    *(ReduceScatter(method) for method in ("sequential", "split", "fused")),
    AllReduce("split"),
    Backward(Layer("column")),
    LinkTest("gather"),
]


def with_waits_first(call, edges_of):
    """Each rank's steps in the order that a graph allows in which waits start soonest."""
    parts = []
    for part in call:
        steps = part.schedule.steps
        ancestors = graphs.ancestors_of(steps, edges_of(steps))
        order, done = [], 0
        while left := [index for index in range(len(steps)) if not done >> index & 1]:
            ready = [index for index in left if not ancestors[index] & ~done]
            index = min(ready, key=lambda i: (isinstance(steps[i], Signal), not awaited(steps[i])))
            order.append(steps[index])
            done |= 1 << index
        parts.append(part._replace(schedule=part.schedule._replace(steps=tuple(order))))
    return parts


@pytest.mark.parametrize("route", ["direct", "staged"])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_the_worst_order_deadlocks_without_the_edges_and_ends_with_them(case, route):
    call = plan(case, WORLD, route)
    stuck = objection([with_waits_first(call, lambda steps: [])], route)
    assert stuck.rule == checker.Rule.DEADLOCK and "waits for" in str(stuck)
    checker.check([with_waits_first(call, graph_edges)], route)


@pytest.mark.parametrize("route", ["direct", "staged"])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_the_checker_objects_to_a_graph_without_the_edges(case, route, monkeypatch):
    monkeypatch.setattr(graphs, "graph_edges", lambda steps: [])
    assert "A graph may start" in str(objection([plan(case, WORLD, route)], route))


def test_the_checker_objects_to_edges_that_come_one_signal_short(monkeypatch):
    def one_short(steps):
        signals = [index for index, step in enumerate(steps) if isinstance(step, Signal)]
        previous = dict(zip(signals[1:], signals, strict=False))
        return [e._replace(source=previous.get(e.source, e.source)) for e in graph_edges(steps)]

    monkeypatch.setattr(graphs, "graph_edges", one_short)
    assert "A graph may start" in str(objection([plan(AllGather("per_shard"), WORLD)]))


def signals_before(steps, is_wanted):
    """For each step that is wanted, how many signals a graph runs before it."""
    signals = sum(1 << index for index, step in enumerate(steps) if isinstance(step, Signal))
    pairs = zip(steps, graphs.ancestors_of(steps, graph_edges(steps)), strict=True)
    return [(before & signals).bit_count() for step, before in pairs if is_wanted(step)]


def test_a_gather_still_overlaps_its_later_sends():
    for part in plan(AllGather("per_shard"), 8):
        waits = signals_before(part.schedule.steps, lambda step: isinstance(step, StreamWaitFlag))
        assert waits == [1, 2, 3, 4, 5, 6, 7]
    for part in plan(AllGather("fused"), 8):
        assert signals_before(part.schedule.steps, is_attempt) == [0]


def cut(schedule):
    return schedule._replace(steps=cut_for_graph(schedule.steps))


@pytest.mark.parametrize("route", ["direct", "staged", "collective"])
@pytest.mark.parametrize("world", [2, 3, 8])
def test_a_fused_scatter_that_is_cut_follows_the_protocol(world, route):
    cases = [ReduceScatter("fused", rows=rows) for rows in (3, (7, 0, 134), (0, 6, 32, 2))]
    cases += [ReduceScatter("fused", rows=256, k=8192, n=8192, fp8_wire=True)]
    for case in (*cases, AllReduce("fused")):
        call = [part._replace(schedule=cut(part.schedule)) for part in plan(case, world, route)]
        checker.check([call, call], route)
        for step in (step for step in call[0].schedule.steps if isinstance(step, FusedGemm)):
            assert sum(step.tiling.bands) == len(step.shards) and all(step.tiling.bands)


def test_a_fused_scatter_that_is_cut_still_overlaps():
    """Each group of sends follows one more piece of the GEMM, and none follows the last."""
    for part in plan(ReduceScatter("fused", rows=1024, k=8192, n=8192), 8):
        steps = cut(part.schedule).steps
        pieces = sum(1 << i for i, step in enumerate(steps) if isinstance(step, FusedGemm))
        pairs = zip(steps, graphs.ancestors_of(steps, graph_edges(steps)), strict=True)
        counts = [(up & pieces).bit_count() for s, up in pairs if isinstance(s, StreamWaitFlag)]
        assert len(counts) > 2 and counts == list(range(1, pieces.bit_count()))


@pytest.mark.parametrize(("k", "n", "is_worth_it"), [(512, 4096, True), (6144, 12288, False)])
def test_a_cut_is_replayed_only_if_its_gemm_is_short(k, n, is_worth_it):
    (part, *_) = plan(ReduceScatter("fused", rows=256, k=k, n=n), 8)
    assert is_worth_replaying(cut(part.schedule).steps, 132) == is_worth_it


@pytest.mark.ranks(2)
def test_a_fused_scatter_that_is_cut_gives_the_same_result(device):
    buffer = world_buffer(device)
    problem = make_problem(fo.gemm_reduce_scatter, buffer)
    expected = problem.run(buffer, method="fused")

    def run_cut(plan, machine, addresses, rank):
        for step in cut(plan.schedule).steps:
            machine.run(step)

    with mock.patch.object(Plan, "run_on_cpu", run_cut):
        assert torch.equal(problem.run(buffer, method="fused"), expected)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_the_edges_have_events_of_their_own(case):
    steps = plan(case, WORLD)[0].schedule.steps
    events = [each.event for each in (*graph_edges(steps), *steps) if hasattr(each, "event")]
    recorded = sum(isinstance(step, RecordEvent) for step in steps)
    assert len(set(events)) == recorded + len(graph_edges(steps))
