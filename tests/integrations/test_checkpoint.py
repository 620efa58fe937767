"""The layer classes in torch.distributed.checkpoint."""

import copy
import functools
import io
import pickle
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.layers import (
    LAYERS,
    OUTPUT_TOLERANCE,
    assert_identical,
    buffer_on,
    every_kind,
    local,
    part,
)
from support.operations import randn, relative_error, shared_folder
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import fp8overlap as fo

on_two_ranks = pytest.mark.ranks(2, batch="checkpoint")
on_four_ranks = pytest.mark.ranks(4, batch="checkpoint")
DELAYED = fo.Recipe("delayed")


@functools.cache
def gloo(size=None):
    """This rank's group of that many ranks, or of all. DCP's plans then need no GPU."""
    return dist.new_subgroups(size or dist.get_world_size(), backend="gloo")[0]


def save(state, folder):
    dcp.save(state, checkpoint_id=folder, process_group=gloo())


def load(state, folder):
    dcp.load(state, checkpoint_id=folder, process_group=gloo())


def plain_mlp(device, seed):
    torch.manual_seed(seed)
    layers = nn.LayerNorm(64), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64)
    nn.init.uniform_(layers[0].weight, 0.5, 1.5)
    return nn.Sequential(*layers).to(device)


def mlp(device, seed, **options):
    model = plain_mlp(device, seed)
    model[1] = fo.ColumnParallelLinear.from_linear(model[1], **options)
    model[3] = fo.RowParallelLinear.from_linear(model[3], **options)
    return model


def contents(model):
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {key: local(value).detach().float().flatten().clone() for key, value in tensors}


@on_two_ranks
def test_each_rank_may_still_save_its_own_state_dict(device):
    from safetensors import torch as safetensors

    model = mlp(device, 0, recipe=DELAYED, dtensor=False)
    state, file = model.state_dict(), io.BytesIO()
    assert all(type(value) is torch.Tensor for value in state.values())
    assert b"fp8overlap" not in pickle.dumps(state) + pickle.dumps(copy.deepcopy(state))
    torch.save(state, file)
    copies = [
        torch.load(io.BytesIO(file.getvalue()), weights_only=True),
        safetensors.load(safetensors.save(state)),
    ]
    with shared_folder() as folder:
        own = {f"rank{dist.get_rank()}": {key: value.detach() for key, value in state.items()}}
        save(own, folder)
        copies.append({key: torch.zeros_like(value) for key, value in state.items()})
        load({f"rank{dist.get_rank()}": copies[-1]}, folder)
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(state, checkpoint_id=folder, no_dist=True)
        other = mlp(device, 2, recipe=DELAYED, dtensor=False)
        dcp.load(other.state_dict(), checkpoint_id=folder, no_dist=True)
        assert_identical(contents(other), contents(model))
    for each in copies:
        for dtensor in (True, False):
            other = mlp(device, 1, recipe=DELAYED, dtensor=dtensor)
            other.load_state_dict(each)
            assert_identical(contents(other), contents(model))


@on_two_ranks
@pytest.mark.parametrize("way", ["in place", "load_state_dict", "meta", "UserBuffer", "wrapped"])
@pytest.mark.parametrize("dtensor", [True, False])
def test_each_rank_gets_its_own_slices_back(device, way, dtensor):
    options = {"recipe": DELAYED, "group": buffer_on(device) if way == "UserBuffer" else None}
    model, other = (mlp(device, seed, dtensor=dtensor, **options) for seed in (0, 1))
    x = randn(dist.get_rank(), 32, 64, device=device).float() * 4 ** dist.get_rank()
    model(x).square().sum().backward()
    own_history = model[3].amax_history.clone()
    if way == "wrapped":
        model[1] = checkpoint_wrapper(model[1])
    target = copy.deepcopy(other) if way == "load_state_dict" else other
    with shared_folder() as folder:
        save(fo.sharded_state_dict(model), folder)
        state = fo.sharded_state_dict(target.to("meta") if way == "meta" else target)
        load(state, folder)
    if way in ("load_state_dict", "meta"):
        other.load_state_dict(state, assign=way == "meta")
        other.to(device)  # Under Gloo, torch loads the norm's plain tensors to the CPU.
    assert set(state) == {*model.state_dict(), "1.amax_history", "3.amax_history"}
    assert_identical([*contents(other).values()], [*contents(model).values()])
    assert own_history.any() and (other[3].amax_history >= own_history).all()


@on_four_ranks
@pytest.mark.parametrize(("before", "after"), [(2, 4), (4, 2), (4, 1), (1, 2)])
def test_a_checkpoint_loads_on_other_rank_counts_and_into_the_plain_model(device, before, after):
    model, expected, other = (
        mlp(device, seed, group=gloo(size), recipe=DELAYED)
        for seed, size in [(0, before), (0, after), (1, after)]
    )
    model[1].amax_history.fill_(dist.get_rank() % before + 1)
    expected[1].amax_history.fill_(before)
    plain = plain_mlp(device, 2)
    with shared_folder() as folder:
        save(fo.sharded_state_dict(model), folder)
        load(fo.sharded_state_dict(other), folder)
        load(plain.state_dict(), folder)
    assert_identical(contents(other), contents(expected))
    assert_identical(contents(plain), contents(plain_mlp(device, 0)))


def quantised(device, kind, scaling, seed, size=None, width=512, dtype=torch.float8_e4m3fn):
    """Magnitudes differ between the slices, so that misplaced scales show."""
    gains = torch.linspace(1, 8, width, device=device)
    weight = randn(seed, width, width, device=device) * gains * gains[:, None]
    if dtype != torch.float8_e4m3fn:
        return LAYERS[kind].from_quantized(fo.quantize(weight, scaling, dtype=dtype))
    full = nn.Linear(width, width, False, device="meta")
    full.weight = nn.Parameter(weight)
    layer = LAYERS[kind].from_linear(full, group=gloo(size), recipe=fo.Recipe(scaling))
    return layer.quantize_weight_()


@on_four_ranks
@every_kind
@pytest.mark.parametrize(
    ("scaling", "width"), [("tensor", 512), ("row", 512), ("block", 512), ("block", 384)]
)
def test_fp8_weights_come_back_right_or_are_refused(device, kind, scaling, width):
    build = functools.partial(quantised, device, kind, scaling, width=width)
    layer, same, third, more = build(0, 2), build(1, 2), build(2, 2), build(1, 4)
    with shared_folder() as folder:
        save(fo.sharded_state_dict(layer), folder)
        load(state := fo.sharded_state_dict(same), folder)
        if (scaling, width) == ("block", 512) or (scaling, kind) == ("row", "column"):
            load(fo.sharded_state_dict(more), folder)
            expected = build(0, 4)
        else:
            with pytest.raises(dcp.CheckpointException, match=r"Missing key.*scales of 4 ranks"):
                load(fo.sharded_state_dict(more), folder)
            expected = build(1, 4)
    third.load_state_dict(state)
    assert_identical([contents(same), contents(third)], [contents(layer)] * 2)
    assert_identical(contents(more), contents(expected))


@on_two_ranks
def test_an_fp8_checkpoint_is_not_cast_to_another_type(device):
    wide = fo.ColumnParallelLinear(512, 512, False, device=device)
    e5m2 = quantised(device, "column", "row", 0, dtype=torch.float8_e5m2)
    with shared_folder() as folder:
        save(fo.sharded_state_dict(e5m2), folder)
        for layer in (wide, quantised(device, "column", "row", 1)):
            with pytest.raises(dcp.CheckpointException, match=r"Missing key.*: weight"):
                load(fo.sharded_state_dict(layer), folder)


@on_two_ranks
def test_a_tied_weight_is_sharded_under_both_keys_and_the_loaded_layer_computes(device):
    full = nn.Linear(64, 256, False, device=device)
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(128, 64),
            "head": fo.ColumnParallelLinear(64, 256, False, dtensor=False),
        }
    ).to(device)
    model.table.weight = model.head.weight
    with shared_folder() as folder:
        save({"table.weight": full.weight.detach(), "head.weight": full.weight.detach()}, folder)
        load(state := fo.sharded_state_dict(model), folder)
    x = randn(0, 64, 64, device=device).float()
    error = relative_error(model.head(part(x, 0)), part(full(x).double(), 1))
    assert error <= OUTPUT_TOLERANCE
    assert all(isinstance(value, DTensor) for value in state.values())


@on_four_ranks
def test_layers_on_a_user_buffer_have_its_group(device):
    with fo.UserBuffer(gloo(2), device=device) as buffer:
        model = mlp(device, 0, group=buffer, dtensor=False)
    assert fo.sharded_state_dict(model)["1.weight"].device_mesh.get_group() is gloo(2)


@on_two_ranks
@pytest.mark.parametrize("owner", ["FSDP", "parametrisation", "Megatron"])
def test_parameters_that_others_manage_are_refused(device, owner):
    model = mlp(device, 0, dtensor=False)
    if owner == "FSDP":
        fully_shard(model, mesh=DeviceMesh.from_group(gloo(1), device.type))
    elif owner == "parametrisation":
        nn.utils.parametrize.register_parametrization(model[1], "bias", nn.Tanh())
    else:
        model[0].weight.tensor_model_parallel = True
    with pytest.raises(TypeError, match=f"sharded_state_dict: .*{owner}"):
        fo.sharded_state_dict(model)


def test_without_a_process_group_the_entries_are_plain(device, tmp_path):
    model, other = mlp(device, 0), mlp(device, 1)
    for each in (model, other):
        each[1].quantize_weight_()
    dcp.save(fo.sharded_state_dict(model), checkpoint_id=tmp_path, no_dist=True)
    dcp.load(fo.sharded_state_dict(other), checkpoint_id=tmp_path, no_dist=True)
    assert_identical(contents(other), contents(model))
