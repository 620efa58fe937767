"""What a planner knows about the ranks, and the choices that a call leaves open."""

from __future__ import annotations

from typing import Literal, NamedTuple

from .timings import Timings

MAX_RANKS = 32

#: How bytes travel. "direct": into memory that the reader computes on. "staged": into host
#: memory, from which the reader copies them. "collective": by torch.distributed.
Route = Literal["direct", "staged", "collective"]


class Topology(NamedTuple):
    rank: int = 0
    world: int = 1
    route: Route = "direct"
    #: Whether this library's Hopper kernels are there. CPU ranks emulate them.
    hopper: bool = True
    #: The link's speed in GB/s.
    link_rate: float = 370.0
    #: Whether the streams of any rank share one hardware queue.
    one_queue: bool = False
    #: The fewest that any rank has.
    num_sms: int = 132
    #: Whether a copy or signal may fail to start beside a kernel on all SMs: because it is a kernel
    #: itself, as within one GPU, or because launches block.
    sends_need_sms: bool = False
    #: Whether the ranks have mailboxes, through which small collectives are one kernel. Only
    #: the direct route has any.
    stores: bool = True
    #: None where strategies are not timed.
    timings: Timings | None = None
    #: Whether cuBLASLt has row and block scales. CPU ranks emulate those too.
    cublas_scales: bool = True

    @property
    def polls(self) -> bool:
        """Whether a small kernel, and not a stream, may wait for gathered shards."""
        return self.route == "direct"

    def receiver(self, distance: int) -> int:
        """Whom this rank sends to at a step. Each step is a permutation of the ranks."""
        return (self.rank - distance) % self.world

    def sender(self, distance: int) -> int:
        """Whose data arrive at a step."""
        return (self.rank + distance) % self.world


class Options(NamedTuple):
    #: "auto", or the ``method`` of a kind of strategy.
    method: str = "auto"
    fast_accum: bool = False
    #: Whether partial sums travel as E4M3.
    fp8_wire: bool = False
