"""The cache of prepared calls has no cliff, and a bound."""

import gc
import itertools
import os
import random
from unittest import mock

import pytest
import torch
from support.layers import Block, shard
from support.schedules import Backward, Forward, Layer

import fp8overlap as fo
from fp8overlap._ops import prepared
from fp8overlap._ops.cache import RandomEvictionCache
from fp8overlap._schedule.topology import Topology


def counting_plans():
    return mock.patch.object(prepared, "Plan", wraps=prepared.Plan)


def without_the_cpu_executor():
    """Calls are still planned and cached, but on the CPU they compute nothing."""
    return mock.patch.object(prepared.Plan, "run_on_cpu", lambda *arguments, rank: None)


def test_cycling_through_512_token_counts_replans_nothing(device):
    block, x = Block(device, fo.Recipe("block")), shard(0, device, 512)

    def cycle():
        with without_the_cpu_executor(), counting_plans() as plans:
            for count in range(1, 513):
                block(x[:count].requires_grad_()).sum().backward()
        return plans.call_count

    prepared.cache.clear()
    assert (cycle(), cycle()) == (4 * 512, 0)


@pytest.mark.cpu
def test_512_token_counts_of_a_transformer_block_on_eight_ranks_fit():
    shapes = [("column", 8192, (1024, 128, 128)), ("row", 1024, (8192,))]
    shapes += [("column", 8192, (3584, 3584)), ("row", 3584, (8192,))]
    weights = []
    for rows, (kind, k, ns) in itertools.product(range(16, 2048, 128), shapes):
        for case in (Forward, Backward):
            call = case(Layer(kind, method="auto", rows=rows, k=k, ns=ns)).plan(Topology(3, 8))
            weights.append(prepared.Plan("layer", call.schedule, torch.device("cpu")).num_bytes)
    assert sum(weights) * 512 / 16 <= prepared.cache.capacity


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.cpu
def test_memory_stays_flat_beyond_the_capacity():
    x, sizes = torch.ones(9000, 16, dtype=torch.bfloat16), []
    # The CPU executor is left out: its temporaries grow with the token count.
    with (
        mock.patch.object(prepared, "cache", RandomEvictionCache(4 << 20)) as cache,
        without_the_cpu_executor(),
    ):
        for start in (0, 3000, 6000):
            for count in range(start, start + 3000):
                fo.gemm(x[:count], x[:8])
            sizes.append(resident_bytes())
    assert 0.99 < cache.weight / cache.capacity <= 1
    assert sizes[2] - sizes[1] < 4 << 20  # Kept, these 3000 calls would take over 10 MiB.


@pytest.mark.cpu
def test_a_cached_call_leaves_the_garbage_collector_few_objects():
    """Every full collection visits them. The schedule of one of these calls has over 100."""
    block, x = fo.MLP(32, 64, norm=torch.nn.RMSNorm(32)), torch.ones(200, 32)

    def objects_after(token_counts):
        for count in token_counts:
            block(x[:count].requires_grad_()).sum().backward()
        gc.collect()
        return len(gc.get_objects())

    with without_the_cpu_executor():
        before, after = objects_after([1]), objects_after(range(100, 200))
    assert (after - before) / (2 * 100) < 25


@pytest.mark.parametrize(("length", "most_misses"), [(100, 0), (101, 0.05), (120, 0.4)])
def test_misses_grow_from_zero_as_a_cycle_outgrows_the_cache(length, most_misses):
    cache, misses, state = RandomEvictionCache(100), 0, random.getstate()
    for turn in range(20):
        for key in range(length):
            if cache.get(key) is None:
                cache.put(key, True, 1)
                misses += turn > 0
    assert misses <= most_misses * 19 * length
    assert cache.weight == 100 and random.getstate() == state
