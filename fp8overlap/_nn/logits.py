"""``log_sum_exp``: all that a cross-entropy loss needs of the logits, without a copy in FP32."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .._executor.plan import Tensors
from .._executor.types import WIDE_DTYPES
from .._ops.arguments import Arguments, Result
from .._schedule.builder import Builder
from .._schedule.model_steps import LogSumExp, LogSumExpGradient
from .._schedule.steps import MAIN
from .autograd import Input, Roles
from .local import LocalPasses, like

_ROLES = Roles(
    ("x", "targets"),
    inputs=[Input("x", "grad_x")],
    outputs={"totals": "grad_totals", "chosen": "grad_chosen"},
    saved=["targets", "totals"],
)


class _LogSumExp(NamedTuple):
    name: str = "loss"
    keeps_x: bool = True

    def roles(self, tensors: Tensors) -> Roles:
        return _ROLES

    def results(self, tensors: Tensors) -> dict[str, Result]:
        shape = tensors["x"].shape
        for key, each in tensors.items():
            if key != "x" and (len(shape) != 2 or each.shape != (shape[0], 1)):
                raise ValueError(
                    f"{self.name}: there are {each.numel()} {key} for logits of shape "
                    f"{list(shape)}; there must be one label for each position."
                )
        return dict.fromkeys(_ROLES.outputs, Result((shape[0], 1), torch.float32))

    def forward(self, builder: Builder, arguments: Arguments) -> None:
        logits, targets = arguments.matrix("x"), arguments.matrix("targets", torch.int64)
        if logits.rows:
            builder.add(LogSumExp(MAIN, logits, targets, *map(arguments.output, _ROLES.outputs)))

    def gradients(self, tensors: Tensors) -> dict[str, Result]:
        self.results(tensors)
        return {"grad_x": like(tensors["x"])}

    def backward(self, builder: Builder, arguments: Arguments) -> None:
        logits, targets = arguments.matrix("x"), arguments.matrix("targets", torch.int64)
        names, out = ("totals", *_ROLES.output_grads), arguments.output("grad_x")
        totals, first, second = (arguments.matrix(name, torch.float32) for name in names)
        if logits.num_bytes:
            builder.add(LogSumExpGradient(MAIN, logits, targets, totals, first, second, out))


_run = LocalPasses("log_sum_exp", _LogSumExp)


def log_sum_exp(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's log(sum(exp(logits))), and its target's logit. Both are FP32 [tokens, 1].

    Args:
        logits: [tokens, classes]. Their gradient is computed in FP32 and rounded once.
        targets: int64 [tokens, 1]. A target that is none of the classes has the logit 0.
    """
    tensors = {"x": logits if logits.dtype in WIDE_DTYPES else logits.float(), "targets": targets}
    _run(_LogSumExp(), tensors)
    return tensors["totals"], tensors["chosen"]
