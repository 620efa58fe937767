"""Files that 0.1.0 wrote still open, whole, and give the right results.

If a test here fails, change the code, not the files. Tests on ranks make all their calls before
they assert, so that a rank that fails leaves no peer waiting.
"""

import json
import pickle

import pytest
import torch
import torch.nn.functional as F

import fp8overlap as fo
from release import cases
from release.cases import FILES, MEGATRON, ONE_RANK, TWO_RANKS, path_of
from release.interface import run_command

CASES = ONE_RANK | TWO_RANKS | MEGATRON
RECIPE_DEFAULTS = {
    "scaling": "tensor",
    "grad_dtype": None,
    "fast_accum": None,
    "amax_history": 16,
    "margin": 0,
    "wire_dtype": None,
}
#: Relative errors: of FP8 results against FP64, and of results that differ by bf16's rounding.
FP8_TOLERANCE, BF16_TOLERANCE = 0.08, 0.01


def stored_state(name, rank=None):
    return torch.load(path_of(name, "state", rank), weights_only=True)


def stored_parameters(name):
    """The full weight and bias in FP64, from all ranks' state dicts and without the library."""
    case, dims = CASES[name], cases.sharded_dims(CASES[name])
    states = [stored_state(name, rank) for rank in range(cases.rank_and_world()[1])]
    weights = [state["weight"].double() for state in states]
    if case.fp8:
        for weight, state in zip(weights, states, strict=True):
            scale = state["weight_scale"].double()
            if case.fp8.endswith("x128"):
                scale = scale.repeat_interleave(128, 1)[:, : cases.DEPTH]
            weight *= scale
    full = {"weight": torch.cat(weights, dims["weight"])}
    if case.bias:
        biases = [state["bias"].double() for state in states]
        full["bias"] = biases[0] if dims["bias"] is None else torch.cat(biases)
    return full


def exact_results(name):
    case, dims = CASES[name], cases.sharded_dims(CASES[name])
    x, grad = (each.double() for each in cases.batch(case))
    leaves = {key: t.requires_grad_() for key, t in ({"x": x} | stored_parameters(name)).items()}
    y = F.linear(x, leaves["weight"], leaves.get("bias"))
    y.backward(grad)
    full = {"y": y.detach()} | {key: each.grad for key, each in leaves.items()}
    frozen = ("weight", "bias") if case.fp8 else ()
    return {key: cases.part(each, dims[key]) for key, each in full.items() if key not in frozen}


def assert_close(results, expected, tolerance):
    assert results.keys() == expected.keys()
    for key, result in results.items():
        result, reference = result.cpu(), expected[key].cpu().double()
        assert (result.dtype, result.shape) == (torch.bfloat16, reference.shape), key
        error = (result.double() - reference).norm() / reference.norm()
        assert error <= (BF16_TOLERANCE if key == "bias" else tolerance), (key, error)


def assert_same_tensors(tensors, stored):
    assert tensors.keys() == stored.keys()
    for key, tensor in tensors.items():
        assert tensor.dtype == stored[key].dtype, key
        assert torch.equal(tensor.cpu().double(), stored[key].double()), key


def assert_recipe(recipe, fields):
    assert {name: getattr(recipe, name) for name in RECIPE_DEFAULTS} == RECIPE_DEFAULTS | fields
    assert recipe == fo.Recipe(**fields)
    assert hash(recipe) == hash(fo.Recipe(**fields))


def local_state(layer):
    return {
        key: cases.as_released(key, each).clone() for key, each in cases.state_of(layer).items()
    }


def check_layer(layer, name, history="amax_history"):
    """It holds what was stored, computes with it, and carries the history on."""
    case, stored = CASES[name], stored_state(name)
    before = local_state(layer)
    results = cases.step(layer, case)
    assert_same_tensors(before, stored)
    tolerance = FP8_TOLERANCE if layer.recipe.scaling else BF16_TOLERANCE
    assert_close(results, exact_results(name), tolerance)
    if case.recipe.get("scaling") == "delayed":
        old, new = stored[history], local_state(layer)[history].cpu()
        assert old.all()
        assert torch.equal(new[:, 1:], old[:, :-1])
        # The last stored step had twice this input and gradient.
        assert torch.equal(new[:, 0], old[:, 0] / torch.tensor([2, 1, 2]))
    return results


def loaded_from_state(name, device, build=cases.build):
    layer = build(CASES[name], seed=50).to(device)
    layer.load_state_dict(stored_state(name))
    return layer


def check_whole_layer(name, device):
    case = CASES[name]
    layer = torch.load(path_of(name, "layer"), map_location=device, weights_only=False)
    twin = loaded_from_state(name, device)
    expected = cases.step(twin, case)
    assert_close(check_layer(layer, name), expected, BF16_TOLERANCE)
    assert type(layer) is getattr(fo, case.kind)
    assert (layer.out_features, layer.in_features) == cases.full_shape(case)
    assert {key: getattr(layer, key) for key in case.options or {}} == (case.options or {})
    assert_recipe(layer.recipe, case.recipe)
    assert layer.training == (not case.fp8)
    assert repr(layer) == repr(twin)
    # A cast of the layer leaves FP8 weights, scales and histories alone.
    assert_same_tensors(local_state(layer.to(torch.bfloat16)), local_state(twin.cpu()))


@pytest.mark.parametrize("name", ONE_RANK)
def test_a_state_dict(name, device):
    check_layer(loaded_from_state(name, device), name)


@pytest.mark.parametrize("name", ONE_RANK)
def test_a_whole_layer(name, device):
    check_whole_layer(name, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TWO_RANKS)
def test_each_ranks_state_dict(name, device):
    check_layer(loaded_from_state(name, device), name)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", TWO_RANKS)
def test_each_ranks_whole_layer(name, device):
    check_whole_layer(name, device)


@pytest.mark.gpu
@pytest.mark.megatron
@pytest.mark.ranks(2, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, batch="megatron")
@pytest.mark.parametrize("name", MEGATRON)
def test_megatrons_state_dict_with_its_extra_state(name, device):
    check_layer(loaded_from_state(name, device, cases.build_megatron), name, "_extra_state")


@pytest.mark.parametrize(("index", "fields"), list(enumerate(cases.RECIPES)))
def test_a_pickled_recipe(index, fields, device):
    recipe = pickle.loads((FILES / "recipes.pickle").read_bytes())[index]
    assert_recipe(recipe, fields)
    results = []
    for each in (recipe, fo.Recipe(**fields)):
        layer = loaded_from_state("tensor", device)
        layer.recipe = each
        results.append(cases.step(layer, CASES["tensor"]))
    assert_close(results[0], exact_results("tensor"), FP8_TOLERANCE)
    assert_close(*results, BF16_TOLERANCE)


@pytest.mark.parametrize("scaling", cases.WEIGHT_SCALINGS)
def test_a_pickled_quantized_tensor(scaling, device):
    name = f"fp8_{scaling}"
    weight = torch.load(path_of(name, "quantized"), map_location=device, weights_only=False)
    assert (type(weight), weight.scaling) == (fo.QuantizedTensor, scaling)
    assert torch.equal(weight.dequantize(torch.float64).cpu(), stored_parameters(name)["weight"])
    stored = stored_state(name)
    bias = stored.pop("bias").to(device)
    assert_same_tensors({"weight": weight.data, "weight_scale": weight.scale}, stored)
    check_layer(fo.Linear.from_quantized(weight, bias), name)


def test_benchs_json(capsys):
    path = FILES / "bench.json"
    stored = json.loads(path.read_text())
    assert run_command("bench", "--from-json", str(path)) == 0
    report = capsys.readouterr().out
    assert stored["rows"]
    assert [row for row in stored["rows"] if f"{row['us']:.1f}" not in report.split()] == []
    assert [text for text in (stored["device"], *stored["notes"]) if text not in report] == []
