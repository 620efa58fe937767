"""Finds out what a module computes by running its code on stand-ins, whatever it is called.

A probe changes nothing, draws no random numbers from the program's streams, and works on a model
that is on "meta". Code that it cannot follow gives the answer None.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import itertools
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, resolve_name

from ._linear import features_of
from ._stand_in import is_wrapped, redirected, stand_in

HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_TOKENS = 3
#: So many features rule most guesses out.
_GLANCE = 32
_CUTS = ("__getitem__", "split", "split_with_sizes", "chunk", "narrow", "tensor_split")
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
#: What says nothing about a tensor's values.
_METADATA = ("shape", "size", "dim", "ndim", "device")


class Norm(NamedTuple):
    """A module that computes what ``nn.RMSNorm`` or ``nn.LayerNorm`` does."""

    #: Whether it subtracts the mean.
    centers: bool
    eps: float
    #: Whether it multiplies by ``1 + weight``.
    zero_centered: bool


class Mlp(NamedTuple):
    """A module that computes what ``fp8overlap.mlp`` does. Its children are given by name."""

    #: The gate, if it is a layer of its own, and the up projection.
    firsts: tuple[str, ...]
    down: str
    #: Whether one layer makes the gate's features and then the up projection's.
    packed: bool
    activation: str
    #: An ``nn.Dropout`` that follows.
    dropout: str | None


def _normal(*shape: int, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator("cpu").manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _agree(result: object, expected: torch.Tensor) -> bool:
    return (
        isinstance(result, torch.Tensor)
        and result.shape == expected.shape
        and torch.allclose(result.float(), expected, rtol=1e-5, atol=1e-5)
    )


@torch.no_grad()
def _call(copy: nn.Module, x: torch.Tensor) -> Any:
    """Runs the class's code as far as it gets with None for all its other arguments."""
    forward = type(copy).forward
    with (
        contextlib.suppress(Exception),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        others = [*inspect.signature(forward).parameters.values()][2:]
        required = [
            each.name
            for each in others
            if each.default is each.empty
            and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        return forward(copy, x, **dict.fromkeys(required))
    return None


def _with_children(
    module: nn.Module, calls: Mapping[str, Callable[..., Any]], training: bool = False
) -> nn.Module:
    """A stand-in in which ``calls`` take the place of some children."""
    copy = stand_in(module)
    copy.training = training
    for name, child in module.named_children():
        own = _with_children(child, {}, training)
        call = calls.get(name) or type(child).forward.__get__(own)
        copy._modules[name] = redirected(own, call)
    return copy


def is_patched(module: nn.Module) -> bool:
    """Whether another library has replaced its ``forward``. A hub kernel computes the same."""
    forward = vars(module).get("forward")
    forward = forward.args[1] if is_wrapped(module) and forward else forward
    return forward is not None and not hasattr(type(module), "kernel_layer_name")


def norm_of(module: nn.Module) -> Norm | None:
    """If the module is a norm over the last dimension, with a weight and perhaps a bias."""
    shapes = {name: each.shape for name, each in module.named_parameters()}
    if module._modules or is_patched(module) or {*shapes} - {"bias"} != {"weight"}:
        return None
    if len(shapes["weight"]) != 1:
        return None
    width, copy = shapes["weight"][0], stand_in(module)
    for seed, name in enumerate(shapes, 1):
        copy._parameters[name] = cast(nn.Parameter, _normal(width, seed=seed))
    weight, bias = copy._parameters["weight"], copy._parameters.get("bias")
    assert weight is not None
    # Only the small tokens show the eps.
    x = (_normal(1, 5, width) + 1) * torch.logspace(1, -7, 5, device="cpu").unsqueeze(1)
    result = _call(copy, x)
    numbers = [value for value in vars(module).values() if isinstance(value, float) and value > 0]
    for eps in (*numbers, torch.finfo(torch.float32).eps):
        for zero_centered in (False, True):
            gain = weight + zero_centered
            if _agree(result, F.layer_norm(x, [width], gain, bias, eps)):
                return Norm(True, eps, zero_centered)
            if bias is None and _agree(result, F.rms_norm(x, [width], gain, eps)):
                return Norm(False, eps, zero_centered)
    return None


def packed_parts(module: nn.Module, first: str, second: str, world: int) -> int | None:
    """Into how many equal parts an MLP cuts its first layer's output: 2 for a gate and the rest.

    It is an answer only if, given one rank's slice of each part, the MLP passes that rank's slice
    on to its second layer.
    """
    hidden, width = _features(module, first)

    def hidden_activation(features: torch.Tensor) -> torch.Tensor | None:
        seen: list[torch.Tensor] = []
        calls: dict[str, Callable[..., Any]] = {
            first: lambda _: features.clone(),
            second: seen.append,
        }
        _call(_with_children(module, calls), _normal(1, _TOKENS, hidden))
        return seen[0] if len(seen) == 1 else None

    features = _normal(1, _TOKENS, width)
    parts, whole = width // _features(module, second)[0], hidden_activation(features)
    if whole is None or not parts or width % (parts * world):
        return None
    slices = features.unflatten(-1, (parts, world, -1)).unbind(-2)
    pairs = zip(slices, whole.chunk(world, -1), strict=False)
    return parts if all(_agree(hidden_activation(x.flatten(-2)), y) for x, y in pairs) else None


def mlp_of(module: nn.Module, columns: Sequence[str]) -> Mlp | None:
    """If the module is just an MLP, in training and in evaluation, that starts with ``columns``."""
    children = dict(module.named_children())
    layers = [name for name, child in children.items() if features_of(child)]
    downs = [name for name in layers if name not in columns]
    owned = {parameter for name in layers for parameter in children[name].parameters()}
    if len(downs) != 1 or len(layers) != len(columns) + 1 or owned != set(module.parameters()):
        return None
    if len(columns) > 2 or any(map(is_patched, module.modules())):
        return None
    packed = _features(module, columns[0])[1] != _features(module, downs[0])[0]
    dropouts = [name for name, child in children.items() if type(child) is nn.Dropout]
    if len(dropouts) > 1:
        return None
    runs = [_run_mlp(module, columns, downs[0], dropouts, training) for training in (False, True)]
    for firsts, activation in itertools.product(itertools.permutations(columns), _ACTIVATIONS):
        form = Mlp(firsts, downs[0], packed, activation, next(iter(dropouts), None))
        if all(run is not None and _explains(form, *run) for run in runs):
            return form
    return None


def _run_mlp(
    module: nn.Module, columns: Sequence[str], down: str, dropouts: Sequence[str], training: bool
) -> tuple[dict[str, torch.Tensor], torch.Tensor] | None:
    """The outputs that the first layers were made to give, and what the last layer then got."""
    x, y = (
        _normal(1, 4, _features(module, name)[i], seed=i)
        for i, name in enumerate((columns[0], down))
    )
    # The large tokens show clamping.
    sizes = torch.logspace(-1, 5, 4, device="cpu").unsqueeze(1).sqrt()
    outputs = {
        name: _normal(1, 4, _features(module, name)[1], seed=seed) * sizes
        for seed, name in enumerate(columns, 2)
    }
    inputs: dict[str, list[torch.Tensor]] = {name: [] for name in (*columns, down)}

    def layer(name: str, given: torch.Tensor) -> torch.Tensor:
        inputs[name].append(given.clone())
        return outputs.get(name, y).clone()

    calls: dict[str, Callable[..., Any]] = {name: functools.partial(layer, name) for name in inputs}
    calls |= dict.fromkeys(dropouts, torch.neg)  # It shows where the dropout is.
    result = _call(_with_children(module, calls, training), x.clone())
    if any(len(each) != 1 for each in inputs.values()) or not _agree(result, -y if dropouts else y):
        return None
    return (outputs, inputs[down][0]) if all(_agree(inputs[n][0], x) for n in columns) else None


def _explains(form: Mlp, outputs: Mapping[str, torch.Tensor], hidden: torch.Tensor) -> bool:
    parts = [outputs[name] for name in form.firsts]
    if form.packed:
        parts = [half for part in parts for half in part.chunk(2, -1)]
    if len(parts) > 2 or any(part.shape != hidden.shape for part in parts):
        return False
    for width in (_GLANCE, None):
        gate, *up = (part[..., :width] for part in parts)
        # Equal formulas of an activation round differently, and the up projection magnifies that.
        activated = hidden[..., :width] / (up[0] if up else 1)
        if not _agree(activated, _ACTIVATIONS[form.activation](gate)):
            return False
    return True


def readers_of_norms(block: nn.Module, norms: Sequence[str], width: int) -> dict[str, str]:
    """For those of a block's norms whose output is only ever the input of one child: that child."""
    outputs = {name: _normal(1, _TOKENS, width) for name in norms}
    readers: dict[str, list[str]] = {name: [] for name in norms}

    def child(name: str, is_attention: bool, /, *args: Any, **kwargs: Any) -> Any:
        main = args[0] if args else kwargs.get("hidden_states")
        for norm, value in itertools.product(norms, (*args, *kwargs.values())):
            if value is outputs[norm]:
                readers[norm].append(name if value is main else "")
        y = outputs[name] if name in outputs else _normal(1, _TOKENS, width)
        return (y, None) if is_attention else y

    calls = {
        name: functools.partial(child, name, head_size(module) is not None)
        for name, module in block.named_children()
    }
    copy, x = _with_children(block, calls), _normal(1, _TOKENS, width)
    with contextlib.ExitStack() as modes:
        uses = {name: modes.enter_context(_Uses(output)) for name, output in outputs.items()}
        result = _call(copy, x)
    results = result if isinstance(result, tuple) else [result]
    return {
        name: readers[name][0]
        for name in norms
        if len(readers[name]) == 1 and not uses[name].names and result is not None
        if not any(each is outputs[name] for each in results)
    }


def only_projects(module: nn.Module, columns: Sequence[str]) -> bool:
    """Whether ``forward`` does no more with its input than ask for its shape and project it.

    An attention does not run without its model's other arguments, so this reads its source.
    """
    try:
        source = inspect.getsource(inspect.unwrap(type(module).forward))
        (function,) = ast.parse(textwrap.dedent(source)).body
        own, name = (each.arg for each in cast(ast.FunctionDef, function).args.args[:2])
    except (OSError, TypeError, SyntaxError, ValueError):
        return False
    uses = harmless = 0
    for node in ast.walk(function):
        match node:
            case ast.Name(id=found) if found == name:
                uses += 1
            case ast.Attribute(ast.Name(id=found), attr) if found == name and attr in _METADATA:
                harmless += 1
            case ast.Call(ast.Attribute(ast.Name(id=owner), layer), [ast.Name(id=found)], []):
                # A layer that the module lacks is in a branch that it never takes.
                is_column = owner == own and (layer in columns or not hasattr(module, layer))
                harmless += found == name and is_column
    return uses == harmless and not is_patched(module)


def head_size(module: nn.Module) -> int | None:
    """The width of a head, if the module is an attention that says so."""
    sizes = (getattr(module, attribute, None) for attribute in HEAD_SIZES)
    return next((size for size in sizes if isinstance(size, int)), None)


class _Uses(TorchFunctionMode):
    """Records the torch functions that are given a tensor, and the pieces that they cut from it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self.tensor = tensor
        self.names: set[str] = set()
        self.pieces: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [*args, *(kwargs or {}).values()]
        given += [each for value in given if isinstance(value, list | tuple) for each in value]
        if any(each is self.tensor for each in given):
            name = (resolve_name(func) or "").removesuffix(".__get__").rpartition(".")[2]
            self.names.add(name)
            if name in _CUTS:
                self.pieces += [result] if isinstance(result, torch.Tensor) else result
        return result


def cuts_into(module: nn.Module, first: str, widths: Sequence[int]) -> bool:
    """Whether an attention cuts its first layer's output into adjacent pieces of these widths."""
    features = torch.arange(sum(widths), dtype=torch.float32, device="cpu").repeat(1, _TOKENS, 1)
    copy = _with_children(module, {first: lambda _: features})
    x = _normal(1, _TOKENS, _features(module, first)[0])
    with _Uses(features) as cuts:
        _call(copy, x)
    expected = features.split(list(widths), -1)
    if cuts.names - {*_CUTS, *_METADATA} or len(cuts.pieces) != len(expected):
        return False
    return all(map(torch.equal, cuts.pieces, expected))


def _features(module: nn.Module, name: str) -> tuple[int, int]:
    features = features_of(module.get_submodule(name))
    assert features is not None
    return features
