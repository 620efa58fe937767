"""The written-out attention, for modules that are shaped like Llama's."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._nn.rotary import Rotation, rotate_heads
from ..._nn.run import compute_dtype
from ..._ops.attention import attend, can_attend
from .. import _norms
from .._calls import is_decoding, run_onto
from .._comparison import TOKENS, Trace
from .._linear import Sharded
from .._replacement import Pair, WrittenOut, first_that_agrees
from .._siblings import project
from .._twin import Tap, map_values
from .._wrapping import is_observed
from . import one_token

_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
#: The cache's argument, which transformers has renamed.
_OLD_CACHE, _CACHE = "past_key_values", "cache"
#: The name under which the comparison registers an attention function, for as long as it runs.
_RECORDER = "fp8overlap_comparison"


class AttentionForm(NamedTuple):
    """How a module differs from Llama's attention."""

    #: The names of the query's, the key's and the value's layer, or of the one that makes all.
    projections: tuple[str, ...]
    #: The names of the arguments after ``hidden_states``, in their order.
    arguments: tuple[str, ...]
    #: Whether ``q_norm`` and ``k_norm`` normalise each head.
    has_head_norms: bool
    #: Which features a rotary embedding pairs: those of the two "halves", "neighbours", or none.
    rotary: str | None
    #: Where the sliding window's size is: in the "module", in the "config", or nowhere.
    window: str | None
    #: Whether it passes on its ``attn_logit_softcapping``.
    has_softcap: bool
    #: transformers' table of attention functions, and the family's own function.
    get_function: Callable[[str], Callable[..., Any]]


class WrittenOutAttention(WrittenOut):
    """The module's own code runs if a setting has changed since."""

    _form: AttentionForm

    def adds_residual(self, x: torch.Tensor) -> bool:
        """Whether its last GEMM can add its input: in a decoding step on one rank."""
        layer: Any = self._modules["o_proj"]
        if torch.compiler.is_compiling() or not (
            isinstance(layer, Sharded) and is_decoding(layer, x)
        ):
            return False
        return (
            layer.ranks.world == 1 and not is_observed(layer) and compute_dtype(x, False) == x.dtype
        )

    def _written_out(
        self,
        hidden_states: torch.Tensor,
        *args: Any,
        norm: nn.Module | None = None,
        residual: bool = False,
        **kwargs: Any,
    ) -> Any:
        """``norm`` is applied to the input first. ``residual`` adds the input to the result."""
        form = self._form
        has_other_cache = _OLD_CACHE in kwargs and _OLD_CACHE not in form.arguments
        given = kwargs | _by_name(form, args)
        fits = form.rotary is None or _suit_the_kernel(
            given.get("position_embeddings"), hidden_states
        )
        if has_other_cache or not (fits and self._guard.holds(self)):
            normalised = hidden_states if norm is None else norm(hidden_states)
            result = self._own_code(normalised, *args, **kwargs)
            return (hidden_states + result[0], *result[1:]) if residual else result
        return _attend(self, form, hidden_states, norm, given, residual)


def _suit_the_kernel(embeddings: Any, x: torch.Tensor) -> bool:
    """It takes a row of cos and sin for each position, and gives them no gradients."""
    if embeddings is None:
        return False
    cos, sin = embeddings[0], embeddings[1]
    are_trained = torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad)
    return cos.dim() == 3 and cos.shape[1] == x.shape[1] and not are_trained


def _by_name(form: AttentionForm, args: tuple[Any, ...]) -> dict[str, Any]:
    return {form.arguments[index]: value for index, value in enumerate(args)}


def _attend(
    module: Any,
    form: AttentionForm,
    x: torch.Tensor,
    norm: nn.Module | None,
    kwargs: dict[str, Any],
    residual: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """``x`` is [batch, sequence, hidden]. The heads are this rank's, for all tokens."""
    embeddings, mask = kwargs.pop("position_embeddings", None), kwargs.pop("attention_mask", None)
    cache = kwargs.pop(_CACHE if _CACHE in form.arguments else _OLD_CACHE, None)

    parts = project([module._modules[name] for name in form.projections], x, norm)
    if len(parts) == 1:
        groups = module.num_key_value_groups
        width = parts[0].shape[-1] // (groups + 2)
        parts = list(parts[0].split([groups * width, width, width], -1))
    parts[:2] = _rotated(module, form, parts[0], parts[1], embeddings)
    shape = (*x.shape[:-1], -1, module.head_dim)
    query, key, value = [part.view(shape).transpose(1, 2) for part in parts]

    options = {"dropout": module.attention_dropout if module.training else 0.0}
    options["scaling"] = module.scaling
    if form.window is not None:
        owner = module if form.window == "module" else module.config
        options["sliding_window"] = getattr(owner, "sliding_window", None)
    if form.has_softcap:
        options["softcap"] = module.attn_logit_softcapping
    function = form.get_function(module.config._attn_implementation)
    is_step = one_token.is_plain_step(function, query, options | kwargs)
    heads = (
        one_token.append_and_attend(module, (query, key, value), mask, cache) if is_step else None
    )
    if heads is None and cache is not None:
        extra = {"kwargs": kwargs} if _CACHE in form.arguments else {}
        key, value = cache.update(key, value, module.layer_idx, **extra)
    if heads is None and is_step and can_attend(query, key, value, mask):
        heads = attend(query, (key, value), mask, module.scaling)
    weights = None
    if heads is None:
        heads, weights = function(module, query, key, value, mask, **options, **kwargs)
    heads = heads.reshape(*x.shape[:-1], -1).contiguous()
    return run_onto(module.o_proj, heads, x) if residual else module.o_proj(heads), weights


def _rotated(
    module: Any, form: AttentionForm, query: torch.Tensor, key: torch.Tensor, embeddings: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Applies the heads' norms and the rotary embeddings to [batch, sequence, heads * head_dim]."""
    size, neighbours = module.head_dim, form.rotary == "neighbours"
    rotation, weights = Rotation(size, neighbours), None
    if form.has_head_norms and _are_one_kernel(module.q_norm, module.k_norm):
        first, second = _norms.local_values(module.q_norm), _norms.local_values(module.k_norm)
        assert first.weight is not None and second.weight is not None
        rotation = Rotation(size, neighbours, True, first.eps, first.zero_centered)
        weights = first.weight, second.weight
    elif form.has_head_norms:
        query = module.q_norm(query.view(*query.shape[:-1], -1, size)).flatten(-2)
        key = module.k_norm(key.view(*key.shape[:-1], -1, size)).flatten(-2)
    if form.rotary is None and weights is None:
        return query, key
    cos_and_sin = None if form.rotary is None else (embeddings[0], embeddings[1])
    return rotate_heads(query, key, rotation, cos_and_sin, weights)


def _are_one_kernel(q_norm: nn.Module, k_norm: nn.Module) -> bool:
    """Whether both are RMSNorms with the same settings, and need not be called."""
    if not (_norms.can_fuse(q_norm) and _norms.can_fuse(k_norm)):
        return False
    first, second = _norms.fused(q_norm), _norms.fused(k_norm)
    return (
        first is not None and second is not None and not first.centers and first[2:] == second[2:]
    )


def _get_function(eager: Callable[..., Any], name: str) -> Callable[..., Any]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)


def _forms(module: nn.Module) -> list[AttentionForm]:
    """An attention with another argument may use it in ways that a few tokens do not show."""
    children, kind = dict(module.named_children()), type(module)
    arguments = tuple(inspect.signature(kind.forward).parameters)[1:]
    usual = {"hidden_states", "position_embeddings", "attention_mask", "kwargs"}
    eager = getattr(sys.modules.get(kind.forward.__module__), "eager_attention_forward", None)
    if (
        eager is None
        or "config" not in vars(module)
        or {*arguments} not in ({*usual, _CACHE}, {*usual, _OLD_CACHE})
    ):
        return []
    layers = {name for name, child in children.items() if isinstance(child, Tap)}
    get_function = functools.partial(_get_function, eager)
    has_head_norms, has_softcap = "q_norm" in children, hasattr(module, "attn_logit_softcapping")
    return [
        AttentionForm(names, arguments[1:-1], has_head_norms, rotary, window, softcap, get_function)
        for names in _PROJECTIONS
        if layers == {*names, "o_proj"}
        for rotary, window, softcap in itertools.product(
            ("halves", "neighbours", None), (None, "module", "config"), {False, has_softcap}
        )
    ]


class _RecordingCache:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace

    def update(self, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self.trace.record("cache", (args, kwargs))
        return self.trace.tap("cached key", key), self.trace.tap("cached value", value)


def replace_attention(
    pair: Pair, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[str] | None:
    """Replaces the module's code if it agrees, and returns the names of its projections.

    ``args`` and ``kwargs`` are those that its model gave the copy.
    """
    if not (forms := _forms(pair.copy)):
        return None
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    module, arguments = pair.copy, kwargs | _by_name(forms[0], args[1:])
    config, x = module.config, args[0] if args else arguments.pop("hidden_states")
    arguments = map_values(_far_into_a_sequence, arguments)
    cache = _CACHE if _CACHE in forms[0].arguments else _OLD_CACHE

    def record(
        _: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
    ) -> Any:
        trace = pair.twin.trace
        for name, each in [("key", key), ("value", value), ("options", (attention_mask, options))]:
            trace.record(name, each)
        return trace.tap("query", query.transpose(1, 2)), "weights"

    def both_ways(attend: Callable[[torch.Tensor, dict[str, Any]], Any]) -> Any:
        """The family's own function may hide differences that matter to flash attention."""
        trace, results = pair.twin.trace, []
        for function, given in (("eager", None), (_RECORDER, _RecordingCache(trace))):
            config._attn_implementation = function
            results.append(attend(trace.tap("input", x.detach()), arguments | {cache: given}))
        trace.record("results", tuple(results))
        return results[0][0] + results[1][0]

    ALL_ATTENTION_FUNCTIONS[_RECORDER] = record
    try:
        match = first_that_agrees(
            pair,
            lambda: both_ways(lambda x, given: module(x, **given)),
            forms,
            lambda form: both_ways(lambda x, given: _attend(module, form, x, None, given)),
        )
    finally:
        del ALL_ATTENTION_FUNCTIONS[_RECORDER]
        config._attn_implementation = "eager"
    if match is None or any(_may_be_a_limit(*each) for each in match[1].settings):
        return None
    WrittenOutAttention.replace(pair.real, *match)
    if isinstance(last := pair.real.o_proj, Sharded):
        last.sharding = dataclasses.replace(last.sharding, input_is_kept=True)
    for name in ("q_norm", "k_norm") if match[0].has_head_norms else ():
        _norms.replace_norm(pair.child(name), (1, *TOKENS))
    return list(match[0].projections)


def _far_into_a_sequence(value: Any) -> Any:
    """Some attentions scale their queries, but only from the ten-thousandth position on."""
    if not isinstance(value, torch.Tensor):
        return value
    return value + 10**7 if value.dtype == torch.int64 else value.detach()


def _may_be_a_limit(path: tuple[str, ...], value: object) -> bool:
    """Whether a number that had no effect on a few tokens might have one on more."""
    is_known = "head" in path[-1] or path[-1] in ("sliding_window", "layer_idx")
    return type(value) in (int, float) and value not in (0, 1) and not is_known
