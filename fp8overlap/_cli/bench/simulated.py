"""One rank of eight on one GPU, with its peers simulated by pinned host memory.

Processes that share a GPU take turns on it, so their timings say nothing about overlap. Here one
rank runs its public calls with all their steps, and its peers mirror it: what it signals to rank
r - s comes back as the signal of rank r + s. So the peers are never faster than it is. Only the
copies to the peers change, with the link:

    none   they are left out; the shards are in place
    pcie   each goes to pinned memory, while the incoming shard comes from there
    model  the shards are in place, and each copy is a PCIe copy that lasts as long as the shard
           would take at 370 GB/s: a model of NVLink, not a measurement
    absent the signals and the waits are left out too, so only the rank's own work remains
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import weakref
from collections.abc import Iterator, Sequence

import torch

from ..._buffer.groups import Group
from ..._buffer.heaps import shared_file
from ..._buffer.sockets import Sockets
from ..._buffer.transport import Transport
from ..._buffer.user_buffer import UserBuffer
from ..._executor.plan import Plan, Tensors
from ..._native import core, has_cublas_scales, is_hopper, require_cuda
from ..._schedule import steps
from ..._schedule.builder import ALIGNMENT_BYTES, Builder
from ..._schedule.expert_steps import Route
from ..._schedule.memory import HEAP, OWN, Type, View, round_up
from ..._schedule.steps import MAIN, PULL, SEND, Copy, Place, RecordEvent, WaitEvent
from ..._schedule.timings import Timings
from ..._schedule.topology import Topology
from ..._settings import autotunes, has_one_queue
from . import timing

LINKS = ("none", "pcie", "model")
WORLD = 8
#: A rank in the middle, whose shards wrap around, which costs ``split`` a GEMM.
RANK = 3
MODEL_RATE = 370.0

#: What the planner is told of each link, in GB/s.
_RATES = {"none": math.inf, "pcie": 50.0, "model": MODEL_RATE, "absent": math.inf}
_TIMEOUT_S = 5.0


@functools.cache
def _pcie_rate() -> float:
    """GB/s of a long copy from the host."""
    host = torch.zeros(128 << 20, dtype=torch.uint8, pin_memory=True)
    gpu = host.cuda()
    timings = timing.race({"copy": lambda: gpu.copy_(host, non_blocking=True)}, rounds=3, calls=1)
    return len(host) / min(timings["copy"].readings_us) / 1e3


def _bytes(region: str, count: int) -> View:
    return View.dense(region, 1, count, Type.E4M3)


def _without_flags(step: steps.Step) -> steps.Step | None:
    if isinstance(step, steps.Reduce):
        return None if step.patience_us else step._replace(waits=(None,) * len(step.waits))
    orders = steps.StreamWaitFlag | steps.KernelWaitFlag | RecordEvent | WaitEvent
    return None if step.stream != MAIN or isinstance(step, orders) else step


class SimulatedTransport(Transport):
    def __init__(self, link: str, capacity: int, copy_signals: bool) -> None:
        device = torch.device("cuda", torch.cuda.current_device())
        require_cuda(device.index)
        topology = Topology(
            RANK, WORLD, "direct", is_hopper(device), _RATES[link], has_one_queue(),
            torch.cuda.get_device_properties(device).multi_processor_count,
            stores=False, timings=Timings() if autotunes() else None,
            cublas_scales=has_cublas_scales(device),
        )  # fmt: skip
        super().__init__(Sockets(Group(), {}, _TIMEOUT_S), device, topology)
        self.name, self.capacity = link, capacity
        #: This rank's heap; what the peers will send, laid out as the heap; and what they receive.
        self.heap = torch.zeros(capacity, dtype=torch.uint8, device=device)
        #: Only the link "pcie" moves all of those bytes, and pinning memory is slow.
        pinned = capacity if link == "pcie" else capacity // WORLD
        self.peers_out = torch.zeros(pinned, dtype=torch.uint8, pin_memory=True)
        self.peers_in = torch.empty(pinned, dtype=torch.uint8, pin_memory=True)
        self._sink = torch.empty_like(self.heap)
        self._flags = torch.zeros(4096, dtype=torch.uint8, device=device)
        #: What runs in place of each plan, and where its part of the heap starts.
        self._simulated: weakref.WeakKeyDictionary[Plan, tuple[Plan, int]]
        self._simulated = weakref.WeakKeyDictionary()
        self._stand_ins = {
            "peers_out": self.peers_out,
            "peers_in": self.peers_in,
            "sink": self._sink,
        }
        self._extra = {name: each.data_ptr() for name, each in self._stand_ins.items()}
        torch.cuda.synchronize()

        page = shared_file(core.Control.num_bytes)
        self.control = control = core.Control(page, RANK, WORLD, _TIMEOUT_S, device.index)
        os.close(page)
        mirrors = [self._mirror(peer) for peer in range(WORLD)]
        # In one hardware queue, value writes would hold up the GEMMs.
        writes_signals = not (copy_signals or topology.one_queue)
        self.link = core.Link(
            device.index, control, self._flags.data_ptr(),
            [self._flags.data_ptr() + mirror * core.inbox_bytes for mirror in mirrors],
            [control.inbox(RANK, mirror) for mirror in mirrors],
            one_queue=topology.one_queue, simulated=True, writes_signals=writes_signals,
        )  # fmt: skip
        self.heap_address = self.heap.data_ptr()
        # The few bytes of scales that Begin's kernel stores on the peers go nowhere.
        sink = self._sink.data_ptr()
        self.link.set_heaps([self.heap_address if peer == RANK else sink for peer in range(WORLD)])

    @staticmethod
    def _mirror(peer: int) -> int:
        return (2 * RANK - peer) % WORLD

    def fill_with_numbers(self) -> None:
        """For calls that each lay the heap out in their own way.

        It gets bytes that are ordinary numbers as FP8, as bf16 and as FP32. Zeros or NaNs would
        multiply faster.
        """
        pairs = self.heap.view(-1, 2)
        pairs[:, 0].random_(0, 0x78)
        pairs[:, 1].random_(0x3A, 0x3E)
        pairs |= torch.empty_like(pairs).random_(0, 2) << 7

    def set_routing(self, *gathered: Sequence[torch.Tensor]) -> None:
        """Each rank's expert ids, and each rank's routing weights, as they will have arrived.

        Their slots start the heap. Calls that route get its second half, where nothing else writes.
        """
        rest = self.heap[self._routed_offset :]
        for each in itertools.chain(*gathered):
            rest[: each.nbytes] = each.flatten().view(torch.uint8)
            rest = rest[round_up(each.nbytes, ALIGNMENT_BYTES) :]

    @property
    def _routed_offset(self) -> int:
        return round_up(self.capacity // 2, ALIGNMENT_BYTES)

    def check_size(self, num_bytes: int, what: str) -> None:
        raise ValueError(f"{what} needs {num_bytes} bytes; the simulated heap has {self.capacity}.")

    def refuse(self, name: str, error: BaseException) -> None:
        """The peers refuse it too."""

    def largest(self, gather: Plan, numbers: Sequence[float]) -> list[float]:
        """The peers have the same numbers."""
        return list(numbers)

    def _simulate(self, send: Copy, slot_bytes: int, event: int) -> Iterator[steps.Step]:
        """The steps that stand in for a copy to a peer."""
        if self.name == "model":
            size = max(16, int(send.source.num_bytes * _pcie_rate() / MODEL_RATE) // 256 * 256)
            yield Copy(SEND, _bytes("peers_out", size), _bytes("sink", size))
        elif self.name == "pcie":
            shift = (self._mirror(send.target.rank) - RANK) * slot_bytes
            slot = send.target._replace(offset=send.target.offset + shift, rank=OWN)
            yield from (RecordEvent(SEND, event), WaitEvent(PULL, event))
            yield Copy(PULL, slot._replace(region="peers_out"), slot)
            yield Copy(SEND, send.source, slot._replace(region="peers_in"))
            yield from (RecordEvent(PULL, event), WaitEvent(SEND, event))

    def _rewritten(self, plan: Plan) -> Plan:
        original = plan.schedule.steps
        event = sum(isinstance(step, RecordEvent) for step in original)
        sends = [step for step in original if isinstance(step, Copy) and step.target.rank != OWN]
        # The slots start the heap, so where this rank first writes gives their size.
        slot_bytes = sends[0].target.offset // RANK if sends else 0
        simulated: list[steps.Step] = []
        for step in original:
            is_send = isinstance(step, Copy) and step.target.rank != OWN
            simulated += self._simulate(step, slot_bytes, event) if is_send else [step]  # type: ignore[arg-type]
        if self.name == "absent":
            simulated = [*filter(None, map(_without_flags, simulated))]
        return Plan(plan.name, plan.schedule._replace(steps=tuple(simulated)), self.device)

    def queue(
        self, link: core.Link, plan: Plan, addresses: list[int], scratch: torch.Tensor, stream: int
    ) -> None:
        if plan not in self._simulated:
            routes = any(isinstance(step, Route) for step in plan.schedule.steps)
            self._simulated[plan] = self._rewritten(plan), self._routed_offset * routes
        (simulated, offset), named = self._simulated[plan], self._extra | plan.named(addresses)
        named[HEAP] += offset
        addresses = [named[region] for region in simulated.regions]
        simulated.prepare(addresses, stream)
        super().queue(link, simulated, addresses, scratch, stream)

    def variant(self, plan: Plan, tensors: Tensors) -> timing.Variant:
        """A plan that no public call runs."""
        return functools.partial(self.run_own, plan, tensors)

    def link_alone(self, *shard_sizes: int) -> timing.Variant:
        """For each size in bytes the seven copies, each followed by a flag; and nothing else."""
        builder = Builder(self.topology, num_gemm_streams=0)
        builder.follow(SEND, MAIN)
        flag = steps.Signal(SEND, RANK, steps.Flag(Place.LOCAL, 0, 0))
        for shard_bytes in shard_sizes:
            slot = _bytes(HEAP, shard_bytes)._replace(offset=RANK * shard_bytes)
            for peer in map(self.topology.receiver, range(1, WORLD)):
                send = Copy(SEND, _bytes("sink", shard_bytes), slot.on(peer))
                for step in (*self._simulate(send, shard_bytes, event=2), flag):
                    builder.add(step)
        return self.variant(Plan("link", builder.finish(), self.device), self._stand_ins.copy())


class _MirroredRanks:
    """Stands in for an mpi4py communicator while layers are built on a simulated buffer."""

    def Bcast(self, *arguments: object, **options: object) -> None:
        """The peers have this rank's values already."""


def simulated_buffer(
    link: str, capacity: int, copy_signals: bool = False
) -> tuple[UserBuffer, SimulatedTransport]:
    transport = SimulatedTransport(link, capacity, copy_signals)
    buffer = UserBuffer.__new__(UserBuffer)
    buffer._group = _MirroredRanks
    buffer._adopt(transport)
    return buffer, transport
