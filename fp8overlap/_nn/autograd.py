"""The layers' one ``autograd.Function``, and the two operators around it."""

from __future__ import annotations

from typing import Any

import torch

from .. import _torch
from .._executor.plan import Tensors
from .._ops.operators import Operator, run_directly
from .calls import ACCUMULATED, NOTHING, RETURNED, Backward, Forward, Linear

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def differentiate(call: Forward, tensors: Tensors, peers: str) -> None:
    """Runs the forward pass and records it. This is the forward operator's autograd kernel.

    What backward will need follows from the tensors, not from ``call``: an exported graph may be
    run with other gradients wanted than it was traced with.
    """
    layer, x, records = call.layer, tensors["x"], torch.is_grad_enabled()
    weights = [tensors[names.weight] for names in layer.weights]
    trains = True in [weight.requires_grad for weight in weights]
    if _torch.functorch_is_active():
        raise RuntimeError(
            f"{layer.name}: torch.func transforms (functorch) cannot go through the FP8 layers. "
            "Use torch.autograd.grad, or nn.Linear here."
        )
    # Forward-mode autograd ignores no_grad. It must reach the Function, which refuses it.
    if not (records or _torch.in_forward_mode()):
        # A reentrant checkpoint's first pass must use the scales that its second will.
        if trains and "amax_history" in tensors and _torch.in_function_forward():
            call = Forward(layer, True, call.saves_input)
        _run(FORWARD, call, tensors, peers)
        return
    follows = call.saves_scales or trains or x.requires_grad
    call = Forward(layer, follows, call.saves_input or trains)
    biases = [tensors[names.bias] for names in layer.weights if names.bias in tensors]
    outs = _apply((call, tensors, peers), x, *weights, *biases)
    for names, out in zip(layer.weights, outs, strict=True):
        tensors[names.out] = out


def _run(operator: Operator[Any], call: Forward | Backward, tensors: Tensors, peers: str) -> None:
    """Runs a pass below autograd."""
    plain = PLAIN_TYPES.issuperset(map(type, tensors.values()))
    if plain and not (_torch.is_observed() or next(iter(tensors.values())).is_meta):
        run_directly(call, tensors, peers)
        return
    with _torch.below_autograd():
        operator.dispatch(call, tensors, peers)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Forward, Tensors, str], *inputs: torch.Tensor) -> Any:
        """``inputs`` repeats x, the weights and the biases, where autograd can see them."""
        call, tensors, peers = state
        layer, given = call.layer, tensors.copy()
        # These change between forward and backward by design, which saved tensors must not.
        changing = {
            n.main_grad: tensors.pop(n.main_grad) for n in layer.weights if n.main_grad in given
        }
        if "amax_history" in given:
            changing["amax_history"] = given["amax_history"]
        _run(FORWARD, call, tensors, peers)
        saved = {names.weight: given[names.weight] for names in layer.weights}
        for names in layer.weights if layer.weight_scaling else ():
            saved[names.scale] = given[names.scale]
        for key in ("saved", "saved_scale"):
            if key in tensors:
                saved[key] = tensors[key]
        if call.saves_input and "saved" not in tensors:
            saved["x"] = inputs[0]
        ctx.save_for_backward(*saved.values())
        ctx.set_materialize_grads(False)
        if changing and type(inputs[0]) not in PLAIN_TYPES:
            _torch.allow_changes_before_backward(changing.values())
        biased = [names.bias in given for names in layer.weights]
        ctx.state = layer, peers, tuple(inputs[0].shape), tuple(saved), changing, biased
        # Megatron's parameters, which must be told that their gradient is in main_grad.
        ctx.tell = changing and [
            w if hasattr(w, "grad_added_to_main_grad") else None for w in inputs[1:]
        ]
        return tuple([tensors[names.out] for names in layer.weights])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        layer: Linear
        layer, peers, x_shape, keys, changing, biased = ctx.state
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{layer.name}: backward was called with create_graph=True, but the FP8 layers "
                "have no second derivative. Use nn.Linear where you need one."
            )
        saved = dict(zip(keys, ctx.saved_tensors, strict=True))
        wants_input, *asked = _torch.asked_for(ctx)
        tensors, wants = {}, ""
        bias_grads: list[torch.Tensor | None] = []
        for names, grad, wanted, has_bias in zip(layer.weights, grads, asked, biased, strict=False):
            if grad is None:  # The loss does not use this output.
                shape = (*layer.out_shape(x_shape), saved[names.weight].shape[0])
                grad = saved[names.weight].new_zeros(shape, dtype=layer.out_dtype)
            tensors[names.grad] = grad = grad.to_dense() if grad.is_sparse else grad
            accumulates = wanted and names.main_grad in changing
            wants += ACCUMULATED if accumulates else RETURNED if wanted else NOTHING
            if accumulates:
                tensors[names.main_grad] = changing[names.main_grad]
            if has_bias:
                bias_grads.append(_sum_rows(grad) if asked[len(grads) + len(bias_grads)] else None)
        # A row layer's ranks have different tokens, so they add up the bias's gradient.
        if bias_grads and bias_grads[0] is not None and layer.kind == "row" and layer.shards_tokens:
            tensors["bias_share"] = bias_grads[0]
        call = Backward(layer, x_shape, wants_input, wants)
        if wants_input or wants.strip(NOTHING) or "bias_share" in tensors:
            tensors |= saved
            if "amax_history" in changing and "saved_scale" in saved:
                tensors["amax_history"] = changing["amax_history"]
            _run(BACKWARD, call, tensors, peers)
        if "grad_bias" in tensors:
            bias_grads = [tensors["grad_bias"]]
        return None, tensors.get("grad_x"), *_weight_grads(ctx, call, tensors), *bias_grads


def _weight_grads(ctx: Any, call: Backward, tensors: Tensors) -> list[torch.Tensor | None]:
    wants, joined = call.wants_weights, tensors.get("grad_weights")
    grads: list[torch.Tensor | None] = [joined] * len(wants)
    if joined is not None and len(wants) > 1:
        grads = [*joined.split_with_sizes(call.returned_rows(tensors))]
    for index, want in enumerate(wants):
        if want != RETURNED:
            tells = want == ACCUMULATED and ctx.tell[index] is not None
            grads[index] = _megatron_placeholder(ctx.tell[index]) if tells else None
    return grads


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
FORWARD = Operator("linear_forward", Forward, autograd=differentiate)
BACKWARD = Operator("linear_backward", Backward, writes=("amax_history", "main_grad"))
