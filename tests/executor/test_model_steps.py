"""Rotary embeddings, a norm by itself, and the loss, against transformers' formulas in FP64."""

import typing

import pytest
import torch
import torch.nn.functional as F
from support.operations import randn, relative_error

from fp8overlap._nn.logits import log_sum_exp
from fp8overlap._nn.lone_norm import apply_norm
from fp8overlap._nn.norms import FusedNorm
from fp8overlap._nn.rotary import Rotation, rotate_heads
from fp8overlap._schedule.model_steps import ModelStep
from fp8overlap.integrations.huggingface.loss import causal_loss

from .test_expert_steps import stepwise

#: One rounding to the type, and sums in FP32.
TOLERANCES = {torch.bfloat16: 2**-8, torch.float16: 2**-11, torch.float32: 2e-6}


def rotated(x, rotation, embeddings, weight):
    x = x.unflatten(-1, (x.shape[-1] // rotation.head_dim, rotation.head_dim))
    if weight is not None:
        x = F.rms_norm(x, weight.shape, weight + rotation.zero_centered, rotation.eps)
    if embeddings is None:
        return x.flatten(-2)
    cos, sin = (each.double().unsqueeze(2) for each in embeddings)
    width = cos.shape[-1]
    x, rest = x[..., :width], x[..., width:]
    if rotation.pairs_neighbours:
        cos, sin = (each[..., : width // 2].repeat_interleave(2, -1) for each in (cos, sin))
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    return torch.cat([x * cos + turned * sin, rest], -1).flatten(-2)


def assert_alike(ours, reference, inputs, dtype):
    """Compares the results of two functions, and the gradients of their inputs."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    exact = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = ours(*leaves), reference(*exact)
    grads = [randn(9, *each.shape, device=each.device, dtype=each.dtype) for each in found]
    found = [*found, *torch.autograd.grad(found, leaves, grads)]
    expected = [*expected, *torch.autograd.grad(expected, exact, [g.double() for g in grads])]
    for index, (value, wanted) in enumerate(zip(found, expected, strict=True)):
        assert value.shape == wanted.shape
        error = (value.double() - wanted).norm()
        assert error <= TOLERANCES[dtype] * wanted.norm(), (index, error / wanted.norm())


#: Batch, sequence, query heads, key heads, head_dim, rotated features, and the rows of cos.
HEADS = {
    "llama": (2, 900, 8, 2, 128, 128, 1),
    "one token": (3, 1, 32, 8, 128, 128, 3),
    "partly rotated": (2, 7, 5, 1, 80, 32, 2),
    "widest": (1, 5, 3, 3, 512, 256, 1),
    "odd": (2, 9, 7, 3, 21, 10, 1),
    "not rotated": (2, 5, 4, 2, 64, 0, 1),
    "no tokens": (2, 0, 4, 2, 32, 32, 1),
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("norm", [None, "plain", "zero-centred"])
@pytest.mark.parametrize("neighbours", [False, True])
@pytest.mark.parametrize("shape", HEADS)
def test_heads_are_normalised_and_rotated(device, shape, neighbours, norm, dtype):
    batch, length, heads, key_heads, size, width, rows = HEADS[shape]
    length = length if device.type == "cuda" else min(length, 9)
    widths = [heads * size, key_heads * size, key_heads * size]
    packed = randn(0, batch, length, sum(widths), device=device, dtype=dtype)
    angles_dtype = torch.float32 if norm == "plain" else dtype
    angles = [
        randn(seed, rows, length, width, device=device, dtype=angles_dtype) for seed in (1, 2)
    ]
    weights = [randn(seed, size, device=device, dtype=dtype) for seed in (3, 4) if norm]
    embeddings = angles if width else None
    rotation = Rotation(size, neighbours, bool(norm), 0.01, norm == "zero-centred")

    def reference(query, key, *weights):
        pairs = zip((query, key), weights or (None, None), strict=True)
        return [rotated(x, rotation, embeddings, weight) for x, weight in pairs]

    def ours(query, key, *weights):
        return rotate_heads(query, key, rotation, embeddings, weights or None)

    assert_alike(ours, reference, [*packed.split(widths, -1)[:2], *weights], dtype)


@pytest.mark.parametrize("shape", [(1, 4, 8), (2, 5, 7), (2, 5, 34), (3, 5, 8), (5, 8)], ids=str)
def test_embeddings_of_another_shape_are_refused(device, shape):
    x, cos = torch.ones(2, 5, 64, device=device), torch.ones(shape, device=device)
    with pytest.raises(ValueError, match="a head has 32 features, and the shapes are"):
        rotate_heads(x, x, Rotation(32, False), (cos, cos))


@pytest.mark.parametrize("centers", [False, True])
@pytest.mark.parametrize("shape", [(2, 300, 1024), (3, 45), (0, 16)], ids=str)
def test_a_norm_by_itself(device, shape, centers):
    width, dtype = shape[-1], torch.bfloat16
    inputs = [randn(0, *shape, device=device), *randn(1, 1 + centers, width, device=device)]

    def reference(x, weight, bias=None):
        if centers:
            return [F.layer_norm(x, [width], weight + 1, bias, 0.01)]
        return [F.rms_norm(x, [width], weight + 1, 0.01)]

    def ours(x, weight, bias=None):
        return [apply_norm(x, FusedNorm(weight, bias, 0.01, centers, width, True))]

    assert_alike(ours, reference, inputs, dtype)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("shape", [(37, 16032), (5, 50257), (300, 3), (1, 8), (0, 16)], ids=str)
def test_log_sum_exp(device, shape, dtype):
    logits = 3 * randn(0, *shape, device=device, dtype=dtype)
    logits[:, 1] = -torch.inf
    targets = torch.arange(shape[0], device=device).unsqueeze(1) * 998 % (2 * shape[1]) - 2
    is_target = torch.arange(shape[1], device=device) == targets

    def reference(x):
        return x.logsumexp(1, keepdim=True), x.where(is_target, 0).sum(1, keepdim=True)

    assert_alike(lambda x: log_sum_exp(x, targets), reference, [logits], dtype)


def test_rows_that_are_not_finite(device):
    """A rank's share of the vocabulary may be masked altogether."""
    logits = torch.full((3, 40), -torch.inf, device=device)
    logits[1, 7], logits[2] = torch.nan, 3e38
    totals, _ = log_sum_exp(logits.requires_grad_(), torch.full((3, 1), -1, device=device))
    totals.sum().backward()
    assert totals[0] == -torch.inf and totals[1].isnan() and totals[2] == logits[2, 0]
    assert not logits.grad[0].any() and logits.grad[1].isnan().all()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_loss_is_that_of_transformers(device, compiled):
    from transformers.loss.loss_utils import ForCausalLMLoss

    logits = randn(0, 2, 9, 50, device=device).requires_grad_()
    labels = torch.arange(18, device=device).view(2, 9)
    labels[0, :4] = -100
    loss = causal_loss
    if compiled:
        loss = torch.compile(loss, backend="aot_eager", fullgraph=True)
    others = [{"num_items_in_batch": 7}, {"shift_labels": labels.abs() % 9, "ignore_index": 1}]
    for options in [{}] + others * (not compiled):
        found, expected = (each(logits, labels, 50, **options) for each in (loss, ForCausalLMLoss))
        torch.testing.assert_close(found, expected)
        assert (
            relative_error(*(torch.autograd.grad(x, logits)[0] for x in (found, expected))) < 1e-3
        )
    if device.type == "cpu" and not compiled:  # On a GPU it is an assertion, as in torch's loss.
        with pytest.raises(RuntimeError, match="index 50 is out of bounds"):
            loss(logits, torch.full_like(labels, 50), 50)
        with pytest.raises(ValueError, match="one label for each position"):
            loss(logits, labels[:1], 50)


def test_the_steps_touch_only_what_the_checker_expects(device, monkeypatch):
    x, cos = randn(0, 2, 5, 64, device=device).requires_grad_(), randn(1, 1, 5, 32, device=device)
    weight = randn(2, 32, device=device).requires_grad_()
    with stepwise(monkeypatch) as seen:
        normalised = rotate_heads(x, x, Rotation(32, False, True, 0.1), (cos, cos), (weight,) * 2)
        plain = rotate_heads(x, x, Rotation(32, True), (cos, cos))
        # A kernel spreads the weights' partial sums over its blocks, and the CPU executor does not.
        logits = sum(plain if device.type == "cuda" else (*plain, *normalised)).flatten(0, 1)
        sum(log_sum_exp(logits, torch.arange(10, device=device).unsqueeze(1))).sum().backward()
    assert set(typing.get_args(ModelStep)) <= {type(step) for step in seen}
