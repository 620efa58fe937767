"""torch's private functions are used from one module, which notices when they change."""

import ast
import subprocess
import sys

import pytest
import torch
from support import ROOT

from fp8overlap import _torch

PACKAGE = ROOT / "fp8overlap"
#: Only builds for CUDA have these.
OF_CUDA = ["torch:_C._cuda_getDevice", "torch:_C._cuda_getCurrentRawStream"]


def test_this_torch_has_every_name():
    assert _torch.strided_shard().__name__ == "_StridedShard"
    assert _torch.missing == ([] if torch.version.cuda else OF_CUDA)


def test_the_answers_mean_what_they_are_taken_for():
    seen = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, state, first, second):
            seen.append(_torch.will_be_recomputed())
            return first + second

        @staticmethod
        def backward(ctx, grad):
            seen.append(list(_torch.asked_for(ctx)))
            return None, grad, grad

    _torch.watch_functions()
    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    y = _torch.direct_apply(Spy)(None, a, b)
    y.backward(retain_graph=True)
    y.backward(inputs=[b], retain_graph=True)
    torch.autograd.grad(y, [a], retain_graph=True)
    a.data = a.data.double()  # This gives it a new node, so that only the engine knows the old one.
    torch.autograd.grad(y, [torch.autograd.graph.GradientEdge(*y.grad_fn.next_functions[0])])
    assert seen == [True, [True, True], [False, True], [True, False], [True, False]]
    assert not (_torch.is_observed() or _torch.in_forward_mode() or _torch.functorch_is_active())
    for mode in (torch.no_grad(), torch.inference_mode()):
        with mode:
            Spy.apply(None, a, b)
            assert not (seen[-1] or _torch.will_be_recomputed())
    for watcher in (torch.device("cpu"), torch.autograd.profiler.profile()):
        with watcher:
            assert _torch.is_observed()


WITHOUT_THE_OPTIONAL_NAMES = """
import hashlib, pkgutil, sys, torch

def absent(name, found=pkgutil.resolve_name):
    if name.endswith(("_AutoDispatchBelowAutograd", "_will_engine_execute_node")):
        return found(name)
    raise AttributeError(name)

if sys.argv[1] == "without":
    pkgutil.resolve_name = absent
import fp8overlap as fo
from fp8overlap import _torch

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layer, x = fo.Linear(64, 48, device=device), torch.randn(5, 64, device=device, requires_grad=True)
y = layer(x)
y.square().sum().backward()
results = [y, x.grad, layer.weight.grad, fo.gemm(fo.quantize(x), fo.quantize(layer.weight))]
print(hashlib.sha256(repr([each.tolist() for each in results]).encode()).hexdigest())
print(len(_torch.missing))
try:
    _torch.store_of(None) if sys.argv[1] == "without" else print()
except RuntimeError as error:
    print(error)
"""


def test_fallbacks_give_the_same_bits():
    command = [sys.executable, "-c", WITHOUT_THE_OPTIONAL_NAMES]
    usual, without = (
        subprocess.run(
            [*command, way], stdout=subprocess.PIPE, text=True, check=True
        ).stdout.splitlines()
        for way in ("with", "without")
    )
    assert usual[0] == without[0]
    assert int(without[1]) > 15
    assert "needs torch.distributed.distributed_c10d._get_process_group_store" in without[2]


def private_uses(source):
    """The private names that some code imports from torch, or reaches from what it imported."""
    tree, imported, found = ast.parse(source), set(), []
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
            if path.partition(".")[0] == "torch" and not getattr(node, "level", 0):
                imported.add((alias.asname or alias.name).partition(".")[0])
                found += [path] * ("._" in path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[:2] != "__":
            path = ast.unparse(node)
            found += [path] * (path.partition(".")[0] in imported)
    return found


@pytest.mark.cpu
def test_no_other_module_reaches_into_torch():
    sample = "import torch.distributed as d\nfrom torch._C import x\nd.a._b"
    assert private_uses(sample) == ["torch._C.x", "d.a._b"]
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "_torch.py"}
    assert not {path: uses for path, text in sources.items() if (uses := private_uses(text))}
    assert not [path for path, text in sources.items() if "unittest" in text]
