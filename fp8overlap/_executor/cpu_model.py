"""The steps of ``_schedule/model_steps.py`` on CPU memory. The kernels compute the same values."""

from __future__ import annotations

import torch

from .._schedule.model_steps import LogSumExp, LogSumExpGradient, RotateHeads
from . import formulas
from .cpu_memory import Memory


class ModelMachine(Memory):
    def run_rotate_heads(self, step: RotateHeads) -> None:
        for part in step.parts:
            heads, norm = part.out.cols // step.head_dim, None
            x, grad = (
                None if each is None else each.reshape(-1, step.head_dim)
                for each in map(self._optional, (part.x, part.grad))
            )
            if x is not None and part.weight:
                weight = self.tensor(part.weight).float() + step.zero_centered
                rstd = (x.square().mean(1, keepdim=True) + step.eps).rsqrt()
                norm = formulas.Norm(x, weight, None, rstd)
            if grad is None:
                assert x is not None
                result = self._rotated(step, norm.output(None) if norm else x, heads, False)
            else:
                result = self._rotated(step, grad, heads, True)
                if norm and part.weight_sums:
                    self.tensor(part.weight_sums).zero_()[0] = (result * norm.unit()).sum(0)
                result = norm.input_gradient(result) if norm else result
            self.tensor(part.out).copy_(result.view(part.out.rows, part.out.cols))

    def _rotated(self, step: RotateHeads, x: torch.Tensor, heads: int, back: bool) -> torch.Tensor:
        """``x`` is [tokens * heads, head_dim]. ``back`` applies the transposed rotation."""
        if not (step.cos and step.sin):
            return x
        cos, sin = (self.tensor(each).float().unsqueeze(1) for each in (step.cos, step.sin))
        width, result = step.cos.cols, x.clone(memory_format=torch.contiguous_format)
        first, second = slice(width // 2), slice(width // 2, width)
        factors = [(cos[..., half], sin[..., half]) for half in (first, second)]
        if step.pairs_neighbours:
            first, second, factors = slice(0, width, 2), slice(1, width, 2), [factors[0]] * 2
        (cos_a, sin_a), (cos_b, sin_b) = factors
        sin_a, sin_b = (-sin_b, -sin_a) if back else (sin_a, sin_b)
        by_token = result.view(-1, step.cos.rows, heads, step.head_dim)
        a, b = by_token[..., first], by_token[..., second]
        by_token[..., first], by_token[..., second] = a * cos_a - b * sin_a, b * cos_b + a * sin_b
        return result

    def _is_target(self, step: LogSumExp | LogSumExpGradient) -> torch.Tensor:
        return torch.arange(step.logits.cols, device="cpu") == self.tensor(step.targets)

    def run_log_sum_exp(self, step: LogSumExp) -> None:
        logits = self.tensor(step.logits).float()
        self.tensor(step.totals).copy_(logits.logsumexp(1, keepdim=True))
        self.tensor(step.chosen).copy_(logits.where(self._is_target(step), 0).sum(1, keepdim=True))

    def run_log_sum_exp_gradient(self, step: LogSumExpGradient) -> None:
        totals = self.tensor(step.totals)
        shares = (self.tensor(step.logits) - totals.where(totals != -torch.inf, 0)).exp()
        chosen = self.tensor(step.chosen_grad).where(self._is_target(step), 0)
        self.tensor(step.out).copy_(shares * self.tensor(step.totals_grad) + chosen)
