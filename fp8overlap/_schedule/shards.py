"""How the tokens of a call are divided among the ranks."""

from __future__ import annotations

from typing import NamedTuple

from .memory import Segments, View, ceil_div


class Shards(NamedTuple):
    """Each rank's number of rows, which may differ and may be zero.

    A matrix of all ranks' rows has one of two orders. In *shard order*, which collectives work in,
    the shards follow one another. In *sequence order*, which the caller sees, each of several
    ``sequences`` holds a segment of every shard, as in a tensor of [batch, sequence, features].
    """

    rows: tuple[int, ...]
    sequences: int = 1

    @classmethod
    def cut(cls, total: int, world: int) -> Shards:
        """Equal shards, as far as the rows go: the last ranks may get fewer."""
        size = ceil_div(total, world)
        return cls(tuple(max(0, min(size, total - rank * size)) for rank in range(world)))

    @property
    def total(self) -> int:
        return sum(self.rows)

    @property
    def interleaves(self) -> bool:
        """Whether the two orders differ."""
        return self.sequences > 1 and max(self.rows) < self.total

    def span(self, first: int, count: int = 1) -> tuple[int, int]:
        """The first row and the number of rows of consecutive ranks, in shard order."""
        return sum(self.rows[:first]), sum(self.rows[first : first + count])

    def in_sequence_order(self, whole: View, rank: int) -> Segments:
        """A rank's rows of a matrix in sequence order."""
        start, rows = self.span(rank)
        if not self.interleaves:
            return Segments(whole.take_rows(start, rows))
        count = self.sequences
        return Segments(whole.take_rows(start // count, rows // count), count, self.total // count)
