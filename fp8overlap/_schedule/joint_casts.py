"""Lets the cast of a layer's weights share its launches with that of the other operand.

Each launch saved is worth about 5 us on the host and 2 us on the GPU. That outweighs finding only
one of the two matrices in L2 after the measuring pass.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .builder import Builder
from .memory import BLOCK, Operand, ceil_div
from .sources import matrix_of
from .steps import Amax, Cast, Step

A = TypeVar("A")
B = TypeVar("B")

#: So many thread blocks without work cost about what a launch does.
_IDLE_BLOCKS = 4096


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
        case Amax(history=None), Amax(history=None, reset=None):
            joint: Amax | Cast = first._replace(jobs=first.jobs + second.jobs)
        case Cast(), Cast() if first.power_of_two == second.power_of_two:
            # It starts with the matrix that was measured last, which is still in L2.
            joint = first._replace(jobs=second.jobs + first.jobs)
        case _:
            return None
    return joint if _suit_one_launch(first, second) else None


def _suit_one_launch(*steps: Amax | Cast) -> bool:
    """Whether they read only stored matrices, of one type and of similar sizes."""
    sources = [job.source for step in steps for job in step.jobs]
    types = {source.data.type if isinstance(source, Operand) else None for source in sources}
    added_blocks = _num_blocks(*steps) - sum(map(_num_blocks, steps))
    return len(types) == 1 and None not in types and added_blocks <= _IDLE_BLOCKS


def _num_blocks(*steps: Amax | Cast) -> int:
    """A launch gives each of its matrices as many thread blocks as the largest has tiles."""
    matrices = [matrix_of(job.source) for step in steps for job in step.jobs]
    tiles = [ceil_div(each.rows, BLOCK) * ceil_div(each.cols, BLOCK) for each in matrices]
    return len(tiles) * max(tiles, default=0)
