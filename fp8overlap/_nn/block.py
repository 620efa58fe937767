"""``Block``: the one description of a linear layer or an MLP, which both passes work from.

A block is an optional norm and a *stage*: one or more weights that share their input. An MLP has an
activation and a second stage after that. The description holds no tensors and is hashable, so that
it can be part of a prepared call's key. The tensors travel beside it in a dict, under the names
that ``Stage.names`` gives.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import FP8_DTYPES, WIDE_DTYPES
from .._ops.arguments import Arguments, Result, check_devices
from .._ops.operands import DOWN, GATE, NAMES, UP, Names
from .._ops.operators import Sizes
from .._ops.overlap import describe_options
from .._ops.tokens import Tokens
from .._schedule.layer import Cache, Layer, joined_rows
from .._schedule.memory import BLOCK, Operand, Type
from .._schedule.steps import Schedule
from .._schedule.topology import Options
from .._schedule.weights import Weights
from . import norms
from .autograd import Input, Roles
from .recipe import DEFAULT_RECIPE, Precision

#: The name of the first stage's output, which an MLP saves for backward.
HIDDEN = "saved_hidden"


class StageNames(NamedTuple):
    """What the tensors of a stage are called."""

    weights: tuple[Names, ...]
    #: Delayed scaling's amax history for each weight. A list of weights has none.
    histories: tuple[str, ...] = ("amax_history",)
    #: The FP8 input and the scales that forward leaves for backward.
    saved: str = "saved"
    #: The weight gradients that are returned, as rows of one matrix.
    grad_weights: str = "grad_weights"
    #: The FP8 weights that ``cache_weights`` keeps.
    cache: str = "cached"


#: By a stage's role and its number of weights.
STAGE_NAMES = {
    **{("linear", len(names)): StageNames(names) for names in NAMES},
    ("up", 1): StageNames((UP,)),
    ("up", 2): StageNames((GATE, UP), ("amax_history_gate", "amax_history")),
    ("down", 1): StageNames(
        (DOWN,), ("amax_history_down",), "saved_down", "grad_down", "cached_down"
    ),
}


class Stage(NamedTuple):
    """Weights that share their input, and how they are quantised."""

    #: "column" or "row".
    kind: str
    #: "linear"; or in an MLP "up" (with the gate) or "down". It picks the tensors' names.
    role: str
    num_weights: int
    #: Whether one weight holds the gate's rows and then the up projection's.
    packed: bool
    precision: Precision
    #: The scaling of weights that are FP8 already; otherwise empty.
    weight_scaling: str
    #: Whether delayed scaling takes its scales from the history. Otherwise it measures them.
    training: bool

    @property
    def names(self) -> StageNames:
        return STAGE_NAMES[self.role, self.num_weights]

    @property
    def joins(self) -> bool:
        """Whether the weights are cast into one matrix, and so make one GEMM."""
        return self.role == "up"

    @property
    def scaling(self) -> str | None:
        """The input's scaling: the recipe's, unless FP8 weights need another."""
        scaling = self.precision.scaling
        if self.weight_scaling in ("128x128", "1x128"):
            return "block"
        if self.weight_scaling and scaling != "tensor":
            return "row"  # By token, so that no token's result depends on the others.
        return "tensor" if scaling == "delayed" else scaling or None

    @property
    def options(self) -> tuple[bool, bool]:
        return self.precision.fast_accum, self.precision.fp8_wire

    def operands(self, arguments: Arguments) -> list[Operand]:
        """The weights as the planners take them. A packed one counts as two."""
        weights = []
        for names in self.names.weights:
            weight = arguments.operand(names.weight, self.weight_scaling)
            if names.padded in arguments:
                weight = weight._replace(data=arguments.matrix(names.padded))
            weights.append(weight)
        half = weights[0].data.rows // 2
        return [weights[0].take_rows(row, half) for row in (0, half)] if self.packed else weights

    def out_features(self, tensors: Tensors) -> list[int]:
        """The number of output features of each weight, in the order of ``operands()``."""
        rows = [tensors[names.weight].shape[0] for names in self.names.weights]
        return [rows[0] // 2] * 2 if self.packed else rows

    def cache(self, tensors: Tensors) -> Cache:
        assert self.scaling
        k = tensors[self.names.weights[0].weight].shape[1]
        rows = self.out_features(tensors)
        return Cache.lay_out(self.names.cache, self.scaling, self.joins, rows, k)

    def check(self, name: str, tensors: Tensors, x_shape: Sequence[int]) -> None:
        allowed = FP8_DTYPES if self.weight_scaling else WIDE_DTYPES
        for names in self.names.weights:
            label, weight, bias = names.weight, tensors[names.weight], tensors.get(names.bias)
            if self.weight_scaling and weight.dtype not in allowed:
                raise TypeError(
                    f"{name}: the layer was quantised, but its {label} is now {weight.dtype}. "
                    "Assign an FP8 weight with its scales, and keep both out of FSDP's casts; for "
                    "any other weight, build a new layer."
                )
            first = tensors[self.names.weights[0].weight]
            if weight.dtype not in allowed or weight.dtype != first.dtype:
                raise TypeError(
                    f"{name}: {label} is {weight.dtype}; all weights must have one type of "
                    "bfloat16, float16 or float32. Wrap FP8 weights with their scales in a "
                    "QuantizedTensor."
                )
            if len(x_shape) == 0 or weight.dim() != 2 or weight.shape[1] != x_shape[-1]:
                hint = "; a row layer takes this rank's features only" * (self.kind == "row")
                raise ValueError(
                    f"{name}: x has shape {list(x_shape)} and {label} {list(weight.shape)}; "
                    f"they must be [..., K] and [N, K]{hint}."
                )
            if bias is not None and (
                bias.shape != weight.shape[:1] or not bias.is_floating_point()
            ):
                raise ValueError(
                    f"{name}: {names.bias} is {bias.dtype} of shape {list(bias.shape)}; it must "
                    f"hold [{len(weight)}] floating-point values, one for each row of {label}."
                )
        for key in self.names.histories:
            if key in tensors:
                _check_history(name, tensors[key])


#: Stands for the second stage of a linear layer, since an operator's schema has no optional fields.
NO_STAGE = Stage("row", "linear", 0, False, DEFAULT_RECIPE._precision, "", False)


def _check_history(name: str, history: torch.Tensor) -> None:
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


class Block(NamedTuple):
    #: Whom errors name.
    name: str
    sequence_parallel: bool
    tokens: Tokens
    method: str
    #: The type of the GEMMs' outputs.
    dtype: torch.dtype
    #: The result's type. Under autocast a residual keeps its precision, as in ``x + mlp(x)``.
    out_dtype: torch.dtype
    norm: norms.NormForm
    first: Stage
    #: The rest describes an MLP. A linear layer has NO_STAGE, no activation and no residual.
    down: Stage
    activation: str
    residual: bool
    #: See ``run.Site``.
    x_is_kept: bool = False
    #: See ``is_narrow``. Backward then needs x itself.
    wide_wgrad: bool = False

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (self.first, self.down) if self.activation else (self.first,)

    @property
    def weights(self) -> list[Names]:
        return [names for stage in self.stages for names in stage.names.weights]

    @property
    def shards_tokens(self) -> bool:
        return self.sequence_parallel and self.tokens.world > 1

    @property
    def casts_x_again(self) -> bool:
        """A layer that gathers x saves only its own tokens in FP8, and sends those again."""
        gathers_x = self.shards_tokens and self.first.kind == "column"
        return self.wide_wgrad or (self.x_is_kept and not gathers_x)

    def roles(self, tensors: Tensors) -> Roles:
        return _roles(self.first.role, self.first.num_weights, *tensors)

    def weight_casts(self) -> Iterator[CastWeights]:
        for stage in self.stages:
            if stage.scaling and not stage.weight_scaling:
                precision = NO_STAGE.precision._replace(scaling=stage.scaling)
                yield CastWeights(stage._replace(precision=precision, training=False))

    def leading_shape(self, stage: Stage, x_shape: Sequence[int]) -> Sizes:
        """The shape of a stage's outputs without the features. It checks the token counts."""
        if self.shards_tokens and stage.kind == "column":
            return self.tokens.gathered(self.name, x_shape)[:-1]
        if self.shards_tokens:
            return self.tokens.scattered(self.name, x_shape)[:-1]
        if self.tokens.counts is not None:
            self.tokens.scattered(self.name, x_shape)  # Every rank has all tokens.
        return tuple(x_shape[:-1])

    def inputs(self, tensors: Tensors, x_shape: Sequence[int]) -> list[tuple[Stage, Sizes]]:
        """Each stage with its input's shape. The second has all tokens of this rank's features."""
        inputs = [(self.first, tuple(x_shape))]
        if self.activation:
            width = self.first.out_features(tensors)[-1]
            inputs.append((self.down, (*self.leading_shape(self.first, x_shape), width)))
        return inputs

    def hidden(self, tensors: Tensors, x_shape: Sequence[int]) -> Result:
        """The outputs of an MLP's gate and up projection, side by side."""
        width = sum(joined_rows(self.first.scaling, self.first.out_features(tensors)))
        return Result((*self.leading_shape(self.first, x_shape), width), self.dtype)

    def check(self, tensors: Tensors) -> None:
        """Checks the tensors of a forward pass. Backward checks the main gradients."""
        x, main_grads = tensors["x"], [names.main_grad for names in self.weights]
        if x.dtype not in WIDE_DTYPES:
            raise TypeError(
                f"{self.name}: x is {x.dtype}; cast it to bfloat16, float16 or float32."
            )
        check_devices(self.name, {key: t for key, t in tensors.items() if key not in main_grads})
        self.first.check(self.name, tensors, x.shape)
        self.norm.check(self.name, tensors, x.shape[-1])
        if self.activation:
            self.check_widths(tensors, x.shape[-1])
            self.down.check(self.name, tensors, self.inputs(tensors, x.shape)[1][1])

    def check_widths(self, tensors: Tensors, features: int) -> None:
        """Checks that an MLP's weights fit each other."""
        first, shapes = self.first, {n.weight: tensors[n.weight].shape for n in self.weights}
        *firsts, down = shapes.values()
        width = down[-1] if down else 0
        rows = width * (1 + first.packed)
        if down != (features, width) or any(shape != (rows, features) for shape in firsts):
            found = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
            wanted = "[2 F, K], with the gate's rows first," if first.packed else "[F, K]"
            raise ValueError(
                f"{self.name}: x has {features} features, and the shapes are {found}. For K "
                f"features and this rank's F hidden ones, up and gate must be {wanted} and down "
                "[K, F]. Pass packed=True if up holds the gate too."
            )
        if first.packed and first.weight_scaling == "128x128" and width % BLOCK:
            raise ValueError(
                f"{self.name}: the gate ends at row {width} of up, within a block of its 128x128 "
                "scales. Quantise gate and up apart."
            )

    def describe(self, tensors: Tensors, x_shape: Sequence[int]) -> str:
        """All that the ranks must agree on, in words."""
        x = f"{list(x_shape)}, sequence_parallel=False"
        if self.sequence_parallel:
            x = f"{self.tokens.describe(x_shape)}, sequence_dim={self.tokens.dim % len(x_shape)}"
        words = [f"x {x}"]
        for stage in self.stages:
            for weight in (tensors[names.weight] for names in stage.names.weights):
                stored = f" {_short(weight.dtype)} {stage.weight_scaling}"
                words.append(f"weight {list(weight.shape)}{stored * bool(stage.weight_scaling)}")
            words.append(
                f"scaling={stage.scaling}, grad_dtype={_short(stage.precision.grad_dtype)}, "
                f"margin={stage.precision.margin}, "
                + describe_options(Options(self.method, *stage.options))
            )
        words += [self.norm.describe(tensors), self.activation, "residual" * self.residual]
        return ", ".join([*filter(None, words), f"out {_short(self.dtype)}"])


def is_narrow(weights: Sequence[torch.Tensor]) -> bool:
    """Whether a linear layer with row or block scales computes its wgrad in 16 bits.

    In FP8, x and the output's gradient need other scales for wgrad than for the other GEMMs. If the
    weights are narrow one way and wide the other, those casts take longer than FP8 saves.
    """
    if any(weight.dim() != 2 for weight in weights):
        return False
    n, k = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
    return bool(min(n, k) <= 1024 and max(n, k) >= 2048)  # The sizes may be symbolic.


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(1024)
def _roles(role: str, num_weights: int, *given: str) -> Roles:
    """What autograd does with each tensor. That follows from which tensors a call was given."""
    first = STAGE_NAMES[role, num_weights]
    stages = [first] if role == "linear" else [first, STAGE_NAMES["down", 1]]
    weights = [(names, stage) for stage in stages for names in stage.weights]
    norm = [key for key in norms.PARAMETERS if key in given]
    # FP8 weights are frozen for good, since a gradient would be cast to FP8 without a scale.
    trained = [(names, stage) for names, stage in weights if names.scale not in given]
    inputs = [
        Input("x", "grad_x"),
        *(Input(names.weight, stage.grad_weights, names.main_grad) for names, stage in trained),
        *(Input(names.bias, names.bias_grad) for names, _ in weights if names.bias in given),
        *(Input(key, norms.GRADIENTS) for key in norm),
    ]
    saved = [key for names, _ in weights for key in (names.weight, names.scale) if key in given]
    return Roles(
        given,
        inputs=inputs,
        outputs={names.out: names.grad for names, _ in weights},
        saved=[*saved, *norm, *(stage.saved for stage in stages), HIDDEN, norms.SAVED],
        caches=[stage.cache for stage in stages],
        histories=[key for stage in stages for key in stage.histories],
        # The gradient of a linear layer's bias needs nothing from the forward pass.
        need_saving=["x", *norm] if len(stages) == 1 else [each.name for each in inputs],
        need_x=[names.weight for names, stage in trained if stage is first],
        together=norm,
    )


class CastWeights(NamedTuple):
    """The call that casts a stage's weights both ways round, for ``cache_weights``."""

    stage: Stage

    @property
    def name(self) -> str:
        return "cache_weights"

    @property
    def weights(self) -> list[str]:
        return [names.weight for names in self.stage.names.weights]

    @property
    def cache(self) -> str:
        return self.stage.names.cache

    def results(self, tensors: Tensors) -> dict[str, Result]:
        self.stage.check(self.name, tensors, tensors[self.weights[0]].shape)
        return {self.cache: Result((self.stage.cache(tensors).num_bytes,), torch.uint8)}

    def plan(self, arguments: Arguments) -> Schedule:
        stage, builder = self.stage, arguments.builder(0)
        layer = Layer("local", None, stage.scaling, Type.E4M3, Type.BF16, 0, Options("auto"))
        layer = layer._replace(joins=stage.joins, cache=stage.cache(arguments.tensors))
        Weights(builder, layer, stage.operands(arguments)).fill_cache()
        return builder.finish()

    def describe(self, tensors: Tensors) -> str:
        return ""
