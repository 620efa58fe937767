"""Times a training step of transformers models on one GPU, beside compiled bf16 and torchao.

    torchrun --nproc-per-node 1 -m benchmarks.huggingface_speed

The models are random, and have four layers of a real model's widths. It needs transformers.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import fp8overlap as fo
from fp8overlap.testing import init_ranks

from .availability import is_installed


class Job(NamedTuple):
    """A model's settings, and the shape of its batch."""

    family: str
    batch: int
    sequence: int
    settings: Mapping[str, int]


def _widths(hidden: int, ffn: int, heads: int, key_heads: int, head_dim: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "num_hidden_layers": 4,
        "vocab_size": 16032,
    }


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
JOBS = {
    "llama3-8b": Job("llama", 2, 4096, _widths(4096, 14336, 32, 8, 128)),
    "qwen3-30b-a3b": Job("qwen3_moe", 2, 4096, _widths(2048, 6144, 32, 4, 128) | _EXPERTS),
    "gemma3-12b": Job("gemma3_text", 16, 512, _widths(3840, 15360, 16, 8, 256)),
}
#: The others are this library's: a recipe's scaling, with "_compiled" or "_sharded" after it.
RIVALS = ("bf16", "bf16_compiled", "torchao_compiled")
_DEFAULT = (*RIVALS, "tensor", "tensor_compiled")


def build(job: Job, variants: Sequence[str], device: torch.device) -> dict[str, Any]:
    """Each variant's model. All start from the same weights."""
    config = AutoConfig.for_model(job.family, **job.settings, eos_token_id=None, pad_token_id=0)
    with device:
        plain: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    models: dict[str, Any] = {}
    parallelized: dict[tuple[str, bool], Any] = {}
    for name in variants:
        kind, _, option = name.partition("_")
        shards = option == "sharded"
        if name not in RIVALS and (kind, shards) not in parallelized:
            base = parallelized[kind, shards] = copy.deepcopy(plain)
            fo.parallelize(
                base, recipe=fo.Recipe(kind), sequence_parallel=shards, shard_vocab=shards
            )
        base = parallelized.get((kind, shards), plain)
        # The copies share their parameters, to save memory.
        model = models[name] = copy.deepcopy(base, {id(each): each for each in base.parameters()})
        if kind == "torchao":
            importlib.import_module("torchao.float8").convert_to_float8_training(model.model.layers)
        if option == "compiled":
            for layer in model.model.layers:
                layer.compile(dynamic=False)
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return models


def step(model: Any, ids: torch.Tensor) -> tuple[float, float]:
    """One forward and backward pass on an idle GPU: its milliseconds, and its peak MiB.

    The peak leaves out what was allocated before the step, such as the weights.
    """
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    model(ids, labels=ids, use_cache=False).loss.backward()
    torch.cuda.synchronize()
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
    model.zero_grad()
    return seconds * 1e3, peak / 2**20


def compare(models: Mapping[str, Any], ids: torch.Tensor, rounds: int) -> None:
    """The variants take turns, since a GPU's clock drifts.

    That clock follows the power that the GPU has just drawn. So each timed step comes after an
    untimed one of its own variant, as it would in a training loop.
    """
    turns = [
        [[step(model, ids), step(model, ids)][1] for model in models.values()]
        for _ in range(rounds)
    ]
    for name, readings in zip(models, zip(*turns, strict=True), strict=True):
        milliseconds, peak = map(statistics.median, zip(*readings, strict=True))
        print(f"  {name:<17}{milliseconds:7.1f} ms {peak:7.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=list(JOBS), choices=list(JOBS))
    scalings = ("tensor", "delayed", "row", "block")
    ours = [scaling + option for scaling in scalings for option in ("", "_compiled", "_sharded")]
    parser.add_argument("--variant", nargs="+", default=_DEFAULT, choices=[*RIVALS, *ours])
    parser.add_argument("--rounds", type=int, default=15)
    options, device = parser.parse_args(), init_ranks()
    notes: list[str] = []
    has_torchao = is_installed("torchao", notes)
    variants = [name for name in options.variant if has_torchao or "torchao" not in name]
    for name in options.model:
        job = JOBS[name]
        print(f"{name}, forward and backward, {job.batch} x {job.sequence} tokens")
        ids = torch.randint(1, job.settings["vocab_size"], (job.batch, job.sequence), device=device)
        torch.compiler.reset()  # Each model would count towards its limit of recompilations.
        compare(build(job, variants, device), ids, options.rounds)
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
