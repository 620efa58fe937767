"""What training loops do to the layers: recomputation, accumulation and delayed scaling."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support.layers import (
    GRADIENT_TOLERANCE,
    Block,
    Problem,
    assert_identical,
    assert_matches,
    both_modes,
    every_kind,
    every_scaling,
    local,
    on_two_ranks,
    rank_and_world,
    recorded_plans,
    shard,
    three_steps,
)
from support.operations import relative_error
from torch.autograd import forward_ad
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fp8overlap as fo


@on_two_ranks
@every_scaling
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_changes_no_bit(device, scaling, reentrant):
    model = Block(device, fo.Recipe(scaling))
    twin = copy.deepcopy(model)
    recomputed = three_steps(twin, device, lambda x: checkpoint(twin, x, use_reentrant=reentrant))
    assert_identical(recomputed, three_steps(model, device))


@on_two_ranks
@pytest.mark.parametrize("scaling", ["tensor", "delayed", None])
def test_selective_checkpointing_keeps_the_forward_operator(device, scaling):
    model = Block(device, fo.Recipe(scaling))
    twin = copy.deepcopy(model)
    keep = [torch.ops.fp8overlap.linear_forward.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, keep)
    with recorded_plans() as plans:
        kept = three_steps(
            twin, device, lambda x: checkpoint(twin, x, use_reentrant=False, context_fn=contexts)
        )
    assert_identical(kept, three_steps(model, device))
    assert len(plans) == 3 * 4  # Two layers, forward and backward: nothing ran twice.


@on_two_ranks
@every_kind
@pytest.mark.parametrize("scaling", ["tensor", None])
def test_gradients_accumulate(device, kind, scaling):
    problem = Problem(device, kind)
    layer = problem.layer(fo.Recipe(scaling))
    once = copy.deepcopy(problem.run(layer))
    x, grad = problem.leaf(problem.full_x, "x"), problem.local(problem.full_grads[0], "y")
    y = layer(x)
    y.backward(grad, retain_graph=True)
    y.backward(2 * grad)
    assert_identical(layer.weight.grad, 4 * once["weight0.grad"])
    assert_identical(layer.bias.grad, 4 * once["bias0.grad"])


@on_two_ranks
@every_kind
@both_modes
@pytest.mark.parametrize(
    ("scaling", "depth"),
    [("tensor", 64), ("delayed", 67), ("row", 64), ("block", 64), (None, 64)],
)
def test_main_grad_accumulates(device, kind, sequence_parallel, scaling, depth):
    shapes = {"depth": depth, "widths": (264,), "sequence_parallel": sequence_parallel}
    problem = Problem(device, kind, **shapes)
    layer = problem.layer(fo.Recipe(scaling))
    # In 16 bits, this start would swallow the gradients.
    layer.weight.main_grad = torch.full_like(layer.weight, 4096, dtype=torch.float32)
    for _ in range(3):
        results = problem.run(layer)
    assert results["weight0.grad"] is None
    results["weight0.grad"] = (local(layer.weight.main_grad) - 4096) / 3
    assert_matches(results, problem.expected(), fp8=scaling is not None)


@pytest.mark.parametrize("offset", [4, 5], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_main_grad_in_a_flat_buffer_for_one_of_two_weights(device, offset, dtype):
    problem = Problem(device, "column", widths=(48, 128))
    flat = torch.zeros(128 * 64 + 16, device=device, dtype=dtype)
    main_grad = problem.weights[1].main_grad = flat[2 * offset :][: 128 * 64].view(128, 64)
    results = problem.run(problem.function(fo.Recipe()))
    assert_matches(results | {"weight1.grad": main_grad}, problem.expected())
    main_grad.zero_()
    assert not flat.any()


def test_megatron_is_told_that_main_grad_has_the_gradient(device):
    problem = Problem(device, "column")
    layer, fired = problem.layer(fo.Recipe()), []
    layer.weight.main_grad = torch.zeros(128, 64, device=device)
    layer.weight.grad_added_to_main_grad = False
    layer.weight.register_post_accumulate_grad_hook(
        lambda weight: fired.append(weight.grad_added_to_main_grad)
    )
    results = problem.run(layer) | {"weight0.grad": layer.weight.main_grad}
    assert_matches(results, problem.expected())
    assert fired == [True]


@pytest.mark.parametrize(
    ("shape", "dtype"), [((64, 128), torch.float32), ((128, 64), torch.float8_e4m3fn)]
)
def test_an_unfit_main_grad_is_refused(device, shape, dtype):
    problem = Problem(device, "column")
    problem.weights[0].main_grad = torch.empty(shape, device=device, dtype=dtype)
    with pytest.raises(ValueError, match=r"main_grad .* make it float32 of shape \[128, 64\]"):
        problem.run(problem.function(fo.Recipe()))


@on_two_ranks
@every_kind
@both_modes
def test_delayed_scaling_remembers_its_last_steps(device, kind, sequence_parallel):
    problem = Problem(device, kind, sequence_parallel=sequence_parallel)
    measured = problem.run(problem.layer(fo.Recipe("tensor")))
    layer = problem.layer(fo.Recipe("delayed", amax_history=3))
    x, grad = problem.local(problem.full_x, "x"), problem.local(problem.full_grads[0], "y")
    outcomes = [problem.run(layer, (x / 2**i).requires_grad_(), [grad / 4**i]) for i in range(4)]
    layer(100 * x)  # Only backward writes the history.
    amaxes = torch.stack([each.abs().max().float() for each in (x, local(layer.weight), grad)])
    factors = torch.tensor([[1 / 8, 1 / 4, 1 / 2], [1, 1, 1], [1 / 64, 1 / 16, 1 / 4]])
    assert_identical(layer.amax_history, amaxes[:, None] * factors.to(device))
    assert_identical(outcomes[0], measured)


@pytest.mark.parametrize("margin", [0, 4])
def test_delayed_scaling_saturates_beyond_its_margin_for_one_step(device, margin):
    problem = Problem(device, "column")
    layer = problem.layer(fo.Recipe("delayed", margin=margin))
    problem.run(layer)
    problem.full_x *= 16
    problem.full_grads[0] *= 16
    surprised, expected = problem.run(layer), problem.expected()
    for name in ("y0", "x.grad", "weight0.grad"):
        error = relative_error(surprised[name].cpu(), expected[name])
        assert error <= GRADIENT_TOLERANCE if margin else 0.3 < error < 1
    assert_matches(problem.run(layer), expected)


def test_training_resumes_from_a_checkpoint_with_its_history(device):
    model, resumed = (Block(device, fo.Recipe("delayed")) for _ in range(2))
    three_steps(model, device)
    resumed.load_state_dict(model.state_dict())
    assert resumed.up.amax_history.any()
    assert_identical(three_steps(resumed, device), three_steps(model, device))


def test_the_history_is_optional_and_of_any_length(device):
    def build(*scaling, **options):
        return fo.Linear(64, 64, device=device, recipe=fo.Recipe(*scaling, **options))

    trained, short = build("delayed"), build("delayed", amax_history=2)
    three_steps(trained, device)
    short.load_state_dict(trained.state_dict())
    assert_identical(short.amax_history, trained.amax_history[:, :2])
    trained.load_state_dict(short.state_dict())
    assert_identical(trained.amax_history, torch.nn.functional.pad(short.amax_history, (0, 14)))
    plain = build("tensor")
    plain.load_state_dict(trained.state_dict())
    trained.load_state_dict(plain.state_dict())
    assert not trained.amax_history.any()  # It described other weights.


def test_the_history_keeps_its_type_and_shape(device):
    layer = fo.Linear(64, 64, recipe=fo.Recipe("delayed"))
    layer.amax_history.fill_(1 + 2**-20)
    layer.to(device, torch.bfloat16)
    assert_identical(layer.amax_history, torch.full((3, 16), 1 + 2**-20, device=device))
    layer.amax_history = layer.amax_history.bfloat16()
    with pytest.raises(TypeError, match=r"amax_history is torch\.bfloat16"):
        layer(shard(0, device))
    layer.amax_history = torch.zeros(16, device=device)
    with pytest.raises(ValueError, match=r"amax_history has shape \[16\]"):
        layer(shard(0, device))


def graphed_and_eager_steps(device, scaling, build=Block, **options):
    """The parameters and losses after four steps of SGD: replayed, and run eagerly."""

    def trainer(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    model = torch.nn.Sequential(*(build(device, fo.Recipe(scaling), **options) for _ in range(2)))
    twin = copy.deepcopy(model)
    graphed, eager, x = trainer(model), trainer(twin), shard(0, device, 128)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        graphed(x)
    torch.cuda.current_stream().wait_stream(side)
    eager(x)
    with torch.cuda.graph(graph, stream=side):
        loss = graphed(x)
    replayed, expected = [], []
    for step in range(1, 4):
        x.copy_(shard(step, device, 128) * step)
        graph.replay()
        replayed.append(loss.clone())
        expected.append(eager(x))
    assert torch.stack(expected).isfinite().all()
    return (replayed, model.state_dict()), (expected, twin.state_dict())


@pytest.mark.gpu
@every_scaling
def test_a_cuda_graph_of_a_whole_step(device, scaling):
    assert_identical(*graphed_and_eager_steps(device, scaling))


@pytest.mark.gpu
@on_two_ranks
@pytest.mark.parametrize(
    ("scaling", "options"),
    [
        ("tensor", {"method": "fused"}),
        ("delayed", {"method": "split"}),
        ("row", {"sequence_parallel": False}),
        ("block", {}),
        (None, {}),
    ],
)
def test_a_cuda_graph_of_a_whole_step_on_two_ranks(device, scaling, options):
    assert_identical(*graphed_and_eager_steps(device, scaling, **options))


def test_the_recipe_may_change_between_steps(device):
    layer = fo.Linear(64, 32, recipe=fo.Recipe("delayed"), device=device, dtype=torch.bfloat16)
    x = shard(0, device)
    for scaling in ("delayed", None, "delayed", "row", "tensor", "delayed"):
        layer.recipe = fo.Recipe(scaling)
        fresh = fo.Linear.from_linear(layer, recipe=layer.recipe)
        outs = [each(x) for each in (layer, fresh)]
        torch.autograd.backward([out.sum() for out in outs])
        assert_identical((outs[0], layer.amax_history), (outs[1], fresh.amax_history))
    layer.recipe = fo.Recipe("delayed", margin=1)
    assert layer.amax_history[:, 0].all()
    with pytest.raises(TypeError, match="must be a Recipe"):
        layer.recipe = "tensor"


HOOKS = {
    "strides": (lambda t: t.t().contiguous(), lambda t: t.t()),
    "types": (lambda t: t.bfloat16() if t.dtype == torch.float32 else t, lambda t: t),
}


@every_scaling
@pytest.mark.parametrize("change", HOOKS)
def test_saved_tensor_hooks_may_change_strides_and_types(device, scaling, change):
    problem = Problem(device, "column")
    layer = problem.layer(fo.Recipe(scaling))
    with torch.autograd.graph.saved_tensors_hooks(*HOOKS[change]):
        results = problem.run(layer)
    assert_matches(results, problem.expected(), fp8=scaling is not None)


def test_a_saved_tensor_left_on_another_device_is_refused(device):
    layer = fo.Linear(64, 32, device=device, dtype=torch.bfloat16)
    other = "cpu" if device.type == "cuda" else "meta"
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.to(other), lambda t: t):
        y = layer(shard(0, device))
    with pytest.raises(ValueError, match=f"saved for backward is on {other}"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("width", [32, 30])
def test_gradients_that_are_sparse_or_have_no_memory(device, width):
    layer = fo.Linear(64, width, device=device)
    x, rows = shard(0, device).float(), torch.tensor([3, 5], device=device)
    (zero,) = torch.autograd.grad(layer(x).sgn().sum(), layer.weight)
    sparse, dense = (
        torch.autograd.grad(F.embedding(rows, layer(x), sparse=each).sum(), layer.weight)
        for each in (True, False)
    )
    assert not zero.any()
    assert_identical(sparse, dense)


@pytest.mark.parametrize("records", [True, False])
def test_forward_mode_is_refused(device, records):
    layer, x = fo.Linear(64, 32, device=device, dtype=torch.bfloat16), shard(0, device)
    with torch.set_grad_enabled(records):
        with pytest.raises(RuntimeError, match="functorch"):
            torch.func.jvp(layer, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            layer(forward_ad.make_dual(x, x))


@on_two_ranks
@pytest.mark.parametrize("mistake", ["x", "bias", "recipe"])
def test_a_refusal_on_one_rank_reaches_its_peer(device, mistake):
    x, weight = shard(0, device), shard(1, device)
    wrong = {"x": None} if mistake == "x" else {mistake: "wrong", "weight": [weight]}
    buffer = fo.UserBuffer(device=device, timeout=20)
    right = {"x": x, "weight": weight, "group": buffer}
    if buffer.rank == 1:
        with pytest.raises((TypeError, ValueError), match=mistake):
            fo.column_parallel_linear(**right | wrong)
    with pytest.raises(fo.PeerError, match="rank 1 refused its call"), buffer:
        fo.column_parallel_linear(**right)


@on_two_ranks
def test_a_sharded_loss_scaler_serves_plain_slices(device):
    problem = Problem(device, "column", dtype=torch.float32)
    layer, x = problem.layer(fo.Recipe(), dtensor=False), problem.local(problem.full_x, "x")
    optimizer, before = torch.optim.SGD(layer.parameters(), lr=1.0), layer.weight.clone()
    scaler = ShardedGradScaler(device.type, init_scale=4.0)
    scaler.scale(layer(x).sum() * (torch.inf if rank_and_world()[0] else 1.0)).backward()
    overflowed = not layer.weight.grad.isfinite().all()
    scaler.step(optimizer)
    scaler.update()
    assert overflowed == bool(rank_and_world()[0])
    assert scaler.get_scale() == 2.0 and torch.equal(layer.weight, before)
