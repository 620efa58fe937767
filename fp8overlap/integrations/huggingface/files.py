"""Shows a checkpoint's tensors under the names that a model gives them, without reading them.

This module imports transformers, so import it only inside a function.
"""

from __future__ import annotations

import copy
import dataclasses
import os
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from ..._executor.types import FP8_DTYPES
from . import stacks
from .formats import USE_16_BITS, Entry, takes_fp8
from .regions import parent_of

# For a config without a dtype, transformers looks up every tensor's type, and it lacks this one.
str_to_torch_dtype.setdefault("F8_E8M0", torch.float8_e8m0fnu)


def open_files(paths: Iterable[str | os.PathLike[str]], weights_only: bool) -> dict[str, Entry]:
    """Maps the files into memory. Only their headers are read."""
    entries: dict[str, Entry] = {}
    for path in map(Path, paths):
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} is missing, although the checkpoint's index lists it. Download or write "
                "the checkpoint again."
            )
        try:
            tensors = load_state_dict(path, weights_only=weights_only, disable_mmap=False)
        except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
            raise OSError(
                f"{path} is truncated or damaged ({error}). Download or write it again."
            ) from error
        entries |= {key: Entry(tensor, f"{key} in {path.name}") for key, tensor in tensors.items()}
    return entries


@dataclasses.dataclass(frozen=True)
class Translation:
    """Applies transformers' conversion mapping, which renames, splits and stacks tensors."""

    model: Any
    #: As ``get_model_conversion_mapping`` returns them.
    conversions: Sequence[Any]
    #: The names that the model has, or may get. They decide about the base model's prefix.
    keys: Iterable[str]

    def __call__(self, entries: Mapping[str, Entry], device: str) -> dict[str, Entry]:
        """Tensors that are split or permuted are computed on ``device``, which may be "meta"."""
        conversions = copy.deepcopy(self.conversions)  # They remember what they have matched.
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        known, prefix = dict.fromkeys(self.keys, True), self.model.base_model_prefix
        translated: dict[str, Entry] = {}
        pending: dict[str, Any] = {}
        stacking = {pattern for pattern, each in by_pattern.items() if stacks.is_stacking(each)}
        parts: dict[str, dict[str, list[str]]] = {}
        for source in sorted(entries, key=dot_natural_key):
            key, pattern = rename_source_key(source, renamings, converters, prefix, known)
            if key not in known:
                key, pattern = source, None
            if pattern is None:
                translated[key] = entries[source]
                continue
            if pattern in stacking:
                if key not in parts:
                    parts[key] = {each: [] for each in by_pattern[pattern].source_patterns}
                parts[key][pattern].append(source)
                continue
            if key not in pending:
                pending[key] = copy.deepcopy(by_pattern[pattern])
            pending[key].add_tensor(key, source, pattern, entries[source].tensor.to(device))
        for key, converter in pending.items():
            translated |= self._convert(key, converter)
        for key, names in parts.items():
            translated[key] = stacks.stack(key, [*names.values()], entries)
        return translated

    def _convert(self, key: str, converter: Any) -> dict[str, Entry]:
        sources = f"{min(converter.layer_targets[key])} and the tensors that go with it"
        try:
            results = converter.convert(key, model=self.model, config=self.model.config)
        except (RuntimeError, ValueError) as error:
            raise ValueError(
                f"transformers cannot build {key} from {sources} ({error}). The checkpoint is "
                "incomplete: download or write it again."
            ) from error
        return {
            name: Entry(
                each[0] if isinstance(each, list) else each, f"{name} (from {sources})", True
            )
            for name, each in results.items()
        }


def check_complete(model: Any, entries: Mapping[str, Entry]) -> None:
    """Refuses a checkpoint that would leave a tensor of the model without its values."""
    state = model.state_dict(keep_vars=True)
    for key, tensor in state.items():
        if key in entries and entries[key].tensor.shape != tensor.shape:
            raise ValueError(
                f"{entries[key]} has shape {list(entries[key].tensor.shape)}, but the model needs "
                f"{list(tensor.shape)}. The weights and config.json belong to different models."
            )
    stored = {id(tensor) for key, tensor in state.items() if key in entries}  # One of each tie.
    computed = {
        *(model._keys_to_ignore_on_load_missing or ()),
        *(model._keys_to_ignore_on_save or ()),
    }
    missing = [
        key
        for key, tensor in state.items()
        if id(tensor) not in stored and not any(re.search(each, key) for each in computed)
    ]
    if missing:
        _check_fp8_experts(model, [key for key in missing if state[key].dim() == 3], entries)
        more = f" and {len(missing) - 3} more tensors" if len(missing) > 3 else ""
        raise ValueError(
            f"The checkpoint lacks {', '.join(missing[:3])}{more}, which {type(model).__name__} "
            "needs. To start those from random values, load the model with transformers and call "
            "parallelize."
        )


def _check_fp8_experts(model: Any, lacking: Sequence[str], entries: Mapping[str, Entry]) -> None:
    """Llama 4's FP8 checkpoints seem to lack these stacks, since they store each expert apart."""
    if all(takes_fp8(model.get_submodule(parent_of(key))) for key in lacking):
        return
    for key, entry in entries.items():
        if entry.tensor.dtype in FP8_DTYPES and re.search(r"\.experts\.\d+\.", key):
            raise ValueError(
                f"from_pretrained: {entry} is FP8, and FP8 experts are not supported for "
                f"{type(model).__name__}. {USE_16_BITS}."
            )
