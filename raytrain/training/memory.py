"""An estimate of the memory that the fullest worker needs, from the model's shapes alone."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from raytrain.job import Job
from raytrain.models.kernels import cpu_has_bf16
from raytrain.results import MemoryPlan
from raytrain.tasks.base_models import EncoderModel
from raytrain.tasks.contract import TaskModel
from raytrain.training.batches import sampler_for
from raytrain.training.lora import from_starting_model, is_adapter
from raytrain.training.precision import Precision, gains_from_bf16
from raytrain.training.run import Run
from raytrain.training.strategies.ddp_fsdp import wants_cuda_graphs
from raytrain.training.world import World

STRATEGIES = ("ddp", "zero1", "zero2", "fsdp", "zero3")
"""From the one that sends the least between workers."""
_FP32, _HALF = 4, 2
LIBRARY_BYTES = 700_000_000
"""What a worker takes with no model, or on a GPU the CUDA context and the allocator's slack."""
_BUCKET = 25_000_000
"""The values in each of DeepSpeed's buffers."""
_ACTIVATIONS = 1.2
"""What a layer keeps for its backward pass, over the inputs and outputs of its matrices."""
_AUTOCAST = {True: 2.5, False: 3.0}
"""The bytes for each such value, by whether it is on a GPU. Norms stay in fp32, and on a CPU so does attention."""
_GAPS = 1.2
"""What a CPU's heap leaves free between those values. Without LoRA, the gradients fill it."""


def plan_memory(model: TaskModel, job: Job, workers: int, tokens: int, *, on_gpu: bool, room: int | None) -> MemoryPlan:
    """For micro-batches of so many `tokens`, and workers that each have `room` bytes."""
    needs = {name: _needed(model, job, name, workers, tokens, on_gpu) for name in STRATEGIES}
    fitting = (name for name, needed in needs.items() if room and needed <= room)
    return MemoryPlan(strategy=job.scaling.strategy, needed_bytes=needs, room_bytes=room, cheapest=next(fitting, None))


def micro_batch_tokens(run: Run, workers: int, *, on_gpu: bool) -> int:
    """In a usual micro-batch, or in the longest row if that has more."""
    lengths = run.corpus.summary()["train"]["tokens"]
    most = sampler_for(run.task, World(torch.device("cuda" if on_gpu else "cpu"))).max_tokens
    return max(min(math.ceil(run.job.train.batch_size / workers) * lengths["p50"], most), lengths["max"])


def stored_values(model: TaskModel, job: Job) -> int:
    """In one checkpoint."""
    left_out = from_starting_model(model, job)
    sizes = (
        each.numel() * (1 + 2 * each.requires_grad) for name, each in model.named_parameters() if name not in left_out
    )
    return sum(sizes)


def _needed(model: TaskModel, job: Job, strategy: str, workers: int, tokens: int, on_gpu: bool) -> int:
    train, scaling = job.train, job.scaling
    in_half = train.precision in ("bf16", "fp16") or (train.precision == "auto" and on_gpu)
    half_weights = in_half and train.half_weights
    rounds = in_half and not (half_weights or strategy == "zero3")
    steps_only = not on_gpu and gains_from_bf16(job, model) and cpu_has_bf16()  # If the workers' CPUs are like ours.
    in_half, recasts = in_half or steps_only, Precision(torch.bfloat16, steps_only=steps_only).recasts(model)
    rounded = _count(Precision(torch.bfloat16).frozen_in_half(model)) if rounds else 0
    width = _HALF if half_weights else _FP32
    total, trained = _count(model.parameters()), _count(each for each in model.parameters() if each.requires_grad)
    layer = max((_count(block.parameters()) for block in model.blocks()), default=0)
    outside = total - sum(_count(block.parameters()) for block in model.blocks())
    shards = strategy in ("fsdp", "zero3")

    saved = (_FP32 - _HALF) * rounded
    weights, gradients, optimizer = width * total - saved, width * trained, 2 * _FP32 * trained
    if strategy.startswith("zero"):  # DeepSpeed updates a copy of its own, from gradients of its own.
        optimizer = (optimizer + 2 * _FP32 * trained) // workers + 2 * width * min(_BUCKET, trained)
        optimizer *= not (on_gpu and scaling.offload_optimizer)
        gradients //= workers if strategy != "zero1" else 1
        weights //= workers if shards else 1
        weights *= not (on_gpu and shards and scaling.offload_parameters)
    elif shards:
        weights, gradients, optimizer = (
            (_FP32 * total - saved) // workers,
            _FP32 * trained // workers,
            optimizer // workers,
        )
    elif half_weights:
        optimizer += 2 * _FP32 * trained
    # While a layer runs, it and the next are whole, as is all outside the layers; each also lies in a buffer.
    gathered = 2 * (width - saved / total) * (outside + 2 * layer) * (1 + trained / total) if shards else 0
    keeps_casts = in_half and not (half_weights or recasts or train.gradient_checkpointing or (shards and workers > 1))
    casts = _HALF * (total - rounded) * keeps_casts
    checkpoint = 0 if on_gpu else _FP32 * stored_values(model, job) // (workers if shards else 1)
    per_value = _AUTOCAST[on_gpu] if in_half and not half_weights else width
    activations = per_value * tokens * _kept_per_token(model, train.gradient_checkpointing)
    activations *= _GAPS if train.lora.rank and not (on_gpu or shards) else 1
    has_graphs = on_gpu and strategy == "ddp" and isinstance(model, EncoderModel)
    has_graphs = has_graphs and wants_cuda_graphs(job, workers, train.precision in ("bf16", "auto"))
    # CUDA graphs keep a pass's memory and a flat copy of its gradients, also while a new shape is tried beside them.
    graphs = (activations + casts + 2 * gradients) * has_graphs
    held = weights + gradients + optimizer + gathered + casts + checkpoint
    return math.ceil(LIBRARY_BYTES + held + activations + graphs)


def _kept_per_token(model: TaskModel, checkpointing: bool) -> float:
    matrices = [
        [each.shape[-2:] for name, each in block.named_parameters() if each.ndim > 1 and not is_adapter(name)]
        for block in model.blocks()
    ]
    layers = [_ACTIVATIONS * sum(map(sum, shapes)) for shapes in matrices]
    if not checkpointing:
        return sum(layers)
    return max(layers, default=0) + sum(min(shapes[0]) for shapes in matrices if shapes)


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in parameters)
