"""What ``parallelize`` fuses, and that it leaves alone what only looks like a norm or an MLP."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.operations import relative_error
from torch import nn

from fp8overlap.integrations import _probes as probes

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
    "gpt2": ("ln_1, c_attn", "ln_2, c_fc, gelu_tanh, c_proj"),
}
#: With this many tokens Phi-3's packed weight travels, which the fused MLP needs.
IDS = torch.randint(2, VOCABULARY, (2, 33), generator=torch.Generator().manual_seed(0))


def kinds_of(model, device):
    return [kind_of(each) for each in operations(lambda: model(IDS.to(device)))]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FUSED)
def test_a_block_is_three_operations(device, family):
    plain = varied(tiny(family, num_hidden_layers=1))
    model, report = converted(plain, device, recipe=BF16, sequence_parallel=family != "llama")
    assert sorted(", ".join(steps) for steps in report.fused.values()) == sorted(FUSED[family])
    assert f".*.mlp: fused ({FUSED[family][1]})" in str(report)
    assert kinds_of(model, device) == ["column+", "row", "mlp+"]
    assert_trains_alike(model, plain, device, IDS)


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
def test_a_decoding_step_calls_this_library_only_for_its_sums(device):
    plain, calls = varied(tiny(num_hidden_layers=1)), []
    model, _ = converted(plain.eval(), device, **BOTH)
    generate = functools.partial(model.generate, IDS[:, :1].to(device), max_new_tokens=2)
    assert [kind_of(each) for each in operations(generate)] == ["row"] * 4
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
def test_a_fused_norm_leaves_a_layers_other_input_alone(device):
    plain, x = varied(CrossBlock()), torch.randn(2, 5, 32)
    plan = {"*.[qk]_proj": "colwise", "*.o_proj": "rowwise"}
    model, report = converted(plain, device, plan=plan, recipe=BF16)
    assert report.fused == {"attention": ["norm", "q_proj", "k_proj"]}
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
    "a scaled input": lambda m, x: m.drop(m.c(gated(m, x * 1.01))),
}


def test_only_an_mlp_is_taken_for_one():
    module = Module(lambda m, x: m.drop(m.c(gated(m, x, F.gelu))))
    assert probes.mlp_of(module, ["a", "b"]) == (("b", "a"), "c", False, "gelu", "drop")
    for name, code in NOT_FUSED.items():
        assert probes.mlp_of(Module(code), ["a", "b"]) is None, name


class Projecting(Module):
    def forward(self, hidden_states):
        return self.a(hidden_states).view(hidden_states.shape[0], -1) + self.b(hidden_states)


class Gating(Module):
    def forward(self, hidden_states, gates=False):
        y = self.c(self.a(hidden_states))
        return y * hidden_states if gates else y


def test_a_norm_is_fused_only_if_nothing_else_reads_its_output():
    for code, readers in [
        (lambda m, x: x + m.b(m.a(x)), {"a": "b"}),
        (lambda m, x: m.b(normed := m.a(x)) + normed, {}),
        (lambda m, x: m.b(normed := m.a(x)) + m.c(normed), {}),
        (lambda m, x: torch.cat([m.b(normed := m.a(x)), normed]), {}),
        (lambda m, x: (m.b(normed := m.a(x)), normed), {}),
    ]:
        assert probes.readers_of_norms(Module(code), ["a"], 8) == readers
    assert probes.only_projects(Projecting(None), ["a", "b"])
    assert not probes.only_projects(Projecting(None), ["a"])
    assert not probes.only_projects(Gating(None), ["a", "b"])
