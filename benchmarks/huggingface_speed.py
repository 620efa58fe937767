"""Times training and generation of a Llama on one GPU, before and after ``parallelize``.

    torchrun --nproc-per-node 1 benchmarks/huggingface_speed.py

The model is random, with Llama 3 8B's widths. It needs pip install "fp8overlap[hf]".
"""

from __future__ import annotations

import argparse
import copy
import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import fp8overlap as fo
from fp8overlap.testing import init_ranks

PLAIN, VOCABULARY, PROMPT = "plain bf16", 8192, 128


def build(options: argparse.Namespace, device: torch.device) -> dict[str, Any]:
    config = AutoConfig.for_model(
        "llama", vocab_size=VOCABULARY, hidden_size=options.hidden, num_attention_heads=32,
        intermediate_size=options.hidden * 7 // 2, num_key_value_heads=8,
        num_hidden_layers=options.layers, eos_token_id=None, pad_token_id=0,
    )  # fmt: skip
    with device:
        models: dict[str, Any] = {
            PLAIN: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        }
    for scaling in options.scaling:
        models[scaling] = copy.deepcopy(models[PLAIN])
        fo.parallelize(models[scaling], recipe=fo.Recipe(scaling))
    return models


def train(model: Any, ids: torch.Tensor) -> None:
    model.zero_grad()
    model(ids, labels=ids, use_cache=False).loss.backward()


def generate(model: Any, ids: torch.Tensor, count: int) -> None:
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)


def compare(title: str, runs: Mapping[str, Callable[[], None]], rounds: int) -> None:
    """The runs take turns, since a GPU's clock drifts. The first round only warms up."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    print(title)
    for name, seconds in medians.items():
        print(f"  {name:<10} {seconds * 1e3:7.1f} ms  {medians[PLAIN] / seconds:.2f}x", flush=True)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    scalings = ["tensor", "delayed", "row", "block"]
    add("--scaling", nargs="+", default=scalings, choices=scalings, help="the first also generates")
    add("--hidden", type=int, default=4096)
    add("--layers", type=int, default=4)
    add("--batch", type=int, default=4)
    add("--sequence", type=int, default=2048)
    add("--new-tokens", type=int, default=64)
    add("--rounds", type=int, default=5)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options, device = parse(argv), init_ranks()
    models = build(options, device)
    ids = torch.randint(1, VOCABULARY, (options.batch, options.sequence), device=device)
    compare(
        f"Forward and backward, {options.batch} x {options.sequence} tokens",
        {name: functools.partial(train, model, ids) for name, model in models.items()},
        options.rounds,
    )
    compare(
        f"generate, {options.new_tokens} tokens after a prompt of {PROMPT}",
        {
            name: functools.partial(
                generate, models[name].eval(), ids[:1, :PROMPT], options.new_tokens
            )
            for name in (PLAIN, options.scaling[0])
        },
        options.rounds,
    )


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
