"""The protocol between CPU ranks, over the control page and host heaps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from .._executor import cpu
from .._executor.cpu_memory import tensor_at
from .._native import core
from .._schedule import steps
from .._schedule.memory import EVERY, HEAP, OWN, Type, View
from .._schedule.steps import MAX_ROUND_BYTES, Pattern
from .transport import Transport

#: Matrices that travel together.
_Message = Sequence[torch.Tensor]


class SharedMachine(cpu.Machine):
    def __init__(
        self, addresses: dict[str, int], transport: Transport, heaps: Sequence[int]
    ) -> None:
        """``heaps`` has the address of each rank's heap."""
        super().__init__(addresses)
        self._transport, self._control = transport, transport.control
        self._heaps, self._num_rounds = heaps, 0

    def _until(self, attempt: Callable[[], bool]) -> None:
        # Each attempt returns after a short while, so that Python can handle signals.
        while not attempt():
            self._transport.raise_if_failed()

    def tensor(self, view: View) -> torch.Tensor:
        if view.rank == OWN:
            return super().tensor(view)
        return tensor_at(self._heaps[view.rank], view)

    def wait_for(self, flag: steps.Flag | None) -> None:
        if flag and flag.place != steps.Place.LOCAL:
            self._until(lambda: self._control.wait(flag.index, flag.channel))

    def run_begin(self, step: steps.Begin) -> None:
        self._until(self._control.begin)
        self.run_share(step)

    def run_share(self, step: steps.Share | steps.Begin) -> None:
        ranks = range(self._control.world)
        for source, target in step.stores:
            for rank in ranks if target.rank == EVERY else [target.rank]:
                self.tensor(target.on(rank)).copy_(self.tensor(source))
        for peer in ranks:
            if step.announce and peer != self._control.rank:
                self._control.signal(peer, step.announce.channel)

    def run_signal(self, step: steps.Signal) -> None:
        if step.flag.place != steps.Place.LOCAL:
            self._control.signal(step.peer, step.flag.channel)

    def run_finish(self, step: steps.Finish | steps.SmallCollective) -> None:
        if not self._control.finish():
            self._transport.raise_if_failed()

    # Small collectives.

    def run_small_collective(self, step: steps.SmallCollective) -> None:
        if step.is_call:
            self._until(self._control.begin)
        (self._gather if step.pattern == Pattern.GATHER else self._reduce)(step)
        if step.is_call:
            self.run_finish(step)

    def _gather(self, step: steps.SmallCollective) -> None:
        own, whole = (
            [self.tensor(data), *([self.tensor(scales.grid)] if scales else [])]
            for data, scales in (step.source, step.out)
        )
        targets = list(zip(*(each.split(list(step.rows)) for each in whole), strict=True))
        self._round(step.channel, [own] * len(targets), targets)

    def _reduce(self, step: steps.SmallCollective) -> None:
        source, out = self.tensor(step.source.data), self.tensor(step.out.data)
        rank, world = self._control.rank, self._control.world
        bias = self.tensor(step.bias).expand_as(source) if step.bias else None

        def parts(matrix: torch.Tensor) -> Sequence[torch.Tensor]:
            if step.pattern == Pattern.SCATTER:
                return torch.split(matrix, list(step.rows))
            if step.pattern == Pattern.TWO_SHOT:
                return matrix.flatten().tensor_split(world)
            return [matrix] * world

        sent = parts(source)
        terms = [torch.empty_like(sent[rank]) for _ in sent]
        self._round(step.channel, [[each] for each in sent], [[each] for each in terms])
        terms += [] if bias is None else [parts(bias)[rank]]
        total = functools.reduce(torch.add, (each.float() for each in terms)).to(out.dtype)
        if step.pattern == Pattern.TWO_SHOT:
            own, total = total, out.new_empty(out.shape)
            self._round(step.channel + 1, [[own]] * world, [[each] for each in parts(total)])
        out.copy_(total)

    def _round(self, channel: int, sent: Sequence[_Message], received: Sequence[_Message]) -> None:
        """Sends each rank its message, and fills in the one that it has for this rank."""
        control, peers = self._control, self._transport.sockets.peers
        for peer in peers:
            rooms = self._slot(peer, control.rank, sent[peer])
            for room, matrix in zip(rooms, sent[peer], strict=True):
                room.copy_(matrix)
            control.signal(peer, channel)
        for rank, message in enumerate(received):
            arrived = sent[rank]
            if rank != control.rank:
                self._until(functools.partial(control.wait, rank, channel))
                arrived = self._slot(control.rank, rank, message)
            for target, matrix in zip(message, arrived, strict=True):
                target.copy_(matrix)
        self._num_rounds += 1

    def _slot(self, reader: int, sender: int, like: _Message) -> _Message:
        """Where a sender's matrices lie in a reader's mailbox. Rounds take turns at its halves."""
        half_bytes, num_slots = core.mailbox_bytes // 2, self._control.world - 1
        slot_bytes = (MAX_ROUND_BYTES // num_slots // 16 + 1) * 16
        start = self._heaps[reader] - core.mailbox_bytes
        start += self._num_rounds % 2 * half_bytes + (sender - (sender > reader)) * slot_bytes
        sizes = [each.numel() * each.element_size() for each in like]
        room = tensor_at(start, View.dense(HEAP, 1, slot_bytes, Type.E4M3))[0, : sum(sizes)]
        pairs = zip(room.split(sizes), like, strict=True)
        return [piece.view(each.dtype).view(each.shape) for piece, each in pairs]
