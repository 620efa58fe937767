"""The layers and recipes in files/0.1.0, built through the public interface alone."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import fp8overlap as fo

FILES = Path(__file__).with_name("files") / "0.1.0"
#: Each rank's weight is [WIDTH, DEPTH], which spans two scale blocks.
WIDTH, DEPTH = 16, 144
E4M3 = torch.float8_e4m3fn
WEIGHT_SCALINGS = ["tensor", "row", "1x128", "128x128"]

DELAYED = {"scaling": "delayed", "amax_history": 4}
#: No field has its default.
UNUSUAL = DELAYED | {"grad_dtype": E4M3, "fast_accum": False, "margin": 1, "wire_dtype": E4M3}
RECIPES = [*({"scaling": each} for each in ("tensor", "delayed", "row", "block", None)), UNUSUAL]
SEQUENCE = {"sequence_parallel": True, "sequence_dim": 1, "method": "split"}
WHOLE = {"sequence_parallel": False, "sequence_dim": 0, "method": "sequential"}


class Case(NamedTuple):
    kind: str
    recipe: dict
    options: dict | None = None
    #: The scaling of a weight that is stored in FP8.
    fp8: str | None = None
    bias: bool = True


COLUMN, ROW = "ColumnParallelLinear", "RowParallelLinear"
ONE_RANK = {
    "tensor": Case("Linear", {"scaling": "tensor"}),
    "delayed": Case("Linear", DELAYED),
    "row": Case("Linear", {"scaling": "row"}, bias=False),
    "block": Case("Linear", {"scaling": "block"}),
    "bf16": Case("Linear", {"scaling": None}),
    **{f"fp8_{each}": Case("Linear", {}, fp8=each) for each in WEIGHT_SCALINGS},
    "column_alone": Case(COLUMN, UNUSUAL, WHOLE),
    "row_alone": Case(ROW, {"scaling": "block"}, SEQUENCE, fp8="128x128"),
}
TWO_RANKS = {
    "column_delayed": Case(COLUMN, DELAYED, SEQUENCE),
    "row_delayed": Case(ROW, UNUSUAL, SEQUENCE),
    "column_fp8": Case(COLUMN, {"scaling": "row"}, WHOLE, fp8="row"),
    "row_fp8": Case(ROW, {"scaling": "tensor"}, WHOLE, fp8="tensor"),
}
#: Without a bias in the row layer, whose gradient Megatron sums over the ranks later.
MEGATRON = {
    "megatron_column": Case(COLUMN, DELAYED, {"sequence_parallel": True, "sequence_dim": 0}),
    "megatron_row": Case(ROW, DELAYED, {"sequence_parallel": True, "sequence_dim": 0}, bias=False),
}


def rank_and_world():
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def path_of(name, content, rank=None):
    """This rank's file, or another's."""
    mine, world = rank_and_world()
    suffix = f".rank{mine if rank is None else rank}" if world > 1 else ""
    return FILES / f"{name}.{content}{suffix}.pt"


def full_shape(case):
    world = rank_and_world()[1]
    return (WIDTH, DEPTH * world) if case.kind == ROW else (WIDTH * world, DEPTH)


def draw(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def full_weight(case, seed):
    """Magnitudes differ by row and by block, so that a misplaced scale shows."""
    rows, cols = full_shape(case)
    gains = torch.linspace(1, 2, rows)[:, None] * (1 + torch.arange(cols) // 128 % 2)
    return (draw(seed, rows, cols) * gains / 32).bfloat16()


def build(case, seed):
    rows, cols = full_shape(case)
    weight, bias = full_weight(case, seed), draw(seed + 1, rows) / 4 if case.bias else None
    kind = getattr(fo, case.kind)
    options = {"recipe": fo.Recipe(**case.recipe), **(case.options or {})}
    if case.fp8:
        return kind.from_quantized(fo.quantize(weight, case.fp8), bias, **options).eval()
    full = torch.nn.Linear(cols, rows, case.bias, dtype=torch.bfloat16)
    full.load_state_dict({"weight": weight} | ({"bias": bias} if case.bias else {}))
    return kind.from_linear(full, **options)


def build_megatron(case, seed):
    from megatron.core.transformer import TransformerConfig

    from fp8overlap.integrations import megatron

    config = TransformerConfig(
        num_layers=1, hidden_size=DEPTH, num_attention_heads=2, tensor_model_parallel_size=2,
        sequence_parallel=True, bf16=True, params_dtype=torch.bfloat16,
        use_cpu_initialization=True, perform_initialization=False,
    )  # fmt: skip
    layer = getattr(megatron, case.kind)(
        *reversed(full_shape(case)), config=config, init_method=config.init_method, bias=case.bias,
        skip_bias_add=False, tp_group=dist.group.WORLD, recipe=fo.Recipe(**case.recipe),
        **({"input_is_parallel": True} if case.kind == ROW else {}),
    )  # fmt: skip
    layer.weight.data.copy_(part(full_weight(case, seed), sharded_dims(case)["weight"]))
    if case.bias:
        layer.bias.data.copy_(draw(seed + 1 + dist.get_rank(), WIDTH) / 4)
    return layer


def sharded_dims(case):
    """None for a tensor that is whole on every rank."""
    options = case.options or WHOLE
    tokens = options["sequence_dim"] if options["sequence_parallel"] else None
    if case.kind == ROW:
        return {"x": -1, "weight": 1, "bias": None, "y": tokens}
    return {"x": tokens, "weight": 0, "bias": 0, "y": -1}


def part(full, dim):
    rank, world = rank_and_world()
    return full if dim is None else full.chunk(world, dim)[rank]


def state_of(model):
    """The state dict, with the amax histories of the layer classes even beside DTensors."""
    state = model.state_dict()
    for name, layer in model.named_modules():
        is_class = isinstance(layer, fo.ColumnParallelLinear | fo.RowParallelLinear)
        if is_class and layer.amax_history is not None:
            state[f"{name}.amax_history".lstrip(".")] = layer.amax_history
    return state


def as_released(key, tensor):
    """This rank's plain tensor, in the shape that the releases gave it."""
    if not hasattr(tensor, "to_local"):
        return tensor
    local = tensor.detach().to_local()
    if key.endswith("weight_scale") and local.dim() == 3:
        return local.view(()) if local.numel() == 1 else local[0]
    return local


def batch(case):
    """A full input and output gradient, far apart in size so that swapped amaxes show."""
    rows, cols = full_shape(case)
    return draw(100, 8, 8, cols), draw(101, 8, 8, rows) * 64


def step(layer, case, gain=1):
    """The output and the gradients of one pass over ``batch``."""
    dims, (x, grad) = sharded_dims(case), batch(case)
    x = (part(x, dims["x"]) * gain).to(layer.weight.device).requires_grad_()
    y = layer(x)
    y = y[0] if isinstance(y, tuple) else y  # Megatron's layers also return a bias.
    y.backward((part(grad, dims["y"]) * gain).to(y.device))
    grads = {
        k: as_released(k, each.grad) for k, each in layer.named_parameters() if each.requires_grad
    }
    layer.zero_grad()
    return {"y": y.detach(), "x": x.grad, **grads}
