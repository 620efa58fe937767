"""Turns all ranks' findings into one table and an exit status."""

from __future__ import annotations

from collections.abc import Sequence

from .sweep import NO_CHOICE, Case, Findings

_MAX_LISTED = 20


def summarize(
    description: str, findings: Sequence[Findings], named: Sequence[tuple[str, str]]
) -> tuple[str, int]:
    """``named`` has the flags' values that were asked for by name, each with its flag."""
    mine = findings[0]
    cases = [case for case in mine.errors if all(case in each.errors for each in findings)]
    faults = {case: fault for case in cases if (fault := _fault(case, findings))}
    raised = [
        f"Rank {rank} raised {each.exception.rstrip()}"
        for rank, each in enumerate(findings)
        if each.exception
    ]
    unserved = [] if raised else _unserved(mine, named)

    lines = [f"fp8overlap check: {description}"]
    if cases:
        lines += ["Worst relative error against FP64, over ranks, shapes and iterations:", ""]
        lines += [*_table(cases, findings, faults), ""]
    reasons = list(mine.left_out.values())
    lines += [f"Left out, {reasons.count(each)} cases: {each}" for each in dict.fromkeys(reasons)]
    lines += [f"WRONG: {case}: {fault}" for case, fault in list(faults.items())[:_MAX_LISTED]]
    lines += [*raised, *unserved]
    if faults or raised:
        ending = ", and an exception ended the run" if raised else ""
        verdict, status = f"FAILED: {len(faults)} of {len(cases)} cases are wrong{ending}.", 1
    elif unserved or not cases:
        verdict, status = "FAILED: not all that was asked for can run here.", 2
    else:
        verdict, status = f"PASSED: {len(cases)} cases are right on every rank.", 0
    return "\n".join([*lines, verdict, ""]), status


def _fault(case: Case, findings: Sequence[Findings]) -> str | None:
    errors = [each.errors[case] for each in findings]
    wrong = [f"rank {r} has {error:.1e}" for r, error in enumerate(errors) if error > case.limit]
    if wrong:
        return f"{', '.join(wrong)}; the limit is {case.limit:.1e}"
    if len({each.checksums.get(case) for each in findings}) > 1:
        return "the ranks' results differ in their bits"
    return None


def _unserved(findings: Findings, named: Sequence[tuple[str, str]]) -> list[str]:
    """A value that was named is an error if every overlapped case with it was left out."""
    served = [case for case in findings.errors if case.method != NO_CHOICE]
    lines = []
    for axis, value in named:
        reasons = [why for case, why in findings.left_out.items() if getattr(case, axis) == value]
        if reasons and not any(getattr(case, axis) == value for case in served):
            lines.append(
                f"ERROR: no overlapped operation can run with --{axis} {value}: {reasons[0]}"
            )
    return lines


def _table(
    cases: Sequence[Case], findings: Sequence[Findings], faults: dict[Case, str]
) -> list[str]:
    """A row for each way to run an operation, and a column for each scaling."""
    scalings = list(dict.fromkeys(case.scaling for case in cases))
    groups: dict[tuple[str, ...], list[Case]] = {}
    for case in cases:
        transport = findings[0].transports.get(case.transport, case.transport)
        accumulation = "fast" if case.fast_accum else "full"
        key = (case.operation, transport, case.method, case.wire, accumulation)
        groups.setdefault(key, []).append(case)

    def cell(members: list[Case], scaling: str) -> str:
        errors = [each.errors[c] for c in members if c.scaling == scaling for each in findings]
        return f"{max(errors):.1e}" if errors else NO_CHOICE

    rows = [("operation", "transport", "method", "wire", "accum", *scalings, "result")]
    for labels, members in groups.items():
        result = "WRONG" if any(case in faults for case in members) else "ok"
        rows.append((*labels, *(cell(members, scaling) for scaling in scalings), result))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
