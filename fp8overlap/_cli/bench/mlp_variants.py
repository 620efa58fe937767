"""One block, RMSNorm and a SwiGLU MLP, as each library builds it. All get the same weights."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from ..._buffer.user_buffer import UserBuffer
from ..._nn.layers import ColumnParallelLinear, RowParallelLinear
from ..._nn.mlp import MLP
from ..._nn.recipe import Recipe

#: This library's recipes, and TransformerEngine's name for the like of each.
LIKE_TE = {
    "tensor": "Float8CurrentScaling",
    "delayed": "DelayedScaling",
    "block": "Float8BlockScaling",
}
_EPS = 1e-5
_PLACE: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}


class Plain(nn.Module):
    """One rank's part, in plain torch. The gate and the up projection are one layer."""

    up: nn.Linear | ColumnParallelLinear
    down: nn.Linear | RowParallelLinear

    def __init__(self, hidden: int, ffn: int) -> None:
        super().__init__()
        self.hidden, self.ffn = hidden, ffn
        self.norm = nn.RMSNorm(hidden, _EPS, **_PLACE)
        self.up = nn.Linear(hidden, 2 * ffn, bias=False, **_PLACE)
        self.down = nn.Linear(ffn, hidden, bias=False, **_PLACE)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.up(self.norm(x)).chunk(2, dim=-1)
        out: torch.Tensor = self.down(F.silu(gate) * up)
        return out


class Separate(Plain):
    """This library's layers, with torch's norm and activation."""

    def __init__(self, plain: Plain, scaling: str | None, buffer: UserBuffer) -> None:
        super().__init__(plain.hidden, plain.ffn)
        options: dict[str, Any] = {"group": buffer, "recipe": Recipe(scaling), **_PLACE}
        ffn = plain.ffn * buffer.world_size
        self.up = ColumnParallelLinear(plain.hidden, 2 * ffn, False, **options)
        self.down = RowParallelLinear(ffn, plain.hidden, False, **options)
        self.load_state_dict(plain.state_dict())


def fused(plain: Plain, scaling: str, buffer: UserBuffer | None = None) -> nn.Module:
    block = MLP(
        plain.hidden, plain.ffn * (buffer.world_size if buffer else 1),
        norm=copy.deepcopy(plain.norm), group=buffer, recipe=Recipe(scaling), **_PLACE,
    )  # fmt: skip
    weights = (*plain.up.weight.detach().chunk(2), plain.down.weight.detach())
    for name, weight in zip(("gate", "up", "down"), weights, strict=True):
        getattr(block, name).weight.detach().copy_(weight)
    return block


def compiled(plain: Plain, float8: bool) -> nn.Module:
    module = copy.deepcopy(plain)
    if float8:
        importlib.import_module("torchao.float8").convert_to_float8_training(module)
    module.compile(dynamic=False, fullgraph=True)
    return module


class TransformerEngine(nn.Module):
    """Its ``LayerNormMLP``, under its own autocast."""

    def __init__(self, plain: Plain, scaling: str, **options: Any) -> None:
        super().__init__()
        te = importlib.import_module("transformer_engine.pytorch")
        recipes = importlib.import_module("transformer_engine.common.recipe")
        history = {"amax_history_len": Recipe(scaling).amax_history} if scaling == "delayed" else {}
        self._recipe, self._autocast = getattr(recipes, LIKE_TE[scaling])(**history), te.autocast
        self.block = te.LayerNormMLP(
            plain.hidden, plain.ffn * options.get("tp_size", 1), _EPS, bias=False,
            normalization="RMSNorm", activation="swiglu", params_dtype=torch.bfloat16, **options,
        )  # fmt: skip
        self.block.fc1_weight.detach().copy_(plain.up.weight.detach())
        self.block.fc2_weight.detach().copy_(plain.down.weight.detach())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with self._autocast(recipe=self._recipe):
            out: torch.Tensor = self.block(x)
        return out


@contextlib.contextmanager
def with_userbuffers(plain: Plain, tokens: int, skips_amaxes: bool) -> Iterator[nn.Module]:
    """TransformerEngine's block on all ranks, with delayed scaling and all of its overlap."""
    te, size = importlib.import_module("transformer_engine.pytorch"), dist.get_world_size()
    with contextlib.ExitStack() as stack:
        if skips_amaxes:
            module = importlib.import_module("transformer_engine.pytorch.quantization")
            manager, name = module.FP8GlobalStateManager, "reduce_tensor_across_group_op_max"
            stack.callback(setattr, manager, name, vars(manager)[name])
            setattr(manager, name, staticmethod(lambda *arguments: None))
        stack.callback(te.destroy_ub)
        te.initialize_ub(
            [tokens, plain.hidden], size, dtype=torch.bfloat16,
            quantization_modes=[te.UserBufferQuantizationMode.FP8], bootstrap_backend="gloo",
        )  # fmt: skip
        yield TransformerEngine(
            plain, "delayed", set_parallel_mode=True, sequence_parallel=True,
            tp_group=dist.group.WORLD, tp_size=size, ub_overlap_ag=True, ub_overlap_rs=True,
            ub_bulk_dgrad=True, ub_bulk_wgrad=True,
        )  # fmt: skip
        torch.cuda.synchronize()
        dist.all_reduce(torch.zeros(1))  # No rank frees its buffers while a peer still uses them.
