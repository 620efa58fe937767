"""The cells of the experts' tables."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence

from .cases import Row, Table
from .experts import CACHED, OURS
from .parallel_experts import DISPATCH, METHODS

Lines = list[list[str]]
SIZES = "tokens x top_k x experts x hidden x FFN"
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
    shapes, parts = [*map(_label, table)], [[[f"Shapes are {SIZES}."]]]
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


def modelled(table: Table) -> Lines:
    """A shape is a column: first the times, and then how ``auto`` compares."""
    times = [{name: row["us"] for name, row in variants.items()} for variants in table.values()]
    lines = [[f"ms; {SIZES}", *map(_label, table), "geometric mean"]]
    for name in dict.fromkeys(name for each in times for name in each):
        cells = (f"{each[name] / 1e3:.2f}" if name in each else "-" for each in times)
        lines.append([name, *cells, ""])
    references = {
        "the longer of compute and link": [max(each["compute"], each["link"]) for each in times],
        "sequential": [each["sequential"] for each in times],
    }
    rivals = [each.keys() - {*METHODS, "compute", "link", DISPATCH} for each in times]
    if all(rivals):
        references["the fastest rival plus dispatch"] = [
            min(each[name] for name in names) + each[DISPATCH]
            for each, names in zip(times, rivals, strict=True)
        ]
    for title, others in references.items():
        speeds = [other / each["auto"] for other, each in zip(others, times, strict=True)]
        cells = (f"{each:.3f}" for each in (*speeds, statistics.geometric_mean(speeds)))
        lines.append([f"auto against {title}", *cells])
    return lines


def decoding(table: Table) -> Lines:
    lines, shares = [[f"us; {SIZES}", "block", "limit", "share of the limit"]], []
    for shape, variants in table.items():
        us, limit = variants["block"]["us"], variants["limit"]["us"]
        shares.append(limit / us)
        lines.append([_label(shape), f"{us:.1f}", f"{limit:.1f}", f"{shares[-1]:.3f}"])
    return [*lines, ["geometric mean", "", "", f"{statistics.geometric_mean(shares):.3f}"]]
