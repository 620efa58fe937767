"""Whole models that the releases saved still open, with their optimisers.

If a test here fails, change the code, not the files. Tests on ranks make all their calls before
they assert, so that a rank that fails leaves no peer waiting.
"""

import pickle
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import fp8overlap as fo
from fp8overlap import _migrations
from release import models
from release.cases import rank_and_world
from release.models import MODELS, has_checkpoint, has_pickle
from release.test_files import assert_same_tensors

#: The largest relative difference from the release's output. Both round to FP8, possibly with
#: other scales. A wrong weight or scale gives 0.5 or more.
OUTPUT_TOLERANCE = 0.12


def archives(world, wanted=lambda release, name: True):
    """The files of the styles and of `parallelize` hold meshes of CPUs, so they skip the GPU."""
    found = [
        pytest.param(release, name, marks=[] if case.interface == "classes" else [pytest.mark.cpu])
        for name, case in MODELS.items()
        for release in case.releases
        if world in case.worlds and wanted(release, name)
    ]
    return pytest.mark.parametrize(("release", "name"), found)


def stored(release, name, content, **options):
    folder = models.folder_of(models.archive_of(release, name))
    return torch.load(folder / f"{content}.{rank_and_world()[0]}.pt", weights_only=False, **options)


def output_of(model, name, device):
    with torch.no_grad():
        return models.forward(model.eval(), name, device).cpu().double()


def check_model(model, optimizer, name, expected, device):
    state = models.whole_state(model)
    moments = optimizer and models.whole_moments(model, optimizer)
    output = output_of(model, name, device)
    if optimizer:
        models.train_step(model, optimizer, name, device)
        assert_same_tensors(moments, expected["moments"])
        assert optimizer.param_groups[0]["lr"] == 0.02
        assert {int(each["step"]) for each in optimizer.state.values()} == {2}
    assert_same_tensors(state, expected["state"])
    reference = expected["output"].double()
    assert (output - reference).norm() <= OUTPUT_TOLERANCE * reference.norm()


def new_model_and_optimizer(name, device):
    model = MODELS[name].build(5, device)
    if name == "mlp_head":  # The changelog's upgrade step, for plain parameters beside the layers'.
        fo.replicate(model, sum_grads=False)
    return model, None if MODELS[name].is_fp8 else models.new_optimizer(model)


def check_state_dicts(release, name, device):
    model, optimizer = new_model_and_optimizer(name, device)
    model.load_state_dict(stored(release, name, "state"))
    if optimizer:
        optimizer.load_state_dict(stored(release, name, "optimizer"))
    check_model(model, optimizer, name, stored(release, name, "expected"), device)


def check_pickle(release, name, device):
    model = stored(release, name, "model", map_location=device)
    check_model(model, None, name, stored(release, name, "expected"), device)


def load_checkpoint_of_classes(folder, model, optimizer, name, device):
    """0.2.0's manual gave each rank's optimiser a key of its own."""
    if optimizer:
        models.train_step(model, optimizer, name, device)  # Creates the state to be filled.
        key = f"optimizer{rank_and_world()[0]}"
        state = {key: tree_map_only(DTensor, DTensor.to_local, optimizer.state_dict())}
        dcp.load(state, checkpoint_id=folder, no_dist=True)
        optimizer.load_state_dict(state[key])
    dcp.load({"model": fo.sharded_state_dict(model)}, checkpoint_id=folder)


def with_common_histories(release, name):
    """What is expected of a checkpoint, which holds the maximum of the ranks' amax histories."""
    folder = models.folder_of(models.archive_of(release, name))
    states = [torch.load(path)["state"] for path in folder.glob("expected.*.pt")]
    expected = stored(release, name, "expected")
    for key in [key for key in expected["state"] if key.endswith("amax_history")]:
        expected["state"][key] = torch.stack([state[key] for state in states]).amax(0)
    return expected


def check_checkpoint(release, name, device):
    folder = models.folder_of(models.archive_of(release, name)) / "checkpoint"
    model, optimizer = new_model_and_optimizer(name, device)
    if MODELS[name].interface == "classes":
        load_checkpoint_of_classes(folder, model, optimizer, name, device)
    elif optimizer:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    else:
        dcp.load({"model": model.state_dict()}, checkpoint_id=folder)
    check_model(model, optimizer, name, with_common_histories(release, name), device)


@archives(1)
def test_the_state_dicts_of_one_rank(release, name, device):
    check_state_dicts(release, name, device)


@pytest.mark.ranks(2)
@archives(2)
def test_each_ranks_state_dicts(release, name, device):
    check_state_dicts(release, name, device)


@archives(1)
def test_a_pickled_model_of_one_rank(release, name, device):
    check_pickle(release, name, device)


@pytest.mark.ranks(2)
@archives(2, has_pickle)
def test_each_ranks_pickled_model(release, name, device):
    check_pickle(release, name, device)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@archives(1, has_checkpoint)
def test_a_distributed_checkpoint_of_one_rank(release, name, device):
    check_checkpoint(release, name, device)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@archives(1, has_checkpoint)
def test_a_distributed_checkpoint_of_a_plain_state_dict(release, name, device):
    folder = models.folder_of(models.archive_of(release, name)) / "plain_checkpoint"
    model = MODELS[name].build(5, device)
    if name == "mlp_head":  # The changelog's upgrade step, for plain parameters beside the layers'.
        fo.replicate(model, sum_grads=False)
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder)
    check_model(model, None, name, stored(release, name, "expected"), device)


@pytest.mark.ranks(2)
@archives(2, has_checkpoint)
def test_a_distributed_checkpoint_of_two_ranks(release, name, device):
    check_checkpoint(release, name, device)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_released_fp8_checkpoint_is_not_cast_into_16_bit_layers(device):
    folder = models.folder_of(models.archive_of("0.2.0", "mlp_fp8_row")) / "plain_checkpoint"
    state = MODELS["mlp"].build(5, device).state_dict()
    weights = {key: each for key, each in state.items() if key.endswith("weight")}
    with pytest.raises(
        dcp.CheckpointException, match="float8_e4m3fn with scales in the checkpoint"
    ):
        dcp.load({"model": weights}, checkpoint_id=folder)


def test_a_name_in_a_deleted_module_needs_only_a_table_entry(monkeypatch):
    monkeypatch.setitem(_migrations.MOVED, "fp8overlap._gone", {"Old": "fp8overlap:Linear"})
    monkeypatch.setattr(fo, "_gone", None, raising=False)
    try:
        assert pickle.loads(b"cfp8overlap._gone\nOld\n.") is fo.Linear
        with pytest.raises(AttributeError, match="Other"):
            pickle.loads(b"cfp8overlap._gone\nOther\n.")
    finally:
        sys.modules.pop("fp8overlap._gone", None)
