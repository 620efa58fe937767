"""Several collectives in one schedule, and kernels that store to peers: proved, and really run."""

import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.checker import Rule
from support.operations import Tally, exact, methods, poisoned, randn, transports, world_buffer
from support.schedules import METHODS, ROUTES, Chain, KernelStores, plan, prove

import fp8overlap as fo
from fp8overlap._executor.plan import Plan
from fp8overlap._native import core
from fp8overlap._ops import prepared
from fp8overlap._schedule import steps
from fp8overlap._schedule.builder import Builder
from fp8overlap._schedule.gather import Gather
from fp8overlap._schedule.memory import EVERY, HEAP, Operand, Type, View
from fp8overlap._schedule.shards import Shards
from fp8overlap._schedule.topology import MAX_RANKS, Topology

from .test_checker import change, move, objection, remove, with_fault

ROWS = [32, (7, 0, 134)]


@pytest.mark.cpu
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("method", METHODS)
def test_two_gathers_and_two_scatters_follow_the_protocol(route, method):
    fuses = method == "fused"
    if fuses and route == "collective":
        with pytest.raises(ValueError, match='"fused" cannot serve'):
            plan(Chain(method), 2, route)
        return
    for world, scaling, rows in itertools.product((2, 3), ("tensor", "block", None), ROWS):
        if scaling or not fuses:
            prove(Chain(method, scaling, rows), world, route)
    prove(Chain(method, "row", (0, 6, 32, 2), sequences=2), 8, route)


def channels_of(schedule):
    return {step.flag.channel for step in schedule.steps if isinstance(step, steps.Signal)}


@pytest.mark.cpu
def test_each_collective_has_a_channel_and_the_call_one_frame():
    schedule = plan(Chain(), 3)[0].schedule
    kinds = [type(step) for step in schedule.steps]
    assert channels_of(schedule) == {0, 1, 2, 3}
    assert [kinds.count(each) for each in (steps.Begin, steps.Share, steps.Finish)] == [1, 1, 1]
    assert len(schedule.choices) == 4


@pytest.mark.cpu
def test_the_second_gather_needs_its_own_scales():
    call = plan(Chain(), 3)
    assert objection([with_fault(call, remove(steps.Share))]).rule == Rule.ARRIVAL


@pytest.mark.cpu
def test_scopes_reuse_scratch_and_wait_for_its_readers(monkeypatch):
    monkeypatch.setattr("fp8overlap._schedule.builder._PACKED_BYTES", 1 << 40)  # Only scopes.
    scoped, flat = (plan(Chain(rows=4096, features=1024, scoped=s), 3) for s in (True, False))
    # Without scopes, each scatter's partial sums take 24 MiB of their own.
    assert scoped[0].schedule.scratch_bytes < flat[0].schedule.scratch_bytes - (24 << 20)
    # The first wait for the sends is the one that ends the first scope.
    schedule = plan(Chain("sequential"), 3)
    hasty = with_fault(schedule, remove(steps.WaitEvent, steps.MAIN))
    assert objection([hasty]).rule == Rule.OVERWRITE


@pytest.mark.cpu
def test_the_checker_follows_a_kernels_stores_to_a_peer():
    call = plan(KernelStores(), 3)
    prove(KernelStores(), 3)

    def aim_at(rank):
        def edit(step):
            ((source, target),) = step.moves
            return {"moves": (steps.Move(source, target._replace(first=target.first.on(rank))),)}

        return change(steps.Repack, edit)

    for fault, rule in [
        (move((steps.Share,), (steps.Repack,)), Rule.ARRIVAL),
        (move((steps.Repack,), (steps.Begin,)), Rule.OVERWRITE),
        (aim_at(1), Rule.OVERWRITE),
        (aim_at(EVERY), Rule.FORM),
    ]:
        assert objection([with_fault(call, fault)]).rule == rule


def test_the_builders_limits_are_the_extensions():
    assert core.limits == {
        "ranks": MAX_RANKS,
        "channels": steps.MAX_CHANNELS,
        "stores": steps.MAX_STORES,
        "outputs": steps.MAX_OUTPUTS,
        "fused_weights": steps.MAX_FUSED_WEIGHTS,
        "round_bytes": steps.MAX_ROUND_BYTES,
    }


@pytest.mark.cpu
def test_the_builder_keeps_to_its_limits_while_planning():
    builder, row = Builder(Topology(0, 2)), View.dense("x", 1, 4, Type.FP32)
    for _ in range(steps.MAX_STORES + 1):
        builder.store(row, builder.matrix(1, 4, Type.FP32, HEAP).on(EVERY))
    for _ in range(steps.MAX_CHANNELS):
        Gather(builder, Shards((1, 1)), 4, Type.FP32, None).send(Operand(row), "stream")
    with pytest.raises(ValueError, match="at most 8 channels"):
        Gather(builder, Shards((1, 1)), 4, Type.FP32, None)
    with pytest.raises(ValueError, match="at most 20 outputs"):
        builder.finish([row] * 21)
    stores = [len(step.stores) for step in builder.finish().steps if hasattr(step, "stores")]
    assert stores == [steps.MAX_STORES, 1]


def run(case, buffer, tensors):
    compiled = Plan("test", case.plan(buffer._transport.topology).schedule, buffer.device)
    with mock.patch.object(prepared, "_plan_for", return_value=compiled):
        prepared.run(SimpleNamespace(name="test"), tensors, buffer._name)
    return tensors["out"]


@pytest.mark.ranks(3, batch="operations")
@pytest.mark.parametrize("rows", [(32, 32, 32), (7, 0, 134)], ids=str)
def test_two_gathers_and_two_scatters_run(device, world, rows):
    rank, names = world_buffer(device).rank, ("up0", "down0", "up1", "down1")

    def weights_of(owner):
        return {n: randn(10 * owner + i, 64, 64, device=device) / 8 for i, n in enumerate(names)}

    x = randn(99, sum(rows), 64, device=device)
    expected, everyone = exact(x), [weights_of(owner) for owner in range(world)]
    for up, down in (names[:2], names[2:]):
        expected = sum(expected @ exact(each[up]).T @ exact(each[down]).T for each in everyone)
    # Four GEMMs in a row, each of which errs by 0.004 in bf16 and by 0.045 in FP8.
    with Tally() as tally:
        for transport, scaling in itertools.product(transports(device), ("tensor", "block", None)):
            buffer = world_buffer(device, transport)
            for method in methods(buffer, (scaling, scaling), gathers=True):
                out = poisoned(rows[rank], 64, device=device)
                tensors = {"x": x.split(rows)[rank].clone(), "out": out, **everyone[rank]}
                run(Chain(method, scaling, rows), buffer, tensors)
                label, mine = (transport, scaling, method), expected.split(rows)[rank]
                tally.close_to(label, out, mine, 0.09 if scaling else 0.008)


@pytest.mark.ranks(3, batch="operations")
def test_a_kernel_stores_to_a_peer(device, world):
    with Tally() as tally:
        for transport, seed in itertools.product(transports(device)[:-1], (0, 10)):
            buffer = world_buffer(device, transport)
            x, theirs = (
                randn(seed + (buffer.rank + d) % world, 5, 24, device=device) for d in (0, 1)
            )
            out = poisoned(5, 24, device=device, dtype=torch.float32)
            tally.equal(transport, run(KernelStores(), buffer, {"x": x, "out": out}), theirs)


@pytest.mark.ranks(2, batch="operations")
def test_ranks_that_chose_different_strategies_raise(device):
    x = randn(0, 16, 64, device=device)
    with pytest.raises(fo.PeerError) as caught, fo.UserBuffer(device=device, timeout=30) as buffer:
        # Rank 1 believes that its GPU is no Hopper, so "auto" splits.
        transport = buffer._transport
        transport.topology = transport.topology._replace(
            hopper=not buffer.rank, link_rate=1e9, stores=False
        )
        fo.gemm_reduce_scatter(x, x, buffer)
    assert "[reduce-scatter: sequential]" in str(caught.value)
    assert "[reduce-scatter: split]" in str(caught.value)
