"""transformers' mixtures of experts: sharded, loaded from FP8 checkpoints, and saved again."""

import copy
import cProfile
import importlib.metadata
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import families
from support.operations import relative_error, shared_folder
from torch import nn
from torch.distributed.tensor import Shard

import fp8overlap as fo
from fp8overlap.integrations.huggingface import saving

from .test_dtensor import gradient_errors, whole
from .test_full_size import BOTH, assert_generates_alike, assert_trains_alike
from .test_huggingface import BF16, FP8_ERROR, converted, tokens
from .test_lora import assert_adapters_train_alike, on_plain_peft, with_lora
from .test_pretrained import (
    INPUT_ERROR,
    checkpoint,
    dequantised,
    edit_config,
    edit_tensors,
)

FAMILIES = ["qwen3_moe", "deepseek_v3", "mixtral", "glm4_moe", "gpt_oss"]
#: The router reads only these features of a token.
ROUTED = slice(8)
#: Widths that fill 128x128 blocks on two ranks. DeepSeek's latent layer ends in half a block.
BLOCKS = {
    "qwen3_moe": {"head_dim": 128, "num_attention_heads": 2},
    "deepseek_v3": {
        "q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 64, "head_dim": 64,
        "qk_nope_head_dim": 64, "v_head_dim": 64,
    },
}  # fmt: skip
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}


def mixture(family, **changes):
    """Each token chooses two of eight experts, and rounding cannot change its choice.

    For that, the router reads only features to which the layers add next to nothing.
    """
    counts = ("n_routed_experts", "num_experts", "num_local_experts")
    plain = families.build(
        family, lambda sizes: {name: 8 for name in counts if name in sizes}
        | {"num_experts_per_tok": 2, "initializer_range": 0.05, "eos_token_id": None} | changes,
    )  # fmt: skip
    with torch.no_grad():
        for name, parameter in plain.named_parameters():
            if re.search(r"\.(gate|router)\.weight", name):
                parameter[:, ROUTED.stop :] = 0
                parameter.mul_(10)
            elif name.endswith("router.bias"):
                parameter.zero_()
            elif name.endswith("experts.down_proj"):
                parameter.transpose(1, 1 + (family == "gpt_oss"))[:, ROUTED] *= 1e-3
            elif re.search(r"(o|down)_proj\.(weight|bias)", name):
                parameter[ROUTED] *= 1e-3
        for name, buffer in plain.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.uniform_(0, 0.3)
    return plain


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_its_plain_self(device, world, family):
    plain = mixture(family, router_aux_loss_coef=1.0)
    for options in ({}, BOTH) if world == 2 else (BOTH,):
        plain.config.output_router_logits = True  # The loss then includes the auxiliary one.
        model, report = converted(plain.train(), device, recipe=BF16, **options)
        layer = model.model.layers[1]
        assert report.converted["model.layers.1.self_attn.o_proj"] == "rowwise"
        assert report.converted["model.layers.1.mlp.experts"] == "experts"
        assert len(layer.mlp.experts.down_proj.to_local()) == 8 // world
        assert family != "gpt_oss" or layer.self_attn.sinks.placements == (Shard(0),)
        assert_trains_alike(model, plain, device, tokens(1))
        model.config.output_router_logits = plain.config.output_router_logits = False
        assert_generates_alike(model, plain, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("family", "scaling"), [("qwen3_moe", "delayed"), ("gpt_oss", "row")])
def test_experts_train_in_fp8(device, family, scaling):
    plain = mixture(family)
    recipes = {"*.experts": fo.Recipe(scaling), "*": BF16}
    model, _ = converted(plain, device, recipe=recipes, **BOTH)
    assert_trains_alike(model, plain, device, tokens(1), FP8_ERROR)
    assert gradient_errors(model, plain)["model.layers.1.mlp.experts.down_proj"] > 0.02


def tokens_of_router(model, device, length):
    """How many tokens the last layer's router computes with. A hook would change that."""
    router, seen = model.model.layers[-1].mlp.gate, []
    forward = type(router).forward

    def watched(self, x):
        seen.append(x.shape[:-1].numel())
        return forward(self, x)

    with mock.patch.object(type(router), "forward", watched):
        model(tokens(1, device)[:, :length], output_router_logits=True)
    return seen[-1]


@pytest.mark.ranks(2)
def test_a_router_gets_all_tokens_only_if_it_needs_them(device):
    plain = mixture("deepseek_v3")
    model, _ = converted(plain, device, recipe=BF16, sequence_parallel=True)
    assert tokens_of_router(model, device, 13) == 2 * (7 - dist.get_rank())
    assert tokens_of_router(model, device, 1) == 2
    with model.model.layers[1].mlp.gate.register_forward_hook(lambda *_: None):
        assert tokens_of_router(model, device, 13) == 26
        assert_trains_alike(model, plain, device, tokens(1))

    router = plain.model.layers[1].mlp.gate

    class Centring(type(router)):
        def forward(self, x):
            return super().forward(x - x.mean(1, keepdim=True))

    class Counting(type(router)):
        def forward(self, x):
            self.e_score_correction_bias += x.shape[1]
            return super().forward(x)

    for router.__class__ in (Centring, Counting):
        model, _ = converted(plain, device, recipe=BF16, sequence_parallel=True)
        assert tokens_of_router(model, device, 13) == 26


@pytest.mark.ranks(2)
def test_mixtrals_jitter_is_that_of_one_process(device):
    plain = mixture("mixtral", num_hidden_layers=1).to(device)
    model, _ = converted(plain, device, recipe=BF16, sequence_parallel=True)
    logits = []
    for each in (model, plain):
        each.model.layers[0].mlp.jitter_noise = 0.5
        torch.manual_seed(0)
        logits.append(each(tokens(1, device), output_router_logits=True).router_logits[0])
    assert relative_error(*logits) < 0.01


@pytest.mark.ranks(2)
def test_the_joined_router_logits_may_be_changed_in_place(device):
    plain = mixture("qwen3_moe", num_hidden_layers=1).to(device)
    model, _ = converted(plain, device, recipe=BF16, sequence_parallel=True)
    for each in (model, plain):
        logits = each(tokens(1, device), output_router_logits=True).router_logits[0]
        logits.clamp_(min=0).square().sum().backward()
    found, expected = (each.model.layers[0].mlp.gate.weight.grad for each in (model, plain))
    assert relative_error(found.full_tensor(), expected) < 0.02


@pytest.mark.gpu
@pytest.mark.ranks(1)
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_a_mixtures_block_never_waits_for_the_gpu(device, family):
    block = converted(mixture(family).bfloat16(), device)[0].model.layers[1].mlp
    x, graph = torch.randn(2, 40, 64, device=device).bfloat16(), torch.cuda.CUDAGraph()

    def run(x):
        return block(x)[0] if family == "gpt_oss" else block(x)

    run(x.clone().requires_grad_()).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(x.clone().requires_grad_()).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    step = x[:1, :1].clone()
    block.eval()
    with torch.no_grad():
        run(step)
        with torch.cuda.graph(graph):
            replayed = run(step)
        step.neg_()
        graph.replay()
        assert torch.equal(replayed, run(step))


@pytest.mark.ranks(2)
def test_experts_follow_a_later_change_of_their_activation(device):
    plain = mixture("mixtral", num_hidden_layers=1)
    model, _ = converted(plain, device, recipe=BF16)
    for each in (plain, model):
        each.model.layers[0].mlp.experts.act_fn = nn.Tanh()
    assert_trains_alike(model, plain, device, tokens(1))


@pytest.mark.ranks(2)
def test_a_plan_decides_about_the_experts(device):
    plain = mixture("mixtral", num_hidden_layers=1)
    report = converted(plain, device, plan=plain.tp_plan | {"*.experts": "replicate"})[1]
    assert set(report.converted.values()) == {"colwise", "rowwise"}
    model, report = converted(plain, device, plan={"*.experts": "experts"}, recipe=BF16, **BOTH)
    assert set(report.converted.values()) == {"experts", "vocabulary"}
    assert_trains_alike(model, plain, device, tokens(1))


@pytest.mark.ranks(2)
def test_experts_with_code_of_their_own_stay_whole_or_are_refused(device):
    plain = mixture("mixtral", num_hidden_layers=1)
    experts = plain.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, *args):
            return 2 * super().forward(*args)

    experts.__class__ = Doubled
    with pytest.raises(ValueError, match="style 'experts', but its code is not"):
        converted(plain, device, plan={"*.experts": "experts"})
    model, report = converted(plain, device, recipe=BF16)
    assert "its code is not" in report.left_alone["model.layers.0.mlp.experts"]
    assert_trains_alike(model, plain, device, tokens(1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_experts_implementation_needs_no_parallelize(device, family):
    import fp8overlap.integrations.huggingface  # noqa: F401

    plain = mixture(family)
    model = copy.deepcopy(plain).to(device)
    model.set_experts_implementation("fp8overlap")
    assert_trains_alike(model, plain, device, tokens(1), FP8_ERROR)
    assert gradient_errors(model, plain)["model.layers.1.mlp.experts.down_proj"] > 0.02
    assert_generates_alike(model, plain, device)


@pytest.mark.cpu  # transformers would put each rank on a GPU of its own.
@pytest.mark.ranks(2)
def test_the_experts_implementation_runs_under_transformers_expert_parallelism(device):
    from transformers.distributed import DistributedConfig

    import fp8overlap.integrations.huggingface  # noqa: F401

    plain = mixture("qwen3_moe")
    options = {"ep_size": 2, "tp_plan": {}}
    if "ep_size" not in DistributedConfig.__annotations__:  # transformers 5.17
        options = {"enable_expert_parallel": True}
    with checkpoint(plain.save_pretrained) as folder:
        model = type(plain).from_pretrained(
            folder,
            experts_implementation="fp8overlap",
            distributed_config=DistributedConfig(tp_size=2, **options),
        )
    assert len(experts_of(model).down_proj.to_local()) == 4
    assert_trains_alike(model.train(), plain, device, tokens(1), FP8_ERROR)
    assert gradient_errors(model, plain)["model.layers.1.mlp.experts.down_proj"] > 0.02
    assert_generates_alike(model, plain, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("block", [(128, 128), None])
def test_the_experts_implementation_takes_transformers_fp8_experts(device, block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    import fp8overlap.integrations.huggingface  # noqa: F401

    plain = mixture("qwen3_moe", **WIDE)
    experts_of(plain).gate_up_proj.data[:, 256:] *= 3  # This shows whose scale is whose.
    routing = torch.randn(9, 256), *torch.rand(9, 8).topk(2)[::-1]

    def fp8_experts(block):
        model, config = copy.deepcopy(plain), FineGrainedFP8Config(weight_block_size=block)
        replace_with_fp8_linear(model, quantization_config=config)
        model.set_experts_implementation("fp8overlap")
        return experts_of(model)

    experts, state = fp8_experts(block), {}
    for name, stack in experts_of(plain).state_dict().items():
        scaling, scale = "128x128" if block else "tensor", f"{name}_scale_inv"
        parts = [fo.quantize(each, scaling) for each in stack.view(-1, 256, 256)]
        state[name] = torch.stack([each.data for each in parts]).view(stack.shape)
        state[scale] = torch.stack([each.scale for each in parts]).view_as(getattr(experts, scale))
    experts.load_state_dict(state, assign=True)
    y = experts.to(device)(*(each.to(device) for each in routing))
    assert 0.02 < relative_error(y.cpu(), experts_of(plain)(*routing)) < 0.1
    with pytest.raises(ValueError, match=r"weight_block_size=\(64, 64\)"):
        fp8_experts((64, 64))(*routing)


def write_published(plain, scaling, folder):
    """A tensor for each expert, in DeepSeek's format or in that of compressed-tensors.

    The subfolder "exact" gets the same values in FP32.
    """
    exact = {}

    def quantise(state):
        for key in [key for key in state if re.search(r"(proj\w*|w\d)\.weight", key)]:
            value = state[key]
            extents = {"block": (128, 128), "channel": (1, value.shape[1]), "tensor": value.shape}
            rows, cols = extents[scaling]
            blocks = torch.nn.functional.pad(value, (0, 0, 0, -len(value) % rows))
            blocks = blocks.unflatten(0, (-1, rows)).unflatten(2, (-1, cols))
            # Scales that differ by up to four times show any that is misplaced.
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            scale *= 1 + 3 * torch.rand_like(scale)
            data = (blocks / scale).to(torch.float8_e4m3fn)
            state[key], exact[key] = (
                each.flatten(2).flatten(0, 1)[: len(value)] for each in (data, data.float() * scale)
            )
            scale = scale.view(1) if scaling == "tensor" else scale[:, 0, :, 0].clone()
            state[f"{key}_scale{'_inv' * (scaling == 'block')}"] = scale
        if plain.config.model_type == "deepseek_v3":  # Its layer for predicting a second token.
            last = {key: each for key, each in state.items() if ".layers.1." in key}
            state |= {k.replace("layers.1.", "layers.61."): v.clone() for k, v in last.items()}

    for target, change in ((folder, quantise), (folder / "exact", lambda s: s.update(exact))):
        plain.save_pretrained(target)
        edit_tensors(target, change)
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    inputs = fp8 | {"strategy": "token", "dynamic": True}
    group = {"weights": fp8 | {"strategy": scaling}, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    config |= {"quantization_status": "compressed", "ignore": ["lm_head"]}
    config["config_groups"] = {"group_0": group | {"targets": ["Linear"]}}
    if scaling == "block":
        config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    edit_config(folder, quantization_config=config)


def experts_of(model):
    return model.model.layers[1].mlp.experts


def assert_runs_in_fp8(model, reference, device):
    experts = experts_of(model)
    assert {experts.gate_up_proj.dtype, experts.down_proj.dtype} == {torch.float8_e4m3fn}
    logits = model(tokens(1, device)).logits.cpu()
    error = relative_error(logits, reference(tokens(1)).logits)
    assert 0.002 < error < INPUT_ERROR, error
    assert_generates_alike(model, reference, device, INPUT_ERROR)


def small_outputs(family, **changes):
    return mixture(family, **changes | {"initializer_range": 0.02})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "scaling", "options"),
    [
        ("qwen3_moe", "block", BOTH), ("deepseek_v3", "block", {}), ("glm4_moe", "channel", BOTH),
        ("mixtral", "tensor", {}), ("mixtral", "channel", {"plan": {"*.o_proj": "rowwise_rep"}}),
    ],
)  # fmt: skip
def test_published_checkpoints_stay_in_fp8_and_save_as_they_were(device, family, scaling, options):
    from safetensors.torch import load_file

    plain = small_outputs(family, **BLOCKS[family] | WIDE if scaling == "block" else {})
    with checkpoint(lambda folder: write_published(plain, scaling, folder)) as folder:
        model, info = fo.from_pretrained(folder, output_loading_info=True, **options)
        assert not any(info.values())
        assert len(experts_of(model).down_proj.to_local()) == (8 if "plan" in options else 4)
        model.save_pretrained(folder / "saved")
        given, saved = (
            load_file(each / "model.safetensors") for each in (folder, folder / "saved")
        )
        given = {key: each for key, each in given.items() if ".layers.61." not in key}
        torch.testing.assert_close(saved, given, rtol=0, atol=0)
        reference = type(plain).from_pretrained(folder / "exact")
        assert_runs_in_fp8(model, reference, device)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "scaling", "hidden"),
    [
        pytest.param("mixtral", "row", 64, marks=pytest.mark.cpu),
        pytest.param("qwen3_moe", "block", 192, marks=pytest.mark.cpu),
        ("qwen3_moe", "block", 256),
    ],
)
def test_quantize_stores_experts_that_transformers_loads(device, family, scaling, hidden):
    sizes = BLOCKS[family] | WIDE if scaling == "block" else {}
    plain = small_outputs(family, **sizes | {"hidden_size": hidden})
    with checkpoint(plain.save_pretrained) as folder:
        model = fo.from_pretrained(folder, quantize=True, recipe=fo.Recipe(scaling))
        with pytest.raises(ValueError, match="save_original_format is False"):
            model.save_pretrained(folder / "stacked", save_original_format=False)
        assert not (folder / "stacked").exists()
        model.save_pretrained(folder / "saved")
        reference, again = dequantised(folder / "saved"), fo.from_pretrained(folder / "saved")
    assert (model.config.quantization_config["quant_method"] == "fp8") == (hidden == 256)
    for name, weight in plain.named_parameters():
        if re.search(r"_proj(\.weight)?$", name):
            assert 0.01 < relative_error(reference.get_parameter(name), weight) < 0.04, name
    assert_runs_in_fp8(model, reference, device)
    assert torch.equal(again(tokens(1, device)).logits, model(tokens(1, device)).logits)


@pytest.mark.ranks(2)
def test_weights_that_are_stored_in_fp8_later_run_but_are_not_saved(device):
    plain = small_outputs("mixtral")
    model, _ = converted(plain, device)
    for name in ("model.layers.1.mlp.experts", "model.layers.0.self_attn.o_proj"):
        model.get_submodule(name).quantize_weight_()
        with checkpoint(lambda folder: None) as folder:
            with pytest.raises(ValueError, match=f"stored {name} in FP8.*quantize=True"):
                model.save_pretrained(folder)
            assert not any(folder.iterdir())
    assert_runs_in_fp8(model, plain, device)


@pytest.mark.ranks(2)
def test_lora_trains_over_weights_that_are_stored_in_fp8_later(device):
    plain = small_outputs("mixtral")
    model, _ = converted(plain, device)
    for name in (*(f"self_attn.{each}_proj" for each in "qkvo"), "mlp.experts"):
        model.model.layers[0].get_submodule(name).quantize_weight_()
    model = with_lora(model, target_modules=["q_proj", "v_proj", "o_proj"], lora_alpha=1)
    assert_adapters_train_alike(model, on_plain_peft(model, plain), device, FP8_ERROR)
    adapted = model.base_model.model.model.layers[1].self_attn.o_proj
    adapted.base_layer.quantize_weight_()
    with pytest.raises(NotImplementedError, match="would round the adapter away"):
        adapted.merge()


@pytest.mark.ranks(4)
def test_ranks_may_share_a_block(device):
    """As the key-value heads of Qwen3's mixtures do on eight ranks."""
    plain = small_outputs("qwen3_moe", head_dim=64, num_key_value_heads=4, **WIDE)
    with checkpoint(lambda folder: write_published(plain, "block", folder)) as folder:
        reference = type(plain).from_pretrained(folder / "exact")
        assert_runs_in_fp8(fo.from_pretrained(folder), reference, device)
        model = fo.from_pretrained(folder / "exact", quantize=True, recipe=fo.Recipe("block"))
    for name in ("model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.o_proj"):
        expected = fo.quantize(reference.get_submodule(name).weight.detach(), "128x128")
        assert torch.equal(whole(model.get_submodule(name).weight_scale_inv), expected.scale)
    assert_runs_in_fp8(model, reference, device)


UP = "model.layers.1.mlp.experts.5.up_proj.weight"
FAULTS = {
    f"lacks {UP}\\.": lambda state: state.pop(UP),
    f"lacks {UP}_scale": lambda state: state.pop(f"{UP}_scale"),
    f"{UP}_scale in .* holds a NaN": lambda state: state[f"{UP}_scale"].fill_(torch.nan),
    f"{UP}_zero_point in .* is not zero": lambda state: state.update(
        {f"{UP}_zero_point": torch.ones(96, 1)}
    ),
    f"{UP} in .* must be stored alike": lambda state: state.update({UP: state[UP].float()}),
    r"down_proj .* has shape \[7, 64, 96\]": lambda state: state.pop(
        "model.layers.1.mlp.experts.7.down_proj.weight"
    ),
    r"scales of \[8, 2, 2\].*blocks that the gate's rows fill. Use the .* 16": lambda state: (
        state.update({key: torch.ones(1, 2) for key in state if re.search(r"experts.*_scale", key)})
    ),
}


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_a_damaged_checkpoint_names_the_expert():
    plain = mixture("qwen3_moe")
    for text, damage in FAULTS.items():

        def write(folder, damage=damage):
            write_published(plain, "channel", folder)
            edit_tensors(folder, damage)

        with checkpoint(write) as folder, pytest.raises(ValueError, match=text):
            fo.from_pretrained(folder)

    def as_mxfp4(folder):
        mixture("gpt_oss").save_pretrained(folder)
        edit_config(folder, quantization_config={"quant_method": "mxfp4"})

    with checkpoint(as_mxfp4) as folder, pytest.raises(ValueError, match="quant_method='mxfp4'"):
        fo.from_pretrained(folder)


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_unknown_tensors_of_an_expert_are_reported():
    extra = {f"{UP}_scale_2": torch.ones(1), f"{UP}_zero_point": torch.zeros(96, 1)}

    def write(folder):
        write_published(mixture("qwen3_moe"), "channel", folder)
        edit_tensors(folder, lambda state: state.update(extra))

    with checkpoint(write) as folder:
        info = fo.from_pretrained(folder, output_loading_info=True)[1]
    assert info["unexpected_keys"] == extra.keys()


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_llama_4s_fp8_experts_are_refused_as_such():
    def store_apart(state):
        for key in [key for key in state if key.endswith("experts.down_proj")]:
            for index, matrix in enumerate(state.pop(key)):
                name = key.replace("down_proj", f"{index}.down_proj.weight")
                state[name] = matrix.T.contiguous().to(torch.float8_e4m3fn)
                state[f"{name}_scale"] = torch.ones(len(state[name]), 1)

    def write(folder):
        write_published(families.build("llama4_text"), "channel", folder)
        edit_tensors(folder, store_apart)

    refusal = pytest.raises(ValueError, match="FP8 experts are not supported for Llama4")
    with checkpoint(write) as folder, refusal:
        fo.from_pretrained(folder)


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_the_work_of_loading_grows_linearly():
    """It counts function calls, which a busy machine does not change."""

    def calls(layers, experts):
        plain = mixture("qwen3_moe", num_hidden_layers=layers, num_local_experts=experts)
        with checkpoint(lambda folder: write_published(plain, "channel", folder)) as folder:
            with cProfile.Profile() as profile:
                fo.from_pretrained(folder)
            return sum(each.callcount for each in profile.getstats())

    calls(1, 4)  # The first load also imports modules and fills caches.
    for sizes in ([(1, 4), (3, 4), (9, 4)], [(1, 12), (1, 36), (1, 108)]):
        small, medium, large = (calls(*size) for size in sizes)
        assert large - medium < 3.5 * (medium - small)  # It is 3 if linear, and 9 if quadratic.


@pytest.mark.ranks(2)
def test_lora_trains_the_attention_over_frozen_fp8_experts(device):
    plain = small_outputs("deepseek_v3")
    layers = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    with checkpoint(lambda folder: write_published(plain, "channel", folder)) as folder:
        model, reference = (
            fo.from_pretrained(folder, **BOTH),
            type(plain).from_pretrained(folder / "exact"),
        )
        untouched = fo.from_pretrained(folder)
    model = with_lora(model, target_modules=layers, lora_alpha=1)
    assert_adapters_train_alike(model, on_plain_peft(model, reference), device, FP8_ERROR)
    on_experts = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    with pytest.raises(NotImplementedError, match="LoRA on the experts"):
        with_lora(untouched, **on_experts)
    with pytest.raises(NotImplementedError, match="LoRA on the experts"):
        fo.parallelize(with_lora(plain.to(device), **on_experts))


@pytest.mark.ranks(2)
def test_lora_trains_the_shared_experts(device):
    plain = mixture("glm4_moe")
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    layers = [f"shared_experts.{name}_proj" for name in ("gate", "up", "down")]
    if importlib.metadata.version("peft").startswith("0.21."):  # It adds the routed experts.
        with pytest.raises(NotImplementedError, match="LoRA on the experts"):
            with_lora(model, target_modules=layers)
        return
    model = with_lora(model, target_modules=layers, lora_alpha=1)
    assert_adapters_train_alike(model, on_plain_peft(model, plain), device)


@pytest.mark.ranks(2)
def test_saving_an_adapter_joins_only_the_experts_that_it_trains(device):
    def joined(model, **options):
        model = with_lora(model, target_modules=["q_proj"], **options)
        names = {id(each): name for name, each in model.state_dict(keep_vars=True).items()}
        with (
            mock.patch.object(saving, "_whole", wraps=saving._whole) as join,
            shared_folder() as folder,
        ):
            model.save_pretrained(folder)
        found = (names[id(call.args[0])] for call in join.call_args_list)
        return {name.partition("layers.")[2] for name in found if re.search("experts|scale", name)}

    plain = mixture("qwen3_moe")
    with checkpoint(lambda folder: write_published(plain, "channel", folder)) as folder:
        assert not joined(fo.from_pretrained(folder))
    assert not joined(converted(plain, device, plan={"*.o_proj": "rowwise_rep"})[0])
    trained = joined(converted(plain, device)[0], modules_to_save=["1.mlp.experts"])
    owner = "1.mlp.experts.modules_to_save.default"
    assert trained == {f"{owner}.gate_up_proj", f"{owner}.down_proj"}
