"""Process-wide switches: the debugging flag, autotuning and replays."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath

import torch


def _switch(name: str, default: bool, variables: Mapping[str, str] = os.environ) -> bool:
    text = variables.get(name, "").strip().lower()
    if text in ("1", "true", "on", "yes"):
        return True
    if text in ("0", "false", "off", "no"):
        return False
    if text:
        raise ValueError(
            f"{name} is {variables[name]!r}; it must be 0 or 1. Set it so or unset it."
        )
    return default


def _algorithm_ids(name: str, variables: Mapping[str, str]) -> tuple[int, ...]:
    words = variables.get(name, "").replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise ValueError(
            f"{name} is {variables[name]!r}; it must list cuBLASLt algorithm ids, as in 66,67. "
            "FP8OVERLAP_DEBUG_ALIGNMENT=1 prints the ids in use."
        )
    return tuple(map(int, words))


def has_one_queue() -> bool:
    """Whether the driver puts all streams of this process into one hardware queue."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


@dataclasses.dataclass
class Settings:
    debug: bool
    autotune: bool
    excluded_algorithms: tuple[int, ...]
    #: Whether calls that repeat are replayed as CUDA graphs.
    replay: bool
    #: Goes up with each change that makes prepared plans pick their algorithms again.
    generation: int = 0
    #: See ``withholding``.
    withholds_hopper_kernels: bool = False
    withholds_cublas_scales: bool = False


def _read(variables: Mapping[str, str]) -> Settings:
    return Settings(
        debug=_switch("FP8OVERLAP_DEBUG_ALIGNMENT", False, variables),
        autotune=_switch("FP8OVERLAP_AUTOTUNE", True, variables),
        excluded_algorithms=_algorithm_ids("FP8OVERLAP_EXCLUDE_ALGORITHMS", variables),
        replay=_switch("FP8OVERLAP_REPLAY", True, variables),
    )


def why_invalid(variables: Mapping[str, str]) -> str:
    """The error that importing the library raises under these variables; empty if none."""
    try:
        _read(variables)
    except ValueError as error:
        return str(error)
    return ""


def _is_the_command() -> bool:
    """Whether this process runs ``fp8overlap ...`` or ``python -m fp8overlap ...``."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m" and len(sys.orig_argv) > len(sys.argv):
        # Python is still importing the package, and has not yet put its name into argv.
        program = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    path = PurePath(program)
    return path.name == "fp8overlap" or path.parts[-2:] == ("fp8overlap", "__main__.py")


# The command imports the package before it can print anything, so it reports bad values itself.
current = _read({} if why_invalid(os.environ) and _is_the_command() else os.environ)


def autotunes() -> bool:
    """Whether timings may decide anything now."""
    return current.autotune and not torch.are_deterministic_algorithms_enabled()


@contextlib.contextmanager
def debug_alignment(enabled: bool = True) -> Iterator[None]:
    """Prints every step of every call to stderr, and waits for each before the next.

    The lines show each pointer with its alignment, the leading dimensions, the workspace and the
    algorithm. An asynchronous CUDA fault is raised at the step that caused it. The flag holds for
    all threads, so it covers backward passes. Ranks need not agree on it.
    """
    previous, current.debug = current.debug, enabled
    try:
        yield
    finally:
        current.debug = previous


@contextlib.contextmanager
def withholding(*, hopper_kernels: bool, cublas_scales: bool) -> Iterator[None]:
    """Does without the Hopper kernels, without cuBLASLt's row and block scales, or without both.

    It is for tests and the benchmark. Buffers and plans keep what they found on their first use.
    """
    current.withholds_hopper_kernels, current.withholds_cublas_scales = (
        hopper_kernels,
        cublas_scales,
    )
    try:
        yield
    finally:
        current.withholds_hopper_kernels = current.withholds_cublas_scales = False


def configure_gemm(
    *, autotune: bool | None = None, exclude_algorithms: Iterable[int] | None = None
) -> None:
    """Sets how a GEMM's algorithm is chosen from now on. ``None`` keeps a setting.

    Args:
        autotune: whether to time a GEMM's candidates, and the strategies of "auto". Turned off
            before any buffer is set up, bits repeat between runs that find the same kind of link.
        exclude_algorithms: ids never to use, as ``debug_alignment`` prints them.
    """
    if exclude_algorithms is not None:
        ids = tuple(exclude_algorithms)
        if not all(isinstance(each, int) and 0 <= each < 2**31 for each in ids):
            raise ValueError(
                f"configure_gemm: exclude_algorithms is {exclude_algorithms!r}; it must hold "
                "cuBLASLt algorithm ids, as in [66]. debug_alignment() prints the ids in use."
            )
        current.excluded_algorithms = ids
    if autotune is not None:
        current.autotune = bool(autotune)
    current.generation += 1
