"""The causes of the errors in relations and structures, in plain words."""

from collections.abc import Iterator
from typing import NamedTuple

from raytrain.results import Scores

_WORDS = {
    ("relation", "missed", "Missed relations"): {
        "mention": "missed mention: the head or the tail was in no entity or relation that was found",
        "pair": "wrong pair: both were found, but not paired, or paired the wrong way round",
        "type": "wrong type: the two were paired under another type",
    },
    ("relation", "spurious", "Spurious relations"): {
        "mention": "spurious mention: the head or the tail is in no gold entity or relation",
        "pair": "wrong pair: the gold has both, but not paired, or paired the other way round",
        "type": "wrong type: the gold pairs the two under another type",
    },
    ("structure", "missed", "Missed values of structures"): {
        "value": "missed value: it was found in no structure",
        "instance": "wrong instance: it was found for this field, but in another instance",
        "field": "wrong field: it was found for another field",
    },
    ("structure", "spurious", "Spurious values of structures"): {
        "value": "spurious value: it is in no gold structure",
        "instance": "wrong instance: the gold has it in this field, but in another instance",
        "field": "wrong field: the gold has it in another field",
    },
}


class Errors(NamedTuple):
    title: str
    total: int
    causes: dict[str, int]


def errors_by_cause(scores: Scores) -> Iterator[Errors]:
    """Yields nothing for other tasks, or for scores that were stored without causes."""
    for (kind, verdict, title), words in _WORDS.items():
        counts = scores.get("error_causes", {}).get(kind, {}).get(verdict, {})
        if total := sum(counts.values()):
            yield Errors(title, total, {text: counts[cause] for cause, text in words.items()})
