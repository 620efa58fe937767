"""Changes what a module's ``forward`` sees, without changing the module.

``forward`` runs on a stand-in: a shallow copy that lives for one call, in which wrappers replace
parameters and children. So a call leaves no state behind, which ``torch.compile`` demands under
activation checkpointing, and names, hooks and state dicts stay as they are.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)
#: Called as ``wrapper(stand_in, forward, *args, **kwargs)``. It goes on by calling ``forward``.
Wrapper = Callable[..., Any]

#: Whether torch.compile can go through a module's ``__dict__``.
_COMPILER_LISTS_ATTRIBUTES = torch.__version__ >= "2.13"
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def stand_in(module: ModuleT) -> ModuleT:
    """A copy with its own tables of parameters and children."""
    copy = object.__new__(type(module))
    if _COMPILER_LISTS_ATTRIBUTES or not torch.compiler.is_compiling():
        copy.__dict__.update(module.__dict__)
    else:
        for name in _attributes_in_use(type(module)):
            if name in module.__dict__:
                copy.__dict__[name] = module.__dict__[name]
    copy.__dict__["_parameters"] = dict(module._parameters)
    copy.__dict__["_modules"] = dict(module._modules)
    return copy


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _attributes_in_use(kind: type) -> tuple[str, ...]:
    """Those of all the class's instances. The compiler runs this once, and gives it no instance."""
    instances = (each for each in gc.get_referrers(kind) if type(each) is kind)
    return tuple({"forward", "_compiled_call_impl"}.union(*map(vars, instances)))


def redirected(module: ModuleT, call: Callable[..., Any]) -> ModuleT:
    """A stand-in that reads as the module does, but runs only ``call`` when it is called."""
    copy = stand_in(module)
    # nn.Module calls the first without any hooks, even global ones. The compiler reads the rest.
    copy.__dict__["_compiled_call_impl"] = copy.__dict__["forward"] = call
    if torch.compiler.is_compiling():
        for hooks in _HOOKS:
            copy.__dict__[hooks] = {}
        # With all tables of hooks empty, torch 2.11 would compile the class's forward instead.
        copy.__dict__["_forward_hooks_with_kwargs"] = {-1: True}
    return copy


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def is_wrapped(module: nn.Module) -> bool:
    """Whether a call of the module goes straight to its wrappers."""
    forward = module.__dict__.get("forward")
    return isinstance(forward, functools.partial) and forward.func is _forward


def wrap_forward(module: nn.Module, wrapper: Wrapper) -> None:
    """Puts a wrapper around the module's ``forward`` and around earlier wrappers."""
    module.__dict__.setdefault("_wrappers", []).append(wrapper)
    module.__dict__["_assigned_names"] = assigned_names(module)
    restore_wrappers(module)


def restore_wrappers(module: nn.Module) -> None:
    """Call it after another library may have replaced or removed the module's ``forward``."""
    assigned = innermost = module.__dict__.get("forward")
    while innermost is not None and getattr(innermost, "func", None) is not _forward:
        innermost = getattr(innermost, "__wrapped__", None)
    if innermost is None and "_wrappers" in module.__dict__:
        forward = functools.partial(_forward, module, assigned)
        module.__dict__["forward"] = _named_after(module.forward, forward)


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any], *bound: object) -> None:
    """Has ``wrapper(method, *bound, ...)`` take a method's place, if the object has one."""
    if method := getattr(owner, name, None):
        wrapped = functools.partial(wrapper, method, *bound)
        setattr(owner, name, _named_after(method, wrapped))


def _named_after(method: Callable[..., Any], wrapped: Callable[..., Any]) -> Callable[..., Any]:
    """transformers reads signatures. Annotations are not copied: some cannot be pickled."""
    return functools.update_wrapper(wrapped, method, ("__name__", "__doc__"), ())


def _forward(module: nn.Module, assigned: Any, /, *args: Any, **kwargs: Any) -> Any:
    """``assigned`` is the ``forward`` that another library had put on the module, if any."""
    copy = stand_in(module)
    forward: Callable[..., Any] = functools.partial(_run_on, copy, module, assigned)
    for wrapper in module.__dict__["_wrappers"]:
        forward = functools.partial(wrapper, copy, forward)
    return forward(*args, **kwargs)


def _run_on(copy: nn.Module, module: nn.Module, assigned: Any, /, *args: Any, **kwargs: Any) -> Any:
    if assigned is None:
        forward = type(module).forward
    elif isinstance(assigned, types.MethodType) and assigned.__self__ is module:
        forward = assigned.__func__
    else:
        return _run_in_place(copy, module, functools.partial(assigned, *args, **kwargs))
    # What the module's own code assigns to ``self`` belongs to the module.
    before = _assignable(copy)
    result = forward(copy, *args, **kwargs)
    for name, value in _assignable(copy).items():
        if name not in before or before[name] is not value:
            object.__setattr__(module, name, value)
    return result


def _assignable(module: nn.Module) -> dict[str, Any]:
    """The compiler cannot read every attribute, so it gets those that the code names."""
    own = module.__dict__
    if not torch.compiler.is_compiling():
        return own.copy()
    return {name: own[name] for name in own["_assigned_names"] if name in own}


def assigned_names(module: nn.Module) -> tuple[str, ...]:
    """The attributes that ``forward`` assigns, itself or through other methods."""
    return _assigned_by(cast(type, type(module)))


@functools.cache
def _assigned_by(kind: type) -> tuple[str, ...]:
    names, seen, pending = set(), set(), ["forward"]
    while pending:
        seen.add(method := pending.pop())
        for base in kind.__mro__:
            if base is not nn.Module and inspect.isfunction(function := vars(base).get(method)):
                code = inspect.unwrap(function).__code__
                steps = dis.get_instructions(code)
                names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
                pending += set(code.co_names) - seen
    return tuple(sorted(names))


def _run_in_place(copy: nn.Module, module: nn.Module, call: Callable[[], Any]) -> Any:
    """A closure holds the module itself, which must therefore borrow the stand-in's attributes."""
    own = vars(module)
    borrowed = {name: value for name, value in vars(copy).items() if own.get(name) is not value}
    kept = {name: own[name] for name in borrowed if name in own}
    own.update(borrowed)
    try:
        return call()
    finally:
        for name in borrowed:
            del own[name]
        own.update(kept)
