"""Counts how a rank's calls ended, so that ranks which come back from a failure stay in step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .groups import Record


class Tally:
    def __init__(self) -> None:
        #: The calls that have raised on this rank; and at the last set-up, the most of any rank.
        self.errors = self.peers_errors = 0
        #: The calls that have returned since the last set-up.
        self.returned = 0
        #: Whether no call has returned since the last one raised.
        self.just_raised = False
        #: Whether the program closed the buffer over an exception of its own.
        self.raised_elsewhere = False

    def is_behind(self) -> bool:
        return self.errors < self.peers_errors

    def count_error(self) -> None:
        self.errors += 1
        self.just_raised = True

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a wait for queued calls. Its exception counts as that of the last of them."""
        try:
            yield
        except BaseException:
            if not self.just_raised:
                self.returned -= 1
                self.count_error()
            raise

    def record(self) -> Record:
        return {"errors": self.errors, "returned": self.returned}

    def compare(self, records: list[Record]) -> bool:
        """Takes all ranks' records at a set-up. False if they raised in different calls."""
        self.peers_errors = max(each.get("errors", 0) for each in records)
        if self.raised_elsewhere and self.is_behind():
            self.errors += 1  # The peers' PeerError was their share of that exception.
        self.returned, self.raised_elsewhere = 0, False
        return len({each.get("returned", 0) for each in records}) == 1
