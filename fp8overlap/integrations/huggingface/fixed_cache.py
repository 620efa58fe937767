"""The key-value cache of decoding steps whose shapes and addresses must not change.

It stands in for a ``DynamicCache`` for a number of steps. To the model it looks like transformers'
static cache. Between the steps the dynamic cache holds views of its tensors, so everyone else sees
the cache that they would see anyway.
"""

from __future__ import annotations

from typing import Any

import torch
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
    return torch.cat([held, held.new_zeros(*held.shape[:2], room, held.shape[3])], 2).contiguous()


class FixedCache(Cache):
    """Takes over the tokens of ``source``, one layer at a time, and has room for ``room`` more."""

    layers: list[Any]

    def __init__(self, source: DynamicCache, room: int, device: torch.device) -> None:
        self.length = source.get_seq_length()
        self.capacity = self.length + room
        #: ``length`` on the device, from where a replayed step reads it.
        self._position = torch.full((), self.length, dtype=torch.int64, device=device)
        super().__init__(layers=[FixedLayer(each, self._position, room) for each in source.layers])

    def fixed_layer(self, index: int) -> FixedLayer:
        layer: FixedLayer = self.layers[index]
        return layer

    def begin_step(self) -> None:
        for layer in self.layers:
            layer.has_new_token = False

    def end_step(self) -> None:
        self.length += 1
        self._position.fill_(self.length)
        for layer in self.layers:
            layer.show(self.length)

    def is_shown(self) -> bool:
        """False once someone else has extended, cropped or reordered the dynamic cache."""
        return all(layer.is_shown() for layer in self.layers)
