"""``generate``'s decoding steps, replayed as a CUDA graph.

transformers' loop runs unchanged, and only its calls of the model for one more token come here.
They run on a cache of fixed size and on inputs at fixed addresses, so one is recorded and the rest
are replayed. When the cache is full, it grows and the step is recorded again. No graph outlives its
call of ``generate``, so the next call sees every change.

On the CPU, and if a step cannot be recorded, the same steps run eagerly.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ... import _migrations, _torch
from ..._buffer.registry import buffer_of
from ..._errors import PeerError
from ..._nn import peers
from .._wrapping import wrap_forward, wrap_method
from . import batches, graphs, replayable

if TYPE_CHECKING:
    from .fixed_cache import FixedStep

_log = logging.getLogger("fp8overlap")

#: A cache grows by a quarter, and by at least this many tokens.
_LEAST_ROOM = 256
_ANOTHER_RANK = "another rank does"
_CONSTANTS = (bool, int, float, str, type(None))
#: Beam search reorders the cache in every step, and assisted generation crops it.
_MODES = ("greedy_search", "sample")
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
#: The arguments of ``generate`` through which the user's code runs between two steps.
_CALLBACKS = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "custom_generate",
)
#: transformers' own streamers only turn tokens into text.
_STREAMERS = "transformers.generation.streamers"
#: The batch sizes for which each model has run a step eagerly.
_warm: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def install(model: nn.Module, mesh: DeviceMesh) -> None:
    if hasattr(model, "_prepare_cache_for_generation"):
        wrap_method(model, "_prepare_cache_for_generation", _note_cache, model)
        wrap_method(model, "generate", _generate, model, mesh)
        wrap_forward(model, _forward)


def _generate(
    method: Callable[..., Any], model: nn.Module, mesh: DeviceMesh, /, *args: Any, **kwargs: Any
) -> Any:
    _let_decoders_defer()
    # The first two arguments are the inputs and the settings.
    callbacks = (*args[2:], *map(kwargs.get, _CALLBACKS))
    users = (each is not None and type(each).__module__ != _STREAMERS for each in callbacks)
    decoder = _Decoder(model, mesh, any(users))
    token = _current.set(decoder)
    try:
        return method(*args, **kwargs)
    finally:
        _current.reset(token)
        decoder.stop()


@functools.cache
def _let_decoders_defer() -> None:
    """transformers can ask a step late whether to stop, so that the GPU never waits for the host.

    It does so only for the steps that it has compiled itself, if at all.
    """
    from transformers.generation.utils import DeferredStopCheck

    own = DeferredStopCheck.is_supported

    def is_supported(
        device: torch.device, cache: Any, cache_is_returned: bool, *args: Any, **kwargs: Any
    ) -> bool:
        decoder = _current.get()
        if decoder and device.type == "cuda" and decoder.defers(cache, cache_is_returned, device):
            return True
        return own(device, cache, cache_is_returned, *args, **kwargs)

    DeferredStopCheck.is_supported = staticmethod(is_supported)  # type: ignore[method-assign]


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


class _Decoder:
    """The state of one call of ``generate``."""

    def __init__(self, model: Any, mesh: DeviceMesh, has_callbacks: bool) -> None:
        self.model, self._mesh = model, mesh
        self._ranks = peers.identify(mesh) if mesh.size() > 1 else peers.ALONE
        #: Whether the user's code runs between two steps.
        self._is_watched = has_callbacks or bool(model._forward_hooks or model._forward_pre_hooks)
        #: The cache that transformers' loop passes on. None if its calls are left alone.
        self._cache: Any = None
        self._device, self._max_length, self._extra_outputs = torch.device("cpu"), 0, False
        self._may_record = self._is_approved = self._is_recorded = False
        self._step: FixedStep | None = None
        self._snapshot: replayable.Snapshot | None = None
        self._graph: graphs.Graph | None = None

    def expect(self, config: Any, model_kwargs: dict[str, Any], mode: Any) -> None:
        """Takes what transformers has prepared for its loop."""
        from .fixed_cache import is_ordinary

        caches = [each for each in model_kwargs.values() if is_ordinary(each)]
        if mode not in _MODES or config.is_assistant:
            self.stop("it does not add one token a step to each sequence")
        elif len(caches) != 1:
            self.stop("its cache is no ordinary dynamic one")
        else:
            self._cache, self._max_length = caches[0], config.max_length or 0
        self._may_record, given = not config.disable_compile, vars(self.model.config)
        self._extra_outputs = any(
            model_kwargs.get(name) or given.get(name) or given.get(f"_{name}")
            for name in _EXTRA_OUTPUTS
        )

    def stop(self, reason: str = "") -> None:
        """Leaves all further calls alone."""
        self._drop_graph(reason)
        self._cache = self._step = self._snapshot = None

    def _drop_graph(self, reason: str) -> None:
        """The remaining steps run eagerly. Without a reason, ``generate`` has ended."""
        if reason:
            _log.info("generate decodes eagerly, since %s.", reason)
        graph, self._graph = self._graph, None
        if graph:
            graph.give_back()

    def _on_any_rank(self, *answers: bool) -> list[bool]:
        """The ranks decide everything together, since NCCL needs all to replay a step, or none."""
        return batches.on_any_rank(answers, self._ranks, self._device)

    def _has_failed(self) -> bool:
        return self._ranks.world > 1 and buffer_of(self._ranks.name, self._device)._has_failed()

    def defers(self, cache: Any, is_returned: bool, device: torch.device) -> bool:
        """Whether the loop may run one step too many. Nobody must be able to see that step."""
        if cache is None or cache is not self._cache:
            return False
        self._device = device
        may = self._may_record and not (is_returned or self._is_watched or self._obstacle())
        self._is_approved = self._on_any_rank(not may) == [False]
        return self._is_approved

    def takes(self, kwargs: dict[str, Any]) -> bool:
        """Whether this call is a step that ``step`` can run."""
        if self._cache is None or not self._adds_one_token(kwargs):
            return False
        self._device = kwargs["input_ids"].device
        if reason := self._change(kwargs) if self._is_approved else self._approve():
            self.stop(reason)
        return not reason

    def _approve(self) -> str:
        """Before the first step. Returns why no step can be taken, or nothing."""
        reason, self._is_approved = self._obstacle(), True
        answers = self._on_any_rank(bool(reason), not self._may_record, self._is_watched)
        is_refused, self._may_record, self._is_watched = answers[0], not answers[1], answers[2]
        return reason or _ANOTHER_RANK * is_refused

    def _change(self, kwargs: dict[str, Any]) -> str:
        """What has happened since the last step that ends the replays, or nothing."""
        if self._has_failed():
            return "the ranks' buffer has failed"  # The layers' own calls say why.
        reason = ""
        if self._step and not self._step.fits(kwargs):
            reason = "the cache or the model's arguments were changed between two steps"
        elif self._snapshot and not self._snapshot.holds():
            reason = "the model was changed between two steps"
        # Only the user's code can make the ranks differ.
        if self._graph and self._is_watched and self._on_any_rank(bool(reason))[0]:
            return reason or _ANOTHER_RANK
        return reason

    def _adds_one_token(self, kwargs: dict[str, Any]) -> bool:
        length, has_cache = self._cache.get_seq_length(), False
        for name, each in kwargs.items():
            if each is self._cache:
                has_cache = True
            elif not isinstance(each, torch.Tensor):
                if not isinstance(each, _CONSTANTS):
                    return False
            elif each.shape[1:] != (length + 1 if name == "attention_mask" else 1,):
                return False
        is_like_the_loop = kwargs.get("input_ids") is not None and kwargs.get("return_dict")
        return bool(has_cache and length and is_like_the_loop and not torch.is_grad_enabled())

    def _obstacle(self) -> str:
        from .fixed_cache import is_even

        if self._extra_outputs:
            return f"one of {', '.join(_EXTRA_OUTPUTS)} is set"
        if not is_even(self._cache):
            return "the layers of its cache hold different tokens"
        return replayable.obstacle(self.model)

    def step(self, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        from .fixed_cache import FixedStep

        is_first = self._step is None
        if self._step is None or self._step.is_full():
            # The old cache is freed layer by layer as the new one is filled.
            self._step, self._is_recorded = None, False
            self._step = FixedStep(kwargs, self._cache, self._room())
        self._step.load(kwargs)
        run = functools.partial(self._step.run, forward)
        if is_first and self._may_record:
            return self._step.finish(self._first_step(run, kwargs["input_ids"]))
        return self._step.finish(self._replay(run))

    def _room(self) -> int:
        """A layer with a sliding window holds fewer tokens than it has seen."""
        length = self._cache.get_seq_length()
        room = max(_LEAST_ROOM, min(layer.keys.shape[2] for layer in self._cache.layers) // 4)
        return int(min(room, self._max_length - length) if length < self._max_length else room)

    def _replay(self, run: Callable[[], Any]) -> Any:
        if self._graph and not self._is_recorded:
            self._record(self._graph, run)
        return self._graph.replay() if self._graph else run()

    def _record(self, graph: graphs.Graph, run: Callable[[], Any]) -> None:
        reason = ""
        torch.clear_autocast_cache()  # The graph must make its own casts, which it keeps alive.
        try:
            graph.record(run)
        except RuntimeError as error:
            if isinstance(error, PeerError) or self._has_failed():
                raise
            reason = f"its step cannot be recorded: {error}"
        finally:
            torch.clear_autocast_cache()  # Those casts have not run yet.
        self._is_recorded = self._on_any_rank(bool(reason)) == [False]
        if not self._is_recorded:
            self._drop_graph(reason or _ANOTHER_RANK)

    def _first_step(self, run: Callable[[], Any], ids: torch.Tensor) -> Any:
        """A new batch size runs eagerly once, since a recording cannot tune the GEMMs.

        So does every first step over Gloo, to see whether it has collectives. Gloo moves a GPU's
        tensors through the host, in threads that no graph would record.
        """
        group = self._mesh.get_group() if ids.is_cuda and self._ranks.world > 1 else None
        is_gloo = group is not None and _torch.uses_gloo_for_gpus(group)
        warm = _warm.setdefault(self.model, set())
        before = is_gloo and _torch.num_collectives(group)
        outputs = None if len(ids) in warm and not is_gloo else run()
        warm.add(len(ids))
        if is_gloo and _torch.num_collectives(group) != before:
            self._drop_graph("its step has collectives over Gloo")
        else:
            self._graph = graphs.borrow(ids.device)
        outputs = self._replay(run) if outputs is None else outputs
        if self._graph and self._is_watched:
            self._snapshot = replayable.Snapshot(self.model)
        return outputs


_current: contextvars.ContextVar[_Decoder | None] = contextvars.ContextVar("decoder", default=None)

__getattr__ = _migrations.old_names(__name__)
