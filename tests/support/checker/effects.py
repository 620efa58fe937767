"""What each data step waits for, reads, writes and signals. Its writes may be a peer's memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fp8overlap._schedule import steps
from fp8overlap._schedule.memory import Operand, View
from fp8overlap._schedule.sources import Activated, Normalized, Source
from fp8overlap._schedule.steps import Flag


class Effect(NamedTuple):
    """A piece of a step: wait, then read and write, then signal. None stands for nothing."""

    wait: Flag | None = None
    reads: Iterable[View | None] = ()
    writes: Iterable[View | None] = ()
    #: Written with nothing that a later step may use.
    spoils: Iterable[View] = ()
    #: Raised on this rank if it is LOCAL, and otherwise on every peer.
    signal: Flag | None = None


def effects(step: steps.DataStep | steps.Begin) -> list[Effect]:
    """A step's pieces. Those of ``FusedGemm`` run side by side, all others one after another."""
    match step:
        case steps.StreamWaitFlag() | steps.KernelWaitFlag():
            return [Effect(flag) for flag in step.flags]
        case steps.Begin() | steps.Share():
            sources, targets = ([store[side] for store in step.stores] for side in (0, 1))
            return [Effect(reads=sources, writes=targets, signal=step.announce)]
        case steps.Copy():
            return [Effect(reads=[step.source], writes=[step.target])]
        case steps.Zero():
            return [Effect(writes=[step.target])]
        case steps.Repack():
            return [_move(move, step.accumulate) for move in step.moves]
        case steps.Gemm():
            weight, bias, out = step.product
            reads = [*views_of(step.x), *views_of(weight), bias, out if step.accumulate else None]
            return [Effect(reads=reads, writes=[out], spoils=[step.workspace, step.staging])]
        case steps.FusedGemm():
            return [_shard(step, shard) for shard in step.shards]
        case steps.Reduce():
            parts = zip(step.waits, map(views_of, step.parts), strict=True)
            last = Effect(reads=[step.bias], writes=[step.out])
            return [*(Effect(flag, reads) for flag, reads in parts), last]
        case steps.Rescale():
            old = step.out if step.accumulate else None
            reads = [*views_of(step.source), step.factors, step.bias, old]
            return [Effect(reads=reads, writes=[step.out])]
        case steps.SetScalar():
            return [Effect(writes=[step.target])]
        case steps.SmallCast():
            target = steps.Target(step.target, given=step.given)
            return [_cast(steps.CastJob(Operand(step.source), target))]
        case steps.RowCast():
            return [_cast(steps.CastJob(step.source, steps.Target(step.target)))]
        case steps.Amax():
            return [Effect(reads=[step.history], writes=[step.reset]), *map(_amax, step.jobs)]
        case steps.Cast():
            return [_cast(job) for job in step.jobs]
        case steps.NormStatistics():
            x, scale, shift, _, mean, rstd = step.norm
            return [Effect(reads=[x, scale, shift], writes=[mean, rstd, step.partials])]
        case steps.NormGradient():
            reads = [*_inputs(step.norm._replace(bias=None)), step.grad, step.residual]
            return [Effect(reads=reads, writes=[step.out, step.weight_sums, step.bias_sums])]
        case steps.SumRows():
            return [
                Effect(reads=[source, target if step.accumulate else None], writes=[target])
                for source, target in step.sums
            ]
        case steps.UpdateAmaxHistory():
            return [Effect(reads=[step.history, *step.observed], writes=[step.history])]


def all_effects(step: steps.Step) -> list[Effect]:
    return effects(step) if isinstance(step, steps.DataStep | steps.Begin) else []


def awaited(step: steps.Step) -> list[Flag]:
    """The flags without which a step cannot end."""
    waits = () if is_attempt(step) else (effect.wait for effect in all_effects(step))
    return list(filter(None, waits))


def is_attempt(step: steps.Step) -> bool:
    return isinstance(step, steps.FusedGemm | steps.Reduce) and step.patience_us > 0


def views_of(operand: Operand) -> Iterator[View]:
    """A matrix and its scales. An empty matrix needs no scales."""
    data, scales = operand
    if data.num_bytes:
        yield data
        yield from [scales.grid] if scales else []


def _move(move: steps.Move, accumulate: bool) -> Effect:
    targets = move.target.pieces()
    return Effect(reads=[*move.source.pieces(), *targets * accumulate], writes=targets)


def _shard(step: steps.FusedGemm, shard: steps.Shard) -> Effect:
    reads = [view for operand in (shard.source, *step.weights) for view in views_of(operand)]
    writes = [piece for destination in shard.destinations for piece in destination.pieces()]
    return Effect(shard.wait, [*reads, *step.biases], [*writes, shard.scales], signal=shard.signal)


def _inputs(source: Source) -> list[View | None]:
    match source:
        case Normalized():
            return [source.x, source.weight, source.bias, source.mean, source.rstd]
        case Activated():
            return [source.x, source.factor, source.grad]
    return [*views_of(source)]


def _amax(job: steps.AmaxJob) -> Effect:
    raised = [job.by_row, job.by_col]
    return Effect(reads=[*_inputs(job.source), *raised], writes=[job.partials, *raised])


def _cast(job: steps.CastJob) -> Effect:
    reads = [*_inputs(job.source), job.observed, job.corrects.bounds if job.corrects else None]
    writes = [job.observed, job.sums]
    for target in filter(None, (job.rowwise, job.columnwise)):
        data, scales = target.operand
        reads.append(target.bounds)
        writes.append(data)
        (reads if target.given else writes).append(scales.grid if scales else None)
    return Effect(reads=reads, writes=writes)
