"""``MLP``: a norm, two layers, an activation and a residual as one operation."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .._ops.overlap import check_method
from .._ops.quantized import describe_value
from . import peers
from .layers import ColumnParallelLinear, Device, RowParallelLinear
from .norms import NormModule, must_be_called
from .norms import call as call_norm
from .recipe import DEFAULT_RECIPE, Recipe, check_recipe
from .run import Down, Site, check_activation, run_block
from .serial import Serial

_OPTIONS = ("group", "sequence_parallel", "sequence_dim", "recipe", "method", "dtensor")
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class MLP(nn.Module):
    """``x + down(activation(gate(norm(x))) * up(norm(x)))``, as one operation in each pass.

    ``gate`` and ``up`` are column layers and ``down`` is a row layer. They and ``norm`` hold the
    parameters. While any of them has a hook, they are called one by one, which is slower.

    Args:
        hidden_size, ffn_size: the full widths. The ranks share ``ffn_size``.
        gated: without a gate it is ``down(activation(up(...)))``, and ``gate`` is None.
        activation: "silu", "gelu", "gelu_tanh", "relu" or "relu2" (squared).
        norm: an ``nn.RMSNorm`` or an ``nn.LayerNorm``, which is moved to ``device`` and ``dtype``.
            Its gradients cover all ranks' tokens.
        bias: whether the three layers have biases.
        residual: whether the input is added.
        options: those of ``ColumnParallelLinear``.
    """

    norm: NormModule | None
    gate: ColumnParallelLinear | None
    up: ColumnParallelLinear
    down: RowParallelLinear
    #: Tells ``replicate`` that the module takes its parameters as DTensors.
    _reads_dtensors = True

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        *,
        gated: bool = True,
        activation: str = "silu",
        norm: NormModule | None = None,
        bias: bool = False,
        residual: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        name, ranks = type(self).__name__, peers.identify(options.get("group"))
        if unknown := [key for key in options if key not in _OPTIONS]:
            raise TypeError(f"{name}: {unknown[0]} is no option; the others are {_OPTIONS}.")
        check_activation(name, activation)
        check_method(name, options.get("method", "auto"))
        check_recipe(name, options.get("recipe", DEFAULT_RECIPE))
        if ffn_size % ranks.world:
            raise ValueError(
                f"{name}: ffn_size is {ffn_size}; it must be a multiple of the {ranks.world} "
                "ranks. Pad it, or use another number of ranks."
            )
        self.hidden_size, self.ffn_size = hidden_size, ffn_size
        self.activation, self.residual = activation, residual
        # Registered even as None, so that one assigned later keeps the parameters' order.
        self.register_module("norm", None)
        options |= {"bias": bias, "device": device, "dtype": dtype}
        self.gate = ColumnParallelLinear(hidden_size, ffn_size, **options) if gated else None
        self.up = ColumnParallelLinear(hidden_size, ffn_size, **options)
        self.down = RowParallelLinear(ffn_size, hidden_size, **options)
        self.norm = self.up._adopt_norm(name, norm, device, dtype)
        self.sequence_parallel, self.sequence_dim = self.up.sequence_parallel, self.up.sequence_dim
        self.method = self.up.method
        self._serial = Serial(ranks.name, "mlp", hidden_size, ffn_size)

    @classmethod
    def from_linears(
        cls,
        up: nn.Linear,
        down: nn.Linear,
        *,
        gate: nn.Linear | None = None,
        activation: str = "silu",
        norm: NormModule | None = None,
        residual: bool = False,
        **options: Any,
    ) -> MLP:
        """An MLP with copies of this rank's slices of rank 0's full layers, and of its norm.

        ``options`` are the constructor's. Device and type are the full layers' by default.
        """
        linears = {"up": up, "down": down} | ({} if gate is None else {"gate": gate})
        for key, linear in linears.items():
            if not isinstance(linear, nn.Linear):
                raise TypeError(
                    f"from_linears: {key} is {describe_value(linear)}; it must be a full "
                    f"nn.Linear. A layer of this library can be assigned to an MLP's {key}."
                )
        ffn_size, hidden_size = shape = up.weight.shape
        if down.weight.shape != shape[::-1] or (gate is not None and gate.weight.shape != shape):
            found = ", ".join(f"{key} {list(each.weight.shape)}" for key, each in linears.items())
            raise ValueError(
                f"from_linears: the weights are {found}; up and gate must be [ffn_size, "
                "hidden_size], and down the reverse."
            )
        place = {key: options.pop(key, None) for key in ("device", "dtype")}
        form: Any = {"gated": gate is not None, "activation": activation, "residual": residual}
        block = cls(hidden_size, ffn_size, device="meta", **form | options)
        block.norm = block.up._adopt_norm("from_linears", copy.deepcopy(norm), **place)
        block.training = up.training
        for key, linear in linears.items():
            kind = RowParallelLinear if key == "down" else ColumnParallelLinear
            setattr(block, key, kind.from_linear(linear, **place, **options))
        return block

    def _layers(self) -> list[ColumnParallelLinear | RowParallelLinear]:
        return [each for each in (self.gate, self.up, self.down) if each is not None]

    @property
    def recipe(self) -> Recipe:
        """Assigning it changes all three layers. ``down`` may have another one than the others."""
        return self.up.recipe

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        check_recipe(type(self).__name__, recipe)
        for layer in self._layers():
            layer.recipe = recipe

    def reset_parameters(self) -> None:
        for module in (self.norm, *self._layers()):
            if module is not None:
                module.reset_parameters()

    def quantize_weight_(self) -> MLP:
        """For inference: quantises the layers' weights once, and drops the 16-bit copies."""
        for layer in self._layers():
            layer.quantize_weight_()
        return self

    def forward(self, x: torch.Tensor, token_counts: Sequence[int] | None = None) -> torch.Tensor:
        """``token_counts`` is each rank's size along ``sequence_dim``, if they differ."""
        modules: Any = self._modules  # Module.__getattr__ is slow.
        gate, up, down = modules.get("gate"), modules.get("up"), modules.get("down")
        has_hooks = _check_part(self, "up", up, ColumnParallelLinear, up)
        has_hooks |= _check_part(self, "down", down, RowParallelLinear, up)
        if gate is not None:
            has_hooks |= _check_part(self, "gate", gate, ColumnParallelLinear, up)
        if has_hooks:
            return self._one_by_one(x, token_counts)
        if up._is_doubtful:
            up._check_ranks()
        layout = self.sequence_parallel, self.sequence_dim, self.method, token_counts
        site = Site(type(self).__name__, up.ranks, *layout, self._serial)
        firsts = (up._operand(),) if gate is None else (gate._operand(), up._operand())
        rest = Down(down._operand(), self.activation, False, self.residual)
        return run_block(site, "column", x, firsts, modules.get("norm"), rest)[0]

    def _one_by_one(self, x: torch.Tensor, token_counts: Sequence[int] | None) -> torch.Tensor:
        name, layout = type(self).__name__, (self.sequence_parallel, self.sequence_dim)
        check_activation(name, self.activation)
        if any((each.sequence_parallel, each.sequence_dim) != layout for each in self._layers()):
            raise ValueError(
                f"{name}: a hook makes it call its layers one by one, but their sequence_parallel "
                f"and sequence_dim are not its own {layout}. Give them the MLP's."
            )
        inner, activation = x, _ACTIVATIONS[self.activation]
        if self.norm is not None:
            inner = call_norm(
                name, self.norm, x, self.sequence_parallel and self.up.ranks.world > 1
            )
        hidden = activation((self.up if self.gate is None else self.gate)(inner, token_counts))
        if self.gate is not None:
            hidden = hidden * self.up(inner, token_counts)
        y: torch.Tensor = self.down(hidden, token_counts)
        return x + y if self.residual else y

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, residual={self.residual}"


def _check_part(block: MLP, key: str, layer: Any, kind: type[nn.Module], up: Any) -> bool:
    """Refuses what the MLP cannot compute with. Returns whether the layer has to be called."""
    if not (isinstance(layer, kind) and type(layer).forward is kind.forward):
        flaw = f"is a {type(layer).__module__}.{type(layer).__qualname__}"
    elif layer._modules.get("norm") is not None:
        flaw = "has a norm"
    elif layer.ranks != up.ranks:
        flaw = "has other ranks than up"
    else:
        return must_be_called(layer)
    raise TypeError(
        f"{type(block).__name__}: {key} {flaw}. An MLP only reads its layers' parameters, so it "
        f"must be a plain {kind.__name__} of the MLP's group. Otherwise call the layers one by one."
    )
