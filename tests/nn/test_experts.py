"""``Experts``, ``experts`` and ``grouped_linear`` against plain loops in FP64."""

import copy
import io

import pytest
import torch
from support.blocks import ACTIVATIONS
from support.experts import (
    FP8_ERROR,
    NAMES,
    WIDE_ERROR,
    Mixture,
    Shape,
    assert_close,
    plain_experts,
    plain_grouped_linear,
    poison_the_allocator,
    quantized_stack,
)
from support.layers import assert_identical
from support.operations import randn, relative_error
from torch import nn
from torch.utils.checkpoint import checkpoint

import fp8overlap as fo
from fp8overlap._cli.bench.mixtures import MIXTURES
from fp8overlap._nn.grouped_block import HIDDEN, SAVED, GroupedBlock
from fp8overlap._nn.grouped_passes import GroupedBackward, GroupedForward
from fp8overlap._ops import prepared
from fp8overlap._ops.arguments import Arguments
from fp8overlap._ops.tokens import Tokens
from fp8overlap._schedule import builder
from fp8overlap._schedule.topology import Topology

SCALINGS = ["tensor", "row", "block", None]
every_recipe = pytest.mark.parametrize(
    "recipe", [*map(fo.Recipe, SCALINGS)], ids=lambda r: r.scaling or "wide"
)


def limit_of(recipe):
    return FP8_ERROR if recipe.scaling else WIDE_ERROR


@every_recipe
@pytest.mark.parametrize(
    "shape",
    [Shape(400, 2, 4, 256, 128), Shape(131, 3, 7, 100, 37), Shape(90, 1, 1, 72, 200, gated=False)],
    ids=str,
)
def test_output_and_gradients(device, recipe, shape):
    mixture = Mixture.make(shape, device)
    results = mixture.results(recipe=recipe)
    assert_close(results, mixture.exact(), limit_of(recipe))
    assert [results[key].dtype for key in NAMES] == [
        each.dtype for each in (mixture.x, mixture.x, *mixture[2:5])
    ]


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation, gated):
    mixture = Mixture.make(Shape(gated=gated), device, torch.float16)
    results = mixture.results(activation=activation, recipe=fo.Recipe(None))
    assert_close(results, mixture.exact(activation), WIDE_ERROR)


@every_recipe
def test_any_strides_and_leading_dimensions(device, recipe):
    mixture = Mixture.make(Shape(60), device, torch.float32)

    def scattered(tensor):
        tensor = tensor.unflatten(0, (6, 10)) if tensor.dim() == 2 else tensor
        room = tensor.new_empty(*tensor.shape[:-1], 2 * tensor.shape[-1] + 1)
        return room[..., 1::2].copy_(tensor)

    def transposed(tensor):
        return tensor.mT.contiguous().mT

    expected = mixture.results(recipe=recipe)
    assert_close(expected, mixture.exact(), limit_of(recipe))
    for layout in (scattered, transposed):
        results = Mixture(*map(layout, mixture)).results(recipe=recipe)
        assert_identical({key: results[key].reshape_as(expected[key]) for key in NAMES}, expected)


@every_recipe
def test_tensors_may_start_at_any_address(device, recipe):
    mixture = Mixture.make(Shape(), device)
    shifted = (each.new_empty(each.numel() + 1)[1:].view_as(each).copy_(each) for each in mixture)
    assert_identical(Mixture(*shifted).results(recipe=recipe), mixture.results(recipe=recipe))


@every_recipe
@pytest.mark.parametrize("chosen", [[0], [7], [2, 5]])
def test_experts_without_tokens_get_gradients_of_zero(device, recipe, chosen):
    mixture = Mixture.make(Shape(300, len(chosen), 8), device)
    mixture.ids[:] = torch.tensor(chosen)
    poison_the_allocator(device)
    results = mixture.results(recipe=recipe)
    assert_close(results, mixture.exact(), limit_of(recipe))
    idle = [expert for expert in range(8) if expert not in chosen]
    assert not results["gate_up_proj"][idle].any() and not results["down_proj"][idle].any()


@every_recipe
@pytest.mark.parametrize("shape", [Shape(0), Shape(5, 0), Shape(5)], ids=str)
def test_a_call_without_rows(device, recipe, shape):
    mixture = Mixture.make(shape, device)
    mixture.ids.fill_(-1)
    poison_the_allocator(device)
    results = mixture.results(recipe=recipe)
    assert results["y"].shape == mixture.x.shape
    assert not any(each.any() for each in results.values())


@every_recipe
@pytest.mark.parametrize("mark", [-1, 4])
def test_padding_tokens_may_hold_nan(device, recipe, mark):
    mixture = Mixture.make(Shape(200), device)
    is_real = torch.arange(200, device=device) % 3 > 0
    tokens = ("x", "ids", "weights", "grad")
    expected = mixture._replace(**{key: getattr(mixture, key)[is_real] for key in tokens})
    mixture.ids[~is_real] = mark
    for each in (mixture.x, mixture.weights, mixture.grad):
        each[~is_real] = torch.nan
    results = mixture.results(recipe=recipe)
    for key in NAMES[:3]:
        assert not results[key][~is_real].any()
        results[key] = results[key][is_real]
    assert_close(results, expected.results(recipe=recipe), 0.02)  # Another kernel may have run.


def test_an_expert_that_is_named_twice_counts_twice(device):
    mixture = Mixture.make(Shape(top_k=3), device)
    mixture.ids[:, 2] = mixture.ids[:, 0]
    assert_close(mixture.results(recipe=fo.Recipe(None)), mixture.exact(), WIDE_ERROR)


@pytest.mark.parametrize("bad", [-2, 65, 2**31 - 1, 2**32 + 1, -(2**40)])
def test_an_id_out_of_range_spoils_only_its_token(device, bad):
    mixture = Mixture.make(Shape(experts=64), device)
    expected = mixture.results()["y"]
    mixture.ids[3, 1] = bad
    y = mixture.results()["y"]
    assert y[3].isnan().all()
    assert torch.equal(y[4:], expected[4:]) and torch.equal(y[:3], expected[:3])


@pytest.mark.parametrize("scaling", SCALINGS[:3])
def test_no_scale_serves_two_tokens_or_two_experts(device, scaling):
    mixture = Mixture.make(Shape(64, 1, 4, 128, 128), device)
    mixture.ids[:, 0] = torch.arange(64) % 4
    mixture.x[5] *= 1e5
    mixture.gate_up[2] *= 1e5
    mixture.down[3] *= 1e5
    results, exact = mixture.results(recipe=fo.Recipe(scaling)), mixture.exact()
    quiet = [token for token in range(64) if token % 4 < 2 and token != 5]
    for key, part in (("y", quiet), ("x", quiet), ("gate_up_proj", 0), ("down_proj", 0)):
        assert relative_error(results[key][part], exact[key][part]) < FP8_ERROR, key


@every_recipe
def test_bits_repeat(device, recipe):
    is_gpu = device.type == "cuda"
    mixture = Mixture.make(Shape(3000, 4, 16, 512, 256) if is_gpu else Shape(), device)
    expected = mixture.results(recipe=recipe)
    for _ in range(100 if is_gpu else 2):
        assert_identical(mixture.results(recipe=recipe), expected)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("caches", [True, False])
def test_activation_checkpointing_gives_equal_bits(device, reentrant, caches):
    mixture = Mixture.make(Shape(), device)
    leaves = [each.requires_grad_() for each in (mixture.x, *mixture[2:5])]
    expected = mixture.results()
    y = checkpoint(fo.experts, *mixture[:5], use_reentrant=reentrant)
    if caches:  # The recomputation finds a cache that the first pass did not have.
        with fo.cache_weights():
            y.backward(mixture.grad)
    else:
        y.backward(mixture.grad)
    assert_identical(dict(zip(NAMES, (y, *(each.grad for each in leaves)), strict=True)), expected)


@every_recipe
@pytest.mark.parametrize("trained", range(4))
def test_each_gradient_alone(device, recipe, trained):
    mixture = Mixture.make(Shape(), device)
    expected = mixture.results(recipe=recipe)
    leaf = (mixture.x, *mixture[2:5])[trained].requires_grad_()
    fo.experts(*mixture[:5], recipe=recipe).backward(mixture.grad)
    assert torch.equal(leaf.grad, expected[NAMES[1 + trained]])


@every_recipe
@pytest.mark.parametrize("shape", [Shape(), Shape(hidden=45, ffn=23)], ids=str)
def test_main_gradients_are_added_to(device, recipe, shape):
    mixture = Mixture.make(shape, device)
    layer = fo.Experts.from_weights(*mixture[3:5], recipe=recipe)
    for weight in layer.parameters():
        weight.main_grad = torch.ones_like(weight, dtype=torch.float32)
    for _ in range(2):
        layer(*mixture[:3]).backward(mixture.grad)
    expected = mixture.results(recipe=recipe)
    for name, weight in layer.named_parameters():
        assert weight.grad is None
        assert relative_error((weight.main_grad - 1) / 2, expected[name]) < 3e-3


@every_recipe
def test_cached_weights_give_equal_bits_and_follow_changes(device, recipe):
    mixture = Mixture.make(Shape(), device)
    expected = mixture.results(recipe=recipe)
    with fo.cache_weights():
        for _ in range(2):
            assert_identical(mixture.results(recipe=recipe), expected)
        mixture.down.mul_(2)
        assert torch.equal(mixture.results(recipe=recipe)["y"], 2 * expected["y"])


def test_autocast(device):
    mixture = Mixture.make(Shape(), device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        results = mixture.results()
    assert [results[key].dtype for key in NAMES] == [torch.bfloat16] + [torch.float32] * 4
    assert_close(results, mixture.exact(), FP8_ERROR)


@pytest.mark.parametrize("scaling", SCALINGS[:3])
def test_it_saves_the_fp8_tokens_and_the_output_of_gate_and_up(device, scaling):
    shape = Shape(256, 2, 4, 512, 128)
    mixture, sizes = Mixture.make(shape, device), []
    layer = fo.Experts.from_weights(*mixture[3:5], recipe=fo.Recipe(scaling))
    parameters = {each.data_ptr() for each in layer.parameters()}

    def count(tensor):
        sizes.append(0 if tensor.data_ptr() in parameters else tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        layer(mixture.x.requires_grad_(), *mixture[1:3])
    needed = shape.tokens * (shape.hidden + shape.top_k * 2 * shape.ffn * 2)
    assert needed <= sum(sizes) <= 1.05 * needed


def test_saved_tensors_may_be_offloaded(device):
    mixture = Mixture.make(Shape(), device)
    expected = mixture.results()
    with torch.autograd.graph.save_on_cpu():
        assert_identical(mixture.results(), expected)


@pytest.mark.parametrize("scaling", ["tensor", "row", "128x128"])
@pytest.mark.parametrize("shape", [Shape(1, 2, 8, 256, 128), Shape(330, 2, 3, 200, 75)], ids=str)
def test_fp8_weights(device, scaling, shape):
    mixture = Mixture.make(shape, device)
    stacks = [quantized_stack(each, scaling) for each in mixture[3:5]]
    layer = fo.Experts.from_weights(*stacks)
    assert [each.dtype for each in layer.parameters()] == [torch.float8_e4m3fn] * 2
    exact = mixture._replace(gate_up=stacks[0].dequantize(), down=stacks[1].dequantize()).exact()
    x, weights = mixture.x.requires_grad_(), mixture.weights.requires_grad_()
    y = layer(x, mixture.ids, weights)
    assert torch.equal(y, fo.experts(x, mixture.ids, weights, *stacks))
    y.backward(mixture.grad)
    assert_close({"y": y, "x": x.grad}, exact, FP8_ERROR)
    assert shape.tokens == 1 or relative_error(weights.grad, exact["expert_weights"]) < FP8_ERROR


@pytest.mark.parametrize("scaling", ["tensor", "row", "128x128"])
def test_weights_that_were_quantised_in_one_piece(device, scaling):
    mixture = Mixture.make(Shape(hidden=128, ffn=64), device)
    stacks = [fo.quantize(each, scaling) for each in mixture[3:5]]
    y = fo.Experts.from_weights(*stacks)(*mixture[:3])
    assert torch.equal(y, fo.experts(*mixture[:3], *stacks))
    assert relative_error(y, mixture.exact()["y"]) < FP8_ERROR


@pytest.mark.parametrize("scaling", SCALINGS[:3])
def test_a_quantised_layer_is_saved_loaded_and_converted(device, scaling):
    mixture, recipe = Mixture.make(Shape(), device), fo.Recipe(scaling)
    layer = fo.Experts.from_weights(*mixture[3:5], recipe=recipe).quantize_weight_()
    y = layer(*mixture[:3])
    assert relative_error(y, mixture.exact()["y"]) < FP8_ERROR
    empty = fo.Experts(4, 64, 48, recipe=recipe, device="meta").quantize_weight_()
    empty.to_empty(device=device).load_state_dict(layer.state_dict())
    torch.save(layer, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (empty, unpickled, copy.deepcopy(layer).half().cpu().to(device)):
        assert torch.equal(twin(*mixture[:3]), y)
    with pytest.raises(RuntimeError, match="quantize_weight_"):
        fo.Experts(4, 64, 48).load_state_dict(layer.state_dict())


def test_the_layer_is_drawn_like_linear_layers(device):
    layer = fo.Experts(3, 256, 64, gated=False, device="meta")
    x, ids = torch.empty(5, 256, device="meta"), torch.empty(5, 2, dtype=torch.int64, device="meta")
    assert layer(x, ids, ids.float()).shape == x.shape
    layer.to_empty(device=device).reset_parameters()
    assert [list(each.shape) for each in layer.parameters()] == [[3, 64, 256], [3, 256, 64]]
    for weight, like in zip(
        layer.parameters(), (nn.Linear(256, 64), nn.Linear(64, 256)), strict=True
    ):
        assert weight.std().item() == pytest.approx(like.weight.std().item(), rel=0.03)


@pytest.mark.parametrize("scaling", ["tensor", None])
def test_one_compiled_graph_serves_all_token_counts(device, scaling):
    recipe = fo.Recipe(scaling)
    torch.compiler.reset()
    compiled = torch.compile(fo.experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, tokens in enumerate((70, 33, 150)):
        mixture = Mixture.make(Shape(tokens), device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_identical(
                mixture.results(compiled, recipe=recipe), mixture.results(recipe=recipe)
            )


def test_inductor(device):
    mixture = Mixture.make(Shape(), device)
    assert_identical(mixture.results(torch.compile(fo.experts, fullgraph=True)), mixture.results())


@pytest.mark.parametrize("is_fp8", [False, True])
def test_an_exported_layer_serves_all_token_counts(device, is_fp8):
    first, second = (Mixture.make(Shape(tokens), device) for tokens in (70, 333))
    layer = fo.Experts.from_weights(*first[3:5])
    layer = layer.quantize_weight_() if is_fp8 else layer
    shapes = [{0: torch.export.Dim("tokens")}] * 3
    program = torch.export.export(layer, tuple(first[:3]), dynamic_shapes=shapes)
    assert torch.equal(program.module()(*second[:3]), layer(*second[:3]))


def test_a_compiled_layer_adds_to_main_gradients(device):
    mixture = Mixture.make(Shape(), device)
    layer = fo.Experts.from_weights(*mixture[3:5])
    for weight in layer.parameters():
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    torch.compile(layer, fullgraph=True, backend="aot_eager")(*mixture[:3]).backward(mixture.grad)
    grads = {name: weight.main_grad for name, weight in layer.named_parameters()}
    assert_close(grads, mixture.results(), 3e-3)


@pytest.mark.gpu
@every_recipe
@pytest.mark.parametrize("tokens", [4, 600])
def test_a_captured_graph_is_right_under_any_later_routing(device, recipe, tokens):
    mixture = Mixture.make(Shape(tokens, 2, 8, 256, 128), device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        mixture.results(recipe=recipe)
    with torch.cuda.graph(graph, stream=stream):
        results = mixture.results(recipe=recipe)
    for ids in (mixture.ids.flip(0), 7 - mixture.ids, 7, -1):
        mixture.ids[:] = ids
        graph.replay()
        assert_identical(results, mixture.results(recipe=recipe))


@pytest.mark.gpu
def test_the_host_never_waits(device):
    mixture = Mixture.make(Shape(), device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(10**9)
        mixture.results()
        assert not torch.cuda.current_stream().query()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [Shape(56000, 8, 8, 7168, 128), Shape(512, 2, 160, 7168, 2048)], ids=str
)
def test_matrices_of_more_than_two_billion_elements(device, shape):
    tokens, top_k, experts, hidden, ffn, _ = shape

    def normal(std, *size):
        return torch.empty(size, device=device, dtype=torch.bfloat16).normal_(0, std)

    weights, ids = torch.rand(tokens, experts, device=device).topk(top_k)
    ids[::2, 0] = experts - 1
    stacks = normal(hidden**-0.5, experts, 2 * ffn, hidden), normal(ffn**-0.5, experts, hidden, ffn)
    mixture = Mixture(normal(1, tokens, hidden), ids, weights, *stacks, normal(1, tokens, hidden))
    results = mixture.results()
    # The last expert has the rows and the weights that lie furthest out.
    last = Mixture(mixture.x, ids - (experts - 1), weights, *(w[-1:] for w in stacks), mixture.grad)
    for key, exact in list(last.results(plain_experts).items())[3:]:
        assert relative_error(results[key][-1:], exact) < FP8_ERROR, key
    x, weights = (each[-8:].requires_grad_() for each in (mixture.x, weights))
    y = plain_experts(x, ids[-8:], weights, *stacks)
    exact = y, *torch.autograd.grad(y, (x, weights), mixture.grad[-8:])
    for key, expected in zip(NAMES[:3], exact, strict=True):
        assert relative_error(results[key][-8:], expected) < 1.5 * FP8_ERROR, key


def test_the_debugging_flag_prints_the_steps(device, capfd):
    with fo.debug_alignment():
        Mixture.make(Shape(), device).results()
    printed = capfd.readouterr().err
    assert all(step in printed for step in ("Route", "GroupedGemm", "GroupedWeightGrad"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda m: m._replace(ids=m.weights, weights=m.ids), TypeError, "weights first"),
        (lambda m: m._replace(ids=m.ids[:-1]), ValueError, r"both must be \[70, top_k\]"),
        (lambda m: m._replace(x=m.x[:, :32]), ValueError, "hidden size"),
        (lambda m: m._replace(x=m.x.double()), TypeError, "cast it"),
        (lambda m: m._replace(down=m.down.mT), ValueError, "Transpose"),
        (lambda m: m._replace(down=m.down[0]), ValueError, r"\[experts, out_features"),
        (lambda m: m._replace(ids=m.ids.to("meta")), ValueError, "one device"),
        (lambda m: m._replace(ids=m.ids.tolist()), TypeError, "expert_ids is a list"),
        (lambda m: m._replace(down=fo.quantize(m.down)), ValueError, "or neither"),
        (
            lambda m: (*m[:3], *(fo.quantize(w, "128x128") for w in m[3:5])),
            ValueError,
            "two experts",
        ),
        (
            lambda m: (*m[:3], *(fo.quantize(w, "1x128") for w in m[3:5])),
            ValueError,
            "experts take",
        ),
    ],
)
def test_bad_arguments_are_named(device, change, error, message):
    with pytest.raises(error, match=message):
        fo.experts(*change(Mixture.make(Shape(), device))[:5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": fo.Recipe("delayed")}, "delayed"),
        ({"activation": "tanh"}, "activation is 'tanh'"),
        ({"num_experts": 1025}, "at most 1024"),
        ({"ffn_size": 0}, "positive"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fo.Experts(**{"num_experts": 2, "hidden_size": 16, "ffn_size": 16} | options)


def test_weights_that_a_layer_cannot_take_are_named():
    stacks = torch.ones(2, 32, 16), torch.ones(2, 16, 16)
    with pytest.raises(TypeError, match="with their scales in a QuantizedTensor"):
        fo.Experts.from_weights(*(w.to(torch.float8_e4m3fn) for w in stacks), dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="gated is False, but gate_up_proj has 32 rows"):
        fo.Experts.from_weights(*stacks, gated=False)
    assert fo.Experts.from_weights(*stacks, gated=True).gated


def test_too_many_choices_are_refused(device):
    x, weights = (torch.ones(1, 1, device=device).expand(2**16, n) for n in (16, 2**15))
    ids = torch.zeros(1, 1, dtype=torch.int32, device=device).expand_as(weights)
    with pytest.raises(ValueError, match="2147483648 choices"):
        fo.Experts(2, 16, 16, device=device)(x, ids, weights)


def grouped_results(function, x, weight, offsets, grad, **options):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = function(x, weight, offsets, **options)
    return dict(zip("yxw", (y, *torch.autograd.grad(y, (x, weight), grad.to(y))), strict=True))


@every_recipe
@pytest.mark.parametrize(("n", "k"), [(256, 128), (37, 100)])
@pytest.mark.parametrize("ends", [[0, 300, 301, 430], [10, 10, 129, 200], [0, 0, 0, 0]], ids=str)
def test_grouped_linear(device, recipe, n, k, ends):
    x, weight = randn(0, 430, k, device=device), randn(1, 4, n, k, device=device)
    grad, offsets = randn(2, 430, n, device=device), torch.tensor(ends, device=device).int()
    exact = grouped_results(plain_grouped_linear, x.double(), weight.double(), offsets, grad)
    x[ends[-1] :] = grad[ends[-1] :] = torch.nan
    poison_the_allocator(device)
    results = grouped_results(fo.grouped_linear, x, weight, offsets, grad, recipe=recipe)
    for key, result in results.items():
        assert not result[exact[key] == 0].any(), key
        assert not ends[-1] or relative_error(result, exact[key]) < 0.6 * limit_of(recipe), key


@pytest.mark.parametrize("ends", [[20, 10, 30], [10, 20, 41], [-5, 10, 20]], ids=str)
def test_bad_offsets_give_nan(device, ends):
    x, weight = randn(0, 40, 32, device=device), randn(1, 3, 48, 32, device=device)
    assert fo.grouped_linear(x, weight, torch.tensor(ends, device=device).int()).isnan().all()


def test_grouped_linear_with_fp8_weights_compiles(device):
    x, offsets = randn(0, 40, 32, device=device), torch.tensor([5, 5, 40], device=device).int()
    weight = quantized_stack(randn(1, 3, 48, 32, device=device), "128x128")
    y = torch.compile(fo.grouped_linear, fullgraph=True, backend="aot_eager")(x, weight, offsets)
    exact = plain_grouped_linear(x.double(), weight.dequantize(torch.float64), offsets)
    assert relative_error(y, exact) < 0.035


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        (torch.tensor([1, 2, 3]), TypeError, "dtype=torch.int32"),
        (torch.tensor([0, 1, 2, 3]).int(), ValueError, "leading 0"),
    ],
)
def test_bad_offsets_are_named(offsets, error, message):
    with pytest.raises(error, match=message):
        fo.grouped_linear(torch.ones(3, 16), torch.ones(3, 16, 16), offsets)


@every_recipe
def test_only_the_last_backward_pass_overwrites_what_was_saved(device, recipe, monkeypatch):
    monkeypatch.setattr(builder, "_PACKED_ALONE_BYTES", 0)
    prepared.cache.clear()
    mixture, saved = Mixture.make(Shape(500, 2, 2, 64, 128), device), []
    leaves = [each.requires_grad_() for each in (mixture.x, *mixture[2:5])]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = fo.experts(*mixture[:5], recipe=recipe)
    hidden = next(each for each in saved if each.shape == (1000, 256))
    before = hidden.clone()
    first = torch.autograd.grad(y, leaves, mixture.grad, retain_graph=True)
    assert torch.equal(hidden, before)
    assert_identical(torch.autograd.grad(y, leaves, mixture.grad), first)
    assert not torch.equal(hidden, before)
    assert_close(dict(zip(NAMES[1:], first, strict=True)), mixture.exact(), limit_of(recipe))


#: The peaks of compiled bf16 on the benchmark's shapes, as measured on an H100.
BF16_PEAK_MIB = dict(zip(MIXTURES, (1664, 1344, 1856, 3008, 4320, 3840), strict=True))


@pytest.mark.cpu
@pytest.mark.parametrize("shape", MIXTURES, ids=str)
def test_backward_of_real_shapes_needs_less_memory_than_compiled_bf16(shape):
    tokens, top_k, experts, hidden, ffn = shape
    sizes = (tokens, hidden), (tokens, top_k), (experts, 2 * ffn, hidden), (experts, hidden, ffn)
    tensors = {
        name: torch.empty(size, dtype=torch.bfloat16)
        for name, size in zip(NAMES[1:], sizes, strict=True)
    }
    layout = Tokens(0, 1, 0, None), False, "auto"
    block = GroupedBlock("", fo.Recipe()._precision, "", torch.bfloat16, "silu", *layout)
    forward = GroupedForward(block, True, True)
    for name, result in forward.saved_results(tensors, sizes[0]).items():
        tensors[name] = result.like(tensors["x"])
    tensors["grad"], wanted = tensors["x"], frozenset(NAMES[1:])
    call = GroupedBackward(forward, sizes[0], wanted, frozenset(), frozenset([HIDDEN]))
    results = call.results(tensors)
    schedule = call.plan(Arguments("", Topology(), tensors, results))
    # The output is as large as its gradient.
    held = [tensors[key] for key in ("grad", SAVED, HIDDEN)]
    held += [each.like(tensors["x"]) for each in results.values()]
    assert (schedule.scratch_bytes + sum(each.nbytes for each in held)) >> 20 < BF16_PEAK_MIB[shape]
