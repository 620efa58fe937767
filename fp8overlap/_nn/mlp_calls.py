"""An MLP's forward and backward pass as calls. Each is made of its two layers' calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import TYPES
from .._ops.arguments import Arguments, Result
from .._ops.operands import Names
from .._ops.operators import Sizes
from .._schedule import mlp
from .._schedule.builder import Builder
from .._schedule.memory import BLOCK, Operand
from .._schedule.sources import Activation
from .._schedule.steps import Product, Schedule
from .._schedule.weights import joined_rows
from .calls import Backward, Forward, Linear, check_input, check_layer, new_builder, optional, wide

#: The first layer's output, which is saved for backward.
_HIDDEN = "saved_hidden"


class Mlp(NamedTuple):
    """What both passes know about an MLP."""

    first: Linear
    second: Linear
    activation: str
    residual: bool
    #: The layers' type; with a residual, what adding that to the input gives.
    out_dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.first.name

    @property
    def layers(self) -> tuple[Linear, ...]:
        return self.first, self.second

    @property
    def weights(self) -> tuple[Names, ...]:
        return self.first.weights + self.second.weights

    def hidden_shape(self, tensors: Tensors, x_shape: Sequence[int]) -> Sizes:
        """That of the activation's result: all tokens of this rank's features."""
        return (*self.first.out_shape(x_shape), self.first.rows(tensors)[-1])

    def hidden(self, tensors: Tensors, x_shape: Sequence[int]) -> Result:
        width = sum(joined_rows(self.first.scaling, self.first.rows(tensors)))
        return Result((*self.first.out_shape(x_shape), width), self.first.out_dtype)

    def check_shapes(self, tensors: Tensors, features: int) -> None:
        first, shapes = self.first, {n.weight: tensors[n.weight].shape for n in self.weights}
        *firsts, down = shapes.values()
        packs = first.role == "gate_up"
        width = down[-1] if down else 0
        if down != (features, width) or any(s != (width * (1 + packs), features) for s in firsts):
            found = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            wanted = "[2 F, K], with the gate's rows first," if packs else "[F, K]"
            raise ValueError(
                f"{self.name}: x has {features} features, and the shapes are {found}. For K "
                f"features and this rank's F hidden ones, up and gate must be {wanted} and down "
                "[K, F]. Pass packed=True if up holds the gate too."
            )
        if packs and first.weight_scaling == "128x128" and width % BLOCK:
            raise ValueError(
                f"{self.name}: the gate ends at row {width} of up, within a block of its 128x128 "
                "scales. Quantise gate and up apart."
            )

    def describe(self, tensors: Tensors, x_shape: Sequence[int], backward: bool) -> str:
        first = self.first.describe(tensors, x_shape, backward)
        second = self.second.describe(tensors, self.hidden_shape(tensors, x_shape), backward)
        return f"{first}; {self.activation}; down: {second}{'; residual' * self.residual}"


class MlpForward(NamedTuple):
    layer: Mlp
    #: Whether a backward pass may follow, and whether that may want the first layer's wgrad.
    saves_scales: bool
    saves_input: bool

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def communicates(self) -> bool:
        return self.layer.first.tokens.world > 1

    @property
    def parts(self) -> tuple[Forward, Forward]:
        first = Forward(self.layer.first, self.saves_scales, self.saves_input)
        return first, Forward(self.layer.second, self.saves_scales, False)

    @property
    def keeps_x(self) -> bool:
        return self.parts[0].keeps_x

    def settings(
        self, arguments: Arguments, builder: Builder, x_shape: Sequence[int], backward: bool
    ) -> mlp.Mlp:
        """The MLP as the planners know it."""
        layer, tensors, (first, second) = self.layer, arguments.tensors, self.parts
        result = layer.hidden(tensors, x_shape)
        if _HIDDEN in arguments:
            hidden = arguments.matrix(_HIDDEN, result.dtype, dense=True)
        else:
            rows = torch.Size(result.shape[:-1]).numel()
            hidden = builder.matrix(rows, result.shape[-1], TYPES[result.dtype])
        return mlp.Mlp(
            first.settings(arguments, builder, x_shape, backward),
            second.settings(arguments, builder, layer.hidden_shape(tensors, x_shape), backward),
            Activation[layer.activation.upper()],
            hidden,
        )

    def results(self, tensors: Tensors) -> dict[str, Result]:
        layer, x, (first, second) = self.layer, tensors["x"], self.parts
        check_input(layer.name, tensors)
        check_layer(layer.first, tensors, x.shape)
        layer.check_shapes(tensors, x.shape[-1])
        hidden_shape = layer.hidden_shape(tensors, x.shape)
        check_layer(layer.second, tensors, hidden_shape)
        results = {"out": Result(tuple(x.shape), layer.out_dtype)}
        if self.saves_scales:
            results[_HIDDEN] = layer.hidden(tensors, x.shape)
        return {**results, **first.saved(x.shape), **second.saved(hidden_shape)}

    def plan(self, arguments: Arguments) -> Schedule:
        first, second = self.layer.layers
        builder = new_builder(self, first, arguments, one_collective=not first.sequence_parallel)
        settings = self.settings(arguments, builder, arguments.tensors["x"].shape, backward=False)
        biases = first.vectors([optional(arguments, names.bias) for names in first.weights])
        firsts = list(map(mlp.Projection, first.operands(arguments), biases))
        (weight,), out = second.operands(arguments), arguments.output("out")
        down = Product(weight, optional(arguments, second.weights[0].bias), out)
        mlp.forward(builder, settings, arguments.matrix("x"), firsts, down, self.layer.residual)
        return builder.finish([out])

    def describe(self, tensors: Tensors) -> str:
        biases = ", ".join(str(names.bias in tensors) for names in self.layer.weights)
        return f"{self.layer.describe(tensors, tensors['x'].shape, False)}, bias={biases}"


class MlpBackward(NamedTuple):
    """The fields are ``Backward``'s, with the down projection last among the weights."""

    forward: MlpForward
    x_shape: Sizes
    wants_input: bool
    wants_weights: str
    wants_biases: str
    wants_norm: bool

    @property
    def layer(self) -> Mlp:
        return self.forward.layer

    @property
    def name(self) -> str:
        return f"{self.layer.name} backward"

    @property
    def parts(self) -> tuple[Backward, Backward]:
        """Each layer's part in it. The second's ``x_shape`` lacks its true number of features."""
        forwards, x_shape, weights, biases = (
            self.forward.parts, self.x_shape, self.wants_weights, self.wants_biases
        )  # fmt: skip
        first = Backward(
            forwards[0], x_shape, self.wants_input, weights[:-1], biases[:-1], self.wants_norm
        )
        hidden_shape = (*self.layer.first.out_shape(x_shape), 0)
        second = Backward(
            forwards[1], hidden_shape, first.is_needed, weights[-1], biases[-1], False
        )
        return first, second

    @property
    def is_needed(self) -> bool:
        return self.parts[1].is_needed

    @property
    def communicates(self) -> bool:
        first = self.layer.first
        if first.tokens.world == 1 or first.sequence_parallel:
            return first.tokens.world > 1
        return self.wants_input or self.wants_norm

    def _shaped_parts(self, tensors: Tensors) -> tuple[Backward, Backward]:
        first, second = self.parts
        return first, second._replace(x_shape=self.layer.hidden_shape(tensors, self.x_shape))

    def results(self, tensors: Tensors) -> dict[str, Result]:
        layer, x_shape = self.layer, tuple(self.x_shape)
        layer.check_shapes(tensors, x_shape[-1])
        shapes = {names.weight: tuple(tensors[names.weight].shape) for names in layer.weights}
        shapes |= {"x": x_shape, "grad": x_shape, _HIDDEN: layer.hidden(tensors, x_shape).shape}
        results: dict[str, Result] = {}
        for part in self._shaped_parts(tensors):
            part.check(tensors, shapes)
            results |= part.parameter_results(tensors)
        if self.wants_input:
            dtype = tensors["x"].dtype if layer.first.norm.kind else layer.out_dtype
            results["grad_x"] = Result(x_shape, wide(dtype))
        return results

    def plan(self, arguments: Arguments) -> Schedule:
        builder = new_builder(self, self.layer.first, arguments, one_collective=False)
        settings = self.forward.settings(arguments, builder, self.x_shape, backward=True)
        up, down = self._shaped_parts(arguments.tensors)
        settings = settings._replace(
            first=up.recording(settings.first), second=down.recording(settings.second)
        )
        first, second = up.gradients(arguments), down.gradients(arguments)
        grad = arguments.matrix("grad")
        first = first._replace(
            dgrad=optional(arguments, "grad_x"), residual=grad if self.layer.residual else None
        )
        mlp.backward(builder, settings, first, second._replace(outputs=(Operand(grad),)))
        return builder.finish([*first.results, *second.results])

    def describe(self, tensors: Tensors) -> str:
        first, second = (" and ".join(part.wanted) or "nothing" for part in self.parts)
        described = self.layer.describe(tensors, self.x_shape, True)
        return f"{described}, gradients of {first}; and of down's {second}"
