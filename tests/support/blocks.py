"""A sharded MLP beside the whole one in FP64, and beside its layers called one by one."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fp8overlap as fo
from support.layers import buffer_on, local, part, rank_and_world
from support.operations import exact, randn, relative_error

ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
NORMS = {"rms": nn.RMSNorm, "layer": nn.LayerNorm}
#: The dimensions along which the parameters are sharded.
DIMS = {"gate.weight": 0, "gate.bias": 0, "up.weight": 0, "up.bias": 0, "down.weight": 1}
#: Two roundings of the same values differ, so their errors do too: by this factor, and this much.
SLACK, FLOOR = 1.25, 2e-3


def new_norm(kind, features, dtype=torch.bfloat16):
    """Its parameters are far from their initial values."""
    if kind is None:
        return None
    norm = NORMS[kind](features, eps=1e-5)
    with torch.no_grad():
        for seed, parameter in enumerate(norm.parameters()):
            parameter += randn(70 + seed, features, device="cpu") / 4
    return norm.to(dtype)


class Unfused(nn.Module):
    """What ``fo.MLP`` stands for, on any layers."""

    def __init__(self, norm, gate, up, down, activation, residual):
        super().__init__()
        self.norm, self.gate, self.up, self.down = norm, gate, up, down
        self.activation, self.residual = activation, residual

    def forward(self, x, **counts):
        inner, activation = x if self.norm is None else self.norm(x), ACTIVATIONS[self.activation]
        up = self.up(inner, **counts)
        up = activation(up) if self.gate is None else activation(self.gate(inner, **counts)) * up
        return self.down(up, **counts) + (x if self.residual else 0)


class BlockProblem:
    """Normal data for one MLP.

    Args:
        tokens: the leading dimensions of this rank's input.
        ffn: one rank's share.
        counts: in place of ``tokens[sequence_dim]``, each rank's.
    """

    def __init__(
        self, device, *, tokens=(48,), hidden=64, ffn=96, gated=True, activation="silu", norm="rms",
        bias=True, residual=False, sequence_parallel=True, sequence_dim=0, counts=None,
        dtype=torch.bfloat16, transport="auto",
    ):  # fmt: skip
        self.device, (rank, world), seeds = device, rank_and_world(), iter(range(20))
        self.options = {
            "group": buffer_on(device, transport),
            "sequence_parallel": sequence_parallel,
            "sequence_dim": sequence_dim,
        }
        self.counts = {} if counts is None else {"token_counts": counts}
        sizes, tokens = counts or [tokens[sequence_dim]] * world, list(tokens)
        self.span = (sequence_dim, sum(sizes[:rank]), sizes[rank]) if sequence_parallel else None
        if sequence_parallel or counts:
            tokens[sequence_dim] = sum(sizes)

        def draw(*shape):
            return randn(next(seeds), *shape, device="cpu", dtype=dtype)

        def linear(k, n):
            layer = nn.Linear(1, 1, device="meta")
            layer.weight = nn.Parameter(draw(n, k) / k**0.5)
            layer.bias = nn.Parameter(draw(n) / 4) if bias else None
            return layer

        gate = linear(hidden, ffn * world) if gated else None
        layers = gate, linear(hidden, ffn * world), linear(ffn * world, hidden)
        self.full = Unfused(new_norm(norm, hidden, dtype), *layers, activation, residual)
        # The tokens' magnitudes and means differ, so that a misplaced statistic or scale shows.
        spread = draw(*tokens, 1)
        self.full_x = draw(*tokens, hidden) * (1 + spread.tanh() / 2) + spread / 4
        self.full_grad = draw(*tokens, hidden)

    def local(self, full):
        mine = full.narrow(*self.span) if self.span else full
        return mine.contiguous().to(self.device, copy=True)

    def fused(self, recipe, **options):
        full = self.full
        return fo.MLP.from_linears(
            full.up, full.down, gate=full.gate, activation=full.activation, norm=full.norm,
            residual=full.residual, recipe=recipe, device=self.device, **self.options | options,
        )  # fmt: skip

    def separate(self, recipe, **options):
        return self.layers_of(self.fused(recipe, **options))

    @staticmethod
    def layers_of(block):
        parts = block.norm, block.gate, block.up, block.down
        return Unfused(*parts, block.activation, block.residual)

    def run(self, model, call=None, x=None):
        """One forward and backward pass from cleared gradients; the results by name."""
        x = self.local(self.full_x).requires_grad_() if x is None else x
        model.zero_grad()
        y = (model if call is None else call)(x, **self.counts)
        y.backward(self.local(self.full_grad).to(y.dtype))
        results = results_of(model, x, y)
        if isinstance(model, Unfused) and self.span and dist.is_initialized():
            is_summed = hasattr(getattr(model.norm, "weight", None), "to_local")
            for name in (name for name in results if name.startswith("norm.") and not is_summed):
                results[name] = results[name].float().cpu()
                dist.all_reduce(results[name])
        return results

    def expected(self):
        model, x = copy.deepcopy(self.full).double(), exact(self.full_x).requires_grad_()
        y = model(x)
        y.backward(exact(self.full_grad))
        return {
            name: self.local(value).cpu() if name in "xy" else part(value, DIMS.get(name))
            for name, value in results_of(model, x, y).items()
        }

    def assert_as_close(self, results, others):
        assert_as_close(results, others, self.expected())

    def check(self, recipe, **options):
        results = self.run(self.fused(recipe, **options))
        self.assert_as_close(results, self.run(self.separate(recipe)))


def results_of(model, x, y):
    """The output, and the gradients under their tensors' names."""
    grads = {name: local(each.grad) for name, each in [("x", x), *model.named_parameters()]}
    return {"y": y.detach()} | {name: grad for name, grad in grads.items() if grad is not None}


def assert_as_close(results, others, expected):
    """Each result is as close to FP64 as the separate layers' is; and theirs is close."""
    assert results.keys() == others.keys()
    for name, result in results.items():
        error, allowed = (
            relative_error(each[name].cpu(), expected[name]) for each in (results, others)
        )
        assert error <= SLACK * allowed + FLOOR, (name, error, allowed)
        assert allowed < 0.25, (name, allowed)
        assert result.dtype == others[name].dtype or name.startswith("norm."), name
