"""Makes a model's random numbers independent of how the user has seeded the ranks.

What all ranks compute alike must get the same dropout masks, so a call of the model runs on the
first rank's random streams. What a rank computes alone, such as its heads, must get other masks
than its peers'. There it switches to a stream of its own, seeded from the shared one.
Nothing is kept between calls, so torch's generators are all that a checkpoint needs to save.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..._nn import peers
from .._linear import features_of
from .._wrapping import wrap_forward


def _generators(device: torch.device) -> list[torch.Generator]:
    """The device's own comes last."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def adopt_first_streams(
    ranks: peers.Peers, device: torch.device
) -> list[tuple[torch.Generator, torch.Tensor]]:
    """Gives all ranks the first one's streams. Returns the changed ones and their old states."""
    generators = _generators(device)
    own = [each.get_state() for each in generators]
    first = torch.cat(own)
    peers.broadcast(first, ranks)
    changed = []
    for generator, old, new in zip(generators, own, first.split([*map(len, own)]), strict=True):
        if not torch.equal(old, new):
            generator.set_state(new.clone())
            changed.append((generator, old))
    return changed


@contextlib.contextmanager
def on_first_streams(ranks: peers.Peers, device: torch.device) -> Iterator[None]:
    """A rank that had a stream of its own gets it back. Ranks that were in step stay in step."""
    changed = adopt_first_streams(ranks, device)
    try:
        yield
    finally:
        for generator, state in changed:
            generator.set_state(state)


def has_dropout(model: nn.Module) -> bool:
    return any(type(each) is nn.Dropout and each.p > 0 for each in model.modules())


class _OwnStream:
    """Switches a device's generator to this rank's own stream and back. Its methods are hooks."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self.device, self.rank, self.generator = device, rank, _generators(device)[-1]
        self.states: tuple[torch.Tensor, torch.Tensor] | None = None

    def enter(self, *_: object) -> None:
        self.leave()
        shared = self.generator.get_state()
        digest = hashlib.sha256(shared.numpy().tobytes() + str(self.rank).encode()).digest()
        self.generator.manual_seed(int.from_bytes(digest[:7], "little"))
        self.states = shared, self.generator.get_state()

    def leave(self, *_: object) -> None:
        if self.states is None:
            return
        (shared, unused), self.states = self.states, None
        has_drawn = not torch.equal(self.generator.get_state(), unused)
        self.generator.set_state(shared)
        if has_drawn:  # The next seed must be another one.
            torch.rand(1, device=self.device)


def give_own_masks(module: nn.Module, columns: Sequence[str], rank: int, rate: float) -> None:
    """For a module whose dropout, at present of that rate, runs on each rank's own features."""
    layers = [name for name, child in module.named_children() if features_of(child)]
    names = [key for key, value in vars(module).items() if "drop" in key and type(value) is float]
    paths: list[tuple[str, ...]] = [(name,) for name in names]
    paths += [(name, "p") for name, child in module.named_children() if type(child) is nn.Dropout]
    wrapper = functools.partial(_with_own_masks, layers, columns, rank, None if rate else paths)
    wrap_forward(module, wrapper)


def _with_own_masks(
    layers: Sequence[str],
    columns: Sequence[str],
    rank: int,
    rates: Sequence[Sequence[str]] | None,
    module: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The own stream runs from a column layer's end to the next layer's start.

    ``rates`` leads to the module's rates of dropout, if all were 0 when it was sharded.
    """
    if torch.compiler.is_compiling() or not module.training:
        return forward(*args, **kwargs)
    if rates is not None and not any(_read(module, path) for path in rates):
        return forward(*args, **kwargs)
    device = next(module.parameters()).device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return forward(*args, **kwargs)
    stream = _OwnStream(device, rank)
    with contextlib.ExitStack() as hooks:
        hooks.callback(stream.leave)
        # These are the present children, so a LoRA adapter's dropout counts as part of its layer.
        for name in layers:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(stream.leave, prepend=True))
            if name in columns:
                hooks.enter_context(layer.register_forward_hook(stream.enter))
        return forward(*args, **kwargs)


def _read(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = getattr(value, name, None)
    return value
