"""The precision that a model computes in, and the one that each of its weights is held in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Conv1D

from raytrain.job import Job
from raytrain.models.kernels import cpu_has_bf16
from raytrain.tasks.contract import TaskModel
from raytrain.training.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_WITH_BF16 = (8, 0)
_LEAST_WIDTH = 256
"""Of a model that gains from bf16 on a CPU. In a narrower one the casts cost about what the products save."""
_MOST_WEIGHTS_TO_COPY = 250_000_000


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    half_weights: bool = False
    steps_only: bool = False
    """Whether the model is held and scored in fp32 all the same, as its own library runs it on a CPU."""

    @classmethod
    def of(cls, job: Job, capabilities: Sequence[tuple[int, int]] = (), model: TaskModel | None = None) -> Self:
        """`capabilities` are those of all the group's GPUs, since scaled and unscaled gradients must not be summed."""
        is_auto = job.train.precision == "auto"
        dtype = automatic_dtype(capabilities) if is_auto else DTYPES[job.train.precision]
        # DeepSpeed's loss scale belongs to its half-weights mode.
        half_weights = job.train.half_weights or (dtype == torch.float16 and job.scaling.strategy.startswith("zero"))
        if is_auto and half_weights and dtype == torch.float16 and model and model.overflowing_modules():
            dtype = torch.float32  # Among half weights, no module can be left in fp32.
        return cls(dtype, half_weights and dtype != torch.float32)

    @classmethod
    def for_training(cls, job: Job, world: World, model: TaskModel) -> Self:
        """All ranks call this together."""
        if world.device.type == "cpu" and gains_from_bf16(job, model) and all(world.gather(cpu_has_bf16())):
            return cls(torch.bfloat16, steps_only=True)
        return cls.of(job, world.gpu_capabilities(), model)

    @property
    def autocasts(self) -> bool:
        return self.dtype != torch.float32 and not self.half_weights

    @property
    def scales_loss(self) -> bool:
        return self.dtype == torch.float16

    def recasts(self, model: TaskModel) -> bool:
        """Whether the backward pass casts the weights again, since keeping their copies would take too much memory."""
        is_large = sum(map(Tensor.numel, model.parameters())) > _MOST_WEIGHTS_TO_COPY
        return self.autocasts and (model.sharded or (self.steps_only and is_large))

    def frozen_in_half(self, model: TaskModel) -> set[Tensor]:
        """The frozen weights that need no fp32 copy: the vocabulary's table, and matrices that autocast would round."""
        if self.steps_only or not model.built_in:  # A user's code may use them outside autocast.
            return set()
        if not self.autocasts:
            return {each for each in model.parameters() if self.half_weights and not each.requires_grad}
        words = max((each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)), default=0)
        inner = {each for part in (model.encoder, *model.blocks()) for each in part.modules()}
        modules = [
            each
            for each in model.modules()
            if (each in inner and _multiplies(each))
            or (isinstance(each, nn.Embedding | nn.Linear) and len(each.weight) == words)
        ]
        exact = {each for module in self._fp32_modules(model) for each in module.parameters()}
        weights = {each for module in modules for each in module.parameters(recurse=False)} - exact
        return {each for each in weights if each.ndim > 1 and not each.requires_grad}

    def hold(self, model: TaskModel, in_half: set[Tensor]) -> None:
        """Those weights in half precision, and all others in fp32. One that is so already stays in its file."""
        for weight in (*model.parameters(), *model.buffers()) if model.built_in else ():
            if weight.is_floating_point() and weight.dtype != torch.float64:
                weight.data = weight.data.to(self.dtype if weight in in_half else torch.float32)

    def autocast(self, model: TaskModel, device: torch.device, in_half: set[Tensor]) -> None:
        """Inside the model's own call, because DeepSpeed turns off an autocast around it."""
        if not self.autocasts:
            return
        exact = self._fp32_modules(model)
        for module in exact:
            module.forward = partial(_in_fp32, module.forward, device)
        for module in model.modules():
            if isinstance(module, nn.Embedding) and module.weight in in_half:
                # Or the layers would sum their outputs in half precision.
                module.register_forward_hook(lambda _module, _inputs, states: states.float())
            if hasattr(module, "cast_input_dtype_enabled"):  # peft would widen an adapter's input, only to be rounded.
                vars(module)["cast_input_dtype_enabled"] = False
        # The cache would keep a copy of each weight until the pass ends.
        cast = torch.autocast(device.type, self.dtype, cache_enabled=not self.recasts(model))(model.forward)
        model.forward = partial(_while_training, model, cast, model.forward) if self.steps_only else cast

    def _fp32_modules(self, model: TaskModel) -> list[nn.Module]:
        return [*model.exact_modules(), *(model.overflowing_modules() if self.dtype == torch.float16 else ())]


def automatic_dtype(capabilities: Sequence[tuple[int, int]]) -> torch.dtype:
    if not capabilities:
        return torch.float32
    return torch.bfloat16 if min(capabilities) >= _FIRST_WITH_BF16 else torch.float16


def gains_from_bf16(job: Job, model: TaskModel) -> bool:
    """Whether `auto` takes it for the steps, on a CPU that has it. A user's own code may count on fp32 there."""
    widths = (min(each.shape[-2:]) for block in model.blocks() for each in block.parameters() if each.ndim > 1)
    return job.train.precision == "auto" and not job.has_own_task and max(widths, default=0) >= _LEAST_WIDTH


def cast_again_in_backward(model: TaskModel, in_half: set[Tensor]) -> None:
    """Autograd would keep autocast's copy of each matrix, and so a whole model even on a sharded worker.

    A checkpoint stops recomputing once it has what the backward pass needs, so a product is not computed twice.
    """
    for module in (each for block in model.blocks() for each in block.modules() if _multiplies(each)):
        if any(each.ndim > 1 and each not in in_half for each in module.parameters(recurse=False)):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False)


def _multiplies(module: nn.Module) -> bool:
    """Whether it is a linear layer, or holds the stacked matrices of a mixture's experts."""
    holds_experts = type(module).__name__.endswith("Experts")
    return isinstance(module, nn.Linear | Conv1D) or holds_experts


def _in_fp32(forward: Callable[[Tensor], Tensor], device: torch.device, states: Tensor) -> Tensor:
    with torch.autocast(device.type, enabled=False):
        return forward(states.float())


def _while_training(
    model: TaskModel, cast: Callable[..., Any], exact: Callable[..., Any], *arguments: object, **options: object
) -> Any:
    return (cast if model.training else exact)(*arguments, **options)
