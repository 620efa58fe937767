"""The layers as modules: initialisation, checkpoints, copies, FP8 weights and refused input."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from support.layers import (
    FP8_SCALINGS,
    LAYERS,
    Block,
    Problem,
    assert_identical,
    assert_matches,
    buffer_on,
    every_kind,
    every_scaling,
    local,
    on_two_ranks,
    part,
    shard,
    three_steps,
    whole,
)
from support.operations import exact, randn
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import fp8overlap as fo
from fp8overlap._buffer import registry
from fp8overlap.testing import launch

every_class = pytest.mark.parametrize("cls", [fo.Linear, *LAYERS.values()])


@every_class
def test_one_rank_draws_what_nn_linear_draws(device, cls):
    torch.manual_seed(0)
    ours = cls(64, 128, device=device)
    torch.manual_seed(0)
    torch.testing.assert_close(ours.state_dict(), nn.Linear(64, 128, device=device).state_dict())


@on_two_ranks
@every_kind
@pytest.mark.parametrize("seeds", ["same", "different"])
def test_shards_are_drawn_like_the_full_layer(device, kind, seeds):
    torch.manual_seed(dist.get_rank() if seeds == "different" else 0)
    first, second = (LAYERS[kind](256, 512, device=device) for _ in range(2))
    weights, biases = whole(local(first.weight)[None], 0), whole(local(first.bias)[None], 0)
    assert first.weight.shape == (512, 256)
    assert local(first.weight).shape == ((256, 256) if kind == "column" else (512, 128))
    assert torch.corrcoef(weights.flatten(1))[0, 1].abs() < 0.02
    assert not torch.equal(first.weight, second.weight)
    assert torch.equal(biases[0], biases[1]) == (kind == "row")
    for values, slack in ((weights, 0.01), (biases, 0.1)):
        assert values.abs().max() <= 256**-0.5
        assert values.std().item() == pytest.approx((3 * 256) ** -0.5, rel=slack)


@on_two_ranks
@pytest.mark.parametrize("scaling", ["tensor", "delayed"])
def test_built_on_the_meta_device(device, scaling):
    recipe = fo.Recipe(scaling)
    torch.manual_seed(0)
    direct = Block(device, recipe)
    torch.manual_seed(0)
    late = Block(torch.device("meta"), recipe, group=buffer_on(device))
    shape = late(torch.empty(32, 64, device="meta", dtype=torch.bfloat16)).shape
    for layer in late.to_empty(device=device).children():
        layer.reset_parameters()
    assert_identical(three_steps(late, device), three_steps(direct, device))
    assert shape == (32, 64)


def test_a_meta_layer_takes_a_checkpoint_without_history(device):
    source = nn.Linear(64, 128, device=device)
    with torch.device("meta"):
        layer = fo.Linear(64, 128, recipe=fo.Recipe("delayed"))
    layer.load_state_dict(source.state_dict(), assign=True)
    assert layer.amax_history.device == device and not layer.amax_history.any()
    assert_identical(layer.weight, source.weight)


@every_class
@every_scaling
@pytest.mark.parametrize("bias", [True, False])
def test_checkpoints_of_nn_linear(device, cls, scaling, bias):
    plain = nn.Linear(64, 128, bias, device=device)
    layer = cls(64, 128, bias, device=device, recipe=fo.Recipe(scaling))
    layer.load_state_dict(plain.state_dict(), strict=True)
    assert_identical(dict(layer.named_parameters()), dict(plain.named_parameters()))
    if scaling != "delayed":
        layer.reset_parameters()
        plain.load_state_dict(layer.state_dict(), strict=True)
        assert_identical(plain.state_dict(), layer.state_dict())


@every_class
def test_from_linear_copies_and_keeps_flags(device, cls):
    plain = nn.Linear(64, 128).eval()
    plain.weight.requires_grad_(False)
    assert cls.from_linear(plain).weight.data_ptr() != plain.weight.data_ptr()
    layer = cls.from_linear(plain, device=device, dtype=torch.bfloat16, recipe=fo.Recipe("delayed"))
    assert not layer.training and not layer.weight.requires_grad and layer.bias.requires_grad
    assert_identical(layer.amax_history, torch.zeros(3, 16, device=device))
    plain.to(device, torch.bfloat16)
    assert_identical(dict(layer.named_parameters()), dict(plain.named_parameters()))


@on_two_ranks
@pytest.mark.parametrize("shared", [True, False])
def test_a_deep_copy_is_independent_and_keeps_its_peers(device, shared):
    model = Block(device, fo.Recipe("delayed"), group=None if shared else buffer_on(device))
    twin = copy.deepcopy(model)
    first = three_steps(model, device)
    untouched = not twin.up.amax_history.any()
    assert_identical(three_steps(twin, device), first)
    assert untouched


def test_a_whole_layer_can_be_pickled(device):
    model, file = Block(device, fo.Recipe("delayed")), io.BytesIO()
    torch.save(model, file)
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_identical(three_steps(twin, device), three_steps(model, device))


@on_two_ranks
def test_all_layers_of_a_group_share_one_buffer(device):
    group, known = dist.new_group(backend="gloo"), set(registry._shared)
    blocks = [
        Block(device, fo.Recipe(), group=group),
        Block(device, fo.Recipe("row"), group=DeviceMesh.from_group(group, "cpu")),
    ]
    for block in blocks:
        three_steps(block, device)
    fo.column_parallel_linear(shard(0, device), blocks[0].up.weight, group=group)
    assert len(set(registry._shared) - known) == 1


@on_two_ranks
def test_a_destroyed_group_is_reported(device):
    group = dist.new_group(backend="gloo")
    layer = fo.ColumnParallelLinear(64, 128, group=group, device=device)
    dist.barrier(group)
    dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="has been destroyed"):
        layer(shard(0, device))


@on_two_ranks
@every_kind
@pytest.mark.parametrize("scaling", ["tensor", "row", "1x128", "128x128"])
def test_from_quantized(device, kind, scaling):
    depth, width = (192, 256) if kind == "column" else (256, 200)
    problem = Problem(device, kind, depth=depth, widths=(width,))
    # Slices of the scales that were mixed up would show.
    problem.full_weights[0][width // 2 :, depth // 2 :] *= 4
    weight = fo.quantize(problem.full_weights[0].to(device), scaling)
    bias = problem.full_biases[0].to(device)
    layer = LAYERS[kind].from_quantized(weight, bias, **problem.options)
    with torch.inference_mode():
        y = layer(problem.local(problem.full_x, "x"))
    assert_matches({"y": y}, {"y": problem.expected()["y0"]})
    assert_identical(layer.weight.float(), part(weight.data.float(), problem.dims["w"]))


@on_two_ranks
@every_kind
def test_from_quantized_refuses_to_cut_a_block(device, kind):
    weight = fo.quantize(randn(0, 384, 384, device=device), "128x128")
    with pytest.raises(ValueError, match=r"would get 192 \w+ of the weight, which cuts a 128x128"):
        LAYERS[kind].from_quantized(weight)


@on_two_ranks
@every_kind
@pytest.mark.parametrize("scaling", FP8_SCALINGS)
@pytest.mark.parametrize(("depth", "width"), [(64, 128), (203, 131)])
def test_quantize_weight_and_train_what_is_around_it(device, kind, scaling, depth, width):
    problem = Problem(device, kind, depth=depth, widths=(width,))
    layer = problem.layer(fo.Recipe(scaling)).quantize_weight_()
    results, expected = problem.run(layer), problem.expected()
    del results["weight0.grad"], expected["weight0.grad"]
    assert_matches(results, expected)
    assert layer.weight.dtype == torch.float8_e4m3fn and not layer.weight.requires_grad
    assert set(layer.state_dict()) == {"weight", "weight_scale", "bias"}


@pytest.mark.parametrize("scaling", ["tensor", "row", "128x128"])
def test_a_list_of_fp8_weights(device, scaling):
    problem = Problem(device, "column", widths=(128, 72))
    weights = [fo.quantize(weight.detach(), scaling) for weight in problem.weights]
    recipe = fo.Recipe("row" if scaling == "row" else "tensor")
    results = problem.run(
        lambda x: fo.column_parallel_linear(x, weights, problem.biases, recipe=recipe)
    )
    names = [name for name in results if not name.startswith("weight")]
    expected = problem.expected()
    assert_matches({n: results[n] for n in names}, {n: expected[n] for n in names})


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_fp8_weights_survive_casts_and_checkpoints(device, scaling):
    def build():
        return fo.Linear(64, 128, device=device, recipe=fo.Recipe(scaling)).quantize_weight_()

    layer, other, x = build(), build(), shard(0, device)
    expected = layer(x)
    other.load_state_dict(copy.deepcopy(layer).to("cpu", torch.bfloat16).state_dict())
    assert_identical(other(x), expected)
    with pytest.raises(RuntimeError, match="Call quantize_weight_"):
        fo.Linear(64, 128).load_state_dict(layer.state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="Call quantize_weight_"):
        layer.load_state_dict(nn.Linear(64, 128).state_dict(), strict=False)
    with pytest.raises(RuntimeError, match="stored in FP8"):
        layer.reset_parameters()


def test_scales_of_any_type_and_shape_are_taken(device):
    data = randn(0, 128, 64, device=device).to(torch.float8_e4m3fn)
    scale = torch.tensor([0.5], device=device, dtype=torch.bfloat16)
    layer, x = fo.Linear.from_quantized(fo.QuantizedTensor(data, scale)), shard(0, device)
    other = fo.Linear(64, 128, False, device=device).quantize_weight_()
    layer.load_state_dict(layer.state_dict() | {"weight_scale": scale[0]}, assign=True)
    other.load_state_dict(layer.half().state_dict())
    expected = exact(x) @ exact(data).t() / 2
    assert_matches({"y": other(x)}, {"y": expected.cpu()})


def call(x=(32, 64), weight=(128, 64), bias=None, **options):
    def tensor(value):
        return torch.zeros(value) if isinstance(value, tuple) else value

    return fo.column_parallel_linear(tensor(x), tensor(weight), tensor(bias), **options)


def second_derivative():
    x = torch.zeros(32, 64, requires_grad=True)
    torch.autograd.grad(call(x).sum(), x, create_graph=True)


def changed_weight():
    layer = fo.Linear(64, 128)
    y = layer(torch.zeros(32, 64, requires_grad=True))
    nn.init.zeros_(layer.weight)
    y.sum().backward()


def fp8(scaling):
    return fo.quantize(torch.zeros(128, 64), scaling)


REFUSED = {
    r"x has shape \[32, 65\] and weight \[128, 64\]": (ValueError, lambda: call(x=(32, 65))),
    r"x has shape \[\]": (ValueError, lambda: call(x=())),
    "x is torch.float64": (TypeError, lambda: call(torch.zeros(32, 64).double())),
    "x is a list": (TypeError, lambda: call(x=[1.0])),
    "weight is torch.float8_e4m3fn": (TypeError, lambda: call(weight=fp8("tensor").data)),
    "with one scaling": (ValueError, lambda: call(weight=[fp8("tensor"), fp8("row")])),
    "weight lists 0 tensors": (ValueError, lambda: call(weight=[])),
    "bias must be None or a list": (ValueError, lambda: call(weight=[fp8("row")], bias=(128,))),
    r"bias is torch.float32 of shape \[64\]": (ValueError, lambda: call(bias=(64,))),
    "weight is on meta": (ValueError, lambda: call(weight=torch.zeros(128, 64, device="meta"))),
    "method is 'ring'": (ValueError, lambda: call(method="ring")),
    "method is None": (ValueError, lambda: call(method=None)),
    "recipe is 'tensor'": (TypeError, lambda: call(recipe="tensor")),
    "keeps an amax history": (ValueError, lambda: call(recipe=fo.Recipe("delayed"))),
    "group is a str": (TypeError, lambda: call(group="world")),
    "no second derivative": (RuntimeError, second_derivative),
    "modified by an inplace operation": (RuntimeError, changed_weight),
    "scaling is '1x128'": (ValueError, lambda: fo.Recipe("1x128")),
    "grad_dtype is torch.bfloat16": (ValueError, lambda: fo.Recipe(grad_dtype=torch.bfloat16)),
    "amax_history is 0": (ValueError, lambda: fo.Recipe(amax_history=0)),
    "margin is -1": (ValueError, lambda: fo.Recipe(margin=-1)),
    "has scaling=None": (
        ValueError,
        lambda: fo.Linear(64, 128, recipe=fo.Recipe(None)).quantize_weight_(),
    ),
    "must be a QuantizedTensor": (TypeError, lambda: fo.Linear.from_quantized(torch.zeros(4, 4))),
}


@pytest.mark.cpu
@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_refused(message):
    kind, attempt = REFUSED[message]
    with pytest.raises(kind, match=message):
        attempt()


@on_two_ranks
def test_shapes_that_cannot_be_sharded(device):
    problem = Problem(device, "row")
    with pytest.raises(ValueError, match="out_features is 129; it must be a multiple of the 2"):
        fo.ColumnParallelLinear(64, 129)
    with pytest.raises(ValueError, match="in_features is 65; it must be a multiple of the 2"):
        fo.RowParallelLinear(65, 128)
    with pytest.raises(ValueError, match="has size 33; it must be a multiple of the 2"):
        problem.layer(fo.Recipe())(shard(0, device, tokens=33))
    with pytest.raises(ValueError, match="sequence_dim is 1"):
        problem.layer(fo.Recipe(), sequence_dim=1)(shard(0, device))
    problem.check(fo.Recipe())  # The buffer is still good.


@on_two_ranks
def test_ranks_with_different_token_counts_raise(device):
    buffer = fo.UserBuffer(device=device, timeout=20)
    layer = fo.ColumnParallelLinear(64, 256, group=buffer, device=device)
    with pytest.raises(fo.PeerError) as caught, buffer:
        layer(shard(0, device, tokens=32 + 16 * dist.get_rank()))
    assert "[32, 64]" in str(caught.value) and "[48, 64]" in str(caught.value)


@pytest.mark.cpu
@pytest.mark.mpi
def test_an_mpi_communicator_as_the_group():
    script = """
import torch, fp8overlap as fo
from mpi4py import MPI
layer = fo.RowParallelLinear(128, 16, bias=False, group=MPI.COMM_WORLD)
torch.nn.init.constant_(layer.weight, 1 + MPI.COMM_WORLD.rank)
y = layer(torch.ones(32, 64))
y.sum().backward()
print(f"{list(y.shape)} {y.unique().tolist()} {layer.weight.grad.unique().tolist()}")
"""
    output = launch(2, "-c", script, launcher="mpirun").stdout
    assert output.count("[16, 16] [192.0] [32.0]") == 2, output
