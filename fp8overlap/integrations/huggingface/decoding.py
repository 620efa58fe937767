"""``generate``'s decoding steps, replayed as a CUDA graph.

transformers' loop runs unchanged, and only its calls of the model for one more token come here.
The first runs eagerly, on a cache of fixed size and on inputs at fixed addresses. The second is
recorded, and it and the later ones are replayed. When the cache is full, it grows and the step is
recorded again. No graph outlives its call of ``generate``, so the next call sees every change.

On the CPU, and if a step cannot be recorded, the same steps run eagerly.
"""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ... import _migrations, _torch
from ..._buffer.registry import buffer_of
from ..._nn import peers
from .._wrapping import wrap_forward, wrap_method
from . import batches, graphs, replayable

if TYPE_CHECKING:
    from .fixed_cache import FixedCache

_log = logging.getLogger("fp8overlap")

#: A cache grows by a quarter, and by at least this many tokens.
_LEAST_ROOM = 256
_MASK, _CONSTANTS = "attention_mask", (bool, int, float, str, type(None))
#: Beam search reorders the cache in every step, and assisted generation crops it.
_MODES = ("greedy_search", "sample")


def install(model: nn.Module, mesh: DeviceMesh) -> None:
    if hasattr(model, "_prepare_cache_for_generation"):
        wrap_method(model, "_prepare_cache_for_generation", _note_cache, model)
        wrap_method(model, "generate", _generate, model, mesh)
        wrap_forward(model, _forward)


def _generate(
    method: Callable[..., Any], model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> Any:
    decoder = _Decoder(model, mesh)
    token = _current.set(decoder)
    try:
        return method(*args, **kwargs)
    finally:
        _current.reset(token)
        decoder.stop()


def _note_cache(
    method: Callable[..., Any],
    model: nn.Module,
    /,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = method(generation_config, model_kwargs, generation_mode, *args, **kwargs)
    decoder = _current.get()
    if decoder and decoder.model is model:
        decoder.expect(generation_config, model_kwargs, generation_mode)
    return result


def _forward(model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (args or torch.compiler.is_compiling()):
        decoder = _current.get()
        if decoder and decoder.model is model and decoder.takes(kwargs):
            return decoder.step(forward, kwargs)
    return forward(*args, **kwargs)


class _Inputs:
    """A decoding step's keywords, with its tensors at fixed addresses and in fixed shapes."""

    def __init__(self, given: dict[str, Any], cache_name: str, cache: FixedCache) -> None:
        self.cache, self.kwargs = cache, given | {cache_name: cache}
        self._description = self._describe(given)
        self._tensors = {k: v.clone() for k, v in given.items() if isinstance(v, torch.Tensor)}
        if _MASK in self._tensors:
            shape = (len(given[_MASK]), cache.capacity)
            self._tensors[_MASK] = given[_MASK].new_zeros(shape)
        self.kwargs |= self._tensors

    @staticmethod
    def _describe(given: dict[str, Any]) -> dict[str, Any]:
        return {
            name: (each.shape[:-1], each.dtype) if isinstance(each, torch.Tensor) else each
            for name, each in given.items()
        }

    def fit(self, given: dict[str, Any]) -> bool:
        return self.cache.is_shown() and self._describe(given) == self._description

    def load(self, given: dict[str, Any]) -> None:
        for name, tensor in self._tensors.items():
            source = given[name]
            (tensor.narrow(1, 0, source.shape[1]) if name == _MASK else tensor).copy_(source)


class _Decoder:
    """The state of one call of ``generate``."""

    def __init__(self, model: Any, mesh: DeviceMesh) -> None:
        self.model, self._mesh = model, mesh
        self._ranks = peers.identify(mesh) if mesh.size() > 1 else peers.ALONE
        #: The cache that transformers' loop passes on. None if its calls are left alone.
        self._cache: Any = None
        self._cache_name, self._max_length, self._may_record = "", 0, False
        self._inputs: _Inputs | None = None
        self._snapshot: replayable.Snapshot | None = None
        self._graph: graphs.Graph | None = None
        self._is_recorded = False

    def expect(self, config: Any, model_kwargs: dict[str, Any], mode: Any) -> None:
        from .fixed_cache import is_ordinary

        names = [name for name, each in model_kwargs.items() if is_ordinary(each)]
        if mode not in _MODES or config.is_assistant:
            self.stop("it does not add one token a step to each sequence")
        elif len(names) != 1:
            self.stop("its cache is no ordinary dynamic one")
        else:
            self._cache_name, self._cache = names[0], model_kwargs[names[0]]
            self._max_length, self._may_record = config.max_length or 0, not config.disable_compile

    def stop(self, reason: str = "") -> None:
        """Leaves all further calls alone."""
        if reason:
            _log.info("generate decodes eagerly, since %s.", reason)
        if self._graph:
            self._graph.give_back()
        self._cache = self._inputs = self._snapshot = self._graph = None

    def takes(self, kwargs: dict[str, Any]) -> bool:
        """Whether this call is a step that ``step`` can run."""
        if self._cache is None or kwargs.get(self._cache_name) is not self._cache:
            return False
        if not self._adds_one_token(kwargs):
            return False
        device = kwargs["input_ids"].device
        if self._inputs is None:
            reason = self._obstacle(kwargs)
            # NCCL needs all ranks to record a collective, or none.
            if not batches.are_alike(self._may_record and not reason, self._ranks, device):
                reason = reason or "another rank does"
        elif self._ranks.world > 1 and buffer_of(self._ranks.name, device)._has_failed():
            reason = "the ranks' buffer has failed"  # The layers' own calls say why.
        elif not self._inputs.fit(kwargs):
            reason = "the cache or the model's arguments were changed between two steps"
        else:
            is_stale = self._snapshot is not None and not self._snapshot.holds()
            reason = "the model was changed between two steps" * is_stale
        if reason:
            self.stop(reason)
        return not reason

    def _adds_one_token(self, kwargs: dict[str, Any]) -> bool:
        length = self._cache.get_seq_length()
        for name, each in kwargs.items():
            if isinstance(each, torch.Tensor):
                if each.dim() < 2 or each.shape[-1] != (length + 1 if name == _MASK else 1):
                    return False
            elif not (isinstance(each, _CONSTANTS) or each is self._cache):
                return False
        is_like_the_loop = kwargs.get("input_ids") is not None and kwargs.get("return_dict")
        return bool(length and is_like_the_loop and not torch.is_grad_enabled())

    def _obstacle(self, kwargs: dict[str, Any]) -> str:
        from .fixed_cache import is_even

        for name in ("output_attentions", "output_hidden_states", "output_router_logits"):
            if kwargs.get(name) or getattr(self.model.config, name, False):
                return f"{name} is set"
        if not is_even(self._cache) or (kwargs.get(_MASK) is not None and kwargs[_MASK].dim() != 2):
            return "its cache or its mask is of an unusual kind"
        return replayable.obstacle(self.model)

    def step(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        is_first, device = self._inputs is None, kwargs["input_ids"].device
        if self._inputs is None or self._inputs.cache.length == self._inputs.cache.capacity:
            self._inputs, self._is_recorded = None, False
            self._inputs = _Inputs(kwargs, self._cache_name, self._larger_cache(device))
        inputs = self._inputs
        inputs.load(kwargs)

        def run() -> Any:
            inputs.cache.begin_step()
            return forward(**inputs.kwargs)

        if self._graph and not self._is_recorded:
            self._is_recorded = self._graph.record(run)
            if not self._is_recorded:
                self._graph.give_back()
                self._graph = None
        if self._graph:
            outputs = self._graph.replay()
        elif is_first and self._may_record:
            outputs = self._first_step(run, device)
        else:
            outputs = run()
        inputs.cache.end_step()
        return self._as_transformers_returns(outputs, inputs.cache)

    def _larger_cache(self, device: torch.device) -> FixedCache:
        from .fixed_cache import FixedCache

        length = self._cache.get_seq_length()
        room = max(_LEAST_ROOM, length // 4)
        if length < self._max_length:
            room = min(room, self._max_length - length)
        return FixedCache(self._cache, room, device)

    def _first_step(self, run: Callable[[], Any], device: torch.device) -> Any:
        """It tunes the GEMMs and sets up the buffers, which a recording cannot."""
        before = self._num_host_collectives(device)
        outputs = run()
        if self._num_host_collectives(device) == before:
            self._graph = graphs.borrow(device)
            self._snapshot = replayable.Snapshot(self.model)
        return outputs

    def _num_host_collectives(self, device: torch.device) -> int:
        """Gloo moves a GPU's tensors through the host, in threads that no graph would record."""
        if device.type != "cuda" or self._ranks.world == 1:
            return 0
        group = self._mesh.get_group()
        return _torch.num_collectives(group) if "cuda:gloo" in dist.get_backend_config(group) else 0

    def _as_transformers_returns(self, outputs: Any, fixed: FixedCache) -> Any:
        """The caller may keep the logits, which the next replay would overwrite."""
        fields = {name: self._cache if each is fixed else each for name, each in outputs.items()}
        fields |= {name: each.clone() for name, each in fields.items() if torch.is_tensor(each)}
        return type(outputs)(**fields)


_current: contextvars.ContextVar[_Decoder | None] = contextvars.ContextVar("decoder", default=None)

__getattr__ = _migrations.old_names(__name__)
