"""All that this library takes from torch's private interface.

Nothing here is needed to import the library. A name that a release of torch lacks is replaced by a
slower public equivalent; where there is none, the one feature that needs it raises. A test fails as
soon as a name is missing.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

#: The names that were looked up and not found. Those of CUDA are absent from CPU builds.
missing: list[str] = []


def _find(name: str, fallback: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        missing.append(name)

    def unavailable(*arguments: object, **options: object) -> None:
        raise RuntimeError(
            f"fp8overlap needs {name.replace(':', '.')} here, and torch {torch.__version__} has "
            "none. Use torch 2.11 to 2.13, or a newer fp8overlap."
        )

    return fallback or unavailable


# Kinds of tensor.

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


def is_dtensor(value: object) -> bool:
    """Without importing DTensor, which is slow."""
    return hasattr(value, "placements")


# Allocation and streams, in a fraction of the public functions' host time.

#: Takes sizes and strides as plain tuples, and a type.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


@functools.cache
def _public_allocator(device: str) -> Allocator:
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device=device
    )


_on_cpu = _find("torch:_C._dynamo.guards._empty_strided_cpu", _public_allocator("cpu"))
_on_gpu = _find("torch:_C._dynamo.guards._empty_strided_cuda", _public_allocator("cuda"))
_current_gpu = _find("torch:_C._cuda_getDevice", torch.cuda.current_device)
#: The raw handle of a GPU's current stream.
current_stream: Callable[[int], int] = _find(
    "torch:_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)


def allocator(gpu: int | None) -> Allocator:
    """For that GPU, or for the CPU. Use it at once: it may depend on the current device."""
    if gpu is None:
        return _on_cpu  # type: ignore[no-any-return]
    return _on_gpu if gpu == _current_gpu() else _public_allocator(f"cuda:{gpu}")


def _public_alias(base: torch.Tensor, sizes: Any, strides: Any, offset: int) -> torch.Tensor:
    """A view that starts ``offset`` elements after its base."""
    return base.as_strided(sizes, strides, base.storage_offset() + offset)


#: The same for plain tensors, unseen by autograd and by whatever watches the operators.
alias = _find("torch:_C._dynamo.guards._reinterpret_tensor", _public_alias)


# What watches the operators. If one cannot be asked, every call goes through the dispatcher.


def _maybe() -> bool:
    return True


_dispatch_modes = _find("torch:_C._len_torch_dispatch_stack", _maybe)
_function_modes = _find("torch:_C._is_torch_function_mode_enabled", _maybe)
_jit_tracing = _find("torch:_C._is_tracing", _maybe)
_profiling = _find("torch:autograd._profiler_enabled", _maybe)
# Dynamo's hook is also set in the frames that it has given up on.
_frame_hook = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback", _maybe)
functorch_is_active: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active", bool)


def is_observed() -> bool:
    """Whether a tracer, a mode or a profiler has to see a call as an operator.

    Dynamo cannot trace this: ask ``torch.compiler.is_compiling()`` first.
    """
    return bool(
        _dispatch_modes() or _function_modes() or _profiling() or _frame_hook() or _jit_tracing()
    )


def is_traced() -> bool:
    """Whether ``make_fx`` or ``torch.jit.trace`` records a graph, to be run later."""
    if not is_observed():
        return False
    from torch.fx.experimental import proxy_tensor

    return bool(proxy_tensor.get_proxy_mode() or _jit_tracing())


#: ``torch.compiler.disable``, but it imports the compiler only when the function is called.
not_compiled = _find("torch:_disable_dynamo", torch.compiler.disable)
without_dispatch_modes = _find(
    "torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext
)


_register_effect = _find("torch.library:Library._register_effectful_op", lambda *arguments: None)
_ORDERED = _find("torch._library.effects:EffectType.ORDERED")


def declare_side_effect(library: torch.library.Library, operator: str) -> None:
    """Keeps the compiler from dropping an operator."""
    _register_effect(library, operator, _ORDERED)


# Autograd.

any_autocast: Callable[[], bool] = _find("torch:_C._is_any_autocast_enabled", _maybe)
below_autograd = _find("torch:_C._AutoDispatchBelowAutograd")
_forward_mode_allowed = _find("torch:_C._is_fwd_grad_enabled", _maybe)
_computes_all_gradients = _find("torch:autograd._is_checkpoint_valid", bool)
_set_grad_enabled = _find("torch:_C._set_grad_enabled", torch.set_grad_enabled)
_will_execute = _find("torch:_C._will_engine_execute_node")
_running_node = _find("torch:_C._current_autograd_node")


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without its support for functorch, which takes most of its time.

    Its nodes also call ``backward`` at once, and do not first look for a ``vjp``.
    """
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def in_forward_mode() -> bool:
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def _callers(*names: str) -> Iterator[dict[str, Any]]:
    """The variables of the running functions that have those names."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name in names:
            yield frame.f_locals


def will_be_recomputed() -> bool:
    """Whether this runs in the first pass of a reentrant checkpoint, and backward can follow.

    That is the forward of an ``autograd.Function`` which autograd records. torch does not say
    which Function is running, so this looks for its ``ctx``. A compiled graph's recomputes nothing.
    """
    if _forward_mode_allowed() or torch.is_inference_mode_enabled():
        return False  # No Function's forward is running.
    contexts = [
        value
        for variables in _callers("forward")
        for value in variables.values()
        if isinstance(value, torch.autograd.function.BackwardCFunction)
    ]
    return not contexts or any(
        ctx.next_functions and type(ctx).__name__ != "CompiledFunctionBackward" for ctx in contexts
    )


def asked_for(ctx: Any) -> Sequence[bool]:
    """For each input of a Function but its first: whether the running backward pass wants it."""
    if _computes_all_gradients():
        return ctx.needs_input_grad[1:]  # type: ignore[no-any-return]
    return _are_asked_for(ctx.next_functions)


def leaves_of_partial_pass() -> list[tuple[torch.Tensor, bool]]:
    """The running node's leaves, and whether each one's gradient is wanted. Empty if all are."""
    running = None if _computes_all_gradients() else _running_node()
    edges = [e for e in getattr(running, "next_functions", ()) if hasattr(e[0], "variable")]
    return list(zip((node.variable for node, _ in edges), _are_asked_for(edges), strict=True))


def _are_asked_for(edges: Iterable[tuple[Any, int]]) -> list[bool]:
    was_enabled = torch.is_grad_enabled()
    try:
        _set_grad_enabled(True)
        return [node is not None and _is_asked_for(node) for node, _ in edges]
    finally:
        _set_grad_enabled(was_enabled)


def _is_asked_for(node: Any) -> bool:
    # torch refuses to answer for the leaves that torch.autograd.grad returns. Its own nodes know,
    # so an alias of the leaf is asked for a gradient. That is much quicker than the exception.
    leaf: Any = getattr(node, "variable", None)
    if type(leaf) in PLAIN_TYPES:
        view = leaf[...].grad_fn
        if view and view.next_functions[0][0] is node:
            return view(leaf) is not None
    try:
        return bool(_will_execute(node))
    except RuntimeError as error:
        if "leaf node" not in str(error):
            raise
        return True


def version_of(tensor: torch.Tensor) -> int:
    """Goes up with each change in place."""
    return tensor._version


def allow_changes_before_backward(tensors: Iterable[torch.Tensor]) -> None:
    """Marks traced tensors as torch.compile marks those that a Function keeps on its ctx.

    Unmarked, they become saved tensors, and the second of two pending backward passes raises.
    """
    from torch.fx.experimental import proxy_tensor

    for tensor in tensors if proxy_tensor.get_proxy_mode() else ():
        # torch 2.11 has no such mark, and a constant of the graph needs none.
        with contextlib.suppress(AttributeError, RuntimeError):
            for proxy in proxy_tensor._get_proxies(tensor):
                proxy.node.meta["saved_tensor_with_no_vc_check"] = True


# torch.distributed.

store_of = _find("torch.distributed.distributed_c10d:_get_process_group_store")
group_named = _find("torch.distributed.distributed_c10d:_resolve_process_group")
all_gather_options = _find("torch:_C._distributed_c10d.AllgatherOptions")
all_to_all_options = _find("torch:_C._distributed_c10d.AllToAllOptions")
_gloo_options = _find("torch.distributed:ProcessGroupGloo._Options")


def timeout_of(group: Any, device: torch.device) -> float | None:
    """In seconds: that of the group's backend for the device, or else of another of its backends.

    None if they do not tell, as MPI's.
    """
    for each in (device, torch.device("cuda"), torch.device("cpu")):
        with contextlib.suppress(AttributeError, RuntimeError):
            backend = group._get_backend(each)
            backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it.
            return float(backend.options._timeout.total_seconds())
    return None


def checkpoints_alone() -> bool:
    """Whether the running save or load of torch.distributed.checkpoint has this rank only."""
    found = (each.get("distW") for each in _callers("_save_state_dict", "_load_state_dict"))
    ranks = next(found, None)
    return ranks is not None and ranks.get_world_size() == 1


def write_items(key: str, tensor: torch.Tensor) -> Any:
    """How torch.distributed.checkpoint saves a plain tensor."""
    return _find("torch.distributed.checkpoint.planner_helpers:_create_write_items")(key, tensor)


def all_gather(backend: Any, target: torch.Tensor, source: torch.Tensor, options: Any) -> Any:
    return backend._allgather_base(target, source, options)


def gloo_options(timeout: datetime.timedelta, device: object) -> Any:
    options = _gloo_options()
    options._timeout, options._devices = timeout, [device]
    return options


def nccl_options(timeout: datetime.timedelta) -> Any:
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def strided_shard() -> type:
    """The placement that FSDP2 gives a dimension which is sharded twice. It imports DTensor."""
    name = "torch.distributed.tensor.placement_types:_StridedShard"
    return _find(name, type("Absent", (), {}))  # type: ignore[no-any-return]


# The benchmark.

scaled_mm = _find("torch:_scaled_mm")
#: Keeps the current stream busy for that many cycles.
sleep_on_gpu = _find("torch.cuda:_sleep")
