"""What a model made of one row."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

Counts = Counter[tuple[str, ...]]
"""What metrics are computed from. The counts of any two sets of rows add up to those of their union."""


class Mark(NamedTuple):
    """Characters of the input to highlight."""

    start: int
    end: int
    label: str
    verdict: Literal["correct", "missed", "spurious"]


class Mistake(NamedTuple):
    """For the report."""

    severity: float
    """The rows where it is highest are shown."""
    expected: Sequence[str]
    found: Sequence[str]
    confusions: Sequence[tuple[str | None, str | None]] = ()
    """Pairs of a gold label and the label that was found in its place. Either may be missing."""
    marks: Sequence[Mark] = ()


class Outcome(NamedTuple):
    """`input`, `prediction` and `scores` are JSON."""

    input: Any
    prediction: Any
    counts: Counts
    """Empty for a row without a label."""
    scores: Any = None
    mistake: Mistake | None = None

    def fields(self) -> dict[str, Any]:
        """What is written beside the input."""
        return {"prediction": self.prediction} | ({} if self.scores is None else {"scores": self.scores})


def total(outcomes: Iterable[Outcome]) -> Counts:
    counts = Counts()
    for outcome in outcomes:
        counts.update(outcome.counts)
    return counts
