"""Times a training step of a Megatron-Core GPT on one GPU, beside TransformerEngine's layer spec.

    torchrun --nproc-per-node 1 -m benchmarks.megatron_speed

The models are random, and have four layers of a real model's widths. Weight gradients are added to
FP32 main gradients, as in Megatron's training loop.
"""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import fp8overlap as fo
from fp8overlap.integrations.megatron import get_gpt_layer_spec
from fp8overlap.testing import init_ranks

from .availability import is_installed
from .steps import Step, compare


class Job(NamedTuple):
    batch: int
    sequence: int
    hidden: int
    ffn: int
    heads: int


JOBS = {"llama3-8b": Job(2, 4096, 4096, 14336, 32), "llama3-1b": Job(4, 1024, 2048, 8192, 32)}
_VOCABULARY = 16032
#: TransformerEngine's variants and their settings. The others are this library's scalings.
RIVALS: dict[str, dict[str, str]] = {
    "te_bf16": {},
    "te_tensor": {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    "te_delayed": {"fp8": "hybrid", "fp8_recipe": "delayed"},
}


def build(job: Job, variant: str) -> Step:
    fusions = {"apply_rope_fusion": True, "bias_activation_fusion": True}
    config = TransformerConfig(
        num_layers=4, hidden_size=job.hidden, ffn_hidden_size=job.ffn,
        num_attention_heads=job.heads, num_query_groups=8, normalization="RMSNorm",
        gated_linear_unit=True, activation_func=torch.nn.functional.silu, add_bias_linear=False,
        bf16=True, params_dtype=torch.bfloat16, hidden_dropout=0.0, attention_dropout=0.0,
        bias_dropout_fusion=True, cross_entropy_loss_fusion=True,
        **(RIVALS[variant] | fusions if variant in RIVALS else {}),
    )  # fmt: skip
    if variant in RIVALS:
        spec = get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    else:
        spec = get_gpt_layer_spec(config, recipe=fo.Recipe(variant))
    gpt = GPTModel(config, spec, _VOCABULARY, job.sequence, position_embedding_type="rope").cuda()
    for each in gpt.decoder.modules() if variant in RIVALS else ():
        # Without apex, Megatron's output layer refuses this as an option of the whole model.
        if hasattr(each, "fuse_wgrad_accumulation"):
            each.fuse_wgrad_accumulation = True
    ddp_config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    model: Any = DistributedDataParallel(config, ddp_config, Float16Module(config, gpt))
    ids = torch.randint(
        _VOCABULARY, (job.batch, job.sequence), device=gpt.output_layer.weight.device
    )

    def run() -> None:
        # TransformerEngine would otherwise keep its FP8 weights, which an optimiser's step ends.
        model.module.set_is_first_microbatch()
        model(ids, None, None, labels=ids).mean().backward()

    return Step(model, run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    init_ranks()
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    notes: list[str] = []
    variants = [*(RIVALS if is_installed("transformer_engine", notes) else ()), "tensor", "delayed"]
    for name, job in JOBS.items():
        print(f"{name}, {job.batch} x {job.sequence} tokens")
        torch.compiler.reset()  # Or Megatron would compile slower kernels, for any shape.
        compare({variant: build(job, variant) for variant in variants}, options.rounds)
    print(*notes, sep="\n")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
