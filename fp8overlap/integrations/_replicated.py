"""Parameters that stay whole on every rank, as DTensors that their modules never see.

``clip_grad_norm_`` and the optimisers refuse a mix of DTensors and plain tensors, and a module's
forward refuses a DTensor weight beside a plain input. So the parameter is a replicated DTensor,
and the module's stand-in gets its local tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, cast

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from ._collectives import sum_gradients
from ._linear import Sharded, distribute
from ._stand_in import redirected, wrap_forward


def replicate_the_rest(model: nn.Module, mesh: DeviceMesh, summed: Iterable[nn.Module]) -> None:
    """Gives all ranks rank 0's values of every parameter that is still plain; ties survive.

    The ``summed`` modules see only this rank's heads or features, so their gradients are added up.
    """
    replicas: dict[nn.Parameter, nn.Parameter] = {}
    owners = set()
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and not isinstance(parameter, DTensor):
                if parameter not in replicas:
                    replicas[parameter] = distribute(parameter, mesh, Replicate(), source=0)
                module._parameters[name] = replicas[parameter]
                owners.add(module)
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[name] = buffer.to(mesh.device_type)
    for module in summed:
        module.__dict__["_sums_gradients"] = True
    for module in model.modules():
        is_callable = type(module).forward is not nn.Module.forward
        if is_callable and owners.intersection((module, *module.children())):
            wrap_forward(module, _with_local_parameters)


def _with_local_parameters(
    module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    localize(module)
    # Some modules read a child's weight without calling the child.
    for name, child in list(module._modules.items()):
        if child is not None and child._parameters and not isinstance(child, Sharded):
            module._modules[name] = localize(redirected(child, child))
    return forward(*args, **kwargs)


def localize(stand_in: nn.Module, summed: bool = False) -> nn.Module:
    """Puts local tensors in place of a stand-in's replicated parameters."""
    summed = summed or "_sums_gradients" in stand_in.__dict__
    for name, parameter in list(stand_in._parameters.items()):
        # Between its own calls, a module that fully_shard wraps has parameters on a 2-D mesh.
        if isinstance(parameter, DTensor) and parameter.placements == (Replicate(),):
            local = parameter.to_local()
            local = sum_gradients(local, parameter.device_mesh) if summed else local
            stand_in._parameters[name] = cast(nn.Parameter, local)
    return stand_in


class _Loan:
    """Only for pickles of 0.1.0, whose hooks put local tensors into the modules themselves."""

    _lenders: list[tuple[nn.Module, bool]]

    def begin(self, *_: object) -> None:
        self._kept = [dict(module._parameters) for module, _ in self._lenders]
        for module, summed in self._lenders:
            localize(module, summed)

    def end(self, *_: object) -> None:
        for (module, _summed), parameters in zip(self._lenders, self._kept, strict=True):
            module._parameters.update(parameters)
