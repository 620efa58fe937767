"""``from_pretrained``: builds a model on "meta", shards it, and reads only this rank's slices."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from tqdm import tqdm

from ..._nn.recipe import DEFAULT_RECIPE, Recipe
from ..._nn.state import why_not_input_scale
from .._collectives import chunk_sizes
from .._linear import Fp8Weight
from . import formats
from .files import Entry, list_entries
from .sharding import Options, mesh_of, shard


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    plan: Mapping[str, str] | None = None,
    recipe: Recipe = DEFAULT_RECIPE,
    method: str = "auto",
    sequence_parallel: bool = False,
    shard_vocab: bool = False,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> Any:
    """Loads a transformers model as ``parallelize`` would leave it, in ``eval()`` mode.

    Each rank reads only its slices of the safetensors files. FP8 weights stay in FP8, and frozen.
    ``model.parallelize_report`` says what was sharded.

    Args:
        name_or_folder: a model on the Hugging Face Hub, or a folder.
        group: as for ``parallelize``. The model is put on the current GPU if there is one, or on
            the device of a mesh.
        plan, recipe, method, sequence_parallel, shard_vocab: see ``parallelize``. Beside an FP8
            weight, the checkpoint and not the recipe decides how the input is scaled.
        dtype: for all weights that are not FP8. The default is the config's.
        revision: a branch, a tag or a commit on the Hub.
    """
    options, source = Options(plan, recipe, method, sequence_parallel, shard_vocab), name_or_folder
    options.check("from_pretrained")
    mesh = mesh_of("from_pretrained", group, torch.cuda.is_available())
    model = _empty_model(os.fspath(source), revision, dtype)
    entries = _by_model_key(model, list_entries(os.fspath(source), revision))
    fp8 = formats.fp8_layers(model, entries)
    report = shard(model, mesh, options, fp8)
    _fill(model, _match(model, entries), mesh)
    _check_ties(model, entries, mesh)
    _check_scales(model, fp8, entries)
    model.parallelize_report = report
    return model.eval()


def _empty_model(source: str, revision: str | None, dtype: torch.dtype | None) -> Any:
    """Its parameters are on "meta". Its buffers are real, since checkpoints lack some."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'from_pretrained needs transformers: pip install "fp8overlap[hf]"', name=error.name
        ) from error

    with _without_own_code(source):
        config: Any = transformers.AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
    if quantization := getattr(config, "quantization_config", None):
        formats.check_config(quantization)
        if quantization.get("kv_cache_scheme"):
            quantization["kv_cache_scheme"] = None  # Its scales are neither used nor saved.
    kind = getattr(transformers, (config.architectures or ["none"])[0], None)
    causal = functools.partial(
        transformers.AutoModelForCausalLM.from_config, trust_remote_code=False
    )
    build = causal if kind is None else kind._from_config
    with (
        _without_own_code(source),
        nn.modules.module.register_module_parameter_registration_hook(cast(Any, _on_meta)),
    ):
        model = build(config, dtype=dtype or config.dtype or torch.float32)
    if model.can_generate():
        with contextlib.suppress(OSError):  # The checkpoint need not have one.
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                source, revision=revision or "main"
            )
    return model


@contextlib.contextmanager
def _without_own_code(source: str) -> Iterator[None]:
    """transformers' own error advises an argument that ``from_pretrained`` does not have."""
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"from_pretrained: {source} has code of its own, which this function does not run. "
            "Load it with transformers, and call parallelize."
        ) from None


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if parameter.is_meta:
        return None  # A tie keeps its object.
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _by_model_key(model: Any, entries: Sequence[Entry]) -> dict[str, Entry]:
    """Older checkpoints have other names, and some lack or add the base model's prefix."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    found = {}
    for entry in entries:
        key = rename_source_key(entry.key, renamings, [])[0]
        known = (
            each
            for each in (key, prefix + key, key.removeprefix(prefix))
            if each.rpartition(".")[0] in modules
        )
        found[next(known, key)] = entry
    return found


def _match(model: Any, entries: Mapping[str, Entry]) -> list[tuple[torch.Tensor, Entry]]:
    """Each of the model's tensors, once, with its entry. Nothing has been read yet."""
    state, keys = model.state_dict(keep_vars=True), collections.defaultdict(list)
    for key, tensor in state.items():
        keys[tensor].append(key)
    pairs, missing = [], []
    for tensor, names in keys.items():
        entry = next((entries[name] for name in names if name in entries), None)
        if entry is None:
            missing.append(names[0])
        elif entry.shape != tuple(tensor.shape):
            raise ValueError(
                f"from_pretrained: {entry} has shape {list(entry.shape)}, but config.json makes "
                f"it {list(tensor.shape)}. They belong to different models."
            )
        else:
            pairs.append((tensor, entry))
    if missing:
        raise ValueError(
            f"from_pretrained: the checkpoint lacks {_some(missing)}, which "
            f"{type(model).__name__} needs. If it is complete, and transformers has to convert or "
            "initialise those, load it with transformers and call parallelize."
        )
    computed = {name for name, _ in model.named_buffers()}
    harmless = [*(model._keys_to_ignore_on_load_unexpected or ()), "rotary_emb.inv_freq"]
    unused = [
        key
        for key in entries
        if key not in state and key not in computed and not key.endswith(formats.CACHE_SCALES)
        if not any(re.search(pattern, key) for pattern in harmless)
    ]
    if unused:
        message = f"from_pretrained: {type(model).__name__} has no use for {_some(unused)}."
        warnings.warn(message, stacklevel=3)
    return pairs


def _some(keys: Sequence[str]) -> str:
    return ", ".join(keys[:3]) + f" and {len(keys) - 3} more tensors" * (len(keys) > 3)


@torch.no_grad()
def _fill(model: nn.Module, pairs: Sequence[tuple[torch.Tensor, Entry]], mesh: DeviceMesh) -> None:
    total = sum(_local(tensor).nbytes for tensor, _ in pairs)
    filled = {}
    with tqdm(
        desc="Loading this rank's slices", total=total, unit="B", unit_scale=True,
        disable=mesh.get_local_rank() != 0,
    ) as progress:  # fmt: skip
        for tensor, entry in pairs:
            values = _read(tensor, entry, mesh)
            is_parameter = isinstance(tensor, nn.Parameter)
            filled[tensor] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
            progress.update(_local(values).nbytes)
    for module in model.modules():
        for table in cast(list[dict[str, Any]], [module._parameters, module._buffers]):
            table.update({name: filled[each] for name, each in table.items() if each in filled})


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _read(like: torch.Tensor, entry: Entry, mesh: DeviceMesh) -> torch.Tensor:
    local = torch.empty(_local(like).shape, dtype=like.dtype, device=mesh.device_type)
    dim = start = 0
    if isinstance(like, DTensor) and isinstance(placement := like.placements[0], Shard):
        dim = placement.dim
        start = sum(chunk_sizes(like.shape[dim], mesh.size())[: mesh.get_local_rank()])
    entry.read_into(local, dim, start)
    if not isinstance(like, DTensor):
        return local
    return DTensor.from_local(local, mesh, like.placements, shape=like.shape, stride=like.stride())


@torch.no_grad()
def _check_ties(model: nn.Module, entries: Mapping[str, Entry], mesh: DeviceMesh) -> None:
    """A checkpoint may hold a tied weight twice. transformers unties copies that differ."""
    firsts: dict[torch.Tensor, Entry] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        entry = entries.get(key)
        if entry is None or (first := firsts.setdefault(parameter, entry)) is entry:
            continue
        fits = entry.shape == first.shape
        if not (fits and torch.equal(_local(_read(parameter, entry, mesh)), _local(parameter))):
            raise ValueError(
                f"from_pretrained: config.json ties {entry} to {first.key}, but they differ. Set "
                "tie_word_embeddings to false in it."
            )


def _check_scales(
    model: nn.Module, layers: Mapping[str, Fp8Weight], entries: Mapping[str, Entry]
) -> None:
    for key in (f"{name}.{each.input_scale}" for name, each in layers.items() if each.input_scale):
        if flaw := why_not_input_scale(_local(model.get_buffer(key))):
            raise ValueError(f"from_pretrained: {entries[key]}: {flaw}")
