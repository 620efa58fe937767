"""Lets the cast of a layer's weights share its launches with that of the other operand.

Each launch saved is worth about 5 us on the host and 2 us on the GPU. That outweighs, at any size,
finding only one of the two matrices in L2 after the measuring pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .builder import Builder
from .memory import Operand
from .steps import Amax, Cast, Step

A = TypeVar("A")
B = TypeVar("B")


def plan_jointly(builder: Builder, weights: Callable[[], A], other: Callable[[], B]) -> tuple[A, B]:
    """Calls two planners whose steps do not depend on each other, and interleaves those.

    Each planner's steps keep their order. ``weights`` must not free scratch that ``other`` reuses.
    """
    with builder.held_back() as early:
        first = weights()
    with builder.held_back() as late:
        second = other()
    for step in early:
        for index, partner in enumerate(late):
            if joint := _joint(step, partner):
                builder.add(*late[:index], joint)
                late = late[index + 1 :]
                break
        else:
            builder.add(step)
    builder.add(*late)
    return first, second


def _joint(first: Step, second: Step) -> Step | None:
    """One step for both, if a single launch can do it."""
    match first, second:
        case Amax(history=None), Amax(history=None, reset=None) if _are_alike(first, second):
            return first._replace(jobs=first.jobs + second.jobs)
        case Cast(), Cast() if first.power_of_two == second.power_of_two and _are_alike(
            first, second
        ):
            # It starts with the matrix that was measured last, which is still in L2.
            return first._replace(jobs=second.jobs + first.jobs)
    return None


def _are_alike(*steps: Amax | Cast) -> bool:
    """Whether they read only stored matrices, and all of one type."""
    sources = [job.source for step in steps for job in step.jobs]
    types = {source.data.type if isinstance(source, Operand) else None for source in sources}
    return len(types) == 1 and None not in types
