"""All that this library takes from torch's private interface.

Nothing here is needed to import the library. A name that a release of torch lacks is replaced by a
slower public equivalent; where there is none, the one feature that needs it raises. A test fails as
soon as a name is missing.
"""

from __future__ import annotations

import contextlib
import copy
import datetime
import functools
import operator
import pkgutil
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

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


def set_for_a_call(owner: object, name: str, value: object) -> None:
    """``setattr``, for a value that the same call sets back, also if it is compiled.

    The compiler refuses side effects under activation checkpointing, even those that cancel out.
    """
    if torch.compiler.is_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            _set, owner, name, value
        )
    else:
        setattr(owner, name, value)


def call_in_mode(mode: torch.overrides.TorchFunctionMode, call: Callable[[], Any]) -> Any:
    """``with mode: return call()``, which the compiler would take for such a side effect."""
    if not torch.compiler.is_compiling():
        with mode:
            return call()
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    unchecked(_push_mode, mode)
    try:
        return call()
    finally:
        unchecked(_pop_mode)


def _push_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    torch._C._push_on_torch_function_stack(mode)


def _pop_mode() -> None:
    torch._C._pop_torch_function_stack()


def _set(owner: object, name: str, value: object) -> None:
    setattr(owner, name, value)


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


class Pool:
    """A CUDA graph's memory. Once it is released, ``torch.cuda.empty_cache()`` frees it.

    Dropping a ``torch.cuda.MemPool`` aborts the process if any other pool is in use just then.
    """

    def __init__(self, device: torch.device) -> None:
        self._key, self._exists = (device.index, torch.cuda.graph_pool_handle()), False

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        """This thread's allocations come from the pool. Use it once."""
        torch._C._cuda_beginAllocateCurrentThreadToPool(*self._key)
        self._exists = True
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(*self._key)

    def release(self) -> None:
        if self._exists:
            torch._C._cuda_releasePool(*self._key)


def wrap_device_syncs(wrapper: Callable[..., Any]) -> None:
    """Has torch's functions that synchronize a whole device call ``wrapper(own, ...)``."""
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        setattr(torch._C, name, functools.partial(wrapper, getattr(torch._C, name)))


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
in_compiled_code = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback", _maybe)
functorch_is_active: Callable[[], bool] = _find("torch:_C._are_functorch_transforms_active", bool)


def has_dispatch_mode() -> bool:
    return bool(_dispatch_modes())


def is_observed() -> bool:
    """Whether a tracer, a mode or a profiler has to see a call as an operator.

    Dynamo cannot trace this: ask ``torch.compiler.is_compiling()`` first.
    """
    return bool(
        _dispatch_modes()
        or _function_modes()
        or _profiling()
        or in_compiled_code()
        or _jit_tracing()
    )


#: The tables of the hooks that run for every module.
GLOBAL_HOOKS = tuple(
    getattr(torch.nn.modules.module, f"_global_{kind}_hooks", {})
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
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


def declare_side_effect(library: torch.library.Library, name: str) -> None:
    """Keeps the compiler from dropping an operator."""
    _register_effect(library, name, _ORDERED)


# Autograd.

any_autocast: Callable[[], bool] = _find("torch:_C._is_any_autocast_enabled", _maybe)
below_autograd = _find("torch:_C._AutoDispatchBelowAutograd")
_forward_mode_allowed = _find("torch:_C._is_fwd_grad_enabled", _maybe)
_computes_all_gradients = _find("torch:autograd._is_checkpoint_valid", bool)
_set_grad_enabled = _find("torch:_C._set_grad_enabled", torch.set_grad_enabled)
_will_execute = _find("torch:_C._will_engine_execute_node")
_backward_pass = _find("torch:_C._current_graph_task_id", lambda: -1)
_running_node = _find("torch:_C._current_autograd_node")


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """``function.apply`` without its support for functorch, which takes most of its time.

    Its nodes also call ``backward`` at once, and do not first look for a ``vjp``.
    """
    if node := getattr(function, "_backward_cls", None):
        node.apply = function.backward
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


#: Has a weak reference to the context of the outermost autograd Function that a thread last began.
_outermost = threading.local()


def watch_functions() -> None:
    """Lets ``will_be_recomputed`` answer. torch does not say which Function is running."""
    torch.autograd.function.BackwardCFunction.__init__ = _note_context  # type: ignore[assignment]


def _note_context(ctx: Any) -> None:
    if _forward_mode_allowed():  # torch switches forward-mode autograd off inside a Function.
        _outermost.context = weakref.ref(ctx)


def will_be_recomputed() -> bool:
    """Whether this runs in the first pass of a reentrant checkpoint, and backward can follow.

    That is the forward of a Function that autograd records. A compiled graph is such a Function
    too, but it recomputes nothing.
    """
    if _forward_mode_allowed() or torch.is_inference_mode_enabled():
        return False
    ctx = _outermost.context() if hasattr(_outermost, "context") else None
    return bool(ctx and ctx.next_functions) and type(ctx).__name__ != "CompiledFunctionBackward"


def is_recomputing() -> bool:
    """Whether a checkpoint's forward pass is being run again, during backward."""
    return _backward_pass() != -1 and torch.is_grad_enabled()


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


#: Whether the backward pass that is running may be followed by another through the same graph.
retains_graph = _find("torch:_C._autograd._get_current_graph_task_keep_graph", _maybe)

#: A tensor's version, which goes up with each change in place.
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def version_watcher(tensor: torch.Tensor) -> torch.Tensor:
    """Has the version of a tensor or DTensor from now on, without keeping its memory alive."""
    watcher = tensor.detach()
    values = "_local_tensor" if is_dtensor(tensor) else "data"
    setattr(watcher, values, local_of(watcher).new_empty(0))
    return watcher


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of. A leaf, and what is no view, is its own."""
    return tensor if tensor.is_leaf or tensor._base is None else tensor._base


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


def all_gather(backend: Any, target: torch.Tensor, source: torch.Tensor, options: Any) -> Any:
    return backend._allgather_base(target, source, options)


def gloo_options(timeout: datetime.timedelta, device: object) -> Any:
    options = _gloo_options()
    options._timeout, options._devices = timeout, [device]
    return options


def num_collectives(group: Any) -> int:
    """How many collectives this rank has started on a process group."""
    return int(group._get_sequence_number_for_group())


def uses_gloo_for_gpus(group: Any) -> bool:
    return "cuda:gloo" in torch.distributed.get_backend_config(group)


def let_dtensors_gather(group: Any) -> None:
    """DTensor's all-gather crashes the process if it sends a GPU's tensor through Gloo.

    It calls Gloo's coalesced all-gather, which takes any address for one of the host. So a process
    that has DTensors on such a group gets another implementation of that operator for GPUs.
    """
    if uses_gloo_for_gpus(group):
        _replace_all_gather()


@functools.cache
def _replace_all_gather() -> None:
    def gather(part: torch.Tensor, world: int, name: Any) -> Any:
        group, part = group_named(name) if isinstance(name, str) else name, part.contiguous()
        if not uses_gloo_for_gpus(group):  # This is what torch's own implementation does.
            operators = torch.ops._c10d_functional
            return operators.all_gather_into_tensor_coalesced([part], world, name)[0]
        parts = [torch.empty_like(part) for _ in range(world)]
        torch.distributed.all_gather(parts, part, group)
        return torch.cat(parts)

    torch.library.register_kernel("_c10d_functional::all_gather_into_tensor", "cuda", gather)


def nccl_options(timeout: datetime.timedelta) -> Any:
    options = torch.distributed.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


# DTensor. Its public functions take tens of microseconds, and record themselves for autograd.

#: Describes a DTensor's mesh, placements and shape. Its identity changes when any of them does.
spec_of = operator.attrgetter("_spec")


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's local tensor, unseen by autograd. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def as_gradient(local: torch.Tensor, owner: Any) -> torch.Tensor:
    """The gradient of a DTensor. Autograd would cast it too, but by DTensor's slow dispatch."""
    kind: Any = type(owner)
    local = local if local.dtype is owner.dtype else local.to(owner.dtype)
    return kind.__new__(kind, local, owner._spec, requires_grad=False)  # type: ignore[no-any-return]


def dtensor_on(mesh: Any, model: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor with the placements and the shape of ``model``, and the type of ``local``."""
    kind, spec = type(model), model._spec
    spec = type(spec)(mesh, spec.placements, spec.tensor_meta._replace(dtype=local.dtype))
    return kind(local, spec, requires_grad=False)  # type: ignore[no-any-return]


def share_values(tensor: Any, other: Any) -> None:
    """Gives a DTensor another one's local tensor, mesh and placements."""
    tensor._local_tensor, tensor._spec = other._local_tensor.detach(), other._spec


def local_part(whole: torch.Tensor, model: Any) -> torch.Tensor:
    """The part of a whole tensor that this rank would hold if it were sharded like ``model``."""
    locate = _find("torch.distributed.tensor._utils:compute_local_shape_and_global_offset")
    sizes, starts = locate(whole.shape, model.device_mesh, model.placements)
    return whole[tuple(slice(a, a + n) for a, n in zip(starts, sizes, strict=True))]


def mesh_on(mesh: Any, device_type: str) -> Any:
    """The same mesh, with its names and its place in a larger one, for another type of device."""
    if mesh is None or mesh.device_type == device_type or device_type == "meta":
        return mesh
    moved = copy.copy(mesh)
    moved._device_type, moved._hash = device_type, None
    vars(moved).update({key: each for key, each in vars(mesh).items() if key == "_pg_registry"})
    moved._root_mesh = mesh_on(mesh._root_mesh, device_type)
    return moved


def hold_groups_weakly(mesh: Any) -> None:
    """DTensor's caches keep every mesh, and would keep a destroyed group's threads and sockets."""
    mesh._pg_registry = weakref.WeakValueDictionary(getattr(mesh, "_pg_registry", {}))


#: The mesh of which a mesh is a part, or else itself.
root_of = operator.methodcaller("_get_root_mesh")


def ranks_in(mesh: Any) -> list[int]:
    """The global ranks of a mesh with any number of dimensions."""
    return list(mesh.mesh.flatten().tolist())


def before_meshes_join(change: Callable[[Any, Any], Any]) -> None:
    """Has FSDP2 use ``change(its mesh, a parameter's mesh)`` in place of the parameter's mesh."""
    join = _find("torch.distributed.device_mesh:DeviceMesh._concatenate")
    kind: Any = torch.distributed.DeviceMesh
    kind._concatenate = staticmethod(
        lambda meshes: join([*meshes[:-1], change(meshes[0], meshes[-1])])
    )


def before_fsdp_starts(check: Callable[[torch.nn.Module], None]) -> None:
    """Has FSDP2 call ``check(root module)`` before its first forward pass, until one passes."""
    kind = _find("torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState")
    start = getattr(kind, "_lazy_init", None)

    def check_and_start(state: Any) -> None:
        if state._is_root is None:
            # If FSDP stayed in its forward state after an error, a second try would skip its start.
            running, state._training_state = state._training_state, type(state._training_state).IDLE
            check(state._modules[0])
            state._training_state = running
        start(state)  # type: ignore[misc]

    kind._lazy_init = check_and_start


def fsdp_reductions(module: Any) -> Iterator[tuple[set[int], float, set[torch.nn.Module]]]:
    """Describes each group of parameters that ``fully_shard(module)`` has made.

    It yields the ranks over which their gradients are summed, the number that divides the sums, and
    the modules that own the trained parameters.
    """
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    state = module._get_fsdp_state()
    # torch 2.11 has at most one group.
    for group in filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]):
        ranks = set(ranks_in(group.mesh_info.mesh))
        trained = (each for each in group.fsdp_params if each.sharded_param.requires_grad)
        owners = {each._module_info.module for each in trained}
        yield ranks, group.gradient_divide_factor or len(ranks), owners


def former_spec(parameter: Any) -> Any:
    """DDP makes DTensors plain in its composable form, or on a mesh. This is such a one's spec."""
    return getattr(parameter, "_st_info", None)


def ranks_of_former_shard(parameter: Any) -> list[int]:
    """The ranks that shared a DTensor before DDP made it plain."""
    spec = former_spec(parameter)
    is_sharded = spec is not None and any(each.is_shard() for each in spec.placements)
    return ranks_in(spec.mesh) if is_sharded else []


def wrap_trunc_normal(wrap: Callable[[Any], Any]) -> None:
    """Wraps the function behind ``nn.init.trunc_normal_``, however that was imported."""
    draw = _find("torch.nn.init:_no_grad_trunc_normal_")
    vars(torch.nn.init)["_no_grad_trunc_normal_"] = torch.no_grad()(wrap(draw))


#: The attribute that FSDP sets to True on each module whose parameters it has taken over.
FSDP_MARK = "_is_fsdp_managed_module"


def dtensor_handlers() -> dict[object, Callable[..., Any]]:
    """By operator, the functions that DTensor runs in place of its usual dispatch."""
    dispatcher = _find("torch.distributed.tensor:DTensor._op_dispatcher")
    return getattr(dispatcher, "_custom_op_handlers", {})


#: The operator with which GradScaler unscales gradients and looks for overflows.
UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def strided_shard() -> type:
    """The placement that FSDP2 gives a dimension which is sharded twice. It imports DTensor."""
    name = "torch.distributed.tensor.placement_types:_StridedShard"
    return _find(name, type("Absent", (), {}))  # type: ignore[no-any-return]


# The benchmark.

scaled_mm = _find("torch:_scaled_mm")
#: Keeps the current stream busy for that many cycles.
sleep_on_gpu = _find("torch.cuda:_sleep")
