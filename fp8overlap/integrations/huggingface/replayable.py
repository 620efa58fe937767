"""Decides whether a replay of a model's decoding step gives what running its code would give."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ... import _settings, _torch
from .._wrapping import is_patched

#: The packages whose modules keep no state between calls. Those of transformers also say whether
#: they work with a cache of fixed size.
_KNOWN = ("torch.nn.", "transformers.", "peft.", "fp8overlap.")
#: transformers leaves its hooks in place once it has been asked for hidden states. They are idle.
_KNOWN_HOOKS = ("transformers.", "fp8overlap.")
#: Other attention functions read the mask on the host.
_ATTENTIONS = ("sdpa", "eager")


def obstacle(model: Any) -> str:
    """Why the model's code has to run in every step, or nothing."""
    if model.training:
        return "the model is in training mode"
    if _settings.current.debug or _torch.has_dispatch_mode() or any(_torch.GLOBAL_HOOKS):
        return "the debugging flag, a dispatch mode or a global hook watches every call"
    if not getattr(model, "_can_compile_fullgraph", False):
        return f"transformers does not support a static cache in {type(model).__name__}"
    if model.config._attn_implementation not in _ATTENTIONS:
        return f"attn_implementation is {model.config._attn_implementation!r}"
    known = {kind for kind in {*map(type, model.modules())} if _has_known_code(kind)}
    for name, module in model.named_modules():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not all(str(getattr(hook, "__module__", "")).startswith(_KNOWN_HOOKS) for hook in hooks):
            return f"{name or 'the model'} has a hook"
        is_compiled = module._compiled_call_impl is not None
        if is_compiled or is_patched(module) or type(module) not in known:
            return f"{name or 'the model'} is compiled, or has code of the user's own"
    return ""


def _has_known_code(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if issubclass(base, nn.Module)]
    codes = [*bases, *(base.forward for base in bases)]
    return all(str(getattr(code, "__module__", "")).startswith(_KNOWN) for code in codes)


class Snapshot:
    """A model's settings, children, hooks and addresses, which a graph has frozen.

    A logits processor or a streamer may change them between two steps. It keeps the tensors alive.
    """

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        tables = [vars(model.config), *map(vars, modules), *_torch.GLOBAL_HOOKS]
        inner = [each for table in tables for each in table.values() if isinstance(each, _MUTABLE)]
        self._empty = [each for each in (*tables, *inner) if not each]
        self._live = [each for each in (*tables, *inner) if each]
        self._copies = [
            dict(each) if isinstance(each, dict) else each.copy() for each in self._live
        ]
        self._tensors = [
            tensor
            for module in modules
            for tensor in (*module._parameters.values(), *module._buffers.values())
            if tensor is not None
        ]
        self._addresses = self._current_addresses()

    def _current_addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, map(_torch.local_of, self._tensors)))

    def holds(self) -> bool:
        try:
            is_same = self._live == self._copies and not any(self._empty)
        except RuntimeError:  # A tensor has been replaced, and so was compared by its values.
            return False
        return is_same and self._addresses == self._current_addresses()


_MUTABLE = (dict, list, set)
