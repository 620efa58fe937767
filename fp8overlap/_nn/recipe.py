"""``Recipe``: how a layer quantises."""

from __future__ import annotations

import dataclasses
import functools

import torch

from .._executor.types import FP8_DTYPES
from .._ops.overlap import check_wire_dtype

_SCALINGS = ("tensor", "delayed", "row", "block", None)
_MAX_MARGIN = 16


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a layer quantises its input, weight and output gradient. All scales are powers of two.

    Args:
        scaling: "tensor" (one scale, measured in each call), "delayed" (one scale, from earlier
            steps; layers only), "row", "block" (1x128 by 128x128), or None for 16-bit GEMMs.
        grad_dtype: the gradients' FP8 type. By default E5M2 for "tensor" and "delayed", else E4M3.
        fast_accum: True or False for all three GEMMs. By default only the forward one is fast.
            Block scales never are.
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
    #: The recipe as the operators take it: a string is a constant to torch.compile.
    _code: str = dataclasses.field(init=False, repr=False, compare=False, default="")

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
        wide = self.scaling in ("tensor", "delayed")
        if self.grad_dtype is not None:
            wide = self.grad_dtype == torch.float8_e5m2
        fast = "forward" if self.fast_accum is None else "all" if self.fast_accum else "none"
        wire = "wide" if self.wire_dtype is None else "e4m3"
        gradients = "e5m2" if wide else "e4m3"
        object.__setattr__(self, "_code", f"{self.scaling}/{gradients}/{fast}/{self.margin}/{wire}")


DEFAULT_RECIPE = Recipe()


@functools.cache
def decode(code: str) -> Recipe:
    """The recipe of a code, with its gradient type spelled out. The history's length is lost."""
    scaling, gradients, fast, margin, wire = code.split("/")
    return Recipe(
        None if scaling == "None" else scaling,
        grad_dtype=torch.float8_e5m2 if gradients == "e5m2" else torch.float8_e4m3fn,
        fast_accum={"forward": None, "all": True, "none": False}[fast],
        margin=int(margin),
        wire_dtype=torch.float8_e4m3fn if wire == "e4m3" else None,
    )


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
