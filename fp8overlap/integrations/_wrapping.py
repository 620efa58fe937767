"""Puts code around a module's ``forward``, or around a method, without changing its class."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._nn.norms import has_hooks
from .._nn.replicas import run_as_model

#: Called as ``wrapper(module, forward, *args, **kwargs)``. It goes on by calling ``forward``.
Wrapper = Callable[..., Any]


def wrap_forward(module: nn.Module, wrapper: Wrapper) -> None:
    """Puts a wrapper around the module's ``forward`` and earlier wrappers, but inside its hooks."""
    vars(module).setdefault("_wrappers", []).append(wrapper)
    restore_wrappers(module)


def wrap_recomputation_too(module: nn.Module, wrapper: Wrapper) -> None:
    """``wrap_forward``, for a wrapper without which the module would compute something else.

    Newer transformers checkpoint a decoder layer inside its ``forward``, and so inside the wrapper.
    """
    if hasattr(module, "gradient_checkpointing"):
        wrapper = functools.partial(_also_in_recomputation, wrapper)
    wrap_forward(module, wrapper)


def _also_in_recomputation(
    wrapper: Wrapper, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    checkpoint = module.__dict__.get("_gradient_checkpointing_func")
    if checkpoint is None or torch.compiler.is_compiling():  # The compiler traces only one pass.
        return wrapper(module, forward, *args, **kwargs)
    is_first_pass = True

    def run(function: Callable[..., Any], /, *inputs: Any) -> Any:
        return function(*inputs) if is_first_pass else wrapper(module, function, *inputs)

    vars(module)["_gradient_checkpointing_func"] = lambda function, *inputs: checkpoint(
        functools.partial(run, function), *inputs
    )
    try:
        return wrapper(module, forward, *args, **kwargs)
    finally:
        is_first_pass, vars(module)["_gradient_checkpointing_func"] = False, checkpoint


def restore_wrappers(module: nn.Module) -> None:
    """Call it after another library may have replaced or removed the module's ``forward``."""
    assigned = innermost = vars(module).get("forward")
    while innermost is not None and getattr(innermost, "func", None) is not _forward:
        innermost = getattr(innermost, "__wrapped__", None)
    is_run_by_class = assigned is None and hasattr(module, "_written_out")
    if innermost is None and "_wrappers" in vars(module) and not is_run_by_class:
        forward = functools.partial(_forward, module, assigned)
        vars(module)["forward"] = _named_after(module.forward, forward)


def _forward(module: nn.Module, assigned: Any, /, *args: Any, **kwargs: Any) -> Any:
    """``assigned`` is the ``forward`` that another library had put on the module, if any."""
    if assigned is None:
        forward = functools.partial(type(module).forward, module)
    else:
        forward = functools.partial(run_as_model, assigned)
    return wrapped(module, forward)(*args, **kwargs)


def wrapped(module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    for wrapper in module.__dict__.get("_wrappers", ()):
        forward = functools.partial(wrapper, module, forward)
    return forward


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any], *bound: object) -> None:
    """Has ``wrapper(method, *bound, ...)`` take a method's place, if the object has one."""
    if method := getattr(owner, name, None):
        setattr(owner, name, _named_after(method, functools.partial(wrapper, method, *bound)))


def _named_after(method: Callable[..., Any], new: Callable[..., Any]) -> Callable[..., Any]:
    """transformers reads signatures. Annotations are not copied: some cannot be pickled."""
    return functools.update_wrapper(new, method, ("__name__", "__doc__"), ())


def is_patched(module: nn.Module) -> bool:
    """Whether another library has given this one module another ``forward``."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    is_ours = isinstance(forward, functools.partial) and forward.func is _forward
    return not is_ours or forward.args[1] is not None


def is_observed(module: nn.Module) -> bool:
    """Whether someone would notice if the module were not called. ``fully_shard`` adds hooks."""
    return has_hooks(module) or ("forward" in module.__dict__ and is_patched(module))
