"""The life of the buffer that a group's layers share: its timeout, its end and its replacement."""

import contextlib
import os
import signal
import subprocess
import threading
import time
import warnings
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.rank_pool import pool
from support.workload import check_call
from torch.distributed.device_mesh import DeviceMesh

import fp8overlap as fo
from buffer.test_faults import LIMIT_S, STALL_TIMEOUT_S, shorten_timeout
from buffer.test_resources import MIB, Usage
from fp8overlap import _torch
from fp8overlap._buffer import groups, heaps
from fp8overlap._buffer.shared import SharedTransport
from fp8overlap._executor.plan import Plan
from fp8overlap.testing import launch

gpu, cpu = pytest.mark.gpu, pytest.mark.cpu
#: An NCCL communicator takes seconds to start, so most groups span hosts on Gloo alone.
ON_ONE_HOST_AND_SEVERAL = pytest.mark.parametrize(
    "apart", [False, pytest.param(True, marks=cpu)], ids=["one_host", "several_hosts"]
)
FEATURES = 256
#: Needs more than the 2 MiB that a new buffer may start with.
MANY_TOKENS = 6144
#: A waiting kernel gives up this long after the timeout.
SPIN_GRACE_S = 3.0


class Job:
    """A layer whose output is the number of the batch that each rank gave it."""

    def __init__(self, me, group=None, apart=False):
        self.me = me
        self.host = {"FP8OVERLAP_HOST_ID": f"host{me.rank}"} if apart else {}
        options = {"bias": False, "device": me.device, "dtype": torch.bfloat16}
        self.layer = fo.ColumnParallelLinear(
            FEATURES, 16 * me.world, group=group, recipe=fo.Recipe(None), **options
        )
        torch.nn.init.constant_(self.layer.weight, 1 / FEATURES)
        with mock.patch.dict(os.environ, self.host):
            self.buffer = fo.shared_buffer(group, device=me.device)
        assert (self.buffer.transport == "collective") == apart
        self.step(1)
        me.meet("first step")

    def input(self, batch, tokens=16):
        return torch.full((tokens, FEATURES), batch, dtype=torch.bfloat16, device=self.me.device)

    def step(self, batch, tokens=16):
        with mock.patch.dict(os.environ, self.host):
            y = self.layer(self.input(batch, tokens))
        self.buffer.synchronize()
        assert y.unique().tolist() == [batch]

    def fail(self, batch, pattern, tokens=16):
        with pytest.raises(fo.PeerError, match=pattern) as caught:
            self.step(batch, tokens)
        assert "create a new" not in str(caught.value).lower()


def run(scenario, *arguments, world=2, dying=()):
    return pool.run(without_warnings, scenario, *arguments, world=world, dying=dying)


def without_warnings(me, scenario, *arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the group's buffer")
        return scenario(me, *arguments)


def planted(owner, name, error):
    return mock.patch.object(owner, name, side_effect=error)


@contextlib.contextmanager
def no_room_to_grow():
    error = torch.OutOfMemoryError("planted")
    with planted(heaps.HostHeap, "extend", error), planted(heaps.DeviceHeap, "extend", error):
        yield


@contextlib.contextmanager
def ctrl_c():
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        yield


# Finding it.


def find(me):
    layer = fo.ColumnParallelLinear(FEATURES, 32)
    layer(torch.ones(4, FEATURES))
    # On the CPU even beside a GPU; and it is there, so one rank can ask alone.
    if me.rank == 0:
        assert fo.shared_buffer().device.type == "cpu"
    me.meet("asked")
    buffer = fo.shared_buffer(device=me.device)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    assert all(fo.shared_buffer(each) is buffer for each in (None, dist.group.WORLD, mesh, buffer))
    before = buffer.capacity
    Job(me).step(2, MANY_TOKENS)
    assert buffer.capacity > before
    check_call(buffer)
    other = fo.shared_buffer(dist.new_group())
    assert other is not buffer and other.device == me.device
    with fo.UserBuffer(device=me.device) as own:
        assert fo.shared_buffer(own) is own


def test_it_is_the_buffer_that_the_layers_use():
    run(find)


def test_a_process_alone_has_one_too(device):
    buffer = fo.shared_buffer()
    assert (buffer.world_size, buffer.device) == (1, device) and fo.shared_buffer() is buffer
    check_call(buffer)
    buffer.close()


# Its timeout.


def read_timeouts(me):
    backends = ["gloo", "cpu:gloo"] + ["nccl", "cpu:gloo,cuda:nccl"] * (me.device.type == "cuda")
    for hours, backend in enumerate(backends, 2):
        group = dist.new_group(backend=backend, timeout=timedelta(hours=hours))
        assert fo.shared_buffer(group).timeout == 3600 * hours, backend


def test_it_has_the_groups_timeout():
    run(read_timeouts)


def outstay_the_timeout_twice(me):
    with mock.patch.object(_torch, "timeout_of", return_value=STALL_TIMEOUT_S):
        job = Job(me)
        if me.rank == 0:
            job.fail(2, "rank 1 stalled.* within 1.5 s.*the group's timeout")
            job.fail(3, "rank 1 stalled: it did not join the set-up within 1.5 s")
    me.meet("given up")
    if me.rank == 1:
        job.fail(2, "rank 1 stalled")
        job.fail(3, "already failed on another rank")
    job.step(4)


@cpu
def test_a_rank_that_stalled_raises_as_often_as_those_that_waited():
    run(outstay_the_timeout_twice)


def suspend(me, phase, apart):
    """Rank 0 waits for rank 1, which stops both for longer than the timeout."""
    with mock.patch.object(SharedTransport, "yield_shared_gpu", phase != "kernel"):
        job = Job(me, apart=apart)
    me.note(f"pid{me.rank}", os.getpid())
    if phase == "set-up":
        job.buffer.close()
    else:
        shorten_timeout(job.buffer)
    me.meet("ready")
    if me.rank == 1:
        time.sleep(0.2)
        pause = STALL_TIMEOUT_S + 0.5 + SPIN_GRACE_S * (phase == "kernel")
        pids = f"{me.read('pid0')} {me.read('pid1')}"
        script = f"kill -STOP {pids}; sleep {pause}; kill -CONT {pids}"
        subprocess.run(["sh", "-c", script], check=True)
        time.sleep(0.1)
    with mock.patch.object(_torch, "timeout_of", return_value=STALL_TIMEOUT_S):
        job.step(2, MANY_TOKENS if phase == "growth" else 16)


@pytest.mark.parametrize(
    ("phase", "apart"),
    [
        ("call", False),
        pytest.param("kernel", False, marks=gpu),
        pytest.param("call", True, marks=cpu),
        pytest.param("growth", False, marks=cpu),
        pytest.param("set-up", False, marks=cpu),
    ],
)
def test_time_that_the_job_spent_suspended_is_no_stall(phase, apart):
    run(suspend, phase, apart)


# Its end.


def use_groups_up(me, kept):
    held = []

    def use(group):
        layer = fo.ColumnParallelLinear(FEATURES, 32, group=group, device=me.device)
        y = layer(torch.ones(16, FEATURES, device=me.device))
        buffer = weakref.ref(fo.shared_buffer(group))
        buffer().synchronize()
        held.append(
            (layer, y, kept != "layer" and group, kept == "store" and _torch.store_of(group))
        )
        dist.destroy_process_group(group)
        return buffer

    # Groups that are kept are made first, since each keeps sockets and threads of Gloo's.
    made = [dist.new_group() for _ in range(32 * (kept != "layer"))]
    for _ in range(2):
        use(made.pop() if made else dist.new_group())
    before = Usage.now(me.device)
    for _ in range(30):
        buffer = use(made.pop() if made else dist.new_group())
        assert kept == "store" or buffer() is None
    held_bytes = Usage.now(me.device).torch_gpu_bytes  # Of the layers and their outputs.
    Usage.now(me.device).assert_flat_since(before._replace(torch_gpu_bytes=held_bytes), 48 * MIB)


@pytest.mark.parametrize("kept", ["layer", "group", pytest.param("store", marks=cpu)])
def test_it_is_freed_with_its_group(kept):
    run(use_groups_up, kept)


def outlive_the_group(me):
    group = dist.new_group()
    job = Job(me, group)
    dist.destroy_process_group(group)
    assert "closed" in repr(job.buffer)
    with pytest.raises(RuntimeError, match="all_gather_gemm: the buffer was freed with its group"):
        check_call(job.buffer)
    with pytest.raises(RuntimeError, match="has been destroyed"):
        fo.shared_buffer(group)


def test_a_buffer_that_outlives_its_group_says_so():
    run(outlive_the_group)


FREE_COMMUNICATORS = """
import torch, fp8overlap as fo, pytest
from buffer.test_resources import MIB, Usage
from mpi4py import MPI
kept, x = [], torch.ones(16, 64)
for index in range(32):
    communicator = MPI.COMM_WORLD.Dup()
    layer = fo.ColumnParallelLinear(64, 32, group=communicator)
    layer(x)
    if index == 0:
        fo.shared_buffer(communicator).close()
        layer(x)
    communicator.Free()
    kept.append((layer, communicator))
    if index == 1:
        before = Usage.now(x.device)
Usage.now(x.device).assert_flat_since(before, 48 * MIB)
with pytest.raises(RuntimeError, match="communicator has been freed"):
    layer(x)
print("flat")
"""


@cpu
@pytest.mark.mpi
def test_it_is_freed_with_its_mpi_communicator():
    assert launch(2, "-c", FREE_COMMUNICATORS, launcher="mpirun").stdout.count("flat") == 2


# Its replacement.


def run_out_of_memory(me, ranks):
    job, errors = Job(me), []
    for batch in range(2, 12, 2):
        if me.rank in ranks:
            with no_room_to_grow(), pytest.raises((torch.OutOfMemoryError, fo.PeerError)) as caught:
                job.step(batch, MANY_TOKENS)
            errors.append(caught.value)  # Its traceback must not keep the old heap.
        else:
            job.fail(batch, "rank 1 raised OutOfMemoryError: planted", MANY_TOKENS)
        job.step(batch + 1)
        if batch == 2:
            before = Usage.now(me.device)
    now = Usage.now(me.device)
    assert now.descriptors <= before.descriptors and now.threads <= before.threads
    # The control page stays readable for as long as a traceback holds it.
    assert now.shared_mappings <= before.shared_mappings + len(errors)
    job.step(12, MANY_TOKENS)
    assert fo.shared_buffer() is job.buffer
    check_call(job.buffer)


@pytest.mark.parametrize("ranks", [(0, 1), (1,)], ids=["all", "one"])
def test_the_next_call_works_after_no_room_to_grow(ranks):
    run(run_out_of_memory, ranks)


def interrupt(me, apart, others_too):
    """Rank 0 is interrupted while it waits for the others."""
    job = Job(me, apart=apart)
    if me.rank == 0:
        with ctrl_c():
            job.step(2)
    me.meet("interrupted")
    if me.rank and others_too:
        try:
            raise KeyboardInterrupt  # In their own code, where only close() can tell the buffer.
        except KeyboardInterrupt:
            job.buffer.close()
    elif me.rank:
        job.fail(2, "rank 0 raised KeyboardInterrupt.*replaced once all ranks make their next call")
    job.step(3)


@pytest.mark.parametrize("others_too", [False, True])
@ON_ONE_HOST_AND_SEVERAL
def test_every_rank_raises_once_for_ctrl_c(apart, others_too):
    run(interrupt, apart, others_too, world=3)


def disagree(me, apart):
    job = Job(me, apart=apart)
    job.fail(2, "the ranks disagree", tokens=16 + 16 * me.rank)
    job.buffer.synchronize()
    job.step(3)


@pytest.mark.parametrize("apart", [False, True], ids=["one_host", "several_hosts"])
def test_the_next_call_works_after_a_peer_error(apart):
    run(disagree, apart)


def refuse(me, apart):
    job = Job(me, apart=apart)
    transport = job.buffer._transport

    def refused_step(batch):
        with planted(Plan, "bind", MemoryError("planted")), pytest.raises(MemoryError):
            job.step(batch)

    refused_step(2)
    job.step(3)
    assert job.buffer._transport is transport  # All ranks refused, which is harmless.
    if me.rank == 1:
        refused_step(4)
        with pytest.raises(TypeError), mock.patch.dict(os.environ, job.host):
            job.layer(None)
    else:
        time.sleep(0.2)  # Rank 1 goes on before anything has failed.
        job.fail(4, "rank 1 refused its call, and raised MemoryError")
        job.fail(5, "rank 1 refused its call, and raised TypeError")
    job.step(6)
    # A refusal by all is no share of the failure that follows it.
    refused_step(7)
    if me.rank == 0:
        with ctrl_c():
            job.step(8)
    me.meet("interrupted")
    if me.rank == 1:
        job.fail(8, "rank 0 raised KeyboardInterrupt")
    me.meet("told")
    job.step(9)


@ON_ONE_HOST_AND_SEVERAL
def test_a_rank_that_refused_alone_has_raised_for_the_failure(apart):
    run(refuse, apart)


def close(me, apart):
    job = Job(me, apart=apart)
    job.buffer.close()
    job.step(2)
    # Rank 0 alone closes it, which costs rank 1 a batch. So rank 0 must lose that batch too.
    if me.rank == 0:
        job.buffer.close()
    job.fail(3, "rank 0 closed its buffer" if me.rank else "already failed on another rank")
    job.step(4)
    # Now rank 0 loses it to an exception of its own.
    if me.rank == 0:
        with contextlib.suppress(ZeroDivisionError), job.buffer:
            raise ZeroDivisionError
    else:
        job.fail(5, "rank 0 raised ZeroDivisionError")
    job.step(6)


@ON_ONE_HOST_AND_SEVERAL
def test_it_comes_back_after_close(apart):
    run(close, apart)


@contextlib.contextmanager
def ctrl_c_in(method):
    with pytest.raises(KeyboardInterrupt), planted(groups._TorchGroup, method, KeyboardInterrupt):
        yield


def interrupt_the_first_call(me, method):
    layer = fo.ColumnParallelLinear(FEATURES, 32, device=me.device)
    x = torch.ones(16, FEATURES, device=me.device)
    if me.rank == 0:
        with ctrl_c_in(method) if method else ctrl_c():
            layer(x)
    me.meet("interrupted")
    if me.rank == 1:
        with pytest.raises(fo.PeerError, match="already failed on another rank"):
            layer(x)
    Job(me)


@cpu
@pytest.mark.parametrize("method", [None, "_read", "_probe"], ids=["anywhere", "read", "probe"])
def test_a_first_call_that_one_rank_gave_up_raises_on_the_others(method):
    run(interrupt_the_first_call, method)


def raise_in_different_calls(me):
    """Rank 1 does not wait for its call, and hears of the failure in the next, as on a GPU."""
    job = Job(me)
    if me.rank == 0:
        with pytest.raises(MemoryError), planted(Plan, "bind", MemoryError("planted")):
            job.step(2)
    else:
        with mock.patch.object(job.buffer._transport, "run"):
            job.layer(job.input(2))
        job.fail(3, "rank 0 refused")
    with pytest.warns(RuntimeWarning, match="may have skipped different batches"):
        job.step(4)


def test_ranks_that_raised_in_different_calls_are_warned():
    run(raise_in_different_calls)


def lose_a_rank(me, how, apart):
    group = dist.new_group()
    job = Job(me, group, apart)
    if how != "dies at once":
        job.fail(2, "the ranks disagree", tokens=16 + 16 * me.rank)
    me.meet("ready")
    if me.rank == 1:
        time.sleep(0.3)  # The others are waiting by now.
        if how == "destroys the group":
            return dist.destroy_process_group(group)
        os.kill(os.getpid(), signal.SIGKILL)
    # Only Gloo can tell of a death, and most groups have none.
    with mock.patch.object(groups._TorchGroup, "_probe", return_value=None):
        started = time.monotonic()
        for batch in range(3, 6):
            job.fail(batch, "rank 1 died or exited")
        assert time.monotonic() - started < LIMIT_S
    return None


@pytest.mark.parametrize("how", ["dies at once", "dies later", "destroys the group"])
@ON_ONE_HOST_AND_SEVERAL
def test_a_rank_that_is_gone_fails_every_call_promptly(how, apart):
    run(lose_a_rank, how, apart, world=3, dying=[1] * how.startswith("dies"))


def fork(me):
    job = Job(me)
    if not (child := os.fork()):
        try:
            job.step(2)
        except RuntimeError as error:
            os._exit(0 if "forked child" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    job.step(2)


@cpu
def test_a_forked_child_does_not_replace_it():
    run(fork)


def replay_an_old_graph(me):
    job, graph = Job(me), torch.cuda.CUDAGraph()
    x = job.input(2)
    with torch.no_grad():
        job.step(2)
        with torch.cuda.graph(graph):
            y = job.layer(x)
    graph.replay()
    job.buffer.synchronize()
    assert y.unique().tolist() == [2]
    me.meet("replayed")
    job.fail(3, "the ranks disagree", tokens=16 + 16 * me.rank)
    with pytest.warns(RuntimeWarning, match="capture them again"):
        job.step(4)
    graph.replay()
    assert y.isnan().all()
    job.step(5)


@gpu
def test_a_graph_of_the_replaced_buffer_gives_nan():
    run(replay_an_old_graph)
