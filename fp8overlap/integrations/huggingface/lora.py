"""PEFT's LoRA on a parallelized model, whichever of the two comes first.

PEFT's own code computes ``base(x) + B(A(x))``. Beside a column layer B becomes a column layer, and
beside a row layer A becomes a row layer, in 16 bits. The other matrix stays whole. So only an
adapter's few features travel.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._classes import is_from, qualified_name
from .._linear import Sharded, convert
from .._replicated import replicate_the_rest
from .._sharding import WIDE
from .._stand_in import wrap_method
from . import methods
from .sequence import run_on_own_tokens

#: Other ways to start an adapter read or change the base layer's weight.
_INITIALISATIONS = (True, False, "gaussian")


def base_model_of(model: nn.Module) -> nn.Module:
    """The transformers model inside a ``PeftModel``. Any other model is its own."""
    if not is_from(model, "peft"):
        return model
    if not is_from(tuner := model._modules.get("base_model"), "peft"):
        raise _refusal(model)
    return tuner.get_submodule("model")  # type: ignore[union-attr]


@contextlib.contextmanager
def adapters_set_aside(model: nn.Module) -> Iterator[None]:
    """Shows the model without its adapters. If it gets sharded meanwhile, so do they."""
    wrappers: dict[str, Any] = {
        name: module for name, module in model.named_modules() if _is_adapter(module)
    }
    for wrapper in wrappers.values():
        _check_kind(wrapper)
        _check_variants(wrapper)
    for name, wrapper in wrappers.items():
        _put(model, name, wrapper.base_layer)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            _put(model, name, wrapper)
    for wrapper in wrappers.values():
        _adopt(wrapper, wrapper.base_layer)
        _shard_new_adapters(wrapper)


def _put(model: nn.Module, name: str, module: nn.Module) -> None:
    parent, _, last = name.rpartition(".")
    model.get_submodule(parent)._modules[last] = module


@functools.cache
def watch_for_adapters() -> None:
    """PEFT tells a layer nothing when it wraps it, but torch does."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name not in ("base_layer", "base_model") or child is None or not is_from(parent, "peft"):
        return
    if (mesh := methods.mesh_of_model(child)) is None:
        return
    if name == "base_layer":
        _check_kind(parent)
        _adopt(parent, child)
    elif is_from(child, "peft"):
        adopt_peft_model(parent, mesh)
    else:
        raise _refusal(parent)  # Prompt learning, which has no tuner in between.


def adopt_peft_model(model: nn.Module, mesh: DeviceMesh) -> None:
    wrap_method(model, "save_pretrained", _save_adapters, model, mesh)


def _is_adapter(module: nn.Module) -> bool:
    return "base_layer" in module._modules and is_from(module, "peft")


def _refusal(module: nn.Module) -> NotImplementedError:
    return NotImplementedError(
        f"parallelize: this {qualified_name(module)} is not plain LoRA, and of PEFT's methods only "
        "that can be sharded. Use a LoraConfig on linear layers or embeddings."
    )


def _check_kind(wrapper: nn.Module) -> None:
    if qualified_name(wrapper).removeprefix("peft.tuners.lora.layer.") not in (
        "Linear",
        "Embedding",
    ):
        raise _refusal(wrapper)


def _check_variants(wrapper: Any) -> None:
    for variant in wrapper.lora_variant.values():
        raise _refusal(variant)


def _adopt(wrapper: nn.Module, base: nn.Module) -> None:
    vars(wrapper)["_adapts"] = base
    wrap_method(wrapper, "update_layer", _add_adapter, wrapper)
    if isinstance(base, Sharded) and base.fp8 is not None:
        wrap_method(wrapper, "merge", _refuse_to_merge)


def _refuse_to_merge(*_: object, **options: object) -> None:
    raise NotImplementedError(
        "merge: the base layer's weight is FP8, which would round the adapter away. Keep the "
        "adapter apart, or merge it into a dequantised model with plain PEFT."
    )


def _add_adapter(update: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    settings = vars(kwargs["config"]) if "config" in kwargs else kwargs
    start = settings.get("init_lora_weights", True)
    if settings.get("use_dora") or start not in _INITIALISATIONS:
        setting = "use_dora=True" if settings.get("use_dora") else f"init_lora_weights={start!r}"
        raise NotImplementedError(
            f"parallelize: LoRA with {setting} needs the base layers' whole weights, and they are "
            "sharded. Leave the setting out; an initialisation can also come before parallelize."
        )
    base = wrapper.base_layer
    # On a mesh named "tp", PEFT would take this rank's widths.
    if isinstance(base, nn.Embedding):
        wrapper.in_features, wrapper.out_features = base.weight.shape
    else:
        wrapper.in_features = getattr(base, "in_features", wrapper.in_features)
        wrapper.out_features = getattr(base, "out_features", wrapper.out_features)
    result = update(*args, **kwargs)
    _check_variants(wrapper)
    _shard_new_adapters(wrapper)
    return result


def _shard_new_adapters(wrapper: Any) -> None:
    base, mesh = wrapper.base_layer, methods.mesh_of_model(wrapper.base_layer)
    assert mesh is not None
    new = [name for name, a in wrapper.lora_A.items() if not isinstance(a.weight, DTensor)]
    halves = [each[name] for name in new for each in (wrapper.lora_A, wrapper.lora_B)]
    if _peft_version() < (0, 22):
        for half in halves:
            half.float()  # PEFT does so next, in a way that leaves a DTensor's slice as it was.
    if isinstance(base, Sharded) and base.sharding.kind != "whole":
        sharding = dataclasses.replace(base.sharding, recipe=WIDE)
        for name in new:
            half = (wrapper.lora_B if sharding.kind == "column" else wrapper.lora_A)[name]
            convert(half, sharding, mesh, 0)
    whole = [half for half in halves if not isinstance(half, Sharded)]
    replicate_the_rest(wrapper, mesh, whole if "_sums_gradients" in vars(base) else [])
    dropouts = [wrapper.lora_dropout[name] for name in new]
    for module in (*whole, *(each for each in dropouts if isinstance(each, nn.Dropout))):
        run_on_own_tokens(module)


def _peft_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["peft"].__version__.split(".")[:2]))


def _save_adapters(
    save: Callable[..., None], model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> None:
    """PEFT picks what it saves from a state dict. The frozen layers need not be joined for that."""
    frozen = {
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, Sharded) and not re.search(r"\.(lora_[AB]|modules_to_save)\.", name)
    }
    state = kwargs.pop("state_dict", None) or model.state_dict(keep_vars=True)
    kept = {name: tensor for name, tensor in state.items() if name not in frozen}
    methods.save_pretrained(save, model, mesh, *args, state_dict=kept, **kwargs)
