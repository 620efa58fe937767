"""The Megatron-Core integration against Megatron's own layers, whose code needs a GPU."""

import functools
import importlib
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import ROOT
from support.operations import of_all_ranks, randn, relative_error, shared_folder

import fp8overlap as fo

from .test_dtensor import kind_of, operations

INTEGRATION = "fp8overlap.integrations.megatron"
BF16, FP8 = 0.02, 0.1  # Relative differences from Megatron's bf16 layers.
TAGS = (
    "tensor_model_parallel",
    "partition_dim",
    "partition_stride",
    "allreduce",
    "sequence_parallel",
)
LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
    "num_query_groups": 4,
    "qk_layernorm": True,
}


def on_two_ranks(test):
    ranks = pytest.mark.ranks(2, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, batch="megatron")
    return pytest.mark.gpu(pytest.mark.megatron(ranks(test)))


@functools.cache
def load():
    """The integration, Megatron and the example. The first says how to install the second."""
    ours = importlib.import_module(INTEGRATION)
    example = runpy.run_path(str(ROOT / "examples" / "megatron_gpt.py"))
    example["init_megatron"]()
    return ours, importlib.import_module("megatron.core"), SimpleNamespace(**example)


def make_layer(package, kind, config, **options):
    """A 128 x 128 layer of either package, from the same seeds, with a bias that is not zero."""
    torch.manual_seed(1)
    load()[1].tensor_parallel.model_parallel_cuda_manual_seed(1)
    defaults = {"bias": True, "skip_bias_add": False}
    if kind == "Row":
        defaults["input_is_parallel"] = True
    layer = getattr(package, f"{kind}ParallelLinear")(
        128, 128, config=config, init_method=config.init_method, **defaults | options
    ).cuda()
    if layer.bias is not None:
        layer.bias.data.copy_(randn(2, len(layer.bias), device="cpu") / 4)
    return layer


def run_layer(layer, device, **arguments):
    """The output, and the gradients of the input and the parameters."""
    rank, is_row = dist.get_rank(), hasattr(layer, "input_is_parallel")
    if is_row:
        sharded = layer.input_is_parallel
        x = randn(
            10 + rank * sharded, 32, 2, layer.weight.shape[1] if sharded else 128, device=device
        )
    else:
        sharded = layer.sequence_parallel
        x = randn(10 + rank * sharded, 16 if sharded else 32, 2, 128, device=device)
    y, bias = layer(x.requires_grad_(), **arguments)
    assert bias is (layer.bias if layer.skip_bias_add else None)
    replicated = not layer.sequence_parallel if is_row else y.shape[-1] == 128
    y.backward(randn(20 + rank * (not replicated), *y.shape, device=device))
    grads = {name: each.grad for name, each in layer.named_parameters() if each.grad is not None}
    return {"y": y.detach(), "x": x.grad, **grads}


def assert_close(results, references, tolerance):
    assert results.keys() == references.keys()
    for name, reference in references.items():
        assert results[name].dtype == reference.dtype, name
        assert relative_error(results[name], reference.double()) <= tolerance, name


def tags_of(parameter):
    return {tag: getattr(parameter, tag, None) for tag in TAGS}


def histories(model):
    return [each.amax_history for each in model.modules() if hasattr(each, "amax_history")]


def assert_same_parameters(model, other):
    first, second = dict(model.named_parameters()), dict(other.named_parameters())
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def test_a_missing_package_comes_with_the_command_that_installs_it(monkeypatch):
    for name in [name for name in sys.modules if name.startswith((INTEGRATION, "megatron"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "megatron", None)
    with pytest.raises(ModuleNotFoundError, match=r'Python 3.12.*pip install "megatron-core'):
        importlib.import_module(INTEGRATION)


@on_two_ranks
@pytest.mark.parametrize(
    ("kind", "sequence_parallel", "options"),
    [
        ("Column", True, {}),
        ("Column", True, {"skip_bias_add": True, "stride": 2}),
        ("Column", False, {"gather_output": True}),
        ("Column", False, {"disable_grad_reduce": True, "bias": False}),
        ("Column", True, {"is_expert": True}),
        ("Row", True, {}),
        ("Row", True, {"skip_bias_add": True, "stride": 2}),
        ("Row", False, {}),
        ("Row", False, {"input_is_parallel": False, "bias": False}),
        ("Row", True, {"is_expert": True, "skip_bias_add": True}),
    ],
    ids=str,
)
def test_a_layer_matches_megatrons(device, kind, sequence_parallel, options):
    ours, core, example = load()
    # The stride decides a rank's rows only when they are cut from a whole weight, on the CPU.
    config = example.make_config(
        sequence_parallel=sequence_parallel, use_cpu_initialization="stride" in options
    )
    theirs = make_layer(core.tensor_parallel, kind, config, **options)
    expected = run_layer(theirs, device)
    for scaling, tolerance in ((None, BF16), ("tensor", FP8)):
        layer = make_layer(ours, kind, config, recipe=fo.Recipe(scaling), **options)
        assert_same_parameters(layer, theirs)
        assert list(map(tags_of, layer.parameters())) == list(map(tags_of, theirs.parameters()))
        results = run_layer(layer, device)
        assert_close(results, expected, tolerance)
    assert relative_error(results["y"], expected["y"].double()) > BF16 / 2, "it did not quantise"


@on_two_ranks
@pytest.mark.parametrize("kind", ["Column", "Row"])
def test_tp_group_replaces_the_global_group(device, kind):
    ours, core, example = load()
    config = example.make_config(sequence_parallel=False)
    alone = core.parallel_state.get_data_parallel_group()
    layer = make_layer(ours, kind, config, tp_group=alone)
    assert layer.weight.shape == (128, 128)
    theirs = make_layer(core.tensor_parallel, kind, config, tp_group=alone)
    assert_close(run_layer(layer, device), run_layer(theirs, device), FP8)


@on_two_ranks
def test_a_weight_may_come_with_the_call_and_a_buffer_with_the_layer(device):
    ours, core, example = load()
    config = example.make_config()
    theirs = make_layer(core.tensor_parallel, "Column", config, bias=False)
    expected = run_layer(theirs, device)
    weight = theirs.weight.detach().requires_grad_()
    with fo.UserBuffer(theirs.tp_group) as buffer:
        layer = make_layer(
            ours, "Column", config, bias=False, skip_weight_param_allocation=True,
            buffer=buffer, method="sequential",
        )  # fmt: skip
        results = run_layer(layer, device, weight=weight)
    assert_close({**results, "weight": weight.grad}, expected, FP8)
    with pytest.raises(RuntimeError, match="closed"):
        run_layer(layer, device, weight=weight)


@on_two_ranks
@pytest.mark.parametrize("kind", ["Column", "Row"])
def test_micro_batches_add_up_in_main_grad_without_apex(device, kind):
    ours, core, example = load()
    once = run_layer(make_layer(core.tensor_parallel, kind, example.make_config()), device)
    config = example.make_config(gradient_accumulation_fusion=True)
    layer = make_layer(ours, kind, config, recipe=fo.Recipe(None))
    assert layer.config is config
    assert config.gradient_accumulation_fusion
    ddp_config = example.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model = example.DistributedDataParallel(config, ddp_config, layer)
    model.zero_grad_buffer()
    for _ in range(3):
        assert run_layer(layer, device).keys() == {"y", "x"}
    assert layer.weight.grad_added_to_main_grad
    main_grads = {name: each.main_grad for name, each in layer.named_parameters()}
    assert_close(main_grads, {name: 3 * once[name].float() for name in ("weight", "bias")}, BF16)


@on_two_ranks
def test_a_main_grad_that_megatron_fsdp_left_behind_is_not_written(device):
    ours, _, example = load()
    layer = make_layer(ours, "Column", example.make_config())
    expected = run_layer(layer, device)
    layer.zero_grad()
    layer.weight.__fsdp_param__ = True
    layer.weight.main_grad = torch.zeros_like(layer.weight, dtype=torch.float32)
    assert_close(run_layer(layer, device), expected, 0)
    assert not layer.weight.main_grad.any()


@on_two_ranks
@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("centered", [False, True])
def test_the_norm_matches_torchs_and_is_tagged(device, normalization, centered):
    ours, _, example = load()
    config = example.make_config(
        normalization=normalization,
        layernorm_zero_centered_gamma=centered,
        use_cpu_initialization=False,
    )
    norm = ours.Norm(config=config, hidden_size=128, eps=0.5)
    reference = getattr(torch.nn, normalization)(128, eps=0.5, device=device)
    assert norm.state_dict().keys() == reference.state_dict().keys()
    assert all(parameter.sequence_parallel for parameter in norm.parameters())
    for seed, (name, parameter) in enumerate(norm.named_parameters()):
        change = randn(seed, 128, device=device) / 2
        parameter.data += change
        reference.get_parameter(name).data += change
    x = randn(3, 16, 2, 128, device=device, dtype=torch.float32) + 1
    assert_close({"y": norm(x)}, {"y": reference(x).detach().bfloat16()}, BF16)


@on_two_ranks
def test_what_cannot_be_served_is_refused_by_name(device):
    ours, _, example = load()
    config = example.make_config()
    for options, error, message in [
        ({"recipe": "tensor"}, TypeError, "recipe is 'tensor'"),
        ({"method": "ring"}, ValueError, "method is 'ring'"),
        ({"buffer": "qkv"}, ValueError, "buffer is 'qkv'"),
    ]:
        with pytest.raises(error, match=message):
            make_layer(ours, "Column", config, **options)
    with pytest.raises(ValueError, match="skip_bias_add is False"):
        run_layer(make_layer(ours, "Row", config, is_expert=True), device)
    config.defer_embedding_wgrad_compute = True
    with pytest.raises(ValueError, match="defer_embedding_wgrad_compute is True"):
        make_layer(ours, "Column", config)
    config.multi_latent_attention = True
    with pytest.raises(ValueError, match="multi_latent_attention is True"):
        ours.get_gpt_layer_spec(config)
    config.transformer_impl = "inference_optimized"
    with pytest.raises(ValueError, match="transformer_impl"):
        ours.get_gpt_layer_spec(config)


@on_two_ranks
def test_the_spec_serves_a_pipeline_stage_and_leaves_experts_alone():
    ours, _, example = load()
    config = example.make_config(
        num_layers=6, pipeline_model_parallel_size=2, pipeline_dtype=torch.bfloat16
    )
    assert len(ours.get_gpt_layer_spec(config, pp_rank=1).layer_specs) == 3

    config = example.make_config(num_moe_experts=2, moe_layer_freq=[0, 1], add_bias_linear=False)
    spec = ours.get_gpt_layer_spec(config, recipe=fo.Recipe("row"), method="split")
    converted = {
        name.removeprefix("decoder.layers."): (each.recipe.scaling, each.method)
        for name, each in example.GPTModel(config, spec, 64, 16).named_modules()
        if isinstance(each, ours.ColumnParallelLinear | ours.RowParallelLinear)
    }
    attention = [f"{i}.self_attention.linear_{name}" for i in (0, 1) for name in ("qkv", "proj")]
    names = [*attention, "0.mlp.linear_fc1", "0.mlp.linear_fc2"]
    assert converted == dict.fromkeys(names, ("row", "split"))


@on_two_ranks
@pytest.mark.parametrize(
    ("scaling", "changes"),
    [
        (None, {}),
        (None, LLAMA),
        ("block", {"sequence_parallel": False}),
        (
            "delayed",
            {
                "recompute_granularity": "full",
                "recompute_method": "uniform",
                "recompute_num_layers": 1,
            },
        ),
    ],
    ids=["gpt", "llama", "whole-sequence", "recomputed"],
)
def test_every_gradient_of_a_gpt_matches_megatrons(scaling, changes):
    _, _, example = load()
    grads = []
    for recipe in (fo.Recipe(scaling), None):
        model = example.build(recipe, num_layers=1, **changes)
        example.forward_backward(model, 0)
        grads.append({name: each.main_grad for name, each in model.named_parameters()})
    # A gradient passes through up to four layers.
    assert_close(*grads, 2 * FP8 if scaling else BF16)


def attention_pair(**changes):
    """The first layer's attention in a GPT of this library's spec, and in one of Megatron's."""
    settings = {"num_layers": 1, "sequence_parallel": False, "init_method_std": 0.15} | changes
    models = (load()[2].build(recipe, **settings) for recipe in (fo.Recipe(None), None))
    return [model.module.module.decoder.layers[0].self_attention for model in models]


@on_two_ranks
@pytest.mark.parametrize(
    ("changes", "rotated", "masked"),
    [
        ({}, 0, False),
        ({"num_query_groups": 4}, 16, True),
        ({"rotary_interleaved": True}, 8, False),
        ({"apply_query_key_layer_scaling": True, "softmax_scale": 0.5}, 8, True),
        ({"window_size": (5, 0)}, 16, False),
        ({"softmax_type": "off-by-one"}, 0, False),
    ],
    ids=str,
)
def test_the_attention_matches_megatrons(device, changes, rotated, masked):
    rotary = importlib.import_module("megatron.core.models.common.embeddings")
    mask = angles = None
    if masked:  # The second sequence is padded on the left, so its first queries see nothing.
        mask = torch.ones(2, 1, 32, 32, dtype=torch.bool, device=device).triu(1)
        mask[1, :, :, :3] = True
    if rotated:
        angles = rotary.RotaryEmbedding(16, rotated / 16, "rotary_interleaved" in changes)(32)
    results = []
    for attention in attention_pair(**changes):
        x = randn(1, 32, 2, 128, device=device).requires_grad_()
        y, _ = attention(x, mask, rotary_pos_emb=angles)
        y.backward(randn(2, *y.shape, device=device))
        results.append({"y": y.detach(), "x": x.grad})
    assert_close(*results, BF16)


@on_two_ranks
def test_the_attention_leaves_learned_angles_wide_heads_and_odd_masks_to_megatron(device):
    for width, learns in ((16, True), (528, False)):
        results, hidden = [], torch.arange(8, device=device) > 5
        for attention in attention_pair(kv_channels=width, num_attention_heads=2):
            x = randn(1, 8, 2, 128, device=device)
            angles = randn(2, 8, 1, 1, 16, device=device).float().requires_grad_(learns)
            y, _ = attention(x, hidden, rotary_pos_emb=angles)
            y.backward(randn(3, *y.shape, device=device))
            results.append({"y": y.detach()} | ({"angles": angles.grad} if learns else {}))
        assert_close(*results, BF16)


@on_two_ranks
def test_the_attention_refuses_a_mask_of_integers_and_lets_another_core_take_packed_tokens(device):
    attention, x = attention_pair()[0], randn(1, 8, 1, 128, device=device)
    with pytest.raises(RuntimeError, match=r"(?i)bool"):  # Elsewhere, a 1 marks a visible token.
        attention(x, torch.ones(1, 1, 8, 8, dtype=torch.int64, device=device))
    attention.core_attention = torch.nn.Identity()
    heads, angles = x.view(8, 1, 8, 16), (torch.zeros(5, 1, 1, 16, device=device),) * 2
    assert attention._adjust_key_value_for_inference(None, heads, heads, heads, angles)[3] is angles


@on_two_ranks
def test_the_attention_saves_no_scores_and_ranks_drop_their_own(device):
    core, sizes = attention_pair(attention_dropout=0.5)[0].core_attention, []
    query = randn(1, 256, 1, 4, 16, device=device).requires_grad_()
    first, second = of_all_ranks(core(query, query, query, None).detach().float())
    assert relative_error(first, second.double()) > 0.3
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, id):
        assert torch.equal(*of_all_ranks(core.eval()(query, query, query, None).detach().float()))
    assert max(sizes) == query.numel()


@on_two_ranks
def test_the_spec_fuses_the_mlp_and_the_norms_unless_a_hook_watches():
    example, grads = load()[2], []
    for kinds in (["column+", "row", "mlp+"], ["column", "row", "column", "row"]):
        model = example.build(fo.Recipe(None), num_layers=1, layernorm_zero_centered_gamma=True)
        (layer,) = model.module.module.decoder.layers
        for module in (layer.input_layernorm, layer.mlp.linear_fc2) if grads else ():
            module.register_forward_hook(lambda *_: None)
        calls = operations(functools.partial(example.forward_backward, model, 0))
        assert [kind_of(call) for call in calls[: len(kinds)]] == kinds
        grads.append({name: each.main_grad for name, each in model.named_parameters()})
    assert_close(*grads, BF16)


@on_two_ranks
def test_the_example_follows_megatrons_loss_for_100_steps():
    losses = load()[2].main(["--compare", "--steps", "100"])
    ours, theirs = torch.tensor(losses["fp8overlap"]), torch.tensor(losses["Megatron"])
    assert len(ours) == 100
    assert theirs[-1] < theirs[0] / 2, "nothing was learnt"
    assert (ours / theirs - 1).abs().max() <= 0.02


def transfer(source, *targets):
    """Through Megatron's distributed checkpoint, which must hold exactly the targets' entries."""
    checkpointing = importlib.import_module("megatron.core.dist_checkpointing")
    with shared_folder() as folder:
        checkpointing.save(source.module.sharded_state_dict(), folder)
        for target in targets:
            wanted = target.module.sharded_state_dict()
            target.load_state_dict(checkpointing.load(wanted, folder, strict="raise_all"))
            assert_same_parameters(source, target)


@on_two_ranks
@pytest.mark.parametrize("changes", [{}, LLAMA], ids=["gpt", "llama"])
def test_checkpoints_load_both_ways(changes):
    _, _, example = load()
    delayed = fo.Recipe("delayed", amax_history=4)
    saved, theirs, resumed, measuring = (
        example.build(recipe, seed, **changes)
        for seed, recipe in enumerate([delayed, None, delayed, fo.Recipe("tensor")])
    )
    example.train(saved, 2)  # Moves the norms and biases too, and fills the histories.
    both = of_all_ranks(torch.stack(histories(saved)))
    assert (both[1] > both[0]).any(), "saving only the first rank's history would pass"

    transfer(saved, theirs, resumed, measuring)
    for model in (saved, resumed):
        assert torch.equal(torch.stack(histories(model)).cpu(), torch.maximum(*both))

    example.train(theirs, 1)
    transfer(theirs, resumed, measuring)
    assert not torch.stack(histories(resumed)).any()
    ours, expected = (example.forward_backward(model, 5).item() for model in (resumed, theirs))
    assert ours == pytest.approx(expected, rel=0.002)


@on_two_ranks
def test_plain_state_dicts_load_both_ways_and_keep_the_history_exact(device):
    ours, core, example = load()
    config = example.make_config()
    long, short = (
        make_layer(ours, "Column", config, recipe=fo.Recipe("delayed", amax_history=steps))
        for steps in (8, 2)
    )
    for _ in range(3):
        run_layer(long, device)
    assert long.bfloat16().amax_history.dtype == torch.float32
    short.load_state_dict(long.state_dict())
    assert short.amax_history.all()
    assert torch.equal(short.amax_history.cpu(), long.amax_history[:, :2].cpu())

    theirs = make_layer(core.tensor_parallel, "Column", config)
    theirs.load_state_dict(long.state_dict())
    long.load_state_dict(theirs.state_dict())
    assert not long.amax_history.any()


@on_two_ranks
def test_the_saved_history_covers_data_parallel_replicas(device):
    ours, core, example = load()
    # Here the two ranks are replicas, and each is a tensor-parallel group of its own.
    alone = core.parallel_state.get_data_parallel_group()
    replicas = core.parallel_state.get_tensor_model_parallel_group()
    config = example.make_config(sequence_parallel=False)
    layer = make_layer(ours, "Column", config, recipe=fo.Recipe("delayed"), tp_group=alone)
    x = torch.full((16, 2, 128), 1.0 + dist.get_rank(), device=device, dtype=torch.bfloat16)
    layer(x)[0].sum().backward()
    saved = layer.sharded_state_dict(metadata={"dp_cp_group": replicas})["_extra_state"].data
    assert saved[0, 0] == 2
