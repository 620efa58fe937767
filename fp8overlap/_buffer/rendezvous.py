"""A meeting of all ranks' hosts that blocks none of them for long.

Each rank announces itself with a serial number, and waits a bounded time for the others. It then
reports the numbers that it saw, or that it has left. The ranks have met if all reports are equal.
Only a rank that saw everyone waits for the reports, and those are due within the same bound.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable

from .._errors import PeerError
from . import failures
from .deadline import wait_until
from .groups import Record
from .sockets import Sockets

_serials = itertools.count()


def meet(sockets: Sockets, call: str, limit_s: float, check: Callable[[], None]) -> bool:
    """Whether all ranks are here. If it is true on one rank, it is on all.

    After a meeting the ranks must wait for each other once more before they start the next, whose
    notices replace these. ``check`` is called while waiting, and may raise.
    """
    serial = next(_serials)
    seen: list[int] = []

    def notices() -> dict[int, Record]:
        check()
        return sockets.notices(call)

    def all_are_here() -> bool:
        # A peer that has reported is still here if it saw this rank.
        here = {
            peer: notice["serial"]
            for peer, notice in notices().items()
            if "seen" not in notice or (notice["seen"] and notice["seen"][sockets.rank] == serial)
        }
        if len(here) == len(sockets.peers):
            seen.extend(here.get(rank, serial) for rank in range(sockets.world))
        return bool(seen)

    def undecided() -> list[int]:
        return [peer for peer, notice in notices().items() if notice == {"serial": seen[peer]}]

    sockets.post({"serial": serial})
    try:
        wait_until(all_are_here, limit_s)
    finally:
        sockets.post({"serial": serial, "seen": seen})
    if not seen:
        return False
    if not wait_until(lambda: not undecided(), sockets.timeout):
        raise PeerError(failures.stalled(call, undecided(), sockets.timeout))
    return all(notice.get("seen") == seen for notice in notices().values())


def hear_the_same(sockets: Sockets, call: str, fact: int, gives_up: Callable[[], bool]) -> bool:
    """Tells the peers a number, and waits until all have told the same one or ``gives_up`` says so.

    Each rank counts these calls, so a peer's earlier number is never taken for its present one. One
    rank may give up while another does not.
    """
    sockets.num_facts += 1
    # To ``meet`` this says that the rank has left.
    notice: Record = {"serial": -1, "seen": [], "fact": [sockets.num_facts, fact]}
    sockets.post(notice)

    def are_the_same() -> bool:
        return list(sockets.notices(call).values()) == [notice] * len(sockets.peers)

    with contextlib.suppress(PeerError):  # The caller's next call on the buffer reports it.
        return wait_until(lambda: are_the_same() or gives_up(), math.inf) and are_the_same()
    return False
