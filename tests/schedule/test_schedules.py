"""Every schedule that the planners make goes through the protocol checker.

Each family's variants are all proved on three ranks, and a seeded sample of them on each other
size up to 16. A call that passes alone passes between any other calls; real sequences run too.
"""

import itertools
import random

import pytest
from support import checker
from support.checker.effects import is_attempt
from support.checker.rules import ProtocolError
from support.schedules import (
    METHODS,
    PAIRS,
    RECIPES,
    ROUTES,
    AllGather,
    AllReduce,
    Backward,
    Forward,
    Layer,
    LinkTest,
    ReduceScatter,
    plan,
)

from fp8overlap._schedule.memory import Type
from fp8overlap._schedule.steps import FusedGemm, Gemm, KernelWaitFlag, Place, Signal
from fp8overlap._schedule.topology import Topology

pytestmark = pytest.mark.cpu

BOTH = (False, True)
#: Large enough for the time model to merge chunks and bands, and to prefer each method somewhere.
LARGE = ((256, 1024, 1024), (512, 8192, 8192), (4096, 4096, 1024), (2048, 1024, 8192))
LINK_RATES = (370.0, 25.0)
#: Each rank's rows, in turn.
UNEQUAL = ({"rows": (7, 0, 134)}, {"rows": (0, 6, 32, 2), "sequences": 2})


def variants(record, **choices):
    combinations = itertools.product(*choices.values())
    return [record(**dict(zip(choices, values, strict=True))) for values in combinations]


def reshaped(cases, *shapes):
    return [case._replace(**shape) for case in cases for shape in shapes]


def layers(sequence_parallel):
    common = {"sequence_parallel": [sequence_parallel], "recipe": RECIPES, "method": METHODS}
    columns = variants(Layer, kind=["column"], **common)
    rows = variants(Layer, kind=["row"], **common)
    odd = {"rows": 5, "k": 185, "fp8_wire": True}
    cases = [
        *reshaped(columns, {"sequences": 2}, {"rows": 0}, {**odd, "ns": (200, 24, 300)}),
        *reshaped(rows, {"sequences": 2}, {"rows": 0}, {**odd, "ns": (200,)}),
    ]
    cases += reshaped(columns + rows, *UNEQUAL) if sequence_parallel else []
    frozen = [
        case for case in cases if case.recipe[0] and not case.recipe[1] and case.sequences > 1
    ]
    return cases + reshaped(frozen, {"prequantized": True})


def backwards(cases):
    wanted = [
        {"wants_weights": ("return", None, "accumulate"), "wants_bias": True},
        {"wants_weights": ("accumulate",), "wants_input": False},
        {"wants_weights": (None,)},
    ]
    bias_only = {"wants_weights": (None,), "wants_input": False, "wants_bias": True}
    summing = [case for case in cases if case.kind == "row" and case.sequence_parallel]
    return reshaped(map(Backward, cases), *wanted) + reshaped(map(Backward, summing), bias_only)


def large(method, pair):
    for rows, k, n in LARGE:
        yield AllGather(method, pair, rows, k, (n,))
        yield ReduceScatter(method, pair, rows, k, n, fp8_wire=rows > 512)
        yield AllGather(method, pair, (rows, 0, 3, rows // 2), k, (n,))
        yield ReduceScatter(method, pair, (0, rows, 3, rows // 2), k, n, fp8_wire=rows > 512)
        yield AllReduce(method, pair, 4 * rows + 1, k, n)


FAMILIES = {
    "all_gather": reshaped(
        variants(AllGather, method=METHODS, pair=PAIRS, return_gathered=BOTH),
        {"sequences": 2, "num_gemm_streams": 3},
        {"rows": 3, "k": 192, "ns": (16, 144, 48), "gap": 16},
        {"rows": 1, "num_gemm_streams": 1},
        {"rows": 0},
        *UNEQUAL,
    )
    + reshaped(
        variants(AllGather, method=METHODS, pair=PAIRS[::3]),
        {"k": 0},
        {"ns": (16, 0)},
        {"ns": (16,) * 5},
        {"out_type": Type.FP16},
    ),
    "reduce_scatter": reshaped(
        variants(ReduceScatter, method=METHODS, pair=PAIRS, fp8_wire=BOTH),
        {},
        {"rows": 3, "k": 192, "n": 200, "gap": 16},
        {"rows": 0},
        {"k": 0},
        {"out_type": Type.FP16},
        *UNEQUAL,
    ),
    "all_reduce": reshaped(
        variants(AllReduce, method=METHODS, pair=PAIRS[1::2] + PAIRS[:1], fp8_wire=BOTH),
        {"rows": 48},
        {"rows": 4, "out_type": Type.FP16},
        {"rows": 17, "k": 192, "n": 200, "gap": 16},
        {"rows": 1},
        {"rows": 0},
        {"n": 0},
        {"rows": 2050, "n": 512},
    ),
    "forward": variants(Forward, layer=layers(True) + layers(False), save_input=BOTH),
    "backward_sharded": backwards(layers(True)),
    "backward_replicated": backwards(layers(False)),
    "large": [case for m in METHODS[:3] for pair in PAIRS[1::4] for case in large(m, pair)],
    "link_test": variants(LinkTest, name=["gather", "total", "bulk"]),
}


def planned(case, *machine):
    """The ranks' parts, or None where the fused method is asked for and cannot serve."""
    try:
        return plan(case, *machine)
    except ValueError as error:
        if 'method="fused" cannot serve' not in str(error):
            raise
        return None


def prove(cases, calls, *machine):
    try:
        checker.check(calls, machine[1])
    except ProtocolError as error:
        pytest.fail(f"{cases} on {Topology(0, *machine)}: {error}")


def any_machine(rng, world, route, hopper):
    """A topology but for its rank. Half of them queue an attempt ahead of their sends."""
    one_queue, sends_need_sms = (rng.random() < 0.5 for _ in range(2))
    return (
        world,
        route,
        hopper,
        rng.choice(LINK_RATES),
        one_queue,
        rng.choice((132, 16)),
        sends_need_sms,
    )


def sample(rng, families, *machine):
    """A case that can be planned, and its plan."""
    while True:
        case = rng.choice(FAMILIES[rng.choice(families)])
        if call := planned(case, *machine):
            return case, call


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_variant_follows_the_protocol(family, route):
    rng, proved = random.Random(family + route), 0
    for case in FAMILIES[family]:
        machine = any_machine(rng, 3, route, "fused" in repr(case) or rng.random() < 0.5)
        if call := planned(case, *machine):
            prove(case, [call], *machine)
            proved += 1
    assert proved >= 0.8 * len(FAMILIES[family])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("world", range(1, 17))
def test_every_size_of_group_follows_the_protocol(world, route):
    rng = random.Random(f"{world}{route}")
    for family in list(FAMILIES) * max(1, 16 // world):
        machine = any_machine(rng, world, route, rng.random() < 0.7)
        case, call = sample(rng, [family], *machine)
        prove(case, [call], *machine)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("world", range(1, 17))
def test_mixed_calls_back_to_back_follow_the_protocol(world, route):
    rng = random.Random(f"{route}{world}")
    machine = any_machine(rng, world, route, world % 3 > 0)
    drawn = [sample(rng, list(FAMILIES), *machine) for _ in range(max(4, 64 // world))]
    prove(*zip(*drawn, strict=True), *machine)


@pytest.mark.parametrize("world", [2, 3, 8])
def test_with_one_hardware_queue_no_gemm_is_queued_behind_a_signal_that_it_does_not_need(world):
    """There a signal to a kernel holds up the kernels behind it."""
    cases = [AllGather("fused"), AllGather("split"), Backward(Layer("column"))]
    for case in cases:
        call = plan(case, world, link_rate=1.0, one_queue=True)
        checker.check([call, call], "direct")
        for part in call:
            signals = waits = 0
            for step in part.schedule.steps:
                if isinstance(step, Signal) and step.flag[:2] == (Place.POLLED, 0):
                    signals += 1
                elif isinstance(step, KernelWaitFlag) and step.flags[0].channel == 0:
                    waits += len(step.flags)
                assert signals == waits or not isinstance(step, Gemm | FusedGemm), case


@pytest.mark.parametrize("route", ["direct", "staged"])
@pytest.mark.parametrize("sends_need_sms", BOTH)
@pytest.mark.parametrize("world", [2, 5])
def test_the_crowded_link_test_follows_the_protocol(world, sends_need_sms, route):
    call = plan(LinkTest("crowded_total"), world, route, sends_need_sms=sends_need_sms)
    checker.check([call, call], route)
    assert sum(map(is_attempt, call[0].schedule.steps)) == 1


def test_with_one_hardware_queue_auto_scatters_with_the_fused_kernel_if_it_can():
    def picked(pair, one_queue):
        case = ReduceScatter("auto", pair, rows=1024, k=512, n=4096)
        return set(map(methods_of, plan(case, 8, one_queue=one_queue)))

    assert picked(("tensor", "tensor"), False) == {("reduce-scatter: split",)}
    assert picked(("tensor", "tensor"), True) == {("reduce-scatter: fused",)}
    assert picked((None, None), True) == {("reduce-scatter: split",)}


def methods_of(part):
    """The planner's choices without their details: chunks and bands may differ by rank."""
    return tuple(choice.agreed for choice in part.schedule.choices)


def test_auto_picks_the_same_method_on_all_ranks():
    small = [AllGather("auto"), ReduceScatter("auto"), AllReduce("auto", rows=5)]
    cases = [*small, *large("auto", PAIRS[1]), *large("auto", PAIRS[0])]
    cases += [AllGather("auto", PAIRS[0], 1, 8192, (8192,))]
    cases += [ReduceScatter("auto", PAIRS[0], 1, 8192, 8192)]
    cases += [ReduceScatter("auto", fp8_wire=True), AllReduce("auto", rows=256, n=4096)]
    cases += [Backward(Layer(kind, method="auto", rows=1024)) for kind in ("column", "row")]
    machines = [("direct", True, 370.0), ("staged", True, 25.0), ("collective", False, 25.0)]
    picked = set()
    for case, world, machine in itertools.product(cases, (2, 5, 8), machines):
        methods = set(map(methods_of, plan(case, world, *machine)))
        assert len(methods) == 1, (case, world, machine)
        picked.update(*methods)
    # The cases reach every decision.
    names = itertools.product(
        ("all-gather", "reduce-scatter"), ("fused", "split", "sequential", "stores")
    )
    shots = [f"all-reduce: {each}" for each in ("one-shot", "one-shot stores", "two-shot stores")]
    assert picked == {*shots, *map(": ".join, names)}
