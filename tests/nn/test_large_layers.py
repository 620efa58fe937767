"""What only large layers do: pack their scratch, cast the input again, and scale by row."""

import contextlib
from unittest import mock

import pytest
import torch
from support.layers import assert_identical
from support.operations import randn, relative_error

import fp8overlap as fo
from fp8overlap._nn import layers, mlp
from fp8overlap._nn.run import Site
from fp8overlap._ops import prepared
from fp8overlap._schedule import builder, layer

BLOCKS = {
    "mlp": lambda **more: fo.MLP(128, 256, norm=torch.nn.RMSNorm(128), residual=True, **more),
    "column": lambda **more: fo.ColumnParallelLinear(128, 256, **more),
    "row": lambda **more: fo.RowParallelLinear(256, 128, **more),
}


@contextlib.contextmanager
def as_in_a_large_model(scales_rows=False):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "_PACKED_BYTES", 0)
        if scales_rows:
            patch.setattr(layer, "_LARGE_VALUES", 1)
        for module in (layers, mlp):
            patch.setattr(module, "Site", lambda *fields: Site(*fields)._replace(x_is_kept=True))
        prepared.cache.clear()
        yield
    prepared.cache.clear()


def two_steps(device, block, scaling, shards_tokens):
    """The results of the second step, and the bytes that it saves beside x and the parameters."""
    torch.manual_seed(0)
    options = {"sequence_parallel": shards_tokens, "dtensor": False, "recipe": fo.Recipe(scaling)}
    module = BLOCKS[block](**options).to(device, torch.bfloat16)
    x = randn(1, 150, 128, device=device).requires_grad_()
    leaves, saved = [x, *module.parameters()], []
    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            y = module(x)
        grads = torch.autograd.grad(y, leaves, randn(2, *y.shape, device=device))
    return [y, *grads], sum(each.nbytes for each in saved if each.dtype == torch.uint8)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shards_tokens", [False, True])
@pytest.mark.parametrize("scaling", ["tensor", "delayed", "row", "block", None])
@pytest.mark.parametrize("block", BLOCKS)
def test_saving_memory_changes_no_bit(device, block, scaling, shards_tokens):
    expected, usual_bytes = two_steps(device, block, scaling, shards_tokens)
    with as_in_a_large_model():
        found, fewer_bytes = two_steps(device, block, scaling, shards_tokens)
    for each, wanted in zip(found, expected, strict=True):
        assert_identical(each, wanted)
    if scaling and (block == "row" or not shards_tokens):
        assert fewer_bytes < usual_bytes / 8


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shards_tokens", [False, True])
@pytest.mark.parametrize("block", BLOCKS)
def test_row_scales_in_forward_leave_backward_its_tensor_scales(device, block, shards_tokens):
    """Scales are powers of two, so only the few values that underflow change."""
    expected, _ = two_steps(device, block, "tensor", shards_tokens)
    with as_in_a_large_model(scales_rows=True):
        found, _ = two_steps(device, block, "tensor", shards_tokens)
    for each, wanted in zip(found, expected, strict=True):
        assert relative_error(each, wanted) < 0.01
    for each, wanted in zip(found[1:], expected[1:], strict=True) if block != "mlp" else ():
        assert_identical(each, wanted)


@pytest.mark.cpu
def test_a_loud_row_of_a_large_weight_leaves_the_others_alone(device):
    module, x = fo.Linear(128, 256, False, device=device), randn(1, 8, 128, device=device).float()
    module.weight.detach()[0] *= 1e6
    with as_in_a_large_model(scales_rows=True):
        assert relative_error(module(x)[:, 1:], (x @ module.weight.t())[:, 1:]) < 0.05


@pytest.mark.parametrize("fast_accum", [None, False])
@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_a_short_sum_of_one_sign_stays_accurate(device, scaling, fast_accum):
    """A wide layer with so few input features keeps its sums in the tensor cores."""
    recipe = fo.Recipe(scaling, fast_accum=fast_accum)
    module = fo.Linear(512, 2048, False, recipe=recipe, device=device)
    x = randn(1, 300, 512, device=device).float().abs()
    module.weight.detach().abs_()
    with mock.patch.object(builder, "Gemm", wraps=builder.Gemm) as planned:
        prepared.cache.clear()
        assert relative_error(module(x), x.double() @ module.weight.double().t()) < 0.01
    assert builder.Gemm(*planned.call_args.args).fast_accum == (fast_accum is None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize(
    ("kind", "k", "ns"),
    [
        ("column", 2050, [24]),
        ("column", 2048, [130, 8]),
        ("column", 40, [2000, 51]),
        ("row", 40, [2051]),
    ],
)
def test_a_narrow_layers_weight_gradient_is_that_of_16_bits(device, kind, k, ns, scaling):
    def gradients(recipe, wanted=slice(None)):
        x = randn(1, 37, k, device=device).requires_grad_()
        weights = [randn(n, n, k, device=device).requires_grad_() for n in ns]
        options = {"recipe": recipe, "sequence_parallel": False}
        if kind == "row":
            outputs = [fo.row_parallel_linear(x, weights[0], **options)]
        else:
            norm = torch.nn.RMSNorm(k, device=device, dtype=x.dtype)
            outputs = fo.column_parallel_linear(x, weights, norm=norm, **options)
        grads = [randn(2, *each.shape, device=device) for each in outputs]
        return torch.autograd.grad(outputs, [x, *weights][wanted], grads)

    (dx, *found), (wide_dx, *expected) = gradients(fo.Recipe(scaling)), gradients(fo.Recipe(None))
    error = relative_error(dx, wide_dx)
    assert error < 4e-3 if k < sum(ns) else 0.01 < error < 0.07  # So is a narrow input's gradient.
    assert_identical(gradients(fo.Recipe(scaling), slice(1))[0], dx)
    with fo.cache_weights():
        assert_identical(gradients(fo.Recipe(scaling))[0], dx)
    for each in (found, gradients(fo.Recipe(scaling), slice(1, None))):
        assert max(map(relative_error, each, expected)) < 4e-3
