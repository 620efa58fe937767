"""What the suites on real ranks share: notes on sharing a GPU, and the slowest rank's time."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..._buffer.connect import describe_rank
from ..._buffer.transport import take_turns
from ..._buffer.user_buffer import UserBuffer
from . import timing
from .cases import Row

T = TypeVar("T")

SHARED_GPU_NOTE = "The ranks share a GPU and take turns on it: these timings mean nothing."
MPS_NOTE = (
    "The ranks run side by side on one GPU, under MPS. These timings compare the libraries' "
    "kernels, launches and waits. They say nothing of NVLink or of overlap: the link is the GPU's "
    "own memory, and copies run on SMs. NCCL would go through TCP here, so it is not timed."
)


def of_all_ranks(mine: T) -> list[T]:
    everyone = [mine] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    return everyone


def note_sharing(notes: list[str]) -> bool:
    """Says what it means if ranks share a GPU. Returns whether they do so under MPS."""
    device = torch.device("cuda", torch.cuda.current_device())
    records = of_all_ranks(describe_rank(device, "auto", 0))
    if len({record["gpu"] for record in records}) == len(records):
        return False
    notes.append(SHARED_GPU_NOTE if take_turns(records) else MPS_NOTE)
    return not take_turns(records)


def race(
    suite: str,
    shape: Sequence[int],
    buffer: UserBuffer,
    variants: Mapping[str, timing.Variant],
    rounds: int,
    **options: Any,
) -> list[Row]:
    """``options`` are those of ``timing.race``."""
    meet = functools.partial(dist.all_reduce, torch.zeros(1))
    timings = timing.race(variants, rounds, before=meet, **options)
    rows = timing.rows(suite, shape, f"{buffer.world_size} ranks, {buffer.transport}", timings)
    slowest = torch.tensor([row["us"] for row in rows], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    for row, us in zip(rows, slowest.tolist(), strict=True):
        row["us"] = us
    return rows
