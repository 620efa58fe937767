"""``nn.RMSNorm`` and ``nn.LayerNorm`` as part of a layer's call."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from .._executor.plan import Tensors
from .._executor.types import WIDE_DTYPES
from .._ops.arguments import Arguments, Result
from .._schedule.builder import Builder
from .._schedule.memory import Type, View
from .._schedule.sources import Normalized
from .uncalled import work_left_out

NormModule = nn.RMSNorm | nn.LayerNorm
#: The names of its parameters, of its saved statistics, and of the parameters' gradients.
PARAMETERS, SAVED, GRADIENTS = ("norm_weight", "norm_bias"), "saved_norm", "grad_norm"
#: What torch's RMSNorm takes without an ``eps``, in all the types that the layers have.
_DEFAULT_EPS = torch.finfo(torch.float32).eps


class Norm(NamedTuple):
    """What a call says about its norm, beyond the tensors."""

    #: "RMSNorm", "LayerNorm", or empty for none.
    kind: str
    width: int
    eps: float
    #: Whether ``1 + weight`` stands for the weight.
    zero_centered: bool

    @property
    def _num_statistics(self) -> int:
        return 2 if self.kind == "LayerNorm" else 1

    def statistics(self, tokens: int) -> Result:
        return Result((self._num_statistics, tokens), torch.float32)

    def gradients(self, tensors: Tensors) -> Result:
        """A row for each parameter."""
        dtype = tensors[PARAMETERS[0]].dtype
        rows = sum(name in tensors for name in PARAMETERS)
        return Result((rows, self.width), dtype if dtype in WIDE_DTYPES else torch.float32)

    def check(self, name: str, tensors: Tensors, features: int) -> None:
        if not self.kind:
            return
        if self.width != features:
            raise ValueError(
                f"{name}: the norm is over {self.width} features, and x has {features}. "
                f"Use nn.{self.kind}({features})."
            )
        for key in PARAMETERS:
            value = tensors.get(key)
            if value is not None and (value.shape != (features,) or not value.is_floating_point()):
                raise ValueError(
                    f"{name}: {key.replace('_', '.')} is {value.dtype} of shape "
                    f"{list(value.shape)}; it must hold [{features}] floating-point values."
                )

    def source(self, arguments: Arguments, builder: Builder) -> Normalized | None:
        """None without a norm, and in a backward pass that has no use for it."""
        if not self.kind or "x" not in arguments:
            return None
        x = arguments.matrix("x")
        if SAVED in arguments:
            rows = arguments.matrix(SAVED, torch.float32, dense=True)
        else:
            rows = builder.matrix(self._num_statistics, x.rows, Type.FP32)
        starts = (rows.take_rows(index, 1).offset for index in range(rows.rows))
        rstd, *mean = (View.dense(rows.region, x.rows, 1, Type.FP32, start) for start in starts)
        weight, bias = (arguments.matrix(key) if key in arguments else None for key in PARAMETERS)
        return Normalized(x, weight, bias, self.zero_centered, mean[0] if mean else None, rstd)

    def describe(self, tensors: Tensors) -> str:
        if not self.kind:
            return ""
        has = [key.removeprefix("norm_") for key in PARAMETERS if key in tensors]
        words = [f"eps={self.eps:g}", *has, *["zero-centred"] * self.zero_centered]
        return f", {self.kind}({', '.join(words)})"


#: torch.compile would make a float symbolic, and then have to trace again.
NO_NORM = Norm("", 0, 0, False)


def kind_of(name: str, norm: object) -> str:
    """Refuses any module whose ``forward`` may compute something else."""
    for kind, known in (("RMSNorm", nn.RMSNorm), ("LayerNorm", nn.LayerNorm)):
        if isinstance(norm, known) and type(norm).forward is known.forward:
            if len(norm.normalized_shape) != 1:
                raise ValueError(
                    f"{name}: the norm is over {list(norm.normalized_shape)}; it must be over the "
                    "last dimension alone. Apply it before this call."
                )
            if flaw := work_left_out(norm):
                raise TypeError(
                    f"{name}: the norm {flaw}, but a fused norm is never called. Apply it before "
                    "this call."
                )
            return kind
    raise TypeError(
        f"{name}: norm is a {type(norm).__module__}.{type(norm).__qualname__}; it must be an "
        "nn.RMSNorm or an nn.LayerNorm with torch's own forward. Give one of those its weight, "
        "or apply it before this call."
    )


def add_norm(name: str, tensors: Tensors, norm: NormModule | None, zero_centered: bool) -> Norm:
    """Adds a norm's parameters to ``tensors``."""
    if norm is None:
        if zero_centered:
            raise ValueError(f"{name}: zero_centered_norm is set, but there is no norm. Pass one.")
        return NO_NORM
    kind = kind_of(name, norm)
    weight, bias = norm.weight, norm.bias if isinstance(norm, nn.LayerNorm) else None
    if weight is not None:
        tensors["norm_weight"] = weight
    elif zero_centered or bias is not None:
        raise ValueError(
            f"{name}: the norm has no weight, which a bias and zero_centered_norm need. Build it "
            "with elementwise_affine=True."
        )
    if bias is not None:
        tensors["norm_bias"] = bias
    eps = _DEFAULT_EPS if norm.eps is None else float(norm.eps)
    return Norm(kind, norm.normalized_shape[0], eps, bool(zero_centered))
