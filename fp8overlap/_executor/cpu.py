"""The local steps on CPU memory. The CUDA kernels compute the same values."""

from __future__ import annotations

import functools
import re

import torch

from .._schedule import steps
from .._schedule.memory import BLOCK, Operand, Scales, Segments, View
from .._schedule.sources import is_stored_or_value
from .cpu_experts import ExpertMachine
from .cpu_memory import largest_magnitude
from .cpu_model import ModelMachine


@functools.cache
def _method_for(kind: str) -> str:
    return "run" + re.sub(r"(?=[A-Z])", "_", kind).lower()


class Machine(ExpertMachine, ModelMachine):
    """Runs steps on the regions at ``addresses``. Subclasses add what reaches the peers.

    It shares no code with the CUDA executor or the checker, so each is a test of the others.
    """

    def _load(self, source: Segments) -> torch.Tensor:
        return torch.cat([self.tensor(piece) for piece in source.pieces()])

    def _save(self, values: torch.Tensor, target: Segments) -> None:
        for piece, rows in zip(target.pieces(), values.chunk(target.repeats), strict=True):
            self.tensor(piece).copy_(rows)

    def run(self, step: steps.Step) -> None:
        getattr(self, _method_for(type(step).__name__))(step)

    def wait_for(self, flag: steps.Flag | None) -> None:
        """Returns once a flag is up. Without peers there is nothing to wait for."""

    def run_record_event(self, step: steps.RecordEvent) -> None:
        """Steps run one at a time, so they are in order already."""

    def run_wait_event(self, step: steps.WaitEvent) -> None:
        """See ``run_record_event``."""

    def run_stream_wait_flag(self, step: steps.StreamWaitFlag | steps.KernelWaitFlag) -> None:
        for flag in step.flags:
            self.wait_for(flag)

    run_kernel_wait_flag = run_stream_wait_flag

    def run_share(self, step: steps.Share | steps.Begin) -> None:
        for source, target in step.stores:
            self.tensor(target).copy_(self.tensor(source))

    def run_copy(self, step: steps.Copy) -> None:
        self.tensor(step.target).copy_(self.tensor(step.source))

    def run_zero(self, step: steps.Zero) -> None:
        self.tensor(step.target).zero_()

    def run_repack(self, step: steps.Repack) -> None:
        for source, target in step.moves:
            values, like = self._load(source), target.first
            padded = values.new_zeros(like.rows * target.repeats, like.cols)
            rows, cols = map(min, values.shape, padded.shape)
            padded[:rows, :cols] = values[:rows, :cols]
            self._save(padded.float() + self._load(target) if step.accumulate else padded, target)

    def _multiply(self, x: Operand, weight: Operand, bias: View | None) -> torch.Tensor:
        result = self.values(x) @ self.values(weight).t()
        return result + self.tensor(bias) if bias else result

    def run_gemm(self, step: steps.Gemm) -> None:
        weight, bias, out = step.product
        result = self._multiply(step.x, weight, bias)
        self.tensor(out).copy_(result + self.tensor(out) if step.accumulate else result)

    def run_split_gemm(self, step: steps.SplitGemm) -> None:
        for weight, bias, out in step.products:
            result = self._multiply(step.x, weight, bias)
            self.tensor(out).copy_(result + self.tensor(step.addend) if step.addend else result)

    def run_attend(self, step: steps.Attend) -> None:
        shape = (step.query.rows, step.kv_heads, -1, step.keys.cols)
        keys, values = (self.tensor(each).view(shape) for each in (step.keys, step.values))
        if step.key and step.value and step.position:
            last = int(self.tensor(step.position)) - step.first_position
            keys, values = keys[:, :, : last + 1], values[:, :, : last + 1]
            for cache, new in ((keys, step.key), (values, step.value)):
                cache[:, :, last:] = self.tensor(new).reshape(shape)
        scores = self.tensor(step.query).float().reshape(shape) @ keys.float().mT * step.scale
        is_seen = torch.ones_like(scores, dtype=torch.bool)
        if step.mask:
            is_seen = self.tensor(step.mask).view(torch.uint8)[:, None, None, : keys.shape[2]] != 0
        shares = scores.where(is_seen, -torch.inf).softmax(-1).where(is_seen, 0)
        self.tensor(step.out).copy_((shares @ values.float()).flatten(1))

    def run_fused_gemm(self, step: steps.FusedGemm) -> None:
        if step.patience_us:
            return  # An attempt may leave all of its work.
        for shard in step.shards:
            self.wait_for(shard.wait)
            for weight, bias, out in zip(
                step.weights, step.biases, shard.destinations, strict=True
            ):
                result = self._multiply(shard.source, weight, bias)
                if shard.scales:
                    target = steps.Target(Operand(out.first, Scales("1x128", shard.scales)))
                    self._store(result, target, False, 1.0)
                else:
                    self._save(result, out)

    def run_reduce(self, step: steps.Reduce) -> None:
        if step.patience_us:
            return  # An attempt may leave all of its work.
        # Adding to -0.0 changes nothing, not even a zero's sign.
        shape, start = (step.out.rows, step.out.cols), -0.0 if step.parts else 0.0
        total = torch.full(shape, start, dtype=torch.float32, device="cpu")
        for part, flag in zip(step.parts, step.waits, strict=True):
            self.wait_for(flag)
            total += self.values(part)
        self.tensor(step.out).copy_(total + self.tensor(step.bias) if step.bias else total)

    def run_rescale(self, step: steps.Rescale) -> None:
        result = self.values(step.source)
        if step.factors:
            result = result * self.tensor(step.factors)
        for term in filter(None, (step.bias, step.out if step.accumulate else None)):
            result = result + self.tensor(term)
        self.tensor(step.out).copy_(result)

    def run_set_scalar(self, step: steps.SetScalar) -> None:
        self.tensor(step.target).fill_(step.value)

    def run_small_cast(self, step: steps.SmallCast) -> None:
        target = steps.Target(step.target, given=step.given)
        self._store(self.tensor(step.source).float(), target, step.power_of_two, 1.0)

    def run_row_cast(self, step: steps.RowCast) -> None:
        assert is_stored_or_value(step.source), "the kernel computes no norm and no gradient"
        values = self._source(step.source)
        values = values[: int(self.tensor(step.end))] if step.end else values
        if step.target:
            self._store_rows(values, step.target, step.power_of_two)
        if step.spread:
            rows = self.tensor(step.spread.rows)
            tokens, choices = (rows >= 0).nonzero(as_tuple=True)
            in_order = tokens[rows[tokens, choices].argsort()]
            self._store_rows(values[in_order], step.spread.target, step.power_of_two)

    def run_amax(self, step: steps.Amax) -> None:
        if step.reset:
            self.tensor(step.reset).zero_()
        for job in step.jobs:
            if job.partials and step.history and self.tensor(step.history).any():
                self.tensor(job.partials).fill_(self.tensor(step.history).max())
                continue
            values = self._source(job.source)
            if job.partials:
                self.tensor(job.partials).fill_(largest_magnitude(values, (0, 1)))
            for view, dim in ((job.by_row, 1), (job.by_col, 0)):
                if view:
                    known = self.tensor(view)[: values.shape[1 - dim], 0]
                    known.copy_(torch.maximum(known, largest_magnitude(values, dim)))

    def run_cast(self, step: steps.Cast) -> None:
        for job in step.jobs:
            if self._was_guessed_right(job):
                continue
            values = self._source(job.source)
            if job.observed:
                observed = self.tensor(job.observed)
                observed.copy_(torch.maximum(observed, largest_magnitude(values, (0, 1))))
            if job.sums:
                for row, block in zip(self.tensor(job.sums), values.split(BLOCK), strict=False):
                    row.copy_(block.sum(0))
            for target, matrix in ((job.rowwise, values), (job.columnwise, values.t())):
                if target:
                    self._store(matrix, target, step.power_of_two, job.headroom)

    def _was_guessed_right(self, job: steps.CastJob) -> bool:
        target = job.rowwise or job.columnwise
        if not (job.corrects and target and target.bounds):
            return False
        covered = self.tensor(job.corrects.bounds).max() * job.corrects.headroom
        return bool(self.tensor(target.bounds).max() <= covered < torch.inf)

    def run_norm_statistics(self, step: steps.NormStatistics) -> None:
        self.tensor(step.partials).fill_(largest_magnitude(self._normalize(step), (0, 1)))

    def run_norm_cast(self, step: steps.NormCast) -> None:
        self._store_rows(self._normalize(step), step.target)

    def _normalize(self, step: steps.NormStatistics | steps.NormCast) -> torch.Tensor:
        """Writes the norm's statistics, and returns its output."""
        norm, x = step.norm, self.tensor(step.norm.x).float().contiguous()
        if norm.mean:
            x = x - self.tensor(norm.mean).copy_(x.mean(1, keepdim=True))
        self.tensor(norm.rstd).copy_((x.square().mean(1, keepdim=True) + step.eps).rsqrt())
        return self._source(norm)

    def run_norm_gradient(self, step: steps.NormGradient) -> None:
        norm, grad = self._norm(step.norm), self.tensor(step.grad).float()
        if step.out:
            dx = norm.input_gradient(grad)
            self.tensor(step.out).copy_(dx + self.tensor(step.residual) if step.residual else dx)
        for sums, terms in ((step.weight_sums, grad * norm.unit()), (step.bias_sums, grad)):
            if sums:
                self.tensor(sums).zero_()[0] = terms.sum(0)

    def run_sum_rows(self, step: steps.SumRows) -> None:
        for source, target in step.sums:
            total, out = self.tensor(source).sum(0), self.tensor(target)
            out.copy_(total + out if step.accumulate else total)

    def run_update_amax_history(self, step: steps.UpdateAmaxHistory) -> None:
        for row, view in zip(self.tensor(step.history), step.observed, strict=True):
            amax = self.tensor(view).flatten()
            if amax.isfinite().all():
                row.copy_(torch.cat([amax, row[:-1]]))
