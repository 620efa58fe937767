"""Trains torchtitan's Llama 3 with the FP8 styles, beside the stock model in bf16.

    pip install ".[torchtitan]"
    torchrun --nproc-per-node 4 examples/torchtitan_llama.py

It combines tensor and sequence parallelism, FSDP2, activation checkpointing and fullgraph
compilation. It runs on GPUs, which the ranks may share, or on the CPU, and fails unless the losses
agree within 2%.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3 import llama3_configs

import fp8overlap as fo
from fp8overlap.integrations.dtensor import ColwiseParallel, RowwiseParallel
from fp8overlap.testing import init_ranks

TOLERANCE = 0.02


def build(options: argparse.Namespace, device: torch.device) -> Any:
    config = llama3_configs[options.flavor]("flex")
    config.layers = config.layers[: options.layers]
    for layer in config.layers:  # FlexAttention has no backward pass on the CPU.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    torch.manual_seed(0)
    model = config.build()
    with torch.no_grad():
        model.init_states()
    return model.to(device)


def shard_tensors(model: Any, mesh: DeviceMesh, recipe: fo.Recipe) -> None:
    """Each rank holds its share of the sequence. The norms return DTensors, of the whole shape."""

    plan = {
        "attention_norm": tp.SequenceParallel(),
        "attention.qkv_linear.wqkv": ColwiseParallel(recipe=recipe),
        "attention.wo": RowwiseParallel(recipe=recipe, output_layouts=Shard(1)),
        "ffn_norm": tp.SequenceParallel(),
        "feed_forward": ColwiseParallel("w1", "w3", recipe=recipe),
        "feed_forward.w2": RowwiseParallel(recipe=recipe, output_layouts=Shard(1)),
    }
    for block in model.layers.values():
        tp.parallelize_module(block, mesh, plan)
    # torchtitan's embedding computes on its local rows, which PyTorch's style does not expect.
    model.tok_embeddings = torch.nn.Embedding.from_pretrained(model.tok_embeddings.weight, False)
    ends = {
        "tok_embeddings": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": tp.SequenceParallel(),
        "lm_head": tp.ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    tp.parallelize_module(model, mesh, ends)


def _policy(_: object, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_attention = torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE


def save_only_attention() -> Any:
    """torch 2.13 cannot compile the recomputation of a seeded operator beside DTensors."""
    return create_selective_checkpoint_contexts(_policy)


def shard_parameters(model: Any, mesh: DeviceMesh) -> None:
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)


def batches(options: argparse.Namespace, mesh: DeviceMesh) -> Iterator[torch.Tensor]:
    """Bytes of Python's language reference. The ranks of a tensor-parallel group get the same."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    windows = text.unfold(0, options.sequence + 1, 1)
    generator = torch.Generator().manual_seed(mesh.get_local_rank())
    for _ in range(options.steps):
        starts = torch.randint(len(windows), (options.batch,), generator=generator)
        yield windows[starts].to(mesh.device_type)


def train(model: Any, options: argparse.Namespace, mesh: DeviceMesh) -> torch.Tensor:
    """Each step's loss, averaged over the data-parallel ranks."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), options.learning_rate), []
    for batch in batches(options, mesh):
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    total = torch.stack(losses)
    dist.all_reduce(total, group=mesh.get_group())
    return total.cpu() / mesh.size()


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--flavor", default="debugmodel", choices=list(llama3_configs))
    add("--layers", type=int, help="keep only the first so many")
    add("--tp", type=int, default=2, help="tensor-parallel ranks; the rest is FSDP")
    add("--scaling", default="tensor", choices=["tensor", "delayed", "row", "block"])
    add("--backend", default="inductor", help="torch.compile's")
    add("--steps", type=int, default=30)
    add("--batch", type=int, default=4, help="sequences for each tensor-parallel group")
    add("--sequence", type=int, default=64)
    add("--learning-rate", type=float, default=8e-4)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options, device = parse(argv), init_ranks()
    shape = dist.get_world_size() // options.tp, options.tp
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))
    stock = build(options, device)
    model = copy.deepcopy(stock)
    shard_tensors(model, mesh["tp"], fo.Recipe(options.scaling))
    for name, block in model.layers.items():
        model.layers[name] = checkpoint_wrapper(block, context_fn=save_only_attention)
        model.layers[name].compile(backend=options.backend, fullgraph=True)
    for each in (model, stock):
        shard_parameters(each, mesh["dp"])
    ours, theirs = (train(each, options, mesh["dp"]) for each in (model, stock))
    worst = (ours / theirs - 1).abs().max().item()
    if dist.get_rank() == 0:
        for step, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
            print(f"step {step}: loss {mine:.3f}, stock {other:.3f}")
        print(f"largest difference: {worst:.2%}")
    if not worst <= TOLERANCE:
        raise SystemExit(f"The losses differ by {worst:.2%}, which is more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
