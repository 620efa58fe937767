"""Random sequences of calls, with random delays, across real processes."""

import random

import pytest
import soak
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support.operations import TOLERANCE
from support.rank_pool import pool
from support.workload import (
    METHODS,
    OPERATIONS,
    WEIGHT_SCALINGS,
    Call,
    Step,
    case_for,
    run_steps,
    wrong_steps,
)

import fp8overlap as fo

IPC = pytest.param("ipc", marks=pytest.mark.gpu)

calls = st.builds(
    Call,
    st.sampled_from(OPERATIONS),
    st.sampled_from([1, 3, 16, 48, 129, 272]),
    st.sampled_from(list(WEIGHT_SCALINGS)),
    st.sampled_from(METHODS),
)
sequences = st.lists(
    st.builds(
        Step, calls, st.integers(0, 3), st.sampled_from([0, 0, 1, 8]), st.booleans(), st.booleans()
    ),
    min_size=6,
    max_size=16,
)


def play(me, transport, steps):
    with fo.UserBuffer(device=me.device, transport=transport, timeout=60) as buffer:
        assert not wrong_steps(steps, run_steps(buffer, steps))


@pytest.mark.parametrize(
    "transport", [IPC, "host", pytest.param("collective", marks=pytest.mark.cpu)]
)
@settings(
    max_examples=10,
    deadline=None,
    derandomize=True,
    database=None,
    # Shrinking would replace the ranks after each failing try.
    phases=[Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
@given(world=st.integers(2, 4), steps=sequences)
def test_random_sequences(transport, world, steps):
    pool.run(play, transport, steps, world=world)


def soak_briefly(me, transport):
    with fo.UserBuffer(device=me.device, transport=transport, timeout=60) as buffer:
        return soak.soak([buffer], 100, seed=1, large_share=0)


@pytest.mark.parametrize("transport", ["auto", pytest.param("collective", marks=pytest.mark.gpu)])
def test_short_soak(transport):
    assert pool.run(soak_briefly, transport) == {0: 0, 1: 0, 2: 0}


def use_a_stale_shard(me):
    """Rank 1 sends the data that the previous call of this kind had."""
    with fo.UserBuffer(device=me.device) as buffer:
        fresh, stale = (case_for(buffer, Call(), variant) for variant in (1, 0))
        result = fo.all_gather_gemm((stale if me.rank == 1 else fresh).x, fresh.weight, buffer)
        return fresh.error_of(result)


@pytest.mark.cpu
def test_the_check_catches_a_stale_shard():
    assert all(error > 100 * TOLERANCE for error in pool.run(use_a_stale_shard).values())


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["ipc", "host"])
def test_calls_alternate_between_two_streams_while_one_rank_is_late(transport):
    generator = random.Random(0)
    steps = [
        Step(
            Call(generator.choice(OPERATIONS), 128, method=generator.choice(METHODS)),
            late_rank=1,
            delay_ms=2,
            on_device=index % 4 < 2,
            side_stream=index % 2 == 1,
        )
        for index in range(100)
    ]
    pool.run(play, transport, steps, world=2)
