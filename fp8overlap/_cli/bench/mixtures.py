"""The mixtures of experts that are timed: their shapes, routings, data and right results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F


class MixtureShape(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    ffn: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


MIXTURES = [
    MixtureShape(8192, 8, 128, 2048, 768),  # Qwen3-30B
    MixtureShape(8192, 8, 64, 2048, 1024),  # OLMoE
    MixtureShape(8192, 8, 16, 4096, 1536),  # Qwen3-235B, one rank of 8
    MixtureShape(16384, 4, 8, 7168, 2048),  # DeepSeek-V3, one rank of 32
    MixtureShape(8192, 8, 32, 7168, 2048),  # DeepSeek-V3, one rank of 8
    MixtureShape(8192, 2, 8, 4096, 14336),  # Mixtral
]
#: With the tokens of one rank, and the experts of all.
PARALLEL_MIXTURES = [
    MixtureShape(8192, 8, 128, 2048, 768),  # Qwen3-30B
    MixtureShape(8192, 8, 128, 4096, 1536),  # Qwen3-235B
    MixtureShape(8192, 8, 256, 7168, 2048),  # DeepSeek-V3
    MixtureShape(8192, 2, 8, 4096, 14336),  # Mixtral
]
ROUTINGS = ("usual", "skewed")
#: The spread of the experts' popularity, beside scores that have a spread of 1.
_POPULARITY = 0.25


def skewed_shape(shape: MixtureShape) -> MixtureShape:
    """As many rows with a top_k of at most 2, which lets one expert have half of them.

    With more choices a token would have to name that expert twice, which some rivals cannot do.
    """
    top_k = min(shape.top_k, 2)
    return shape._replace(tokens=shape.tokens * shape.top_k // top_k, top_k=top_k)


def route(shape: MixtureShape, routing: str, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and FP32 weights, [tokens, top_k], on the CPU.

    In the usual routing of ``MIXTURES`` the busiest expert gets 1.25 to 3.7 times the mean.
    """
    generator = torch.Generator()
    popularity = _POPULARITY * torch.randn(shape.experts, generator=generator.manual_seed(0))
    scores = torch.randn(shape.tokens, shape.experts, generator=generator.manual_seed(seed))
    scores += popularity
    best, ids = scores.topk(shape.top_k)
    if routing == "skewed":
        ids[:] = scores[:, :-1].argmax(1, keepdim=True)
        ids.view(-1)[::2] = shape.experts - 1
    return ids, best.softmax(-1).bfloat16().float()


def swiglu(hidden: torch.Tensor) -> torch.Tensor:
    gate, up = hidden.chunk(2, dim=-1)
    return F.silu(gate) * up


class Problem(NamedTuple):
    """The arguments of ``fp8overlap.experts``, and the gradient of its output."""

    x: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor
    gate_up_proj: torch.Tensor
    down_proj: torch.Tensor
    grad: torch.Tensor

    @classmethod
    def draw(cls, shape: MixtureShape, routing: str, device: str, seed: int = 0) -> Problem:
        def normal(std: float, *size: int) -> torch.Tensor:
            return torch.empty(size, device=device, dtype=torch.bfloat16).normal_(0, std)

        tokens, _, experts, hidden, ffn = shape
        torch.manual_seed(seed)
        ids, weights = (each.to(device) for each in route(shape, routing, seed=1))
        x, grad = normal(1, tokens, hidden), normal(1, tokens, hidden)
        gate_up = normal(hidden**-0.5, experts, 2 * ffn, hidden)
        down = normal(ffn**-0.5, experts, hidden, ffn)
        for leaf in (x, weights, gate_up, down):
            leaf.requires_grad_()
        return cls(x, ids, weights, gate_up, down, grad)

    @torch.enable_grad()
    def right_results(self, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
        """By a loop: the output, and the gradients of x, the routing's weights and both stacks."""
        leaves = (self.x, self.expert_weights, self.gate_up_proj, self.down_proj)
        totals = [torch.zeros_like(each, dtype=dtype) for each in (self.x, *leaves)]
        for expert in range(len(self.down_proj)):
            tokens, choices = (self.expert_ids == expert).nonzero(as_tuple=True)
            places: list[torch.Tensor | tuple[torch.Tensor, ...] | int]
            places = [tokens, (tokens, choices), expert, expert]
            x, factors, gate_up, down = parts = [
                leaf.detach()[place].to(dtype).requires_grad_()
                for leaf, place in zip(leaves, places, strict=True)
            ]
            y = F.linear(swiglu(F.linear(x, gate_up)), down) * factors[:, None]
            results = [y.detach(), *torch.autograd.grad(y, parts, self.grad[tokens].to(dtype))]
            for total, place, result in zip(totals, [tokens, *places], results, strict=True):
                total[place] += result
        return totals


class Contender(NamedTuple):
    """One way to compute a problem's output."""

    forward: Callable[[], torch.Tensor]
    #: The leaves that hold gate_up_proj and then down_proj: stacked, or a matrix for each expert.
    weights: Sequence[torch.Tensor]


#: Builds a contender. The suite calls it, and turns a rival's failure into a note.
Entry = Callable[[], Contender]
