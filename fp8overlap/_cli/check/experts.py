"""``Experts``, forward and backward, and its results in FP64. Each rank checks its own layer."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

import torch

from ..._nn.experts import Experts
from ..._nn.recipe import Recipe
from ..._nn.weight_cache import cache_weights
from ..bench.mixtures import Problem
from .ranks import Ranks
from .samples import Shape, random_matrix

EXPERTS = "Experts"
#: The tokens, the FFN size and the hidden size are at least these. The rounding errors of fewer
#: values scatter too widely.
_LEAST = Shape(64, 64, 128)
#: How likely each expert is to be chosen. The last entry is for the id -1, which means no expert.
_POPULARITY = (8.0, 1.0, 0.0, 3.0, 16.0, 3.0)
_TOP_K = 3


class ExpertsSample(NamedTuple):
    """One step's arguments; and in FP64 its output, then its four gradients."""

    problem: Problem
    caches_weights: bool
    expected: list[torch.Tensor]

    def run(self, recipe: Recipe) -> list[torch.Tensor]:
        x, ids, weights, gate_up, down, grad = self.problem
        layer = Experts.from_weights(gate_up, down, recipe=recipe)
        x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
        cache = cache_weights() if self.caches_weights else contextlib.nullcontext()
        with torch.enable_grad(), cache:
            out = layer(x, ids, weights)
            grads = torch.autograd.grad(out, [x, weights, *layer.parameters()], grad)
        return [out.detach(), *grads]


def make_experts_sample(shape: Shape, iteration: int, ranks: Ranks) -> ExpertsSample:
    """The routing is uneven, one expert gets no token, and the first token has no expert.

    Every second iteration caches the weights, so that few tokens also meet their own kernel.
    """
    (tokens, ffn, hidden), count = map(max, shape, _LEAST), len(_POPULARITY) - 1
    seed = 8 * (iteration * ranks.world + ranks.rank)

    def draw(index: int, rows: int, cols: int, gain: float = 1.0) -> torch.Tensor:
        return (gain * random_matrix(seed + index, rows, cols, ranks.device)).bfloat16()

    generator = torch.Generator().manual_seed(seed)
    ids = torch.tensor(_POPULARITY).expand(tokens, -1).multinomial(_TOP_K, generator=generator)
    ids[ids == count] = ids[0] = -1
    problem = Problem(
        x=draw(1, tokens, hidden),
        expert_ids=ids.to(ranks.device),
        expert_weights=torch.rand(ids.shape, generator=generator).to(ranks.device),
        gate_up_proj=draw(2, count * 2 * ffn, hidden, hidden**-0.5).view(count, -1, hidden),
        down_proj=draw(3, count * hidden, ffn, ffn**-0.5).view(count, -1, ffn),
        grad=draw(4, tokens, hidden),
    )
    return ExpertsSample(problem, bool(iteration % 2), problem.right_results(torch.float64))
