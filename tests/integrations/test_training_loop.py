"""A model of the layer classes in an ordinary training loop, with PyTorch's own tools."""

import copy
import functools
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support.layers import assert_identical, buffer_on, local, recorded_plans
from support.operations import of_all_ranks, randn, relative_error, shared_folder
from torch import nn
from torch.distributed._composable import replicate as composable_ddp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker

import fp8overlap as fo
from fp8overlap._nn import dtensors, peers
from fp8overlap.integrations.dtensor import ColwiseParallel, RowwiseParallel

on_two_ranks = pytest.mark.ranks(2, batch="checkpoint")
on_four_ranks = pytest.mark.ranks(4, batch="checkpoint")
WIDTH, VOCABULARY, TOKENS = 32, 40, 32
#: 16-bit GEMMs, so that a wrong sum or a wrong slice cannot hide behind FP8's errors.
WIDE, WIDE_ERROR = fo.Recipe(None), 0.02


class PlainMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, 64), nn.Linear(WIDTH, 64)
        self.down = nn.Linear(64, WIDTH)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)

    def forward(self, x):
        inner = self.norm(x)
        return x + self.down(F.silu(self.gate(inner)) * self.up(inner))


class Model(nn.Module):
    """Its head is tied to the embedding, and it has a parameter of its own."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH) / 4)
        self.first, self.second = nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.mlp, self.alone = PlainMlp(), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = self.mlp(x + self.second(F.silu(self.first(x))))
        return self.head(checkpoint(lambda y: self.alone(y) * self.gain, x, use_reentrant=False))


def plain_model(device, seed=0):
    torch.manual_seed(seed)
    return Model().to(device)


def sharded_model(device, group=None, seed=0, recipe=WIDE):
    """Built on the CPU and then moved. Only each group's first rank has the seed's values."""
    is_first = not peers.identify(group).rank
    model = plain_model("cpu", seed if is_first else 100 + dist.get_rank())
    options, mlp = {"group": group, "recipe": recipe}, model.mlp
    model.first = fo.ColumnParallelLinear.from_linear(model.first, **options)
    model.second = fo.RowParallelLinear.from_linear(model.second, **options)
    model.mlp = fo.MLP.from_linears(
        mlp.up, mlp.down, gate=mlp.gate, norm=mlp.norm, residual=True, **options
    )
    model.alone = fo.Linear.from_linear(model.alone, recipe=recipe)
    return fo.replicate(model, group).to(device)


@functools.cache
def group_of(size):
    return None if size == dist.get_world_size() else dist.new_subgroups(size)[0]


@functools.cache
def grid(device):
    return init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))


def beside_fsdp(device, seed=0, group=None):
    model = sharded_model(device, group or grid(device)["tp"], seed)
    for module in (model.mlp, model):
        fully_shard(module, mesh=grid(device)["dp"])
    return model


def full(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().double()


def loss_of(model, step, share, shares, sums):
    """This rank's part of the loss. The parts of ``sums`` ranks add up, and others are averaged."""
    device = next(model.parameters()).device
    tokens = torch.randint(VOCABULARY, (2, TOKENS), generator=torch.Generator().manual_seed(step))
    inputs, targets = tokens.to(device).chunk(shares, 1)[share]
    return F.cross_entropy(model(inputs), targets) / sums


def train(model, optimizer, steps, place=(0, 1, 1), call=None):
    """The gradients' norm in each step, with clipping and loss scaling."""
    scaler, norms = torch.amp.GradScaler(next(model.parameters()).device.type, 256.0), []
    for step in steps:
        scaler.scale(loss_of(call or model, step, *place)).backward()
        scaler.unscale_(optimizer)
        norms.append(full(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return torch.stack(norms)


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, **options)


def place_in(size):
    return dist.get_rank() % size, size, size


def assert_trained_alike(model, norms, steps):
    """Each parameter has moved as the plain model's does, and the replicas are equal."""
    device = norms.device
    start, plain = plain_model(device), plain_model(device)
    expected = train(plain, adamw(plain), range(steps))[-len(norms) :]
    trained = {name: full(each) for name, each in model.named_parameters()}
    replicas = [local(p).clone() for p in model.parameters() if p.placements == (Replicate(),)]
    of_rank_0 = [each.clone() for each in replicas]
    for each in of_rank_0:
        dist.broadcast(each, 0)
    assert_identical(replicas, of_rank_0)
    torch.testing.assert_close(norms, expected, rtol=WIDE_ERROR, atol=0)
    for (name, before), after in zip(start.named_parameters(), plain.parameters(), strict=True):
        error = relative_error(trained[name] - full(before), full(after) - full(before))
        assert error < 2 * WIDE_ERROR, (name, error)


@pytest.mark.ranks(2, 4, batch="checkpoint")
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_it_trains_like_the_plain_model(device, kind):
    model = sharded_model(device)
    norms = train(model, adamw(model, **{kind: True}), range(3), place_in(dist.get_world_size()))
    assert model.mlp.down.weight.placements == (Shard(1),)
    assert model.head.weight is model.embedding.weight
    assert_trained_alike(model, norms, 3)


def resumed(model, optimizer, other, other_optimizer):
    gloo = group_for_checkpoints()
    with shared_folder() as folder:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(copy.deepcopy(state), checkpoint_id=folder, process_group=gloo)
        weights, moments = get_state_dict(other, other_optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder, process_group=gloo)
    set_state_dict(other, other_optimizer, model_state_dict=weights, optim_state_dict=moments)


@functools.cache
def group_for_checkpoints():
    return dist.new_group(backend="gloo")


@on_four_ranks
@pytest.mark.parametrize(
    ("before", "after"),
    [(2, 4), (4, 2), ("fsdp", 4), (2, "fsdp on a process group"), ("compiled", "compiled fsdp")],
)
def test_it_resumes_on_another_number_of_ranks(device, before, after):
    def build(form, seed):
        torch.compiler.reset()
        size = form if isinstance(form, int) else 2
        if "fsdp" in str(form):
            group = group_of(2) if "process group" in form else None
            model, place = beside_fsdp(device, seed, group), (dist.get_rank(), 4, 2)
        else:
            model, place = sharded_model(device, group_of(size), seed), place_in(size)
        if "compiled" in str(form):  # FSDP's hooks cannot be compiled, so it gets the forwards.
            for module in (model.mlp, model.embedding) if "fsdp" in form else (model,):
                module.forward = torch.compile(module.forward, backend="aot_eager", fullgraph=True)
        return model, adamw(model), place

    model, optimizer, place = build(before, 0)
    train(model, optimizer, range(2), place)
    other, other_optimizer, place = build(after, 1)
    resumed(model, optimizer, other, other_optimizer)
    assert_trained_alike(other, train(other, other_optimizer, range(2, 4), place), 4)


@on_two_ranks
@pytest.mark.parametrize("scaling", ["tensor", "delayed"])
def test_the_compiled_model_gives_the_same_gradients(device, scaling):
    model = sharded_model(device, recipe=fo.Recipe(scaling))
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    twin.compile(backend="aot_eager", fullgraph=True)
    for each in (model, twin):
        loss_of(each, 0, *place_in(2)).backward()
    grads = [[local(p.grad) for p in each.parameters()] for each in (model, twin)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-6)


@on_two_ranks
def test_an_overflow_on_one_rank_makes_all_skip_the_step(device):
    model = sharded_model(device)
    before, optimizer = copy.deepcopy(model.state_dict()), adamw(model)
    scaler = torch.amp.GradScaler(device.type, 1024.0)
    scaler.scale(loss_of(model, 0, *place_in(2))).backward()
    local(model.mlp.up.weight.grad)[0, 0] = torch.inf if dist.get_rank() else 1.0
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 512
    assert_identical(model.state_dict(), before)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def styled(device, recipe=WIDE):
    torch.manual_seed(0)
    mlp, mesh = PlainMlp().to(device), DeviceMesh.from_group(dist.group.WORLD, device.type)
    column, row = ColwiseParallel("gate", "up", recipe=recipe), RowwiseParallel(recipe=recipe)
    return parallelize_module(parallelize_module(mlp, mesh, column), mesh, {"down": row})


def planned(device, recipe=WIDE):
    mlp, plan = PlainMlp().to(device), {"gate": "colwise", "up": "colwise", "down": "rowwise"}
    fo.parallelize(mlp, plan=plan, recipe=recipe)
    return mlp


def of_classes(device, recipe=WIDE, **options):
    options |= {"bias": True, "sequence_parallel": False, "recipe": recipe, "device": device}
    return fo.MLP(WIDTH, 64, norm=nn.LayerNorm(WIDTH), **options)


BUILDERS = {
    "classes": of_classes,
    "slices": functools.partial(of_classes, dtensor=False),
    "styles": styled,
    "parallelize": planned,
}
every_interface = pytest.mark.parametrize("interface", BUILDERS)


@on_two_ranks
@every_interface
def test_another_ranks_state_dict_is_refused(device, interface):
    model, files = BUILDERS[interface](device), [None, None]
    dist.all_gather_object(files, through_a_file(model.state_dict()), group_for_checkpoints())
    before, rank = copy.deepcopy(model.state_dict()), dist.get_rank()
    own, other = (torch.load(io.BytesIO(files[r]), weights_only=False) for r in (rank, 1 - rank))
    with pytest.raises(RuntimeError, match=f"slice of rank {1 - rank} of 2, and this is rank"):
        model.load_state_dict(other)
    assert_identical(model.state_dict(), before)
    model.load_state_dict(own)
    assert_identical(model.state_dict(), before)


def after_a_step(model, place):
    train(model, optimizer := adamw(model), range(1), place)
    return optimizer


@on_two_ranks
def test_another_ranks_optimizer_is_refused(device):
    optimizer, files = after_a_step(sharded_model(device), place_in(2)), [None, None]
    dist.all_gather_object(files, through_a_file(optimizer.state_dict()), group_for_checkpoints())
    before, rank = copy.deepcopy(optimizer.state_dict()["state"]), dist.get_rank()
    own, other = (torch.load(io.BytesIO(files[r])) for r in (rank, 1 - rank))
    with pytest.raises(ValueError, match=f"exp_avg: .* slice of rank {1 - rank} of 2, and this is"):
        optimizer.load_state_dict(other)
    assert_identical(optimizer.state_dict()["state"], before)
    optimizer.load_state_dict(own)
    assert_identical(optimizer.state_dict()["state"], before)


@on_two_ranks
@pytest.mark.parametrize("form", ["slices", "whole"])
def test_plain_optimizer_state_is_saved_whole_without_a_step(device, form):
    model, other = sharded_model(device), sharded_model(device, seed=1)
    optimizer, other_optimizer = after_a_step(model, place_in(2)), adamw(other)
    expected = copy.deepcopy(optimizer.state_dict()["state"])
    plain = DTensor.to_local if form == "slices" else DTensor.full_tensor
    optimizer.load_state_dict(tree_map_only(DTensor, plain, optimizer.state_dict()))
    resumed(model, optimizer, other, other_optimizer)
    assert_identical(other_optimizer.state_dict()["state"], expected)


@on_two_ranks
def test_each_ranks_own_file_has_its_amax_histories(device):
    model, other = (of_classes(device, fo.Recipe("delayed")) for _ in range(2))
    model(randn(0, 8, WIDTH, device=device).float()).sum().backward()
    other.load_state_dict(torch.load(io.BytesIO(through_a_file(model.state_dict())), "cpu"))
    assert model.up.amax_history.any()
    assert_identical(dict(other.named_buffers()), dict(model.named_buffers()))
    other.load_state_dict(other.state_dict())  # As after a distributed checkpoint has filled it.
    assert not other.up.amax_history.any()


@on_four_ranks
def test_a_checkpoint_has_the_largest_amaxes_of_all_ranks(device):
    model = sharded_model(device, grid(device)["tp"], recipe=fo.Recipe("delayed"))
    fully_shard(model, mesh=grid(device)["dp"])
    for history in model.buffers():
        history.fill_(dist.get_rank())
    state = fo.sharded_state_dict(model)
    histories = [local(each) for key, each in state.items() if key.endswith("amax_history")]
    assert_identical(histories, [torch.full((3, 16), 3.0, device=device)] * 6)


@on_two_ranks
@pytest.mark.parametrize("form", ["slices", "whole", "dtensors", "replicas"])
def test_values_can_be_assigned_through_data(device, form):
    model, expected = sharded_model(device, seed=1), sharded_model(device).bfloat16()
    convert = {
        "slices": local,
        "whole": DTensor.full_tensor,
        "dtensors": torch.clone,
        "replicas": lambda values: values.redistribute(placements=[Replicate()]),
    }[form]
    for parameter, values in zip(model.parameters(), expected.parameters(), strict=True):
        parameter.data = convert(values.detach())
    assert_identical(*(loss_of(each, 0, *place_in(2)) for each in (model, expected)))
    assert_identical(model.state_dict(), expected.state_dict())
    with pytest.raises(ValueError, match=r"full shape \[64, 32\], but each rank holds only"):
        model.first.weight = plain_model(device).first.weight


@on_two_ranks
@pytest.mark.parametrize("interface", ["classes", "parallelize"])
def test_fully_shard_over_the_layers_own_ranks_is_refused(device, interface):
    model, mesh = BUILDERS[interface](device), DeviceMesh.from_group(dist.group.WORLD, device.type)
    with pytest.raises(ValueError, match=r"tensor-parallel over the ranks \[0, 1\], so its mesh"):
        fully_shard(model, mesh=mesh)


@on_two_ranks
def test_fully_shard_over_the_layers_own_mesh_is_refused(device):
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("ep",))
    with pytest.raises(ValueError, match="Or pass those parameters as ignored_params"):
        fully_shard(fo.ParallelExperts(2, WIDTH, WIDTH, group=mesh, device=device), mesh=mesh)


@on_two_ranks
@pytest.mark.parametrize("mistake", ["never", "too late", "a new head"])
def test_an_optimizer_refuses_parameters_that_replicate_has_missed(device, mistake):
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), fo.MLP(WIDTH, 64)).to(device)
    if mistake == "a new head":
        fo.replicate(model).append(nn.Linear(WIDTH, VOCABULARY, device=device))
    optimizer, text = (
        adamw(model),
        r"is plain and others are on the ranks \[0, 1\], so nothing keeps",
    )
    if mistake == "too late":
        text = "Build the optimiser after replicate"
        fo.replicate(model)
    model(torch.arange(8, device=device)).sum().backward()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=text):
        optimizer.step()
    assert_identical(model.state_dict(), before)
    torch.optim.AdamW([{"params": each.parameters()} for each in model]).step()
    assert not torch.equal(local(model[0].weight), local(before["0.weight"]))


@on_two_ranks
def test_a_model_that_shares_a_replaced_parameter_still_trains(device):
    plain, other = (nn.Linear(8, 8, False, device=device) for _ in range(2))
    other.weight = plain.weight
    fo.replicate(other)
    before = plain.weight.clone()
    plain(torch.ones(8, device=device)).sum().backward()
    torch.optim.SGD(plain.parameters(), lr=1.0).step()
    assert_identical(plain.weight, before - 1)


@on_four_ranks
@pytest.mark.parametrize("mistake", ["fsdp alone", "fsdp on a part", "too few replicas"])
def test_an_optimizer_refuses_parameters_on_fewer_ranks_than_the_rest(device, mistake):
    tp, dp = grid(device)["tp"], grid(device)["dp"]
    mlp = fo.MLP(WIDTH, 64, group=None if mistake == "too few replicas" else tp)
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), mlp).to(device)
    if mistake != "fsdp alone":
        fo.replicate(model, tp)
    if mistake != "too few replicas":
        fully_shard(model if mistake == "fsdp alone" else mlp, mesh=dp)
    with pytest.raises(
        ValueError, match=r"\[40, 32\] is on the ranks .* on the ranks \[0, 1, 2, 3"
    ):
        adamw(model).step()


@on_two_ranks
def test_without_sequence_parallelism_gradients_need_no_sum(device):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, device=device), of_classes(device))
    model[0].bias.skips_weight_decay = True
    twin, unreplicated = copy.deepcopy(model), copy.deepcopy(model)
    for each in (fo.replicate(model, sum_grads=False), fo.replicate(twin), unreplicated):
        each(randn(0, 8, WIDTH, device=device).float()).sum().backward()
        torch.optim.SGD(each.parameters(), lr=1.0, foreach=False).step()
    assert_identical(unreplicated[0].bias, local(model[0].bias))
    assert_identical(2 * local(model[0].bias.grad), local(twin[0].bias.grad))
    assert model[0].bias.skips_weight_decay


@on_two_ranks
def test_a_weight_that_fsdp_has_sharded_is_not_quantised(device):
    layer = fo.Linear(WIDTH, WIDTH, device=device)
    fully_shard(layer, mesh=DeviceMesh.from_group(dist.group.WORLD, device.type))
    for change_state in (layer.reshard, layer.unshard):
        change_state()
        with pytest.raises(TypeError, match="Quantise it before fully_shard"):
            layer.quantize_weight_()
    assert layer.weight.dtype == torch.float32 and layer.weight_scale is None


@on_two_ranks
def test_a_function_on_one_rank_does_not_train_a_replica(device):
    options = {"recipe": WIDE, "device": device}
    layer = fo.replicate(fo.Linear(WIDTH, WIDTH, **options))
    mixture = fo.replicate(fo.Experts(2, WIDTH, WIDTH, **options))
    x, alone = randn(0, 8, WIDTH, device=device).float(), {"group": group_of(1), "recipe": WIDE}
    routing = torch.zeros(8, 1, dtype=torch.long, device=device), torch.ones(8, 1, device=device)
    for call in (
        lambda: fo.column_parallel_linear(x, layer.weight, **alone),
        lambda: fo.row_parallel_linear(x, layer.weight.to_local(), layer.bias, **alone),
        lambda: fo.mlp(x, layer.weight, layer.weight, **alone),
        lambda: fo.experts(x, *routing, mixture.gate_up_proj, mixture.down_proj),
        lambda: fo.grouped_linear(x, mixture.down_proj, x.new_tensor([4, 8]).int()),
    ):
        with pytest.raises(ValueError, match="replicated on 2 ranks, but this call runs on one"):
            call()
    with torch.no_grad():
        assert_identical(fo.column_parallel_linear(x, layer.weight, layer.bias, **alone), layer(x))


@on_two_ranks
def test_fully_shard_takes_plain_slices_only_on_other_ranks(device):
    own, other = (DeviceMesh.from_group(g, device.type) for g in (dist.group.WORLD, group_of(1)))
    with pytest.raises(ValueError, match=r"a different slice on each of the ranks \[0, 1\]"):
        fully_shard(of_classes(device, dtensor=False), mesh=own)
    model, x = of_classes(device, dtensor=False), randn(0, 8, WIDTH, device=device).float()
    expected = model(x)
    assert_identical(fully_shard(model, mesh=other)(x), expected)


@on_two_ranks
def test_global_hooks_reach_the_parts_of_an_mlp_unless_they_are_pytorchs(device):
    mlp, plain = sharded_model(device).mlp, plain_model(device).mlp
    x, parts = randn(0, 8, WIDTH, device=device).float(), (mlp.norm, mlp.up, plain.norm, plain.up)
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, output: 2 * output if module in parts else None
    ):
        assert relative_error(mlp(x), plain(x).double()) < WIDE_ERROR
    with ModuleTracker(), mock.patch.object(fo.MLP, "_one_by_one") as one_by_one:
        observed = mlp(x)
    one_by_one.assert_not_called()
    assert_identical(observed, mlp(x))


@on_two_ranks
def test_replicate_gives_buffers_rank_0s_values(device):
    def buffers(seed):
        values = randn(seed, 4, 4, device=device)
        return {
            "dense": values.clone(),
            "strided": values.t(),
            "mask": values > 0,
            "expanded": values[0].clone().expand(4, 4),
            "count": torch.tensor(seed, device=device),
        }

    holder, layer = nn.Module(), of_classes(device, fo.Recipe("delayed")).up
    for name, values in buffers(dist.get_rank()).items():
        holder.register_buffer(name, values)
    layer.amax_history.fill_(dist.get_rank())
    fo.replicate(nn.Sequential(holder, layer))
    assert_identical(dict(holder.named_buffers()), buffers(0))
    assert layer.amax_history.eq(dist.get_rank()).all()


@on_two_ranks
@pytest.mark.parametrize("name", ["normal_", "xavier_uniform_", "kaiming_normal_", "trunc_normal_"])
def test_nn_init_draws_each_slice_apart_and_replicas_alike(device, name):
    torch.manual_seed(0)
    for kind, dim in [(fo.ColumnParallelLinear, 0), (fo.RowParallelLinear, 1)]:
        layer, plain = kind(128, 128, device=device), torch.empty(128, 128)
        for _ in range(5):
            getattr(nn.init, name)(layer.weight)
        nn.init.normal_(layer.bias)
        getattr(nn.init, name)(plain, generator=torch.Generator())
        drawn = layer.weight.full_tensor().detach()
        assert torch.corrcoef(torch.stack(drawn.chunk(2, dim)).flatten(1))[0, 1].abs() < 0.1
        assert abs(drawn.std().item() / plain.std().item() - 1) < 0.05
    assert torch.equal(*of_all_ranks(layer.bias.to_local().detach()))


@on_two_ranks
@pytest.mark.cpu
@pytest.mark.parametrize("name", ["normal_", "xavier_uniform_", "orthogonal_", "trunc_normal_"])
def test_nn_init_gives_replicas_rank_0s_values_whatever_the_seeds(name):
    layer, plain = fo.replicate(nn.Linear(8, 8)), torch.empty(8, 8)
    for weight, seed in [(layer.weight, dist.get_rank()), (plain, 0)]:
        torch.manual_seed(seed)
        getattr(nn.init, name)(weight)
    assert_identical(local(layer.weight), plain)


@on_two_ranks
def test_a_replicated_layers_weight_is_cached_until_it_changes(device):
    layer, casts = fo.replicate(fo.Linear(WIDTH, WIDTH, False, device=device)), []
    x = randn(0, 8, WIDTH, device=device).float()
    with fo.cache_weights():
        for step in range(3):
            with recorded_plans() as plans:
                y = layer(x)
            casts.append(sum(plan.name == "cache_weights" for plan in plans))
            if step == 1:
                nn.init.zeros_(layer.weight)
    assert casts == [1, 0, 1] and not y.any()


@on_two_ranks
@pytest.mark.parametrize("assign", [False, True])
def test_a_plain_models_state_dict_loads(device, assign):
    model, expected = sharded_model(device, seed=1), sharded_model(device)
    if assign:
        model.to("meta")
    model.load_state_dict(plain_model(device).state_dict(), assign=assign)
    assert_identical(model.state_dict(), expected.state_dict())
    assert_identical(*(loss_of(each, 0, *place_in(2)) for each in (model, expected)))


@on_two_ranks
@every_interface
def test_ddp_over_the_layers_own_ranks_is_refused(device, interface):
    model = BUILDERS[interface](device)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"gate.weight is sharded over the ranks \[0, 1\]"):
        DistributedDataParallel(model)
    assert_identical(model.state_dict(), before)


@on_two_ranks
def test_ddp_is_refused_over_replicas_and_in_its_composable_form(device):
    with pytest.raises(TypeError, match=r"leave out fp8overlap\.replicate"):
        DistributedDataParallel(fo.replicate(nn.Linear(8, 8, device=device)))
    model = composable_ddp(fo.ColumnParallelLinear(WIDTH, WIDTH, device=device))
    with pytest.raises(ValueError, match="DDP would overwrite their slices"):
        model(randn(0, 8, WIDTH, device=device).float())


@on_four_ranks
def test_ddp_on_a_mesh_is_refused_over_dtensors(device):
    tp, dp = grid(device)["tp"], grid(device)["dp"]
    for model in (of_classes(device, group=tp), fo.replicate(nn.Linear(8, 8, device=device), tp)):
        with pytest.raises(TypeError, match="is a DTensor, which DDP cannot average"):
            DistributedDataParallel(model, device_mesh=dp)


@on_four_ranks
def test_ddp_over_other_ranks_takes_plain_slices(device):
    tp, dp = grid(device)["tp"], grid(device)["dp"].get_group()
    with pytest.raises(
        TypeError, match=r"Use fully_shard .* or build the layers with dtensor=False"
    ):
        DistributedDataParallel(of_classes(device, group=tp), process_group=dp)
    model = DistributedDataParallel(of_classes(device, group=tp, dtensor=False), process_group=dp)
    model(randn(dp.rank(), 8, WIDTH, device=device).float()).sum().backward()
    largest = model.module.up.weight.grad.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX, dp)
    assert_identical(model.module.up.weight.grad, largest)


@on_two_ranks
@every_interface
@pytest.mark.parametrize("scaling", ["tensor", "delayed"])
def test_main_gradients_and_cached_weights(device, interface, scaling):
    model, x = BUILDERS[interface](device, fo.Recipe(scaling)), randn(0, 8, WIDTH, device=device)
    twin, layers = copy.deepcopy(model), (model.gate, model.up, model.down)
    model.gate.weight.main_grad = torch.zeros_like(model.gate.weight)
    model.down.weight.main_grad = torch.zeros_like(local(model.down.weight))
    casts = []
    with fo.cache_weights():
        for _ in range(2):
            with recorded_plans() as plans:
                model(x.float()).sum().backward()
            casts.append(sum(plan.name == "cache_weights" for plan in plans))
    twin(x.float()).sum().backward()
    assert model.gate.weight.grad is None and model.down.weight.grad is None
    for layer, other in zip(layers, (twin.gate, twin.up, twin.down), strict=True):
        grad = getattr(layer.weight, "main_grad", layer.weight.grad)
        assert relative_error(local(grad), 2 * local(other.weight.grad).double()) < WIDE_ERROR
    assert casts[0] > 0 and casts[1] == 0


@on_two_ranks
@pytest.mark.parametrize("interface", ["classes", "parallelize"])
def test_a_checkpoint_is_not_cast_between_fp8_and_16_bits(device, interface):
    model, same, wide = (BUILDERS[interface](device, fo.Recipe()) for _ in range(3))
    for layer in (each for mlp in (model, same) for each in (mlp.gate, mlp.up, mlp.down)):
        layer.quantize_weight_()
    before, gloo = copy.deepcopy(wide.state_dict()), group_for_checkpoints()
    with shared_folder() as folder:
        dcp.save(model.state_dict(), checkpoint_id=folder, process_group=gloo)
        dcp.load(same.state_dict(), checkpoint_id=folder, process_group=gloo)
        with pytest.raises(dcp.CheckpointException, match="float8_e4m3fn with scales in the"):
            dcp.load(wide.state_dict(), checkpoint_id=folder, process_group=gloo)
    with shared_folder() as folder:
        dcp.save(before, checkpoint_id=folder, process_group=gloo)
        lenient = {
            "planner": dcp.DefaultLoadPlanner(allow_partial_load=True),
            "process_group": gloo,
        }
        with pytest.raises(dcp.CheckpointException, match="float32 without scales in the"):
            dcp.load(same.state_dict(), checkpoint_id=folder, **lenient)
    x = randn(0, 8, WIDTH, device=device).float()
    assert_identical(same(x), model(x))
    assert_identical(wide.state_dict(), before)


@on_four_ranks
def test_scales_that_belong_to_slices_are_not_resharded(device):
    """On 2 ranks and on 4, the slices of 384 rows have four scale blocks in all."""
    options = {"recipe": fo.Recipe("block"), "device": device}
    two, four = (
        fo.ColumnParallelLinear(16, 384, False, group=group_of(size), **options).quantize_weight_()
        for size in (2, 4)
    )
    gloo = group_for_checkpoints()
    with shared_folder() as folder:
        dcp.save(two.state_dict(), checkpoint_id=folder, process_group=gloo)
        with pytest.raises(dcp.CheckpointException, match=r"Size mismatch.*weight_scale"):
            dcp.load(four.state_dict(), checkpoint_id=folder, process_group=gloo)


@on_two_ranks
@pytest.mark.parametrize("group", ["world", "buffer", "gpus only"])
@pytest.mark.parametrize("dtensor", [True, False])
def test_converted_layers_are_rank_0s(device, group, dtensor):
    def build(seed):
        torch.manual_seed(seed)
        mlp, scale = PlainMlp(), 1 + seed
        options = {"group": buffer_on(device) if group == "buffer" else None, "dtensor": dtensor}
        fp8 = fo.quantize(mlp.down.weight.detach())
        return nn.Sequential(
            fo.MLP.from_linears(mlp.up, mlp.down, gate=mlp.gate, norm=mlp.norm, **options),
            fo.RowParallelLinear.from_quantized(fp8, mlp.down.bias, input_scale=scale, **options),
            fo.ColumnParallelLinear(WIDTH, 64, norm=mlp.norm, **options).norm,
        ).state_dict()

    config = "cuda:nccl" if group == "gpus only" else dist.get_backend_config()
    with mock.patch.object(dist, "get_backend_config", return_value=config):
        results = [build(dist.get_rank()), build(0)]
    assert_identical(*({key: local(t).float() for key, t in each.items()} for each in results))


@on_two_ranks
def test_a_layer_from_before_init_process_group_is_refused(device):
    with mock.patch.object(dist, "is_initialized", return_value=False):
        early = fo.RowParallelLinear(WIDTH, WIDTH, device=device), fo.MLP(WIDTH, 64, device=device)
        whole = fo.Linear(WIDTH, WIDTH, device=device)
    x = randn(0, 8, WIDTH, device=device)
    for layer in (*early, copy.deepcopy(early[0])):
        with pytest.raises(RuntimeError, match="built before init_process_group"):
            layer(x)
    assert whole(x).shape == x.shape


@on_two_ranks
@pytest.mark.parametrize("name", ["mlp.norm", "mlp.gate", "mlp.up", "mlp.down"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_hooks_on_the_parts_of_an_mlp_run(device, name, kind):
    hooks = {
        "forward": lambda module, inputs, output: 2 * output,
        "forward_pre": lambda module, inputs: (2 * inputs[0], *inputs[1:]),
        "full_backward": lambda module, grads, _: (2 * grads[0], *grads[1:]),
    }
    model, plain = sharded_model(device), plain_model(device)
    for each, place in ((model, place_in(2)), (plain, (0, 1, 1))):
        getattr(each.get_submodule(name), f"register_{kind}_hook")(hooks[kind])
        loss_of(each, 0, *place).backward()
    grads = {key: full(each.grad) for key, each in model.named_parameters()}
    for key, each in plain.named_parameters():
        assert relative_error(grads[key], full(each.grad)) < WIDE_ERROR, key


@on_two_ranks
def test_a_hooked_norm_whose_gradient_nobody_sums_is_refused(device):
    mlp = fo.MLP(WIDTH, 64, norm=nn.RMSNorm(WIDTH), device=device, dtensor=False)
    mlp.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(TypeError, match="would get the gradient of this rank's tokens only"):
        mlp(randn(0, 8, WIDTH, device=device).float())


class Functional(nn.Module):
    """It hands replicated parameters to a function, which sums their gradients itself."""

    def __init__(self):
        super().__init__()
        self.mlp = fo.MLP(WIDTH, 64, gated=False, recipe=WIDE)
        self.norm, self.bias = nn.RMSNorm(WIDTH), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        weights = self.mlp.up.weight, self.mlp.down.weight
        return fo.mlp(x, *weights, down_bias=self.bias, norm=self.norm, recipe=WIDE)


@on_two_ranks
@pytest.mark.parametrize("compiles", [False, True])
def test_what_a_function_sums_is_not_summed_again(device, compiles):
    model, x = Functional().to(device), randn(dist.get_rank(), 8, WIDTH, device=device).float()
    twin = fo.replicate(copy.deepcopy(model))
    if compiles:
        torch.compiler.reset()
        twin.compile(backend="aot_eager", fullgraph=True)
    for each in (model, twin):
        each(x).sum().backward()
    assert_identical(
        [twin.bias.grad, twin.norm.weight.grad], [model.bias.grad, model.norm.weight.grad]
    )


@on_two_ranks
def test_replicas_survive_pickles_copies_and_the_meta_device(device):
    model = sharded_model(device)
    loss_of(model, 0, *place_in(2)).backward()
    copies = copy.deepcopy(model), torch.load(io.BytesIO(through_a_file(model)), weights_only=False)
    losses = [loss_of(each, 0, *place_in(2)) for each in (model, *copies)]
    torch.manual_seed(dist.get_rank())
    late = fo.replicate(
        nn.Sequential(nn.Linear(8, 8, device="meta"), fo.Linear(8, 8, device="meta"))
    )
    for layer in late.to_empty(device=device):
        layer.reset_parameters()
    drawn = torch.cat([local(each).flatten() for each in late.parameters()])
    dist.broadcast(of_rank_0 := drawn.clone(), 0)
    assert_identical(drawn, of_rank_0)
    assert_identical(losses, losses[:1] * 3)


@on_two_ranks
def test_replicate_without_sums_and_in_two_steps(device):
    model = plain_model(device)
    fo.replicate(model.embedding, sum_grads=False)
    fo.replicate(model, sum_grads=False)
    plain = plain_model(device)
    for each in (model, plain):
        loss_of(each, 0, 0, 1, 1).backward()
    assert model.head.weight is model.embedding.weight
    assert_identical(*([p.grad for p in each.parameters()] for each in (model, plain)))
    with pytest.raises(ValueError, match="replicate: gate was built with dtensor=False"):
        fo.replicate(fo.MLP(WIDTH, 64, dtensor=False))
    with pytest.raises(ValueError, match="replicate: Embedding has a max_norm"):
        fo.replicate(nn.Embedding(VOCABULARY, WIDTH, max_norm=1.0))


@on_two_ranks
@pytest.mark.parametrize("container", [list, tuple, set, dict])
def test_a_parameter_in_a_plain_container_is_refused(device, container):
    model = plain_model(device)
    model.mlp.gains = container([("gain", model.gain)] if container is dict else [model.gain])
    with pytest.raises(ValueError, match=r"replicate: mlp\.gains holds the parameter gain in a"):
        fo.replicate(model)
    assert not any(isinstance(each, DTensor) for each in model.parameters())
    model.mlp.gains = nn.ParameterList([model.gain])
    assert fo.replicate(model).mlp.gains[0] is model.gain


@on_two_ranks
@pytest.mark.parametrize("first_step", ["none", "replicate", "mlp"])
def test_a_nested_or_already_replaced_parameter_is_refused(device, first_step):
    model = plain_model(device)
    norm = model.mlp.norm
    model.pairs = [{"norm": (norm.weight, norm.bias)}]
    model.pairs.insert(0, model.pairs)
    if first_step == "replicate":
        fo.replicate(norm, sum_grads=False)
    elif first_step == "mlp":
        model.mlp = fo.MLP(WIDTH, 64, norm=norm, device=device)
    with pytest.raises(ValueError, match=r"Model\.pairs holds the parameter mlp\.norm\.weight"):
        fo.replicate(model)


@on_two_ranks
def test_a_replicated_lstm_trains_like_the_plain_one(device):
    torch.manual_seed(0)
    plain, x = nn.LSTM(8, 8).to(device), torch.randn(5, 4, 8, device=device)
    model = fo.replicate(copy.deepcopy(plain))
    for each, batch in ((plain, x), (model, x.chunk(2, 1)[dist.get_rank()])):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        for _ in range(3):
            each(batch)[0].square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert relative_error(full(found), full(expected)) < 0.002


@on_two_ranks
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("affine", [True, False])
def test_statistics_of_one_ranks_tokens_are_refused(device, norm, affine):
    plain = nn.Sequential(norm(8, affine=affine, track_running_stats=True)).to(device)
    x = randn(0, 4, 8, 6, device=device, dtype=torch.float32)
    model = fo.replicate(copy.deepcopy(plain).eval())
    assert_identical(model(x), copy.deepcopy(plain).eval()(x))
    with pytest.raises(RuntimeError, match=f"a {norm.__name__} would take its statistics"):
        model.train()(x)
    assert not model[0].running_mean.any()
    model = copy.deepcopy(plain)
    fo.replicate(model[0], sum_grads=False)
    assert_identical(fo.replicate(model)(x), plain(x))


@pytest.mark.gpu
@on_two_ranks
def test_a_replicated_sync_batch_norm_is_the_plain_norm(device):
    torch.manual_seed(0)
    plain, (x, grad) = nn.BatchNorm1d(8).to(device), torch.randn(2, 6, 8, device=device)
    model = fo.replicate(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    plain(x).backward(grad)
    model(x.chunk(2)[dist.get_rank()]).backward(grad.chunk(2)[dist.get_rank()])
    assert relative_error(model.running_var, plain.running_var) < 1e-5
    assert relative_error(full(model.weight.grad), full(plain.weight.grad)) < 1e-5


@on_four_ranks
def test_replicate_takes_the_layers_mesh_and_refuses_other_ranks(device):
    tp, dp = grid(device)["tp"], grid(device)["dp"]
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), fo.MLP(WIDTH, 64, group=tp)).to(device)
    with pytest.raises(ValueError, match=r"ranks \[0, 1, 2, 3\], but 1.down.weight is a DTensor"):
        fo.replicate(model)
    with pytest.raises(ValueError, match="call it before fully_shard"):
        fo.replicate(fully_shard(plain_model(device), mesh=dp), tp)
    fo.replicate(model, tp.get_group())
    assert {each.device_mesh for each in model.parameters()} == {tp}


@on_two_ranks
def test_the_mesh_follows_the_parameters(device):
    """A mesh of the other type of device stands for the one that the layers are moved from."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda", mesh_dim_names=("tp",))
    mlp = fo.MLP(WIDTH, 64, norm=nn.RMSNorm(WIDTH), group=mesh, device="meta")
    assert mlp.up.weight.device_mesh == mesh
    meshes = {each.device_mesh for each in mlp.to_empty(device="cpu").parameters()}
    assert [(each.device_type, each.mesh_dim_names) for each in meshes] == [("cpu", ("tp",))]
    assert all(each.device_mesh.device_type == device.type for each in mlp.to(device).parameters())


@on_two_ranks
def test_a_misplaced_or_changed_dtensor_is_refused(device):
    x, layer = randn(0, 8, WIDTH, device=device), fo.RowParallelLinear(64, WIDTH, device=device)
    y = layer(x.requires_grad_())
    with torch.no_grad():
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    with pytest.raises(ValueError, match=r"Shard\(dim=1\).*must be Shard\(0\) on the layer's 2"):
        fo.column_parallel_linear(x, layer.weight, sequence_parallel=False)


@pytest.mark.cpu
def test_no_rank_allocates_on_a_gpu_that_it_has_not_selected(monkeypatch):
    mesh = mock.Mock(device_type="cuda", **{"get_group.return_value.bound_device_id": None})
    on_gpu_1 = mock.Mock(is_cuda=True, device=torch.device("cuda", 1))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert dtensors.device_for(mesh, [torch.ones(1), on_gpu_1]) == torch.device("cuda", 1)
    with pytest.raises(RuntimeError, match=r"selected no GPU.*set_device"):
        dtensors.device_for(mesh, [torch.ones(1)])
