"""torch's own strategies: DDP and FSDP2."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import cast

import torch
from torch import Size, Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from raytrain.job import Job
from raytrain.models.torch_compat import copy_all, reduce_unused_parameters, without_buffer_sync
from raytrain.tasks.contract import TaskModel
from raytrain.training.optimizer import allocate_moments, create_optimizer, set_rates
from raytrain.training.precision import Precision
from raytrain.training.strategies.strategy import LossScale, ShardedWeights, Strategy, even_range, put_placeholders
from raytrain.training.tensors import StoredTensors, Tensors, cut
from raytrain.training.world import World

_CLIP_EPSILON = 1e-6
_LARGE_TABLE = 512


class _TorchStrategy(Strategy):
    def __init__(self, model: TaskModel, job: Job, world: World, resumed: StoredTensors | None = None) -> None:
        super().__init__(model, job, world, resumed)
        self._clip_norm = job.train.clip_norm
        self._scale = LossScale(job.train.loss_scale if self.precision.scales_loss else 1.0, world.device)
        self._masters = self._wrap(job)
        self.optimizer = create_optimizer(model, job.train, self._masters)
        allocate_moments(self.optimizer, list(self._masters.values()))

    @abstractmethod
    def _wrap(self, job: Job) -> Tensors:
        """Set `runner`. Returns the fp32 tensors that the optimizer updates."""

    def _trained_parameters(self) -> Tensors:
        return {name: self.model.get_parameter(name) for name in self._trained}

    def _gradient_norm(self) -> Tensor:
        return _norm(_gradients(self._masters))

    def backward(self, loss: Tensor) -> None:
        loss.backward(self._scale.value * self._world.size)  # Both take the mean over ranks.

    def step(self, rates: Mapping[str, float]) -> Tensor:
        set_rates(self.optimizer, rates)
        norm = self._gradient_norm() / self._scale.value
        excess = ((norm + _CLIP_EPSILON) / self._clip_norm).clamp(min=1) if self._clip_norm else 1
        overflowed = norm.isfinite().logical_not().float()
        # The fused kernel divides and skips by itself, which saves a pass over the gradients and a wait.
        vars(self.optimizer).update(grad_scale=self._scale.value * excess, found_inf=overflowed)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.precision.scales_loss:
            self._scale.update(overflowed)
        return norm

    @property
    def loss_scale(self) -> tuple[float, int]:
        return float(self._scale.value), int(self._scale.growth_tracker)

    def _restore_loss_scale(self, scale: float, growth_tracker: int) -> None:
        self._scale.value.fill_(scale)
        self._scale.growth_tracker.fill_(growth_tracker)

    def _get(self, name: str, moment: str | None) -> Tensor:
        return self.optimizer.state[self._masters[name]][moment] if moment else self._masters[name]

    def _set(self, name: str, moment: str, value: Tensor) -> None:
        self._get(name, moment).copy_(value)


def _gradients(parameters: Tensors) -> list[Tensor]:
    """One that took no part in the step gets zeros, as it does in DeepSpeed's flat buffers."""
    gradients = []
    for parameter in parameters.values():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    return gradients


def _norm(tensors: list[Tensor]) -> Tensor:
    """On a CPU, torch's own norm takes twice as long as a dot product, and loses more digits."""
    if tensors[0].device.type != "cpu":
        return nn.utils.get_total_norm(tensors)
    return torch.stack([torch.dot(each, each) for each in map(torch.flatten, tensors)]).sum().sqrt()


def wants_cuda_graphs(job: Job, workers: int, in_bf16: bool) -> bool:
    """A graph hands over all its gradients at once, so with several ranks their exchange cannot overlap it."""
    pays = workers == 1 and in_bf16 and not job.train.gradient_checkpointing
    return pays if job.train.cuda_graphs == "auto" else job.train.cuda_graphs


class DataParallel(_TorchStrategy):
    def __init__(self, model: TaskModel, job: Job, world: World, resumed: StoredTensors | None = None) -> None:
        super().__init__(model, job, world, resumed)
        if world.device.type == "cuda" and wants_cuda_graphs(job, world.size, self.precision.dtype == torch.bfloat16):
            model.use_cuda_graphs()
        alone_on_cpu = world.size == 1 and world.device.type == "cpu" and not self.precision.half_weights
        self._table_gradients = _keep_table_gradients(model) if alone_on_cpu else {}

    def _wrap(self, job: Job) -> Tensors:
        self.runner = self.model.to(self._world.device)
        masters = self._parameters = self._trained_parameters()
        if self.precision.half_weights:
            masters = {name: parameter.detach() for name, parameter in masters.items()}
            for parameter in self.model.parameters():  # Not the buffers: rotary frequencies need their digits.
                parameter.data = parameter.data.to(self.precision.dtype)
        if self._world.size > 1:
            self.runner = DistributedDataParallel(
                self.model,
                **without_buffer_sync(),
                gradient_as_bucket_view=True,
                # Or DDP regroups the gradients after its first step. Beyond two ranks that changes the order of
                # their sums, and a resumed run would round differently. A user's model may also leave a parameter out.
                find_unused_parameters=self._world.size > 2 or not self.model.built_in or self.model.skips_parameters,
            )
        return masters

    def accumulating(self, *, exchanges: bool) -> AbstractContextManager[None]:
        if exchanges or not isinstance(self.runner, DistributedDataParallel):
            return nullcontext()
        return self.runner.no_sync()

    @torch.no_grad()
    def step(self, rates: Mapping[str, float]) -> Tensor:
        if not self.precision.half_weights:
            norm = super().step(rates)
            for table, gradient in self._table_gradients.items():
                table.grad = gradient.zero_()
            return norm
        halves, masters = list(self._parameters.values()), list(self._masters.values())
        for master in masters:
            master.grad = torch.empty_like(master)
        copy_all(_gradients(self._masters), _gradients(self._parameters))
        for half in halves:
            half.grad = None
        norm = super().step(rates)
        copy_all(halves, masters)
        return norm


def _keep_table_gradients(model: nn.Module) -> dict[Tensor, Tensor]:
    """Each pass then adds its few rows to one lasting gradient, and does not build another of the table's size."""
    gradients: dict[Tensor, Tensor] = {}
    for module in model.modules():
        is_plain = type(module) is nn.Embedding and not module.scale_grad_by_freq
        if (
            is_plain
            and isinstance(table := module.weight, Tensor)
            and table.requires_grad
            and len(table) >= _LARGE_TABLE
        ):
            vars(module)["sparse"] = True
            table.grad = gradients.setdefault(table, torch.zeros_like(table))
    return gradients


class FullySharded(_TorchStrategy, ShardedWeights):
    """Each layer is gathered while it runs. The embeddings and heads are gathered for a whole pass."""

    def _range(self, shape: Size) -> range:
        return _own_rows(shape, self._world)

    def _wrap(self, job: Job) -> Tensors:
        self.runner = _shard(self.model, self._loaded, self._world, self.precision, self._in_half)
        # Or a parameter that one rank leaves out would shift that rank's part of the exchange.
        reduce_unused_parameters(self.runner)
        return self._trained_parameters()

    def _gradient_norm(self) -> Tensor:
        own = _norm([cast(DTensor, each).to_local() for each in _gradients(self._masters)])
        return self._world.sum(own.square()).sqrt()

    def _get(self, name: str, moment: str | None) -> Tensor:
        return _local(super()._get(name, moment))


def sharded_for_scoring(model: TaskModel, world: World, precision: Precision, in_half: set[Tensor]) -> TaskModel:
    own = {name: cut(each, _own_rows(each.shape, world)) for name, each in model.named_parameters()}
    return _shard(model, own, world, precision, in_half)


def _own_rows(shape: Size, world: World) -> range:
    return even_range(shape[0] if shape else 1, math.prod(shape[1:]), world)


def _shard(model: TaskModel, own: Tensors, world: World, precision: Precision, in_half: set[Tensor]) -> TaskModel:
    """`own` has this rank's rows of each parameter, and is emptied."""
    mesh = init_device_mesh(world.device.type, (world.size,))
    half = precision.dtype if precision.half_weights else None
    policy = MixedPrecisionPolicy(half, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for parameter in model.parameters():  # FSDP takes no scalar.
        parameter.data = torch.atleast_1d(parameter.data)
    put_placeholders(model, world.device, lambda each: precision.dtype if each in in_half else torch.float32)
    in_half.clear()  # FSDP makes parameters of its own, and these would keep the block.
    for unit in (*model.blocks(), model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    for name, parameter in model.named_parameters():
        _local(parameter).copy_(own.pop(name))
    return model


def _local(sharded: Tensor) -> Tensor:
    return cast(DTensor, sharded.detach()).to_local().view(-1)
