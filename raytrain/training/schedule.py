"""The learning rates of each step. They hold no state, so a checkpoint need not."""

import math

from raytrain.job import RateChange, Train


def warmup_steps(train: Train, steps: int) -> int:
    return int(train.warmup * steps if train.warmup < 1 else train.warmup)


def learning_rates(train: Train, step: int, steps: int, steps_per_epoch: int) -> dict[str, float]:
    factor = _factor(train, step, steps, steps_per_epoch)
    reached = (change for change in train.rate_changes if change.step <= step)
    peaks: Train | RateChange = max(reached, key=lambda change: change.step, default=None) or train
    return {"encoder": peaks.encoder_lr * factor, "head": peaks.head_lr * factor}


def cool_down(rates: dict[str, float], steps: int) -> list[dict[str, float]]:
    """A straight fall from `rates` towards 0, over that many steps."""
    return [{part: rate * left / (steps + 1) for part, rate in rates.items()} for left in range(steps, 0, -1)]


def _factor(train: Train, step: int, steps: int, steps_per_epoch: int) -> float:
    """Every schedule is at its peak on the last step of the warm-up, and no step has a rate of 0."""
    warmup = warmup_steps(train, steps)
    if step <= warmup:
        return step / warmup
    done = step - warmup - 1
    match train.schedule:
        case "linear":
            return 1 - done / (steps - warmup)
        case "cosine":
            return (1 + math.cos(math.pi * done / (steps - warmup))) / 2
        case "constant":
            return 1.0
        case "inverse_sqrt":
            return math.sqrt(max(warmup, 1) / max(step - 1, 1))
        case "step":
            interval = steps_per_epoch if train.gamma_every == "epoch" else train.gamma_every
            return train.gamma ** ((step - 1) // interval - warmup // interval)
