"""Recognises a norm by what it computes, so that the layers after it can apply it themselves."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import nn

from .._nn.norms import FusedNorm
from ._calls import normalise
from ._comparison import TOKENS, noise
from ._replacement import Guard, Pair, first_that_agrees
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


def match_norm(pair: Pair) -> tuple[NormFormula, Guard] | None:
    """If the module is a norm over the last dimension, with a weight and perhaps a bias."""
    shapes = {name: each.shape for name, each in pair.copy.named_parameters()}
    if pair.copy._modules or {*shapes} - {"bias"} != {"weight"} or len(shapes["weight"]) != 1:
        return None
    # Only the small tokens show the eps.
    sizes = torch.logspace(1, -6.5, 6, dtype=torch.float32, device="cpu").view(*TOKENS, 1)
    x = (noise((*TOKENS, *shapes["weight"]), "norm") + 1) * sizes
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


def mark_norm(module: nn.Module, match: tuple[NormFormula, Guard]) -> None:
    vars(module)["_norm_form"] = match


def can_fuse(module: nn.Module) -> bool:
    """Whether a marked norm is still what it was, and nobody would miss its call."""
    if "_norm_form" not in module.__dict__ or is_observed(module):
        return False
    return bool(module.__dict__["_norm_form"][1].holds(module))


def fused(module: nn.Module | None) -> FusedNorm | None:
    """What the layers need to apply a norm for which ``can_fuse`` is true."""
    if module is None:
        return None
    form: NormFormula = module.__dict__["_norm_form"][0]
    return form.values_of(module)
