"""The ``experts_decode`` suite: experts with FP8 weights on few tokens, as generation calls them.

As in the ``decode`` suite, a CUDA graph goes through copies of the layer, so that no weight is
found in L2. Each call has a routing of its own. The limit is the time to read the chosen experts.
"""

from __future__ import annotations

import copy
import functools
import statistics
from collections.abc import Sequence

import torch

from ..._nn.experts import Experts
from ..._nn.recipe import Recipe
from ..._schedule.memory import ceil_div, round_up
from . import timing
from .cases import FP8_TOLERANCE, Job, Row, Selection, verify
from .decode import TIMES_L2
from .mixtures import MixtureShape, Problem, route

_TOKENS = (1, 16, 64)
_FEWEST_COPIES, _MOST_COPIES, _FEWEST_CALLS = 2, 16, 16


def jobs(selection: Selection, notes: list[str]) -> list[Job]:
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    # The clock is in kHz, the bus's width is in bits, and each cycle makes two transfers.
    bytes_per_us = 2e-3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    notes.append(
        "The limit in experts_decode is the time to read the chosen experts' weights at "
        f"{bytes_per_us / 1e6:.2f} TB/s."
    )
    by_layer: dict[tuple[int, ...], list[MixtureShape]] = {}
    for shape in selection.mixtures(_TOKENS):
        by_layer.setdefault(shape[1:], []).append(shape)
    result: list[Job] = []
    for shapes in by_layer.values():
        fewest_bytes = shapes[0].top_k * _expert_bytes(shapes[0])
        copies = max(ceil_div(TIMES_L2 * gpu.L2_cache_size, fewest_bytes), _FEWEST_COPIES)
        if copies > _MOST_COPIES:
            notes.append(f"In experts_decode, the experts of {shapes[0]} may stay in L2.")
            copies = _MOST_COPIES
        result.append(functools.partial(time_layer, shapes, copies, bytes_per_us, selection.rounds))
    return result


def _expert_bytes(shape: MixtureShape) -> int:
    return 3 * shape.hidden * shape.ffn


def _through_all(
    layers: Sequence[Experts], x: torch.Tensor, routings: Sequence[Sequence[torch.Tensor]]
) -> torch.Tensor:
    for index, routing in enumerate(routings):
        y: torch.Tensor = layers[index % len(layers)](x, *routing)
    return y


@torch.no_grad()
def time_layer(
    shapes: Sequence[MixtureShape],
    copies: int,
    bytes_per_us: float,
    rounds: int,
    device: str = "cuda",
) -> list[Row]:
    """``shapes`` differ only in their tokens."""
    whole, rows = Problem.draw(max(shapes), "usual", device), []
    layer = Experts.from_weights(whole.gate_up_proj, whole.down_proj, recipe=Recipe("block"))
    layers = [layer.quantize_weight_(), *(copy.deepcopy(layer) for _ in range(copies - 1))]
    calls = round_up(_FEWEST_CALLS, copies)
    for shape in shapes:
        routings = [
            [each.to(device) for each in route(shape, "usual", seed + 1)] for seed in range(calls)
        ]
        x, grad, (ids, weights) = whole.x[: shape.tokens], whole.grad, routings[-1]
        step = functools.partial(_through_all, layers, x, routings)
        last = Problem(x, ids, weights, whole.gate_up_proj, whole.down_proj, grad)
        verify(f"the output of the experts {shape}", step(), last.right_results()[0], FP8_TOLERANCE)
        timings = timing.race_ahead({"block": timing.captured(step)}, rounds, calls=2)
        chosen = statistics.mean(len(set(ids.flatten().tolist())) for ids, _ in routings)
        timings["limit"] = timing.Timing([calls * chosen * _expert_bytes(shape) / bytes_per_us], 0)
        rows += timing.rows("experts_decode", shape, "none", timings, calls)
    return rows
