"""PEFT's LoRA on a parallelized model, whichever of the two comes first.

An adapted layer is ``base(x) + B(A(x))``. Beside a column layer B becomes a column layer, and
beside a row layer A becomes a row layer, in 16 bits. The other matrix stays whole. So only an
adapter's few features are sent between the ranks. The trained copies that PEFT makes of the
``modules_to_save`` are sharded as their originals are.

PEFT's own support for tensor parallelism cannot be used, since it always applies transformers'
styles. They know neither sequence parallelism nor packed weights.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ... import _migrations
from ..._nn.peers import Peers
from ..._nn.replicas import run_outside_model
from ..._nn.run import compute_dtype
from .._calls import is_decoding
from .._classes import is_from, qualified_name
from .._linear import Sharded, convert, distribute
from .._replicated import replicate_the_rest
from .._sharding import WIDE
from .._wrapping import wrap_forward, wrap_method
from .randomness import drop_own_features
from .regions import share_features
from .saving import mesh_of_model, wrap_saving
from .sequence import run_on_own_tokens

_LORA_LAYERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Embedding")
_ON_PARAMETERS = "peft.tuners.lora.layer.ParamWrapper"
_TRAINED_COPIES = "peft.utils.other.ModulesToSaveWrapper"
#: The names under which PEFT's wrappers hold the model's own module.
_WRAPPED = ("base_layer", "original_module")
#: Other ways to start an adapter read or change the base layer's weight.
_INITIALISATIONS = (True, False, "gaussian")


@contextlib.contextmanager
def adapters_set_aside(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the model without its adapters, to be sharded. Afterwards they are sharded too."""
    base = _base_model_of(model)
    places = [
        (parent, name, child)
        for parent in base.modules()
        for name, child in parent._modules.items()
        if child is not None and _wrapped_by(child) is not None
    ]
    wrappers: list[Any] = [wrapper for _, _, wrapper in places]
    for wrapper in wrappers:
        _check_kind(wrapper)
        _check_contents(wrapper)
    for parent, name, wrapper in places:
        parent._modules[name] = _wrapped_by(wrapper)
    try:
        yield base
    finally:
        for parent, name, wrapper in places:
            parent._modules[name] = wrapper

    layers = [each for each in wrappers if qualified_name(each) in _LORA_LAYERS]
    ties, shards = _tied_matrices(layers), functools.cache(distribute)
    for wrapper in wrappers:
        _adopt(wrapper, _wrapped_by(wrapper))
        if wrapper in layers:
            _shard_adapters(wrapper, list(wrapper.r))
        else:
            _shard_copies(wrapper, shards)
    for half, matrices, adapter in ties:
        half.weight = nn.Parameter(matrices._parameters[adapter].t(), half.weight.requires_grad)
    if base is not model and (mesh := mesh_of_model(base)) is not None:
        wrap_saving(model, mesh)


def _base_model_of(model: nn.Module) -> nn.Module:
    """The transformers model inside a ``PeftModel``. Any other model is its own."""
    if not is_from(model, "peft"):
        return model
    if not is_from(tuner := model._modules.get("base_model"), "peft"):
        _refuse(model)
    return tuner.get_submodule("model")  # type: ignore[union-attr]


def _wrapped_by(module: nn.Module) -> Any:
    """The module that one of PEFT's wrappers has replaced, or None."""
    names = _WRAPPED if is_from(module, "peft") else ()
    return next((module._modules[name] for name in names if name in module._modules), None)


def _tied_matrices(layers: list[Any]) -> list[tuple[Any, Any, str]]:
    """Under ``ensure_weight_tying``, the head's A and B are views of the embedding's B and A.

    Returns each such ``nn.Linear``, with the embedding's ``ParameterDict`` and the adapter's name.
    """
    sources = {
        matrix.data_ptr(): (matrices, adapter)
        for layer in layers
        for matrices in (layer.lora_embedding_A, layer.lora_embedding_B)
        for adapter, matrix in matrices.items()
    }
    halves = (half for each in layers for half in (*each.lora_A.values(), *each.lora_B.values()))
    return [(half, *sources[at]) for half in halves if (at := half.weight.data_ptr()) in sources]


@functools.cache
def watch_for_adapters() -> None:
    """PEFT does not tell a module that it wraps it, but torch reports every new child."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in (*_WRAPPED, "base_model") or child is None or not is_from(parent, "peft"):
        return
    if (mesh := mesh_of_model(child)) is None:
        return
    if name in _WRAPPED:
        _check_kind(parent)
        _adopt(parent, child)
    elif is_from(child, "peft"):
        wrap_saving(parent, mesh)
    else:
        _refuse(parent)  # Prompt learning, which has no tuner in between.


def _refuse(module: object) -> NoReturn:
    raise NotImplementedError(
        f"parallelize: this {qualified_name(module)} is not plain LoRA, and of PEFT's methods only "
        "that can be sharded. Use a LoraConfig on linear layers or embeddings."
    )


def _check_kind(wrapper: nn.Module) -> None:
    if qualified_name(wrapper) == _ON_PARAMETERS:
        raise NotImplementedError(
            "parallelize: LoRA on the experts of a mixture, or on its router, cannot be sharded. "
            "PEFT adds it for target_parameters, and in a mixture also for the target_modules "
            '"all-linear", "gate_proj", "up_proj" and "down_proj", and for a regular expression '
            "that matches any layer with such a name. List only the attention's layers, and from "
            'PEFT 0.22 on the shared experts\', as in ["q_proj", "shared_experts.up_proj"].'
        )
    if qualified_name(wrapper) not in (*_LORA_LAYERS, _TRAINED_COPIES):
        _refuse(wrapper)


def _check_contents(wrapper: Any) -> None:
    for variant in vars(wrapper).get("lora_variant", {}).values():
        _refuse(variant)
    if any(is_from(each, "peft") for each in _wrapped_by(wrapper).modules()):
        raise NotImplementedError(
            "parallelize: one adapter has LoRA on a module that another has in modules_to_save. "
            "Call parallelize before you add the adapters."
        )


def _adopt(wrapper: nn.Module, base: nn.Module) -> None:
    """Has the adapters that are added to this wrapper from now on sharded as they come."""
    if qualified_name(wrapper) == _TRAINED_COPIES:
        wrap_method(wrapper, "update", _add_copy, wrapper)
        return
    wrap_method(wrapper, "update_layer", _add_adapter, wrapper)
    wrap_method(wrapper, "unmerge", _unmerge, base)
    if isinstance(base, Sharded):
        wrap_method(wrapper, "merge", _merge, base)
        wrap_forward(wrapper, _in_bfloat16)


def _in_bfloat16(
    wrapper: Any, forward: Callable[..., Any], x: torch.Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    """PEFT's ``forward`` without its FP32 copies of the input and the output.

    Those take longer than the FP8 GEMM. FP16 keeps them, since small gradients would underflow.
    """
    base, dtype = wrapper.base_layer, compute_dtype(x, torch.compiler.is_compiling())
    is_plain = not (args or kwargs or wrapper.merged or any(wrapper.lora_bias.values()))
    if x.is_meta or x.is_cpu:  # Autocast knows no "meta", and on the CPU it cannot join FP16 rows.
        types = [each.dtype for each in wrapper.lora_B.parameters()]
        is_plain = is_plain and not x.is_meta and torch.float16 not in types
    if not is_plain or wrapper.disable_adapters or dtype != torch.bfloat16 or is_decoding(base, x):
        return forward(x, *args, **kwargs)
    result = base(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        for name in wrapper.active_adapters:
            if name in wrapper.lora_A:
                features = wrapper.lora_A[name](wrapper.lora_dropout[name](x))
                result = result + wrapper.lora_B[name](features * wrapper.scaling[name])
    return result


def _merge(merge: Callable[..., None], base: Sharded, /, *args: Any, **kwargs: Any) -> None:
    if base.fp8 is not None:
        _refuse_to_merge()
    merge(*args, **kwargs)


def _unmerge(unmerge: Callable[[], None], base: nn.Module, /) -> None:
    """Under ``disable_adapter``, PEFT calls this in the middle of the model's ``forward``."""
    if isinstance(base, Sharded) and base.siblings is not None:
        # The first sibling would compute all outputs while the others' weights are still merged.
        base.siblings.outputs = None
    run_outside_model(unmerge)


def _refuse_to_merge(*_: object, **options: object) -> NoReturn:
    """A model that 0.2.0 pickled calls this by name, with ``merge`` and its arguments."""
    raise NotImplementedError(
        "merge: the base layer's weight is FP8, which would round the adapter away. Keep the "
        "adapter apart, or merge it into the 16-bit model with plain PEFT."
    )


def _add_adapter(
    update: Callable[..., None], wrapper: Any, /, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    config, base = kwargs["config"], wrapper.base_layer
    if config.use_dora or config.init_lora_weights not in _INITIALISATIONS:
        setting = "use_dora" if config.use_dora else "init_lora_weights"
        raise NotImplementedError(
            f"parallelize: LoRA with {setting}={getattr(config, setting)!r} needs the base layers' "
            "whole weights, and they are sharded. Leave the setting out; an initialisation can "
            "also come before parallelize."
        )
    # On a mesh named "tp", PEFT would take this rank's widths.
    if isinstance(base, nn.Embedding):
        wrapper.in_features, wrapper.out_features = base.weight.shape
    else:
        wrapper.in_features = getattr(base, "in_features", wrapper.in_features)
        wrapper.out_features = getattr(base, "out_features", wrapper.out_features)
    update(adapter_name, *args, **kwargs)
    for variant in wrapper.lora_variant.values():
        _refuse(variant)
    _shard_adapters(wrapper, [adapter_name])


def _shard_adapters(wrapper: Any, adapters: list[str]) -> None:
    base, mesh = wrapper.base_layer, mesh_of_model(wrapper.base_layer)
    assert mesh is not None
    adapters = [name for name in adapters if name in wrapper.lora_A]  # An embedding has none.
    halves = [each[name] for name in adapters for each in (wrapper.lora_A, wrapper.lora_B)]
    if sys.modules["peft"].__version__.startswith("0.21."):
        for half in halves:
            half.float()  # That PEFT does so next, but leaves a DTensor's slice as it was.
    if isinstance(base, Sharded) and base.sharding.kind != "whole":
        sharding = dataclasses.replace(base.sharding, recipe=WIDE)
        for name in adapters:
            half = (wrapper.lora_B if sharding.kind == "column" else wrapper.lora_A)[name]
            convert(half, sharding, mesh, 0)
    whole = [half for half in halves if not isinstance(half, Sharded)]
    # A half that is tied to the embedding's adapter is a DTensor already, which replicating skips.
    tied = {half: half.weight for half in whole if isinstance(half.weight, DTensor)}
    for half, weight in tied.items():
        half.weight = nn.Parameter(weight.to_local().detach().clone())
    replicate_the_rest(wrapper, mesh, whole if vars(base).get("_sums_gradients") else [])
    for half, weight in tied.items():
        half.weight = weight
    for half in whole:
        run_on_own_tokens(half)
    for name in adapters if "_shared_from" in vars(base) else ():
        share_features(wrapper.lora_B[name], base._shared_from, mesh)
    for dropout in (wrapper.lora_dropout[name] for name in adapters):
        if not isinstance(dropout, nn.Dropout):
            continue
        if isinstance(base, Sharded) and base.sharding.kind == "row":
            wrap_forward(dropout, functools.partial(_drop_own_features, base.ranks))
        else:
            run_on_own_tokens(dropout)


def _drop_own_features(
    ranks: Peers, dropout: nn.Dropout, _: object, x: torch.Tensor, /
) -> torch.Tensor:
    if not dropout.training:
        return x
    return drop_own_features(x, dropout.p, ranks.rank, ranks.world)


def _add_copy(update: Callable[..., None], wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    update(*args, **kwargs)
    _shard_copies(wrapper, distribute)


def _shard_copies(wrapper: Any, shards: Callable[..., nn.Parameter]) -> None:
    """Replaces each trained copy that is not sharded with a copy of the sharded original.

    ``shards`` is ``distribute``. If it is cached, tied parameters stay tied.
    """
    for adapter, plain in list(wrapper.modules_to_save.items()):
        if mesh_of_model(plain) is not None:
            continue
        sharded = copy.deepcopy(wrapper.original_module).train(plain.training)
        for path, owner in sharded.named_modules():
            source = plain.get_submodule(path)
            for name, own in owner._parameters.items():
                values = source._parameters.get(name)
                if values is not None and not isinstance(values, DTensor):
                    values = shards(values, own.device_mesh, *own.placements, 0)
                owner._parameters[name] = values
            for name, values in source.named_buffers(recurse=False):
                owner.get_buffer(name).copy_(values)
        wrapper.modules_to_save[adapter] = sharded


__getattr__ = _migrations.old_names(__name__)
