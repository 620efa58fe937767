"""Teaches transformers' ``Trainer`` that a group's ranks hold one model.

By itself it would give each rank another batch, and wrap the model in DistributedDataParallel. Its
own support for tensor parallelism cannot be used: that refuses to save the optimiser, needs FSDP
for data parallelism, and does not run on the CPU. So the constructor is wrapped, and a ``Trainer``
of a parallelized model gets the subclasses below. Every other ``Trainer`` stays as it is.

This module imports transformers and accelerate, so import it only inside a function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer
from transformers.conversion_mapping import get_model_conversion_mapping

from .._collectives import whole
from . import files, saving
from .sequence import map_tensors

_OPTIMIZER, _SCHEDULER = "optimizer.pt", "scheduler.pt"


@functools.cache
def watch_for_trainers() -> None:
    construct = Trainer.__init__

    @functools.wraps(construct)
    def construct_and_adapt(trainer: Any, *args: Any, **kwargs: Any) -> None:
        construct(trainer, *args, **kwargs)
        if (mesh := saving.mesh_of_model(trainer.model)) is not None:
            _adapt(trainer, mesh)

    Trainer.__init__ = construct_and_adapt  # type: ignore[method-assign,assignment]
    for name in ("prepare", "prepare_model"):
        setattr(Accelerator, name, _refusing_sharded_models(getattr(Accelerator, name)))


def _refusing_sharded_models(prepare: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prepare)
    def check_and_prepare(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        models = (each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module))
        replicates = accelerator.num_processes > 1 and not kwargs.get("evaluation_mode")
        is_adapted = isinstance(accelerator, _GroupAccelerator)
        if replicates and not is_adapted and any(saving.mesh_of_model(each) for each in models):
            raise NotImplementedError(
                "Accelerator.prepare: the model is sharded by fp8overlap, but accelerate would "
                "take each rank for a whole copy, and give it batches of its own. Use "
                "transformers' Trainer, or a loop of your own that gives a group's ranks the same "
                "batches."
            )
        return prepare(accelerator, *args, **kwargs)

    return check_and_prepare


def _adapt(trainer: Any, mesh: DeviceMesh) -> None:
    _check(trainer, mesh)
    accelerator = trainer.accelerator
    for each, mixin in ((trainer, _GroupTrainer), (accelerator, _GroupAccelerator)):
        each.__class__ = type(type(each).__name__, (mixin, type(each)), {})
    shape = dist.get_world_size() // mesh.size(), mesh.size()
    accelerator.grid = init_device_mesh(mesh.device_type, shape, mesh_dim_names=("dp_shard", "tp"))
    accelerator.dataloader_config.dispatch_batches = False
    trainer.group_mesh, trainer.gather_function = mesh, accelerator.gather_for_metrics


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


def _is_replicated_between_groups(tensor: torch.Tensor | None) -> bool:
    """``fully_shard`` adds a dimension to the mesh, and does its own data parallelism."""
    return isinstance(tensor, DTensor) and tensor.device_mesh.ndim == 1


class _GroupAccelerator(Accelerator):  # type: ignore[misc]
    """Does data parallelism between the groups, and not between the ranks."""

    #: accelerate gives the ranks along "tp" one batch, and those along "dp_shard" different ones.
    grid: DeviceMesh

    @property
    def replicas(self) -> DeviceMesh:
        """One rank of each group: those that hold the same slices as this rank."""
        return self.grid["dp_shard"]

    def _prepare_device_mesh(self) -> DeviceMesh:
        return self.grid

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Starts all groups from the first one's weights, as DistributedDataParallel would."""
        with torch.no_grad():
            for parameter in model.parameters() if self.replicas.size() > 1 else ():
                is_fp8 = parameter.dtype.itemsize == 1  # Then it comes from a checkpoint.
                if _is_replicated_between_groups(parameter) and not is_fp8:
                    local = cast(DTensor, parameter).to_local()
                    dist.broadcast(local, group=self.replicas.get_group(), group_src=0)
        # In "evaluation mode" accelerate adds autocast and compilation, and no data parallelism.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        """A group's workers must draw the same random numbers, for collators that mask or crop."""
        seed = data_loader.worker_init_fn
        if isinstance(seed, functools.partial) and "rank" in seed.keywords:
            data_loader.worker_init_fn = functools.partial(
                seed, rank=self.replicas.get_local_rank()
            )
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    @torch.no_grad()
    def average_gradients(self, model: nn.Module) -> None:
        for parameter in model.parameters() if self.replicas.size() > 1 else ():
            if _is_replicated_between_groups(parameter.grad):
                local = cast(DTensor, parameter.grad).to_local().div_(self.replicas.size())
                dist.all_reduce(local, group=self.replicas.get_group())

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        return map_tensors(whole, super().clip_grad_norm_(*args, **kwargs))

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Returns each example once, without the repeats that fill the last batch."""
        state = self.gradient_state

        def gather(tensor: torch.Tensor) -> torch.Tensor:
            own = torch.atleast_1d(tensor).contiguous()
            everyone = [torch.empty_like(own) for _ in range(self.replicas.size())]
            dist.all_gather(everyone, own, self.replicas.get_group())
            is_filled = state.end_of_dataloader and state.remainder > 0
            return torch.cat(everyone)[: state.remainder if is_filled else None]

        if use_gather_object:
            raise NotImplementedError("gather_for_metrics: a sharded model gathers only tensors.")
        return map_tensors(gather, input_data)


class _GroupTrainer(Trainer):
    """Counts a group's work once, and keeps checkpoints that are the plain model's."""

    group_mesh: DeviceMesh
    model: Any
    optimizer: Any
    lr_scheduler: Any

    def get_tp_size(self) -> int:
        return self.group_mesh.size()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients:
            self.accelerator.average_gradients(self.model)
        return loss

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return map_tensors(whole, super().prediction_step(*args, **kwargs))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        before = self.state.num_input_tokens_seen
        cast(Any, super())._track_num_input_tokens(inputs)
        of_all_ranks = self.state.num_input_tokens_seen - before
        self.state.num_input_tokens_seen = before + of_all_ranks // self.get_tp_size()

    def floating_point_ops(self, inputs: Any) -> int:
        """This rank's share. ``Trainer`` adds up those of all ranks."""
        return super().floating_point_ops(inputs) // self.get_tp_size()

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """``Trainer`` calls ``save_pretrained`` only where it writes, but all ranks must."""
        if not self.args.should_save:
            self.model.save_pretrained(output_dir or self.args.output_dir, is_main_process=False)
        super().save_model(output_dir, *args, **kwargs)
        dist.barrier()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        dist.barrier()

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if paths := self._weight_files(resume_from_checkpoint):
            self._load_weights(paths)
        else:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if paths := self._weight_files(self.state.best_model_checkpoint):
            self._load_weights(paths)
        else:
            super()._load_best_model()

    def _weight_files(self, checkpoint: Any) -> list[Path]:
        """Those that ``save_pretrained`` of a transformers model wrote. Adapters have none."""
        is_saved_whole = isinstance(self.model, PreTrainedModel)
        return sorted(Path(checkpoint).glob("model*.safetensors")) if is_saved_whole else []

    def _load_weights(self, paths: list[Path]) -> None:
        """Saving renames and splits some models' tensors. ``Trainer`` would skip those."""
        model, own = self.model, self.model.state_dict()
        conversions = getattr(model, "_weight_conversions", None)
        translate = files.Translation(
            model, conversions or get_model_conversion_mapping(model), own
        )
        entries = translate(files.open_files(paths, weights_only=True), "cpu")
        files.check_complete(model, entries)
        # Each stack of experts is cut to this rank's share before the next one is read.
        keys = own.keys() & entries
        state = {key: saving.fit_to(entries[key].values(), own[key]) for key in keys}
        model.load_state_dict(state, strict=False)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Writes what a ``Trainer`` of the plain model would, so any number of ranks can resume."""
        saved = self.optimizer.state_dict()
        values = [value for state in saved["state"].values() for value in state.values()]
        tensors = [each for each in values if isinstance(each, torch.Tensor)]

        def write(joined: saving.Joined) -> None:
            states = {
                index: {name: joined.get(id(value), value) for name, value in state.items()}
                for index, state in saved["state"].items()
            }
            torch.save(saved | {"state": states}, Path(output_dir, _OPTIMIZER))
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, _SCHEDULER))

        mesh = saving.widest_mesh(self.group_mesh, tensors)
        saving.write_joined(tensors, mesh, write if self.args.should_save else None)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """``Trainer`` would put the whole state on every GPU."""
        if checkpoint is None or not Path(checkpoint, _OPTIMIZER).is_file():
            return
        saved = torch.load(Path(checkpoint, _OPTIMIZER), "cpu", weights_only=True, mmap=True)
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        for index, parameter in enumerate(parameters):
            state = saved["state"].get(index, {})
            for name, value in state.items():
                if isinstance(value, torch.Tensor):
                    fits = isinstance(parameter, DTensor) and value.shape == parameter.shape
                    is_sharded = fits and name != "step"
                    state[name] = (
                        saving.shard_like(value, parameter) if is_sharded else value.clone()
                    )
        self.optimizer.load_state_dict(saved)
        self.lr_scheduler.load_state_dict(
            torch.load(Path(checkpoint, _SCHEDULER), weights_only=True)
        )
