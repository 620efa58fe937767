"""The transports of one host: "ipc" shares GPU memory, "host" shares host memory."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

import torch

from .._errors import PeerError
from .._executor import cpu
from .._executor.plan import Plan
from .._native import core
from .._schedule.memory import round_up
from .._schedule.topology import Topology
from .._settings import has_one_queue
from .deadline import wait_until
from .failures import describe_error, disagreement, stalled
from .groups import Record
from .heaps import FLAG_BYTES, DeviceHeap, Heap, HostHeap, shared_file
from .shared_cpu import SharedMachine
from .sockets import Sockets, close_descriptors
from .transport import Transport, UnavailableError, is_capturing, take_turns, together

#: A heap grows by at least this factor, so that slowly rising token counts grow it rarely.
_GROWTH = 1.25
_SOCKETS_FIRST_S = 2.0


class SharedTransport(Transport):
    """In the ``safe`` mode each rank runs its steps one at a time, on the caller's stream."""

    #: Ranks that take turns on a GPU wait on streams, which gives up their time slice. Tests turn
    #: this off to run, slowly, the waits of ranks with a GPU each.
    yield_shared_gpu = True

    def __init__(
        self, name: str, sockets: Sockets, device: torch.device, topology: Topology, safe: bool
    ) -> None:
        super().__init__(sockets, device, topology)
        self.name, self.safe = name, safe
        self._yields = take_turns(sockets.records) and self.yield_shared_gpu
        # A small collective waits inside its kernel, which cannot give up a time slice.
        self.topology = topology._replace(stores=topology.stores and not (safe or self._yields))
        self.heaps = [0] * sockets.world
        self._size = 0

    def open(self) -> None:
        sockets = self.sockets
        fd = together(
            sockets, lambda: shared_file(core.Control.num_bytes) if not sockets.rank else None
        )
        answers = sockets.exchange({}, "UserBuffer", fd)
        page = answers[0]["fd"] if fd is None else fd
        try:
            together(sockets, lambda: self._open_locally(page))
        finally:
            os.close(page)
        try:
            self._grow(1, "UserBuffer")
        except _GrowthError as failure:
            cause = failure.__cause__
            raise UnavailableError(str(failure), peers_fault=not cause) from cause
        if self.device.type == "cuda":
            together(sockets, self._open_link)
        self.control.watch({peer: each.fileno() for peer, each in sockets.incoming.items()})

    def _open_locally(self, page: int) -> None:
        sockets, device = self.sockets, self.device
        index = device.index if device.type == "cuda" else -1
        self.control = core.Control(page, sockets.rank, sockets.world, sockets.timeout, index)
        self._heap = self._new_heap()
        # In whole granules, so that a mailbox changes no capacity.
        mailbox_bytes = round_up(core.mailbox_bytes, self._heap.granule_bytes)
        #: What lies ahead of each heap: the flags that kernels poll, and then any mailbox.
        self._header_bytes = FLAG_BYTES + mailbox_bytes * self.topology.stores

    def _new_heap(self) -> Heap:
        sockets, device, index = self.sockets, self.device, self.device.index
        if self.name == "host":
            return HostHeap(device, sockets.world)
        visible = range(torch.cuda.device_count())
        ordinals = {str(torch.cuda.get_device_properties(i).uuid): i for i in visible}
        for peer, record in enumerate(sockets.records):
            other = ordinals.get(record["gpu"], index)
            if other != index and not torch.cuda.can_device_access_peer(index, other):
                raise RuntimeError(f"cuda:{index} has no peer access to rank {peer}'s cuda:{other}")
        limit_bytes = min(record["memory"] for record in sockets.records)
        return DeviceHeap(device, sockets.world, limit_bytes)

    def _open_link(self) -> None:
        sockets, control = self.sockets, self.control
        ranks = range(sockets.world)
        streamed = [control.inbox(rank, sockets.rank) for rank in ranks]
        polled, inbox = streamed, control.inbox(sockets.rank, 0)
        if self.name == "ipc" and not self._yields:
            polled = [
                heap - self._header_bytes + sockets.rank * core.inbox_bytes for heap in self.heaps
            ]
            inbox = self.heap_address - self._header_bytes
        self.link = core.Link(
            self.device.index, control, inbox, polled, streamed,
            yielding=self._yields, one_stream=self.safe, one_queue=has_one_queue(),
        )  # fmt: skip
        self.link.set_heaps(self.heaps)
        if self.topology.stores:
            self.link.open_mailbox(self.heap_address - core.mailbox_bytes)

    def check_size(self, num_bytes: int, what: str) -> None:
        if num_bytes + self._header_bytes + self._heap.granule_bytes > self._heap.limit_bytes:
            place = "GPU's memory" if self.name == "ipc" else "host's memory, for each rank,"
            raise ValueError(
                f"{what} needs a buffer of {num_bytes} bytes; the {place} is "
                f"{self._heap.limit_bytes}. Use fewer tokens a call, or a smaller capacity."
            )

    def reserve(self, num_bytes: int, call: str, signature: int = 0) -> None:
        if num_bytes <= self.capacity:
            return
        if signature and not is_capturing(self.device):
            # A peer that makes another call may need no growth. Show this one to its watchdog.
            self.drain()
            self.raise_if_failed()
            self.control.announce(signature)
        # The sockets show which rank is missing from a growth, so they get to time out first.
        timeout = self.control.timeout
        self.control.timeout = timeout + _SOCKETS_FIRST_S
        try:
            self._grow(num_bytes, call, self.raise_if_failed)
        except _GrowthError as failure:
            if failure.__cause__:
                raise failure.__cause__ from None
            raise PeerError(f"{call}: the buffer could not grow: {failure}") from None
        finally:
            self.control.timeout = timeout

    def _grow(self, num_bytes: int, call: str, check: Callable[[], None] | None = None) -> None:
        sockets, heap, old = self.sockets, self._heap, self._size
        ample = min(old + int(self.capacity * (_GROWTH - 1)), heap.limit_bytes - heap.granule_bytes)
        new = round_up(max(num_bytes + self._header_bytes, ample), heap.granule_bytes)

        def round_of(action: Callable[[], int | None], answers: dict[int, Record]) -> None:
            """Runs an action on every rank; ``answers`` gets the descriptors that they return."""
            failure: Exception | None = None
            try:
                fd = action()
            except (RuntimeError, OSError, MemoryError) as error:
                fd, failure = None, error
            if fd is not None:
                answers[sockets.rank] = {"fd": fd}
            sockets.broadcast({"call": call, "error": failure and describe_error(failure)}, fd)
            theirs = sockets.collect(call, check)
            answers.update(theirs)
            if failure:
                raise _GrowthError(
                    f"rank {sockets.rank} raised {describe_error(failure)}"
                ) from failure
            for peer, answer in sorted(theirs.items()):
                if answer["call"] != call:
                    raise PeerError(disagreement({sockets.rank: call, peer: answer["call"]}))
                if answer["error"]:
                    raise _GrowthError(f"rank {peer} raised {answer['error']}")

        parts: dict[int, Record] = {}

        def attach() -> None:
            for rank, part in parts.items():
                self.heaps[rank] = heap.attach(rank, part["fd"], old, new) + self._header_bytes

        try:
            round_of(lambda: heap.extend(old, new), parts)
            round_of(attach, {})
        finally:
            close_descriptors(parts)
        self._set_size(new)

    def _set_size(self, num_bytes: int) -> None:
        self._size, self.capacity = num_bytes, max(num_bytes - self._header_bytes, 0)
        self.heap_address = self.heaps[self.sockets.rank]
        if self.link:
            self.link.set_heaps(self.heaps)

    @contextlib.contextmanager
    def temporary_heap(self) -> Iterator[None]:
        heap, heaps, size = self._heap, self.heaps.copy(), self._size
        self._heap = temporary = self._new_heap()
        self._set_size(0)
        try:
            yield
        except BaseException as error:
            self.fail("UserBuffer", error)  # Releases the calls that still use the heap.
            raise
        finally:
            self._heap, self.heaps = heap, heaps
            self._set_size(size)
            self.drain()
            temporary.close()

    def refuse(self, name: str, error: BaseException) -> None:
        self.control.refuse(describe_error(error))

    def compare_refusals(self, name: str) -> None:
        control, sockets = self.control, self.sockets
        mine, missing = control.refusals_of(sockets.rank), sockets.peers

        def all_refused() -> bool:
            nonlocal missing
            if missing := [peer for peer in missing if control.refusals_of(peer) < mine]:
                self.raise_if_failed()  # A peer that made the call fails the buffer.
                if gone := [peer for peer in sockets.departed() if peer in missing]:
                    raise sockets.departure(name, gone)
            return not missing

        if not wait_until(all_refused, sockets.timeout):
            raise PeerError(stalled(name, missing, sockets.timeout))

    def machine(self, plan: Plan, addresses: list[int], scratch: torch.Tensor) -> cpu.Machine:
        return SharedMachine(plan.named(addresses), self, self.heaps)

    def release(self) -> None:
        super().release()
        if heap := self.__dict__.pop("_heap", None):
            heap.close()


class _GrowthError(Exception):
    """Growth failed, and every rank knows. On the rank at fault, the cause is chained."""
