"""The protocol's rules by name, and the checks of those that need no ordering between ranks."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from fp8overlap._schedule.memory import EVERY, HEAP, OWN, SCRATCH, View
from fp8overlap._schedule.steps import (
    MAIN,
    MAX_CHANNELS,
    Begin,
    Copy,
    Exchange,
    Finish,
    Pattern,
    Place,
    RecordEvent,
    Schedule,
    Share,
    Signal,
    SmallCollective,
    Step,
    StreamWaitFlag,
    WaitEvent,
)
from fp8overlap._schedule.topology import Route

from .effects import all_effects, awaited
from .ledger import runs


class Rule(enum.Enum):
    ARRIVAL = "no read before the data arrived"
    OVERWRITE = "no overwrite before the reader finished"
    BOUNDS = "steps stay within their memory"
    FLAGS = "flags are one-slot semaphores"
    SIGNATURE = "every pair of ranks signals in every call"
    STREAMS = "side streams fork from and join the main stream"
    PERMUTATION = "each step is a permutation of the ranks"
    OUTPUTS = "outputs are completely written, and are NaN if the call fails"
    DEADLOCK = "no deadlock"
    WAITING = "a kernel on all SMs waits only in an attempt, which a later step completes"
    FORM = "steps are well formed"


class ProtocolError(Exception):
    def __init__(self, rule: Rule, details: str) -> None:
        super().__init__(f"{details}. The rule: {rule.value}.")
        self.rule = rule


def describe(rank: int, index: int, step: Step) -> str:
    return f"rank {rank}'s step {index} ({type(step).__name__} on stream {step.stream})"


def check_streams(rank: int, steps: Sequence[Step]) -> None:
    """Events alone must tie all streams to MAIN, at both ends, as graph capture demands.

    So a call is done with its scratch memory and the caller's tensors when MAIN leaves it.
    """
    pasts = {MAIN: 0}
    events: dict[int, int] = {}
    for index, step in enumerate(steps):
        past = pasts.get(step.stream)
        if isinstance(step, WaitEvent):
            if step.event not in events:
                details = f"{describe(rank, index, step)} awaits an event that is not yet recorded"
                raise ProtocolError(Rule.STREAMS, details)
            past = (past or 0) | events[step.event]
        elif past is None:
            details = f"{describe(rank, index, step)} is on a stream that has not forked"
            raise ProtocolError(Rule.STREAMS, details)
        pasts[step.stream] = past | 1 << index
        if isinstance(step, RecordEvent):
            events[step.event] = pasts[step.stream]
    for index, step in enumerate(steps):
        if not pasts[MAIN] >> index & 1:
            details = f"{describe(rank, index, step)} may still run when the call has returned"
            raise ProtocolError(Rule.STREAMS, details)


def check_form(rank: int, world: int, route: Route, steps: Sequence[Step]) -> None:
    """Each step must be one that the executors can run on this route."""
    for index, step in enumerate(steps):
        if flaw := _flag_flaw(rank, world, step) or _transfer_flaw(rank, world, route, step):
            raise ProtocolError(Rule.FORM, f"{describe(rank, index, step)} {flaw}")


def _flag_flaw(rank: int, world: int, step: Step) -> str | None:
    wrong = Place.POLLED if isinstance(step, StreamWaitFlag) else Place.STREAMED
    if any(flag.place == wrong for flag in awaited(step)):
        return f"waits for a {wrong.name} flag"
    # A step that stores to the peers announces that to all of them, and any other tells its rank.
    told = EVERY if isinstance(step, Begin | Share) else rank
    raised = [(told, effect.signal) for effect in all_effects(step) if effect.signal]
    for peer, flag in [(step.peer, step.flag)] if isinstance(step, Signal) else raised:
        local = flag.place == Place.LOCAL
        reachable = 0 <= peer < world or (peer, flag.place) == (EVERY, Place.POLLED)
        if local != (peer == rank) or not (local or flag.index == rank) or not reachable:
            return f"cannot raise {flag} on rank {peer}"
        if not (0 <= flag.channel < MAX_CHANNELS and 0 <= flag.index < world):
            return f"raises {flag}, which does not exist"
    return None


def _transfer_flaw(rank: int, world: int, route: Route, step: Step) -> str | None:
    collective = route == "collective"
    if isinstance(step, Exchange):
        views = (step.source, step.target)
        if not collective or any(v.region != SCRATCH or len(runs(v)) > 1 for v in views):
            return "needs the collective route, and dense scratch memory"
    if isinstance(step, SmallCollective) and (route, step.stream) != ("direct", MAIN):
        return "needs the direct route, and the main stream"
    pieces = all_effects(step)
    if any(view and view.rank != OWN for effect in pieces for view in effect.reads):
        return "reads a peer's memory"
    remote = [view for effect in pieces for view in effect.writes if view and view.rank != OWN]
    if collective and (remote or (isinstance(step, Signal) and step.peer != rank)):
        return "reaches for a peer on the collective route"
    for view in remote:
        to_all = view.rank == EVERY and isinstance(step, Begin | Share)
        if view.region != HEAP or view.rank == rank or not (to_all or 0 <= view.rank < world):
            return "does not write into a peer's heap"
    pairs: Sequence[tuple[View, View]] = step.stores if isinstance(step, Begin | Share) else ()
    for source, target in [(step.source, step.target)] if isinstance(step, Copy) else pairs:
        if (source.rows, source.cols, source.type) != (target.rows, target.cols, target.type):
            return f"copies {source} to {target}, which differ in shape or type"
    return None


_Communicating = Begin | Finish | Exchange | SmallCollective


def _is_framed(steps: Sequence[Step]) -> bool:
    found = [step for step in steps if isinstance(step, _Communicating)]
    small = [index for index, step in enumerate(found) if isinstance(step, SmallCollective)]
    if any(isinstance(step, SmallCollective) and step.is_call for step in found):
        return len(found) == 1
    frame = [(type(step), step.stream) for step in found if isinstance(step, Begin | Finish)]
    return frame == [(Begin, MAIN), (Finish, MAIN)] and not {0, len(found) - 1} & {*small}


def check_frames(schedules: Sequence[Schedule]) -> None:
    """All ranks open and close the call, or it is local to each. Their heaps grow together."""
    steps = [step for schedule in schedules for step in schedule.steps]
    communicates = any(isinstance(step, _Communicating) for step in steps)
    for rank, schedule in enumerate(schedules):
        if communicates and not _is_framed(schedule.steps):
            details = f"rank {rank} needs one Begin and then one Finish on the main stream"
            raise ProtocolError(Rule.FORM, f"{details}, or one small collective that is the call")
        if schedule.heap_bytes != schedules[0].heap_bytes:
            raise ProtocolError(Rule.FORM, f"ranks 0 and {rank} ask for heaps of different sizes")


def agree(step: SmallCollective, rank: int, first: SmallCollective) -> bool:
    """Whether a rank's small collective has the right rows, and is the same as the first rank's."""

    def shared(each: SmallCollective) -> tuple[object, ...]:
        out = each.out.data
        rows = each.rows or out.rows
        return each.pattern, rows, out.cols, out.type, each.out.scaling, each.channel, each.is_call

    rows = step.source.data.rows, step.out.data.rows
    if step.pattern in (Pattern.GATHER, Pattern.SCATTER):
        own, whole = rows if step.pattern == Pattern.GATHER else rows[::-1]
        fits = (own, whole) == (step.rows[rank], sum(step.rows))
    else:
        fits = rows[0] == rows[1]
    return fits and shared(step) == shared(first)


def check_permutations(schedules: Sequence[Schedule]) -> None:
    """No two ranks send to one receiver at the same step. A signal to a peer ends a step."""
    senders: dict[tuple[int, int], int] = {}
    for rank, schedule in enumerate(schedules):
        count = 0
        for step in schedule.steps:
            peer = step.peer if isinstance(step, Signal) else OWN
            peer = step.target.rank if isinstance(step, Copy) else peer
            if peer not in (OWN, rank):
                other = senders.setdefault((count, peer), rank)
                if other != rank:
                    details = f"send {count} of ranks {other} and {rank} goes to rank {peer}"
                    raise ProtocolError(Rule.PERMUTATION, details)
                count += isinstance(step, Signal)
