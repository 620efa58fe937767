"""A sharded layer beside the unsharded one in FP64, for the layers' tests.

Tests make all their calls before they assert, so that a rank that fails leaves no peer waiting.
"""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map

import fp8overlap as fo
from fp8overlap._executor.plan import Plan
from support.operations import TOLERANCE, exact, randn, relative_error

FP8_SCALINGS = ["tensor", "delayed", "row", "block"]
SCALINGS = [*FP8_SCALINGS, None]
#: Relative error against FP64 on the unquantised operands.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 0.045, 0.07
LAYERS = {"column": fo.ColumnParallelLinear, "row": fo.RowParallelLinear}

every_kind = pytest.mark.parametrize("kind", LAYERS)
every_scaling = pytest.mark.parametrize("scaling", SCALINGS)
both_modes = pytest.mark.parametrize("sequence_parallel", [True, False], ids=["sp", "whole"])

_buffers = {}


def on_ranks(*sizes, batch="layers"):
    return pytest.mark.ranks(*sizes, batch=batch)


#: A launch of its own on a GPU, to keep each one short.
on_two_ranks = on_ranks(2, batch="layers-state")


def rank_and_world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def buffer_on(device, transport="auto"):
    """One buffer for many tests, or None without a process group. One that failed is replaced."""
    if not dist.is_initialized():
        return None
    if transport in _buffers:
        with contextlib.suppress(fo.PeerError):
            _buffers[transport].synchronize()
            return _buffers[transport]
    timeout = 20 if device.type == "cuda" else 100
    _buffers[transport] = fo.UserBuffer(device=device, transport=transport, timeout=timeout)
    return _buffers[transport]


def local(tensor):
    """This rank's part of a DTensor. Anything else is returned as it is."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor


def part(full, dim):
    """This rank's slice along ``dim``; everything if that is None."""
    if dim is None:
        return full
    rank, world = rank_and_world()
    size = full.shape[dim] // world
    return full.narrow(dim, rank * size, size)


def whole(mine, dim):
    """The ranks' slices joined along ``dim``, in FP64 on the CPU."""
    mine = exact(local(mine)).cpu().contiguous()
    if dim is None or not dist.is_initialized():
        return mine
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)
    return torch.cat(parts, dim)


def sharded_dims(kind, token_dim=0):
    """The dimensions along which the input, the weight, the bias and the output are sharded."""
    return (token_dim, 0, 0, -1) if kind == "column" else (-1, 1, None, token_dim)


def unsharded(x, weights, biases, grads):
    """By name, the outputs and gradients of ``F.linear`` in FP64. Names start with x, w, b or y."""
    x, *weights = (exact(each).requires_grad_() for each in (x, *weights))
    biases = [None if bias is None else exact(bias).requires_grad_() for bias in biases]
    ys = [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    torch.autograd.backward(ys, [exact(grad) for grad in grads])
    return named(ys, x, weights, biases)


def named(ys, x, weights, biases):
    results = {f"y{index}": y.detach() for index, y in enumerate(ys)} | {"x.grad": x.grad}
    for name, tensors in (("weight", weights), ("bias", biases)):
        results |= {
            f"{name}{i}.grad": local(t.grad) for i, t in enumerate(tensors) if t is not None
        }
    return results


def assert_matches(results, expected, fp8=True):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        limit = OUTPUT_TOLERANCE if name[0] == "y" else GRADIENT_TOLERANCE
        error = relative_error(result.cpu(), expected[name])
        assert error <= (limit if fp8 and name[0] != "b" else TOLERANCE), (name, error)


def assert_identical(results, expected):
    results, expected = tree_map(local, (results, expected))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


class Problem:
    """Normal data for one layer, or for several column layers of one input.

    Args:
        tokens: the leading dimensions of the tokens that one rank holds outside the layers.
        depth, widths: this rank's weights are [width, depth].
    """

    def __init__(
        self, device, kind, *, tokens=(32,), depth=64, widths=(128,), bias=True,
        sequence_parallel=True, sequence_dim=0, dtype=torch.bfloat16, seed=0,
    ):  # fmt: skip
        self.device, self.kind = device, kind
        self.options = {
            "group": buffer_on(device),
            "sequence_parallel": sequence_parallel,
            "sequence_dim": sequence_dim,
        }
        token_dim = sequence_dim % (len(tokens) + 1) if sequence_parallel else None
        self.dims = dict(zip("xwby", sharded_dims(kind, token_dim), strict=True))
        world, tokens = rank_and_world()[1], list(tokens)
        if sequence_parallel:
            tokens[token_dim] *= world
        depth *= world if kind == "row" else 1
        widths = [width * (world if kind == "column" else 1) for width in widths]
        seeds = iter(range(100 * seed, 100 * seed + 100))

        def draw(*shape):
            return randn(next(seeds), *shape, device="cpu", dtype=dtype)

        has_bias = bias if isinstance(bias, tuple) else [bias] * len(widths)
        self.full_weights = [draw(width, depth) / depth**0.5 for width in widths]
        self.full_biases = [draw(n) / 4 if has_bias[i] else None for i, n in enumerate(widths)]
        self.full_x = draw(*tokens, depth)
        self.full_grads = [draw(*tokens, width) for width in widths]
        self.weights = [self.leaf(weight, "w") for weight in self.full_weights]
        self.biases = [None if b is None else self.leaf(b, "b") for b in self.full_biases]

    def local(self, full, role):
        return part(full, self.dims[role]).contiguous().to(self.device, copy=True)

    def leaf(self, full, role):
        return nn.Parameter(self.local(full, role))

    def function(self, recipe, **options):
        """The functional form, on this rank's slices."""
        options = self.options | options | {"recipe": recipe}
        weights, biases = self.weights, self.biases
        if len(weights) > 1:
            return lambda x: fo.column_parallel_linear(x, weights, biases, **options)
        call = fo.column_parallel_linear if self.kind == "column" else fo.row_parallel_linear
        return lambda x: call(x, weights[0], biases[0], **options)

    def layer(self, recipe, **options):
        """A layer made from the full one. Its parameters become the problem's."""
        full = nn.Linear(1, 1, device="meta")
        full.weight = nn.Parameter(self.full_weights[0].to(self.device))
        bias = self.full_biases[0]
        full.bias = None if bias is None else nn.Parameter(bias.to(self.device))
        layer = LAYERS[self.kind].from_linear(full, recipe=recipe, **self.options | options)
        self.weights, self.biases = [layer.weight], [layer.bias]
        return layer

    def run(self, model, x=None, grads=None):
        """One forward and backward pass from cleared gradients; the results by name."""
        x = self.leaf(self.full_x, "x") if x is None else x
        for parameter in (*self.weights, *self.biases):
            if parameter is not None:
                parameter.grad = None
        ys = model(x)
        ys = ys if isinstance(ys, list) else [ys]
        torch.autograd.backward(ys, grads or [self.local(grad, "y") for grad in self.full_grads])
        return named(ys, x, self.weights, self.biases)

    def expected(self):
        full = unsharded(self.full_x, self.full_weights, self.full_biases, self.full_grads)
        return {name: part(value, self.dims[name[0]]) for name, value in full.items()}

    def check(self, recipe, **options):
        model = self.layer if len(self.weights) == 1 else self.function
        results = self.run(model(recipe, **options))
        assert_matches(results, self.expected(), fp8=recipe.scaling is not None)


class Block(nn.Module):
    """A residual MLP of 64 features, whose tokens are sharded along the first dimension."""

    def __init__(self, device, recipe, **options):
        super().__init__()
        options = {"group": buffer_on(device), "recipe": recipe, "dtype": torch.bfloat16} | options
        hidden = 128 * rank_and_world()[1]
        self.up = fo.ColumnParallelLinear(64, hidden, device=device, **options)
        self.down = fo.RowParallelLinear(hidden, 64, device=device, **options)

    def forward(self, x):
        return x + self.down(F.relu(self.up(x)))


def shard(seed, device, tokens=32):
    """An input or output gradient of a ``Block``, which differs between the ranks."""
    return randn(100 * seed + rank_and_world()[0], tokens, 64, device=device)


def three_steps(model, device, call=None):
    """The outputs, gradients and buffers of steps whose growing inputs change every scale."""
    record, call = [], model if call is None else call
    for step in range(3):
        x = (shard(step, device) * 4**step).requires_grad_()
        model.zero_grad()
        y = call(x)
        y.backward(shard(10 + step, device) * 4**step)
        record += [y.detach(), x.grad, *(local(parameter.grad) for parameter in model.parameters())]
        record += [buffer.clone() for buffer in model.buffers()]
    return record


@contextlib.contextmanager
def recorded_plans():
    """The plans that run meanwhile, in order."""
    plans, bind = [], Plan.bind

    def recording(plan, tensors):
        plans.append(plan)
        return bind(plan, tensors)

    with mock.patch.object(Plan, "bind", recording):
        yield plans


def steps_of(plan, *kinds):
    return [step for step in plan.schedule.steps if isinstance(step, kinds)]
