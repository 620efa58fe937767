"""A library that is missing or fails is left out of a race, and the report says so."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import TypeVar

from fp8overlap._cli.bench.rivals import describe_failure
from fp8overlap._cli.bench.world import of_all_ranks

T = TypeVar("T")


def is_installed(package: str, notes: list[str]) -> bool:
    if importlib.util.find_spec(package):
        return True
    notes.append(f"{package} is not installed, so it is not timed.")
    return False


def if_it_runs(what: str, make: Callable[[], dict[str, T]], notes: list[str]) -> dict[str, T]:
    """The variants that ``make`` builds and tries out; or none, if it raises on any rank."""
    variants, reason = {}, None
    try:
        variants = make()
    except Exception as error:
        reason = describe_failure(error)
    if reason := next(filter(None, of_all_ranks(reason)), None):
        notes.append(f"{what} does not run here: {reason}")
        return {}
    return variants
