"""One sender for each route. They are all that the collectives know of how bytes travel."""

from __future__ import annotations

import abc
import collections
from collections.abc import Sequence
from typing import ClassVar, Literal

from . import costs
from .builder import ALIGNMENT_BYTES, Builder
from .memory import EVERY, HEAP, SCRATCH, Operand, Type, View, round_up
from .steps import (
    MAIN,
    PULL,
    SEND,
    Exchange,
    Flag,
    FusedGemm,
    KernelWaitFlag,
    Place,
    Reduce,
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
    #: Why no kernel can take these messages as they arrive, if none can.
    kernel_obstacle: ClassVar[str | None] = None

    def __init__(self, builder: Builder) -> None:
        self._builder, self._topology = builder, builder.topology
        self.channel = builder.channel()
        #: The arguments of ``send`` for the messages that are held back.
        self._held: collections.deque[tuple[int, View, View, View]] = collections.deque()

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

    def broadcast(
        self, source: View, parts: Sequence[View], *, at_once: bool = False, late: bool = False
    ) -> View:
        """Sends ``source`` to this rank's part of every inbox. Returns where it was sent from.

        Args:
            at_once: nothing will be read before all has arrived.
            late: queue each send only just before the wait at its distance. It starts no later for
                that, but in one hardware queue its signal holds up no earlier kernel.
        """
        topology = self._topology
        self._builder.follow(SEND, MAIN)
        for distance in range(1, topology.world):
            self._held.append(
                (distance, source, parts[topology.rank], parts[topology.sender(distance)])
            )
        if not late or topology.sends_need_sms:
            self._send_held(topology.world)
        return source

    def _send_held(self, last_distance: int) -> None:
        while self._held and self._held[0][0] <= last_distance:
            self.send(*self._held.popleft())

    def wait(self, stream: int, distances: Sequence[int]) -> None:
        """Holds a stream until those messages are readable."""
        if distances:
            self._send_held(max(distances))
            self._wait(stream, distances)

    @abc.abstractmethod
    def _wait(self, stream: int, distances: Sequence[int]) -> None: ...

    @abc.abstractmethod
    def flag(self, sender: int) -> Flag | None:
        """The flag that tells a kernel of a rank's message. None where there are no flags."""

    def consume(self, step: FusedGemm | Reduce, patience_us: float) -> None:
        """Queues a kernel that names the messages' flags, and reads each as it arrives."""
        builder, topology = self._builder, self._topology
        if step.flags:
            if topology.sends_need_sms:
                builder.join([SEND, PULL] if self.takes_stores else [SEND])
            builder.add(step._replace(patience_us=patience_us))
        self.wait(MAIN, range(1, topology.world))
        builder.add(step)

    def add_up(
        self, parts: dict[int, Operand], bias: View | None, out: View, addend: View | None = None
    ) -> None:
        """Adds ``addend``, then the ranks' dense parts in the dictionary's order as they arrive."""
        first = (Operand(addend),) if addend else ()
        waits = (None if rank == self._topology.rank else self.flag(rank) for rank in parts)
        step = Reduce(MAIN, (*first, *parts.values()), (*[None] * len(first), *waits), bias, out)
        self.consume(step, costs.patience_us(self._topology, out.num_bytes))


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
        # In one hardware queue, a signal to a kernel holds up its stream's next copy.
        aside = self._topology.one_queue and self._place == Place.POLLED and self.takes_stores
        self._builder.follow(PULL if aside else SEND, SEND)
        self._builder.add(Signal(PULL if aside else SEND, peer, self._flag_of(self._topology.rank)))

    def _wait(self, stream: int, distances: Sequence[int]) -> None:
        flags = tuple(self._flag_of(self._topology.sender(each)) for each in distances)
        kind = KernelWaitFlag if self._place == Place.POLLED else StreamWaitFlag
        self._builder.add(kind(stream, flags))

    def flag(self, sender: int) -> Flag:
        return self._flag_of(sender)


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
        self._tells_kernel = waiter == "kernel"
        if self._twins:
            self._builder.follow(PULL, MAIN)

    def send(self, distance: int, source: View, target: View, incoming: View) -> None:
        super().send(distance, source, target, incoming)
        self._incoming[distance].insert(0, incoming)

    def _wait(self, stream: int, distances: Sequence[int]) -> None:
        builder, topology = self._builder, self._topology
        if not self._twins:
            super()._wait(stream, distances)
            return
        pulled = tuple(self.flag(topology.sender(distance)) for distance in distances)
        for distance, flag in zip(distances, pulled, strict=True):
            super()._wait(PULL, [distance])
            for part in self._incoming[distance]:
                if twin := self._twin_of(part):
                    builder.copy(PULL, part, twin)
            if self._tells_kernel:
                builder.add(Signal(PULL, topology.rank, flag))
        if self._tells_kernel:
            builder.add(KernelWaitFlag(stream, pulled))
        else:
            builder.follow(stream, PULL)

    def flag(self, sender: int) -> Flag:
        return Flag(Place.LOCAL, self.channel, sender) if self._twins else super().flag(sender)


class _Collective(Sender):
    """torch.distributed moves the messages, between the ranks' scratch memory."""

    inbound = SCRATCH
    kernel_obstacle = "its kernel would hold the SMs that the collective transport's NCCL needs"

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self._shared: list[View] = []
        #: By distance, the event after which that message is here. Later events number higher.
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

    def broadcast(
        self, source: View, parts: Sequence[View], *, at_once: bool = False, late: bool = False
    ) -> View:
        own, first = parts[self._topology.rank], parts[0]
        self._builder.copy(MAIN, source, own)
        if all(part.rows == first.rows for part in parts) and (at_once or not own.num_bytes):
            self._all_gather([(own, first._replace(rows=len(parts) * first.rows))])
            return own
        return super().broadcast(own, parts)

    def _wait(self, stream: int, distances: Sequence[int]) -> None:
        self._builder.add(WaitEvent(stream, max(self._arrivals[each] for each in distances)))

    def flag(self, sender: int) -> None:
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
