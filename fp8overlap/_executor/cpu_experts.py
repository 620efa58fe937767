"""The experts' steps on CPU memory, as plain loops over the experts."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F

from .._schedule import expert_steps as steps
from .._schedule.expert_steps import Groups, Stack
from .._schedule.memory import BLOCK, Operand, Scales, View, ceil_div, scale_shape
from .._schedule.sources import Result
from .._schedule.steps import Target
from . import formulas
from .cpu_memory import LEAST_SCALE, Memory, block_amax, scale_for, spread_scales
from .types import DTYPES


def _matrix_of(stack: Stack, group: int) -> Operand:
    """One of the matrices that lie one below the other."""
    (data, scales), rows = stack.operand, stack.rows
    if scales:
        count = scale_shape(scales.scaling, rows, data.cols)[0]
        scales = scales._replace(grid=scales.grid.take_rows(group * count, count))
    return Operand(data.take_rows(group * rows, rows), scales)


def _blocks_of(groups: Groups, group: int, span: range) -> range:
    """Where a group's panels lie."""
    count = max(1, ceil_div(len(span), BLOCK))
    first = span.start // BLOCK + group if groups.ends else group * count
    return range(first, first + count)


class ExpertMachine(Memory):
    def _spans(self, groups: Groups) -> list[range]:
        ends = [(group + 1) * groups.size for group in range(groups.num_groups)]
        ends = self.tensor(groups.ends)[0].tolist() if groups.ends else ends
        return list(itertools.starmap(range, itertools.pairwise([0, *ends])))

    def _source_rows(self, groups: Groups, span: range) -> torch.Tensor:
        rows = torch.arange(span.start, span.stop, device="cpu")
        return self.tensor(groups.choices)[rows, 0] // groups.top_k if groups.choices else rows

    def _store_rows(
        self,
        values: torch.Tensor,
        target: Operand,
        power_of_two: bool = True,
        others: torch.Tensor | None = None,
    ) -> None:
        """Fills the first rows of ``target``. Row scales also cover the rows of ``others``."""
        target, is_given = target.take_rows(0, len(values)), False
        if others is not None and target.scales and target.scaling == "row":
            amax, is_given = others.abs().amax(1, keepdim=True), True
            self.tensor(target.scales.grid).copy_(scale_for(amax, target.data.type.largest, True))
        self._store(values, Target(target, given=is_given), power_of_two, 1.0)

    def _panels(self, stack: Stack, blocks: range) -> torch.Tensor:
        """[the matrix's rows, panels, a panel's columns], in the stack's memory."""
        data = stack.operand.data
        block_rows = data.type.size * stack.rows
        panels = self.tensor(data)[blocks.start * block_rows : blocks.stop * block_rows]
        return panels.view(-1, stack.rows, data.cols).transpose(0, 1)

    def _panel_scales(self, scales: Scales, group: int, blocks: range) -> torch.Tensor:
        grid = self.tensor(scales.grid)
        return grid[group] if scales.scaling == "tensor" else grid[:, blocks.start : blocks.stop]

    def _panel_values(self, stack: Stack, group: int, blocks: range) -> torch.Tensor:
        values = self._panels(stack, blocks).float().flatten(1)
        if scales := stack.operand.scales:
            grid = self._panel_scales(scales, group, blocks)
            values = values * spread_scales(grid, scales.scaling, *values.shape)
        return values

    def run_route(self, step: steps.Route) -> None:
        ids, num_groups = self.tensor(step.ids.matrix).flatten().long(), step.ends.cols
        groups = ids - step.ids.first
        is_here = (groups >= 0) & (groups < num_groups)
        choices = is_here.nonzero().flatten()
        choices = choices[groups[choices].argsort(stable=True)]
        rows = torch.where((ids < -1) | (ids > step.ids.num_experts), steps.BAD_ID, steps.NO_ROW)
        rows[choices] = torch.arange(len(choices), device="cpu")
        self.tensor(step.ends).copy_(groups[is_here].bincount(minlength=num_groups).cumsum(0))
        self.tensor(step.rows).copy_(rows.view(step.rows.rows, -1))
        self.tensor(step.choices)[: len(choices), 0] = choices

    def run_spread_rows(self, step: steps.SpreadRows) -> None:
        rows, source, target = self.tensor(step.spread.rows), step.source, step.spread.target
        tokens, choices = (rows >= 0).nonzero(as_tuple=True)
        pairs = [(source.data, target.data)]
        if source.scales and target.scales:
            pairs.append((source.scales.grid, target.scales.grid))
        for old, new in pairs:
            self.tensor(new)[rows[tokens, choices]] = self.tensor(old)[tokens]

    def run_check_offsets(self, step: steps.CheckOffsets) -> None:
        offsets, out = self.tensor(step.offsets)[0], self.tensor(step.out)
        ends = [0, *offsets.tolist(), len(out)]
        is_good = ends == sorted(ends)
        self.tensor(step.ends).copy_(offsets * is_good)
        out[ends[-2] * is_good :] = 0 if is_good else torch.nan

    def run_largest_scales(self, step: steps.LargestScales) -> None:
        for scales, groups, target in step.jobs:
            for group, span in enumerate(self._spans(groups)):
                own = self.tensor(scales)[self._source_rows(groups, span), 0]
                self.tensor(target)[group] = F.pad(own, (0, 1), value=LEAST_SCALE).max()

    def run_group_cast(self, step: steps.GroupCast) -> None:
        groups, target = step.groups, step.target
        for group, span in enumerate(self._spans(groups)):
            source, rows = step.source, self._source_rows(groups, span)
            if not groups.ends:
                source, rows = _matrix_of(Stack(source, groups.size), group), rows - span.start
            values, bounds = self.tensor(source.data)[rows].float(), None
            if source.scales:
                grid, shape = self.tensor(source.scales.grid), (source.data.rows, source.data.cols)
                scales = spread_scales(grid, source.scales.scaling, *shape).expand(shape)[rows]
                values = values * scales
                bounds = scales * (source.data.type.largest / target.operand.data.type.largest)
            if target.in_panels:
                self._store_panels(values, bounds, target, group, _blocks_of(groups, group, span))
            else:
                self._store(values, Target(_matrix_of(target, group)), True, 1.0)

    def _store_panels(
        self,
        values: torch.Tensor,
        bounds: torch.Tensor | None,
        target: Stack,
        group: int,
        blocks: range,
    ) -> None:
        """``bounds`` has a scale that suits each value, if the values were FP8."""

        def transposed(matrix: torch.Tensor) -> torch.Tensor:
            return F.pad(matrix.t()[: target.rows], (0, len(blocks) * BLOCK - len(matrix)))

        values, (data, scales) = transposed(values), target.operand
        if scales:
            grid = self._panel_scales(scales, group, blocks)
            if scales.scaling == "128x128" and bounds is None:
                grid.copy_(scale_for(block_amax(values, BLOCK), data.type.largest, True))
            elif scales.scaling == "128x128" and bounds is not None:
                grid.copy_(block_amax(transposed(bounds), BLOCK).clamp(min=LEAST_SCALE))
            values = values * spread_scales(grid.reciprocal(), scales.scaling, *values.shape)
            values = values.clamp(-data.type.largest, data.type.largest)
        panels = self._panels(target, blocks)
        panels.copy_(values.reshape(panels.shape))

    def run_grouped_gemm(self, step: steps.GroupedGemm) -> None:
        weight, groups = step.weight, Groups(step.ends.cols, ends=step.ends)
        x, out = self.values(step.x), self.tensor(step.out)
        data = weight.operand.data
        num_blocks = data.rows // weight.rows // data.type.size // groups.num_groups
        for group, span in enumerate(self._spans(groups)):
            if not span:
                continue
            if weight.in_panels:
                blocks = range(group * num_blocks, (group + 1) * num_blocks)
                matrix = self._panel_values(weight, group, blocks)[:, : x.shape[1]]
            else:
                matrix = self.values(_matrix_of(weight, group))
            rows = slice(span.start, span.stop)
            matrix = matrix[step.first_col :][: step.out.cols]
            out[rows] = _spoil_padding(x[rows] @ matrix.t(), step.out)

    def run_grouped_weight_grad(self, step: steps.GroupedWeightGrad) -> None:
        groups = Groups(step.ends.cols, ends=step.ends)
        outs = self.tensor(step.out).split(step.grad.rows)
        for group, (span, out) in enumerate(zip(self._spans(groups), outs, strict=True)):
            blocks = _blocks_of(groups, group, span)
            grad, x = (self._panel_values(each, group, blocks) for each in (step.grad, step.x))
            result = _spoil_padding(grad @ x.t(), step.out)
            out.copy_(result + out if step.accumulate else result)

    def run_activation_gradient(self, step: steps.ActivationGradient) -> None:
        source = step.source.take_rows(0, int(self.tensor(step.end)))
        choices = self.tensor(step.choices)[: source.x.rows, 0].long()
        weights = self.tensor(step.weights).flatten()[choices, None].float()
        x, factor, grad = map(self._optional, (source.x, source.factor, source.grad))
        assert x is not None and grad is not None
        value, *grads = (
            formulas.activated(source.activation, result, x, factor, grad * weights)
            for result in Result
        )
        dtype = DTYPES[source.x.type]
        if step.weight_grads:
            self.tensor(step.weight_grads).view(-1)[choices] = (value * grad).sum(1)
        if step.value:
            self._store_rows((value * weights).to(dtype).float(), step.value)
        grads = [each.to(dtype).float() for each in grads[: len(step.grads)]]
        for values, target in zip(grads, step.grads, strict=True):
            self._store_rows(values, target, others=torch.cat(grads, 1))

    def run_combine(self, step: steps.Combine) -> None:
        rows, out = self.tensor(step.rows).long(), self.tensor(step.out)
        source, weights = self.tensor(step.source)[:, : out.shape[1]], self._optional(step.weights)
        total = torch.zeros(out.shape, dtype=torch.float32, device="cpu")
        for choice, own in enumerate(rows.t()):
            has_row, values = own >= 0, source[own[own >= 0]].float()
            total[has_row] += values if weights is None else values * weights[has_row, choice, None]
            total[own == steps.BAD_ID] = torch.nan
        out.copy_(total)


def _spoil_padding(result: torch.Tensor, out: View) -> torch.Tensor:
    """The kernels may leave anything in an output's padding, so nothing may read that."""
    return F.pad(result, (0, out.cols - result.shape[1]), value=torch.nan)
