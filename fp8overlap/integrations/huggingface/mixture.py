"""Under sequence parallelism, runs a mixture's block on this rank's tokens.

The block keeps transformers' code. Its router sees only this rank's tokens, so its gradient is
summed over the ranks. The experts and the shared experts gather the tokens and scatter their sums
behind their GEMMs. A block for which that would change a result gets all tokens instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from ... import _torch
from ..._nn.norms import has_hooks
from .._collectives import as_shard, chunk_sizes, whole
from .._comparison import TOKENS, Trace, is_close, noise
from .._sharding import SEQUENCE
from .._twin import Hollow, Twin
from .._wrapping import is_patched, wrap_forward
from .experts import fused_activation

_RECORDING = "transformers.utils.output_capturing"


class Mixture(NamedTuple):
    """The children of a mixture's block that need all tokens, by their names in it."""

    experts: str
    #: The MLPs of sharded layers: the shared experts.
    shared: tuple[str, ...]


def treats_each_token_alone(block: nn.Module, mixture: Mixture, x: torch.Tensor) -> bool:
    """Whether the block's code gives the same results, and gradients, on parts of a sequence.

    ``x`` is what its model gave it in the trial.
    """
    twin = Twin(block, [name for name, _ in block.named_modules()])
    copy: nn.Module = twin.module
    for name in (mixture.experts, *mixture.shared):
        copy._modules[name] = _Stub()
    for module in copy.modules():
        for key, each in module._parameters.items():
            if isinstance(each, Hollow):  # A large router.
                values = noise(each.shape, key) / each.shape[-1] ** 0.5
                module._parameters[key] = nn.Parameter(values)

    def call(cuts: list[int]) -> torch.Tensor:
        state = [(each, dict(vars(each)), _buffers_of(each)) for each in copy.modules()]
        tokens = twin.trace.tap("input", torch.zeros(*TOKENS, x.shape[-1]))
        y = torch.cat([copy(part.clone()) for part in tokens.tensor_split(cuts, 1)], 1)
        for each, attributes, buffers in state:
            is_same = all(value is attributes.get(key) for key, value in vars(each).items())
            if not (is_same and is_close(_buffers_of(each), buffers, 0)):
                raise RuntimeError("It keeps statistics of its tokens.")
        return y

    for training in (False, True):
        at_once, parts = (
            twin.run(copy, functools.partial(call, cuts), training, Trace()) for cuts in ([], [1])
        )
        found, expected = ((each.seen, each.gradients) for each in (parts, at_once))
        if at_once.error or parts.error or at_once.draws or not is_close(found, expected, 1e-3):
            return False
    return True


def _buffers_of(module: nn.Module) -> tuple[torch.Tensor, ...]:
    return tuple(each.clone() for each in module.buffers(recurse=False))


class _Stub(nn.Module):
    """Stands for the experts or for an MLP. Its result depends on all its inputs, by token."""

    def forward(self, x: torch.Tensor, *routing: torch.Tensor) -> torch.Tensor:
        if x.shape[:-1].numel() > TOKENS[0] * TOKENS[1]:
            raise RuntimeError("It is given a token more than once.")
        return x.sin() * ((routing[0] + 1) * routing[1]).sum(-1, True) if routing else x.cos()


def install(block: nn.Module, mixture: Mixture) -> None:
    """Call it after the block has been wrapped to get all tokens, which it may still need."""
    vars(block)["_mixture"] = mixture
    for name in (mixture.experts, *mixture.shared):
        vars(block.get_submodule(name))["_split_tokens"] = None
    for name in mixture.shared:
        wrap_forward(block.get_submodule(name), _as_sequence)
    wrap_forward(block, _on_own_tokens)


def _on_own_tokens(block: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mixture: Mixture = block._mixture
    sharded = [block._modules[name] for name in (mixture.experts, *mixture.shared)]
    unsplit = [each for c in block.children() if c not in sharded for each in c.modules()]
    if len(args) != 1 or kwargs or not _may_split(block, args[0], sharded, unsplit):
        return forward(*args, **kwargs)
    x, recorded = args[0], _router_logits() if any(m._forward_hooks for m in unsplit) else []
    num_recorded = len(recorded)
    split = x.device_mesh, *x.shape[:2]
    settings: list[tuple[Any, str, Any]] = [(each, "_split_tokens", split) for each in sharded]
    settings += [(each, "_sums_gradients", True) for each in (block, *unsplit)]
    before = [(each, name, each.__dict__.get(name)) for each, name, _ in settings]
    try:
        for setting in settings:
            _torch.set_for_a_call(*setting)
        y = forward(x.to_local())
    finally:
        for setting in before:
            _torch.set_for_a_call(*setting)
    for index in range(num_recorded, len(recorded)):  # The auxiliary loss needs all tokens.
        recorded[index] = _of_all_tokens(recorded[index], x)
    return as_shard(y, x.device_mesh, SEQUENCE, x.shape[SEQUENCE])


def _router_logits() -> Any:
    """The list in which transformers' hooks collect them, if the caller has asked for them."""
    from transformers.utils.output_capturing import _active_collector

    return (_active_collector.get() or {}).get("router_logits", [])


def _may_split(
    block: nn.Module, x: Any, sharded: Sequence[nn.Module], unsplit: Sequence[nn.Module]
) -> bool:
    """A hook inside the block must see all tokens, and so must Mixtral's random jitter."""
    if not isinstance(x, DTensor) or x.placements != (Shard(SEQUENCE),):
        return False
    if 0 in chunk_sizes(x.shape[SEQUENCE], x.device_mesh.size()):
        return False
    if block.training and getattr(block, "jitter_noise", None):
        return False
    if not all("_split_tokens" in each.__dict__ for each in sharded):  # It has been replaced.
        return False
    for module in (*sharded, *unsplit):
        hooks = [getattr(hook, "__module__", "") for hook in module._forward_hooks.values()]
        only_records = hooks and {*hooks} == {_RECORDING} and not module._forward_pre_hooks
        if (has_hooks(module) and not only_records) or is_patched(module):
            return False
    return fused_activation(sharded[0]) is not None


def _as_sequence(mlp: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives a shared expert this rank's tokens as the DTensor that its layers expect."""
    if not (split := mlp.__dict__["_split_tokens"]):
        return forward(*args, **kwargs)
    (mesh, batch, length), (x,) = split, args
    y = forward(as_shard(x.reshape(batch, -1, x.shape[-1]), mesh, SEQUENCE, length))
    return y.to_local().view(*x.shape[:-1], -1)


def _of_all_tokens(logits: torch.Tensor, x: DTensor) -> torch.Tensor:
    """``logits`` is [tokens, experts] or [batch, sequence, experts], for this rank's part of x."""
    own = logits.view(x.shape[0], -1, logits.shape[-1])
    joined: torch.Tensor = whole(as_shard(own, x.device_mesh, SEQUENCE, x.shape[SEQUENCE]))
    return joined.flatten(0, 1) if logits.dim() == 2 else joined
