"""A number for a text or a pair of texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.errors import RowError
from raytrain.tasks.fields import brief, unwrapped
from raytrain.tasks.outcome import Counts, Mistake, Outcome
from raytrain.tasks.sequence.sequence_model import Inputs, Loss
from raytrain.tasks.sequence.sequence_rows import Row
from raytrain.tasks.sequence.sequence_task import SequenceTask

_LARGEST = 1e18
"""The square of a larger target is infinite in fp32."""


class RegressionTask(SequenceTask):
    def parse(self, record: dict[str, Any]) -> Row:
        field = self.job.data.fields.label
        texts, given = self.read_texts(record), unwrapped(record.get(field))
        try:
            label = None if given is None else float(given)
        except (TypeError, ValueError):
            label = np.nan
        if label is not None and not abs(label) < _LARGEST:
            raise RowError(f"'{field}' should be a finite number, not {brief(given)}")
        return self.row_of(texts, label)

    def head_settings(self, labels: Any) -> dict[str, Any]:
        return {"id2label": {0: "score"}, "label2id": {"score": 0}, "problem_type": "regression"}

    def targets(self, rows: Sequence[Row], labels: Any) -> tuple[Tensor, list[bool]]:
        return torch.tensor([row.label or 0.0 for row in rows]), [row.label is not None for row in rows]

    def loss(self, labels: Any) -> Loss:
        return _squared_error

    def judge(self, row: Row, logits: Tensor, head: dict[str, Any]) -> Outcome:
        found = logits.item()
        if row.label is None:
            return Outcome(row.shown, found, Counts())
        counts = Counts([(repr(row.label), repr(found))])  # Ranks need every pair.
        mistake = Mistake(abs(found - row.label), [f"{row.label:.4g}"], [f"{found:.4g}"])
        return Outcome(row.shown, found, counts, mistake=mistake)

    def metric_names(self, labels: Any) -> list[str]:
        return ["pearson", "spearman"]

    def metrics(self, counts: Counts, labels: Any) -> dict[str, Any]:
        if not counts:
            return {}
        gold, found = np.array(sorted(counts.elements()), np.float64).T
        return {"pearson": _correlation(gold, found), "spearman": _correlation(_ranks(gold), _ranks(found))}


def _squared_error(logits: Tensor, inputs: Inputs) -> Tensor:
    return (logits[:, 0] - inputs.targets).square()


def _correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    """0 where either side is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: NDArray[Any]) -> Any:
    """Equal values share the mean of their ranks."""
    _, places, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - sizes / 2)[places]
