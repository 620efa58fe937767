"""Loads an FP8 checkpoint over the ranks, generates from it, and tunes it with LoRA.

    torchrun --nproc-per-node 3 examples/huggingface_fp8_lora.py --folder smollm2-fp8

If the folder has no checkpoint yet, this first quantises --model by channel into it, in the format
of compressed-tensors. It runs on GPUs, which the ranks may share, or on the CPU. It needs
pip install "fp8overlap[hf]" compressed-tensors.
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
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.compressors import compress_module
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

import fp8overlap as fo
from fp8overlap.testing import init_ranks


def say(text: object) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


@torch.no_grad()
def quantise(name: str, folder: Path) -> None:
    """One scale for each output channel; inputs get theirs at run time, one for each token."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    groups: Any = {"FP8_DYNAMIC": ["Linear"]}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    compressor: Any = ModelCompressor.from_pretrained_model(model)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.copy_(layer.weight.abs().amax(1, keepdim=True) / 448)
            compress_module(layer)
    compressor.quantization_config.quantization_status = quantization.QuantizationStatus.COMPRESSED
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)


def dequantised(folder: Path) -> Any:
    """The same weights in a plain bf16 model, which rounds no inputs."""
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=CompressedTensorsConfig(dequantize=True), dtype=torch.bfloat16
    )
    plain: Any = AutoModelForCausalLM.from_config(loaded.config, dtype=torch.bfloat16)
    plain.load_state_dict(loaded.state_dict(), strict=False)
    return plain.eval()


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
    if dist.get_rank() == 0 and not (options.folder / "config.json").exists():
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
        measure("dequantised", dequantised(options.folder).to(device))
    return results


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
