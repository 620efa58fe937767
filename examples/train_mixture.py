"""Trains a small mixture of experts, with data-parallel attention and parallel experts in FP8.

    torchrun --nproc-per-node 2 examples/train_mixture.py --steps 150 --checkpoint run
    torchrun --nproc-per-node 4 examples/train_mixture.py --steps 300 --checkpoint run

The second command resumes where the first has ended, on another number of ranks. Each rank takes
its own sequences of a batch through the attention, and holds its own share of the experts.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from llama import Llama
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fp8overlap as fo
from fp8overlap.testing import init_ranks

NUM_EXPERTS, TOP_K = 8, 2
BALANCE_WEIGHT, MAX_GRADIENT_NORM = 0.01, 1.0


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over all ranks, without a gradient."""
    total = tensor.detach().clone()
    if dist.is_initialized():
        dist.all_reduce(total)
    return total


class Mixture(nn.Module):
    """RMSNorm, a router, the experts and the residual."""

    #: This rank's part of a loss that is lowest if all experts get equally many tokens.
    balance_loss: torch.Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(dim)
        self.router = nn.Linear(dim, NUM_EXPERTS, bias=False)
        self.experts = fo.ParallelExperts(NUM_EXPERTS, dim, dim)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.norm(x)
        probs = self.router(inner).float().softmax(-1)
        weights, ids = probs.topk(TOP_K)
        # The loads are those of the whole batch, so the loss is the same on any number of ranks.
        counts = summed(F.one_hot(ids.flatten(), NUM_EXPERTS).sum(0))
        importance = probs.flatten(0, -2).sum(0) / (counts.sum() / TOP_K)
        self.balance_loss = NUM_EXPERTS * (counts / counts.sum() * importance).sum()
        y: torch.Tensor = x + self.experts(inner, ids, weights / weights.sum(-1, keepdim=True))
        return y


def parse_arguments(world: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--checkpoint", type=Path, help="a folder to resume from if it exists, and to save to")
    add("--steps", type=int, default=300, help="the step to end at (default: %(default)s)")
    add("--dim", type=int, default=128, help="a multiple of 32 (default: %(default)s)")
    add("--batch", type=int, default=16, help="sequences of all ranks (default: %(default)s)")
    add("--length", type=int, default=128, help="bytes a sequence (default: %(default)s)")
    options = parser.parse_args()
    if options.batch % world:
        parser.error(f"--batch is {options.batch}; it must be a multiple of the {world} ranks.")
    return options


def training_state(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


def main() -> None:
    device = init_ranks()
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    options = parse_arguments(world)
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)

    torch.manual_seed(0)
    model = Llama(options.dim, 2, options.length)
    mixtures = [Mixture(options.dim) for _ in model.blocks]
    for block, mixture in zip(model.blocks, mixtures, strict=True):
        block.mlp = mixture
    # All but the experts is replicated, and its gradients are summed over the ranks.
    fo.replicate(model.to(device))
    optimizer, first_step = torch.optim.AdamW(model.parameters(), 2e-3, (0.9, 0.95)), 0
    if options.checkpoint and options.checkpoint.exists():
        dcp.load(state := training_state(model, optimizer, 0), checkpoint_id=options.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        first_step = state["step"]

    for step in range(first_step, options.steps):
        generator = torch.Generator().manual_seed(step)
        starts = torch.randint(len(text) - options.length, (options.batch,), generator=generator)
        places = starts.chunk(world)[rank] + torch.arange(options.length + 1)[:, None]
        tokens = text[places].long().to(device)  # [sequence, this rank's batch]
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(tokens[:-1])
        # The ranks' losses add up to the batch's.
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[1:].flatten()) / world
        balance_loss = torch.stack([each.balance_loss for each in mixtures]).mean()
        torch.autograd.backward(loss + BALANCE_WEIGHT * balance_loss)
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step + 1 == options.steps:
            losses = summed(torch.stack([loss, balance_loss])).tolist()
            if rank == 0:
                print(f"step {step}: loss {losses[0]:.4f}, balance {losses[1]:.4f}", flush=True)

    if options.checkpoint:
        state = training_state(model, optimizer, max(first_step, options.steps))
        dcp.save(state, checkpoint_id=options.checkpoint)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
