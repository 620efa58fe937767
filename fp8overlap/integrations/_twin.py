"""A weightless copy of a module, on which its code can be tried before anything is changed.

A twin lives on the CPU while a model is being planned. It reads no weight, so it costs little for
the largest model, and a model on "meta" has the same twin as a loaded one.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

from .._torch import PLAIN_TYPES
from ._classes import is_from
from ._comparison import Trace, noise
from ._linear import features_of

#: A parameter with more values than this gets none in a twin.
_MAX_VALUES = 2**20
#: A module's attributes that are no settings: its hooks, children, patches and so on.
MODULE_ATTRIBUTES = {*vars(nn.Module()), "forward", "_wrappers", "_compiled_call_impl"}


class Hollow(torch.Tensor):
    """A weight that has a shape but no values. Its product with anything is random."""

    #: The twin and the name of the module that the weight belongs to. None for a derived tensor.
    owner: tuple[Twin, str] | None = None

    @classmethod
    def like(cls, tensor: torch.Tensor, dtype: torch.dtype) -> Hollow:
        return torch.zeros((), dtype=dtype, device="cpu").expand(tensor.shape).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: list[torch.Tensor] = []

        def on_meta(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                given.append(value)
                shape, dtype = (each.__get__(value) for each in _SHAPE_AND_TYPE)
                return torch.empty(shape, dtype=dtype, device="meta")
            return torch.device("meta") if isinstance(value, torch.device) else value

        def on_cpu(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            for each in given:
                if isinstance(each, Hollow) and each.owner and func is not F.embedding:
                    each.owner[0].trace.weights_read.add(each.owner[1])
            has_values = any(type(each) is not cls and each.is_floating_point() for each in given)
            if has_values or func is F.embedding:
                return noise(value.shape, "hollow").to(value.dtype, copy=True)
            return cls.like(value, value.dtype)

        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return map_values(
            on_cpu, func(*map_values(on_meta, args), **map_values(on_meta, kwargs or {}))
        )


_SHAPE_AND_TYPE: tuple[Any, ...] = torch.Tensor.shape, torch.Tensor.dtype
_METADATA = [each.__get__ for each in _SHAPE_AND_TYPE]


class SplitError(RuntimeError):
    """Code has done something with a ``Split`` that a DTensor would refuse."""


class Split(torch.Tensor):
    """Stands for a DTensor of [batch, sequence, ...]. It has all values, but a DTensor's limits."""

    device_mesh, placements = None, (Shard(1),)

    def full_tensor(self) -> torch.Tensor:
        return self.as_subclass(torch.Tensor)

    to_local = full_tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given: list[Any] = []
        map_values(given.append, (args, kwargs))
        plain = [each for each in given if isinstance(each, torch.Tensor) and type(each) is not cls]
        name = getattr(func, "__name__", func)
        if name == "__setitem__" or any(each.numel() != 1 or each.requires_grad for each in plain):
            raise SplitError(f"it combines the tokens with another tensor, in {name}")
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if isinstance(result, torch.Tensor) and name != "as_subclass":
            tokens = next(each.shape[:2] for each in given if type(each) is cls)
            if result.shape[:2] != tokens:
                raise SplitError(f"it reshapes or reduces the tokens, in {name}")
        return result


def map_values(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to all that is in tuples, lists and dicts, and builds them anew."""
    if type(value) in (tuple, list):
        return type(value)([map_values(function, each) for each in value])
    if type(value) is dict:
        return {name: map_values(function, each) for name, each in value.items()}
    return function(value)


class Tap(nn.Linear):
    """Stands for a linear layer."""

    def __init__(self, twin: Twin, name: str, layer: nn.Module, features: tuple[int, int]) -> None:
        nn.Module.__init__(self)
        self.twin, self.name = twin, name
        self.in_features, self.out_features = features
        for key in ("weight", "bias"):
            value = layer._parameters.get(key)
            self._parameters[key] = None if value is None else twin.hollow(value, name)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if type(input) is Split:
            raise SplitError(f"it passes the tokens to {self.name}, which needs all of them")
        return self.twin.trace.tap(self.name, input, self.out_features)


class _Compiled(nn.ModuleDict):
    """Stands for the result of ``torch.compile``, or for a script, whose code cannot be copied."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self["_orig_mod"](*args, **kwargs)


class Twin:
    """A copy of a module with its classes and settings, but without weights or hooks.

    Linear layers are taps, unless ``untapped`` names them. Small parameters have random values.
    """

    def __init__(
        self, module: nn.Module, untapped: Collection[str] = (), dtype: torch.dtype = torch.float32
    ) -> None:
        self.dtype, self.trace, self._untapped = dtype, Trace(), untapped
        self._names = {each: name for name, each in module.named_modules()}
        self._copies: dict[int, Any] = {}
        with _isolated():
            self.module: Any = self.copy(module)

    def hollow(self, tensor: torch.Tensor, owner: str) -> Any:
        hollow = Hollow.like(tensor, self.dtype)
        hollow.owner = self, owner
        return hollow

    def run(
        self,
        module: nn.Module,
        call: Callable[[], Any],
        training: bool,
        trace: Trace,
        world: int = 1,
    ) -> Trace:
        """Fills the trace from a call of a part of the twin. In training it gets gradients too."""
        self.trace = trace
        for each in module.modules():
            each.training = training
        try:
            with _isolated(), _state_restored(module), torch.set_grad_enabled(training):
                with trace:
                    result = call()
                results = result.values() if isinstance(result, Mapping) else result
                is_many = isinstance(result, Mapping | tuple | list)
                trace.record("", next(iter(results)) if is_many else result)
                trace.record("type of the result", type(result))
                if training:
                    trace.differentiate(self._parameters_of(module), world)
        except Exception as error:
            trace.error = error
        return trace

    def _parameters_of(self, module: nn.Module) -> dict[str, torch.Tensor]:
        inside = set(module.modules())
        return {
            f"{name}.{key}": value
            for original, name in self._names.items()
            if (each := self._copies[id(original)]) in inside
            for key, value in each._parameters.items()
            if type(value) is nn.Parameter and value.requires_grad
        }

    def copy(self, value: Any) -> Any:
        """What stands for a module, a tensor or a config in the twin. All else is shared."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self._copy_module(value)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if isinstance(value, torch.Tensor):
            if value.is_meta or type(value) not in PLAIN_TYPES:
                value = noise(value.shape, "buffer").sigmoid().to(value.dtype)
            dtype = self.dtype if value.is_floating_point() else value.dtype
            return value.detach().to("cpu", dtype, copy=True)
        if is_from(value, "transformers") and hasattr(type(value), "_attn_implementation"):
            config = copy.deepcopy(value, self._copies)
            # These two run on any CPU, and the second has no loop over the experts.
            config._attn_implementation, config._experts_implementation = "eager", "batched_mm"
            return config
        return value

    def _copy_module(self, module: nn.Module) -> nn.Module:
        name, features = self._names.get(module, ""), features_of(module)
        if features and name not in self._untapped:
            tap = self._copies[id(module)] = Tap(self, name or "layer", module, features)
            for child in module.children():
                self.copy(child)
            return tap
        if isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules:
            children = {key: self.copy(child) for key, child in module.named_children()}
            compiled = self._copies[id(module)] = _Compiled(children)
            return compiled
        twin = self._copies[id(module)] = object.__new__(type(module))
        nn.Module.__init__(twin)
        for key, value in vars(module).items():
            if key not in MODULE_ATTRIBUTES:
                vars(twin)[key] = map_values(self.copy, value)
        twin._modules.update(map_values(self.copy, dict(module._modules)))
        twin._buffers.update(map_values(self.copy, dict(module._buffers)))
        for key, value in module._parameters.items():
            twin._parameters[key] = None if value is None else self._parameter(module, key, value)
        # A patch that reaches the module only as its argument can run on the twin.
        patch = vars(module).get("forward")
        is_method = isinstance(patch, types.MethodType) and patch.__self__ is module
        if patch and is_method and getattr(patch.__func__, "__closure__", ()) is None:
            vars(twin)["forward"] = functools.partial(_try_patch, patch.__func__, twin)
        # transformers collects router logits with hooks, which it has to install again.
        vars(twin).pop("_output_capturing_hooks_installed", None)
        if "gradient_checkpointing" in vars(twin):
            vars(twin)["gradient_checkpointing"] = False
        return twin

    def _parameter(self, module: nn.Module, key: str, value: torch.Tensor) -> Any:
        name = self._names.get(module, "")
        if value.numel() > _MAX_VALUES:
            return self.hollow(value, name)
        values = noise(value.shape, f"{name}.{key}") / (value.shape[1:].numel() or 1) ** 0.5
        return nn.Parameter(values.to(self.dtype))


def _try_patch(patch: Callable[..., Any], twin: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A patch that fails here is taken to be a GPU's kernel for what the class's code computes."""
    try:
        return patch(twin, *args, **kwargs)
    except Exception:
        return type(twin).forward(twin, *args, **kwargs)


@contextlib.contextmanager
def _state_restored(module: nn.Module) -> Iterator[None]:
    """Each run starts from the same counters and running statistics."""
    kept = [(vars(each), dict(vars(each))) for each in module.modules()]
    for own, _ in kept:
        own["_buffers"] = {k: v if v is None else v.clone() for k, v in own["_buffers"].items()}
    try:
        yield
    finally:
        for own, before in kept:
            own.clear()
            own.update(before)


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Runs alike whatever modes the caller is in, and leaves its random streams alone."""
    # A device's context slows every operation, so it is entered only where it changes something.
    is_on_cpu = torch.get_default_device().type == "cpu"
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        contextlib.nullcontext() if is_on_cpu else torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        yield


def call_with(module: nn.Module, x: torch.Tensor) -> Any:
    """Calls a module with None for the other arguments that it requires."""
    others = [*inspect.signature(type(module).forward).parameters.values()][2:]
    required = [
        each.name
        for each in others
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    return module(x, **dict.fromkeys(required))
