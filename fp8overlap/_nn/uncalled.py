"""Modules whose parameters a fused call reads without calling them."""

from __future__ import annotations

from torch import nn


def work_left_out(module: nn.Module) -> str:
    """What a call of this instance would do beyond its class's ``forward``, if anything.

    Hooks that only observe are no such thing.
    """
    own = module.__dict__
    if "forward" in own:
        return "has had its forward replaced, as by accelerate's offloading"
    if module._forward_pre_hooks and ("weight" in own or "bias" in own):
        return "has a hook that computes its parameters, as pruning and weight_norm add"
    return ""
