"""Decides whether written-out code may replace a module's own, and notices later changes."""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from ._classes import extend
from ._comparison import Trace, is_close
from ._twin import MODULE_ATTRIBUTES, Twin
from ._wrapping import is_observed, is_patched, wrapped

FormT = TypeVar("FormT")
#: The names that lead from a module to one of its settings, such as ("config", "clip_qkv").
Path = tuple[str, ...]
#: Equal formulas differ by 1e-6 in FP32. GELU and its approximation by tanh differ by 2e-4.
_TOLERANCE = 3e-5
_VALUES = (bool, int, float, str, tuple, list, dict, enum.Enum, torch.dtype, type(None))
#: transformers checkpoints the written-out code too, and its hub kernels change no result.
_HARMLESS = {("gradient_checkpointing",), ("_kernel_funcs",)}


def setting_of(owner: Any, path: Path) -> Any:
    """None if there is no such setting."""
    for name in path:
        owner = getattr(owner, name, None)
    return owner


class _Code:
    """A class and its ``forward``, as it was when it was compared or unpickled."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self.kind, self.forward = kind, kind.forward

    def __reduce__(self) -> tuple[Any, ...]:
        return _Code, (self.kind,)


class Guard(NamedTuple):
    """What a module's own code depends on and the written-out code ignores."""

    code: _Code
    settings: tuple[tuple[Path, Any], ...]
    #: The children that only its own code calls, such as an activation, by name.
    skipped: tuple[tuple[str, _Code], ...]

    def holds(self, module: nn.Module) -> bool:
        """Whether all that is still as it was when the two were compared."""
        for name, code in self.skipped:
            child: Any = module._modules.get(name)
            is_same = type(child) is code.kind and code.kind.forward is code.forward
            if not is_same or is_observed(child):
                return False
        for path, expected in self.settings:
            value = setting_of(module, path)
            if value is expected or _is_same_partial(value, expected):
                continue
            if (
                not (isinstance(expected, _VALUES) and isinstance(value, _VALUES))
                or value != expected
            ):
                return False
        return self.code.kind.forward is self.code.forward


def _is_same_partial(value: Any, expected: Any) -> bool:
    """The compiler does not know that a partial is itself. transformers' GELU holds one."""
    if not (isinstance(value, functools.partial) and isinstance(expected, functools.partial)):
        return False
    is_same_function = value.func is expected.func
    return is_same_function and value.args == expected.args and value.keywords == expected.keywords


class WrittenOut(nn.Module):
    """The base of the written-out blocks, which come before a module's own class in its bases.

    It runs the module's wrappers itself. A ``forward`` on the instance would make torch.compile
    compile each decoder layer anew.
    """

    _form: Any
    _guard: Guard

    @classmethod
    def replace(cls, module: nn.Module, form: object, guard: Guard) -> None:
        if not is_patched(module):
            vars(module).pop("forward", None)
        extend(module, cls, type(module))
        vars(module).update(_form=form, _guard=guard)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return wrapped(self, self._written_out)(*args, **kwargs)

    def _written_out(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _own_code(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


class Pair(NamedTuple):
    """A module, and its copy in a twin."""

    real: nn.Module
    copy: Any
    twin: Twin

    def child(self, name: str) -> Pair:
        return Pair(self.real.get_submodule(name), self.copy.get_submodule(name), self.twin)


def first_that_agrees(
    pair: Pair,
    own: Callable[[], Any],
    forms: Iterable[FormT],
    written_out: Callable[[FormT], Any],
    skipped: Collection[str] = (),
) -> tuple[FormT, Guard] | None:
    """The first form whose code agrees with the module's own, in evaluation and in training.

    Args:
        own, written_out: they call the two codes on the copy, with the same input.
        skipped: the names of the children that the written-out code does not call.
    """
    children = [pair.real._modules[name] for name in skipped]
    if any(each is None or each._modules or each._buffers for each in children):
        return None
    if pair.real._buffers:
        return None

    def run(call: Callable[[], Any], training: bool, read: set[Path]) -> Trace:
        with _watching(pair.copy, skipped, read):
            return pair.twin.run(pair.copy, call, training, Trace(loud=True))

    read_by_own: set[Path] = set()
    expected = [run(own, training, read_by_own) for training in (False, True)]
    for form in forms if not any(each.error for each in expected) else ():
        read: set[Path] = set()
        traces = (run(lambda: written_out(form), each, read) for each in (False, True))  # noqa: B023
        if all(map(_agree, traces, expected)):
            guard = _guard(pair.real, read_by_own - read, skipped)
            return guard and (form, guard)
    return None


def _agree(found: Trace, expected: Trace) -> bool:
    return (
        found.error is None
        and not expected.weights_read
        and is_close(found.seen, expected.seen, _TOLERANCE)
        and is_close(found.gradients, expected.gradients, _TOLERANCE)
    )


def _guard(module: nn.Module, paths: set[Path], skipped: Collection[str]) -> Guard | None:
    settings = []
    for path in sorted(paths - _HARMLESS):
        value = setting_of(module, path)
        if isinstance(value, torch.Tensor):
            return None  # A change of its values would go unnoticed.
        settings.append((path, copy.deepcopy(value) if isinstance(value, _VALUES) else value))
    children = ((name, _Code(type(module.get_submodule(name)))) for name in skipped)
    guard = Guard(_Code(type(module)), tuple(settings), tuple(children))
    return guard if guard.holds(module) else None


@contextlib.contextmanager
def _watching(module: nn.Module, children: Collection[str], read: set[Path]) -> Iterator[None]:
    """Adds to ``read`` the settings that are read of a copy, or of some of its children."""
    watched = {module: (), **{module.get_submodule(name): (name,) for name in children}}
    kinds = {each: type(each) for each in watched}

    def get(self: nn.Module, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        is_tensor_or_child = name in own["_parameters"] or name in own["_modules"]
        is_method = name not in own and inspect.isfunction(getattr(kinds[self], name, None))
        if is_tensor_or_child or is_method or name in MODULE_ATTRIBUTES or name.startswith("__"):
            return object.__getattribute__(self, name)
        return _noted(lambda: object.__getattribute__(self, name), (*watched[self], name), read)

    try:
        for each, kind in kinds.items():
            each.__class__ = type(kind.__name__, (kind,), {"__getattribute__": get})
        yield
    finally:
        for each, kind in kinds.items():
            each.__class__ = kind


def _noted(fetch: Callable[[], Any], path: Path, read: set[Path]) -> Any:
    """An attribute that is missing is noted too, since it may be set later."""
    read.add(path)
    value = fetch()
    if isinstance(value, (*_VALUES, torch.Tensor)) or callable(value):
        return value
    read.remove(path)
    return _WatchedConfig(value, path, read)


class _WatchedConfig:
    """Stands for an object that holds settings, and notes which of them are read."""

    def __init__(self, config: object, path: Path, read: set[Path]) -> None:
        self._watched = config, path, read

    def __getattribute__(self, name: str) -> Any:
        config, path, read = object.__getattribute__(self, "_watched")
        if name.startswith("__"):
            return getattr(config, name)
        return _noted(lambda: getattr(config, name), (*path, name), read)
