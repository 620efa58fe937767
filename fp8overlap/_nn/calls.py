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
from .._ops.prepared import Call, communicates
from .._ops.tokens import Tokens
from .._schedule import linear, linear_backward, mlp
from .._schedule.builder import Builder
from .._schedule.linear_backward import Gradients, WeightGrad
from .._schedule.memory import Operand, Type, View
from .._schedule.steps import Product, Schedule
from .._schedule.topology import Options
from .._schedule.weights import Cache
from . import norms
from .norms import Norm
from .padding import PADDED
from .recipe import decode

#: What becomes of a weight's gradient.
NOTHING, RETURNED, ACCUMULATED = "-", "r", "a"


class Regions(NamedTuple):
    """What a layer's tensors are called, so that an MLP's two layers can share a call."""

    weights: tuple[Names, ...]
    history: str = "amax_history"
    saved: str = "saved"
    #: The returned weight gradients, as rows of one matrix.
    grad_weights: str = "grad_weights"
    #: The FP8 weights of ``cache_weights``.
    cache: str = "cached"


def _projection(name: str) -> Names:
    weight = f"{name}_weight"
    return Names(weight, f"{weight}_scale", f"{name}_bias", "out", "grad", f"main_grad_{name}")


GATE_HISTORY = "amax_history_gate"
#: By a layer's role, and then by its number of weights.
_REGIONS = {
    "": dict(enumerate(map(Regions, NAMES))),
    "up": {
        1: Regions((_projection("up"),)),
        2: Regions((_projection("gate"), _projection("up"))),
    },
    "down": {
        1: Regions(
            (_projection("down"),), "amax_history_down", "saved_down", "grad_down", "cached_down"
        )
    },
}
_REGIONS["gate_up"] = _REGIONS["up"]
#: By a weight's names: the result that holds its returned gradient.
JOINED_GRADS = {
    names: regions.grad_weights
    for by_count in _REGIONS.values()
    for regions in by_count.values()
    for names in regions.weights
}


def input_scale_of(names: Names) -> str:
    """What the static scale of a weight's input is called."""
    return names.weight.replace("weight", "input_scale")


def regions_of(role: str, num_weights: int) -> Regions:
    return _REGIONS[role][num_weights]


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
    norm: Norm
    #: In an MLP "up", "down", or "gate_up" for one weight that holds both. Otherwise empty.
    role: str

    @property
    def layers(self) -> tuple[Linear, ...]:
        return (self,)

    @property
    def regions(self) -> Regions:
        return _REGIONS[self.role][self.num_weights]

    @property
    def weights(self) -> tuple[Names, ...]:
        return _REGIONS[self.role][self.num_weights].weights

    def input_scales(self, arguments: Arguments) -> tuple[View, ...]:
        keys = (input_scale_of(names) for names in self.weights)
        x = View.dense("x", 1, 1, Type.E4M3)
        return tuple(arguments.scales(key, "tensor", x).grid for key in keys if key in arguments)

    def operands(self, arguments: Arguments) -> list[Operand]:
        """The weights. One that holds a gate and an up projection counts as two."""
        weights = []
        for names in self.weights:
            weight = arguments.operand(names.weight, self.weight_scaling)
            if (padded := PADDED.get(names.weight, "")) in arguments:
                weight = weight._replace(data=arguments.matrix(padded))
            weights.append(weight)
        if self.role != "gate_up":
            return weights
        rows = weights[0].data.rows // 2
        return [weights[0].take_rows(0, rows), weights[0].take_rows(rows, rows)]

    def rows(self, tensors: Tensors) -> list[int]:
        """Those of ``operands``."""
        rows = [tensors[names.weight].shape[0] for names in self.weights]
        return [rows[0] // 2] * 2 if self.role == "gate_up" else rows

    def returned_rows(self, tensors: Tensors, wants: str) -> list[int]:
        """How many rows each weight has in the returned weight gradients."""
        pairs = zip(self.weights, wants, strict=True)
        return [tensors[n.weight].shape[0] if want == RETURNED else 0 for n, want in pairs]

    def vectors(self, given: Sequence[View | None]) -> list[View | None]:
        """A row for each of ``operands``, from one for each weight."""
        if self.role != "gate_up":
            return list(given)
        return [
            row and row.take_cols(i * row.cols // 2, row.cols // 2) for row in given for i in (0, 1)
        ]

    def cache(self, tensors: Tensors) -> Cache:
        assert self.scaling
        k, joins = tensors[self.weights[0].weight].shape[1], self.role in ("up", "gate_up")
        return Cache.lay_out(self.regions.cache, self.scaling, joins, self.rows(tensors), k)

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
            f"{describe_options(self.options(backward))}{self.norm.describe(tensors)}"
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

    @property
    def keeps_x(self) -> bool:
        """Whether backward needs the input itself: for its norm, or since nothing is quantised."""
        layer = self.layer
        if layer.norm.kind:
            return self.saves_scales
        return self.saves_input and not layer.scaling

    def _saved_shapes(self, x_shape: Sequence[int]) -> tuple[tuple[int, int] | None, int]:
        """The shape of the FP8 input that backward needs, if any; and the number of scales."""
        layer = self.layer
        if layer.weight_scaling or not (layer.scaling and self.saves_scales):
            return None, 0
        if layer.role == "down":  # Backward computes its input again.
            bands = layer.tokens.world if layer.shards_tokens else 1
            delays, tokens = layer.recipe.startswith("delayed"), math.prod(x_shape[:-1])
            num_scales = mlp.num_activation_scales(layer.scaling, delays, tokens, bands)
            return None, linear.num_stats(layer.scaling) + num_scales
        if not self.saves_input:
            return None, linear.num_stats(layer.scaling)
        gathers = layer.shards_tokens and layer.kind == "column"
        return linear.saved_shapes(layer.scaling, gathers, math.prod(x_shape[:-1]), x_shape[-1])

    def saved(self, x_shape: Sequence[int]) -> dict[str, Result]:
        """What is computed for backward: that input and then the scales, as bytes; statistics."""
        layer, (shape, num_scales), results = self.layer, self._saved_shapes(x_shape), {}
        if shape or num_scales:
            num_bytes = (shape[0] * shape[1] if shape else 0) + 4 * num_scales
            results[layer.regions.saved] = Result((num_bytes,), torch.uint8)
        if layer.norm.kind and self.saves_scales:
            results[norms.SAVED] = layer.norm.statistics(math.prod(x_shape[:-1]))
        return results

    def settings(
        self, arguments: Arguments, builder: Builder, x_shape: Sequence[int], backward: bool
    ) -> linear.Layer:
        """The layer as the planners know it."""
        layer, regions, saved_input, saved_scales = self.layer, self.layer.regions, None, None
        if regions.saved in arguments:
            # Saved-tensor hooks may bring it back with other strides, type or alignment.
            saved = arguments.matrix(regions.saved, torch.uint8, dense=True)
            shape, num_scales = self._saved_shapes(x_shape)
            saved_input = shape and View.dense(saved.region, *shape, Type.E4M3)
            saved_scales = View.dense(
                saved.region, 1, num_scales, Type.FP32, saved.cols - 4 * num_scales
            )
        recipe, alone = decode(layer.recipe), layer.tokens.world == 1
        assert recipe.grad_dtype is not None
        whole = (*layer.out_shape(x_shape), 0) if layer.kind == "column" else x_shape
        # A pass that no backward pass follows would never refresh the history, so it measures.
        delays = regions.history in arguments and self.saves_scales
        has_gate = delays and layer.role == "up" and GATE_HISTORY in arguments
        return linear.Layer(
            kind="local" if alone else layer.kind,
            shards=layer.tokens.shards(whole) if layer.shards_tokens else None,
            scaling=layer.scaling,
            grad_type=TYPES[recipe.grad_dtype],
            out_type=TYPES[layer.out_dtype],
            margin=recipe.margin,
            options=layer.options(backward),
            history=arguments.output(regions.history) if delays else None,
            measures=not layer.training,
            saved_input=saved_input,
            saved_scales=saved_scales,
            norm=layer.norm.source(arguments, builder),
            eps=layer.norm.eps,
            joins=layer.role in ("up", "gate_up"),
            gate_history=arguments.output(GATE_HISTORY) if has_gate else None,
            cache=layer.cache(arguments.tensors) if regions.cache in arguments else None,
            input_scales=layer.input_scales(arguments),
        )

    def results(self, tensors: Tensors) -> dict[str, Result]:
        layer, x = self.layer, tensors["x"]
        check_input(layer.name, tensors)
        check_layer(layer, tensors, x.shape)
        leading, dtype = layer.out_shape(x.shape), layer.out_dtype
        results = {
            n.out: Result((*leading, tensors[n.weight].shape[0]), dtype) for n in layer.weights
        }
        return {**results, **self.saved(x.shape)}

    def plan(self, arguments: Arguments) -> Schedule:
        builder = new_builder(self, self.layer, arguments, one_collective=True)
        layer = self.settings(arguments, builder, arguments.tensors["x"].shape, backward=False)
        x, weights = arguments.matrix("x"), self.layer.operands(arguments)
        products = [
            Product(weight, optional(arguments, names.bias), arguments.output(names.out))
            for weight, names in zip(weights, self.layer.weights, strict=True)
        ]
        linear.forward(builder, layer, x, products)
        return builder.finish([product.out for product in products])

    def describe(self, tensors: Tensors) -> str:
        biases = ", ".join(str(names.bias in tensors) for names in self.layer.weights)
        return f"{self.layer.describe(tensors, tensors['x'].shape, False)}, bias={biases}"


class Backward(NamedTuple):
    forward: Forward
    x_shape: Sizes
    wants_input: bool
    #: For each weight NOTHING, RETURNED or ACCUMULATED. Those returned are rows of one result.
    wants_weights: str
    #: For each weight's bias NOTHING or RETURNED.
    wants_biases: str
    wants_norm: bool

    @property
    def layer(self) -> Linear:
        return self.forward.layer

    @property
    def name(self) -> str:
        return f"{self.layer.name} backward"

    @property
    def multiplies(self) -> bool:
        """Whether it casts the outputs' gradients. Only then does it add to an amax history."""
        return self.wants_input or self.wants_norm or bool(self.wants_weights.strip(NOTHING))

    @property
    def is_needed(self) -> bool:
        return self.multiplies or RETURNED in self.wants_biases

    @property
    def parts(self) -> tuple[Backward, ...]:
        """Each layer's part in it."""
        return (self,)

    @property
    def communicates(self) -> bool:
        layer = self.layer
        if layer.tokens.world == 1:
            return False
        if layer.kind == "row":
            return layer.sequence_parallel
        return self.multiplies if layer.sequence_parallel else self.wants_input or self.wants_norm

    def results(self, tensors: Tensors) -> dict[str, Result]:
        layer, shapes = self.layer, {"x": tuple(self.x_shape)}
        leading = layer.out_shape(self.x_shape)
        for names in layer.weights:
            shapes[names.weight] = shape = (tensors[names.grad].shape[-1], self.x_shape[-1])
            shapes[names.grad] = (*leading, shape[0])
        self.check(tensors, shapes)
        results = self.parameter_results(tensors)
        if self.wants_input:
            dtype = tensors["x"].dtype if layer.norm.kind else layer.out_dtype
            results["grad_x"] = Result(tuple(self.x_shape), wide(dtype))
        return results

    def parameter_results(self, tensors: Tensors) -> dict[str, Result]:
        layer, results = self.layer, {}
        if RETURNED in self.wants_weights:
            shape = (sum(layer.returned_rows(tensors, self.wants_weights)), self.x_shape[-1])
            dtype = wide(tensors[layer.weights[0].weight].dtype)
            results[layer.regions.grad_weights] = Result(shape, dtype)
        for names, want in zip(layer.weights, self.wants_biases, strict=True):
            if want == RETURNED:
                rows = tensors[names.weight].shape[0]
                results[f"grad_{names.bias}"] = Result((rows,), torch.float32)
        if self.wants_norm:
            results[norms.GRADIENTS] = layer.norm.gradients(tensors)
        return results

    def check(self, tensors: Tensors, shapes: dict[str, Sizes]) -> None:
        """What was saved may have been through hooks, and what was not may have been replaced."""
        layer, device = self.layer, tensors[self.layer.weights[0].grad].device
        shapes = {**shapes, **{k: v.shape for k, v in self.forward.saved(self.x_shape).items()}}
        if layer.norm.kind:
            shapes.update(dict.fromkeys(norms.PARAMETERS, (layer.norm.width,)))
        for names in layer.weights:
            main, shape = tensors.get(names.main_grad), shapes[names.weight]
            fits = main is None or (main.shape == shape and main.device == device)
            if main is not None and not (fits and main.dtype in WIDE_DTYPES):
                raise ValueError(
                    f"{layer.name}: weight.main_grad is {main.dtype} of shape {list(main.shape)} "
                    f"on {main.device}; make it float32 of shape {list(shape)} on {device}."
                )
        for key, tensor in tensors.items():
            if tensor.device != device and "main_grad" not in key:
                raise ValueError(
                    f"{layer.name}: a tensor saved for backward is on {tensor.device} and the "
                    f"gradient on {device}. Have the saved-tensor hook move it back."
                )
            if key in shapes and tensor.shape != shapes[key]:
                raise ValueError(
                    f"{layer.name}: {key} has shape {list(tensor.shape)} in backward; forward left "
                    f"it as {list(shapes[key])}. A saved-tensor hook must give back what it was "
                    "given."
                )

    def recording(self, layer: linear.Layer) -> linear.Layer:
        """The layer without its histories, if this pass has no amax for them."""
        return layer if self.multiplies else layer._replace(history=None, gate_history=None)

    def gradients(self, arguments: Arguments) -> Gradients:
        """All but the outputs' gradients and the input's."""
        layer, rows = self.layer, self.layer.returned_rows(arguments.tensors, self.wants_weights)

        def wgrad(index: int, want: str) -> WeightGrad | None:
            if want == RETURNED:
                joined = arguments.output(layer.regions.grad_weights)
                return WeightGrad(joined.take_rows(sum(rows[:index]), rows[index]), False)
            main_grad = layer.weights[index].main_grad
            return WeightGrad(arguments.output(main_grad), True) if want == ACCUMULATED else None

        wgrads = [wgrad(*each) for each in enumerate(self.wants_weights)]
        if layer.role == "gate_up":
            whole, half = wgrads[0], layer.rows(arguments.tensors)[0]
            wgrads = [whole and whole._replace(out=whole.out.take_rows(s, half)) for s in (0, half)]
        biases = [optional(arguments, f"grad_{names.bias}") for names in layer.weights]
        return Gradients(
            outputs=(),
            weights=tuple(layer.operands(arguments)),
            x=optional(arguments, "x") if self.forward.keeps_x else None,
            dgrad=None,
            wgrads=tuple(wgrads),
            bias_grads=tuple(layer.vectors(biases)),
            norm_grads=arguments.output(norms.GRADIENTS) if self.wants_norm else None,
        )

    def plan(self, arguments: Arguments) -> Schedule:
        builder = new_builder(self, self.layer, arguments, one_collective=False)
        layer = self.recording(self.forward.settings(arguments, builder, self.x_shape, True))
        gradients = self.gradients(arguments)._replace(
            outputs=tuple(Operand(arguments.matrix(names.grad)) for names in self.layer.weights),
            dgrad=optional(arguments, "grad_x"),
        )
        linear_backward.backward(builder, layer, gradients)
        if self.layer.kind == "column":  # Its biases' gradients owe nothing to the peers.
            gradients = gradients._replace(bias_grads=())
        return builder.finish(gradients.results)

    @property
    def wanted(self) -> list[str]:
        """In words. A column layer's bias is each rank's own matter."""
        wants = {
            "x": self.wants_input,
            "weight": bool(self.wants_weights.strip(NOTHING)),
            "bias": self.layer.kind == "row" and RETURNED in self.wants_biases,
            "norm": self.wants_norm,
        }
        return [name for name, is_wanted in wants.items() if is_wanted]

    def describe(self, tensors: Tensors) -> str:
        wanted = " and ".join(self.wanted)
        return f"{self.layer.describe(tensors, self.x_shape, True)}, gradients of {wanted}"


def optional(arguments: Arguments, region: str) -> View | None:
    return arguments.matrix(region) if region in arguments else None


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which a gradient of that type is computed."""
    return dtype if dtype in WIDE_DTYPES else torch.float32


def new_builder(call: Call, layer: Linear, arguments: Arguments, one_collective: bool) -> Builder:
    """It checks the layer's place first: torch gives a destroyed group's name to a new one."""
    built, here = layer.tokens, arguments.topology
    if communicates(call) and (here.rank, here.world) != (built.rank, built.world):
        raise RuntimeError(
            f"{call.name}: the layer was built as rank {built.rank} of {built.world}, but its "
            f"group has been replaced, and this is rank {here.rank} of {here.world}. Build it "
            "again, and load a checkpoint of fp8overlap.sharded_state_dict(model)."
        )
    return arguments.builder(1 if built.world == 1 else 2, one_collective)


def check_input(name: str, tensors: Tensors) -> None:
    if (dtype := tensors["x"].dtype) not in WIDE_DTYPES:
        raise TypeError(f"{name}: x is {dtype}; cast it to bfloat16, float16 or float32.")
    check_devices(name, {key: each for key, each in tensors.items() if "main_grad" not in key})
    for history in (each for key, each in tensors.items() if key.startswith("amax_history")):
        if history.dtype != torch.float32 or not history.is_contiguous():
            raise TypeError(
                f"{name}: amax_history is {history.dtype}; it must stay a dense float32 tensor. "
                "Leave it out of any cast of the model's buffers."
            )
        if history.shape[:-1] != (3,) or not history.shape[-1]:
            raise ValueError(
                f"{name}: amax_history has shape {list(history.shape)}; it must be [3, steps]. "
                "Set its length with Recipe(amax_history=steps)."
            )


def check_layer(layer: Linear, tensors: Tensors, x_shape: Sequence[int]) -> None:
    name, allowed = layer.name, FP8_DTYPES if layer.weight_scaling else WIDE_DTYPES
    for names in layer.weights:
        weight, bias = tensors[names.weight], tensors.get(names.bias)
        label, bias_label = (names.weight, names.bias) if layer.role else ("weight", "bias")
        if weight.dtype not in allowed or weight.dtype != tensors[layer.weights[0].weight].dtype:
            raise TypeError(
                f"{name}: {label} is {weight.dtype}; all weights must have one type of bfloat16, "
                "float16 or float32. Wrap FP8 weights with their scales in a QuantizedTensor."
            )
        if len(x_shape) == 0 or weight.dim() != 2 or weight.shape[1] != x_shape[-1]:
            hint = "; a row layer takes this rank's features only" * (layer.kind == "row")
            raise ValueError(
                f"{name}: x has shape {list(x_shape)} and {label} {list(weight.shape)}; "
                f"they must be [..., K] and [N, K]{hint}."
            )
        if bias is not None and (bias.shape != weight.shape[:1] or not bias.is_floating_point()):
            raise ValueError(
                f"{name}: {bias_label} is {bias.dtype} of shape {list(bias.shape)}; it must hold "
                f"[{len(weight)}] floating-point values, one for each row of {label}."
            )
    layer.norm.check(name, tensors, x_shape[-1])
