"""Backward computes what autograd asks for, and no more: split passes, and exported graphs."""

import copy

import pytest
import torch
from support.layers import (
    Problem,
    assert_identical,
    assert_matches,
    both_modes,
    every_kind,
    local,
    on_ranks,
    on_two_ranks,
    recorded_plans,
    steps_of,
)

import fp8overlap as fo
from fp8overlap._schedule import steps


def gemms_of(plans):
    """Which of "dgrad" and "wgrad" each plan computes."""
    found = (steps_of(plan, steps.Gemm, steps.FusedGemm) for plan in plans)
    return [{"wgrad" if getattr(s, "tokens_inner", 0) else "dgrad" for s in each} for each in found]


def backward(y, grad, inputs):
    y.backward(grad, inputs=inputs, retain_graph=True)


def by_grad(y, grad, inputs):
    """As torch.distributed.pipelining does it."""
    for leaf, each in zip(
        inputs, torch.autograd.grad(y, inputs, grad, True, allow_unused=True), strict=True
    ):
        leaf.grad = each


@on_two_ranks
@every_kind
@both_modes
@pytest.mark.parametrize(
    ("scaling", "main_grad", "ask", "input_first"),
    [
        ("tensor", True, backward, True),
        ("delayed", True, backward, False),
        ("delayed", False, by_grad, True),
        ("block", False, backward, True),
        (None, True, by_grad, False),
    ],
)
def test_a_split_pass_equals_the_whole(
    device, kind, sequence_parallel, scaling, main_grad, ask, input_first
):
    problem = Problem(device, kind, sequence_parallel=sequence_parallel)
    whole = problem.layer(fo.Recipe(scaling))
    problem.run(whole)  # Delayed scaling now has a history, which the larger gradient exceeds.
    split, grad = copy.deepcopy(whole), 3 * problem.local(problem.full_grads[0], "y")
    outcomes = []
    for layer in (whole, split):
        layer.zero_grad()
        if main_grad:
            layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
        x = problem.leaf(problem.full_x, "x")
        y, halves = layer(x), [[x], [layer.weight, layer.bias]][:: 1 if input_first else -1]
        with recorded_plans() as plans:
            for inputs in halves if layer is split else [halves[0] + halves[1]]:
                ask(y, grad, inputs)
        wgrad = layer.weight.main_grad if main_grad else layer.weight.grad
        outcomes.append([x.grad, wgrad, layer.bias.grad, layer.amax_history])
    assert gemms_of(plans) == [{"dgrad"}, {"wgrad"}][:: 1 if input_first else -1]
    assert outcomes[0][1].any()
    # An all-reduce's wgrad runs in two halves, for which cuBLASLt may add in another order.
    torch.testing.assert_close(outcomes[1].pop(1), outcomes[0].pop(1), rtol=0.01, atol=0.01)
    assert_identical(outcomes[1], outcomes[0])


def test_of_several_weights_only_those_that_are_asked_for(device):
    problem = Problem(device, "column", widths=(128, 64, 48))
    problem.weights[2].main_grad = torch.zeros(48, 64, device=device)
    x = problem.leaf(problem.full_x, "x")
    ys = problem.function(fo.Recipe())(x * 1)
    with recorded_plans() as plans:
        (grad,) = torch.autograd.grad(
            ys, problem.weights[1], [problem.local(g, "y") for g in problem.full_grads]
        )
    assert_matches({"w": grad}, {"w": problem.expected()["weight1.grad"]})
    assert [step.product.out.rows for step in steps_of(plans[0], steps.Gemm)] == [64]
    assert not problem.weights[2].main_grad.any()


def test_the_bias_alone_needs_no_gemm(device):
    problem = Problem(device, "column")
    layer = problem.layer(fo.Recipe())
    y = layer(problem.leaf(problem.full_x, "x"))
    with recorded_plans() as plans:
        (grad,) = torch.autograd.grad(y, layer.bias, problem.local(problem.full_grads[0], "y"))
    assert_matches({"b": grad}, {"b": problem.expected()["bias0.grad"]})
    assert not any(gemms_of(plans))


@on_ranks(2, batch="layers-compiled")
@every_kind
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("pack", ["detach", "clone"])
def test_a_compiled_split_pass_adds_to_main_grad_once(device, kind, backend, pack):
    problem = Problem(device, kind, bias=False)
    layer, x = problem.layer(fo.Recipe()), problem.leaf(problem.full_x, "x")
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=False):
        with torch.autograd.graph.saved_tensors_hooks(getattr(torch.Tensor, pack), lambda t: t):
            y = torch.compile(layer, backend=backend, fullgraph=True)(x)
        backward(y, problem.local(problem.full_grads[0], "y"), [x])
        untouched = not local(layer.weight.main_grad).any()
        backward(y, problem.local(problem.full_grads[0], "y"), [layer.weight])
    results = {"y0": y, "x.grad": x.grad, "weight0.grad": local(layer.weight.main_grad)}
    assert_matches(results, problem.expected())
    assert untouched


@pytest.mark.parametrize("scaling", ["tensor", "delayed", None])
@pytest.mark.parametrize("traced", ["frozen", "without gradients"])
def test_an_exported_graph_gives_gradients_that_it_was_not_traced_with(device, scaling, traced):
    problem = Problem(device, "column")
    layer = problem.layer(fo.Recipe(scaling)).requires_grad_(traced != "frozen")
    with torch.set_grad_enabled(traced == "frozen"):
        exported = torch.export.export(layer, (problem.local(problem.full_x, "x"),)).module()
    exported.requires_grad_()
    problem.weights, problem.biases = [exported.weight], [exported.bias]
    assert_matches(problem.run(exported), problem.expected(), fp8=scaling is not None)
