"""The buffer that a group's layers share. Nobody else owns it, so it replaces itself.

A program that catches an exception may skip its batch. If one rank skipped more than another, the
new buffer would mix two batches. So every failure raises once on every rank:

- A rank that has not raised for the failure does so first, without waiting for anybody.
- A rank that has, be it the error that caused the failure, sets a new buffer up in its next call.
- At set-up the ranks compare how often they have raised, since one may also have given up waiting
  for the others. Those that are behind raise until they are level.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import TracebackType

import torch

from .._errors import PeerError
from . import failures, groups
from .connect import connect, describe_rank
from .sockets import Lifeline, Sockets
from .tally import Tally
from .transport import Transport, is_capturing
from .user_buffer import (
    UserBuffer,
    close_unless_captured,
    open_transports,
    resolve_device,
    validate,
)


class GroupBuffer(UserBuffer):
    """A ``UserBuffer`` that its first call sets up, and its first call after a failure.

    ``look_up`` finds the group by its name.
    """

    def __init__(self, look_up: Callable[[], object], device: torch.device) -> None:
        self._register()
        # A destroyed group keeps its own sockets and threads for as long as it is held.
        self._group: Callable[[], object] = weakref.ref(look_up())
        self._look_up = look_up
        self._device, self._pid = device, os.getpid()
        self.was_set_up = False
        #: Of the last set-up that succeeded, and of a later one that failed.
        self._lifelines: list[Lifeline] = []
        self._tally = Tally()

    def is_current(self) -> bool:
        """Whether its group still has the name. torch gives a destroyed group's to a new one."""
        try:
            return self._look_up() is self._group()
        except (RuntimeError, KeyError):
            return False

    def set_up_once(self) -> None:
        with self._lock, _reworded():
            if not self.was_set_up:
                self._set_up("shared_buffer")

    def free(self) -> None:
        """For good: the group has ended."""
        with self._lock:
            self._group = lambda: None
            try:
                if self._is_open():
                    close_unless_captured(self._transport)
            finally:
                self._drop_lifelines(slice(None))

    def synchronize(self) -> None:
        """As for any buffer, but it does not repeat a failure that has been raised."""
        self._live_group("synchronize")
        if self._is_open() and self._transport.reported:
            self._transport.drain()
        elif self._is_open():
            with _reworded(), self._tally.waiting():
                super().synchronize()

    def close(self) -> None:
        """Frees the memory until the next call. In an ``except`` block it tells the peers why."""
        self.__exit__(*sys.exc_info())

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._lock, _reworded(), self._tally.waiting():
            if error and not self._tally.just_raised:
                self._tally.raised_elsewhere = True
            super().__exit__(kind, error, traceback)

    def _refuse(self, name: str, error: BaseException) -> None:
        if torch.compiler.is_compiling():
            return
        with self._lock:
            try:
                with contextlib.suppress(PeerError):  # The caller raises its own error.
                    self._recover(name)
                    self._transport.raise_if_failed()
                    super()._refuse(name, error)
            finally:
                self._tally.count_error()

    def _has_failed(self) -> bool:
        return self._tally.just_raised or super()._has_failed()

    def _begin_call(self, name: str) -> Transport:
        if self._tally.just_raised or self._tally.is_behind() or not self._is_open():
            self._recover(name)
        return super()._begin_call(name)

    def _end_call(self, error: BaseException | None) -> None:
        if error is None:
            self._tally.returned += 1
            self._tally.just_raised = False
        else:
            self._tally.count_error()
            _reword(error)

    def _is_open(self) -> bool:
        return self.was_set_up and self._transport in open_transports

    def _live_group(self, name: str) -> object:
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"{name}: the buffer is closed in a forked child, which is no rank. "
                "Make the call in the parent process."
            )
        if (group := self._group()) is None:
            raise RuntimeError(
                f"{name}: the buffer was freed with its group. Use shared_buffer() of a live group."
            )
        return group

    def _recover(self, name: str) -> None:
        """Replaces the transport if it is closed, or if this rank has raised for its failure."""
        if self._is_open() and self._tally.just_raised and not self._transport.reported:
            self._compare_refusals(name)
        if not self._is_open() or self._transport.reported:
            self._set_up(name)
        if self._tally.is_behind():
            raise PeerError(
                f"{name}: this call has already failed on another rank, whose output shows why. "
                "Handle it as that rank did; the group's buffer works again."
            )

    def _compare_refusals(self, name: str) -> None:
        """A refusal by all ranks is harmless. One by this rank alone was its share of a failure."""
        try:
            self._transport.compare_refusals(name)
        except BaseException as error:
            self._transport.fail(name, error)
            if not isinstance(error, PeerError):
                raise

    def _set_up(self, name: str) -> None:
        members, device = groups.resolve(self._live_group(name)), self._device
        if is_capturing(device):
            raise RuntimeError(
                f"{name}: the group's buffer cannot be set up while a CUDA graph is captured. "
                "Run one step on all ranks first."
            )
        if self._is_open():  # First, since its memory may be needed.
            self._transport.drain()
            close_unless_captured(self._transport)
        breaks_graphs = self._is_open()
        self._raise_if_gone(name)
        with members.reporting():
            timeout = members.timeout(device)
            validate(members.world, resolve_device(device), "auto", timeout, None)
            record = {**describe_rank(device, "auto", 0), **self._tally.record()}
        sockets = Sockets(members, record, timeout, lambda: self._raise_if_gone(name))
        # If the set-up ends well on a peer only, that peer goes by this lifeline from now on.
        self._drop_lifelines(slice(1, None))
        self._lifelines.append(sockets.lifeline())
        self._use(connect(sockets, device))
        self.was_set_up = True
        self._drop_lifelines(slice(-1))
        if not self._tally.compare(sockets.records):
            _warn(
                f"{name}: the group's buffer was replaced after a failure that reached the ranks "
                "in different calls, so they may have skipped different batches. After an "
                "exception, have them agree on the batch to go on with."
            )
        if breaks_graphs:
            _warn(
                f"{name}: the group's buffer was replaced after a failure. CUDA graphs that were "
                "captured before give NaN from now on; capture them again."
            )

    def _raise_if_gone(self, name: str) -> None:
        if not self.was_set_up:
            return
        if gone := set.intersection(*(each.hung_up() for each in self._lifelines)):
            raise PeerError(
                f"{name}: {failures.name_ranks(sorted(gone))} {failures.DIED}, unless it destroyed "
                "the group. Go on with a group of the ranks that are left."
            )

    def _drop_lifelines(self, which: slice) -> None:
        for each in self._lifelines[which]:
            each.close()
        del self._lifelines[which]


@contextlib.contextmanager
def _reworded() -> Iterator[None]:
    try:
        yield
    except PeerError as error:
        _reword(error)
        raise


def _reword(error: BaseException) -> None:
    if isinstance(error, PeerError):
        error.args = (failures.for_shared_buffer(str(error)),)


def _warn(text: str) -> None:
    warnings.warn(text, RuntimeWarning, stacklevel=2)
