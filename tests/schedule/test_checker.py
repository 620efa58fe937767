"""The checker objects to real schedules with one fault put in, and models the real executor."""

import ctypes
import itertools
import typing

import pytest
from support import checker
from support.checker.effects import effects, is_attempt
from support.checker.ledger import runs
from support.checker.rules import ProtocolError, Rule
from support.schedules import (
    ROUTES,
    AllGather,
    AllReduce,
    Backward,
    Block,
    Forward,
    Layer,
    ReduceScatter,
    plan,
)

from fp8overlap._executor.cpu import Machine
from fp8overlap._schedule.expert_steps import ExpertStep
from fp8overlap._schedule.memory import HEAP, OWN, SCRATCH, Operand, Type, View
from fp8overlap._schedule.model_steps import ModelStep
from fp8overlap._schedule.steps import (
    GEMM_STREAMS,
    MAIN,
    PULL,
    SEND,
    Amax,
    Attend,
    Begin,
    Cast,
    Copy,
    DataStep,
    Exchange,
    Finish,
    Flag,
    FusedGemm,
    Gemm,
    KernelWaitFlag,
    NormCast,
    NormStatistics,
    Pattern,
    Place,
    RecordEvent,
    Reduce,
    Share,
    Signal,
    SmallCollective,
    StreamWaitFlag,
    WaitEvent,
    Zero,
)

pytestmark = pytest.mark.cpu

WORLD = 3
SECOND = GEMM_STREAMS[1]
GATHER, FUSED_GATHER = AllGather("per_shard"), AllGather("fused")
SCATTER, FUSED_SCATTER = ReduceScatter("per_shard"), ReduceScatter("fused")
ALL_REDUCE, ONE_SHOT = AllReduce("per_shard"), AllReduce("auto")
STORED_GATHER, TWO_SHOT = AllGather("auto"), AllReduce("auto", rows=256, n=4096)


#: Stands for a Copy to a peer, and Copy itself for one within a rank.
PUSH = "push"


def kind_of(step):
    return PUSH if isinstance(step, Copy) and step.target.rank != OWN else type(step)


def find(steps, kind, stream=None, nth=0):
    found = [i for i, s in enumerate(steps) if kind_of(s) == kind and stream in (None, s.stream)]
    return found[nth]


def remove(*where, **which):
    return lambda steps: steps.pop(find(steps, *where, **which))


def change(kind, edit, **which):
    """Replaces the fields that ``edit`` returns for a step."""

    def apply(steps):
        index = find(steps, kind, **which)
        steps[index] = steps[index]._replace(**edit(steps[index]))

    return apply


def change_both(kind, edit):
    """An attempt and its completion."""
    return together(*(change(kind, edit, nth=nth) for nth in (0, 1)))


def move(what, before):
    def apply(steps):
        step = steps.pop(find(steps, *what))
        steps.insert(find(steps, *before), step)

    return apply


def insert(step, before):
    return lambda steps: steps.insert(find(steps, *before), step)


def together(*faults):
    return lambda steps: [fault(steps) for fault in faults]


def with_fault(call, fault, ranks=(0,)):
    parts = list(call)
    for rank in ranks:
        steps = list(parts[rank].schedule.steps)
        fault(steps)
        schedule = parts[rank].schedule._replace(steps=tuple(steps))
        parts[rank] = parts[rank]._replace(schedule=schedule)
    return parts


def objection(calls, route="direct"):
    with pytest.raises(ProtocolError) as caught:
        checker.check(calls, route)
    return caught.value


def reverse_waits(step):
    return {"waits": (None, *step.waits[:0:-1])}


def swap_shards(field, first, second):
    """Two rows of the fused kernel's table swap their waits or their signals."""

    def edit(step):
        table = list(step.shards)
        for mine, other in ((first, second), (second, first)):
            table[mine] = table[mine]._replace(**{field: getattr(step.shards[other], field)})
        return {"shards": tuple(table)}

    return change_both(FusedGemm, edit) if field == "wait" else change(FusedGemm, edit)


def signal_twice(steps):
    index = find(steps, Signal)
    steps.insert(index, steps[index])


def poll_in_place_of_a_wait(steps):
    index = find(steps, StreamWaitFlag)
    steps[index] = KernelWaitFlag(*steps[index])


def share_a_workspace(steps):
    workspace = steps[find(steps, Gemm, MAIN)].workspace
    change(Gemm, lambda _: {"workspace": workspace}, stream=SECOND)(steps)


def push_into_a_neighbour(step):
    return {"target": step.target._replace(offset=step.target.offset + step.target.num_bytes)}


def skip_the_last_rows(step):
    return {"out": step.out.take_rows(0, step.out.rows - 1)}


def write_the_input(step):
    return {"product": step.product._replace(out=step.product.out._replace(region="x"))}


def send_in_rank_order(steps):
    first = find(steps, PUSH)
    steps[first : first + 4] = sorted(
        steps[first : first + 4], key=lambda s: s.peer if isinstance(s, Signal) else s.target.rank
    )


def fork_before_begin(steps):
    steps[:0] = [RecordEvent(MAIN, 99), WaitEvent(SEND, 99)]
    steps.pop(find(steps, WaitEvent, SEND, nth=1))


def join_after_finish(steps):
    index = find(steps, WaitEvent, MAIN, nth=-2)
    steps.append(steps.pop(index))


def wait_before_sending(steps):
    wait = steps[find(steps, StreamWaitFlag)]
    insert(wait._replace(stream=MAIN), before=(PUSH,))(steps)


def one_more_flag(steps):
    insert(Signal(SEND, 1, Flag(Place.STREAMED, 1, 0)), before=(PUSH,))(steps)


FAULTS = {
    # name: the call, its route, what happens to rank 0's steps, the rule that breaks
    "no wait": (GATHER, "direct", remove(StreamWaitFlag), Rule.ARRIVAL),
    "no poll": (AllGather("sequential"), "direct", remove(KernelWaitFlag), Rule.ARRIVAL),
    "poll after the GEMM": (
        AllGather("sequential"), "direct", move((Gemm,), (KernelWaitFlag,)), Rule.ARRIVAL,
    ),
    "kernel polls a streamed flag": (GATHER, "direct", poll_in_place_of_a_wait, Rule.FORM),
    "wait after the GEMM": (
        GATHER, "direct", move((Gemm, SECOND), (StreamWaitFlag,)), Rule.ARRIVAL,
    ),
    "wait on another stream": (
        GATHER, "direct", change(StreamWaitFlag, lambda _: {"stream": SEND}), Rule.ARRIVAL,
    ),
    "signal before its push": (GATHER, "direct", move((Signal,), (PUSH,)), Rule.ARRIVAL),
    "signal on another stream": (
        GATHER, "direct", change(Signal, lambda _: {"stream": MAIN}), Rule.ARRIVAL,
    ),
    "no scales": (GATHER, "direct", change(Begin, lambda _: {"stores": ()}), Rule.ARRIVAL),
    "no wait before the pull": (GATHER, "staged", remove(StreamWaitFlag, PULL), Rule.ARRIVAL),
    "no wait for the pull": (GATHER, "staged", remove(WaitEvent, SECOND, nth=1), Rule.ARRIVAL),
    "no wait for the exchange": (
        GATHER, "collective", remove(WaitEvent, SECOND, nth=1), Rule.ARRIVAL,
    ),
    "send before the GEMM": (SCATTER, "direct", remove(WaitEvent, SEND, nth=1), Rule.ARRIVAL),
    "send before the fused shard": (
        FUSED_SCATTER, "direct", remove(StreamWaitFlag, SEND), Rule.ARRIVAL,
    ),
    "fused shards swap flags": (FUSED_GATHER, "direct", swap_shards("wait", 1, 2), Rule.ARRIVAL),
    "fused shards swap signals": (
        ReduceScatter("fused", rows=4096, k=8192, n=4096), "direct",
        swap_shards("signal", 0, 1), Rule.ARRIVAL,
    ),
    "local signal before the pull": (
        FUSED_GATHER, "staged", move((Signal, PULL), (Copy, PULL)), Rule.ARRIVAL,
    ),
    "sum reads ahead of flags": (
        SCATTER, "direct", change_both(Reduce, reverse_waits), Rule.ARRIVAL,
    ),
    "row maxima start as garbage": (
        Forward(Layer(recipe=("row", 0), rows=600, k=61)), "direct", remove(Zero), Rule.ARRIVAL,
    ),
    "garbage is sent, then summed": (
        ReduceScatter("sequential", fp8_wire=True), "collective", remove(Cast), Rule.ARRIVAL,
    ),
    "one workspace on two streams": (GATHER, "direct", share_a_workspace, Rule.OVERWRITE),
    "push before the acknowledgement": (GATHER, "direct", fork_before_begin, Rule.OVERWRITE),
    "no Begin": (SCATTER, "direct", remove(Begin), Rule.OVERWRITE),
    "push into a neighbour's slot": (
        GATHER, "direct", change(PUSH, push_into_a_neighbour), Rule.OVERWRITE,
    ),
    "acknowledged before the last read": (
        ALL_REDUCE, "direct", move((Finish,), (Copy, MAIN, -1)), Rule.OUTPUTS,
    ),
    "push past the heap": (
        GATHER, "direct", change(PUSH, lambda s: {"target": s.target._replace(offset=1 << 20)}),
        Rule.BOUNDS,
    ),
    "GEMM writes its input": (GATHER, "direct", change(Gemm, write_the_input), Rule.BOUNDS),
    "flag raised twice": (GATHER, "direct", signal_twice, Rule.FLAGS),
    "flag never awaited": (GATHER, "direct", one_more_flag, Rule.FLAGS),
    "flag lowered under its waiter": (GATHER, "direct", join_after_finish, Rule.FLAGS),
    "local flag awaited before Begin lowers it": (
        FUSED_SCATTER, "collective", fork_before_begin, Rule.FLAGS,
    ),
    "empty sum does not wait": (
        ReduceScatter(rows=0), "direct",
        together(remove(Reduce), remove(KernelWaitFlag), remove(Reduce)), Rule.SIGNATURE,
    ),
    "no fork": (GATHER, "direct", remove(WaitEvent, SEND), Rule.STREAMS),
    "no join of the sends": (GATHER, "direct", remove(WaitEvent, MAIN, nth=-1), Rule.STREAMS),
    "no join of a lane": (GATHER, "direct", remove(WaitEvent, MAIN), Rule.STREAMS),
    "await before its record": (GATHER, "direct", move((WaitEvent,), (RecordEvent,)), Rule.STREAMS),
    "a crowded receiver": (GATHER, "direct", send_in_rank_order, Rule.PERMUTATION),
    "a shard is not multiplied": (GATHER, "direct", remove(Gemm), Rule.OUTPUTS),
    "a row is not summed": (
        SCATTER, "direct", change_both(Reduce, skip_the_last_rows), Rule.OUTPUTS,
    ),
    "an output is not listed": (
        AllGather(ns=(16, 32)), "direct",
        change(Finish, lambda step: {"outputs": step.outputs[1:]}), Rule.OUTPUTS,
    ),
    "no acknowledgement": (GATHER, "direct", remove(Finish), Rule.DEADLOCK),
    "no signal": (GATHER, "direct", remove(Signal), Rule.DEADLOCK),
    "no announcement": (
        ONE_SHOT, "staged", change(Begin, lambda _: {"announce": None}), Rule.DEADLOCK,
    ),
    "wait queued before its kernel": (
        FUSED_SCATTER, "direct", move((StreamWaitFlag,), (FusedGemm,)), Rule.DEADLOCK,
    ),
    "the fused kernel waits without a limit": (
        FUSED_GATHER, "direct", remove(FusedGemm), Rule.WAITING,
    ),
    "the sum waits without a limit": (SCATTER, "direct", remove(Reduce), Rule.WAITING),
    "a completion waits itself": (FUSED_GATHER, "direct", remove(KernelWaitFlag), Rule.WAITING),
    "an attempt is not completed": (
        FUSED_GATHER, "direct", change(FusedGemm, lambda _: {"patience_us": 1.0}, nth=1),
        Rule.WAITING,
    ),
    "an attempt comes before its input": (
        SCATTER, "direct", move((Reduce,), (Gemm, MAIN)), Rule.ARRIVAL,
    ),
    "small collectives differ": (
        TWO_SHOT, "direct", change(SmallCollective, lambda _: {"pattern": Pattern.ONE_SHOT}),
        Rule.DEADLOCK,
    ),
    "a small collective before its GEMM": (
        ONE_SHOT, "direct", move((SmallCollective,), (Gemm,)), Rule.ARRIVAL,
    ),
    "an output that a failed small collective leaves alone": (
        ONE_SHOT, "direct", lambda steps: steps.append(steps[find(steps, Gemm)]), Rule.OUTPUTS,
    ),
    "one exchange too few": (
        ReduceScatter(rows=0), "collective", remove(Exchange, nth=-1), Rule.DEADLOCK,
    ),
    "all-gather not in place": (
        AllGather("sequential"), "collective",
        change(Exchange, lambda step: {"source": step.target.take_rows(1, 1)}), Rule.FORM,
    ),
    "exchanges differ": (
        SCATTER, "collective", change(Exchange, lambda _: {"distance": 2}), Rule.DEADLOCK,
    ),
    "stream waits for a polled flag": (
        SCATTER, "direct", insert(StreamWaitFlag(MAIN, (Flag(Place.POLLED, 0, 1),)), (Reduce,)),
        Rule.FORM,
    ),
    "another rank's flag": (
        GATHER, "direct", change(Signal, lambda s: {"flag": s.flag._replace(index=1)}), Rule.FORM,
    ),
    "push changes the shape": (
        GATHER, "direct", change(PUSH, lambda s: {"target": s.target.transposed()}), Rule.FORM,
    ),
    "exchange of the caller's memory": (
        SCATTER, "collective",
        change(Exchange, lambda step: {"source": step.source._replace(region="x")}), Rule.FORM,
    ),
    "Finish leaves a channel up": (
        ALL_REDUCE, "direct", change(Finish, lambda _: {"num_channels": 1}), Rule.FLAGS,
    ),
    "a copy reads a peer's heap": (
        ALL_REDUCE, "direct", change(Copy, lambda s: {"source": s.source.on(1)}), Rule.FORM,
    ),
    "no Finish after exchanges": (SCATTER, "collective", remove(Finish), Rule.FORM),
}  # fmt: skip


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_breaks_its_rule(name):
    case, route, fault, rule = FAULTS[name]
    call = plan(case, WORLD, route)
    checker.check([call, call], route)
    error = objection([with_fault(call, fault), call], route)
    assert error.rule == rule, error


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "case",
    [
        AllGather("per_shard", ("1x128", "128x128"), return_gathered=True),
        ReduceScatter("fused", fp8_wire=True),
        ALL_REDUCE,
        ONE_SHOT,
        TWO_SHOT,
        STORED_GATHER,
        Forward(Layer(recipe=("tensor", 4))),
        Backward(Layer("column")),
        Backward(Layer("row", recipe=("block", 0)), wants_bias=True),
    ],
    ids=lambda case: type(case).__name__,
)
def test_no_step_can_go_missing_unnoticed(case, route):
    call = plan(case, WORLD, route)
    for rank, part in enumerate(call):
        for index, step in enumerate(part.schedule.steps):
            # Planners may record or await an event that others imply.
            if not isinstance(step, RecordEvent | WaitEvent):
                faulty = with_fault(call, lambda steps, index=index: steps.pop(index), [rank])
                objection([faulty], route)


def test_a_wait_queued_before_the_sends_deadlocks_if_all_ranks_do_it():
    call = plan(GATHER, WORLD)
    checker.check([with_fault(call, wait_before_sending)], "direct")
    error = objection([with_fault(call, wait_before_sending, range(WORLD))])
    assert error.rule == Rule.DEADLOCK
    assert all(f"rank {rank}'s step" in str(error) for rank in range(WORLD))


@pytest.mark.parametrize("route", ["direct", "staged"])
def test_a_kernel_may_go_ahead_of_its_sends_only_as_an_attempt(route):
    for sends_first in (False, True):
        call = plan(FUSED_GATHER, WORLD, route, one_queue=True, sends_need_sms=sends_first)
        checker.check([call, call], route)
        steps = call[0].schedule.steps
        assert (find(steps, PUSH, nth=-1) < find(steps, FusedGemm)) == sends_first
        assert (find(steps, FusedGemm) < find(steps, PUSH)) != sends_first
    without_limit = change(FusedGemm, lambda _: {"patience_us": 0.0})
    call = with_fault(plan(FUSED_GATHER, WORLD, route), without_limit, range(WORLD))
    assert objection([call], route).rule == Rule.DEADLOCK


def test_ranks_that_skip_their_signals_cannot_compare_signatures():
    def silence(steps):
        steps[:] = [step for step in steps if not isinstance(step, Signal | KernelWaitFlag)]

    call = with_fault(plan(AllGather(pair=(None, None), rows=0), WORLD), silence, range(WORLD))
    assert objection([call]).rule == Rule.SIGNATURE


def read_the_heap_after_finish(steps):
    landed = View.dense(HEAP, GATHER.rows, GATHER.k, Type.E4M3).take_rows(GATHER.rows, 1)
    steps.append(Copy(MAIN, landed, landed._replace(region=SCRATCH)))


def test_a_late_read_races_with_the_next_call():
    call = plan(GATHER, WORLD)
    late = with_fault(call, read_the_heap_after_finish)
    known, unknown = objection([late, call]), objection([late])
    assert known.rule == unknown.rule == Rule.OVERWRITE
    assert "(Copy on stream 1) of call 1 writes rank 0's bytes" in str(known)
    assert "(Copy on stream 0) of call 0" in str(known)
    assert "The next call may write rank 0's heap" in str(unknown)


def test_what_an_earlier_call_left_in_the_heap_is_not_data():
    call = plan(GATHER, WORLD)
    error = objection([call, with_fault(call, remove(PUSH))])
    assert error.rule == Rule.ARRIVAL
    assert "of call 1 reads" in str(error)


def test_heaps_must_have_one_size():
    call = plan(GATHER, WORLD)
    call[1] = call[1]._replace(schedule=call[1].schedule._replace(heap_bytes=1 << 20))
    assert objection([call]).rule == Rule.FORM


def bytes_of(views):
    covered = ((view.region, range(*run)) for view in filter(None, views) for run in runs(view))
    return {(region, byte) for region, span in covered for byte in span}


def test_runs_cover_exactly_the_elements_of_a_view():
    for rows, cols, *strides in itertools.product(range(4), range(4), range(6), range(6)):
        view = View("x", 6, rows, cols, Type.BF16, *strides)
        elements = itertools.product(range(rows), range(cols), range(2))
        expected = {("x", 6 + 2 * (i * strides[0] + j * strides[1]) + k) for i, j, k in elements}
        assert bytes_of([view]) == expected, view


class Recorder(Machine):
    """The CPU executor, noting the views that it asks for."""

    def __init__(self):
        self.views = []

    def tensor(self, view):
        self.views.append(view)
        self.addresses = {view.region: ctypes.addressof(MEMORY) - view.offset}
        ctypes.memset(MEMORY, 0, view.span_bytes)
        return super().tensor(view)

    def _was_guessed_right(self, job):
        super()._was_guessed_right(job)
        return False


MEMORY = ctypes.create_string_buffer(1 << 20)


def test_the_checker_and_the_executor_agree_on_what_steps_touch():
    small = {"rows": 2, "k": 16, "ns": (16,)}
    cases = [
        AllGather("fused", ("row", "row"), 32, 16, (16, 32), sequences=2, return_gathered=True),
        AllGather("sequential", ("1x128", "128x128"), 3, 192, (16,)),
        AllReduce("fused", ("row", "tensor"), rows=3, k=16, n=24, fp8_wire=True),
        Forward(Layer(recipe=("row", 0), **small)),
        Backward(Layer(recipe=("row", 0), **small)),
        Backward(Layer(recipe=("tensor", 4), **small), wants_weights=("accumulate",)),
        Block(Layer(recipe=("tensor", 0), **small | {"ns": (16, 16)})),
        Block(
            Layer(recipe=("tensor", 0), **small | {"ns": (16, 16)}),
            wants=(True, True, "rrr", "rrr"),
        ),
    ]
    steps = [step for case in cases for step in plan(case, 4)[1].schedule.steps]
    without_row_scales = {"hopper": False, "cublas_scales": False}
    forward = Forward(Layer(recipe=("row", 0), rows=40, k=64, ns=(16,)), save_input=False)
    steps += plan(forward, 1, **without_row_scales)[0].schedule.steps
    frozen = Layer(recipe=("row", 0), prequantized=True, **small | {"ns": (16, 16)})
    steps += plan(Block(frozen, norm=None), 1)[0].schedule.steps
    (norm, eps), *_ = (step[1:3] for step in steps if isinstance(step, NormStatistics))
    steps.append(NormCast(MAIN, norm, eps, Operand(norm.x._replace(region="result"))))
    query, keys, values, out, key, value = (View.dense(name, 2, 8, Type.BF16) for name in "abcdef")
    mask, position = View.dense("mask", 2, 1, Type.E4M3), View.dense("position", 1, 1, Type.INT64)
    steps.append(Attend(MAIN, query, keys, values, mask, out, 1, 1.0, True, key, value, position))
    steps += [Share(*step) for step in steps if isinstance(step, Begin)]
    local = [step for step in steps if isinstance(step, DataStep) and not is_attempt(step)]
    # test_expert_steps.py and test_model_steps.py run the other steps on real data.
    assert {type(step) for step in local} == set(typing.get_args(DataStep)) - set(
        typing.get_args(ExpertStep | ModelStep)
    )
    assert any(isinstance(step, Amax) and step.history for step in local)
    for step in local:
        machine = Recorder()
        machine.run(step)
        declared = [view for effect in effects(step) for view in (*effect.reads, *effect.writes)]
        assert bytes_of(declared) == bytes_of(machine.views), step
