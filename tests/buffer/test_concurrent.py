"""Ranks that run at the same time, under MPS, with one hardware queue and with eight.

No call may stall because a waiting kernel holds the SMs that its release needs.
"""

import itertools
import time

import pytest
import soak
import torch
import torch.distributed as dist
from support.operations import (
    OPERATIONS,
    Tally,
    make_problem,
    methods,
    plan_for_separate_gpus,
    same_bits,
    world_buffer,
)
from support.workload import lag

import fp8overlap as fo
from fp8overlap._native import core
from fp8overlap._schedule.strategy import PER_SHARD

pytestmark = pytest.mark.mps

TIMEOUT_S = 20


def captured(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return graph, results


@pytest.mark.ranks(2, 4, 8, queues=(1, 8))
def test_the_ranks_run_side_by_side_and_the_planner_knows_their_sms(device, world):
    topology = world_buffer(device)._transport.topology
    shared = torch.cuda.device_count() < world
    assert topology.num_sms == torch.cuda.get_device_properties(device).multi_processor_count
    assert core.is_under_mps(device.index) == shared
    assert topology.sends_need_sms or not shared  # The link test has found that out.
    assert topology.timings is not None
    assert topology.link_rate > 5


@pytest.mark.ranks(2, 4, 8, queues=(1, 8))
@pytest.mark.parametrize("transport", ["ipc", "host"])
@pytest.mark.parametrize("sends_first", [True, False])
def test_every_operation_and_method_back_to_back(device, world, transport, sends_first):
    """Eagerly and captured. The first shape has few tokens and a tile for every SM."""
    with fo.UserBuffer(device=device, transport=transport, timeout=TIMEOUT_S) as buffer:
        topology = buffer._transport.topology
        buffer._transport.topology = topology._replace(sends_need_sms=sends_first, timings=None)
        shapes = [((8, 256), 8192), ((1100 // world, 128), 4096)]
        problems = [
            make_problem(operation, buffer, shard, n)
            for operation, (shard, n) in itertools.product(OPERATIONS, shapes)
        ]
        cases = list(itertools.product(problems, methods(buffer)))

        def run_all():
            return [problem.run(buffer, method=method) for problem, method in cases]

        first = run_all()
        graph, replayed = captured(run_all)
        with Tally() as tally:
            for (problem, method), result in zip(cases, first, strict=True):
                tally.close_to(f"{problem.operation.__name__} {method}", result, problem.expected)
            for late in range(3):
                lag(device, 2 * (buffer.rank == late))
                eager = run_all()
                for result in replayed:
                    result.fill_(torch.nan)
                lag(device, 2 * (buffer.rank == late))
                graph.replay()
                for index, result in enumerate([*eager, *replayed]):
                    tally.equal(f"call {index} of round {late}", result, first[index % len(first)])
            buffer.synchronize()


@pytest.mark.ranks(2, queues=(1, 8))
@pytest.mark.parametrize("operation", OPERATIONS[:2], ids=lambda each: each.__name__)
def test_an_attempt_gives_up_on_a_late_peer_and_its_completion_gives_the_same_bits(
    device, operation
):
    buffer = world_buffer(device)
    problem = make_problem(operation, buffer, (1100, 128), 4096)
    link = buffer._transport.link
    gave_up, results = [], []
    for delay_ms in (0, 0, 0, 0, 100):
        buffer.synchronize()
        dist.all_reduce(torch.zeros(1))
        lag(device, 20)
        problem.run(buffer, method="fused")  # The ranks leave this call together.
        lag(device, delay_ms * buffer.rank)
        results.append(problem.run(buffer, method="fused"))
        buffer.synchronize()
        gave_up.append(link.gave_up())
    assert not all(gave_up[:-1])
    assert gave_up[-1] or buffer.rank == 1
    assert all(same_bits(result, results[0]) for result in results)
    with Tally() as tally:
        tally.close_to("late", results[-1], problem.expected)


@pytest.mark.ranks(2, 4, queues=(1, 8))
@pytest.mark.parametrize("transport", ["ipc", "host"])
def test_two_buffers_on_two_streams_with_another_stream_late_on_each_rank(device, transport):
    streams = [torch.cuda.Stream() for _ in range(2)]
    options = {"device": device, "transport": transport, "timeout": TIMEOUT_S}
    with fo.UserBuffer(**options) as first, fo.UserBuffer(**options) as second, Tally() as tally:
        buffers = (first, second)
        for buffer in buffers:
            plan_for_separate_gpus(buffer)
        shapes = [((1100, 128), 4096), ((100, 128), 4096)]
        problems = [make_problem(each, first, *s) for each in OPERATIONS for s in shapes]
        torch.cuda.synchronize()
        for problem, method in itertools.product(problems, ("auto", "fused", "sequential")):
            for delay_ms in (0, 10):  # Growth and lazy loading come first.
                for index, (buffer, stream) in enumerate(zip(buffers, streams, strict=True)):
                    with torch.cuda.stream(stream):
                        lag(device, delay_ms * (index == buffer.rank % 2))
                        result = problem.run(buffer, method=method)
                        tally.close_to(method, result, problem.expected)
                torch.cuda.synchronize()


@pytest.mark.ranks(2, queues=(8,))
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.__name__)
def test_nccl_gets_an_sm_while_a_call_waits_for_a_rank_that_waits_for_nccl(device, operation):
    buffer, side = world_buffer(device), torch.cuda.Stream()
    problem = make_problem(operation, buffer, (1100, 128), 4096)
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    problem.run(buffer, method="fused")
    torch.cuda.synchronize()
    if buffer.rank == 1:
        dist.all_reduce(total)
        torch.cuda.synchronize()
    result = problem.run(buffer, method="fused")
    if buffer.rank == 0:
        time.sleep(0.05)
        with torch.cuda.stream(side):
            dist.all_reduce(total)
    buffer.synchronize()
    torch.cuda.synchronize()
    assert total.item() == 4
    with Tally() as tally:
        tally.close_to("beside NCCL", result, problem.expected)


@pytest.mark.ranks(2, queues=(8,))
def test_no_signal_waits_for_a_large_copy_to_the_host(device):
    """With this method streams wait, on flags in host memory."""
    buffer, side = world_buffer(device), torch.cuda.Stream()
    problem = make_problem(fo.all_gather_gemm, buffer, (256, 512), 4096, (None, None))
    source = torch.zeros(512 << 20, dtype=torch.uint8, device=device)
    target = torch.empty(512 << 20, dtype=torch.uint8, pin_memory=True)
    ahead = []
    for _ in range(5):
        torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))
        with torch.cuda.stream(side):
            for _ in range(4):
                target.copy_(source, non_blocking=True)
        problem.run(buffer, method=PER_SHARD)
        torch.cuda.current_stream().synchronize()
        ahead.append(not side.query())
    torch.cuda.synchronize()
    assert sum(ahead) >= 3, ahead


@pytest.mark.ranks(4, queues=(1, 8))
def test_a_short_soak(device):
    options = {"device": device, "timeout": TIMEOUT_S}
    with fo.UserBuffer(**options) as first, fo.UserBuffer(**options) as second:
        plan_for_separate_gpus(second)
        core.forget_replays()
        assert soak.soak([first, second], 2500, seed=0, nccl=dist.group.WORLD) == 0
        assert core.replay_counts()["replayed"] >= 20
