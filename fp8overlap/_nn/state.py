"""``LayerState``: what a linear layer holds, be it one of ours, converted, or Megatron's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import nn

from .. import _torch
from .._torch import is_dtensor
from . import dtensors
from .recipe import Recipe, check_recipe, new_history
from .run import Weight
from .sharded import ShardedState, metadata_of

LayerT = TypeVar("LayerT", bound="LayerState")

_WEIGHT_SCALINGS = {"tensor": "tensor", "delayed": "tensor", "row": "row", "block": "128x128"}


def moved_history(history: torch.Tensor | None, weight: torch.Tensor) -> torch.Tensor | None:
    """A history on the device of its weight. One from "meta" starts empty."""
    if history is None or history.device == weight.device:
        return history
    with torch.inference_mode(False):  # Training may follow, and write to it.
        moved = torch.zeros_like(history, device=weight.device)
        return moved if history.is_meta else moved.copy_(history)


class LayerState(ShardedState):
    """A weight, a bias and a recipe. Call ``_join``, create the parameters, and set ``recipe``."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    #: Delayed scaling's amaxes, newest first: a row each for input, weight and output gradient.
    #: Each rank has its own.
    amax_history: torch.Tensor | None
    #: Whether ``state_dict()`` has the history.
    _saves_history: ClassVar[bool] = True

    @property
    def recipe(self) -> Recipe:
        """It may change between steps. A change to delayed scaling starts an empty history."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        check_recipe(type(self).__name__, recipe)
        fp8 = self.fp8_weights.get("weight")
        if fp8 and fp8.input_scale and recipe.scaling != "tensor":
            raise ValueError(
                f"{type(self).__name__}: the recipe's scaling is {recipe.scaling!r}, but "
                'input_scale is one scale for the whole input. Use Recipe("tensor"), or do '
                "without input_scale."
            )
        self._recipe, history = recipe, self._buffers.get("amax_history")
        if fp8 or recipe.scaling != "delayed":
            history = None
        elif history is None or history.shape != (3, recipe.amax_history):
            history = new_history(recipe, "cpu" if self.weight is None else self.weight.device)
        self.register_buffer("amax_history", history, persistent=False)
        if history is not None:
            _torch.watch_functions()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._buffers.get("amax_history") is not None:
            _torch.watch_functions()

    def _operand(self) -> Weight:
        """The layer's part in a call."""
        own: Any = self._parameters  # Module.__getattr__ is slow.
        if "weight" in own and "bias" in own and not self._sums_gradients:
            weight, bias = own["weight"], own["bias"]
        else:
            weight = dtensors.read(self, "weight", self.ranks, to_main_grad=True)
            bias = dtensors.read(self, "bias", self.ranks)
        buffers = self._buffers
        if self.fp8_weights:
            scaling, scale, static = self.fp8_weights["weight"]
            stored = buffers[scale], buffers.get(static), self._padded.get("weight")
            return Weight(weight, bias, self._recipe, None, False, scaling, *stored)
        history = buffers["amax_history"]
        training = history is None or (self.training and self._has_trained_weight())
        return Weight(weight, bias, self._recipe, history, training)

    def _has_trained_weight(self) -> bool:
        """A computed weight does not tell under ``no_grad``, so this asks what it is made of."""
        weight = self._parameters.get("weight")
        sources = [self.weight, *self.parameters()] if weight is None else [weight]
        return any(each.requires_grad for each in sources)

    def quantize_weight_(self: LayerT) -> LayerT:
        """For inference: quantises the weight once, by the recipe, and drops the 16-bit copy.

        Where the recipe had one scale for the whole input, each token now gets its own, so that no
        request in a batch affects another.
        """
        if not self.fp8_weights:
            self._quantize("weight", self.recipe, _WEIGHT_SCALINGS)
            if self.recipe.scaling in ("tensor", "delayed"):
                self.recipe = dataclasses.replace(self.recipe, scaling="row")
        return self

    def _clear_history(self) -> None:
        """The amaxes do not describe a new weight, so the next step measures its scales."""
        if (history := self._buffers.get("amax_history")) is not None:
            history.zero_()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Assignments come here."""
        old = self._parameters.get(name)
        super().register_parameter(name, param)
        if name == "weight" and not (old is None or param is None or param is old):
            self._padded = {}
            if self._buffers.get("amax_history") is not None:  # A shallow copy keeps the old one.
                self.amax_history = new_history(self._recipe, param.device)
            self._clear_history()

    def _apply(self: LayerT, fn: Callable[[torch.Tensor], Any], recurse: bool = True) -> LayerT:
        """``to_empty()`` copies no values, and nothing else would initialise the history."""
        before = self._buffers.get("amax_history")
        super()._apply(fn, recurse)
        if before is not None and (after := getattr(self, "amax_history", before)) is not before:
            after.zero_() if before.is_meta else after.copy_(before)
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Beside a DTensor the history is in the dict's metadata, which ``torch.save`` keeps.

        As an entry it would reach a distributed checkpoint, which gives all ranks one rank's.
        """
        super()._save_to_state_dict(state, prefix, keep_vars)
        if (history := self.amax_history) is None or not self._saves_history:
            return
        if is_dtensor(self._parameters.get("weight")):
            metadata_of(state, prefix)["amax_history"] = history.detach()
        else:
            state[f"{prefix}amax_history"] = history if keep_vars else history.detach()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        history, own = metadata.get("amax_history"), self.amax_history
        if history is not None and own is not None and is_dtensor(state.get(f"{prefix}weight")):
            # The layer's own comes back in a dict that a checkpoint has filled with other weights.
            is_stale = history.is_meta or history.data_ptr() == own.data_ptr()
            state.setdefault(f"{prefix}amax_history", None if is_stale else history)
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _why_not_loadable(self, state: dict[str, Any], prefix: str, assigns: bool) -> str:
        history = state.get(f"{prefix}amax_history")
        if history is not None and self.amax_history is not None and history.shape[:-1] != (3,):
            return (
                f"amax_history has shape {list(history.shape)}; it must be [3, steps]. Leave it "
                "out, and the next step measures its scales."
            )
        return super()._why_not_loadable(state, prefix, assigns)

    def _load_entries(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A history is optional. Without one, the next step measures its scales."""
        history = state.pop(f"{prefix}amax_history", None)
        history = None if history is None else history.clone()  # It may be the layer's own.
        if f"{prefix}weight" in state:
            self._clear_history()
        super()._load_entries(state, prefix, *rest)
        if history is not None:
            self._load_history(history)

    def _load_history(self, stored: torch.Tensor | None) -> None:
        """Takes a history of any length."""
        self._clear_history()
        if stored is not None and self.amax_history is not None:
            steps = min(stored.shape[1], self.amax_history.shape[1])
            self.amax_history[:, :steps] = stored[:, :steps]
