"""The ranks of this run, whichever launcher started them."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ...testing import init_ranks

T = TypeVar("T")

_MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class CannotStartError(Exception):
    """The machine lacks the device or the launcher's package that was asked for."""


@dataclasses.dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    world: int = 1
    #: The mpi4py communicator under mpirun. As a buffer's group, None is torch's world.
    communicator: Any = None

    @property
    def description(self) -> str:
        place = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        launcher = ", under MPI" if self.communicator is not None else ""
        return f"{self.world} rank{'s' * (self.world > 1)} on {place}{launcher}"

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It travels outside the code that is being checked."""
        if self.communicator is not None:
            return list(self.communicator.allgather(value))
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)
        return values


def _mpi_world() -> Any:
    try:
        return importlib.import_module("mpi4py.MPI").COMM_WORLD
    except ImportError as error:
        raise CannotStartError(
            f"under mpirun it needs mpi4py, which does not import ({error}). "
            "Run `pip install mpi4py`, or use torchrun."
        ) from error


@contextlib.contextmanager
def join(device_type: str | None) -> Iterator[Ranks]:
    was_initialized = dist.is_initialized()
    try:
        device = init_ranks(device_type, backend="gloo")
    except RuntimeError as error:
        raise CannotStartError(str(error)) from error
    if dist.is_initialized():
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
        if not was_initialized:
            dist.destroy_process_group()
    elif any(name in os.environ for name in _MPI_VARIABLES):
        world = _mpi_world()
        yield Ranks(device, world.Get_rank(), world.Get_size(), world)
    else:
        yield Ranks(device)
