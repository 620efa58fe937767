"""A mixture's experts in plain torch and bf16: on one rank, and behind an all-to-all."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from .mixtures import swiglu


def _pick(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """The rows that ``index`` names. If it names several for a result's row, their sum."""
    return values[index] if index.dim() == 1 else values[index].sum(1)


class _Reorder(torch.autograd.Function):
    """``_pick``, whose gradient is a ``_pick`` by the inverse index. Autograd would use atomics."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, index: torch.Tensor, inverse: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        return _pick(values, index)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _pick(grad, ctx.saved_tensors[0]), None, None


_reorder: Any = _Reorder.apply


def weighted_swiglu(hidden: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Weighting the rows before the second GEMM spares backward that GEMM's output."""
    return (swiglu(hidden) * factors[:, None]).to(hidden.dtype)


def _sorted(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Sorts the choices by expert. Returns each row's choice, and each choice's row."""
    choice_of_row = ids.flatten().int().sort(stable=True).indices
    numbers = torch.arange(ids.numel(), device=ids.device)
    return choice_of_row, torch.zeros_like(numbers).scatter(0, choice_of_row, numbers)


def on_grouped_mm(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
) -> torch.Tensor:
    """What ``fp8overlap.experts`` computes, if every id names an expert."""
    choice_of_row, row_of_choice = _sorted(ids)
    token_of_row, rows_of_token = choice_of_row // ids.shape[1], row_of_choice.view_as(ids)
    experts = torch.arange(len(down), device=x.device)
    ends = (ids.flatten() <= experts[:, None]).sum(1).int()
    hidden = F.grouped_mm(_reorder(x, token_of_row, rows_of_token), gate_up.mT, offs=ends)
    factors = _reorder(weights.flatten(), choice_of_row, row_of_choice)
    rows = F.grouped_mm(weighted_swiglu(hidden, factors), down.mT, offs=ends)
    out: torch.Tensor = _reorder(rows, rows_of_token, token_of_row)
    return out


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        ctx.counts, out = (received, sent), rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _all_to_all(grad, *ctx.counts), None, None


_all_to_all: Any = _AllToAll.apply


def behind_all_to_all(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
) -> torch.Tensor:
    """What ``ParallelExperts`` computes. Each choice travels as a row of its own."""
    world, share = dist.get_world_size(), len(down)
    choice_of_row, row_of_choice = _sorted(ids)
    token_of_row, rows_of_token = choice_of_row // ids.shape[1], row_of_choice.view_as(ids)
    counts = (ids.flatten() // share == torch.arange(world, device=x.device)[:, None]).sum(1)
    sent, received = torch.stack([counts, _all_to_all(counts, [1] * world, [1] * world)]).tolist()
    leaving = (
        _reorder(x, token_of_row, rows_of_token),
        ids.flatten()[choice_of_row, None] % share,
        _reorder(weights.flatten(), choice_of_row, row_of_choice)[:, None],
    )
    rows, own_ids, factors = (_all_to_all(each, sent, received) for each in leaving)
    rows = _all_to_all(on_grouped_mm(rows, own_ids, factors, gate_up, down), received, sent)
    out: torch.Tensor = _reorder(rows, rows_of_token, token_of_row)
    return out
