"""What the loop asks of a strategy, and what all have alike: their precision, and the state that they save."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Size, Tensor, nn

from raytrain.job import Job
from raytrain.models.mapped import weights_of
from raytrain.models.torch_compat import update_loss_scale
from raytrain.storage.checkpoints import KINDS, Kind
from raytrain.tasks.contract import TaskModel
from raytrain.training.lora import base_digest, check_base, from_starting_model
from raytrain.training.optimizer import MOMENTS
from raytrain.training.precision import Precision, cast_again_in_backward
from raytrain.training.tensors import Piece, State, StoredTensors, Tensors, cut
from raytrain.training.world import World

STEPS_TO_DOUBLE_THE_SCALE = 2000
LEAST_LOSS_SCALE = 2**-10
"""Below this, an overflow counts as divergence."""
IN_HALF = "in_half_precision"
"""The optimizer's state has this entry if its steps were not taken in fp32."""


class LossScale:
    """Halves at an overflow and doubles after many steps without one, on the device, so that no step waits for it.

    `torch.amp.GradScaler` would take two more passes over the gradients than the fused optimizer needs.
    """

    def __init__(self, start: float, device: torch.device) -> None:
        self.value = torch.tensor(start, dtype=torch.float32, device=device)
        self.growth_tracker = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        update_loss_scale(self.value, self.growth_tracker, overflowed, STEPS_TO_DOUBLE_THE_SCALE)


class Strategy(ABC):
    runner: nn.Module
    """What is called in place of the model."""
    optimizer: torch.optim.Optimizer

    def __init__(self, model: TaskModel, job: Job, world: World, resumed: StoredTensors | None = None) -> None:
        """`model` is on the CPU, with the weights of step 0. Those in `resumed` take their place."""
        self.model = model
        self.precision = Precision.for_training(job, world, model)
        self._world = world
        model.sharded = world.size > 1 and job.scaling.shards_weights
        parameters = dict(model.named_parameters())
        self._shapes = {name: each.shape for name, each in parameters.items()}
        self._trained = [name for name, each in parameters.items() if each.requires_grad]
        if resumed:
            check_base(model, job, resumed.shapes, resumed.base)
        # A checkpoint that holds the starting model's weights too goes on doing so, since that model may have changed.
        stored = parameters.keys() - (from_starting_model(model, job) - set(resumed.shapes if resumed else ()))
        self._base = base_digest(model, stored) if stored < parameters.keys() else None
        frozen = [name for name, each in parameters.items() if name in stored and not each.requires_grad]
        # ZeRO 3 holds all weights in one precision.
        self._in_half = set() if job.scaling.strategy == "zero3" else self.precision.frozen_in_half(model)
        self._frozen = self._load_weights(resumed, frozen)
        if world.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if job.train.tf32 else "highest")
        if self.precision.recasts(model) and not job.train.gradient_checkpointing:
            cast_again_in_backward(model, self._in_half)
        self.precision.autocast(model, world.device, self._in_half)

    def accumulating(self, *, exchanges: bool) -> AbstractContextManager[None]:
        """Around a forward pass. The ranks need to exchange their gradients only after a step's last one."""
        return nullcontext()

    @abstractmethod
    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradient to the sum over ranks."""

    @abstractmethod
    def step(self, rates: Mapping[str, float]) -> Tensor:
        """Clip and update. Returns the norm before clipping; if that is not finite, nothing was updated."""

    @property
    @abstractmethod
    def loss_scale(self) -> tuple[float, int]:
        """Under fp16: the scale, and the steps since it last changed."""

    @abstractmethod
    def _restore_loss_scale(self, scale: float, growth_tracker: int) -> None: ...

    @abstractmethod
    def _get(self, name: str, moment: str | None) -> Tensor:
        """A trained parameter in fp32, or one of its moments. All ranks call this together."""

    @abstractmethod
    def _set(self, name: str, moment: str, value: Tensor) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Let go of all that refers to the model from outside."""

    def state(self) -> State:
        """All ranks call this together."""
        buffers = dict(self.model.named_buffers())
        weights = {name: _copy(buffers[name]) for name in self.model.state_dict() if name in buffers}
        counts = {"updates": _copy(self._update_counts()[0])}
        if self.precision.dtype != torch.float32:
            counts[IN_HALF] = torch.tensor(True)
        if self.precision.scales_loss:
            counts.update(zip(("loss_scale", "calm_steps"), map(torch.tensor, self.loss_scale), strict=True))
        return self._with_parameters(State({"model": weights, "optimizer": counts}, {}, self._base))

    @torch.no_grad()
    def load_optimizer(self, stored: StoredTensors) -> None:
        for key, value in self._read_moments(stored):
            name, _, moment = key.rpartition("/")
            self._set(name, moment, value)
        for count in self._update_counts():
            count.copy_(stored.whole["updates"])
        if self.precision.scales_loss and "loss_scale" in stored.whole:
            self._restore_loss_scale(float(stored.whole["loss_scale"]), int(stored.whole["calm_steps"]))

    def _load_weights(self, resumed: StoredTensors | None, frozen: list[str]) -> Tensors:
        """Returns the `frozen` ones to save, since the live ones may be rounded to half precision."""
        saved = {name: self.model.get_parameter(name) for name in frozen}
        self.precision.hold(self.model, self._in_half - set(saved.values()))
        if resumed:
            self.model.load_weights((weights_of(self.model) if resumed.base else {}) | resumed.all())
        unrounded = {name: each.detach() for name, each in saved.items() if self._world.leads}
        for weight in self._in_half:
            weight.data = weight.data.to(self.precision.dtype)
        return unrounded

    def _with_parameters(self, state: State) -> State:
        state.whole["model"].update(self._frozen)
        for kind, key, _, value in self._trained_tensors():
            if self._world.leads:
                state.whole[kind][key] = _copy(value)
        return state

    def _trained_tensors(self) -> Iterator[tuple[Kind, str, str, Tensor]]:
        """Each with its key in a checkpoint, and its parameter's name."""
        for name in self._trained:
            yield "model", name, name, self._get(name, None)
            yield from (("optimizer", f"{name}/{moment}", name, self._get(name, moment)) for moment in MOMENTS)

    def _read_moments(self, stored: StoredTensors) -> Iterable[tuple[str, Tensor]]:
        return ((key, value) for batch in stored.in_batches() for key, value in batch.items() if "/" in key)

    def _update_counts(self) -> list[Tensor]:
        return [state["step"] for state in self.optimizer.state.values() if "step" in state]


class ShardedWeights(Strategy):
    """A rank loads, holds and saves one range of each flattened parameter. `_get` and `_set` deal in that range."""

    _loaded: Tensors
    """This rank's ranges, until the subclass has put them in its shards."""

    @abstractmethod
    def _range(self, shape: Size) -> range: ...

    def _load_weights(self, resumed: StoredTensors | None, frozen: list[str]) -> Tensors:
        ranges = {name: self._range(shape) for name, shape in self._shapes.items()}
        self._loaded = {name: cut(each, ranges[name]) for name, each in self.model.named_parameters()}
        if resumed:
            self._loaded |= resumed.read({name: each for name, each in ranges.items() if name in resumed.shapes})
            buffers = {name: each for name, each in resumed.whole.items() if name not in ranges}
            self.model.load_state_dict(buffers, strict=False)
        return {name: self._loaded[name].to(torch.float32, copy=True) for name in frozen}

    def _with_parameters(self, state: State) -> State:
        part: dict[Kind, dict[str, Piece]] = {kind: {} for kind in KINDS}
        part["model"] |= {name: self._piece(name, values) for name, values in self._frozen.items()}
        for kind, key, name, value in self._trained_tensors():
            part[kind][key] = self._piece(name, _copy(value))
        return state._replace(part=part)

    def _piece(self, name: str, values: Tensor) -> Piece:
        return Piece(self._shapes[name], self._range(self._shapes[name]).start, values)

    def _read_moments(self, stored: StoredTensors) -> Iterable[tuple[str, Tensor]]:
        ranges = {f"{name}/{moment}": self._range(self._shapes[name]) for name in self._trained for moment in MOMENTS}
        return stored.read(ranges).items()


def put_placeholders(model: nn.Module, device: torch.device, dtype_of: Callable[[Tensor], torch.dtype]) -> None:
    """Move it to `device` with all its parameters in one small block of zeros, for a library to cut shards from."""
    size = max(each.numel() * dtype_of(each).itemsize for each in model.parameters())
    block = torch.zeros(math.ceil(size / 4), device=device, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = block.view(dtype_of(parameter))[: parameter.numel()].view(parameter.shape)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            # Under cuDNN this moves the weights to a buffer of its own, which no later gather would reach.
            vars(module)["flatten_parameters"] = lambda: None
    model.to(device)


def even_range(units: int, size: int, world: World) -> range:
    """This rank's values, if each rank in turn takes an equal number of `units` of that `size` while any are left."""
    each = math.ceil(units / world.size)
    return range(min(world.rank * each, units) * size, min((world.rank + 1) * each, units) * size)


def _copy(value: Tensor) -> Tensor:
    return value.detach().to("cpu", copy=True)
