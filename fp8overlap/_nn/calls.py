"""A layer's forward and backward pass as calls: their checks, results and schedules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import FP8_DTYPES, TYPES, WIDE_DTYPES
from .._ops.arguments import Arguments, Result, check_devices
from .._ops.operands import NAMES, Names
from .._ops.operators import Sizes
from .._ops.overlap import describe_options
from .._ops.tokens import Tokens
from .._schedule import linear, linear_backward
from .._schedule.builder import Builder
from .._schedule.linear_backward import Gradients, WeightGrad
from .._schedule.memory import Operand, Type, View
from .._schedule.steps import Product, Schedule
from .._schedule.topology import Options, Topology
from .padding import PADDED_WEIGHT
from .recipe import decode

#: What becomes of a weight's gradient.
NOTHING, RETURNED, ACCUMULATED = "-", "r", "a"


class Linear(NamedTuple):
    """What both passes know about a layer."""

    name: str
    #: "column" or "row".
    kind: str
    sequence_parallel: bool
    tokens: Tokens
    recipe: str
    #: The scaling of weights that are FP8 already; otherwise empty.
    weight_scaling: str
    method: str
    out_dtype: torch.dtype
    num_weights: int
    #: Whether the module is in training mode, and its weight is not frozen.
    training: bool

    @property
    def weights(self) -> tuple[Names, ...]:
        return NAMES[self.num_weights]

    @property
    def scaling(self) -> str | None:
        """The input's scaling: the recipe's, unless FP8 weights need another."""
        scaling = self.recipe.partition("/")[0]
        if self.weight_scaling in ("128x128", "1x128"):
            return "block"
        if self.weight_scaling and scaling != "tensor":
            # By token, so that no token's result depends on the others.
            return self.weight_scaling if scaling == "delayed" else "row"
        return {"delayed": "tensor", "None": None}.get(scaling, scaling)

    @property
    def shards_tokens(self) -> bool:
        return self.sequence_parallel and self.tokens.world > 1

    def out_shape(self, x_shape: Sequence[int]) -> Sizes:
        """The outputs' shape without the features. It checks the token counts."""
        if self.shards_tokens and self.kind == "column":
            return self.tokens.gathered(self.name, x_shape)[:-1]
        if self.shards_tokens:
            return self.tokens.scattered(self.name, x_shape)[:-1]
        if self.tokens.counts is not None:
            self.tokens.scattered(self.name, x_shape)  # Every rank has all tokens.
        return tuple(x_shape[:-1])

    def options(self, backward: bool) -> Options:
        recipe = decode(self.recipe)
        fast = not backward if recipe.fast_accum is None else recipe.fast_accum
        return Options(self.method, fast, recipe.wire_dtype is not None)

    def describe(self, tensors: Tensors, x_shape: Sequence[int], backward: bool) -> str:
        def short(dtype: torch.dtype | None) -> str:
            return str(dtype).removeprefix("torch.")

        weights = ", ".join(
            f"weight {list(weight.shape)}"
            + f" {short(weight.dtype)} {self.weight_scaling}" * bool(self.weight_scaling)
            for weight in (tensors[names.weight] for names in self.weights)
        )
        x, recipe = f"{list(x_shape)}, sequence_parallel=False", decode(self.recipe)
        if self.sequence_parallel:
            x = f"{self.tokens.describe(x_shape)}, sequence_dim={self.tokens.dim % len(x_shape)}"
        return (
            f"x {x}, {weights}, out {short(self.out_dtype)}, scaling={self.scaling}, "
            f"grad_dtype={short(recipe.grad_dtype)}, margin={recipe.margin}, "
            f"{describe_options(self.options(backward))}"
        )


class Forward(NamedTuple):
    layer: Linear
    #: Whether a backward pass may follow, and whether that may want a weight's gradient.
    saves_scales: bool
    saves_input: bool

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def communicates(self) -> bool:
        layer = self.layer
        return layer.tokens.world > 1 and (layer.kind == "row" or layer.sequence_parallel)

    def _saved_shapes(self, x_shape: Sequence[int]) -> tuple[tuple[int, int] | None, int]:
        """The shape of the FP8 input that backward needs, if any; and the number of scales."""
        layer = self.layer
        if layer.weight_scaling or not (layer.scaling and self.saves_scales):
            return None, 0
        if not self.saves_input:
            return None, linear.num_stats(layer.scaling)
        gathers = layer.shards_tokens and layer.kind == "column"
        return linear.saved_shapes(layer.scaling, gathers, math.prod(x_shape[:-1]), x_shape[-1])

    def saved_bytes(self, x_shape: Sequence[int]) -> int:
        """The length of the one tensor that is saved: that input, then the scales."""
        shape, num_scales = self._saved_shapes(x_shape)
        return (shape[0] * shape[1] if shape else 0) + 4 * num_scales

    def planner(
        self, arguments: Arguments, x_shape: Sequence[int], backward: bool
    ) -> tuple[Builder, linear.Layer]:
        layer, saved_input, saved_scales = self.layer, None, None
        if "saved" in arguments:
            # Saved-tensor hooks may bring it back with other strides, type or alignment.
            saved = arguments.matrix("saved", torch.uint8, dense=True)
            shape, num_scales = self._saved_shapes(x_shape)
            saved_input = shape and View.dense("saved", *shape, Type.E4M3)
            saved_scales = View.dense(
                "saved", 1, num_scales, Type.FP32, saved.cols - 4 * num_scales
            )
        recipe, alone = decode(layer.recipe), layer.tokens.world == 1
        assert recipe.grad_dtype is not None
        whole = (*layer.out_shape(x_shape), 0) if layer.kind == "column" else x_shape
        # A pass that no backward pass follows would never refresh the history, so it measures.
        delays = "amax_history" in arguments and self.saves_scales
        builder = arguments.builder(1 if alone else 2, one_collective=not backward)
        return builder, linear.Layer(
            kind="local" if alone else layer.kind,
            shards=layer.tokens.shards(whole) if layer.shards_tokens else None,
            scaling=layer.scaling,
            grad_type=TYPES[recipe.grad_dtype],
            out_type=TYPES[layer.out_dtype],
            margin=recipe.margin,
            options=layer.options(backward),
            history=arguments.output("amax_history") if delays else None,
            measures=not layer.training,
            saved_input=saved_input,
            saved_scales=saved_scales,
        )

    def results(self, tensors: Tensors) -> dict[str, Result]:
        layer, x = self.layer, tensors["x"]
        _check(layer, tensors)
        leading, dtype = layer.out_shape(x.shape), layer.out_dtype
        results = {
            n.out: Result((*leading, tensors[n.weight].shape[0]), dtype) for n in layer.weights
        }
        shape, num_scales = self._saved_shapes(x.shape)
        if shape or num_scales:
            results["saved"] = Result((self.saved_bytes(x.shape),), torch.uint8)
        return results

    def plan(self, arguments: Arguments) -> Schedule:
        _check_place(self, arguments.topology)
        builder, layer = self.planner(arguments, arguments.tensors["x"].shape, backward=False)
        x = arguments.matrix("x")
        if "input_scale" in arguments:
            layer = layer._replace(input_scales=arguments.scales("input_scale", "tensor", x))
        products = [
            Product(
                self._weight(arguments, names),
                arguments.matrix(names.bias) if names.bias in arguments else None,
                arguments.output(names.out),
            )
            for names in self.layer.weights
        ]
        linear.forward(builder, layer, x, products)
        return builder.finish([product.out for product in products])

    def _weight(self, arguments: Arguments, names: Names) -> Operand:
        weight = arguments.operand(names.weight, self.layer.weight_scaling)
        if PADDED_WEIGHT in arguments:
            return weight._replace(data=arguments.matrix(PADDED_WEIGHT))
        return weight

    def describe(self, tensors: Tensors) -> str:
        biases = ", ".join(str(names.bias in tensors) for names in self.layer.weights)
        return f"{self.layer.describe(tensors, tensors['x'].shape, False)}, bias={biases}"


class Backward(NamedTuple):
    forward: Forward
    x_shape: Sizes
    wants_input: bool
    #: For each weight NOTHING, RETURNED or ACCUMULATED. Those returned are rows of one result.
    wants_weights: str

    @property
    def layer(self) -> Linear:
        return self.forward.layer

    @property
    def name(self) -> str:
        return f"{self.layer.name} backward"

    @property
    def communicates(self) -> bool:
        layer, sums_input = self.layer, self.layer.kind == "column" and self.wants_input
        return layer.tokens.world > 1 and (sums_input or layer.sequence_parallel)

    def returned_rows(self, tensors: Tensors) -> list[int]:
        pairs = zip(self.layer.weights, self.wants_weights, strict=True)
        return [tensors[n.weight].shape[0] if want == RETURNED else 0 for n, want in pairs]

    def results(self, tensors: Tensors) -> dict[str, Result]:
        layer, first = self.layer, tensors[self.layer.weights[0].weight]
        _check_backward(self, tensors)
        results = {}
        if self.wants_input:
            results["grad_x"] = Result(tuple(self.x_shape), layer.out_dtype)
        if RETURNED in self.wants_weights:
            shape = (sum(self.returned_rows(tensors)), self.x_shape[-1])
            dtype = first.dtype if first.dtype in WIDE_DTYPES else torch.float32
            results["grad_weights"] = Result(shape, dtype)
        if "bias_share" in tensors:
            results["grad_bias"] = Result((first.shape[0],), torch.float32)
        return results

    def plan(self, arguments: Arguments) -> Schedule:
        _check_place(self, arguments.topology)
        builder, layer = self.forward.planner(arguments, self.x_shape, backward=True)
        weights, rows = self.layer.weights, self.returned_rows(arguments.tensors)

        def wgrad(index: int, want: str) -> WeightGrad | None:
            if want == RETURNED:
                joined = arguments.output("grad_weights")
                return WeightGrad(joined.take_rows(sum(rows[:index]), rows[index]), False)
            main_grad = weights[index].main_grad
            return WeightGrad(arguments.output(main_grad), True) if want == ACCUMULATED else None

        gradients = Gradients(
            outputs=tuple(arguments.matrix(names.grad) for names in weights),
            weights=tuple(arguments.operand(n.weight, self.layer.weight_scaling) for n in weights),
            x=arguments.matrix("x") if "x" in arguments else None,
            dgrad=arguments.output("grad_x") if self.wants_input else None,
            wgrads=tuple(wgrad(*each) for each in enumerate(self.wants_weights)),
            bias_share=arguments.matrix("bias_share") if "bias_share" in arguments else None,
            bias_grad=arguments.output("grad_bias") if "grad_bias" in arguments else None,
        )
        linear_backward.backward(builder, layer, gradients)
        outputs = [gradients.dgrad, gradients.bias_grad, *(g and g.out for g in gradients.wgrads)]
        return builder.finish([each for each in outputs if each])

    def describe(self, tensors: Tensors) -> str:
        wants = {
            "x": self.wants_input,
            "weight": bool(self.wants_weights.strip(NOTHING)),
            "bias": "bias_share" in tensors,
        }
        wanted = " and ".join(name for name, is_wanted in wants.items() if is_wanted)
        return f"{self.layer.describe(tensors, self.x_shape, True)}, gradients of {wanted}"


def _check_place(call: Forward | Backward, here: Topology) -> None:
    """torch gives a destroyed group's name to a new one."""
    built = call.layer.tokens
    if call.communicates and (here.rank, here.world) != (built.rank, built.world):
        raise RuntimeError(
            f"{call.name}: the layer was built as rank {built.rank} of {built.world}, but its "
            f"group has been replaced, and this is rank {here.rank} of {here.world}. Build it "
            "again, and load a checkpoint of fp8overlap.sharded_state_dict(model)."
        )


def _check(layer: Linear, tensors: Tensors) -> None:
    name, x, history = layer.name, tensors["x"], tensors.get("amax_history")
    if x.dtype not in WIDE_DTYPES:
        raise TypeError(f"{name}: x is {x.dtype}; cast it to bfloat16, float16 or float32.")
    allowed = FP8_DTYPES if layer.weight_scaling else WIDE_DTYPES
    for names in layer.weights:
        weight, bias = tensors[names.weight], tensors.get(names.bias)
        if weight.dtype not in allowed or weight.dtype != tensors[layer.weights[0].weight].dtype:
            raise TypeError(
                f"{name}: weight is {weight.dtype}; all weights must have one type of bfloat16, "
                "float16 or float32. Wrap FP8 weights with their scales in a QuantizedTensor."
            )
        if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
            hint = "; a row layer takes this rank's features only" * (layer.kind == "row")
            raise ValueError(
                f"{name}: x has shape {list(x.shape)} and weight {list(weight.shape)}; "
                f"they must be [..., K] and [N, K]{hint}."
            )
        if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_floating_point()):
            raise ValueError(
                f"{name}: bias is {bias.dtype} of shape {list(bias.shape)}; it must hold "
                f"[{len(weight)}] floating-point values, one for each row of weight."
            )
    check_devices(name, {key: each for key, each in tensors.items() if "main_grad" not in key})
    if history is not None and (history.dtype != torch.float32 or not history.is_contiguous()):
        raise TypeError(
            f"{name}: amax_history is {history.dtype}; it must stay a dense float32 tensor. "
            "Leave it out of any cast of the model's buffers."
        )
    if history is not None and (history.shape[:-1] != (3,) or not history.shape[-1]):
        raise ValueError(
            f"{name}: amax_history has shape {list(history.shape)}; it must be [3, steps]. "
            "Set its length with Recipe(amax_history=steps)."
        )


def _check_backward(call: Backward, tensors: Tensors) -> None:
    """What was saved may have been through hooks, and what was not may have been replaced."""
    layer, k = call.layer, call.x_shape[-1]
    device, leading = tensors[layer.weights[0].grad].device, layer.out_shape(call.x_shape)
    shapes = {"x": tuple(call.x_shape), "saved": (call.forward.saved_bytes(call.x_shape),)}
    for names in layer.weights:
        shapes[names.weight] = shape = (tensors[names.grad].shape[-1], k)
        shapes[names.grad] = (*leading, shape[0])
        main = tensors.get(names.main_grad)
        fits = main is None or (main.shape == shape and main.device == device)
        if main is not None and not (fits and main.dtype in WIDE_DTYPES):
            raise ValueError(
                f"{layer.name}: weight.main_grad is {main.dtype} of shape {list(main.shape)} on "
                f"{main.device}; make it float32 of shape {list(shape)} on {device}."
            )
    for key, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(
                f"{layer.name}: a tensor saved for backward is on {tensor.device} and the "
                f"gradient on {device}. Have the saved-tensor hook move it back."
            )
        if key in shapes and tensor.shape != shapes[key]:
            raise ValueError(
                f"{layer.name}: {key} has shape {list(tensor.shape)} in backward; forward left it "
                f"as {list(shapes[key])}. A saved-tensor hook must give back what it was given."
            )
