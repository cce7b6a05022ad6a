"""Reading the object of scores that an evaluation gives."""

from collections.abc import Mapping
from typing import Any

_HEADLINES = ("accuracy", "macro_f1", "mcc", "pearson", "spearman", "bleu", "chrf", "exact_match", "perplexity")


def headlines(scores: Mapping[str, Any], metric: str) -> list[str]:
    """The names of the few scores that are worth a line, `metric` first."""
    shown = [name for name in scores if name in _HEADLINES or (name.endswith("_f1") and "macro" not in name)]
    return [name for name in dict.fromkeys([metric, *shown]) if name in scores]


def label_rows(scores: Mapping[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
    """The rows of `per_label`, by kind and label. Only extraction has kinds."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for name, entry in scores.get("per_label", {}).items():
        is_row = isinstance(entry.get("f1"), float)
        rows |= {("", name): entry} if is_row else {(name, label): row for label, row in entry.items()}
    return rows


def scored_splits(result: Mapping[str, Any]) -> dict[str, Any]:
    """A result's scores, by the title of their split."""
    sets = {f"Validation {name}": scores for name, scores in result.get("validation_sets", {}).items()}
    splits = {"Before training": result["baseline"], **(sets or {"Validation": result["validation"]})}
    return {title: scores for title, scores in (splits | {"Test": result["test"]}).items() if scores}
