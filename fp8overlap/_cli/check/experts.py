"""``Experts`` and ``ParallelExperts``, forward and backward, and their results in FP64."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch

from ..._nn.experts import Experts, ParallelExperts
from ..._nn.recipe import Recipe
from ..._nn.weight_cache import cache_weights
from ..bench.mixtures import Problem
from .ranks import Ranks
from .samples import Shape, random_matrix

EXPERTS, PARALLEL_EXPERTS = "Experts", "ParallelExperts"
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
    sequence_parallel: bool = True

    def run(self, recipe: Recipe, **options: Any) -> list[torch.Tensor]:
        """With ``options``, which name the group, the layer is ``ParallelExperts``."""
        x, ids, weights, gate_up, down, grad = self.problem
        if options:
            options |= {"sequence_parallel": self.sequence_parallel, "dtensor": False}
        kind = ParallelExperts if options else Experts
        layer = kind.from_weights(gate_up, down, recipe=recipe, **options)
        x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
        cache = cache_weights() if self.caches_weights else contextlib.nullcontext()
        with torch.enable_grad(), cache:
            out = layer(x, ids, weights)
            grads = torch.autograd.grad(out, [x, weights, *layer.parameters()], grad)
        return [out.detach(), *grads]


def make_experts_sample(
    operation: str, shape: Shape, iteration: int, ranks: Ranks
) -> ExpertsSample:
    """The routing is uneven, some experts get no token, and the first token has no expert.

    Every second iteration caches the weights, so that few tokens also meet their own kernel. On
    several ranks it is also without sequence parallelism.
    """
    is_odd, (tokens, ffn, hidden) = bool(iteration % 2), map(max, shape, _LEAST)
    world = ranks.world if operation == PARALLEL_EXPERTS else 1
    popularity = [*_POPULARITY[:-1] * world, _POPULARITY[-1] * world]
    tokens, count = tokens * world, len(popularity) - 1
    seed = 8 * (iteration * ranks.world + (ranks.rank if world == 1 else 0))

    def draw(index: int, rows: int, cols: int, gain: float = 1.0) -> torch.Tensor:
        return (gain * random_matrix(seed + index, rows, cols, ranks.device)).bfloat16()

    generator = torch.Generator().manual_seed(seed)
    ids = torch.tensor(popularity).expand(tokens, -1).multinomial(_TOP_K, generator=generator)
    ids[ids == count] = ids[0] = -1
    problem = Problem(
        x=draw(1, tokens, hidden),
        expert_ids=ids.to(ranks.device),
        expert_weights=torch.rand(ids.shape, generator=generator).to(ranks.device),
        gate_up_proj=draw(2, count * 2 * ffn, hidden, hidden**-0.5).view(count, -1, hidden),
        down_proj=draw(3, count * hidden, ffn, ffn**-0.5).view(count, -1, ffn),
        grad=draw(4, tokens, hidden),
    )
    expected, place = problem.right_results(torch.float64), ranks.rank % world
    expected[3:] = (each.chunk(world)[place] for each in expected[3:])
    if not is_odd:
        x, ids, weights, grad, *expected[:3] = (
            each.chunk(world)[place] for each in (*problem[:3], problem.grad, *expected[:3])
        )
        problem = problem._replace(x=x, expert_ids=ids, expert_weights=weights, grad=grad)
    return ExpertsSample(problem, is_odd, expected, sequence_parallel=not is_odd)
