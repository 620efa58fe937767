"""``ParallelExperts`` gives one process's output and gradients, whatever the routing."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.experts import (
    FP8_ERROR,
    WIDE_ERROR,
    Mixture,
    Shape,
    Sharded,
    assert_close,
    poison_the_allocator,
    quantized_stack,
)
from support.layers import assert_identical, both_modes, buffer_on, local, on_ranks
from support.operations import transports
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8overlap as fo
from fp8overlap._nn import row_count

on_two_ranks = on_ranks(2, batch="parallel-experts")
on_three_ranks = on_ranks(3, batch="parallel-experts")
#: Against one process. Each rank rounds its partial sums to bf16, and all else is the same.
ROUNDING = 5e-3
SHAPE = Shape(tokens=72, top_k=3, experts=24, hidden=64, ffn=32)


@on_ranks(2, 4, 8, batch="parallel-experts")
@both_modes
@pytest.mark.parametrize("routing", Sharded.ROUTINGS)
def test_any_routing(device, sequence_parallel, routing):
    problem = Sharded.make(SHAPE, device, sequence_parallel, routing)
    layer = problem.layer()
    poison_the_allocator(device)
    results = problem.results(layer)
    problem.assert_as_alone(results, ROUNDING)


@pytest.mark.mps
@pytest.mark.ranks(2, 4, queues=[1, 8], batch="parallel-experts")
def test_any_routing_on_fewer_ranks_that_run_side_by_side(device):
    for case in itertools.product([True, False], Sharded.ROUTINGS):
        test_any_routing(device, *case)


@on_three_ranks
@both_modes
@pytest.mark.parametrize("scaling", ["tensor", "row", "block", None])
def test_every_method_and_transport(device, sequence_parallel, scaling):
    shapes = itertools.cycle([Shape(80, 2, 6, 528, 48), Shape(80, 5, 6, 301, 23, gated=False)])
    counts = itertools.cycle([[50, 0, 30], [0, 79, 1], [17, 32, 31]])
    recipe, outcomes = fo.Recipe(scaling), []
    for transport, method in itertools.product(transports(device), ["auto", "sequential", "split"]):
        problem = Sharded.make(next(shapes), device, sequence_parallel, counts=next(counts))
        layer = problem.layer(recipe=recipe, group=buffer_on(device, transport), method=method)
        outcomes.append((problem, problem.results(layer), problem.inferred(layer)))
    for problem, results, inferred in outcomes:
        problem.assert_as_alone(results, ROUNDING, recipe=recipe)
        assert_close(
            results, problem.own(problem.whole.exact()), FP8_ERROR if scaling else WIDE_ERROR
        )
        assert torch.equal(inferred, results["y"])


@on_two_ranks
@both_modes
@pytest.mark.parametrize("scaling", ["tensor", "row", "128x128"])
def test_fp8_weights(device, sequence_parallel, scaling):
    problem = Sharded.make(Shape(40, 2, 4, 528, 136), device, sequence_parallel)
    stacks = [quantized_stack(each, scaling) for each in problem.whole[3:5]]
    options = {"sequence_parallel": sequence_parallel, "method": "split"}
    results = problem.results(fo.ParallelExperts.from_weights(*stacks, **options))
    expected = Sharded.alone(problem.whole, fo.Experts.from_weights(*stacks))
    assert results.keys() == {"y", "x", "expert_weights"}
    assert_close(results, problem.own(expected), ROUNDING)


@on_two_ranks
def test_quantising_in_place_and_the_state_dict(device):
    problem, recipe = Sharded.make(SHAPE, device), fo.Recipe("block")
    layer = problem.layer(recipe=recipe).quantize_weight_()
    other = fo.ParallelExperts(*SHAPE[2:5], recipe=recipe, device=device).quantize_weight_()
    other.load_state_dict(layer.state_dict())
    alone = fo.Experts.from_weights(*problem.whole[3:5], recipe=recipe).quantize_weight_()
    assert_close(problem.results(other), problem.own(Sharded.alone(problem.whole, alone)), ROUNDING)
    assert layer.down_proj_scale.shape == alone.down_proj_scale.shape


@on_three_ranks
@both_modes
@pytest.mark.parametrize("shape", [SHAPE._replace(tokens=0), SHAPE._replace(top_k=0)], ids=str)
def test_no_choices_at_all(device, sequence_parallel, shape):
    problem = Sharded.make(shape, device, sequence_parallel)
    layer = problem.layer()
    poison_the_allocator(device)
    results = problem.results(layer)
    assert results["y"].shape == problem.part(problem.whole.x).shape
    assert not any(each.any() for each in results.values())


@on_two_ranks
@both_modes
def test_padding_may_hold_nan_and_a_bad_id_spoils_only_its_token(device, sequence_parallel):
    problem = Sharded.make(SHAPE, device, sequence_parallel)
    x, ids, weights, *_, grad = problem.whole
    ids[::5], ids[1::5, 0], ids[2, 1] = -1, SHAPE.experts, ids[2, 0]
    expected = problem.whole.results()
    x[::5] = weights[::5] = grad[::5] = torch.nan
    layer = problem.layer()
    results = problem.results(layer)
    ids[3, 0], ids[41, 2] = 2**40, -7
    is_nan = problem.inferred(layer).isnan().all(1)
    assert_close(results, problem.own(expected), ROUNDING)
    assert torch.equal(is_nan, problem.part(((ids < -1) | (ids > SHAPE.experts)).any(1)))


@on_two_ranks
@both_modes
def test_bits_repeat_with_checkpoints_caches_and_the_compiler(device, sequence_parallel):
    problem = Sharded.make(SHAPE, device, sequence_parallel, counts=[50, 22])
    layer = problem.layer()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    first, others = problem.results(layer), []
    keeps_all = functools.partial(
        create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE
    )
    for options in ({}, {"use_reentrant": True}, {"context_fn": keeps_all}):
        function = functools.partial(checkpoint, layer, **{"use_reentrant": False, **options})
        others.append(problem.results(layer, function))
    others += [problem.results(layer) for _ in range(100 if device.type == "cuda" else 2)]
    others.append(problem.results(layer, compiled))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        others.append(problem.results(layer))
    with fo.cache_weights():
        cached = [problem.results(layer) for _ in range(2)]
    for each in others:
        assert_identical(each, first)
    assert_identical(*cached)
    assert_close(cached[0], first, ROUNDING)


@on_two_ranks
@both_modes
def test_one_rank_may_be_compiled_while_another_is_not(device, sequence_parallel):
    problem = Sharded.make(SHAPE, device, sequence_parallel)
    layer = problem.layer()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    mixed = problem.results(layer, compiled if dist.get_rank() else None)
    assert_identical(mixed, problem.results(layer))


@on_two_ranks
def test_batches_autocast_strides_and_main_grad(device):
    problem = Sharded.make(SHAPE, device, counts=[48, 24], dtype=torch.float32)
    layer, counts = problem.layer(sequence_dim=1), [16, 8]
    for weight in layer.parameters():
        weight.main_grad = torch.ones_like(weight)

    def in_batches(x, ids, weights, _):
        tokens = (each.unflatten(0, (3, -1)).mT.contiguous().mT for each in (x, ids.int(), weights))
        return layer(*tokens, counts).flatten(0, 1)

    with torch.autocast(device.type, torch.bfloat16):
        results, expected = problem.results(layer, in_batches), problem.whole.results()
    results |= {name: local(each.main_grad) - 1 for name, each in layer.named_parameters()}
    assert results["y"].dtype == torch.bfloat16 and layer.down_proj.grad is None
    assert_close(results, problem.own(expected), ROUNDING)


@on_two_ranks
@both_modes
@pytest.mark.parametrize("wanted", ["x", "expert_weights", "gate_up_proj", "down_proj"])
def test_one_gradient_alone(device, sequence_parallel, wanted):
    problem = Sharded.make(SHAPE, device, sequence_parallel)
    results = problem.results(problem.layer(), wanted=[wanted])
    assert results.keys() == {"y", wanted}
    problem.assert_as_alone(results, ROUNDING)


@on_ranks(4, batch="parallel-experts")
@both_modes
@pytest.mark.parametrize("routing", ["even", "one rank"])
def test_what_is_saved_follows_the_rows_that_a_rank_gets(device, sequence_parallel, routing):
    tokens, _, experts, hidden, ffn, _ = shape = Shape(256, 4, 8, 512, 128)
    problem, saved = Sharded.make(shape, device, sequence_parallel, routing), []
    layer, (x, ids, weights) = problem.layer(), map(problem.part, problem.whole[:3])
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: 0):
        layer(x.requires_grad_(), ids, weights)
    own = {local(each).data_ptr() for each in layer.parameters()}
    num_bytes = sum(each.untyped_storage().nbytes() for each in saved if each.data_ptr() not in own)
    num_rows = int((problem.whole.ids // (experts // 4) == dist.get_rank()).sum())
    assert num_bytes <= 1.3 * (tokens * hidden + num_rows * 4 * ffn), (num_bytes, num_rows)


@on_two_ranks
@both_modes
def test_the_host_waits_once_in_training_and_never_for_a_few_tokens(device, sequence_parallel):
    problem = Sharded.make(SHAPE, device, sequence_parallel)
    layer = problem.layer()
    with mock.patch.object(row_count, "_await_count", wraps=row_count._await_count) as wait:
        few = problem.inferred(layer)
        counts = [wait.call_count]
        problem.results(layer)
        counts.append(wait.call_count)
        with mock.patch.object(row_count, "_DECODED_TOKENS", 0):
            many = problem.inferred(layer)
    assert [*counts, wait.call_count] == [0, 1, 1 + sequence_parallel]
    assert torch.equal(few, many)


@on_two_ranks
@pytest.mark.gpu
@both_modes
@pytest.mark.parametrize("method", ["auto", "split"])
def test_a_captured_graph_is_right_under_any_later_routing(device, sequence_parallel, method):
    shape = Shape(600, 2, 8, 1024, 128)
    problem, stream = Sharded.make(shape, device, sequence_parallel), torch.cuda.Stream()
    layer, graph = problem.layer(method=method, dtensor=False), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        problem.results(layer)
    with torch.cuda.graph(graph, stream=stream):
        captured = problem.results(layer)
    outcomes = []
    for routing in Sharded.ROUTINGS:
        problem.whole.ids.copy_(Sharded.make(shape, device, routing=routing).whole.ids)
        graph.replay()
        with torch.cuda.stream(stream):
            torch.cuda.synchronize()
            outcomes.append(
                ({key: each.clone() for key, each in captured.items()}, problem.results(layer))
            )
            torch.cuda.synchronize()
    for outcome in outcomes:
        assert_identical(*outcome)


@on_two_ranks
@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["tensor", "block", None])
def test_shards_that_are_worth_overlapping(device, scaling):
    problem = Sharded.make(Shape(6000, 4, 16, 2048, 512), device, counts=[3500, 2500])
    recipe = fo.Recipe(scaling)
    problem.assert_as_alone(problem.results(problem.layer(recipe=recipe)), ROUNDING, recipe=recipe)


@on_two_ranks
@pytest.mark.gpu
def test_rows_of_more_than_two_billion_elements(device):
    shape = Shape(56000, 8, 8, 7168, 128)
    small = Sharded.make(shape._replace(tokens=1000), device, routing="one rank")
    stacks, tokens = small.whole[3:5], (*small.whole[:3], small.whole.grad)
    x, ids, weights, grad = (each.repeat(56, 1) for each in tokens)
    large = small._replace(whole=Mixture(x, ids, weights, *stacks, grad))
    results, expected = large.results(large.layer()), small.whole.results()
    for key, each in expected.items():
        expected[key] = 56 * each.float() if key.endswith("_proj") else each.repeat(56, 1)
    torch.cuda.empty_cache()
    assert_close(results, large.own(expected), ROUNDING)


@on_two_ranks
def test_parameters_are_dtensors_that_differ_between_ranks(device):
    torch.manual_seed(0)
    layer, plain = (fo.ParallelExperts(4, 16, 8, device=device, dtensor=d) for d in (True, False))
    first, second = layer.gate_up_proj.full_tensor().chunk(2)
    assert layer.gate_up_proj.shape == (4, 16, 16) and not torch.equal(first, second)
    assert type(plain.down_proj) is torch.nn.Parameter and plain.down_proj.shape == (2, 16, 8)
    with pytest.raises(ValueError, match="each rank holds only a slice"):
        layer.down_proj = torch.nn.Parameter(torch.zeros(4, 16, 8, device=device))
    with pytest.raises(ValueError, match="DDP would overwrite"):
        torch.nn.parallel.DistributedDataParallel(plain)
    stacks = [
        torch.full(each.shape, 1.0 + dist.get_rank(), device=device) for each in layer.parameters()
    ]
    assert (local(fo.ParallelExperts.from_weights(*stacks).down_proj) == 1).all()


@on_two_ranks
def test_bad_arguments_are_refused_by_name_and_the_layer_goes_on(device):
    for count in (1, 3):
        with pytest.raises(
            ValueError, match=f"num_experts is {count}; it must be a multiple of the 2"
        ):
            fo.ParallelExperts(count, 16, 8)
    problem = Sharded.make(SHAPE, device)
    layer, (x, ids, weights) = problem.layer(), map(problem.part, problem.whole[:3])
    for error, text, arguments in [
        (ValueError, r"token_counts is \[3, 4\]", (x, ids, weights, [3, 4])),
        (TypeError, "list of Python integers", (x, ids, weights, torch.tensor([36, 36]))),
        (TypeError, "topk returns the weights first", (x, weights, ids)),
        (ValueError, "the experts' hidden size", (x[:, :8], ids, weights)),
        (ValueError, "sequence_dim is 0 and x has shape", (x[0], ids[0], weights[0])),
    ]:
        with pytest.raises(error, match=f"^ParallelExperts: .*{text}"):
            layer(*arguments)
    problem.assert_as_alone(problem.results(layer), ROUNDING)


@on_two_ranks
@both_modes
@pytest.mark.parametrize("fault", ["top_k", "tokens", "stalls", "raises"])
def test_a_rank_that_stalls_or_disagrees_gives_a_peer_error(device, sequence_parallel, fault):
    problem, is_odd = Sharded.make(SHAPE, device, sequence_parallel), dist.get_rank() == 1
    buffer = fo.UserBuffer(device=device, timeout=1 if fault == "stalls" else 20)
    layer, tokens = problem.layer(group=buffer), [*map(problem.part, problem.whole[:3])]
    if is_odd and fault != "stalls":
        x, ids, weights = tokens
        changed = {"top_k": [x, ids[:, :2], weights[:, :2]], "raises": [x, ids, ids]}
        tokens = changed.get(fault, [each[:7] for each in tokens])
    try:
        if not (is_odd and fault == "stalls"):
            with pytest.raises(
                TypeError if is_odd and fault == "raises" else fo.PeerError
            ) as raised:
                layer(*tokens)
                buffer.synchronize()
            cause = {"stalls": "rank 1 stalled", "raises": "rank 1 .*TypeError"}.get(fault)
            assert is_odd or raised.match(cause or "different calls|disagree")
    finally:
        dist.barrier()
