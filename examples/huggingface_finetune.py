"""Measures, samples from and fine-tunes a Hugging Face model that is sharded in FP8.

    torchrun --nproc-per-node 3 examples/huggingface_finetune.py

The number of ranks must divide the model's attention heads, of which the default model has 9.
It runs on GPUs, which the ranks may share, or on the CPU. It needs pip install "fp8overlap[hf]".
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8overlap as fo
from fp8overlap.testing import init_ranks


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def load(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.to(device)


def recipe_of(scaling: str) -> fo.Recipe:
    return fo.Recipe(None if scaling == "none" else scaling)


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def compare(options: argparse.Namespace, windows: torch.Tensor) -> dict[str, float]:
    """The perplexity of the plain bf16 model, and of the sharded one with each scaling."""
    results = {"bf16": perplexity(load(options.model, torch.bfloat16, windows.device), windows)}
    say(f"perplexity on {windows.numel()} tokens, plain bf16: {results['bf16']:.3f}")
    for scaling in options.scaling:
        model = load(options.model, torch.bfloat16, windows.device)
        fo.parallelize(model, recipe=recipe_of(scaling))
        results[scaling] = value = perplexity(model, windows)
        say(f"perplexity, scaling {scaling}: {value:.3f} ({value / results['bf16'] - 1:+.2%})")
    return results


def fine_tune(model: Any, windows: torch.Tensor, learning_rate: float) -> None:
    """A step for each window. All ranks of a tensor-parallel group read the same data."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    model.train()
    for step, ids in enumerate(windows.split(1)):
        with torch.autocast(windows.device.type, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        norm: Any = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss.item():.3f}, gradient norm {norm.full_tensor().item():.2f}")
    model.eval()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--text", type=Path, help="a text file; by default the reference that Python's help shows")
    add(
        "--scaling", nargs="+", default=["tensor", "none"],
        choices=["tensor", "delayed", "row", "block", "none"],
        help="recipes to measure; the first also generates and fine-tunes",
    )  # fmt: skip
    add("--window", type=int, default=256, help="tokens in a window")
    add("--windows", type=int, default=16, help="windows that measure perplexity")
    add("--steps", type=int, default=8, help="steps of fine-tuning, on other windows")
    add("--learning-rate", type=float, default=5e-5)
    add("--prompt", default="The capital of France is")
    add("--save", type=Path, help="a folder for the fine-tuned model")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options, device = parse(argv), init_ranks()
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(device)
    count, wanted = len(ids) // options.window, options.windows + options.steps
    if count < wanted:
        raise SystemExit(f"The text has {count} windows; --windows and --steps need {wanted}.")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:wanted]
    windows = ids[: count * options.window].view(count, -1)[order]
    held_out, training = windows.split([options.windows, options.steps])
    results = compare(options, held_out)

    model = load(options.model, torch.float32, device)  # Small updates would be lost in bf16.
    say(fo.parallelize(model, recipe=recipe_of(options.scaling[0])))
    fine_tune(model, training, options.learning_rate)
    model.to(torch.bfloat16)
    results["fine-tuned"] = perplexity(model, held_out)
    say(f"perplexity after fine-tuning: {results['fine-tuned']:.3f}")
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
    torch.manual_seed(0)
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=True, temperature=0.7)
    say(tokenizer.decode(tokens[0]))
    if options.save:
        model.save_pretrained(options.save)
        if dist.get_rank() == 0:
            tokenizer.save_pretrained(options.save)
    return results


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
