"""Recognises a norm by what it computes, so that it runs as one kernel, or inside the next one."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from .._nn.lone_norm import apply_norm
from .._nn.norms import FusedNorm
from ._calls import normalise
from ._comparison import TOKENS, noise
from ._replacement import Guard, Pair, WrittenOut, first_that_agrees
from ._wrapping import is_observed

#: What torch's RMSNorm takes if its ``eps`` is None.
_DEFAULT_EPS = torch.finfo(torch.float32).eps


class NormFormula(NamedTuple):
    """How a module is like ``nn.RMSNorm`` or ``nn.LayerNorm``."""

    #: Whether it subtracts the mean.
    centers: bool
    #: Whether it multiplies by ``1 + weight``.
    zero_centered: bool
    #: The name of the attribute that holds its eps.
    eps: str

    def values_of(self, module: nn.Module) -> FusedNorm:
        weight: Any = module._parameters["weight"]
        bias, eps = module._parameters.get("bias"), getattr(module, self.eps)
        eps = _DEFAULT_EPS if eps is None else eps
        return FusedNorm(weight, bias, eps, self.centers, weight.shape[0], self.zero_centered)


class WrittenOutNorm(WrittenOut):
    """transformers writes its norms as a dozen operations in FP32. This runs one or two."""

    _form: NormFormula

    def is_unchanged(self) -> bool:
        """Pruning and parametrisations take the weight out of the table of parameters."""
        return self._parameters.get("weight") is not None and self._guard.holds(self)

    def _written_out(self, *args: Any, **kwargs: Any) -> Any:
        is_torchs = isinstance(self, nn.LayerNorm | nn.RMSNorm)
        if len(args) == 1 and not kwargs and not is_torchs and self.is_unchanged():
            x, norm = args[0], local_values(self)
            # With mixed types, the result's type is up to the module's own code.
            if x.dtype == norm.weight.dtype and x.shape[-1] == norm.width:  # type: ignore[union-attr]
                return apply_norm(x, norm) if norm.zero_centered else normalise(x, norm)
        return self._own_code(*args, **kwargs)


def match_norm(pair: Pair, tokens: tuple[int, ...] = TOKENS) -> tuple[NormFormula, Guard] | None:
    """If the module is a norm over the last dimension, with a weight and perhaps a bias.

    ``tokens`` are the other dimensions of the input on which it is tried. Their product is 6.
    """
    shapes = {name: each.shape for name, each in pair.copy.named_parameters()}
    if pair.copy._modules or {*shapes} - {"bias"} != {"weight"} or len(shapes["weight"]) != 1:
        return None
    # Only the small tokens show the eps.
    sizes = torch.logspace(1, -6.5, 6, dtype=torch.float32, device="cpu").view(*tokens, 1)
    x = (noise((*tokens, *shapes["weight"]), "norm") + 1) * sizes
    settings = vars(pair.copy).items()
    names = [name for name, value in settings if type(value) is float or name == "eps"]
    forms = itertools.starmap(NormFormula, itertools.product((False, True), (False, True), names))
    # Only a layer norm may have a bias, since that is all that the kernels offer.
    forms_with_kernel = (form for form in forms if form.centers or "bias" not in shapes)
    return first_that_agrees(
        pair,
        lambda: pair.copy(x.clone()),
        forms_with_kernel,
        lambda form: normalise(x.clone(), form.values_of(pair.copy)),
    )


def replace_norm(pair: Pair, tokens: tuple[int, ...] = TOKENS) -> bool:
    """Replaces the module's code if it is a norm, and returns whether it is."""
    if not isinstance(pair.real, WrittenOutNorm) and (match := match_norm(pair, tokens)):
        WrittenOutNorm.replace(pair.real, *match)
    return isinstance(pair.real, WrittenOutNorm)


def can_fuse(module: nn.Module) -> bool:
    """Whether a replaced norm is still what it was, and nobody would miss its call."""
    return isinstance(module, WrittenOutNorm) and module.is_unchanged() and not is_observed(module)


def fused(module: Any) -> FusedNorm | None:
    """What the layers need to apply a norm for which ``can_fuse`` is true."""
    return None if module is None else cast(FusedNorm, module._form.values_of(module))


def local_values(module: Any) -> FusedNorm:
    """``fused``, with the parameters as the module's own code reads them.

    Those are plain tensors, whose gradients are summed over the ranks where that is needed.
    """
    norm: FusedNorm = module._form.values_of(module)
    return FusedNorm(module.weight, None if norm.bias is None else module.bias, *norm[2:])
