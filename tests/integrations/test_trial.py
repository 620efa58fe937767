"""``parallelize`` shards only what it has tried: the result is right, or the plan is refused."""

import types

import pytest
import torch
import torch.nn.functional as F
from support import families
from support.operations import relative_error
from torch import nn
from torch.distributed.tensor import DTensor

import fp8overlap as fo

from .test_dtensor import gradient_errors, whole
from .test_full_size import assert_trains_alike
from .test_huggingface import BF16, BF16_ERROR, converted, tiny, tokens

PLAN = {"up": "colwise", "down": "rowwise"}


class Custom(nn.Module):
    def __init__(self, code, width=64):
        super().__init__()
        self.up, self.down, self.code = nn.Linear(32, width), nn.Linear(width, 32), code
        self.inner, self.outer = nn.Parameter(torch.tensor(1.5)), nn.LayerNorm(32)

    def forward(self, x):
        return self.outer(self.down(self.code(self, x, self.up(x))))


def assert_refused(model, text, **options):
    with pytest.raises(ValueError, match=text):
        fo.parallelize(model, **options)
    assert not any(isinstance(each, DTensor) for each in model.parameters())


@pytest.mark.ranks(2)
def test_a_parameter_that_runs_on_a_ranks_features_gets_its_whole_gradient(device):
    plain, x = Custom(lambda m, x, h: h * torch.sigmoid(m.inner * h)), torch.randn(8, 32)
    model, report = converted(plain, device, plan=PLAN, recipe=BF16)
    assert report.summed == [""]
    for each, given in ((plain, x), (model, x.to(device))):
        each(given)[:, :16].square().sum().backward()
    errors = gradient_errors(model, plain)
    assert all(error <= BF16_ERROR for error in errors.values()), errors


WRONG = {
    "a mean": (lambda m, x, h: h - h.mean(-1, keepdim=True), "the input of down differs"),
    "a norm": (lambda m, x, h: F.rms_norm(h, h.shape[-1:]), "the input of down differs"),
    "in training": (lambda m, x, h: h.softmax(-1) if m.training else h, "input of down differs"),
    "in evaluation": (lambda m, x, h: h if m.training else h.softmax(-1), "input of down differs"),
    "noise": (lambda m, x, h: h + torch.randn_like(h), "the input of down differs"),
    "the input": (lambda m, x, h: h * x[..., :1], "gradient of the model's input covers only"),
    "both sides": (lambda m, x, h: h * m.outer.weight[0], "the gradient of outer.weight differs"),
    "a weight": (lambda m, x, h: h / m.up.weight.norm(), "uses the weight of up"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("case", WRONG)
def test_code_that_needs_all_features_is_refused(case):
    code, text = WRONG[case]
    assert_refused(Custom(code, width=16384), text, plan=PLAN)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["statistics", "script", "compiled"])
def test_other_modules_do_not_disturb_the_trial(device, kind):
    other = {
        "statistics": lambda: nn.BatchNorm1d(3),
        "script": lambda: torch.jit.script(nn.Tanh()),
        "compiled": lambda: torch.compile(nn.Tanh(), backend="eager"),
    }[kind]()
    model = nn.Sequential(other, Custom(lambda m, x, h: h.tanh())).to(device).eval()
    x = torch.randn(2, 3, 32).to(device)
    expected = model(x)
    fo.parallelize(model, plan={"1.up": "colwise", "1.down": "rowwise"}, recipe=BF16)
    assert relative_error(model(x).cpu(), expected.cpu()) <= BF16_ERROR


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "autocast"])
def test_the_trial_does_not_depend_on_the_callers_mode(device, mode):
    plain = tiny("qwen3", num_hidden_layers=1)
    expected = converted(plain, device, sequence_parallel=True)[1]
    with torch.autocast("cpu") if mode == "autocast" else getattr(torch, mode)():
        assert converted(plain, device, sequence_parallel=True)[1] == expected


def centred(self, x):
    hidden = self.up(x)
    return self.down(hidden - hidden.mean(-1, keepdim=True))


@pytest.mark.ranks(2)
def test_a_patched_forward_is_tried_too():
    model = Custom(lambda m, x, h: h)
    model.forward = types.MethodType(centred, model)
    assert_refused(model, "the input of down differs", plan=PLAN)


@pytest.mark.ranks(2)
def test_a_module_that_needs_more_arguments_is_tried_on_example_inputs(device):
    class NeedsMore(Custom):
        def forward(self, x, scale):
            return super().forward(x * scale)

    plain, examples = NeedsMore(lambda m, x, h: h * m.inner), (torch.ones(5, 32, device=device), 2)
    assert_refused(plain, "cannot be checked.*TypeError.*Pass example_inputs", plan=PLAN)
    wrong, keywords = NeedsMore(WRONG["a mean"][0]), {"x": examples[0], "scale": 2}
    assert_refused(wrong, "the input of down differs", plan=PLAN, example_inputs=keywords)
    model, report = converted(plain, device, plan=PLAN, recipe=BF16, example_inputs=examples)
    assert report.summed == [""]
    x = torch.randn(8, 32)
    assert relative_error(model(x.to(device), 2).cpu(), plain(x, 2)) <= BF16_ERROR


@pytest.mark.ranks(2)
@pytest.mark.parametrize("style", ["colwise", "rowwise"])
def test_half_a_plan_is_refused(style):
    model = nn.Sequential(nn.Linear(32, 32), nn.Softmax(-1))
    assert_refused(model, "would compute something else", plan={"0": style})


@pytest.mark.ranks(2)
def test_the_report_says_why_a_planned_module_stays_whole(device):
    plain = tiny()
    mlp = plain.model.layers[1].mlp
    mlp.act_fn = nn.Softmax(-1)
    model, report = converted(plain, device, recipe=BF16, sequence_parallel=True)
    assert len(report.converted) == 11
    reason = report.left_alone["model.layers.1.mlp.up_proj"]
    assert reason == "on one rank's share, the input of model.layers.1.mlp.down_proj differs"
    assert_trains_alike(model, plain, device, tokens(1))


@pytest.mark.ranks(2)
def test_plans_that_miss_a_use_of_the_heads_are_refused():
    latent = {"*.q_b_proj": "colwise", "*.kv_b_proj": "colwise", "*.o_proj": "rowwise"}
    plan = latent | {"*.kv_a_proj_with_mqa": "replicated_with_grad_allreduce"}
    flaw = "self_attn would compute something else: .*gradient"
    assert_refused(families.build("deepseek_v3"), flaw, plan=plan)


@pytest.mark.ranks(2)
def test_keys_that_later_layers_share_stay_sharded(device):
    from transformers import AutoModelForCausalLM

    config = families.build("gemma4_text").config
    config.layer_types, config.num_kv_shared_layers = ["sliding_attention"] * 2, 1
    config.num_hidden_layers = 2
    plain = AutoModelForCausalLM.from_config(config)
    for layer in plain.model.layers:
        layer.self_attn.scaling = 0.25
    model, report = converted(plain, device, recipe=BF16)
    assert report.converted["model.layers.1.self_attn.q_proj"] == "colwise"
    assert_trains_alike(model, plain, device, tokens(1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["relu", "gated-gelu"])
def test_t5_in_fp16_keeps_its_fp32_layers(device, kind):
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_heads": 4, "num_layers": 1}
    config = T5Config(
        vocab_size=96, **sizes, dropout_rate=0.0, feed_forward_proj=kind, decoder_start_token_id=0
    )
    plain, plan = T5ForConditionalGeneration(config).half(), {"*.wi*": "colwise", "*.wo": "rowwise"}
    for name, module in plain.named_modules():
        if name.endswith(".wo"):
            module.float()
    assert_refused(plain, "parallelize: sequence_parallel", plan=plan, sequence_parallel=True)
    model, _ = converted(plain, device, plan=plan, recipe=BF16)
    ids = tokens(1)
    result, expected = model(ids.to(device), labels=ids.to(device)), plain(ids, labels=ids)
    result.loss.backward()
    assert relative_error(whole(result.logits), expected.logits) <= BF16_ERROR


@pytest.mark.ranks(2)
def test_shard_vocab_is_refused_if_the_model_reads_the_embeddings_weight():
    model = tiny(num_hidden_layers=1)

    class Reading(type(model.model)):
        def forward(self, input_ids, inputs_embeds=None, **kwargs):
            return super().forward(inputs_embeds=self.embed_tokens.weight[input_ids], **kwargs)

    model.model.__class__ = Reading
    assert_refused(model, "uses the weight of model.embed_tokens", shard_vocab=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
def test_a_full_width_model_on_meta_is_planned_without_its_weights(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, num_hidden_layers=1))
    state = torch.get_rng_state()
    report = fo.parallelize(model, shard_vocab=True)
    assert report.converted["model.layers.0.self_attn.q_proj"] == "colwise"
    assert torch.equal(state, torch.get_rng_state())
