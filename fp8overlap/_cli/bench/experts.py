"""The ``experts`` suite: a mixture's experts, forward and backward, in eager mode.

The host gets no head start, so a variant that waits for the device pays for that.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Mapping
from typing import TypedDict

import torch

from ..._nn.grouped_run import experts
from ..._nn.recipe import Recipe
from ..._nn.weight_cache import cache_weights
from . import timing
from .cases import FP8_TOLERANCE, GRADIENT_TOLERANCE, Job, Row, Selection, relative_error
from .mixtures import Contender, Entry, MixtureShape, Problem, skewed_shape
from .rivals import describe_failure

#: This library's variants and their scalings. Any other variant is a rival.
OURS = {
    "tensor": "tensor",
    "tensor_cached": "tensor",
    "row": "row",
    "block": "block",
    "16_bits": None,
}
#: The names of variants that keep their FP8 weights between steps end in this.
CACHED = "_cached"
#: The rows' suite for each routing.
SUITES = {"usual": "experts", "skewed": "experts_skewed"}
CALLS = 2

_MEMORY_NOTE = (
    "In the experts suite, the peak counts the output and the gradients. Neither it nor the saved "
    "bytes count the inputs, the weights or cached FP8 weights. Errors are against FP32."
)
_SKEWED_NOTE = (
    "In experts_skewed one expert gets half of all rows. No token names it twice, so top_k is at "
    "most 2, and more tokens make up the rows."
)


class _Figures(TypedDict):
    peak_bytes: int
    saved_bytes: int
    output_error: float
    gradient_error: float


def jobs(selection: Selection, notes: list[str]) -> list[Job]:
    notes.append(_MEMORY_NOTE)
    result: list[Job] = []
    for routing in dict.fromkeys(selection.routings):
        shapes = selection.mixtures()
        if routing == "skewed":
            notes.append(_SKEWED_NOTE)
            shapes = list(dict.fromkeys(map(skewed_shape, shapes)))
        result += [functools.partial(time_mixture, s, routing, selection, notes) for s in shapes]
    return result


def _ours(problem: Problem, name: str, cache: contextlib.ExitStack) -> Contender:
    """A cached variant leaves ``cache_weights`` open in ``cache``, until its turn is over."""
    arguments, recipe, is_cached = problem[:5], Recipe(OURS[name]), name.endswith(CACHED)

    def forward() -> torch.Tensor:
        if is_cached:
            cache.enter_context(cache_weights())
        return experts(*arguments, recipe=recipe)

    return Contender(forward, [problem.gate_up_proj, problem.down_proj])


def _backward(problem: Problem, contender: Contender, out: torch.Tensor) -> list[torch.Tensor]:
    leaves = [problem.x, problem.expert_weights, *contender.weights]
    return [*torch.autograd.grad(out, leaves, problem.grad)]


def step(problem: Problem, contender: Contender) -> list[torch.Tensor]:
    """Returns the output and the gradients."""
    out = contender.forward()
    return [out.detach(), *_backward(problem, contender, out)]


def _examine(problem: Problem, contender: Contender, right: list[torch.Tensor]) -> _Figures:
    """The memory and the errors of a step, after a first one that compiles and fills caches."""
    step(problem, contender)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = contender.forward()
    saved_bytes = torch.cuda.memory_allocated() - before - out.nbytes
    grad_x, grad_factors, *grad_weights = _backward(problem, contender, out)
    peak_bytes = torch.cuda.max_memory_allocated() - before
    if (count := len(grad_weights) // 2) > 1:
        grad_weights = [torch.stack(grad_weights[:count]), torch.stack(grad_weights[count:])]
    results = [out.detach(), grad_x, grad_factors, *grad_weights]
    errors = torch.tensor([*map(relative_error, results, right)])
    return _Figures(
        peak_bytes=peak_bytes,
        saved_bytes=saved_bytes,
        output_error=round(errors[0].item(), 5),
        gradient_error=round(errors[1:].max().item(), 5),  # Unlike Python's max, it keeps a NaN.
    )


def free_memory() -> None:
    gc.collect()  # The last shape's rivals hold gigabytes in reference cycles.
    torch.cuda.empty_cache()


def verified(
    problem: Problem,
    entries: Mapping[str, Entry],
    shape: str,
    notes: list[str],
    cache: contextlib.ExitStack | None = None,
) -> tuple[dict[str, timing.Variant], dict[str, _Figures]]:
    """The steps of the entries that run and are right, and their figures."""
    right, figures = problem.right_results(), {}
    steps: dict[str, timing.Variant] = {}
    for name, entry in entries.items():
        try:
            with cache or contextlib.nullcontext():
                contender = entry()
                figures[name] = _examine(problem, contender, right)
        except Exception as error:
            if name in OURS:
                raise
            notes.append(f"{name} does not run on {shape}: {describe_failure(error)}")
            continue
        errors = figures[name]["output_error"], figures[name]["gradient_error"]
        if errors[0] <= FP8_TOLERANCE and errors[1] <= GRADIENT_TOLERANCE:
            steps[name] = functools.partial(step, problem, contender)
        else:
            notes.append(
                f"{name} is WRONG on {shape}, so it is not timed: its output errs by "
                f"{errors[0]:.3g}, and its worst gradient by {errors[1]:.3g}."
            )
    return steps, figures


def time_mixture(
    shape: MixtureShape, routing: str, selection: Selection, notes: list[str], device: str = "cuda"
) -> list[Row]:
    free_memory()
    problem, cache = Problem.draw(shape, routing, device), contextlib.ExitStack()
    entries: dict[str, Entry] = {n: functools.partial(_ours, problem, n, cache) for n in OURS}
    entries |= selection.rivals.experts(problem, notes)
    steps, figures = verified(problem, entries, str(shape), notes, cache)
    with cache:  # Each turn starts with a call that is not timed, which fills the cache again.
        timings = timing.race(
            steps, selection.rounds, head_start_ms=0, calls=CALLS, before=cache.close
        )
    rows = timing.rows(SUITES[routing], shape, "none", timings)
    return [{**row, **figures[row["variant"]]} for row in rows]
