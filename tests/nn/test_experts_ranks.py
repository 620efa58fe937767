"""``Experts`` under data parallelism, and in distributed checkpoints."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.experts import Mixture, Shape
from support.layers import local, on_ranks
from support.operations import relative_error, shared_folder
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import fp8overlap as fo

on_two_ranks = on_ranks(2, batch="blocks-training")
#: FSDP cannot share three experts out evenly.
SHAPE = Shape(experts=3)


def sharded(layer, device):
    return fully_shard(layer, mesh=DeviceMesh.from_group(dist.group.WORLD, device.type))


def of_both_ranks(tensor):
    tensors = [None, None]
    dist.all_gather_object(tensors, local(tensor).detach().cpu())
    return tensors


@on_two_ranks
@pytest.mark.parametrize("way", ["ddp", "fsdp", "replicate", "replicate and compile"])
def test_the_gradients_are_those_of_all_ranks_tokens(device, way):
    first, second = (Mixture.make(SHAPE, device, torch.float32, seed) for seed in range(2))
    mixtures = first, second._replace(gate_up=first.gate_up, down=first.down)
    model = layer = fo.Experts.from_weights(*first[3:5])
    if way == "ddp":
        model = nn.parallel.DistributedDataParallel(layer)
    elif way == "fsdp":
        sharded(layer, device)
    else:
        fo.replicate(layer)
    if "compile" in way:
        model = torch.compile(layer, fullgraph=True, backend="aot_eager")
    mine = mixtures[dist.get_rank()]
    with fo.cache_weights():
        for _ in range(2):
            model(*mine[:3]).backward(mine.grad)
    results = [each.results() for each in mixtures]
    for name, weight in layer.named_parameters():
        # There were two passes. DDP and FSDP take the ranks' mean, and `replicate` their sum.
        expected = sum(each[name] for each in results) * (2 if "replicate" in way else 1)
        expected = expected.chunk(2)[dist.get_rank()] if way == "fsdp" else expected
        assert relative_error(local(weight.grad), expected) < 1e-5


@on_two_ranks
def test_replicas_are_drawn_alike_and_shards_differently(device):
    replicated, split = (fo.Experts(4, 64, 48, device=device) for _ in range(2))
    torch.manual_seed(dist.get_rank())
    fo.replicate(replicated).reset_parameters()
    torch.manual_seed(0)
    sharded(split, device).reset_parameters()
    assert torch.equal(*of_both_ranks(replicated.down_proj))
    assert not torch.equal(*of_both_ranks(split.down_proj))


@on_two_ranks
def test_replicas_can_be_quantised_and_shards_cannot(device):
    mixture = Mixture.make(SHAPE, device)
    plain, replicated, split = (fo.Experts.from_weights(*mixture[3:5]) for _ in range(3))
    expected = plain.quantize_weight_()(*mixture[:3])
    assert torch.equal(fo.replicate(replicated).quantize_weight_()(*mixture[:3]), expected)
    with pytest.raises(TypeError, match="before fully_shard"):
        sharded(split, device).quantize_weight_()
    with pytest.raises(TypeError, match="full_tensor"):
        fo.Experts.from_weights(*split.parameters())


@on_two_ranks
@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_distributed_checkpoint_loads_into_a_plain_layer(device, is_fp8):
    mixture = Mixture.make(SHAPE, device, torch.float32)
    saved, loaded = fo.Experts.from_weights(*mixture[3:5]), fo.Experts(3, 64, 48, device=device)
    if is_fp8:
        fo.replicate(saved).quantize_weight_()
        loaded.quantize_weight_()
    else:
        sharded(saved, device)
    with shared_folder() as folder:
        dcp.save(saved.state_dict(), checkpoint_id=folder)
        dcp.load(state := loaded.state_dict(), checkpoint_id=folder)
    loaded.load_state_dict(state)
    assert torch.equal(loaded(*mixture[:3]), saved(*mixture[:3]))
