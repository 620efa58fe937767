"""No scale comes from a history, or from other tokens, that do not describe the tensor."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
from support.blocks import BlockProblem
from support.layers import (
    Problem,
    assert_identical,
    assert_matches,
    every_kind,
    on_two_ranks,
    recorded_plans,
    steps_of,
)
from support.operations import exact, randn, relative_error
from torch.utils.checkpoint import checkpoint

import fp8overlap as fo
from fp8overlap._ops import prepared
from fp8overlap._schedule import casts, steps


@contextlib.contextmanager
def frozen(layer):
    layer.requires_grad_(False)
    yield


@contextlib.contextmanager
def evaluating(layer):
    layer.eval()
    yield


WAYS = {
    "no_grad": lambda layer: torch.no_grad(),
    "inference_mode": lambda layer: torch.inference_mode(),
    "frozen": frozen,
    "eval": evaluating,
}


def trained(problem):
    """A layer after one step, and the problem with inputs 8 times as large."""
    layer = problem.layer(fo.Recipe("delayed"))
    problem.run(layer)
    problem.full_x *= 8
    return layer, problem.local(problem.full_x, "x"), {"y": problem.expected()["y0"]}


@on_two_ranks
@every_kind
@pytest.mark.parametrize("way", WAYS)
def test_evaluation_measures_its_scales(device, kind, way):
    layer, x, expected = trained(Problem(device, kind))
    history = layer.amax_history.clone()
    with WAYS[way](layer):
        ys = [layer(x) for _ in range(2)]
    for y in ys:
        assert_matches({"y": y}, expected)
    assert_identical(layer.amax_history, history)


@pytest.mark.parametrize("how", ["aot_eager", "inductor", "export"])
@pytest.mark.parametrize("way", ["no_grad", "inference_mode"])
def test_compiled_evaluation_measures_too(device, how, way):
    layer, x, expected = trained(Problem(device, "column", bias=False))
    torch.compiler.reset()
    if how == "export":
        model = torch.export.export(layer, (x,)).module()
    else:
        model = torch.compile(layer, backend=how, fullgraph=True)
    with WAYS[way](layer):
        assert_matches({"y": model(x)}, expected)


def test_a_step_in_evaluation_mode_measures_and_still_records(device):
    problem = Problem(device, "column")
    layer, x, _ = trained(problem)
    assert_matches(problem.run(layer.eval()), problem.expected())
    assert layer.amax_history[0, 0] == x.abs().max()
    assert_matches(problem.run(layer.train()), problem.expected())


def test_the_remedy_for_a_warm_up_on_uninitialised_gradients(device):
    problem = Problem(device, "column")
    model = layer = problem.layer(fo.Recipe("delayed"))
    # make_graphed_callables takes its gradients from torch.empty. They may hold anything.
    problem.run(layer, grads=[torch.full((32, 128), 1e30, device=device, dtype=torch.bfloat16)])
    if device.type == "cuda":
        x = problem.leaf(problem.full_x, "x")
        model = torch.cuda.make_graphed_callables(torch.nn.Sequential(layer), (x,))
    with pytest.raises(AssertionError, match="grad"):
        assert_matches(problem.run(model), problem.expected())
    [h.zero_() for name, h in model.named_buffers() if name.endswith("amax_history")]
    assert_matches(problem.run(model), problem.expected())


@pytest.mark.parametrize("scaling", ["tensor", "row"])
@pytest.mark.parametrize("others", [1e5, torch.nan])
@pytest.mark.parametrize("options", [{}, {"recipe": fo.Recipe(None)}], ids=["default", "bf16"])
def test_beside_an_fp8_weight_a_token_does_not_depend_on_the_others(
    device, scaling, others, options
):
    weight, x = (
        fo.quantize(randn(0, 256, 256, device=device), scaling),
        randn(1, 4, 256, device=device),
    )
    x[1:] *= others
    expected = {"y": (exact(x[:1]) @ exact(weight).T).cpu()}
    for function in (fo.column_parallel_linear, fo.row_parallel_linear):
        assert_matches({"y": function(x, weight, **options)[:1]}, expected)
    with pytest.raises(AssertionError):  # One scale for all is there for those who ask for it.
        y = fo.column_parallel_linear(x, weight, recipe=fo.Recipe("tensor"))
        assert_matches({"y": y[:1]}, expected)


class OwnCheckpoint(torch.autograd.Function):
    """The first pass of one such as Megatron's, which does not go through torch's."""

    @staticmethod
    def forward(ctx, function, x):
        return function(x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("way", ["no_grad", "eval", "no input needs a gradient"])
def test_a_reentrant_checkpoint_that_nothing_records_measures(device, way):
    layer, x, expected = trained(Problem(device, "column"))
    torchs = functools.partial(checkpoint, use_reentrant=True)
    recorded = torchs(layer, x.detach().requires_grad_())
    with pytest.raises(AssertionError):  # The history would saturate these inputs.
        assert_matches({"y": recorded}, expected)
    with WAYS[way](layer) if way in WAYS else contextlib.nullcontext():
        for outer in (torchs, OwnCheckpoint.apply):
            for inner in (layer, functools.partial(torchs, layer)):
                assert_matches({"y": outer(inner, x.requires_grad_(way in WAYS))}, expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_no_grad_block_of_a_differentiable_graph_measures(device, backend):
    layer, x, expected = trained(Problem(device, "column"))

    def teach(x):
        with torch.no_grad():
            target = layer(x)
        return target, x * 2

    torch.compiler.reset()
    target, _ = torch.compile(teach, backend=backend, fullgraph=True)(x.requires_grad_())
    assert_matches({"y": target}, expected)


@pytest.mark.parametrize("weight", ["trained", "frozen"])
def test_both_passes_of_a_reentrant_checkpoint_have_the_same_scales(device, weight):
    layer, x, _ = trained(Problem(device, "column"))
    layer.weight.requires_grad_(weight == "trained")
    grads = []
    for call in (copy.deepcopy(layer), functools.partial(checkpoint, layer, use_reentrant=True)):
        leaf = x.detach().requires_grad_()
        call(leaf).float().square().sum().backward()
        grads.append(leaf.grad)
    assert_identical(*grads)


@pytest.mark.parametrize("outlier", [1, 3, 1000, torch.inf])
def test_a_guessed_tensor_scale_saturates_nothing(device, outlier):
    """Large gradients' scales come from a sample of their rows, which misses row 5."""
    problem = BlockProblem(device, tokens=(200,), norm=None, activation="relu")
    for tensor in (problem.full_x, problem.full_grad, problem.full.down.weight.detach()):
        tensor[5] *= outlier
    block = problem.fused(fo.Recipe())
    measured = problem.run(block)
    prepared.cache.clear()
    with mock.patch.object(casts, "_GUESSED_BYTES", 0), recorded_plans() as plans:
        guessed = problem.run(block)
    prepared.cache.clear()
    corrections = [s for plan in plans for s in steps_of(plan, steps.Cast) if s.jobs[0].corrects]
    assert len(corrections) == 2  # Each layer's gradient.
    for name, result in guessed.items():
        assert result.isfinite().all() == measured[name].isfinite().all() == (outlier < torch.inf)
        assert outlier == torch.inf or relative_error(result, measured[name].double()) < 4e-3


def test_an_outlier_costs_a_large_input_no_more_accuracy_than_a_small_one(device):
    """Any headroom in E4M3 would make the other values underflow."""
    layer = fo.Linear(64, 32, device=device, dtype=torch.bfloat16)
    x = torch.randn(200, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    x.data[0, 5] = 3e4
    small = layer(x)
    prepared.cache.clear()
    with mock.patch.object(casts, "_GUESSED_BYTES", 0):
        large = layer(x)
    prepared.cache.clear()
    assert_identical(large, small)


@pytest.mark.parametrize("scaling", ["tensor", "delayed", "row", "block"])
@pytest.mark.parametrize("kind", ["layer", "mlp"])
def test_after_quantize_weight_a_loud_token_leaves_the_others_alone(device, scaling, kind):
    options = {"recipe": fo.Recipe(scaling), "device": device, "dtype": torch.bfloat16}
    model = fo.MLP(256, 256, **options) if kind == "mlp" else fo.Linear(256, 256, False, **options)
    x = randn(0, 4, 256, device=device)
    expected = model.quantize_weight_()(x)[:1]
    x[1:] *= 1e5
    assert_identical(model(x)[:1], expected)


@pytest.mark.parametrize("fast_accum", [None, False, True])
def test_all_gemms_add_in_fp32_unless_the_recipe_says_otherwise(device, fast_accum):
    recipe = fo.Recipe() if fast_accum is None else fo.Recipe(fast_accum=fast_accum)
    with recorded_plans() as plans:
        for model in (fo.Linear(64, 64, recipe=recipe), fo.MLP(64, 64, recipe=recipe)):
            model.to(device)(randn(0, 32, 64, device=device).requires_grad_()).sum().backward()
    gemms = [step for plan in plans for step in steps_of(plan, steps.Gemm, steps.FusedGemm)]
    assert len(gemms) == 9 and {step.fast_accum for step in gemms} == {bool(fast_accum)}


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["tensor", "delayed", "row"])
@pytest.mark.parametrize("weights", ["positive", "shifted"])
@pytest.mark.parametrize("tokens", [16, 4096])
def test_long_sums_of_one_sign_are_accurate(device, scaling, weights, tokens):
    """The tensor cores' own accumulator drops small terms, and errs by 0.22 and 0.058 here."""
    options = {"recipe": fo.Recipe(scaling), "device": device, "dtype": torch.bfloat16}
    layer, x = fo.Linear(14336, 256, False, **options), randn(0, tokens, 14336, device=device).abs()
    weight = randn(1, 256, 14336, device=device)
    layer.weight.detach().copy_(weight.abs() if weights == "positive" else weight + 0.3)
    assert relative_error(layer(x), x.double() @ layer.weight.detach().double().T) < 0.01
