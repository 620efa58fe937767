"""A parallelized model's results do not depend on the ranks' seeds or clocks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.operations import of_all_ranks, relative_error

from fp8overlap.integrations.huggingface.randomness import OwnDropout, _OwnMasks

from .test_dtensor import whole
from .test_huggingface import BF16, BF16_ERROR, converted, tiny, tokens

DROPOUT = {"attn_pdrop": 0.3, "resid_pdrop": 0.3, "embd_pdrop": 0.3}


def gradients(model, device, seed):
    model.train().zero_grad()
    if seed is not None:
        torch.manual_seed(seed)
    ids = tokens(1, device)
    model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: whole(each.grad) for name, each in model.named_parameters()}


def assert_replicas_agree(model):
    replicas = [p.grad.to_local() for p in model.parameters() if p.placements[0].is_replicate()]
    assert torch.equal(*of_all_ranks(torch.cat([each.flatten() for each in replicas])))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "starcoder2"])
def test_only_the_first_ranks_seed_counts(device, family, sequence_parallel):
    rates = DROPOUT if family == "gpt2" else {"attention_dropout": 0.3, "residual_dropout": 0.3}
    plain, rank = tiny(family, **rates), dist.get_rank()
    model, _ = converted(plain, device, recipe=BF16, sequence_parallel=sequence_parallel)
    expected = gradients(model, device, 5)
    torch.testing.assert_close(gradients(model, device, 5 + rank), expected)
    assert_replicas_agree(model)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model, device, 5 + 7 * rank), expected)
    with pytest.raises(AssertionError):  # The next step has new masks.
        torch.testing.assert_close(gradients(model, device, None), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("when", ["before", "after"])
def test_each_ranks_heads_get_masks_of_their_own(device, when):
    plain = tiny(attention_dropout=0.5 * (when == "before"))
    plain.set_attn_implementation("eager")
    model, _ = converted(plain, device, recipe=BF16)
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.5
    torch.manual_seed(0)
    first, second = model(tokens(1, device), output_attentions=True).attentions
    as_tuple = model.model(tokens(1, device), output_attentions=True, return_dict=False)
    assert as_tuple[-1][0].shape == first.shape
    rows, columns = torch.tril_indices(13, 13)
    masks = [each[..., rows, columns] == 0 for each in (first[:, :2], first[:, 2:], second[:, :2])]
    for other in masks[1:]:
        assert 0.4 < (masks[0] == other).float().mean() < 0.6
    assert torch.equal(*of_all_ranks(torch.rand(4, device=device)))


@pytest.mark.ranks(2)
def test_functional_dropout_on_sharded_tokens_gets_the_plain_models_masks(device):
    plain, ids = tiny("starcoder2", residual_dropout=0.5).to(device), tokens(1, device)
    model, _ = converted(plain, device, recipe=BF16, sequence_parallel=True)
    logits = []
    for each in (model, plain):
        torch.manual_seed(3)
        logits.append(each(ids).logits.cpu())
    assert relative_error(*logits) <= BF16_ERROR


@pytest.mark.ranks(2)
def test_a_checkpointed_layer_that_holds_its_mlps_layers_repeats_its_masks(device):
    plain = tiny("xglm", ffn_dim=128, num_layers=1, attention_heads=4, activation_dropout=0.5)
    model, _ = converted(plain, device, plan={"*.fc1": "colwise", "*.fc2": "rowwise"}, recipe=BF16)
    expected = gradients(model, device, 5)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model, device, 5), expected)


@pytest.mark.ranks(2)
def test_an_adapters_dropout_is_shared_beside_attention_dropout(device):
    import peft

    model, _ = converted(tiny(attention_dropout=0.3), device, recipe=BF16)
    config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
    tuned, seen = peft.get_peft_model(model, config).train(), []
    adapter = model.model.layers[0].self_attn.v_proj.lora_A["default"]
    adapter.register_forward_hook(lambda _, args, __: seen.append(args[0]))
    torch.manual_seed(dist.get_rank())
    tuned(tokens(1, device))
    assert (seen[0] == 0).any()
    assert torch.equal(*of_all_ranks(seen[0].detach()))


@pytest.mark.ranks(2)
def test_a_compiled_model_runs_on_the_first_ranks_seed(device):
    plain = tiny("gpt2", n_layer=1, **DROPOUT)
    plain.loss_type = "ForCausalLM"  # Or transformers logs a warning, which does not compile.
    model, _ = converted(plain, device, recipe=BF16)
    options = {"backend": "aot_eager", "fullgraph": True}
    expected = gradients(torch.compile(model, **options), device, 5 + dist.get_rank())
    assert_replicas_agree(model)
    model.compile(**options)
    found = gradients(model, device, 5 + 7 * dist.get_rank())
    torch.testing.assert_close([*found.values()], [*expected.values()])


class Averaging(torch.nn.Module):
    """All heads compute the same, unless their dropout masks differ."""

    def __init__(self, kernel):
        super().__init__()
        self.up, self.down, self.kernel = torch.nn.Linear(16, 32), torch.nn.Linear(32, 16), kernel
        for parameter in self.up.parameters():
            torch.nn.init.constant_(parameter, 0.1)

    def forward(self, x):
        heads = self.up(x).unflatten(-1, (-1, 8)).transpose(1, 2)
        if self.kernel == "sdpa":
            heads = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5)
        else:
            heads = F.dropout((heads @ heads.mT).softmax(-1), 0.5) @ heads
        return F.dropout(self.down(heads.transpose(1, 2).flatten(2)), 0.5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_compiled_heads_get_masks_of_their_own(device, kernel):
    plan, seen = {"up": "colwise", "down": "rowwise"}, []
    model, _ = converted(Averaging(kernel), device, plan=plan, recipe=BF16)
    model.down.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model.compile(backend="aot_eager", fullgraph=True)
    result = model(torch.ones(256, 1, 16, device=device))
    first, second = of_all_ranks(seen[0].detach())
    assert 0.4 < ((first == 0) == (second == 0)).float().mean() < 0.6
    assert torch.equal(*of_all_ranks(result.detach()))


@pytest.mark.parametrize("mask", ["causal", "boolean", "additive"])
def test_the_attention_of_compiled_dropout_is_torchs(mask):
    query, (key, value) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2, 5, 8)
    options = {
        "causal": {"is_causal": True},
        "boolean": {"attn_mask": torch.ones(5, 5, dtype=torch.bool).tril(-1), "scale": 0.2},
        "additive": {"attn_mask": torch.randn(5, 5)},
    }[mask] | {"enable_gqa": True}
    with _OwnMasks(1, 2, OwnDropout(0.0, ())):
        found = F.scaled_dot_product_attention(query, key, value, dropout_p=1e-12, **options)
    torch.testing.assert_close(found, F.scaled_dot_product_attention(query, key, value, **options))


@pytest.mark.ranks(2)
def test_buffers_get_the_first_ranks_values(device):
    plain = tiny(num_hidden_layers=1)
    rotary = plain.model.rotary_emb
    rotary.inv_freq *= 1 + dist.get_rank()
    model, _ = converted(plain, device, recipe=BF16)
    assert torch.equal(*of_all_ranks(model.model.rotary_emb.inv_freq))


@pytest.mark.ranks(2)
def test_sampling_stays_in_step_whatever_the_seeds(device):
    plain, rank = tiny(), dist.get_rank()
    model, _ = converted(plain.eval(), device, recipe=BF16)
    prompt = tokens(1, device)[:, :3]
    sample = functools.partial(model.generate, prompt, do_sample=True, max_new_tokens=5)
    torch.manual_seed(rank)
    next_draw = torch.rand(4, device=device)
    torch.manual_seed(rank)
    first, second = sample(), sample()
    assert torch.equal(torch.rand(4, device=device), next_draw) == (rank != 0)
    assert torch.equal(*of_all_ranks(first))
    assert torch.equal(*of_all_ranks(second))
    assert not torch.equal(first, second)

    torch.manual_seed(1)  # Ranks with one seed keep one stream.
    sample()
    assert torch.equal(*of_all_ranks(torch.rand(4, device=device)))

    # With the cache, each step's logits are those of the plain model on the same tokens.
    with torch.inference_mode():
        result = sample(return_dict_in_generate=True, output_logits=True)
        expected = plain(result.sequences.cpu()).logits[:, 2:-1]
    assert relative_error(torch.stack(result.logits, 1).cpu(), expected) <= BF16_ERROR


@pytest.mark.ranks(2)
def test_all_ranks_stop_when_one_does(device):
    model, _ = converted(tiny(num_hidden_layers=1).eval(), device, recipe=BF16)
    generate = functools.partial(model.generate, tokens(1, device)[:, :3], max_new_tokens=20)

    def on_last_rank(ids, scores, **_):
        is_done = dist.get_rank() == 1 and ids.shape[1] == 5
        return torch.full((len(ids),), is_done, device=device)

    assert generate(max_time=1000.0 * dist.get_rank()).shape[1] == 4
    assert generate(max_time=1000.0 * dist.get_rank(), num_beams=2).shape[1] == 4
    assert generate(stopping_criteria=[on_last_rank]).shape[1] == 5


@pytest.mark.ranks(2)
@torch.no_grad()
def test_ranks_that_draw_different_tokens_all_raise(device):
    model, _ = converted(tiny(num_hidden_layers=1).eval(), device, recipe=BF16)
    prompt, rank = tokens(1, device)[:, :3], dist.get_rank()
    cache = model(prompt, use_cache=True).past_key_values
    model(prompt[:, :1], past_key_values=cache)
    with pytest.raises(ValueError, match="broadcast each token"):
        model(prompt[:, :1] + rank, past_key_values=cache)

    def prefers_its_rank(ids, scores):
        return scores.index_fill(1, torch.tensor([5 + rank], device=device), 100)

    with pytest.raises(ValueError, match="the ranks have generated different tokens"):
        model.generate(prompt, max_new_tokens=2, logits_processor=[prefers_its_rank])
