"""Problems for the experts, and their results in FP64."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

import fp8overlap as fo

from .blocks import ACTIVATIONS
from .operations import randn, relative_error

#: Errors against FP64 on normal data: with three E4M3 roundings on the way, and in 16 bits.
FP8_ERROR, WIDE_ERROR = 0.08, 0.01
NAMES = ("y", "x", "expert_weights", "gate_up_proj", "down_proj")


class Shape(NamedTuple):
    tokens: int = 70
    top_k: int = 2
    experts: int = 4
    hidden: int = 64
    ffn: int = 48
    gated: bool = True


class Mixture(NamedTuple):
    """The arguments of ``fo.experts``, and the gradient of its output."""

    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    grad: torch.Tensor

    @classmethod
    def make(cls, shape, device, dtype=torch.bfloat16, seed=0):
        tokens, top_k, experts, hidden, ffn, gated = shape

        def normal(index, *size):
            return randn(10 * seed + index, *size, device=device, dtype=torch.float32)

        popularity = torch.linspace(-0.5, 0.5, experts, device=device)
        scores, ids = (normal(0, tokens, experts) + popularity).topk(top_k)
        gate_up = normal(1, experts, (1 + gated) * ffn, hidden) / hidden**0.5
        down = normal(2, experts, hidden, ffn) / ffn**0.5
        x, grad = normal(3, tokens, hidden).to(dtype), normal(4, tokens, hidden).to(dtype)
        return cls(x, ids, scores.softmax(-1), gate_up.to(dtype), down.to(dtype), grad)

    def results(self, function=fo.experts, **options):
        """The output and the four gradients, by name."""
        leaves = [each.detach().requires_grad_() for each in (self.x, *self[2:5])]
        y = function(leaves[0], self.ids, *leaves[1:], **options)
        grads = torch.autograd.grad(y, leaves, self.grad.to(y.dtype))
        return dict(zip(NAMES, (y.detach(), *grads), strict=True))

    def exact(self, activation="silu"):
        wide = Mixture(*(each.double() if each.is_floating_point() else each for each in self))
        return wide.results(plain_experts, activation=activation)


def plain_experts(x, ids, weights, gate_up, down, activation="silu"):
    flat, ids, weights = (each.flatten(0, -2) for each in (x, ids, weights))
    y = torch.zeros_like(flat)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, *up = F.linear(flat[tokens], first).split(second.shape[1], -1)
        value = ACTIVATIONS[activation](gate) * (up[0] if up else 1)
        y = y.index_add(0, tokens, (F.linear(value, second) * weights[tokens, choices, None]).to(y))
    return y.view_as(x)


def plain_grouped_linear(x, weight, offsets):
    ends = offsets.tolist()
    parts = [x[start:end] @ each.t() for start, end, each in zip([0, *ends], ends, weight)]  # noqa: B905
    return F.pad(torch.cat(parts), (0, 0, 0, len(x) - ends[-1]))


def quantized_stack(weight, scaling, dtype=torch.float8_e4m3fn):
    """[experts, N, K] with scales of each expert's own."""
    parts = [fo.quantize(each, scaling, dtype=dtype) for each in weight]
    data, scale = (torch.stack([getattr(p, key) for p in parts]) for key in ("data", "scale"))
    return fo.QuantizedTensor(data, scale, scaling)


def assert_close(results, expected, limit):
    errors = {key: relative_error(results[key], expected[key]) for key in results}
    assert all(error < limit for error in errors.values()), errors
