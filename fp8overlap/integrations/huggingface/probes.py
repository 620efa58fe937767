"""Finds out what a module computes by running its code on stand-ins, whatever it is called.

A probe changes nothing, draws no random numbers from the program's streams, and works on a model
that is on "meta". Code that it cannot follow gives the answer None.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, resolve_name

from .._linear import features_of
from .._stand_in import redirected, stand_in

_TOKENS = 3
_CUTS = ("__getitem__", "split", "split_with_sizes", "chunk", "narrow", "tensor_split")
_QUESTIONS = ("__get__", "size", "dim")


class Norm(NamedTuple):
    """A module that computes what ``nn.RMSNorm`` or ``nn.LayerNorm`` does."""

    #: Whether it subtracts the mean.
    centers: bool
    eps: float
    #: Whether it multiplies by ``1 + weight``.
    zero_centered: bool


def _normal(*shape: int, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _agree(result: object, expected: torch.Tensor) -> bool:
    return (
        isinstance(result, torch.Tensor)
        and result.shape == expected.shape
        and torch.allclose(result.float(), expected, rtol=1e-5, atol=1e-5)
    )


@torch.no_grad()
def _call(copy: nn.Module, x: torch.Tensor) -> Any:
    """Runs the class's code as far as it gets with None for all its other arguments."""
    forward = type(copy).forward
    with contextlib.suppress(Exception), torch.autocast("cpu", enabled=False):
        others = [*inspect.signature(forward).parameters.values()][2:]
        required = [
            each.name
            for each in others
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        return forward(copy, x, **dict.fromkeys(required))
    return None


def _with_children(module: nn.Module, calls: Mapping[str, Callable[..., Any]]) -> nn.Module:
    """A stand-in without dropout, in which ``calls`` take the place of some children."""
    copy = stand_in(module)
    copy.training = False
    for name, child in module.named_children():
        own = _with_children(child, {})
        call = calls.get(name) or type(child).forward.__get__(own)
        copy._modules[name] = redirected(own, call)
    return copy


def _is_patched(module: nn.Module) -> bool:
    """A hub kernel, which takes the place of ``forward``, computes what the class does."""
    return "forward" in vars(module) and not hasattr(type(module), "kernel_layer_name")


def norm_of(module: nn.Module) -> Norm | None:
    """If the module is a norm over the last dimension, with a weight and perhaps a bias."""
    shapes = {name: each.shape for name, each in module.named_parameters()}
    if module._modules or _is_patched(module) or {*shapes} - {"bias"} != {"weight"}:
        return None
    if len(shapes["weight"]) != 1:
        return None
    width, copy = shapes["weight"][0], stand_in(module)
    for seed, name in enumerate(shapes, 1):
        copy._parameters[name] = cast(nn.Parameter, _normal(width, seed=seed))
    weight, bias = copy._parameters["weight"], copy._parameters.get("bias")
    assert weight is not None
    # Only the small tokens show the eps.
    x = (_normal(1, 5, width) + 1) * torch.logspace(1, -7, 5, device="cpu").unsqueeze(1)
    result = _call(copy, x)
    numbers = [value for value in vars(module).values() if isinstance(value, float) and value > 0]
    for eps in (*numbers, torch.finfo(torch.float32).eps):
        for zero_centered in (False, True):
            gain = weight + zero_centered
            if _agree(result, F.layer_norm(x, [width], gain, bias, eps)):
                return Norm(True, eps, zero_centered)
            if bias is None and _agree(result, F.rms_norm(x, [width], gain, eps)):
                return Norm(False, eps, zero_centered)
    return None


def packed_parts(module: nn.Module, first: str, second: str, world: int) -> int | None:
    """Into how many equal parts an MLP cuts its first layer's output: 2 for a gate and the rest.

    It is an answer only if, given one rank's slice of each part, the MLP passes that rank's slice
    on to its second layer.
    """
    hidden, width = _features(module, first)

    def hidden_activation(features: torch.Tensor) -> torch.Tensor | None:
        seen: list[torch.Tensor] = []
        calls: dict[str, Callable[..., Any]] = {
            first: lambda _: features.clone(),
            second: seen.append,
        }
        _call(_with_children(module, calls), _normal(1, _TOKENS, hidden))
        return seen[0] if len(seen) == 1 else None

    features = _normal(1, _TOKENS, width)
    parts, whole = width // _features(module, second)[0], hidden_activation(features)
    if whole is None or not parts or width % (parts * world):
        return None
    slices = features.unflatten(-1, (parts, world, -1)).unbind(-2)
    pairs = zip(slices, whole.chunk(world, -1), strict=False)
    return parts if all(_agree(hidden_activation(x.flatten(-2)), y) for x, y in pairs) else None


class _Cuts(TorchFunctionMode):
    """Records the pieces that are cut from a tensor, and whether it has any other use."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self.tensor, self.has_other_use = tensor, False
        self.pieces: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(each is self.tensor for each in args):
            name = (resolve_name(func) or "").rpartition(".")[2]
            if name in _CUTS:
                self.pieces += [result] if isinstance(result, torch.Tensor) else result
            elif name not in _QUESTIONS:
                self.has_other_use = True
        return result


def cuts_into(module: nn.Module, first: str, widths: Sequence[int]) -> bool:
    """Whether an attention cuts its first layer's output into adjacent pieces of these widths."""
    features = torch.arange(sum(widths), dtype=torch.float32, device="cpu").repeat(1, _TOKENS, 1)
    copy = _with_children(module, {first: lambda _: features})
    x = _normal(1, _TOKENS, _features(module, first)[0])
    with _Cuts(features) as cuts:
        _call(copy, x)
    expected = features.split(list(widths), -1)
    if cuts.has_other_use or len(cuts.pieces) != len(expected):
        return False
    return all(map(torch.equal, cuts.pieces, expected))


def _features(module: nn.Module, name: str) -> tuple[int, int]:
    features = features_of(module.get_submodule(name))
    assert features is not None
    return features
