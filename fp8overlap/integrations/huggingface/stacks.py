"""Checkpoints with a tensor for each expert, which a model holds as one stack.

transformers' conversion mapping says which tensors make a stack. Its own loader would hold a stack
three times while joining it, and has no conversion for the scales. So these are read here.

This module imports transformers, so import it only inside a function.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    SplitModulelist,
    WeightConverter,
)

from .formats import SCALES, Entry, is_wide, scale_of_stack

_INDEX = re.compile(r"(.*\.)(\d+)(\..*)")


class _StackScales(MergeModulelist):
    @property
    def reverse_op(self) -> SplitModulelist:
        return _SplitScales(self.dim)


class _SplitScales(SplitModulelist):
    """transformers 5.17 would drop each dimension of size 1, and turn a column into a row."""

    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        first = next(iter(input_dict.values()))
        shape = (first[0] if isinstance(first, list) else first).shape[1:]
        pieces = super().convert(input_dict, *args, **kwargs)
        return {name: piece.view(shape) for name, piece in pieces.items()}


def is_stacking(conversion: Any) -> bool:
    """Whether it stacks the experts' tensors, and at most puts the gate's rows above the others."""
    steps = [(type(each), vars(each).get("dim")) for each in getattr(conversion, "operations", ())]
    stacks = steps[:1] in ([(MergeModulelist, 0)], [(_StackScales, 0)])
    return stacks and steps[1:] in ([], [(Concatenate, 1)]) and len(conversion.target_patterns) == 1


def for_scales(conversions: Iterable[Any], keys: Iterable[str]) -> list[Any]:
    """Conversions that stack the experts' scales among ``keys``, as these stack their weights.

    If there are none, they are for the scales that ``quantize=True`` may add.
    """
    names = {key.rpartition(".")[2] for key in keys if "experts." in key}
    scales = [each for each in SCALES if each in names] or ["weight_scale_inv", "weight_scale"]
    copies = []
    for each in filter(is_stacking, conversions):
        sources, target = each._original_source_patterns, each._original_target_patterns[0]
        for scale in scales if all(source.endswith("weight") for source in sources) else ():
            renamed = [source.removesuffix("weight") + scale for source in sources]
            operations = [_StackScales(0), *each.operations[1:]]
            copy = WeightConverter(renamed, scale_of_stack(target, scale), operations)
            copy.scope_prefix, copy.base_model_prefix = each.scope_prefix, each.base_model_prefix
            copies.append(copy)
    return copies


def source_patterns(conversions: Iterable[Any]) -> list[str]:
    """Regular expressions for the names of the tensors that these conversions take."""
    names = (name for each in conversions for name in each.source_patterns)
    return [name.replace("*.", r".*\.") + "$" for name in names]


def stack(key: str, parts: Sequence[Sequence[str]], entries: Mapping[str, Entry]) -> Entry:
    """``parts`` has the names of all gate projections, say, and those of all up projections."""
    count, origin = max(map(len, parts)), f"{key} (from {max(parts, key=len)[0]} and its like)"
    for names in parts:
        if not names or not (match := _INDEX.fullmatch(names[0])):
            raise ValueError(f"The checkpoint lacks a part of {origin}. Download it again.")
        expected = (f"{match[1]}{index}{match[3]}" for index in range(count))
        if missing := next((name for name in expected if name not in entries), None):
            raise ValueError(f"The checkpoint lacks {missing}. Download or write it again.")
    pieces = [entries[name] for of_one in zip(*parts, strict=True) for name in of_one]
    first = pieces[0].tensor
    for piece in pieces:
        shape, dtype = piece.tensor.shape, piece.tensor.dtype
        has_like_type = dtype == first.dtype or (is_wide(piece.tensor) and is_wide(first))
        if shape != first.shape or not has_like_type:
            raise ValueError(
                f"{piece} is {dtype} of shape {list(shape)}, but {pieces[0]} is {first.dtype} of "
                f"shape {list(first.shape)}. All experts of a layer must be stored alike."
            )
    rows, *rest = first.shape or (1,)
    whole = torch.empty(count, len(parts) * rows, *rest, dtype=first.dtype, device="meta")
    return Entry(whole, origin, pieces=pieces)
