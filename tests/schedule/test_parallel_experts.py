"""The checker proves both passes of the experts on several ranks, as the layer plans them."""

import itertools
import random
from typing import NamedTuple

import pytest
import torch
from support.checker import Call
from support.schedules import ROUTES, plan

import fp8overlap as fo
from fp8overlap._nn.grouped_block import (
    CACHED,
    DOWN,
    GATE_UP,
    HIDDEN,
    ROUTING_WEIGHTS,
    GroupedBlock,
)
from fp8overlap._nn.grouped_passes import GroupedBackward, GroupedForward
from fp8overlap._nn.row_count import FirstCall
from fp8overlap._ops.arguments import Arguments
from fp8overlap._ops.tokens import Tokens
from fp8overlap._schedule import builder, steps
from fp8overlap._schedule.expert_steps import GroupedGemm, GroupedWeightGrad
from fp8overlap._schedule.memory import OWN

from .test_schedules import any_machine, prove

pytestmark = pytest.mark.cpu

INPUTS = ("x", ROUTING_WEIGHTS, GATE_UP, DOWN)


class Pass(NamedTuple):
    #: "forward" in one call, its "first" or "second" call, or "backward".
    kind: str
    #: Each rank's tokens, in turn.
    counts: tuple = (16,)
    top_k: int = 2
    hidden: int = 64
    ffn: int = 16
    gathers: bool = True
    scaling: str | None = "tensor"
    method: str = "auto"
    wants: tuple = INPUTS
    cached: bool = False

    def tensors(self, tokens):
        return {
            "x": torch.empty(tokens, self.hidden, dtype=torch.bfloat16),
            "expert_ids": torch.empty(tokens, self.top_k, dtype=torch.int64),
            ROUTING_WEIGHTS: torch.empty(tokens, self.top_k),
            GATE_UP: torch.empty(2, 2 * self.ffn, self.hidden),
            DOWN: torch.empty(2, self.hidden, self.ffn),
        }

    def plan(self, topology):
        rank, world = topology[:2]
        counts = tuple(itertools.islice(itertools.cycle(self.counts), world))
        tensors = self.tensors(counts[rank] if self.gathers else sum(counts))
        precision, tokens = fo.Recipe(self.scaling)._precision, Tokens(rank, world, 0, counts)
        # Every rank has other room.
        room = 0 if self.kind == "forward" else min(8 + rank, sum(counts) * self.top_k)
        layout = tokens, self.gathers, self.method, room
        block = GroupedBlock("experts", precision, "", torch.bfloat16, "silu", *layout)

        def add_results(call):
            results = call.results(tensors).items()
            tensors.update({name: each.like(tensors["x"]) for name, each in results})

        for cast in block.weight_casts() if self.cached else ():
            add_results(cast)
        call = forward = GroupedForward(block, bool(self.wants), GATE_UP in self.wants)
        if self.kind == "first":
            call, tensors["num_rows"] = FirstCall(forward), torch.empty(1, dtype=torch.int32)
        elif self.kind == "second":
            add_results(FirstCall(forward))
        elif self.kind == "backward":
            add_results(forward)
            tensors["grad"] = tensors.pop("out")
            wants = frozenset(self.wants), frozenset(), frozenset([HIDDEN])
            call = GroupedBackward(forward, tensors["x"].shape, *wants)
        results = call.results(tensors)
        arguments = Arguments(call.name, topology, tensors, results)
        outputs = [name for name in results if name.startswith(("out", "grad"))]
        # These are written in part: they have padding, or room for more rows.
        partly = {*results, *{"num_rows"} & tensors.keys()} - {*outputs, CACHED}
        partly |= {HIDDEN} if self.kind == "backward" else set()
        outputs, partly = (tuple(map(arguments.output, names)) for names in (outputs, partly))
        return Call(call.plan(arguments), outputs, updated=partly)


def any_pass(rng, kind):
    counts = rng.choice(
        [(16,), (7, 0, 34), (0, 6, 3, 2), *[(0,)] * (kind in ("forward", "backward"))]
    )
    wants = tuple(name for name in INPUTS if rng.random() < 0.7)
    return Pass(
        kind,
        counts,
        top_k=rng.choice([1, 2, 8]),
        hidden=rng.choice([64, 301, 528]),
        gathers=rng.random() < 0.7,
        scaling=rng.choice(["tensor", "row", "block", None]),
        method=rng.choice(["auto", "auto", "split", "sequential"]),
        wants=wants or (INPUTS if kind == "backward" else ()),
        cached=rng.random() < 0.2,
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("world", [2, 3, 4, 8])
def test_both_passes_follow_the_protocol(world, route, monkeypatch):
    rng = random.Random(f"{world}{route}")
    for kind in ["forward", "first", "second", "backward"] * (12 // world):
        monkeypatch.setattr(builder, "_PACKED_ALONE_BYTES", rng.choice([0, 0, 1 << 30]))
        case, machine = any_pass(rng, kind), any_machine(rng, world, route, rng.random() < 0.8)
        prove(case, [plan(case, *machine)], *machine)


@pytest.mark.parametrize("kind", ["second", "backward"])
def test_a_rank_with_few_rows_takes_no_room_for_the_choices_of_the_others(kind):
    few, many = (plan(Pass(kind, (512,), top_k, 2048), 8)[3].schedule for top_k in (1, 8))
    # Only the ids' and the routing weights' own bytes are added, and no row of 2048 features.
    assert many.scratch_bytes - few.scratch_bytes <= 8 * 512 * 8 * 16


def test_sums_leave_before_the_last_gemms():
    def events(kind):
        case = Pass(kind, counts=(8192,), top_k=8, hidden=4096, ffn=1536)
        found = plan(case, 8)[3].schedule.steps
        return "".join(
            "g" if isinstance(step, GroupedGemm | GroupedWeightGrad) else "s"
            for step in found
            if isinstance(step, GroupedGemm | GroupedWeightGrad)
            or (
                isinstance(step, steps.Copy)
                and step.target.rank != OWN
                and step.source.type.size == 2
            )
        )

    assert events("forward").startswith("gg" + "s" * 7 + "g" + "s" * 7 + "g")
    assert events("backward") == "gg" + "s" * 7 + "gg"
