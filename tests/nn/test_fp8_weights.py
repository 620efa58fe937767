"""Inference with FP8 weights: static input scales, and weights that are padded once."""

import copy
import io
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.layers import (
    LAYERS,
    OUTPUT_TOLERANCE,
    assert_identical,
    both_modes,
    buffer_on,
    every_kind,
    local,
    on_ranks,
    part,
    recorded_plans,
    sharded_dims,
    steps_of,
)
from support.operations import FAST_TOLERANCE, exact, randn, relative_error
from torch import nn

import fp8overlap as fo
from fp8overlap._schedule import steps

from .test_compile import compiled

SCALE = 3 / 512  # Normal values beyond 2.6 saturate.


def fp8_weight(device, n, k, scaling="tensor", seed=1):
    return fo.quantize(randn(seed, n, k, device=device) / k**0.5, scaling)


def static(x, scale=SCALE):
    """The values that are left of ``x`` after a cast with that scale."""
    inverse = torch.tensor(scale).reciprocal().item()
    return (x.float() * inverse).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale


def launches(layer, x):
    with torch.no_grad(), recorded_plans() as plans:
        layer(x)
    (plan,) = plans
    return [type(step) for step in plan.schedule.steps]


@pytest.mark.parametrize("scaling", ["tensor", "row"])
@pytest.mark.parametrize("tokens", [1, 16400])
def test_a_static_scale_is_used_as_it_is_and_saturates(device, scaling, tokens):
    weight, x = fp8_weight(device, 48, 72, scaling), 4 * randn(0, tokens, 72, device=device)
    with recorded_plans() as plans:
        y = fo.Linear.from_quantized(weight, input_scale=SCALE)(x)
    assert relative_error(y, static(x) @ exact(weight).T) < FAST_TOLERANCE
    assert relative_error(y, exact(x) @ exact(weight).T) > 0.2
    assert not steps_of(plans[0], steps.Amax)


@on_ranks(2, batch="blocks")
@every_kind
@both_modes
def test_a_static_scale_on_two_ranks(device, kind, sequence_parallel):
    weight, x = fp8_weight(device, 96, 144, "row"), randn(0, 2, 14, 144, device=device)
    dims = sharded_dims(kind, 1 if sequence_parallel else None)
    layer = LAYERS[kind].from_quantized(
        weight, input_scale=torch.tensor([SCALE]), group=buffer_on(device),
        sequence_parallel=sequence_parallel, sequence_dim=1,
    )  # fmt: skip
    y, state = layer(part(x, dims[0])), fo.sharded_state_dict(layer)
    assert relative_error(y, part(static(x) @ exact(weight).T, dims[3])) < FAST_TOLERANCE
    assert state["input_scale"] == SCALE


@on_ranks(2, batch="blocks")
@pytest.mark.parametrize("method", ["auto", "split"])
def test_an_mlp_takes_its_layers_static_scales(device, method):
    options = {"group": buffer_on(device), "method": method}
    block, x = fo.MLP(72, 144, activation="relu", **options), randn(0, 28, 72, device=device)
    gate, up, down = (
        fp8_weight(device, *each) for each in [(144, 72), (144, 72, "tensor", 2), (72, 144)]
    )
    block.gate = fo.ColumnParallelLinear.from_quantized(gate, input_scale=2**-8, **options)
    block.up = fo.ColumnParallelLinear.from_quantized(up, input_scale=2**-9, **options)
    block.down = fo.RowParallelLinear.from_quantized(down, input_scale=2**-9, **options)
    y, inner = block(part(x, 0)), static(x, 2**-8)  # The gate and up share the larger scale.
    hidden = (inner @ exact(gate).T).bfloat16().relu() * (inner @ exact(up).T).bfloat16()
    assert relative_error(y, part(static(hidden, 2**-9) @ exact(down).T, 0)) < 0.02
    alone = fo.MLP(72, 144, group=torch.distributed.group.WORLD)
    alone.gate, alone.down = block.gate, block.down
    alone.up = fo.ColumnParallelLinear.from_quantized(up, recipe=fo.Recipe(), **options)
    with pytest.raises(ValueError, match="only one of gate and up has an input_scale"):
        alone(part(x, 0))


def test_a_static_scale_is_state_that_no_cast_changes(device):
    weight, x = fp8_weight(device, 48, 64), randn(0, 5, 64, device=device)
    layer = fo.Linear.from_quantized(weight, input_scale=0.0123).bfloat16()
    other = fo.Linear.from_quantized(weight, input_scale=1)
    other.load_state_dict(layer.state_dict())
    assert_identical(layer.input_scale, torch.tensor(0.0123, device=device))
    assert_identical([other(x), compiled(layer)(x)], [layer(x)] * 2)
    with pytest.raises(RuntimeError, match=r"input_scale is 0\.0; it must be positive"):
        other.load_state_dict(layer.state_dict() | {"input_scale": torch.zeros(())})
    with pytest.raises(RuntimeError, match=r"Unexpected key.*input_scale"):
        fo.Linear.from_quantized(weight).load_state_dict(layer.state_dict())
    with pytest.raises(ValueError, match="input_scale is one scale for the whole input"):
        layer.recipe = fo.Recipe("row")


@pytest.mark.parametrize(
    ("scaling", "options", "message"),
    [
        ("tensor", {"input_scale": -1.0}, "positive and finite"),
        ("tensor", {"input_scale": torch.tensor(torch.nan)}, "positive and finite"),
        ("tensor", {"input_scale": torch.ones(3)}, "must have one element"),
        ("tensor", {"input_scale": "1"}, "must be a number"),
        ("row", {"input_scale": 1.0, "recipe": fo.Recipe("row")}, r'Use Recipe\("tensor"\)'),
        ("128x128", {"input_scale": 1.0}, "does not pair"),
    ],
)
def test_a_bad_static_scale_is_refused(device, scaling, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fo.Linear.from_quantized(fp8_weight(device, 48, 64, scaling), **options)


@pytest.mark.parametrize("tokens", [1, 7, 64])
@pytest.mark.parametrize(("n", "k"), [(144, 256), (40, 251)])
@pytest.mark.parametrize("scaling", ["tensor", "static", "row", "128x128"])
def test_few_tokens_take_two_launches_and_no_copy(device, scaling, n, k, tokens):
    weight = fp8_weight(device, n, k, scaling.replace("static", "tensor"))
    options = {"input_scale": 1 / 64} if scaling == "static" else {}
    bias, x = randn(2, n, device=device), randn(0, tokens, k, device=device)
    layer = fo.Linear.from_quantized(weight, bias, **options)
    assert launches(layer, x) == [steps.SmallCast, steps.Gemm]
    assert relative_error(layer(x), exact(x) @ exact(weight).T + bias) < OUTPUT_TOLERANCE


def saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def assigned(layer):
    other = fo.Linear(251, 141, False, device="meta", recipe=fo.Recipe("row")).quantize_weight_()
    other.load_state_dict({k: v.clone() for k, v in layer.state_dict().items()}, assign=True)
    return other


def moved(layer):
    device = layer.weight.device
    return layer.cpu().half().to(device)


@pytest.mark.parametrize("change", [copy.copy, copy.deepcopy, saved_and_loaded, assigned, moved])
def test_a_weight_stays_padded_and_keeps_its_shape(device, change):
    weight, x = fp8_weight(device, 141, 251, "row"), randn(0, 3, 251, device=device)
    expected = fo.column_parallel_linear(x, weight)
    layer = change(fo.Linear.from_quantized(weight))
    with recorded_plans() as plans:
        assert_identical(layer(x), expected)
    copied = [move.source.first for s in steps_of(plans[0], steps.Repack) for move in s.moves]
    assert not any(view.type.size == 1 for view in copied)
    assert layer.state_dict()["weight"].shape == (141, 251)


def test_whatever_is_written_to_a_padded_weight_reaches_the_gemm(device):
    weights = [fp8_weight(device, 141, 251, "row", seed) for seed in range(4)]
    layer, x = fo.Linear.from_quantized(weights[0]), randn(0, 3, 251, device=device)
    ways = [
        layer.weight.copy_,
        lambda data: setattr(layer.weight, "data", data),
        lambda data: setattr(layer, "weight", nn.Parameter(data, requires_grad=False)),
    ]
    for way, weight in zip(ways, weights[1:], strict=True):
        way(weight.data)
        layer.weight_scale.copy_(weight.scale)
        assert_identical(layer(x), fo.column_parallel_linear(x, weight))


@pytest.mark.cpu
def test_a_padded_layer_goes_through_safetensors(device):
    import safetensors.torch

    layer, other = (
        fo.Linear.from_quantized(fp8_weight(device, 40, 72, "row", seed), input_scale=seed / 64)
        for seed in (1, 2)
    )
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    x = randn(0, 3, 72, device=device)
    assert_identical(other(x), layer(x))


@on_ranks(2, batch="blocks")
@every_kind
def test_a_distributed_checkpoint_fills_padded_weights_and_static_scales(device, kind):
    options = {"group": buffer_on(device), "sequence_parallel": False}
    layer, other = (
        LAYERS[kind].from_quantized(
            fp8_weight(device, 40, 72, seed=n), input_scale=n / 64, **options
        )
        for n in (1, 2)
    )
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own], device=torch.device("cpu"))
        dcp.save(fo.sharded_state_dict(layer), checkpoint_id=folders[0])
        dcp.load(fo.sharded_state_dict(other), checkpoint_id=folders[0])
        dist.all_reduce(torch.zeros(1))
    x = randn(0, 3, local(layer.weight).shape[1], device=device)
    assert_identical(other(x), layer(x))
