"""``cache_weights``: each weight is quantised once, and no result changes."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from support.blocks import BlockProblem
from support.layers import (
    Problem,
    assert_identical,
    on_ranks,
    recorded_plans,
    shard,
    steps_of,
    three_steps,
)
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import fp8overlap as fo
from fp8overlap._nn import weight_cache
from fp8overlap._schedule import steps
from fp8overlap._schedule.sources import matrix_of

from .test_compile import compiled
from .test_mlp_training import new_block, new_layer

on_two_ranks = on_ranks(2, batch="blocks-training")
measuring_scalings = pytest.mark.parametrize("scaling", ["tensor", "row", "block"])


def weight_casts(plans):
    """How many of the plans cast a weight."""

    def sources(plan):
        yield from (step.source for step in steps_of(plan, steps.SmallCast))
        yield from (matrix_of(step.source) for step in steps_of(plan, steps.RowCast))
        yield from (matrix_of(j.source) for step in steps_of(plan, steps.Cast) for j in step.jobs)

    return sum(any("weight" in view.region for view in sources(plan)) for plan in plans)


@on_two_ranks
@pytest.mark.parametrize("scaling", ["tensor", "delayed", "row", "block", None])
def test_an_mlp_gives_the_same_bits_and_casts_each_layer_once(device, scaling):
    model = new_block(device, fo.Recipe(scaling))
    twin = copy.deepcopy(model)
    with fo.cache_weights(), recorded_plans() as plans:
        cached = three_steps(twin, device)
    assert_identical(cached, three_steps(model, device))
    assert weight_casts(plans) == (2 if scaling else 0)
    assert not weight_cache._entries


@on_two_ranks
@measuring_scalings
@pytest.mark.parametrize(("kind", "widths"), [("column", (128, 47, 16)), ("row", (131,))])
def test_the_functions_of_any_width(device, scaling, kind, widths):
    problem = Problem(device, kind, depth=67, widths=widths)
    model = problem.function(fo.Recipe(scaling))
    with fo.cache_weights(), recorded_plans() as plans:
        results = [problem.run(model) for _ in range(2)]
    assert_identical(results, [problem.run(model)] * 2)
    assert weight_casts(plans) == 1


@measuring_scalings
def test_packed_and_computed_weights(device, scaling):
    problem = BlockProblem(device, ffn=139, bias=False)
    block = problem.fused(fo.Recipe(scaling))
    block.packed = nn.Parameter(torch.cat([block.gate.weight, block.up.weight]))

    def call(x):
        return fo.mlp(x, block.packed, 2 * block.down.weight, packed=True, recipe=block.recipe)

    with fo.cache_weights():
        results = [problem.run(block, call) for _ in range(2)]
        assert len(weight_cache._entries) == 1
    assert_identical(results, [problem.run(block, call)] * 2)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("inside", ["both", "forward", "backward"])
def test_checkpointing_with_either_pass_in_the_block(device, reentrant, inside):
    model, x = new_block(device, fo.Recipe()), shard(0, device).requires_grad_()
    call, leaves = (
        functools.partial(checkpoint, model, use_reentrant=reentrant),
        [*model.parameters(), x],
    )
    expected = torch.autograd.grad(model(x).sum(), leaves)
    y = call(x).sum() if inside == "backward" else None
    with fo.cache_weights():
        y = call(x).sum() if y is None else y
        if inside != "forward":
            y.backward()
    if inside == "forward":
        y.backward()
    assert_identical(tuple(each.grad for each in leaves), expected)


def test_changes_that_can_be_seen_are_heeded(device):
    layer, x = new_layer(device, fo.Recipe()), shard(0, device)
    changes = [
        lambda: layer.weight.detach().mul_(2),
        lambda: setattr(layer, "weight", nn.Parameter(-layer.weight.detach())),
        lambda: setattr(layer, "recipe", fo.Recipe("row")),
        lambda: setattr(layer.weight, "data", 3 * layer.weight.data),
        lambda: torch.utils.swap_tensors(layer.weight, nn.Parameter(layer.weight.detach() + 1)),
        lambda: layer.to(torch.float8_e5m2).float(),
    ]
    with fo.cache_weights():
        with fo.cache_weights():
            layer(x)
        assert weight_cache._entries
        for change in changes:
            change()
            assert_identical(layer(x), copy.deepcopy(layer)(x))
        changes = change = layer = None
        gc.collect()
        assert not weight_cache._entries


def test_an_entry_from_inference_mode_serves_training(device):
    layer, x = new_layer(device, fo.Recipe()), shard(0, device).requires_grad_()
    expected = torch.autograd.grad(layer(x).sum(), [x, layer.weight])
    with fo.cache_weights():
        with torch.inference_mode():
            layer(x)
        assert_identical(torch.autograd.grad(layer(x).sum(), [x, layer.weight]), expected)


@on_two_ranks
@pytest.mark.parametrize("around", ["micro-batches", "everything"])
def test_fsdp2(device, around):
    """It gathers each step's weights into the same tensors, and leaves their versions alone."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]

    def train(cached):
        torch.manual_seed(0)
        blocks = [new_block(device, fo.Recipe(), group=alone) for _ in range(2)]
        model = fully_shard(nn.Sequential(*(fully_shard(b, mesh=mesh) for b in blocks)), mesh=mesh)
        optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.1), []
        with fo.cache_weights() if cached == "everything" else torch.enable_grad():
            for _ in range(2):
                with fo.cache_weights() if cached else torch.enable_grad():
                    for batch in range(2):
                        outputs.append(model(shard(batch, device)))
                        outputs[-1].float().square().mean().backward()
                optimizer.step()
        return outputs, [each.to_local() for each in model.parameters()]

    with recorded_plans() as plans:
        results = train(around)
    assert_identical(results, train(None))
    assert not torch.equal(results[0][0], results[0][2])
    assert weight_casts(plans) == 2 * 2 * 2  # Steps, blocks, and layers of each.


def test_compiled_code_outlives_the_block(device):
    layer, x = new_layer(device, fo.Recipe()), shard(0, device)
    call = compiled(layer)
    with fo.cache_weights():
        layer(x), call(x)
    layer.weight.data.mul_(2)
    assert_identical(call(x), layer(x))


@pytest.mark.gpu
def test_a_cuda_graph_outlives_the_block(device):
    layer, x = new_layer(device, fo.Recipe()), shard(0, device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    layer(x)
    torch.cuda.synchronize()
    with fo.cache_weights():
        with torch.cuda.stream(stream):
            layer(x)
        with torch.cuda.graph(graph, stream=stream):
            y = layer(x)
    layer.weight.data.mul_(2)
    graph.replay()
    assert_identical(y, layer(x))
