"""``from_pretrained``: has transformers load a model straight into its shards."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..._executor.types import WIDE_DTYPES
from ..._nn.dtensors import device_for
from ..._nn.recipe import DEFAULT_RECIPE
from . import formats
from .recipes import Recipes
from .sharding import Options, mesh_of, shard
from .trial import Examples

#: transformers' options that say where files are. The config and the weights both need them.
_HUB_OPTIONS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
#: The JSON files that loading reads, each with the types of the entries that it relies on.
_JSON_FILES: dict[str, dict[str, Any]] = {
    "config.json": {"architectures": list | None, "dtype": str | dict | None},
    "*.index*.json": {"weight_map": dict, "metadata": dict},
    "adapter_config.json": {"peft_type": str, "r": int | None, "target_modules": list | str | None},
    "generation_config.json": {},
}
_PLACEMENT = "Use group, which decides the ranks and the device"
_PARALLELIZE = "Load the model with transformers, and call parallelize"
#: transformers' options that cannot be served, each with the remedy.
_REFUSED_OPTIONS = {
    "device_map": _PLACEMENT,
    "device_mesh": _PLACEMENT,
    "distributed_config": _PLACEMENT,
    "tp_size": _PLACEMENT,
    "tp_plan": "Use plan, or leave it out for the model's own",
    "quantization_config": "Use quantize=True, or leave it out for an FP8 checkpoint",
    "gguf_file": _PARALLELIZE,
    "ignore_mismatched_sizes": _PARALLELIZE,
    "state_dict": _PARALLELIZE,
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    group: dist.ProcessGroup | DeviceMesh | None = None,
    *,
    plan: Mapping[str, str] | None = None,
    recipe: Recipes = DEFAULT_RECIPE,
    method: str = "auto",
    sequence_parallel: bool = False,
    shard_vocab: bool = False,
    example_inputs: Examples | None = None,
    quantize: bool = False,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """Loads a transformers model as ``parallelize`` would leave it, in ``eval()`` mode.

    All ranks call it, and each reads only its slices of the weights. FP8 weights stay in FP8, and
    are frozen. ``model.parallelize_report`` says what was sharded.

    Args:
        name_or_folder: a model or a LoRA adapter, on the Hugging Face Hub or in a folder.
        group: as for ``parallelize``. The model is put on the current GPU if there is one, or on
            the device of a mesh.
        plan, recipe, method, sequence_parallel, shard_vocab, example_inputs: see ``parallelize``.
            Beside an FP8 weight, the checkpoint and not the recipe decides how the input is scaled.
        quantize: stores the sharded layers of a 16-bit checkpoint in FP8, with a scale for each
            output channel, or for each 128x128 block under ``Recipe("block")``. Layers with
            ``Recipe(None)`` stay in 16 bits.
        dtype: for all weights that are not FP8. The default is the checkpoint's.
        revision: a branch, a tag or a commit on the Hub.
        options: those of transformers' ``from_pretrained``, such as ``attn_implementation``,
            ``cache_dir``, ``token``, ``trust_remote_code``, and values that override the config's.
    """
    sharding = Options(plan, recipe, method, sequence_parallel, shard_vocab, example_inputs)
    sharding.check("from_pretrained")
    for name, remedy in _REFUSED_OPTIONS.items():
        if options.pop(name, None):
            raise ValueError(f"from_pretrained: the option {name} is not supported. {remedy}.")
    mesh = mesh_of("from_pretrained", group, torch.cuda.is_available())
    try:
        from .loader import Request
    except ImportError as error:
        raise ImportError(
            'from_pretrained needs transformers 5.17 or newer: pip install "fp8overlap[hf]"'
        ) from error

    source, dtype = os.fspath(name_or_folder), dtype or options.pop("torch_dtype", None) or "auto"
    if isinstance(dtype, torch.dtype) and dtype not in WIDE_DTYPES:
        raise ValueError(
            f"from_pretrained: dtype is {dtype}; it must be bfloat16, float16 or float32. For FP8 "
            "weights, pass quantize=True."
        )
    # By default transformers would ask on each rank's terminal whether to run a model's own code.
    options = {"trust_remote_code": False, "revision": revision or "main"} | options
    request = Request(
        lambda model, fp8: shard(model, mesh, sharding, fp8),
        quantize,
        bool(options.get("weights_only", True)),
    )
    with (
        _damage_explained(Path(source, str(options.get("subfolder") or ""))),
        _progress_shown(mesh.get_local_rank() == 0),
    ):
        config, options = _load_config(source, options)
        quantization = _take_quantization(config)
        result = _model_class(config, options).from_pretrained(
            source,
            config=config,
            dtype=dtype,
            device_map={"": device_for(mesh)},
            quantization_config=request,
            **options,
        )
    model = result[0] if options.get("output_loading_info") else result
    for part, settings in zip(_quantizable_parts(model.config), quantization, strict=True):
        if settings is not None:
            part.quantization_config = settings
    return result


def _load_config(source: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config, and the options that it has not used up."""
    from transformers import AutoConfig, PreTrainedConfig
    from transformers.integrations.peft import maybe_load_adapters

    config = options.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        return copy.deepcopy(config), options
    hub: Any = {name: options[name] for name in _HUB_OPTIONS if name in options}
    base = maybe_load_adapters(source, hub.copy(), **options.get("adapter_kwargs") or {})[1]
    try:
        config, unused = AutoConfig.from_pretrained(
            config or base, return_unused_kwargs=True, **options
        )
    except (OSError, ImportError):
        raise
    except Exception as error:
        raise ValueError(
            f"from_pretrained: transformers cannot use the config.json of {config or base}, with "
            f"the options given. {type(error).__name__}: {error}"
        ) from error
    return config, unused | hub


def _model_class(config: Any, options: Mapping[str, Any]) -> Any:
    """The class that saved the checkpoint, or else the one for causal language models."""
    import transformers

    own_code = getattr(config, "auto_map", {}) if options["trust_remote_code"] else {}
    kind = getattr(transformers, (config.architectures or ["none"])[0], None)
    if kind and isinstance(config, kind.config_class) and "AutoModelForCausalLM" not in own_code:
        return kind
    return transformers.AutoModelForCausalLM


def _quantizable_parts(config: Any) -> tuple[Any, Any]:
    """The two places in which transformers looks for a ``quantization_config``."""
    return config, config.get_text_config(decoder=True)


def _take_quantization(config: Any) -> list[dict[str, Any] | None]:
    """Checks and removes the settings that would make transformers use a quantizer of its own."""
    taken = []
    for part in _quantizable_parts(config):
        settings = vars(part).pop("quantization_config", None)
        if settings := (dict(settings) if settings else None):
            formats.check_config(settings)
            if settings.get("kv_cache_scheme"):
                settings["kv_cache_scheme"] = None  # Its scales are neither used nor saved.
        taken.append(settings)
    return taken


@contextlib.contextmanager
def _damage_explained(folder: Path) -> Iterator[None]:
    """transformers' errors often do not say which file it was reading."""
    from safetensors import SafetensorError

    try:
        yield
    except Exception as error:
        flaws = (f"{path} {flaw}" for path, flaw in _flaws_in_json(folder))
        cause = next(flaws, None)
        if cause is None and isinstance(error, SafetensorError | json.JSONDecodeError):
            kind = "a file of weights" if isinstance(error, SafetensorError) else "a JSON file"
            cause = f"{kind} in {folder} is truncated or damaged"
        if cause is None:
            raise
        raise OSError(
            f"from_pretrained: {cause}. Mend it, or download the checkpoint again. Loading failed "
            f"with {type(error).__name__}: {error}"
        ) from error


def _flaws_in_json(folder: Path) -> Iterator[tuple[Path, str]]:
    """What is wrong with the JSON files that loading reads. Only a folder's are looked at."""
    for pattern, required in _JSON_FILES.items():
        for path in folder.glob(pattern):
            try:
                content = json.loads(path.read_text("utf-8"))
            except ValueError as error:
                yield path, f"is truncated, or is not JSON in plain UTF-8 ({error})"
                continue
            if not isinstance(content, dict):
                yield path, "does not hold a JSON object"
                continue
            for key, kind in required.items():
                if not isinstance(content.get(key), kind):
                    yield path, f"has an invalid {key!r}: {content.get(key, 'none at all')!s:.80}"
            files = content.get("weight_map", {"": ""})
            if not isinstance(files, dict) or {*map(type, files.values())} != {str}:
                yield path, "does not name a file for each tensor in its 'weight_map'"


@contextlib.contextmanager
def _progress_shown(is_shown: bool) -> Iterator[None]:
    from transformers.utils.logging import set_tqdm_hook

    def hidden(make_bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return make_bar(*args, **kwargs | {"disable": True})

    with contextlib.ExitStack() as stack:
        if not is_shown:
            stack.callback(set_tqdm_hook, set_tqdm_hook(hidden))
        yield
