"""The layers' outputs and gradients against the unsharded layer."""

import pytest
import torch
import torch.distributed as dist
from support.layers import (
    FP8_SCALINGS,
    Block,
    Problem,
    assert_identical,
    assert_matches,
    both_modes,
    buffer_on,
    every_kind,
    every_scaling,
    local,
    on_ranks,
    part,
    recorded_plans,
    shard,
    sharded_dims,
    steps_of,
    unsharded,
    whole,
)
from support.operations import exact, randn, relative_error

import fp8overlap as fo
from fp8overlap._native import is_hopper
from fp8overlap._schedule import steps

list_scalings = pytest.mark.parametrize("scaling", ["tensor", "row", "block", None])


@on_ranks(1, 2, 3, 4)
@every_kind
@every_scaling
@both_modes
def test_matches_the_unsharded_layer(device, kind, scaling, sequence_parallel):
    Problem(device, kind, sequence_parallel=sequence_parallel).check(fo.Recipe(scaling))


@every_kind
@every_scaling
@both_modes
def test_matches_without_a_process_group(device, kind, scaling, sequence_parallel):
    Problem(device, kind, sequence_parallel=sequence_parallel).check(fo.Recipe(scaling))


@on_ranks(3)
@every_kind
@both_modes
@pytest.mark.parametrize(
    ("method", "scaling"),
    [
        *((method, scaling) for method in ("fused", "split") for scaling in ("tensor", "block")),
        ("fused", "row"),
        ("split", None),
        ("sequential", "tensor"),
    ],
)
def test_every_method(device, kind, sequence_parallel, method, scaling):
    problem = Problem(
        device, kind, tokens=(160,), depth=256, widths=(272,), sequence_parallel=sequence_parallel
    )
    results = problem.run(problem.function(fo.Recipe(scaling), method=method))
    assert_matches(results, problem.expected(), fp8=scaling is not None)


@on_ranks(2)
@every_kind
@pytest.mark.parametrize("transport", ["host", "collective"])
@pytest.mark.parametrize("scaling", ["tensor", "block", None])
def test_other_transports(device, kind, transport, scaling):
    Problem(device, kind).check(fo.Recipe(scaling), group=buffer_on(device, transport))


@on_ranks(2)
@every_kind
@pytest.mark.parametrize(
    "recipe",
    [
        fo.Recipe(grad_dtype=torch.float8_e4m3fn, fast_accum=True),
        fo.Recipe("row", grad_dtype=torch.float8_e5m2, fast_accum=False),
        fo.Recipe("block", grad_dtype=torch.float8_e5m2, fast_accum=True),
    ],
    ids=lambda recipe: recipe.scaling,
)
def test_recipe_options(device, kind, recipe):
    problem = Problem(device, kind)
    results, expected = problem.run(problem.layer(recipe)), problem.expected()
    assert_matches(results, expected)
    # E5M2 has one bit less, which shows as 0.059 in place of 0.038.
    coarse = relative_error(results["x.grad"].cpu(), expected["x.grad"]) > 0.05
    assert coarse == (recipe.grad_dtype == torch.float8_e5m2)


@on_ranks(2)
@every_kind
def test_partial_sums_in_fp8(device, kind):
    problem = Problem(device, kind)
    wide = problem.run(problem.function(fo.Recipe()))
    narrow = problem.run(problem.function(fo.Recipe(wire_dtype=torch.float8_e4m3fn)))
    summed = "y0" if kind == "row" else "x.grad"
    # Rounding to E4M3 has a relative error of 0.027.
    assert 0.01 < relative_error(narrow[summed], exact(wide[summed])) < 0.03


@on_ranks(4)
@every_kind
@pytest.mark.parametrize("scaling", ["tensor", "block", None])
def test_1023_tokens_a_rank(device, kind, scaling):
    Problem(device, kind, tokens=(1023,)).check(fo.Recipe(scaling))


@on_ranks(2)
@every_kind
@every_scaling
@both_modes
def test_odd_widths_and_token_counts(device, kind, scaling, sequence_parallel):
    shapes = {"tokens": (33,), "depth": 767, "widths": (131,)}
    Problem(device, kind, sequence_parallel=sequence_parallel, **shapes).check(fo.Recipe(scaling))


@every_scaling
@pytest.mark.parametrize(
    ("tokens", "depth", "width"),
    [((), 256, 2048), ((1,), 256, 2048), ((2, 3, 7), 767, 129), ((2048,), 1, 1)],
)
def test_unusual_shapes_on_one_rank(device, scaling, tokens, depth, width):
    shapes = {"tokens": tokens, "depth": depth, "widths": (width,)}
    problem = Problem(device, "column", sequence_parallel=False, **shapes)
    # Powers of two are exact in FP8, so the few values of a thin shape need no allowance for luck.
    for tensor in (problem.full_x, *problem.full_weights, *problem.full_grads):
        tensor.copy_(tensor.sign())
    results = problem.run(problem.layer(fo.Recipe(scaling)))
    assert_matches(results, problem.expected(), fp8=False)


@on_ranks(2)
@every_kind
@every_scaling
@both_modes
def test_no_tokens(device, kind, scaling, sequence_parallel):
    problem = Problem(device, kind, tokens=(0,), sequence_parallel=sequence_parallel)
    results = problem.run(problem.layer(fo.Recipe(scaling)))
    assert (results["y0"].shape, results["x.grad"].shape) == ((0, 128), (0, 64))
    assert not results["weight0.grad"].any() and not results["bias0.grad"].any()


@on_ranks(2)
@every_scaling
def test_no_input_features(device, scaling):
    options = {"device": device, "dtype": torch.bfloat16}
    layer = fo.ColumnParallelLinear(0, 64, recipe=fo.Recipe(scaling), **options)
    x = torch.zeros(16, 0, requires_grad=True, **options)
    y = layer(x)
    with recorded_plans() as plans:
        y.sum().backward()
    # The CPU executor would run a small collective without columns, but a GPU cannot.
    assert plans and not any(steps_of(plan, steps.SmallCollective) for plan in plans)
    assert torch.equal(y, local(layer.bias).expand(32, 32))
    assert (x.grad.shape, local(layer.weight.grad).shape) == ((16, 0), (32, 0))
    assert local(layer.bias.grad).tolist() == [32] * 32


def transposed(tensor):
    return tensor.t().contiguous().t()


def shifted(tensor):
    return torch.nn.functional.pad(tensor, (1, 2))[..., 1:-2]


@on_ranks(2)
@every_kind
@list_scalings
@pytest.mark.parametrize("stride", [transposed, shifted])
def test_strided_tensors_equal_dense_ones(device, kind, scaling, stride):
    problem = Problem(device, kind)
    dense = problem.run(problem.function(fo.Recipe(scaling)))
    problem.weights = [stride(problem.weights[0].detach()).requires_grad_()]
    problem.biases = [shifted(problem.biases[0].detach()).requires_grad_()]
    x = stride(problem.local(problem.full_x, "x")).requires_grad_()
    grad = stride(problem.local(problem.full_grads[0], "y"))
    strided = problem.run(problem.function(fo.Recipe(scaling)), x, [grad])
    # torch sums a strided gradient in another order.
    torch.testing.assert_close(strided.pop("bias0.grad"), dense.pop("bias0.grad"))
    assert_identical(strided, dense)


@on_ranks(2)
@every_kind
@list_scalings
def test_gradient_of_a_sum_has_stride_zero(device, kind, scaling):
    problem = Problem(device, kind)
    model = problem.function(fo.Recipe(scaling))
    ones = torch.ones_like(problem.local(problem.full_grads[0], "y"))
    dense = problem.run(model, grads=[ones])
    assert_identical(problem.run(model, grads=[ones[0, 0].expand_as(ones)]), dense)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    rows, depth = 131088, 16384
    layer = fo.Linear(depth, 128, False, device=device, dtype=torch.bfloat16)
    x = torch.zeros(rows, depth, device=device, dtype=torch.bfloat16)
    grad = torch.zeros(rows, 128, device=device, dtype=torch.bfloat16)
    x[-32:], grad[-32:] = randn(0, 32, depth, device=device), randn(1, 32, 128, device=device)
    x[-1, -1] = 64
    y = layer(x.requires_grad_())
    y.backward(grad)
    expected = unsharded(x[-32:].cpu(), [layer.weight.cpu()], [None], [grad[-32:].cpu()])
    results = {"y0": y[-32:], "x.grad": x.grad[-32:], "weight0.grad": layer.weight.grad}
    assert_matches(results, expected)
    assert not y[:-32].any()


@on_ranks(2)
@every_kind
@pytest.mark.parametrize(
    ("tokens", "dim", "scaling", "method"),
    [
        *(((2, 16), 1, scaling, "auto") for scaling in ("tensor", "row", "block", None)),
        ((2, 128), 1, "tensor", "fused"),
        ((3, 17), -2, "tensor", "split"),
        ((16, 2), 0, "tensor", "auto"),
        ((2, 8, 3), 1, "row", "fused"),
    ],
)
def test_sequence_dimension(device, kind, tokens, dim, scaling, method):
    Problem(device, kind, tokens=tokens, sequence_dim=dim).check(fo.Recipe(scaling), method=method)


@on_ranks(2)
@every_kind
@every_scaling
@pytest.mark.parametrize("place", ["input", "gradient"])
def test_nan_and_inf_reach_all_that_they_touch(device, kind, scaling, place):
    problem = Problem(device, kind)
    layer = problem.layer(fo.Recipe(scaling))
    problem.run(layer)  # Delayed scaling now has a history, and no longer measures first.
    tensor = problem.full_x if place == "input" else problem.full_grads[0]
    outcomes = []
    for value in (torch.nan, torch.inf, 1.0):
        tensor[-1, -1] = value
        outcomes.append((problem.run(layer), problem.expected()))
    for results, expected in outcomes[:2]:
        for name, result in results.items():
            assert not result.cpu()[~expected[name].isfinite()].isfinite().any(), name
    assert_matches(*outcomes[2], fp8=scaling is not None)


@on_ranks(2)
@every_scaling
@both_modes
def test_row_bias_is_added_once(device, world, scaling, sequence_parallel):
    problem = Problem(device, "row", sequence_parallel=sequence_parallel)
    problem.full_x.zero_(), problem.full_biases[0].fill_(1), problem.full_grads[0].fill_(1)
    results = problem.run(problem.layer(fo.Recipe(scaling)))
    assert (results["y0"] == 1).all() and not results["weight0.grad"].any()
    assert (results["bias0.grad"] == (32 * world if sequence_parallel else 32)).all()


@on_ranks(2)
@every_kind
@pytest.mark.parametrize("scaling", FP8_SCALINGS)
def test_ranks_of_very_different_magnitude(device, kind, scaling):
    problem = Problem(device, kind)
    problem.full_x[:32] *= 2**-6
    problem.full_grads[0][32:] *= 2**-6
    problem.full_grads[0] *= 2**-30
    problem.check(fo.Recipe(scaling))


@on_ranks(2)
@every_kind
@pytest.mark.parametrize("scaling", ["tensor", None])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types(device, kind, scaling, dtype):
    problem = Problem(device, kind, dtype=dtype)
    results = problem.run(problem.layer(fo.Recipe(scaling)))
    assert {result.dtype for result in results.values()} == {dtype}
    assert_matches(results, problem.expected(), fp8=scaling is not None)


@on_ranks(2)
@every_kind
@every_scaling
def test_autocast(device, kind, scaling):
    problem = Problem(device, kind, dtype=torch.float32)
    layer = problem.layer(fo.Recipe(scaling))
    results = problem.run(torch.autocast(device.type, torch.bfloat16)(layer.__call__))
    dtypes = {name: result.dtype for name, result in results.items()}
    assert dtypes.pop("y0") == torch.bfloat16 and set(dtypes.values()) == {torch.float32}
    assert_matches(results, problem.expected(), fp8=scaling is not None)


@on_ranks(2)
@every_kind
@pytest.mark.parametrize("scaling", ["tensor", "delayed", None])
def test_a_layer_used_twice_before_backward(device, kind, scaling):
    first, second = Problem(device, kind), Problem(device, kind, seed=1)
    second.full_weights, second.full_biases = first.full_weights, first.full_biases
    second.full_grads = first.full_grads
    layer, other = first.layer(fo.Recipe(scaling)), second.leaf(second.full_x, "x")
    results = first.run(lambda x: layer(x) + layer(other)) | {"x2.grad": other.grad}
    one, two = first.expected(), second.expected()
    expected = {name: one[name] + two[name] for name in one}
    expected |= {"x.grad": one["x.grad"], "x2.grad": two["x.grad"]}
    assert_matches(results, expected, fp8=scaling is not None)


@on_ranks(2)
@pytest.mark.parametrize("scaling", ["tensor", "block"])
def test_three_blocks_on_one_buffer(device, scaling):
    model = torch.nn.Sequential(*(Block(device, fo.Recipe(scaling)) for _ in range(3)))
    calls = []

    def record(layer, inputs, y):
        calls.append((layer, inputs[0], y))
        inputs[0].retain_grad(), y.retain_grad()

    for layer in (layer for block in model for layer in (block.up, block.down)):
        # A view of its own keeps the residual's share out of the input's gradient.
        layer.register_forward_pre_hook(lambda _, inputs: inputs[0].view_as(inputs[0]))
        layer.register_forward_hook(record)
    model(shard(0, device).requires_grad_()).backward(shard(1, device))

    outcomes = []
    for layer, x, y in calls:
        kind = "column" if isinstance(layer, fo.ColumnParallelLinear) else "row"
        dims = dict(zip("xwby", sharded_dims(kind), strict=True))
        x_full, *rest = map(whole, (x, layer.weight, layer.bias, y.grad), dims.values())
        full = unsharded(x_full, *([each] for each in rest))
        grads = local(layer.weight.grad), local(layer.bias.grad)
        results = dict(zip(full, (y, x.grad, *grads), strict=True))
        outcomes.append((results, {name: part(full[name], dims[name[0]]) for name in full}))
    assert len(outcomes) == 6
    for outcome in outcomes:
        assert_matches(*outcome)


@on_ranks(2)
@every_kind
@both_modes
@pytest.mark.parametrize("scaling", ["delayed", "row", None])
@pytest.mark.parametrize("frozen", [("x",), ("weight0",), ("x", "weight0")], ids="+".join)
def test_unneeded_gradients_are_skipped(device, kind, sequence_parallel, scaling, frozen):
    problem = Problem(device, kind, sequence_parallel=sequence_parallel)
    layer = problem.layer(fo.Recipe(scaling))
    layer.weight.requires_grad_("weight0" not in frozen)
    x = problem.leaf(problem.full_x, "x").requires_grad_("x" not in frozen)
    with recorded_plans() as plans:
        results, expected = problem.run(layer, x), problem.expected()
    for name in frozen:
        assert results.pop(f"{name}.grad") is None
        del expected[f"{name}.grad"]
    assert_matches(results, expected, fp8=scaling is not None)
    gemms = [step for plan in plans[1:] for step in steps_of(plan, steps.Gemm, steps.FusedGemm)]
    for_weight = {getattr(step, "tokens_inner", False) for step in gemms}
    assert for_weight == {name == "weight0" for name in {"x", "weight0"} - set(frozen)}


@on_ranks(2)
@list_scalings
@both_modes
@pytest.mark.parametrize("widths", [(128, 64, 64), (130, 47, 96)], ids=["even", "odd"])
def test_several_weights(device, scaling, sequence_parallel, widths):
    options = {"bias": (True, False, True), "sequence_parallel": sequence_parallel}
    Problem(device, "column", widths=widths, **options).check(fo.Recipe(scaling))


@list_scalings
@pytest.mark.parametrize("method", ["auto", "split"])
@pytest.mark.parametrize("widths", [(128, 64, 64), (130, 47, 96)], ids=["even", "odd"])
def test_narrow_weights_share_one_kernel(device, scaling, method, widths):
    problem = Problem(device, "column", tokens=(300,), widths=widths, bias=(True, False, True))
    with recorded_plans() as plans:
        problem.check(fo.Recipe(scaling), method=method)
    joins = scaling is not None and method == "auto" and is_hopper(device)
    gemms = steps_of(plans[0], steps.Gemm, steps.FusedGemm)
    assert [*map(type, gemms)] == ([steps.FusedGemm] if joins else [steps.Gemm] * 3)


@on_ranks(2)
@pytest.mark.parametrize("method", ["fused", "split"])
def test_several_weights_of_batch_first_input(device, method):
    problem = Problem(device, "column", tokens=(2, 24), sequence_dim=1, widths=(128, 64))
    problem.check(fo.Recipe(), method=method)


@list_scalings
def test_several_weights_with_one_frozen_and_one_unused(device, scaling):
    problem = Problem(device, "column", widths=(128, 80, 48))
    problem.weights[0].requires_grad_(False)
    problem.full_grads[1].zero_()
    model = problem.function(fo.Recipe(scaling))
    grads = [problem.local(grad, "y") for grad in problem.full_grads[::2]]
    results, expected = problem.run(lambda x: model(x)[::2], grads=grads), problem.expected()
    assert results.pop("weight0.grad") is None
    del expected["weight0.grad"]
    expected["y1"] = expected.pop("y2")
    assert_matches(results, expected, fp8=scaling is not None)


def bytes_sent(problem, scaling="tensor"):
    """The bytes that each pass sends, by their element size."""
    with recorded_plans() as plans:
        problem.run(problem.function(fo.Recipe(scaling), method="split"))
    passes = []
    for plan in plans:
        sources = [step.source for step in steps_of(plan, steps.Copy) if step.target.rank >= 0]
        passes.append([sum(s.num_bytes for s in sources if s.type.size == n) for n in (1, 2)])
    return passes


@on_ranks(2)
def test_gathers_move_fp8_and_several_weights_share_them(device):
    column = bytes_sent(Problem(device, "column"))
    listed = bytes_sent(Problem(device, "column", widths=(128, 64, 64)))
    row = bytes_sent(Problem(device, "row"))
    assert column == listed == [[32 * 64, 0], [32 * 64, 2 * 32 * 64]]
    assert row == [[0, 2 * 32 * 128], [32 * 128, 0]]


@on_ranks(2)
@every_kind
@pytest.mark.parametrize("scaling", FP8_SCALINGS)
def test_only_the_local_fp8_input_is_saved(device, kind, scaling):
    problem = Problem(device, kind, tokens=(128,), depth=256)
    layer, x = problem.layer(fo.Recipe(scaling)), problem.leaf(problem.full_x, "x")
    saved, address = [], local(layer.weight).data_ptr()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    num_bytes = sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() != address)
    assert x.numel() <= num_bytes <= 1.04 * x.numel()  # The rest is scales.


@on_ranks(2)
@every_kind
@pytest.mark.parametrize(("tokens", "width"), [((32,), 128), ((2, 16), 128), ((2, 16), 131)])
def test_outputs_may_be_changed_in_place(device, kind, tokens, width):
    problem = Problem(device, kind, tokens=tokens, widths=(width,), sequence_dim=-2)
    layer = problem.layer(fo.Recipe())
    expected = problem.run(lambda x: layer(x).relu())
    assert_identical(problem.run(lambda x: layer(x).relu_()), expected)


@on_ranks(4)
@every_kind
def test_two_groups_side_by_side(device, kind):
    group, _ = dist.new_subgroups(2, backend="gloo")
    pair, mine = divmod(dist.get_rank(), 2)
    x, weight = randn(pair, 64, 64, device=device), randn(2 + pair, 128, 64, device=device)
    if kind == "column":
        y = fo.column_parallel_linear(x.chunk(2)[mine], weight.chunk(2)[mine], group=group)
    else:
        y = fo.row_parallel_linear(x.chunk(2, 1)[mine], weight.chunk(2, 1)[mine], group=group)
    expected = (exact(x) @ exact(weight).t()).chunk(2, int(kind == "column"))[mine]
    assert_matches({"y": y}, {"y": expected.cpu()})
