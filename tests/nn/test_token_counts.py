"""Shards of unequal size in the layers, forward and backward."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from support.layers import (
    LAYERS,
    SCALINGS,
    Block,
    Problem,
    assert_identical,
    assert_matches,
    buffer_on,
    every_kind,
    every_scaling,
    local,
    on_ranks,
    shard,
)
from support.operations import methods, transports
from torch._dynamo.testing import CompileCounterWithBackend

import fp8overlap as fo

on_three_ranks = on_ranks(3, batch="token-counts")


class Uneven(Problem):
    """Rank r has ``counts[r]`` tokens along the last of the leading dimensions."""

    def __init__(self, device, kind, counts, batch=(), **options):
        self.counts = counts
        tokens = (*batch, sum(counts))
        super().__init__(device, kind, tokens=tokens, sequence_parallel=False, **options)
        self.options |= {"sequence_parallel": True, "sequence_dim": len(batch)}
        self.sharded = "x" if kind == "column" else "y"

    def mine(self, full):
        return full.split(self.counts, -2)[dist.get_rank()]

    def local(self, full, role):
        return super().local(
            self.mine(full) if role == getattr(self, "sharded", "") else full, role
        )

    def expected(self):
        everything = super().expected().items()
        return {n: self.mine(each) if n[0] == self.sharded else each for n, each in everything}

    def outcome(self, recipe, **options):
        if len(self.weights) > 1:
            model = self.function(recipe, token_counts=self.counts, **options)
        else:
            model = functools.partial(self.layer(recipe, **options), token_counts=self.counts)
        return self.run(model), self.expected(), recipe.scaling is not None


@on_three_ranks
@every_kind
@every_scaling
def test_every_method_and_transport(device, kind, scaling):
    outcomes = []
    for transport, counts in zip(transports(device), itertools.cycle([[70, 0, 60], [0, 133, 16]])):
        buffer = buffer_on(device, transport)
        for method in methods(buffer, (scaling, scaling), gathers=True):
            problem = Uneven(device, kind, counts)
            outcomes.append(problem.outcome(fo.Recipe(scaling), group=buffer, method=method))
    for outcome in outcomes:
        assert_matches(*outcome)


@on_three_ranks
@every_kind
@pytest.mark.parametrize("method", ["fused", "split"])
@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_batch_first_input_of_odd_widths(device, kind, method, scaling):
    widths = (131, 48) if kind == "column" else (131,)
    problem = Uneven(device, kind, [21, 0, 32], batch=(3,), depth=203, widths=widths)
    assert_matches(*problem.outcome(fo.Recipe(scaling), method=method))


@on_three_ranks
@every_kind
def test_no_tokens_at_all(device, kind):
    for results, *_ in [Uneven(device, kind, [0, 0, 0]).outcome(fo.Recipe(s)) for s in SCALINGS]:
        assert results["y0"].shape == (0, 128)
        assert not results["weight0.grad"].any() and not results["bias0.grad"].any()


@on_three_ranks
@every_kind
def test_delayed_scaling_when_a_rank_first_gets_tokens(device, kind):
    layer, outcomes = None, []
    for counts in ([64, 0, 64], [0, 128, 0], [40, 48, 40]):
        problem = Uneven(device, kind, counts)
        layer = layer or problem.layer(fo.Recipe("delayed"))
        problem.weights, problem.biases = [layer.weight], [layer.bias]
        results = problem.run(functools.partial(layer, token_counts=counts))
        outcomes.append((results, problem.expected()))
    for outcome in outcomes:
        assert_matches(*outcome)


def mlp(block, x, counts):
    return x + block.down(block.up(x, counts).relu(), token_counts=counts)


@on_ranks(2, batch="layers-compiled")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_takes_changing_counts(device, backend):
    block, counter = Block(device, fo.Recipe()), CompileCounterWithBackend(backend)
    torch.compiler.reset()
    compiled, outcomes, frames = (
        torch.compile(mlp, backend=counter, fullgraph=True, dynamic=True),
        [],
        [],
    )
    for counts in ([20, 44], [33, 7], [5, 90], [0, 48]):
        x = shard(0, device, counts[dist.get_rank()]).requires_grad_()
        ys = [call(block, x, counts) for call in (compiled, mlp)]
        outcomes.append([[y, *torch.autograd.grad(y, [x, *block.parameters()], x)] for y in ys])
        frames.append(counter.frame_count)
    for outcome in outcomes:
        assert_identical(*outcome)
    assert frames[:3] == [1, 1, 1]  # torch.compile specialises on sizes of 0.


@on_ranks(2, batch="token-counts")
@every_kind
def test_counts_that_do_not_fit_are_refused(device, kind):
    layer = LAYERS[kind](128, 128, group=buffer_on(device), device=device)
    x = torch.zeros(8, local(layer.weight).shape[1], device=device)
    with pytest.raises(ValueError, match=rf"^{type(layer).__name__}: token_counts is \[3, 4\]"):
        layer(x, token_counts=[3, 4])
    with pytest.raises(TypeError, match="list of Python integers"):
        layer(x, token_counts=torch.tensor([8, 8]))
    layer.sequence_parallel = False  # Every rank has all tokens, so the counts add up to them.
    with pytest.raises(ValueError, match="16 tokens in all"):
        layer(x, token_counts=[8, 8])
    assert_identical(layer(x, token_counts=[3, 5]), layer(x))


@on_ranks(2, batch="token-counts")
def test_counts_that_differ_between_ranks_raise_on_all(device):
    buffer = fo.UserBuffer(device=device, timeout=20)
    layer = fo.RowParallelLinear(128, 16, group=buffer, device=device)
    with pytest.raises(fo.PeerError, match=r"token_counts=\[3, 5\].*x \[8, 64\]"), buffer:
        layer(shard(0, device, 8), token_counts=[3 + buffer.rank, 5 - buffer.rank])
