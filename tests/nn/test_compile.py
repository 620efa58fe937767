"""The layers under torch.compile, and the operators that make that possible."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support.layers import (
    Block,
    Problem,
    assert_identical,
    assert_matches,
    buffer_on,
    every_kind,
    every_scaling,
    on_ranks,
    shard,
    three_steps,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import DeviceMesh
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fp8overlap as fo

compiled_on_two_ranks = on_ranks(2, batch="layers-compiled")


def compiled(model, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True, **options)


def assert_compiles_to_the_same(model, device, **options):
    twin = copy.deepcopy(model)
    results = three_steps(twin, device, compiled(twin, **options))
    assert_identical(results, three_steps(model, device))


@compiled_on_two_ranks
@every_scaling
def test_layers(device, scaling):
    assert_compiles_to_the_same(Block(device, fo.Recipe(scaling)), device)


def test_layers_without_a_process_group(device):
    assert_compiles_to_the_same(Block(device, fo.Recipe("delayed")), device)


def test_inductor(device):
    def layer(*features):
        options = {"recipe": fo.Recipe("delayed"), "device": device, "dtype": torch.bfloat16}
        return fo.Linear(*features, bias=False, **options)

    model = torch.nn.Sequential(layer(64, 131), layer(131, 64))
    twin = copy.deepcopy(model)
    for each in (model, twin):
        each[0].weight.main_grad = torch.zeros(131, 64, device=device)
    results = three_steps(twin, device, compiled(twin, "inductor"))
    assert_identical(results, three_steps(model, device))
    assert_identical(twin[0].weight.main_grad, model[0].weight.main_grad)


@compiled_on_two_ranks
@pytest.mark.parametrize(
    ("kind", "group", "sequence_parallel"),
    [
        ("column", "world", True),
        ("row", "process group", True),
        ("column", "mesh", False),
        ("row", "buffer", False),
    ],
)
def test_functions(device, kind, group, sequence_parallel):
    groups = {
        "world": None,
        "process group": dist.group.WORLD,
        "mesh": DeviceMesh.from_group(dist.group.WORLD, "cpu"),
        "buffer": buffer_on(device),
    }
    widths = (128, 47) if kind == "column" else (131,)
    problem = Problem(device, kind, widths=widths, sequence_parallel=sequence_parallel)
    model = problem.function(fo.Recipe(), group=groups[group])
    assert_identical(problem.run(compiled(model)), problem.run(model))


def test_a_recipe_made_inside_the_compiled_function(device):
    problem = Problem(device, "column")

    def model(x):
        recipe = fo.Recipe("row", grad_dtype=torch.float8_e5m2)
        return fo.column_parallel_linear(x, problem.weights[0], problem.biases[0], recipe=recipe)

    assert_identical(problem.run(compiled(model)), problem.run(model))


@compiled_on_two_ranks
@pytest.mark.parametrize("scaling", ["delayed", "row", "block"])
def test_dynamic_token_counts_compile_once(device, scaling):
    model = Block(device, fo.Recipe(scaling))
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")
    outcomes = []
    for call, owner in ((compiled(twin, counter, dynamic=True), twin), (model, model)):
        outcomes.append([])
        for tokens in (32, 64, 96, 333):
            x = shard(0, device, tokens).requires_grad_()
            y = call(x)
            grads = torch.autograd.grad(y, [x, *owner.parameters()], shard(1, device, tokens))
            outcomes[-1] += [y, *grads]
    assert_identical(*outcomes)
    assert counter.frame_count == 1


@compiled_on_two_ranks
def test_dynamic_batch_first_input_under_autocast(device):
    model = Block(device, fo.Recipe(), sequence_dim=1, dtype=torch.float32)
    counter, outcomes = CompileCounterWithBackend("aot_eager"), []
    for call in (compiled(model, counter, dynamic=True), model):
        outcomes.append([])
        for batch, tokens in ((2, 32), (3, 72)):
            x = shard(0, device, tokens).view(batch, -1, 64).float().requires_grad_()
            with torch.autocast(device.type, torch.bfloat16):
                y = call(x)
            outcomes[-1] += [y, *torch.autograd.grad(y, [x, *model.parameters()], x.detach())]
    assert_identical(*outcomes)
    assert counter.frame_count == 1


def test_two_forward_passes_before_backward_with_delayed_scaling(device):
    model = Block(device, fo.Recipe("delayed"))
    twin = copy.deepcopy(model)

    def twice(block):
        return lambda x: block(block(x))

    results = three_steps(twin, device, twice(compiled(twin)))
    assert_identical(results, three_steps(model, device, twice(model)))


def test_checkpointing_inside_the_compiled_function(device):
    model = Block(device, fo.Recipe("delayed"))
    twin = copy.deepcopy(model)
    call = compiled(functools.partial(checkpoint, twin, use_reentrant=False))
    assert_identical(three_steps(twin, device, call), three_steps(model, device))


def test_main_grads_in_one_flat_buffer(device):
    problem = Problem(device, "column", widths=(128, 128), bias=False)
    flat = torch.zeros(2, 128, 64, device=device)
    problem.weights[0].main_grad, problem.weights[1].main_grad = flat
    model = compiled(problem.function(fo.Recipe()))
    pending = model(problem.leaf(problem.full_x, "x"))
    results = problem.run(model)
    torch.autograd.backward(pending, [problem.local(grad, "y") for grad in problem.full_grads])
    assert results["weight0.grad"] is None
    results |= {"weight0.grad": flat[0] / 2, "weight1.grad": flat[1] / 2}
    assert_matches(results, problem.expected())


def test_fp8_weights_for_inference(device):
    model, x = Block(device, fo.Recipe("block")), shard(0, device)
    model.up.quantize_weight_(), model.down.quantize_weight_()
    with torch.no_grad():
        assert_identical(compiled(model)(x), model(x))


@pytest.mark.cpu
def test_the_profiler_sees_both_operators(device):
    problem = Problem(device, "column")
    with torch.autograd.profiler.profile() as profile:
        results = problem.run(problem.function(fo.Recipe()))
    names = {event.name for event in profile.function_events}
    assert {"fp8overlap::linear_forward", "fp8overlap::linear_backward"} <= names
    assert_matches(results, problem.expected())


class Calls(TorchDispatchMode):
    """Collects the arguments that this library's operators get."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fp8overlap":
            self.arguments[operator] = args
        return operator(*args, **(kwargs or {}))


def check_operators(problem, model, **options):
    with Calls() as calls:
        problem.run(model)
    forward, backward = calls.arguments
    assert forward is torch.ops.fp8overlap.linear_forward.default
    assert backward.overloadpacket is torch.ops.fp8overlap.linear_backward
    torch.library.opcheck(forward, calls.arguments[forward], **options)
    constants = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.Tensor.detach, calls.arguments[backward]
    )
    torch.library.opcheck(backward, constants, **options)


@compiled_on_two_ranks
@every_kind
def test_opcheck(device, kind):
    widths = (128, 47) if kind == "column" else (131,)
    problem = Problem(device, kind, tokens=(2, 16), sequence_dim=1, widths=widths)
    check_operators(problem, problem.function(fo.Recipe("block" if kind == "column" else "row")))


@pytest.mark.parametrize("variant", ["delayed", "bf16", "main_grad"])
def test_opcheck_on_one_rank(device, variant):
    problem = Problem(device, "column")
    layer = problem.layer(fo.Recipe({"delayed": "delayed", "bf16": None}.get(variant, "tensor")))
    if variant == "main_grad":
        layer.weight.main_grad = torch.zeros(128, 64, device=device)
    check_operators(problem, layer)


def test_opcheck_with_an_fp8_weight(device):
    problem = Problem(device, "column")
    # test_schema compares the arguments with torch.allclose, which takes no FP8.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    check_operators(problem, problem.layer(fo.Recipe("row")).quantize_weight_(), test_utils=checks)


@pytest.mark.cpu
def test_export(device):
    model, x = Block(device, fo.Recipe("delayed")), shard(0, device)
    assert_identical(torch.export.export(model, (x,)).module()(x), model(x))
    assert_identical(make_fx(model)(x)(x), model(x))


@pytest.mark.cpu
def test_a_weight_of_symbolic_shape_can_be_traced():
    def layer(x, weight):
        return fo.column_parallel_linear(x, weight, recipe=fo.Recipe("row"))

    inputs = torch.eye(5, 32), torch.eye(48, 32)
    assert_identical(make_fx(layer, tracing_mode="symbolic")(*inputs)(*inputs), layer(*inputs))
