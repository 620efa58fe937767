"""The steps that a schedule is made of, and the protocol that they follow.

Every call on a buffer has the same frame::

    Begin        wait until every peer has acknowledged the previous call; take those
                 acknowledgements; write the call's signature and small data to every peer
    Push, Signal owners copy data into a peer's heap, then raise a flag there
    Wait, Poll   readers wait for the flag, on a stream or inside a kernel
    Finish       compare signatures; lower the flags; acknowledge to every peer

Flags are one-slot semaphores, so no step holds a value that changes from call to call and a
captured call replays correctly. Every call raises at least one flag between each pair of ranks,
so no rank gets more than one call ahead. Steps are listed in queue order, and a schedule must
finish if each rank runs them one at a time. checker.py proves these rules.

The executors read the fields by name (csrc/bindings/steps.cpp, _executor/cpu.py).
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from .memory import Operand, View

#: Streams. MAIN is the caller's; the others belong to the buffer. GEMMs run on LANES.
MAIN, SEND, PULL = 0, 1, 2
LANES = (MAIN, 3, 4)


class Place(IntEnum):
    """Where a flag lives, which follows from who waits for it."""

    #: Raised by a peer, polled by a kernel: in the reader's GPU memory if the transport has any.
    POLLED = 0
    #: Raised by a peer, awaited by a stream: in shared host memory. A stream wait has no timeout,
    #: and there the watchdog can release it with a plain store, whatever the driver is doing.
    STREAMED = 1
    #: Raised by this rank's own work, which always gets there. Lowered by the next Begin.
    LOCAL = 2


class Flag(NamedTuple):
    """One flag of its reader. ``index`` is the sending rank, or for a LOCAL flag the shard."""

    place: Place
    channel: int
    index: int  # type: ignore[assignment]


class Record(NamedTuple):
    """Marks a point of a stream."""

    stream: int
    event: int


class Await(NamedTuple):
    """Holds a stream until a marked point has passed."""

    stream: int
    event: int


class Share(NamedTuple):
    """Small data that Begin's kernel stores at ``target``: in the heap, on every rank."""

    source: View
    target: View


class Begin(NamedTuple):
    """Opens a call. With ``announce`` it also raises this rank's POLLED flag 0 on every peer."""

    stream: int
    shares: tuple[Share, ...] = ()
    announce: bool = False


class Finish(NamedTuple):
    """Closes a call. If the call failed, it fills ``outputs`` with NaN instead."""

    stream: int
    outputs: tuple[View, ...]


class Push(NamedTuple):
    """A copy engine moves ``source`` to ``target`` in a peer's heap."""

    stream: int
    peer: int
    source: View
    target: View


class Signal(NamedTuple):
    """Raises a flag of ``peer`` with a 4-byte copy, after the stream's earlier steps."""

    stream: int
    peer: int
    flag: Flag


class Wait(NamedTuple):
    """Holds a stream until the flags are up."""

    stream: int
    flags: tuple[Flag, ...]


class Poll(NamedTuple):
    """The same by a kernel of one warp, which sees a flag sooner but takes up an SM."""

    stream: int
    flags: tuple[Flag, ...]


class Exchange(NamedTuple):
    """A torch.distributed call, which all ranks make together. Both views are dense scratch.

    Rank r sends ``source`` to r - ``distance`` and receives ``target`` from r + ``distance``.
    Distance 0 is an all-gather: ``target`` holds every rank's ``source``, this rank's in place.
    """

    stream: int
    distance: int
    source: View
    target: View


class Copy(NamedTuple):
    stream: int
    source: View
    target: View


class Zero(NamedTuple):
    stream: int
    target: View


class Product(NamedTuple):
    """One weight's part in a GEMM: ``out = x @ weight.T + bias``. The bias has ``out``'s type."""

    weight: Operand
    bias: View | None
    out: View


class Gemm(NamedTuple):
    """One cuBLASLt GEMM. ``staging`` has room for the scales in cuBLASLt's layout.

    ``tokens_inner`` says that the token count is the summed dimension, as in a weight gradient.
    """

    stream: int
    x: Operand
    product: Product
    workspace: View
    staging: View
    fast_accum: bool
    accumulate: bool = False
    tokens_inner: bool = False


class Tiling(NamedTuple):
    """The fused kernel's tile (128 rows by ``width``) and the order of its tiles.

    ``bands`` cuts the shards, in the order they are computed, into groups that walk the weight
    together.
    """

    width: int
    bands: tuple[int, ...]


class Fused(NamedTuple):
    """The persistent kernel: for each shard of ``order``, wait, multiply, store, signal.

    Shard j is rows ``j * shard_rows`` onwards of ``x`` (the last ones may be short) and of each
    output. ``waits`` and ``signals`` hold a flag, or None, for each entry of ``order``.
    ``own`` stands in for the first shard of ``order``. If ``segment_rows`` is less than
    ``shard_rows``, the outputs interleave the shards in segments of that many rows. With
    ``wire``, shard j, if it is signalled, goes to FP8 at ``wire`` moved on by
    ``j * wire_stride`` bytes, not to the output.
    """

    stream: int
    x: Operand
    products: tuple[Product, ...]
    shard_rows: int
    segment_rows: int
    order: tuple[int, ...]
    waits: tuple[Flag | None, ...]
    signals: tuple[Flag | None, ...]
    tiling: Tiling
    fast_accum: bool
    own: Operand | None = None
    wire: Operand | None = None
    wire_stride: int = 0

    def wire_of(self, shard: int) -> Operand:
        """Where a shard goes in FP8."""
        assert self.wire and self.wire.scales
        data, scales, shift = self.wire.data, self.wire.scales, shard * self.wire_stride
        grid = scales.grid._replace(offset=scales.grid.offset + shift)
        return Operand(data._replace(offset=data.offset + shift), scales._replace(grid=grid))


class Reduce(NamedTuple):
    """``out = sum(parts) + bias`` in FP32, in order, reading each part once its flag is up."""

    stream: int
    parts: tuple[Operand, ...]
    waits: tuple[Flag | None, ...]
    bias: View | None
    out: View


class Amax(NamedTuple):
    """Measures magnitudes: of the whole matrix as a list of ``partials``, or by row and column.

    ``by_row`` and ``by_col`` are raised, not overwritten. If ``history`` holds anything but
    zeros, its maximum goes to ``partials`` and the matrix is not read. ``reset`` is set to zero.
    """

    stream: int
    source: Operand
    partials: View | None = None
    by_row: View | None = None
    by_col: View | None = None
    history: View | None = None
    reset: View | None = None


class Target(NamedTuple):
    """One FP8 result of a cast. It may be larger than the source; the rest becomes zero.

    With ``given`` the scales are read. Otherwise they are written: block scales from the data,
    a row's scale from its entry of ``bounds``, a tensor's from the maximum of ``bounds``.
    """

    operand: Operand
    bounds: View | None = None
    given: bool = False


class Cast(NamedTuple):
    """Quantises a matrix, its transpose, or both, in one pass.

    Magnitudes are multiplied by ``headroom`` before they become scales. ``observed`` is raised to
    the largest magnitude of the source.
    """

    stream: int
    source: Operand
    straight: Target | None
    transposed: Target | None
    power_of_two: bool
    headroom: float = 1.0
    observed: View | None = None


class UpdateAmaxHistory(NamedTuple):
    """Shifts each row of ``history`` on by one and puts its ``observed`` first, if it is finite."""

    stream: int
    history: View
    observed: tuple[View, ...]


Step = (
    Record
    | Await
    | Begin
    | Finish
    | Push
    | Signal
    | Wait
    | Poll
    | Exchange
    | Copy
    | Zero
    | Gemm
    | Fused
    | Reduce
    | Amax
    | Cast
    | UpdateAmaxHistory
)


class Schedule(NamedTuple):
    """One rank's steps for one call. ``choices`` says in words what the planner picked."""

    steps: tuple[Step, ...]
    scratch_bytes: int
    heap_bytes: int
    choices: tuple[str, ...]
