"""A time limit that stands still while the process is suspended."""

from __future__ import annotations

import time
from collections.abc import Callable

#: The most that the time between two looks at a deadline counts. The native watchdog has the same.
_MAX_GAP_S = 0.5
_POLL_S = 0.0002


class Deadline:
    """For a loop that asks ``passed`` several times a second.

    A longer gap means that the process was stopped, as when a scheduler suspends the job. Its peers
    were stopped too, so that time is not held against them.
    """

    def __init__(self, limit_s: float) -> None:
        self._left_s, self._looked_at = limit_s, time.monotonic()

    def passed(self) -> bool:
        now = time.monotonic()
        self._left_s -= min(now - self._looked_at, _MAX_GAP_S)
        self._looked_at = now
        return self._left_s < 0


def wait_until(is_done: Callable[[], bool], limit_s: float) -> bool:
    """Polls, so that Ctrl-C works. False if the time ran out."""
    deadline = Deadline(limit_s)
    while not is_done():
        if deadline.passed():
            return False
        time.sleep(_POLL_S)
    return True
