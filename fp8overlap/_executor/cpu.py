"""The local steps on CPU memory. The CUDA kernels compute the same values."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping

import torch
import torch.nn.functional as F

from .._schedule import steps
from .._schedule.memory import BLOCK, Operand, Scales, Segments, View
from .._schedule.sources import Activated, Normalized, Source, is_stored_or_value
from . import formulas
from .types import DTYPES

#: The least scale: its reciprocal is still finite.
_MIN_SCALE = 2.0**-126


def spread_scales(grid: torch.Tensor, scaling: str, rows: int, cols: int) -> torch.Tensor:
    """Scales in a shape that broadcasts against their matrix."""
    if scaling == "128x128":
        grid = grid.repeat_interleave(BLOCK, dim=0)[:rows]
    if scaling in ("1x128", "128x128"):
        grid = grid.repeat_interleave(BLOCK, dim=-1)[..., :cols]
    return grid


def tensor_at(address: int, view: View) -> torch.Tensor:
    """The memory of a view whose region starts at ``address``."""
    dtype = DTYPES[view.type]
    if not view.num_bytes:
        return torch.empty(view.rows, view.cols, dtype=dtype, device="cpu")
    memory = (ctypes.c_char * view.span_bytes).from_address(address + view.offset)
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat.as_strided((view.rows, view.cols), (view.row_stride, view.col_stride))


def _largest(values: torch.Tensor, dim: int | tuple[int, ...]) -> torch.Tensor:
    """The largest magnitude; NaN if there is one, and 0 of nothing."""
    return values.abs().amax(dim) if values.numel() else values.sum(dim)


def _block_amax(values: torch.Tensor, block_rows: int) -> torch.Tensor:
    rows, cols = values.shape
    values = F.pad(values, (0, -cols % BLOCK, 0, -rows % block_rows))
    blocks = (values.shape[0] // block_rows, block_rows, values.shape[1] // BLOCK, BLOCK)
    return _largest(values.reshape(blocks), (1, 3))


def _scale_for(amax: torch.Tensor, largest: float, power_of_two: bool) -> torch.Tensor:
    scale = (amax / torch.full_like(amax, largest)).clamp(min=_MIN_SCALE)
    if power_of_two:
        scale = ((scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(amax.isfinite(), scale, torch.nan)


class Machine:
    """Runs steps on the regions at ``addresses``. Subclasses add what reaches the peers.

    It shares no code with the CUDA executor or the checker, so each is a test of the others.
    """

    def __init__(self, addresses: Mapping[str, int]) -> None:
        self.addresses = addresses

    def tensor(self, view: View) -> torch.Tensor:
        return tensor_at(self.addresses[view.region] if view.num_bytes else 0, view)

    def values(self, operand: Operand) -> torch.Tensor:
        """An operand in FP32, with its scales applied."""
        data, scales = operand
        if scales is None or not data.num_bytes:
            return self.tensor(data).float()
        grid = spread_scales(self.tensor(scales.grid), scales.scaling, data.rows, data.cols)
        return self.tensor(data).float() * grid

    def _optional(self, view: View | None) -> torch.Tensor | None:
        return self.tensor(view).float() if view else None

    def _norm(self, norm: Normalized) -> formulas.Norm:
        weight = self._optional(norm.weight)
        if weight is not None and norm.zero_centered:
            weight = weight + 1
        x, rstd = self.tensor(norm.x).float().contiguous(), self.tensor(norm.rstd)
        return formulas.Norm(x, weight, self._optional(norm.mean), rstd)

    def _source(self, source: Source) -> torch.Tensor:
        """What a cast reads, in FP32."""
        match source:
            case Normalized():
                values = self._norm(source).output(self._optional(source.bias))
            case Activated(activation, x, factor, grad, result):
                inputs = self.tensor(x).float(), self._optional(factor), self._optional(grad)
                values = formulas.activated(activation, result, *inputs)
            case _:
                return self.values(source)
        return values.to(DTYPES[source.x.type]).float()

    def _load(self, source: Segments) -> torch.Tensor:
        return torch.cat([self.tensor(piece) for piece in source.pieces()])

    def _save(self, values: torch.Tensor, target: Segments) -> None:
        for piece, rows in zip(target.pieces(), values.chunk(target.repeats), strict=True):
            self.tensor(piece).copy_(rows)

    def run(self, step: steps.Step) -> None:
        name = re.sub(r"(?=[A-Z])", "_", type(step).__name__).lower()
        getattr(self, f"run{name}")(step)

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
        self._store(self._source(step.source), steps.Target(step.target), step.power_of_two, 1.0)

    def run_amax(self, step: steps.Amax) -> None:
        if step.reset:
            self.tensor(step.reset).zero_()
        for job in step.jobs:
            if job.partials and step.history and self.tensor(step.history).any():
                self.tensor(job.partials).fill_(self.tensor(step.history).max())
                continue
            values = self._source(job.source)
            if job.partials:
                self.tensor(job.partials).fill_(_largest(values, (0, 1)))
            for view, dim in ((job.by_row, 1), (job.by_col, 0)):
                if view:
                    known = self.tensor(view)[: values.shape[1 - dim], 0]
                    known.copy_(torch.maximum(known, _largest(values, dim)))

    def run_cast(self, step: steps.Cast) -> None:
        for job in step.jobs:
            if self._was_guessed_right(job):
                continue
            values = self._source(job.source)
            if job.observed:
                observed = self.tensor(job.observed)
                observed.copy_(torch.maximum(observed, _largest(values, (0, 1))))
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

    def _store(
        self, values: torch.Tensor, target: steps.Target, power_of_two: bool, headroom: float
    ) -> None:
        data, scales = target.operand
        values = F.pad(values, (0, data.cols - values.shape[1], 0, data.rows - values.shape[0]))
        if scales is None:
            self.tensor(data).copy_(values)
            return
        grid, largest = self.tensor(scales.grid), data.type.largest
        if not target.given:
            if target.bounds is None and scales.scaling in ("tensor", "row"):
                amax = _largest(values, 1 if scales.scaling == "row" else (0, 1)).reshape(-1, 1)
            elif target.bounds is None:
                amax = _block_amax(values, BLOCK if scales.scaling == "128x128" else 1)
            elif scales.scaling == "row":
                amax = self.tensor(target.bounds)
            else:
                amax = _largest(self.tensor(target.bounds), (0, 1))
            grid.copy_(_scale_for(amax * headroom, largest, power_of_two))
        inverse = spread_scales(grid.reciprocal(), scales.scaling, data.rows, data.cols)
        # Finite values saturate; adding 0 * value turns an infinity into NaN instead.
        scaled = (values * inverse).clamp(-largest, largest) + values * 0
        self.tensor(data).copy_(scaled)

    def run_norm_statistics(self, step: steps.NormStatistics) -> None:
        norm, x = step.norm, self.tensor(step.norm.x).float().contiguous()
        if norm.mean:
            x = x - self.tensor(norm.mean).copy_(x.mean(1, keepdim=True))
        self.tensor(norm.rstd).copy_((x.square().mean(1, keepdim=True) + step.eps).rsqrt())
        self.tensor(step.partials).fill_(_largest(self._source(norm), (0, 1)))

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
