"""What each data step waits for, reads, writes and signals. Its writes may be a peer's memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fp8overlap._schedule import expert_steps, model_steps, steps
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
            rows, copies = step.spread or (None, None)
            writes = [view for each in (step.target, copies) if each for view in views_of(each)]
            return [Effect(reads=[*_inputs(step.source), step.end, rows], writes=writes)]
        case steps.Amax():
            return [Effect(reads=[step.history], writes=[step.reset]), *map(_amax, step.jobs)]
        case steps.Cast():
            return [_cast(job) for job in step.jobs]
        case steps.NormStatistics():
            x, scale, shift, _, mean, rstd = step.norm
            return [Effect(reads=[x, scale, shift], writes=[mean, rstd, step.partials])]
        case steps.NormCast():
            x, scale, shift, _, mean, rstd = step.norm
            return [Effect(reads=[x, scale, shift], writes=[mean, rstd, *views_of(step.target)])]
        case steps.SplitGemm():
            return [
                Effect(
                    reads=[*views_of(step.x), *views_of(weight), bias, step.addend], writes=[out]
                )
                for weight, bias, out in step.products
            ]
        case steps.Attend():
            cache, new = [step.keys, step.values], [step.key, step.value, step.position]
            writes = [step.out, *(cache if step.position else ())]
            return [Effect(reads=[step.query, step.mask, *cache, *new], writes=writes)]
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
        case model_steps.RotateHeads():
            return [
                Effect(reads=[x, grad, weight, step.cos, step.sin], writes=[out, sums])
                for x, grad, out, weight, sums in step.parts
            ]
        case model_steps.LogSumExp():
            return [Effect(reads=[step.logits, step.targets], writes=[step.totals, step.chosen])]
        case model_steps.LogSumExpGradient():
            return [Effect(reads=step[1:-1], writes=[step.out])]
    return [_expert_effect(step)]


def _expert_effect(step: expert_steps.ExpertStep) -> Effect:
    """Whole matrices are named, although only their rows up to the last group's end are touched."""
    match step:
        case expert_steps.Route():
            writes = [step.ends, step.rows, step.choices]
            return Effect(reads=[step.ids.matrix], writes=writes, spoils=[step.counts])
        case expert_steps.CheckOffsets():
            return Effect(reads=[step.offsets], writes=[step.ends, step.out])
        case expert_steps.SpreadRows():
            rows, target = step.spread
            return Effect(reads=[*views_of(step.source), rows], writes=[*views_of(target)])
        case expert_steps.LargestScales():
            tables = [(job.scales, job.groups.ends, job.groups.choices) for job in step.jobs]
            return Effect(reads=sum(tables, ()), writes=[job.target for job in step.jobs])
        case expert_steps.GroupCast():
            data, *scales = views_of(step.target.operand)
            reads = [*views_of(step.source), step.groups.ends, step.groups.choices]
            if step.target.operand.scaling == "tensor":
                return Effect(reads=reads + scales, writes=[data])
            return Effect(reads=reads, writes=[data, *scales])
        case expert_steps.GroupedGemm():
            reads = [*views_of(step.x), *views_of(step.weight.operand), step.ends]
            ids = step.few_rows and step.few_rows.ids
            return Effect(reads=[*reads, ids and ids.matrix], writes=[step.out])
        case expert_steps.GroupedWeightGrad():
            reads = [*views_of(step.grad.operand), *views_of(step.x.operand), step.ends]
            return Effect(reads=reads + [step.out] * step.accumulate, writes=[step.out])
        case expert_steps.ActivationGradient():
            results = [
                view for each in (step.value, *step.grads) if each for view in views_of(each)
            ]
            reads = [*_inputs(step.source), step.end, step.choices, step.weights]
            return Effect(reads=reads, writes=[*results, step.weight_grads])
        case expert_steps.Combine():
            return Effect(reads=[step.source, step.rows, step.weights], writes=[step.out])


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
