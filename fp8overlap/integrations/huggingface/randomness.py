"""Makes a model's random numbers independent of how the user has seeded the ranks.

What all ranks compute alike must get the same dropout masks, so a call of the model runs on the
first rank's random streams. What a rank computes alone, such as its heads, must get other masks
than its peers'. There it switches to a stream of its own, seeded from the shared one. Compiled code
and CUDA graphs cannot switch streams, so in them a rank draws all ranks' masks and takes its own.
Nothing is kept between calls, so torch's generators are all that a checkpoint needs to save.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ... import _torch
from ..._nn import peers
from .._linear import features_of
from .._replacement import Path, setting_of
from .._wrapping import wrap_recomputation_too
from .regions import head_size


def _generators(device: torch.device) -> list[torch.Generator]:
    """The CPU's generator, and then the GPU's if the device is one."""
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


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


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


def drop_own_features(x: torch.Tensor, rate: float, rank: int, world: int) -> torch.Tensor:
    """Dropout for ranks that share one random stream. Each draws all masks and takes its own."""
    return x * torch.dropout(x.new_ones(world, *x.shape), rate, True)[rank].clone()


def call_from_mode(func: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """The compiler cannot trace the method ``unflatten`` from inside a ``TorchFunctionMode``."""
    if func is torch.Tensor.unflatten:
        func = torch.unflatten
    return func(*args, **(kwargs or {}))


class _OwnMasks(TorchFunctionMode):
    """Replaces a module's dropout with ``drop_own_features``, except on what all ranks have."""

    def __init__(self, rank: int, world: int, dropout: OwnDropout) -> None:
        super().__init__()
        self.rank, self.world, self.dropout = rank, world, dropout

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is F.dropout:
            func = self._dropout
        elif func is F.scaled_dot_product_attention:
            func = self._attention
        return call_from_mode(func, args, kwargs)

    def _dropout(
        self, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        if not (training and p) or self.dropout.is_shared(input.shape):
            return F.dropout(input, p, training, inplace)
        result = drop_own_features(input, p, self.rank, self.world)
        return input.copy_(result) if inplace else result

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> torch.Tensor:
        """torch's kernels take no mask for their dropout, so this computes the weights itself."""
        if not dropout_p:
            return F.scaled_dot_product_attention(
                query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        if enable_gqa:
            key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = ((query * scale) @ key.transpose(-2, -1)).float()
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=key.device).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, -torch.inf)
        elif attn_mask is not None:
            scores = scores + attn_mask
        is_padding = scores.amax(-1, keepdim=True) == -torch.inf  # Such a query sees no key.
        weights = scores.masked_fill(is_padding, 0).softmax(-1).masked_fill(is_padding, 0)
        return drop_own_features(weights, dropout_p, self.rank, self.world).to(value.dtype) @ value


class OwnDropout(NamedTuple):
    """What the trial saw of a module that has dropout on each rank's own features."""

    #: The largest rate of that dropout.
    rate: float
    #: The widths of the hidden states on which the module has dropout too. All ranks have those.
    shared_widths: tuple[int, ...]
    #: Whether ``is_shared`` was right about each of the module's calls of dropout.
    shapes_tell: bool = True

    def is_shared(self, shape: torch.Size) -> bool:
        """Attention weights have four dimensions, and may have any width."""
        return len(shape) != 4 and shape[-1] in self.shared_widths


class _MaskPlan(NamedTuple):
    #: The names of the module's linear layers, and of the column layers among them.
    layers: Sequence[str]
    columns: Sequence[str]
    rank: int
    world: int
    dropout: OwnDropout
    #: For each of the module's rates of dropout, the attributes that lead to it.
    rates: Sequence[Path]


def give_own_masks(
    module: nn.Module, columns: Sequence[str], ranks: peers.Peers, dropout: OwnDropout
) -> None:
    layers = [name for name, child in module.named_children() if features_of(child)]
    names = [key for key, value in vars(module).items() if "drop" in key and type(value) is float]
    rates: list[Path] = [(name,) for name in names]
    rates += [(name, "p") for name, child in module.named_children() if type(child) is nn.Dropout]
    plan = _MaskPlan(layers, columns, ranks.rank, ranks.world, dropout, rates)
    wrap_recomputation_too(module, functools.partial(_with_own_masks, plan))


def _with_own_masks(
    plan: _MaskPlan, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The own stream runs from a column layer's end to the next layer's start."""
    # A rate that was 0 when the module was sharded may have been raised since.
    if not (
        module.training and (plan.dropout.rate or any(setting_of(module, p) for p in plan.rates))
    ):
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling() or is_capturing(device := next(module.parameters()).device):
        _check_masks_can_differ(module, plan.dropout)
        mode = _OwnMasks(plan.rank, plan.world, plan.dropout)
        return _torch.call_in_mode(mode, functools.partial(forward, *args, **kwargs))
    stream = _OwnStream(device, plan.rank)
    with contextlib.ExitStack() as hooks:
        hooks.callback(stream.leave)
        # These are the present children, so a LoRA adapter's dropout counts as part of its layer.
        for name in plan.layers:
            layer = module.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(stream.leave, prepend=True))
            if name in plan.columns:
                hooks.enter_context(layer.register_forward_hook(stream.enter))
        return forward(*args, **kwargs)


def _check_masks_can_differ(module: nn.Module, dropout: OwnDropout) -> None:
    if not dropout.shapes_tell:
        raise NotImplementedError(
            f"parallelize: in compiled code and CUDA graphs, shapes in {type(module).__name__} "
            "do not tell which of its dropout runs on a rank's own features. Run it eagerly, or "
            "set its dropout to 0."
        )
    implementation = setting_of(module, ("config", "_attn_implementation"))
    if head_size(module) and implementation not in (None, "eager", "sdpa"):
        raise NotImplementedError(
            f"parallelize: in compiled code and CUDA graphs, {implementation} would give all "
            "ranks' heads the same dropout masks. Use attn_implementation='sdpa', or set the "
            "attention's dropout to 0."
        )
