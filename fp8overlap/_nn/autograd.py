"""The one ``autograd.Function`` of the layers and the MLP, and the operators around it.

A small layer's host time is as long as its GEMMs, so all that follows from the tensors' names
alone is worked out once, in ``_Roles``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch
from .._executor.plan import Tensors
from .._ops import prepared
from .._ops.operands import Names
from .._ops.operators import Operator
from .._torch import PLAIN_TYPES
from . import norms, weight_cache
from .calls import (
    ACCUMULATED,
    GATE_HISTORY,
    JOINED_GRADS,
    NOTHING,
    RETURNED,
    Backward,
    Forward,
    Linear,
)
from .mlp_calls import Mlp, MlpBackward, MlpForward
from .padding import drop_stale

AnyForward = Forward | MlpForward
AnyBackward = Backward | MlpBackward
#: What a forward pass may compute for its backward pass.
_SAVED_RESULTS = ("saved", "saved_down", "saved_hidden", norms.SAVED)


class _Roles:
    """The names of a forward pass's tensors, by what autograd does with them."""

    def __init__(self, names: tuple[Names, ...], *given: str) -> None:
        self.weights = [each.weight for each in names]
        #: Each weight, the result that holds its returned gradient, and its main gradient.
        self.weight_grads = [(each.weight, JOINED_GRADS[each], each.main_grad) for each in names]
        self.outs = list(dict.fromkeys(each.out for each in names))
        self.grads = list(dict.fromkeys(each.grad for each in names))
        self._biases = [each.bias if each.bias in given else "" for each in names]
        self.norm = [key for key in norms.PARAMETERS if key in given]
        #: Inputs whose gradient is the sum of the output's, or the norm's business.
        self.vectors = [*filter(None, self._biases), *self.norm]
        self.inputs = ["x", *self.weights, *self.vectors]
        self.bias_grads = [f"grad_{key}" for key in self._biases if key]
        scales = (each.scale for each in names if each.scale in given)
        self.saved = [*self.weights, *scales, *self.norm]
        self.fp8_weights = [each.weight for each in names if each.scale in given]
        #: The weights whose gradients need the input, and the other inputs that need any saving.
        self.first_weights = [key for key in self.weights if key != "down_weight"]
        is_mlp = self.first_weights != self.weights
        self.saving = self.inputs if is_mlp else ["x", *self.norm]
        self.main_grads = [each.main_grad if each.main_grad in given else "" for each in names]
        #: These are no saved tensors. The first two change between forward and backward by design,
        #: and a recomputation may have cached weights where the first pass had none.
        starts = ("amax_history", "main_grad", "cached")
        self.changing = [key for key in given if key.startswith(starts)]
        self.wants = functools.cache(self._wants)

    def _wants(self, *asked: bool) -> tuple[str, str, bool]:
        """What becomes of each weight's gradient and each bias's; whether the norm's is wanted."""
        by_name = dict(zip(self.inputs[1:], asked, strict=True))
        weights = "".join(
            (ACCUMULATED if main else RETURNED) if by_name[key] else NOTHING
            for key, main in zip(self.weights, self.main_grads, strict=True)
        )
        biases = "".join(RETURNED if by_name.get(key) else NOTHING for key in self._biases)
        return weights, biases, any(by_name[key] for key in self.norm)


_roles = functools.lru_cache(1024)(_Roles)


def dispatch_compiled(layer: Linear | Mlp, tensors: Tensors, peers: str) -> None:
    """The forward pass under torch.compile. The operator's derivative is ``differentiate``."""
    if isinstance(layer, Mlp):
        MLP_FORWARD.dispatch(MlpForward(layer, False, False), tensors, peers)
    else:
        FORWARD.dispatch(Forward(layer, False, False), tensors, peers)


def differentiate(
    layer: Linear | Mlp,
    tensors: Tensors,
    peers: str,
    identity: int,
    traced: AnyForward | None = None,
) -> None:
    """Runs the forward pass and records it.

    What backward needs follows from the tensors. ``traced`` only adds to that: an exported graph
    may be run with other gradients wanted than it was traced with.
    """
    if _torch.functorch_is_active():
        raise RuntimeError(
            f"{layer.name}: torch.func transforms (functorch) cannot go through the FP8 layers. "
            "Use torch.autograd.grad, or nn.Linear here."
        )
    if weight_cache.open_blocks and not traced:
        for each in layer.layers:
            weight_cache.add_cached(each, tensors)
    saves_scales, saves_input = traced[1:] if traced else (False, False)
    passes = _PASSES[type(layer)]
    # Forward-mode autograd ignores no_grad. It must reach the Function, which refuses it.
    if not (torch.is_grad_enabled() or _torch.in_forward_mode()):
        # A reentrant checkpoint's first pass must use the scales that its second will.
        # A traced graph may run elsewhere, so it decides when it runs.
        delays = "amax_history" in tensors or "amax_history_down" in tensors
        if delays and type(tensors["x"]) in PLAIN_TYPES:
            saves_scales = saves_scales or _torch.will_be_recomputed()
        call = passes.forward_call(layer, saves_scales, saves_input)
        _run(_run_forward, passes.forward, call, tensors, peers, identity)
        return
    roles = _roles(layer.weights, *tensors)
    for key in roles.fp8_weights:  # Frozen for good: a gradient would be cast to FP8 unscaled.
        tensors[key] = tensors[key].detach()
    for key in roles.first_weights:
        saves_input = saves_input or tensors[key].requires_grad
    saves_scales = (
        saves_scales or saves_input or any(tensors[k].requires_grad for k in roles.saving)
    )
    call = passes.forward_call(layer, saves_scales, saves_input)
    outs = _apply((call, tensors, peers, identity, roles, passes), *map(tensors.get, roles.inputs))
    tensors.update(zip(roles.outs, outs))  # noqa: B905


def _run(
    eager: Callable[[Any, Tensors, str, int], None],
    operator: Operator[Any],
    call: AnyForward | AnyBackward,
    tensors: Tensors,
    peers: str,
    identity: int,
) -> None:
    """Runs a pass below autograd: as ``operator`` if anything has to see it as one."""
    for tensor in tensors.values():
        if type(tensor) not in PLAIN_TYPES:
            break
    else:
        if not (_torch.is_observed() or tensor.is_meta):
            return eager(call, tensors, peers, identity)
    with _torch.below_autograd():
        return operator.dispatch(call, tensors, peers, identity)


def _run_forward(call: AnyForward, tensors: Tensors, peers: str, identity: int) -> None:
    """Only here are the tensors real, so that their addresses can be compared."""
    drop_stale(tensors)
    prepared.run(call, tensors, peers, identity)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, state: tuple[AnyForward, Tensors, str, int, _Roles, _Passes], *inputs: Any
    ) -> Any:
        """``inputs`` repeats x and the parameters, where autograd can see them."""
        call, tensors, peers, identity, roles, passes = state
        saved, changing, x = {key: tensors[key] for key in roles.saved}, {}, inputs[0]
        if roles.changing:
            changing = {key: tensors[key] for key in roles.changing}
            if type(x) not in PLAIN_TYPES:
                _torch.allow_changes_before_backward(changing.values())
            for key, weight in zip(roles.main_grads, inputs[1:], strict=False):
                if tensors.pop(key, None) is not None and hasattr(
                    weight, "grad_added_to_main_grad"
                ):
                    changing[f"owner of {key}"] = weight
        _run(_run_forward, passes.forward, call, tensors, peers, identity)
        for key in _SAVED_RESULTS:
            if key in tensors:
                saved[key] = tensors[key]
        if call.keeps_x:
            saved["x"] = x
        ctx.save_for_backward(*saved.values())
        ctx.state = call, peers, identity, roles, passes, x.shape, tuple(saved), changing
        return tuple(map(tensors.get, roles.outs))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        forward, peers, identity, roles, passes, x_shape, keys, changing = ctx.state
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{forward.name}: backward was called with create_graph=True, but the FP8 layers "
                "have no second derivative. Use nn.Linear where you need one."
            )
        wants_input, *asked = _torch.asked_for(ctx)
        if not (wants_input or any(asked)):
            return (None,) * (1 + len(roles.inputs))
        call = passes.backward_call(forward, x_shape, wants_input, *roles.wants(*asked))
        tensors = {}
        for key, grad in zip(roles.grads, grads):  # noqa: B905
            tensors[key] = grad.to_dense() if grad.is_sparse else grad
        tensors.update(zip(keys, ctx.saved_tensors))  # noqa: B905
        if changing:
            is_partial = [wants_input, *asked] != [*ctx.needs_input_grad[1:]]
            _add_changing(call, roles, changing, tensors, is_partial)
        _run(prepared.run, passes.backward, call, tensors, peers, identity)
        vectors = [*map(tensors.get, roles.bias_grads)]
        if roles.norm:
            rows = tensors.get(norms.GRADIENTS)
            vectors += [None] * len(roles.norm) if rows is None else rows.unbind()
        if call.wants_weights == RETURNED:
            return None, tensors.get("grad_x"), tensors["grad_weights"], *vectors
        weights = _weight_grads(call.wants_weights, roles, changing, tensors)
        return None, tensors.get("grad_x"), *weights, *vectors


def _add_changing(
    call: AnyBackward, roles: _Roles, changing: Tensors, tensors: Tensors, is_partial: bool
) -> None:
    for key, want in zip(roles.main_grads, call.wants_weights, strict=True):
        if want == ACCUMULATED:
            tensors[key] = changing[key]
    for part in call.parts:
        regions = part.layer.regions
        if regions.cache in changing:
            tensors[regions.cache] = changing[regions.cache]
        if regions.history in changing and regions.saved in tensors and part.multiplies:
            has_gate = part.layer.role == "up" and GATE_HISTORY in changing
            for key in (regions.history, GATE_HISTORY) if has_gate else (regions.history,):
                tensors[key] = history = changing[key]
                if is_partial:
                    # The rest of a split pass gets the same scales, and records nothing again.
                    changing[key] = history.clone()


def _weight_grads(wants: str, roles: _Roles, changing: Tensors, tensors: Tensors) -> list[Any]:
    """A layer's returned gradients are the rows of one result."""
    grads: list[Any] = []
    last, start, is_observed = None, 0, _torch.is_observed()
    for want, (weight, region, main_grad) in zip(wants, roles.weight_grads):  # noqa: B905
        if want == RETURNED:
            joined, (rows, cols) = tensors[region], tensors[weight].shape
            last, start = joined, start if joined is last else 0
            if is_observed or type(joined) is not torch.Tensor:
                grads.append(joined[start : start + rows])
            else:
                grads.append(_torch.alias(joined, (rows, cols), (cols, 1), start * cols))
            start += rows
        else:
            owner = changing.get(f"owner of {main_grad}") if want == ACCUMULATED else None
            grads.append(None if owner is None else _megatron_placeholder(owner))
    return grads


def _run_traced_backward(call: AnyBackward, tensors: Tensors, peers: str, identity: int) -> None:
    """The backward operator's body.

    A compiled graph computes all its gradients, whichever autograd asked for. That is harmless
    but for main gradients, which would then be added to in each half of a split backward pass.
    """
    if ACCUMULATED in call.wants_weights:
        leaves = [each for each in _torch.leaves_of_partial_pass() if hasattr(each[0], "main_grad")]
        wants = "".join(
            want
            if want != ACCUMULATED or _is_wanted(call, tensors[names.weight], leaves)
            else NOTHING
            for names, want in zip(call.layer.weights, call.wants_weights, strict=True)
        )
        call = call._replace(wants_weights=wants)
    if call.is_needed:
        prepared.run(call, tensors, peers, identity)


def _is_wanted(
    call: AnyBackward, weight: torch.Tensor, leaves: list[tuple[torch.Tensor, bool]]
) -> bool:
    """A weight that a saved-tensor hook has copied could be any of the leaves."""
    own = {wanted for leaf, wanted in leaves if leaf.data_ptr() == weight.data_ptr()}
    answers = own or {wanted for _, wanted in leaves}
    if len(answers) > 1:
        raise RuntimeError(
            f"{call.name}: this pass asks for only some of a compiled graph's main gradients, and "
            "a saved-tensor hook has copied the weights, so they cannot be told apart. Ask for "
            "all of them at once, or have the hook leave parameters alone."
        )
    return all(answers)


def _megatron_placeholder(weight: Any) -> torch.Tensor:
    """Megatron's gradient hook needs a gradient to fire, and is told not to read it."""
    weight.grad_added_to_main_grad = True
    shared = getattr(weight, "zero_out_wgrad", False)  # Tied weights: it is read after all.
    return torch.zeros_like(weight) if shared else torch.empty_like(weight)


class _Passes(NamedTuple):
    #: The calls' types, and their operators.
    forward_call: Any
    backward_call: Any
    forward: Operator[Any]
    backward: Operator[Any]


def _register(name: str, forward: type[Any], backward: type[Any]) -> _Passes:
    """Forward only reads the amax history, and only hands the main gradients on to backward.

    So a recomputation under activation checkpointing sees what the first pass saw.
    """

    def derivative(call: AnyForward, tensors: Tensors, peers: str, identity: int) -> None:
        differentiate(call.layer, tensors, peers, identity, call)

    writes = ("amax_history", "main_grad")
    return _Passes(
        forward,
        backward,
        Operator(f"{name}_forward", forward, autograd=derivative, body=_run_forward),
        Operator(f"{name}_backward", backward, writes=writes, body=_run_traced_backward),
    )


_apply = _torch.direct_apply(_Linear)
_PASSES = {
    Linear: _register("linear", Forward, Backward),
    Mlp: _register("mlp", MlpForward, MlpBackward),
}
*_, FORWARD, BACKWARD = _PASSES[Linear]
*_, MLP_FORWARD, MLP_BACKWARD = _PASSES[Mlp]
