"""A mixture's experts in compiled bf16, and in TransformerEngine.

All of them use the problem's own weights, so that a race holds those only once.
"""

from __future__ import annotations

import functools
import importlib
import itertools
from typing import Any

import torch
from torch import nn

from fp8overlap._cli.bench.experts import CACHED
from fp8overlap._cli.bench.mixtures import Contender, Entry, Problem
from fp8overlap._cli.bench.plain_experts import on_grouped_mm, weighted_swiglu

from .te import RECIPES

#: TransformerEngine's FP8 GEMMs need each expert's rows to be a multiple of this.
_TE_ROW_MULTIPLE = 16


def compiled_bf16(problem: Problem) -> Contender:
    compiled = torch.compile(on_grouped_mm, dynamic=False)
    return Contender(functools.partial(compiled, *problem[:5]), problem[3:5])


class _InTransformerEngine:
    """Its ``GroupedLinear`` between its permutation kernels.

    With ``weights_early`` the routing's weights go into a compiled SwiGLU, as in Megatron.
    Otherwise it uses its own SwiGLU, and weights the rows as it un-permutes them.
    """

    def __init__(
        self, problem: Problem, scaling: str | None, weights_early: bool, caches: bool
    ) -> None:
        self._te = importlib.import_module("transformer_engine.pytorch")
        recipes = importlib.import_module("transformer_engine.common.recipe")
        self._recipe = getattr(recipes, RECIPES[scaling])() if scaling else None
        self._problem, self._weights_early = problem, weights_early
        self._is_first = True if caches else None
        self._swiglu: Any = (
            torch.compile(weighted_swiglu, dynamic=False)
            if weights_early
            else self._te.ops.SwiGLU()
        )
        self.weights: list[torch.Tensor] = []
        self._gate_up, self._down = map(self._grouped_linear, problem[3:5])

    def _grouped_linear(self, stack: torch.Tensor) -> nn.Module:
        count, n, k = stack.shape
        layer: nn.Module = self._te.GroupedLinear(count, k, n, bias=False, params_dtype=stack.dtype)
        for index, matrix in enumerate(stack.detach()):
            self.weights.append(getattr(layer, f"weight{index}"))
            self.weights[-1].data = matrix
        return layer

    def _linear(self, layer: nn.Module, rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        with self._te.autocast(enabled=self._recipe is not None, recipe=self._recipe):
            out: torch.Tensor = layer(rows, counts, is_first_microbatch=self._is_first)
        return out

    def forward(self) -> torch.Tensor:
        te, (x, ids, weights, _, down, _) = self._te, self._problem
        # It takes the routing as a mask and as weights, both [tokens, experts].
        mask = ids.new_zeros(len(x), len(down), dtype=torch.int32).scatter_(1, ids, 1)
        spread = weights.new_zeros(mask.shape).scatter(1, ids, weights)
        early, late = (spread, None) if self._weights_early else (None, spread)
        if self._recipe is None:
            counts, padding = mask.sum(0).tolist(), None
            rows, factors, places = te.moe_permute_with_probs(x, early, mask, ids.numel())
        else:
            rows, factors, places, padding, padded_counts = te.moe_permute_and_pad_with_probs(
                x, early, mask, mask.sum(0), _TE_ROW_MULTIPLE
            )
            counts = padded_counts.tolist()
        rows = self._linear(self._gate_up, rows, counts)
        rows = self._swiglu(rows, factors) if self._weights_early else self._swiglu(rows)
        rows = self._linear(self._down, rows, counts)
        if self._is_first:
            self._is_first = False
        out: torch.Tensor = te.moe_unpermute(rows, places, late, x.shape, pad_offsets=padding)
        return out


def in_transformer_engine(problem: Problem) -> dict[str, Entry]:
    def build(scaling: str | None, weights_early: bool, caches: bool) -> Contender:
        rival = _InTransformerEngine(problem, scaling, weights_early, caches)
        return Contender(rival.forward, rival.weights)

    entries: dict[str, Entry] = {}
    for caches, scaling, early in itertools.product(
        (False, True), (None, "tensor", "block"), (False, True)
    ):
        if scaling or not caches:
            name = f"te_{scaling or 'bf16'}{'_megatron' * early}{CACHED * caches}"
            entries[name] = functools.partial(build, scaling, early, caches)
    return entries
