"""The written-out MLP: one operation for the norm before it, its layers and its activation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from .. import _migrations
from . import _norms
from ._calls import is_one_operation, run_mlp
from ._comparison import TOKENS
from ._linear import Sharded
from ._replacement import Pair, WrittenOut, first_that_agrees
from ._siblings import project
from ._twin import Tap, call_with
from ._wrapping import is_observed

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class MlpForm(NamedTuple):
    """Which of a module's children play which part, by name."""

    #: The gate, if it is a layer of its own, and the up projection.
    firsts: tuple[str, ...]
    down: str
    #: Whether one layer makes the gate's features and then the up projection's.
    packed: bool
    activation: str
    #: An ``nn.Dropout`` that follows.
    dropout: str | None

    def steps(self) -> list[str]:
        return [*self.firsts, self.activation, self.down]


class WrittenOutMlp(WrittenOut):
    """The module's own code runs in the calls that cannot be fused."""

    _form: MlpForm

    def _written_out(
        self, *args: Any, norm: nn.Module | None = None, residual: bool = False, **kwargs: Any
    ) -> Any:
        """``norm`` is applied to the input first. ``residual`` adds the input to the result."""
        form, children = self._form, self._modules
        layers: list[Any] = [children[name] for name in (*form.firsts, form.down)]
        is_usual = len(args) == 1 and not kwargs and _can_skip(layers) and self._guard.holds(self)
        firsts, down = layers[:-1], layers[-1]
        if is_usual and is_one_operation(firsts, down, args[0]):
            adds = residual and form.dropout is None
            y = run_mlp(
                firsts, down, form.packed, form.activation, args[0], _norms.fused(norm), adds
            )
            y = y if form.dropout is None else getattr(self, form.dropout)(y)
            residual = residual and not adds
        else:
            y = self._own_code(*(args if norm is None else (norm(args[0]), *args[1:])), **kwargs)
        return args[0] + y if residual else y


def _can_skip(layers: Sequence[nn.Module]) -> bool:
    return all(isinstance(each, Sharded) and not is_observed(each) for each in layers)


def _step_by_step(module: Any, form: MlpForm, x: torch.Tensor, norm: nn.Module | None) -> Any:
    """What the one operation computes."""
    parts = project([module._modules[name] for name in form.firsts], x, norm)
    gate, *up = parts[0].chunk(2, -1) if form.packed else parts
    hidden = _ACTIVATIONS[form.activation](gate)
    y = module._modules[form.down](hidden * up[0] if up else hidden)
    return y if form.dropout is None else module._modules[form.dropout](y)


def replace_mlp(pair: Pair, columns: Sequence[str]) -> MlpForm | None:
    """Replaces the module's code if it is just an MLP that starts with the layers ``columns``.

    Each call checks the layers anew, so they may be converted, wrapped or hooked later.
    """
    children = dict(pair.copy.named_children())
    layers = [name for name, child in children.items() if isinstance(child, Tap)]
    downs = [name for name in layers if name not in columns]
    if len(downs) != 1 or len(columns) > 2 or {*layers} != {*columns, *downs}:
        return None
    first, down = children[columns[0]], children[downs[0]]
    packed = len(columns) == 1 and first.out_features == 2 * down.in_features
    dropout = next((name for name, each in children.items() if type(each) is nn.Dropout), None)
    forms = [
        MlpForm(firsts, downs[0], packed, activation, dropout)
        for activation, firsts in itertools.product(_ACTIVATIONS, itertools.permutations(columns))
    ]

    def new_input() -> torch.Tensor:
        return pair.twin.trace.tap("input", torch.zeros(*TOKENS, first.in_features).float())

    # A rate of 0 would hide where the dropout is, and it may be raised later.
    rates = {each: each.p for each in children.values() if type(each) is nn.Dropout}
    for each in rates:
        each.p = 0.5
    match = first_that_agrees(
        pair,
        lambda: call_with(pair.copy, new_input()),
        forms,
        lambda form: _step_by_step(pair.copy, form, new_input(), None),
        [name for name in children if name not in (*layers, dropout)],
    )
    for each, rate in rates.items():
        each.p = rate
    if match is None:
        return None
    WrittenOutMlp.replace(pair.real, *match)
    return match[0]


__getattr__ = _migrations.old_names(__name__)
