"""How far a single-label model's confidence can be trusted, and the temperature that makes it a probability."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.tasks.outcome import Counts

_TEMPERATURES = [round(2 ** (eighths / 8), 3) for eighths in range(-32, 25)]
_UNIT = 10**6
"""Counts are whole numbers, so real ones are counted in millionths."""
_BINS, _BINS_OF_THE_ERROR = 100, 10
_THRESHOLDS = (0, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)


def count_confidence(counts: Counts, confidence: float, *, is_right: bool) -> None:
    place = str(min(int(confidence * _BINS), _BINS - 1))
    counts.update({("confidence", place, "rows"): 1, ("confidence", place, "sum"): round(confidence * _UNIT)})
    counts.update([("confidence", place, "right")] * is_right)


def count_losses(counts: Counts, logits: Tensor, targets: Tensor) -> None:
    """Adds these rows' losses at each temperature: for their labels, and for the likeliest other one."""
    gold = logits.gather(1, targets[:, None])[:, 0]
    rival = logits.scatter(1, targets[:, None], -torch.inf).amax(1)
    for temperature in _TEMPERATURES:
        total = (logits / temperature).logsumexp(1)
        for name, own in (("gold", gold), ("rival", rival)):
            losses = (total - own / temperature).nan_to_num(0, 0, 0).double()
            counts["loss at", str(temperature), name] += int((losses * _UNIT).round().sum())


def calibration_scores(counts: Counts) -> dict[str, Any]:
    rows, right, sums = (
        np.array([counts["confidence", str(place), name] for place in range(_BINS)])
        for name in ("rows", "right", "sum")
    )
    if not rows.sum():
        return {}
    gaps = (sums / _UNIT - right).reshape(_BINS_OF_THE_ERROR, -1).sum(1)
    answers = [
        [least / _BINS, float(rows[least:].sum() / rows.sum()), float(right[least:].sum() / rows[least:].sum())]
        for least in _THRESHOLDS
        if rows[least:].any()
    ]
    fit = {"best_temperature": _best_temperature(counts, int(rows.sum())), "answers": answers}
    return {"calibration_error": round(float(np.abs(gaps).sum() / rows.sum()), 4), "confidence": fit}


def _best_temperature(counts: Counts, rows: int) -> float:
    """As if one more row were wrong. Or a validation set without a mistake would make the model sure of everything."""

    def loss(temperature: float) -> tuple[float, float]:
        gold, rival = (counts["loss at", str(temperature), name] for name in ("gold", "rival"))
        return gold + rival / rows, abs(np.log(temperature))

    return min(_TEMPERATURES, key=loss)
