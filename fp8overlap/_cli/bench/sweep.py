"""The ``sweep`` suites: ``gemm`` and a training layer beside bf16, on real models' weights."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from ..._nn.layers import Linear
from ..._nn.recipe import Recipe
from ..._ops.gemm import gemm
from ..._ops.quantized import quantize
from . import timing
from .cases import FP8_TOLERANCE, SCALINGS, Job, Row, Selection, normal, verify
from .layer import RECIPES, training_step


class _Model(NamedTuple):
    hidden: int
    heads: int
    ffn: int
    kv_heads: int = 8
    head_size: int = 128

    def weights(self, ranks: int) -> list[tuple[int, int]]:
        """N and K of one rank's slices of qkv, o, gate with up, and down."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return [
            ((queries + 2 * keys) // ranks, self.hidden),
            (self.hidden, queries // ranks),
            (2 * self.ffn // ranks, self.hidden),
            (self.hidden, self.ffn // ranks),
        ]


_MODELS = {
    "Llama 3 8B": _Model(hidden=4096, heads=32, ffn=14336),
    "Llama 3 70B": _Model(hidden=8192, heads=64, ffn=28672),
    "Llama 3 405B": _Model(hidden=16384, heads=128, ffn=53248),
    "Qwen3-32B": _Model(hidden=5120, heads=64, ffn=25600),
    "Mistral-Nemo": _Model(hidden=5120, heads=32, ffn=14336),
}
WEIGHTS = sorted(
    {weight for model in _MODELS.values() for ranks in (4, 8) for weight in model.weights(ranks)}
)
_GEMM_TOKENS = (1, 7, 32, 128, 512, 1023, 4095)
_LAYER_TOKENS = (4095, 16384)
#: Calls in one timing: enough for a few microseconds to show, and no more than that needs.
_FLOPS_PER_TIMING, _FEWEST_CALLS, _MOST_CALLS = 2e11, 2, 10


def jobs(suite: str, selection: Selection) -> list[Job]:
    time, usual = (_gemms, _GEMM_TOKENS) if suite == "sweep_gemm" else (_layers, _LAYER_TOKENS)
    return [
        functools.partial(time, n, k, token_counts, selection.rounds)
        for (n, k), token_counts in selection.tokens_by_weight(WEIGHTS, usual).items()
    ]


def _gemms(n: int, k: int, token_counts: list[int], rounds: int) -> list[Row]:
    weight, rows = normal(n, k), []
    quantized = {name: quantize(weight, scaling) for name, (_, scaling) in SCALINGS.items()}
    values = {name: each.dequantize() for name, each in quantized.items()}
    for tokens in token_counts:
        shape, x = (tokens, n, k), normal(tokens, k)
        variants: dict[str, timing.Variant] = {"bf16": functools.partial(F.linear, x, weight)}
        for name, (scaling, _) in SCALINGS.items():
            cast = quantize(x, scaling)
            variants[name] = call = functools.partial(gemm, cast, quantized[name])
            expected = F.linear(cast.dequantize(), values[name])
            verify(f"gemm of {shape} with {name} scales", call(), expected)
        calls = min(max(int(_FLOPS_PER_TIMING / (2 * tokens * n * k)), _FEWEST_CALLS), _MOST_CALLS)
        rows += timing.rows("sweep_gemm", shape, "none", timing.race_ahead(variants, rounds, calls))
    return rows


def _layers(n: int, k: int, token_counts: list[int], rounds: int) -> list[Row]:
    plain = nn.Linear(k, n, bias=False, device="cuda", dtype=torch.bfloat16)
    layers = {name: Linear.from_linear(plain, recipe=Recipe(name)) for name in RECIPES}
    rows = []
    # Handing backward to autograd's thread only costs host time, and so a longer head start.
    with torch.autograd.set_multithreading_enabled(False):
        for tokens in token_counts:
            shape, x, grad = (tokens, n, k), normal(tokens, k), normal(tokens, n)
            variants: dict[str, timing.Variant] = {}
            variants["bf16"] = reference = training_step(plain, x, grad)
            expected = [each.float() for each in reference()]
            for name, layer in layers.items():
                variants[name] = step = training_step(layer, x, grad)
                for what, result, wanted in zip(("dgrad", "wgrad"), step(), expected, strict=True):
                    verify(f"{what} of {shape} with {name} scales", result, wanted, FP8_TOLERANCE)
            timings = timing.race_ahead(variants, rounds, _FEWEST_CALLS, head_start_ms=3)
            rows += timing.rows("sweep_layer", shape, "none", timings)
    return rows
