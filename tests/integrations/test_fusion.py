"""What ``parallelize`` fuses, and that it leaves alone what only looks like a norm or an MLP."""

import copy
import functools
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.operations import relative_error
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fp8overlap as fo
from fp8overlap._torch import local_of

from .test_dtensor import kind_of, operations
from .test_full_size import BOTH, assert_trains_alike, varied
from .test_huggingface import BF16, BF16_ERROR, VOCABULARY, converted, tiny

GATED = "gate_proj, up_proj, silu, down_proj"
LLAMA = "input_layernorm, q_proj, k_proj, v_proj", f"post_attention_layernorm, {GATED}"
FUSED = {
    "llama": LLAMA,
    "gemma3_text": (LLAMA[0], f"pre_feedforward_layernorm, {GATED.replace('silu', 'gelu_tanh')}"),
    "phi3": (
        "input_layernorm, qkv_proj",
        "post_attention_layernorm, gate_up_proj, silu, down_proj",
    ),
    "qwen3": LLAMA,
    "granite": LLAMA,
    "ernie4_5": LLAMA,
}
#: With this many tokens Phi-3's packed weight travels, which the fused MLP needs.
IDS = torch.randint(2, VOCABULARY, (2, 33), generator=torch.Generator().manual_seed(0))


def kinds_of(model, device):
    return [kind_of(each) for each in operations(lambda: model(IDS.to(device)))]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FUSED)
def test_a_block_is_three_operations(device, family):
    plain = varied(tiny(family, num_hidden_layers=1, residual_multiplier=0.5))
    model, report = converted(plain, device, recipe=BF16, sequence_parallel=family != "llama")
    assert sorted(", ".join(steps) for steps in report.fused.values()) == sorted(FUSED[family])
    assert f".*.mlp: fused ({FUSED[family][1]})" in str(report)
    assert kinds_of(model, device) == ["column+", "row", "mlp+"]
    assert_trains_alike(model, plain, device, IDS)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_norms_rotary_embeddings_and_the_loss_save_nothing_in_fp32(device, family):
    plain = varied(tiny(family, num_hidden_layers=1))
    model, _ = converted(plain, device, recipe=BF16)
    model, ids, large = model.bfloat16(), IDS.to(device), []

    def note(tensor):
        if tensor.dtype == torch.float32 and tensor.numel() > 8 * ids.numel():
            large.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(ids, labels=ids).loss
    # On the CPU, torch's own rms_norm is a series of operations in FP32.
    is_torchs = family == "qwen3" and device.type == "cpu"
    assert {shape[-1] for shape in large} == ({plain.config.hidden_size} if is_torchs else set())
    assert relative_error(loss.cpu(), plain(IDS, labels=IDS).loss) < BF16_ERROR


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard_vocab", [False, True])
def test_the_loss_refuses_changed_logits_and_frees_them_in_backward(device, shard_vocab):
    model, _ = converted(tiny(num_hidden_layers=1), device, recipe=BF16, shard_vocab=shard_vocab)
    ids = IDS.to(device)
    output = model(ids, labels=ids)
    output.logits.detach().div_(2)
    with pytest.raises(RuntimeError, match="logits were changed in place"):
        output.loss.backward()
    loss, logits = model(ids, labels=ids, use_cache=False, return_dict=False)
    memory = StorageWeakRef(local_of(logits).untyped_storage())
    del logits
    assert not memory.expired()
    loss.backward()
    assert memory.expired()


@pytest.mark.ranks(2)
def test_a_compiled_decoder_layer_fuses_what_an_eager_one_does(device):
    model, _ = converted(tiny("gemma3_text", num_hidden_layers=1), device, recipe=BF16)
    names = []

    def note(graph, inputs):
        names.extend(re.findall(r"fp8overlap\.(\w+)_forward", graph.code))
        return graph

    model.model.layers[0].compile(backend=note, fullgraph=True)
    model(IDS.to(device), use_cache=False)
    assert names == ["linear", "rotate_heads", "linear", "norm", "mlp", "norm"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("ministral3", {}), ("olmo", {"clip_qkv": 1000.0})],
    ids=["another shape", "scales far positions", "has a limit"],
)
def test_another_attention_keeps_its_code_and_gathers_once(device, family, changes):
    plain = varied(tiny(family, num_hidden_layers=1, **changes))
    model, report = converted(plain, device, recipe=BF16)
    assert [name.split(".")[-1] for name in report.fused] == ["mlp"]
    assert kinds_of(model, device)[:2] == ["column", "row"]


def set_forward(module):
    module.forward = lambda x: 2 * x


def compute_the_weight(norm):
    """What pruning does."""
    weight = norm._parameters.pop("weight").detach()
    vars(norm)["weight"] = 3 * (weight.to_local() if hasattr(weight, "to_local") else weight)


#: Each takes a decoder layer.
CHANGES = {
    "eps": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.01),
    "scaling": lambda layer: setattr(layer.self_attn, "scaling", 30.0),
    "config": lambda layer: setattr(layer.self_attn.config, "clip_qkv", 0.05),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "activation's function": lambda layer: setattr(layer.mlp.act_fn, "act", torch.tanh),
    "norm's forward": lambda layer: set_forward(layer.post_attention_layernorm),
    "mlp's forward": lambda layer: set_forward(layer.mlp),
    "head norm's eps": lambda layer: setattr(layer.self_attn.k_norm, "variance_epsilon", 10.0),
    "head norm's forward": lambda layer: set_forward(layer.self_attn.q_norm),
    "norm's weight": lambda layer: compute_the_weight(layer.post_attention_layernorm),
    "norm": lambda layer: setattr(layer, "input_layernorm", nn.Identity()),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_fused_block_follows_later_changes(device, change):
    family = "olmo" if change == "config" else "qwen3" if "head" in change else "llama"
    plain = varied(tiny(family, num_hidden_layers=1, hidden_act="gelu"))
    model, report = converted(plain, device, recipe=BF16)
    assert len(report.fused) == 2
    before = plain(IDS).logits
    for each in (model, plain):
        CHANGES[change](each.model.layers[0])
    expected = plain(IDS).logits
    assert relative_error(model(IDS.to(device)).logits.cpu(), expected) < 0.01
    assert relative_error(before, expected) > 0.02


class Scaled(nn.Module):
    alpha = 1.0

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return self.down(F.relu(self.up(x)) * self.alpha) * getattr(self, "beta", 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_mlp_follows_its_attributes_and_its_class(device, compiled):
    plain, x = Scaled(), torch.randn(8, 32)
    model, report = converted(plain, device, plan={"up": "colwise", "down": "rowwise"}, recipe=BF16)
    assert report.fused == {"": ["up", "relu", "down"]}
    run = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    for name, value in [("alpha", 1.0), ("alpha", 0.5), ("alpha", 1.0), ("beta", 3), ("beta", 1)]:
        for each in (model, plain):
            setattr(each, name, value)
        assert relative_error(run(x.to(device)).cpu(), plain(x)) <= BF16_ERROR
    model, _ = converted(Scaled(), device, plan={"up": "colwise", "down": "rowwise"}, recipe=BF16)
    with mock.patch.object(Scaled, "forward", lambda self, x: -x):
        assert torch.equal(model(x.to(device)).cpu(), -x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["gemma3_text", "phi3"])
def test_decoder_layers_share_one_compiled_graph(device, family):
    plain, graphs = varied(tiny(family)), []
    model, _ = converted(plain, device, recipe=BF16)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_trains_alike(model, plain, device, IDS)
    assert len(graphs) == 1


@pytest.mark.ranks(2)
def test_a_written_out_layer_is_still_checkpointed(device):
    model, _ = converted(tiny(num_hidden_layers=1), device, recipe=BF16)
    model.gradient_checkpointing_enable()
    ids = IDS.to(device)
    loss = model(ids, labels=ids, use_cache=False).loss
    recomputed = [kind_of(each) for each in operations(loss.backward)][:3]
    assert recomputed == ["column+", "row", "mlp+"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("hooked", "kinds"),
    [
        ("input_layernorm", ["column", "row", "mlp+"]),
        ("self_attn.k_proj", ["column", "column", "row", "mlp+"]),  # The hook changes its input.
        ("mlp", ["column+", "row", "mlp"]),
        ("mlp.act_fn", ["column+", "row", "column", "row"]),
    ],
)
def test_a_module_with_a_hook_is_called(device, hooked, kinds):
    plain = varied(tiny(num_hidden_layers=1))
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    for each in (model, plain):
        module = each.model.layers[0].get_submodule(hooked)
        module.register_forward_pre_hook(lambda _, args: args[0] * args[0].abs())
    assert kinds_of(model, device) == kinds
    assert_trains_alike(model, plain, device, IDS)


@pytest.mark.ranks(2)
def test_a_hook_can_write_to_a_sharded_heads_logits(device):
    plain = varied(tiny(num_hidden_layers=1))
    model, _ = converted(plain, device, recipe=BF16, shard_vocab=True)

    def favour_one_token(module, args, logits):
        logits[..., 5] += 9

    for each in (model, plain):
        each.lm_head.register_forward_hook(favour_one_token)
    assert_trains_alike(model, plain, device, IDS)


@pytest.mark.ranks(2)
def test_a_global_hook_reaches_the_parts_of_a_block(device):
    plain = varied(tiny(num_hidden_layers=1))
    model, _ = converted(plain, device, recipe=BF16, **BOTH)
    hooked = [each.model.layers[0].mlp.up_proj for each in (model, plain)]

    def triple(module, _, output):
        return 3 * output if module in hooked else None

    with nn.modules.module.register_module_forward_hook(triple):
        assert_trains_alike(model, plain, device, IDS)


@pytest.mark.ranks(2)
def test_a_decoding_step_is_three_operations_in_16_bits(device):
    plain, calls = varied(tiny(num_hidden_layers=1)), []
    model, _ = converted(plain.eval(), device, **BOTH)
    generate = functools.partial(model.generate, IDS[:, :1].to(device), max_new_tokens=2)
    assert [kind_of(each) for each in operations(generate)] == ["column+", "row", "mlp+"] * 2
    # Its GEMMs are 16-bit ones, in a loop of the user's own too.
    with torch.no_grad():
        for each in (model, plain):  # The next call must see new weights and hooks.
            up = each.model.layers[0].mlp.up_proj
            up.weight = nn.Parameter(up.weight * 9)
        model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1))
        result = generate(return_dict_in_generate=True, output_logits=True)
        expected = plain(result.sequences.cpu()).logits[:, :2]
        assert relative_error(model(IDS[:, :1].to(device)).logits.cpu(), expected[:, :1]) < 0.01
    assert relative_error(torch.stack(result.logits, 1).cpu(), expected) < 0.01
    assert len(calls) == 3


class CrossAttention(nn.Module):
    head_dim = 16

    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.o_proj = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, hidden_states, memory):
        return self.o_proj(self.k_proj(memory) * self.q_proj(hidden_states)), None


class CrossBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(32), CrossAttention()

    def forward(self, x):
        return self.attention(self.norm(x), 3 * x.flip(1))[0]


@pytest.mark.ranks(2)
def test_layers_with_different_inputs_are_no_siblings(device):
    plain, x = varied(CrossBlock()), torch.randn(2, 5, 32)
    plan = {"*.[qk]_proj": "colwise", "*.o_proj": "rowwise"}
    model, report = converted(plain, device, plan=plan, recipe=BF16)
    assert not report.fused
    assert model.attention.q_proj.siblings is None
    assert relative_error(model(x.to(device)).cpu(), plain(x)) <= BF16_ERROR


class Module(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, 64), nn.Linear(8, 64), nn.Linear(64, 8)
        self.drop, self.code = nn.Dropout(0.1), code

    def forward(self, x):
        return self.code(self, x)


def gated(m, x, activation=F.silu):
    return activation(m.b(x)) * m.a(x)


NOT_FUSED = {
    "another activation": lambda m, x: m.drop(m.c(gated(m, x, F.mish))),
    "nearly the activation": lambda m, x: m.drop(
        m.c(gated(m, x, lambda g: g * (1.702 * g).sigmoid()))
    ),
    "a clamp": lambda m, x: m.drop(m.c(gated(m, x, lambda g: F.silu(g.clamp(max=50))))),
    "dropout inside": lambda m, x: m.c(m.drop(gated(m, x))),
    "dropout by function": lambda m, x: m.drop(m.c(F.dropout(gated(m, x), 0.1, m.training))),
    "a residual": lambda m, x: m.drop(m.c(gated(m, x))) + x,
    "a stopped gradient": lambda m, x: m.drop(m.c(F.silu(m.b(x)) * m.a(x).detach())),
    "a scaled input": lambda m, x: m.drop(m.c(gated(m, x * 1.01))),
}


@pytest.mark.ranks(2)
def test_only_an_mlp_is_taken_for_one(device):
    def fused(code):
        module = Module(code).to(device)
        module.drop.p = 0.0  # It may be raised later.
        return fo.parallelize(module, plan={"[ab]": "colwise", "c": "rowwise"}).fused

    assert fused(lambda m, x: m.drop(m.c(gated(m, x, F.gelu)))) == {"": ["b", "a", "gelu", "c"]}
    for name, code in NOT_FUSED.items():
        assert not fused(code), name


def reads_the_norm_twice(self, hidden_states, **kwargs):
    normalised = self.input_layernorm(hidden_states)
    x = normalised + self.self_attn(hidden_states=normalised, **kwargs)[0]
    return x + self.mlp(self.post_attention_layernorm(x))


@pytest.mark.ranks(2)
def test_a_norm_is_fused_only_if_nothing_else_reads_its_output(device):
    plain = varied(tiny(num_hidden_layers=1))
    layer = plain.model.layers[0]
    layer.__class__ = type("Layer", (type(layer),), {"forward": reads_the_norm_twice})
    model = copy.deepcopy(plain).to(device)
    fo.parallelize(model, recipe=BF16)
    assert kinds_of(model, device) == ["column", "row", "mlp"]
    assert_trains_alike(model, plain, device, IDS)
