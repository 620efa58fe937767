"""Whatever 0.1.0 accepted is still accepted. Names, choices and optional parameters may be added.

files/interface.json and flags.json record the release. If a test fails, change the code, not them.
"""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fp8overlap as fo
from release import interface
from release.cases import FILES

RELEASED = json.loads((FILES / "interface.json").read_text())
FLAGS = json.loads((FILES / "flags.json").read_text())

#: Imports the library once for each variable, each time in a new process that has torch already.
IMPORT_WITH_NONSENSE = """
import os, sys, torch
for name in sys.argv[1:]:
    if not os.fork():
        os.environ[name] = "nonsense"
        try:
            import fp8overlap
        except ValueError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize("module_name", interface.MODULES)
def test_names_signatures_and_exceptions(module_name):
    module, found = interface.module_named(module_name), {}
    for path, released in RELEASED[module_name].items():
        name, _, member = path.partition(".")
        assert name in module.__all__
        owner = getattr(module, name) if member else module
        if broken := interface.breaks(released, interface.describe(owner, member or name)):
            found[path] = broken
    assert found == {}


@pytest.mark.parametrize("name", ["linear_forward", "linear_backward"])
def test_operators_keep_their_names(name):
    assert getattr(torch.ops.fp8overlap, name).default.name() == f"fp8overlap::{name}"


@pytest.mark.parametrize("command", FLAGS)
def test_flags_keep_their_choices_and_defaults(command):
    current = interface.describe_flags(interface.parsers()[command])
    assert interface.flag_breaks(FLAGS[command], current) == []


@pytest.mark.parametrize(
    "line",
    [
        "check --shape 16x32x32 16,32,32 --iterations 1 --fast-accum --timeout 5",
        "bench --shape 8x16x16 --tokens 1 2 --rounds 1 --json a --plot b --from-json c",
        "--debug-alignment doctor --json --timeout 0.5",
    ],
)
def test_flags_take_the_values_that_they_took(line):
    assert interface.parsers()["fp8overlap"].parse_known_args(line.split())[1] == []


def test_the_variables_of_the_settings_are_read():
    names = ["FP8OVERLAP_DEBUG_ALIGNMENT", "FP8OVERLAP_AUTOTUNE", "FP8OVERLAP_EXCLUDE_ALGORITHMS"]
    command = [sys.executable, "-c", IMPORT_WITH_NONSENSE, *names]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    refusals = [line for line in result.stdout.splitlines() if "nonsense" in line]
    assert len(refusals) == len(names), result.stderr
    assert all(name in line for name, line in zip(names, refusals, strict=True))


@pytest.mark.ranks(2)
def test_the_host_id_variable_is_read():
    transports = []
    for host in ("same", f"host{dist.get_rank()}"):
        with mock.patch.dict(os.environ, FP8OVERLAP_HOST_ID=host), fo.UserBuffer(device="cpu") as b:
            transports.append(b.transport)
    assert transports == ["host", "collective"]


@pytest.mark.parametrize(
    ("released", "current", "words"),
    [
        ("(a, b=1)", "(a)", "b is gone"),
        ("(a, b=1)", "(a, c=1)", "b is gone"),
        ("(a, *, b=1)", "(a, *, c=1, **options)", "b is gone"),
        ("(a, b=1)", "(a, *, b=1)", "b is gone"),
        ("(a, b)", "(b, a)", "a has moved"),
        ("(a, b=1)", "(a, c=0, b=1)", "b has moved"),
        ("(a, b=1)", "(a, b=2)", "b has another default"),
        ("(a, b=1)", "(a, b)", "b has another default"),
        ("(a=Recipe())", "(a=Recipe('row'))", "a has another default"),
        ("(a)", "(a, *, b)", "b is new and required"),
        ("(a, **options)", "(a)", "**options is gone"),
        ("(a, *rest)", "(a, b=1, *rest)", "*rest has moved"),
        ("(a)", "missing", "it is missing"),
        ("readable, writable", "readable", "it is readable"),
        ("ValueError, Exception", "RuntimeError, Exception", "it is RuntimeError"),
    ],
)
def test_the_comparison_finds_a_break(released, current, words):
    assert interface.breaks(released, current)[0].startswith(words)


def test_the_comparison_allows_additions():
    assert interface.breaks("(a, *, b=1, c=2)", "(a=0, c=2, d=3, *, e=4, b=1, **more)") == []


def test_the_comparison_of_flags_finds_breaks_and_allows_additions():
    flag = {"nargs": None, "default": "a", "required": False, "choices": ["a", "b"]}
    for current, expected in [
        ({"--y": flag}, ["--x is gone"]),
        ({"--x": flag | {"choices": ["a"]}}, ["--x has lost choices"]),
        ({"--x": flag | {"default": "b"}}, ["--x differs in default"]),
        ({"--x": flag, "--y": flag | {"required": True}}, ["--y differs in required"]),
        ({"--x": flag | {"choices": ["c", "b", "a"]}, "--y": flag}, []),
    ]:
        assert interface.flag_breaks({"--x": flag}, current) == expected
