"""Tensors whose memory is not what their shapes and strides say: right results, or clear errors."""

import pytest
import torch
from support.layers import (
    Problem,
    assert_identical,
    assert_matches,
    every_kind,
    every_scaling,
    on_two_ranks,
)
from support.operations import exact, randn

import fp8overlap as fo


def negated(values):
    """The same values, as a view whose memory holds their negatives."""
    view = torch.complex(torch.zeros_like(values, dtype=torch.float32), -values.float()).conj().imag
    assert view.is_neg()
    return view


def operands(device):
    x, weight = (fo.quantize(randn(n, n, 64, device=device), "row") for n in (8, 32))
    bias, out = randn(1, 32, device=device), torch.zeros(8, 32, device=device)
    return x, weight, bias, out


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("victim", ["x", "weight", "bias", "amax_history", "main_grad"])
def test_a_layers_tensor_whose_storage_was_resized(device, victim, share):
    layer = fo.Linear(64, 32, recipe=fo.Recipe("delayed"), device=device)
    x, layer.weight.main_grad = torch.ones(8, 64, device=device), torch.zeros_like(layer.weight)
    layer(x).sum().backward()  # The next call finds its plan in the cache.
    tensor = {"x": x, "main_grad": layer.weight.main_grad}.get(victim, getattr(layer, victim, None))
    storage, values = tensor.untyped_storage(), tensor.detach().clone()
    storage.resize_(int(share * storage.nbytes()))
    with pytest.raises(
        ValueError, match=rf"^Linear.*: {victim} needs {values.nbytes} bytes.*freed"
    ):
        layer(x).sum().backward()
    storage.resize_(values.nbytes)
    tensor.data.copy_(values)
    assert layer(x).isfinite().all()


def test_a_weight_that_is_freed_before_backward(device):
    layer = fo.Linear(64, 32, device=device)
    y = layer(torch.ones(8, 64, device=device, requires_grad=True))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^Linear backward: weight needs 8192 bytes"):
        y.sum().backward()


@pytest.mark.parametrize("victim", ["x", "x's scale", "weight", "bias", "out"])
def test_an_operand_whose_storage_was_freed(device, victim):
    x, weight, bias, out = operands(device)
    fo.gemm(x, weight, bias=bias, out=out)
    tensors = {"x": x.data, "x's scale": x.scale, "weight": weight.data, "bias": bias, "out": out}
    tensors[victim].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"^gemm: {victim} needs"):
        fo.gemm(x, weight, bias=bias, out=out)


def test_a_view_into_a_freed_flat_buffer(device):
    flat = torch.ones(4096, device=device)
    x = flat[2048:].view(32, 64)
    fo.quantize(x)
    flat.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^quantize: x needs 16384 bytes, and its storage has 0"):
        fo.quantize(x)


def test_negated_scales_and_biases_keep_their_sign(device):
    x, weight, bias, _ = operands(device)
    expected = fo.gemm(x, weight, bias=bias)
    other_x, other_weight = (
        fo.QuantizedTensor(q.data, negated(q.scale), "row") for q in (x, weight)
    )
    assert_identical(fo.gemm(other_x, other_weight, bias=negated(bias)), expected)
    values = x.dequantize()
    assert_identical(exact(fo.quantize(values, "row", scale=other_x.scale)), exact(x))
    assert_identical(
        fo.column_parallel_linear(negated(values), other_weight, negated(bias)),
        fo.column_parallel_linear(values, weight, bias),
    )


def test_outputs_that_cannot_be_written_are_refused(device):
    x, weight, _, out = operands(device)
    with pytest.raises(ValueError, match="gemm: out is a negated view"):
        fo.gemm(x, weight, out=torch._neg_view(out))
    layer = fo.Linear(64, 32, device=device)
    layer.weight.main_grad = torch.zeros(64, device=device).expand(32, 64)
    with pytest.raises(ValueError, match=r"main_grad has strides \[0, 1\].*must not overlap"):
        layer(x.dequantize()).sum().backward()


def test_writing_to_a_lazy_clone_leaves_its_original_alone(device):
    x, weight, _, original = operands(device)
    assert fo.gemm(x, weight, out=torch._lazy_clone(original)).any()
    assert not original.any()


def shifted_by_one(tensor):
    room = tensor.new_empty(tensor.numel() + 1)
    return room[1:].view(tensor.shape).copy_(tensor)


@on_two_ranks
@every_kind
@every_scaling
def test_a_saved_tensor_hook_that_repacks_at_an_odd_offset(device, kind, scaling):
    problem = Problem(device, kind)
    layer = problem.layer(fo.Recipe(scaling))
    with torch.autograd.graph.saved_tensors_hooks(shifted_by_one, lambda tensor: tensor):
        results = problem.run(layer)
    assert_matches(results, problem.expected(), fp8=scaling is not None)


@pytest.mark.parametrize("dims", [1, 2], ids=["the saved input", "the weight"])
def test_a_saved_tensor_hook_that_gives_back_less(device, dims):
    layer = fo.Linear(64, 32, device=device)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t[:16] if t.dim() == dims else t, lambda t: t
    ):
        y = layer(torch.ones(8, 64, device=device))
    with pytest.raises(ValueError, match="A saved-tensor hook must give back what it was given"):
        y.sum().backward()


def test_errors_name_the_call_and_the_cause(device):
    layer, x = fo.Linear(64, 48, device=device), torch.ones(3, 64, device=device)
    jagged = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged)
    for kind, words, call in [
        (ValueError, r"Linear: x has shape \[3, 32\]", lambda: layer(x[:, :32])),
        (RuntimeError, "Linear: torch.func", lambda: torch.func.grad(lambda t: layer(t).sum())(x)),
        (RuntimeError, "Linear: torch.func", lambda: torch.vmap(layer)(x)),
        (
            RuntimeError,
            "quantize: torch.func",
            lambda: torch.vmap(lambda t: fo.quantize(t).scale)(x),
        ),
        (TypeError, r"Linear: x is a nested tensor.*values\(\)", lambda: layer(jagged)),
        (TypeError, "Linear: x is a sparse_coo tensor", lambda: layer(x.to_sparse())),
        (TypeError, "quantize: x is a sparse_coo tensor", lambda: fo.quantize(x.to_sparse())),
        (TypeError, "gemm: x is a nested tensor", lambda: fo.gemm(jagged.bfloat16(), x.bfloat16())),
    ]:
        with pytest.raises(kind, match=f"^{words}"):
            call()


@on_two_ranks
def test_a_disagreement_describes_the_recipe_in_words(device):
    buffer = fo.UserBuffer(device=device, timeout=20)
    recipe = fo.Recipe("row" if buffer.rank else "tensor")
    layer = fo.ColumnParallelLinear(64, 32, group=buffer, recipe=recipe, device=device)
    with pytest.raises(fo.PeerError) as caught, buffer:
        layer(torch.ones(8, 64, device=device))
    assert "scaling=tensor, grad_dtype=float8_e5m2" in str(caught.value)
    assert "scaling=row" in str(caught.value) and "/" not in str(caught.value)


def test_without_sequence_parallelism_the_sequence_dim_is_ignored(device):
    x, weight = torch.ones(4, 16, device=device), torch.ones(32, 16, device=device)
    y = fo.column_parallel_linear(x, weight, sequence_parallel=False, sequence_dim=None)
    assert y.shape == (4, 32) and y.unique().tolist() == [16]
