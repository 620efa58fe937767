"""What a buffer takes from the machine, whom it lets in, and what it does when refused."""

import contextlib
import gc
import os
import resource
import signal
import stat
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.operations import operand, randn
from support.rank_pool import RankPool, pool
from support.sockets import listening_sockets, open_files
from support.workload import OPERATIONS, Call, case_for, check_call, invoke

import fp8overlap as fo
from fp8overlap import _settings
from fp8overlap._buffer import link_checks, sockets
from fp8overlap._executor import timing
from fp8overlap._native import core

gpu, cpu = pytest.mark.gpu, pytest.mark.cpu
IPC, GLOO = pytest.param("ipc", marks=gpu), pytest.param("collective", marks=cpu)
MIB = 1 << 20


class Usage(NamedTuple):
    resident_bytes: int
    descriptors: int
    threads: int
    shared_mappings: int
    torch_gpu_bytes: int

    @classmethod
    def now(cls, device):
        gc.collect()
        return cls(
            int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
            len(open_files()),
            len(os.listdir("/proc/self/task")),
            Path("/proc/self/maps").read_text().count("memfd:fp8overlap"),
            torch.cuda.memory_allocated(device) if device.type == "cuda" else 0,
        )

    def assert_flat_since(self, before, slack_bytes):
        assert self.resident_bytes <= before.resident_bytes + slack_bytes, (before, self)
        assert all(now <= then for now, then in zip(self[1:], before[1:], strict=True)), (
            before,
            self,
        )


def call_often(me, transport, num_calls, num_shapes, replay):
    x = randn(me.rank, 2 * num_shapes, 16, device=me.device)
    weight = operand(randn(9, 16, 16, device=me.device), "tensor")
    inputs = [operand(x[:rows], "tensor") for rows in range(2, len(x) + 1, 2)]
    with (
        mock.patch.object(_settings.current, "replay", replay),
        fo.UserBuffer(device=me.device, transport=transport) as buffer,
    ):

        def run(count):
            for index in range(count):
                operation = getattr(fo, OPERATIONS[index % len(OPERATIONS)])
                operation(inputs[index * 37 % len(inputs)], weight, buffer, method="sequential")
                # The driver's memory depends on how far the host gets ahead of a busy GPU.
                if index % 50 == 49:
                    buffer.synchronize()

        run(1000)  # Fills the caches, and torch's record of its last 2000 collectives.
        before, capacity = Usage.now(me.device), buffer.capacity
        run(num_calls)
        Usage.now(me.device).assert_flat_since(before, MIB * (4 if me.device.type == "cuda" else 2))
        assert buffer.capacity == capacity
        check_call(buffer)


@pytest.mark.parametrize(
    ("transport", "num_calls", "num_shapes"),
    # 281 shapes are more than the caches of plans hold.
    [("auto", 10_000, 64), ("host", 1000, 281), ("collective", 1000, 64)],
)
def test_calls_with_changing_token_counts_leak_nothing(transport, num_calls, num_shapes):
    # Where ranks take turns on a GPU, each call waits out the time slices of all other processes.
    # A call gets its graph when it runs for the third time, which must be within the first 1000.
    replay = 3 * len(OPERATIONS) * num_shapes <= 1000
    pool.run(call_often, transport, num_calls, num_shapes, replay, world=2, limit_s=600)


def time_the_link(me, transport):
    def race(variants, *arguments, **options):
        for variant in variants.values():
            variant()
        assert buffer.capacity >= 16 * MIB
        return {name: timing.Timing([float(name)], 0) for name in variants}

    with fo.UserBuffer(device=me.device, transport=transport) as buffer:
        check_call(buffer)
        before, capacity = Usage.now(me.device), buffer.capacity
        with mock.patch.object(timing, "race", race):
            link_checks.measure_rate(buffer._transport)
        assert buffer.capacity == capacity <= 2 * MIB
        assert Usage.now(me.device).shared_mappings == before.shared_mappings
        for call in (Call(method="auto"), Call(), Call(rows=4608)):
            check_call(buffer, call)


@pytest.mark.parametrize("transport", [IPC, "host"])
def test_timing_the_link_leaves_the_heap_as_it_was(transport):
    pool.run(time_the_link, transport, world=2)


def open_often(me, transport, num_cycles):
    def cycle(count):
        for index in range(count):
            buffer = fo.UserBuffer(device=me.device, transport=transport, capacity=4 * MIB)
            check_call(buffer)
            if index % 2:  # The others are only dropped.
                buffer.close()

    cycle(2 + num_cycles // 20)
    before = Usage.now(me.device)
    cycle(num_cycles)
    Usage.now(me.device).assert_flat_since(before, 48 * MIB)


@pytest.mark.parametrize(
    ("transport", "num_cycles"),
    [
        pytest.param("auto", 200),
        pytest.param("host", 20, marks=gpu),
        pytest.param("collective", 40, marks=cpu),
    ],
)
def test_opening_and_closing_leaks_nothing(transport, num_cycles):
    pool.run(open_often, transport, num_cycles, world=2, limit_s=600)


def outgrow_the_gpu(me):
    """These buffers add up to more than the GPU has, unless each is freed."""
    capacity = torch.cuda.get_device_properties(me.device).total_memory // 32
    for _ in range(17):
        with fo.UserBuffer(device=me.device, transport="ipc", capacity=capacity) as buffer:
            check_call(buffer)


@gpu
def test_closing_frees_gpu_memory():
    pool.run(outgrow_the_gpu, world=2)


def inspect_and_die(me, transport):
    listening, files = listening_sockets(), set(open_files().values())
    mapped = set(Path("/proc/self/maps").read_text().splitlines())
    buffer = fo.UserBuffer(device=me.device, transport=transport, capacity=MIB)
    check_call(buffer)
    for fd, target in open_files().items():
        if "memfd:fp8overlap" in target:
            assert stat.S_IMODE(os.fstat(fd).st_mode) == 0o600
        assert target in files or not Path(target).is_file(), target
    for line in set(Path("/proc/self/maps").read_text().splitlines()) - mapped:
        _, access, *_, name = line.split()
        assert not access.endswith("s") or not Path(name).is_file(), line
    # Gloo keeps one listener of its own, and so may the CUDA driver.
    new = [name for name, _ in listening_sockets() - listening if "cuda" not in str(name)]
    assert new == ["127.0.0.1"] * (transport == "collective")
    me.meet("inspected")
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("transport", [IPC, pytest.param("host", marks=cpu), GLOO])
def test_memory_is_private_and_nameless_so_a_kill_leaves_nothing(transport):
    """What has no name belongs to the processes alone, and ends with them."""
    pool.run(inspect_and_die, transport, world=2, dying=[0, 1])


def call_uninvited(me, flaw):
    """Rank 1 first calls rank 0's socket with the wrong secret, or seemingly as another user."""
    dial, admit, answers = sockets.Sockets._dial, sockets.Sockets._admit, []

    def dial_twice(self, to):
        secret = self.records[0]["secret"] if flaw == "user" else "0" * 32
        with to(0) as stranger, contextlib.suppress(ConnectionError):
            stranger.settimeout(30)
            answers.append(b"")
            stranger.sendall(sockets._HELLO.pack(1, secret.encode()))
            answers[0] = stranger.recv(1)
        dial(self, to)

    def admit_as_another_user_first(self, connection, secret):
        user = os.geteuid() + (flaw == "user" and not answers)
        answers.append(b"")
        with mock.patch.object(os, "geteuid", lambda: user):
            admit(self, connection, secret)

    name, stand_in = ("_dial", dial_twice) if me.rank else ("_admit", admit_as_another_user_first)
    with (
        mock.patch.object(sockets.Sockets, name, stand_in),
        fo.UserBuffer(device=me.device) as buffer,
    ):
        check_call(buffer)
    return answers


@cpu
@pytest.mark.parametrize("flaw", ["secret", "user"])
def test_a_stranger_is_turned_away(flaw):
    assert pool.run(call_uninvited, flaw, world=2) == {0: [b"", b""], 1: [b""]}


def work_as_two_jobs(me, folder):
    """Ranks 0 and 1 are one job and ranks 2 and 3 another, with the same group and rank numbers."""
    job, rank = divmod(me.rank, 2)
    dist.destroy_process_group()
    store = dist.FileStore(f"{folder}/job{job}", -1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    for transport in ("host", "collective"):
        me.meet(f"before {transport}")
        with fo.UserBuffer(device=me.device, transport=transport) as buffer:
            for turn in range(10):
                check_call(buffer, Call(OPERATIONS[(turn + job) % 3], rows=32 + 16 * job))
            me.meet(f"after {transport}")


@cpu
def test_two_jobs_do_not_collide(tmp_path):
    pool.run(work_as_two_jobs, tmp_path, world=4)


@contextlib.contextmanager
def limited(kind, limit):
    previous = resource.getrlimit(kind)
    resource.setrlimit(kind, (limit, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, previous)


def exceed_quota(me):
    """The limit on file sizes is the quota that applies to anonymous shared memory."""
    own_or_peers = pytest.raises(
        MemoryError if me.rank else fo.PeerError, match=r"cannot take \d+ bytes of shared host"
    )
    quota = core.mailbox_bytes + 2 * MIB
    with limited(resource.RLIMIT_FSIZE, quota) if me.rank else contextlib.nullcontext():
        with own_or_peers:
            fo.UserBuffer(device=me.device, transport="host", capacity=64 * MIB)
        with fo.UserBuffer(device=me.device, transport="host") as buffer:
            check_call(buffer)
            with pytest.raises((MemoryError, fo.PeerError), match=r"cannot take .* Raise the"):
                check_call(buffer, Call(rows=8 * 4608))


def test_a_small_quota_gives_a_message():
    pool.run(exceed_quota, world=2)


def ask_the_impossible(me, transport):
    with pytest.raises(ValueError, match=f"capacity is {2**60} bytes"):
        fo.UserBuffer(device=me.device, transport=transport, capacity=2**60)
    tall = torch.zeros(1 << 21, 16, dtype=torch.bfloat16, device=me.device)
    with fo.UserBuffer(device=me.device, transport=transport) as buffer:
        # Without this an overcommitting host would promise the terabytes.
        limit = limited(resource.RLIMIT_AS, 1 << 40)
        with (
            limit if me.device.type == "cpu" else contextlib.nullcontext(),
            pytest.raises(RuntimeError, match="memory"),
        ):
            fo.all_gather_gemm(tall, tall, buffer, method="sequential")
        check_call(buffer)
        case = case_for(buffer, Call())
    for operation in OPERATIONS:
        with pytest.raises(RuntimeError, match=f"{operation}: the buffer is closed"):
            invoke(buffer, Call(operation), case)
    with pytest.raises(RuntimeError, match="synchronize: the buffer is closed"):
        buffer.synchronize()
    buffer.close()


@pytest.mark.parametrize("transport", ["auto", GLOO])
def test_impossible_sizes_and_closed_buffers_are_refused(transport):
    pool.run(ask_the_impossible, transport, world=2)


def outgrow_the_heap(me):
    with fo.UserBuffer(device=me.device, transport="host") as buffer:
        buffer._transport._heap.limit_bytes = MIB
        with pytest.raises(ValueError, match=rf"all_gather_gemm.* needs a buffer .* is {MIB}"):
            check_call(buffer, Call(rows=4608))
        check_call(buffer)


@cpu
def test_a_call_that_no_growth_could_serve_leaves_the_buffer_usable():
    pool.run(outgrow_the_heap, world=2)


def fail_link_test(me, broken, flaw, expected):
    prove = link_checks._exchange_in_each_way

    def flawed(transport):
        if me.rank != 1 or transport.name not in broken:
            return prove(transport)
        if flaw == "error":
            raise RuntimeError("the copy failed")
        arange = torch.arange
        with mock.patch.object(torch, "arange", lambda *a, **k: -arange(*a, **k)):
            return prove(transport)

    reason = "the copy failed" if flaw == "error" else "wrong data"
    with mock.patch.object(link_checks, "_exchange_in_each_way", flawed):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            buffer = fo.UserBuffer(device=me.device)
        with buffer:
            assert buffer.transport == expected
            check_call(buffer)
        with pytest.raises(RuntimeError, match=f'"{broken[0]}" cannot serve .*{reason}.*"auto"'):
            fo.UserBuffer(device=me.device, transport=broken[0])
    told = [each for each in caught if "UserBuffer" in str(each.message)]
    assert all(each.filename == __file__ and reason in str(each.message) for each in told)
    return len(told)


@pytest.mark.parametrize(
    ("broken", "flaw", "expected"),
    [
        pytest.param(["host"], "data", "collective", marks=cpu),
        pytest.param(["host"], "error", "collective", marks=cpu),
        pytest.param(["ipc"], "error", "collective", marks=gpu),
        pytest.param(["ipc", "collective"], "data", "host", marks=gpu),
    ],
)
def test_a_failed_link_test_falls_back_on_all_ranks_with_one_warning(broken, flaw, expected):
    assert pool.run(fail_link_test, broken, flaw, expected) == {0: 1, 1: 0, 2: 0}


def use_every_operation(device):
    with fo.UserBuffer(device=device) as buffer:
        assert buffer.transport == "ipc"
        for operation in OPERATIONS:
            for rows, method in ((32, "fused"), (4608, "split")):
                check_call(buffer, Call(operation, rows, method=method))


@gpu
@pytest.mark.ranks(2, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
def test_expandable_segments(device):
    use_every_operation(device)
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def see_one_gpu(me, uuids):
    assert torch.cuda.device_count() == 1
    assert str(torch.cuda.get_device_properties(0).uuid) == uuids[me.rank % len(uuids)]
    use_every_operation(me.device)


@gpu
def test_one_visible_gpu_a_process():
    count = torch.cuda.device_count()
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    with RankPool(lambda rank: {"CUDA_VISIBLE_DEVICES": f"GPU-{uuids[rank % count]}"}) as ranks:
        ranks.run(see_one_gpu, uuids, world=2)
