"""The differentiable collectives that no GEMM hides. They run on the mesh's process group."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard


def chunk_sizes(size: int, world: int) -> list[int]:
    """Each rank's share under ``Shard``. The last ones may be short, or empty."""
    chunk = -(-size // world)
    return [max(0, min(chunk, size - rank * chunk)) for rank in range(world)]


def first_index(size: int, mesh: DeviceMesh) -> int:
    """Where this rank's share starts under ``Shard``."""
    return sum(chunk_sizes(size, mesh.size())[: mesh.get_local_rank()])


def as_shard(local: torch.Tensor, mesh: DeviceMesh, dim: int, size: int) -> DTensor:
    """The DTensor that has ``size`` entries along ``dim``, of which these are this rank's."""
    shape = [*local.shape[:dim], size, *local.shape[dim + 1 :]]
    strides = [1]
    for extent in shape[:0:-1]:
        strides.insert(0, strides[0] * extent)
    return DTensor.from_local(
        local.contiguous(), mesh, [Shard(dim)], shape=torch.Size(shape), stride=tuple(strides)
    )


def whole(value: Any) -> Any:
    """Joins a DTensor's shards into a tensor that may be changed in place. Passes all else on."""
    if not isinstance(value, DTensor):
        return value
    joined = value.full_tensor().contiguous()
    return _apply(_Writable, joined) if joined.requires_grad else joined


def _apply(function: Any, *arguments: object) -> torch.Tensor:
    return cast(torch.Tensor, function.apply(*arguments))


def _summed(tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return _as_output(total)


def _as_output(filled: torch.Tensor) -> torch.Tensor:
    """Compiled by torch 2.11, a Function's output gets no gradient if it was written in place."""
    return filled.clone() if torch.compiler.is_compiling() else filled


class _Writable(torch.autograd.Function):
    """The same memory as a new tensor. Autograd forbids writing to what ``full_tensor`` returns."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        return _as_output(tensor.detach())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad


class _SumValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        return _summed(tensor, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _summed(grad, ctx.group), None


def sum_values(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """The sum of the ranks' tensors, which all ranks then use alike."""
    if mesh.size() == 1:
        return tensor
    return _apply(_SumValues, tensor, mesh.get_group())


def sum_gradients(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """For a tensor that all ranks hold, and of whose uses each computes a share."""
    if mesh.size() == 1 or not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return _apply(_SumGradients, tensor, mesh.get_group())


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> torch.Tensor:
        ctx.route = received, sent, group
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _all_to_all(grad, *ctx.route), None, None, None


def _all_to_all(
    rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> torch.Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
    return _as_output(result)


class _Run(NamedTuple):
    """Adjacent features that one rank owns."""

    owner: int
    #: Counted from the owner's first feature.
    start: int
    length: int


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Takes features from the ranks that own them under ``Shard`` to the ranks that need them.

    Several ranks may need one feature. Its owner then gets the sum of their gradients.
    """

    #: What this rank sends, by destination; and how many features go to and come from each rank.
    pieces: tuple[_Run, ...]
    sent: tuple[int, ...]
    received: tuple[int, ...]
    #: The lengths of the runs as they arrive, and their indices in the order that is needed.
    arriving: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def plan(cls, needs: Sequence[Sequence[range]], features: int, rank: int) -> Exchange:
        """``needs`` lists each rank's features, in the order in which it needs them."""
        world = len(needs)
        runs = [_runs(ranges, features // world) for ranges in needs]
        arrivals = sorted(range(len(runs[rank])), key=lambda index: runs[rank][index].owner)
        return cls(
            pieces=tuple(run for run in itertools.chain(*runs) if run.owner == rank),
            sent=tuple(_length(each, rank) for each in runs),
            received=tuple(_length(runs[rank], owner) for owner in range(world)),
            arriving=tuple(runs[rank][index].length for index in arrivals),
            order=tuple(map(arrivals.index, range(len(arrivals)))),
        )

    def __call__(self, own: torch.Tensor, dim: int, mesh: DeviceMesh) -> torch.Tensor:
        rows = own.movedim(dim, 0)
        outgoing = torch.cat([rows.narrow(0, run.start, run.length) for run in self.pieces])
        incoming = _apply(_AllToAll, outgoing, [*self.sent], [*self.received], mesh.get_group())
        runs = incoming.movedim(0, dim).split([*self.arriving], dim)
        return torch.cat([runs[index] for index in self.order], dim).contiguous()


def _runs(ranges: Sequence[range], share: int) -> list[_Run]:
    runs = []
    for span in ranges:
        for owner in range(span.start // share, -(-span.stop // share)):
            start, stop = max(span.start, owner * share), min(span.stop, (owner + 1) * share)
            runs.append(_Run(owner, start - owner * share, stop - start))
    return runs


def _length(runs: Sequence[_Run], owner: int) -> int:
    return sum(run.length for run in runs if run.owner == owner)
