"""``parallelize``'s options, packed projections and shared heads, against the plain models."""

import copy
import functools
import io
import types

import pytest
import torch
import torch.distributed as dist
from support.operations import of_all_ranks, relative_error
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import fp8overlap as fo
from fp8overlap._buffer.deadline import Deadline
from fp8overlap._buffer.rendezvous import hear_the_same

from .test_dtensor import Block, gradient_errors, grid, whole
from .test_huggingface import (
    BF16,
    BF16_ERROR,
    FP8_ERROR,
    MLP,
    VOCABULARY,
    assert_matches,
    converted,
    tiny,
    tokens,
)

BOTH = {"sequence_parallel": True, "shard_vocab": True}
FAMILIES = ["llama", "qwen3", "mistral", "gemma3_text", "phi3", "gpt2"]


def varied(plain):
    """Norms and biases start at 0 or 1, which would hide a mistake in their use."""
    with torch.no_grad():
        for parameter in plain.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return plain


def assert_trains_alike(model, plain, device, ids, bound=BF16_ERROR, **inputs):
    """``inputs`` may hold other labels."""
    inputs = {"input_ids": ids, "labels": ids} | inputs
    model.zero_grad()
    plain.zero_grad()
    expected = plain(**inputs, use_cache=False)
    result = model(**{name: each.to(device) for name, each in inputs.items()}, use_cache=False)
    expected.loss.backward()
    result.loss.backward()
    assert type(result.loss) is torch.Tensor
    assert result.loss.item() == pytest.approx(expected.loss.item(), rel=bound / 30)
    errors = gradient_errors(model, plain)
    if result.logits is not None or not model._compiled_call_impl:
        errors["logits"] = relative_error(whole(result.logits), expected.logits)
    assert all(error <= bound for error in errors.values()), errors


def assert_generates_alike(model, plain, device, bound=BF16_ERROR, **options):
    """Returns the cache."""
    result = model.eval().generate(
        tokens(1, device)[:, :5], max_new_tokens=3, return_dict_in_generate=True,
        output_logits=True, **options,
    )  # fmt: skip
    with torch.no_grad():
        expected = plain.eval()(result.sequences.cpu()).logits[:, 4:-1]
    assert relative_error(torch.stack(result.logits, 1).cpu(), expected) <= bound
    return next(each for each in result.values() if hasattr(each, "layers"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, BOTH], ids=["default", "both"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_its_plain_self(device, family, options):
    changes = {"final_logit_softcapping": 2.0} if family == "gemma3_text" else {}
    plain = varied(tiny(family, vocab_size=VOCABULARY + 1, **changes))
    model, report = converted(plain, device, recipe=BF16, **options)
    assert set(report.converted.values()) <= {"colwise", "packed_colwise", "rowwise", "vocabulary"}
    torch.testing.assert_close(
        {name: whole(each) for name, each in model.state_dict().items()}, dict(plain.state_dict())
    )
    assert_trains_alike(model, plain, device, tokens(1))
    cache = assert_generates_alike(model, plain, device)
    assert cache.layers[0].keys.shape[1] == (2 if family == "gpt2" else 1)


@pytest.mark.gpu
@pytest.mark.ranks(2, batch="gloo")
def test_a_gpus_shards_are_gathered_over_gloo(device):
    """torch's own way crashes the process. The default group checks that NCCL still gathers."""
    plain = varied(tiny(num_hidden_layers=1))
    for group in (dist.new_group(backend="gloo"), None):
        model, _ = converted(plain, device, group, recipe=BF16, **BOTH)
        assert torch.equal(model.lm_head.weight.full_tensor().cpu(), plain.lm_head.weight)
        assert_trains_alike(model, plain, device, tokens(1))
        logits = model(tokens(2, device)).logits.cpu()
        assert relative_error(logits, plain(tokens(2)).logits) <= BF16_ERROR


@pytest.mark.ranks(2)
@pytest.mark.parametrize("tied", [False, True])
def test_with_both_options_a_rank_holds_its_share_and_gathers_no_logits(device, tied):
    plain = tiny(tie_word_embeddings=tied)
    model, report = converted(plain, device, **BOTH)
    held = sum(parameter.to_local().numel() for parameter in model.parameters())
    assert held <= 0.51 * plain.num_parameters()
    assert held == round(plain.num_parameters() * (1 + sum(report.whole.values())) / 2)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert not report.left_alone
    seen, ids = [], tokens(1, device)
    model(ids)  # Setting up and growing the buffer are no part of it.
    model.model.layers[1].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    with torch.autograd.profiler.profile() as profile:
        output = model(ids, labels=ids)
    # The one gather is that of the last block's tokens.
    names = [event.name for event in profile.function_events]
    assert sum(name.startswith("c10d::") and "gather" in name for name in names) == 1
    assert output.logits.placements == (Shard(2),)
    assert seen[0].to_local().shape == (2, 7 - dist.get_rank(), 64)
    assert type(model(ids).logits) is torch.Tensor


@pytest.mark.ranks(2, gpu_only=[4])
def test_any_sequence_length_on_more_ranks_than_key_value_heads(device, world):
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": world // 2, "vocab_size": 97}
    plain = varied(tiny("qwen3", attention_bias=True, **sizes))
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    for length in (3, 5, 33):  # With the last, weights travel and not outputs.
        assert_trains_alike(model, plain, device, torch.randint(97, (2, length)))
    norm, expected = (nn.utils.clip_grad_norm_(m.parameters(), 1.0) for m in (model, plain))
    assert whole(norm).item() == pytest.approx(expected.item(), rel=0.005)
    assert_generates_alike(model, plain, device)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.ranks(4)
def test_sequences_too_short_for_all_ranks(device):
    plain, plan = varied(Stack()), {"*.gate": "colwise", "*.up": "colwise", "*.down": "rowwise"}
    model, _ = converted(plain, device, plan=plan, recipe=BF16, sequence_parallel=True)
    shares = []
    model.blocks[1].norm.register_forward_hook(lambda *call: shares.append(call[2]))
    for length in (3, 5):
        x = torch.randn(2, length, 64)
        result, expected = model(x.to(device)), plain(x)
        (result.square().sum().cpu() + expected.square().sum()).backward()
        errors = gradient_errors(model, plain) | {"y": relative_error(result.cpu(), expected)}
        assert all(error <= BF16_ERROR for error in errors.values()), errors
    assert type(shares[0]) is torch.Tensor
    assert shares[1].to_local().shape[1] == (2, 2, 1, 0)[dist.get_rank()]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "heads", "key_heads", "scaling"),
    [
        ("llama", 6, 3, None), ("gemma3_text", 4, 1, "tensor"), ("phi3", 4, 1, None),
        ("phi3", 6, 3, "delayed"),
    ],
)  # fmt: skip
def test_key_value_heads_need_not_divide(device, family, heads, key_heads, scaling):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    plain = tiny(family, hidden_size=48, num_hidden_layers=1, **sizes)
    model, _ = converted(plain, device, recipe=fo.Recipe(scaling), sequence_parallel=True)
    for length in (9, 31):
        ids = torch.randint(2, VOCABULARY, (2, length))
        assert_trains_alike(model, plain, device, ids, FP8_ERROR if scaling else BF16_ERROR)


@pytest.mark.ranks(2)
def test_the_sharded_loss_takes_what_the_plain_one_does(device):
    plain, ids = tiny(num_hidden_layers=1, tie_word_embeddings=True), tokens(1)
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    ids[0, 1:4] = 0  # Padding, whose embedding gets no gradient. Every query still has a key.
    labels = ids.masked_fill(ids < 20, -100)
    assert_trains_alike(model, plain, device, ids, labels=labels, attention_mask=ids > 0)
    count = torch.tensor(7)
    assert_trains_alike(model, plain, device, ids, shift_labels=labels, num_items_in_batch=count)
    if device.type == "cpu":  # On a GPU torch asserts, which ends the context.
        with pytest.raises(IndexError):
            model(ids + VOCABULARY)
        with pytest.raises(RuntimeError, match="out of bounds"):
            model(ids, labels=ids + VOCABULARY)
    for each in (model, plain):  # A loss of the user's own gets whole logits.
        each.loss_function = lambda logits, labels, **_: logits[..., ::3].logsumexp(-1).mean()
    assert_trains_alike(model, plain, device, ids)


@pytest.mark.ranks(2)
def test_callers_get_whole_tensors(device):
    plain = tiny()
    plain.set_attn_implementation("eager")
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    wanted = {"output_hidden_states": True, "output_attentions": True}
    x = torch.randn(2, 13, 64)
    result, expected = model(inputs_embeds=x.to(device), **wanted), plain(inputs_embeds=x, **wanted)
    pairs = [
        *zip(result.hidden_states, expected.hidden_states, strict=True),
        *zip(result.attentions, expected.attentions, strict=True),
        (model.model.layers[0].mlp(x.to(device)), plain.model.layers[0].mlp(x)),
        (model.lm_head(x.to(device)), plain.lm_head(x)),
        (model.get_input_embeddings()(tokens(1, device)), plain.model.embed_tokens(tokens(1))),
    ]
    for mine, theirs in pairs:
        assert not isinstance(mine, DTensor)
        assert relative_error(mine.cpu(), theirs) <= BF16_ERROR


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_dropout_keep_the_ranks_in_step(device, reentrant):
    plain = tiny("gpt2", resid_pdrop=0.3, embd_pdrop=0.3).to(device)
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, plain):
        torch.manual_seed(3)
        for seed in (1, 2):
            each(tokens(seed, device), labels=tokens(seed, device), use_cache=False).loss.backward()
    errors = gradient_errors(model, plain.cpu())
    assert all(error <= BF16_ERROR for error in errors.values()), errors
    assert torch.equal(*of_all_ranks(model.transformer.wpe.weight.grad.to_local()))


@pytest.mark.ranks(2, gpu_only=[4])
def test_fsdp_follows_both_options(device, world):
    mesh, plain = grid(device, world // 2), tiny("phi3", tie_word_embeddings=True)
    model, _ = converted(plain, device, mesh["tp"], recipe=BF16, **BOTH)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    assert_matches(model, plain, device, BF16_ERROR)


@pytest.mark.ranks(2)
def test_a_model_compiles_as_one_graph(device):
    plain = tiny("qwen3", num_hidden_layers=1, num_key_value_heads=1)
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    model.compile(backend="aot_eager", fullgraph=True)
    assert_trains_alike(model, plain, device, tokens(1))
    if device.type == "cpu":
        ids = tokens(dist.get_rank())
        with pytest.raises(RuntimeError, match="different inputs"):
            model(input_ids=ids, labels=ids, use_cache=False)


@pytest.mark.ranks(2)
def test_ranks_with_different_batches_all_raise_and_can_go_on(device):
    plain, rank = tiny(num_hidden_layers=1), dist.get_rank()
    model, _ = converted(plain, device, recipe=BF16)
    ids, x = tokens(1, device), torch.randn(2, 13, 64).to(device)
    for call in [
        lambda: model(tokens(rank, device)),
        lambda: model.model(tokens(rank, device)),
        lambda: model(ids.roll(rank, 0)),
        lambda: model(ids[:, : 12 + rank]),
        lambda: model(ids, labels=ids + rank),
        lambda: model(inputs_embeds=x.roll(rank, 1)),
        lambda: model.generate(tokens(rank, device), max_new_tokens=1),
    ]:
        with pytest.raises(ValueError, match="the ranks were given different inputs"):
            call()
    model(inputs_embeds=x * (1 + 1e-3 * rank))
    assert_trains_alike(model, plain, device, tokens(1))


@pytest.mark.gpu
@pytest.mark.ranks(2)
def test_the_forward_pass_is_queued_before_the_gpu_has_compared_the_batches(device):
    model, _ = converted(tiny(num_hidden_layers=1), device, recipe=BF16, shard_vocab=True)
    ids, woke, was_awake = tokens(1, device), torch.cuda.Event(), []
    model.lm_head.register_forward_pre_hook(lambda *_: was_awake.append(woke.query()))
    for cycles in (0, 0, 0, 10**9):  # The first calls set up, and time their GEMMs.
        torch.cuda._sleep(cycles)
        woke.record()
        model(ids, labels=ids).loss.backward()
    assert not was_awake[-1]


@pytest.mark.ranks(2)
def test_hosts_hear_that_their_shapes_are_the_same_and_never_an_earlier_one(device):
    sockets, rank = fo.shared_buffer(device=device)._transport.sockets, dist.get_rank()
    assert hear_the_same(sockets, "test", 7, lambda: False)
    dist.all_reduce(torch.zeros(1))
    assert not hear_the_same(sockets, "test", 7 + rank, Deadline(0.05).passed)
    dist.all_reduce(torch.zeros(1))
    if rank == 0:
        assert not hear_the_same(sockets, "test", 8, Deadline(0.05).passed)
    dist.all_reduce(torch.zeros(1))
    if rank == 1:
        assert hear_the_same(sockets, "test", 8, lambda: False)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x, cache=0):
        return self.down(self.up(x) + cache)


@pytest.mark.ranks(2)
def test_a_users_module_may_take_each_ranks_own_tensors_after_its_input(device):
    plain, rank, x, cache = Cached(), dist.get_rank(), torch.randn(4, 32), torch.randn(4, 64)
    model, _ = converted(plain, device, plan={"up": "colwise", "down": "rowwise"}, recipe=BF16)
    own = cache.chunk(2, 1)[rank].to(device)
    assert relative_error(model(x.to(device), own).cpu(), plain(x, cache)) <= BF16_ERROR
    with pytest.raises(ValueError, match="the ranks were given different inputs"):
        model(x=x.roll(rank, 0).to(device), cache=own)


@pytest.mark.ranks(2)
def test_a_packed_attention_that_counts_its_heads_in_another_way_stays_whole(device):
    plain = tiny("mpt", num_hidden_layers=1)
    model, report = converted(plain, device, recipe=BF16)
    assert {name.split(".")[-2] for name in report.converted} == {"ffn"}
    assert_trains_alike(model, plain, device, tokens(1))


@pytest.mark.ranks(2)
def test_the_report_names_experts_that_stay_whole_and_their_share(device):
    plain = tiny("mixtral", num_local_experts=3, num_hidden_layers=1)
    model, report = converted(plain, device, recipe=BF16, sequence_parallel=True)
    experts = plain.model.layers[0].mlp.experts
    share = sum(each.numel() for each in experts.parameters()) / plain.num_parameters()
    assert report.left_alone["model.layers.0.mlp.experts"].endswith("do not divide among 2 ranks")
    assert f"  model.layers.*.mlp.experts: {share:.2%}" in str(report).splitlines()
    assert_trains_alike(model, plain, device, tokens(1))


@pytest.mark.ranks(2)
def test_caches_and_weights_outside_the_forward_pass(device):
    plain = tiny("phi3", num_hidden_layers=1)
    model, _ = converted(tiny("phi3", 1, num_hidden_layers=1), device, recipe=BF16, **BOTH)
    model.load_state_dict(plain.state_dict())
    static = {"cache_implementation": "static", "disable_compile": True}
    assert_generates_alike(model, plain, device, prefill_chunk_size=3, **static)
    model.set_attn_implementation("eager")
    assert model.model.layers[0].self_attn.config._attn_implementation == "eager"
    assert model.resize_token_embeddings(VOCABULARY) is model.model.embed_tokens
    for name, arguments in [("resize_token_embeddings", [100]), ("generate_batch", [[[2, 3]]])]:
        with pytest.raises(NotImplementedError, match="sharded by fp8overlap"):
            getattr(model, name)(*arguments)


@pytest.mark.ranks(2)
def test_copies_and_pickles_have_their_own_weights(device):
    plain, file = tiny("gpt2", n_layer=1), io.BytesIO()
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    for each in copies:
        assert_trains_alike(each, plain, device, tokens(1))


class Counting(nn.Module):
    """It reads a child's weight, and assigns to itself."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        assert isinstance(self.norm, nn.LayerNorm)
        return self.down(self.up(self.norm(x) * self.norm.weight))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("patch", [None, "method", "closure", "compiled"])
def test_a_modules_own_code_and_hooks_see_no_difference(device, patch):
    plain, x = Counting(), torch.randn(8, 32)
    model, hooked = copy.deepcopy(plain).to(device), []
    if patch in ("method", "closure"):
        model.forward = (types.MethodType if patch == "method" else functools.partial)(
            Counting.forward, model
        )
    fo.parallelize(model, plan={"up": "colwise", "down": "rowwise"}, recipe=BF16)
    model.norm.register_forward_hook(lambda module, *_: hooked.append(module))
    if patch == "compiled":
        model.compile(backend="aot_eager", fullgraph=True)
    plain(x).square().sum().backward()
    model(x.to(device)).square().sum().backward()
    assert (model.calls, hooked) == (1, [model.norm])
    errors = gradient_errors(model, plain)
    assert all(error <= BF16_ERROR for error in errors.values()), errors


@pytest.mark.ranks(2)
def test_options_that_cannot_be_served_change_nothing():
    mlp, layered = tiny().model.layers[0].mlp, tiny()
    layered.model.layers[1].scale = nn.Parameter(torch.ones(64))
    plan = {name.removeprefix("*."): style for name, style in MLP.items()}
    for model, options, text in [
        (mlp, {"plan": plan, "sequence_parallel": True}, "needs blocks in an nn.ModuleList"),
        (mlp, {"plan": plan, "shard_vocab": True}, r"get_input_embeddings\(\) gives nothing"),
        (layered, BOTH, "model.layers.1 uses its own parameter scale"),
        (tiny(vocab_size=1, bos_token_id=0), BOTH, "1 tokens leave the last of 2 ranks"),
    ]:
        with pytest.raises(ValueError, match=text):
            fo.parallelize(model, **options)
        assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
