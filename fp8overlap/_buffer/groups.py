"""Process groups of any kind, reduced to one job: telling the ranks where to find each other."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import _torch
from .._errors import PeerError
from . import failures
from .deadline import Deadline

Record = dict[str, Any]
#: A dead rank, and Gloo's error that showed it.
_Death = tuple[int, RuntimeError]

DEFAULT_TIMEOUT_S = 600.0
_POLL_S = 0.002
_PROBE_S = 0.5
_PROBE_TAG = 0x66703800
_MPI_RECORD_BYTES = 2048


class Group:
    """A group of one rank, which needs no process group. Subclasses have peers."""

    rank = 0
    world = 1

    def reference(self) -> Callable[[], object]:
        """Gives the process group or the communicator. It does not keep a destroyed group alive."""
        return lambda: None

    def timeout(self, device: torch.device) -> float:
        """The seconds for which the group's own collectives on that device wait."""
        return DEFAULT_TIMEOUT_S

    def publish(self, record: Record) -> None:
        """Offers a record to the peers, without waiting for them."""
        self._record = record

    def collect(self, timeout: float, check: Callable[[], None]) -> list[Record]:
        """The records that all ranks published last. While it waits it calls ``check``."""
        return [self._record]

    def forget(self) -> None:
        """Drops the published records, once every peer has read them."""

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Publishes an exception in place of the record that it keeps this rank from making."""
        try:
            yield
        except Exception as error:
            self.publish({"error": failures.describe_error(error)})
            raise


class _TorchGroup(Group):
    """Goes through the job's store: that can time out, and leaves the group as it was."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank, self.world = group.rank(), group.size()
        self._published: list[str] = []

    def reference(self) -> Callable[[], object]:
        return weakref.ref(self._group)

    @property
    def _store(self) -> dist.Store:
        store: dist.Store = _torch.store_of(dist.group.WORLD)
        return store

    @property
    def _label(self) -> str:
        """The same on all members. A name that is a hash may not be, nor the store under it."""
        group = self._group
        name = group.group_name if group.group_name.isdecimal() else group.group_desc
        return f"{name}/{'-'.join(map(str, dist.get_process_group_ranks(group)))}"

    def timeout(self, device: torch.device) -> float:
        return _torch.timeout_of(self._group, device) or DEFAULT_TIMEOUT_S

    def publish(self, record: Record) -> None:
        # torchrun's store outlives a restart of the workers.
        prefix = f"fp8overlap/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{self._label}"
        self._counter = f"{prefix}/rounds/{self.rank}"
        with self._store_errors():
            self._round = f"{prefix}/{self._store.add(self._counter, 1)}"
            self._published.append(f"{self._round}/{self.rank}")
            self._store.set(self._published[-1], json.dumps(record))

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise PeerError(
                "UserBuffer: the process that hosts the group's store (rank 0, or torchrun) "
                f"died or exited: {str(error).partition(chr(10))[0]}"
            ) from error

    def collect(self, timeout: float, check: Callable[[], None]) -> list[Record]:
        records: dict[int, Record] = {}
        with self._store_errors():
            try:
                dead = self._wait(records, timeout, check)
            except dist.DistError:
                raise
            except BaseException:  # Ctrl-C too, which can land on any line of the wait.
                # The missing ranks may never count this round, so it is used again.
                self._store.set(self._published.pop(), "null")
                self._store.add(self._counter, -1)
                raise
        _raise_reported(records)
        if dead:
            rank, error = dead
            raise PeerError(
                f"UserBuffer: rank {rank} died or exited before it joined the set-up. "
                "Its own output shows why."
            ) from error
        return [records[rank] for rank in range(self.world)]

    def _wait(
        self, records: dict[int, Record], timeout: float, check: Callable[[], None]
    ) -> _Death | None:
        """Fills ``records`` until all have come, one reports an error, or a rank is found dead."""
        deadline, probed = Deadline(timeout), time.monotonic()
        while missing := self._read(records):
            check()
            if deadline.passed():
                raise PeerError(_late(failures.name_ranks(missing), timeout))
            time.sleep(_POLL_S)
            if time.monotonic() - probed > _PROBE_S:
                probed = time.monotonic()
                if dead := self._probe(missing):
                    return dead
        return None

    def _read(self, records: dict[int, Record]) -> list[int]:
        """Adds the records that have come, and returns the ranks that are still awaited."""
        store, keys = self._store, [f"{self._round}/{rank}" for rank in range(self.world)]
        if store.check(keys):
            records.clear()  # One that was read earlier may since have been replaced.
        for rank, key in enumerate(keys):
            if rank in records or not store.check([key]):
                continue
            if record := json.loads(store.get(key)):
                records[rank] = record
        if any("error" in record for record in records.values()):
            return []
        return [rank for rank in range(self.world) if rank not in records]

    def _probe(self, ranks: list[int]) -> _Death | None:
        """Gloo refuses a receive from a dead rank at once; one from a live rank stays unmatched."""
        if "gloo" not in dist.get_backend_config(self._group):
            return None
        for rank in ranks:
            try:
                self._group.recv([torch.empty(1, device="cpu")], rank, _PROBE_TAG)
            except RuntimeError as error:
                if rank in self._read({}):
                    return rank, error
        return None

    def forget(self) -> None:
        for key in self._published:
            with contextlib.suppress(RuntimeError):  # Not every kind of store can delete.
                self._store.delete_key(key)
        self._published.clear()


class _MpiGroup(Group):
    #: MPI writes into a request's buffers until it completes, awaited or not.
    _unfinished: ClassVar[list[tuple[Any, bytes, bytearray]]] = []

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator
        self.rank, self.world = communicator.Get_rank(), communicator.Get_size()

    def reference(self) -> Callable[[], object]:
        return lambda: self._communicator

    def publish(self, record: Record) -> None:
        mine = json.dumps(record).encode().ljust(_MPI_RECORD_BYTES)
        everyone = bytearray(_MPI_RECORD_BYTES * self.world)
        self._pending = (self._communicator.Iallgather(mine, everyone), mine, everyone)
        self._unfinished.append(self._pending)

    def collect(self, timeout: float, check: Callable[[], None]) -> list[Record]:
        request, _, everyone = self._pending
        deadline = Deadline(timeout)
        while not request.Test():
            check()
            if deadline.passed():
                raise PeerError(_late("a rank of the communicator", timeout))
            time.sleep(_POLL_S)
        self._unfinished[:] = [entry for entry in self._unfinished if entry is not self._pending]
        starts = range(0, len(everyone), _MPI_RECORD_BYTES)
        records = [json.loads(everyone[start : start + _MPI_RECORD_BYTES]) for start in starts]
        _raise_reported(dict(enumerate(records)))
        return records


def _late(who: str, timeout: float) -> str:
    return (
        f"UserBuffer: {who} stalled: it did not join the set-up within {timeout:g} s. "
        "Every rank of the group must create the buffer, or make the layer's call that does; "
        "raise `timeout` if one is only slow."
    )


def _raise_reported(records: dict[int, Record]) -> None:
    for rank, record in records.items():
        if "error" in record:
            raise PeerError(f"UserBuffer: rank {rank} raised during set-up: {record['error']}")


def resolve(group: object) -> Group:
    """Wraps whatever the ``group`` argument holds."""
    if isinstance(group, Group):
        return group
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return Group()
        group = dist.group.WORLD
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a DeviceMesh of {group.ndim} dimensions; it must have one. "
                'Pass the tensor-parallel dimension, as in mesh["tp"].'
            )
        group = group.get_group()
    if isinstance(group, dist.ProcessGroup):
        return _TorchGroup(group)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and isinstance(group, mpi.Intracomm) and group != mpi.COMM_NULL:
        return _MpiGroup(group)
    if group == dist.GroupMember.NON_GROUP_MEMBER or (mpi and isinstance(group, mpi.Comm)):
        raise ValueError("this rank is no member of group. Use a group on its members only.")
    raise TypeError(
        f"group is a {type(group).__name__}; it must be a ProcessGroup, a 1-D DeviceMesh, "
        "an mpi4py communicator, or None for the world."
    )
