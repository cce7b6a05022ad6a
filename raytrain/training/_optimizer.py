"""The optimizer's groups, and their learning rates at each step."""

import torch

from raytrain.job import Train
from raytrain.tasks._task import TaskModel


def create_optimizer(model: TaskModel, train: Train) -> torch.optim.Optimizer:
    # By module, since a head may well have "encoder" in its name.
    in_encoder = set(model.encoder.parameters())
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"part": "encoder", "params": [parameter for parameter in trainable if parameter in in_encoder]},
        {"part": "head", "params": [parameter for parameter in trainable if parameter not in in_encoder]},
    ]
    return torch.optim.AdamW(groups, weight_decay=train.weight_decay, fused=True)


def warmup_steps(train: Train, steps: int) -> int:
    return int(train.warmup * steps if train.warmup < 1 else train.warmup)


def learning_rates(train: Train, step: int, steps: int) -> dict[str, float]:
    """Up to the peak at the last warm-up step, then down, to reach 0 just after the last step."""
    warmup = warmup_steps(train, steps)
    factor = step / warmup if step <= warmup else (steps - step + 1) / (steps - warmup)
    return {"encoder": train.encoder_lr * factor, "head": train.head_lr * factor}
