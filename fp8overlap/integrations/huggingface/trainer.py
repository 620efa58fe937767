"""Teaches transformers' ``Trainer`` that a group's ranks hold one model.

By itself it would give each rank another batch, wrap the model in DistributedDataParallel, and save
only the first rank's share of the optimiser. It has no hook for any of that. So its constructor is
wrapped, and a ``Trainer`` of a parallelized model gets the methods below. Others stay as they are.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from .._collectives import whole
from .._stand_in import wrap_method
from . import methods
from .sequence import map_tensors

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"


@functools.cache
def watch_for_trainers() -> None:
    if importlib.util.find_spec("accelerate") is None:
        return  # No Trainer can be built.
    from transformers import Trainer

    construct = Trainer.__init__

    @functools.wraps(construct)
    def construct_and_adapt(trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        if (mesh := methods.mesh_of_model(trainer.model)) is not None:
            _adapt(trainer, mesh)

    Trainer.__init__ = construct_and_adapt  # type: ignore[method-assign,assignment]


def _adapt(trainer: Any, mesh: DeviceMesh) -> None:
    _check(trainer, mesh)
    # accelerate gives the ranks of "tp" one batch, and those of "dp_shard" different ones.
    shape = dist.get_world_size() // mesh.size(), mesh.size()
    grid = init_device_mesh(mesh.device_type, shape, mesh_dim_names=("dp_shard", "tp"))
    replicas, accelerator = grid["dp_shard"], trainer.accelerator
    accelerator._prepare_device_mesh = lambda: grid
    accelerator.dataloader_config.dispatch_batches = False
    trainer.get_tp_size = mesh.size
    wrap_method(accelerator, "prepare_model", _prepare_model, replicas)
    wrap_method(accelerator, "prepare_data_loader", _prepare_loader, replicas)
    wrap_method(accelerator, "clip_grad_norm_", _whole_result)
    wrap_method(accelerator, "gather_for_metrics", _gather_for_metrics, accelerator, replicas)
    trainer.gather_function = accelerator.gather_for_metrics
    wrap_method(trainer, "training_step", _training_step, trainer, replicas)
    wrap_method(trainer, "prediction_step", _whole_result)
    wrap_method(trainer, "save_model", _save_model, trainer)
    wrap_method(trainer, "_save_checkpoint", _then_wait)
    wrap_method(trainer, "_save_optimizer_and_scheduler", _save_optimizer, trainer, mesh)
    wrap_method(trainer, "_load_optimizer_and_scheduler", _load_optimizer, trainer)


def _check(trainer: Any, mesh: DeviceMesh) -> None:
    args, ranks = trainer.args, dist.get_process_group_ranks(mesh.get_group())
    first = dist.get_rank() - dist.get_rank() % mesh.size()
    options = ("fsdp", "deepspeed", "parallelism_config", "eval_use_gather_object")
    if option := next((name for name in options if getattr(args, name, None)), None):
        flaw = f"{option} is set. Leave it out"
    elif mesh.size() > 1 and not args.average_tokens_across_devices:
        flaw = "average_tokens_across_devices is False, which would scale the loss. Set it to True"
    elif args.save_strategy != "no" and not hasattr(trainer.model, "save_pretrained"):
        flaw = 'it is inside a module without save_pretrained. Pass save_strategy="no"'
    elif args.world_size != dist.get_world_size() or args.n_gpu > 1:
        flaw = (
            f"TrainingArguments sees {args.world_size} of {dist.get_world_size()} ranks and "
            f"{args.n_gpu} GPUs in each. Start it with torchrun, and on the CPU pass use_cpu=True"
        )
    elif ranks != list(range(first, first + mesh.size())) or dist.get_world_size() % mesh.size():
        flaw = f'its group has the ranks {ranks}. Use adjacent ones, as in a ("dp", "tp") mesh'
    else:
        return
    raise ValueError(f"Trainer: the model is sharded by fp8overlap, but {flaw}.")


def _prepare_model(
    prepare: Callable[..., Any], replicas: DeviceMesh, model: nn.Module, *_: Any, **options: Any
) -> Any:
    """Starts all groups from the first one's weights, as DistributedDataParallel would."""
    with torch.no_grad():
        for parameter in model.parameters() if replicas.size() > 1 else ():
            # FP8 weights come from a checkpoint, and fully_shard's are no replicas.
            is_replica = isinstance(parameter, DTensor) and parameter.device_mesh.ndim == 1
            if is_replica and parameter.dtype.itemsize > 1:
                local = cast(DTensor, parameter).to_local()
                dist.broadcast(local, group=replicas.get_group(), group_src=0)
    # In "evaluation mode" accelerate adds autocast and compilation, and no data parallelism.
    return prepare(model, device_placement=False, evaluation_mode=True)


def _prepare_loader(
    prepare: Callable[..., Any], replicas: DeviceMesh, loader: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A group's workers must draw the same random numbers, for collators that mask or crop."""
    seed = loader.worker_init_fn
    if isinstance(seed, functools.partial) and "rank" in seed.keywords:
        loader.worker_init_fn = functools.partial(seed, rank=replicas.get_local_rank())
    return prepare(loader, *args, **kwargs)


def _whole_result(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(whole, method(*args, **kwargs))


def _gather_for_metrics(
    _: object, accelerator: Any, replicas: DeviceMesh, data: Any, use_gather_object: bool = False
) -> Any:
    """Each example once: from one rank of each group, without those that fill the last batch."""
    state = accelerator.gradient_state

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        own = torch.atleast_1d(tensor).contiguous()
        everyone = [torch.empty_like(own) for _ in range(replicas.size())]
        dist.all_gather(everyone, own, replicas.get_group())
        is_filled = state.end_of_dataloader and state.remainder > 0
        return torch.cat(everyone)[: state.remainder if is_filled else None]

    if use_gather_object:
        raise NotImplementedError("gather_for_metrics: a parallelized model gathers only tensors.")
    return map_tensors(gather, data)


def _training_step(
    step: Callable[..., Any], trainer: Any, replicas: DeviceMesh, /, *args: Any, **kwargs: Any
) -> Any:
    """Averages the groups' gradients, before the optimiser's step. fully_shard has done its own."""
    loss = step(*args, **kwargs)
    if replicas.size() > 1 and trainer.accelerator.sync_gradients:
        with torch.no_grad():
            for parameter in trainer.model.parameters():
                if isinstance(grad := parameter.grad, DTensor) and grad.device_mesh.ndim == 1:
                    local = grad.to_local().div_(replicas.size())
                    dist.all_reduce(local, group=replicas.get_group())
    return loss


def _save_model(
    save: Callable[..., None],
    trainer: Any,
    /,
    output_dir: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """``Trainer`` calls ``save_pretrained`` on the rank that writes. The others must join it."""
    folder = output_dir or trainer.args.output_dir
    if not trainer.args.should_save:
        trainer.model.save_pretrained(folder)
    _then_wait(save, folder, *args, **kwargs)


def _then_wait(method: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    method(*args, **kwargs)
    dist.barrier()


def _save_optimizer(_: object, trainer: Any, mesh: DeviceMesh, output_dir: str) -> None:
    """Writes what a ``Trainer`` of the plain model would, so any number of ranks can resume."""
    saved = trainer.optimizer.state_dict()
    values = [value for state in saved["state"].values() for value in state.values()]
    joined = methods.whole_tensors(each for each in values if isinstance(each, torch.Tensor))
    states = {
        index: {name: joined.get(id(value), value) for name, value in state.items()}
        for index, state in saved["state"].items()
    }

    def write() -> None:
        torch.save(saved | {"state": states}, Path(output_dir, _OPTIMIZER))
        torch.save(trainer.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

    methods.write_on_first_rank("Trainer", write, mesh)


def _load_optimizer(_: object, trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is None or not Path(checkpoint, _OPTIMIZER).is_file():
        return
    saved = torch.load(Path(checkpoint, _OPTIMIZER), "cpu", weights_only=True, mmap=True)
    parameters = [each for group in trainer.optimizer.param_groups for each in group["params"]]
    for index, parameter in enumerate(parameters):
        state = saved["state"].get(index, {})
        for name, value in state.items():
            if isinstance(value, torch.Tensor):
                fits = isinstance(parameter, DTensor) and value.shape == parameter.shape
                is_sharded = fits and name != "step"
                state[name] = methods.shard_like(value, parameter) if is_sharded else value.clone()
    trainer.optimizer.load_state_dict(saved)
    trainer.lr_scheduler.load_state_dict(
        torch.load(Path(checkpoint, _SCHEDULER), weights_only=True)
    )
