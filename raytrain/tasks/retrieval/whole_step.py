"""A loss over all of a step's rows, in the memory of one micro-batch.

The later micro-batches first run without gradients. Once the loss has given each output its gradient, they run again,
with the same dropout, and take it. The first micro-batch runs only once, so a step that fits one costs nothing more.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from raytrain.tasks.contract import Batch, Step


def whole_step(
    batches: Sequence[Batch],
    step: Step,
    forward: Callable[[Batch], Tensor],
    loss_of: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """`loss_of` gets this worker's outputs, and their `references`, which are a tensor with a row for each."""
    first, *later = batches
    with torch.no_grad():
        outputs = list(map(forward, later))
    kept = forward(first)
    outputs = [each.detach().requires_grad_() for each in (kept, *outputs)]
    real = [slice(None if batch.rows else 0) for batch in batches]
    facts = torch.cat([batch.references[0][rows] for batch, rows in zip(batches, real, strict=True)])
    joined = torch.cat([each[rows] for each, rows in zip(outputs, real, strict=True)])
    loss = loss_of(joined, facts.to(joined.device, non_blocking=True))
    gradients = torch.autograd.grad(loss, outputs)
    step.backward((kept * gradients[0]).sum())
    for batch, gradient in zip(later, gradients[1:], strict=True):
        step.backward((forward(batch) * gradient).sum())
    return loss.detach()
