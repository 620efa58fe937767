"""``from_pretrained`` on checkpoints that transformers and compressed-tensors write and read."""

import contextlib
import copy
import functools
import io
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.operations import of_all_ranks, relative_error, shared_folder
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import fp8overlap as fo

from .test_dtensor import whole
from .test_full_size import BOTH, assert_generates_alike, assert_trains_alike, varied
from .test_huggingface import ATTENTION, BF16, BF16_ERROR, MLP, tiny, tokens

#: Of logits, beside the dequantised model's: only the layers' inputs are rounded. Wrong scales
#: give 0.3 or more.
INPUT_ERROR = 0.08
#: Two blocks of 128 in each dimension of each weight.
BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_attention_heads": 2}


@contextlib.contextmanager
def checkpoint(write):
    with shared_folder() as folder:
        if dist.get_rank() == 0:
            write(Path(folder))
        dist.all_reduce(torch.zeros(1))
        yield Path(folder)


def uneven(plain):
    """Gives rows and blocks different magnitudes, so that a misplaced scale shows."""
    with torch.no_grad():
        for layer in plain.model.layers.modules():
            if isinstance(layer, nn.Linear):
                rows, cols = layer.weight.shape
                layer.weight.mul_(torch.linspace(0.3, 2, rows)[:, None])
                layer.weight.mul_(torch.linspace(1.5, 0.3, cols))
    return plain


def write_compressed(plain, preset, folder):
    """With compressed-tensors' own quantiser, compressor and config writer."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.compressors import compress_module
    from compressed_tensors.quantization.utils import calculate_qparams

    model = copy.deepcopy(plain)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    layers = [each for each in model.model.modules() if isinstance(each, nn.Linear)]
    inputs = {}
    for layer in layers:
        layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]}))
    with torch.no_grad():
        model(tokens(1))
        quantization.apply_quantization_config(model, config)
        for layer in layers:
            scheme, weight = layer.quantization_scheme, layer.weight
            grid = [*layer.weight_scale.shape, 1][:2]
            amax = weight.view(grid[0], len(weight) // grid[0], grid[1], -1).abs().amax((1, 3))
            scale = calculate_qparams(-amax, amax, scheme.weights)[0]
            layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
            if hasattr(layer, "input_scale"):
                layer.input_scale.fill_(2 * inputs[layer].abs().max() / 448)
    compressor = ModelCompressor.from_pretrained_model(model)
    for layer in layers:  # compress_model would wait for the other ranks.
        compress_module(layer)
    compressor.quantization_config.quantization_status = quantization.QuantizationStatus.COMPRESSED
    model.save_pretrained(folder)
    compressor.update_config(folder)


def write_fp8(plain, scaling, folder):
    """quant_method "fp8": by block it is DeepSeek's and Qwen3's format. "static" is by tensor.

    Returns the dequantised model.
    """
    from safetensors.torch import save_file
    from transformers import FineGrainedFP8Config

    state, plain = {}, copy.deepcopy(plain)
    for key, value in plain.state_dict().items():
        state[key] = value
        if key.endswith("proj.weight"):
            extents = {"block": (128, 128), "row": (1, value.shape[1]), "static": value.shape}
            rows, cols = extents[scaling]
            blocks = value.unflatten(0, (-1, rows)).unflatten(2, (-1, cols))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            data = (blocks / scale).to(torch.float8_e4m3fn)
            blocks.copy_(data.float() * scale)
            state[key], state[f"{key}_scale_inv"] = (
                data.view(value.shape),
                scale[:, 0, :, 0].clone(),
            )
            if scaling == "static":
                state[key.replace("weight", "activation_scale")] = torch.tensor(1 / 64)
    plain.config.quantization_config = FineGrainedFP8Config(
        weight_block_size=(128, 128) if scaling == "block" else None,
        modules_to_not_convert=["lm_head"],
    )
    if dist.get_rank() == 0:
        plain.config.save_pretrained(folder)
        save_file(state, folder / "model.safetensors", {"format": "pt"})
    dist.all_reduce(torch.zeros(1))
    return plain


def dequantised(folder):
    """As transformers reads it."""
    import transformers

    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    kind = (
        transformers.FineGrainedFP8Config
        if method == "fp8"
        else transformers.CompressedTensorsConfig
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=kind(dequantize=True), dtype=torch.float32
    )
    plain = type(loaded)(loaded.config)  # Without the hooks that round its inputs.
    assert not plain.load_state_dict(loaded.state_dict(), strict=False).missing_keys
    return plain


def edit_tensors(folder, change):
    from safetensors.torch import load_file, save_file

    state = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    change(state)
    save_file(state, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "options"), [("llama", BOTH), ("phi3", {}), ("gpt2", BOTH)])
def test_a_loaded_model_is_the_saved_one(device, family, options):
    plain = varied(tiny(family, tie_word_embeddings=family != "phi3", vocab_size=97))
    plain.generation_config.max_length = 77

    def write(folder):
        plain.save_pretrained(folder, max_shard_size="1GB" if family == "gpt2" else "100KB")
        if family == "gpt2":
            edit_tensors(folder, as_published)

    def as_published(state):
        """Without the base model's prefix, and with the tied head written out."""
        state.update({key.removeprefix("transformer."): state.pop(key) for key in list(state)})
        state["lm_head.weight"] = state["wte.weight"].clone()

    with checkpoint(write) as folder:
        model = fo.from_pretrained(folder, recipe=BF16, **options)
        assert fo.from_pretrained(folder, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert isinstance(model, type(plain))
    assert (model.training, model.device.type) == (False, device.type)
    assert model.generation_config.max_length == 77
    assert len(model.parallelize_report.converted) == (
        16 if family == "llama" else 8 + len(options)
    )
    state = {name: whole(each) for name, each in model.state_dict().items()}
    torch.testing.assert_close(state, dict(plain.state_dict()), rtol=0, atol=0)
    assert_trains_alike(model, plain, device, tokens(1))
    assert_generates_alike(model, plain, device)


def with_adapter(folder, target=None):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).save_pretrained(
        target or folder
    )


def with_base_elsewhere(folder):
    (base := folder / "base").mkdir()
    for path in folder.glob("*.*"):
        path.rename(base / path.name)
    with_adapter(base, folder)


def without_dtype(folder):
    edit_config(folder, dtype=None)
    edit_tensors(folder, lambda state: state.update({k: v.bfloat16() for k, v in state.items()}))


def with_sampling_in_the_config(folder):
    (folder / "generation_config.json").unlink()
    edit_config(folder, do_sample=True, temperature=0.3)


def as_pickle(folder):
    from safetensors.torch import load_file

    (inner := folder / "inner").mkdir()
    torch.save(load_file(folder / "model.safetensors"), inner / "pytorch_model.half.bin")
    (folder / "config.json").rename(inner / "config.json")


def with_other_names(folder):
    edit_tensors(folder, lambda s: s.update({k.replace("mlp", "ffn"): s.pop(k) for k in list(s)}))


#: For each form of a folder: its family, how it differs from a fresh one, and how to load it.
FORMS = {
    "an adapter beside the weights": ("llama", with_adapter, {}),
    "only an adapter": ("llama", with_base_elsewhere, {}),
    "no dtype in the config": ("llama", without_dtype, {}),
    "sampling settings in the config": ("llama", with_sampling_in_the_config, {"dtype": "auto"}),
    "a tie that the weights contradict": (
        "llama",
        lambda folder: edit_config(folder, tie_word_embeddings=True),
        {},
    ),
    "a pickle": ("llama", as_pickle, {"subfolder": "inner", "variant": "half"}),
    "names of one's own": ("llama", with_other_names, {"key_mapping": {"ffn": "mlp"}}),
    "other options": (
        "llama",
        None,
        {"attn_implementation": "eager", "cache_dir": "unused", "rms_norm_eps": 0.1},
    ),
    "a renamed head": ("gpt_neox", None, {}),
    "a tensor for each expert": ("mixtral", None, {}),
}


def assert_same_model(model, expected):
    def tensors(each):
        return {
            key: (whole(value.detach()).cpu(), value.requires_grad)
            for key, value in (*each.named_parameters(), *each.named_buffers())
        }

    torch.testing.assert_close(tensors(model), tensors(expected), rtol=0, atol=0)
    assert type(model).__name__ == type(expected).__name__
    assert model.config.to_dict() == expected.config.to_dict()
    assert model.config._attn_implementation == expected.config._attn_implementation


@pytest.mark.ranks(2)
@pytest.mark.parametrize("form", FORMS)
def test_a_folder_loads_as_transformers_loads_it(device, form):
    from transformers import AutoModelForCausalLM

    family, change, options = FORMS[form]
    plain = varied(tiny(family, num_hidden_layers=1))
    with checkpoint(lambda f: (plain.save_pretrained(f), change and change(f))) as folder:
        expected = AutoModelForCausalLM.from_pretrained(folder, **options)
        model = fo.from_pretrained(folder, recipe=BF16, shard_vocab=True, **options)
        assert_same_model(model, expected)
        assert model.generation_config == expected.generation_config
        logits = model(tokens(1, device)).logits.cpu()
        assert relative_error(logits, expected(tokens(1)).logits) <= BF16_ERROR
        model.save_pretrained(folder / "again")
        again = {key: value for key, value in options.items() if key == "key_mapping"}
        reloaded = AutoModelForCausalLM.from_pretrained(folder / "again", **again)
        torch.testing.assert_close(reloaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_modules_that_a_model_keeps_in_fp32_stay_so(device):
    plain = varied(tiny(num_hidden_layers=1))
    with (
        checkpoint(plain.save_pretrained) as folder,
        mock.patch.object(type(plain), "_keep_in_fp32_modules_strict", ["model.norm", "lm_head"]),
    ):
        model = fo.from_pretrained(folder, dtype=torch.bfloat16, **BOTH)
        assert_same_model(model, type(plain).from_pretrained(folder, dtype=torch.bfloat16))
    assert model.lm_head.weight.dtype == torch.float32
    assert model(tokens(1, device)).logits.isfinite().all()


@pytest.mark.ranks(2)
def test_a_tensor_that_transformers_splits_is_sharded_only_afterwards(device):
    """NomicBERT's files hold the query, key and value weights as one tensor."""
    from transformers import NomicBertConfig, NomicBertModel

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    plain = NomicBertModel(NomicBertConfig(vocab_size=96, num_hidden_layers=1, **sizes))
    with checkpoint(plain.save_pretrained) as folder:
        model = fo.from_pretrained(folder, plan=ATTENTION, recipe=BF16)
        assert_same_model(model, NomicBertModel.from_pretrained(folder))
        quantised = fo.from_pretrained(folder, plan=ATTENTION, quantize=True)
    assert len(model.parallelize_report.converted) == 4
    key, expected = "layers.0.self_attn.k_proj.weight", plain.layers[0].self_attn.k_proj.weight
    data, scale = (quantised.state_dict()[each].to_local().cpu() for each in (key, f"{key}_scale"))
    assert relative_error(data.float() * scale, expected.chunk(2)[dist.get_rank()]) < 0.04


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_a_file_is_not_opened_again_for_each_tensor():
    """Its header grows with the model, so the time would grow with the square."""
    from transformers import modeling_utils

    with (
        checkpoint(tiny().save_pretrained) as folder,
        mock.patch.object(modeling_utils, "safe_open", wraps=modeling_utils.safe_open) as opened,
    ):
        fo.from_pretrained(folder)
    assert 0 < opened.call_count <= 2


def private_megabytes():
    """Without the pages of mapped files, which the ranks share and the kernel can drop."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


@pytest.mark.cpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "ffn", "layers"), [("llama", 2048, 32), ("mixtral", 8192, 1)])
def test_a_ranks_peak_memory_is_near_its_share(family, ffn, layers):
    def write(folder):
        with torch.device("meta"):
            model = tiny(family, hidden_size=512, intermediate_size=ffn, num_hidden_layers=layers)
        model.bfloat16().to_empty(device="cpu").save_pretrained(folder)

    with checkpoint(write) as folder, ThreadPoolExecutor(1) as pool:
        size = 2 * (folder / "model.safetensors").stat().st_size / 2**20
        # The cast makes every weight a copy. The first model pays for imports, and stays alive.
        load = functools.partial(fo.from_pretrained, folder, dtype=torch.float32)
        _first, samples = load(), [private_megabytes()]
        loading = pool.submit(load)
        while not wait([loading], 0.002).done:
            samples.append(private_megabytes())
        loading.result()
    assert size > 380
    assert 0.3 * size < max(samples) - samples[0] < 0.62 * size


def assert_runs_in_fp8(model, reference, device):
    weights = [each for name, each in model.named_parameters() if name.endswith("proj.weight")]
    assert {(each.dtype, each.requires_grad) for each in weights} == {(torch.float8_e4m3fn, False)}
    logits = model(tokens(1, device)).logits.cpu()
    assert 0.002 < relative_error(logits, reference(tokens(1)).logits) < INPUT_ERROR
    assert_generates_alike(model, reference, device, INPUT_ERROR)


@pytest.mark.cpu  # It is about files. The next test runs each kind of scale on the GPU.
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "preset", "options"),
    [
        ("llama", "FP8_DYNAMIC", BOTH), ("phi3", "FP8_DYNAMIC", {}),
        ("llama", "FP8", {"plan": MLP}), ("llama", "FP8_BLOCK", {}), ("qwen3", "block", BOTH),
    ],
)  # fmt: skip
def test_published_formats_stay_in_fp8_and_save_as_they_were(device, family, preset, options):
    from safetensors.torch import load_file

    sizes = BLOCKS if "block" in preset.lower() else {"num_key_value_heads": 1}
    plain = uneven(tiny(family, num_hidden_layers=1, **sizes))
    with checkpoint(lambda f: preset == "block" or write_compressed(plain, preset, f)) as folder:
        if preset == "block":
            write_fp8(plain, preset, folder)
        model, reference = fo.from_pretrained(folder, **options), dequantised(folder)
        model.double().float()
        model.save_pretrained(again := folder / "again")
        first, second = (load_file(each / "model.safetensors") for each in (folder, again))
        reloaded = dequantised(again)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    torch.testing.assert_close(reloaded.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert 0 < relative_error(reference(tokens(1)).logits, plain(tokens(1)).logits) < 0.1
    assert_runs_in_fp8(model, reference, device)
    with pytest.raises(RuntimeError, match="float32 in the checkpoint and"):
        model.load_state_dict(plain.state_dict(), strict=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scaling", ["static", "row", "block"])
def test_inputs_are_scaled_by_token_or_by_the_checkpoints_scale(device, scaling):
    sizes = BLOCKS if scaling == "block" else {"num_key_value_heads": 1}
    with checkpoint(lambda _: None) as folder:
        plain = write_fp8(uneven(tiny(num_hidden_layers=1, **sizes)), scaling, folder)
        model = fo.from_pretrained(folder, **BOTH)
        model.save_pretrained(folder / "again")
        assert_runs_in_fp8(fo.from_pretrained(folder / "again", **BOTH), plain, device)
    x = torch.randn(1, 4, plain.config.hidden_size)
    x[0, 0] *= 1e5
    expected = plain.model.layers[0].mlp.up_proj(x).chunk(2, -1)[dist.get_rank()]
    result = model.model.layers[0].mlp.up_proj(x.to(device)).cpu()
    assert relative_error(result[0, 1:], expected[0, 1:]) < INPUT_ERROR
    assert (relative_error(result[0, 0], expected[0, 0]) > 0.9) == (scaling == "static")


@pytest.mark.cpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "dtype"), [("weight_scale_inv", torch.uint8), ("scale", torch.float8_e8m0fnu)]
)
def test_block_scales_may_be_exponents_and_have_other_names(device, name, dtype):
    def with_exponents(state):
        for key in [key for key in state if key.endswith("weight_scale_inv")]:
            scale = state.pop(key).log2().round().exp2().to(torch.float8_e8m0fnu)
            state[key.replace("weight_scale_inv", name)] = scale.view(dtype)

    with checkpoint(lambda _: None) as folder:
        write_fp8(uneven(tiny(num_hidden_layers=1, **BLOCKS)), "block", folder)
        if dist.get_rank() == 0:
            edit_tensors(folder, with_exponents)
        dist.all_reduce(torch.zeros(1))
        model, reference = fo.from_pretrained(folder), dequantised(folder)
        model.save_pretrained(folder / "again")
        reloaded = dequantised(folder / "again")
    torch.testing.assert_close(reloaded.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert_runs_in_fp8(model, reference, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("scaling", "granularity"), [("delayed", "row"), ("block", "128x128")])
def test_quantize_stores_what_one_rank_would(device, scaling, granularity):
    from safetensors.torch import load_file

    plain = uneven(tiny(num_hidden_layers=1, **BLOCKS))
    with checkpoint(plain.save_pretrained) as folder:
        model = fo.from_pretrained(folder, quantize=True, recipe=fo.Recipe(scaling), **BOTH)
        model.save_pretrained(again := folder / "again")
        saved, reloaded = load_file(again / "model.safetensors"), fo.from_pretrained(again, **BOTH)
        assert torch.equal(reloaded(tokens(1, device)).logits, model(tokens(1, device)).logits)
        if device.type == "cpu":  # compressed-tensors is about files.
            assert_runs_in_fp8(model, dequantised(again), device)
    for key, weight in plain.state_dict().items():
        if key.endswith("proj.weight"):
            expected = fo.quantize(weight.to(device), granularity)
            assert torch.equal(saved[key].float(), expected.data.float().cpu())
            assert torch.equal(saved[f"{key}_scale"], expected.scale.cpu())
        else:
            assert torch.equal(saved[key], weight)


@pytest.mark.ranks(2)
def test_quantize_follows_each_layers_recipe(device):
    plain, recipes = tiny(), {"model.layers.0.*": BF16, "*": fo.Recipe()}
    with checkpoint(plain.save_pretrained) as folder:
        model = fo.from_pretrained(folder, quantize=True, recipe=recipes)
    in_fp8 = [name for name, each in model.named_parameters() if each.dtype.itemsize == 1]
    assert [name.startswith("model.layers.1.") for name in in_fp8] == [True] * 7
    assert_generates_alike(model, plain, device, INPUT_ERROR)


UP = "model.layers.0.mlp.up_proj.weight"
INT4 = {"config_groups": {"0": {"weights": {"type": "int", "num_bits": 4}}}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def lose_a_shard(folder, length=None):
    (folder / "model.safetensors").unlink()
    index = '{"metadata": {}, "weight_map": {"a": "b.safetensors"}}'
    (folder / "model.safetensors.index.json").write_text(index[:length])


def with_tensors(**tensors):
    return lambda folder: edit_tensors(
        folder, lambda state: state.update({UP.replace("weight", k): v for k, v in tensors.items()})
    )


def with_quantization(**config):
    return lambda folder: edit_config(folder, quantization_config=config)


FP8_WEIGHT = torch.zeros(384, 64, dtype=torch.float8_e4m3fn)
AWQ_INSIDE = {"text_config": {"quantization_config": {"quant_method": "awq"}}}
FAULTS = {
    "model.safetensors is truncated or damaged": truncate,
    "a file of weights in .* is truncated": lambda f: (truncate(f), edit_config(f, dtype=None)),
    "no file named model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "b.safetensors is missing": lose_a_shard,
    "index.json is truncated": lambda folder: lose_a_shard(folder, length=20),
    "config.json does not hold a JSON object": lambda f: (f / "config.json").write_text("[]"),
    "config.json is .* not JSON in plain UTF-8": lambda f: (f / "config.json").write_text(
        "{}", "utf-16"
    ),
    "cannot use the config.json": lambda folder: edit_config(folder, hidden_size="wide"),
    "config.json has an invalid 'architectures'": lambda f: edit_config(f, architectures=7),
    f"lacks {UP}, which LlamaForCausalLM needs": lambda f: edit_tensors(f, lambda s: s.pop(UP)),
    r"has shape \[384, 64\], but the model needs \[64, 64\]": lambda folder: edit_config(
        folder, intermediate_size=64
    ),
    "trust_remote_code=True": lambda folder: edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.Config"}
    ),
    "quantization_config has quant_method='awq'": lambda folder: edit_config(
        folder, model_type="gemma3", **AWQ_INSIDE
    ),
    "weight_scale in model.safetensors holds a NaN": with_tensors(
        weight=FP8_WEIGHT, weight_scale=torch.ones(384).index_fill(0, torch.tensor(9), torch.nan)
    ),
    "has quant_method='awq'": with_quantization(quant_method="awq"),
    r"weight_block_size=\[1, 32\]": with_quantization(
        quant_method="fp8", weight_block_size=[1, 32]
    ),
    "has type='int'": with_quantization(**COMPRESSED, **INT4),
    "has transform_config=": with_quantization(**COMPRESSED, transform_config={"a": 1}),
    "up_proj.weight in model.safetensors is torch.int8": with_tensors(
        weight=FP8_WEIGHT.view(torch.int8)
    ),
    "is torch.float32 and has scales": with_tensors(weight_scale=torch.ones(1)),
    "is FP8, but the checkpoint has no": with_tensors(weight=FP8_WEIGHT),
    r"float32 of shape \[384, 2\]": with_tensors(
        weight=FP8_WEIGHT, weight_scale=torch.ones(384, 2)
    ),
    "192 rows of .* cuts its 128x128 blocks.*: 1, 3": with_tensors(
        weight=FP8_WEIGHT, weight_scale_inv=torch.ones(3, 1)
    ),
    "input_scale is 0.0; it must be positive": with_tensors(
        weight=FP8_WEIGHT, weight_scale=torch.ones(1), input_scale=torch.zeros(1)
    ),
}


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_the_first_rank_shows_its_progress():
    with (
        checkpoint(tiny(num_hidden_layers=1).save_pretrained) as folder,
        contextlib.redirect_stderr(io.StringIO()) as shown,
    ):
        fo.from_pretrained(folder)
    assert ("Loading weights: 100%" in shown.getvalue()) == (dist.get_rank() == 0)


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_a_checkpoint_that_cannot_be_served_says_why():
    plain = tiny(num_hidden_layers=1, intermediate_size=384)
    for text, spoil in FAULTS.items():
        with (
            checkpoint(lambda f, spoil=spoil: (plain.save_pretrained(f), spoil(f))) as folder,
            pytest.raises((OSError, ValueError), match=text),
        ):
            fo.from_pretrained(folder)
    for option in ("device_map", "tp_plan", "quantization_config", "ignore_mismatched_sizes"):
        with pytest.raises(ValueError, match=f"the option {option} is not supported"):
            fo.from_pretrained("unused", **{option: "auto"})
    with (
        checkpoint(tiny("gpt2").save_pretrained) as folder,
        pytest.raises(ValueError, match=r"quantize is set, but .*c_attn is a \w*Conv1D"),
    ):
        fo.from_pretrained(folder, quantize=True)
    extra = with_tensors(bias=torch.ones(384))
    with checkpoint(lambda folder: (plain.save_pretrained(folder), extra(folder))) as folder:
        notes = fo.from_pretrained(folder, output_loading_info=True)[1]
    assert notes["unexpected_keys"] == {"model.layers.0.mlp.up_proj.bias"}


@pytest.mark.ranks(2)
def test_each_group_can_save_and_copies_write_once(device):
    from safetensors.torch import load_file

    rank, plain = dist.get_rank(), tiny(num_hidden_layers=1)
    mesh = init_device_mesh(device.type, (2, 1), mesh_dim_names=("dp", "tp"))
    fo.parallelize(model := copy.deepcopy(plain).to(device), mesh["tp"])

    def saved(folder):
        dist.all_reduce(torch.zeros(1))
        state = load_file(Path(folder, "model.safetensors"))
        dist.all_reduce(torch.zeros(1))
        return state

    with shared_folder() as folder:
        if rank == 1:
            model.save_pretrained(folder)
        torch.testing.assert_close(saved(folder), dict(plain.state_dict()), rtol=0, atol=0)
        for step in range(1, 4):
            nn.init.constant_(model.model.norm.weight, step)
            with mock.patch("os.listdir", wraps=os.listdir) as wrote:  # To delete stale shards.
                model.save_pretrained(folder)
            assert load_file(Path(folder, "model.safetensors"))["model.norm.weight"][0] == step
            assert sum(of_all_ranks(torch.tensor([wrote.called]))) == 1
        for writer in (0, 1):  # Groups with other weights do not take each other for copies.
            nn.init.constant_(model.model.norm.weight, 10 + rank)
            model.save_pretrained(folder, is_main_process=rank == writer)
            assert saved(folder)["model.norm.weight"][0] == 10 + writer
