"""What the loop asks of a strategy, and what all have alike: their precision, and the state that they save."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raytrain.job import Job
from raytrain.models.torch_compat import update_loss_scale
from raytrain.tasks.contract import TaskModel
from raytrain.training.optimizer import MOMENTS
from raytrain.training.world import World

STEPS_TO_DOUBLE_THE_SCALE = 2000
LEAST_LOSS_SCALE = 2**-10
"""Below this, an overflow counts as divergence."""
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_WITH_BF16 = (8, 0)
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    half_weights: bool

    @classmethod
    def of(cls, job: Job, capabilities: Sequence[tuple[int, int]] = ()) -> "Precision":
        """`capabilities` are those of all the group's GPUs, since scaled and unscaled gradients must not be summed."""
        name = job.train.precision
        if name == "auto" and capabilities:
            name = "bf16" if min(capabilities) >= _FIRST_WITH_BF16 else "fp16"
        dtype = _DTYPES.get(name, torch.float32)
        # DeepSpeed's loss scale belongs to its half-weights mode.
        forced = dtype == torch.float16 and job.scaling.strategy.startswith("zero")
        return cls(dtype, dtype != torch.float32 and (job.train.half_weights or forced))

    @property
    def autocasts(self) -> bool:
        return self.dtype != torch.float32 and not self.half_weights

    @property
    def scales_loss(self) -> bool:
        return self.dtype == torch.float16


class LossScale:
    """Halves at an overflow and doubles after many steps without one, on the device, so that no step waits for it.

    `torch.amp.GradScaler` would take two more passes over the gradients than the fused optimizer needs.
    """

    def __init__(self, start: float, device: torch.device) -> None:
        self.value = torch.tensor(start, dtype=torch.float32, device=device)
        self.growth_tracker = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        update_loss_scale(self.value, self.growth_tracker, overflowed, STEPS_TO_DOUBLE_THE_SCALE)


class State(NamedTuple):
    """In fp32 and whole, whatever the strategy and precision."""

    weights: Tensors
    optimizer: Tensors
    """Each moment as `parameter/moment`; the count of `updates`; under fp16, the pair of `Strategy.loss_scale`."""


class Strategy(ABC):
    runner: nn.Module
    """What is called in place of the model."""
    optimizer: torch.optim.Optimizer

    def __init__(self, model: TaskModel, job: Job, world: World) -> None:
        """`model` is on the CPU, in fp32, and has the same weights on every rank."""
        self.model = model
        self.precision = Precision.of(job, world.gpu_capabilities())
        self._world = world
        model.sharded = world.size > 1 and job.scaling.strategy in ("zero3", "fsdp")
        self._trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        # Kept aside, since the live ones may be rounded to half precision, or scattered over the ranks.
        frozen = {name: each.detach() for name, each in model.named_parameters() if not each.requires_grad}
        self._frozen = frozen if world.leads else {}
        if world.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if job.train.tf32 else "highest")
        if self.precision.autocasts:  # Inside the model, because DeepSpeed turns off an autocast around it.
            model.forward = torch.autocast(world.device.type, self.precision.dtype)(model.forward)

    @abstractmethod
    def backward(self, inputs: object, weight: float, *, last: bool) -> Tensor:
        """Add `weight` times the loss's gradient to the sum over ranks. Returns the weighted loss."""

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
    def _gather(self, name: str, moment: str | None) -> Tensor:
        """A trained parameter in full, or one of its moments. All ranks call this together."""

    @abstractmethod
    def _scatter(self, name: str, moment: str, value: Tensor) -> None:
        """Keep this rank's part of a moment."""

    def full_state(self) -> State:
        """All ranks call this together, and the leader alone is given the tensors, as copies."""
        buffers = dict(self.model.named_buffers())
        stored = {name: buffers[name].to("cpu", copy=True) for name in self.model.state_dict() if name in buffers}
        state = State(self._frozen | stored, {"updates": self._update_counts()[0].to("cpu", copy=True)})
        for name in self._trained:
            for moment in (None, *MOMENTS):
                value = self._gather(name, moment)
                if self._world.leads:
                    part, key = (state.optimizer, f"{name}/{moment}") if moment else (state.weights, name)
                    part[key] = value.detach().to("cpu", copy=True)
        if self.precision.scales_loss:
            state.optimizer.update(zip(("loss_scale", "calm_steps"), map(torch.tensor, self.loss_scale), strict=True))
        return state

    @torch.no_grad()
    def load_optimizer(self, stored: Tensors) -> None:
        for name in self._trained:
            for moment in MOMENTS:
                self._scatter(name, moment, stored[f"{name}/{moment}"])
        for count in self._update_counts():
            count.copy_(stored["updates"])
        if self.precision.scales_loss and "loss_scale" in stored:
            self._restore_loss_scale(float(stored["loss_scale"]), int(stored["calm_steps"]))

    def _update_counts(self) -> list[Tensor]:
        return [state["step"] for state in self.optimizer.state.values() if "step" in state]
