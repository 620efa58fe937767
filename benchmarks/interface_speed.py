"""Times a norm and a SwiGLU MLP through the class, the function and the DTensor styles.

    torchrun --nproc-per-node 1 -m benchmarks.interface_speed

The rivals are compiled bf16 and, if it is installed, compiled torchao.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

import fp8overlap as fo
from fp8overlap._cli.bench.mlp_variants import Plain, fused
from fp8overlap.integrations.dtensor import ColwiseParallel, RowwiseParallel
from fp8overlap.testing import init_ranks

from .availability import is_installed
from .pytorch import with_torchao
from .steps import Step, compare

#: Tokens, hidden size and FFN size. torchao needs multiples of 16.
SHAPES = ((1600, 1536, 4096), (6000, 3584, 9472), (20000, 6144, 16384))


class _Mlp(nn.Module):
    """As users write it for the styles."""

    def __init__(self, plain: Plain) -> None:
        super().__init__()
        self.gate = nn.Linear(plain.hidden, plain.ffn, bias=False, **plain.place)
        self.up, self.down = copy.deepcopy(self.gate), copy.deepcopy(plain.down)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.down(nn.functional.silu(self.gate(x)) * self.up(x))
        return out


def build(shape: tuple[int, int, int], device: torch.device, notes: list[str]) -> dict[str, Step]:
    plain = Plain(*shape[1:], device.type)
    x, grad = (torch.randn(1, *shape[:2], **plain.place) for _ in range(2))

    def step(model: nn.Module, forward: Callable[[torch.Tensor], torch.Tensor]) -> Step:
        return Step(model, lambda: forward(x.detach().requires_grad_()).backward(grad))

    def function(x: torch.Tensor) -> torch.Tensor:
        return fo.mlp(x, plain.up.weight, plain.down.weight, packed=True, norm=plain.norm)

    styled = nn.Sequential(copy.deepcopy(plain.norm), _Mlp(plain))
    plan: dict[str, ParallelStyle] = {
        "1": ColwiseParallel("gate", "up"),
        "1.down": RowwiseParallel(),
    }
    parallelize_module(styled, init_device_mesh(device.type, (1,)), plan)
    models: dict[str, nn.Module] = {"bf16_compiled": copy.deepcopy(plain)}
    models["bf16_compiled"].compile(dynamic=False, fullgraph=True)
    if is_installed("torchao", notes):
        models["torchao_compiled"] = with_torchao(plain)
    models |= {"class": fused(plain, "tensor"), "styles": styled}
    steps = {name: step(model, model) for name, model in models.items()}
    return steps | {"function": step(plain, function)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    options, device = parser.parse_args(), init_ranks()
    notes: list[str] = []
    for shape in SHAPES:
        print(" x ".join(map(str, shape)))
        compare(build(shape, device, notes), options.rounds)
    print(*dict.fromkeys(notes), sep="\n")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
