"""Opens what earlier releases stored. No other module knows anything about their files.

A pickle names classes and functions by module path, and holds an object's attributes by name:

- ``MOVED`` says what became of each name that is gone. An import finder makes up the modules that
  are gone altogether. A module that has only lost a name ends with
  ``__getattr__ = _migrations.old_names(__name__)``.
- ``upgrade_layer`` renames a layer's attributes.

This module imports nothing of the package, so that all others can import it.
"""

from __future__ import annotations

import importlib.machinery
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

_RETIRED, _PASS_ON = f"{__name__}:Retired", f"{__name__}:_pass_on"
_HF = "fp8overlap.integrations.huggingface"
#: By old module and old name: the present object, as "module:name".
MOVED: dict[str, dict[str, str]] = {
    "fp8overlap.integrations._replicated": {
        "_Loan": f"{__name__}:_Loan",
        "_with_local_parameters": f"{__name__}:_with_local_parameters",
    },
    "fp8overlap.integrations._stand_in": {"_forward": "fp8overlap.integrations._wrapping:_forward"},
    "fp8overlap.integrations._probes": {"Mlp": _RETIRED, "Norm": _RETIRED},
    "fp8overlap.integrations._mlp": {"_run_fused": _PASS_ON},
    "fp8overlap.integrations._siblings": {"_share": _PASS_ON},
    "fp8overlap.integrations.megatron.blocks": {
        "_hand_on_norms": _PASS_ON,
        "_hand_to_projection": _PASS_ON,
    },
    _HF: {
        "_save_pretrained": f"{_HF}.saving:_save_pretrained",
        "_generate": f"{_HF}.generation:generate",
    },
    f"{_HF}.batches": {
        "_compare_eagerly": _PASS_ON,
        "_compare_inputs": f"{__name__}:_compare_inputs",
    },
    f"{_HF}.decoding": {"_use_plain_children": _PASS_ON},
    f"{_HF}.fusion": {"_Pair": _RETIRED, "_defer_norms": _PASS_ON, "_project": _PASS_ON},
    f"{_HF}.lora": {"_save_adapters": f"{_HF}.saving:_save_pretrained"},
    f"{_HF}.methods": {
        "_all_heads": f"{_HF}.sequence:_all_heads",
        "_nothing": f"{_HF}.generation:_nothing",
        "_refuse_paged_cache": f"{_HF}.generation:_refuse_paged_cache",
        "_shard_whole_tensors": f"{_HF}.saving:_shard_whole_tensors",
        "generate": f"{_HF}.generation:generate",
        "save_pretrained": f"{_HF}.saving:_save_pretrained",
    },
    f"{_HF}.vocabulary": {
        "_with_sharded_loss": _PASS_ON,
        "_causal_loss": f"{_HF}.loss:causal_loss",
    },
}


class Retired:
    """Stands for a class or a function whose objects a pickle holds, and which nothing uses now."""

    def __init__(self, *arguments: object) -> None:
        pass


class IdleHooks:
    """0.1.0 made hooks of these methods of sibling layers. The layers now run one by one."""

    def _enter(self, *_: object) -> None:
        pass

    def _leave(self, *_: object) -> None:
        pass


class _Loan:
    """0.1.0's hooks, which lend modules the local tensors of their replicas for one call."""

    _lenders: list[tuple[torch.nn.Module, bool]]

    def begin(self, *_: object) -> None:
        local = pkgutil.resolve_name("fp8overlap._nn.dtensors:local")
        self._kept = [dict(module._parameters) for module, _ in self._lenders]
        for (module, summed), kept in zip(self._lenders, self._kept, strict=True):
            module._parameters.update({name: local(each, summed) for name, each in kept.items()})

    def end(self, *_: object) -> None:
        for (module, _summed), kept in zip(self._lenders, self._kept, strict=True):
            module._parameters.update(kept)


def _with_local_parameters(module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """0.2.0's wrapper for the same job."""
    loan = _Loan()
    loan._lenders = [(module, vars(module).get("_sums_gradients", False))]
    loan.begin()
    try:
        return forward(*args, **kwargs)
    finally:
        loan.end()


def _pass_on(*args: Any, **kwargs: Any) -> Any:
    """Stands for 0.2.0's wrappers that only saved time. Their settings come before the module."""
    at = next(index for index, each in enumerate(args) if isinstance(each, torch.nn.Module))
    return args[at + 1](*args[at + 2 :], **kwargs)


def _compare_inputs(ranks: Any, compares_all: bool, /, *args: Any, **kwargs: Any) -> Any:
    """0.2.0's wrapper around a whole model."""
    batches: Any = pkgutil.resolve_name(f"{_HF}.batches")
    return batches._enter(batches._Entry(ranks, compares_all, False), True, *args, **kwargs)


def old_names(module: str) -> Callable[[str], Any]:
    """The ``__getattr__`` of a module that ``MOVED`` lists."""

    def look_up(name: str) -> Any:
        if name not in MOVED.get(module, ()):
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return pkgutil.resolve_name(MOVED[module][name])

    return look_up


class _OldModules:
    """The last of Python's import finders, so it is asked only for modules that have no file."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        loader: Any = self
        return importlib.machinery.ModuleSpec(name, loader) if name in MOVED else None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = old_names(module.__name__)


sys.meta_path.append(_OldModules())


def upgrade_layer(layer: Any) -> None:
    """Gives a layer that 0.1.0 or 0.2.0 pickled the attributes of a ``LayerState``."""
    own, buffers = vars(layer), layer._buffers
    if "_sharded_dims" in own:
        return
    fp8_format = pkgutil.resolve_name("fp8overlap._nn.sharded:Fp8Format")
    own.pop("_misplaced", None)
    if "_peers" in own:
        own["ranks"] = own.pop("_peers")
    if "sharding" in own:  # Converted by a DTensor style, or by parallelize.
        own["_recipe"], fp8 = layer.sharding.recipe, own.pop("fp8", None)
        placements = {
            name: each.placements[-1]
            for name, each in layer._parameters.items()
            if each is not None
        }
        own["_sharded_dims"] = {name: p.dim for name, p in placements.items() if p.is_shard()}
        if fp8:
            own["fp8_weights"] = {
                "weight": fp8_format(fp8.scaling, fp8.scale, fp8.input_scale or "")
            }
    else:
        own["_sharded_dims"] = {"weight": 1} if layer._kind == "row" else {"weight": 0, "bias": 0}
    if "recipe" in own:  # Megatron's.
        own["_recipe"] = own.pop("recipe")
    if "_weight_scaling" in own:  # One of the layer classes.
        if "norm" not in layer._modules:
            own["norm"] = None
        static = "" if buffers.setdefault("input_scale", None) is None else "input_scale"
        if scaling := own.pop("_weight_scaling"):
            own["fp8_weights"] = {"weight": fp8_format(scaling, "weight_scale", static)}
    buffers.setdefault("amax_history", own.pop("amax_history", None))
    layer._non_persistent_buffers_set.add("amax_history")
