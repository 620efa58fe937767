"""The method "auto" times its strategies once for each shape, and all ranks then choose alike.

On the CPU the timings are made up, and differ by rank.
"""

import contextlib
import random
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.operations import Tally, make_problem, of_all_ranks
from support.workload import lag

import fp8overlap as fo
from fp8overlap import _settings
from fp8overlap._buffer import rendezvous, tuning
from fp8overlap._executor import debug, timing
from fp8overlap._executor.plan import Plan
from fp8overlap._ops import prepared
from fp8overlap._schedule import probe, strategy
from fp8overlap._schedule.timings import Timings

GATHER, SCATTER = fo.all_gather_gemm, fo.gemm_reduce_scatter
#: Waits for the peers: one that a busy machine keeps, and one that is meant to run out.
AMPLE_S, BRIEF_S = 15.0, 0.05
#: Rank 0 alone would pick "fused", and rank 1 "sequential".
TIMES = [
    {"stores": 900, "fused": 100, "split": 200, "sequential": 800},
    {"stores": 900, "fused": 700, "split": 300, "sequential": 100},
]


@contextlib.contextmanager
def timed_buffer(device, patience_s=AMPLE_S, transport="auto"):
    """Yields a buffer, and the list of the races that it has run."""
    races = []

    def race(variants, *arguments, **options):
        races.append(list(variants))
        for variant in variants.values():
            variant()
        return {name: timing.Timing([TIMES[buffer.rank][name]], 0) for name in variants}

    with (
        fo.UserBuffer(device=device, transport=transport, timeout=60) as buffer,
        mock.patch.object(tuning, "_PATIENCE_S", patience_s),
        mock.patch.object(timing, "race", race),
        mock.patch.object(strategy, "_LEAST_TIMED_FLOPS", 1e6),
        mock.patch.object(_settings.current, "autotune", True),
    ):
        transport = buffer._transport
        transport.topology = transport.topology._replace(timings=Timings(), sends_need_sms=False)
        yield buffer, races


def first_line(problem, buffer):
    """What the debugging flag says of the call. Its result must be right."""
    with fo.debug_alignment(), mock.patch.object(debug.sys, "stderr") as stderr, Tally() as tally:
        tally.close_to("result", problem.run(buffer), problem.expected)
    return stderr.write.call_args_list[0].args[0]


@pytest.mark.ranks(2, batch="operations")
@pytest.mark.parametrize("operation", [GATHER, SCATTER], ids=lambda each: each.__name__)
def test_the_slowest_ranks_times_decide_once_for_all_token_counts(device, operation):
    with timed_buffer(device) as (buffer, races):
        assert "timed" not in first_line(make_problem(operation, buffer, (1, 208)), buffer)
        assert not races  # That call was too small to tell anything.
        line = first_line(make_problem(operation, buffer, (64, 208)), buffer)
        assert re.search(r": split, .*timed on 128 tokens: .*split 300 us", line), line
        assert "sequential 800 us" in line
        (methods,) = races
        assert "sequential" in methods and len(methods) >= 3
        for rows, is_near in [(70, True), (64, True), (300, False)]:
            if buffer.rank:
                prepared.cache.clear()
            line = first_line(make_problem(operation, buffer, (rows, 208)), buffer)
            assert ("timed on 128 tokens" in line) == is_near
        assert len(races) == 1
        first_line(make_problem(operation, buffer, (64, 224)), buffer)
        assert len(races) == 2


@pytest.mark.ranks(2, batch="operations")
@pytest.mark.parametrize("reason", ["autotuning is off", "no memory"])
def test_if_one_rank_cannot_time_none_does(device, reason):
    patch = mock.patch.object(_settings.current, "autotune", False)
    if reason == "no memory":
        patch = mock.patch.object(tuning.torch, "ones", side_effect=torch.OutOfMemoryError)
    with timed_buffer(device) as (buffer, races):
        problem = make_problem(GATHER, buffer, (64, 208))
        with patch if buffer.rank else contextlib.nullcontext():
            assert "timed" not in first_line(problem, buffer)
        prepared.cache.clear()
        assert "timed" not in first_line(problem, buffer)
        assert not races


@pytest.mark.ranks(2, batch="operations")
def test_a_rank_that_times_another_call_is_reported(device):
    with pytest.raises(fo.PeerError) as caught, timed_buffer(device) as (buffer, _):
        make_problem(GATHER, buffer, (64, 208 + 16 * buffer.rank)).run(buffer)
        buffer.synchronize()
    assert re.search(r"rank 0 called all_gather_gemm\(.*\[timing strategies\]", str(caught.value))


@pytest.mark.ranks(2, batch="operations")
@pytest.mark.parametrize("transport", ["auto", pytest.param("collective", marks=pytest.mark.cpu)])
def test_a_rank_that_times_nothing_is_reported(device, transport):
    with (
        pytest.raises(fo.PeerError, match=r"disagree.*method=split"),
        timed_buffer(device, BRIEF_S, transport) as (buffer, _),
    ):
        make_problem(GATHER, buffer, (64, 208)).run(buffer, method=("auto", "split")[buffer.rank])
        buffer.synchronize()


def call_ahead_of_the_last_rank(problem, buffer):
    """The last rank starts its call only once the others' hosts have got to queueing theirs."""
    transport, is_last = buffer._transport, buffer.rank == buffer.world_size - 1
    run = transport.run

    def run_after_barrier(plan, *arguments):
        assert "timing" not in plan.contract
        if not is_last:
            dist.barrier(hosts)
        run(plan, *arguments)

    hosts = dist.new_group(backend="gloo")
    if is_last:
        dist.barrier(hosts)
    with mock.patch.object(transport, "run", run_after_barrier):
        assert "timed" not in first_line(problem, buffer)
    dist.destroy_process_group(hosts)


@pytest.mark.ranks(2, batch="operations")
@pytest.mark.parametrize("transport", ["auto", pytest.param("collective", marks=pytest.mark.cpu)])
@pytest.mark.parametrize("num_misses", [2, 3])
def test_a_call_goes_on_without_a_late_peer_and_three_calls_try(device, transport, num_misses):
    with timed_buffer(device, BRIEF_S, transport) as (buffer, races):
        problem = make_problem(GATHER, buffer, (64, 208))
        for _ in range(num_misses):
            call_ahead_of_the_last_rank(problem, buffer)
        with mock.patch.object(tuning, "_PATIENCE_S", AMPLE_S):
            assert ("timed" in first_line(problem, buffer)) == (num_misses < 3)
        assert len(races) == (num_misses < 3)


@pytest.mark.ranks(3, batch="operations")
def test_ranks_agree_on_a_meeting_however_narrowly_they_miss_it(device):
    delays, outcomes = random.Random(dist.get_rank()), []
    with fo.UserBuffer(device=device, timeout=60) as buffer:
        sockets = buffer._transport.sockets
        for limit_s in [0.002] * 150 + [AMPLE_S]:
            time.sleep(delays.uniform(0, 0.004))
            outcomes.append(rendezvous.meet(sockets, "test", limit_s, lambda: None))
            answers = sockets.exchange({"met": outcomes[-1]}, "test")
            assert all(answer == {"met": outcomes[-1]} for answer in answers.values())
    assert outcomes[-1] and not all(outcomes)


@pytest.mark.ranks(2, batch="operations")
def test_timing_leaves_a_layers_state_and_the_random_numbers_alone(device):
    def step(buffer):
        torch.manual_seed(0)
        options = {"device": device, "dtype": torch.bfloat16, "recipe": fo.Recipe("delayed")}
        layer = fo.ColumnParallelLinear(208, 288, group=buffer, **options)
        x = torch.randn(64, 208, device=device, dtype=torch.bfloat16, requires_grad=True)
        layer(x).sum().backward()
        return layer.amax_history, torch.rand(1), torch.rand(1, device=device)

    with fo.UserBuffer(device=device) as plain, timed_buffer(device) as (buffer, races):
        plain._transport.topology = plain._transport.topology._replace(timings=None)
        assert all(map(torch.equal, step(plain), step(buffer)))
        assert len(races) == 2  # The gather forward, and the scatter backward.


@pytest.mark.mps
@pytest.mark.ranks(2, 4, queues=(8,))
@mock.patch.object(tuning, "_PATIENCE_S", AMPLE_S)
def test_real_timings_agree_and_a_capture_starts_none(device):
    with fo.UserBuffer(device=device, timeout=30) as buffer:
        known = buffer._transport.topology.timings.known
        problem = make_problem(GATHER, buffer, (1024, 512), 1024)
        assert "timed on" in first_line(problem, buffer)
        (timed,) = known.values()
        times = torch.tensor(list(timed.times.values()))
        assert all(torch.equal(times, each) for each in of_all_ranks(times))
        assert ((times > 1) & (times < 1e5)).all()

        problem, graph = make_problem(SCATTER, buffer, (256, 1024), 1024), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = problem.run(buffer)
        graph.replay()
        assert list(known.values())[1:] == [None]
        with Tally() as tally:
            tally.close_to("captured", result, problem.expected)


@pytest.mark.mps
@pytest.mark.ranks(2, queues=(8,))
def test_without_autotuning_no_measurement_enters_the_plans(device):
    with mock.patch.object(_settings.current, "autotune", torch.distributed.get_rank() == 0):
        for transport, rates in [("ipc", (25, 370)), ("host", (25,))]:
            with fo.UserBuffer(device=device, transport=transport) as buffer:
                assert buffer._transport.topology.timings is None
                assert buffer._transport.topology.link_rate in rates


@pytest.mark.mps
@pytest.mark.ranks(2, queues=(8,))
def test_a_first_call_needs_no_peer_whose_host_waits_for_it(device):
    hosts = dist.new_group(backend="gloo")
    with fo.UserBuffer(device=device, timeout=10) as buffer, Tally() as tally:
        topology = buffer._transport.topology
        problem = make_problem(GATHER, buffer, (1024, 512), 1024)
        with mock.patch.object(buffer._transport, "topology", topology._replace(timings=None)):
            problem.run(buffer)  # Growth and the loading of kernels may block the host.
        if buffer.rank:
            dist.barrier(hosts)
        result = problem.run(buffer)
        if not buffer.rank:
            dist.barrier(hosts)
        tally.close_to("missed", result, problem.expected)
        assert not topology.timings.known
        dist.barrier(hosts)
        assert "timed on" in first_line(problem, buffer)


@pytest.mark.mps
@pytest.mark.ranks(2, queues=(8,))
def test_timing_waits_for_no_busy_stream(device):
    with timed_buffer(device, BRIEF_S) as (buffer, races), Tally() as tally:
        problem = make_problem(GATHER, buffer, (64, 208))
        dist.barrier()
        lag(device, 500 * buffer.rank)
        tally.close_to("behind other work", problem.run(buffer), problem.expected)
        assert not races


@pytest.mark.mps
@pytest.mark.ranks(2, queues=(8,))
def test_an_exchange_after_a_capture_waits_for_no_other_stream(device):
    with fo.UserBuffer(device=device, timeout=30) as buffer:
        transport, problem = buffer._transport, make_problem(GATHER, buffer, (64, 208))
        gather = Plan("test", probe.gather(transport.topology), device)
        problem.run(buffer)
        transport.largest(gather, [0.0])
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            problem.run(buffer)
        with torch.cuda.stream(other := torch.cuda.Stream()):
            lag(device, 1500)
        assert transport.largest(gather, [float(buffer.rank)]) == [1.0]
        assert not other.query()
