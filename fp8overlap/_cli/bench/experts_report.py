"""The cells of the experts' tables."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence

from .cases import Row, Table
from .experts import CACHED, OURS

Lines = list[list[str]]
_SIZES = "tokens x top_k x experts x hidden x FFN"
#: Each table's title, and the text of a row's cell.
_FIGURES: dict[str, Callable[[Row], str]] = {
    "ms": lambda row: f"{row['us'] / 1e3:.2f}",
    "peak, saved MiB": lambda row: f"{row['peak_bytes'] >> 20}, {row['saved_bytes'] >> 20}",
    "error: output, gradient": "{0[output_error]:.4f}, {0[gradient_error]:.4f}".format,
}


def _label(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _speed(name: str, variants: Mapping[str, Row]) -> float | None:
    """Against the fastest rival. One that caches its weights counts only if ``name`` does."""
    rivals = [
        row["us"]
        for rival, row in variants.items()
        if rival not in OURS and (name.endswith(CACHED) or not rival.endswith(CACHED))
    ]
    return min(rivals) / variants[name]["us"] if rivals and name in variants else None


def training(table: Table) -> list[Lines]:
    """A shape is a column. A variant that failed or was wrong on it has a dash there."""
    names = dict.fromkeys(name for variants in table.values() for name in variants)
    shapes, parts = [*map(_label, table)], [[[f"Shapes are {_SIZES}."]]]
    for title, cell in _FIGURES.items():
        lines = [[n, *(cell(v[n]) if n in v else "-" for v in table.values())] for n in names]
        parts.append([[title, *shapes], *lines])
    if names.keys() - OURS:
        parts.append([["speed against the fastest rival", *shapes, "geometric mean"]])
        for name in OURS:
            speeds = [_speed(name, variants) for variants in table.values()]
            mean = statistics.geometric_mean(filter(None, speeds)) if all(speeds) else None
            parts[-1].append([name, *(f"{each:.3f}" if each else "-" for each in (*speeds, mean))])
    return parts


def decoding(table: Table) -> Lines:
    lines, shares = [[f"us; {_SIZES}", "block", "limit", "share of the limit"]], []
    for shape, variants in table.items():
        us, limit = variants["block"]["us"], variants["limit"]["us"]
        shares.append(limit / us)
        lines.append([_label(shape), f"{us:.1f}", f"{limit:.1f}", f"{shares[-1]:.3f}"])
    return [*lines, ["geometric mean", "", "", f"{statistics.geometric_mean(shares):.3f}"]]
