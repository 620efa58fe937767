"""Tables and a plot of the benchmark's rows."""

from __future__ import annotations

import importlib.util
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

from . import experts, experts_report, parallel_experts
from .cases import Row, Table


class Results(TypedDict):
    device: str
    rows: list[Row]
    notes: list[str]


#: The variant that a suite's others are compared with: the first of these that it has.
_BASELINES = ("scaled_mm", "torchao", "nccl", "async_tp", "bf16_sequential", "bf16", "plain")
#: The suites that look for cliffs, and what they allow: a factor on bf16's time, plus microseconds.
_BOUNDS = {"sweep_gemm": (1.1, 1.5), "sweep_layer": (1.25, 0.0), "decode": (1.0, 0.0)}
_WORST_CASES = 5
#: A sweep of more shapes prints only its worst cases.
_MOST_LISTED = 40
_PLOTTED = {
    "sequential": "#9e9e9e",
    "nccl": "#616161",
    "per_shard": "#e69f00",
    "async_tp": "#e69f00",
    "split": "#56b4e9",
    "auto": "#0072b2",
}


class _MissingRowError(ValueError):
    """A table has a gap."""


def load(path: Path) -> Results:
    try:
        raw = json.loads(path.read_text())
        results = Results(device=raw["device"], rows=raw["rows"], notes=raw.get("notes", []))
        tables(results)
    except _MissingRowError as error:
        raise ValueError(f"cannot report on {path}: {error}") from None
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        raise ValueError(
            f"cannot read {path} ({error!r}). Give a file that --json wrote."
        ) from None
    return results


def _grouped(rows: Sequence[Row]) -> dict[tuple[str, str], Table]:
    groups: dict[tuple[str, str], Table] = {}
    for row in rows:
        table = groups.setdefault((row["suite"], row["link"]), {})
        table.setdefault(tuple(row["shape"]), {})[row["variant"]] = row
    return groups


def _limit(variants: dict[str, Row]) -> float:
    """The longer of the unsplit GEMM alone and the link alone."""
    return max(variants[name]["us"] for name in ("gemm", "link") if name in variants)


def _aligned(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )


def _timings(table: Table, sizes: str = "tokens x N x K") -> str:
    names = list(next(iter(table.values())))
    lines = [[f"us; {sizes}", *names]]
    for shape, variants in table.items():
        lines.append([" x ".join(map(str, shape)), *(f"{variants[n]['us']:.1f}" for n in names)])

    def summarise(title: str, reference: Callable[[dict[str, Row], str], float]) -> None:
        cells = [
            f"{statistics.geometric_mean(reference(v, n) / v[n]['us'] for v in table.values()):.3f}"
            if n != "link"
            else ""
            for n in names
        ]
        lines.append([title, *cells])

    if "link" in names:
        summarise("score, geometric mean", lambda variants, _: _limit(variants))
    elif baseline := next((name for name in _BASELINES if name in names), None):
        summarise(f"speed against {baseline}", lambda variants, _: variants[baseline]["us"])
    if symmetric := [name for name in names if name.startswith("symm_mem")]:
        summarise(
            "speed against the better symm_mem",
            lambda variants, _: min(variants[name]["us"] for name in symmetric),
        )
    host = [statistics.median(v[n].get("host_us", 0) for v in table.values()) for n in names]
    lines.append(["host time, median", *(f"{us:.0f}" for us in host)])
    return _aligned(lines)


def _blocks(table: Table) -> str:
    """The timings; then this library's MLP against each of its rivals, as geometric means."""
    names = list(next(iter(table.values())))
    pairs = [(name.removeprefix("te_"), name) for name in names if name.startswith("te_")]
    pairs += [("tensor", "torchao"), ("tensor", "bf16"), ("fused", "separate")]
    lines = [["", "speed", "host time", "saved bytes"]]

    def ratio(key: str, name: str, other: str) -> str:
        figures: list[Any] = [(v[name].get(key), v[other].get(key)) for v in table.values()]
        if not all(map(all, figures)):
            return "-"
        return f"{statistics.geometric_mean(a / b for a, b in figures):.3f}"

    for ours, rival in (pair for pair in pairs if set(pair) <= set(names)):
        shares = (ratio(key, ours, rival) for key in ("host_us", "saved_bytes"))
        lines.append([f"{ours} against {rival}", ratio("us", rival, ours), *shares])
    return f"{_timings(table, 'tokens x hidden x FFN')}\n\n{_aligned(lines)}"


def _cliffs(table: Table, factor: float, allowance_us: float) -> str:
    """For each variant, how often it exceeds the bound, and where it comes off worst."""
    bound = f"{factor:g} x bf16" + (f" + {allowance_us:g} us" if allowance_us else "")
    summary = [["", "speed against bf16", f"over {bound}"]]
    worst = [["worst cases", "tokens x N x K", "us", "bf16", "time / bf16", "time / bound"]]
    for name in (name for name in next(iter(table.values())) if name != "bf16"):
        cases = []
        for shape, variants in table.items():
            us, bf16 = variants[name]["us"], variants["bf16"]["us"]
            cases.append((us / (factor * bf16 + allowance_us), shape, us, bf16))
        speed = statistics.geometric_mean(bf16 / us for _, _, us, bf16 in cases)
        over = sum(share > 1 for share, *_ in cases)
        summary.append([name, f"{speed:.3f}", f"{over} of {len(cases)}"])
        for share, shape, us, bf16 in sorted(cases, reverse=True)[:_WORST_CASES]:
            figures = f"{us:.1f}", f"{bf16:.1f}", f"{us / bf16:.2f}", f"{share:.2f}"
            worst.append([name, " x ".join(map(str, shape)), *figures])
    return f"{_aligned(summary)}\n\n{_aligned(worst)}"


def _body(suite: str, link: str, table: Table) -> str:
    if suite in experts.SUITES.values():  # Its table may have gaps.
        return "\n\n".join(map(_aligned, experts_report.training(table)))
    if suite == parallel_experts.SUITE and link == "model":
        return _aligned(experts_report.modelled(table))
    _check_complete(suite, link, table)
    if suite == parallel_experts.SUITE:
        return _timings(table, experts_report.SIZES)
    if suite == "experts_decode":
        return _aligned(experts_report.decoding(table))
    if suite == "cast":
        return _bandwidths(table)
    if suite == "mlp":
        return _blocks(table)
    if suite not in _BOUNDS:
        return _timings(table)
    cliffs = _cliffs(table, *_BOUNDS[suite])
    return cliffs if len(table) > _MOST_LISTED else f"{_timings(table)}\n\n{cliffs}"


def _bandwidths(table: Table) -> str:
    lines = [["kernel", "us", "TB/s", "of a copy"]]
    for variants in table.values():
        rates = {name: row.get("bytes", 0) / row["us"] / 1e6 for name, row in variants.items()}
        lines += [
            [name, f"{variants[name]['us']:.1f}", f"{rate:.2f}", f"{rate / rates['copy']:.0%}"]
            for name, rate in rates.items()
        ]
    return _aligned(lines)


def _check_complete(suite: str, link: str, table: Table) -> None:
    """The first shape's variants are a table's columns; the casts are compared with a copy."""
    needed = ["copy"] if suite == "cast" else next(iter(table.values()))
    for shape, variants in table.items():
        if missing := [name for name in needed if name not in variants]:
            raise _MissingRowError(
                f"the {suite} suite (link: {link}) has no row for {', '.join(missing)} at "
                f"{'x'.join(map(str, shape))}. Time that shape again, or remove its other rows."
            )


def tables(results: Results) -> str:
    parts = [results["device"]]
    for (suite, link), table in _grouped(results["rows"]).items():
        title = (
            suite
            if link == "none" and suite not in ("all_gather", "reduce_scatter")
            else f"{suite}, link: {link}"
        )
        parts.append(f"{title}\n{_body(suite, link, table)}")
    return "\n\n".join([*parts, *results["notes"]])


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Run `pip install matplotlib`.")


def plot(results: Results, path: Path) -> None:
    """Each method's share of the limit, on real ranks or else on the last link that was timed."""
    from matplotlib.figure import Figure

    groups = _grouped(results["rows"])
    panels = {
        suite: (link, t) for (suite, link), t in groups.items() if "split" in next(iter(t.values()))
    }
    if not panels:
        raise ValueError("--plot draws the all_gather and reduce_scatter suites. Run one of them.")
    figure = Figure(figsize=(5.5 * len(panels), 3.8), layout="constrained")
    grid = figure.subplots(1, len(panels), squeeze=False, sharey=True)[0]
    for axes, (suite, (link, table)) in zip(grid, panels.items(), strict=True):
        names = [name for name in _PLOTTED if name in next(iter(table.values()))]
        width = 0.8 / len(names)
        for index, name in enumerate(names):
            places = [column - 0.4 + (index + 0.5) * width for column in range(len(table))]
            scores = [_limit(variants) / variants[name]["us"] for variants in table.values()]
            axes.bar(places, scores, width, label=name, color=_PLOTTED[name])
        axes.set_xticks(range(len(table)), [f"{m}\nx {n}\nx {k}" for m, n, k in table], fontsize=8)
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set_title(f"{suite}, {'modelled NVLink' if link == 'model' else link}", fontsize=10)
    grid[0].set_ylabel("limit / time (1: communication is free)")
    figure.legend(
        *grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
    )
    figure.suptitle(results["device"], fontsize=10)
    figure.savefig(path, dpi=110)
