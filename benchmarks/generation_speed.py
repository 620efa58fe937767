"""Times ``generate`` on one GPU: this library's, and transformers' own in bf16.

    torchrun --nproc-per-node 1 benchmarks/generation_speed.py

The model is random, with the widths of Llama 3 8B or of Qwen3-30B-A3B. A token's time is that of a
call, less that of a call for one token, so it includes the recording of the graph. The limit is the
time to read the weights and the cache once. It needs pip install "fp8overlap[hf]".
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import fp8overlap as fo
from fp8overlap.testing import init_ranks

VOCABULARY = 16032
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
    "qwen3_moe": {
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
}
#: "compiled" is transformers' static cache. "fp8" and "16-bit" are this library's weights.
VARIANTS = ("bf16", "compiled", "fp8", "16-bit")


def build(variant: str, options: argparse.Namespace, device: torch.device) -> Any:
    config = AutoConfig.for_model(
        options.model,
        vocab_size=VOCABULARY,
        num_hidden_layers=options.layers,
        num_attention_heads=32,
        head_dim=128,
        max_position_embeddings=8192,
        eos_token_id=None,
        pad_token_id=0,
        **MODELS[options.model],
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if variant == "16-bit":
        fo.parallelize(model)
    if variant != "fp8":
        return model
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        del model
        return fo.from_pretrained(folder, quantize=True, recipe=fo.Recipe("block"))


def call_us(model: Any, variant: str, ids: torch.Tensor, new_tokens: int) -> float:
    cache = {"cache_implementation": "static"} if variant == "compiled" else {}
    start = time.perf_counter()
    tokens = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        **cache,
    )
    tokens.tolist()  # It waits for the GPU.
    return (time.perf_counter() - start) * 1e6


def bytes_per_us() -> float:
    """The memory's nominal rate: 3.35 TB/s on an H100, and 4.8 on an H200."""
    gpu = torch.cuda.get_device_properties()
    return float(2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8)


def limit_us(model: Any, batch: int, length: float) -> float:
    """For a mixture it counts as many experts as that many tokens choose on average at random."""
    config, num_bytes = model.config, 0.0
    for name, weight in model.named_parameters():
        share = 0.0 if "embed_tokens" in name else 1.0
        if ".experts." in name:
            share -= (1 - config.num_experts_per_tok / config.num_experts) ** batch
        num_bytes += share * weight.numel() * weight.element_size()
    cached = config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    return float(num_bytes + batch * length * cached) / bytes_per_us()


def compare(models: Mapping[str, Any], ids: torch.Tensor, new_tokens: int, rounds: int) -> None:
    """The models take turns, since a GPU's clock drifts. They must have been warmed up."""
    times: dict[str, list[float]] = {variant: [] for variant in models}
    for _ in range(rounds):
        for variant, model in models.items():
            long, short = (call_us(model, variant, ids, count) for count in (new_tokens, 1))
            times[variant].append((long - short) / (new_tokens - 1))
    batch, prompt = ids.shape
    print(f"Batch {batch}, {new_tokens} tokens after a prompt of {prompt}")
    for variant, model in models.items():
        us, limit = (
            statistics.median(times[variant]),
            limit_us(model, batch, prompt + new_tokens / 2),
        )
        print(f"  {variant:<9} {us:6.0f} us a token, {limit / us:.2f} of its limit", flush=True)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="llama", choices=MODELS)
    add("--variants", nargs="+", default=VARIANTS, choices=VARIANTS)
    add("--layers", type=int, default=16)
    add("--batches", type=int, nargs="+", default=[1, 32])
    add("--prompt", type=int, default=128)
    add("--new-tokens", type=int, default=128)
    add("--rounds", type=int, default=3)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options, device = parse(argv), init_ranks()
    models = {variant: build(variant, options, device) for variant in options.variants}
    for batch in options.batches:
        ids = torch.randint(1, VOCABULARY, (batch, options.prompt), device=device)
        for variant, model in models.items():
            first, _ = (call_us(model, variant, ids, options.new_tokens) for _ in range(2))
            print(f"The first call of {variant} took {first / 1e6:.2f} s", flush=True)
        compare(models, ids, options.new_tokens, options.rounds)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
