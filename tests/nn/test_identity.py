"""Ranks notice when they call different layers, and when a layer's group is no longer its own."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.layers import LAYERS, every_kind, on_ranks
from torch import nn

import fp8overlap as fo
from fp8overlap.testing import launch

on_two_ranks = on_ranks(2, batch="layers-identity")
OTHER_LAYER = "disagree on which layer.*rank 0 called number 1 of 2; rank 1 called number 2 of 2"


def ones(device):
    return torch.ones(16, 64, device=device, requires_grad=True)


def pair(kind, buffer, **options):
    width = 64 if kind == "column" else 128
    return [LAYERS[kind](width, 64, group=buffer, device=buffer.device, **options) for _ in "ab"]


@on_two_ranks
@every_kind
@pytest.mark.parametrize("transport", ["auto", "collective"])
def test_calls_of_different_layers_of_one_shape_disagree(device, kind, transport):
    apart = {"FP8OVERLAP_HOST_ID": f"host{dist.get_rank()}"} if transport == "collective" else {}
    with mock.patch.dict(os.environ, apart):
        buffer = fo.UserBuffer(device=device, transport=transport, timeout=20)
    layers = pair(kind, buffer)
    with pytest.raises(fo.PeerError, match=OTHER_LAYER), buffer:
        assert layers[buffer.rank](ones(device)).isnan().all()  # A GPU's call returns.


@on_two_ranks
def test_they_disagree_under_a_default_device_too(device):
    buffer = fo.UserBuffer(device=device, timeout=20)
    layers = pair("column", buffer)
    with pytest.raises(fo.PeerError, match=OTHER_LAYER), buffer, torch.device(device):
        layers[buffer.rank](ones(device))


@on_two_ranks
def test_backward_passes_of_different_layers_disagree(device):
    buffer = fo.UserBuffer(device=device, timeout=20)
    outputs = [layer(ones(device)) for layer in pair("column", buffer)]
    with pytest.raises(fo.PeerError, match=f"backward.*{OTHER_LAYER}"), buffer:
        outputs[buffer.rank].sum().backward()


@on_two_ranks
def test_a_copy_is_another_layer(device):
    buffer = fo.UserBuffer(device=device, timeout=20)
    layer = fo.ColumnParallelLinear(64, 64, group=buffer, device=device)
    with pytest.raises(fo.PeerError, match=OTHER_LAYER), buffer:
        [layer, copy.deepcopy(layer)][buffer.rank](ones(device))


@on_two_ranks
def test_what_cannot_be_compared_is_no_disagreement(device):
    with fo.UserBuffer(device=device, timeout=100) as buffer:
        if buffer.rank == 0:
            pair("column", buffer)
        shifted = pair("column", buffer, bias=False)[1]
        other = fo.ColumnParallelLinear(64, 96, bias=False, group=buffer, device=device)
        for layer in (shifted, other):
            nn.init.ones_(layer.weight)
        outputs = [shifted(ones(device))]
        compiled = torch.compile(other, backend="aot_eager", fullgraph=True)
        outputs.append((compiled if buffer.rank else other)(ones(device)))
    assert all(y.unique().tolist() == [64] for y in outputs)


SWAP_RANKS = """
import sys, pytest, torch, torch.distributed as dist, fp8overlap as fo
dist.init_process_group("gloo")
rank, layer = dist.get_rank(), fo.RowParallelLinear(64, 32)
layer(torch.ones(8, 32))
dist.barrier()
dist.destroy_process_group()
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=1 - rank, world_size=2)
with pytest.raises(RuntimeError, match=f"built as rank {rank} of 2.*this is rank {1 - rank} of 2"):
    layer(torch.ones(8, 32))
print("refused")
dist.barrier()
"""


def test_a_layer_refuses_a_new_group_of_its_groups_name(tmp_path):
    script = tmp_path / "swap_ranks.py"
    script.write_text(SWAP_RANKS)
    assert launch(2, script, tmp_path / "store").stdout.count("refused") == 2
