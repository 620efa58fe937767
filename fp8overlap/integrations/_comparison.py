"""The one test that decides what may be replaced and what may be sharded: compare numbers.

Code runs on a weightless twin of a module (``_twin.py``), in which each linear layer is a tap. A
tap records its input and returns fixed random values. The run leaves a ``Trace``: all that the taps
saw, and the gradients of all that they returned. Two pieces of code whose traces agree compute the
same whatever the weights are, as far as a few tokens can show.
"""

from __future__ import annotations

import collections
import functools
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.linalg import vector_norm
from torch.overrides import TorchFunctionMode

#: The batch size and the sequence length of a run.
TOKENS = (2, 3)
#: A tap's name, and how often it had been called before.
Key = tuple[str, int]


class Share(NamedTuple):
    """The features that one rank has, by the name of a layer."""

    #: The parts of a column layer's output.
    columns: Mapping[str, Sequence[range]]
    #: The part of a row layer's input.
    rows: Mapping[str, slice]


class Draw(NamedTuple):
    """A call of dropout in training."""

    #: The name of the last tap that was called before it.
    after: str
    shape: torch.Size
    rate: float
    #: The class of the tensor that it was given.
    kind: type


@functools.lru_cache(64)
def _noise(shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    if not shape:
        return values
    # With this ramp, a mean or a norm over one rank's features differs from that over all.
    ramp = torch.linspace(0, 1, shape[-1], dtype=torch.float32, device="cpu")
    return values * (ramp + 0.5) + (ramp - 0.5)


def noise(shape: Sequence[int], name: str) -> torch.Tensor:
    """Random FP32 values that depend only on the arguments. Blocks of a stack share them.

    Clone them before code that may write to them gets them.
    """
    return _noise(tuple(shape), zlib.crc32(re.sub(r"\d+\.", "", name).encode())).detach()


def forget_noise() -> None:
    _noise.cache_clear()


class Trace(TorchFunctionMode):
    """What one run of a twin did. While it is active, it takes the randomness out of dropout.

    Args:
        share: makes the taps act as one rank's layers.
        loud: makes some tokens hundreds of times larger than others, which shows clamps.
    """

    def __init__(self, share: Share | None = None, loud: bool = False) -> None:
        super().__init__()
        self.share, self.loud = share or Share({}, {}), loud
        #: What the taps were given, in the order of their calls.
        self.seen: dict[Key, Any] = {}
        #: What they returned, with all ranks' features; and the twin's parameters.
        self.sources: dict[Key, torch.Tensor] = {}
        self.gradients: dict[Key, torch.Tensor] = {}
        self.draws: list[Draw] = []
        #: The modules whose weights were used by other code than their own.
        self.weights_read: set[str] = set()
        self.error: Exception | None = None
        self._calls: collections.Counter[str] = collections.Counter()

    def record(self, name: str, value: Any) -> Key:
        key = name, self._calls[name]
        self._calls[name] += 1
        self.seen[key] = value.clone() if isinstance(value, torch.Tensor) else value
        return key

    def tap(self, name: str, x: torch.Tensor, width: int | None = None) -> torch.Tensor:
        """Records ``x``, and returns random values for its tokens, by default of its width."""
        part = self.share.rows.get(name)
        if part is not None and x.shape[-1] != part.stop - part.start:
            raise ValueError(
                f"{name} is given {x.shape[-1]} features, but a rank has {part.stop - part.start}"
            )
        key = self.record(name, x)
        values = noise((*x.shape[:-1], width or x.shape[-1]), f"{key}").to(x.dtype)
        if self.loud:
            sizes = torch.logspace(-1, 2.5, x.shape[:-1].numel(), dtype=x.dtype)
            values = values * sizes.view(*x.shape[:-1], 1)
        self.sources[key] = values.requires_grad_()
        spans = self.share.columns.get(name, [range(values.shape[-1])])
        return torch.cat([values[..., span.start : span.stop] for span in spans], -1)

    def differentiate(self, parameters: Mapping[str, torch.Tensor], world: int) -> None:
        """Sends a random gradient back from each tensor that a tap saw."""
        self.sources |= {(name, -1): each for name, each in parameters.items()}
        ends, gradients = [], []
        for key, value in self.seen.items():
            if isinstance(value, torch.Tensor) and value.requires_grad:
                part, shape = self.share.rows.get(key[0]), [*value.shape]
                if part is not None:
                    shape[-1] *= world
                gradient = noise(shape, f"gradient of {key}").to(value.dtype)
                ends.append(value)
                gradients.append(gradient if part is None else gradient[..., part])
        sources = [*self.sources.values()]
        if ends:
            found = torch.autograd.grad(ends, sources, gradients, materialize_grads=True)
            self.gradients = dict(zip(self.sources, found, strict=True))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"]:
            return args[0] * self._draw(args[0], kwargs["p"])
        if func is F.scaled_dot_product_attention and kwargs.get("dropout_p"):
            result = func(*args, **kwargs | {"dropout_p": 0.0})
            return result * self._draw(result, kwargs["dropout_p"])
        return func(*args, **kwargs)

    def _draw(self, x: torch.Tensor, rate: float) -> float:
        """Returns a factor that shows where dropout is, and with what rate."""
        self.draws.append(Draw(next(reversed(self.seen), ("", 0))[0], x.shape, rate, type(x)))
        return 1 + rate


@torch.no_grad()
def is_close(found: Any, expected: Any, tolerance: float) -> bool:
    """Tensors are compared token by token, so that large tokens do not hide small ones."""
    if found is expected:
        return True
    if isinstance(expected, torch.Tensor):
        if not isinstance(found, torch.Tensor) or found.shape != expected.shape:
            return False
        expected = expected.float()
        error, size = (vector_norm(each, dim=-1) for each in (found - expected, expected))
        return bool((error <= tolerance * (size + 1)).all())
    if isinstance(expected, dict) and isinstance(found, dict):
        return found.keys() == expected.keys() and all(
            is_close(found[key], each, tolerance) for key, each in expected.items()
        )
    if isinstance(expected, tuple) and isinstance(found, tuple):
        return is_close(dict(enumerate(found)), dict(enumerate(expected)), tolerance)
    return type(found) is type(expected) and bool(found == expected)
