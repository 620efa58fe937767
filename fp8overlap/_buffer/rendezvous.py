"""A meeting of all ranks' hosts that blocks none of them for long.

Each rank announces itself with a serial number, and waits a bounded time for the others. It then
reports the numbers that it saw, or that it has left. The ranks have met if all reports are equal.
Only a rank that saw everyone waits for the reports, and those are due within the same bound.
"""

from __future__ import annotations

import itertools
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
