"""The small models in the archives files/RELEASE/NAME.RANKS.tar.xz, and how to build them.

An archive holds what a user saved after one step of AdamW. R stands for a rank.

    state.R.pt         torch.save(model.state_dict())
    optimizer.R.pt     torch.save(optimizer.state_dict()), unless the weights are FP8
    model.R.pt         torch.save(model), if `has_pickle`
    checkpoint/        torch.distributed.checkpoint, as that release's manual described it
    plain_checkpoint/  the same of a plain state_dict(), for the layer classes on one rank
    expected.R.pt      whole, plain tensors: the "state", AdamW's "moments" by parameter name, and
                       the "output" of `forward`

The pickles name the class `release.models.Gated`, so it must keep that name and its attributes.
"""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fp8overlap as fo
from release.cases import (
    DELAYED,
    E4M3,
    SEQUENCE,
    WHOLE,
    as_released,
    draw,
    part,
    rank_and_world,
    state_of,
)

BOTH_RELEASES, SINCE_0_2 = ("0.1.0", "0.2.0"), ("0.2.0",)
HIDDEN, FFN, VOCABULARY = 16, 32, 33
#: The dimension that the layer classes slice, by the end of a tensor's name.
SLICED_DIMS = {
    "gate.weight": 0, "gate.bias": 0, "up.weight": 0, "up.bias": 0, "down.weight": 1,
}  # fmt: skip


class Model(NamedTuple):
    #: "classes", "styles" or "parallelize".
    interface: str
    #: Takes a seed and a device.
    build: Callable
    releases: tuple[str, ...] = SINCE_0_2
    worlds: tuple[int, ...] = (2,)
    #: Whether each rank passes its own share of the tokens.
    shards_tokens: bool = False
    is_fp8: bool = False


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(HIDDEN, FFN), nn.Linear(HIDDEN, FFN)
        self.down = nn.Linear(FFN, HIDDEN)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def randomized(module, seed):
    """Gives all parameters values that differ by row, so that a misplaced slice or scale shows."""
    module.bfloat16()
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            values = draw(100 * seed + index, *parameter.shape) / 4
            if parameter.dim() == 2:
                values *= torch.linspace(0.5, 2, len(values))[:, None]
            parameter.copy_(values)
    return module


def named_sequence(**modules):
    sequence = nn.Sequential()
    for name, module in modules.items():
        sequence.add_module(name, module)
    return sequence


def layer_pair(seed, device, recipe, options, norm=None, fp8=None, ffn=FFN):
    """A column layer and then a row layer. With `fp8`, their weights have that scaling."""
    plain = named_sequence(up=nn.Linear(HIDDEN, ffn), down=nn.Linear(ffn, HIDDEN))
    randomized(plain, seed)
    options = {"recipe": fo.Recipe(**recipe), **options}

    def convert(kind, full, **more):
        if fp8:
            weight = fo.quantize(full.weight.detach(), fp8)
            return kind.from_quantized(weight, full.bias.detach(), **options, **more)
        return kind.from_linear(full, **options, **more)

    with_norm = {"norm": randomized(norm(HIDDEN), seed + 1)} if norm else {}
    up = convert(fo.ColumnParallelLinear, plain.up, **with_norm)
    return named_sequence(up=up, down=convert(fo.RowParallelLinear, plain.down)).to(device)


def linear(seed, device, norm=None):
    with_norm = {"norm": randomized(norm(HIDDEN), seed + 1)} if norm else {}
    full = randomized(nn.Linear(HIDDEN, HIDDEN), seed)
    return fo.Linear.from_linear(full, recipe=fo.Recipe(**DELAYED), **with_norm).to(device)


def mlp(seed, device, recipe, options, norm, gated=True, fp8=False):
    full = randomized(Gated(), seed)
    block = fo.MLP.from_linears(
        full.up,
        full.down,
        gate=full.gate if gated else None,
        norm=randomized(norm(HIDDEN), seed + 1),
        recipe=fo.Recipe(**recipe),
        **options,
    )
    if fp8:
        block.quantize_weight_()
    return block.to(device)


def mlp_and_plain_head(seed, device):
    options = WHOLE | {"activation": "gelu"}
    block = mlp(seed, device, {"scaling": "row"}, options, nn.LayerNorm, gated=False)
    head = randomized(nn.Linear(HIDDEN, HIDDEN), seed + 2)
    return named_sequence(mlp=block, head=head.to(device))


def styled(seed, device, recipe, jointly):
    """With `jointly`, the tokens are sharded and one style covers the gate and up."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import parallelize_module

    from fp8overlap.integrations.dtensor import ColwiseParallel, RowwiseParallel

    column, row = (
        functools.partial(style, recipe=fo.Recipe(**recipe))
        for style in (ColwiseParallel, RowwiseParallel)
    )
    plan = {"mlp.gate": column(), "mlp.up": column(), "mlp.down": row()}
    if jointly:
        plan = {
            "mlp": column("gate", "up", input_layouts=Shard(1)),
            "mlp.down": row(output_layouts=Shard(1)),
        }
    model = randomized(named_sequence(mlp=Gated()), seed).to(device)
    return parallelize_module(model, DeviceMesh.from_group(dist.group.WORLD, device.type), plan)


def plain_language_model(seed, family, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": HIDDEN, "intermediate_size": FFN, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": HIDDEN // 2}
    if family == "gpt2":
        sizes = {"n_embd": HIDDEN, "n_inner": FFN, "n_layer": 1, "n_head": 2, "n_positions": 8}
        sizes |= {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    sizes |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(family, **sizes | changes)
    return randomized(AutoModelForCausalLM.from_config(config), seed)


def planned(seed, device):
    """A module that is not transformers', under `parallelize` with a plan."""
    model = randomized(named_sequence(norm=nn.LayerNorm(HIDDEN), mlp=Gated()), seed).to(device)
    fo.parallelize(model, plan={"mlp.gate": "colwise", "mlp.up": "colwise", "mlp.down": "rowwise"})
    return model


def parallelized(seed, device, family, config=None, recipe=None, has_head=True, **options):
    model = plain_language_model(seed, family, **config or {}).to(device)
    model = model if has_head else model.model
    fo.parallelize(model, recipe=fo.Recipe(**recipe or {}), **options)
    return model


def llama_from_fp8_checkpoint(seed, device, static, **options):
    """Its scales are by channel, or with `static` by tensor and with a fixed scale for inputs."""
    from safetensors.torch import save_file
    from transformers import FineGrainedFP8Config

    plain = plain_language_model(seed, "llama")
    state = plain.state_dict()
    for key in [key for key in state if key.endswith("proj.weight")]:
        weight = state[key].float()
        scale = weight.abs().amax((0, 1) if static else 1, keepdim=True) / 448
        state[key], state[f"{key}_scale_inv"] = (weight / scale).to(E4M3), scale
        if static:
            state[key.replace("weight", "activation_scale")] = torch.tensor(1 / (64 + seed))
    plain.config.quantization_config = FineGrainedFP8Config(
        weight_block_size=None, modules_to_not_convert=["lm_head"]
    )
    with tempfile.TemporaryDirectory() as folder:
        plain.config.save_pretrained(folder)
        save_file(state, Path(folder, "model.safetensors"), {"format": "pt"})
        model = fo.from_pretrained(folder, dtype=torch.bfloat16, **options)
    # Keeps the temporary folder's name out of the pickle.
    model.config.name_or_path = model.name_or_path = model.model.name_or_path = ""
    return model


def _all_models():
    def classes(build, releases=SINCE_0_2, worlds=(1, 2), **arguments):
        shards_tokens = arguments.get("options", WHOLE)["sequence_parallel"]
        build = functools.partial(build, **arguments)
        return Model("classes", build, releases, worlds, shards_tokens, bool(arguments.get("fp8")))

    def styles(**arguments):
        build = functools.partial(styled, **arguments)
        return Model("styles", build, BOTH_RELEASES, shards_tokens=arguments["jointly"])

    def language(family, releases=SINCE_0_2, **arguments):
        build = functools.partial(parallelized, family=family, **arguments)
        return Model("parallelize", build, releases)

    def loaded(**arguments):
        build = functools.partial(llama_from_fp8_checkpoint, **arguments)
        return Model("parallelize", build, is_fp8=True)

    sharded, tied = {"sequence_parallel": True, "shard_vocab": True}, {"tie_word_embeddings": True}
    residual, by_row = SEQUENCE | {"residual": True}, {"scaling": "row"}
    return {
        "linear": classes(linear, BOTH_RELEASES, (1,)),
        "linear_norm": classes(linear, worlds=(1,), norm=nn.RMSNorm),
        "pair": classes(layer_pair, BOTH_RELEASES, recipe=DELAYED, options=SEQUENCE),
        "pair_norm": classes(layer_pair, recipe={}, options=SEQUENCE, norm=nn.LayerNorm),
        "pair_fp8_tensor": classes(layer_pair, recipe={}, options=WHOLE, fp8="tensor"),
        "pair_fp8_block": classes(
            layer_pair, recipe={"scaling": "block"}, options=WHOLE, fp8="128x128", ffn=256
        ),
        "mlp": classes(mlp, recipe=DELAYED, options=residual, norm=nn.RMSNorm),
        "mlp_head": classes(mlp_and_plain_head, worlds=(2,)),
        "mlp_fp8_tensor": classes(mlp, recipe={}, options=SEQUENCE, norm=nn.RMSNorm, fp8=True),
        "mlp_fp8_row": classes(mlp, recipe=by_row, options=WHOLE, norm=nn.RMSNorm, fp8=True),
        "styles_apart": styles(recipe=by_row, jointly=False),
        "styles_jointly": styles(recipe=DELAYED, jointly=True),
        "planned": Model("parallelize", planned, BOTH_RELEASES),
        "llama": language("llama", BOTH_RELEASES, recipe=DELAYED),
        "llama_sharded": language("llama", config=tied | {"num_key_value_heads": 1}, **sharded),
        "qwen3_base": language("qwen3", BOTH_RELEASES, has_head=False),
        "phi3": language("phi3"),
        "gpt2": language("gpt2"),
        "gpt2_sharded": language("gpt2", **sharded),
        "llama_fp8": loaded(static=False, **sharded),
        "llama_fp8_static": loaded(static=True),
    }


MODELS = _all_models()


def has_pickle(release, name):
    """0.1.0 could not pickle a parallelized model that has `generate`."""
    return (release, name) != ("0.1.0", "llama")


def has_checkpoint(release, name):
    """The layer classes of 0.1.0 had no distributed checkpoints."""
    return (release, MODELS[name].interface) != ("0.1.0", "classes")


def archive_of(release, name):
    return Path(__file__).with_name("files") / release / f"{name}.{rank_and_world()[1]}.tar.xz"


@functools.cache
def _unpacked(archive):
    folder = tempfile.TemporaryDirectory()
    shutil.unpack_archive(archive, folder.name)
    return folder


def folder_of(archive):
    """A temporary folder with the archive's files."""
    return Path(_unpacked(archive).name)


def forward(model, name, device):
    """This rank's output for a fixed batch."""
    if hasattr(model, "config"):
        ids = torch.arange(2, 18, device=device).view(2, 8)
        return model(ids, use_cache=False)[0]
    x = draw(7, 2, 8, HIDDEN).to(device)
    return model(part(x, 1 if MODELS[name].shards_tokens else None))


def new_optimizer(model, **options):
    return torch.optim.AdamW(model.parameters(), **options)


def train_step(model, optimizer, name, device):
    forward(model.train(), name, device).float().square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def whole(key, tensor):
    """A copy on the CPU of the tensor that the ranks' slices make up.

    Scales and amax histories of the layer classes stay this rank's own.
    """
    if hasattr(tensor, "full_tensor") and key.endswith("weight_scale"):
        return as_released(key, tensor).cpu().clone()
    if hasattr(tensor, "full_tensor"):
        if tensor.element_size() > 1:
            return tensor.detach().full_tensor().cpu().clone()
        dim, tensor = tensor.placements[0].dim, tensor.to_local()  # Gloo cannot gather FP8.
    else:
        dim = next((dim for end, dim in SLICED_DIMS.items() if key.endswith(end)), None)
    tensor = tensor.detach().cpu().clone()
    if dim is None or not dist.is_initialized():
        return tensor
    slices = [None] * dist.get_world_size()
    dist.all_gather_object(slices, tensor.double())
    return torch.cat(slices, dim).to(tensor.dtype)


def whole_state(model):
    return {key: whole(key, tensor) for key, tensor in state_of(model).items()}


def whole_moments(model, optimizer):
    return {
        f"{key}:{kind}": tensor.cpu().clone() if kind == "step" else whole(key, tensor)
        for key, parameter in model.named_parameters()
        for kind, tensor in sorted(optimizer.state[parameter].items())
    }
