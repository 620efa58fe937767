"""The package's modules import each other in one direction, and read no stack frames."""

import ast
import graphlib
import importlib.util

import pytest
from support import ROOT

pytestmark = pytest.mark.cpu

FRAME_NAMES = {"_getframe", "currentframe", "f_back", "f_locals", "tb_frame", "extract_stack"}
FRAME_NAMES |= {"walk_stack", "getouterframes"}


def sources():
    """By module name: its syntax tree, and the package that its relative imports start from."""
    found = {}
    for path in (ROOT / "fp8overlap").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        found[name] = ast.parse(path.read_text()), ".".join(parts[:-1])
    return found


def imports_of(tree, package, modules):
    """Also those inside functions, and those that only type checkers see."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                target = f"{base}.{alias.name}"
                is_extension = target == "fp8overlap._C"
                if base in modules and not is_extension:
                    yield target if target in modules else base


def circle_in(modules):
    graph = {name: set(imports_of(*each, modules)) for name, each in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_there_is_no_import_circle():
    sample = {"p": "", "p.a": "from . import b", "p.b": "def f():\n from .a import x"}
    assert circle_in({name: (ast.parse(text), "p") for name, text in sample.items()})
    assert circle_in(sources()) is None


def test_no_module_reads_stack_frames():
    uses = [
        (name, node.lineno)
        for name, (tree, _) in sources().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute | ast.alias)
        and (
            getattr(node, "attr", getattr(node, "name", None)) in FRAME_NAMES
            or ast.unparse(node) == "inspect.stack"
        )
    ]
    assert uses == []
