"""The checker proves both passes of an MLP, and of a layer with a norm."""

import itertools
import random

import pytest
from support.schedules import RECIPES, ROUTES, Block, Layer, plan

from fp8overlap._schedule import builder, casts, steps
from fp8overlap._schedule.memory import OWN

from .test_schedules import any_machine, methods_of, planned, prove

pytestmark = pytest.mark.cpu

SHAPES = [
    {"rows": 32, "k": 64, "ns": (48, 48), "sequences": 2},
    {"rows": (7, 0, 134), "k": 185, "ns": (139, 139), "fp8_wire": True},
    {"rows": (0, 6, 32, 2), "k": 64, "ns": (200,), "sequences": 2},
    {"rows": 40, "k": 128, "ns": (128, 128)},
    {"rows": 0, "k": 64, "ns": (48, 48)},
]
WANTS = [
    None,
    (True, True, "rrr", "rrr"),
    (True, False, "---", "---"),
    (False, True, "a-a", "---"),
    (False, False, "--r", "---"),
    (False, False, "-r-", "--r"),
    (False, False, "---", "r-r"),
]


def any_block(rng, recipe, wants, down=True):
    def toss(chance=0.5):
        return rng.random() < chance

    layer = Layer(
        sequence_parallel=toss(0.7), recipe=recipe, prequantized=recipe[0] and toss(0.15),
        method=rng.choice(["auto", "auto", "split", "split", "sequential", "fused"]),
        **rng.choice(SHAPES),
    )  # fmt: skip
    norm = rng.choice(["RMSNorm", "LayerNorm", *[None] * down])
    return Block(layer, norm, down, toss(), wants, cached=toss(0.2), x_is_kept=toss())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("world", [1, 2, 3, 4, 8])
def test_blocks_follow_the_protocol(world, route, monkeypatch):
    rng, proved = random.Random(f"{world}{route}"), 0
    kinds = list(itertools.product(RECIPES, [None, None, *WANTS], [True, True, False]))
    kinds = rng.sample(kinds, 120 // max(world, 2))
    for kind in kinds:
        monkeypatch.setattr(casts, "_GUESSED_BYTES", rng.choice([0, 1 << 30]))
        monkeypatch.setattr(builder, "_PACKED_BYTES", rng.choice([0, 1 << 30]))
        monkeypatch.setattr("fp8overlap._schedule.layer._LARGE_VALUES", rng.choice([1, 1 << 30]))
        case, machine = any_block(rng, *kind), any_machine(rng, world, route, rng.random() < 0.8)
        if call := planned(case, *machine):
            prove(case, [call], *machine)
            proved += 1
    assert proved >= 0.7 * len(kinds)


@pytest.mark.parametrize("shape", [(8192, 3584), (4096, 1792)])
def test_on_nvlink_partial_sums_leave_before_the_last_shards_are_multiplied(shape):
    layer = Layer(method="auto", rows=1024, k=shape[0], ns=(shape[1],) * 2)
    forward = plan(Block(layer), 8)
    assert set(map(methods_of, forward)) == {("mlp: band by band",)}
    for part in forward:
        events = [
            "up" if isinstance(step, steps.Gemm) else "sum"
            for step in part.schedule.steps
            if (isinstance(step, steps.Gemm) and step.product.out.region == "saved_hidden")
            or (
                isinstance(step, steps.Copy)
                and step.target.rank != OWN
                and step.source.type.size > 1
            )
        ]
        assert "up" in events[events.index("sum") :]


def test_dgrad_is_one_gemm_where_the_wgrads_hide_its_sends():
    case = Block(Layer(method="auto", rows=1280, k=2048, ns=(4096, 4096)), wants=WANTS[1])
    call = plan(case, 2)
    prove(case, [call, call], 2, "direct")
    assert "reduce-scatter: sequential" in methods_of(call[0])
    for other in (plan(case, 2, one_queue=True), plan(case._replace(wants=WANTS[2]), 2)):
        assert "reduce-scatter: sequential" not in methods_of(other[0])


def test_an_mlps_backward_pass_needs_no_more_scratch_than_its_largest_cast_writes():
    tokens, hidden, ffn = 8192, 4096, 14336
    layer = Layer(method="auto", rows=tokens, k=hidden, ns=(ffn, ffn))
    (call,) = plan(Block(layer, "RMSNorm", wants=(True, True, "rrr", "---"), x_is_kept=True), 1)
    written = 5 * tokens * ffn  # Two gradients both ways round, and the activation.
    assert 0 <= call.schedule.scratch_bytes - builder.WORKSPACE_BYTES - written < 8 << 20
