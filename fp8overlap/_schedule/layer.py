"""What the planners of both passes know about a linear layer, and where its scales are kept."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import casts
from .builder import ALIGNMENT_BYTES
from .memory import BLOCK, Operand, Scales, Type, View, round_up, scale_grid
from .shards import Shards
from .sources import Normalized
from .staging import PAD, padded
from .topology import Options, Topology

#: The rows of an amax history.
INPUT, WEIGHT, GRADIENT = range(3)
#: With tensor scaling, the numbers that the saved scales start with, and a cache too: the weight's
#: scale and new amax, a gap, and the input's new amax.
WEIGHT_SCALE, WEIGHT_AMAX, INPUT_AMAX, NUM_STATS = 0, 1, 3, 4

#: From this many values on, a matrix that is measured has left L2 when it is cast.
_LARGE_VALUES = 16 << 20
#: Up to this K, fast accumulation errs by 0.6% if all products share a sign. With this many output
#: features or more, such a GEMM gains the most from it, since that kernel hides its stores.
_SHORT_K, _WIDE_N = 512, 2048


def weight_scaling(scaling: str) -> str:
    return "128x128" if scaling == "block" else scaling


def joined_rows(scaling: str | None, rows: Sequence[int]) -> list[int]:
    """How many rows each weight takes in the joined weight."""
    step = BLOCK if scaling == "block" else PAD
    return [*(round_up(n, step) for n in rows[:-1]), padded(rows[-1])]


class Cache(NamedTuple):
    """FP8 weights that outlive a call, both ways round, in one region."""

    stats: View
    rowwise: tuple[Operand, ...]
    transposed: Operand
    num_bytes: int

    @classmethod
    def lay_out(cls, region: str, scaling: str, joins: bool, rows: Sequence[int], k: int) -> Cache:
        end, kind = 0, weight_scaling(scaling)

        def placed(view: View) -> View:
            nonlocal end
            start, end = end, end + round_up(view.span_bytes, ALIGNMENT_BYTES)
            return view._replace(offset=start)

        stats = placed(View.dense(region, 1, NUM_STATS, Type.FP32))

        def operand(*shape: int) -> Operand:
            grid = stats.take_cols(WEIGHT_SCALE, 1)
            if kind != "tensor" or (len(rows) > 1 and not joins):
                grid = placed(scale_grid(region, 0, kind, *shape))
            data = placed(View.dense(region, shape[0], shape[1], Type.E4M3))
            return Operand(data, Scales(kind, grid))

        total = sum(joined_rows(scaling, rows))
        rowwise = tuple(operand(n, padded(k)) for n in ([total] if joins else map(padded, rows)))
        return cls(stats, rowwise, operand(padded(k), total), end)


def activation_scaling(scaling: str) -> str:
    return "1x128" if scaling == "block" else scaling


def num_stats(scaling: str | None) -> int:
    """How many numbers precede the input's scales among the saved ones."""
    return NUM_STATS if scaling == "tensor" else 0


class Layer(NamedTuple):
    #: "column", "row", or "local" for a layer that is whole on this rank.
    kind: str
    #: None without sequence parallelism.
    shards: Shards | None
    #: "tensor", "row", "block", or None for 16-bit operands.
    scaling: str | None
    grad_type: Type
    out_type: Type
    margin: int
    options: Options
    #: Delayed scaling's amaxes.
    history: View | None = None
    #: Whether to measure the scales all the same, and only add to that history.
    measures: bool = False
    #: What forward leaves for backward, in the shapes of ``linear.saved_shapes``.
    saved_input: View | None = None
    saved_scales: View | None = None
    #: The norm of the input, whose statistics forward writes and backward reads; and its epsilon.
    norm: Normalized | None = None
    eps: float = 0.0
    #: Whether the weights are one matrix in forward too, as an MLP's gate and up projection are.
    joins: bool = False
    #: The history of such a gate. It gets the same amaxes, and shows when its weight is replaced.
    gate_history: View | None = None
    #: The weights, if an earlier call has quantised them.
    cache: Cache | None = None
    #: Static tensor scales for the input, one for each weight. The largest is used.
    input_scales: tuple[View, ...] = ()
    #: Whether no FP8 copy of the input is ever saved, since backward casts it again.
    casts_x_again: bool = False
    #: Whether ``options_for`` may turn fast accumulation on.
    fast_if_short: bool = False
    #: Whether wgrad has 16-bit operands although the other GEMMs are in FP8.
    wide_wgrad: bool = False

    def options_for(self, n: int, k: int) -> Options:
        """The options of a GEMM with a weight of [n, k], in forward or as dgrad takes it."""
        is_short = self.scaling in ("tensor", "row") and k <= _SHORT_K and n >= _WIDE_N
        return (
            self.options._replace(fast_accum=True)
            if is_short and self.fast_if_short
            else self.options
        )

    def scales_rows(self, topology: Topology, num_values: int) -> bool:
        """Whether forward gives each row of a matrix a scale, in place of one measured for all.

        Hopper's GEMMs take row scales at little cost, and they need no measuring pass. Backward
        takes the largest of them, which is the scale that measuring would have found.
        """
        is_measured = self.scaling == "tensor" and not self.history
        return is_measured and topology.hopper and num_values >= _LARGE_VALUES

    @property
    def input_shards(self) -> Shards | None:
        """The shards of an input that holds all ranks' tokens."""
        return self.shards if self.kind == "row" else None

    @property
    def output_shards(self) -> Shards | None:
        """The shards of an output that holds all ranks' tokens."""
        return self.shards if self.kind == "column" else None

    @property
    def compute_type(self) -> Type:
        """The operands' type when there is no scaling."""
        return Type.BF16 if self.out_type == Type.FP32 else self.out_type

    @property
    def activation_scaling(self) -> str:
        return activation_scaling(self.scaling or "tensor")

    @property
    def weight_scaling(self) -> str:
        return weight_scaling(self.scaling or "tensor")

    @property
    def weight_stats(self) -> View | None:
        """The saved numbers that the weights' cast writes: all but an amax that is observed."""
        if self.scaling != "tensor" or self.saved_scales is None:
            return None
        return self.saved_scales.take_cols(0, INPUT_AMAX if self.history else NUM_STATS)

    def saved(self) -> Operand | None:
        if not (self.saved_input and self.saved_scales):
            return None
        data, scaling = self.saved_input, self.activation_scaling
        start = self.saved_scales.take_cols(num_stats(scaling), 0)
        grid = scale_grid(start.region, start.offset, scaling, data.rows, data.cols)
        return Operand(data, Scales(scaling, grid))

    def kept_input_scale(self) -> Scales | None:
        """The input's tensor scale, if that is saved without its values."""
        saved = self.saved_scales
        if not (self.casts_x_again and saved and saved.cols > NUM_STATS):
            return None
        return Scales("tensor", saved.take_cols(NUM_STATS, 1))

    def saved_amax(self, role: int) -> View:
        assert self.saved_scales
        return self.saved_scales.take_cols(INPUT_AMAX if role == INPUT else WEIGHT_AMAX, 1)

    def delay(self, role: int, observed: View | None = None) -> casts.Delay | None:
        if self.history is None:
            return None
        row = None if self.measures else self.history.take_rows(role, 1).transposed()
        return casts.Delay(row, observed or self.saved_amax(role), self.margin)

    def weight_delay(self) -> casts.Delay | None:
        return self.delay(WEIGHT)

    def gate_amaxes(self) -> View | None:
        return self.gate_history and self.gate_history.take_rows(WEIGHT, 1).transposed()
