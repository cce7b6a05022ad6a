"""What preparation found out about some rows. The findings of two sets of rows add up to those of both."""

from collections import Counter
from typing import Any

import numpy as np
from pydantic import BaseModel

EXAMPLES_KEPT = 3
DUPLICATE = "repeats an earlier row's input"
SHARED = "has the input of a training row"
NOT_IN_TEXT = "not in the text"
TRUNCATED = "text cut by model.max_length"
_PERCENTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_LABEL_LENGTH = 80


class Findings(BaseModel):
    rows: int = 0
    rejected: int = 0
    faults: int = 0
    """The rejected rows that are bad, and not just meant to be left out."""
    past_limit: int = 0
    truncated: int = 0
    windowed: int = 0
    duplicates: int = 0
    shared_with_train: int = 0
    lengths: Counter[int] = Counter()
    labels: Counter[str] = Counter()
    lost_labels: Counter[str] = Counter()
    """By reason."""
    remarks: Counter[str] = Counter()
    """How many rows the task had each remark for."""
    examples: dict[str, list[str]] = {}
    """The first few cases of each reason or remark, each beginning with its `file:line`."""

    def note(self, reason: str, where: str, label: str | None = None) -> None:
        if len(kept := self.examples.setdefault(reason, [])) < EXAMPLES_KEPT:
            kept.append(f"{where}: {label[:_LABEL_LENGTH]}" if label else where)

    def add(self, other: "Findings") -> None:
        for name, value in other:
            if name != "examples":
                setattr(self, name, getattr(self, name) + value)
        for reason, cases in other.examples.items():
            self.examples[reason] = (self.examples.get(reason, []) + cases)[:EXAMPLES_KEPT]

    def summary(self) -> dict[str, Any]:
        """As `check` and `result.json` give it."""
        gold = self.labels.total() + self.lost_labels[NOT_IN_TEXT]  # Their rows were rejected, and not measured.
        learnable = gold - self.lost_labels.total()
        return self.model_dump(mode="json", exclude={"faults", "lengths", "labels"}) | {
            "tokens": self._percentiles(),
            "label_counts": dict(self.labels.most_common()),
            "gold_labels": gold,
            "learnable_labels": learnable,
            "best_recall": learnable / gold if gold else None,
        }

    def _percentiles(self) -> dict[str, int]:
        lengths = sorted(self.lengths)
        ranks = np.cumsum([self.lengths[length] for length in lengths])
        return {name: lengths[np.searchsorted(ranks, share * ranks[-1])] for name, share in _PERCENTILES.items()}
