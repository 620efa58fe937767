"""``parallelize`` on tiny random transformers models, against the same models unsharded."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.operations import of_all_ranks, relative_error, shared_folder
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import fp8overlap as fo

from .test_dtensor import EXAMPLES, column_calls, gradient_errors, grid, whole

BF16 = fo.Recipe(None)
VOCABULARY = 96
#: Relative errors of gradients, after two blocks. A missing or doubled sum gives 0.5 or more.
BF16_ERROR, FP8_ERROR = 0.03, 0.25
ATTENTION = {"*.[qkv]_proj": "colwise", "*.o_proj": "rowwise"}
MLP = {"*.gate_proj": "colwise", "*.up_proj": "colwise", "*.down_proj": "rowwise"}


def tiny(family="llama", seed=0, **changes):
    # Only the ranks import transformers: it takes seconds.
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    }  # fmt: skip
    if family == "gpt2":
        sizes = {
            "vocab_size": VOCABULARY,
            "n_embd": 64,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": 64,
        }
        sizes |= {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 1}
        sizes |= {"eos_token_id": None, "pad_token_id": 0}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | changes))


def converted(plain, device, *group, **options):
    model = copy.deepcopy(plain).to(device)
    return model, fo.parallelize(model, *group, **options)


def tokens(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (2, 13), generator=generator).to(device)


def backward(model, seed, device="cpu"):
    ids = tokens(seed, device)
    output = model(ids, labels=ids, use_cache=False)
    output.loss.backward()
    return whole(output.logits)


def assert_matches(model, plain, device, bound):
    """Logits, and gradients accumulated over two batches."""
    for seed in (1, 2):
        error = relative_error(backward(model, seed, device), backward(plain, seed))
    errors = gradient_errors(model, plain) | {"logits": error}
    assert all(error <= bound for error in errors.values()), errors
    return errors


def test_importing_the_package_imports_neither_transformers_nor_dtensor():
    code = (
        "import sys, fp8overlap\n"
        "assert not {'transformers', 'fp8overlap.integrations'} & set(sys.modules)\n"
        "sys.modules['transformers'] = None\n"  # As if it were not installed.
        "assert callable(fp8overlap.parallelize)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "scaling"),
    [("llama", None), ("llama", "tensor"), ("llama", "delayed"), ("qwen3", None), ("phi3", None)],
)
def test_a_models_own_plan_is_served(device, family, scaling):
    plain = tiny(family, tie_word_embeddings=family == "llama")
    model, _ = converted(plain, device, recipe=fo.Recipe(scaling))
    errors = assert_matches(model, plain, device, FP8_ERROR if scaling else BF16_ERROR)
    assert (errors["logits"] > 0.01) == bool(scaling)
    # Each block has one operation for the attention's projections and one for the MLP's.
    assert column_calls(lambda: model(tokens(1, device))) == 4


@pytest.mark.ranks(2)
def test_the_report_and_the_parameters(device):
    plain = tiny("qwen3", tie_word_embeddings=True)
    model, report = converted(plain, device)
    assert report.left_alone == {"model.embed_tokens": "embedding", "lm_head": "output head"}
    assert len(report.converted) == 14
    assert report.summed == [f"model.layers.{i}.self_attn.{n}_norm" for i in (0, 1) for n in "qk"]
    assert "model.layers.*.mlp.down_proj (x2): rowwise" in str(report).splitlines()
    assert "lm_head: left alone (output head)" in str(report).splitlines()
    assert isinstance(model.lm_head, nn.Linear) and not hasattr(model.lm_head, "sharding")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert list(model.state_dict()) == list(plain.state_dict())
    for name, parameter in model.named_parameters():
        style = report.converted.get(name.removesuffix(".weight"))
        placement = {"colwise": Shard(0), "rowwise": Shard(1), None: Replicate()}[style]
        assert parameter.placements == (placement,)


@pytest.mark.ranks(2)
def test_a_given_plan_sums_the_head_norms_that_it_omits(device):
    plain = tiny("qwen3", attention_bias=True)
    model, report = converted(plain, device, plan=ATTENTION | {"lm_head": "colwise"}, recipe=BF16)
    assert (len(report.converted), len(report.summed)) == (8, 4)
    assert report.left_alone["lm_head"] == "output head"
    assert report.left_alone["model.layers.1.mlp.up_proj"] == "not sharded by the plan"
    assert_matches(model, plain, device, BF16_ERROR)


@pytest.mark.ranks(2)
def test_any_module_takes_a_plan(device):
    plain = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.PReLU(), nn.Linear(64, 32))
    model, report = converted(plain, device, plan={"1": "colwise", "3": "rowwise"}, recipe=BF16)
    assert report.summed == ["2"]
    x = torch.randn(8, 32)
    plain(x).square().sum().backward()
    model(x.to(device)).square().sum().backward()
    errors = gradient_errors(model, plain)
    assert all(error <= BF16_ERROR for error in errors.values()), errors


@pytest.mark.ranks(2)
@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_gives_the_true_norm_and_replicas_stay_equal(device, foreach):
    plain = tiny("qwen3", tie_word_embeddings=True)
    # The ranks start from different weights; rank 0's count.
    model, _ = converted(
        tiny("qwen3", dist.get_rank(), tie_word_embeddings=True), device, recipe=BF16
    )
    model.gradient_checkpointing_enable()
    assert_matches(model, plain, device, BF16_ERROR)
    expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach)
    assert expected > 1
    assert whole(norm).item() == pytest.approx(expected, rel=0.005)
    assert all(error <= BF16_ERROR for error in gradient_errors(model, plain).values())
    torch.optim.AdamW(model.parameters(), lr=0.01, foreach=foreach).step()
    replicas = [
        p.to_local().flatten() for p in model.parameters() if p.placements[0].is_replicate()
    ]
    assert torch.equal(*of_all_ranks(torch.cat(replicas).detach()))
    assert not torch.equal(whole(model.lm_head.weight), plain.lm_head.weight)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_plain_transformers_loads_the_saved_model(device, family):
    plain = tiny(family, tie_word_embeddings=family == "llama")
    model, _ = converted(plain, device)
    with torch.no_grad():
        for parameter in (*model.parameters(), *plain.parameters()):
            parameter.mul_(2)
    with shared_folder() as folder:
        model.save_pretrained(folder)
        loaded, notes = type(plain).from_pretrained(folder, output_loading_info=True)
        with pytest.raises((OSError, RuntimeError), match=r"Not a directory|could not write"):
            model.save_pretrained(Path(folder, "config.json", "below a file"))
    assert not any(notes.values())
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (family == "llama")
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.ranks(2, gpu_only=[4])
def test_fsdp_shards_the_converted_model(device, world):
    mesh, plain = grid(device, world // 2), tiny("qwen3")
    model, _ = converted(plain, "cpu", mesh["tp"], recipe=BF16)  # The mesh names the device.
    for module in (model.model.embed_tokens, *model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    assert_matches(model, plain, device, BF16_ERROR)
    norm, expected = (nn.utils.clip_grad_norm_(m.parameters(), 1.0) for m in (model, plain))
    assert whole(norm).item() == pytest.approx(expected.item(), rel=0.005)


REFUSALS = {
    "heads": ({"num_attention_heads": 1, "num_key_value_heads": 1}, None, "q_proj has 1 heads"),
    "width": ({"intermediate_size": 33}, None, "gate_proj: out_features is 33.* 2 ranks"),
    "packed": (
        {"family": "phi3"}, {"*.gate_up_proj": "colwise"},
        r"\(gate_up_proj colwise, down_proj whole\).*packed_colwise",
    ),
    "style": ({}, MLP | {"*.up_proj": "packed_colwise"}, "up_proj the style 'packed_colwise'"),
    "parameter": ({}, {"*.*.*.mlp.up_proj.weight": "colwise"}, "up_proj.weight, a bare parameter"),
    "pattern": ({}, {"layers.*.w1": "colwise"}, r"'layers\.\*\.w1' matches nothing"),
    "partial": (
        {}, {"*.q_proj": "colwise", "*.o_proj": "rowwise"},
        "q_proj colwise, k_proj whole.*self_attn would compute something else",
    ),
    **{
        f"keys and values: {style}": (
            {"num_key_value_heads": 1}, ATTENTION | {"*.[kv]_proj": style},
            "q_proj colwise, k_proj (whole|colwise_gather_output), .* would compute something else",
        )
        for style in ("replicate", "replicated_with_grad_allreduce", "colwise_gather_output")
    },
    "whole keys by their weight": (
        {}, {"*.q_proj": "colwise", "*.o_proj": "rowwise", "*.*.*.*.[kv]_proj.weight": "replicate"},
        "k_proj whole, .* would compute something else",
    ),
    "summed layer on the block's input": (
        {}, MLP | {"*.up_proj": "replicated_with_grad_allreduce"}, "up_proj whole, .* else",
    ),
    "head norm without its sum": (
        {"family": "qwen3"}, ATTENTION | {"*.q_norm": "replicate"}, "q_norm .* needs a sum",
    ),
    "sum of a whole gradient": (
        {}, MLP | {"model.norm": "replicated_with_grad_allreduce"}, "model.norm .* needs no sum",
    ),
    "empty": ({}, {}, "plan is {}"),
}  # fmt: skip


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_the_cause_and_changes_nothing(case):
    changes, plan, text = REFUSALS[case]
    model = tiny(**changes)
    with pytest.raises(ValueError, match=text):
        fo.parallelize(model, plan=plan)
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())


class LowRankAttention(nn.Module):
    head_dim = 16

    def __init__(self):
        super().__init__()
        self.narrow, self.widen, self.out = nn.Linear(48, 32), nn.Linear(32, 64), nn.Linear(64, 48)
        self.other = nn.Linear(48, 64)

    def forward(self, x):
        return self.out(self.widen(self.narrow(x)) * self.other(x))


@pytest.mark.ranks(2)
def test_a_whole_layer_may_feed_a_colwise_one_but_not_the_heads(device):
    plain = LowRankAttention()
    plan = {"narrow": "replicate", "widen": "colwise", "other": "colwise", "out": "rowwise"}
    with pytest.raises(ValueError, match=r"other whole.* would compute something else"):
        converted(plain, device, plan=plan | {"narrow": "colwise", "other": "replicate"})
    model, _ = converted(plain, device, plan=plan, recipe=BF16)
    x = torch.randn(8, 48)
    plain(x).square().sum().backward()
    model(x.to(device)).square().sum().backward()
    errors = gradient_errors(model, plain)
    assert all(error <= BF16_ERROR for error in errors.values()), errors


@pytest.mark.ranks(2)
def test_other_refusals(device):
    model, _ = converted(tiny(num_attention_heads=1, num_key_value_heads=1), device, plan=MLP)
    with pytest.raises(ValueError, match="is a DTensor already"):
        fo.parallelize(model)
    model = tiny()
    model.model.norms = {"last": model.model.norm.weight}
    with pytest.raises(ValueError, match=r"model\.norms holds the parameter model\.norm\.weight"):
        fo.parallelize(model)
    shared = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    shared[1].weight = shared[0].weight
    with pytest.raises(ValueError, match="Sequential has no tp_plan"):
        fo.parallelize(shared)
    with pytest.raises(ValueError, match="0 shares a parameter"):
        fo.parallelize(shared, plan={"0": "colwise", "1": "rowwise"})
    with pytest.raises(TypeError, match="group is a list"):
        fo.parallelize(shared, [0, 1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_models_own_plan_can_be_passed(device, family):
    plain = tiny(family, num_hidden_layers=1)
    expected = converted(plain, device)[1].converted
    for plan in (plain.tp_plan, plain.config.base_model_tp_plan):
        assert converted(plain, device, plan=plan)[1].converted == expected
    changed = converted(plain, device, plan=plain.tp_plan | {"*.self_attn.*": "replicate"})[1]
    assert changed.converted == {k: v for k, v in expected.items() if "self_attn" not in k}


@pytest.mark.ranks(2)
def test_each_layer_takes_the_first_recipe_that_matches(device):
    plain, row = tiny(), fo.Recipe("row")
    recipes = {"model.layers.0.*": BF16, "*.k_proj": row, "*.mlp": row, "lm_head": BF16}
    model, report = converted(plain, device, recipe=recipes)
    for name in report.converted:
        by_row = "k_proj" in name or "mlp" in name
        expected = BF16 if ".0." in name else row if by_row else fo.Recipe()
        assert model.get_submodule(name).recipe == expected, name
    ids = tokens(1)
    states = [
        each(ids.to(at), output_hidden_states=True).hidden_states
        for each, at in ((model, device), (plain, "cpu"))
    ]
    errors = [relative_error(mine.cpu(), theirs) for mine, theirs in zip(*states, strict=True)]
    assert errors[1] < 0.005 < errors[2]
    assert_matches(model, plain, device, FP8_ERROR)
    with pytest.raises(ValueError, match=r"recipe's pattern 'layers\.0\.\*' matches nothing"):
        fo.parallelize(plain, recipe={"layers.0.*": BF16})
    with pytest.raises(TypeError, match="recipe"):
        fo.parallelize(plain, recipe={"*": "tensor"})


def test_torch_distributed_must_be_initialised():
    with pytest.raises(RuntimeError, match="init_process_group"):
        fo.parallelize(nn.Linear(8, 8))


@pytest.mark.ranks(2)
def test_the_example_measures_fine_tunes_and_saves():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = [f"w{index}" for index in range(VOCABULARY)]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    main = runpy.run_path(str(EXAMPLES / "huggingface_finetune.py"))["main"]
    with shared_folder() as folder:
        text, tuned = Path(folder, "text"), Path(folder, "tuned")
        if dist.get_rank() == 0:
            tiny(tie_word_embeddings=True).save_pretrained(folder)
            PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
            text.write_text(" ".join(words[2:10] * 20))
        dist.all_reduce(torch.zeros(1))
        options = "--window 16 --windows 2 --steps 4 --learning-rate 3e-3 --prompt w2"
        results = main([*options.split(), f"--model={folder}", f"--text={text}", f"--save={tuned}"])
        assert (tuned / "model.safetensors").exists()
    assert results["none"] == pytest.approx(results["bf16"], rel=0.005)
    assert results["tensor"] == pytest.approx(results["bf16"], rel=0.05)
    assert results["fine-tuned"] < 0.7 * results["tensor"]
