"""``apply_norm``: a norm that no layer takes into its cast, on the kernels of the layers' norms."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._ops.arguments import Arguments, Result
from .._schedule import casts
from .._schedule import norms as planner
from .._schedule.builder import Builder
from .._schedule.memory import Operand
from .autograd import Input, Roles, check_backward_tensors
from .local import LocalPasses, like
from .norms import GRADIENTS, PARAMETERS, SAVED, FusedNorm, NormForm, add_norm
from .peers import ALONE


class _LoneNorm(NamedTuple):
    form: NormForm
    name: str = "norm"
    keeps_x: bool = True

    def roles(self, tensors: Tensors) -> Roles:
        return _roles(*tensors)

    def results(self, tensors: Tensors) -> dict[str, Result]:
        x = tensors["x"]
        self.form.check(self.name, tensors, x.shape[-1])
        return {"out": like(x), SAVED: self.form.statistics(math.prod(x.shape[:-1]))}

    def forward(self, builder: Builder, arguments: Arguments) -> None:
        source = self.form.source(arguments, builder)
        assert source
        planner.statistics(builder, source, self.form.eps)
        casts.quantize(builder, [casts.Part(source, Operand(arguments.output("out")))])

    def gradients(self, tensors: Tensors) -> dict[str, Result]:
        shapes = {"x": tensors["grad"].shape, SAVED: self.results(tensors)[SAVED].shape}
        check_backward_tensors(self.name, tensors, shapes, {})
        return {"grad_x": like(tensors["grad"]), GRADIENTS: self.form.gradients(tensors)}

    def backward(self, builder: Builder, arguments: Arguments) -> None:
        source, sums = self.form.source(arguments, builder), arguments.output(GRADIENTS)
        assert source
        planner.backward(
            builder, source, arguments.matrix("grad"), arguments.output("grad_x"), sums
        )


@functools.cache
def _roles(*given: str) -> Roles:
    parameters = [key for key in PARAMETERS if key in given]
    return Roles(
        given,
        inputs=[Input("x", "grad_x"), *(Input(key, GRADIENTS) for key in parameters)],
        outputs={"out": "grad"},
        saved=[*parameters, SAVED],
        together=parameters,
    )


_run = LocalPasses("norm", _LoneNorm)


def apply_norm(x: torch.Tensor, norm: FusedNorm) -> torch.Tensor:
    """Computes in FP32 and rounds once. The norm has a weight, and its tensors are plain ones."""
    tensors = {"x": x}
    _run(_LoneNorm(add_norm("norm", tensors, norm, ALONE)), tensors)
    return tensors["out"]
