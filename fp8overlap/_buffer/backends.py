"""Creates and ends the torch.distributed communicator that a collective transport owns.

It is no process group of torch's: creating one of those is a step for the whole world, and ending
one would end the user's.
"""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import os
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import torch.distributed as dist

from .. import _torch
from .._errors import PeerError
from . import failures
from .deadline import Deadline
from .sockets import Sockets

#: A communicator takes seconds to start, so it gets this long even under a shorter timeout.
START_S = 60.0
_POLL_S = 0.01
#: Gloo's clock runs on while the job is suspended, so it must never be the one that runs out.
_GLOO_LIMIT = datetime.timedelta(days=20)
#: This keeps torch from starting its NCCL watchdog, which answers a peer's death by blocking
#: further collectives for a minute and then ending the process. Exchanges are queued on the
#: current stream and return no work, so nothing ever blocks on one.
_NCCL_SETTINGS = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_NAN_CHECK": "0"}


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def serve_store(sockets: Sockets) -> dist.TCPStore:
    """A store for the ranks to meet in. Left to itself it would listen on every interface."""
    listener = socket.create_server((sockets.own_address(), 0))
    address, port = listener.getsockname()
    return dist.TCPStore(
        address, port, None, True, datetime.timedelta(seconds=START_S),
        wait_for_workers=False, master_listen_fd=listener.detach(),
    )  # fmt: skip


def create(sockets: Sockets, address: str, port: int, on_gpu: bool) -> Any:
    """NCCL or Gloo, over the store at that address. The buffer's own timeout runs out first."""
    store = dist.TCPStore(address, port, None, False, datetime.timedelta(seconds=START_S))
    if on_gpu:
        if not dist.is_nccl_available():
            raise RuntimeError("this build of torch has no NCCL")
        options = _torch.nccl_options(datetime.timedelta(seconds=sockets.timeout + START_S))
        with _environment(_NCCL_SETTINGS):
            return dist.ProcessGroupNCCL(store, sockets.rank, sockets.world, options)
    gloo: Any = dist.ProcessGroupGloo
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return gloo(store, sockets.rank, sockets.world, _GLOO_LIMIT)
    options = _torch.gloo_options(_GLOO_LIMIT, gloo.create_device(hostname=sockets.own_address()))
    return gloo(store, sockets.rank, sockets.world, options)


def run_watched(sockets: Sockets, action: Callable[[], None]) -> None:
    """Runs an action that blocks until all ranks do, and abandons it if one of them will not.

    No backend can be interrupted while it connects, so the action gets a thread of its own.
    """
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            action()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    limit_s = max(sockets.timeout, START_S)
    deadline = Deadline(limit_s)
    threading.Thread(target=run, name="fp8overlap-connect", daemon=True).start()
    while not wait([outcome], _POLL_S).done:
        answers = sockets.peek("UserBuffer")
        if errors := [answer["error"] for answer in answers.values() if answer["error"]]:
            raise PeerError(errors[0])
        if deadline.passed():
            raise PeerError(failures.stalled("UserBuffer", [], limit_s))
    outcome.result()


def abandon(*objects: object) -> None:
    """Keeps objects whose destructors would wait from ever being destroyed, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))
