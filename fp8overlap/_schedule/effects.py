"""What the steps that stay on one rank read, write, wait for and signal, for the checker."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .memory import Operand, View
from .steps import (
    Amax,
    Cast,
    Copy,
    Flag,
    Fused,
    Gemm,
    Poll,
    Product,
    Reduce,
    Step,
    UpdateAmaxHistory,
    Wait,
    Zero,
)

LocalStep = Wait | Poll | Copy | Zero | Gemm | Fused | Reduce | Amax | Cast | UpdateAmaxHistory


class Effect(NamedTuple):
    """A piece of a step: wait, then read and write, then signal. None stands for nothing."""

    wait: Flag | None = None
    reads: Iterable[View | None] = ()
    writes: Iterable[View | None] = ()
    #: Written with nothing that a later step may use.
    spoils: Iterable[View] = ()
    signal: Flag | None = None


def awaited(step: Step) -> list[Flag]:
    """The flags without which a step cannot end."""
    if isinstance(step, Wait | Poll):
        return list(step.flags)
    return [flag for flag in step.waits if flag] if isinstance(step, Fused | Reduce) else []


def effects(step: LocalStep) -> list[Effect]:
    """A step's pieces. Those of ``Fused`` run side by side, all others one after another."""
    match step:
        case Wait() | Poll():
            return [Effect(flag) for flag in step.flags]
        case Copy():
            return [Effect(reads=[step.source], writes=[step.target])]
        case Zero():
            return [Effect(writes=[step.target])]
        case Gemm():
            out = step.product.out
            reads = [*_views(step.x), *_factors(step.product), out if step.accumulate else None]
            return [Effect(reads=reads, writes=[out], spoils=[step.workspace, step.staging])]
        case Fused():
            return [_shard(step, position) for position in range(len(step.order))]
        case Reduce():
            parts = zip(step.waits, map(_views, step.parts), strict=True)
            last = Effect(reads=[step.bias], writes=[step.out])
            return [*(Effect(flag, reads) for flag, reads in parts), last]
        case Amax():
            raised = [step.by_row, step.by_col]
            reads = [*_views(step.source), step.history, *raised]
            return [Effect(reads=reads, writes=[step.partials, step.reset, *raised])]
        case Cast():
            return [_cast(step)]
        case UpdateAmaxHistory():
            return [Effect(reads=[step.history, *step.observed], writes=[step.history])]


def _views(operand: Operand) -> Iterator[View]:
    """A matrix and the scales of all its shards. An empty matrix needs no scales."""
    data, scales = operand
    if not data.num_bytes:
        return
    yield data
    if scales and scales.shard_rows:
        for shard in range(data.rows // scales.shard_rows):
            yield scales.grid._replace(offset=scales.grid.offset + shard * scales.shard_stride * 4)
    elif scales:
        yield scales.grid


def _factors(product: Product) -> list[View | None]:
    return [*_views(product.weight), product.bias]


def _shard(step: Fused, position: int) -> Effect:
    shard, size, signal = step.order[position], step.shard_rows, step.signals[position]
    start = min(shard * size, step.x.data.rows)
    rows = min(size, step.x.data.rows - start)
    x = step.own if step.own and position == 0 else step.x.take_rows(start, rows)
    reads: list[View | None] = [*_views(x)]
    writes: list[View] = []
    for product in step.products:
        reads += _factors(product)
        if step.wire and signal:
            writes += _views(step.wire_of(shard).take_rows(0, rows))
        elif step.segment_rows < size:
            segment, period = step.segment_rows, step.segment_rows * len(step.order)
            firsts = range(shard * segment, product.out.rows, period)
            writes += (product.out.take_rows(first, segment) for first in firsts)
        else:
            writes.append(product.out.take_rows(start, rows))
    return Effect(step.waits[position], reads, writes, signal=signal)


def _cast(step: Cast) -> Effect:
    reads, writes = [*_views(step.source), step.observed], [step.observed]
    for target in filter(None, (step.straight, step.transposed)):
        data, scales = target.operand
        reads.append(target.bounds)
        writes.append(data)
        (reads if target.given else writes).append(scales.grid if scales else None)
    return Effect(reads=reads, writes=writes)
