"""Puts failures into words: each message names the rank, the call and the cause."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from .._native import core

DIED = "died or exited. Its own output shows why"
_AFTERMATH = "This buffer is unusable now: close it and create a new one."
_SHARED_AFTERMATH = "The group's buffer is replaced once all ranks make their next call."
_SAME_CALLS = "All ranks must make the same calls, in the same order."
_MAX_ERROR_CHARS = 300


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:_MAX_ERROR_CHARS]


def name_ranks(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in ranks if rank >= 0) or "a peer"


def disagreement(calls: dict[int, str]) -> str:
    made = "; ".join(f"rank {rank} called {call or '?'}" for rank, call in sorted(calls.items()))
    return f"the ranks disagree: {made}. {_SAME_CALLS}"


def other_layers(call: str, identities: dict[int, int]) -> str:
    made = "; ".join(
        f"rank {rank} called number {identity & 0xFFFF} of {identity >> 16}"
        for rank, identity in sorted(identities.items())
        if identity
    )
    return (
        f"{call}: the ranks disagree on which layer of this shape they call. In the order in "
        f"which they were built, {made}. All ranks must build their layers in the same order, "
        "and call them in the same order."
    )


def stalled(call: str, ranks: Iterable[int], timeout: float) -> str:
    return (
        f"{call}: {name_ranks(ranks)} stalled: it did not do its part within {timeout:g} s. "
        f"{_SAME_CALLS} Raise `timeout` if one is only slow."
    )


def refused(call: str, rank: int, error: str) -> str:
    return f"{call}: rank {rank} refused its call, and raised {error}"


def with_aftermath(text: str) -> str:
    return text if text.endswith(_AFTERMATH) else f"{text.rstrip('.')}. {_AFTERMATH}"


def for_shared_buffer(text: str) -> str:
    """The same message, for users who did not create the buffer."""
    return text.replace(_AFTERMATH, _SHARED_AFTERMATH).replace("`timeout`", "the group's timeout")


def lead(count: int, other: int) -> int:
    """How far one count of calls is ahead of another. They have 16 bits, and wrap around."""
    return (count - other + 0x8000) % 0x10000 - 0x8000


def explain(control: core.Control) -> str:
    """What the control page says about its failure."""
    cause, culprit = control.failure
    if cause == core.Cause.RAISED:
        return with_aftermath(control.failure_note or "a peer raised an exception")
    # A GPU leaves no note, and this rank may not have begun the call that failed.
    mine = control.count_of(control.rank)
    first = max(range(control.world), key=lambda rank: lead(control.count_of(rank), mine))
    call = control.failure_note or control.call_of(first) or "a call"
    if cause == core.Cause.MISMATCH and (refuser := control.refuser()) >= 0:
        cause, culprit = core.Cause.REFUSED, refuser

    identities = {rank: control.identity_of(rank) for rank in range(control.world)}
    pairs = itertools.combinations(identities.values(), 2)
    other_layer = control.dissenter() < 0 and any(core.are_other_layers(*pair) for pair in pairs)
    if cause == core.Cause.MISMATCH and other_layer:
        text = other_layers(call, identities)
    elif cause == core.Cause.MISMATCH:
        count = control.count_of(max(control.dissenter(), 0))
        ranks = [rank for rank in range(control.world) if control.count_of(rank) == count]
        text = disagreement({rank: control.call_of(rank) for rank in ranks})
    elif cause == core.Cause.REFUSED:
        text = refused(call, culprit, control.note_of(culprit, cause))
    elif cause == core.Cause.GONE:
        text = f"{call}: {name_ranks([culprit])} {control.note_of(culprit, cause) or DIED}"
    elif cause == core.Cause.OVERLAP:
        text = (
            f"{call}: two calls on one buffer ran at the same time. Make each graph replay wait "
            "for the buffer's other calls, or give each stream its own buffer."
        )
    else:
        text = stalled(call, [culprit if culprit >= 0 else control.straggler()], control.timeout)
    return with_aftermath(text)
