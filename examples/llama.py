"""A small Llama-style model of bytes, written with ``nn.Linear``, and its tensor-parallel form."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fp8overlap as fo

VOCABULARY = 256
HEAD_DIM = 32


class Mlp(nn.Module):
    """RMSNorm, a SwiGLU MLP and the residual."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(dim)
        self.gate = nn.Linear(dim, 3 * dim, bias=False)
        self.up = nn.Linear(dim, 3 * dim, bias=False)
        self.down = nn.Linear(3 * dim, dim, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.norm(x)
        y: torch.Tensor = x + self.down(F.silu(self.gate(inner)) * self.up(inner))
        return y


class Block(nn.Module):
    """Attention and an MLP on [sequence, batch, features].

    The rows of ``qkv`` go head by head, so a rank's slice is a smaller layer of the same form.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.qkv: Any = nn.Sequential(nn.RMSNorm(dim), nn.Linear(dim, 3 * dim, bias=False))
        self.out: Any = nn.Linear(dim, dim, bias=False)
        self.mlp: Any = Mlp(dim)

    def forward(self, x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(x).unflatten(-1, (-1, 3, HEAD_DIM))
        q, k, v = qkv.permute(3, 1, 2, 0, 4)  # Each is [batch, heads, sequence, HEAD_DIM].
        q, k = rotate(q, rotations), rotate(k, rotations)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        y: torch.Tensor = self.mlp(x + self.out(heads.permute(2, 0, 1, 3).flatten(2)))
        return y

    def parallelize(self, recipe: fo.Recipe) -> None:
        (norm, qkv), mlp = self.qkv, self.mlp
        self.qkv = fo.ColumnParallelLinear.from_linear(qkv, norm=norm, recipe=recipe)
        self.out = fo.RowParallelLinear.from_linear(self.out, recipe=recipe)
        self.mlp = fo.MLP.from_linears(
            mlp.up, mlp.down, gate=mlp.gate, norm=mlp.norm, residual=True, recipe=recipe
        )


def rotate(heads: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    """Rotary position embedding."""
    cos, sin = rotations
    first, second = heads.chunk(2, dim=-1)
    turned = (first * cos - second * sin, first * sin + second * cos)
    return torch.cat(turned, dim=-1).to(heads.dtype)


class Llama(nn.Module):
    rotations: torch.Tensor

    def __init__(self, dim: int, num_blocks: int, sequence_length: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, dim)
        self.blocks = nn.ModuleList(Block(dim) for _ in range(num_blocks))
        self.norm = nn.RMSNorm(dim)
        self.head = nn.Linear(dim, VOCABULARY, bias=False)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
        frequencies = 10_000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        angles = torch.arange(sequence_length)[:, None] * frequencies
        self.register_buffer("rotations", torch.stack([angles.cos(), angles.sin()]))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.rotations)
        logits: torch.Tensor = self.head(self.norm(x))
        return logits


def parallelize(model: Llama, recipe: fo.Recipe) -> None:
    """Shards the blocks over all ranks. The model then takes this rank's part of each sequence."""
    for block in model.blocks:
        assert isinstance(block, Block)
        block.parallelize(recipe)
    fo.replicate(model)  # The embedding, the last norm and the head.
