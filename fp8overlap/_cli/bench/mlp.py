"""The ``mlp`` suite: RMSNorm and a SwiGLU MLP, forward and backward, in eager mode.

A shape is the tokens of all ranks, the hidden size, and one rank's share of the FFN size.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..._buffer.user_buffer import UserBuffer
from ..._ops.gemm import gemm
from ..._ops.quantized import quantize
from . import mlp_variants, timing, world
from .cases import FP8_TOLERANCE, GRADIENT_TOLERANCE, Job, Row, Selection, Shape, normal, verify
from .mlp_variants import Plain
from .rivals import Race
from .simulated import WORLD, simulated_buffer

#: The slowest host takes about 3 ms to queue a step.
_HEAD_START_MS, _CALLS = 20, 3
_SCALINGS = ("tensor", "delayed", "block")

_MODEL_NOTE = (
    'On link "model" the mlp suite is one rank of eight, and NVLink is modelled at 370 GB/s, not '
    "measured. `separate` is this library's layers with torch's norm and activation; unlike "
    "`fused` it does not sum the norm's gradient over the ranks."
)


def jobs(selection: Selection, notes: list[str]) -> list[Job]:
    if dist.is_initialized() and dist.get_world_size() > 1:
        under_mps = world.note_sharing(notes)
        shapes = selection.shapes("mlp", dist.get_world_size())
        return [functools.partial(_on_ranks, s, selection, under_mps, notes) for s in shapes]
    result: list[Job] = []
    if "none" in selection.links:
        result += [functools.partial(_alone, s, selection, notes) for s in selection.shapes("mlp")]
    if "model" in selection.links:
        notes.append(_MODEL_NOTE)
        result += [
            functools.partial(_modelled, s, selection) for s in selection.shapes("mlp", WORLD)
        ]
    if not result:
        notes.append('The mlp suite has only the links "none" and "model".')
    return result


class _Steps:
    """One training step of each module, on one input."""

    def __init__(self, modules: Mapping[str, nn.Module], tokens: int, hidden: int) -> None:
        # Some rivals need a batch dimension.
        self.x = normal(tokens, hidden)[:, None].requires_grad_()
        self.grad = normal(tokens, hidden)[:, None]
        self.variants: dict[str, Any] = {name: self.of(each) for name, each in modules.items()}
        self._modules = modules

    def of(self, module: nn.Module) -> Callable[[], tuple[torch.Tensor, torch.Tensor]]:
        """The step returns the output and the input's gradient."""
        inputs = [self.x, *(each for each in module.parameters() if each.numel())]

        def step() -> tuple[torch.Tensor, torch.Tensor]:
            out = module(self.x)
            return out.detach(), torch.autograd.grad(out, inputs, self.grad)[0]

        return step

    def verify(self, reference: nn.Module) -> None:
        out, dx = (each.float() for each in self.of(reference)())
        for name, step in self.variants.items():
            step()  # A rival's delayed scaling may have no scales before its first step.
            results = step()
            verify(f"the output of the MLP {name}", results[0], out, FP8_TOLERANCE)
            verify(f"the gradient of the MLP {name}", results[1], dx, GRADIENT_TOLERANCE)

    def add_saved_bytes(self, rows: list[Row]) -> list[Row]:
        """What a forward pass leaves allocated, beside its output."""
        for row in (row for row in rows if row["variant"] in self._modules):
            before = torch.cuda.memory_allocated()
            out = self._modules[row["variant"]](self.x)
            row["saved_bytes"] = torch.cuda.memory_allocated() - before - out.nbytes
            torch.autograd.grad(out, self.x, self.grad)
            del out
        return rows


def _six_gemms(shape: Shape) -> timing.Variant:
    """Those of the default recipe, with its types and its accumulation."""
    tokens, hidden, ffn = shape
    calls = []
    for n, k in ((2 * ffn, hidden), (hidden, ffn)):
        for index, (m, n_, k_) in enumerate([(tokens, n, k), (tokens, k, n), (n, k, tokens)]):
            k_, dtype = k_ + -k_ % 16, torch.float8_e5m2 if index else torch.float8_e4m3fn
            operands = quantize(normal(m, k_), dtype=dtype), quantize(normal(n_, k_))
            calls.append(functools.partial(gemm, *operands))

    def run() -> None:
        for call in calls:
            call()

    return run


def _race(variants: Mapping[str, timing.Variant], rounds: int) -> dict[str, timing.Timing]:
    return timing.race(variants, rounds, head_start_ms=_HEAD_START_MS, calls=_CALLS)


def _alone(shape: Shape, selection: Selection, notes: list[str]) -> list[Row]:
    plain = Plain(*shape[1:])
    torch.compiler.reset()  # Each shape would count towards its limit of recompilations.
    compiled = copy.deepcopy(plain)
    compiled.compile(dynamic=False, fullgraph=True)
    modules: dict[str, nn.Module] = {"bf16": compiled, **selection.rivals.mlps(plain, notes)}
    modules |= {name: mlp_variants.fused(plain, name) for name in _SCALINGS}
    steps = _Steps(modules, *shape[:2])
    steps.verify(plain)
    timings = _race(steps.variants, selection.rounds)
    return steps.add_saved_bytes(timing.rows("mlp", shape, "none", timings))


def _modelled(shape: Shape, selection: Selection) -> list[Row]:
    """The peers' data are not those of any real block, so the results cannot be verified here."""
    tokens, hidden, _ = shape
    # Backward holds two FP8 gathers and a 16-bit reduce-scatter.
    capacity = (4 * tokens + 16 * WORLD) * hidden + 16 * tokens + (1 << 20)
    buffer, transport = simulated_buffer("model", capacity, selection.copy_signals)
    transport.fill_with_numbers()
    plain, shard_bytes = Plain(*shape[1:]), tokens // WORLD * hidden
    with buffer:
        modules = {
            "separate": mlp_variants.Separate(plain, "tensor", buffer),
            "fused": mlp_variants.fused(plain, "tensor", buffer),
        }
        steps = _Steps(modules, tokens // WORLD, hidden)
        link = transport.link_alone(*(shard_bytes * size for size in (1, 2, 1, 1, 2)))
        variants = {"gemm": _six_gemms(shape), "link": link, **steps.variants}
        timings = _race(variants, selection.rounds)
        # The link counts with its fastest reading.
        timings["link"] = timings["link"]._replace(readings_us=[min(timings["link"].readings_us)])
        return steps.add_saved_bytes(timing.rows("mlp", shape, "model", timings))


def _on_ranks(shape: Shape, selection: Selection, under_mps: bool, notes: list[str]) -> list[Row]:
    tokens, hidden, ffn = shape
    torch.manual_seed(dist.get_rank())
    plain = Plain(hidden, ffn)
    with UserBuffer() as buffer, contextlib.ExitStack() as stack:
        modules = {
            "separate": mlp_variants.Separate(plain, "tensor", buffer),
            "fused": mlp_variants.fused(plain, "tensor", buffer),
            "delayed": mlp_variants.fused(plain, "delayed", buffer),
        }
        race = Race(buffer, stack, under_mps)
        modules |= selection.rivals.mlps_on_ranks(plain, tokens, race, notes)
        steps = _Steps(modules, tokens // buffer.world_size, hidden)
        steps.verify(mlp_variants.Separate(plain, None, buffer))
        selection.rivals.before_timing_mlps(list(modules), race, notes)
        variants = {"gemm": _six_gemms(shape), **steps.variants}
        options = {"head_start_ms": _HEAD_START_MS, "calls": _CALLS}
        return world.race("mlp", shape, buffer, variants, selection.rounds, **options)
