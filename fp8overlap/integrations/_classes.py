"""Adds behaviour to a module in place, so that it stays an instance of its own class."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn


def extend(module: nn.Module, *bases: type) -> None:
    """Gives the module a class with these bases, one of which is its present class."""
    module.__class__ = _class_with(bases)


@functools.cache
def _class_with(bases: tuple[type, ...]) -> type:
    def reduce(module: nn.Module, _: int) -> tuple[Any, ...]:
        """pickle cannot find such a class by its name."""
        return _new, (bases,), module.__getstate__()

    own = next(base for base in bases if not base.__module__.startswith(__package__))
    # Other libraries know decoder layers, attentions and MLPs by their classes' names.
    prefix = "Sharded" if issubclass(own, nn.Linear | nn.Embedding) else ""
    members = {"__reduce_ex__": reduce, "_pickled_as": _ClassWith(bases)}
    return type(prefix + own.__name__, bases, members)


class _ClassWith:
    """Unpickles as the class with these bases, for ``replicate``, which derives from it again."""

    def __init__(self, bases: tuple[type, ...]) -> None:
        self.bases = bases

    def __reduce__(self) -> tuple[Any, ...]:
        return _class_with, (self.bases,)


def _new(bases: tuple[type, ...]) -> nn.Module:
    return object.__new__(_class_with(bases))


def qualified_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def is_from(value: object, package: str) -> bool:
    """Whether its class, or a base of that, is the package's. This imports nothing."""
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)
