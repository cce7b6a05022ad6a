"""Scoring a row of many windows a few at a time, so that memory does not grow with the length of its text."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import distributed, nn

from raytrain.job import Job
from raytrain.tasks.contract import Batch

_AUTO_TOKENS = 2048


def passes_over(lengths: Sequence[int], job: Job, rows: int) -> list[slice]:
    """Which of a micro-batch's windows go through the model together. A row that exceeds a micro-batch comes alone."""
    if rows > 1:
        return [slice(len(lengths))]
    most = _AUTO_TOKENS if job.train.max_tokens == "auto" else job.train.max_tokens
    size = max(most // max(lengths), 1)
    return [slice(start, start + size) for start in range(0, len(lengths), size)]


def outputs_of(model: nn.Module, batch: Batch, **options: object) -> Iterator[Any]:
    """Of each pass in turn. Take them all, since workers that share the weights must run the model equally often."""
    passes = most = 1 + len(batch.further_inputs)
    if getattr(model, "sharded", False):
        device = torch.device("cuda", torch.cuda.current_device()) if distributed.get_backend() == "nccl" else "cpu"
        distributed.all_reduce(count := torch.tensor(passes, device=device), distributed.ReduceOp.MAX)
        most = int(count)
    for inputs in (batch.inputs, *batch.further_inputs):
        yield model(inputs, **options)
    for _ in range(most - passes):
        model(batch.inputs, **options)
