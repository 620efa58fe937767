"""The key-value cache and the inputs of decoding steps whose shapes and addresses must not change.

The cache stands in for a ``DynamicCache`` for a number of steps. To the model it looks like a
static cache. Between the steps the dynamic cache holds views of its tensors, so everyone else sees
the cache that they would see anyway.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)

from ..._ops.attention import NewToken


def is_ordinary(cache: Any) -> bool:
    """Whether it is a dynamic cache that holds only keys and values, on the model's device."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


def is_even(cache: Any) -> bool:
    """Whether all layers of an ordinary cache have seen the same tokens, and keep no older ones."""
    lengths = {layer.get_seq_length() for layer in cache.layers}
    return len(lengths) == 1 and not any(vars(each).get("record_past") for each in cache.layers)


class FixedLayer(CacheLayerMixin):
    """``keys`` and ``values`` have room for more tokens, and are zero there."""

    is_compileable = True
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, source: Any, position: torch.Tensor, room: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._source, self._position, self.is_sliding = source, position, source.is_sliding
        length, held = source.get_seq_length(), source.keys.shape[2]
        #: A sliding window has dropped the tokens before this one.
        self._first_position: int = length - held
        self.keys, self.values = _with_room(source.keys, room), _with_room(source.values, room)
        self.is_initialized = True
        #: Whether the running step has added its token.
        self.has_new_token = False
        self.show(length)

    def show(self, length: int) -> None:
        """Gives the dynamic layer the tensors that it would have after that many tokens."""
        source, start, end = self._source, 0, length - self._first_position
        if self.is_sliding:
            source.cumulative_length, start = length, max(0, end - source.sliding_window + 1)
        self._shown = (
            self.keys.narrow(2, start, end - start),
            self.values.narrow(2, start, end - start),
        )
        source.keys, source.values = self._shown

    def is_shown(self) -> bool:
        return self._source.keys is self._shown[0] and self._source.values is self._shown[1]

    def expect(self, key: torch.Tensor, value: torch.Tensor) -> NewToken:
        """In place of ``update``, for an attention that writes the token itself."""
        self.has_new_token = True
        return NewToken(key, value, self._position, self._first_position)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.has_new_token, index = True, (self._position - self._first_position).view(1)
        self.keys.index_copy_(2, index, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, index, value_states.to(self.values.dtype))
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], self._first_position

    def get_seq_length(self) -> Any:
        return self._position + 1 if self.has_new_token else self._position

    def get_max_length(self) -> int:
        return self._first_position + self.keys.shape[2]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """It has its tensors from the start."""


def _with_room(held: torch.Tensor, room: int) -> torch.Tensor:
    return F.pad(held, (0, 0, 0, room)).contiguous()


class FixedCache(Cache):
    layers: list[Any]

    def fixed_layer(self, index: int) -> FixedLayer:
        layer: FixedLayer = self.layers[index]
        return layer


class FixedStep:
    """The model's keywords for the next ``room`` steps, at fixed addresses and in fixed shapes.

    Args:
        given: those of the first of the steps.
        source: the dynamic cache among them. Its tokens are taken over one layer at a time.
    """

    def __init__(self, given: dict[str, Any], source: DynamicCache, room: int) -> None:
        self._source, self._description = source, _describe(given)
        self._length = source.get_seq_length()
        self._capacity = self._length + room
        #: The length on the device, from where a replayed step reads it.
        self._position = given["input_ids"].new_full((), self._length, dtype=torch.int64)
        layers = [FixedLayer(each, self._position, room) for each in source.layers]
        self._cache = FixedCache(layers=layers)  # type: ignore[arg-type]
        self._tensors = {
            name: each.new_zeros(len(each), self._capacity if name == "attention_mask" else 1)
            for name, each in given.items()
            if isinstance(each, torch.Tensor)
        }
        self._kwargs = _replaced(given, source, self._cache) | self._tensors

    def fits(self, given: dict[str, Any]) -> bool:
        """False also if someone else has extended, cropped or reordered the dynamic cache."""
        is_shown = all(layer.is_shown() for layer in self._cache.layers)
        return is_shown and _describe(given) == self._description

    def is_full(self) -> bool:
        return self._length == self._capacity

    def load(self, given: dict[str, Any]) -> None:
        for name, tensor in self._tensors.items():
            width = given[name].shape[1]
            (tensor if width == tensor.shape[1] else tensor.narrow(1, 0, width)).copy_(given[name])

    def run(self, forward: Callable[..., Any]) -> Any:
        """Until ``finish``, running it again only repeats the step."""
        for layer in self._cache.layers:
            layer.has_new_token = False
        return forward(**self._kwargs)

    def finish(self, outputs: Any) -> Any:
        """Returns the outputs with the dynamic cache, and with copies of their tensors."""
        self._length += 1
        self._position.fill_(self._length)
        for layer in self._cache.layers:
            layer.show(self._length)
        fields = _replaced(outputs, self._cache, self._source)
        fields |= {name: each.clone() for name, each in fields.items() if torch.is_tensor(each)}
        return type(outputs)(**fields)


def _describe(given: dict[str, Any]) -> dict[str, Any]:
    return {
        name: (each.shape[0], each.dtype) if isinstance(each, torch.Tensor) else each
        for name, each in given.items()
    }


def _replaced(values: Mapping[str, Any], old: object, new: object) -> dict[str, Any]:
    return {name: new if each is old else each for name, each in values.items()}
