"""A layer's weights as the operands of its GEMMs: as they lie for forward, transposed for dgrad.

For dgrad several weights act as one whose rows are theirs, each starting on a scale block. If the
layer ``joins`` them, they do so in forward too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from . import casts, staging
from .builder import Builder
from .layer import WEIGHT_AMAX, WEIGHT_SCALE, Layer, joined_rows
from .memory import BLOCK, SCRATCH, Operand, Scales, Segments, Type, View, round_up
from .staging import PAD, padded
from .steps import MAIN, Cast, CastJob, Move, Product, Target


class Weights:
    """The weights of one layer in one pass. They may be FP8 already.

    A weight that needs no cast is padded to a multiple of ``row_step`` rows for the forward GEMM.
    """

    def __init__(
        self, builder: Builder, layer: Layer, given: Sequence[Operand], row_step: int = PAD
    ) -> None:
        self.builder, self.layer, self.given, self._row_step = builder, layer, given, row_step
        self.k = padded(given[0].data.cols)
        self.ns = joined_rows(layer.scaling, [weight.data.rows for weight in given])
        #: Each weight's first row in the joined weight, and its number of rows.
        self.spans = [(sum(self.ns[:index]), n) for index, n in enumerate(self.ns)]
        self._are_cast = bool(layer.scaling) and given[0].scales is None
        self._are_one = layer.joins or len(given) == 1
        is_regular = not layer.cache and all(weight.data.rows % BLOCK == 0 for weight in given)
        self._scales_rows = is_regular and layer.scales_rows(
            builder.topology, sum(self.ns) * self.k
        )

    @functools.cached_property
    def operands(self) -> Sequence[Operand]:
        """One for each forward GEMM. They hold their values once ``cast`` has been called."""
        builder, layer = self.builder, self.layer
        if layer.cache:
            return layer.cache.rowwise
        if not self._are_cast:
            return [self._padded(weight) for weight in self._adjoined()]
        ns = [sum(self.ns)] if layer.joins else [padded(w.data.rows) for w in self.given]
        scaling = "row" if self._scales_rows else layer.weight_scaling
        results = [builder.quantized(n, self.k, Type.E4M3, scaling) for n in ns]
        kept = None if self._scales_rows else self._kept_scale()
        return [results[0]._replace(scales=kept)] if kept else results

    @property
    def cast_bytes(self) -> int:
        """About what ``cast`` moves. It is the same on all ranks, whatever they have cached."""
        return 3 * sum(self.ns) * self.k if self._are_cast else 0

    def cast(self) -> None:
        """Fills ``operands``, and the weights' part of the saved scales."""
        layer, stats = self.layer, self.layer.weight_stats
        if layer.cache and stats:
            self.builder.repack(MAIN, [Move(Segments(layer.cache.stats), Segments(stats))])
        elif self._are_cast and self._scales_rows:
            self._cast_by_row(stats)
        elif self._are_cast and not layer.cache:
            self._cast_rowwise(layer.weight_delay(), stats)

    def fill_cache(self) -> None:
        """Its scales are measured, since it serves passes that have different histories."""
        cache = self.layer.cache
        assert cache
        delay = casts.Delay(None, cache.stats.take_cols(WEIGHT_AMAX, 1), margin=0)
        is_tensor = self.layer.scaling == "tensor"
        self._cast_rowwise(delay if is_tensor else None, cache.stats)
        self._cast_transposed(cache.transposed, is_scaled=is_tensor and self._are_one)

    def products(self, biases: Sequence[View | None], out: View) -> list[Product]:
        """The GEMMs that fill ``out``, whose columns are the rows of the joined weight."""
        builder, bias = self.builder, None
        if present := next(filter(None, biases), None):
            bias = builder.matrix(1, out.cols, out.type)
            sources = (Segments(each or present.take_cols(0, 0)) for each in biases)
            targets = (Segments(bias.take_cols(*span)) for span in self.spans)
            builder.repack(MAIN, map(Move, sources, targets))
        spans = [(s[0], w.data.rows) for s, w in zip(self.spans, self.operands, strict=False)]
        if out.region != SCRATCH:  # Nothing reads the columns between two GEMMs', but hooks may.
            gaps = (out.take_cols(sum(a), b[0] - sum(a)) for a, b in itertools.pairwise(spans))
            nothing = Segments(out.take_cols(0, 0))
            builder.repack(MAIN, [Move(nothing, Segments(gap)) for gap in gaps])
        return [
            Product(weight, bias and bias.take_cols(*span), out.take_cols(*span))
            for weight, span in zip(self.operands, spans, strict=True)
        ]

    @functools.cached_property
    def transposed(self) -> Operand:
        """The joined weight for dgrad. Its steps are queued when it is first asked for."""
        builder, layer = self.builder, self.layer
        if layer.cache:
            return layer.cache.transposed
        if layer.scaling:
            result = builder.quantized(self.k, sum(self.ns), Type.E4M3, layer.weight_scaling)
            kept = self._kept_scale()
            result = result._replace(scales=kept) if kept else result
            self._cast_transposed(result, is_scaled=bool(kept))
            return result
        shape, weights = (sum(self.ns), self.k, layer.compute_type), self._adjoined()
        if len(weights) == 1:
            return Operand(staging.for_gemm(builder, weights[0].data, *shape).transposed())
        joined = builder.matrix(*shape)
        targets = (Segments(joined.take_rows(*span)) for span in self.spans)
        builder.repack(MAIN, map(Move, (Segments(weight.data) for weight in weights), targets))
        return Operand(joined.transposed())

    def _kept_scale(self) -> Scales | None:
        """Where forward leaves the one tensor scale, so that backward need not measure."""
        stats = self.layer.weight_stats
        if not (stats and self._are_cast and self._are_one):
            return None
        return Scales("tensor", stats.take_cols(WEIGHT_SCALE, 1))

    def _adjoined(self) -> Sequence[Operand]:
        """The weights as one, if they are to be joined and lie that way already."""
        pairs = zip(self.given, self.spans, strict=True)
        whole = self.given[0].take_rows(0, self.spans[-1][0] + self.given[-1].data.rows)
        lie_so = all(whole.take_rows(start, w.data.rows) == w for w, (start, _) in pairs)
        return [whole] if self.layer.joins and lie_so else self.given

    def _padded(self, weight: Operand) -> Operand:
        (data, scales), rows = weight, round_up(weight.data.rows, self._row_step)
        if scales and scales.scaling in ("row", "1x128") and rows > scales.grid.rows:
            grid = staging.for_gemm(self.builder, scales.grid, rows, scales.grid.cols, Type.FP32)
            scales = scales._replace(grid=grid)
        type = data.type if scales else self.layer.compute_type
        return Operand(staging.for_gemm(self.builder, data, rows, self.k, type), scales)

    def _rowwise_parts(self) -> list[casts.Part]:
        results = self.operands
        if self.layer.joins:
            results = [results[0].take_rows(*span) for span in self.spans]
        return [casts.Part(*each) for each in zip(self.given, results, strict=True)]

    def _cast_by_row(self, stats: View | None) -> None:
        """Row scales in place of a tensor scale. ``stats`` gets that all the same, and zeros."""
        for part in self._rowwise_parts():
            casts.quantize(self.builder, [part])
        if stats and (scales := self.operands[0].scales):
            others = stats.take_cols(WEIGHT_AMAX, stats.cols - WEIGHT_AMAX)
            casts.keep_largest(self.builder, scales.grid, stats.take_cols(WEIGHT_SCALE, 1), others)

    def _cast_rowwise(self, delay: casts.Delay | None, reset: View | None) -> None:
        parts = self._rowwise_parts()
        if delay and delay.history:
            parts[0] = parts[0]._replace(history=self.layer.gate_amaxes())
        casts.quantize(self.builder, parts, apart=not self._are_one, delay=delay, reset=reset)

    def _cast_transposed(self, result: Operand, is_scaled: bool) -> None:
        pairs = [(w, result.take_cols(*s)) for w, s in zip(self.given, self.spans, strict=True)]
        if is_scaled:
            jobs = tuple(CastJob(weight, None, Target(part, given=True)) for weight, part in pairs)
            self.builder.add(Cast(MAIN, jobs, power_of_two=True))
        else:
            casts.quantize(self.builder, [casts.Part(weight, None, part) for weight, part in pairs])
