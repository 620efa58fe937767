"""Loads an FP8 checkpoint over the ranks, generates from it, and tunes it with LoRA.

    torchrun --nproc-per-node 3 examples/huggingface_fp8_lora.py --folder smollm2-fp8

If the folder has no checkpoint yet, this first quantises --model into it, with a scale for each
output channel. It runs on GPUs, which the ranks may share, or on the CPU. It needs
pip install "fp8overlap[hf]".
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
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8overlap as fo
from fp8overlap.testing import init_ranks


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def quantise(name: str, folder: Path) -> None:
    fo.from_pretrained(name, quantize=True).save_pretrained(folder)
    if dist.get_rank() == 0:
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
        tokenizer.save_pretrained(folder)


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in windows.split(1)]
    return math.exp(sum(losses) / len(losses))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, required=True, help="of the FP8 checkpoint; adapters go below it")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--text", type=Path, help="a text file; by default the reference that Python's help shows")
    add("--window", type=int, default=128, help="tokens in a window")
    add("--windows", type=int, default=16, help="windows that measure perplexity")
    add("--steps", type=int, default=8, help="steps of fine-tuning, on other windows")
    add("--learning-rate", type=float, default=1e-3)
    add("--prompt", default="The capital of France is")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    options, device = parse(argv), init_ranks()
    if not (options.folder / "config.json").exists():
        quantise(options.model, options.folder)
    dist.barrier()
    tokenizer: Any = AutoTokenizer.from_pretrained(options.folder)
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(device)
    count, wanted = len(ids) // options.window, options.windows + options.steps
    if count < wanted:
        raise SystemExit(f"The text has {count} windows; --windows and --steps need {wanted}.")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:wanted]
    windows = ids[: count * options.window].view(count, -1)[order]
    held_out, training = windows.split([options.windows, options.steps])

    model = fo.from_pretrained(options.folder, sequence_parallel=True, shard_vocab=True)
    results: dict[str, float] = {}

    def measure(name: str, model: Any) -> None:
        results[name] = perplexity(model, held_out)
        say(f"perplexity on {held_out.numel()} tokens, {name}: {results[name]:.3f}")

    measure("FP8", model)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
    say(tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]))

    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
    for step, batch in enumerate(training.split(1)):
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"step {step}: loss {loss.item():.3f}")
    measure("FP8 with LoRA", model.eval())
    model.save_pretrained(options.folder / "adapter")
    # This comes last: on a slow CPU, ranks that waited for it in a collective would time out.
    if dist.get_rank() == 0:
        original: Any = AutoModelForCausalLM.from_pretrained(options.model)
        measure("plain transformers", original.to(device))
    return results


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
