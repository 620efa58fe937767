"""Registers a kind of call as a torch operator, for the compiler, the profiler and dispatch modes.

All operators have one form: the tensors, their names, the ranks, the caller, and the call's fields.
Their body is ``prepared.run``. The default overload returns its results. A call that changes
tensors of the caller's takes the overload ``update``, which is given its results to write as well:
torch.compile cannot handle an operator that does both with lists.
"""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

from .. import _torch
from .._buffer.registry import buffer_of
from .._executor.plan import Tensors
from .._native import core
from . import prepared
from .cache import RandomEvictionCache
from .prepared import Call

C = TypeVar("C", bound=Call)

#: Sizes may be symbolic, so that a compiled graph serves all token counts.
Sizes = tuple[int, ...]
_SCHEMA_TYPES: dict[object, str] = {
    str: "str",
    bool: "bool",
    int: "int",
    float: "float",
    int | None: "int?",
    Sizes: "SymInt[]",
    Sizes | None: "SymInt[]?",
    torch.dtype: "ScalarType",
    frozenset[str]: "str",
}

_library = torch.library.Library("fp8overlap", "DEF")

# The compiler drops a call whose result is empty, since nothing reads it. On a rank without tokens
# that would leave the peers waiting, so this operator, which is never dropped, pretends to read it.
_library.define("keep(Tensor result) -> ()")
_library.impl("keep", lambda result: None, "CompositeExplicitAutograd")
_library.impl("keep", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fp8overlap::keep", lambda result: None, lib=_library)
_torch.declare_side_effect(_library, "fp8overlap::keep")


class Operator(Generic[C]):
    """``torch.ops.fp8overlap.<name>``, for the calls of one named tuple.

    Args:
        writes: gives the names of those of the caller's tensors that a call may change.
        autograd: its derivative, which takes what ``run`` takes. By default it has none.
        body: what runs when it is dispatched.
    """

    def __init__(
        self,
        name: str,
        call_type: type[C],
        writes: Callable[[C], Sequence[str]] | None = None,
        autograd: Callable[[C, Tensors, str, int], None] | None = None,
        body: Callable[[C, Tensors, str, int], None] = prepared.run,
    ) -> None:
        self._call_type, self._writes = call_type, writes
        self._decoded: RandomEvictionCache[tuple[C, list[str]]] = RandomEvictionCache(256)
        fields = ", ".join(f"{type} {field}" for field, type in _schema_of(call_type))
        rest = f"str names, str peers, int identity, {fields}"
        _library.define(f"{name}(Tensor[] read, Tensor[] written, {rest}) -> Tensor[]")
        if writes:
            _library.define(f"{name}.update(Tensor[] read, Tensor(a!)[] written, {rest}) -> ()")
        self._packet = getattr(torch.ops.fp8overlap, name)
        for overload in [name, f"{name}.update"] if writes else [name]:
            kernel = functools.partial(self._kernel, returns=overload == name)
            real = _torch.not_compiled(kernel(body))
            _library.impl(overload, real, "CompositeExplicitAutograd")
            torch.library.register_fake(f"fp8overlap::{overload}", kernel(_run_fake), lib=_library)
            derivative = kernel(autograd) if autograd else torch.library.fallthrough_kernel
            _library.impl(overload, derivative, "Autograd")

    def run(self, call: C, tensors: Tensors, peers: str = "") -> None:
        """Adds the call's results to ``tensors``. ``peers`` names the ranks."""
        if torch.compiler.is_compiling() or _torch.is_observed():
            self.dispatch(call, tensors, peers)
        else:
            prepared.run(call, tensors, peers)

    def dispatch(self, call: C, tensors: Tensors, peers: str, identity: int = 0) -> None:
        """``run`` through torch's dispatcher, which costs more than a small GEMM takes."""
        try:
            results = call.results(tensors)
        except (TypeError, ValueError) as error:
            if peers and prepared.communicates(call):
                refuse(call.name, peers, list(tensors.values()), error)
            raise
        writable = self._writes(call) if self._writes else []
        written = [name for name in tensors if name in writable]
        read = [name for name in tensors if name not in written]
        if written:
            tensors.update({name: each.like(tensors[read[0]]) for name, each in results.items()})
            written += list(results)
        returned = (self._packet.update if written else self._packet.default)(
            [tensors[name] for name in read],
            [tensors[name] for name in written],
            ",".join(read + written),
            peers,
            identity,
            *_flatten(call),
        )
        for index, name in enumerate([] if written else results):
            tensors[name] = returned[index]
        for name, result in results.items() if peers else ():
            if any(size == 0 for size in result.shape):
                torch.ops.fp8overlap.keep.default(tensors[name])

    def _kernel(
        self, body: Callable[[C, Tensors, str, int], None], returns: bool
    ) -> Callable[..., Any]:
        def kernel(
            read: list[torch.Tensor],
            written: list[torch.Tensor],
            names: str,
            peers: str,
            identity: int,
            *fields: Any,
        ) -> list[torch.Tensor] | None:
            tensors = dict(zip(names.split(","), read + written, strict=True))
            call, results = self._decode(fields, tensors, returns)
            body(call, tensors, peers, identity)
            return [tensors[name] for name in results] if returns else None

        return kernel

    def _decode(
        self, fields: Sequence[Any], tensors: Tensors, returns: bool
    ) -> tuple[C, list[str]]:
        """The call, and the names of the results that the operator returns.

        That takes as long as queueing the call, so it is cached if the tensors are real.
        """
        are_plain = _torch.PLAIN_TYPES.issuperset(map(type, tensors.values()))
        layouts = are_plain and not _torch.functorch_is_active() and core.layouts(tensors)
        key = (layouts, returns, *[tuple(each) if type(each) is list else each for each in fields])
        if not (decoded := layouts and self._decoded.get(key)):
            call = _unflatten(self._call_type, iter(fields))
            decoded = call, list(call.results(tensors)) if returns else []
            if layouts:
                self._decoded.put(key, decoded, 1)
        return decoded


def _run_fake(call: Call, tensors: Tensors, *ranks: object) -> None:
    first = next(iter(tensors.values()))
    tensors.update({name: result.like(first) for name, result in call.results(tensors).items()})


def refuse(name: str, peers: str, arguments: Sequence[object], error: BaseException) -> None:
    """Tells the peers that this rank raised. Else their call would pair with its next one."""
    for each in arguments if not torch.compiler.is_compiling() else ():
        if isinstance(each, torch.Tensor) and (each.is_cuda or each.is_cpu):
            buffer_of(peers, each.device)._refuse(name, error)
            return


_hints: dict[type, dict[str, Any]] = {}


def _schema_of(record: type, prefix: str = "") -> Iterator[tuple[str, str]]:
    """The fields of a named tuple. Those that are named tuples themselves stand for theirs."""
    _hints[record] = typing.get_type_hints(record)
    for field, hint in _hints[record].items():
        if hint in _SCHEMA_TYPES:
            yield prefix + field, _SCHEMA_TYPES[hint]
        else:
            yield from _schema_of(hint, f"{prefix}{field}_")


def _flatten(record: Any) -> list[Any]:
    fields = []
    for value in record:
        nested = isinstance(value, tuple) and hasattr(value, "_fields")
        if isinstance(value, frozenset):
            value = ",".join(sorted(value))
        fields += _flatten(value) if nested else [value]
    return fields


def _unflatten(record: type[C], fields: Iterator[Any]) -> C:
    values = []
    for hint in _hints[record].values():
        value = next(fields) if hint in _SCHEMA_TYPES else _unflatten(hint, fields)
        if hint == frozenset[str]:
            value = frozenset(filter(None, value.split(",")))
        values.append(tuple(value) if isinstance(value, list) else value)
    return record(*values)
