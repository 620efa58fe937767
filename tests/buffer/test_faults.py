"""One rank of three is at fault. The others must hear who, in which call and why, and in time."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import SUPPORT
from support.experts import Shape, Sharded
from support.operations import TOLERANCE, split_gathers
from support.rank_pool import concurrent_pool, pool
from support.workload import (
    CYCLES_A_MS,
    FEATURES,
    OPERATIONS,
    Call,
    case_for,
    check_call,
    invoke,
    lag,
)

import fp8overlap as fo
from fp8overlap import _torch
from fp8overlap._buffer import backends, heaps, link_checks
from fp8overlap._buffer.collective import CollectiveTransport
from fp8overlap._buffer.shared import SharedTransport
from fp8overlap._executor.cpu import Machine
from fp8overlap._executor.plan import Plan
from fp8overlap._native import core
from fp8overlap._schedule import steps

VICTIM, SURVIVORS = 1, (0, 2)
#: The promise: this long after a fault, or after the timeout for a stall, the others know.
LIMIT_S = 5.0
STALL_TIMEOUT_S, AMPLE_S = 1.5, 60.0
SMALL = Call()
#: Needs more than the 2 MiB that a new buffer may start with.
LARGE = Call(rows=3072)
#: Each operation as a small collective: from one thread block, and from many.
STORED = [Call(each, rows, method="auto") for each in OPERATIONS for rows in (2, 1024)]
#: Kernels on all SMs, which wait in attempts.
ATTEMPTS = [Call(each, 6000, method="fused") for each in OPERATIONS[:2]]

gpu, cpu = pytest.mark.gpu, pytest.mark.cpu
IPC = pytest.param("ipc", marks=gpu)
#: An NCCL communicator takes seconds to start, so most cases run on Gloo alone.
GLOO = pytest.param("collective", marks=cpu)
TRANSPORTS = (IPC, "host", GLOO)


def strike(me, fault):
    me.note("pid", os.getpid())
    me.note("struck", time.monotonic())
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "sleep":  # Unlike a frozen rank's, this one's watchdog runs on.
        me.store.wait([f"told/{rank}" for rank in SURVIVORS])
    elif fault == "raise":
        raise ZeroDivisionError("planted")
    else:
        raise torch.OutOfMemoryError("planted")


STALLS = ("freeze", "sleep")
CAUSES = {
    "kill": "rank 1 died",
    "freeze": "rank 1 stalled",
    "sleep": "rank 1 stalled",
    "raise": "rank 1 raised( during set-up:)? ZeroDivisionError: planted",
    "memory": "rank 1 raised( during set-up:)? OutOfMemoryError: planted",
}
#: The functions before which a phase's fault strikes.
HOOKS = {
    "before set-up": [(fo.UserBuffer, "__init__")],
    "set-up": [(SharedTransport, "_open_locally"), (CollectiveTransport, "_open_locally")],
    "connecting": [(backends, "create")],
    "link test": [(link_checks, "_exchange_in_each_way")],
    "between calls": [(fo.UserBuffer, "_begin_call")],
    "growth": [(heaps.HostHeap, "extend"), (heaps.DeviceHeap, "extend")],
}
SET_UP_PHASES = ("before set-up", "set-up", "connecting", "link test")


@contextlib.contextmanager
def planted(me, phase, fault):
    def preceded(original):
        def hooked(*arguments, **options):
            strike(me, fault)
            return original(*arguments, **options)

        return hooked

    def walk(plan, addresses, rank):
        for index, step in enumerate(plan.schedule.steps):
            yield index
            if isinstance(step, steps.Begin):
                wait_for_device(me)
                strike(me, fault)

    with contextlib.ExitStack() as stack:
        if me.rank == VICTIM and phase == "call":
            stack.enter_context(fo.debug_alignment())  # So that a GPU's steps are walked too.
            stack.enter_context(mock.patch.object(Plan, "walk", walk))
        elif me.rank == VICTIM:
            for owner, name in HOOKS[phase]:
                stack.enter_context(mock.patch.object(owner, name, preceded(getattr(owner, name))))
        yield


def wait_for_device(me):
    if me.device.type == "cuda":
        torch.cuda.synchronize(me.device)


def shorten_timeout(buffer):
    """Set-up and first calls take their time on a busy machine, so they get the long timeout."""
    transport = buffer._transport
    transport.sockets.timeout = transport.control.timeout = STALL_TIMEOUT_S


def doomed_call(me, buffer, call, case=None, **options):
    """Raises what the call does. If it returns, as on a GPU, its result must be all NaN."""
    result = invoke(buffer, call, case or case_for(buffer, call), **options)
    wait_for_device(me)  # Only the watchdog can end this wait.
    assert result.isnan().all()
    buffer.synchronize()


@contextlib.contextmanager
def ending_in_a_replay(me, buffer, call, case):
    """Repeats a call until it has a graph. The survivors' next call must launch that."""
    me.meet("warm")
    for _ in range(5):
        invoke(buffer, call, case)
    buffer.synchronize()
    before = core.replay_counts()["replayed"]
    yield
    assert me.rank == VICTIM or core.replay_counts()["replayed"] == before + 1


@contextlib.contextmanager
def told(me, pattern, limit_s=LIMIT_S):
    """Expects a PeerError that long after the note "struck" at the latest."""
    with pytest.raises(fo.PeerError, match=pattern):
        yield
    assert time.monotonic() - float(me.read("struck")) <= limit_s
    me.note(f"told/{me.rank}", "")


def check_recovery(me, transport, group=None):
    if transport == "collective" and me.device.type == "cuda" and group is None:
        transport = "auto"  # A second NCCL communicator is tried after a death only.
    with fo.UserBuffer(group, device=me.device, transport=transport, timeout=AMPLE_S) as buffer:
        check_call(buffer, SMALL._replace(method="auto"))


class Trial(NamedTuple):
    transport: str
    phase: str
    fault: str
    call: Call = SMALL
    #: False runs what ranks with a GPU each run: flags in GPU memory, and kernels that spin.
    yielding: bool = True
    replayed: bool = False


def suffer(me, trial):
    transport, phase, fault, call, yielding, replayed = trial
    survivors = dist.new_group(list(SURVIVORS)) if fault == "kill" else None
    in_set_up, stalls = phase in SET_UP_PHASES, fault in STALLS
    timeout = 2 * STALL_TIMEOUT_S if stalls and in_set_up else AMPLE_S
    limit_s = LIMIT_S + stalls * (timeout if in_set_up else STALL_TIMEOUT_S)
    name = "(UserBuffer|link test)" if in_set_up else rf"{call.operation}\(x \["
    if me.rank == VICTIM:
        own_errors = {"raise": ZeroDivisionError, "memory": RuntimeError}
        expectation = pytest.raises(own_errors.get(fault, fo.PeerError))
    else:
        expectation = told(me, f"^{name}.*{CAUSES[fault]}", limit_s)

    def create():
        with mock.patch.object(SharedTransport, "yield_shared_gpu", yielding):
            return fo.UserBuffer(device=me.device, transport=transport, timeout=timeout)

    buffer, replaying = None, contextlib.ExitStack()
    if not in_set_up:
        buffer = create()
        check_call(buffer, SMALL if phase == "growth" else call)
        case = case_for(buffer, call, variant=1)
        if stalls:
            shorten_timeout(buffer)
        if replayed:
            replaying.enter_context(ending_in_a_replay(me, buffer, call, case))
    me.meet("ready")
    with replaying, expectation, planted(me, phase, fault):
        if in_set_up:
            create()
        elif me.rank == VICTIM:
            with buffer:
                invoke(buffer, call, case)
        else:
            doomed_call(me, buffer, call, case)
    if me.rank != VICTIM:
        if buffer:
            with pytest.raises(fo.PeerError, match=CAUSES[fault]):
                invoke(buffer, call, case)
            buffer.close()
        me.meet("told", SURVIVORS)
        if fault == "freeze":
            os.kill(int(me.read("pid")), signal.SIGCONT)
    me.meet("over", SURVIVORS if fault == "kill" else None)
    check_recovery(me, transport, survivors)


def trials():
    def entry(transport, phase, fault, *details, on_gpu=True, only_gpu=False, label=""):
        marks = [gpu] if only_gpu or transport == "ipc" else [] if on_gpu else [cpu]
        name = "-".join(filter(None, [transport, phase, fault, label])).replace(" ", "_")
        return pytest.param(Trial(transport, phase, fault, *details), id=name, marks=marks)

    for transport in ("ipc", "host", "collective"):
        for phase in ("set-up", "growth", "call"):
            for fault in ("kill", "freeze", "raise", "memory"):
                if (transport, phase) == ("collective", "growth"):
                    continue  # It has no heap.
                # All set-ups share their code until a transport's own part begins.
                on_gpu = phase != "set-up" or fault == "memory"
                call = LARGE if phase == "growth" else SMALL
                yield entry(transport, phase, fault, call, on_gpu=on_gpu)
    for transport in ("host", "collective"):
        for phase, fault in [
            ("link test", "kill"),
            ("link test", "raise"),
            ("between calls", "kill"),
            ("between calls", "raise"),
            ("between calls", "sleep"),
            ("call", "sleep"),
        ]:
            yield entry(transport, phase, fault, on_gpu=False)
    yield entry("host", "before set-up", "kill", on_gpu=False)
    yield entry("host", "link test", "sleep", on_gpu=False)
    yield entry("collective", "connecting", "kill", on_gpu=False)
    yield entry("collective", "connecting", "memory", on_gpu=False)
    fused, scatter = SMALL._replace(method="fused"), Call("gemm_reduce_scatter", method="fused")
    yield entry("host", "call", "kill", scatter, on_gpu=False, label="scatter")
    yield entry("host", "call", "raise", Call("gemm_all_reduce"), label="all_reduce")
    yield entry("collective", "call", "raise", Call("gemm_all_reduce"), on_gpu=False, label="sum")
    yield entry("host", "between calls", "raise", fused, only_gpu=True, label="fused")
    yield entry("ipc", "between calls", "kill", fused, label="fused")
    yield entry("ipc", "between calls", "raise", scatter, label="scatter")
    yield entry("ipc", "call", "kill", fused, False, label="fused-spinning")
    yield entry("ipc", "between calls", "sleep", fused, False, label="fused-spinning")
    yield entry("ipc", "between calls", "raise", scatter, False, label="scatter-spinning")
    polled = SMALL._replace(method="sequential")
    yield entry("ipc", "call", "kill", polled, label="polled")
    yield entry("ipc", "call", "kill", polled, False, label="polled-spinning")
    for label, call in {"polled": polled, "fused": fused, "scatter": scatter}.items():
        yield entry("ipc", "call", "sleep", call, False, label=f"{label}-spinning")
    for transport, fault in [("ipc", "sleep"), ("host", "raise")]:
        details = SMALL, True, True
        yield entry(transport, "between calls", fault, *details, only_gpu=True, label="replayed")
    for call in STORED[::2]:
        yield entry("host", "between calls", "raise", call, on_gpu=False, label=call.operation)
        yield entry("ipc", "between calls", "raise", call, label=call.operation)


@pytest.mark.parametrize("trial", list(trials()))
def test_fault(trial):
    pool.run(suffer, trial, dying=[VICTIM] * (trial.fault == "kill"))


def suffer_unwatched(me, trial):
    watch = (lambda self: None) if me.rank == VICTIM else CollectiveTransport._watch
    with mock.patch.object(CollectiveTransport, "_watch", watch):
        suffer(me, trial)


@cpu
def test_a_late_rank_fails_the_call_although_its_peers_data_are_there():
    """It may be quicker to finish than its watching thread is to hear that they gave up."""
    pool.run(suffer_unwatched, Trial("collective", "call", "freeze"))


@pytest.fixture(scope="module")
def side_by_side():
    with concurrent_pool:
        yield concurrent_pool


def concurrent_trials():
    for call in [*STORED, *ATTEMPTS, SMALL, SMALL._replace(method="sequential")]:
        yield Trial("ipc", "between calls", "raise", call)
    for call in ATTEMPTS:
        yield Trial("ipc", "call", "sleep", call)
    yield Trial("ipc", "between calls", "sleep", STORED[1])
    yield Trial("ipc", "between calls", "freeze", STORED[-2])
    yield Trial("ipc", "growth", "memory", Call(rows=30000))
    yield Trial("host", "call", "raise", ATTEMPTS[0])
    for fault, call in [("raise", SMALL), ("sleep", ATTEMPTS[0]), ("freeze", SMALL)]:
        yield Trial("ipc", "between calls", fault, call, replayed=True)
    # MPS allows a client to be killed only while it has no work on the GPU, as here.
    yield Trial("ipc", "between calls", "kill", STORED[-1])
    yield Trial("ipc", "call", "kill", ATTEMPTS[0])
    yield Trial("ipc", "between calls", "kill", ATTEMPTS[0], replayed=True)


@pytest.mark.mps
@pytest.mark.xdist_group("faults under MPS")
@pytest.mark.parametrize(
    "trial", list(concurrent_trials()), ids=lambda each: str(each[:4]) + "-replayed" * each.replayed
)
def test_fault_under_mps(side_by_side, trial):
    side_by_side.run(suffer, trial, dying=[VICTIM] * (trial.fault == "kill"))


@pytest.mark.mps
@pytest.mark.xdist_group("faults under MPS")
def test_disagreements_refusals_and_replays_under_mps(side_by_side):
    for kind in ("operation", "shape", "output dtype"):
        side_by_side.run(disagree, "ipc", kind)
    for usual in STORED:
        side_by_side.run(disagree_on_a_small_call, usual)
    side_by_side.run(refuse, "ipc", "argument")
    side_by_side.run(interrupt, "ipc", "call")
    for method in ("auto", "fused"):
        side_by_side.run(replay, "ipc", method, "sleep")


def disagree_in_replays(me):
    """Every rank replays a graph, but one rank replays another call's."""
    gc.collect()  # Memory of earlier tests that came free later would move the result's address.
    with fo.UserBuffer(device=me.device, timeout=AMPLE_S) as buffer:
        calls = [(call, case_for(buffer, call)) for call in (SMALL, SMALL._replace(rows=48))]
        for call, case in calls * 5:
            invoke(buffer, call, case)
        buffer.synchronize()
        me.meet("ready")
        me.note("struck", time.monotonic())
        lag(me.device, 1000)  # Every rank launches its graph before any can report the failure.
        before = core.replay_counts()["replayed"]
        with told(me, r"^the ranks disagree: .*rank 1 called [^;]*x \[48, "):
            doomed_call(me, buffer, *calls[me.rank == VICTIM])
        assert core.replay_counts()["replayed"] == before + 1


@pytest.mark.mps
@pytest.mark.xdist_group("faults under MPS")
def test_replayed_calls_disagree_under_mps(side_by_side):
    side_by_side.run(disagree_in_replays)


def disagree_on_a_small_call(me, call):
    """The packets of both calls are the same, so only their stamps tell them apart."""
    with fo.UserBuffer(device=me.device, timeout=AMPLE_S) as buffer:
        check_call(buffer, call)
        me.meet("ready")
        me.note("struck", time.monotonic())
        with told(me, "^the ranks disagree: .*out fp16"):
            dtype = torch.float16 if me.rank == VICTIM else torch.bfloat16
            doomed_call(me, buffer, call, out_dtype=dtype)


@pytest.mark.parametrize("call", STORED[::2], ids=lambda call: call.operation)
def test_disagreement_on_a_small_call(call):
    pool.run(disagree_on_a_small_call, call)


def agree_behind_a_disagreement(me, call):
    """The later call has the failed one's count, and must not take its place in the error."""
    with fo.UserBuffer(device=me.device, timeout=AMPLE_S) as buffer:
        assert buffer._transport.topology.stores
        case = case_for(buffer, call)
        for dtype in (torch.float16, torch.bfloat16):  # So that no kernel is loaded later.
            invoke(buffer, call, case, out_dtype=dtype)
        buffer.synchronize()
        me.meet("ready")
        lag(me.device, 1000)  # Both calls are queued before the first fails.
        dtypes = torch.float16 if me.rank == VICTIM else torch.bfloat16, torch.bfloat16
        results = [invoke(buffer, call, case, out_dtype=dtype) for dtype in dtypes]
        wait_for_device(me)
        me.meet("both have run")
        assert all(result.isnan().all() for result in results)
        with pytest.raises(
            fo.PeerError, match=r"^the ranks disagree: .*rank 1 called [^;]*out fp16"
        ):
            buffer.synchronize()


@pytest.mark.mps
@pytest.mark.xdist_group("faults under MPS")
@pytest.mark.parametrize("call", STORED[::2], ids=lambda call: call.operation)
def test_a_small_call_behind_a_disagreement_leaves_its_record(side_by_side, call):
    side_by_side.run(agree_behind_a_disagreement, call, world=2)


def outwait(me, transport):
    timeout = 2 * STALL_TIMEOUT_S
    with fo.UserBuffer(device=me.device, transport=transport, timeout=timeout) as buffer:
        case = case_for(buffer, SMALL)
        if me.rank == VICTIM:
            strike(me, "sleep")
            with pytest.raises(fo.PeerError, match="rank 1 stalled"):
                doomed_call(me, buffer, SMALL, case)
            return
        started = time.monotonic()
        with told(me, f"rank 1 stalled.* within {timeout:g} s", timeout + LIMIT_S):
            doomed_call(me, buffer, SMALL, case)
        assert time.monotonic() - started >= timeout - 1


@cpu
def test_the_timeout_argument_bounds_a_call():
    pool.run(outwait, "host")


def idle_and_dawdle(me, transport):
    with fo.UserBuffer(device=me.device, transport=transport) as buffer:
        check_call(buffer)
        shorten_timeout(buffer)
        time.sleep(1.2 * STALL_TIMEOUT_S)
        me.meet("rested")
        time.sleep(0.2 * (me.rank == VICTIM))
        check_call(buffer)


@cpu
@pytest.mark.parametrize("transport", ["host", "collective"])
def test_time_between_calls_is_no_stall(transport):
    pool.run(idle_and_dawdle, transport)


def skip_set_up(me):
    if me.rank != VICTIM:
        with pytest.raises(fo.PeerError, match="rank 1 stalled"):
            fo.UserBuffer(device=me.device, timeout=0.5)
    me.meet("over")
    check_recovery(me, "auto")


@cpu
def test_a_set_up_that_one_rank_skipped_does_not_spoil_the_next():
    pool.run(skip_set_up)


def lose_the_store(me):
    if me.rank == VICTIM:
        store = backends.serve_store(mock.Mock(own_address=lambda: "127.0.0.1"))
        me.note("port", store.port)
    else:
        store = dist.TCPStore("127.0.0.1", int(me.read("port")))
    with mock.patch.object(_torch, "store_of", lambda _: store):
        me.meet("ready")
        if me.rank == VICTIM:
            time.sleep(0.1)
            strike(me, "kill")
        with told(me, "UserBuffer: .*(hosts the group's store|rank 1).* died"):
            fo.UserBuffer(device=me.device)


@cpu
def test_the_stores_host_dies_during_set_up():
    pool.run(lose_the_store, dying=[VICTIM])


def lose_a_rank_of_the_experts(me, transport, phase):
    buffer = fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S)
    problem = Sharded.make(Shape(tokens=72, experts=6), me.device)
    layer = problem.layer(group=buffer, dtensor=False)
    problem.results(layer)
    buffer.synchronize()
    me.meet("ready")
    with told(me, f"ParallelExperts.*{CAUSES['kill']}"), planted(me, phase, "kill"), buffer:
        problem.results(layer)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("phase", ["between calls", "call"])
def test_a_rank_dies_while_the_others_wait_for_their_number_of_rows(transport, phase):
    pool.run(lose_a_rank_of_the_experts, transport, phase, dying=[VICTIM])


def disagree_in_set_up(me, options, own_error, pattern):
    mine = options if me.rank == VICTIM else {}
    me.note("struck", time.monotonic())
    with pytest.raises(own_error) if mine else told(me, pattern):
        fo.UserBuffer(device=me.device, **mine)
    check_recovery(me, "auto")


@pytest.mark.parametrize(
    ("options", "own_error", "pattern"),
    [
        ({"transport": "host"}, fo.PeerError, "transport is 'auto' on rank .* 'host' on rank 1"),
        ({"timeout": -1}, ValueError, "rank 1 raised during set-up: ValueError.*timeout is -1"),
    ],
    ids=["transport", "invalid"],
)
def test_one_rank_gives_other_arguments(options, own_error, pattern):
    pool.run(disagree_in_set_up, options, own_error, pattern)


#: The victim's call and options, and how the message describes that call and the others'.
DISAGREEMENTS = {
    "operation": (Call("gemm_all_reduce"), {}, "gemm_all_reduce", "all_gather_gemm"),
    "shape": (Call(rows=48), {}, rf"x \[48, {FEATURES}\]", rf"x \[32, {FEATURES}\]"),
    "growth": (LARGE, {}, rf"x \[{LARGE.rows}, ", r"x \[32, "),
    "input dtype": (Call(scaling=None), {}, r"\] bf16", r"\] e4m3"),
    "output dtype": (SMALL, {"out_dtype": torch.float16}, "out fp16", "out bf16"),
    "method": (Call(method="sequential"), {}, "method=sequential", "method=split"),
}


def disagree(me, transport, kind, usual=SMALL, yielding=True):
    odd, options, odd_words, usual_words = DISAGREEMENTS[kind]
    call, options = (odd, options) if me.rank == VICTIM else (usual, {})
    with mock.patch.object(SharedTransport, "yield_shared_gpu", yielding):
        buffer = fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S)
    with buffer:
        check_call(buffer, usual)
        case = case_for(buffer, call)
        me.meet("ready")
        me.note("struck", time.monotonic())
        both = f"(?=.*rank 1 called [^;]*{odd_words})(?=.*rank [02] called [^;]*{usual_words})"
        with told(me, f"^the ranks disagree: {both}"):
            doomed_call(me, buffer, call, case, **options)
    check_recovery(me, transport)


@pytest.mark.parametrize("kind", DISAGREEMENTS)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_disagreement(transport, kind):
    pool.run(disagree, transport, kind)


@gpu
@pytest.mark.parametrize(
    ("transport", "method", "yielding"),
    [("collective", "split", True), ("ipc", "fused", True), ("ipc", "fused", False)],
)
def test_disagreement_on_other_gpu_paths(transport, method, yielding):
    pool.run(disagree, transport, "shape", SMALL._replace(method=method), yielding)


@gpu
def test_disagreement_between_a_polling_kernel_and_waiting_streams():
    pool.run(disagree_on_where_the_flags_are)


def disagree_on_where_the_flags_are(me):
    with split_gathers(poll=False):
        disagree(me, "ipc", "method", yielding=False)


def refuse(me, transport, fault):
    with fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S) as buffer:
        case = case_for(buffer, SMALL)
        for _ in range(400):  # More messages than a socket holds.
            with pytest.raises(ValueError, match="method"):
                invoke(buffer, SMALL._replace(method="fastest"), case)
        check_call(buffer)
        me.meet("ready")
        error = "ValueError: .*'fastest'" if fault == "argument" else "OutOfMemoryError: planted"
        pattern = rf"^all_gather_gemm\(x .*rank 1 refused its call, and raised {error}"
        me.note("struck", time.monotonic())
        if me.rank == VICTIM and fault == "argument":
            with pytest.raises(ValueError, match="method"):
                invoke(buffer, SMALL._replace(method="fastest"), case)
        elif me.rank == VICTIM:
            no_scratch = mock.patch.object(Plan, "bind", lambda *_: strike(me, "memory"))
            with no_scratch, pytest.raises(torch.OutOfMemoryError):
                invoke(buffer, SMALL, case)
        # The victim goes on to a call that looks just like the one which the others are in.
        with told(me, pattern):
            doomed_call(me, buffer, SMALL, case_for(buffer, SMALL, variant=1))
    check_recovery(me, transport)


@pytest.mark.parametrize(
    ("transport", "fault"),
    [
        pytest.param("ipc", "argument", marks=gpu),
        pytest.param("ipc", "memory", marks=gpu),
        ("host", "argument"),
        ("host", "memory"),
        pytest.param("collective", "argument", marks=cpu),
        pytest.param("collective", "memory", marks=cpu),
    ],
)
def test_a_refusal_by_all_is_harmless_and_by_one_fails_all(transport, fault):
    pool.run(refuse, transport, fault)


def leave_output(me, transport):
    with fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S) as buffer:
        case = case_for(buffer, SMALL)
        out = invoke(buffer, SMALL, case)
        buffer.synchronize()
        me.meet("ready")
        with planted(me, "call", "sleep"), pytest.raises(fo.PeerError, match="rank 1 stalled"):
            shorten_timeout(buffer)
            try:
                invoke(buffer, SMALL, case, out=out)
            finally:
                me.note(f"told/{me.rank}", "")
        assert out.isnan().all()


@cpu
def test_a_call_that_raises_midway_leaves_nan_in_out():
    pool.run(leave_output, "host")


def interrupt(me, transport, phase):
    """Rank 1 is interrupted while it waits for the others, who come only afterwards."""
    buffer = None
    if phase != "set-up":
        buffer = fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S)
        check_call(buffer)
        call = LARGE if phase == "growth" else SMALL
        case = case_for(buffer, call)
    me.meet("ready")
    if me.rank == VICTIM:
        started = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            if buffer:
                invoke(buffer, call, case)
                buffer.synchronize()
            else:
                fo.UserBuffer(device=me.device, transport=transport)
        wait_for_device(me)
        assert time.monotonic() - started < LIMIT_S
        me.note("struck", time.monotonic())
    elif buffer:
        me.read("struck")
        with told(me, "rank 1 raised KeyboardInterrupt"):
            doomed_call(me, buffer, call, case)
    me.meet("over")
    if buffer:
        buffer.close()
    check_recovery(me, transport)


@pytest.mark.parametrize(
    ("transport", "phase"),
    [
        pytest.param("host", "set-up", marks=cpu),
        pytest.param("host", "growth", marks=cpu),
        ("host", "call"),
        pytest.param("collective", "call", marks=cpu),
        pytest.param("ipc", "call", marks=gpu),
    ],
)
def test_ctrl_c(transport, phase):
    pool.run(interrupt, transport, phase)


def lag_behind_a_fault(me, transport):
    """Rank 2 is still in the first call when rank 0 finds that rank 1 will not make the second."""
    multiply = Machine.run_gemm

    def slowly(machine, step):
        time.sleep(0.3 * (me.rank == 2))
        multiply(machine, step)

    buffer = fo.UserBuffer(device="cpu", transport=transport, timeout=AMPLE_S)
    x = torch.ones(8, 16, dtype=torch.bfloat16)
    with mock.patch.object(Machine, "run_gemm", slowly):
        assert (fo.all_gather_gemm(x, x, buffer, method="sequential") == 16).all()
    if me.rank == 0:
        with pytest.raises(fo.PeerError, match="rank 1 closed its buffer"):
            fo.all_gather_gemm(x, x, buffer)
    if me.rank != 1:
        me.meet("failed", [0, 2])
    if me.rank == 2:
        buffer.synchronize()
        with pytest.raises(fo.PeerError, match="rank 1 closed its buffer"):
            fo.all_gather_gemm(x, x, buffer)
    buffer.close()


@pytest.mark.cpu
@pytest.mark.parametrize("transport", ["host", "collective"])
def test_a_fault_leaves_a_slower_ranks_earlier_call_alone(transport):
    pool.run(lag_behind_a_fault, transport)


def drop(me, transport):
    buffer = fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S)
    check_call(buffer)
    if me.rank == VICTIM:
        me.note("struck", time.monotonic())
        del buffer
    else:
        with told(me, r"^all_gather_gemm\(.*rank 1 closed its buffer"), buffer:
            doomed_call(me, buffer, SMALL)
    check_recovery(me, transport)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_one_rank_drops_its_buffer(transport):
    pool.run(drop, transport)


def finish_late(me, transport):
    def walk(plan, addresses, rank):
        for index, step in enumerate(plan.schedule.steps):
            if isinstance(step, steps.Finish):
                me.store.wait([f"closed/{rank}" for rank in SURVIVORS])
                time.sleep(2.7)  # Longer than a call may go on after a peer's death.
            yield index

    with fo.UserBuffer(device=me.device, transport=transport) as buffer:
        case = case_for(buffer, SMALL)
        with mock.patch.object(Plan, "walk", walk if me.rank == VICTIM else Plan.walk):
            assert case.error_of(invoke(buffer, SMALL, case)) <= TOLERANCE
    me.note(f"closed/{me.rank}", "")


@cpu
@pytest.mark.parametrize("transport", ["host", "collective"])
def test_peers_that_finish_and_close_first_are_no_fault(transport):
    pool.run(finish_late, transport)


def die_behind_a_child(me, transport):
    buffer = fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S)
    check_call(buffer)
    me.meet("ready")
    if me.rank != VICTIM:
        try:
            with told(me, "rank 1 died"), buffer:
                doomed_call(me, buffer, SMALL)
        finally:
            me.meet("over", SURVIVORS)
            if me.rank == 0:
                os.kill(int(me.read("child")), signal.SIGKILL)
        return
    if not (child := os.fork()):
        time.sleep(4 * LIMIT_S)
        os._exit(0)
    me.note("child", child)
    strike(me, "kill")


@cpu
@pytest.mark.parametrize("transport", ["host", "collective"])
def test_a_forked_child_does_not_hide_a_death(transport):
    pool.run(die_behind_a_child, transport, dying=[VICTIM])


def outlive_a_child(me, transport):
    with fo.UserBuffer(device=me.device, transport=transport) as buffer:
        if not (child := os.fork()):
            buffer.close()
            os._exit(0 if "closed" in repr(buffer) else 1)
        assert os.waitpid(child, 0)[1] == 0
        check_call(buffer)


@cpu
@pytest.mark.parametrize("transport", ["host", "collective"])
def test_a_forked_child_that_closes_the_buffer_harms_nobody(transport):
    pool.run(outlive_a_child, transport)


def replay(me, transport, method, fault):
    survivors = dist.new_group(list(SURVIVORS)) if fault == "kill" else None
    call = SMALL._replace(method=method)
    with fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S) as buffer:
        check_call(buffer, call)
        case, graph = case_for(buffer, call), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = invoke(buffer, call, case)
        graph.replay()
        buffer.synchronize()
        assert case.error_of(result) <= TOLERANCE
        if fault in STALLS:
            shorten_timeout(buffer)
        me.meet("ready")
        if me.rank == VICTIM:
            strike(me, fault)
            with pytest.raises(fo.PeerError):
                buffer.synchronize()
        else:
            limit_s = LIMIT_S + STALL_TIMEOUT_S * (fault in STALLS)
            with told(me, rf"^all_gather_gemm\(.*{CAUSES[fault]}", limit_s):
                graph.replay()
                graph.replay()
                wait_for_device(me)
                assert result.isnan().all()
                buffer.synchronize()
        del graph
    check_recovery(me, "auto", survivors)


@gpu
@pytest.mark.parametrize(
    ("transport", "method", "fault"), [("ipc", "split", "kill"), ("ipc", "fused", "sleep")]
)
def test_fault_during_graph_replay(transport, method, fault):
    pool.run(replay, transport, method, fault, dying=[VICTIM] * (fault == "kill"))


def stall_on_the_device(me, transport):
    """The victim's host makes the call in time, but its stream is busy."""
    with fo.UserBuffer(device=me.device, transport=transport, timeout=AMPLE_S) as buffer:
        check_call(buffer)
        shorten_timeout(buffer)
        me.meet("ready")
        me.note("struck", time.monotonic())
        if me.rank == VICTIM:
            torch.cuda._sleep(int(2.5 * STALL_TIMEOUT_S * 1000 * CYCLES_A_MS))
        with told(me, "rank 1 stalled", 3 * STALL_TIMEOUT_S + LIMIT_S):
            doomed_call(me, buffer, SMALL)


@gpu
def test_a_stalled_stream_is_named_across_hosts():
    pool.run(stall_on_the_device, "collective")


def test_nobody_hangs_at_exit(tmp_path):
    """Rank 1 exits and rank 2 raises, with their buffers open. Rank 0 leaves its open too."""
    script = SUPPORT / "leaving_ranks.py"
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(3):
            command = [sys.executable, script, tmp_path / "store", str(rank)]
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            ranks.append(stack.enter_context(subprocess.Popen(command, env=env, **options)))
            stack.callback(ranks[-1].kill)
        outputs = [each.communicate(timeout=120)[0] for each in ranks]
    assert [each.returncode for each in ranks] == [0, 0, 1], outputs
    assert outputs[0].count("rank 1 closed its buffer or exited") == 2, outputs[0]
    # Messages count ranks within the buffer's group, here a pair.
    assert outputs[0].count("rank 1 raised ZeroDivisionError: planted") == 2, outputs[0]
