"""``Recipe``: how a layer quantises."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch

from .._executor.types import FP8_DTYPES
from .._ops.overlap import check_wire_dtype

_SCALINGS = ("tensor", "delayed", "row", "block", None)
_MAX_MARGIN = 16


class Precision(NamedTuple):
    """What a call needs of a recipe, with the defaults filled in. An operator can take it."""

    #: Empty for 16-bit GEMMs.
    scaling: str
    grad_dtype: torch.dtype
    fast_accum: bool
    margin: int
    fp8_wire: bool
    #: Whether sums that are too short to err much may accumulate fast all the same.
    fast_if_short: bool


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a layer quantises its input, weight and output gradient. All scales are powers of two.

    Args:
        scaling: "tensor" (one scale, measured in each call), "delayed" (one scale, from earlier
            steps; layers only), "row", "block" (1x128 by 128x128), or None for 16-bit GEMMs.
        grad_dtype: the gradients' FP8 type. By default E5M2 for "tensor" and "delayed", else E4M3.
        fast_accum: True lets the tensor cores keep their sums in less than FP32. That is a few
            percent faster, and errs badly if the products mostly share a sign. None does so
            only for sums of at most 512 products, and False never. Block scales ignore it.
        amax_history: how many steps delayed scaling looks back.
        margin: delayed scaling leaves room for values 2**margin times the largest it has seen.
        wire_dtype: ``torch.float8_e4m3fn`` sends partial sums in FP8.
    """

    scaling: str | None = "tensor"
    _: dataclasses.KW_ONLY
    grad_dtype: torch.dtype | None = None
    fast_accum: bool | None = None
    amax_history: int = 16
    margin: int = 0
    wire_dtype: torch.dtype | None = None
    _precision: Precision = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.scaling not in _SCALINGS:
            raise ValueError(f"Recipe: scaling is {self.scaling!r}; use one of {_SCALINGS}.")
        if self.grad_dtype not in (None, *FP8_DTYPES):
            raise ValueError(
                f"Recipe: grad_dtype is {self.grad_dtype}; use torch.float8_e4m3fn, "
                "torch.float8_e5m2, or None for the scaling's default."
            )
        if self.fast_accum not in (None, True, False):
            raise ValueError(f"Recipe: fast_accum is {self.fast_accum!r}; use True, False or None.")
        if not isinstance(self.amax_history, int) or self.amax_history < 1:
            raise ValueError(
                f"Recipe: amax_history is {self.amax_history!r}; give 1 or more steps."
            )
        if not isinstance(self.margin, int) or not 0 <= self.margin <= _MAX_MARGIN:
            raise ValueError(
                f"Recipe: margin is {self.margin!r}; give an integer from 0 to {_MAX_MARGIN}."
            )
        check_wire_dtype("Recipe", self.wire_dtype)
        usual = torch.float8_e5m2 if self.scaling in ("tensor", "delayed") else torch.float8_e4m3fn
        grad_dtype = usual if self.grad_dtype is None else self.grad_dtype
        flags = bool(self.fast_accum), self.margin, self.wire_dtype is not None
        precision = Precision(self.scaling or "", grad_dtype, *flags, self.fast_accum is None)
        object.__setattr__(self, "_precision", precision)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds only the constructor's arguments."""
        return {each.name: vars(self)[each.name] for each in dataclasses.fields(self) if each.init}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({key: value for key, value in state.items() if key[0] != "_"})
        self.__post_init__()


DEFAULT_RECIPE = Recipe()


def check_recipe(name: str, recipe: object) -> None:
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"{name}: recipe is {recipe!r}; it must be a Recipe, as in "
            'fp8overlap.Recipe("tensor"), or Recipe(None) for bf16.'
        )


def new_history(recipe: Recipe, device: torch.device | str) -> torch.Tensor | None:
    """Delayed scaling's amaxes, none of them measured yet; None for any other recipe."""
    if recipe.scaling != "delayed":
        return None
    return torch.zeros(3, recipe.amax_history, device=device, dtype=torch.float32)
