"""PEFT's LoRA before and after ``parallelize``, against the same adapters on the plain model."""

import copy

import pytest
import torch
import torch.distributed as dist
from support.operations import of_all_ranks, relative_error, shared_folder
from torch import nn
from torch.distributed.tensor import DTensor

import fp8overlap as fo

from .test_dtensor import column_calls, grid, whole
from .test_full_size import BOTH, assert_generates_alike
from .test_huggingface import BF16, BF16_ERROR, FP8_ERROR, tiny, tokens
from .test_pretrained import checkpoint, uneven, write_fp8


def with_lora(model, seed=0, **options):
    from peft import LoraConfig, get_peft_model

    # PEFT would start B at zero, which leaves A without a gradient.
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    torch.manual_seed(seed)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **settings))


def on_plain_peft(model, plain):
    """The plain model with the adapters that the sharded one saves."""
    from peft import PeftModel

    with shared_folder() as folder:
        model.save_pretrained(folder)
        return PeftModel.from_pretrained(copy.deepcopy(plain), folder, is_trainable=True).cpu()


def assert_adapters_train_alike(model, reference, device, bound=BF16_ERROR):
    ids = tokens(1)
    result, expected = model(ids.to(device), labels=ids.to(device)), reference(ids, labels=ids)
    result.loss.backward()
    expected.loss.backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    theirs = {name: p.grad for name, p in reference.named_parameters() if p.requires_grad}
    assert trained.keys() == theirs.keys()
    errors = {name: relative_error(whole(grad), theirs[name]) for name, grad in trained.items()}
    errors["logits"] = relative_error(whole(result.logits), expected.logits)
    assert all(error <= bound for error in errors.values()), errors
    norm, wanted = (nn.utils.clip_grad_norm_(m.parameters(), 1.0) for m in (model, reference))
    assert whole(norm).item() == pytest.approx(wanted.item(), rel=bound / 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("first", "family", "options", "settings"),
    [
        ("lora", "qwen3", BOTH, {}),
        ("parallelize", "mistral", {}, {}),
        # Gemma's norms would all but cancel the gradients of adapters that swamp their layers.
        ("lora", "gemma3_text", {}, {"modules_to_save": ["lm_head"], "lora_alpha": 1}),
        ("parallelize", "phi3", {}, {"modules_to_save": ["lm_head"]}),
        ("parallelize", "gpt2", BOTH, {"fan_in_fan_out": True, "lora_bias": True}),
        ("parallelize", "llama", BOTH, {"target_modules": ["v_proj", "embed_tokens", "lm_head"]}),
    ],
)
def test_adapters_train_save_and_merge(device, family, options, settings, first):
    plain = tiny(family, num_hidden_layers=1, num_key_value_heads=1)
    model, mesh = copy.deepcopy(plain).to(device), grid(device, 1)["tp"]
    if first == "parallelize":
        fo.parallelize(model, mesh, recipe=BF16, **options)
    model = with_lora(model, dist.get_rank(), **settings)  # Rank 0's adapters count.
    if first == "lora":
        assert len(fo.parallelize(model, mesh, recipe=BF16, **options).converted) >= 4
    reference = on_plain_peft(model, plain)
    assert_adapters_train_alike(model, reference, device)
    assert_generates_alike(model, reference, device)
    assert_generates_alike(model.merge_and_unload(), reference, device)


VOCABULARY_MODULES = ["embed_tokens", "lm_head"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("first", ["lora", "parallelize"])
@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (BOTH, {"target_modules": ["v_proj", *VOCABULARY_MODULES], "ensure_weight_tying": True}),
        (BOTH, {"modules_to_save": [*VOCABULARY_MODULES, "input_layernorm"]}),
        (BOTH, {"modules_to_save": VOCABULARY_MODULES, "ensure_weight_tying": True}),
        ({}, {"modules_to_save": ["embed_tokens", "mlp"], "ensure_weight_tying": True}),
    ],
)
def test_tied_embeddings_and_trained_copies_learn_as_in_plain_peft(
    device, options, settings, first
):
    plain = tiny(num_hidden_layers=1, tie_word_embeddings=True)
    settings = {"target_modules": ["v_proj"], "lora_alpha": 1} | settings
    model, reference = copy.deepcopy(plain).to(device), with_lora(copy.deepcopy(plain), **settings)
    if first == "parallelize":
        fo.parallelize(model, recipe=BF16, **options)
    model = with_lora(model, dist.get_rank(), **settings)
    if first == "lora":
        fo.parallelize(model, recipe=BF16, **options)
    before = {name: each.detach().clone() for name, each in reference.named_parameters()}
    assert_adapters_train_alike(model, reference, device)
    for each in (model, reference):
        torch.optim.SGD(each.parameters(), 1.0, foreach=False).step()
    for (name, mine), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        if theirs.requires_grad:
            assert relative_error(whole(mine) - before[name], theirs - before[name]) <= BF16_ERROR
    logits = model(tokens(1, device)).logits.cpu()
    assert relative_error(logits, on_plain_peft(model, plain)(tokens(1)).logits) <= BF16_ERROR


@pytest.mark.ranks(2)
def test_saved_adapters_load_onto_a_sharded_model_and_can_be_switched(device):
    from peft import PeftModel

    plain = tiny(num_hidden_layers=1)
    model, x = copy.deepcopy(plain).to(device), tokens(1, device)
    fo.parallelize(model, recipe=BF16, **BOTH)
    adapted = [with_lora(copy.deepcopy(plain), seed, r=3 + seed) for seed in (1, 2)]
    with checkpoint(adapted[0].save_pretrained) as a, checkpoint(adapted[1].save_pretrained) as b:
        model = PeftModel.from_pretrained(model, a)
        model.load_adapter(b, "second")
    for name, reference in zip(("default", "second"), adapted, strict=True):
        model.set_adapter(name)
        assert relative_error(model(x).logits.cpu(), reference(x.cpu()).logits) <= BF16_ERROR
    with model.disable_adapter():
        assert relative_error(model(x).logits.cpu(), plain(x.cpu()).logits) <= BF16_ERROR
        assert column_calls(lambda: model(x)) == 2  # The base layers still gather together.
    model.merge_adapter()
    with model.disable_adapter():  # The layers unmerge in their forward.
        assert relative_error(model(x).logits.cpu(), plain(x.cpu()).logits) <= BF16_ERROR


@pytest.mark.ranks(2)
def test_adapters_train_on_a_frozen_fp8_base(device):
    plain = uneven(tiny(num_hidden_layers=1))
    with checkpoint(lambda _: None) as folder:
        plain = write_fp8(plain, "row", folder)
        base = fo.from_pretrained(folder, dtype=torch.bfloat16, **BOTH)
    model = with_lora(base, lora_dropout=0.1).eval()
    a = whole(base.model.layers[0].mlp.up_proj.lora_A.default.weight)
    assert a.dtype == torch.float32
    assert not torch.equal(a, a.to(torch.float8_e4m3fn).float())
    assert_adapters_train_alike(model, on_plain_peft(model, plain).eval(), device, FP8_ERROR)
    model.train().gradient_checkpointing_enable()
    optimizer, ids, losses = torch.optim.AdamW(model.parameters(), 1e-2), tokens(1, device), []
    for _ in range(12):  # Dropout moves a single loss by 0.03.
        optimizer.zero_grad()
        losses.append(model(ids, labels=ids, use_cache=False).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.1, losses
    with pytest.raises(NotImplementedError, match="weight is FP8"):
        model.merge_and_unload()


@pytest.mark.ranks(2)
def test_beside_bfloat16_layers_fp32_adapters_multiply_in_16_bits(device):
    plain = tiny(num_hidden_layers=1).bfloat16()
    fo.parallelize(model := copy.deepcopy(plain).to(device), recipe=BF16, **BOTH)
    model, seen = with_lora(model, lora_alpha=1), set()
    halves = [each for name, each in model.named_modules() if name.endswith("B.default")]
    for half in halves:
        half.register_forward_hook(lambda half, _, y: seen.add((half.weight.dtype, y.dtype)))
    assert_adapters_train_alike(model, on_plain_peft(model, plain.float()), device)
    assert seen == {(torch.float32, torch.bfloat16)}


@pytest.mark.cpu
@pytest.mark.ranks(2)
def test_beside_bfloat16_layers_adapters_may_be_fp16_or_on_meta():
    plain = tiny(num_hidden_layers=1, num_key_value_heads=1).bfloat16()
    fo.parallelize(model := copy.deepcopy(plain), recipe=BF16)
    model, reference = (with_lora(each, lora_alpha=1) for each in (model, plain))
    model.base_model.model.model.layers[0].self_attn.v_proj.lora_B.half()
    assert relative_error(model(tokens(1)).logits, reference(tokens(1)).logits) <= BF16_ERROR
    layer = model.base_model.model.model.layers[0].mlp.up_proj.to("meta")
    assert layer(torch.empty(2, 3, 64, dtype=torch.bfloat16, device="meta")).shape == (2, 3, 64)


@pytest.mark.ranks(2)
def test_ranks_drop_their_own_features_independently_and_shared_ones_alike(device):
    fo.parallelize(model := tiny(num_hidden_layers=1).to(device), recipe=BF16)
    mlp, dropped = with_lora(model, lora_dropout=0.5).train().model.model.layers[0].mlp, []
    for layer in (mlp.up_proj, mlp.down_proj):
        layer.lora_dropout.default.register_forward_hook(lambda *call: dropped.append(call[2] == 0))
    model(tokens(1, device))
    agreement = [torch.eq(*of_all_ranks(each.float())).float().mean().item() for each in dropped]
    assert agreement == [1, pytest.approx(0.5, abs=0.06)]


@pytest.mark.ranks(2)
def test_other_peft_methods_are_refused_by_name():
    import peft

    for config, text in [
        (peft.LoraConfig(use_dora=True), "DoraLinearVariant|use_dora=True"),
        (peft.IA3Config(), r"peft\.tuners\.ia3\.layer\.Linear is not plain LoRA"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "not plain LoRA"),
    ]:
        model = peft.get_peft_model(tiny(num_hidden_layers=1), copy.deepcopy(config))
        names = list(model.state_dict())
        with pytest.raises(NotImplementedError, match=text):
            fo.parallelize(model)
        assert list(model.state_dict()) == names
        assert not any(isinstance(each, DTensor) for each in model.parameters())
        fo.parallelize(model := tiny(num_hidden_layers=1))
        with pytest.raises(NotImplementedError, match=text):
            peft.get_peft_model(model, config)
    with pytest.raises(NotImplementedError, match="init_lora_weights='pissa'"):
        with_lora(model, init_lora_weights="pissa")
