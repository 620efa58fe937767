"""One block, RMSNorm and a SwiGLU MLP, with the same weights in torch and in this library."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..._buffer.user_buffer import UserBuffer
from ..._nn.layers import ColumnParallelLinear, RowParallelLinear
from ..._nn.mlp import MLP
from ..._nn.recipe import Recipe

EPS = 1e-5


class Plain(nn.Module):
    """One rank's part, in plain torch. The gate and the up projection are one layer."""

    up: nn.Linear | ColumnParallelLinear
    down: nn.Linear | RowParallelLinear

    def __init__(self, hidden: int, ffn: int, device: str = "cuda") -> None:
        super().__init__()
        self.hidden, self.ffn = hidden, ffn
        #: The device and the type, as a layer's keyword arguments.
        self.place: dict[str, Any] = {"device": device, "dtype": torch.bfloat16}
        self.norm = nn.RMSNorm(hidden, EPS, **self.place)
        self.up = nn.Linear(hidden, 2 * ffn, bias=False, **self.place)
        self.down = nn.Linear(ffn, hidden, bias=False, **self.place)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.up(self.norm(x)).chunk(2, dim=-1)
        out: torch.Tensor = self.down(F.silu(gate) * up)
        return out


class Separate(Plain):
    """This library's layers, with torch's norm and activation."""

    def __init__(self, plain: Plain, scaling: str | None, buffer: UserBuffer) -> None:
        super().__init__(plain.hidden, plain.ffn, plain.place["device"])
        options: dict[str, Any] = {"group": buffer, "recipe": Recipe(scaling), **plain.place}
        options["dtensor"] = False
        ffn = plain.ffn * buffer.world_size
        self.up = ColumnParallelLinear(plain.hidden, 2 * ffn, False, **options)
        self.down = RowParallelLinear(ffn, plain.hidden, False, **options)
        self.load_state_dict(plain.state_dict())


def fused(plain: Plain, scaling: str, buffer: UserBuffer | None = None) -> nn.Module:
    block = MLP(
        plain.hidden, plain.ffn * (buffer.world_size if buffer else 1),
        norm=copy.deepcopy(plain.norm), group=buffer, recipe=Recipe(scaling), dtensor=False,
        **plain.place,
    )  # fmt: skip
    weights = (*plain.up.weight.detach().chunk(2), plain.down.weight.detach())
    for name, weight in zip(("gate", "up", "down"), weights, strict=True):
        getattr(block, name).weight.detach().copy_(weight)
    return block
