"""Set-up on groups and machines that are not as simple as they could be."""

import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import SUPPORT
from support.rank_pool import concurrent_pool, pool
from support.workload import METHODS, OPERATIONS, Call, check_call, lag

import fp8overlap as fo
from fp8overlap._buffer import connect, link_checks
from fp8overlap._schedule import probe, steps
from fp8overlap.testing import launch


def meet_under_other_names(me):
    """A split group's name is a hash of how many groups its rank has joined."""
    group, twin = dist.new_group([0, 2]), dist.new_group([0, 2])
    if me.rank == 1:
        return
    group._set_group_name(f"hash{me.rank}")
    own_store = dist.PrefixStore(group.group_name, me.store)
    real = fo._torch.store_of
    with mock.patch.object(fo._torch, "store_of", lambda g: own_store if g is group else real(g)):
        for each in (group, twin, group):
            with fo.UserBuffer(each, device=me.device, timeout=20) as buffer:
                check_call(buffer)


@pytest.mark.cpu
def test_a_group_whose_name_and_store_differ_by_rank():
    pool.run(meet_under_other_names)


@pytest.mark.gpu
def test_a_split_group_after_a_group_that_left_a_rank_out():
    assert launch(2, SUPPORT / "split_group.py", timeout=120).stdout.count("right") == 2


@pytest.mark.parametrize(
    ("atomic_gpus", "expected"),
    [
        ({"a": "ab", "b": "ab"}, True),
        ({"a": "abc", "b": "abd"}, True),
        ({"a": "a", "b": "b"}, False),  # PCIe, or ranks that see only their own GPU.
        ({"a": "ab", "b": "b"}, False),
        ({"a": "ab", "b": "ab", "c": "cd", "d": "cd"}, False),  # Bridges between pairs.
    ],
)
def test_stores_are_atomic_only_if_they_are_between_all_gpus(atomic_gpus, expected):
    records = [{"gpu": gpu, "atomic_gpus": list(others)} for gpu, others in atomic_gpus.items()]
    assert connect.stores_are_atomic(records) == expected
    assert connect.stores_are_atomic([records[0], records[0]])  # Two ranks on one GPU.


def set_up_without_atomics(me):
    with (
        mock.patch.object(connect, "stores_are_atomic", return_value=False),
        fo.UserBuffer(device=me.device) as buffer,
    ):
        assert not buffer._transport.topology.stores
        assert buffer._transport._header_bytes < fo._native.core.mailbox_bytes
        for operation in OPERATIONS:
            check_call(buffer, Call(operation, method="auto"))


def test_gpus_without_native_atomics_get_no_mailboxes():
    pool.run(set_up_without_atomics)


@pytest.mark.gpu
def test_a_rank_names_its_own_gpu_as_atomic(device):
    assert connect.stores_are_atomic([connect.describe_rank(device, "auto", 0)])
    assert not fo._native.core.has_native_atomics(device.index, torch.cuda.device_count())
    assert torch.ones(1, device=device).item() == 1  # The failed query has left no error behind.


def set_up_while_busy(me):
    lag(me.device, 0.001)
    torch.cuda.synchronize()
    me.meet("ready")
    started = time.monotonic()
    lag(me.device, 6000 * (me.rank == 1))
    with mock.patch.object(connect, "_LINK_TEST_S", 3.0), warnings.catch_warnings():
        warnings.simplefilter("error")
        with fo.UserBuffer(device=me.device) as buffer:
            assert time.monotonic() - started > 4
            assert buffer.transport == "ipc"
            check_call(buffer)


@pytest.mark.gpu
def test_set_up_waits_for_a_busy_stream():
    pool.run(set_up_while_busy, world=2)


def set_up_where_graphs_stall(me):
    """Rank 1's captured signals go missing, unless all its steps are on one stream."""
    queue = link_checks._CapturedPlan.queue
    transports = []

    def without_signals(plan, addresses, stream, link):
        if me.rank == 1 and not transports[-1].safe:
            kept = tuple(s for s in plan.schedule.steps if not isinstance(s, steps.Signal))
            plan = type(plan)(plan.name, plan.schedule._replace(steps=kept), plan.device)
        queue(plan, addresses, stream, link)

    def prove(transport):
        transports.append(transport)
        link_checks._exchange(transport, probe.gather, transport.topology)

    with (
        mock.patch.object(link_checks._CapturedPlan, "queue", without_signals),
        mock.patch.object(link_checks, "_exchange_in_each_way", prove),
        mock.patch.object(connect, "_LINK_TEST_S", 3.0),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        buffer = fo.UserBuffer(device=me.device)
    with buffer:
        assert (buffer.transport, buffer._transport.safe) == ("ipc", True)
        for operation in OPERATIONS:
            for method in METHODS:
                check_call(buffer, Call(operation, 9000, method=method))
    return [str(each.message) for each in caught]


@pytest.mark.mps
def test_a_machine_on_which_the_real_configuration_stalls_gets_the_safe_mode():
    with concurrent_pool:
        heard = concurrent_pool.run(set_up_where_graphs_stall, world=2)
    (warning,) = heard[0]
    assert "cannot overlap on this machine" in warning and "safe mode" in warning
    assert not heard[1]
