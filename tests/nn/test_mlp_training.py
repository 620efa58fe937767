"""What training loops, the compiler and checkpoints do to the layers, they may do to an MLP."""

import copy
import functools
import itertools
import pickle
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.blocks import BlockProblem, new_norm
from support.layers import (
    assert_identical,
    both_modes,
    buffer_on,
    every_scaling,
    local,
    on_ranks,
    rank_and_world,
    recorded_plans,
    shard,
    steps_of,
    three_steps,
)
from support.operations import relative_error
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8overlap as fo
from fp8overlap._schedule import steps

from .test_compile import Calls, assert_compiles_to_the_same, compiled
from .test_training import graphed_and_eager_steps

on_two_ranks = on_ranks(2, batch="blocks-training")


def new_block(device, recipe, **options):
    """It takes what ``shard`` returns."""
    options = {"group": buffer_on(device), "norm": new_norm("layer", 64), "bias": True} | options
    return fo.MLP(
        64, 96 * rank_and_world()[1], residual=True, recipe=recipe, device=device,
        dtype=torch.bfloat16, **options,
    )  # fmt: skip


def new_layer(device, recipe):
    options = {"recipe": recipe, "device": device, "dtype": torch.bfloat16}
    return fo.Linear(64, 64, norm=new_norm("rms", 64), **options)


@on_two_ranks
@pytest.mark.parametrize("scaling", ["tensor", "delayed", "block", None])
def test_activation_checkpointing_changes_no_bit(device, scaling):
    keep = [torch.ops.fp8overlap.mlp_forward.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, keep)
    ways = [{"use_reentrant": True}, {"use_reentrant": False}]
    ways.append({"use_reentrant": False, "context_fn": contexts})
    model, outcomes = new_block(device, fo.Recipe(scaling)), []
    for way in ways:
        twin = copy.deepcopy(model)
        with recorded_plans() as plans:
            outcomes.append(three_steps(twin, device, functools.partial(checkpoint, twin, **way)))
    assert_identical(outcomes, [three_steps(model, device)] * len(ways))
    assert len(plans) == 3 * 2  # The kept operator did not run again.


@on_two_ranks
@both_modes
@pytest.mark.parametrize(
    ("scaling", "gated"), [("delayed", True), ("row", True), ("row", False), (None, True)]
)
def test_any_tensor_may_be_frozen_or_trained_alone(device, scaling, gated, sequence_parallel):
    problem = BlockProblem(
        device, gated=gated, norm="layer", residual=True, sequence_parallel=sequence_parallel
    )
    block = problem.fused(fo.Recipe(scaling))
    everything, outcomes = problem.run(copy.deepcopy(block)), []
    names = [name for name in everything if name != "y"]
    for trained in [*([name] for name in names), names[1:], names[:-2], names[::2]]:
        twin, x = copy.deepcopy(block), problem.local(problem.full_x)
        for name, tensor in [("x", x), *twin.named_parameters()]:
            tensor.requires_grad_(name in trained)
        outcomes.append((problem.run(twin, x=x), trained))
    for results, trained in outcomes:
        assert list(results) == ["y", *trained]
        for name, result in results.items():
            assert relative_error(result, everything[name].double()) < 4e-3, (trained, name)


@on_two_ranks
@both_modes
@pytest.mark.parametrize("scaling", ["delayed", "block", None])
def test_a_split_pass_adds_to_main_grad_and_to_the_history_once(device, scaling, sequence_parallel):
    problem = BlockProblem(device, residual=True, sequence_parallel=sequence_parallel)
    whole = problem.fused(fo.Recipe(scaling))
    problem.run(whole)
    split, grad = copy.deepcopy(whole), 3 * problem.local(problem.full_grad)
    for layer in (split.gate, split.down):  # In 16 bits, this start would swallow the gradients.
        layer.weight.main_grad = torch.full_like(layer.weight, 4096, dtype=torch.float32)
    outcomes = []
    for block in (whole, split):
        block.zero_grad()
        x = problem.local(problem.full_x).requires_grad_()
        y, halves = block(x), [[x], list(block.parameters())]
        with recorded_plans() as plans:
            for inputs in halves if block is split else [halves[0] + halves[1]]:
                y.backward(grad, inputs=inputs, retain_graph=True)
        grads = [p.main_grad - 4096 if p.grad is None else p.grad for p in (x, *block.parameters())]
        outcomes.append([*map(local, grads), *block.buffers()])
    assert split.gate.weight.grad is None and split.down.weight.grad is None
    assert not any(step.tokens_inner for step in steps_of(plans[0], steps.Gemm))
    for result, expected in zip(*outcomes[::-1], strict=True):
        assert relative_error(result, expected.double()) < 4e-3


@on_two_ranks
@pytest.mark.parametrize("method", ["split", "sequential"])
def test_delayed_scaling_records_what_the_layers_would(device, method):
    problem = BlockProblem(device)
    block = problem.fused(fo.Recipe("delayed", amax_history=2), method=method)
    separate = problem.layers_of(copy.deepcopy(block))
    for model, factor in itertools.product((block, separate), (1, 0.5)):
        problem.run(model, lambda x: model(x * factor) * factor)  # noqa: B023
    joined = torch.maximum(separate.gate.amax_history, separate.up.amax_history)
    histories = [layer.amax_history for layer in (block.gate, block.up, block.down)]
    expected = [joined, joined, separate.down.amax_history]
    torch.testing.assert_close(histories, expected, rtol=0.15, atol=0)  # E5M2 has two bits.


def test_evaluation_and_a_new_gate_do_not_use_the_history(device):
    problem = BlockProblem(device, norm=None)
    block, x = problem.fused(fo.Recipe("delayed")), 8 * problem.local(problem.full_x)
    problem.run(block)
    with torch.no_grad():
        assert_identical(block(x), problem.fused(fo.Recipe("tensor"))(x))
    measuring = problem.fused(fo.Recipe("delayed"))  # Its history is empty.
    for each in (block, measuring):
        each.gate.weight = nn.Parameter(8 * each.gate.weight.detach())
    block.down.amax_history.zero_()
    assert_identical(problem.run(block)["y"], problem.run(measuring)["y"])
    assert block.gate.amax_history[1, 0] == block.gate.weight.abs().max()


@on_two_ranks
@every_scaling
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_loss_scaler_sees_what_is_not_finite(device, scaling, value):
    block, outcomes = new_block(device, fo.Recipe(scaling), activation="relu"), []
    three_steps(block, device)
    for spoilt in range(2):
        x, grad = pair = shard(0, device), shard(1, device)
        pair[spoilt][5, 7] = value if rank_and_world()[0] else 1.0
        block.zero_grad()
        block(x).backward(grad)
        outcomes += [each.weight.grad for each in (block.norm, block.gate, block.up, block.down)]
    assert not any(grad.isfinite().all() for grad in outcomes)
    assert all(history.isfinite().all() for history in block.buffers())


@on_two_ranks
@pytest.mark.parametrize("ffn", [128, 139])
@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_fp8_weights(device, scaling, ffn):
    problem = BlockProblem(device, hidden=72, ffn=ffn, residual=True)
    block = problem.fused(fo.Recipe(scaling)).quantize_weight_()
    results = problem.run(block)
    problem.assert_as_close(results, problem.run(problem.layers_of(block)))
    assert set(results) == {"y", "x", "norm.weight", "gate.bias", "up.bias", "down.bias"}


@on_two_ranks
@pytest.mark.parametrize("scaling", ["delayed", "block", None])
def test_compiled(device, scaling):
    assert_compiles_to_the_same(new_block(device, fo.Recipe(scaling)), device)


def test_inductor(device):
    assert_compiles_to_the_same(new_block(device, fo.Recipe("delayed")), device, backend="inductor")


def test_a_compiled_layer_with_a_norm(device):
    assert_compiles_to_the_same(new_layer(device, fo.Recipe()), device)


@on_two_ranks
def test_the_function_compiles_once_for_all_token_counts(device):
    block, counter = new_block(device, fo.Recipe()), CompileCounterWithBackend("aot_eager")
    leaves, group = [block.up.weight, block.down.weight, block.norm.bias], buffer_on(device)

    def model(x):
        return fo.mlp(x, *leaves[:2], norm=block.norm, activation="gelu", group=group)

    outcomes, frames = [], set()
    for call in (compiled(model, counter, dynamic=True), model):
        outcomes.append([])
        for tokens in (32, 77):
            y = call(x := shard(0, device, tokens).requires_grad_())
            outcomes[-1] += [y, *torch.autograd.grad(y, [x, *leaves], x.detach())]
            frames.add(counter.frame_count)
    assert_identical(*outcomes)
    assert len(frames) == 1


def test_opcheck(device):
    problem = BlockProblem(device, norm="layer", residual=True)
    with Calls() as calls:
        problem.run(problem.fused(fo.Recipe("delayed")))
    forward, backward = calls.arguments
    assert forward is torch.ops.fp8overlap.mlp_forward.default
    assert backward.overloadpacket is torch.ops.fp8overlap.mlp_backward
    torch.library.opcheck(forward, calls.arguments[forward])


@pytest.mark.gpu
@every_scaling
def test_a_cuda_graph_of_a_whole_step(device, scaling):
    assert_identical(*graphed_and_eager_steps(device, scaling, new_block))


@pytest.mark.gpu
@on_two_ranks
@pytest.mark.parametrize(("scaling", "method"), [("delayed", "split"), ("block", "auto")])
def test_a_cuda_graph_of_a_whole_step_on_two_ranks(device, scaling, method):
    assert_identical(*graphed_and_eager_steps(device, scaling, new_block, method=method))


@pytest.mark.parametrize("build", [new_block, new_layer])
def test_the_meta_device_pickles_and_state_dicts(device, build):
    recipe, meta = fo.Recipe("delayed"), torch.device("meta")
    trained, drawn, loaded = build(device, recipe), build(meta, recipe), build(meta, recipe)
    y = drawn(shard(0, meta))
    y.sum().backward()
    assert y.is_meta and y.shape == (32, 64) and drawn.norm.weight.grad.is_meta
    drawn.to_empty(device=device).reset_parameters()
    assert (drawn.norm.weight == 1).all() and drawn(shard(0, device)).isfinite().all()
    three_steps(trained, device)
    loaded.load_state_dict(copy.deepcopy(trained.state_dict()), assign=True)
    twins = loaded, pickle.loads(pickle.dumps(trained))
    assert_identical([three_steps(t, device) for t in twins], [three_steps(trained, device)] * 2)


@on_two_ranks
def test_a_sharded_checkpoint_loads_on_one_rank(device):
    problem, folders = BlockProblem(device, norm="layer"), [tempfile.TemporaryDirectory()]
    names = [folders[0].name]
    dist.broadcast_object_list(names, device=torch.device("cpu"))
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    options = {"norm": nn.LayerNorm(64), "bias": True, "device": device, "dtype": torch.bfloat16}
    whole = fo.MLP(64, 192, group=alone, **options)
    dcp.save(fo.sharded_state_dict(problem.fused(fo.Recipe())), checkpoint_id=names[0])
    dcp.load(fo.sharded_state_dict(whole), checkpoint_id=names[0])
    dist.all_reduce(torch.zeros(1))
    folders[0].cleanup()
    assert_identical(whole.cpu().state_dict(), problem.full.state_dict())


@on_two_ranks
@pytest.mark.parametrize(
    ("mistake", "message"),
    [("activation", "gelu"), ("block", "disagree on which layer"), ("input", "rank 1 refused")],
)
def test_ranks_that_differ_get_a_peer_error(device, mistake, message):
    buffer = fo.UserBuffer(device=device, timeout=20)
    blocks, x = [new_block(device, fo.Recipe(), group=buffer) for _ in "ab"], shard(0, device)
    if buffer.rank and mistake == "activation":
        blocks[0].activation = "gelu"
    if buffer.rank and mistake == "input":
        with pytest.raises(ValueError, match=r"MLP: x has shape \[32, 60\]"):
            blocks[0](x[:, :60])
    with pytest.raises(fo.PeerError, match=message), buffer:
        assert blocks[buffer.rank * (mistake == "block")](x).isnan().all()  # A GPU's call returns.


def test_the_debugging_flag_prints_the_steps_and_changes_no_bit(device, capfd):
    problem = BlockProblem(device)
    block = problem.fused(fo.Recipe())
    with fo.debug_alignment():
        results = problem.run(block)
    printed = capfd.readouterr().err
    assert all(word in printed for word in ("MLP backward", "NormStatistics", "activation=silu"))
    assert_identical(results, problem.run(block))


class Scaled(nn.RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def with_part(**parts):
    block = fo.MLP(64, 96)
    for name, value in parts.items():
        setattr(block, name, value)
    return block(torch.zeros(3, 64))


def function(**changes):
    arguments = {"x": torch.zeros(3, 64), "up": torch.zeros(96, 64), "down": torch.zeros(64, 96)}
    return fo.mlp(**arguments | changes)


MISTAKES = {
    "activation is 'swish'; use one of": lambda: fo.MLP(64, 96, activation="swish"),
    "eps is no option": lambda: fo.MLP(64, 96, eps=1e-5),
    "norm is a torch.nn.modules.batchnorm": lambda: fo.MLP(64, 96, norm=nn.BatchNorm1d(64)),
    "Scaled; it must be an nn.RMSNorm": lambda: fo.Linear(64, 96, norm=Scaled(64)),
    "norm is over 32 features, and x has 64": lambda: fo.MLP(64, 96, norm=nn.RMSNorm(32)),
    "last dimension alone": lambda: function(norm=nn.LayerNorm((3, 64))),
    "a row layer takes no norm": lambda: fo.RowParallelLinear(64, 96, norm=nn.RMSNorm(64)),
    "there is no norm": lambda: function(zero_centered_norm=True),
    "Pass packed=True": lambda: function(up=torch.zeros(192, 64)),
    "Leave out gate": lambda: function(gate=torch.zeros(96, 64), packed=True),
    "a gate_bias but no gate": lambda: function(gate_bias=torch.zeros(96)),
    r"down_bias is torch.float32 of shape \[96\]": lambda: function(down_bias=torch.zeros(96)),
    "which a function cannot": lambda: function(recipe=fo.Recipe("delayed")),
    "all of gate and up": lambda: function(gate=fo.quantize(torch.ones(96, 64))),
    "down the reverse": lambda: fo.MLP.from_linears(nn.Linear(64, 96), nn.Linear(64, 96)),
    "up is a torch.nn.modules.linear.Linear": lambda: with_part(up=nn.Linear(64, 96)),
    "up has a norm": lambda: with_part(up=fo.ColumnParallelLinear(64, 96, norm=nn.RMSNorm(64))),
    "same recipe": lambda: with_part(gate=fo.ColumnParallelLinear(64, 96, recipe=fo.Recipe("row"))),
}


@pytest.mark.cpu
@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
