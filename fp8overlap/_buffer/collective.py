"""The transport across hosts: torch.distributed, on a communicator of the buffer's own.

A collective whose ranks disagree may hang or return garbage, so the ranks compare each call over
the sockets first. That keeps their hosts in step; it does not wait for any GPU.

The ranks share no control page. A thread of each hears the peers' last words, fails its own page,
passes the word on, and only then aborts NCCL: aborted kernels send garbage, and a peer must have
failed its call before that arrives.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from .._errors import PeerError
from .._executor import cpu
from .._executor.plan import SCRATCH_INDEX, Plan
from .._native import core
from .._schedule import steps
from .._schedule.memory import View
from .._schedule.topology import Topology
from .._settings import has_one_queue
from . import backends, failures
from .failures import describe_error
from .heaps import shared_file
from .sockets import LastWords, Sockets
from .transport import Transport, one_call, together

_POLL_S = 0.0002
_WATCH_MS = 25
#: How long a rank waits for its peers' last words once it has said its own.
_LINGER_S = 1.0
#: Refusals that a rank may be ahead of its peers' answers. More would fill the sockets.
_MAX_UNANSWERED = 32


class CollectiveTransport(Transport):
    name = "collective"

    def __init__(self, sockets: Sockets, device: torch.device, topology: Topology) -> None:
        super().__init__(sockets, device, topology)
        self._backend: Any = None
        self._store: dist.TCPStore | None = None
        self._gathering, self._swapping = _torch.all_gather_options(), _torch.all_to_all_options()
        # Gloo works on its own threads; NCCL goes straight onto the current stream.
        self._gathering.asyncOp = self._swapping.asyncOp = device.type != "cuda"
        #: Gloo's exchanges of the current call.
        self.started: list[dist.Work] = []
        #: The calls that this rank has refused since its last one, and the errors.
        self._refused: deque[tuple[str, str]] = deque()
        self._committed = self._aborted = False
        self._explanation = ""
        self._death_heard_at = math.inf
        self._explaining = threading.RLock()
        self._queueing = threading.Lock()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="fp8overlap-watch", daemon=True)

    def open(self) -> None:
        sockets = self.sockets
        together(sockets, self._open_locally)
        place = {"address": self._store.host, "port": self._store.port} if self._store else {}
        answers = sockets.exchange(place, "UserBuffer")
        place = place or answers[0]
        together(sockets, lambda: backends.run_watched(sockets, lambda: self._connect(**place)))
        self.control.watch({})
        self._watcher.start()

    def _open_locally(self) -> None:
        """A control page for this rank alone: it tracks progress and poisons failed calls."""
        index = self.device.index if self.device.type == "cuda" else -1
        page = shared_file(core.Control.num_bytes)
        try:
            self.control = control = core.Control(page, 0, 1, self.sockets.timeout, index)
        finally:
            os.close(page)
        if index >= 0:
            inbox = control.inbox(0, 0)
            self.link = core.Link(
                index, control, inbox, [inbox], [inbox], one_queue=has_one_queue()
            )
            self._send_stream = torch.cuda.ExternalStream(self.link.stream(steps.SEND), self.device)
            self._trial = torch.empty(
                2, self.sockets.world, 16, dtype=torch.uint8, device=self.device
            )
            # The allocator may hand out memory that the current stream still works on.
            self._send_stream.wait_stream(torch.cuda.current_stream(self.device))
        if not self.sockets.rank:
            self._store = backends.serve_store(self.sockets)

    def _connect(self, address: Any, port: Any) -> None:
        on_gpu = self.device.type == "cuda"
        self._backend = backends.create(self.sockets, address, port, on_gpu)
        if on_gpu:
            # NCCL connects on the first use of each pattern, and blocks the host meanwhile.
            source, target = self._trial
            with torch.cuda.device(self.device), torch.cuda.stream(self._send_stream):
                for distance in range(self.sockets.world):
                    self._exchange(distance, source[0], target[0] if distance else target.view(-1))

    def commit(self) -> None:
        super().commit()
        self._store = None  # Stops listening.
        self._committed = True

    def _watch(self) -> None:
        control = self.control
        while not control.failed:
            if self._closing.wait(_WATCH_MS / 1000):
                return
            self.heed_departures()
        if self._committed:  # Until then the sockets are needed, to fall back.
            self.explain()
        if self.link is not None:
            if self._committed:
                self._linger()
            else:
                self._closing.wait(_LINGER_S)
            self._aborted = True
            # NCCL must not be aborted under a thread that is using it, unless that one is stuck.
            if self._queueing.acquire(timeout=_LINGER_S):
                self._queueing.release()
            self._backend.abort()

    def heed_departures(self) -> None:
        """Fails the buffer if a peer has failed it, or has left this rank waiting in a call."""
        control, now, lost = self.control, time.monotonic(), []
        for peer, words in self.sockets.departed().items():
            if words.failed and self._is_behind(words):
                continue  # A fault in a later call is no reason to fail this one.
            if words.progress:
                control.fail(core.Cause.STALLED, -1, "")
            elif words.failed:
                lost.append(peer)
            elif words.completed is None:
                # It may have done its part first, so a call gets a moment to finish.
                self._death_heard_at = min(self._death_heard_at, now)
                if control.in_call and now - self._death_heard_at > _LINGER_S:
                    lost.append(peer)
            elif failures.lead(control.count_of(0), words.completed) > 0:
                lost.append(peer)
        if lost:
            control.fail(
                core.Cause.RAISED, 0, str(self.sockets.departure(control.call_of(0), lost))
            )

    def _is_behind(self, words: LastWords) -> bool:
        theirs = words.completed
        return theirs is not None and failures.lead(theirs, self.control.completed) > 0

    def _linger(self) -> dict[int, LastWords]:
        deadline = time.monotonic() + _LINGER_S
        departed = self.sockets.departed()
        while len(departed) < len(self.sockets.peers) and time.monotonic() < deadline:
            departed = self.sockets.departed(_WATCH_MS)
        return departed

    def explain(self) -> str:
        """Also tells the peers. After a stall the ranks compare notes, to name the last one."""
        control, sockets = self.control, self.sockets
        with self._explaining:
            if self._explanation:
                return self._explanation
            text = super().explain()
            # NCCL is about to be aborted, which spoils the peers' earlier calls too.
            completed = control.completed if self.link is None else None
            if control.failure[0] == core.Cause.STALLED:
                call, progress = control.call_of(0), [control.count_of(0), len(self.started)]
                text = failures.stalled(call, [], control.timeout)
                if self._committed:
                    sockets.leave(
                        LastWords(text, failed=True, completed=completed, progress=progress)
                    )
                    text = failures.stalled(call, self._stragglers(progress), control.timeout)
            elif self._committed:
                sockets.leave(LastWords(text, failed=True, completed=completed))
            self._explanation = failures.with_aftermath(text)
            return self._explanation

    def _stragglers(self, progress: list[int]) -> list[int]:
        """The peers that stay silent, or else the ranks that have got less far than the rest."""
        sockets, departed = self.sockets, self._linger()
        if silent := [peer for peer in sockets.peers if peer not in departed]:
            return silent
        reached = {peer: words.progress for peer, words in departed.items() if words.progress}
        leads = {
            rank: (failures.lead(count, progress[0]), exchanges)
            for rank, (count, exchanges) in {**reached, sockets.rank: progress}.items()
        }
        last = [rank for rank in sorted(leads) if leads[rank] == min(leads.values())]
        return last if len(last) < len(leads) else []

    def refuse(self, name: str, error: BaseException) -> None:
        self._refused.append((name, describe_error(error)))
        self.sockets.broadcast({"refused": describe_error(error)})
        try:
            self._compare_refusals(keep=_MAX_UNANSWERED)
        except PeerError as failure:
            self.fail(name, failure)

    def compare_refusals(self, name: str) -> None:
        self._compare_refusals(keep=0)

    def _compare_refusals(self, keep: int) -> None:
        while len(self._refused) > keep:
            name, error = self._refused.popleft()
            for answer in self.sockets.collect(name, self.raise_if_failed).values():
                if "call" in answer:
                    raise PeerError(failures.refused(answer["call"], self.sockets.rank, error))

    def agree(self, plan: Plan, identity: int) -> None:
        if not self._committed:
            return
        sockets = self.sockets
        sockets.broadcast({"call": plan.contract, "identity": identity})
        self._compare_refusals(keep=0)
        for peer, answer in sockets.collect(plan.call, self.raise_if_failed).items():
            if "refused" in answer:
                raise PeerError(failures.refused(plan.call, peer, answer["refused"]))
            if answer["call"] != plan.contract:
                raise PeerError(
                    failures.disagreement({sockets.rank: plan.contract, peer: answer["call"]})
                )
            if core.are_other_layers(identity, answer["identity"]):
                identities = {sockets.rank: identity, peer: answer["identity"]}
                raise PeerError(failures.other_layers(plan.call, identities))

    def start(self, step: steps.Exchange, scratch: torch.Tensor, address: int) -> Any:
        """Starts an exchange within the scratch memory, whose region is at ``address``."""

        def bytes_of(view: View) -> torch.Tensor:
            start = address - scratch.data_ptr() + view.offset
            return scratch[start : start + view.span_bytes]

        return self._exchange(step.distance, bytes_of(step.source), bytes_of(step.target))

    def _exchange(self, distance: int, source: torch.Tensor, target: torch.Tensor) -> Any:
        """Returns Gloo's work. NCCL has none."""
        if not distance:
            return _torch.all_gather(self._backend, target, source, self._gathering)
        topology = self.topology
        sent, received = [0] * topology.world, [0] * topology.world
        sent[topology.receiver(distance)] = len(source)
        received[topology.sender(distance)] = len(target)
        return self._backend.alltoall_base(target, source, received, sent, self._swapping)

    def queue(
        self, link: core.Link, plan: Plan, addresses: list[int], scratch: torch.Tensor, stream: int
    ) -> None:
        """Without its exchanges a failed call still runs to its end, which poisons the output."""
        failure: BaseException | None = None
        with self._queueing, one_call(link, stream):
            for index in plan.walk(addresses, self.topology.rank):
                if (step := plan.exchanges.get(index)) is None:
                    plan.program.run_step(index, addresses, stream, link)
                    continue
                try:
                    with torch.cuda.stream(self._send_stream), self.peer_errors(plan.call):
                        if not self.control.failed:
                            self.start(step, scratch, addresses[SCRATCH_INDEX])
                except BaseException as error:
                    self.fail(plan.call, failure := error)
        if failure:
            raise failure

    @contextlib.contextmanager
    def peer_errors(self, call: str) -> Iterator[None]:
        """Turns the backend's errors into ones that name the rank that is gone."""
        try:
            yield
        except RuntimeError as error:
            deadline = time.monotonic() + _LINGER_S
            while (
                not (departed := self.sockets.departed(_WATCH_MS)) and time.monotonic() < deadline
            ):
                self.raise_if_failed()
            self.raise_if_failed()
            if departed:
                raise self.sockets.departure(call, departed) from error
            raise

    def machine(self, plan: Plan, addresses: list[int], scratch: torch.Tensor) -> cpu.Machine:
        return _Machine(plan, addresses, scratch, self)

    def release(self) -> None:
        self._closing.set()
        captured = self.link is not None and self.link.captured
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            # Aborting NCCL releases its kernels at once, but returns only once no graph uses it.
            self._watcher.join(4 * _LINGER_S if captured else None)
        backend, self._store = self._backend, None
        if captured or not all(work.is_completed() for work in self.started):
            # Destroying it would wait: NCCL for the graphs that use it, Gloo for a lost exchange.
            backends.abandon(backend, self.started.copy())
        elif backend is not None and self.link is not None and not self._aborted:
            if self._committed:
                self._linger()  # This rank's kernels are done, but their data may be on the way.
            backend.abort()  # Unlike shutdown, this never waits for a peer.
        self._backend = None
        self.started.clear()
        super().release()


class _Machine(cpu.Machine):
    """Exchanges run on Gloo's threads, beside the GEMMs, until a step awaits them."""

    def __init__(
        self,
        plan: Plan,
        addresses: list[int],
        scratch: torch.Tensor,
        transport: CollectiveTransport,
    ) -> None:
        super().__init__(plan.named(addresses))
        self._call, self._transport = plan.call, transport
        self._scratch = scratch, addresses[SCRATCH_INDEX]
        self._started = transport.started
        self._events: dict[int, list[dist.Work]] = {}

    def run_begin(self, step: steps.Begin) -> None:
        if not self._transport.control.begin():
            self._transport.raise_if_failed()
        self.run_share(step)

    def run_exchange(self, step: steps.Exchange) -> None:
        with self._transport.peer_errors(self._call):
            self._started.append(self._transport.start(step, *self._scratch))

    def run_record_event(self, step: steps.RecordEvent) -> None:
        self._events[step.event] = self._started.copy() if step.stream == steps.SEND else []

    def run_wait_event(self, step: steps.WaitEvent) -> None:
        for work in self._events[step.event]:
            while not work.is_completed():
                self._transport.raise_if_failed()
                time.sleep(_POLL_S)
            with self._transport.peer_errors(self._call):
                work.wait()

    def run_finish(self, step: steps.Finish) -> None:
        # Peers that have given up on this rank may have sent all their data first.
        self._transport.heed_departures()
        if not self._transport.control.finish():
            self._transport.raise_if_failed()
        self._started.clear()
