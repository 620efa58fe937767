"""Eager calls skip torch's dispatcher. Nothing but the host's time may show it."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
from support.layers import (
    FP8_SCALINGS,
    Block,
    Problem,
    assert_identical,
    both_modes,
    every_kind,
    on_two_ranks,
    rank_and_world,
    recorded_plans,
    three_steps,
)
from support.operations import randn
from torch.utils.checkpoint import checkpoint

import fp8overlap as fo
from fp8overlap import _torch
from fp8overlap._nn.passes import LINEAR

FORWARD, BACKWARD = LINEAR.forward, LINEAR.backward
every_fp8_scaling = pytest.mark.parametrize("scaling", FP8_SCALINGS)


def by_operators():
    return mock.patch.object(_torch, "is_observed", return_value=True)


@contextlib.contextmanager
def operator_calls():
    """Yields a function that counts the dispatches of the forward and the backward operator."""
    with (
        mock.patch.object(FORWARD, "dispatch", wraps=FORWARD.dispatch) as forwards,
        mock.patch.object(BACKWARD, "dispatch", wraps=BACKWARD.dispatch) as backwards,
    ):
        yield lambda: (forwards.call_count, backwards.call_count)


def step(layer, x, grad, autocast=False):
    """The output, the gradients and the history of one step of a copy of the layer."""
    layer, x = copy.deepcopy(layer), x.detach().requires_grad_(x.requires_grad)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        y = layer(x)
    if y.requires_grad:
        y.backward(grad)
    return [y.detach(), x.grad, *(each.grad for each in layer.parameters()), layer.amax_history]


@on_two_ranks
@every_kind
@both_modes
@every_fp8_scaling
def test_ranks_agree_with_the_operators(device, kind, sequence_parallel, scaling):
    problem = Problem(device, kind, tokens=(7, 3), bias=False, sequence_parallel=sequence_parallel)
    layer = problem.layer(fo.Recipe(scaling))
    x, grad = problem.leaf(problem.full_x, "x"), problem.local(problem.full_grads[0], "y")
    with operator_calls() as counts:
        short = step(layer, x, grad)
    with by_operators():
        long = step(layer, x, grad)
    with by_operators() if rank_and_world()[0] else contextlib.nullcontext():
        mixed = step(layer, x, grad)
    assert counts() == (0, 0)
    assert_identical([short, mixed], [long, long])


@every_fp8_scaling
@pytest.mark.parametrize("wanted", list(itertools.product([True, False], repeat=3)), ids=str)
def test_any_gradients_agree_with_the_operators(device, scaling, wanted):
    layer = fo.Linear(64, 48, recipe=fo.Recipe(scaling), device=device, dtype=torch.bfloat16)
    x, grad = randn(0, 2, 19, 64, device=device), randn(1, 2, 19, 48, device=device)
    for tensor, wants in zip((x, layer.weight, layer.bias), wanted, strict=True):
        tensor.requires_grad_(wants)
    with operator_calls() as counts:
        short = step(layer, x, grad)
    with by_operators():
        assert_identical(short, step(layer, x, grad))
    assert counts() == (0, 0)


def test_fp32_weights_under_autocast(device):
    layer = fo.Linear(64, 48, bias=False, device=device)
    x, grad = randn(0, 32, 64, device=device).float(), randn(1, 32, 48, device=device)
    with operator_calls() as counts:
        short = step(layer, x.requires_grad_(), grad, autocast=True)
    with by_operators():
        assert_identical(short, step(layer, x, grad, autocast=True))
    assert counts() == (0, 0)
    assert [each.dtype for each in short[:3]] == [torch.bfloat16, torch.float32, torch.float32]


def test_a_strided_gradient_needs_no_operator(device):
    layer = fo.Linear(64, 48, device=device, dtype=torch.bfloat16)
    x, grad = randn(0, 32, 64, device=device).requires_grad_(), randn(1, 48, 32, device=device).t()
    with operator_calls() as counts:
        strided = step(layer, x, grad)
    assert counts() == (0, 0)
    assert_identical(strided[:3], step(layer, x, grad.contiguous())[:3])


@on_two_ranks
@pytest.mark.parametrize("first", [True, False])
def test_a_checkpoint_may_be_recomputed_the_other_way(device, first):
    model = Block(device, fo.Recipe("delayed"))
    twin, ways = copy.deepcopy(model), [contextlib.nullcontext, by_operators]

    def contexts():
        return ways[first](), ways[not first]()

    recomputed = three_steps(
        twin, device, lambda x: checkpoint(twin, x, use_reentrant=False, context_fn=contexts)
    )
    assert_identical(recomputed, three_steps(model, device))


def test_both_ways_run_one_prepared_call(device):
    layer = fo.Linear(64, 48, device=device, dtype=torch.bfloat16)
    x, grad = randn(0, 32, 64, device=device).requires_grad_(), randn(1, 32, 48, device=device)
    with recorded_plans() as plans, operator_calls() as counts:
        step(layer, x, grad)
        with by_operators():
            step(layer, x, grad)
    assert counts() == (1, 1)
    assert len(plans) == 4 and plans[:2] == plans[2:]
