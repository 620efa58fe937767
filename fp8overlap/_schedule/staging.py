"""Copies between the caller's matrices and the form that GEMMs need: padded, aligned, in order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from .builder import Builder
from .memory import Operand, Segments, Type, View, round_up
from .shards import Shards
from .steps import MAIN, Move, Product, Reduce

GEMM_ALIGNMENT_BYTES = 16
#: The layers pad N and K to multiples of this.
PAD = 16


def padded(size: int) -> int:
    return round_up(size, PAD)


def fits(builder: Builder, view: View, rows: int, cols: int, type: Type) -> bool:
    """Whether a GEMM can use a view as it is, as a matrix of that shape and type."""
    return (
        (view.rows, view.cols, view.type, view.col_stride) == (rows, cols, type, 1)
        and view.row_stride >= cols
        and not (view.offset | view.row_stride * type.size) % GEMM_ALIGNMENT_BYTES
        and view.region not in builder.misaligned
    )


def into_shard_order(source: View, target: View, shards: Shards | None) -> list[Move]:
    """The moves that fill ``target`` from a matrix in sequence order."""
    if not (shards and shards.interleaves):
        return [Move(Segments(source), Segments(target))]
    return [
        Move(shards.in_sequence_order(source, rank), Segments(target.take_rows(*shards.span(rank))))
        for rank in range(len(shards.rows))
    ]


def in_shard_order(builder: Builder, view: View, shards: Shards | None) -> View:
    """A matrix in sequence order, copied into shard order if the two differ."""
    if not (shards and shards.interleaves):
        return view
    copy = builder.matrix(view.rows, view.cols, view.type)
    builder.repack(MAIN, into_shard_order(view, copy, shards))
    return copy


def for_gemm(
    builder: Builder, view: View, rows: int, cols: int, type: Type, shards: Shards | None = None
) -> View:
    """The view if it ``fits`` and needs no reordering; otherwise a copy, padded with zeros."""
    if fits(builder, view, rows, cols, type) and not (shards and shards.interleaves):
        return view
    copy = builder.matrix(rows, cols, type)
    builder.repack(MAIN, into_shard_order(view, copy, shards))
    return copy


@contextlib.contextmanager
def written_padded(
    builder: Builder, outs: Sequence[View], cols: Sequence[int]
) -> Iterator[list[View]]:
    """Outputs of those widths for the block to write. At its end the padding is cut off."""
    staged = [
        out if fits(builder, out, out.rows, n, out.type) else builder.matrix(out.rows, n, out.type)
        for out, n in zip(outs, cols, strict=True)
    ]
    yield staged
    pairs = zip(staged, outs, strict=True)
    builder.repack(MAIN, [Move(Segments(a), Segments(b)) for a, b in pairs if a != b])


def gemm_onto(
    builder: Builder, addend: View | None, x: Operand, product: Product, fast_accum: bool
) -> None:
    """A GEMM that adds its product to a matrix of any strides and type."""
    out, bias = product.out, product.bias
    if addend:
        builder.repack(MAIN, [Move(Segments(addend), Segments(out))])
    product = product._replace(bias=bias and for_gemm(builder, bias, 1, out.cols, out.type))
    builder.gemm(MAIN, x, product, fast_accum, accumulate=addend is not None)


@contextlib.contextmanager
def added_to(builder: Builder, addend: View | None, out: View, type: Type) -> Iterator[View]:
    """A matrix of that type for the block to write. At its end ``out`` is that plus ``addend``.

    ``out`` must fit a GEMM, and without an addend it must have that type.
    """
    # Not in place: copies to the peers may still be reading the block's result.
    result = builder.matrix(out.rows, out.cols, type) if addend else out
    yield result
    if addend and out.num_bytes:
        parts = Operand(for_gemm(builder, addend, out.rows, out.cols, addend.type)), Operand(result)
        builder.add(Reduce(MAIN, parts, (None, None), None, out))


@contextlib.contextmanager
def written_in_shard_order(
    builder: Builder, outs: Sequence[View], shards: Shards
) -> Iterator[Sequence[View]]:
    """Outputs for the block to write in shard order. At its end they are in sequence order."""
    if not shards.interleaves:
        yield outs
        return
    staged = [builder.matrix(out.rows, out.cols, out.type) for out in outs]
    yield staged
    pairs = zip(outs, staged, strict=True)
    moves = [move for out, each in pairs for move in into_shard_order(out, each, shards)]
    builder.repack(MAIN, [Move(target, source) for source, target in moves])
