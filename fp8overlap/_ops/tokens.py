"""Which dimension of a tensor holds the tokens, and how many of them each rank has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._schedule.shards import Shards
from .._schedule.topology import Topology
from .operators import Sizes


def check_dim(name: str, dim: object) -> None:
    if not isinstance(dim, int):
        raise ValueError(f"{name}: {_dim_argument(name)} is {dim!r}; it must be an integer.")


def as_counts(name: str, counts: object) -> Sizes:
    if not isinstance(counts, list | tuple) or not all(
        isinstance(each, int | torch.SymInt) and not isinstance(each, bool) for each in counts
    ):
        raise TypeError(
            f"{name}: token_counts is {counts!r}; it must be a list of Python integers, one for "
            "each rank. Call tolist() on a tensor or an array."
        )
    return tuple(counts)


class Tokens(NamedTuple):
    """How a tensor of [..., features] is sharded."""

    rank: int
    world: int
    dim: int
    #: Each rank's size along ``dim``; None for equal shards.
    counts: Sizes | None

    def check_place(self, name: str, here: Topology) -> None:
        """torch gives a destroyed group's name to a new one, which may have other ranks."""
        if (here.rank, here.world) != (self.rank, self.world):
            raise RuntimeError(
                f"{name}: the layer was built as rank {self.rank} of {self.world}, but its group "
                f"has been replaced, and this is rank {here.rank} of {here.world}. Build it "
                "again, and load a distributed checkpoint."
            )

    def axis(self, name: str, shape: Sequence[int]) -> int:
        """``dim`` counted from the front."""
        if not -len(shape) <= self.dim < len(shape) - 1 or self.dim == -1:
            argument = _dim_argument(name)
            raise ValueError(
                f"{name}: {argument} is {self.dim!r} and x has shape {list(shape)}; {argument} "
                "must name one of x's dimensions other than the last, which holds the features."
            )
        return self.dim % len(shape)

    def gathered(self, name: str, shape: Sequence[int]) -> Sizes:
        """The shape of all ranks' tokens, from that of this rank's."""
        axis, counts = self.axis(name, shape), self._checked_counts(name)
        if counts and counts[self.rank] != shape[axis]:
            raise ValueError(
                f"{name}: token_counts is {list(counts)}, which gives rank {self.rank} "
                f"{counts[self.rank]} tokens, but its x of shape {list(shape)} has {shape[axis]} "
                f"in dimension {axis}. List each rank's size along that dimension, in rank order."
            )
        return _resized(shape, axis, sum(counts) if counts else shape[axis] * self.world)

    def scattered(self, name: str, shape: Sequence[int]) -> Sizes:
        """The shape of this rank's tokens, from that of all ranks'."""
        axis, counts = self.axis(name, shape), self._checked_counts(name)
        if counts and sum(counts) != shape[axis]:
            raise ValueError(
                f"{name}: token_counts is {list(counts)}, {sum(counts)} tokens in all, but x of "
                f"shape {list(shape)} has {shape[axis]} in dimension {axis}. Here x holds all "
                "ranks' tokens, so the counts must add up to that."
            )
        if not counts and shape[axis] % self.world:
            raise ValueError(
                f"{name}: dimension {axis} of x has size {shape[axis]}; it must be a multiple of "
                f"the {self.world} ranks. Pass token_counts for shards of unequal size, or sum on "
                "every rank: gemm_all_reduce, or sequence_parallel=False."
            )
        return _resized(shape, axis, counts[self.rank] if counts else shape[axis] // self.world)

    def _checked_counts(self, name: str) -> Sizes | None:
        counts = self.counts
        if counts is not None and (len(counts) != self.world or any(n < 0 for n in counts)):
            raise ValueError(
                f"{name}: token_counts is {list(counts)}; it must have one count of 0 or more for "
                f"each of the group's {self.world} ranks."
            )
        return counts

    def shards(self, whole: Sequence[int]) -> Shards:
        """The rows of each rank, from the checked shape of all ranks' tokens."""
        axis = self.dim % len(whole)
        counts = self.counts or (whole[axis] // self.world,) * self.world
        sequences, inner = math.prod(whole[:axis]), math.prod(whole[axis + 1 : -1])
        return Shards(tuple(sequences * count * inner for count in counts), sequences)

    def describe(self, shape: Sequence[int]) -> str:
        """A checked shape, in words that are the same on all ranks."""
        if not self.counts or len(set(self.counts)) == 1:
            return str(list(shape))
        sizes = [*map(str, shape)]
        sizes[self.dim] = f"token_counts={list(self.counts)}"
        return f"[{', '.join(sizes)}]"


def _dim_argument(name: str) -> str:
    return "dim" if "gemm" in name else "sequence_dim"


def _resized(shape: Sequence[int], axis: int, size: int) -> Sizes:
    return (*shape[:axis], size, *shape[axis + 1 :])
