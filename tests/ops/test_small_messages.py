"""Small collectives, each of which is one kernel."""

import pytest
import torch
from support.operations import (
    OPERATIONS,
    PAIRINGS,
    Tally,
    embedded,
    make_problem,
    of_all_ranks,
    replanned,
    same_bits,
    world_buffer,
)
from support.schedules import AllGather, AllReduce, Forward, Layer, ReduceScatter, plan
from support.workload import lag

import fp8overlap as fo
from fp8overlap._schedule import costs, steps

SPECIAL = [-0.0, 0.0, torch.nan, torch.inf, -torch.inf, 1.0, -2.5, 2.0**-130]


def shots(count):
    return replanned(costs, "is_one_shot", lambda *_: count == 1)


@pytest.mark.cpu
@pytest.mark.parametrize("world", [2, 8, 32])
@pytest.mark.parametrize(
    "case",
    [
        AllReduce("auto", rows=1, k=1024, n=8192),
        AllReduce("auto", rows=256, k=1024, n=8192),
        ReduceScatter("auto", rows=2, k=1024, n=8192),
        AllGather("auto", rows=2, k=8192, ns=(1280,)),
        AllGather("auto", ("1x128", "128x128"), rows=2, k=8192, ns=(1280,)),
        Forward(Layer("column", method="auto", rows=2, k=8192, ns=(1280,))),
    ],
    ids=lambda case: type(case).__name__,
)
def test_one_step_is_all_of_the_communication(case, world):
    found = plan(case, world)[1].schedule.steps
    local = steps.Gemm | steps.Amax | steps.Cast | steps.SmallCast
    (collective,) = (step for step in found if not isinstance(step, local))
    assert isinstance(collective, steps.SmallCollective) and collective.is_call
    assert sum(isinstance(step, steps.Gemm) for step in found) == 1
    assert {step.stream for step in found} == {steps.MAIN}


@pytest.mark.ranks(3, batch="operations")
@pytest.mark.parametrize("pairing", PAIRINGS, ids=str)
def test_results_from_one_thread_block_and_from_many(device, pairing):
    buffer = world_buffer(device)
    large = 8 if device.type == "cuda" else 1
    with Tally() as tally:
        for operation in OPERATIONS:
            for rows, k, n in [(1, 16, 72), (5, 208, 144), (20 * large, 1040, 520)]:
                problem = make_problem(operation, buffer, (rows, k), n, pairing)
                strided = problem._replace(x=embedded(problem.x, 16, 32))
                for late, each in enumerate([problem, strided]):
                    lag(device, 5 * (buffer.rank == late))  # Longer than the blocks' patience.
                    tally.close_to(f"{operation.__name__} {rows}", each.run(buffer), each.expected)


@pytest.mark.ranks(3, batch="operations")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("count", [1, 2])
def test_an_all_reduce_gives_all_ranks_the_same_bits(device, count, dtype):
    buffer = world_buffer(device)
    with shots(count), Tally() as tally:
        for rows in (1, 2, 67):
            problem = make_problem(fo.gemm_all_reduce, buffer, (rows, 64), 1032)
            bias = torch.linspace(-1, 1, 1032, device=device, dtype=dtype)
            wide = torch.full((rows, 1048), torch.nan, device=device, dtype=dtype)
            out = problem.run(buffer, bias=bias, out=wide[:, 8:1040])
            tally.close_to(rows, out, problem.expected + bias)
            tally.untouched(rows, wide[:, :8], wide[:, 1040:])
            assert all(same_bits(each, out.cpu()) for each in of_all_ranks(out.contiguous()))


@pytest.mark.ranks(3, batch="operations")
def test_a_gather_keeps_every_bit_pattern(device, world):
    buffer = world_buffer(device)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(-1, 1024)
    shards = [patterns.roll(rank, 1).to(device) for rank in range(world)]
    weight = torch.ones(8, 1024, device=device, dtype=torch.bfloat16)
    _, gathered = fo.all_gather_gemm(shards[buffer.rank], weight, buffer, return_gathered=True)
    assert same_bits(gathered, torch.cat(shards))


@pytest.mark.ranks(3, batch="operations")
@pytest.mark.parametrize("way", ["one-shot", "two-shot", "scatter"])
def test_sums_of_zeros_of_either_sign_nan_and_infinities(device, world, way):
    """Every combination of two ranks' values, with the third's as the second's."""
    buffer, count = world_buffer(device), len(SPECIAL)
    values = torch.tensor(SPECIAL)
    wanted = values.repeat_interleave(count) if buffer.rank == 0 else values.repeat(count)
    # A product that underflows keeps its sign, where a sum of zeros would not.
    factors = torch.where(wanted == 0, torch.ones(()).copysign(wanted) * 2.0**-126, wanted)
    x = torch.zeros(count**2 * world, 16, dtype=torch.bfloat16)
    x[:, 0] = factors.repeat(world)
    weight = torch.zeros(8, 16, dtype=torch.bfloat16)
    weight[:, 0] = 1
    x, weight = x.to(device), weight.to(device)
    partial = fo.gemm(x, weight, out_dtype=torch.float16)
    assert (partial.signbit() & (partial == 0)).any()
    parts = [each.float() for each in of_all_ranks(partial)]
    expected = (parts[0] + parts[1] + parts[2]).half()
    if way == "scatter":
        result = fo.gemm_reduce_scatter(x, weight, buffer, out_dtype=torch.float16)
        expected = expected.chunk(world)[buffer.rank]
    else:
        with shots(1 if way == "one-shot" else 2):
            result = fo.gemm_all_reduce(x, weight, buffer, out_dtype=torch.float16)
    result, numbers = result.cpu(), ~expected.isnan()
    assert torch.equal(result.isnan(), ~numbers)
    assert same_bits(result[numbers], expected[numbers])
    assert (expected.signbit() & (expected == 0)).any() and expected.isinf().any()


@pytest.mark.mps
@pytest.mark.ranks(2, queues=(8,))
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda each: each.__name__)
def test_the_collective_is_one_kernel(device, operation):
    buffer = world_buffer(device)
    problem = make_problem(operation, buffer, (8, 1024), 1024, (None, None))
    problem.run(buffer)
    buffer.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        problem.run(buffer)
        buffer.synchronize()
    names = [each.name for each in profile.events() if each.device_type.name == "CUDA"]
    assert sum("fp8overlap::" in name and "(" in name for name in names) == 1, names
    assert not any("Memcpy" in name for name in names), names
