"""The layers' one ``autograd.Function``, and the two operators around it.

A small layer's host time is as long as its GEMMs, so all that follows from the tensors' names
alone is worked out once, in ``_Roles``.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import _torch
from .._executor.plan import Tensors
from .._ops import prepared
from .._ops.operands import NAMES
from .._ops.operators import Operator
from .._torch import PLAIN_TYPES
from .calls import ACCUMULATED, NOTHING, RETURNED, Backward, Forward, Linear
from .padding import PADDED_WEIGHT, is_corner


class _Roles:
    """The names of a forward pass's tensors, by what autograd does with them."""

    def __init__(self, num_weights: int, *given: str) -> None:
        names = NAMES[num_weights]
        self.weights = [each.weight for each in names]
        self.outs, self.grads = [each.out for each in names], [each.grad for each in names]
        #: The outputs' gradients from which those of the biases follow.
        self.biased = [each.grad for each in names if each.bias in given]
        self.inputs = ["x", *self.weights, *(each.bias for each in names if each.bias in given)]
        self.saved = [*self.weights, *(each.scale for each in names if each.scale in given)]
        self.main_grads = [each.main_grad if each.main_grad in given else "" for each in names]
        #: These change between forward and backward by design, which saved tensors must not.
        self.changing = [key for key in ("amax_history", *self.main_grads) if key in given]
        self.wants = functools.cache(self._wants)

    def _wants(self, *asked: bool) -> str:
        """What becomes of each weight's gradient."""
        pairs = zip(asked, self.main_grads, strict=False)
        return "".join((ACCUMULATED if main else RETURNED) if w else NOTHING for w, main in pairs)


_roles = functools.lru_cache(1024)(_Roles)


def differentiate(
    layer: Linear, tensors: Tensors, peers: str, identity: int, traced: Forward | None = None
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
    saves_scales, saves_input = traced[1:] if traced else (False, False)
    # Forward-mode autograd ignores no_grad. It must reach the Function, which refuses it.
    if not (torch.is_grad_enabled() or _torch.in_forward_mode()):
        # A reentrant checkpoint's first pass must use the scales that its second will.
        # A traced graph may run elsewhere, so it decides when it runs.
        if "amax_history" in tensors and type(tensors["x"]) in PLAIN_TYPES:
            saves_scales = saves_scales or _torch.will_be_recomputed()
        _run(FORWARD, Forward(layer, saves_scales, saves_input), tensors, peers, identity)
        return
    roles = _roles(layer.num_weights, *tensors)
    for key in roles.weights:
        if layer.weight_scaling:  # Frozen for good: its gradient would be cast to FP8 unscaled.
            tensors[key] = tensors[key].detach()
        saves_input = saves_input or tensors[key].requires_grad
    call = Forward(layer, saves_scales or saves_input or tensors["x"].requires_grad, saves_input)
    outs = _apply((call, tensors, peers, identity, roles), *map(tensors.get, roles.inputs))
    tensors.update(zip(roles.outs, outs))  # noqa: B905


def _run(
    operator: Operator[Any], call: Forward | Backward, tensors: Tensors, peers: str, identity: int
) -> None:
    """Runs a pass below autograd."""
    for tensor in tensors.values():
        if type(tensor) not in PLAIN_TYPES:
            break
    else:
        if not (_torch.is_observed() or tensor.is_meta):
            return _run_prepared(call, tensors, peers, identity)
    with _torch.below_autograd():
        return operator.dispatch(call, tensors, peers, identity)


def _run_prepared(call: Forward | Backward, tensors: Tensors, peers: str, identity: int) -> None:
    """Only here are the tensors real, so that their addresses can be compared."""
    if PADDED_WEIGHT in tensors and not is_corner(tensors["weight"], tensors[PADDED_WEIGHT]):
        del tensors[PADDED_WEIGHT]
    prepared.run(call, tensors, peers, identity)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Forward, Tensors, str, int, _Roles], *inputs: Any) -> Any:
        """``inputs`` repeats x, the weights and the biases, where autograd can see them."""
        call, tensors, peers, identity, roles = state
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
        _run(FORWARD, call, tensors, peers, identity)
        if "saved" in tensors:
            saved["saved"] = tensors["saved"]
        elif call.saves_input:
            saved["x"] = x  # With 16-bit operands nothing is quantised.
        ctx.save_for_backward(*saved.values())
        ctx.state = call, peers, identity, roles, x.shape, tuple(saved), changing
        return tuple(map(tensors.get, roles.outs))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        forward, peers, identity, roles, x_shape, keys, changing = ctx.state
        layer = forward.layer
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{layer.name}: backward was called with create_graph=True, but the FP8 layers "
                "have no second derivative. Use nn.Linear where you need one."
            )
        wants_input, *asked = _torch.asked_for(ctx)
        wants, tensors = roles.wants(*asked), {}
        for key, grad in zip(roles.grads, grads):  # noqa: B905
            tensors[key] = grad.to_dense() if grad.is_sparse else grad
        bias_grads = []
        if roles.biased:
            pairs = zip(roles.biased, asked[len(grads) :], strict=True)
            bias_grads = [_sum_rows(tensors[key]) if wanted else None for key, wanted in pairs]
            # A row layer's ranks have different tokens, so they add up the bias's gradient.
            if bias_grads[0] is not None and layer.kind == "row" and layer.shards_tokens:
                tensors["bias_share"] = bias_grads[0]
        if not (wants_input or wants.strip(NOTHING) or "bias_share" in tensors):
            return None, None, *[None] * len(wants), *bias_grads
        tensors.update(zip(keys, ctx.saved_tensors))  # noqa: B905
        if changing:
            is_partial = [wants_input, *asked] != [*ctx.needs_input_grad[1:]]
            _add_changing(roles, wants, changing, tensors, is_partial)
        call = Backward(forward, x_shape, wants_input, wants)
        _run(BACKWARD, call, tensors, peers, identity)
        if "grad_bias" in tensors:
            bias_grads = [tensors["grad_bias"]]
        if wants == RETURNED:
            return None, tensors.get("grad_x"), tensors["grad_weights"], *bias_grads
        return (
            None,
            tensors.get("grad_x"),
            *_weight_grads(call, roles, changing, tensors),
            *bias_grads,
        )


def _add_changing(
    roles: _Roles, wants: str, changing: Tensors, tensors: Tensors, is_partial: bool
) -> None:
    for key, want in zip(roles.main_grads, wants, strict=True):
        if want == ACCUMULATED:
            tensors[key] = changing[key]
    if "amax_history" in changing and "saved" in tensors:
        tensors["amax_history"] = history = changing["amax_history"]
        if is_partial:
            # The rest of a split backward pass gets the same scales, and records nothing again.
            changing["amax_history"] = history.clone()


def _weight_grads(call: Backward, roles: _Roles, changing: Tensors, tensors: Tensors) -> list[Any]:
    wants, joined = call.wants_weights, tensors.get("grad_weights")
    grads: list[Any] = [None] * len(wants)
    if joined is not None:
        grads = [*joined.split_with_sizes(call.returned_rows(tensors))]
    for index, want in enumerate(wants):
        if want != RETURNED:
            owner = changing.get(f"owner of {roles.main_grads[index]}")
            grads[index] = (
                None if owner is None or want == NOTHING else _megatron_placeholder(owner)
            )
    return grads


def _run_traced_backward(call: Backward, tensors: Tensors, peers: str, identity: int) -> None:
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
    if call.wants_input or call.wants_weights.strip(NOTHING) or "bias_share" in tensors:
        prepared.run(call, tensors, peers, identity)


def _is_wanted(
    call: Backward, weight: torch.Tensor, leaves: list[tuple[torch.Tensor, bool]]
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


def _sum_rows(grad: torch.Tensor) -> torch.Tensor:
    return grad.unsqueeze(0).sum(tuple(range(grad.dim())), dtype=torch.float32)


def _megatron_placeholder(weight: Any) -> torch.Tensor:
    """Megatron's gradient hook needs a gradient to fire, and is told not to read it."""
    weight.grad_added_to_main_grad = True
    shared = getattr(weight, "zero_out_wgrad", False)  # Tied weights: it is read after all.
    return torch.zeros_like(weight) if shared else torch.empty_like(weight)


_apply = _torch.direct_apply(_Linear)
# Forward only reads the amax history, and only hands the main gradients on to backward. So a
# recomputation under activation checkpointing sees what the first pass saw.
FORWARD: Operator[Forward] = Operator(
    "linear_forward",
    Forward,
    autograd=lambda call, tensors, peers, identity: differentiate(
        call.layer, tensors, peers, identity, call
    ),
    body=_run_prepared,
)
BACKWARD = Operator(
    "linear_backward", Backward, writes=("amax_history", "main_grad"), body=_run_traced_backward
)
