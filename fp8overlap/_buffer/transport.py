"""What all transports share: running a plan, waiting, failing and closing."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from .. import _torch
from .._errors import PeerError
from .._executor import cpu
from .._executor.plan import HEAP_INDEX, Plan, Tensors
from .._native import core
from .._schedule import probe
from .._schedule.memory import SCRATCH
from .._schedule.topology import Topology
from . import failures
from .deadline import wait_until
from .failures import describe_error
from .groups import Record
from .sockets import LastWords, Sockets

T = TypeVar("T")

#: How long a rank that leaves with an exception still waits for the calls it has queued.
_GRACE_S = 2.0
#: The least that a step of the set-up waits for the peers after it has failed on this rank.
_SKEW_S = 2.0


class UnavailableError(RuntimeError):
    """A transport cannot serve this group. All ranks raise it together."""

    def __init__(self, reason: str, *, peers_fault: bool = False) -> None:
        super().__init__(reason)
        self.peers_fault = peers_fault


def together(sockets: Sockets, action: Callable[[], T]) -> T:
    """Runs a step of a transport's set-up. If it fails on any rank, all give the transport up."""
    deadline = time.monotonic() + sockets.timeout

    def exchange(error: Exception | None) -> None:
        own = error is not None and not isinstance(error, PeerError)
        text = f"rank {sockets.rank} raised {describe_error(error)}" if error and own else error
        mine = {"error": text and str(text), "own": own}
        sockets.broadcast(mine)
        limit_s = sockets.timeout
        if error:  # The step may have spent the timeout already, waiting for a peer.
            limit_s = max(deadline - time.monotonic(), min(_SKEW_S, limit_s))
        answers = [mine, *sockets.collect("UserBuffer", limit_s=limit_s).values()]
        if failed := [answer for answer in answers if answer["error"]]:
            first_cause = max(failed, key=lambda answer: bool(answer["own"]))
            raise UnavailableError(str(first_cause["error"]), peers_fault=not own) from error

    try:
        result = action()
    except (RuntimeError, OSError, MemoryError) as error:
        exchange(error)
        raise
    exchange(None)
    return result


@contextlib.contextmanager
def one_call(link: core.Link, stream: int) -> Iterator[None]:
    """Frames a call whose steps are queued one by one."""
    link.enter(stream)
    try:
        yield
    except BaseException:
        link.abandon(stream)
        raise
    link.leave(stream)


def take_turns(records: Sequence[Record]) -> bool:
    """Whether any ranks share a GPU without MPS, so that they get it in time slices."""
    gpus = [record.get("gpu") for record in records]
    return any(not each["mps"] for each in records if "gpu" in each and gpus.count(each["gpu"]) > 1)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class Transport:
    """Subclasses set ``control``, and on GPUs ``link``, in ``open``."""

    name: str
    control: core.Control
    link: core.Link | None = None
    #: Bytes of heap that a schedule may use, and where this rank's start.
    capacity = 0
    heap_address = 0

    def __init__(self, sockets: Sockets, device: torch.device, topology: Topology) -> None:
        self.sockets, self.device, self.topology = sockets, device, topology
        #: Whether an exception on this rank has told of the buffer's failure.
        self.reported = False

    def open(self) -> None:
        raise NotImplementedError

    def commit(self) -> None:
        """Ends the set-up: the link is proven on all ranks."""
        self.control.timeout = self.sockets.timeout

    def reserve(self, num_bytes: int, call: str, signature: int = 0) -> None:
        """Grows the heap, together with all ranks, if it is too small."""

    def temporary_heap(self) -> contextlib.AbstractContextManager[None]:
        """Its calls grow a heap that is freed afterwards. None may be a small collective."""
        return contextlib.nullcontext()

    def check_size(self, num_bytes: int, what: str) -> None:
        """Raises ValueError for a size that no growth could reach."""

    def refuse(self, name: str, error: BaseException) -> None:
        """Tells the peers that this rank raised instead of making a call.

        If they all do the same, the buffer stays usable.
        """
        raise NotImplementedError

    def compare_refusals(self, name: str) -> None:
        """Waits for the peers to refuse what this rank did; raises PeerError if one does not."""

    def agree(self, plan: Plan, identity: int) -> None:
        """Compares the call with the peers' on the host, if the transport has to."""

    def machine(self, plan: Plan, addresses: list[int], scratch: torch.Tensor) -> cpu.Machine:
        """The CPU executor of one call."""
        raise NotImplementedError

    def stage(self, plan: Plan, tensors: Tensors) -> list[int]:
        """Binds the tensors and does all else that may refuse a call. It queues nothing."""
        addresses = plan.bind(tensors)
        addresses[HEAP_INDEX] = self.heap_address
        plan.program.check(addresses)
        if plan.heap_bytes > self.capacity:
            self.check_size(plan.heap_bytes, plan.call)
        return addresses

    def run(
        self, plan: Plan, addresses: list[int], scratch: torch.Tensor, identity: int = 0
    ) -> None:
        """Queues a staged call. Whatever goes wrong from here on fails the buffer on all ranks."""
        try:
            signature = self.control.issue(plan.signature, plan.contract, identity)
            self.agree(plan, identity)
            if plan.heap_bytes > self.capacity:
                self.reserve(plan.heap_bytes, plan.contract, signature)
                addresses[HEAP_INDEX] = self.heap_address
            if self.link is None:
                self._run_on_cpu(plan, addresses, scratch)
                return
            stream = _torch.current_stream(self.device.index)
            plan.prepare(addresses, stream)
            self.queue(self.link, plan, addresses, scratch, stream)
        except PeerError as error:
            self.fail(plan.call, error)
            raise PeerError(self.explain()) from error.__cause__  # An earlier cause stands.
        except BaseException as error:
            self.fail(plan.call, error)
            raise

    def queue(
        self, link: core.Link, plan: Plan, addresses: list[int], scratch: torch.Tensor, stream: int
    ) -> None:
        if not plan.is_debugged:
            plan.queue(addresses, stream, link)
            return
        with one_call(link, stream):
            for index in plan.walk(addresses, self.topology.rank):
                plan.program.run_step(index, addresses, stream, link)

    def _run_on_cpu(self, plan: Plan, addresses: list[int], scratch: torch.Tensor) -> None:
        machine = self.machine(plan, addresses, scratch)
        try:
            plan.run_on_cpu(machine, addresses, self.topology.rank)
        except BaseException:
            for out in plan.schedule.outputs:
                machine.tensor(out).fill_(torch.nan)
            raise

    def run_own(self, plan: Plan, tensors: Tensors) -> None:
        """Stages and runs a plan that is no call of the user's."""
        self.raise_if_failed()
        self.run(plan, self.stage(plan, tensors), tensors.pop(SCRATCH))

    def exchange(self, plan: Plan, row: torch.Tensor, num_rows: int) -> torch.Tensor:
        """Runs a probe's plan on this rank's row, and waits for its result."""
        out = torch.zeros(num_rows, probe.WIDTH, dtype=torch.float32, device=self.device)
        tensors = {"x": row.to(self.device), "out": out}
        try:
            self.run_own(plan, tensors)
        finally:
            if self.link:
                self._wait(self.link.idle)
        self.raise_if_a_call_failed()
        return out.cpu()

    def largest(self, gather: Plan, numbers: Sequence[float]) -> list[float]:
        """Each number's maximum over the ranks. ``gather`` is a plan of ``probe.gather``."""
        padded = [*numbers, *[0.0] * (probe.WIDTH - len(numbers))]
        row = torch.tensor(padded, dtype=torch.float32, device="cpu")
        return self.exchange(gather, row, self.topology.world).amax(0)[: len(numbers)].tolist()

    def fail(self, call: str, error: BaseException) -> None:
        """Fails the buffer on all ranks, and releases whatever waits."""
        if isinstance(error, PeerError):
            text = str(error)
        else:
            text = f"{call}: rank {self.sockets.rank} raised {describe_error(error)}"
        self.control.fail(core.Cause.RAISED, self.control.rank, text)
        self.reported = True

    def explain(self) -> str:
        """Why the buffer has failed."""
        return failures.explain(self.control)

    def raise_if_failed(self) -> None:
        if self.control.failed:
            self.reported = True
            raise PeerError(self.explain())

    def raise_if_a_call_failed(self) -> None:
        """After ``drain``. A fault in a call that this rank has yet to make is left to it."""
        if (self.link and self.link.captured) or not self.control.completed_all:
            self.raise_if_failed()

    def drain(self, limit_s: float = math.inf) -> bool:
        """Waits for this rank's calls, replays included. The watchdog bounds the wait."""
        if (link := self.link) is None:
            return True
        if not self._wait(lambda: self._idle(link), limit_s):
            return False
        if link.captured:
            torch.cuda.synchronize(self.device)  # A replay may be queued on any stream.
        return True

    def _wait(self, is_done: Callable[[], bool], limit_s: float = math.inf) -> bool:
        try:
            return wait_until(is_done, limit_s)
        except KeyboardInterrupt as error:
            self.fail("synchronize", error)
            raise

    def _idle(self, link: core.Link) -> bool:
        if not link.idle():
            return False
        if not link.captured or self.control.failed:
            return True
        # The link knows nothing of replays.
        return not self.control.in_call and torch.cuda.current_stream(self.device).query()

    def close(self, error: BaseException | None = None, quiet: bool = False) -> None:
        """Waits for this rank's own calls, never for a peer's close, and frees everything."""
        reason = f"raised {describe_error(error)}" if error else "closed its buffer or exited"
        drained = False
        try:
            if error and not self.drain(_GRACE_S):
                self.fail(self.control.call_of(self.control.rank), error)
            drained = self.drain()
            if not (quiet or error or self.reported):
                self.raise_if_a_call_failed()
        finally:
            self.control.leave(reason)
            if self.control.failed:
                self.sockets.leave(LastWords(self.explain(), failed=True))
            else:
                completed = self.control.count_of(self.control.rank) if drained else None
                self.sockets.leave(LastWords(reason.rstrip("."), completed=completed))
            try:
                self.release()
            finally:
                self.sockets.close()

    def release(self) -> None:
        """Frees what ``open`` took, however far it got."""
        if self.link is not None:
            self.link.close()
            self.link = None
        if hasattr(self, "control"):
            self.control.close()
