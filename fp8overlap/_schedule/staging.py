"""Copies between the caller's matrices and the form that GEMMs need: padded, aligned, in order."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from .builder import Builder
from .memory import Segments, Type, View
from .shards import Shards
from .steps import MAIN, Move

GEMM_ALIGNMENT_BYTES = 16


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
