"""``nn.RMSNorm`` and ``nn.LayerNorm`` as part of a layer's call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from .._executor.plan import Tensors
from .._executor.types import WIDE_DTYPES
from .._ops.arguments import Arguments, Result
from .._schedule.builder import Builder
from .._schedule.memory import Type, View
from .._schedule.sources import Normalized
from .._torch import GLOBAL_HOOKS
from . import dtensors
from .peers import Peers
from .replicas import own_class

NormModule = nn.RMSNorm | nn.LayerNorm
#: The names of its parameters, of its saved statistics, and of the parameters' gradients.
PARAMETERS, SAVED, GRADIENTS = ("norm_weight", "norm_bias"), "saved_norm", "grad_norm"
#: What torch's RMSNorm takes without an ``eps``, in all the types that the layers have.
_DEFAULT_EPS = torch.finfo(torch.float32).eps


class FusedNorm(NamedTuple):
    """A norm for a block to apply to its input. Its gradients then cover all ranks' tokens."""

    #: [width] each: plain tensors, or replicated DTensors.
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    #: True for a LayerNorm, and False for an RMSNorm.
    centers: bool
    width: int
    #: Whether ``1 + weight`` stands for the weight.
    zero_centered: bool = False


class NormForm(NamedTuple):
    """What a block's description says about its norm."""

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
        """The weight's gradient, and below it the bias's if there is one."""
        dtype = tensors[PARAMETERS[0]].dtype
        shape = (2, self.width) if PARAMETERS[1] in tensors else (self.width,)
        return Result(shape, dtype if dtype in WIDE_DTYPES else torch.float32)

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
        return f"{self.kind}({', '.join(words)})"


#: torch.compile would make a float symbolic, and then have to trace again.
NO_NORM = NormForm("", 0, 0, False)


def must_be_called(module: nn.Module) -> bool:
    """Whether it has a hook or a replaced ``forward``, which only a call would run."""
    return "forward" in module.__dict__ or has_hooks(module)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of it would run a hook: one of its own, or a user's global one."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or (any(GLOBAL_HOOKS) and _has_users_global_hook())
    )


def _has_users_global_hook() -> bool:
    """PyTorch's own, such as ``FlopCounterMode``'s, only observe. Any other may change a value."""
    hooks = [hook for table in GLOBAL_HOOKS for hook in table.values()]
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)


def call(name: str, norm: nn.Module, x: torch.Tensor, shards_tokens: bool) -> torch.Tensor:
    """Applies a norm by itself, for a block that cannot fuse it."""
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in norm.parameters())
    if shards_tokens and is_trained and not getattr(norm, "_sums_gradients", False):
        raise TypeError(
            f"{name}: a hook or a replaced forward keeps the norm from being fused, and by itself "
            "it would get the gradient of this rank's tokens only. Remove the hook, or pass the "
            "norm to fp8overlap.replicate first."
        )
    normalised: torch.Tensor = norm(x)
    return normalised


def fuse(name: str, norm: Any, ranks: Peers) -> FusedNorm:
    """Reads a module. It refuses any whose ``forward`` may compute something else."""
    forward = getattr(own_class(norm), "forward", None)
    centers = forward is nn.LayerNorm.forward
    if not (centers or forward is nn.RMSNorm.forward):
        raise TypeError(
            f"{name}: norm is a {type(norm).__module__}.{type(norm).__qualname__}; it must be an "
            "nn.RMSNorm or an nn.LayerNorm with torch's own forward. Give one of those its weight, "
            "or apply it before this call."
        )
    if len(norm.normalized_shape) != 1:
        raise ValueError(
            f"{name}: the norm is over {list(norm.normalized_shape)}; it must be over the last "
            "dimension alone. Apply it before this call."
        )
    weight = dtensors.read(norm, "weight", ranks)
    bias = dtensors.read(norm, "bias", ranks) if centers else None
    eps = _DEFAULT_EPS if norm.eps is None else float(norm.eps)
    return FusedNorm(weight, bias, eps, centers, norm.normalized_shape[0])


def zero_centered(name: str, norm: NormModule | None, ranks: Peers) -> FusedNorm:
    if norm is None:
        raise ValueError(f"{name}: zero_centered_norm is set, but there is no norm. Pass one.")
    fused = fuse(name, norm, ranks)
    if must_be_called(norm):
        raise TypeError(
            f"{name}: the norm has a hook or a replaced forward, but with zero_centered_norm it is "
            "never called. Apply it before this call."
        )
    return FusedNorm(fused.weight, fused.bias, fused.eps, fused.centers, fused.width, True)


def add_norm(name: str, tensors: Tensors, norm: FusedNorm | nn.Module, ranks: Peers) -> NormForm:
    """Adds a norm's parameters to ``tensors``, and describes the rest."""
    weight, bias, eps, centers, width, is_zero_centered = (
        norm if isinstance(norm, FusedNorm) else fuse(name, norm, ranks)
    )
    if weight is not None:
        tensors["norm_weight"] = weight
    elif is_zero_centered or bias is not None:
        raise ValueError(
            f"{name}: the norm has no weight, which a bias and zero_centered_norm need. Build it "
            "with elementwise_affine=True."
        )
    if bias is not None:
        tensors["norm_bias"] = bias
    return NormForm("LayerNorm" if centers else "RMSNorm", width, eps, bool(is_zero_centered))
