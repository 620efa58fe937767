"""``Experts`` and ``ParallelExperts`` under data parallelism, and in distributed checkpoints."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.experts import Mixture, Shape, Sharded
from support.layers import local, on_ranks
from support.operations import relative_error, shared_folder
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fp8overlap as fo
from fp8overlap.integrations.dtensor import ColwiseParallel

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
        model = DistributedDataParallel(layer)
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


@on_two_ranks
@pytest.mark.parametrize("dtensor", [True, False])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_parallel_experts_load_into_one_process(device, is_fp8, dtensor):
    problem = Sharded.make(Shape(), device, dtype=torch.float32)
    saved, loaded = problem.layer(dtensor=dtensor), fo.Experts(4, 64, 48, device=device)
    expected = fo.Experts.from_weights(*problem.whole[3:5])
    for each in (saved, loaded, expected) if is_fp8 else ():
        each.quantize_weight_()
    with shared_folder() as folder:
        dcp.save(fo.sharded_state_dict(saved), checkpoint_id=folder)
        dcp.load(fo.sharded_state_dict(loaded), checkpoint_id=folder)
    assert torch.equal(loaded(*problem.whole[:3]), expected(*problem.whole[:3]))


class Routed(nn.Module):
    def __init__(self, experts, device):
        super().__init__()
        torch.manual_seed(0)
        self.inner, self.router = (nn.Linear(64, n, device=device) for n in (64, 4))
        self.experts = experts

    def forward(self, x):
        x = self.inner(x)
        weights, ids = self.router(x).softmax(-1).topk(2)
        return self.experts(x, ids, weights)


def routed_pair(device, group=None):
    """Tokens and their gradient, a model for one process, and the same with parallel experts."""
    whole = Mixture.make(Shape(tokens=64), device, torch.float32)
    model = copy.deepcopy(alone := Routed(fo.Experts.from_weights(*whole[3:5]), device))
    model.experts = fo.ParallelExperts.from_weights(*whole[3:5], group=group)
    return whole, alone, model


def make_fsdp_sum(*modules):
    for module in modules:
        module.set_gradient_divide_factor(1)
        module.set_force_sum_reduction_for_comms(True)


@on_ranks(4, batch="blocks-training")
@pytest.mark.parametrize(
    "layout", ["replicate", "fsdp on another axis", "fsdp on the same ranks", "fsdp on both axes"]
)
def test_parallel_experts_have_one_processs_gradients_and_norm(device, layout):
    sizes, num_copies = (2, 2) if "ax" in layout else (1, 4), 1
    mesh = init_device_mesh(device.type, sizes, mesh_dim_names=("dp", "ep"))
    whole, alone, model = routed_pair(device, mesh["ep"])
    x, grad = (each.chunk(4)[dist.get_rank()] for each in (whole.x, whole.grad))
    if layout == "fsdp on the same ranks":
        fully_shard(model.inner, mesh=mesh["ep"])
        fully_shard(model, mesh=mesh["ep"], ignored_params={*model.experts.parameters()})
        for module in (model, model.inner):
            with pytest.raises(ValueError, match=r"divided by 4, but .*gradient_divide_factor\(1"):
                model(x)
            make_fsdp_sum(module)
    elif layout == "fsdp on both axes":
        careless = copy.deepcopy(model)
        fully_shard(careless, mesh=mesh, ignored_params={*careless.experts.parameters()})
        make_fsdp_sum(careless)
        with pytest.raises(ValueError, match=r"ParallelExperts's copies .* fully_shard on it too"):
            careless(x)
        fully_shard(model.experts, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh)
        with pytest.raises(ValueError, match=r"divided by 4, but .* divided by 2"):
            model(x)
        make_fsdp_sum(model, model.experts)
    else:
        fo.replicate(model, mesh["ep"])
    if layout == "fsdp on another axis":
        fully_shard(model, mesh=mesh["dp"])
        num_copies = 2  # FSDP takes their mean.
    model(x).backward(grad * num_copies)
    alone(whole.x).backward(whole.grad)
    norm, expected = (nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, alone))
    grads = [each.grad.full_tensor() for each in model.parameters()]
    assert norm.full_tensor().item() == pytest.approx(expected.item(), rel=2e-3) and expected > 1
    torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()  # Its checks pass too.
    for ours, plain in zip(grads, alone.parameters(), strict=True):
        assert relative_error(ours, plain.grad) < 0.01


@on_two_ranks
@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
@pytest.mark.parametrize("kind", ["mlp", "slices", "styles", "replica", "frozen", "same tokens"])
def test_averages_beside_sums_over_the_same_ranks_are_refused(device, wrapper, kind):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    options = {"dtensor": kind != "slices", "sequence_parallel": kind != "same tokens"}
    part = fo.MLP(32, 64, device=device, **options).requires_grad_(kind != "frozen")
    if kind == "replica":
        part = fo.replicate(nn.Linear(32, 32, device=device))
    elif kind == "styles":
        style = ColwiseParallel(input_layouts=Shard(0))
        part = parallelize_module(nn.Linear(32, 32, device=device), mesh, style)
    model = nn.Sequential(nn.Linear(32, 32, device=device), part)
    ignored = dict(part.named_parameters("1"))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [*ignored])
    refused = pytest.raises(ValueError, match=r"over the ranks \[0, 1\] and divided by 1\. They")
    with contextlib.nullcontext() if kind in ("frozen", "same tokens") else refused:
        if wrapper == "ddp":
            DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=mesh, ignored_params={*ignored.values()})
            model(torch.ones(8, 32, device=device))


@on_two_ranks
@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
def test_an_optimizer_refuses_averages_beside_experts_that_no_wrapper_holds(device, wrapper):
    whole, _, model = routed_pair(device)
    wrap = DistributedDataParallel if wrapper == "ddp" else lambda layer: sharded(layer, device)
    model.inner, model.router = wrap(model.inner), wrap(model.router)
    model(whole.x).sum().backward()
    before = [local(each).clone() for each in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
    for _ in range(2):
        with pytest.raises(ValueError, match="divided by 2, but those of a ParallelExperts"):
            optimizer.step()
    assert all(map(torch.equal, before, map(local, model.parameters())))
    torch.optim.SGD(model.router.parameters(), lr=1.0).step()  # Alone, it could be another model.
    assert not all(map(torch.equal, before, map(local, model.parameters())))
