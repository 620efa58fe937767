"""One sender for each route. They are all that the collectives know of how bytes travel."""

from __future__ import annotations

import abc
import collections
from collections.abc import Sequence
from typing import ClassVar, Literal

from .builder import ALIGNMENT_BYTES, Builder
from .memory import EVERY, HEAP, SCRATCH, Type, View, round_up
from .steps import (
    MAIN,
    PULL,
    SEND,
    Exchange,
    Flag,
    KernelWaitFlag,
    Place,
    Signal,
    StreamWaitFlag,
    WaitEvent,
)
from .topology import Route

#: Who waits for the messages: any streams; the main stream, with a small kernel where that is
#: faster; or the kernel that reads them.
Waiter = Literal["stream", "poll", "kernel"]


class Sender(abc.ABC):
    """One message from every rank to every other. At distance s, rank r sends to rank r - s.

    Reserve the inboxes and ``share`` any small data, ``open``, send, and wait for every message.
    """

    #: The region in which the peers' data land.
    inbound: ClassVar[str]
    #: Whether a peer's kernel can store into memory that this rank's GEMMs read.
    takes_stores: ClassVar[bool] = False
    #: Why no kernel may wait for these messages while it holds all SMs, if none may.
    kernel_obstacle: ClassVar[str | None] = None

    def __init__(self, builder: Builder) -> None:
        self._builder, self._topology = builder, builder.topology
        self.channel = builder.channel()

    def inbox(self, rows: int, cols: int, type: Type) -> View:
        return self._builder.matrix(rows, cols, type, self.inbound)

    def slots(self, num_bytes: int) -> View:
        """An inbox of that size for each rank, as the rows of an FP32 matrix.

        Slots share no cache line, so reading one never caches a stale piece of its neighbour.
        """
        floats = round_up(num_bytes, ALIGNMENT_BYTES) // Type.FP32.size
        return self.inbox(self._topology.world, floats, Type.FP32)

    def readable(self, inbox: View) -> View:
        """Where a GEMM finds what has arrived in an inbox."""
        return inbox

    @abc.abstractmethod
    def share(self, source: View, layouts: Sequence[View], slots: View) -> None:
        """Small data for this rank's slot on all ranks. They arrive with its message, or before.

        ``layouts`` says for each rank how its data lie in its slot.
        """

    @abc.abstractmethod
    def open(self, waiter: Waiter, *, announce: bool = False) -> None:
        """Sends what is shared. With ``announce`` that is the whole message."""

    @abc.abstractmethod
    def send(self, distance: int, source: View, target: View, incoming: View) -> None:
        """Queues one message on SEND: to ``target`` on its receiver, while ``incoming`` arrives."""

    def broadcast(self, source: View, parts: Sequence[View], *, at_once: bool = False) -> View:
        """Sends ``source`` to this rank's part of every inbox. Returns where it was sent from.

        ``at_once`` says that nothing will be read before all has arrived.
        """
        topology = self._topology
        self._builder.follow(SEND, MAIN)
        for distance in range(1, topology.world):
            self.send(distance, source, parts[topology.rank], parts[topology.sender(distance)])
        return source

    @abc.abstractmethod
    def wait(self, stream: int, distances: Sequence[int]) -> None:
        """Holds a stream until those messages are readable."""

    @abc.abstractmethod
    def flag(self, distance: int) -> Flag | None:
        """The flag that the next kernel on MAIN must wait for before it reads that message."""


class _Direct(Sender):
    """Copies into the peers' heaps, each followed by a flag."""

    inbound, takes_stores = HEAP, True

    def share(self, source: View, layouts: Sequence[View], slots: View) -> None:
        rank = self._topology.rank
        self._builder.store(source, in_slot(layouts[rank], slots, rank).on(EVERY))

    def open(self, waiter: Waiter, *, announce: bool = False) -> None:
        polled = waiter == "kernel" or (waiter == "poll" and self._topology.polls)
        self._place = Place.POLLED if polled else Place.STREAMED
        self._builder.publish(self._flag_of(self._topology.rank) if announce else None)

    def _flag_of(self, sender: int) -> Flag:
        return Flag(self._place, self.channel, sender)

    def send(self, distance: int, source: View, target: View, incoming: View) -> None:
        peer = self._topology.receiver(distance)
        self._builder.copy(SEND, source, target.on(peer))
        self._builder.add(Signal(SEND, peer, self._flag_of(self._topology.rank)))

    def wait(self, stream: int, distances: Sequence[int]) -> None:
        flags = tuple(self._flag_of(self._topology.sender(each)) for each in distances)
        if flags:
            kind = KernelWaitFlag if self._place == Place.POLLED else StreamWaitFlag
            self._builder.add(kind(stream, flags))

    def flag(self, distance: int) -> Flag | None:
        return self._flag_of(self._topology.sender(distance))


class _Staged(_Direct):
    """The heaps are host memory. A sum reads its parts there, once; what GEMMs read is pulled."""

    takes_stores = False

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        #: Each readable inbox, and its twin in the GPU's memory.
        self._twins: dict[View, View] = {}
        #: By distance, what lands in the heap.
        self._incoming: dict[int, list[View]] = collections.defaultdict(list)

    def readable(self, inbox: View) -> View:
        self._twins[inbox] = self._builder.matrix(inbox.rows, inbox.cols, inbox.type)
        return self._twins[inbox]

    def _twin_of(self, part: View) -> View | None:
        for inbox, twin in self._twins.items():
            if 0 <= (offset := part.offset - inbox.offset) < inbox.num_bytes:
                return part._replace(region=twin.region, offset=twin.offset + offset)
        return None

    def share(self, source: View, layouts: Sequence[View], slots: View) -> None:
        super().share(source, layouts, slots)
        topology = self._topology
        if twin := self._twins.get(slots):
            self._builder.store(source, in_slot(layouts[topology.rank], twin, topology.rank))
        for distance in range(1, topology.world):
            sender = topology.sender(distance)
            floats = layouts[sender].num_bytes // Type.FP32.size
            self._incoming[distance].append(slots.take_rows(sender, 1).take_cols(0, floats))

    def open(self, waiter: Waiter, *, announce: bool = False) -> None:
        super().open("stream" if self._twins else waiter, announce=announce)
        if self._twins:
            self._builder.follow(PULL, MAIN)

    def send(self, distance: int, source: View, target: View, incoming: View) -> None:
        super().send(distance, source, target, incoming)
        self._incoming[distance].insert(0, incoming)

    def _pull(self, distance: int) -> None:
        super().wait(PULL, [distance])
        for part in self._incoming[distance]:
            if twin := self._twin_of(part):
                self._builder.copy(PULL, part, twin)

    def wait(self, stream: int, distances: Sequence[int]) -> None:
        if not (self._twins and distances):
            super().wait(stream, distances)
            return
        for distance in distances:
            self._pull(distance)
        self._builder.follow(stream, PULL)

    def flag(self, distance: int) -> Flag | None:
        if not self._twins:
            return super().flag(distance)
        self._pull(distance)
        pulled = Flag(Place.LOCAL, self.channel, self._topology.sender(distance))
        self._builder.add(Signal(PULL, self._topology.rank, pulled))
        return pulled


class _Collective(Sender):
    """torch.distributed moves the messages, between the ranks' scratch memory."""

    inbound = SCRATCH
    kernel_obstacle = "its kernel would hold the SMs that the collective transport's NCCL needs"

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._shared: list[View] = []
        #: By distance, the event after which that message is here.
        self._arrivals: dict[int, int] = {}

    def share(self, source: View, layouts: Sequence[View], slots: View) -> None:
        rank = self._topology.rank
        self._builder.store(source, in_slot(layouts[rank], slots, rank))
        self._shared.append(slots)

    def open(self, waiter: Waiter, *, announce: bool = False) -> None:
        self._builder.publish()
        if self._shared:
            self._all_gather(
                [(slots.take_rows(self._topology.rank, 1), slots) for slots in self._shared]
            )

    def _all_gather(self, pairs: Sequence[tuple[View, View]]) -> None:
        """Each pair is this rank's part of a matrix, and that matrix."""
        self._builder.follow(SEND, MAIN)
        for own, whole in pairs:
            if whole.num_bytes:
                self._builder.add(Exchange(SEND, 0, own, whole))
        self._arrivals = dict.fromkeys(range(self._topology.world), self._builder.record(SEND))

    def send(self, distance: int, source: View, target: View, incoming: View) -> None:
        self._builder.add(Exchange(SEND, distance, source, incoming))
        self._arrivals[distance] = self._builder.record(SEND)

    def broadcast(self, source: View, parts: Sequence[View], *, at_once: bool = False) -> View:
        own, first = parts[self._topology.rank], parts[0]
        self._builder.copy(MAIN, source, own)
        if all(part.rows == first.rows for part in parts) and (at_once or not own.num_bytes):
            self._all_gather([(own, first._replace(rows=len(parts) * first.rows))])
            return own
        return super().broadcast(own, parts)

    def wait(self, stream: int, distances: Sequence[int]) -> None:
        if distances:
            self._builder.add(WaitEvent(stream, self._arrivals[max(distances)]))

    def flag(self, distance: int) -> Flag | None:
        self.wait(MAIN, [distance])
        return None


SENDERS: dict[Route, type[Sender]] = {
    "direct": _Direct,
    "staged": _Staged,
    "collective": _Collective,
}


def new_sender(builder: Builder) -> Sender:
    return SENDERS[builder.topology.route](builder)


def in_slot(layout: View, slots: View, rank: int) -> View:
    """``layout`` moved into a rank's slot."""
    start = slots.take_rows(rank, 1).offset
    return layout._replace(region=slots.region, offset=start + layout.offset)
