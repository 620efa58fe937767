"""Memory for tests that run single steps, on the device and on the CPU executor."""

import torch

from fp8overlap._executor.plan import Plan
from fp8overlap._executor.types import DTYPES, TYPES
from fp8overlap._schedule.memory import Operand, Scales, View, round_up, scale_shape
from fp8overlap._schedule.steps import Schedule

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
LAYOUTS = ["dense", "aligned", "shifted", "transposed"]
#: Elements before and after each matrix, which no step may change.
_MARGIN = 64
#: As FP8 a large number, and as any other type a huge one or NaN.
_POISON = 0x7E


class Regions:
    """Matrices on the CPU, each in a poisoned region of its own."""

    def __init__(self, tensors=None):
        self.tensors = tensors or {}

    def empty(self, rows, cols, dtype=torch.float32, layout="dense"):
        start, *strides = {
            "dense": (0, cols, 1),
            "aligned": (16, round_up(cols, 16) + 16, 1),
            "shifted": (1, cols + 3, 1),
            "transposed": (0, 1, rows + 1),
        }[layout]
        name, size = f"region{len(self.tensors)}", dtype.itemsize
        view = View(name, (_MARGIN + start) * size, rows, cols, TYPES[dtype], *strides)
        num_bytes = round_up(view.offset + view.span_bytes + _MARGIN * size, 4)
        self.tensors[name] = torch.full((num_bytes,), _POISON, dtype=torch.uint8).view(dtype)
        return view

    def holding(self, values, layout="dense"):
        view = self.empty(*values.shape, values.dtype, layout)
        self[view].copy_(values)
        return view

    def quantized(self, rows, cols, dtype, scaling, layout="aligned"):
        grid = self.empty(*scale_shape(scaling, rows, cols), layout="transposed")
        return Operand(self.empty(rows, cols, dtype, layout), Scales(scaling, grid))

    def __getitem__(self, view):
        flat = self.tensors[view.region].view(DTYPES[view.type])
        strides = view.row_stride, view.col_stride
        return flat.as_strided((view.rows, view.cols), strides, view.offset // view.type.size)

    def after(self, steps, device=DEVICE):
        """A copy of the regions on which the steps have run."""
        tensors = {name: each.to(device, copy=True) for name, each in self.tensors.items()}
        Plan("steps", Schedule(tuple(steps), 0, 0, ()), device).run(tensors)
        return Regions({name: each.cpu() for name, each in tensors.items()})

    def assert_equals(self, expected, *, apart_from=()):
        """In every element of every region, but for those of some views."""
        mine = Regions({name: each.clone() for name, each in self.tensors.items()})
        for view in filter(None, apart_from):
            mine[view].copy_(expected[view])
        for name, each in expected.tensors.items():
            torch.testing.assert_close(
                mine.tensors[name].float(), each.float(), rtol=0, atol=0, equal_nan=True,
                msg=lambda text, name=name: f"{name}: {text}",
            )  # fmt: skip
