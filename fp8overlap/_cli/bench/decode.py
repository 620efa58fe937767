"""The ``decode`` suite: a layer with FP8 weights on few tokens, as generation calls it.

Between two uses of a weight a model reads all its others, so no weight is found in L2. Each
variant is therefore a CUDA graph that goes through many copies of the layer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from ..._nn.layers import Linear
from ..._nn.recipe import Recipe
from ..._ops.quantized import quantize
from ..._schedule.memory import ceil_div
from . import timing
from .cases import FP8_TOLERANCE, SCALINGS, Job, Row, Selection, normal, verify

Layer = Callable[[torch.Tensor], torch.Tensor]

#: Gate with up, and down, of Llama 3 70B on one rank of eight.
_WEIGHTS = [(7168, 8192), (8192, 3584)]
_TOKENS = (1, 7, 16, 64)
#: The FP8 copies together are this many times as large as L2.
TIMES_L2 = 6
_FEWEST_COPIES, _MOST_COPIES = 2, 256


def jobs(selection: Selection, notes: list[str]) -> list[Job]:
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    result: list[Job] = []
    for (n, k), token_counts in selection.tokens_by_weight(_WEIGHTS, _TOKENS).items():
        copies = max(ceil_div(TIMES_L2 * cache_bytes, n * k), _FEWEST_COPIES)
        if copies > _MOST_COPIES:
            notes.append(f"In the decode suite, weights of {n} x {k} are too small to leave L2.")
            copies = _MOST_COPIES
        result.append(functools.partial(_time, n, k, token_counts, copies, selection.rounds))
    return result


def _through_all(layers: Sequence[Layer], x: torch.Tensor) -> torch.Tensor:
    for layer in layers:
        y = layer(x)
    return y


@torch.no_grad()
def _time(n: int, k: int, token_counts: list[int], copies: int, rounds: int) -> list[Row]:
    weight, rows = normal(n, k), []
    models: dict[str, list[Layer]] = {
        "bf16": [functools.partial(F.linear, weight=weight.clone()) for _ in range(copies)]
    }
    for name, (_, scaling) in SCALINGS.items():
        stored = quantize(weight, scaling)
        models[name] = [Linear.from_quantized(stored, recipe=Recipe(name)) for _ in range(copies)]
    for tokens in token_counts:
        shape, x = (tokens, n, k), normal(tokens, k)
        expected = F.linear(x.float(), weight.float())
        variants = {}
        for name, layers in models.items():
            step = functools.partial(_through_all, layers, x)
            verify(f"the {name} layer of {shape}", step(), expected, FP8_TOLERANCE)
            variants[name] = timing.captured(step)
        timings = timing.race_ahead(variants, rounds, calls=2)
        rows += timing.rows("decode", shape, "none", timings, calls=copies)
    return rows
