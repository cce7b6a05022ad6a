"""What a label says of a passage: the probability that it is trained towards, and whether it counts as relevant."""

import torch
from torch import Tensor

from raytrain.tasks.retrieval.rows import Row
from raytrain.tasks.retrieval.task import Labels


def are_logits(labels: Labels) -> bool:
    return labels["low"] < 0 and not labels["whole"]


def targets_of(row: Row, labels: Labels) -> Tensor:
    """Probabilities stay, a teacher's logits go through a sigmoid, and any other scale is stretched from 0 to 1."""
    given, low, high = (
        torch.tensor(row.labels or [0] * len(row.passages), dtype=torch.float64),
        labels["low"],
        labels["high"],
    )
    if not row.scored or 0 <= low <= high <= 1:
        return given
    if are_logits(labels):
        return given.sigmoid()
    return (given - low) / (high - low) if high > low else (given > 0).double()


def is_relevant(target: float, labels: Labels) -> bool:
    """Every grade but the lowest is. Any other score must be in the upper half."""
    return target > 0 if labels["whole"] else target >= 0.5


def log_weights(row: Row, labels: Labels) -> Tensor:
    """Their softmax over a query is the share that each passage should win. A sigmoid would flatten high logits."""
    if row.scored and are_logits(labels):
        return torch.tensor(row.labels, dtype=torch.float64)
    return targets_of(row, labels).log()


def describe(labels: Labels) -> str:
    if not labels["scored"]:
        return "positives and negatives"
    kind = "logits" if are_logits(labels) else "grades" if labels["whole"] else "scores"
    return f"{kind} from {labels['low']:g} to {labels['high']:g}"
