"""Reads the public interface of the code at hand, and compares it with the released one."""

import argparse
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import json
import re
import runpy
import sys
from inspect import Parameter
from pathlib import Path
from unittest import mock

import pytest
import torch

import fp8overlap as fo

MEGATRON = "fp8overlap.integrations.megatron"
MODULES = [
    "fp8overlap",
    "fp8overlap.testing",
    "fp8overlap.integrations.dtensor",
    "fp8overlap.integrations.huggingface",
    MEGATRON,
]
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


@functools.cache
def module_named(name):
    return _megatron_on_stand_ins() if name == MEGATRON else importlib.import_module(name)


def _megatron_on_stand_ins():
    """A private copy of the integration, for its signatures. Megatron-Core need not be there."""
    folder = Path(fo.__file__).parent / "integrations" / "megatron"
    sources = "".join(path.read_text() for path in folder.rglob("*.py"))
    stand_in = mock.MagicMock()
    for name in ("ColumnParallelLinear", "RowParallelLinear"):
        setattr(stand_in.tensor_parallel, name, type(name, (torch.nn.Module,), {}))
    stand_in.mlp.MLP = type("MLP", (torch.nn.Module,), {})
    spec = importlib.util.spec_from_file_location(f"{MEGATRON}_copy", folder / "__init__.py")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        for name in re.findall(r"from (megatron\S*) import", sources):
            patch.setitem(sys.modules, name, stand_in)
        patch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
    return module


def members_of(kind):
    """The public methods, properties and fields that the library itself gives a class."""
    names = {
        name for base in kind.__mro__ if "fp8overlap" in base.__module__ for name in vars(base)
    }
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if name[0] != "_" or name in ("__enter__", "__exit__"))


def describe(owner, name):
    """A signature without annotations, an exception's bases, or what kind of attribute it is."""
    value = getattr(owner, name, None)
    if dataclasses.is_dataclass(owner) and name in [f.name for f in dataclasses.fields(owner)]:
        return "readable"
    if isinstance(value, property):
        return "readable, writable" if value.fset else "readable"
    if not callable(value):
        return "readable" if hasattr(owner, name) else "missing"
    if name.startswith("__"):
        return "readable"
    if inspect.isclass(value) and issubclass(value, Exception):
        return ", ".join(base.__name__ for base in value.__mro__[1:-2])
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=Parameter.empty) for each in parameters])
    return str(bare).replace(repr(fo.Recipe()), "Recipe()")


def describe_module(module_name):
    module, found = module_named(module_name), {}
    for name in module.__all__:
        found[name] = describe(module, name)
        if inspect.isclass(kind := getattr(module, name)):
            found |= {f"{name}.{member}": describe(kind, member) for member in members_of(kind)}
    return found


def _parameters(text):
    function = eval(f"lambda {text[1:-1]}: None", {"Recipe": fo.Recipe, "torch": torch})
    return inspect.signature(function).parameters


def breaks(released, current):
    """How the description ``current`` fails to accept what ``released`` accepted."""
    if not released.startswith("(") or not current.startswith("("):
        lost = set(released.split(", ")) - set(current.split(", "))
        return [f"it is {current}, and was {released}"] if lost else []
    old, new, found = _parameters(released), _parameters(current), []
    places = [name for name, each in new.items() if each.kind in POSITIONAL]
    for place, (name, was) in enumerate(old.items()):
        now = new.get(name)
        if was.kind in VARIADIC:
            if was.kind not in [each.kind for each in new.values()]:
                found.append(f"{was} is gone")
            elif was.kind == Parameter.VAR_POSITIONAL and len(places) != place:
                found.append(f"{was} has moved")
        elif now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            found.append(f"{name} is gone, or is passed in another way")
        elif was.kind in POSITIONAL and places.index(name) != place:
            found.append(f"{name} has moved")
        elif was.default is not Parameter.empty and now.default != was.default:
            found.append(f"{name} has another default")
    added = [each for name, each in new.items() if name not in old and each.kind not in VARIADIC]
    return found + [f"{each} is new and required" for each in added if each.default is each.empty]


def run_command(*arguments):
    """``python -m fp8overlap ARGUMENTS`` in this process; its exit status."""
    with mock.patch.object(sys, "argv", ["fp8overlap", *arguments]), pytest.raises(SystemExit) as e:
        runpy.run_module("fp8overlap", run_name="__main__")
    return e.value.code


def parsers():
    """By command line, as in "fp8overlap bench"."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args:
        run_command()
    top = parse_args.call_args.args[0]
    (commands,) = (action.choices for action in top._actions if action.nargs == argparse.PARSER)
    return {"fp8overlap": top} | {f"fp8overlap {name}": each for name, each in commands.items()}


def describe_flags(parser):
    flags = {}
    for action in parser._actions:
        facts = {"nargs": action.nargs, "default": action.default, "required": action.required}
        if action.choices is not None:
            facts["choices"] = list(action.choices)
        if isinstance(action, argparse._AppendAction):
            facts["accumulates"] = True
        flags |= dict.fromkeys(action.option_strings, facts)
    return json.loads(json.dumps(flags, default=str))


def flag_breaks(released, current):
    found = [f"{flag} is gone" for flag in released if flag not in current]
    for flag, now in current.items():
        was = released.get(flag, now | {"required": False})
        if "choices" in now and ("choices" not in was or set(was["choices"]) - set(now["choices"])):
            found.append(f"{flag} has lost choices")
        found += [
            f"{flag} differs in {fact}"
            for fact in was
            if fact != "choices" and now.get(fact) != was[fact]
        ]
    return found
