"""A layer's state keeps its meaning when it is converted, loaded, copied, assigned or pickled."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from release.cases import FILES
from support.layers import (
    LAYERS,
    OUTPUT_TOLERANCE,
    Problem,
    assert_identical,
    assert_matches,
    buffer_on,
    every_kind,
    on_ranks,
    on_two_ranks,
    shard,
)
from support.operations import exact, randn, relative_error
from torch import nn

import fp8overlap as fo

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DELAYED = fo.Recipe("delayed")


def trained(device):
    layer = fo.Linear(64, 128, device=device, recipe=DELAYED)
    layer(shard(0, device)).sum().backward()
    return layer


def quantised(device, scaling="tensor", dtype=E4M3, seed=0, shape=(256, 256)):
    weight = randn(seed, *shape, device=device) * 3**seed
    return fo.Linear.from_quantized(fo.quantize(weight, scaling, dtype=dtype))


def contents(layer):
    """The type and a copy of the values of each tensor."""
    return {key: (str(t.dtype), t.float().tolist()) for key, t in layer.state_dict().items()}


CASTS = {
    "type float32": lambda model: model.type(torch.float32),
    "type bfloat16": lambda model: model.type(torch.bfloat16),
    "half": lambda model: model.half(),
    "there and back": lambda model: model.to("cpu", torch.float64).float(),
}


@pytest.mark.parametrize("cast", CASTS)
@pytest.mark.parametrize("build", [trained, quantised])
def test_casts_leave_histories_scales_and_fp8_weights_alone(device, build, cast):
    layer = build(device)
    kept = ["amax_history"] if build is trained else ["weight", "weight_scale"]
    before = contents(layer)
    CASTS[cast](nn.Sequential(layer)).to(device)
    after = contents(layer)
    assert [after[key] for key in kept] == [before[key] for key in kept]
    if build is trained:
        assert layer.weight.dtype == CASTS[cast](nn.Linear(1, 1)).weight.dtype


def test_to_empty_leaves_no_garbage_in_the_history(device):
    layer = trained(device)
    history = layer.amax_history.clone()
    assert_identical(layer.to_empty(device=device).amax_history, history)


UNFIT = {
    "another type": ({"dtype": E5M2}, "float8_e5m2 in the checkpoint.*assign=True"),
    "row scales": ({"scaling": "row"}, r"\[256, 1\] in the checkpoint.*'tensor' scaling"),
    "block scales": ({"scaling": "128x128"}, r"\[2, 2\] in the checkpoint.*'tensor' scaling"),
    "another shape": ({"shape": (128, 256)}, r"size mismatch, \[128, 256\] in the checkpoint"),
}


@pytest.mark.parametrize("case", UNFIT)
@pytest.mark.parametrize("assign", [False, True])
def test_fp8_state_that_does_not_fit_changes_nothing(device, case, assign):
    options, message = UNFIT[case]
    layer, source = quantised(device), quantised(device, seed=1, **options)
    if assign and case == "another type":
        layer.load_state_dict(source.state_dict(), assign=True)
        x = randn(2, 32, 256, device=device)
        assert_identical(layer(x), source(x))
        return
    before = contents(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(source.state_dict(), assign=assign)
    assert contents(layer) == before


def test_an_fp8_weight_needs_its_scales(device):
    layer, weight = quantised(device), quantised(device, seed=1).weight
    before = contents(layer)
    with pytest.raises(RuntimeError, match="has no weight_scale"):
        layer.load_state_dict({"weight": weight}, strict=False)
    assert contents(layer) == before


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.int8])
def test_no_quantised_weight_loads_into_a_wide_one(dtype):
    with pytest.raises(RuntimeError, match=f"weight is {dtype} in the checkpoint"):
        fo.Linear(64, 128, False).load_state_dict({"weight": torch.ones(128, 64).to(dtype)})


def test_a_history_of_another_shape_is_refused(device):
    layer = trained(device)
    with pytest.raises(RuntimeError, match=r"amax_history has shape \[16\]"):
        layer.load_state_dict(layer.state_dict() | {"amax_history": torch.ones(16)})


@on_two_ranks
@every_kind
@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("assign", [False, True])
def test_a_meta_layer_is_quantised_and_takes_fp8_slices(device, kind, scaling, assign):
    problem, recipe = Problem(device, kind), fo.Recipe(scaling)
    source = problem.layer(recipe).quantize_weight_()
    layer = LAYERS[kind](
        source.in_features, source.out_features, device="meta", dtype=torch.bfloat16,
        recipe=recipe, **problem.options,
    ).quantize_weight_()  # fmt: skip
    if not assign:
        layer.to_empty(device=device)
    layer.load_state_dict(source.state_dict(), assign=assign)
    x = problem.local(problem.full_x, "x")
    assert_identical(layer(x), source(x))


@on_two_ranks
@every_kind
@pytest.mark.parametrize("scaling", ["tensor", "row"])
@pytest.mark.parametrize("other", [1e5, float("nan")])
def test_from_quantized_scales_each_token_by_itself(device, kind, scaling, other):
    problem = Problem(device, kind, bias=False)
    expected = problem.expected()["y0"][::2]
    problem.full_x[1::2] *= other
    weight = fo.quantize(problem.full_weights[0].to(device), scaling)
    layer = LAYERS[kind].from_quantized(weight, **problem.options)
    y = layer(problem.local(problem.full_x, "x"))
    assert_matches({"y": y[::2]}, {"y": expected})
    assert LAYERS[kind].from_quantized(weight, recipe=fo.Recipe()).recipe == fo.Recipe()


def test_an_assigned_weight_gets_an_empty_history(device):
    layer, x = trained(device), shard(0, device)
    layer.weight = layer.weight
    assert layer.amax_history.any()
    layer.weight, layer.bias = nn.Parameter(layer.weight * 100), None
    assert relative_error(layer(x), exact(x) @ exact(layer.weight).t()) <= OUTPUT_TOLERANCE


def test_a_wide_weight_assigned_to_a_quantised_layer_is_named(device):
    layer = quantised(device)
    layer.weight = nn.Parameter(layer.weight.bfloat16())
    with pytest.raises(TypeError, match=r"Linear: .* weight is now torch.bfloat16"):
        layer(randn(2, 32, 256, device=device))


@pytest.mark.parametrize("twin_of", ["a shallow copy", "a tied weight"])
def test_quantising_a_layer_leaves_its_twin_alone(device, twin_of):
    layer, x = trained(device), shard(0, device)
    twin = copy.copy(layer) if twin_of == "a shallow copy" else trained(device)
    twin.weight = layer.weight
    before, expected = contents(layer), layer(x)
    assert twin.quantize_weight_().weight.dtype == E4M3
    assert contents(layer) == before
    assert_identical(layer(x), expected)


def unpickled(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def pickled(layer):
    torch.save(layer, file := io.BytesIO())
    return file.getvalue()


def released(name, rank, device):
    return torch.load(FILES / f"{name}.layer.rank{rank}.pt", device, weights_only=False)


@on_ranks(4)
@pytest.mark.parametrize("name", ["column_delayed", "row_fp8"])
def test_a_pickle_of_two_ranks_is_refused_on_four(device, name):
    rank = dist.get_rank()
    layer = released(name, rank % 2, device)
    with pytest.raises(RuntimeError, match=f"rank {rank % 2} of 2, but this is rank {rank} of 4"):
        layer(randn(0, 8, 8, 144, device=device))


def test_without_a_process_group_a_pickle_can_be_read_but_not_run(device):
    layer = released("column_delayed", 1, device)
    stored = torch.load(FILES / "column_delayed.state.rank1.pt", device)
    assert_identical(dict(layer.state_dict()), dict(stored))
    with pytest.raises(RuntimeError, match=r"rank 1 of 2, but its group does not exist.* is 1"):
        layer(randn(0, 8, 8, 144, device=device))


@on_two_ranks
@every_kind
def test_a_pickle_runs_only_on_its_own_rank(device, kind):
    problem, rank, files = Problem(device, kind), dist.get_rank(), [None, None]
    layer, x = problem.layer(fo.Recipe(), group=None), problem.local(problem.full_x, "x")
    dist.all_gather_object(files, pickled(layer))
    with pytest.raises(RuntimeError, match=f"rank {1 - rank} of 2, but this is rank {rank} of 2"):
        unpickled(files[1 - rank])(x)
    assert_identical(unpickled(files[rank])(x), layer(x))


@on_two_ranks
def test_a_pickle_is_refused_in_another_group_of_its_name(device):
    layer = fo.ColumnParallelLinear(64, 128, device=device, group=dist.new_group(backend="gloo"))
    x = shard(0, device)
    assert_identical(unpickled(pickled(layer))(x), layer(x))
    layer._members = [0, 2]  # As in a job whose first group held other ranks.
    with pytest.raises(RuntimeError, match=r"global ranks \[0, 2\], and here has \[0, 1\]"):
        unpickled(pickled(layer))(x)


@on_two_ranks
def test_a_pickle_may_be_opened_before_its_group_exists(device):
    layer, x = fo.ColumnParallelLinear(64, 128, device=device), shard(0, device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: False)
        early, compiled = (unpickled(pickled(layer)) for _ in range(2))
    compiled.compile(backend="aot_eager", fullgraph=True)
    assert_identical([early(x), compiled(x)], [layer(x)] * 2)


@on_two_ranks
def test_a_layer_on_a_user_buffer_is_copied_but_not_pickled(device):
    layer = fo.ColumnParallelLinear(64, 128, device=device, group=buffer_on(device))
    x = shard(0, device)
    assert_identical([copy.copy(layer)(x), copy.deepcopy(layer)(x)], [layer(x)] * 2)
    with pytest.raises(TypeError, match=r"ColumnParallelLinear: .* UserBuffer.*state_dict\(\)"):
        pickle.dumps(layer)
