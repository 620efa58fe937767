"""The ``experts`` suite on several ranks: modelled as one rank of eight, or on real ranks.

A shape has the tokens of one rank and the experts of all. The host gets no head start.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..._buffer.user_buffer import UserBuffer
from ..._nn.experts import ParallelExperts
from ..._nn.grouped_block import DOWN, GATE_UP, ROUTING_WEIGHTS, GroupedBlock
from ..._nn.grouped_run import PASSES, precision_of
from ..._nn.recipe import DEFAULT_RECIPE
from ..._nn.row_count import room_for
from ..._ops.tokens import Tokens
from . import experts, timing, world
from .cases import FP8_TOLERANCE, GRADIENT_TOLERANCE, Job, Row, Selection, verify
from .mixtures import PARALLEL_MIXTURES, Contender, MixtureShape, Problem, route
from .plain_experts import behind_all_to_all
from .simulated import MODEL_RATE, RANK, WORLD, simulated_buffer

SUITE = "parallel_experts"
METHODS = ("auto", "sequential")
#: The modelled time of a dispatcher's transfers, which the rivals' times lack.
DISPATCH = "dispatch"

_MODEL_NOTE = (
    'On link "model" the experts are one rank of eight, and NVLink is modelled at 370 GB/s, not '
    "measured. `compute` is that rank's kernels in one piece, with no transfers and no waits. "
    "`dispatch` is computed: each token goes once to each rank that needs it, in FP8, and returns "
    "in bf16, in both passes. A rival runs as many rows on the same experts, with no transfers."
)


def jobs(selection: Selection, notes: list[str], num_ranks: int = WORLD) -> list[Job]:
    shapes = selection.mixtures(usual=PARALLEL_MIXTURES)
    for shape in shapes:
        if shape.experts % num_ranks:
            raise ValueError(
                f"the {shape.experts} experts of {shape} are shared out over {num_ranks} ranks. "
                f"Give a multiple of {num_ranks}, or time one GPU with --link none."
            )
    if dist.is_initialized() and dist.get_world_size() > 1:
        under_mps = world.note_sharing(notes)
        return [functools.partial(on_ranks, each, selection, under_mps) for each in shapes]
    notes.append(_MODEL_NOTE)
    return [functools.partial(_modelled, each, selection, notes) for each in shapes]


def _own_problem(shape: MixtureShape, num_ranks: int, rank: int, device: str) -> Problem:
    """A rank's experts, and its tokens with their choices among all experts."""
    share = shape._replace(top_k=1, experts=shape.experts // num_ranks)
    own = Problem.draw(share, "usual", device, seed=rank)
    ids, weights = (each.to(device) for each in route(shape, "usual", seed=rank + 1))
    return own._replace(expert_ids=ids, expert_weights=weights.requires_grad_())


def _layer(shape: MixtureShape, problem: Problem, buffer: UserBuffer, method: str) -> Contender:
    layer = ParallelExperts(*shape[2:], group=buffer, method=method, dtensor=False, device="meta")
    layer.gate_up_proj, layer.down_proj = map(torch.nn.Parameter, problem[3:5])
    return Contender(functools.partial(layer, *problem[:3]), [*layer.parameters()])


def _without_waiting(problem: Problem, buffer: UserBuffer, num_rows: int) -> Contender:
    """The sequential schedule with room for a number of rows that the host knows already."""
    layout = Tokens(RANK, WORLD, 0, None), True, "sequential", room_for(num_rows)
    precision = precision_of(DEFAULT_RECIPE)
    block = GroupedBlock("compute", precision, "", torch.bfloat16, "silu", *layout)

    def forward() -> torch.Tensor:
        names = "x", "expert_ids", ROUTING_WEIGHTS, GATE_UP, DOWN
        tensors = dict(zip(names, problem, strict=False))
        PASSES.run(block, tensors, {}, buffer._name, 0)
        return tensors["out"]

    return Contender(forward, problem[3:5])


def _check_routing(layer: Contender, num_rows: int) -> None:
    """With other ids than its peers are meant to send, the rank would have less work."""
    out: Any = layer.forward()
    if not any(each.shape[:1] == (room_for(num_rows),) for each in out.grad_fn.saved_tensors):
        raise RuntimeError(f"the simulated rank has not got its {num_rows} rows. Report this.")


def dispatch_us(shape: MixtureShape, ids: torch.Tensor) -> float:
    """``ids`` are this rank's, [tokens, top_k]."""
    ranks = ids // (shape.experts // WORLD)
    num_sends = sum(int((ranks == peer).any(1).sum()) for peer in range(WORLD) if peer != RANK)
    return 2 * num_sends * shape.hidden * (1 + 2) / (MODEL_RATE * 1e3)


def _rivals(
    shape: MixtureShape, num_rows: int, selection: Selection, notes: list[str]
) -> dict[str, Callable[[], object]]:
    share = shape.experts // WORLD
    top_k = min(shape.top_k, share)
    alone = shape._replace(tokens=num_rows // top_k, top_k=top_k, experts=share)
    problem = Problem.draw(alone, "usual", "cuda")
    entries = selection.rivals.experts(problem, notes)
    entries = {name: each for name, each in entries.items() if not name.endswith(experts.CACHED)}
    return experts.verified(problem, entries, str(alone), notes)[0] if entries else {}


def _modelled(shape: MixtureShape, selection: Selection, notes: list[str]) -> list[Row]:
    """The peers' tokens are not those of any real layer, so the results cannot be verified here."""
    experts.free_memory()
    problem, shard_bytes = _own_problem(shape, WORLD, RANK, "cuda"), shape.tokens * shape.hidden
    ids, weights = zip(
        *(route(shape, "usual", seed=rank + 1) for rank in range(WORLD)), strict=True
    )
    num_rows = int((torch.cat(ids) // (shape.experts // WORLD) == RANK).sum())
    # A call holds an FP8 gather and a 16-bit scatter, and a few words for each choice and token.
    capacity = WORLD * (3 * shard_bytes + 32 * shape.tokens * shape.top_k + (1 << 20))
    buffer, transport = simulated_buffer("model", 2 * capacity, selection.copy_signals)
    unlinked, absent = simulated_buffer("absent", 2 * capacity)
    for each in (transport, absent):
        each.fill_with_numbers()
        each.set_routing(ids, weights)
    with buffer, unlinked:
        contenders = {method: _layer(shape, problem, buffer, method) for method in METHODS}
        _check_routing(contenders["auto"], num_rows)
        contenders["compute"] = _without_waiting(problem, unlinked, num_rows)
        variants: dict[str, timing.Variant] = {
            name: functools.partial(experts.step, problem, each)
            for name, each in contenders.items()
        }
        variants["link"] = transport.link_alone(*(shard_bytes * size for size in (1, 2, 1, 2)))
        variants |= _rivals(shape, num_rows, selection, notes)
        timings = timing.race(variants, selection.rounds, head_start_ms=0, calls=experts.CALLS)
    # The link counts with its fastest reading.
    timings["link"] = timings["link"]._replace(readings_us=[min(timings["link"].readings_us)])
    timings[DISPATCH] = timing.Timing([dispatch_us(shape, ids[RANK])], 0.0)
    return timing.rows(SUITE, shape, "model", timings)


def on_ranks(
    shape: MixtureShape, selection: Selection, under_mps: bool, device: str = "cuda"
) -> list[Row]:
    experts.free_memory()
    problem = _own_problem(shape, dist.get_world_size(), dist.get_rank(), device)
    nccl = Contender(functools.partial(behind_all_to_all, *problem[:5]), problem[3:5])
    with UserBuffer(device=device) as buffer:
        contenders = {method: _layer(shape, problem, buffer, method) for method in METHODS}
        out, *grads = experts.step(problem, nccl)
        for name, contender in contenders.items():
            own_out, *own_grads = experts.step(problem, contender)
            verify(f"the output of the experts by {name}", own_out, out.float(), FP8_TOLERANCE)
            for own, grad in zip(own_grads, grads, strict=True):
                verify(
                    f"a gradient of the experts by {name}", own, grad.float(), GRADIENT_TOLERANCE
                )
        del out, grads, own_out, own_grads
        contenders |= {} if under_mps else {"nccl": nccl}
        variants = {n: functools.partial(experts.step, problem, c) for n, c in contenders.items()}
        options = {"head_start_ms": 0, "calls": experts.CALLS}
        return world.race(SUITE, shape, buffer, variants, selection.rounds, **options)
