"""Precision, recall and F1 from counts: per label, micro and macro."""

from collections.abc import Set
from typing import Any

from raytrain.tasks.outcome import Counts

_OUTCOMES = ("correct", "spurious", "missed")
_SCORES = ("f1", "precision", "recall")

Table = dict[str, dict[str, float]]


def count_outcomes(counts: Counts, group: str, gold: Set[tuple[Any, ...]], found: Set[tuple[Any, ...]]) -> None:
    """Each item is a tuple that begins with its label."""
    for outcome, items in zip(_OUTCOMES, (gold & found, found - gold, gold - found), strict=True):
        counts.update((group, item[0], outcome) for item in items)


def per_label(counts: Counts, group: str) -> Table:
    """The labels that occur in the gold or in a prediction."""
    table = {}
    for label in sorted({key[1] for key in counts if key[0] == group}):
        outcomes = {outcome: counts[group, label, outcome] for outcome in _OUTCOMES}
        table[label] = _scores(**outcomes) | outcomes
    return table


def summary_names(prefix: str) -> list[str]:
    return list(precision_recall_f1({}, prefix))


def precision_recall_f1(table: Table, prefix: str) -> dict[str, float]:
    micro = _scores(*(sum(row[outcome] for row in table.values()) for outcome in _OUTCOMES))
    macro = {f"macro_{name}": _ratio(sum(row[name] for row in table.values()), len(table)) for name in _SCORES}
    return {prefix + name: score for name, score in (micro | macro).items()}


def _scores(correct: float, spurious: float, missed: float) -> dict[str, float]:
    return {
        "f1": _ratio(2 * correct, 2 * correct + spurious + missed),
        "precision": _ratio(correct, correct + spurious),
        "recall": _ratio(correct, correct + missed),
    }


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
