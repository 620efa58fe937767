"""Lets CPU ranks record and replay ``generate``'s steps, and tells a test what was replayed."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fp8overlap.integrations.huggingface import graphs


def _waits(operator, args):
    if operator is torch.ops.aten.index.Tensor:
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}


class CpuGraph(TorchDispatchMode):
    """Like a CUDA graph it repeats operators on the same memory, and runs no Python in between."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A DTensor's operators come back here on its local tensor.
        if _waits(operator, args):
            raise RuntimeError(f"{operator} would wait for the GPU")
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def record(self, function):
        self.calls = []
        with self:
            self.result = function()

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            results = tree_leaves(operator(*args, **kwargs))
            for old, new in zip(tree_leaves(recorded), results, strict=True):
                if isinstance(new, torch.ScriptObject):
                    torch.distributed.Work.unbox(new).wait()
                elif operator.namespace == "_c10d_functional":
                    old.copy_(torch.ops._c10d_functional.wait_tensor(new))
                elif isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        return self.result

    def give_back(self):
        self.calls = self.result = None


@contextlib.contextmanager
def replays(device):
    """Yields a list that gets an entry for each replayed step."""
    kind, seen = graphs.Graph if device.type == "cuda" else CpuGraph, []
    borrow, replay = graphs.borrow, kind.replay
    with (
        mock.patch.object(kind, "replay", lambda graph: seen.append(graph) or replay(graph)),
        mock.patch.object(graphs, "borrow", lambda device: borrow(device) or CpuGraph()),
    ):
        yield seen


def in_recordings(device, wrapper):
    """A patch by which each recording calls ``wrapper(step)`` in place of the step."""
    kind = graphs.Graph if device.type == "cuda" else CpuGraph
    record = kind.record
    return mock.patch.object(
        kind, "record", lambda graph, step: record(graph, lambda: wrapper(step))
    )
