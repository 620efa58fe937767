"""The one ``autograd.Function`` of all blocks, and their registered operators.

Nothing here knows what a block computes. A kind of block brings three named tuples, whose fields an
operator's schema can hold: a description, and a forward and a backward call. ``Passes`` makes them
differentiable and compilable, and gives them DTensor parameters, ``main_grad`` and
``cache_weights``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from .. import _torch
from .._executor.plan import Tensors
from .._executor.types import WIDE_DTYPES
from .._ops import prepared
from .._ops.operators import Operator
from .._torch import PLAIN_TYPES
from . import weight_cache
from .padding import drop_stale


class Input(NamedTuple):
    """A tensor that may get a gradient."""

    name: str
    #: The result that holds its gradient. Inputs that share one get its rows, in their order.
    grad: str
    #: If the call has a tensor of this name, the gradient is added to that and not returned.
    main_grad: str = ""


class Roles:
    """What autograd does with a call's tensors. It may name some that a call lacks.

    A small layer's host time is as long as its GEMMs, so a description caches this.

    Args:
        inputs: "x" first.
        outputs: the name of each output's gradient, by the output's name.
        saved: the tensors and results that go through ``save_for_backward``.
        caches, histories: the FP8 weights of ``cache_weights``, and the amax histories. Like the
            main gradients they bypass ``save_for_backward``, because they may change before
            backward, or be absent when a checkpoint is recomputed.
        need_saving, need_x: the inputs whose gradients set a forward call's ``saves``, and those
            that also set its ``saves_x``.
        together: inputs whose gradients are all returned if any is wanted.
        spendable: saved results that backward may overwrite unless the graph is retained. They then
            become its call's field ``spent``.
    """

    def __init__(
        self,
        given: Collection[str],
        *,
        inputs: Sequence[Input],
        outputs: Mapping[str, str],
        saved: Sequence[str],
        need_saving: Sequence[str] = (),
        need_x: Sequence[str] = (),
        caches: Sequence[str] = (),
        histories: Sequence[str] = (),
        together: Sequence[str] = (),
        spendable: Sequence[str] = (),
    ) -> None:
        self.inputs, self.names = inputs, [each.name for each in inputs]
        self.outputs, self.output_grads = list(outputs), list(outputs.values())
        self.saved = [key for key in saved if key in given]
        self.saved_results = [key for key in saved if key not in given]
        self.need_saving, self.need_x = need_saving, need_x
        self.caches = [key for key in caches if key in given]
        self.histories = [key for key in histories if key in given]
        self.main_grads = {each.name: each.main_grad for each in inputs if each.main_grad in given}
        self.unsaved = [*self.caches, *self.histories, *self.main_grads.values()]
        self._together, self.spendable = frozenset(together), frozenset(spendable)
        self.wants = functools.cache(self._wants)

    def _wants(self, *asked: bool) -> tuple[frozenset[str], frozenset[str], list[tuple[str, bool]]]:
        """The inputs whose gradients are returned, and those whose gradients are accumulated.

        Then for each input the result that holds its gradient, if any, and whether it shares that.
        """
        wanted = frozenset(name for name, ask in zip(self.names, asked, strict=True) if ask)
        wanted |= self._together if wanted & self._together else frozenset()
        returned = wanted.difference(self.main_grads)
        results = [each.grad if each.name in returned else "" for each in self.inputs]
        return returned, wanted - returned, [(key, results.count(key) > 1) for key in results]


class Description(Protocol):
    @property
    def name(self) -> str: ...

    def roles(self, tensors: Tensors) -> Roles: ...

    def weight_casts(self) -> Iterable[weight_cache.Cast]: ...


class Passes:
    """The operators ``torch.ops.fp8overlap.<name>_forward`` and ``_backward``, and their autograd.

    Args:
        forward: a ``prepared.Call`` with the fields (description, saves, saves_x), and the property
            ``keeps_x``: whether x itself is saved.
        backward: one with the fields (forward, x_shape, returned, accumulated), whose last two are
            sets of inputs' names. Its property ``histories`` names those that it adds to, and
            ``written`` also the main gradients.
        prologue: runs before a forward call on several ranks. It takes what ``prepared.run`` takes,
            may add tensors, and returns the call to make. An operator's body runs it too, with
            ``in_operator=True``, and the results' shapes are fixed by then.
    """

    #: Whether the descriptions have ``weight_casts``.
    has_weights = True

    def __init__(
        self,
        name: str,
        forward: type[Any],
        backward: type[Any],
        prologue: Callable[..., Any] | None = None,
    ) -> None:
        self.forward_call, self.backward_call, self._prologue = forward, backward, prologue
        self.forward = Operator(
            f"{name}_forward", forward, autograd=self._derivative, body=self._forward
        )
        self.backward = Operator(
            f"{name}_backward", backward, writes=lambda call: call.written, body=_traced_backward
        )

    def trace(self, description: Description, tensors: Tensors, peers: str) -> None:
        """The forward pass under torch.compile. What it saves is decided below the operator."""
        self.forward.dispatch(self.forward_call(description, False, False), tensors, peers)

    def _forward(self, call: prepared.Call, tensors: Tensors, peers: str, identity: int) -> None:
        """The forward operator's body. Only here are its tensors real, and have addresses."""
        drop_stale(tensors)
        if self._prologue and peers:
            call = self._prologue(call, tensors, peers, identity, in_operator=True)
        prepared.run(call, tensors, peers, identity)

    def _derivative(self, call: Any, tensors: Tensors, peers: str, identity: int) -> None:
        self.run(call[0], tensors, {}, peers, identity, call)

    def run(
        self,
        description: Description,
        tensors: Tensors,
        owners: Tensors,
        peers: str,
        identity: int,
        traced: Any = None,
    ) -> None:
        """Runs the forward pass, records it for autograd, and adds the outputs to ``tensors``.

        Args:
            owners: the DTensors whose local tensors are among ``tensors``. They get the gradients.
            peers, identity: see ``prepared.run``.
            traced: the operator's call. It only adds to what is saved, because an exported graph
                may be run with other gradients wanted than it was traced with.
        """
        if _torch.functorch_is_active():
            raise RuntimeError(
                f"{description.name}: torch.func transforms (functorch) cannot go through the FP8 "
                "layers. Use torch.autograd.grad, or nn.Linear here."
            )
        if weight_cache.open_blocks and not traced and self.has_weights:
            for cast in description.weight_casts():
                weight_cache.add_cached(cast, tensors, owners)
        saves, saves_x = traced[1:] if traced else (False, False)
        # Forward-mode autograd ignores no_grad. It must reach the Function, which refuses it.
        if records := torch.is_grad_enabled() or _torch.in_forward_mode():
            roles, given = description.roles(tensors), (tensors | owners) if owners else tensors
            for key in roles.need_x:
                saves_x = saves_x or given[key].requires_grad
            for key in () if saves_x else roles.need_saving:
                saves = saves or given[key].requires_grad
        elif _torch.will_be_recomputed() and type(tensors["x"]) in PLAIN_TYPES:
            # A reentrant checkpoint's first pass must use the scales that its second will.
            # A traced graph may run elsewhere, so it decides when it runs.
            saves = saves or bool(description.roles(tensors).histories)
        call = self.forward_call(description, saves or saves_x, saves_x)
        if self._prologue and peers and not traced:
            call = self._prologue(call, tensors, peers, identity)
        if not records:
            return _run(self.forward, call, tensors, peers, identity)
        state = self, call, tensors, owners, peers, identity, roles
        outputs = _apply(state, *map(given.get, roles.names))
        return tensors.update(zip(roles.outputs, outputs))  # noqa: B905


def check_backward_tensors(
    name: str, tensors: Tensors, shapes: Mapping[str, Sequence[int]], main_grads: Mapping[str, str]
) -> None:
    """What was saved may have been through hooks, and what was not may have been replaced.

    Args:
        shapes: those that forward left, by the tensors' names.
        main_grads: the name of each weight's main gradient, by the weight's name.
    """
    device = next(iter(tensors.values())).device  # The output's gradient comes first.
    for weight, key in main_grads.items():
        main, size = tensors.get(key), tensors[weight].shape
        fits = main is None or (main.shape == size and main.device == device)
        if main is not None and not (fits and main.dtype in WIDE_DTYPES):
            raise ValueError(
                f"{name}: weight.main_grad is {main.dtype} of shape {list(main.shape)} on "
                f"{main.device}; make it float32 of shape {list(size)} on {device}."
            )
    for key, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(
                f"{name}: a tensor saved for backward is on {tensor.device} and the gradient on "
                f"{device}. Have the saved-tensor hook move it back."
            )
        if key in shapes and tensor.shape != shapes[key]:
            raise ValueError(
                f"{name}: {key} has shape {list(tensor.shape)} in backward; forward left it as "
                f"{list(shapes[key])}. A saved-tensor hook must give back what it was given."
            )


def _run(operator: Operator[Any], call: Any, tensors: Tensors, peers: str, identity: int) -> None:
    """Eager calls skip torch's dispatcher, unless something has to see them as an operator."""
    are_plain = PLAIN_TYPES.issuperset(map(type, tensors.values()))
    if are_plain and not (next(iter(tensors.values())).is_meta or _torch.is_observed()):
        drop_stale(tensors)
        return prepared.run(call, tensors, peers, identity)
    with _torch.below_autograd():
        return operator.dispatch(call, tensors, peers, identity)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *inputs: torch.Tensor) -> Any:
        """``inputs`` repeats x and the parameters, where autograd can see them."""
        passes, call, tensors, owners, peers, identity, roles = state
        saved, x, unsaved = {key: tensors[key] for key in roles.saved}, inputs[0], {}
        if roles.unsaved:
            unsaved = {key: tensors[key] for key in roles.unsaved}
            if type(x) not in PLAIN_TYPES:
                _torch.allow_changes_before_backward(unsaved.values())
            for name, main_grad in roles.main_grads.items():
                del tensors[main_grad]
                if hasattr(weight := inputs[roles.names.index(name)], "grad_added_to_main_grad"):
                    unsaved[name] = weight
        _run(passes.forward, call, tensors, peers, identity)
        for key in roles.saved_results:
            if key in tensors:
                saved[key] = tensors[key]
        if call.keeps_x:
            saved["x"] = x
        ctx.save_for_backward(*saved.values())
        # A change of a DTensor in place does not show in its local tensor's version.
        versions = [(key, _torch.version_of(owners[key])) for key in owners if key in saved]
        ctx.state = passes, call, peers, identity, roles, x.shape, tuple(saved), unsaved
        ctx.dtensors = owners, versions
        return tuple(map(tensors.get, roles.outputs))

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> Any:
        passes, forward, peers, identity, roles, x_shape, keys, unsaved = ctx.state
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{forward.name}: backward was called with create_graph=True, but the FP8 layers "
                "have no second derivative. Use nn.Linear where you need one."
            )
        asked, (owners, versions) = _torch.asked_for(ctx), ctx.dtensors
        if not any(asked):
            return (None,) * (1 + len(asked))
        for key, version in versions:
            if _torch.version_of(owners[key]) != version:
                raise RuntimeError(
                    f"{forward.name}: {key} is needed for the gradients, and has been modified by "
                    "an inplace operation since the forward pass. Run backward before the "
                    "optimiser's step."
                )
        returned, accumulated, results = roles.wants(*asked)
        call, tensors = passes.backward_call(forward, x_shape, returned, accumulated), {}
        for key, grad in zip(roles.output_grads, output_grads):  # noqa: B905
            tensors[key] = grad.to_dense() if grad.is_sparse else grad
        tensors.update(zip(keys, ctx.saved_tensors))  # noqa: B905
        if unsaved:
            is_partial = tuple(asked) != ctx.needs_input_grad[1:]
            _add_unsaved(call, roles, unsaved, tensors, is_partial)
        # An operator promises to leave its inputs alone.
        if roles.spendable and not (_torch.retains_graph() or _torch.is_observed()):
            call = call._replace(spent=roles.spendable)
            # If this pass fails, another one must not take them for what forward left.
            torch.autograd.graph.increment_version([tensors[key] for key in roles.spendable])
        _run(passes.backward, call, tensors, peers, identity)
        grads: list[torch.Tensor | None] = [None]
        starts: dict[str, int] = {}
        for name, (result, is_shared) in zip(roles.names, results):  # noqa: B905
            if result:
                grad = tensors[result]
                if is_shared:
                    grad = _next_rows(grad, tensors[name].shape, starts, result)
                grads.append(_torch.as_gradient(grad, owners[name]) if name in owners else grad)
            elif name in accumulated and name in unsaved:
                grads.append(_megatron_placeholder(unsaved[name]))
            else:
                grads.append(None)
        return tuple(grads)


_apply = _torch.direct_apply(_Block)


def _add_unsaved(
    call: Any, roles: Roles, unsaved: Tensors, tensors: Tensors, is_partial: bool
) -> None:
    """Gives a backward pass the caches, and the main gradients and histories that it writes."""
    for key in roles.caches:
        tensors[key] = unsaved[key]
    for name, key in roles.main_grads.items():
        if name in call.accumulated:
            tensors[key] = unsaved[key]
    for key in call.histories if roles.histories else ():
        if key in unsaved:
            tensors[key] = unsaved[key]
            if is_partial:  # The rest of a split pass gets the same scales, and records nothing.
                unsaved[key] = unsaved[key].clone()


def _next_rows(joined: torch.Tensor, shape: torch.Size, starts: dict[str, int], key: str) -> Any:
    """The next input's gradient in a matrix that holds several. A vector takes one row."""
    start, rows, cols = starts.get(key, 0), shape[0] if len(shape) == 2 else 1, shape[-1]
    starts[key] = start + rows
    if type(joined) is not torch.Tensor or _torch.is_observed():
        return joined[start : start + rows].view(shape)
    return _torch.alias(joined, tuple(shape), (cols, 1)[-len(shape) :], start * cols)


def _megatron_placeholder(weight: Any) -> torch.Tensor:
    """Megatron's gradient hook needs a gradient to fire, and is told not to read it."""
    weight.grad_added_to_main_grad = True
    shared = getattr(weight, "zero_out_wgrad", False)  # Tied weights: it is read after all.
    return torch.zeros_like(weight) if shared else torch.empty_like(weight)


def _traced_backward(call: Any, tensors: Tensors, peers: str, identity: int) -> None:
    """The backward operator's body.

    A compiled graph computes all its gradients, whichever autograd asked for. That is harmless
    but for main gradients, which would then be added to in each half of a split backward pass.
    """
    if call.accumulated:
        leaves = [each for each in _torch.leaves_of_partial_pass() if hasattr(each[0], "main_grad")]
        wanted = (name for name in call.accumulated if _is_wanted(call.name, tensors[name], leaves))
        call = call._replace(accumulated=frozenset(wanted))
    if call.returned or call.accumulated:
        prepared.run(call, tensors, peers, identity)


def _is_wanted(name: str, weight: torch.Tensor, leaves: list[tuple[torch.Tensor, bool]]) -> bool:
    """A weight that a saved-tensor hook has copied could be any of the leaves."""
    address = weight.data_ptr()
    own = {wanted for leaf, wanted in leaves if _torch.local_of(leaf).data_ptr() == address}
    answers = own or {wanted for _, wanted in leaves}
    if len(answers) > 1:
        raise RuntimeError(
            f"{name}: this pass asks for only some of a compiled graph's main gradients, and "
            "a saved-tensor hook has copied the weights, so they cannot be told apart. Ask for "
            "all of them at once, or have the hook leave parameters alone."
        )
    return all(answers)
