"""A norm for sequence parallelism, which Megatron's own refuses without apex."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..._nn.norms import FusedNorm


class TakesNorm:
    """A module that can apply the norm before it."""

    #: That norm, while it is deferred. In a tuple, it does not become a child.
    deferred_norm: tuple[Norm | None] = (None,)


class Norm(nn.Module):
    """LayerNorm or RMSNorm, by ``config.normalization``, with the parameters of torch's classes.

    With sequence parallelism each rank normalises other tokens, so the parameters are tagged for
    Megatron's ``finalize_model_grads``, which sums their gradients over the ranks.
    """

    bias: nn.Parameter | None
    #: True during a call of a ``TransformerLayer`` that leaves it to the next layer to normalise.
    is_deferred = False

    def __init__(self, config: Any, hidden_size: int, eps: float = 1e-5) -> None:
        super().__init__()
        if config.normalization not in ("LayerNorm", "RMSNorm"):
            raise ValueError(
                f"Norm: config.normalization is {config.normalization!r}; "
                'use "LayerNorm" or "RMSNorm".'
            )
        self.eps = eps
        #: Whether ``weight`` holds the gain minus one.
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        device = None if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = nn.Parameter(
            torch.empty(hidden_size, device=device, dtype=config.params_dtype)
        )
        self.register_parameter("bias", None)
        if config.normalization == "LayerNorm":
            self.bias = nn.Parameter(torch.empty_like(self.weight))
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered_gamma else 1.0)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def cast(self, x: torch.Tensor) -> torch.Tensor:
        return x.to(self.weight.dtype)  # The residual stream may be FP32.

    def fused(self, shares: int) -> FusedNorm:
        """For a layer to apply. Each rank gets one of that many shares of the whole gradient."""
        weight, bias = (
            each if shares == 1 or each is None else torch.lerp(each.detach(), each, 1 / shares)
            for each in (self.weight, self.bias)
        )
        form = self.eps, bias is not None, self.weight.shape[0], self.zero_centered_gamma
        return FusedNorm(weight, bias, *form)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.cast(x) if self.is_deferred else self.normalise(x)

    def normalise(self, x: torch.Tensor) -> torch.Tensor:
        x = self.cast(x)
        gain = self.weight + 1 if self.zero_centered_gamma else self.weight
        if self.bias is None:
            return F.rms_norm(x, list(gain.shape), gain, self.eps)
        return F.layer_norm(x, gain.shape, gain, self.bias, self.eps)

    def extra_repr(self) -> str:
        kind = "RMSNorm" if self.bias is None else "LayerNorm"
        return f"{kind}, {len(self.weight)}, eps={self.eps}"
