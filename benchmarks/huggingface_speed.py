"""Times a training step of transformers models on one GPU, beside compiled bf16 and torchao.

    torchrun --nproc-per-node 1 -m benchmarks.huggingface_speed

The models are random, and have four layers of a real model's widths. It needs transformers.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import fp8overlap as fo
from fp8overlap.testing import init_ranks

from .availability import is_installed
from .steps import Step, compare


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
    "qwen3-1.7b": Job("qwen3", 4, 1024, _widths(2048, 6144, 16, 8, 128)),
}
#: The others are this library's: a recipe's scaling, or "fast" for ``fast_accum=True``, with
#: "_compiled" or "_sharded" after it.
RIVALS = ("bf16", "bf16_compiled", "torchao_compiled")
_DEFAULT = (*RIVALS, "tensor", "tensor_compiled")


def _with_lora(model: Any) -> Any:
    """PEFT's defaults, which keep the adapters in FP32, on all linear layers but the head."""
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def build(job: Job, variants: Sequence[str], device: torch.device, weights: str) -> dict[str, Any]:
    """Each variant's model. All start from the same weights."""
    config = AutoConfig.for_model(job.family, **job.settings, eos_token_id=None, pad_token_id=0)
    dtype = torch.float32 if weights == "fp32" else torch.bfloat16
    with device:
        plain: Any = AutoModelForCausalLM.from_config(config, dtype=dtype)
    models: dict[str, Any] = {}
    parallelized: dict[tuple[str, bool], Any] = {}
    for name in variants:
        kind, _, option = name.partition("_")
        shards = option == "sharded"
        if name not in RIVALS and (kind, shards) not in parallelized:
            base = parallelized[kind, shards] = copy.deepcopy(plain)
            recipe = fo.Recipe(fast_accum=True) if kind == "fast" else fo.Recipe(kind)
            fo.parallelize(base, recipe=recipe, sequence_parallel=shards, shard_vocab=shards)
        base = parallelized.get((kind, shards), plain)
        # The copies share their parameters, to save memory.
        model = copy.deepcopy(base, {id(each): each for each in base.parameters()})
        if kind == "torchao":
            importlib.import_module("torchao.float8").convert_to_float8_training(model.model.layers)
        if option == "compiled":
            for layer in model.model.layers:
                layer.compile(dynamic=False)
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
        models[name] = _with_lora(model) if weights == "lora" else model
    return models


def training_step(model: Any, ids: torch.Tensor) -> Step:
    autocasts = model.dtype == torch.float32

    def run() -> None:
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocasts):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()

    return Step(model, run)


def time_trainer(model: Any, ids: torch.Tensor, num_steps: int) -> float:
    """The milliseconds of one of ``Trainer``'s steps, with clipping and AdamW."""
    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    data = [
        {"input_ids": row, "labels": row, "attention_mask": [1] * len(row)} for row in ids.tolist()
    ]
    os.environ.pop("LOCAL_RANK", None)  # Or Trainer slows the rivals down with DDP on one rank.
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, per_device_train_batch_size=len(ids), max_steps=num_steps, bf16=True,
            save_strategy="no", logging_strategy="no", disable_tqdm=True, use_cpu=not ids.is_cuda,
        )  # fmt: skip
        trainer = Trainer(model, arguments, train_dataset=data * num_steps, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(ends))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=list(JOBS), choices=list(JOBS))
    kinds = ("tensor", "delayed", "row", "block", "fast")
    ours = [kind + option for kind in kinds for option in ("", "_compiled", "_sharded")]
    parser.add_argument("--variant", nargs="+", default=_DEFAULT, choices=[*RIVALS, *ours])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--weights", default="bf16", choices=["bf16", "fp32", "lora"],
        help="what is trained: fp32 runs under autocast, and lora has adapters of rank 16",
    )  # fmt: skip
    parser.add_argument("--trainer", action="store_true", help="time the steps of Trainer")
    options, device = parser.parse_args(), init_ranks()
    notes: list[str] = []
    has_torchao = is_installed("torchao", notes)
    variants = [name for name in options.variant if has_torchao or "torchao" not in name]
    for name in options.model:
        job = JOBS[name]
        print(f"{name}, {job.batch} x {job.sequence} tokens")
        ids = torch.randint(1, job.settings["vocab_size"], (job.batch, job.sequence), device=device)
        torch.compiler.reset()  # Each model would count towards its limit of recompilations.
        models = build(job, variants, device, options.weights)
        if options.trainer:
            for variant, model in models.items():
                print(f"  {variant:<17}{time_trainer(model, ids, options.rounds):7.2f} ms")
        else:
            compare({key: training_step(each, ids) for key, each in models.items()}, options.rounds)
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
