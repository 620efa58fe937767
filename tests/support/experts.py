"""Problems for the experts, and their results in FP64."""

from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

import fp8overlap as fo

from .blocks import ACTIVATIONS
from .layers import local, part
from .operations import exact, randn, relative_error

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


def poison_the_allocator(device):
    """Memory that is handed out next is full of NaN. The CPU's tests have only small tensors."""
    for size in (2**power for power in range(8, 23 if device.type == "cuda" else 21)):
        blocks = [torch.full((size,), torch.nan, device=device) for _ in range(4)]
        del blocks


def assert_close(results, expected, limit):
    errors = {key: relative_error(results[key], exact(expected[key])) for key in results}
    assert all(error < limit for error in errors.values()), errors


class Sharded(NamedTuple):
    """A mixture that every rank has drawn alike, and how its tokens lie on the ranks."""

    whole: Mixture
    sequence_parallel: bool
    counts: list | None

    #: In "one rank" the last rank gets all rows, and in "one expert" the last expert.
    ROUTINGS = ("even", "skewed", "one rank", "one expert", "empty")

    @classmethod
    def make(cls, shape, device, sequence_parallel=True, routing="skewed", counts=None, **options):
        whole, count = Mixture.make(shape, device, **options), shape.experts
        ids, share = whole.ids, count // dist.get_world_size()
        routings = {
            "even": torch.arange(ids.numel(), device=device).view(ids.shape) % count,
            "skewed": ids,
            "one rank": count - 1 - ids % share,
            "one expert": torch.full_like(ids, count - 1),
            "empty": torch.full_like(ids, -1),
        }
        return cls(whole._replace(ids=routings[routing]), sequence_parallel, counts)

    def layer(self, **options):
        options["sequence_parallel"] = self.sequence_parallel
        return fo.ParallelExperts.from_weights(self.whole.gate_up, self.whole.down, **options)

    def part(self, tokens):
        """This rank's."""
        if not self.sequence_parallel:
            return tokens.detach()
        world = dist.get_world_size()
        return tokens.split(self.counts or [len(tokens) // world] * world)[dist.get_rank()].detach()

    def own(self, results):
        """This rank's part of one process's results."""
        return {
            key: part(each, 0) if key.endswith("_proj") else self.part(each)
            for key, each in results.items()
        }

    def results(self, layer, function=None, wanted=NAMES):
        """The output, and those gradients that are wanted and not None."""
        x, ids, weights, grad = map(self.part, (*self.whole[:3], self.whole.grad))
        leaves = {"x": x, "expert_weights": weights, **dict(layer.named_parameters())}
        for name, leaf in leaves.items():
            leaf.requires_grad_(name in wanted and leaf.element_size() > 1).grad = None
        y = (layer if function is None else function)(x, ids, weights, self.counts)
        y.backward(grad.to(y.dtype))
        grads = {name: local(leaf.grad) for name, leaf in leaves.items() if leaf.grad is not None}
        return {"y": y.detach(), **grads}

    @torch.inference_mode()
    def inferred(self, layer):
        return layer(*map(self.part, self.whole[:3]), self.counts)

    @classmethod
    def alone(cls, whole, layer):
        return cls(whole, False, None).results(layer)

    def assert_as_alone(self, results, limit, **options):
        """What one process computes as zero must be exactly that."""
        expected = self.own(self.whole.results(**options))
        for key, result in results.items():
            is_zero = ~expected[key].flatten(1).bool().any(1)
            assert not result[is_zero].any(), key
        assert_close(results, expected, limit)
