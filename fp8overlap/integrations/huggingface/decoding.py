"""Lets ``generate``'s decoding steps skip this library's Python, where they gain nothing from it.

A step of a few tokens is bound by the host, and with 16-bit weights only its row layers' sums need
this library. So ``generate`` first copies the stack of blocks, once, into plain modules on this
rank's slices, with each norm as one kernel. The copies share all memory with the model.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ..._nn.dtensors import local
from .._linear import Sharded
from .._probes import Norm, is_patched, norm_of
from .._replicated import localize
from .._sharding import SEQUENCE
from .._stand_in import assigned_names, has_hooks, redirected, stand_in, wrap_forward
from .plan import Resolved, blocks_of, parent_of


def install(model: nn.Module, resolved: Resolved) -> None:
    for name in dict.fromkeys(parent_of(parent_of(b)) for b in blocks_of(model, resolved.layers)):
        owner = model.get_submodule(name)
        for module in owner.modules():
            if norm := norm_of(module):
                vars(module)["_computes"] = norm
        vars(owner)["_plain_children"] = {}
        wrap_forward(owner, _use_plain_children)


@contextlib.contextmanager
def plain_copies(model: nn.Module) -> Iterator[None]:
    """No weight, hook or adapter may be replaced inside."""
    owners = [each for each in model.modules() if vars(each).get("_plain_children") == {}]
    if any(isinstance(each, FSDPModule) for each in model.modules()):
        owners = []  # The weights come and go.
    try:
        with torch.no_grad():
            for owner in owners:
                children = {name: _plain(child) for name, child in owner.named_children()}
                vars(owner)["_plain_children"] = children
        yield
    finally:
        for owner in owners:
            vars(owner)["_plain_children"] = {}


def _use_plain_children(
    owner: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not (torch.compiler.is_compiling() or owner.training or torch.is_grad_enabled()):
        inputs = (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        x = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
        if x is not None and x.dim() > SEQUENCE and x.shape[SEQUENCE] == 1:
            owner._modules.update(vars(owner)["_plain_children"])
    return forward(*args, **kwargs)


def _plain(module: nn.Module) -> nn.Module:
    """The module itself, where a copy would not do the same, or would be slower."""
    is_called = type(module).forward is not nn.Module.forward
    has_fp8 = is_called and any(isinstance(each, Sharded) and each.fp8 for each in module.modules())
    is_changed = is_patched(module) or module._compiled_call_impl is not None
    if has_hooks(module) or is_changed or has_fp8 or assigned_names(module):
        return module
    if isinstance(module, Sharded):
        return _plain_layer(module)
    copy = localize(stand_in(module))
    if any(isinstance(each, DTensor) for each in copy._parameters.values()):
        return module
    vars(copy).pop("forward", None)
    copy._modules.update({name: _plain(child) for name, child in module.named_children()})
    norm = vars(module).get("_computes")
    if norm is None or norm.zero_centered:  # Adding the 1 beforehand would round the weight.
        return copy
    weight, bias = copy._parameters["weight"], copy._parameters.get("bias")
    return redirected(copy, functools.partial(_normalise, copy, norm, weight, bias))


def _plain_layer(layer: Sharded) -> nn.Module:
    sharding = layer.sharding
    is_local = sharding.kind == "column" and sharding.output_layout.is_shard()
    if sharding.exchange is not None or not (is_local or layer.ranks.world == 1):
        return layer
    weight, bias, *_ = layer.projection(exchanged=False, is_decoding=True)
    return redirected(layer, functools.partial(_multiply, layer, local(weight), local(bias)))


def _multiply(layer: nn.Module, weight: Any, bias: torch.Tensor | None, x: torch.Tensor) -> Any:
    return F.linear(x, weight, bias) if x.dtype == weight.dtype else layer(x)


def _normalise(
    module: nn.Module, norm: Norm, weight: Any, bias: torch.Tensor | None, x: torch.Tensor
) -> Any:
    if x.dtype != weight.dtype:
        return module(x)
    if norm.centers:
        return F.layer_norm(x, weight.shape, weight, bias, norm.eps)
    return F.rms_norm(x, weight.shape, weight, norm.eps)
