"""The written-out decoder layer, which hands each of its two norms to the module that reads it."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _norms
from .._mlp import WrittenOutMlp
from .._replacement import Pair, WrittenOut, first_that_agrees
from .._wrapping import is_observed
from .attention import WrittenOutAttention
from .trial import Call

_DATA = (torch.Tensor, tuple, bool, type(None))


class Half(NamedTuple):
    """One residual branch of a decoder layer, by the names of its children."""

    norm: str
    #: The attention, or the MLP or mixture of experts.
    main: str
    #: The norms and dropout that follow it.
    after: tuple[str, ...]


class DecoderForm(NamedTuple):
    first: Half
    second: Half
    #: The names of the arguments after ``hidden_states``, in their order.
    arguments: tuple[str, ...]
    #: The defaults of those that the attention gets. It also gets all other keywords.
    defaults: dict[str, Any]
    #: The arguments that the attention does not get; and of those, the ones that were None in the
    #: comparison, such as a cross-attention's input.
    dropped: tuple[str, ...]
    untried: tuple[str, ...]
    #: Whether the attention gets ``hidden_states`` as a keyword. Its hooks see the difference.
    by_keyword: bool
    #: Whether each branch is multiplied by ``residual_multiplier``.
    is_scaled: bool


class WrittenOutDecoderLayer(WrittenOut):
    """The module's own code runs if a setting has changed since."""

    _form: DecoderForm

    def _written_out(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        form = self._form
        given = kwargs | {form.arguments[index]: value for index, value in enumerate(args)}
        if any(given.get(name) is not None for name in form.untried) or not self._guard.holds(self):
            return self._own_code(hidden_states, *args, **kwargs)
        return _decode(self, form, hidden_states, given)


def _decode(layer: Any, form: DecoderForm, x: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
    passed = form.defaults | {
        name: each for name, each in given.items() if name not in form.dropped
    }
    for half, by_keyword, kwargs in (
        (form.first, form.by_keyword, passed),
        (form.second, False, {}),
    ):
        norm, main = getattr(layer, half.norm), getattr(layer, half.main)
        if _takes_a_norm(main) and _norms.can_fuse(norm):
            is_plain = not (half.after or form.is_scaled)
            if isinstance(main, WrittenOutMlp) and is_plain:
                x = main(x, norm=norm, residual=True)
                continue
            if isinstance(main, WrittenOutAttention) and is_plain and main.adds_residual(x):
                x = main(x, norm=norm, residual=True, **kwargs)[0]
                continue
            y, kwargs = x, kwargs | {"norm": norm}
        else:
            y = norm(x)
        y = main(hidden_states=y, **kwargs) if by_keyword else main(y, **kwargs)
        y = y[0] if isinstance(y, tuple) else y
        for name in half.after:
            y = getattr(layer, name)(y)
        x = x + (y * layer.residual_multiplier if form.is_scaled else y)
    return x


def _takes_a_norm(module: nn.Module) -> bool:
    """A hook must see the normalised input."""
    return isinstance(module, (WrittenOutAttention, WrittenOutMlp)) and not is_observed(module)


def _forms(layer: nn.Module, call: Call, children: Mapping[str, Call]) -> list[DecoderForm]:
    """``children`` are in the order of their calls, which suggests the forms."""
    names = list(children)
    parameters = [*inspect.signature(type(layer).forward).parameters.values()][1:]
    if len(names) < 4 or parameters[0].name != "hidden_states":
        return []
    if parameters[-1].kind != parameters[-1].VAR_KEYWORD:
        return []
    named = {each.name: each.default for each in parameters[1:-1]}
    given, attention = (
        call.kwargs | dict(zip(named, call.args[1:], strict=False)),
        children[names[1]],
    )
    dropped = tuple(name for name in named if name not in attention.kwargs)
    defaults = {
        name: None if default is inspect.Parameter.empty else default
        for name, default in named.items()
        if name not in dropped
    }
    untried = tuple(name for name in dropped if given.get(name) is None)
    return [
        DecoderForm(
            Half(names[0], names[1], tuple(names[2:start])),
            Half(names[start], names[start + 1], tuple(names[start + 2 :])),
            tuple(named),
            defaults,
            dropped,
            untried,
            by_keyword=not attention.args,
            is_scaled=is_scaled,
        )
        for is_scaled, start in itertools.product((False, True), range(2, len(names) - 1))
        if any(True for _ in layer.get_submodule(names[start + 1]).children())
    ]


def replace_decoder_layer(pair: Pair, call: Call, children: Mapping[str, Call]) -> Sequence[Half]:
    """Replaces the module's code if it agrees, and returns its halves.

    ``call`` is how its model called the copy, and ``children`` how the copy called its children.
    """
    layer, forms = pair.copy, _forms(pair.copy, call, children)
    if not forms or not call.args:
        return ()
    given = call.kwargs | dict(zip(forms[0].arguments, call.args[1:], strict=False))
    # The layer's own code may only pass on objects such as the cache.
    given = {name: each if isinstance(each, _DATA) else object() for name, each in given.items()}
    given |= {"any_other_keyword": True}

    def child(name: str, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.pop("hidden_states")
        pair.twin.trace.record(f"arguments of {name}", (len(args), args[1:], kwargs))
        y, length = pair.twin.trace.tap(name, x), children[name].results
        return y if length is None else (y, *["another result"] * (length - 1))

    def new_input() -> torch.Tensor:
        return pair.twin.trace.tap("input", call.args[0].detach())

    stubbed = {layer.get_submodule(name): functools.partial(child, name) for name in children}
    kept = {each: vars(each).get("forward", each.forward) for each in stubbed}
    for each, forward in stubbed.items():
        vars(each)["forward"] = forward
    match = first_that_agrees(
        pair,
        lambda: layer(new_input(), **given),
        forms,
        lambda form: _decode(layer, form, new_input(), given),
    )
    for each, forward in kept.items():
        vars(each)["forward"] = forward
    if match is None:
        return ()
    WrittenOutDecoderLayer.replace(pair.real, *match)
    return match[0].first, match[0].second
