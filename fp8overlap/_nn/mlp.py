"""``MLP`` and ``mlp``: a norm, two layers, an activation and a residual as one operation."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._ops.operands import Input
from .._ops.overlap import check_method
from .._ops.quantized import describe_value
from .._schedule.sources import Activation
from . import functional, norms, peers
from .calls import GATE_HISTORY, regions_of
from .layers import ColumnParallelLinear, Device, Projection, RowParallelLinear, adopt_norm
from .mlp_calls import Mlp
from .norms import NormModule
from .recipe import DEFAULT_RECIPE, Recipe, check_recipe
from .serial import Serial
from .uncalled import work_left_out

ACTIVATIONS = tuple(each.name.lower() for each in Activation)
_OPTIONS = ("group", "sequence_parallel", "sequence_dim", "recipe", "method")


def mlp(
    x: torch.Tensor,
    up: Input,
    down: Input,
    *,
    gate: Input | None = None,
    packed: bool = False,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    gate_bias: torch.Tensor | None = None,
    activation: str = "silu",
    norm: NormModule | None = None,
    zero_centered_norm: bool = False,
    residual: bool = False,
    group: object = None,
    sequence_parallel: bool = True,
    sequence_dim: int = 0,
    recipe: Recipe = DEFAULT_RECIPE,
    method: str = "auto",
    token_counts: Sequence[int] | None = None,
) -> torch.Tensor:
    """``MLP`` on the caller's own slices. The result has the shape of ``x``.

    Args:
        x: [..., K]: this rank's tokens with sequence parallelism, otherwise all of them.
        up, gate: this rank's rows, [F / ranks, K]. Without a gate the MLP is a plain one.
        down: this rank's columns, [K, F / ranks].
        packed: ``up`` holds this rank's rows of the gate and then those of the up projection, and
            ``up_bias`` likewise.
        up_bias, gate_bias: this rank's slices. ``down_bias`` is whole.
        activation, norm, residual: see ``MLP``.
        zero_centered_norm, group, sequence_parallel, sequence_dim, recipe, method, token_counts:
            see ``column_parallel_linear``.
    """
    firsts = [Projection(up, up_bias, functional.recipe_for(up, recipe), None, True)]
    if gate is not None or gate_bias is not None:
        firsts.insert(0, Projection(gate, gate_bias, firsts[0].recipe, None, True))  # type: ignore[arg-type]
    second = Projection(down, down_bias, functional.recipe_for(down, recipe), None, True)
    return _apply(
        "mlp", x, firsts, second, packed, activation, norm, zero_centered_norm, residual,
        peers.identify(group), sequence_parallel, sequence_dim, method, token_counts, None,
    )  # fmt: skip


def _apply(
    name: str,
    x: torch.Tensor,
    firsts: Sequence[Projection],
    down: Projection,
    packed: bool,
    activation: str,
    norm: NormModule | None,
    zero_centered_norm: bool,
    residual: bool,
    ranks: peers.Peers,
    sequence_parallel: bool,
    sequence_dim: int,
    method: str,
    token_counts: object,
    serial: Serial | None,
) -> torch.Tensor:
    """``functional.apply`` for an MLP. ``firsts`` is its gate, if it has one, and up."""
    role, up, tensors = "gate_up" if packed else "up", firsts[-1], {"x": x}
    try:
        _check_activation(name, activation)
        if firsts[0].weight is None and firsts[0] is not up and not packed:
            raise ValueError(f"{name}: there is a gate_bias but no gate. Pass both, or neither.")
        if packed and len(firsts) > 1:
            raise ValueError(
                f"{name}: packed is set, so up and up_bias hold the gate's rows too. Leave out "
                "gate and gate_bias."
            )
        scalings = []
        for regions, parts in (
            (regions_of(role, len(firsts)), firsts),
            (regions_of("down", 1), [down]),
        ):
            weights, biases, last = [p.weight for p in parts], [p.bias for p in parts], parts[-1]
            scaling = functional.add_weights(name, tensors, regions.weights, weights, biases)
            sequence_dim = functional.check_options(
                name, last.recipe, method, sequence_parallel, sequence_dim
            )
            if last.recipe.scaling == "delayed" and not scaling:
                tensors[regions.history] = functional.required_history(name, last.history)
            for names, part in zip(regions.weights, parts, strict=True) if scaling else ():
                if part.stored:
                    part.stored.add_to(tensors, names)
            scalings.append(scaling)
        if firsts[0].recipe is not up.recipe and firsts[0].recipe != up.recipe:
            raise ValueError(
                f"{name}: gate has {firsts[0].recipe} and up {up.recipe}, but they are one GEMM. "
                "Give both the same recipe."
            )
        if len(firsts) > 1 and ("gate_input_scale" in tensors) != ("up_input_scale" in tensors):
            raise ValueError(
                f"{name}: only one of gate and up has an input_scale, but they share their input. "
                "Give both one, or neither."
            )
        if len(firsts) > 1 and "amax_history" in tensors:
            tensors[GATE_HISTORY] = functional.required_history(name, firsts[0].history)
        form = norms.add_norm(name, tensors, norm, zero_centered_norm)
        counts = functional.check_tensors(name, tensors, token_counts)
    except (TypeError, ValueError) as error:
        functional.tell_peers(name, ranks, [each.weight for each in (*firsts, down)], x, error)
        raise
    compiles = torch.compiler.is_compiling()
    layer = (_record if compiles else _known_record)(
        (name, sequence_parallel, ranks, sequence_dim, counts), method, x.dtype,
        functional.output_dtype(x, compiles), activation, bool(residual),
        (up.recipe._code, scalings[0], len(firsts), up.training or firsts[0].training, form, role),
        (down.recipe._code, scalings[1], 1, down.training, norms.NO_NORM, "down"),
    )  # fmt: skip
    functional.run(layer, tensors, ranks, serial, compiles)
    return tensors["out"]


def _record(
    shared: tuple[Any, ...],
    method: str,
    x_dtype: torch.dtype,
    dtype: torch.dtype,
    activation: str,
    residual: bool,
    *own: tuple[Any, ...],
) -> Mlp:
    first, second = (
        functional.new_linear(shared[0], kind, *shared[1:], *each[:2], method, dtype, *each[2:])
        for kind, each in zip(("column", "row"), own, strict=True)
    )
    # Under autocast the residual keeps its precision, as in ``x + mlp(x)``.
    return Mlp(
        first,
        second,
        activation,
        residual,
        torch.float32 if residual and x_dtype != dtype else dtype,
    )


_known_record = functools.lru_cache(1024)(_record)


def _check_activation(name: str, activation: object) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"{name}: activation is {activation!r}; use one of {ACTIVATIONS}.")


class MLP(nn.Module):
    """``x + down(activation(gate(norm(x))) * up(norm(x)))``, as one operation in each pass.

    ``gate`` and ``up`` are column layers and ``down`` is a row layer. They and ``norm`` hold the
    parameters and are never called, so their hooks do not run.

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
        _check_activation(name, activation)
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
        self.register_module("norm", adopt_norm(name, norm, hidden_size, device, dtype))
        options |= {"bias": bias, "device": device, "dtype": dtype}
        self.gate = ColumnParallelLinear(hidden_size, ffn_size, **options) if gated else None
        self.up = ColumnParallelLinear(hidden_size, ffn_size, **options)
        self.down = RowParallelLinear(ffn_size, hidden_size, **options)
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
        """An MLP with copies of this rank's slices of full layers, and a copy of the norm.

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
        block = cls(
            hidden_size, ffn_size, gated=gate is not None, activation=activation,
            residual=residual, device="meta", **options,
        )  # fmt: skip
        block.norm = adopt_norm("from_linears", copy.deepcopy(norm), hidden_size, **place)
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
        _check_part(self, "up", up, ColumnParallelLinear, up)
        _check_part(self, "down", down, RowParallelLinear, up)
        if gate is not None:
            _check_part(self, "gate", gate, ColumnParallelLinear, up)
        layers = (up, down) if gate is None else (gate, up, down)
        *firsts, second = [Projection(*layer._projection()) for layer in layers]
        return _apply(
            type(self).__name__, x, firsts, second, False, self.activation,
            modules.get("norm"), False, self.residual, up._peers,
            self.sequence_parallel, self.sequence_dim, self.method, token_counts, self._serial,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, residual={self.residual}"


def _check_part(block: MLP, key: str, layer: Any, kind: type[nn.Module], up: Any) -> None:
    """What has been put in a layer's place, such as a LoRA wrapper, would be silently left out."""
    if not (isinstance(layer, kind) and type(layer).forward is kind.forward):
        flaw = f"is a {type(layer).__module__}.{type(layer).__qualname__}"
    elif layer._modules.get("norm") is not None:
        flaw = "has a norm"
    elif layer._peers != up._peers:
        flaw = "has other ranks than up"
    elif not (flaw := work_left_out(layer)):
        return
    raise TypeError(
        f"{type(block).__name__}: {key} {flaw}. An MLP only reads its layers' parameters, so it "
        f"must be a plain {kind.__name__} of the MLP's group. Otherwise call the layers one by one."
    )
