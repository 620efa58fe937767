"""``OwnLayer``: the base of the library's own classes, as opposed to converted layers."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .._torch import FSDP_MARK, is_dtensor, local_of, ranks_in
from . import dtensors, guards, peers
from .sharded import ShardedState


class OwnLayer(ShardedState):
    """Draws and copies this rank's slices, and refuses what would mix up the ranks' slices."""

    sequence_parallel: bool
    #: Whether it has made its parameters DTensors. The rest of its model then needs ``replicate``.
    _needs_replicas = False

    def _has_whole_shape(self) -> bool:
        """Whether its weights have the whole layer's shapes, as DTensors and unsharded ones do."""
        raise NotImplementedError

    def register_parameter(self, name: str, param: Any) -> None:
        """Refuses a whole plain tensor, which the DTensor's shape invites, in a slice's place."""
        old: Any = self._parameters.get(name)
        is_plain = isinstance(param, torch.Tensor) and not is_dtensor(param)
        if is_plain and is_dtensor(old) and param.shape == old.shape != local_of(old).shape:
            raise ValueError(
                f"{type(self).__name__}: the new {name} is a plain tensor of the full shape "
                f"{list(old.shape)}, but each rank holds only a slice. Assign a DTensor with "
                f"{old.placements}, or build the layer from the whole weights."
            )
        super().register_parameter(name, param)

    @property
    def _is_fsdp_managed_module(self) -> bool:
        """``fully_shard`` has no hook, but it sets this when it has sharded the parameters."""
        return bool(self.__dict__.get(FSDP_MARK))

    @_is_fsdp_managed_module.setter
    def _is_fsdp_managed_module(self, is_managed: bool) -> None:
        self.__dict__[FSDP_MARK] = is_managed
        weight: Any = self._parameters.get(next(iter(self._sharded_dims), ""))
        if not is_dtensor(weight) or self._has_whole_shape():
            return
        if len(set(ranks_in(weight.device_mesh)) & set(self._members or ())) > 1:
            raise ValueError(
                f"fully_shard: a {type(self).__name__} with dtensor=False has a different slice on "
                f"each of the ranks {self._members}, and FSDP would mix them. Build the model "
                "again, and give fully_shard a mesh of ranks that hold the same slices."
            )

    def _slice(self, name: str, whole: torch.Tensor) -> torch.Tensor:
        """A copy of this rank's part of a parameter's whole values, or of its scales."""
        if (dim := self._sharded_dims.get(name)) is not None:
            size = whole.shape[dim] // self.ranks.world
            whole = whole.narrow(dim, self.ranks.rank * size, size)
        return whole.detach().clone(memory_format=torch.contiguous_format)

    def _hold(
        self, name: str, local: torch.Tensor, mesh: DeviceMesh | None, requires_grad: bool = True
    ) -> None:
        """Makes a parameter of this rank's slice: a DTensor on the mesh, if there is one."""
        if mesh is not None:
            self._needs_replicas = True
            guards.expect_dtensors()
        values = dtensors.wrap(local, mesh, self._sharded_dims.get(name))
        setattr(self, name, nn.Parameter(values, requires_grad))

    def _draw(
        self, parameter: torch.Tensor, fan_in: int, generator: torch.Generator | None = None
    ) -> torch.Generator | None:
        """Fills this rank's slice as ``nn.Linear`` would. Returns the generator that it used."""
        if self.fp8_weights:
            raise RuntimeError(
                f"{type(self).__name__}: the weights are stored in FP8 and cannot be drawn again. "
                "Build a new layer."
            )
        if parameter.is_meta:
            return None
        if generator is None and (self.ranks.world > 1 or is_dtensor(parameter)):
            index = dtensors.shard_index(parameter, self.ranks.rank)
            generator = dtensors.slice_generator(parameter.device, index)
        bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
        local_of(parameter).uniform_(-bound, bound, generator=generator)
        return generator

    def _describe_place(self) -> str:
        _, rank, world = self.ranks
        return f"rank {rank} of {world}, sequence_parallel={self.sequence_parallel}"

    def _of_rank_0(self, whole: Any) -> torch.Tensor:
        """Rank 0's values of a whole tensor. Ranks with other seeds have built other values."""
        values: torch.Tensor = (whole.full_tensor() if is_dtensor(whole) else whole).detach()
        if self.ranks.world > 1:
            values = values.clone(memory_format=torch.contiguous_format)
            peers.broadcast(values, self.ranks)
        return values
