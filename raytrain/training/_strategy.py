"""How the ranks share a model: backward, clipping, the update, and the full state."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from raytrain.job import Train
from raytrain.tasks._task import TaskModel
from raytrain.training._optimizer import create_optimizer
from raytrain.training._world import World

Tensors = dict[str, Tensor]


class DataParallel:
    def __init__(self, model: TaskModel, train: Train, world: World) -> None:
        self.model = model.to(world.device)
        self.optimizer = create_optimizer(model, train)
        self._clip_norm = train.clip_norm
        self._world = world
        self._wrapped: nn.Module = model
        if world.size > 1:
            self._wrapped = DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def backward(self, inputs: Any, weight: Tensor, *, last: bool) -> Tensor:
        """Add `weight` times the loss's gradient to the sum over ranks. Returns the weighted loss."""
        shared = isinstance(self._wrapped, DistributedDataParallel) and self._wrapped
        with shared.no_sync() if shared and not last else nullcontext():
            loss: Tensor = self._wrapped(inputs) * weight
            (loss * self._world.size).backward()  # DDP takes the mean over ranks.
        return loss.detach()

    def step(self, rates: Mapping[str, float]) -> Tensor:
        """Clip and update. Returns the gradient's norm before clipping."""
        for group in self.optimizer.param_groups:
            group["lr"] = rates[group["part"]]
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters])
        if self._clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._clip_norm, norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def full_state(self) -> tuple[Tensors, Tensors]:
        """The weights by name, and the optimizer's state as `name/quantity`."""
        moments = {
            f"{name}/{quantity}": value
            for name, parameter in self.model.named_parameters()
            for quantity, value in self.optimizer.state.get(parameter, {}).items()
        }
        return dict(self.model.state_dict()), moments

    @torch.no_grad()
    def load_moments(self, moments: Tensors) -> None:
        parameters = dict(self.model.named_parameters())
        for key, value in moments.items():
            name, quantity = key.split("/")
            self.optimizer.state[parameters[name]][quantity] = value.to(self._world.device, copy=True)
