"""The styles for parallelize_module, against the same model unsharded in FP32."""

import contextlib
import copy
import functools
import io
import re
import runpy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from support import ROOT
from support.operations import randn, relative_error, shared_folder
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    PrepareModuleInput,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import fp8overlap as fo
from fp8overlap.integrations.dtensor import ColwiseParallel, RowwiseParallel

EXAMPLES = ROOT / "examples"
WIDTH, HIDDEN, BATCH, SEQUENCE = 64, 256, 2, 16
BF16 = fo.Recipe(None)
#: Relative errors of a gated MLP's gradients. In FP8 each passes up to four rounded operands of
#: about 0.03 (E4M3) and two of about 0.06 (E5M2); a missing or doubled sum gives 0.5 or more.
BF16_ERROR, FP8_ERROR = 0.02, 0.15


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class TanhMLP(GatedMLP):
    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), GatedMLP()

    def forward(self, x):
        return self.mlp(self.norm(x))


def block_plan(recipe):
    return {
        "norm": SequenceParallel(),
        "mlp": ColwiseParallel("gate", "up", input_layouts=Shard(1), recipe=recipe),
        "mlp.down": RowwiseParallel(output_layouts=Shard(1), recipe=recipe),
    }


def line(device):
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


@functools.cache
def grid(device, replicas):
    return init_device_mesh(device.type, (replicas, 2), mesh_dim_names=("dp", "tp"))


def sharded(plain, mesh, plan, dtype=torch.bfloat16):
    model = copy.deepcopy(plain).to(mesh.device_type, dtype)
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def share(tensor, layout, mesh):
    if isinstance(layout, Replicate):
        return tensor
    return tensor.chunk(mesh.size(), layout.dim)[mesh.get_local_rank()]


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def data(seed, width=WIDTH):
    return randn(seed, BATCH, SEQUENCE, width, device="cpu").float()


def gradient_errors(model, plain):
    pairs = zip(model.named_parameters(), plain.parameters(), strict=True)
    return {name: relative_error(whole(p.grad), q.grad) for (name, p), q in pairs}


def assert_matches(model, plain, mesh, layouts, bound, run=None):
    """Compares the output and all gradients. ``layouts`` are the input's and the output's."""
    plain.zero_grad()
    model.zero_grad()
    x = data(1).requires_grad_()
    y = plain(x)
    grad = data(2, y.shape[-1])
    y.backward(grad)
    to = {"device": mesh.device_type, "dtype": torch.bfloat16}
    mine = share(x.detach(), layouts[0], mesh).to(**to).requires_grad_()
    result = (model if run is None else run)(mine)
    result.backward(share(grad, layouts[1], mesh).to(**to))
    errors = gradient_errors(model, plain)
    errors["y"] = relative_error(whole(result), share(y.detach(), layouts[1], mesh))
    errors["x"] = relative_error(whole(mine.grad), share(x.grad, layouts[0], mesh))
    assert all(error <= bound for error in errors.values()), errors
    return errors


def operations(run):
    """The layers' operations that ``run`` makes, as the debugging flag describes them."""
    with contextlib.redirect_stderr(io.StringIO()) as printed, fo.debug_alignment():
        run()
    calls = re.split(r"\] (?=\w+parallel_?linear|mlp|norm\()", printed.getvalue(), flags=re.I)[1:]
    return [each for each in calls if not each.startswith("norm(")]


def kind_of(operation):
    """Says "column", "row" or "mlp", with "+" if it has a norm."""
    return re.match("column|row|mlp", operation.lower())[0] + "+" * ("norm_weight" in operation)


def column_calls(run):
    """How many operations ``run`` makes that start with column layers."""
    return sum(name.startswith(("column_parallel_linear", "mlp")) for name in operations(run))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", [None, "tensor", "delayed", "row", "block"])
def test_a_gated_block_matches_and_gathers_once(device, scaling):
    mesh, plain = line(device), Block()
    model = sharded(plain, mesh, block_plan(fo.Recipe(scaling)))
    assert list(model.state_dict()) == list(plain.state_dict())
    placements = {name: p.placements[0] for name, p in model.mlp.named_parameters()}
    assert placements == {
        "gate.weight": Shard(0), "gate.bias": Shard(0), "up.weight": Shard(0),
        "down.weight": Shard(1), "down.bias": Replicate(),
    }  # fmt: skip
    for _ in range(2):  # Delayed scaling uses its history from the second step on.
        bound = FP8_ERROR if scaling else BF16_ERROR
        errors = assert_matches(model, plain, mesh, (Shard(1), Shard(1)), bound)
        assert (errors["y"] > BF16_ERROR) == bool(scaling)
    x = randn(3, BATCH, SEQUENCE // 2, WIDTH, device=device).requires_grad_()
    forward, backward = operations(lambda: model(x).sum().backward())
    assert (forward[:4], backward[:12]) == ("mlp(", "mlp backward")
    # Layers with hooks are called. The first two still gather once.
    model.mlp.down.register_forward_hook(lambda *_: None)
    assert_matches(model, plain, mesh, (Shard(1), Shard(1)), bound)
    assert (len(operations(lambda: model(x))), column_calls(lambda: model(x))) == (2, 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("outside", [Replicate(), Shard(0), Shard(-2)], ids=repr)
@pytest.mark.parametrize("between", [Shard(-1), Replicate()], ids=repr)
def test_layouts(device, outside, between):
    mesh, plain = line(device), GatedMLP()
    local = outside != Shard(0)  # In one case DTensors pass between the layers.
    column = ColwiseParallel(
        input_layouts=outside, output_layouts=between, use_local_output=local, recipe=BF16
    )
    row = RowwiseParallel(input_layouts=between, output_layouts=outside, recipe=BF16)
    model = sharded(plain, mesh, {"gate": column, "up": column, "down": row})
    assert_matches(model, plain, mesh, (outside, outside), BF16_ERROR)


@pytest.mark.ranks(2)
def test_follows_pytorchs_prepared_input_and_returns_dtensors(device):
    mesh, plain = line(device), GatedMLP()
    plan = {
        "": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "gate": ColwiseParallel(recipe=BF16),
        "up": ColwiseParallel(recipe=BF16),
        "down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False, recipe=BF16),
    }
    model = sharded(plain, mesh, plan)

    def run(x):
        y = model(x)
        assert (y.shape, y.placements) == ((BATCH, SEQUENCE, WIDTH), (Shard(1),))
        return y.to_local()

    assert_matches(model, plain, mesh, (Shard(1), Shard(1)), BF16_ERROR, run)


class ManyLayers(nn.ModuleList):
    def forward(self, x):
        return sum(layer(x) for layer in self)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("count", "method", "scaling", "calls"),
    [(20, "auto", "tensor", 2), (20, "auto", "delayed", 1), (9, "fused", "tensor", 3)],
)
def test_more_siblings_than_one_operation_takes(device, count, method, scaling, calls):
    mesh, plain = line(device), ManyLayers(nn.Linear(WIDTH, HIDDEN) for _ in range(count))
    style = ColwiseParallel(
        *map(str, range(count)), input_layouts=Shard(0), recipe=fo.Recipe(scaling), method=method
    )
    model = sharded(plain, mesh, style)
    assert_matches(model, plain, mesh, (Shard(0), Shard(-1)), FP8_ERROR)
    assert column_calls(lambda: model(randn(3, 1, SEQUENCE, WIDTH, device=device))) == calls


class OtherInput(GatedMLP):
    def forward(self, x):
        return self.down(self.gate(x) * self.up(x.flip(0)))


class ChangedInput(GatedMLP):
    def forward(self, x):
        x = x.clone()
        return self.down(self.gate(x) * self.up(x.neg_()))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["OtherInput", "ChangedInput"])
def test_a_sibling_gets_no_output_of_another_input(device, kind):
    mesh, plain = line(device), globals()[kind]()
    plan = {"": ColwiseParallel("gate", "up", recipe=BF16), "down": RowwiseParallel(recipe=BF16)}
    model, x = sharded(plain, mesh, plan), data(1)
    with torch.no_grad():
        mine = x.to(device, torch.bfloat16)
        assert relative_error(whole(model(mine)), plain(x).double()) <= BF16_ERROR
        model.gate(mine)  # Outside its parent, a layer computes nothing ahead.
        model.up.weight.zero_()
        assert not model.up(mine).any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(device, reentrant):
    mesh, plain, layouts = line(device), Block(), (Shard(1), Shard(1))
    kept, recomputed = (sharded(plain, mesh, block_plan(fo.Recipe("delayed"))) for _ in range(2))
    run = functools.partial(checkpoint, recomputed, use_reentrant=reentrant)
    for _ in range(2):
        errors = assert_matches(kept, plain, mesh, layouts, FP8_ERROR)
        assert assert_matches(recomputed, plain, mesh, layouts, FP8_ERROR, run) == errors


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("checkpointed", "fused"), [(False, True), (True, True), (True, False)])
def test_a_block_compiles_as_one_graph(device, checkpointed, fused):
    mesh, plain = line(device), Block()
    plain.mlp = plain.mlp if fused else TanhMLP()
    model = sharded(plain, mesh, block_plan(BF16))
    wrapped = checkpoint_wrapper(model) if checkpointed else model
    compiled = torch.compile(wrapped, backend="aot_eager", fullgraph=True)
    assert_matches(model, plain, mesh, (Shard(1), Shard(1)), BF16_ERROR, compiled)
    x = randn(3, BATCH, SEQUENCE // 2, WIDTH, device=device).requires_grad_()
    assert column_calls(lambda: compiled(x)) == 1


class Initialised(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.1)
        nn.init.ones_(self.bias)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.ranks(2)
def test_a_subclass_of_linear_is_taken_if_it_keeps_forward(device):
    mesh, plain = line(device), Initialised(WIDTH, HIDDEN)
    layer = copy.deepcopy(sharded(plain, mesh, ColwiseParallel(recipe=BF16)))
    assert isinstance(layer, Initialised)
    assert_matches(layer, plain, mesh, (Replicate(), Shard(-1)), BF16_ERROR)
    with pytest.raises(TypeError, match=r"which integrations\.test_dtensor\.Doubling is not"):
        sharded(Doubling(WIDTH, HIDDEN), mesh, ColwiseParallel())


@pytest.mark.ranks(2)
def test_delayed_scaling_keeps_a_history_until_weights_are_loaded(device):
    plan = ColwiseParallel(recipe=fo.Recipe("delayed"))
    plain, mesh, x = nn.Linear(WIDTH, HIDDEN, bias=False), line(device), data(1)
    layer, expected = sharded(plain, mesh, plan), share(plain(100 * x).detach(), Shard(-1), mesh)
    x = x.to(device, torch.bfloat16)
    layer(x).sum().backward()
    assert relative_error(whole(layer(100 * x)), expected) > 0.5  # Old scales saturate.
    layer.load_state_dict(layer.state_dict())
    assert relative_error(whole(layer(100 * x)), expected) <= FP8_ERROR


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", ["reset", "assign"])
def test_new_weights_clear_the_histories(device, change):
    model = sharded(Block(), line(device), block_plan(fo.Recipe("delayed")))
    model(randn(3, BATCH, SEQUENCE // 2, WIDTH, device=device)).sum().backward()
    histories = model.mlp.up.amax_history, model.mlp.down.amax_history
    assert all(history.any() for history in histories)
    for layer in (model.mlp.up, model.mlp.down):
        if change == "assign":
            layer.weight = nn.Parameter(layer.weight.detach() * 100)
        else:
            with mock.patch.object(nn.Linear, "reset_parameters"):  # DTensor draws only on GPUs.
                layer.reset_parameters()
    assert not (model.mlp.up.amax_history.any() or model.mlp.down.amax_history.any())


@pytest.mark.ranks(2)
def test_a_pickled_layer_runs_only_on_its_own_rank(device):
    layer = sharded(nn.Linear(WIDTH, HIDDEN), line(device), ColwiseParallel())
    x, rank = randn(3, SEQUENCE, WIDTH, device=device), dist.get_rank()
    with shared_folder() as folder:
        torch.save(layer, f"{folder}/{rank}")
        dist.all_reduce(torch.zeros(1))
        own, other = (torch.load(f"{folder}/{r}", weights_only=False) for r in (rank, 1 - rank))
    assert torch.equal(own(x), layer(x))
    with pytest.raises(RuntimeError, match=f"saved as rank {1 - rank} of 2, but this is rank"):
        other(x)


@pytest.mark.ranks(2)
def test_a_model_built_on_meta_is_materialised_after_sharding(device):
    mesh, plain = line(device), Block()
    with torch.device("meta"):
        model = parallelize_module(Block().bfloat16(), mesh, block_plan(fo.Recipe("delayed")))
    model.to_empty(device=device)
    model.load_state_dict(sharded(plain, mesh, block_plan(BF16)).state_dict())
    assert_matches(model, plain, mesh, (Shard(1), Shard(1)), FP8_ERROR)


def train_step(model, optimizer, batches, device, part=lambda x: x):
    """Returns the gradient's norm, which is clipped to 1."""
    optimizer.zero_grad()
    for seed in batches:
        x, grad = (part(data(each)).to(device) for each in (seed, seed + 100))
        model(x).float().backward(grad / len(batches))
    norm = whole(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    optimizer.step()
    return norm.item()


def two_by_two(plain, mesh, recipe):
    model = sharded(plain, mesh["tp"], block_plan(recipe), torch.float32)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (model.mlp, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=policy)
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("scaling", [None, "tensor"])
def test_fsdp_on_two_by_two_follows_the_plain_model(device, scaling):
    mesh, plain = grid(device, 2), Block()
    model = two_by_two(plain, mesh, fo.Recipe(scaling))
    optimizer, reference = (torch.optim.SGD(m.parameters(), lr=2.0) for m in (model, plain))
    part = functools.partial(share, layout=Shard(1), mesh=mesh["tp"])
    for step in range(3):  # The steps are large, so stale weights would show.
        seeds = [2 * step, 2 * step + 1]
        expected = train_step(plain, reference, seeds, "cpu")
        norm = train_step(model, optimizer, [seeds[mesh["dp"].get_local_rank()]], device, part)
        assert expected > 10
        assert norm == pytest.approx(expected, rel=0.03 if scaling else 0.01)
        errors = gradient_errors(model, plain)
        assert all(e <= (FP8_ERROR if scaling else BF16_ERROR) for e in errors.values()), errors
        plain.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})


@pytest.mark.ranks(4)
def test_a_checkpoint_of_four_ranks_loads_on_two_and_into_the_plain_model(device):
    mesh = grid(device, 2)
    pair = mesh["tp"]
    model = two_by_two(Block(), mesh, fo.Recipe("delayed"))
    optimizer = torch.optim.AdamW(model.parameters())
    part = functools.partial(share, layout=Shard(1), mesh=pair)
    train_step(model, optimizer, [mesh["dp"].get_local_rank()], device, part)

    def contents(model, optimizer):
        return {
            name: [
                whole(value) for value in (p, *(v for _, v in sorted(optimizer.state[p].items())))
            ]
            for name, p in model.named_parameters()
        }

    saved = contents(model, optimizer)
    smaller, plain = (
        sharded(Block(), pair, block_plan(fo.Recipe("delayed")), torch.float32),
        Block(),
    )
    resumed = torch.optim.AdamW(smaller.parameters())
    with shared_folder() as folder:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
        weights, moments = get_state_dict(smaller, resumed)
        state = {"model": weights, "optimizer": moments}
        dcp.load(state, checkpoint_id=folder, process_group=pair.get_group())
        set_state_dict(smaller, resumed, model_state_dict=weights, optim_state_dict=moments)
        dcp.load({"model": plain.state_dict()}, checkpoint_id=folder, no_dist=True)
    assert all(len(values) == 4 and values[1].any() for values in saved.values())
    torch.testing.assert_close(contents(smaller, resumed), saved, rtol=0, atol=0)
    weights = {name: values[0] for name, values in saved.items()}
    torch.testing.assert_close(dict(plain.state_dict()), weights, rtol=0, atol=0)

    # Training goes on without FSDP, and clipping sees the whole gradient.
    expected = train_step(plain, torch.optim.AdamW(plain.parameters()), [7], "cpu")
    assert train_step(smaller, resumed, [7], device, part) == pytest.approx(expected, rel=0.03)


@pytest.mark.ranks(4)
def test_siblings_that_fsdp_shards_one_by_one_run_one_by_one(device):
    mesh, plain = grid(device, 2), Block()
    model = sharded(plain, mesh["tp"], block_plan(BF16))
    for module in (model.mlp.gate, model.mlp.up, model):
        fully_shard(module, mesh=mesh["dp"])
    assert_matches(model, plain, mesh["tp"], (Shard(1), Shard(1)), BF16_ERROR)
    with pytest.raises(ValueError, match=r'mesh has 2 dimensions.*mesh\["tp"\]'):
        parallelize_module(nn.Linear(8, 8), mesh, ColwiseParallel())


@pytest.mark.parametrize(
    ("style", "argument", "layout"),
    [
        (ColwiseParallel, "input_layouts", Partial()),
        (ColwiseParallel, "input_layouts", Shard(-1)),
        (ColwiseParallel, "output_layouts", Shard(-2)),
        (RowwiseParallel, "input_layouts", Shard(-2)),
        (RowwiseParallel, "output_layouts", Partial()),
        (RowwiseParallel, "output_layouts", Shard(-1)),
        (RowwiseParallel, "output_layouts", (Shard(1),)),
    ],
)
def test_layouts_that_cannot_be_served_are_refused_at_once(style, argument, layout):
    with pytest.raises(ValueError, match="it must be") as refusal:
        style(**{argument: layout})
    assert f"{style.__name__}: {argument} is {layout!r}" in str(refusal.value)


@pytest.mark.ranks(2)
def test_refusals_name_the_cause(device):
    mesh, x = line(device), randn(1, 2, 4, WIDTH, device=device)
    linear = nn.Linear(WIDTH, WIDTH)
    for plain, plan, error, text in [
        (
            nn.Embedding(8, 8),
            RowwiseParallel(),
            TypeError,
            "is a Embedding; it must be an nn.Linear",
        ),
        (nn.Linear(8, 7), ColwiseParallel(), ValueError, "out_features is 7.* 2 ranks"),
        (nn.Linear(7, 8), RowwiseParallel(), ValueError, "in_features is 7.* 2 ranks"),
        (GatedMLP(), ColwiseParallel("gate", "w3"), ValueError, "no layer 'w3'.*gate, up, down"),
        (GatedMLP(), ColwiseParallel("up", "down"), ValueError, r"in_features \[64, 256\]"),
        (GatedMLP(), {"up": ColwiseParallel(), "u*": RowwiseParallel()}, ValueError, "already"),
    ]:
        with pytest.raises(error, match=text):
            sharded(plain, mesh, plan)
    partial = DTensor.from_local(x, mesh, [Partial()])
    mine = x[:, : 3 - dist.get_rank()]
    uneven = DTensor.from_local(mine, mesh, [Shard(1)], shape=(2, 5, WIDTH), stride=x.stride())
    for style, given, text in [
        (
            ColwiseParallel(input_layouts=Shard(2)),
            x,
            r"input_layouts is Shard\(dim=2\) on a tensor",
        ),
        (ColwiseParallel(output_layouts=Shard(1)), x, r"output_layouts is Shard\(dim=1\)"),
        (RowwiseParallel(output_layouts=Shard(3)), x, r"output_layouts is Shard\(dim=3\)"),
        (ColwiseParallel(), partial, "input_layouts is Partial"),
        (ColwiseParallel(), uneven, r"\[2, 5, 64\] is sharded unevenly"),
    ]:
        with pytest.raises(ValueError, match=text):
            sharded(linear, mesh, style)(given)


@pytest.mark.ranks(2)
def test_the_example_learns_and_resumes():
    main = runpy.run_path(str(EXAMPLES / "dtensor_mlp.py"))["main"]
    with shared_folder() as folder:
        first = main(["--steps", "6", "--checkpoint", folder])
        second = main(["--steps", "1", "--checkpoint", folder])
    assert second[0] < first[-1] < 0.8 * first[0]
