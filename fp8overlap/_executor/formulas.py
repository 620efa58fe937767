"""Norms, activations and their gradients in plain torch, for the CPU executor."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from .._schedule.sources import Activation, Result


class Norm(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor | None
    #: None for an RMSNorm.
    mean: torch.Tensor | None
    rstd: torch.Tensor

    def unit(self) -> torch.Tensor:
        """The rows, normalised but not yet weighted."""
        return (self.x if self.mean is None else self.x - self.mean) * self.rstd

    def output(self, bias: torch.Tensor | None) -> torch.Tensor:
        weighted = self.unit() if self.weight is None else self.unit() * self.weight
        return weighted if bias is None else weighted + bias

    def input_gradient(self, grad: torch.Tensor) -> torch.Tensor:
        unit, grad = self.unit(), grad if self.weight is None else grad * self.weight
        result = grad - unit * (grad * unit).mean(1, keepdim=True)
        if self.mean is not None:
            result -= grad.mean(1, keepdim=True)
        return result * self.rstd


def activated(
    activation: Activation,
    result: Result,
    x: torch.Tensor,
    factor: torch.Tensor | None,
    grad: torch.Tensor | None,
) -> torch.Tensor:
    """One result of ``activation(x) * factor``."""
    value, slope = _value_and_slope(activation, x)
    if result == Result.VALUE:
        return value if factor is None else value * factor
    assert grad is not None
    if result == Result.FACTOR_GRAD:
        return grad * value
    return (grad if factor is None else grad * factor) * slope


def _value_and_slope(activation: Activation, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if activation == Activation.RELU:
        return x.relu(), (~(x <= 0)).float()
    if activation == Activation.RELU2:
        return x.relu().square(), 2 * x.relu()
    # The others are x times a distribution function.
    if activation == Activation.GELU:
        share = torch.erfc(-x / math.sqrt(2)) / 2
        density = (-x.square() / 2).exp() / math.sqrt(2 * math.pi)
    else:
        gain, cubic = (
            (1.0, 0.0) if activation == Activation.SILU else (math.sqrt(8 / math.pi), 0.044715)
        )
        share = torch.sigmoid(gain * x * (1 + cubic * x * x))
        density = share * (1 - share) * gain * (1 + 3 * cubic * x * x)
    return x * share, share + x * density
