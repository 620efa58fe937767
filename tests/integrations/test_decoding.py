"""``generate`` replays its steps where that is right, and runs them eagerly everywhere else."""

import copy
import threading
import time
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.graphs import in_recordings, replays
from support.operations import relative_error
from torch import nn

import fp8overlap as fo
from fp8overlap.integrations.huggingface import decoding, graphs

from .test_huggingface import BF16, VOCABULARY, converted, tiny
from .test_lora import with_lora

NEW = 7
IDS = torch.randint(2, VOCABULARY, (3, 6), generator=torch.Generator().manual_seed(0))
#: The sequences are padded on the left.
MASK = (torch.arange(6) >= torch.tensor([[0], [2], [5]])).long()
#: Of logits in bf16. A wrong mask or position gives over 0.1.
ERROR = 0.03


def attentive(family="llama", **changes):
    """A tiny model whose logits depend much on which tokens it attends to, and on their places."""
    model = tiny(family, **changes).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(5 if "attn" in name and parameter.dim() == 2 else 1)
    return model.bfloat16()


def generated(model, device, **options):
    """The result, and how many of its steps were replayed. The cache has to grow on the way."""
    given = {"input_ids": IDS.to(device), "attention_mask": MASK.to(device), "max_new_tokens": NEW}
    with replays(device) as seen, mock.patch.object(decoding, "_LEAST_ROOM", 3):
        result = model.generate(**given | options, return_dict_in_generate=True, output_logits=True)
    return result, len(seen)


def logits_of(result):
    return torch.stack(result.logits, 1).cpu()


def cache_of(result):
    return next(each for name, each in result.items() if name in ("cache", "past_key_values"))


@torch.no_grad()
def assert_right(result, plain):
    """Against the plain model in FP32, on whole sequences and without a cache."""
    ids = result.sequences.cpu()[:, :-1]
    mask = nn.functional.pad(MASK, (0, ids.shape[1] - MASK.shape[1]), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    exact = copy.deepcopy(plain).float()(ids, attention_mask=mask, position_ids=positions).logits
    for step, logits in enumerate(reversed(result.logits), 1):
        assert relative_error(logits.cpu(), exact[:, -step]) < ERROR, step


@pytest.mark.ranks(2, gpu_only=[1])
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {}, {"sequence_parallel": True}),
        ("qwen3", {"num_key_value_heads": 1}, {}),
        ("mistral", {"sliding_window": 4}, {}),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": None}, {}),
        ("gpt2", {}, {}),
        (
            "qwen3_moe",
            {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32},
            {},
        ),
    ],
    ids=["llama", "one kv head", "window", "two kinds of layer", "own attention", "mixture"],
)
def test_replays_are_right_and_equal_the_eager_steps(device, family, changes, options):
    plain = attentive(family, **changes)
    model, _ = converted(plain, device, recipe=BF16, **options)
    result, count = generated(model, device)
    assert count == NEW - 2  # The prompt runs eagerly, and so does a model's very first step.
    assert_right(result, plain)
    eager, count = generated(model, device, disable_compile=True)
    assert count == 0 and torch.equal(logits_of(result), logits_of(eager))


@pytest.mark.ranks(1, gpu_only=[2])
def test_each_call_sees_new_weights_and_adapters(device):
    plain = attentive(num_hidden_layers=1)
    model, _ = converted(plain, device, recipe=BF16)
    generated(model, device, max_new_tokens=3)
    for each in (model, plain):
        up = each.model.layers[0].mlp.up_proj
        up.weight = nn.Parameter(up.weight * 9)
        each.model.layers[0].self_attn.scaling = 0.05
    assert_right(generated(model, device)[0], plain)
    tuned = with_lora(model).eval()
    adapted, count = generated(tuned, device)
    eager, _ = generated(tuned, device, disable_compile=True)
    assert count == NEW - 1 and torch.equal(logits_of(adapted), logits_of(eager))
    with tuned.disable_adapter():
        result, _ = generated(tuned, device)
    assert_right(result, plain)
    assert relative_error(adapted.logits[0], result.logits[0]) > 5 * ERROR


def set_data(layer):
    layer.input_layernorm.weight.data = layer.input_layernorm.weight.data * 3


#: Each takes a decoder layer.
CHANGES = {
    "setting": lambda layer: setattr(layer.self_attn, "scaling", 0.0),
    "hook": lambda layer: layer.mlp.register_forward_hook(lambda *call: 9 * call[2]),
    "weight": lambda layer: setattr(
        layer.mlp.up_proj, "weight", nn.Parameter(layer.mlp.up_proj.weight * 9)
    ),
    "address": set_data,
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_ends_the_replays(device, change):
    def run(**options):
        model, _ = converted(attentive(num_hidden_layers=1), device, recipe=BF16)

        def processor(ids, scores):
            if ids.shape[1] == IDS.shape[1] + 2:
                CHANGES[change](model.model.layers[0])
            return scores

        return generated(model, device, logits_processor=[processor], max_new_tokens=4, **options)

    (result, count), (eager, _) = run(), run(disable_compile=True)
    assert count == 1 and relative_error(logits_of(result), logits_of(eager)) < 0.001


@pytest.mark.ranks(2)
def test_a_returned_cache_is_an_ordinary_one_and_can_be_continued(device):
    plain = attentive("gemma2", sliding_window=8, attn_logit_softcapping=None)
    model, _ = converted(plain, device, recipe=BF16)
    first, _ = generated(model, device, max_new_tokens=10**9, stopping_criteria=[stop_at(10)])
    cache = cache_of(first)
    assert type(cache).__name__ == "DynamicCache" and cache.get_seq_length() == 9
    assert [layer.keys.shape[2] for layer in cache.layers] == [7, 9]
    assert all(
        layer.keys.untyped_storage().nbytes() <= 2 * layer.keys.nbytes for layer in cache.layers
    )
    name = next(name for name, each in first.items() if each is cache)
    mask = nn.functional.pad(MASK, (0, 4), value=1).to(device)
    result, count = generated(
        model, device, input_ids=first.sequences, attention_mask=mask, **{name: cache}
    )
    assert count == NEW and cache_of(result) is cache and cache.get_seq_length() == 9 + NEW
    assert_right(result, plain)


def stop_at(length):
    return lambda ids, scores: torch.full([len(ids)], ids.shape[1] >= length, device=ids.device)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return nn.functional.silu(x)


@pytest.mark.ranks(2)
def test_what_a_graph_would_skip_runs_eagerly(device):
    plain = attentive(num_hidden_layers=1)
    model, _ = converted(plain, device, recipe=BF16)
    result, count = generated(model, device, output_hidden_states=True)
    assert count == 0 and len(result.hidden_states) == NEW
    assert generated(model, device, num_beams=2)[1] == 0
    one = {"input_ids": IDS[:1].to(device), "attention_mask": MASK[:1].to(device)}
    assert generated(model, device, prompt_lookup_num_tokens=2, **one)[1] == 0
    assert generated(model, device, do_sample=True)[1] == NEW - 2

    calls = []
    watched = model.model.norm if dist.get_rank() else nn.Identity()  # One rank's hook counts.
    with watched.register_forward_hook(lambda *_: calls.append(1)):
        result, count = generated(model, device)
    assert (count, len(calls)) == (0, NEW * dist.get_rank())
    assert_right(result, plain)
    model.model.layers[0].mlp.act_fn, Counting.calls = Counting(), 0
    assert (generated(model, device)[1], Counting.calls) == (0, NEW)


@pytest.mark.ranks(2, gpu_only=[1])
def test_a_step_that_waits_for_the_gpu_runs_eagerly_and_spoils_nothing(device):
    rope = {"rope_type": "dynamic", "factor": 1.0, "rope_theta": 1e4}
    plain = attentive(num_hidden_layers=1, rope_parameters=rope)
    model, _ = converted(plain, device, recipe=BF16)
    result, count = generated(model, device, do_sample=True)
    assert count == 0
    assert_right(result, plain)
    model.model.rotary_emb.rope_type = "default"
    result, count = generated(model, device, do_sample=True)
    assert count == NEW - 1
    assert_right(result, plain)


@pytest.mark.ranks(2, gpu_only=[1])
def test_fp8_weights_and_a_sharded_vocabulary_are_replayed(device, world):
    model, _ = converted(attentive(num_hidden_layers=1), device, shard_vocab=True)
    for layer in model.modules():
        getattr(layer, "quantize_weight_", lambda: None)()
    (result, count), (eager, _) = (
        generated(model, device),
        generated(model, device, disable_compile=True),
    )
    assert count == NEW - 2 and torch.equal(logits_of(result), logits_of(eager))
    # No graph is left, so the buffer can be freed with its group.
    assert world == 1 or device.type == "cpu" or not fo.shared_buffer()._transport.link.captured


@pytest.mark.ranks(2)
def test_a_failed_buffer_ends_the_replays_with_its_error(device):
    model, _ = converted(attentive(num_hidden_layers=1), device, recipe=BF16)
    lengths = []

    def processor(ids, scores):
        lengths.append(ids.shape[1])
        if len(lengths) == 3:
            scores.cpu()
            dist.barrier()
            fo.shared_buffer()._transport.fail("a call", RuntimeError("on purpose"))
        return scores

    with pytest.raises(fo.PeerError, match="on purpose"):
        generated(model, device, logits_processor=[processor])
    assert len(lengths) == 3
    assert generated(model, device)[1] == NEW - 1


@pytest.mark.gpu
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kv_heads", [2, 1])
def test_over_gloo_a_step_is_replayed_only_if_it_needs_no_collective(device, kv_heads):
    """Ranks that share a key-value head exchange its features over the process group."""
    plain = attentive(num_hidden_layers=1, num_key_value_heads=kv_heads)
    model, _ = converted(plain, device, dist.new_group(backend="gloo"), recipe=BF16)
    result, count = generated(model, device)
    assert count == (0 if kv_heads == 1 else NEW - 2)
    assert_right(result, plain)


@pytest.mark.gpu
@pytest.mark.ranks(1, 2)
def test_the_loop_runs_ahead_only_if_no_rank_could_see_it(device):
    model, _ = converted(attentive(num_hidden_layers=1), device, recipe=BF16)
    ids, seen = IDS[:1].to(device), []
    tokens = model.generate(ids, max_new_tokens=NEW)[0, ids.shape[1] :].tolist()
    last = max(map(tokens.index, tokens[:-2]))

    def run(**options):
        with replays(device) as steps:
            result = model.generate(ids, max_new_tokens=NEW, eos_token_id=tokens[last], **options)
        assert result[0, ids.shape[1] :].tolist() == tokens[: last + 1]
        return len(steps)

    assert (run(), run(disable_compile=True)) == (last + 1, 0)
    streamer = types.SimpleNamespace(put=seen.append, end=lambda: None)
    assert run(streamer=None if dist.get_rank() else streamer) == last
    assert len(seen) == (0 if dist.get_rank() else last + 2)

    from transformers import TextIteratorStreamer

    spelling = types.SimpleNamespace(decode=lambda ids, **_: "".join(f"{each} " for each in ids))
    streamer = TextIteratorStreamer(spelling, skip_prompt=True)
    assert run(streamer=streamer) == last + 1
    assert [*map(int, "".join(streamer).split())] == tokens[: last + 1]


@pytest.mark.ranks(2)
def test_a_failure_during_a_recording_is_raised(device):
    model, _ = converted(attentive(num_hidden_layers=1), device, recipe=BF16)

    def fail(step):
        fo.shared_buffer()._transport.fail("a call", RuntimeError("on purpose"))
        return step()

    def meet(ids, scores):
        scores.cpu()
        dist.barrier()
        return scores

    with in_recordings(device, fail), pytest.raises(fo.PeerError, match="on purpose"):
        generated(model, device, logits_processor=[meet])
    assert generated(model, device)[1] == NEW - 1


@pytest.mark.ranks(2)
def test_one_rank_ends_the_replays_of_all(device):
    plain = attentive(num_hidden_layers=1)
    model, _ = converted(plain, device, recipe=BF16)

    def refuse(step):
        outputs = step()
        if dist.get_rank():
            raise RuntimeError("it cannot be recorded here")
        return outputs

    with in_recordings(device, refuse):
        result, count = generated(model, device)
    assert count == 0
    assert_right(result, plain)

    def add_a_hook(ids, scores):
        if ids.shape[1] == IDS.shape[1] + 2:
            model.model.norm.register_forward_hook(lambda *_: None)
        return scores

    result, count = generated(
        model, device, logits_processor=[add_a_hook] if dist.get_rank() else None
    )
    assert count == 2
    assert_right(result, plain)


@pytest.mark.ranks(1)
def test_a_sliding_window_bounds_the_cache_after_a_long_prompt(device):
    model, _ = converted(attentive("mistral", sliding_window=4, num_hidden_layers=1), device)
    ids = IDS[:1].repeat(1, 20).to(device)
    options = {"attention_mask": None, "max_new_tokens": 999, "stopping_criteria": [stop_at(126)]}
    keys = cache_of(generated(model, device, input_ids=ids, **options)[0]).layers[0].keys
    assert keys.shape[2] == 3 and keys.untyped_storage().nbytes() == 2 * keys.nbytes


def test_a_synchronization_waits_for_another_threads_recording():
    turns, events = graphs.Turns(), []
    other = threading.Thread(target=turns.between_recordings, args=(events.append, "other"))
    with turns.recording():
        other.start()
        time.sleep(0.05)
        turns.between_recordings(events.append, "own")
    other.join(10)
    assert events == ["own", "other"]


@pytest.mark.gpu
@pytest.mark.ranks(1)
def test_another_thread_may_synchronize_the_device_during_a_recording(device):
    model, _ = converted(attentive(num_hidden_layers=1), device, recipe=BF16)
    done, threads = [], []

    def start(step):
        for synchronize in (torch.cuda.synchronize, torch.accelerator.synchronize):
            threads.append(threading.Thread(target=lambda f=synchronize: done.append(f())))
            threads[-1].start()
        time.sleep(0.05)
        return step()

    with in_recordings(device, start):
        assert generated(model, device)[1] == NEW - 2
    for thread in threads:
        thread.join(10)
    assert len(done) == len(threads) > 0


@pytest.mark.gpu
@pytest.mark.ranks(1)
def test_the_graphs_memory_is_bounded_and_can_be_freed(device):
    model, _ = converted(attentive(num_hidden_layers=1), device, recipe=BF16)
    generated(model, device)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(15):
        generated(model, device)
        assert torch.cuda.memory_reserved() < before + (400 << 20)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before + (4 << 20)
