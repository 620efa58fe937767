"""Differentiable operations that have no peers and no weight matrices, such as the loss.

Each is a named tuple of its settings, with the methods of ``Operation``. ``LocalPasses`` makes the
two calls that ``autograd.Passes`` needs, so the operation runs eagerly and compiled like a layer.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch

from .._executor.plan import Tensors
from .._executor.types import WIDE_DTYPES
from .._ops.arguments import Arguments, Result, check_devices
from .._ops.operators import Sizes
from .._schedule.builder import Builder
from .._schedule.steps import Schedule
from .autograd import Passes, Roles


class Operation(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def keeps_x(self) -> bool:
        """Whether backward needs the tensor "x"."""

    def roles(self, tensors: Tensors) -> Roles: ...

    def results(self, tensors: Tensors) -> dict[str, Result]:
        """Checks the tensors of the forward pass, and says what it allocates."""

    def forward(self, builder: Builder, arguments: Arguments) -> None: ...

    def gradients(self, tensors: Tensors) -> dict[str, Result]:
        """The same for the backward pass, which computes the gradients of all inputs."""

    def backward(self, builder: Builder, arguments: Arguments) -> None: ...


def like(tensor: torch.Tensor) -> Result:
    """A dense result of a tensor's shape, in its type if the kernels have that."""
    dtype = tensor.dtype if tensor.dtype in WIDE_DTYPES else torch.float32
    return Result(tuple(tensor.shape), dtype)


class LocalPasses(Passes):
    """``kind`` is the operation's class. Its fields become those of the operators."""

    has_weights = False

    def __init__(self, name: str, kind: type[Operation]) -> None:
        class Forward(NamedTuple):
            operation: Operation
            saves: bool
            saves_x: bool

            @property
            def name(self) -> str:
                return self.operation.name

            @property
            def keeps_x(self) -> bool:
                return self.operation.keeps_x

            def results(self, tensors: Tensors) -> dict[str, Result]:
                check_devices(self.name, tensors)
                return self.operation.results(tensors)

            def plan(self, arguments: Arguments) -> Schedule:
                self.operation.forward(builder := arguments.builder(0), arguments)
                return builder.finish()

        class Backward(NamedTuple):
            forward: Any
            x_shape: Sizes
            returned: frozenset[str]
            accumulated: frozenset[str]

            @property
            def name(self) -> str:
                return f"{self.forward.name} backward"

            @property
            def written(self) -> tuple[()]:
                return ()

            def results(self, tensors: Tensors) -> dict[str, Result]:
                check_devices(self.name, tensors)
                return dict(self.forward.operation.gradients(tensors))

            def plan(self, arguments: Arguments) -> Schedule:
                self.forward.operation.backward(builder := arguments.builder(0), arguments)
                return builder.finish()

        Forward.__annotations__["operation"], Backward.__annotations__["forward"] = kind, Forward
        super().__init__(name, Forward, Backward)

    def __call__(self, operation: Any, tensors: Tensors) -> None:
        """Runs the forward pass, and adds its results to ``tensors``."""
        if torch.compiler.is_compiling():
            self.trace(operation, tensors, "")
        else:
            self.run(operation, tensors, {}, "", 0)
