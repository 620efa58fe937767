"""Trains a small Llama-style model in tensor-parallel FP8, then in bf16 on one process.

    torchrun --nproc-per-node 2 examples/train_llama.py
    python examples/train_llama.py --recipe block --text book.txt

Both runs start from the same weights and see the same batches. It needs tqdm and matplotlib.
"""

from __future__ import annotations

import argparse
import copy
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from llama import HEAD_DIM, Llama, parallelize
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import fp8overlap as fo
from fp8overlap.testing import init_ranks

MAX_GRADIENT_NORM = 1.0
#: A smoothed loss is the mean over this share of the steps.
SMOOTHING = 0.1


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def parse_arguments(world: int) -> tuple[argparse.Namespace, bytes]:
    """The options, and the text to train on."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, help="a file to train on (default: Python's language reference)")
    add("--plot", type=Path, default=Path("losses.png"), help="default: %(default)s")
    add("--recipe", choices=["tensor", "delayed", "row", "block"], default="tensor")
    add("--steps", type=positive, default=300, help="default: %(default)s")
    add("--dim", type=positive, default=128, help="the model's width (default: %(default)s)")
    add("--blocks", type=positive, default=2, help="the model's depth (default: %(default)s)")
    add("--batch", type=positive, default=16, help="sequences a step (default: %(default)s)")
    add("--length", type=positive, default=128, help="bytes a sequence (default: %(default)s)")
    add("--learning-rate", type=float, default=2e-3, help="default: %(default)s")
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    for name, step in (("dim", HEAD_DIM * world), ("length", world)):
        if (value := getattr(options, name)) % step:
            parser.error(f"--{name} is {value}; on {world} ranks it must be a multiple of {step}.")
    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"--text: {error}")
    if len(text) <= options.length:
        parser.error(f"--text has {len(text)} bytes; it needs more than --length.")
    return options, text


def draw_batches(text: bytes, steps: int, batch: int, length: int) -> torch.Tensor:
    """Random stretches of the text: [steps, length + 1, batch]."""
    starts = torch.randint(len(text) - length, (steps, 1, batch))
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return tokens[starts + torch.arange(length + 1)[:, None]]


def train(
    name: str,
    model: Llama,
    batches: torch.Tensor,
    learning_rate: float,
    rank: int = 0,
    world: int = 1,
) -> torch.Tensor:
    """Returns every step's loss."""
    steps, device = len(batches), batches.device
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: min(10 * (i + 1) / steps, (1 + math.cos(math.pi * i / steps)) / 2)
    )
    losses = torch.empty(steps, device=device)
    progress = tqdm(batches, desc=name, unit="step", disable=rank != 0)
    for step, batch in enumerate(progress):
        inputs, targets = (part.chunk(world)[rank].long() for part in (batch[:-1], batch[1:]))
        with torch.autocast(device.type, torch.bfloat16):
            loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()) / world
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        losses[step] = loss.detach()
        if world > 1:
            dist.all_reduce(losses[step])
        nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
        if step % 10 == 0:  # Reading the loss waits for the device.
            progress.set_postfix(loss=f"{losses[step]:.3f}", refresh=False)
    return losses.cpu()


def report(runs: dict[str, torch.Tensor], path: Path) -> None:
    """Plots the two runs' losses, and compares the first's end with the second's."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    finals = []
    for (name, losses), color, style in zip(runs.items(), ("C1", "C0"), ("-", "--"), strict=True):
        window = math.ceil(SMOOTHING * len(losses))
        smoothed = losses.unfold(0, window, 1).mean(1)
        axes.plot(losses, color=color, alpha=0.25, linewidth=0.8)
        axes.plot(
            torch.arange(len(smoothed)) + (window - 1) / 2, smoothed, style, c=color, label=name
        )
        finals.append(float(smoothed[-1]))
        print(f"{name}: loss {losses[0]:.4f} at first, {finals[-1]:.4f} in the last {window} steps")
    print(f"FP8 against bf16: {finals[0] / finals[1] - 1:+.2%}")
    axes.set(xlabel="step", ylabel="training loss (nats a byte)")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
    print(f"Wrote {path}")


def main() -> None:
    device = init_ranks()
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    options, text = parse_arguments(world)
    torch.manual_seed(options.seed)
    baseline = Llama(options.dim, options.blocks, options.length).to(device)
    batches = draw_batches(text, options.steps, options.batch, options.length).to(device)

    model = copy.deepcopy(baseline)
    parallelize(model, fo.Recipe(options.recipe))
    name = f"FP8 ({options.recipe}), {world} rank{'s' * (world > 1)}"
    runs = {name: train(name, model, batches, options.learning_rate, rank, world)}
    if dist.is_initialized():
        dist.destroy_process_group()
    if rank == 0:
        name = "bf16, 1 process"
        runs[name] = train(name, baseline, batches, options.learning_rate)
        report(runs, options.plot)


if __name__ == "__main__":
    main()
