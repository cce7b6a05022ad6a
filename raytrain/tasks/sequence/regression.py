"""A number for a text or a pair of texts."""

from collections.abc import Sequence
from typing import SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.errors import RowError
from raytrain.tasks.fields import Record, brief, unwrapped
from raytrain.tasks.outcome import Counts, Mistake, Outcome
from raytrain.tasks.sequence.sequence_task import HeadSettings, Inputs, Loss, Row, SequenceTask

_LARGEST = 1e18
"""The square of a larger target is infinite in fp32."""


class RegressionTask(SequenceTask[None]):
    def parse(self, record: Record) -> Row:
        field = self.job.data.fields.label
        texts, given = self.read_texts(record), unwrapped(record.get(field))
        label = None if given is None else _number(given)
        if label is not None and not abs(label) < _LARGEST:
            raise RowError(f"'{field}' should be a finite number, not {brief(given)}")
        return self.row_of(texts, label)

    def describe_task(self, labels: None) -> str:
        return "regression, with one number for each row"

    def head_settings(self, labels: None) -> HeadSettings:
        return {"id2label": {0: "score"}, "label2id": {"score": 0}, "problem_type": "regression"}

    def targets(self, rows: Sequence[Row], labels: None) -> tuple[Tensor, list[bool]]:
        return torch.tensor([row.label or 0.0 for row in rows]), [row.label is not None for row in rows]

    def loss(self, labels: None) -> Loss:
        return _squared_error

    def judge(self, row: Row, logits: Tensor, head: HeadSettings) -> Outcome:
        found = logits.item()
        if row.label is None:
            return Outcome(row.shown, found, Counts())
        counts = Counts([(repr(row.label), repr(found))])  # Ranks need every pair.
        mistake = Mistake(abs(found - row.label), [f"{row.label:.4g}"], [f"{found:.4g}"])
        return Outcome(row.shown, found, counts, mistake=mistake)

    def metric_names(self, labels: None) -> list[str]:
        return ["pearson", "spearman"]

    def metrics(self, counts: Counts, labels: None) -> dict[str, object]:
        if not counts:
            return {}
        gold, found = np.array(sorted(counts.elements()), np.float64).T
        return {"pearson": _correlation(gold, found), "spearman": _correlation(_ranks(gold), _ranks(found))}


def _number(given: object) -> float:
    """NaN if it is none."""
    try:
        return float(given) if isinstance(given, str | SupportsFloat) else np.nan
    except ValueError:
        return np.nan


def _squared_error(logits: Tensor, inputs: Inputs) -> Tensor:
    return (logits[:, 0] - inputs.targets).square()


def _correlation(first: NDArray[np.float64], second: NDArray[np.float64]) -> float:
    """0 where either side is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, places, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - sizes / 2)[places]
