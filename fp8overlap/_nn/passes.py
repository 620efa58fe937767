"""A block's forward and backward pass as calls: what each allocates, and its schedule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import TYPES, WIDE_DTYPES
from .._ops.arguments import Arguments, Result
from .._ops.operators import Sizes
from .._schedule import linear, linear_backward, mlp
from .._schedule.builder import Builder
from .._schedule.layer import Layer, num_stats
from .._schedule.linear_backward import Gradients, WeightGrad
from .._schedule.memory import Operand, Type, View
from .._schedule.sources import Activation
from .._schedule.steps import Product, Schedule
from .._schedule.topology import Options
from . import norms
from .autograd import Passes, check_backward_tensors
from .block import HIDDEN, Block, Stage


class Forward(NamedTuple):
    block: Block
    #: Whether a backward pass may follow.
    saves: bool
    #: Whether that pass may want the gradient of a first weight, which needs the input.
    saves_x: bool

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def communicates(self) -> bool:
        block = self.block
        return block.sequence_parallel or block.first.kind == "row" or bool(block.activation)

    @property
    def keeps_x(self) -> bool:
        """Whether backward needs the input itself: for its norm, or since it has no FP8 copy."""
        block = self.block
        if block.norm.kind:
            return self.saves
        return self.saves_x and (block.casts_x_again or not block.first.scaling)

    def results(self, tensors: Tensors) -> dict[str, Result]:
        block, x = self.block, tensors["x"]
        block.check(tensors)
        leading = block.leading_shape(block.first, x.shape)
        shapes = {n.out: (*leading, tensors[n.weight].shape[0]) for n in block.weights}
        if block.activation:
            shapes = {"out": tuple(x.shape)}
        results = {key: Result(shape, block.out_dtype) for key, shape in shapes.items()}
        return {**results, **self.saved(tensors, x.shape)}

    def saved(self, tensors: Tensors, x_shape: Sequence[int]) -> dict[str, Result]:
        """What is computed for backward. A stage's FP8 input and scales are one run of bytes."""
        block, results = self.block, {}
        for stage, stage_input in block.inputs(tensors, x_shape):
            shape, num_scales = self._saved_input(stage, stage_input)
            if shape or num_scales:
                num_bytes = (shape[0] * shape[1] if shape else 0) + 4 * num_scales
                results[stage.names.saved] = Result((num_bytes,), torch.uint8)
        if self.saves and block.activation:
            results[HIDDEN] = block.hidden(tensors, x_shape)
        if self.saves and block.norm.kind:
            results[norms.SAVED] = block.norm.statistics(math.prod(x_shape[:-1]))
        return results

    def _saved_input(self, stage: Stage, shape: Sizes) -> tuple[tuple[int, int] | None, int]:
        """The shape of the FP8 input that backward needs, if any; and the number of scales."""
        block, scaling, tokens = self.block, stage.scaling, math.prod(shape[:-1])
        if stage.weight_scaling or not (scaling and self.saves):
            return None, 0
        if stage.role == "down":  # Backward computes the activation again.
            bands = block.tokens.world if block.shards_tokens else 1
            delays = stage.precision.scaling == "delayed"
            num_scales = mlp.num_activation_scales(scaling, delays, tokens, bands)
            return None, num_stats(scaling) + num_scales
        if not self.saves_x:
            return None, num_stats(scaling)
        if block.casts_x_again:
            return None, num_stats(scaling) + (scaling == "tensor")
        gathers = block.shards_tokens and stage.kind == "column"
        return linear.saved_shapes(scaling, gathers, tokens, shape[-1])

    def layers(self, arguments: Arguments, builder: Builder, x_shape: Sizes) -> list[Layer]:
        """The stages as the planners know them."""
        norm, inputs = self.block.norm, self.block.inputs(arguments.tensors, x_shape)
        first, *rest = (self._layer(arguments, stage, shape) for stage, shape in inputs)
        return [first._replace(norm=norm.source(arguments, builder), eps=norm.eps), *rest]

    def _layer(self, arguments: Arguments, stage: Stage, x_shape: Sizes) -> Layer:
        block, names, saved_input, saved_scales = self.block, stage.names, None, None
        if names.saved in arguments:
            # Saved-tensor hooks may bring it back with other strides, type or alignment.
            saved = arguments.matrix(names.saved, torch.uint8, dense=True)
            shape, num_scales = self._saved_input(stage, x_shape)
            saved_input = shape and View.dense(saved.region, *shape, Type.E4M3)
            start = saved.cols - 4 * num_scales
            saved_scales = View.dense(saved.region, 1, num_scales, Type.FP32, start)
        whole = (*block.leading_shape(stage, x_shape), 0) if stage.kind == "column" else x_shape
        # A pass that no backward pass follows would never refresh the history, so it measures.
        histories = [arguments.output(k) for k in names.histories if k in arguments and self.saves]
        static = [each.input_scale for each in names.weights if each.input_scale in arguments]
        scalar = View.dense("x", 1, 1, Type.E4M3)
        return Layer(
            kind="local" if block.tokens.world == 1 else stage.kind,
            shards=block.tokens.shards(whole) if block.shards_tokens else None,
            scaling=stage.scaling,
            grad_type=TYPES[stage.precision.grad_dtype],
            out_type=TYPES[block.dtype],
            margin=stage.precision.margin,
            options=Options(block.method, *stage.options),
            history=histories[-1] if histories else None,
            gate_history=histories[0] if len(histories) > 1 else None,
            measures=not stage.training,
            saved_input=saved_input,
            saved_scales=saved_scales,
            joins=stage.joins,
            cache=stage.cache(arguments.tensors) if names.cache in arguments else None,
            input_scales=tuple(arguments.scales(key, "tensor", scalar).grid for key in static),
            fast_if_short=stage.precision.fast_if_short,
            wide_wgrad=block.wide_wgrad,
            casts_x_again=block.casts_x_again and stage.role != "down",
        )

    def as_mlp(
        self, arguments: Arguments, builder: Builder, x_shape: Sizes, layers: list[Layer]
    ) -> mlp.Mlp:
        shape, dtype, _ = self.block.hidden(arguments.tensors, x_shape)
        if HIDDEN in arguments:
            hidden = arguments.matrix(HIDDEN, dtype, dense=True)
        else:
            hidden = builder.matrix(math.prod(shape[:-1]), shape[-1], TYPES[dtype])
        return mlp.Mlp(layers[0], layers[1], Activation[self.block.activation.upper()], hidden)

    def plan(self, arguments: Arguments) -> Schedule:
        block, x_shape = self.block, tuple(arguments.tensors["x"].shape)
        one_collective = not (block.activation and block.sequence_parallel)
        builder = _new_builder(self, block, arguments, one_collective)
        layers = self.layers(arguments, builder, x_shape)
        x, weights = arguments.matrix("x"), block.first.operands(arguments)
        names = block.first.names.weights
        biases = _rows(arguments, block.first, [each.bias for each in names])
        outs = [arguments.output(key) for key in dict.fromkeys(each.out for each in names)]
        if block.activation:
            (weight,), (down,) = block.down.operands(arguments), block.down.names.weights
            second = Product(weight, _optional(arguments, down.bias), outs[0])
            firsts = list(map(mlp.Projection, weights, biases))
            settings = self.as_mlp(arguments, builder, x_shape, layers)
            mlp.forward(builder, settings, x, firsts, second, block.residual)
        else:
            products = list(map(Product, weights, biases, outs))
            linear.forward(builder, layers[0], x, products, _optional(arguments, "addend"))
        return builder.finish(outs)

    def describe(self, tensors: Tensors) -> str:
        biases = ", ".join(str(names.bias in tensors) for names in self.block.weights)
        return f"{self.block.describe(tensors, tensors['x'].shape)}, bias={biases}"


class Backward(NamedTuple):
    forward: Forward
    x_shape: Sizes
    #: The names of the inputs whose gradients are results.
    returned: frozenset[str]
    #: The names of the weights whose gradients are added to their main gradients.
    accumulated: frozenset[str]

    @property
    def name(self) -> str:
        return f"{self.forward.block.name} backward"

    @property
    def _wants_norm(self) -> bool:
        return norms.PARAMETERS[0] in self.returned

    def _wants_weights(self, stage: Stage) -> bool:
        wanted = self.returned | self.accumulated
        return any(names.weight in wanted for names in stage.names.weights)

    def _multiplies(self, stage: Stage) -> bool:
        """Whether it casts the gradient of the stage's output, and so has an amax to record."""
        if "x" in self.returned or self._wants_norm or self._wants_weights(stage):
            return True
        first = self.forward.block.first
        has_bias = any(names.bias in self.returned for names in first.names.weights)
        return stage.role == "down" and (has_bias or self._wants_weights(first))

    @property
    def histories(self) -> list[str]:
        """The amax histories that this pass adds a step to."""
        stages = filter(self._multiplies, self.forward.block.stages)
        return [key for stage in stages for key in stage.names.histories]

    @property
    def written(self) -> list[str]:
        return [*self.histories, *(names.main_grad for names in self.forward.block.weights)]

    @property
    def communicates(self) -> bool:
        block = self.forward.block
        if not block.sequence_parallel:
            return block.first.kind == "column" and ("x" in self.returned or self._wants_norm)
        return bool(block.activation) or block.first.kind == "row" or self._multiplies(block.first)

    def results(self, tensors: Tensors) -> dict[str, Result]:
        block, results = self.forward.block, {}
        self._check(tensors)
        for stage in block.stages:
            weights = [tensors[n.weight] for n in stage.names.weights if n.weight in self.returned]
            if weights:
                shape = (sum(weight.shape[0] for weight in weights), weights[0].shape[1])
                results[stage.names.grad_weights] = Result(shape, _wide(weights[0].dtype))
        for names in block.weights:
            if names.bias in self.returned:
                results[names.bias_grad] = Result((tensors[names.weight].shape[0],), torch.float32)
        if self._wants_norm:
            results[norms.GRADIENTS] = block.norm.gradients(tensors)
        if "x" in self.returned:
            dtype = tensors["x"].dtype if block.norm.kind else block.out_dtype
            results["grad_x"] = Result(tuple(self.x_shape), _wide(dtype))
        return results

    def _check(self, tensors: Tensors) -> None:
        block, x_shape = self.forward.block, tuple(self.x_shape)
        shapes = {"x": x_shape, **dict.fromkeys(norms.PARAMETERS, (block.norm.width,))}
        if block.activation:
            block.check_widths(tensors, x_shape[-1])
            shapes["grad"] = x_shape
        for names in () if block.activation else block.weights:
            shapes[names.weight] = shape = (tensors[names.grad].shape[-1], x_shape[-1])
            shapes[names.grad] = (*block.leading_shape(block.first, x_shape), shape[0])
        shapes |= {key: each.shape for key, each in self.forward.saved(tensors, x_shape).items()}
        main_grads = {names.weight: names.main_grad for names in block.weights}
        check_backward_tensors(block.name, tensors, shapes, main_grads)

    def _gradients(self, arguments: Arguments, stage: Stage) -> Gradients:
        """Where the gradients of a stage's weights and biases go."""
        wgrads: list[WeightGrad | None] = []
        start = 0
        for names in stage.names.weights:
            rows, wgrad = arguments.tensors[names.weight].shape[0], None
            if names.weight in self.returned:
                joined = arguments.output(stage.names.grad_weights)
                wgrad, start = WeightGrad(joined.take_rows(start, rows), False), start + rows
            elif names.weight in self.accumulated:
                wgrad = WeightGrad(arguments.output(names.main_grad), True)
            spans = [(0, rows // 2), (rows // 2, rows // 2)] if stage.packed else [(0, rows)]
            wgrads += [wgrad and wgrad._replace(out=wgrad.out.take_rows(*span)) for span in spans]
        biases = _rows(arguments, stage, [names.bias_grad for names in stage.names.weights])
        return Gradients(
            (), tuple(stage.operands(arguments)), None, None, tuple(wgrads), tuple(biases)
        )

    def plan(self, arguments: Arguments) -> Schedule:
        forward, block = self.forward, self.forward.block
        builder = _new_builder(self, block, arguments, one_collective=False)
        layers = forward.layers(arguments, builder, self.x_shape)
        grads = dict.fromkeys(names.grad for names in block.weights)
        outputs = tuple(Operand(arguments.matrix(key)) for key in grads)
        first = self._gradients(arguments, block.first)._replace(
            x=_optional(arguments, "x"),
            dgrad=_optional(arguments, "grad_x"),
            norm_grads=_optional(arguments, norms.GRADIENTS),
            residual=outputs[0].data if block.residual else None,
        )
        if block.activation:
            second = self._gradients(arguments, block.down)._replace(outputs=outputs)
            settings = forward.as_mlp(arguments, builder, self.x_shape, layers)
            mlp.backward(builder, settings, first, second)
            return builder.finish([*first.results, *second.results])
        linear_backward.backward(builder, layers[0], first._replace(outputs=outputs))
        if block.first.kind == "column":  # Its biases' gradients owe nothing to the peers.
            first = first._replace(bias_grads=())
        return builder.finish(first.results)

    def describe(self, tensors: Tensors) -> str:
        """The ranks need not agree on a column layer's bias, or on who has main gradients."""
        block, wanted = self.forward.block, self.returned | self.accumulated
        if block.first.kind == "column" and not block.activation:
            wanted -= {names.bias for names in block.weights}
        names = " and ".join(sorted(wanted))
        return f"{block.describe(tensors, self.x_shape)}, gradients of {names}"


def _optional(arguments: Arguments, region: str) -> View | None:
    return arguments.matrix(region) if region in arguments else None


def _rows(arguments: Arguments, stage: Stage, regions: Sequence[str]) -> list[View | None]:
    """A bias, or its gradient, for each of ``stage.operands()``."""
    rows = [_optional(arguments, region) for region in regions]
    if not stage.packed:
        return rows
    return [row and row.take_cols(i * row.cols // 2, row.cols // 2) for row in rows for i in (0, 1)]


def _wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which a gradient of that type is computed."""
    return dtype if dtype in WIDE_DTYPES else torch.float32


def _new_builder(
    call: Forward | Backward, block: Block, arguments: Arguments, one_collective: bool
) -> Builder:
    if block.tokens.world > 1 and call.communicates:
        block.tokens.check_place(call.name, arguments.topology)
    return arguments.builder(1 if block.tokens.world == 1 else 2, one_collective)


#: The same calls under two names, so that profiles and checkpoint policies can tell them apart.
LINEAR, MLP = (Passes(name, Forward, Backward) for name in ("linear", "mlp"))
