"""PyTorch's own FP8 training and overlap: torchao, async-TP and the symmetric-memory kernels."""

from __future__ import annotations

import copy
import functools
import importlib
import os
from types import ModuleType

import torch
import torch.distributed as dist
from torch import nn

import fp8overlap as fo
from fp8overlap._cli.bench.rivals import Call

from .availability import if_it_runs


def with_torchao(plain: nn.Module) -> nn.Module:
    """A compiled copy, whose linear layers are torchao's with tensor scales."""
    module = copy.deepcopy(plain)
    importlib.import_module("torchao.float8").convert_to_float8_training(module)
    module.compile(dynamic=False, fullgraph=True)
    return module


def _symmetric_memory() -> ModuleType:
    """Importing it registers the operators in ``torch.ops.symm_mem``."""
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")  # For a shared GPU.
    return importlib.import_module("torch.distributed._symmetric_memory")


def _group_name() -> str:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.group_name


def async_tp(
    gathers: bool, x: fo.QuantizedTensor, weight: fo.QuantizedTensor, notes: list[str]
) -> dict[str, Call]:
    def gather() -> torch.Tensor:
        result: torch.Tensor = torch.ops.symm_mem.fused_all_gather_scaled_matmul(
            x.data, [weight.data.t()], x.scale, [weight.scale], 0, _group_name(),
            [None], [None], [torch.bfloat16], [True],
        )[1][0]  # fmt: skip
        return result

    def scatter() -> torch.Tensor:
        result: torch.Tensor = torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter(
            x.data, weight.data.t(), x.scale, weight.scale, "sum", 0, 0, _group_name(),
            [len(x.data), len(weight.data)], None, None, torch.bfloat16, True,
        )  # fmt: skip
        return result

    def make() -> dict[str, Call]:
        _symmetric_memory()
        call = gather if gathers else scatter
        call()
        return {"async_tp": call}

    return if_it_runs("PyTorch's async-TP", make, notes)


def all_reduces(
    x: fo.QuantizedTensor, weight: fo.QuantizedTensor, notes: list[str]
) -> dict[str, Call]:
    """``gemm`` into symmetric memory, followed by the one-shot or the two-shot all-reduce."""

    def call(operator: str, partial: torch.Tensor) -> torch.Tensor:
        fo.gemm(x, weight, out=partial, fast_accum=True)
        total: torch.Tensor = getattr(torch.ops.symm_mem, operator)(partial, "sum", _group_name())
        return total

    def make() -> dict[str, Call]:
        module, shape = _symmetric_memory(), (len(x.data), len(weight.data))
        partial = module.empty(*shape, dtype=torch.bfloat16, device=x.data.device)
        module.rendezvous(partial, _group_name())
        variants: dict[str, Call] = {
            "symm_mem_one_shot": functools.partial(call, "one_shot_all_reduce", partial),
            "symm_mem_two_shot": functools.partial(call, "two_shot_all_reduce_", partial),
        }
        for variant in variants.values():
            variant()
        return variants

    return if_it_runs("PyTorch's symm_mem", make, notes)
