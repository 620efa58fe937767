"""``MLP``, ``mlp`` and ``norm=``: as close to FP64 as the layers with torch's own functions."""

import copy
import itertools

import pytest
import torch
from support.blocks import (
    ACTIVATIONS,
    NORMS,
    BlockProblem,
    assert_as_close,
    new_norm,
    results_of,
)
from support.layers import (
    SCALINGS,
    Problem,
    assert_identical,
    both_modes,
    every_scaling,
    on_ranks,
    part,
    rank_and_world,
    recorded_plans,
    steps_of,
)
from support.operations import exact, relative_error, transports
from torch import nn
from torch.distributed.tensor import DTensor

import fp8overlap as fo
from fp8overlap import _settings
from fp8overlap._native import is_hopper
from fp8overlap._schedule import steps
from fp8overlap._torch import local_of

on_two_ranks = on_ranks(2, batch="blocks")
#: Every activation and every norm, with and without a gate. The recipes take turns at the rest.
FORMS = list(zip(ACTIVATIONS, itertools.cycle([*NORMS, None]), itertools.cycle([True, False])))


def check_forms(device, scaling, **options):
    world = rank_and_world()[1]
    for index, (activation, norm, gated) in enumerate(FORMS, SCALINGS.index(scaling)):
        if device.type == "cpu" and world > 2 and index % 2 != world % 2:
            continue  # Three and four CPU ranks are slow, and share the forms between them.
        form = {"activation": activation, "norm": norm, "gated": gated != (scaling == "row")}
        problem = BlockProblem(device, bias=index % 2, residual=index % 3 == 0, **form, **options)
        problem.check(fo.Recipe(scaling))


@every_scaling
def test_without_a_process_group(device, scaling):
    check_forms(device, scaling, tokens=(150,), hidden=144, ffn=160)


@on_ranks(1, 2, 3, 4, batch="blocks")
@both_modes
@every_scaling
def test_every_recipe_activation_and_norm(device, scaling, sequence_parallel):
    check_forms(device, scaling, tokens=(96,), sequence_parallel=sequence_parallel)


@on_ranks(3, batch="blocks")
@pytest.mark.parametrize("method", ["split", "sequential", "fused"])
@every_scaling
def test_every_method_and_transport(device, scaling, method):
    for transport in transports(device):
        if method != "fused" or (scaling and transport != "collective"):
            problem = BlockProblem(device, ffn=144, residual=True, transport=transport)
            problem.check(fo.Recipe(scaling), method=method)


@on_ranks(4, batch="blocks")
def test_each_pass_is_one_schedule_and_forward_goes_band_by_band(device):
    problem = BlockProblem(device)
    block = problem.fused(fo.Recipe(), method="split")
    problem.run(block)
    with recorded_plans() as plans:
        problem.run(block)
    forward, backward = plans
    assert [len(steps_of(plan, steps.Finish)) for plan in plans] == [1, 1]
    assert forward.schedule.choices[0].agreed == "mlp: band by band"
    assert backward.name == "MLP backward"
    # No 16-bit copy is made only to be cast.
    for cast in (step for plan in plans for step in steps_of(plan, steps.Cast)):
        targets = [t for job in cast.jobs for t in (job.rowwise, job.columnwise) if t]
        assert all(target.operand.scales for target in targets)


@on_two_ranks
@both_modes
@every_scaling
def test_any_width_token_count_and_sequence_dim(device, scaling, sequence_parallel):
    for gated, method in ((True, "split"), (False, "auto")):
        problem = BlockProblem(
            device, tokens=(3, 23), sequence_dim=1, hidden=133, ffn=139, gated=gated, norm="layer",
            residual=True, sequence_parallel=sequence_parallel,
        )  # fmt: skip
        problem.check(fo.Recipe(scaling), method=method)


@on_ranks(3, batch="blocks")
@pytest.mark.parametrize("method", ["auto", "split"])
@every_scaling
def test_token_counts(device, scaling, method):
    problem = BlockProblem(device, tokens=(2, 0), sequence_dim=1, counts=[37, 0, 70], residual=True)
    problem.check(fo.Recipe(scaling), method=method)


@on_two_ranks
@both_modes
@every_scaling
def test_no_tokens_give_zero_gradients(device, scaling, sequence_parallel):
    problem = BlockProblem(device, tokens=(0,), norm="layer", sequence_parallel=sequence_parallel)
    results, expected = problem.run(problem.fused(fo.Recipe(scaling))), problem.expected()
    assert_identical({name: exact(each).cpu() for name, each in results.items()}, expected)


@on_two_ranks
@both_modes
def test_partial_sums_may_travel_in_fp8(device, sequence_parallel):
    problem = BlockProblem(device, residual=True, sequence_parallel=sequence_parallel)
    problem.check(fo.Recipe(wire_dtype=torch.float8_e4m3fn), method="split")


@on_two_ranks
@every_scaling
def test_any_strides_give_the_same_bits(device, scaling):
    problem = BlockProblem(device, residual=True, norm="layer")
    block = problem.fused(fo.Recipe(scaling))
    expected = problem.run(copy.deepcopy(block))
    for parameter in block.parameters():
        values = torch.stack([local_of(parameter.data)] * 3, -1)[..., 1]
        if isinstance(parameter, DTensor):  # torch 2.11 loses the placement in a stack of DTensors.
            layout = {"shape": parameter.shape, "stride": tuple(3 * s for s in parameter.stride())}
            values = DTensor.from_local(
                values, parameter.device_mesh, parameter.placements, **layout
            )
        parameter.data = values
        assert not local_of(parameter.data).is_contiguous()
    x = problem.local(problem.full_x).t().contiguous().t().requires_grad_()
    assert_identical(problem.run(block, x=x), expected)


@on_two_ranks
@both_modes
@pytest.mark.parametrize("scaling", ["tensor", "block", None])
def test_types_and_autocast(device, scaling, sequence_parallel):
    options = {"residual": True, "sequence_parallel": sequence_parallel}
    for dtype in (torch.float16, torch.float32):
        BlockProblem(device, dtype=dtype, **options).check(fo.Recipe(scaling))
    problem = BlockProblem(device, dtype=torch.float32, **options)
    models = problem.fused(fo.Recipe(scaling)), problem.separate(fo.Recipe(scaling))
    results = [problem.run(m, torch.autocast(device.type, torch.bfloat16)(m)) for m in models]
    problem.assert_as_close(*results)
    assert results[0]["y"].dtype == torch.float32  # The residual keeps its precision.


@on_two_ranks
@pytest.mark.parametrize("ffn", [96, 139])
@pytest.mark.parametrize("scaling", ["tensor", "row", "block", None])
def test_the_function_with_gate_and_up_apart_or_packed(device, scaling, ffn):
    problem, recipe = BlockProblem(device, ffn=ffn, residual=True), fo.Recipe(scaling)
    block = problem.fused(recipe, dtensor=False)
    gate, up, down = block.gate, block.up, block.down
    options = {"norm": block.norm, "residual": True, "recipe": recipe, "down_bias": down.bias}
    options |= problem.options

    def apart(x):
        biases = {"gate_bias": gate.bias, "up_bias": up.bias}
        return fo.mlp(x, up.weight, down.weight, gate=gate.weight, **biases, **options)

    def packed(x):
        weight, bias = torch.cat([gate.weight, up.weight]), torch.cat([gate.bias, up.bias])
        return fo.mlp(x, weight, down.weight, packed=True, up_bias=bias, **options)

    expected, *results = (problem.run(block, call) for call in (block, apart, packed))
    assert_identical(results[0], expected)
    # Packed weights are one GEMM in places where the others are two.
    torch.testing.assert_close(results[1], expected, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("kind", NORMS)
def test_a_zero_centred_norm_adds_one_to_its_weight(device, kind):
    problem = BlockProblem(device, norm=kind, gated=False, bias=False, dtype=torch.float32)
    block = problem.fused(fo.Recipe())
    with torch.no_grad():
        block.norm.weight.copy_(block.norm.weight.bfloat16())
    expected = problem.run(block)
    with torch.no_grad():
        block.norm.weight -= 1

    def centred(x):
        return fo.mlp(
            x, block.up.weight, block.down.weight, norm=block.norm, zero_centered_norm=True
        )

    assert_identical(problem.run(block, centred), expected)


@on_two_ranks
@both_modes
@pytest.mark.parametrize(
    "scalings", [("delayed", None), (None, "block"), ("row", "tensor")], ids=str
)
def test_down_may_have_a_recipe_of_its_own(device, scalings, sequence_parallel):
    problem = BlockProblem(device, sequence_parallel=sequence_parallel)
    block = problem.fused(fo.Recipe(scalings[0]), method="split")
    block.down.recipe = fo.Recipe(scalings[1])
    separate = problem.layers_of(copy.deepcopy(block))
    problem.assert_as_close(problem.run(block), problem.run(separate))


@on_two_ranks
@pytest.mark.parametrize("hopper_kernels", [True, False])
@pytest.mark.parametrize("method", ["split", "sequential"])
def test_backward_takes_the_largest_of_the_activations_scales(device, method, hopper_kernels):
    """The last token's activation is far larger than the others, among more than a block reads."""
    problem = BlockProblem(device, norm=None, counts=[20, 600])
    problem.full_x[-1] *= 8
    with _settings.withholding(hopper_kernels=not hopper_kernels, cublas_scales=not hopper_kernels):
        with fo.UserBuffer(device=device) as problem.options["group"], recorded_plans() as plans:
            problem.check(fo.Recipe("tensor"), method=method)
        assert any(steps_of(plan, steps.RowCast) for plan in plans) == is_hopper(device)


def test_norms_without_parameters(device):
    for norm in (nn.RMSNorm(64, elementwise_affine=False), nn.LayerNorm(64, bias=False)):
        problem = BlockProblem(device)
        problem.full.norm = norm.bfloat16()
        problem.check(fo.Recipe())


def check_norm_before_layers(device, scaling, kind, widths, **options):
    problem = Problem(device, "column", tokens=(2, 24), depth=72, widths=widths, **options)
    recipe, full_norm = fo.Recipe(scaling), new_norm(kind, 72)
    norm, separate = (copy.deepcopy(full_norm).to(device) for _ in range(2))
    if len(widths) == 1:
        fused = problem.layer(recipe, norm=norm)
        norm, plain = fused.norm, copy.copy(fused)
        plain.norm = None
    else:
        fused, plain = problem.function(recipe, norm=norm), problem.function(recipe)

    def run(model, norm):
        results = problem.run(model)
        return results | {f"norm.{n}": local_of(p.grad) for n, p in norm.named_parameters()}

    results, others = run(fused, norm), run(lambda x: plain(separate(x)), separate)
    if problem.dims["x"] is not None and rank_and_world()[1] > 1:
        for name in (name for name in others if name.startswith("norm.")):
            others[name] = others[name].float().cpu()
            torch.distributed.all_reduce(others[name])

    x, full_norm = exact(problem.full_x).requires_grad_(), full_norm.double()
    inner = full_norm(x)
    problem.full_x, dim = inner, problem.dims["x"]
    problem.dims["x"] = None
    expected = problem.expected()
    inner.backward(expected["x.grad"])
    expected["x.grad"] = part(x.grad, dim)
    expected |= {f"norm.{name}": each.grad for name, each in full_norm.named_parameters()}
    assert_as_close(results, others, expected)


@on_ranks(1, 3, batch="blocks")
@both_modes
@every_scaling
def test_a_norm_before_column_layers(device, scaling, sequence_parallel):
    for kind, widths in zip(NORMS, [(128,), (96, 40, 32)], strict=True):
        if scaling == "delayed":
            widths = widths[:1]
        options = {"sequence_parallel": sequence_parallel, "sequence_dim": 1}
        check_norm_before_layers(device, scaling, kind, widths, **options)


def test_the_plain_layer_takes_a_norm(device):
    full = nn.Sequential(new_norm("layer", 64), nn.Linear(64, 48, dtype=torch.bfloat16)).to(device)
    layer = fo.Linear.from_linear(full[1], norm=full[0], recipe=fo.Recipe(None))
    assert list(layer.state_dict()) == ["weight", "bias", "norm.weight", "norm.bias"]
    assert layer.norm is not full[0]
    x = torch.randn(9, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert relative_error(y, full.double()(exact(x))) < 8e-3
    assert len(results_of(layer, x, y)) == 6
